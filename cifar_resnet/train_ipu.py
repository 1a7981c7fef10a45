"""train.py's job on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python train_ipu.py --num-replicas 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py

One call of the compiled model does forward, backward and update, on all replicas and for several
steps. Its shapes are fixed and it has no Muon, so the recipes run at 32 px throughout, with SGD.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meters import ScoreMeter, Scores, Throughput  # copy common/ with this folder

from cifar_batches import EpochBatches, normalise
from cifar_flags import Config, build_parser, parse_with_recipe
from cifar_instances import Instances
from cifar_optim import MuonSGD, learning_rate, parameter_groups
from cifar_run import Run
from cifar_validation import six_views
from plumbing import Sigterm, UsageError, at_least, flag_group, safe_printing, short_errors
from seams import check_mean_loss, lay_out_weights, set_learning_rate
from train import compute_loss, create_datasets, create_model, create_optimizer

with suppress(ImportError):  # Instances says what is missing
    import poptorch

CPU = torch.device("cpu")


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "IPU")
    flag("--device-iterations", at_least(1), 1, "optimizer steps that one call to the IPUs takes")
    flag(
        "--precision", str, "auto", "number format; auto is fp32", choices=["auto", "fp32", "fp16"]
    )
    parser.set_defaults(optimizer="sgd", dataloader_workers=5, num_replicas=4)
    args = parse_with_recipe(parser, argv)
    if args.optimizer != "sgd":
        parser.error("an IPU has no Muon; use --optimizer sgd")
    args.precision = "fp16" if args.precision == "fp16" else "fp32"
    return args


class WithLoss(nn.Module):
    """An IPU backpropagates from a loss that is computed inside `forward`."""

    def __init__(
        self, model: nn.Module, smoothing: float, loss: Callable[..., Tensor] | None = None
    ) -> None:
        super().__init__()
        self.model, self.smoothing, self.loss = model, smoothing, loss

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        logits = self.model(images).float()
        if labels is None:
            return logits
        if self.loss:
            return logits, poptorch.identity_loss(
                self.loss(logits, labels.long()), reduction="mean"
            )
        logs = F.log_softmax(logits, dim=1)  # PopTorch's cross-entropy has no smoothing
        own = logs.gather(1, labels.long().unsqueeze(1)).squeeze(1)
        losses = -(1 - self.smoothing) * own - self.smoothing * logs.mean(1)
        return logits, poptorch.identity_loss(losses, reduction="mean")


def edited_loss(args: Config, num_classes: int) -> Callable[..., Tensor] | None:
    """compute_loss, unless it is still the smoothed cross-entropy that WithLoss spells out."""

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return compute_loss(logits, labels, args)

    check_mean_loss(compute_loss, args, num_classes, CPU)
    logits, labels = torch.randn(4 * num_classes, num_classes), torch.arange(num_classes).repeat(4)
    usual = F.cross_entropy(logits, labels, label_smoothing=args.smoothing)
    return None if loss(logits, labels) == usual else loss


def to_input(images: Tensor, args: Config) -> Tensor:
    return (images.half() if args.precision == "fp16" else images).contiguous()


def replica_batch(args: Config) -> int:
    return args.batch_size or args.global_batch_size // args.num_replicas


def load(batches: EpochBatches, indices: list[int]) -> tuple[Tensor, Tensor]:
    images, labels = batches.load(torch.tensor(indices))
    return to_input(images, batches.args), labels


class Validator:
    def __init__(self, run: Run, module: WithLoss, instances: Instances) -> None:
        self.run, self.module, self.instances = run, module, instances
        options = instances.options()
        self.rows = replica_batch(run.args) * options.replication_factor * options.device_iterations
        self.executor = poptorch.inferenceModel(module.eval(), options)

    def __call__(self, tta: bool = False) -> Scores:
        """Score every image once. Calls are padded to the fixed shape, and cut back."""
        test, instances, meter = self.run.test, self.instances, ScoreMeter(CPU)
        self.module.eval()
        for start in range(0, len(test.labels), self.rows * instances.count):
            first = start + instances.index * self.rows
            own = slice(first, first + self.rows)
            labels = test.labels[own]
            images = torch.zeros(self.rows, 3, 32, 32)
            images[: len(labels)] = normalise(test.images[own])
            views = six_views(images) if tta else [images]
            logits = [self.executor(to_input(view, self.run.args)).clone() for view in views]
            meter.add(torch.stack(logits).mean(0)[: len(labels)], labels)
        self.executor.detachFromDevice()  # training needs the same IPUs
        return instances.total(meter).scores()


def train(
    run: Run, module: WithLoss, instances: Instances, validate: Validator
) -> tuple[Scores | None, float]:
    """Take the run's remaining steps. Return the last validation's scores and images a second."""
    args, options, iterations = run.args, instances.options(), run.args.device_iterations
    if not isinstance(create_optimizer(module.model, args), MuonSGD):
        raise UsageError("an IPU cannot use create_optimizer: edit the optimizer in train_ipu.py")
    # What the constructor is not given is compiled in as a constant.
    optimizer = poptorch.optim.SGD(
        parameter_groups(module.model, args),
        lr=args.learning_rate,
        momentum=args.momentum,
        weight_decay=0.0,
        nesterov=args.recipe != "original" and args.momentum > 0,
        loss_scaling=128.0 if args.precision == "fp16" else 1.0,
        use_combined_accum=True,
    )
    if run.checkpoint:
        run.restore_optimizer(optimizer)
    executor = poptorch.trainingModel(module.train(), options, optimizer)

    scores, throughput = None, Throughput(CPU)
    with Sigterm() as sigterm:
        for epoch, steps in run.epochs():
            calls = iter(epoch_loader(run, instances, options, epoch, steps))
            meter = ScoreMeter(CPU, run.sums_before(steps.start))
            module.train()
            throughput.start()
            for step in run.progress(epoch, steps, meter):
                if step % iterations:
                    continue  # the call before took this step too
                images, labels = next(calls)
                rate = learning_rate(args, step, run.total_steps)
                set_learning_rate(optimizer, rate)
                executor.setOptimizer(optimizer)  # or the device keeps the old learning rate
                logits, losses = executor(images, labels)
                meter.add(logits, labels, losses.mean() * len(labels))
                throughput.step(args.global_batch_size * iterations)
                done = step + iterations
                if instances.any(sigterm.received):
                    break
            throughput.stop()

            executor.copyWeightsToHost()
            if instances.hvd:
                # Each instance's BatchNorm statistics come from its own images. Keep instance 0's.
                instances.hvd.broadcast_parameters(module.state_dict(), root_rank=0)
                executor.copyWeightsToDevice()
            optimizer_state = optimizer.state_dict()  # read from the device while it is attached
            executor.detachFromDevice()
            meter = instances.total(meter)
            scores = run.validate_and_save(validate, module.model, optimizer_state, done, meter)
            run.log_epoch(done, rate, throughput.lap(), meter.scores(), scores)
            if instances.any(sigterm.received):  # this also waits until all have saved
                run.stop(done)
    return scores, throughput.overall()


def epoch_loader(run: Run, instances: Instances, options: Any, epoch: int, steps: range) -> Any:
    batches = EpochBatches(run.train, run.args, epoch)
    shards = [
        batches.share(step % run.steps_per_epoch, instances.index, instances.count)
        for step in steps
    ]
    return poptorch.DataLoader(
        options,
        torch.cat(shards).tolist(),
        batch_size=replica_batch(run.args),
        num_workers=run.args.dataloader_workers,
        persistent_workers=False,
        auto_distributed_partitioning=False,  # the shards above are the partition
        collate_fn=partial(load, batches),
        worker_init_fn=outlast_sigterm,
    )


def outlast_sigterm(_worker: int) -> None:
    """Launchers signal the loader's workers too, but the step must end before the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))


@safe_printing()
@short_errors(OSError, FloatingPointError)
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    with short_errors(ImportError, ValueError):
        instances = Instances(args)
    with Run(args, instances.index, create_datasets, create_model) as run:
        run.share(instances.broadcast)
        if args.global_batch_size % args.num_replicas and not args.evaluate:
            raise UsageError(f"{args.num_replicas} replicas need equal shards; give --batch-size")
        run.announce("ipu", instances.count)
        module = WithLoss(run.model(), args.smoothing, edited_loss(args, len(run.test.classes)))
        lay_out_weights(module, torch.contiguous_format)
        if instances.hvd:
            instances.hvd.broadcast_parameters(module.state_dict(), root_rank=0)
        if args.precision == "fp16":
            module.half()
        validate = Validator(run, module, instances)
        scores, speed = (None, 0.0) if args.evaluate else train(run, module, instances, validate)
        if scores is None:
            scores = validate()
        scores_tta = validate(tta=True) if run.wants_tta() else None
        return run.finish(scores, speed, scores_tta)


if __name__ == "__main__":
    main()

"""train.py's job on Graphcore IPUs. Not run on IPU hardware: it is tested against a stand-in.

  python train_ipu.py --num-replicas 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py

One call of the compiled model does forward, backward and update, on all replicas and for several
steps. Its shapes are fixed and it has no Muon, so the recipes run at 32 px throughout, with SGD.
"""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from collections.abc import Sequence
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
from cifar_flags import at_least, build_parser, flag_group, parse_with_recipe, short_errors
from cifar_instances import Instances
from cifar_optim import learning_rate, parameter_groups, set_learning_rate
from cifar_run import Run
from cifar_validation import six_views

with suppress(ImportError):  # Instances says what is missing
    import poptorch

CPU = torch.device("cpu")


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "IPU")
    flag("--device-iterations", at_least(1), 1, "optimizer steps per call")
    flag("--precision", str, "auto", "auto is fp32", choices=["auto", "fp32", "fp16"])
    parser.set_defaults(optimizer="sgd", dataloader_workers=5, num_replicas=4)
    args = parse_with_recipe(parser, argv)
    if args.optimizer != "sgd":
        parser.error("an IPU has no Muon; use --optimizer sgd")
    args.precision = "fp16" if args.precision == "fp16" else "fp32"
    return args


class WithLoss(nn.Module):
    """An IPU backpropagates from a loss that is computed inside `forward`."""

    def __init__(self, model: nn.Module, smoothing: float) -> None:
        super().__init__()
        self.model, self.smoothing = model, smoothing

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        logits = self.model(images).float()
        if labels is None:
            return logits
        logs = F.log_softmax(logits, dim=1)  # PopTorch's cross-entropy has no smoothing
        own = logs.gather(1, labels.long().unsqueeze(1)).squeeze(1)
        losses = -(1 - self.smoothing) * own - self.smoothing * logs.mean(1)
        return logits, poptorch.identity_loss(losses, reduction="mean")


def to_input(images: Tensor, args: Namespace) -> Tensor:
    return (images.half() if args.precision == "fp16" else images).contiguous()


def load(batches: EpochBatches, indices: list[int]) -> tuple[Tensor, Tensor]:
    images, labels = batches.load(torch.tensor(indices))
    return to_input(images, batches.args), labels


class Validator:
    def __init__(self, run: Run, module: WithLoss, instances: Instances) -> None:
        self.run, self.module, self.instances = run, module, instances
        options = instances.options()
        self.rows = run.args.batch_size * options.replication_factor * options.device_iterations
        self.executor = poptorch.inferenceModel(module.eval(), options)

    def __call__(self, tta: bool = False) -> Scores:
        """Score every picture once. Calls are padded to the fixed shape, and cut back."""
        test, instances, meter = self.run.test, self.instances, ScoreMeter(CPU)
        self.module.eval()
        for start in range(0, len(test.labels), self.rows * instances.count):
            own = slice(
                start + instances.index * self.rows, start + (instances.index + 1) * self.rows
            )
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
    for epoch, steps in run.epochs():
        batches = EpochBatches(run.train, args, epoch)
        shares = [
            batches.share(s % run.steps_per_epoch, instances.index, instances.count) for s in steps
        ]
        loader = poptorch.DataLoader(
            options,
            torch.cat(shares).tolist(),
            batch_size=args.batch_size,
            num_workers=args.dataloader_workers,
            persistent_workers=False,
            auto_distributed_partitioning=False,  # the shares above are the partition
            collate_fn=partial(load, batches),
        )
        calls = iter(loader)
        meter = ScoreMeter(CPU, run.sums_before(steps.start))
        module.train()
        throughput.start()
        for step in run.progress(epoch, steps, meter):
            if step % iterations:
                continue  # the call before took this step too
            images, labels = next(calls)
            rate = learning_rate(args, step, run.total_steps)
            set_learning_rate(optimizer, rate)
            executor.setOptimizer(optimizer)  # or the device keeps the old rate
            logits, losses = executor(images, labels)
            meter.add(logits, labels, losses.mean() * len(labels))
            throughput.step(args.global_batch_size * iterations)
        throughput.stop()

        executor.copyWeightsToHost()
        if instances.hvd:
            # Each instance's BatchNorm statistics come from its own pictures. Keep instance 0's.
            instances.hvd.broadcast_parameters(module.state_dict(), root_rank=0)
            executor.copyWeightsToDevice()
        optimizer_state = optimizer.state_dict()  # read from the device while it is attached
        executor.detachFromDevice()
        scores, meter = validate(), instances.total(meter)
        run.log_epoch(steps.stop, rate, throughput.lap(), meter.scores(), scores)
        run.save(module.model, optimizer_state, steps.stop, meter)
    return scores, throughput.overall()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(ImportError, ValueError):
        instances = Instances(args)
        if not args.batch_size and args.global_batch_size % args.num_replicas:
            raise ValueError(f"{args.num_replicas} replicas need equal shares; give --batch-size")
    args.batch_size = args.batch_size or args.global_batch_size // args.num_replicas
    if args.max_steps:  # a call cannot stop halfway
        args.max_steps = math.ceil(args.max_steps / args.device_iterations) * args.device_iterations

    with Run(args, instances.index) as run, short_errors(OSError, FloatingPointError):
        run.share(instances.broadcast)
        run.announce("ipu", instances.count)
        module = WithLoss(run.model(), args.smoothing)
        if instances.hvd:
            instances.hvd.broadcast_parameters(module.state_dict(), root_rank=0)
        if args.precision == "fp16":
            module.half()
        validate = Validator(run, module, instances)
        scores, speed = (None, 0.0) if args.evaluate else train(run, module, instances, validate)
        scores_tta = validate(tta=True) if run.wants_tta() else None
        run.finish(scores or validate(), speed, scores_tta)


if __name__ == "__main__":
    main()

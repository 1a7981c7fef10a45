"""train.py's job under Horovod, with the same seams, recipes, flags and run folder.

  horovodrun -np 2 python train_horovod.py --recipe quick

DistributedDataParallel wraps the model; Horovod wraps the optimizer. The rest is broadcasts at
the start, and one broadcast and one sum for each validation.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
from torch import nn

from common.meters import ScoreMeter, Scores, Throughput  # copy common/ with this folder

from cifar_batches import EpochBatches
from cifar_flags import Config, add_device_flags, build_parser, parse_with_recipe
from cifar_machine import choose_precision, tune
from cifar_optim import learning_rate
from cifar_run import Run
from cifar_validation import score_share
from plumbing import (
    Sigterm,
    UsageError,
    agreed_precision,
    autocast,
    choose_device,
    safe_printing,
    short_errors,
)
from seams import check_mean_loss, lay_out_weights, seed_everything, set_learning_rate
from train import compute_loss, create_datasets, create_model, create_optimizer

try:
    import horovod.torch as hvd
except ImportError:  # --help needs no Horovod
    hvd = None


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = build_parser(__doc__)
    add_device_flags(parser)
    return parse_with_recipe(parser, argv)


def total(meter: ScoreMeter) -> ScoreMeter:
    meter.sums = hvd.allreduce(meter.sums, op=hvd.Sum)  # Horovod's default is the average
    return meter


def any_rank(vote: bool) -> bool:
    return bool(hvd.allreduce(torch.tensor(int(vote)), op=hvd.Sum))


def train(run: Run, model: nn.Module, device: torch.device) -> tuple[Scores | None, float]:
    """Take the run's remaining steps. Return the last validation's scores and images a second."""
    args, data = run.args, run.train.to(device)
    check_mean_loss(compute_loss, args, len(data.classes), device)
    # Each gradient is averaged over the ranks as soon as backward has made it.
    optimizer = hvd.DistributedOptimizer(create_optimizer(model, args), model.named_parameters())
    run.adopt_optimizer(optimizer, model)
    scaler_class: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    scaler = scaler_class(enabled=args.precision == "fp16")
    scaler.load_state_dict(run.checkpoint.get("scaler") or scaler.state_dict())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    if optimizer.state:  # to fill an empty one, Horovod would take a step of its own
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    forward: Any = torch.compile(model) if args.compile else model

    scores, throughput = None, Throughput(device)
    with Sigterm() as sigterm:
        for epoch, steps in run.epochs():
            batches = EpochBatches(data, args, epoch)
            meter = ScoreMeter(device, run.sums_before(steps.start))
            model.train()
            throughput.start()
            for step in run.progress(epoch, steps, meter):
                seed_everything(args.seed, step, hvd.rank())  # for dropout
                indices = batches.share(step % run.steps_per_epoch, hvd.rank(), hvd.size())
                images, labels = batches.load(indices, small=step < run.small_steps)
                rate = learning_rate(args, step, run.total_steps)
                set_learning_rate(optimizer, rate)

                with autocast(device, args.precision):
                    logits = forward(images).float()
                loss_sum = compute_loss(logits, labels, args) * len(labels)
                optimizer.zero_grad()
                scaler.scale(loss_sum * hvd.size() / args.global_batch_size).backward()
                optimizer.synchronize()  # the scaler must see the averages, so that all ranks agree
                with optimizer.skip_synchronize():
                    scaler.step(optimizer)
                scaler.update()

                meter.add(logits, labels, loss_sum)
                throughput.step(args.global_batch_size)
                if any_rank(sigterm.received):
                    break
            throughput.stop()

            done, meter = step + 1, total(meter)
            # Each rank's BatchNorm statistics come from its own images. Score and save rank 0's.
            hvd.broadcast_parameters(dict(model.named_buffers()), root_rank=0)
            scores = run.validate_and_save(
                lambda: validate(run, model, device),
                model,
                optimizer.state_dict(),
                done,
                meter,
                scaler=scaler.state_dict(),
            )
            run.log_epoch(done, rate, throughput.lap(), meter.scores(), scores)
            if any_rank(sigterm.received):  # this also waits until all have saved
                run.stop(done)
    return scores, throughput.overall()


def validate(run: Run, model: nn.Module, device: torch.device, tta: bool = False) -> Scores:
    args, test = run.args, run.test.to(device)
    meter = score_share(model, test, args.precision, hvd.rank(), hvd.size(), tta, args.hurry)
    return total(meter).scores()


@safe_printing()
@short_errors(OSError, FloatingPointError)
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    if hvd is None:
        raise UsageError("this script needs Horovod, which docs/horovod.md says how to install")
    hvd.init()
    device = choose_device(args.device, hvd.local_rank())
    args.num_replicas = hvd.size()  # the launcher decides
    torch.set_num_threads(max(1, torch.get_num_threads() // hvd.local_size()))
    tune(device)

    with Run(args, hvd.rank(), create_datasets, create_model) as run:
        run.share(hvd.broadcast_object)
        choices = hvd.allgather_object(choose_precision(args.precision, device))
        args.precision = agreed_precision(choices)
        if args.precision == "fp16" and device.type != "cuda":
            raise UsageError("under Horovod, --precision fp16 needs a GPU")
        run.announce(device.type, hvd.size())
        model = run.model().to(device)
        lay_out_weights(model, torch.contiguous_format)  # Horovod sends only contiguous tensors
        scores, speed = (None, 0.0) if args.evaluate else train(run, model, device)
        if scores is None:
            scores = validate(run, model, device)
        scores_tta = validate(run, model, device, tta=True) if run.wants_tta() else None
        return run.finish(scores, speed, scores_tta)


if __name__ == "__main__":
    main()

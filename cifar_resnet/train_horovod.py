"""train.py's job under Horovod, with the same recipes, flags and run folder.

  horovodrun -np 2 python train_horovod.py --recipe quick

DistributedDataParallel wraps the model; Horovod wraps the optimizer. The rest is three broadcasts
at the start, and one broadcast and one sum for each validation.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.nn.functional as F
from torch import nn

from common.meters import ScoreMeter, Scores, Throughput  # copy common/ with this folder

from cifar_batches import EpochBatches
from cifar_flags import add_device_flags, build_parser, parse_with_recipe, short_errors
from cifar_machine import autocast, choose_device, choose_precision, tune
from cifar_optim import MuonSGD, learning_rate, parameter_groups, set_learning_rate
from cifar_run import Run
from cifar_validation import score_share

try:
    import horovod.torch as hvd
except ImportError:  # --help needs no Horovod
    hvd = None


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = build_parser(__doc__)
    add_device_flags(parser)
    return parse_with_recipe(parser, argv)


def total(meter: ScoreMeter) -> ScoreMeter:
    meter.sums = hvd.allreduce(meter.sums, op=hvd.Sum)  # Horovod's default is the average
    return meter


def train(run: Run, model: nn.Module, device: torch.device) -> tuple[Scores | None, float]:
    """Take the run's remaining steps. Return the last validation's scores and images a second."""
    args, data = run.args, run.train.to(device)
    # Each gradient is averaged over the ranks as soon as backward has made it.
    optimizer = hvd.DistributedOptimizer(
        MuonSGD(parameter_groups(model, args)), model.named_parameters()
    )
    scaler_class: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    scaler = scaler_class(enabled=args.precision == "fp16")
    if run.checkpoint:
        run.restore_optimizer(optimizer)
        scaler.load_state_dict(run.checkpoint.get("scaler") or scaler.state_dict())
    for state in optimizer.state.values():  # train.py saves them channels-last
        state["velocity"] = state["velocity"].contiguous()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    forward: Any = torch.compile(model) if args.compile else model

    scores, throughput = None, Throughput(device)
    for epoch, steps in run.epochs():
        batches = EpochBatches(data, args, epoch)
        meter = ScoreMeter(device, run.sums_before(steps.start))
        model.train()
        throughput.start()
        for step in run.progress(epoch, steps, meter):
            indices = batches.share(step % run.steps_per_epoch, hvd.rank(), hvd.size())
            images, labels = batches.load(indices, step < args.small_share * run.total_steps)
            rate = learning_rate(args, step, run.total_steps)
            set_learning_rate(optimizer, rate)

            with autocast(device, args.precision):
                logits = forward(images).float()
            loss = F.cross_entropy(logits, labels, label_smoothing=args.smoothing, reduction="sum")
            optimizer.zero_grad()
            scaler.scale(loss * hvd.size() / args.global_batch_size).backward()
            optimizer.synchronize()  # the scaler must see the averages, so that all ranks agree
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()

            meter.add(logits, labels, loss)
            throughput.step(args.global_batch_size)
        throughput.stop()

        scores, meter = validate(run, model, device), total(meter)
        run.log_epoch(steps.stop, rate, throughput.lap(), meter.scores(), scores)
        run.save(model, optimizer.state_dict(), steps.stop, meter, scaler=scaler.state_dict())
    return scores, throughput.overall()


def validate(run: Run, model: nn.Module, device: torch.device, tta: bool = False) -> Scores:
    # Each rank's BatchNorm statistics come from its own pictures. Score and save rank 0's.
    hvd.broadcast_parameters(dict(model.named_buffers()), root_rank=0)
    test, precision = run.test.to(device), run.args.precision
    return total(score_share(model, test, precision, hvd.rank(), hvd.size(), tta)).scores()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(ValueError):
        if hvd is None:
            raise ValueError("this script needs Horovod, which README.md says how to install")
        hvd.init()
        device = choose_device(args.device, hvd.local_rank())
        args.num_replicas = hvd.size()  # the launcher decides
        args.precision = choose_precision(args.precision, device)
        if args.precision == "fp16" and device.type != "cuda":
            raise ValueError("under Horovod, --precision fp16 needs a GPU")
    torch.set_num_threads(max(1, torch.get_num_threads() // hvd.local_size()))

    with Run(args, hvd.rank()) as run, short_errors(OSError, FloatingPointError):
        tune(device)
        run.share(hvd.broadcast_object)
        run.announce(device.type, hvd.size())
        model = run.model().to(device)  # not channels-last: Horovod sends only contiguous tensors
        scores, speed = (None, 0.0) if args.evaluate else train(run, model, device)
        scores_tta = validate(run, model, device, tta=True) if run.wants_tta() else None
        run.finish(scores or validate(run, model, device), speed, scores_tta)


if __name__ == "__main__":
    main()

"""Train a small ResNet on CIFAR-10, in one process or data-parallel in several.

python train.py --recipe quick
python train.py --num-replicas 2
torchrun --standalone --nproc-per-node 2 train.py
python train.py --evaluate runs/cifar_resnet/1/checkpoint-instance-0.pt
"""

from __future__ import annotations

import os
import re
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive past its end
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common.meters import ScoreMeter, Scores, Throughput  # copy common/ with this folder

from cifar_batches import EpochBatches
from cifar_flags import add_device_flags, build_parser, parse_with_recipe, short_errors
from cifar_machine import autocast, choose_device, choose_precision, tune
from cifar_optim import MuonSGD, learning_rate, parameter_groups, set_learning_rate
from cifar_run import Run
from cifar_validation import score_share

PEER_ERRORS = re.compile("gloo|pair closure", re.I)  # gloo raises plain RuntimeErrors


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = build_parser(__doc__)
    add_device_flags(parser)
    for word in sys.argv[1:] if argv is None else argv:
        if word.partition("=")[0] == "--device-iterations":
            parser.error("--device-iterations is for IPUs: use train_ipu.py")
    return parse_with_recipe(parser, argv)


def train(run: Run, model: nn.Module, device: torch.device) -> tuple[Scores | None, float]:
    """Take the run's remaining steps. Return the last validation's scores and images a second."""
    args, rank, world_size = run.args, run.instance, run.args.num_replicas
    data = run.train.to(device)
    optimizer = MuonSGD(parameter_groups(model, args))
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    if run.checkpoint:
        run.restore_optimizer(optimizer)
        scaler.load_state_dict(run.checkpoint.get("scaler") or scaler.state_dict())

    forward: Any = replicate(model, device) if world_size > 1 else model
    forward = torch.compile(forward) if args.compile else forward

    scores, throughput = None, Throughput(device)
    for epoch, steps in run.epochs():
        batches = EpochBatches(data, args, epoch)
        meter = ScoreMeter(device, run.sums_before(steps.start))
        model.train()
        throughput.start()
        for step in run.progress(epoch, steps, meter):
            indices = batches.share(step % run.steps_per_epoch, rank, world_size)
            images, labels = batches.load(indices, step < args.small_share * run.total_steps)
            rate = learning_rate(args, step, run.total_steps)
            set_learning_rate(optimizer, rate)

            with autocast(device, args.precision):
                logits = forward(images).float()
            loss = F.cross_entropy(logits, labels, label_smoothing=args.smoothing, reduction="sum")
            optimizer.zero_grad()
            # Averaged over the replicas, this is the global batch's mean, even if shares differ.
            scaler.scale(loss * world_size / args.global_batch_size).backward()
            scaler.step(optimizer)
            scaler.update()

            meter.add(logits, labels, loss)
            throughput.step(args.global_batch_size)
        throughput.stop()

        scores = validate(run, model, device)
        meter = meter.total()
        run.log_epoch(steps.stop, rate, throughput.lap(), meter.scores(), scores)
        run.save(model, optimizer.state_dict(), steps.stop, meter, scaler=scaler.state_dict())
    return scores, throughput.overall()


def replicate(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    """Wrap the model so that backward averages the replicas' gradients."""
    replicated = DistributedDataParallel(model)
    # DDP regroups the gradients after its first pass, which changes the order of their sums.
    # Throwing that pass away makes a resumed run round exactly as an unbroken one.
    replicated.eval()(torch.zeros(1, 3, 32, 32, device=device)).sum().backward()
    return replicated.train()


def validate(run: Run, model: nn.Module, device: torch.device, tta: bool = False) -> Scores:
    args = run.args
    if args.num_replicas > 1:
        # Each replica's BatchNorm statistics come from its own pictures. Score and save rank 0's.
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)
    test = run.test.to(device)
    meter = score_share(model, test, args.precision, run.instance, args.num_replicas, tta)
    return meter.total().scores()


def broadcast(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


@contextmanager
def connected(run: Run, device: torch.device, rendezvous: str) -> Iterator[None]:
    args, rank = run.args, run.instance
    tune(device)
    if args.num_replicas == 1:
        yield
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=args.num_replicas)
        run.share(broadcast)
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not PEER_ERRORS.search(str(error)):
            raise
        raise OSError(f"rank {rank} lost a peer: {str(error).splitlines()[0]}") from error
    dist.destroy_process_group()  # not after an error: NCCL would wait for peers that wait for us


def replica(rank: int, args: Namespace, rendezvous: str = "env://") -> None:
    """One process's part of the job, from start to end."""
    with short_errors(ValueError):
        device = choose_device(args.device, int(os.environ.get("LOCAL_RANK", rank)))
    args.precision = choose_precision(args.precision, device)
    failures = short_errors(OSError, FloatingPointError)
    with Run(args, rank) as run, failures, connected(run, device, rendezvous):
        run.announce(device.type, args.num_replicas)
        if args.dataloader_workers is not None:
            run.say("note: --dataloader-workers matters only on IPUs; the data stays on the device")

        model: Any = run.model()
        model.to(device, memory_format=torch.channels_last)
        scores, speed = (None, 0.0) if args.evaluate else train(run, model, device)
        scores_tta = validate(run, model, device, tta=True) if run.wants_tta() else None
        run.finish(scores or validate(run, model, device), speed, scores_tta)


def spawn(args: Namespace) -> None:
    """Start the replicas on this machine, after checking once what each would complain of."""
    with Run(args) as run:
        args.output = run.folder
    del run  # frees this process's copy of the data
    threads = max(1, torch.get_num_threads() // args.num_replicas)
    with tempfile.TemporaryDirectory() as meeting, short_errors():
        rendezvous = Path(meeting, "store").as_uri()
        try:
            mp.spawn(spawned, (args, rendezvous, threads), args.num_replicas, daemon=True)
        except mp.ProcessExitedException as ended:  # the other replicas have been stopped too
            sys.exit(ended.exit_code if ended.exit_code > 0 else f"error: {ended}")


def spawned(rank: int, args: Namespace, rendezvous: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end quietly: the parent reports it
    torch.set_num_threads(threads)  # the replicas share the cores out
    replica(rank, args, rendezvous)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if "LOCAL_RANK" in os.environ:  # under torchrun, the launcher decides
        args.num_replicas = int(os.environ["WORLD_SIZE"])
        replica(int(os.environ["RANK"]), args)
        return
    with short_errors(ValueError):
        gpus = torch.cuda.device_count() if choose_device(args.device).type == "cuda" else 0
        args.num_replicas = args.num_replicas or min(gpus, 4) or 1
        choose_device(args.device, args.num_replicas - 1)  # the last replica needs one too
    if args.num_replicas == 1:
        replica(0, args)
    else:
        spawn(args)


if __name__ == "__main__":
    main()

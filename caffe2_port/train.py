"""Caffe2's ImageNet trainer in PyTorch. It takes that trainer's commands, databases and .mdl files.

python train.py --train_data null
python train.py --train_data train_lmdb --test_data val_lmdb --num_gpus 2
python train.py --train_data train_lmdb --load_model_path resnext_model_30.mdl
python train.py --test_data val_lmdb --evaluate resnext_model_90.mdl
"""

from __future__ import annotations

import copy
import faulthandler
import itertools
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.meters import ScoreMeter, Scores, Throughput, progress  # copy common/ with this folder

from c2_flags import build_parser, parse_and_reconcile, short_errors
from c2_input import evaluation_keys, load, null_batch, training_keys
from c2_machine import autocast, choose_device, choose_precision, choose_workers, tune
from c2_networks import TINY_SIZE
from c2_optimizer import Caffe2SGD, learning_rate
from c2_rendezvous import meet, process_group
from c2_run import Run

MAX_LOSS = 40  # Caffe2's sign of divergence
CHECK_STEPS = 20  # between looks at the loss, each of which makes a GPU wait


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    return parse_and_reconcile(build_parser(__doc__), argv)


def training_batches(
    run: Run, steps: range, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    if run.train is None:
        return itertools.repeat(null_batch(run.args, device))
    count, index = len(run.train), run.rank % run.args.num_devices
    return load(run.train, (training_keys(count, run.args, index, step) for step in steps), device)


def train(run: Run, network: nn.Module, device: torch.device) -> tuple[Scores | None, float]:
    """Take the run's remaining steps. Return the last test scores and images a second."""
    args = run.args
    optimizer = Caffe2SGD(network, args.weight_decay, run.checkpoint.get("momentum", {}))
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    scaler.load_state_dict(run.checkpoint.get("scaler") or scaler.state_dict())
    forward: Any = replicate(network, args, device) if run.world_size > 1 else network
    forward = torch.compile(forward) if args.compile else forward

    scores, throughput = None, Throughput(device)
    for epoch, steps in run.epochs():
        batches = training_batches(run, steps, device)
        meter = ScoreMeter(device, run.sums_before(steps.start))
        network.train()
        throughput.start()
        for step in run.progress(epoch, steps, meter):
            rate = learning_rate(args.base_learning_rate, step, run.steps_per_epoch)
            for group in optimizer.param_groups:
                group["lr"] = rate

            with watchdog(args, "first_iter_timeout" if step == steps.start else "timeout"):
                images, labels = next(batches)
                with autocast(device, args.precision):
                    logits = forward(images).float()
                loss = F.cross_entropy(logits, labels)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()

                meter.add(logits, labels, loss * len(labels))
                if step % CHECK_STEPS == 0:
                    check_loss(run, loss, step, torch.inf)
            throughput.step(run.global_batch_size)
        throughput.stop()

        # The last update, or an overflow that the scaler skipped, can spoil weights or statistics.
        spoilt = sum(tensor.sum() * 0 for tensor in network.state_dict().values())
        check_loss(run, loss + spoilt, steps.stop - 1, MAX_LOSS)
        scores, meter = evaluate(run, network, device), meter.total()
        state = {"step": steps.stop, "state_dict": network.state_dict()}
        state.update(momentum=optimizer.momentum, scaler=scaler.state_dict())
        state.update(train_sums=meter.sums.tolist())
        run.end_epoch(rate, throughput.lap(), meter.scores(), scores, **state)
    return scores, throughput.overall()


def replicate(network: nn.Module, args: Namespace, device: torch.device) -> DistributedDataParallel:
    """Wrap the network so that backward averages the gradients of all devices and shards."""
    replicated = DistributedDataParallel(network)
    # DDP regroups the gradients after its first pass, which changes the order of their sums.
    # Throwing that pass away makes a resumed run round exactly as an unbroken one.
    replicated.eval()(null_batch(args, device)[0][:1]).sum().backward()
    return replicated.train()


@contextmanager
def watchdog(args: Namespace, flag: str) -> Iterator[None]:
    """If the block outlasts the flag's seconds, show where every thread stands, and end."""

    def bark() -> None:
        print(
            f"error: a step outlasted --{flag} {getattr(args, flag)}", file=sys.stderr, flush=True
        )
        faulthandler.dump_traceback()
        os._exit(1)  # the main thread is stuck, so no exception would reach it

    timer = threading.Timer(getattr(args, flag), bark)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def check_loss(run: Run, loss: Tensor, step: int, limit: float) -> None:
    """All ranks look at the same mean, so that they stop together."""
    mean = loss.detach() / run.world_size
    if run.world_size > 1:
        dist.all_reduce(mean)
    if not mean < limit:
        if run.rank > 0:
            raise SystemExit(2)
        raise FloatingPointError(
            f"the loss diverged to {mean:.4g} by step {step + 1}, which was not saved; lower --lr"
        )


@torch.no_grad()
def evaluate(run: Run, network: nn.Module, device: torch.device) -> Scores | None:
    """Score every test record once, over all ranks."""
    args = run.args
    if run.test is None:
        return None
    if run.world_size > 1:
        # Each device's BatchNorm statistics come from its own pictures. Score rank 0's.
        for buffer in network.buffers():
            dist.broadcast(buffer, src=0)
    if args.eval_batch_stats:
        network = copy.deepcopy(network)  # Caffe2 let the test set into the saved statistics
    count = min(len(run.test), args.test_epoch_size or len(run.test))
    keys = evaluation_keys(count, args.batch_size // args.num_devices, run.rank, run.world_size)
    meter, batches = ScoreMeter(device), load(run.test, keys, device)
    for images, labels in progress(batches, "validation", len(keys), show=run.rank == 0):
        network.train(args.eval_batch_stats and (len(labels) > 1 or args.image_size > TINY_SIZE))
        with autocast(device, args.precision):
            meter.add(network(images), labels)
    return meter.total().scores()


def replica(index: int, args: Namespace, token: str | None = None) -> None:
    """The part of this shard's device number `index`, from start to end."""
    device = choose_device(args.device, args.gpus[index])
    tune(device)
    rank = args.shard_id * args.num_devices + index
    with (
        Run(args, rank) as run,
        short_errors(OSError, FloatingPointError),
        process_group(args, rank, device, token or meet(args)),
    ):
        run.share()
        network = run.network().to(device)
        # On mixed GPUs, a scaled fp16 gradient must not be averaged with an unscaled one.
        choices = [choose_precision(args.precision, device, network)] * run.world_size
        if run.world_size > 1:
            dist.all_gather_object(choices, choices[0])
        args.precision = choices[0] if len(set(choices)) == 1 else "fp32"
        if args.workers is None:
            args.workers = choose_workers(device, args.local_processes)
        run.announce(device)
        scores, speed = (None, 0.0) if args.evaluate else train(run, network, device)
        run.finish(scores or evaluate(run, network, device), speed)


def spawn(args: Namespace) -> None:
    """Start a process for each device, after checking once what each would complain of."""
    with Run(copy.copy(args), args.shard_id * args.num_devices) as run:
        args.output = run.folder if run.rank == 0 else None
    del run  # frees this process's copy of the checkpoint
    threads = max(1, torch.get_num_threads() // args.num_devices)
    with short_errors(OSError):
        try:
            mp.spawn(spawned, (args, meet(args), threads), args.num_devices)
        except mp.ProcessExitedException as ended:  # the other devices have been stopped too
            sys.exit(ended.exit_code if ended.exit_code > 0 else f"error: {ended}")
        finally:
            for child in mp.active_children():
                child.terminate()


def spawned(index: int, args: Namespace, token: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end quietly: the parent reports it
    torch.set_num_threads(threads)  # the devices share the cores out
    replica(index, args, token)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(ValueError):
        choose_device(args.device, max(args.gpus))
    if args.num_devices == 1:
        replica(0, args)
    else:
        spawn(args)


if __name__ == "__main__":
    main()

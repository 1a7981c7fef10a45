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
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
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
from torch.optim import Optimizer

from common.locking import read_result  # copy common/ with this folder
from common.meters import ScoreMeter, Scores, Throughput, progress

from c2_checkpoint import Checkpoint, optimizer_state
from c2_flags import Config, build_parser, parse_and_reconcile
from c2_input import evaluation_keys, null_batch, training_keys
from c2_machine import tune
from c2_networks import TINY_SIZE, caffe2_network
from c2_optimizer import Caffe2SGD, learning_rate
from c2_rendezvous import make_vote, meet, process_group
from c2_run import Run
from image_folder import DataWait
from plumbing import (
    SIGTERM_STATUS,
    Sigterm,
    UsageError,
    autocast,
    choose_device,
    safe_printing,
    short_errors,
)
from seams import check_mean_loss, seed_everything, set_learning_rate

MAX_LOSS = 40  # Caffe2's sign of divergence, at an epoch's end
CHECK_STEPS = 20  # between looks at the loss, each of which makes a GPU wait

# The seams. Changing one of them is the whole edit: see "Make it yours" in README.md.


def create_model(args: Config, num_classes: int) -> nn.Module:
    """Any module from normalised images (N, blue-green-red, H, W) to logits (N, num_classes)."""
    return caffe2_network(args, num_classes)


def create_optimizer(model: nn.Module, args: Config) -> Optimizer:
    """Any optimizer. Each group follows the schedule, from its own learning rate or from --lr."""
    return Caffe2SGD(model, args.weight_decay)


def compute_loss(logits: Tensor, labels: Tensor, args: Config) -> Tensor:
    """The batch's mean."""
    return F.cross_entropy(logits, labels)


def parse_args(argv: Sequence[str] | None = None) -> Config:
    return parse_and_reconcile(build_parser(__doc__), argv)


def training_batches(
    run: Run, steps: range, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    if run.train is None:
        return itertools.repeat(null_batch(run.args, device))
    count, index = len(run.train), run.rank % run.args.num_devices
    keys = (training_keys(count, run.args, index, step) for step in steps)
    return run.batches(run.train, keys, device)


def make_step(
    run: Run, network: nn.Module, optimizer: Optimizer, scaler: Any, device: torch.device
) -> Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]:
    """The function that takes one optimizer step, and returns the logits and the loss."""
    args = run.args
    forward: Any = replicate(network, args, device) if run.world_size > 1 else network
    if args.compile:
        forward = torch.compile(forward)

    def step(images: Tensor, labels: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        with autocast(device, args.precision):
            logits = forward(images).float()
        loss = compute_loss(logits, labels, args)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        set_learning_rate(optimizer, rate)
        scaler.step(optimizer)
        scaler.update()
        return logits.detach(), loss.detach()

    return step


def train(run: Run, network: nn.Module, device: torch.device) -> tuple[Scores | None, float]:
    """Take the run's remaining steps. Return the last test scores and images a second."""
    args = run.args
    check_mean_loss(compute_loss, args, args.num_labels, device)
    optimizer = create_optimizer(network, args)
    run.adopt_optimizer(optimizer, network)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    scaler.load_state_dict(run.checkpoint.get("scaler") or scaler.state_dict())
    take_step = make_step(run, network, optimizer, scaler, device)
    any_rank = make_vote(run.world_size, device)
    data_wait = DataWait("--workers", run.say, remedy="write the database with `make_db.py --raw`")

    scores, throughput = None, Throughput(device)
    with Sigterm() as sigterm:
        for epoch, steps in run.epochs():
            batches = data_wait.watch(training_batches(run, steps, device))
            meter = ScoreMeter(device, run.sums_before(steps.start))
            network.train()
            throughput.start()
            for step in run.progress(epoch, steps, meter):
                seed_everything(args.seed, step, run.rank)  # for dropout
                rate = learning_rate(args.base_learning_rate, step, run.steps_per_epoch)
                with watchdog(args, "first_iter_timeout" if step == steps.start else "timeout"):
                    images, labels = next(batches)
                    logits, loss = take_step(images, labels, rate)
                    meter.add(logits, labels, loss * len(labels))
                    if step % CHECK_STEPS == 0:
                        check_loss(run, loss, step, math.inf)
                    throughput.step(run.global_batch_size)
                    if any_rank(sigterm.received):
                        break
            throughput.stop()

            done, meter = step + 1, meter.total()
            complete = done == steps.stop  # only SIGTERM stops sooner
            check_loss(run, loss, step, MAX_LOSS if complete else math.inf)
            state = optimizer_state(optimizer) | Checkpoint(
                state_dict=network.state_dict(),
                scaler=scaler.state_dict(),
                step=done,
                train_sums=meter.sums.tolist(),
            )
            with run.saving(state):  # first, so that a validation that fails costs no training
                scores = evaluate(run, network, device) if complete else None
                if scores:
                    check_loss(run, torch.tensor(scores.loss, device=device), step, math.inf)
            if complete:
                run.log_epoch(done, rate, throughput.lap(), meter.scores(), scores)
            if any_rank(sigterm.received):  # this also waits until rank 0 has saved
                run.stop(done)
    return scores, throughput.overall()


@torch.no_grad()
def evaluate(run: Run, network: nn.Module, device: torch.device) -> Scores | None:
    """Score every test record once, over all ranks."""
    args = run.args
    if run.test is None:
        return None
    if run.world_size > 1:
        # Each device's BatchNorm statistics come from its own images. Score rank 0's.
        for buffer in network.buffers():
            dist.broadcast(buffer, src=0)
    if args.eval_batch_stats:
        network = copy.deepcopy(network)  # Caffe2 let the test set into the saved statistics
    count = min(len(run.test), args.test_epoch_size or len(run.test))
    keys = evaluation_keys(count, args.batch_size // args.num_devices, run.rank, run.world_size)
    meter, batches = ScoreMeter(device), run.batches(run.test, keys, device)
    for images, labels in progress(batches, "validation", len(keys), show=run.rank == 0):
        has_statistics = len(labels) > 1 or args.image_size > TINY_SIZE
        network.train(args.eval_batch_stats and has_statistics)
        with autocast(device, args.precision):
            meter.add(network(images), labels)
    return meter.total().scores()


def check_loss(run: Run, loss: Tensor, step: int, limit: float) -> None:
    """Stop if the loss has diverged. All ranks look at the same mean, so they stop together."""
    mean = loss.detach() / run.world_size
    if run.world_size > 1:
        dist.all_reduce(mean)
    if not -math.inf < mean < limit:
        value = f"{mean:.4g}, over Caffe2's limit of {limit}" if mean.isfinite() else "not finite"
        raise FloatingPointError(
            f"training diverged: the loss is {value} at step {step + 1}, "
            "which was not saved; lower --lr"
        )


@contextmanager
def watchdog(args: Config, flag: str) -> Iterator[None]:
    """If the block outlasts the flag's seconds, show where every thread stands, and end."""
    seconds = getattr(args, flag)

    def end_process() -> None:
        print(f"error: a step outlasted --{flag} {seconds}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback()
        os._exit(1)  # the main thread is stuck, so no exception would reach it

    timer = threading.Timer(seconds, end_process)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


# Data parallelism: a shard is a machine, and each of its devices is a process.


def replicate(network: nn.Module, args: Config, device: torch.device) -> DistributedDataParallel:
    """Wrap the network so that backward averages the gradients of all devices and shards."""
    replicated = DistributedDataParallel(network)
    # DDP regroups the gradients after its first pass, which changes the order of their sums.
    # Throwing that pass away makes a resumed run round exactly as an uninterrupted one.
    images, _ = null_batch(args, device)
    replicated.eval()(images[:1]).sum().backward()
    return replicated.train()


@safe_printing()
def replica(index: int, args: Config, token: str | None = None) -> dict[str, Any]:
    """The part of this shard's device number `index`, from start to end."""
    with short_errors(OSError, FloatingPointError):
        device = choose_device(args.device, args.gpus[index])
        tune(device)
        rank = args.shard_id * args.num_devices + index
        run = Run(args, rank, create_model)
        with run, process_group(args, rank, device, token or meet(args)):
            run.share()
            network = run.network().to(device)
            run.fit_to(device, network)
            run.announce(device)
            scores, speed = (None, 0.0) if args.evaluate else train(run, network, device)
            if scores is None:
                scores = evaluate(run, network, device)
            return run.finish(scores, speed)


def spawn(args: Config) -> dict[str, Any]:
    """Start a process for each device, after checking once what each would complain of."""
    with safe_printing(), Run(copy.copy(args), args.shard_id * args.num_devices) as run:
        args.output = run.folder if run.rank == 0 else None
    del run  # frees this process's copy of the checkpoint
    threads = max(1, torch.get_num_threads() // args.num_devices)
    with short_errors(OSError):
        devices = mp.spawn(spawned, (args, meet(args), threads), args.num_devices, join=False)
        wait_for(devices)
    return {**read_result(args.output), "run_folder": str(args.output)} if args.output else {}


def wait_for(devices: mp.ProcessContext) -> None:
    """Pass SIGTERM on to the devices' processes, and end as the first that fails does."""
    try:
        with Sigterm() as sigterm:
            while not devices.join(timeout=0.1):
                if sigterm.received:
                    sigterm.received = False
                    devices.processes[0].terminate()  # the ranks vote, so tell one
    except mp.ProcessExitedException as ended:  # the other devices have been stopped too
        if ended.exit_code == -signal.SIGTERM:  # before the first step, with nothing to save
            sys.exit(SIGTERM_STATUS)
        if ended.exit_code < 0:
            raise UsageError(f"lost a device's process: {ended}") from ended
        sys.exit(ended.exit_code)
    finally:
        for process in devices.processes:
            process.kill()


def spawned(index: int, args: Config, token: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end quietly: the parent reports it
    torch.set_num_threads(threads)  # the devices split the cores
    replica(index, args, token)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    args = parse_args(argv)
    with short_errors():
        choose_device(args.device, max(args.gpus))
    return replica(0, args) if args.num_devices == 1 else spawn(args)


if __name__ == "__main__":
    main()

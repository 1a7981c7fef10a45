"""Train a torchvision classifier on an image folder, on machines that may come and go.

  python train.py DIR
  python train.py DIR --weights timm/resnet18.a1_in1k
  TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node 2 \\
      --max-restarts 10 train.py DIR

The same command always goes on from the newest checkpoint. README.md shows several nodes.
"""

from __future__ import annotations

import math
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.meters import ScoreMeter, Scores, Throughput, progress  # copy common/ with this folder

from elastic_checkpoint import set_momentum
from elastic_cluster import Cluster
from elastic_data import EpochPlan, load, validation_keys
from elastic_flags import build_parser, parse_with_defaults, short_errors
from elastic_machine import autocast, choose_device, choose_precision, choose_workers, tune
from elastic_run import Run
from image_folder import mix_seeds, normalise, readable


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    return parse_with_defaults(build_parser(__doc__), argv)


def learning_rate(args: Namespace, step: int, steps_per_epoch: int) -> float:
    """The rate of step 0, 1, 2..."""
    epochs = step / steps_per_epoch
    if args.lr_schedule == "cosine":
        decay = (1 + math.cos(math.pi * epochs / args.epochs)) / 2
    else:
        decay = 0.1 ** (epochs // 30)
    warm_up = min(1, (step + 1) / max(1, args.warmup_epochs * steps_per_epoch))
    return args.lr * warm_up * decay


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # On MPS, a copy that does not block may read freed memory.
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_input(images: Tensor, device: torch.device) -> Tensor:
    return normalise(upload(images, device).to(memory_format=torch.channels_last))


class Trainer:
    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.args, self.cluster, self.device = run, run.args, run.cluster, device
        args, model = run.args, run.model
        self.optimizer = torch.optim.SGD(
            model.parameters(), args.lr, args.momentum, weight_decay=args.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
        set_momentum(self.optimizer, run.state.pop("optimizer", None))
        self.scaler.load_state_dict(run.state.pop("scaler", None) or self.scaler.state_dict())

        self.norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        self.blank = torch.zeros(1, 3, args.image_size, args.image_size, dtype=torch.uint8)
        self.forward: Any = model
        self.no_sync: Any = nullcontext
        if self.cluster.world_size > 1:
            self.forward = DistributedDataParallel(model)
            self.no_sync = self.forward.no_sync
            # DDP regroups the gradients after its first pass, which changes the order of their
            # sums. Throwing that pass away makes a resumed run round exactly as an unbroken one.
            self.forward.eval()(to_input(self.blank, device)).sum().backward()
        if args.compile:
            self.forward = torch.compile(self.forward)
        self.throughput = Throughput(device)
        self.meter = ScoreMeter(device)
        self.waited = 0.0  # seconds of this epoch spent waiting for data

    def step(self, step: int, parts: int, batches: Iterator[Any]) -> None:
        """One optimizer step, for which this rank has `parts` micro-batches."""
        args = self.args
        torch.manual_seed(mix_seeds(args.seed, step, self.cluster.rank, 1))  # for dropout
        # DDP averages over the ranks. Undoing that gives every picture the same weight, whatever
        # the shares, and also in an epoch's short last batch.
        weight = self.cluster.world_size / min(args.global_batch_size, len(self.run.train))
        self.optimizer.param_groups[0]["lr"] = learning_rate(args, step, self.run.steps_per_epoch)
        self.optimizer.zero_grad()
        for remaining in reversed(range(max(parts, 1))):
            images, labels = self.fetch(batches if parts else None)
            for norm in self.norms:  # one picture has no statistics: use the running ones
                norm.training = len(labels) > 1
            with self.no_sync() if remaining else nullcontext():
                with autocast(self.device, args.precision):
                    logits = self.forward(images)[: len(labels)].float()
                loss = F.cross_entropy(logits, labels, reduction="sum")
                self.scaler.scale(loss * weight).backward()
            self.meter.add(logits, labels, loss)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def fetch(self, batches: Iterator[Any] | None) -> tuple[Tensor, Tensor]:
        """The next micro-batch. With no picture, a blank without a label keeps DDP in step."""
        started = time.perf_counter()
        images, labels = self.blank, torch.zeros(0, dtype=torch.int64)
        if batches:
            images, labels = readable(next(batches), self.run.skipped)
        self.waited += time.perf_counter() - started
        images = images if len(labels) else self.blank
        return to_input(images, self.device), upload(labels, self.device)

    def train_steps(self, epoch: int, steps: range) -> None:
        run, args, cluster = self.run, self.args, self.cluster
        sizes = (args.global_batch_size, args.batch_size)
        plan = EpochPlan(len(run.train), args.seed, epoch, *sizes, cluster.rank, cluster.world_size)
        self.meter = ScoreMeter(
            self.device, run.state["train_sums"] if cluster.rank == 0 else [0] * 4
        )
        self.waited, started = 0.0, time.perf_counter()

        def status() -> str:
            done = run.state["step"] - steps.start
            spent, waited = (time.perf_counter() - started) / done, self.waited / done
            return f"{self.meter.scores()}  step {spent:.2f} s  data wait {waited:.2f} s"

        title, done = f"epoch {epoch}/{args.epochs}", steps.start % run.steps_per_epoch
        shown = {"status": status, "show": cluster.rank == 0, "every": args.print_freq}
        run.model.train()
        self.throughput.start()
        with closing(load(run.train, plan.keys(steps), args.workers, self.device)) as batches:
            for step in progress(steps, title, run.steps_per_epoch, done=done, **shown):
                self.step(step, len(plan.micro_batches(step)), batches)
                run.state["step"] = step + 1
                self.throughput.step(len(plan.global_batch(step)))
                # Signals and clocks differ between ranks, so they vote.
                stop, due = cluster.anyone(cluster.signalled, run.save_is_due())
                if stop or due:
                    self.throughput.stop()
                    self.save(stop=stop)
                    self.throughput.start()
        self.throughput.stop()

    def fit(self) -> Scores | None:
        """Take the run's remaining steps, and return the last validation's scores."""
        run, scores = self.run, None
        for epoch in range(run.state["epochs_done"] + 1, self.args.epochs + 1):
            end = min(epoch * run.steps_per_epoch, self.args.max_steps or sys.maxsize)
            if end <= (epoch - 1) * run.steps_per_epoch:
                break  # --max-steps was reached with the epoch before
            self.train_steps(epoch, range(run.state["step"], end))
            scores = validate(run, self.device)
            if self.cluster.anyone(self.cluster.signalled)[0]:
                self.save(stop=True)  # the restart validates this epoch again
            rate = learning_rate(self.args, run.state["step"] - 1, run.steps_per_epoch)
            train_scores = self.meter.total().scores()
            self.save(best=run.end_epoch(epoch, rate, self.throughput.lap(), train_scores, scores))
        return scores

    def save(self, best: bool = False, stop: bool = False) -> None:
        state = self.run.state
        state["images_per_second"] = self.throughput.overall() or state["images_per_second"]
        more = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        self.run.save(self.meter, best, **more)
        if stop:
            self.cluster.anyone(True)  # one worker's exit makes torchrun end the rest: let all save
            self.run.say(f"SIGTERM: saved at step {state['step']}")
            raise SystemExit(128 + signal.SIGTERM)  # not 0, or torchrun would call the job done


@torch.no_grad()
def validate(run: Run, device: torch.device) -> Scores:
    """Score every picture once. The bare model does it: DDP would expect equal batch counts."""
    args, cluster = run.args, run.cluster
    cluster.sync_buffers(run.model)
    run.model.eval()
    meter = ScoreMeter(device)
    keys = validation_keys(len(run.val), args.batch_size, cluster.rank, cluster.world_size)
    with closing(load(run.val, keys, args.workers, device)) as batches:
        for batch in progress(batches, "validation", len(keys), show=cluster.rank == 0):
            images, labels = readable(batch, run.skipped)
            if len(labels):
                with autocast(device, args.precision):
                    logits = run.model(to_input(images, device))
                meter.add(logits, upload(labels, device))
            # Ranks with fewer batches wait in the sum below, so each can leave by itself.
            if cluster.signalled:
                break
    return meter.total().scores()


def main(argv: Sequence[str] | None = None) -> None:
    args, cluster = parse_args(argv), Cluster()
    with short_errors(ValueError):
        device = choose_device(args.device, cluster.local_rank)
        if args.dist_backend == "nccl" and device.type != "cuda":
            raise ValueError("--dist-backend nccl needs GPUs; leave it out, or use gloo")
    tune(device)
    if args.workers is None:
        args.workers = choose_workers(device, cluster.local_size)
    with (
        short_errors(OSError, FloatingPointError),
        cluster.connected(device, args.dist_backend, args.dist_timeout),
        Run(args, cluster) as run,
    ):
        # On mixed GPUs, a scaled fp16 gradient must not be averaged with an unscaled one.
        choices = set(cluster.gather(choose_precision(args.precision, device, run.model)))
        args.precision = choices.pop() if len(choices) == 1 else "fp32"
        run.announce(device)
        run.model.to(device)
        scores = None
        if not args.evaluate:
            with cluster.deferring_sigterm():
                scores = Trainer(run, device).fit()
            cluster.signalled = False  # the last checkpoint is written, so finishing is as quick
        run.finish(scores or validate(run, device))


if __name__ == "__main__":
    main()

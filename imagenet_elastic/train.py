"""Train or fine-tune a classifier on an image folder, on machines that may come and go.

  python train.py DIR
  python train.py DIR --weights timm/resnet18.a1_in1k
  TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node 2 \\
      --max-restarts 10 train.py DIR

The same command always resumes from the newest checkpoint. README.md shows several nodes.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from common.meters import ScoreMeter, Scores, Throughput, progress  # copy common/ with this folder

from cuda_graph import GraphedStep
from elastic_architectures import build_arch
from elastic_cluster import Cluster, replicate
from elastic_data import EpochPlan, validation_keys
from elastic_datasets import Datasets, read_image_folder
from elastic_flags import Config, build_parser, parse_with_defaults
from elastic_machine import batch_norms, choose_precision, choose_workers, tune
from elastic_optim import parameter_groups
from elastic_run import Run
from image_folder import BAD, DataWait, Preprocessing, normalise, readable
from plumbing import (
    CHECK_EVERY,
    SIGTERM_STATUS,
    UsageError,
    agreed_precision,
    autocast,
    check_loss,
    choose_device,
    safe_printing,
    short_errors,
)
from scorecard import Predictions
from seams import check_mean_loss, seed_everything, set_learning_rate

# The four seams. Changing one of them is the whole edit: see "Make it yours" in README.md.


def create_datasets(args: Config) -> Datasets:
    """Any two Datasets of (image, label), for training and validation, and the class names.

    An image is a tensor (C, H, W). Floats are taken as normalised; uint8 is normalised for you.
    """
    return read_image_folder(args)


def create_model(args: Config, num_classes: int) -> nn.Module:
    """Any module from images (N, C, H, W) to logits (N, num_classes). --weights is loaded later."""
    return build_arch(args, num_classes)


def create_optimizer(model: nn.Module, args: Config) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    if args.optimizer == "adamw":
        return AdamW(parameter_groups(model, args), fused=True, capturable=True)
    return SGD(parameter_groups(model, args), momentum=args.momentum, fused=True)


def compute_loss(logits: Tensor, labels: Tensor, args: Config) -> Tensor:
    """The batch's mean."""
    return F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing)


def parse_args(argv: Sequence[str] | None = None) -> Config:
    return parse_with_defaults(build_parser(__doc__), argv)


def learning_rate(args: Config, step: int, steps_per_epoch: int) -> float:
    """The learning rate of step 0, 1, 2..."""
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


def to_input(
    images: Tensor, device: torch.device, preprocessing: Preprocessing | None = None
) -> Tensor:
    """A loader's batch as the model takes it: on the device, normalised and in float32."""
    if images.is_floating_point():
        return upload(images.float(), device).to(memory_format=torch.channels_last)
    images = upload(images, device).to(memory_format=torch.channels_last)
    return preprocessing.normalise(images) if preprocessing else normalise(images)


def uses_graphs(args: Config, device: torch.device, world_size: int) -> bool:
    return device.type == "cuda" and world_size == 1 and not args.no_cuda_graphs


class Trainer:
    """The training loop, from one micro-batch in `learn` up to the whole run in `fit`."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.args, self.cluster, self.device = run, run.args, run.cluster, device
        args, model = run.args, run.model
        outputs = run.checkpoint["model"]["outputs"]
        check_mean_loss(compute_loss, args, outputs, device)
        self.optimizer = create_optimizer(model, args)
        self.scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
        run.adopt_optimizer(self.optimizer, self.scaler)

        self.blank = run.train.blank[None]  # a batch of one black image
        self.forward: Any = model
        self.no_sync: Any = nullcontext
        if self.cluster.world_size > 1:
            self.forward = replicate(model, to_input(self.blank, device))
            self.no_sync = self.forward.no_sync
        if args.compile:
            self.forward = torch.compile(self.forward)
        self.graphed = None
        if uses_graphs(args, device, self.cluster.world_size):
            self.graphed = GraphedStep(self.learn, self.optimizer)

        model.train()
        self.norms = [norm for norm in batch_norms(model) if norm.training]
        self.full_batch = min(args.global_batch_size, len(run.train))
        self.labels_to_balance = run.train.labels() if args.balance_classes else None
        self.meter = ScoreMeter(device)
        self.throughput = Throughput(device)
        self.data_wait = DataWait("--workers", run.say)
        self.waited = 0.0  # seconds of this epoch spent waiting for data

    def learn(
        self,
        images: Tensor,
        labels: Tensor,
        rate: Tensor | float,
        first: bool = True,
        last: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Add a micro-batch's gradient, and update the weights if it is the `last` of its step."""
        if first:
            self.optimizer.zero_grad()
        for norm in self.norms:  # one image has no statistics: use the running ones
            norm.training = len(labels) > 1
        with nullcontext() if last else self.no_sync():
            with autocast(self.device, self.args.precision):
                logits = self.forward(images)
            if not isinstance(logits, Tensor):
                raise UsageError("in training too, create_model's model must return only logits")
            logits = logits[: len(labels)].float()
            if len(labels):
                loss_sum = compute_loss(logits, labels, self.args) * len(labels)
            else:
                loss_sum = logits.sum()  # zero, yet its backward pass joins the other ranks'
            # DDP averages over the ranks. Undoing that gives every image the same weight, whatever
            # the shards, and also in an epoch's short last batch.
            self.scaler.scale(loss_sum * (self.cluster.world_size / self.full_batch)).backward()
        if last:
            set_learning_rate(self.optimizer, rate)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return logits.detach(), loss_sum.detach()

    def step(self, step: int, parts: int, batches: Iterator[Any]) -> None:
        """One optimizer step, for which this rank has `parts` micro-batches."""
        seed_everything(self.args.seed, step, self.cluster.rank, 1)  # for dropout
        rate = learning_rate(self.args, step, self.run.steps_per_epoch)
        passes = max(parts, 1)  # a rank with an empty shard passes a blank
        for part in range(passes):
            images, labels = self.fetch(batches if parts else None)
            # Each shape would need a graph, with memory of its own. Only the full batch gets one.
            if self.graphed and len(labels) == self.full_batch:
                logits, loss_sum = self.graphed(images, labels, rate)
            else:
                first, last = part == 0, part == passes - 1
                logits, loss_sum = self.learn(images, labels, rate, first, last)
            self.meter.add(logits, labels, loss_sum)

    def fetch(self, batches: Iterator[Any] | None) -> tuple[Tensor, Tensor]:
        """The next micro-batch. With no image, a blank without a label keeps DDP in step."""
        images, labels = self.blank, torch.zeros(0, dtype=torch.int64)
        if batches:
            asked = time.perf_counter()
            images, labels = readable(next(batches), self.run.skipped)
            self.waited += time.perf_counter() - asked
        if len(labels) == 0:
            images = self.blank
        return to_input(images, self.device, self.args.preprocessing), upload(labels, self.device)

    def train_steps(self, epoch: int, steps: range) -> None:
        """Take these steps of an epoch, and save whenever that is due."""
        run, args, cluster = self.run, self.args, self.cluster
        plan = EpochPlan(
            count=len(run.train),
            seed=args.seed,
            epoch=epoch,
            global_batch_size=args.global_batch_size,
            micro_batch_size=args.batch_size,
            rank=cluster.rank,
            world_size=cluster.world_size,
            labels=self.labels_to_balance,
        )
        batches = self.data_wait.watch(run.batches(run.train, plan.keys(steps), self.device))
        self.meter = ScoreMeter(self.device, run.carried_sums())

        run.model.train()
        self.throughput.start()
        for step in self.with_progress(epoch, steps):
            self.step(step, len(plan.micro_batches(step)), batches)
            run.position.step = step + 1
            self.throughput.step(len(plan.global_batch(step)))
            if step % CHECK_EVERY == 0:
                check_loss(self.meter.total().scores().loss, f"by step {step + 1}")
            # Signals and clocks differ between ranks, so they vote.
            stop, due = cluster.anyone(cluster.signalled, run.save_is_due())
            if stop or due:
                self.throughput.stop()
                self.save(stop=stop)
                self.throughput.start()
        self.throughput.stop()

    def with_progress(self, epoch: int, steps: range) -> Iterator[int]:
        """Yield the steps under a progress bar, or between the lines of a log."""
        run, started = self.run, time.perf_counter()
        self.waited = 0.0

        def status() -> str:
            scores = self.meter.scores().describe(len(run.classes))
            taken = run.position.step - steps.start
            seconds = (time.perf_counter() - started) / taken
            return f"{scores}  step {seconds:.2f} s  data wait {self.waited / taken:.2f} s"

        return progress(
            steps,
            f"epoch {epoch}/{self.args.epochs}",
            run.steps_per_epoch,
            done=steps.start % run.steps_per_epoch,
            status=status,
            show=self.cluster.rank == 0,
            every=self.args.print_freq,
        )

    def fit(self) -> Scores | None:
        """Take the run's remaining steps, and return the last validation's scores."""
        run, scores = self.run, None
        for epoch, steps in run.epochs():
            self.train_steps(epoch, steps)
            run.synchronise(self.meter)
            try:
                scores = validate(run, self.device)
            except BaseException:  # a bad image, a lost peer or Ctrl-C must not cost the epoch
                run.write(**self.optimizer_state())
                raise
            if self.cluster.anyone(self.cluster.signalled)[0]:
                self.save(stop=True)  # the restart validates this epoch again

            rate = learning_rate(self.args, run.position.step - 1, run.steps_per_epoch)
            train_scores = self.meter.total().scores()
            best = run.end_epoch(epoch, rate, self.throughput.lap(), train_scores, scores)
            self.save(best=best)
            run.report_epoch(scores)
        return scores

    def optimizer_state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def save(self, best: bool = False, stop: bool = False) -> None:
        """All ranks call this together. With `stop` it ends the process, as SIGTERM asked."""
        run = self.run
        run.log.images_per_second = self.throughput.overall() or run.log.images_per_second
        run.save(self.meter, best, **self.optimizer_state())
        if stop:
            self.cluster.anyone(True)  # one worker's exit makes torchrun end the rest: let all save
            run.say(f"SIGTERM: saved at step {run.position.step}")
            raise SystemExit(SIGTERM_STATUS)


@torch.no_grad()
def validate(run: Run, device: torch.device) -> Scores:
    """Score every image once. The bare model does it: DDP would expect equal batch counts."""
    args, cluster = run.args, run.cluster
    cluster.sync_buffers(run.model)
    run.model.eval()
    predictions = Predictions(run.classes, device)
    keys = validation_keys(len(run.val), args.batch_size, cluster.rank, cluster.world_size)
    batches = zip(run.batches(run.val, keys, device), keys)
    for batch, indices in progress(batches, "validation", len(keys), show=cluster.rank == 0):
        images, labels = readable(batch, run.skipped)
        if len(labels):
            with autocast(device, args.precision):
                logits = run.model(to_input(images, device, args.preprocessing))
            was_read = batch[1] != BAD
            predictions.add(torch.tensor(indices)[was_read], logits, upload(labels, device))
        if cluster.signalled:  # ranks with fewer batches wait below, so each can leave by itself
            break
    run.scorecard = predictions.scorecard(cluster.gather)
    return run.scorecard.scores


@safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    args, cluster = parse_args(argv), Cluster()
    with short_errors():
        device = choose_device(args.device, cluster.local_rank)
    tune(device)
    if args.workers is None:
        args.workers = choose_workers(device, cluster.local_size)
    with (
        short_errors(OSError, FloatingPointError),
        cluster.connected(device, args.dist_backend, args.dist_timeout),
        Run(args, cluster, create_datasets, create_model) as run,
    ):
        precision = choose_precision(args.precision, device, run.model)
        args.precision = agreed_precision(cluster.gather(precision))
        run.announce(device)
        run.model.to(device)
        scores = None
        if not args.evaluate:
            with cluster.deferring_sigterm():
                scores = Trainer(run, device).fit()
            cluster.signalled = False  # the last checkpoint is written, so finishing is as quick
        if scores is None:
            scores = validate(run, device)
        return run.finish(scores)


if __name__ == "__main__":
    main()

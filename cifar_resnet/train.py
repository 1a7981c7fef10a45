"""Train a small ResNet on CIFAR-10, in one process or data-parallel in several.

  python train.py --recipe quick
  python train.py --recipe best --cuda-graphs
  python train.py --num-replicas 2
  torchrun --standalone --nproc-per-node 2 train.py
  python train.py --evaluate runs/cifar_resnet/1/checkpoint-instance-0.pt

A run saves after each epoch and on SIGTERM, and --resume continues it.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common.accuracy import Predictions, Scorecard, ScoreMeter  # copy common/ with this folder
from common.locking import read_result
from common.meters import Log, progress, say

import checkpoint
import harness
import plumbing
import ranks
import replicas
import start
from checkpoint import Checkpoint
from cifar_files import Split
from cuda_graph import GraphedStep, uses_graphs
from data import Batch, Data, EpochPlan, flip, load_dataset, normalise, shift, shrink
from flags import Config, with_replicas
from model import build_model
from optimizer import MuonSGD, parameter_groups
from tta import logits_with_tta

# The seams: the functions that you edit to make this example yours. Training, --resume,
# --evaluate and the other back ends all go through them. EDITS.md has worked examples.


def create_datasets(args: Config) -> tuple[Split | None, Split]:
    """The training and validation data, each with the class names. --evaluate needs the second."""
    return load_dataset(args.dataset, args.data_dir, training=not args.evaluate)


def augment(batch: Batch, args: Config) -> Tensor:
    """The training transform, for a whole batch on the device. Validation only normalises."""
    images = flip(batch.images, batch.flipped) if args.flip else batch.images
    images = normalise(images)
    if args.shift:
        images = shift(images, batch.corners, args.shift)
    return images


def create_model(args: Config, num_classes: int) -> nn.Module:
    """Any module from images (N, 3, 32, 32), scaled from -1 to 1, to logits (N, num_classes)."""
    return build_model(args.widths, num_classes)


def create_optimizer(model: nn.Module, args: Config) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    return MuonSGD(parameter_groups(model, args))


def compute_loss(logits: Tensor, labels: Tensor, args: Config) -> Tensor:
    """The batch's mean."""
    return F.cross_entropy(logits, labels, label_smoothing=args.smoothing)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's answer."""
    return {}


def learning_rate(args: Config, step: int, total_steps: int) -> float:
    """The learning rate of step 0, 1, 2...: a line to zero, after a warm-up for plain SGD."""
    if args.recipe == "original":
        return args.learning_rate
    warm_up = 0.2 * total_steps if args.optimizer == "sgd" else 0
    rising = (step + 1) / (warm_up + 1)
    falling = (total_steps - step) / (total_steps - max(warm_up, args.plateau * total_steps))
    return args.learning_rate * min(rising, 1, falling)


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    Each process of the job, called a rank, has a Trainer with its own replica of the model. A step
    trains on one global batch, of which each rank takes a shard. The ranks talk through `peers`.
    """

    def __init__(
        self,
        args: Config,
        model: nn.Module,
        data: Data,
        state: Checkpoint,
        log: Log,
        peers: Any = ranks,
    ) -> None:
        self.args, self.model, self.data, self.device = args, model, data, data.device
        self.state, self.log = state, log  # `state.step` is the position
        self.peers, self.rank, self.world_size = peers, peers.rank(), peers.world_size()
        self.total_steps = args.epochs * data.steps_per_epoch
        self.last_step = min(self.total_steps, args.max_steps or sys.maxsize)
        # Each epoch renews these two. With several ranks, the first is the model inside
        # DistributedDataParallel (DDP), whose backward pass averages the ranks' gradients.
        self.ddp_model: Any = model
        self.meter = ScoreMeter(self.device)
        self.sigterm = ranks.Sigterm()

    def set_up(self) -> None:
        """Make what only training needs."""
        args, state = self.args, self.state
        self.optimizer: Any = create_optimizer(self.model, args)
        harness.adopt_optimizer(self.optimizer, self.model, args.learning_rate, state.optimizer)
        # In fp16, small gradients would round to zero unless the loss is scaled up first.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=args.precision == "fp16")
        self.scaler.load_state_dict(state.scaler or self.scaler.state_dict())
        self.graphs = False
        if args.precision != "fp16":
            self.graphs = uses_graphs(args.cuda_graphs, self.device, gain="up to 5 times as fast")
        elif args.cuda_graphs:
            say("note: --cuda-graphs has no effect in fp16, whose loss scaling waits for the GPU")

    def step(self, images: Tensor, labels: Tensor) -> None:
        """Update the weights once, from this rank's shard and those of the others.

        Under --cuda-graphs, Python runs this only for an epoch's first steps: see cuda_graph.py.
        """
        self.optimizer.zero_grad()
        with plumbing.autocast(self.device, self.args.precision):
            logits = self.ddp_model(images)
        loss = compute_loss(logits.float(), labels, self.args)
        loss_sum = loss * len(labels)
        # DDP divides by the number of ranks. Undoing that gives each image the weight
        # 1 / global_batch_size, even if the shards differ in size.
        self.scaler.scale(loss_sum * self.world_size / self.args.global_batch_size).backward()
        self.scaler.unscale_(self.optimizer)  # from here on, the gradients have their true size
        if self.args.clip_grad:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.args.clip_grad)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.meter.add(logits, labels, loss_sum)

    def train_epoch(self, epoch: int, steps: range) -> None:
        """Take these steps of an epoch."""
        args = self.args
        plan = EpochPlan(self.data, args, epoch)
        self.ddp_model = harness.replicate(self.model, self.data.sample)
        if args.compile:
            self.ddp_model = torch.compile(self.ddp_model, dynamic=False)
        take_step = GraphedStep(self.step, self.optimizer) if self.graphs else self.step

        for step in self.with_progress(epoch, steps):
            plumbing.seed_everything(args.seed, step, self.rank)  # for dropout and the like
            harness.set_learning_rate(self.optimizer, learning_rate(args, step, self.total_steps))
            batch = plan.batch(plan.shard(step, self.rank, self.world_size))
            images = augment(batch, args)
            if step < args.small_share * self.total_steps:
                images = shrink(images)
            take_step(images, batch.labels)
            self.count_steps(1)

    def with_progress(self, epoch: int, steps: range) -> Iterator[int]:
        """Yield the steps under a progress bar, or between the lines of a log."""

        def status() -> str:
            return self.meter.scores().describe(len(self.data.classes))

        title, length = f"epoch {epoch}/{self.args.epochs}", self.data.steps_per_epoch
        self.log.throughput.start()
        yield from progress(steps, title, length, done=steps.start % length, status=status)
        self.log.throughput.stop()

    def count_steps(self, taken: int) -> None:
        """Move the position on. Stop if the loss has diverged, or if any rank has had SIGTERM."""
        self.state.step += taken
        self.log.throughput.step(taken * self.args.global_batch_size)
        if self.state.step % plumbing.CHECK_EVERY < taken:
            plumbing.check_finite(self.total().scores().loss, self.state.step)
        if self.peers.anyone(self.sigterm.received)[0]:
            self.log.throughput.stop()
            self.agree_on_state()
            self.write_checkpoint()
            self.peers.exit_after_saving(self.state.step)

    def total(self) -> ScoreMeter:
        """The epoch's training scores so far, over all ranks."""
        sums = np.sum(self.peers.gather(self.meter.sums.tolist()), axis=0)
        return ScoreMeter(self.device, sums.tolist())

    def fit(self) -> Scorecard:
        """Take the run's remaining steps, validate after each epoch, and return the last scores."""
        self.set_up()
        state, length, scorecard = self.state, self.data.steps_per_epoch, None
        # An epoch is done once it has its row in the log: a stop may have come before that.
        epochs_done = max(state.step - 1, self.log.logged_step) // length
        last_epoch = math.ceil(max(self.last_step, state.step) / length)
        with self.sigterm:
            for epoch in range(epochs_done + 1, last_epoch + 1):
                # If the epoch was stopped midway, one rank carries its sums on.
                carries_on = state.step > (epoch - 1) * length and self.rank == 0
                self.meter = ScoreMeter(self.device, state.train_sums if carries_on else None)
                self.train_epoch(epoch, range(state.step, min(epoch * length, self.last_step)))
                scorecard = self.end_epoch(epoch)
        return scorecard or self.validate()

    def end_epoch(self, epoch: int) -> Scorecard | None:
        """Validate, log and save an epoch, or the part of one that --max-steps left."""
        args, step = self.args, self.state.step
        self.agree_on_state()
        try:
            scorecard = None if args.hurry and step < self.last_step else self.validate()
        except BaseException:  # a lost peer, a full memory or Ctrl-C must not cost the epoch
            self.write_checkpoint()
            raise
        if scorecard:
            plumbing.check_scores(scorecard.scores)

        rate = learning_rate(args, min(step, self.total_steps) - 1, self.total_steps)
        rate = harness.logged_learning_rate(self.optimizer, rate)
        self.log.add_epoch(epoch, args.epochs, step, rate, self.total().scores(), scorecard)
        self.write_checkpoint()
        if self.peers.anyone(self.sigterm.received)[0]:
            self.peers.exit_after_saving(step)
        return scorecard

    def agree_on_state(self) -> None:
        """Give every rank the same state to save. A run that has diverged stops here, unsaved."""
        self.peers.sync_buffers(self.model)
        total = self.total()
        plumbing.check_finite(total.scores().loss, self.state.step, self.model)
        self.state.train_sums = total.sums.tolist()
        self.note_tensors()

    def note_tensors(self) -> None:
        """Put into the state all that training has changed. Add any tensors of your own here."""
        self.state.state_dict = self.model.state_dict()
        self.state.optimizer = harness.optimizer_state(self.optimizer)
        self.state.scaler = self.scaler.state_dict()

    def write_checkpoint(self) -> None:
        """Write this rank's checkpoint. That needs no other rank, so it outlasts a lost one."""
        self.state.log = self.log.state()
        checkpoint.write(self.state, self.args.output / checkpoint.NAME.format(self.rank))
        self.log.write_metrics()

    @torch.no_grad()
    def validate(self, tta: bool = False) -> Scorecard:
        """Score every validation image once. The ranks share them out, and merge their answers."""
        predictions, test = Predictions(self.data.classes, self.device), self.data.test
        with harness.evaluating(self.model):
            for indices in self.data.validation_chunks(self.rank, self.world_size):
                images = normalise(test.images[indices])
                with plumbing.autocast(self.device, self.args.precision):
                    if tta:
                        logits = logits_with_tta(self.model, images, only_if_unsure=self.args.hurry)
                    else:
                        logits = self.model(images)
                predictions.add(indices, logits, test.labels[indices])
        return predictions.scorecard(self.peers.gather)

    def run(self) -> dict[str, Any]:
        """Train, or only validate under --evaluate. Then write predictions.csv and result.json."""
        args = self.args
        scorecard = self.validate() if args.evaluate else self.fit()
        plumbing.check_scores(scorecard.scores)
        details = {
            **extra_metrics(scorecard),
            "model": f"{type(self.model).__name__}, recipe {args.recipe}",
            "step": self.state.step,
            "data_digest": self.state.train_digest,
            "val_digest": self.data.val_digest,
        }
        if args.tta:
            scores = self.validate(tta=True).scores
            details["top1_tta"] = scores.top1
            say(f"with test-time augmentation: {scores.describe(len(self.data.classes))}")
        path = args.evaluate or args.output / checkpoint.NAME.format(0)
        return self.log.finish(scorecard, path, details)


@plumbing.short_errors()
@plumbing.safe_printing()
def replica(
    typed: dict[str, Any], rank: int = 0, local_rank: int = 0, store: Any = None
) -> dict[str, Any]:
    """One process's part of the job. `local_rank` is its number on its own machine."""
    device = plumbing.choose_device(typed.get("device", "auto"), local_rank)
    group = ranks.process_group(device, rank, typed["num_replicas"], store=store)
    with group, ranks.printing_once():
        return train(typed, device)


def train(typed: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Start a run, resume one or evaluate one. `typed` is the command line's flags."""
    with start.opened(typed, create_datasets, device) as (args, data, saved):
        if result := start.result_if_finished(args, data, saved):
            return result
        model = start.first_model(create_model, args, data, saved)
        state = start.first_state(args, data, saved)
        args = start.fit_to_machine(model, args, data)  # after that, so that "auto" is saved
        start.announce(args, data, state)
        with start.open_log(args, data, state) as log:
            return Trainer(args, model, data, state, log).run()


def spawn(typed: dict[str, Any]) -> dict[str, Any]:
    """Start the replicas, after checking once what each of them would complain of."""
    plumbing.choose_device(typed.get("device", "auto"), typed["num_replicas"] - 1)
    with start.opened(typed, create_datasets, torch.device("cpu")) as (args, data, _):
        del data  # each replica reads its own
    replicas.spawn(replica, {**typed, "output": args.output})
    return {**read_result(args.output), "run_folder": str(args.output)}


def parse_args(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The flags that were typed. The rest depend on the recipe or the checkpoint."""
    typed = plumbing.typed_flags(Config, __doc__, argv)
    if "device_iterations" in typed:
        raise plumbing.UsageError("--device-iterations is for IPUs: use train_ipu.py")
    return typed


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    typed = parse_args(argv)
    if "LOCAL_RANK" in os.environ:  # torchrun has started the replicas
        typed = with_replicas(typed, int(os.environ["WORLD_SIZE"]))
        return replica(typed, int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]))
    typed = with_replicas(typed, typed.get("num_replicas", 1))
    return spawn(typed) if typed["num_replicas"] > 1 else replica(typed)


if __name__ == "__main__":
    main()

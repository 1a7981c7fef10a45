"""Train or fine-tune a classifier on an image folder, on machines that may come and go.

  python train.py DIR
  python train.py DIR --weights timm/resnet18.a1_in1k
  TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node 2 \\
      --max-restarts 10 train.py DIR

The same command again resumes from the newest checkpoint, with any number of processes.
torchrun needs that variable to restart them; without it, they look for their dead predecessors.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.utils.data import Dataset
from torchvision.transforms import Compose

from common.accuracy import Predictions, Scorecard, ScoreMeter
from common.locking import FolderLock, run_folder
from common.meters import Log, code_digest, progress, say

import checkpoint
import cluster
import harness
import plumbing
import ranks
import start
from checkpoint import EXAMPLE, Checkpoint
from cuda_graph import GraphedStep, uses_graphs
from data import AUTO_AUGMENT, Data, EpochPlan, batch_mixer
from flags import RUNS, Config
from image_files import Preprocessing, read_folder
from image_folder import Batch, CropAndFlip, ImageDataset, data_digest, to_input, val_digest
from model import batch_norms, build_arch, parameter_groups
from ranks import validation_keys

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate, predict.py and export.py all go through them. EDITS.md has worked examples.


def create_datasets(args: Config) -> tuple[Dataset | None, Dataset, Sequence[str]]:
    """Any two Datasets of (image, label), for training and validation, and the class names.

    A PIL image or a uint8 tensor (3, H, W) is normalised for you. Floats are taken as they are.
    """
    train, val, classes = read_folder(args.data, args)  # under --evaluate, `train` is None
    crop_and_flip = CropAndFlip(
        args.image_size, args.scale, args.hflip, args.vflip, args.interpolation, args.whole_image
    )
    augment = [crop_and_flip]  # it gives a uint8 tensor, which torchvision's transforms take
    if args.auto_augment:
        augment.append(AUTO_AUGMENT[args.auto_augment]())
    train_set = ImageDataset(train, Compose(augment)) if train else None
    return train_set, ImageDataset(val, args.preprocessing.crop), classes


def create_model(args: Config, num_classes: int) -> nn.Module:
    """Any module from images (N, C, H, W) to logits (N, num_classes). --weights is loaded later."""
    return build_arch(args, num_classes)


def create_optimizer(model: nn.Module, args: Config) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    fused = args.device != "mps"  # one kernel for all weights
    if args.optimizer == "adamw":
        return AdamW(parameter_groups(model, args), fused=fused)
    return SGD(parameter_groups(model, args), momentum=args.momentum, fused=fused)


def compute_loss(logits: Tensor, labels: Tensor, args: Config) -> Tensor:
    """The batch's mean. Under --mixup or --cutmix, the labels are probabilities (N, classes)."""
    return F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's answer."""
    return {}


def learning_rate(args: Config, step: int, steps_per_epoch: int) -> float:
    """The learning rate of step 0, 1, 2... This schedule has no state for a resume to lose."""
    epochs = step / steps_per_epoch
    if args.lr_schedule == "cosine":
        decay = (1 + math.cos(math.pi * epochs / args.epochs)) / 2
    else:
        decay = 0.1 ** (epochs // 30)
    warm_up = min(1, (step + 1) / max(1, args.warmup_epochs * steps_per_epoch))
    return args.lr * warm_up * decay


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    Each process of the job, called a rank, has a Trainer with its own copy of the model. A step
    trains on one global batch. Each rank takes a shard of it, in micro-batches of up to -b images.
    """

    def __init__(
        self,
        args: Config,
        model: nn.Module,
        data: Data,
        state: Checkpoint,
        log: Log,
        locks: list[FolderLock],
    ) -> None:
        self.args, self.model, self.data, self.device = args, model, data, data.device
        self.state, self.log, self.locks = state, log, locks  # `state.step` is the position
        self.steps_per_epoch = data.steps_per_epoch
        self.full_batch = min(args.global_batch_size, len(data.train_set))
        self.mix = batch_mixer(args, state.model["outputs"])
        self.graphs = uses_graphs(args.cuda_graphs, self.device, gain="up to 3 times as fast")
        # Each epoch renews these two. With several ranks, the first is the model inside
        # DistributedDataParallel (DDP), whose backward pass averages the ranks' gradients.
        self.ddp_model: Any = model
        self.meter = ScoreMeter(self.device)
        self.sigterm = ranks.Sigterm()
        self.saved_at = time.monotonic()

        self.optimizer = create_optimizer(model, args)
        harness.adopt_optimizer(self.optimizer, model, args.lr, state.optimizer)
        # In fp16, small gradients would round to zero unless the loss is scaled up first.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=args.precision == "fp16")
        self.scaler.load_state_dict(state.scaler or self.scaler.state_dict())
        say(f"optimizer: {harness.describe_optimizer(self.optimizer, args.lr)}")

    def step(self, micro_batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Add up the gradients of this rank's micro-batches, and update the weights once.

        Under --cuda-graphs, Python runs this only for an epoch's first steps: see cuda_graph.py.
        """
        self.optimizer.zero_grad()
        for images, labels in micro_batches:
            with plumbing.autocast(self.device, self.args.precision):
                logits = self.ddp_model(images)
            loss = compute_loss(logits.float(), labels, self.args)
            loss_sum = loss * len(labels)
            # DDP divides by the number of ranks. Undoing that gives each image the weight
            # 1 / full_batch, however the batch is split. A short last batch is a smaller step.
            factor = ranks.world_size() / self.full_batch
            self.scaler.scale(loss_sum * factor).backward()
            self.meter.add(logits, labels, loss_sum)
        self.scaler.unscale_(self.optimizer)  # from here on, the gradients have their true size
        if self.args.clip_grad:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.args.clip_grad)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step_of_one_batch(self, images: Tensor, labels: Tensor) -> None:
        self.step([(images, labels)])

    def micro_batches(
        self, batches: Iterator[Batch], count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's `count` micro-batches of a step.

        The forward and backward pass of `step` run during the `yield`, and so inside `settings`.
        """
        has_joined = False
        for number in range(1, count + 1):
            images, labels = self.to_device(next(batches))
            if len(labels) == 0:  # all were unreadable
                continue
            with ExitStack() as settings:
                if number == count:
                    has_joined = True
                elif ranks.world_size() > 1:  # only the last backward pass talks to other ranks
                    settings.enter_context(self.ddp_model.no_sync())
                if len(labels) == 1:  # one image has no statistics, so use the running ones
                    settings.enter_context(harness.evaluating(*batch_norms(self.model)))
                yield images, labels
        if not has_joined:
            # The other ranks wait for this one's gradient, so it runs a spare image at zero loss.
            with harness.evaluating(self.model):
                self.scaler.scale(self.ddp_model(self.data.sample).sum() * 0).backward()

    def to_device(self, batch: Batch) -> tuple[Tensor, Tensor]:
        images = to_input(batch.images, self.device, self.args.preprocessing)
        labels = batch.labels.to(self.device, non_blocking=self.device.type == "cuda")
        return self.mix(images, labels) if self.mix and len(labels) else (images, labels)

    def train_epoch(self, epoch: int, steps: range) -> None:
        """Take these steps of an epoch, and save whenever that is due."""
        args, throughput = self.args, self.log.throughput
        plan = EpochPlan.for_this_rank(args, self.data, epoch)
        batches = self.data.train.batches(plan.keys(steps))
        self.ddp_model = harness.replicate(self.model, self.data.sample)
        if args.compile:
            self.ddp_model = torch.compile(self.ddp_model)
        # If the epoch was stopped midway, one rank carries its sums on.
        self.meter = ScoreMeter(self.device, self.state.train_sums if ranks.rank() == 0 else None)
        graphed = None
        if self.graphs:
            graphed = GraphedStep(self.step_of_one_batch, self.optimizer)

        throughput.start()
        for step in self.with_progress(epoch, steps):
            # For dropout and mixup. The 1 keeps these seeds apart from the augmentation's.
            plumbing.seed_everything(args.seed, step, ranks.rank(), 1)
            rate = learning_rate(args, step, self.steps_per_epoch)
            harness.set_learning_rate(self.optimizer, rate)
            count = len(plan.micro_batches(step))
            if graphed and count == 1:  # a graph holds a step of one micro-batch
                for images, labels in self.micro_batches(batches, count):
                    graphed(images, labels)
            else:
                self.step(self.micro_batches(batches, count))
            self.state.step = step + 1
            throughput.step(len(plan.global_batch(step)))

            if step % plumbing.CHECK_EVERY == 0:
                plumbing.check_finite(self.meter.total().scores().loss, step + 1)
            stop, due = ranks.anyone(self.sigterm.received, self.save_is_due())
            if stop or due:
                throughput.stop()
                self.save_midway(then_exit=stop)
                throughput.start()
        throughput.stop()

    def with_progress(self, epoch: int, steps: range) -> Iterator[int]:
        """Yield the steps under a progress bar, or between the lines of a log."""
        started, waited_before = time.perf_counter(), self.data.train.waited

        def status() -> str:
            scores = self.meter.scores().describe(len(self.data.classes))
            taken = self.state.step - steps.start
            seconds = (time.perf_counter() - started) / taken
            waited = (self.data.train.waited - waited_before) / taken
            return f"{scores}  step {seconds:.2f} s  data wait {waited:.2f} s"

        title, done = f"epoch {epoch}/{self.args.epochs}", steps.start % self.steps_per_epoch
        every = self.args.print_freq
        return progress(steps, title, self.steps_per_epoch, done=done, status=status, every=every)

    def fit(self) -> Scorecard:
        """Take the run's remaining steps, validate after each epoch, and return the last scores."""
        args, state, scorecard = self.args, self.state, None
        last_step = min(args.epochs * self.steps_per_epoch, args.max_steps or sys.maxsize)
        last_epoch = math.ceil(max(last_step, state.step) / self.steps_per_epoch)
        with self.sigterm:
            for epoch in range(state.epochs_done + 1, last_epoch + 1):
                end = min(epoch * self.steps_per_epoch, last_step)
                self.train_epoch(epoch, range(state.step, end))
                scorecard = self.end_epoch(epoch)
        return scorecard or validate(self.model, self.data, args)

    def end_epoch(self, epoch: int) -> Scorecard:
        """Validate, log and save an epoch, or the part of one that --max-steps left."""
        args, state = self.args, self.state
        self.agree_on_state()
        try:
            scorecard = validate(self.model, self.data, args, lambda: self.sigterm.received)
        except BaseException:  # a bad image, a lost peer or Ctrl-C must not cost the epoch
            self.write_checkpoint()
            raise
        if ranks.anyone(self.sigterm.received)[0]:
            self.save_midway(then_exit=True)  # the restart validates this epoch again
        plumbing.check_scores(scorecard.scores)

        rate = learning_rate(args, state.step - 1, self.steps_per_epoch)
        rate = harness.logged_learning_rate(self.optimizer, rate)
        train = self.meter.total().scores()
        self.log.add_epoch(epoch, args.epochs, state.step, rate, train, scorecard, bool(self.mix))
        best = False
        if state.step == epoch * self.steps_per_epoch:
            best = scorecard.scores.top1 > state.best_acc1
            state.best_acc1 = max(scorecard.scores.top1, state.best_acc1)
            state.epochs_done, state.train_sums = epoch, None
        state.skipped = self.data.skipped()
        self.write_checkpoint(best)
        return scorecard

    def save_is_due(self) -> bool:
        steps, seconds = self.args.checkpoint_steps, self.args.checkpoint_seconds
        by_steps = steps is not None and self.state.step % steps == 0
        return by_steps or time.monotonic() - self.saved_at > seconds

    def save_midway(self, then_exit: bool) -> None:
        """Save in mid-epoch. All ranks call this together."""
        self.agree_on_state()
        self.write_checkpoint()
        if then_exit:
            ranks.exit_after_saving(self.state.step)

    def agree_on_state(self) -> None:
        """Give every rank the same state to save. A run that has diverged stops here, unsaved."""
        ranks.sync_buffers(self.model)
        total = self.meter.total()
        plumbing.check_finite(total.scores().loss, self.state.step, self.model)
        self.state.train_sums = total.sums.tolist()
        self.state.skipped = self.data.skipped()

    def write_checkpoint(self, best: bool = False) -> None:
        """Write this node's checkpoint. That needs no other rank, so it outlasts a lost one."""
        if cluster.is_first_on_node():
            for lock in self.locks:
                lock.claim()
            self.state.state_dict = self.model.state_dict()
            self.state.optimizer = harness.optimizer_state(self.optimizer)
            self.state.scaler = self.scaler.state_dict()
            self.state.log = self.log.state()
            checkpoint.write(self.state, self.args.checkpoint_file, best)
            self.log.write_metrics()
        self.saved_at = time.monotonic()


@torch.no_grad()
def validate(
    model: nn.Module, data: Data, args: Config, interrupted: Callable[[], bool] = lambda: False
) -> Scorecard:
    """Score every validation image once. The ranks share the batches, and merge their answers."""
    predictions = Predictions(data.classes, data.device)
    keys = validation_keys(len(data.val_set), args.batch_size, ranks.rank(), ranks.world_size())
    with harness.evaluating(model):
        for images, labels, indices in progress(data.val.batches(keys), "validation", len(keys)):
            if len(labels):
                with plumbing.autocast(data.device, args.precision):
                    logits = model(to_input(images, data.device, args.preprocessing))
                predictions.add(indices, logits, labels.to(data.device))
            if interrupted():
                break
    return predictions.scorecard(ranks.gather)


def train(typed: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Resume the run in the run folder, or else start one. `typed` is the command line's flags."""
    folder, path = typed["output"], typed["checkpoint_file"]
    with ExitStack() as stack:
        locks = stack.enter_context(cluster.locked(folder, path.parent))
        saved = cluster.find_run(folder, path)
        args, pretrained = start.resumed_config(typed, saved) if saved else start.new_config(typed)
        data = stack.enter_context(Data(create_datasets, args, device))
        if saved:
            if result := start.result_if_finished(args, typed, saved, data, code_digest(HERE)):
                return result
            model = start.restored_model(create_model, args, saved)
        else:
            model, args = start.new_model(create_model, args, typed, pretrained, data)
        state = start.state_to_train(args, typed, saved, data, model)
        args = start.fit_to_machine(model, args, data)  # after that, so that "auto" is saved

        start.announce(args, data, state)
        log = stack.enter_context(open_log(args, device, state.log, cluster.is_first_on_node()))
        scorecard = Trainer(args, model, data, state, log, locks).fit()
        say_if_earlier_was_better(log, scorecard, state, args)
        return finish(log, scorecard, args, data, state, path)


def evaluate(typed: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Score the checkpoint that --evaluate names. The results get a run folder of their own."""
    saved = checkpoint.read(typed["evaluate"])
    args = start.evaluation_config(typed, saved)
    with ExitStack() as stack:
        data = stack.enter_context(Data(create_datasets, args, device))
        model = start.restored_model(create_model, args, saved)
        args = start.fit_to_machine(model, args, data)
        if ranks.rank() == 0:
            folder = run_folder(args.output, RUNS / "evaluations", "*.pth.tar", False, EXAMPLE)
            args = replace(args, output=stack.enter_context(folder))

        start.announce(args, data, saved)
        log = open_log(args, device, {"code": saved.log.get("code", [])}, ranks.rank() == 0)
        return finish(log, validate(model, data, args), args, data, saved, typed["evaluate"])


def open_log(args: Config, device: torch.device, saved: dict[str, Any], writes: bool) -> Log:
    folder = args.output if writes else None
    return Log(EXAMPLE, folder, plumbing.values_of(args), code_digest(HERE), device, saved)


def say_if_earlier_was_better(log: Log, last: Scorecard, state: Checkpoint, args: Config) -> None:
    best = next((row for row in log.rows if row["top1"] == state.best_acc1), None)
    path = args.checkpoint_file.with_name(checkpoint.BEST_NAME)  # a new node may lack it
    if best and best["top1"] > last.scores.top1 and path.exists():
        say(f"note: epoch {best['epoch']} scored better, {best['top1']:.2f}%, and is in {path}")


def finish(
    log: Log, scorecard: Scorecard, args: Config, data: Data, state: Checkpoint, path: Path
) -> dict[str, Any]:
    """Write predictions.csv and result.json for the checkpoint at `path`."""
    plumbing.check_scores(scorecard.scores)
    name = state.model["arch"]
    details = {
        **extra_metrics(scorecard),
        "model": f"{name} from {args.weights}" if args.weights else name,
        "step": state.step,
        "data_digest": data_digest(state.trained_on),
        "val_digest": val_digest(data.val_set),
        "skipped_pictures": len(data.skipped()),
        "unscored_copies": data.unscored_copies,
    }
    return log.finish(scorecard, path, details, data.val_path)


def load_classifier(
    path: Path, typed: dict[str, Any]
) -> tuple[nn.Module, list[str] | None, Preprocessing]:
    """For predict.py and export.py: the model of a checkpoint, or of published weights."""
    return start.load_classifier(create_model, path, typed, code_digest(HERE))


def parse_args(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The flags that were typed, with the run's two paths. The rest depend on the checkpoint."""
    typed = plumbing.typed_flags(Config, __doc__, argv, usage="DIR [flags]")
    if "data" not in typed:
        raise plumbing.UsageError("name the folder of images: train.py DIR [flags]")
    if "evaluate" not in typed:
        if typed.get("split") == "test":
            raise plumbing.UsageError("--split test is for --evaluate; training validates on val/")
        # Two jobs with a --checkpoint-file each must not meet in the default run folder.
        output = typed["checkpoint_file"].parent if "checkpoint_file" in typed else RUNS
        typed.setdefault("output", output)
        typed.setdefault("checkpoint_file", typed["output"] / checkpoint.NAME)
    return typed


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    typed = parse_args(argv)
    with cluster.joined(Config(**typed)) as device:
        return evaluate(typed, device) if "evaluate" in typed else train(typed, device)


if __name__ == "__main__":
    main()

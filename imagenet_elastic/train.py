"""Train or fine-tune a classifier on an image folder, on machines that may come and go.

  python train.py DIR
  python train.py DIR --weights timm/resnet18.a1_in1k
  TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node 2 \\
      --max-restarts 10 train.py DIR

--weights selects the preprocessing that those weights expect, and the defaults for fine-tuning,
which are at the top of flags.py. torchrun needs the environment variable above to restart its
processes; without it, the new processes try to connect to the old ones.

Repeat a command to resume its run from the newest checkpoint. The order of the images, their
augmentation and the learning rate are computed from the step, so there is no random state to
restore. Each step gets the same images with any number of processes. On a CPU, with the same number
of processes and the same -b, a resumed run ends with exactly the weights of an uninterrupted one.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from torchvision.transforms import InterpolationMode, v2

from common.accuracy import Scorecard, ScoreMeter, Scores, score_batch  # copy common/ too
from common.locking import refuse_results, run_folder
from common.meters import (
    Log,
    code_digest,
    finished_result,
    gather,
    progress,
    rank,
    say,
    world_size,
)

import checkpoint
import cluster
import fingerprint
import flags
import sources
import weights
from checkpoint import EXAMPLE, Checkpoint
from cuda_graph import GraphedStep, uses_graphs
from data import (
    AUTO_AUGMENT,
    Batch,
    Data,
    batch_mixer,
    is_uneven,
    resize_to_tensor,
    seed_everything,
    to_input,
    with_split,
)
from flags import Argv, Command, UsageError
from images import (
    ImageFiles,
    RandomCrop,
    dataset_digest,
    list_for_scoring,
    list_for_training,
)
from model import (
    batch_norms,
    build_arch,
    choose_precision,
    evaluating,
    name_of,
    parameter_groups,
    sgd,
)

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate, predict.py and export.py all go through them. EDITS.md has worked examples.


def create_datasets(args: Namespace) -> tuple[Any, Any, Sequence[str]]:
    """Any two Datasets of (image, label), for training and validation, and the class names.

    A PIL image or a uint8 tensor (3, H, W) is normalised for you. Floats are taken as they are.
    Only with ImageFiles does validation leave out the images that were trained on.
    """
    augment = [
        RandomCrop(args.image_size, args.scale, args.whole_image),
        partial(resize_to_tensor, size=args.image_size, interpolation=args.interpolation),
        v2.RandomHorizontalFlip(args.hflip),
        v2.RandomVerticalFlip(args.vflip),
    ]
    if args.auto_augment:
        augment.append(AUTO_AUGMENT[args.auto_augment]())

    if args.evaluate:  # the training set goes unused, and the folder need not have one
        train_files = val_files = list_for_scoring(args.data, args.split, say)
    else:
        train_files, val_files = list_for_training(args.data, args.val_fraction, say)
    train_set = ImageFiles(train_files, v2.Compose(augment))
    return train_set, ImageFiles(val_files, validation_transform(args)), train_files.classes


def validation_transform(args: Namespace) -> Callable:
    """How a PIL image is prepared for scoring, here and in predict.py."""
    size, interpolation = args.image_size, InterpolationMode(args.interpolation)
    resize = v2.Resize(args.resize or (size, size), interpolation)
    return v2.Compose([resize, v2.CenterCrop(size), v2.PILToTensor()])


def create_model(args: Namespace, num_classes: int) -> nn.Module:
    """Any module from images (N, C, H, W) to logits (N, num_classes). --weights is loaded later."""
    return build_arch(args, num_classes)


def create_optimizer(model: nn.Module, args: Namespace) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    fused = args.device != "mps"  # one kernel for all weights
    if args.optimizer == "adamw":
        return AdamW(parameter_groups(model, args), fused=fused)
    return sgd(parameter_groups(model, args), args.momentum, fused)


def learning_rate(args: Namespace, step: int, steps_per_epoch: int) -> float:
    """The learning rate of step 0, 1, 2... This schedule has no state for a resume to lose."""
    epochs = step / steps_per_epoch
    if args.lr_schedule == "cosine":
        decay = (1 + math.cos(math.pi * epochs / args.epochs)) / 2
    else:
        decay = 0.1 ** (epochs // 30)  # a tenfold drop every 30 epochs
    warm_up = min(1, (step + 1) / max(1, args.warmup_epochs * steps_per_epoch))
    return args.lr * warm_up * decay


def compute_loss(logits: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    """Return the mean over these images. Mixup and CutMix make the labels (N, classes)."""
    return F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing)


def to_probabilities(logits: Tensor) -> Tensor:
    """What predict.py and an exported model report, from logits (N, classes)."""
    return logits.softmax(1)


def epoch_score(scorecard: Scorecard, args: Namespace) -> float:
    """The epoch with the highest score is kept as model_best.pth.tar."""
    by_class = scorecard.is_uneven or args.balance_classes
    return scorecard.metrics["balanced_top1" if by_class else "top1"]


def stops_early(scores: list[float], args: Namespace) -> bool:
    """Whether to end the run before --epochs. `scores` has each finished epoch's `epoch_score`."""
    return False


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's answer."""
    return {}


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    Each process of the job, called a rank, has a Trainer with its own copy of the model. A step
    trains on one global batch. Each rank takes a shard of it, in micro-batches of up to -b images.
    """

    def __init__(
        self, model: nn.Module, data: Data, state: Checkpoint, log: Log, precision: str
    ) -> None:
        self.args = args = data.args
        self.model, self.data, self.log, self.precision = model, data, log, precision
        self.state = state  # `state.step` says how far the run has come
        self.mix = batch_mixer(args, state.model["outputs"])
        self.mixed_labels = bool(self.mix) or not data.labels_are_classes  # then top-1 is not shown
        self.meter = ScoreMeter(args.device)
        self.sigterm = threading.Event()
        self.saved_at = time.monotonic()

        self.optimizer = create_optimizer(model, args)
        # Each group's learning rate is a fixed multiple of the schedule's. Read those multiples
        # now, since restoring the optimizer overwrites the rates.
        self.lr_factors = [group["lr"] / (args.lr or 1) for group in self.optimizer.param_groups]
        # In fp16, small gradients would round to zero unless the loss is scaled up first.
        self.scaler = torch.GradScaler(args.device, enabled=precision == "fp16")
        checkpoint.restore_optimizer(state, self.optimizer, self.scaler)

        # DistributedDataParallel (DDP) averages the ranks' gradients in the backward pass.
        self.ddp_model: Any = model
        if world_size() > 1:
            self.ddp_model = DistributedDataParallel(model)
            # DDP's first backward pass sums in a different order than later ones. Make it a dummy
            # pass, or a resumed run would round its first step differently.
            self.idle_pass()
        if args.compile:
            self.ddp_model = torch.compile(self.ddp_model)

    def step(self, micro_batches: Iterable[tuple[Tensor, Tensor]], count: int) -> None:
        """Add up the gradients of this rank's `count` micro-batches, and update the weights once.

        Under --cuda-graphs, Python runs this only for an epoch's first steps: see cuda_graph.py.
        """
        args, scaler = self.args, self.scaler
        self.optimizer.zero_grad()
        # DDP divides by the number of ranks. Undoing that gives each image the same weight,
        # however the batch is split. A short last batch gives a smaller gradient.
        factor = world_size() / min(args.global_batch_size, len(self.data.train_set))
        for number, (images, labels) in enumerate(micro_batches, 1):
            # Only the last backward pass talks to the other ranks.
            is_local = number < count and world_size() > 1
            with self.ddp_model.no_sync() if is_local else nullcontext():
                if len(images) == 0:
                    self.idle_pass()
                    continue
                logits = self.forward(images)
                loss_sum = compute_loss(logits, labels, args) * len(labels)
                scaler.scale(loss_sum * factor).backward()
            self.meter.add(logits, labels, loss_sum)
        if args.clip_grad:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), args.clip_grad)
        scaler.step(self.optimizer)
        scaler.update()

    def forward(self, images: Tensor) -> Tensor:
        if len(images) == 1:
            # BatchNorm needs two images, so use its running statistics. They can overflow fp16.
            with evaluating(*batch_norms(self.model)):
                return self.ddp_model(images)
        half = torch.bfloat16 if self.precision == "bf16" else torch.float16
        with torch.autocast(self.args.device, half, enabled=self.precision != "fp32"):
            return self.ddp_model(images).float()

    def idle_pass(self) -> None:
        """Run a dummy image at zero loss, so that this rank still joins the sum of gradients."""
        logits = self.forward(to_input(self.data.sample, self.args))
        self.scaler.scale(logits.sum() * 0).backward()

    def on_device(self, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        """This step's micro-batches, one at a time and ready for the model."""
        for number, batch in enumerate(batches, 1):
            seed_everything(self.args.seed, self.state.step, rank(), number)  # dropout and mixup
            images = to_input(batch.images, self.args)
            labels = batch.labels.to(images.device, non_blocking=images.is_cuda)
            yield self.mix(images, labels) if self.mix and len(images) else (images, labels)

    def rate_at(self, step: int) -> float:
        return learning_rate(self.args, step, self.data.steps_per_epoch)

    def set_learning_rates(self) -> None:
        rate = self.rate_at(self.state.step)
        for group, factor in zip(self.optimizer.param_groups, self.lr_factors):
            if torch.is_tensor(group["lr"]):  # a CUDA graph reads it from there
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor

    def train_epoch(self, epoch: int, steps: range) -> None:
        """Take these steps of an epoch. Save after the last one, and whenever a save is due."""
        args, data, state, speed = self.args, self.data, self.state, self.log.throughput
        graphed = None
        if uses_graphs(args.cuda_graphs, args.device):
            graphed = GraphedStep(lambda *batch: self.step([batch], 1), self.optimizer)

        speed.start()
        with closing(data.train_batches(epoch, steps)) as batches:
            for step in self.with_progress(epoch, steps):
                count = len(data.micro_batches(step))
                micro_batches = self.on_device(islice(batches, count))
                self.set_learning_rates()
                if graphed and count == 1:  # a graph holds a step of one micro-batch
                    graphed(*next(micro_batches))
                else:
                    self.step(micro_batches, count)
                state.step += 1
                speed.step(len(data.global_batch(step)))

                if step % 50 == 0:  # not in every step, since it waits for the GPU and all ranks
                    self.stop_if_diverged()
                stop, due = cluster.anyone(self.sigterm.is_set(), self.save_is_due())
                if stop or due or state.step == steps.stop:
                    speed.stop()
                    self.save()
                    speed.start()
                if stop:
                    say(f"SIGTERM: saved at step {state.step}")
                    raise SystemExit(cluster.SIGTERM_STATUS)

    def with_progress(self, epoch: int, steps: range) -> Iterator[int]:
        def status() -> str:
            scores, classes = self.meter.scores(), len(self.data.classes)
            return f"loss {scores.loss:.4f}" if self.mixed_labels else scores.describe(classes)

        title, length = f"epoch {epoch}/{self.args.epochs}", self.data.steps_per_epoch
        done = steps.start % length
        return progress(steps, title, length, done=done, status=status, every=self.args.print_freq)

    def fit(self) -> Scorecard:
        """Take the run's remaining steps, validate after each epoch, and return the last scores."""
        args, data, state = self.args, self.data, self.state
        # A resumed run may have no steps left, but still need to validate its last epoch.
        last_epoch = math.ceil(max(data.last_step, state.step) / data.steps_per_epoch)
        scorecard = None
        with cluster.deferring_sigterm(self.sigterm):
            for epoch in range(state.epochs_done + 1, last_epoch + 1):
                if stops_early(state.scores, args):
                    say(f"stopped early, after epoch {state.epochs_done}")
                    break
                # A checkpoint from mid-epoch has the sums of all ranks, so only rank 0 takes them.
                self.meter = ScoreMeter(args.device, state.train_sums if rank() == 0 else None)
                end = min(epoch * data.steps_per_epoch, data.last_step)
                self.train_epoch(epoch, range(state.step, end))
                scorecard = validate(self.model, data, args, self.sigterm)
                self.end_epoch(epoch, scorecard)
        return scorecard or validate(self.model, data, args)

    def end_epoch(self, epoch: int, scorecard: Scorecard) -> None:
        """Log and save an epoch, even one that --max-steps cut short."""
        args, state = self.args, self.state
        rate = self.rate_at(state.step - 1) * self.lr_factors[0]
        train = Scores.from_sums(*self.train_sums())
        self.log.add_epoch(
            epoch, args.epochs, state.step, rate, train, scorecard, self.mixed_labels
        )
        is_best = False
        if state.step == epoch * self.data.steps_per_epoch:
            score = float(epoch_score(scorecard, args))
            state.scores.append(score)
            is_best = score > state.best_score
            if is_best:
                state.best_score, state.best_epoch = score, epoch
            state.epochs_done, self.meter = epoch, ScoreMeter(args.device)
        self.save(is_best)

    def train_sums(self) -> list[float]:
        """The epoch's loss, hits and images so far, added up over all ranks."""
        return [sum(column) for column in zip(*gather(self.meter.sums.tolist()))]

    def stop_if_diverged(self) -> None:
        if not all(map(math.isfinite, self.train_sums())):
            raise UsageError(f"the loss is not finite by step {self.state.step}; lower --lr")

    def save_is_due(self) -> bool:
        steps, seconds = self.args.checkpoint_steps, self.args.checkpoint_seconds
        by_steps = steps is not None and self.state.step % steps == 0
        return by_steps or time.monotonic() - self.saved_at > seconds

    def save(self, is_best: bool = False) -> None:
        """Write a checkpoint on each node. All ranks call this together."""
        state, path = self.state, self.args.checkpoint_file
        cluster.sync_buffers(self.model)
        self.stop_if_diverged()  # so that it never replaces the last good checkpoint
        state.state_dict = self.model.state_dict()
        state.fingerprint = fingerprint.renew(state.fingerprint, self.model, self.args)
        state.optimizer = {"class": type(self.optimizer).__name__, **self.optimizer.state_dict()}
        state.scaler = self.scaler.state_dict()
        state.train_sums = self.train_sums()
        state.skipped = self.data.all_skipped()
        state.log = self.log.state()
        if cluster.local_rank() == 0:
            self.log.remove_result()
            if is_best:  # written first: if a kill comes between the two, a resume repeats both
                checkpoint.write(state, path.with_name(checkpoint.BEST_NAME))
            checkpoint.write(state, path)
            self.log.write_metrics()
        cluster.barrier()  # one rank's exit makes torchrun end the rest, so wait for all saves
        self.saved_at = time.monotonic()


@torch.no_grad()
def validate(
    model: nn.Module, data: Data, args: Namespace, sigterm: threading.Event | None = None
) -> Scorecard:
    """Score every validation image once. The ranks share the batches, and merge their answers.

    This runs in fp32, so that a score does not depend on --precision. Besides, early in a run
    BatchNorm's running statistics can overflow fp16.
    """
    rows, shards = [], data.val_shards()
    with evaluating(model), closing(data.load(data.val_set, shards)) as batches:
        for batch in progress(batches, "validation", len(shards)):
            if sigterm and sigterm.is_set():  # the epoch is saved, and the restart validates it
                raise SystemExit(cluster.SIGTERM_STATUS)
            if batch.indices:
                logits = model(to_input(batch.images, args))
                rows += score_batch(batch.indices, logits.cpu(), batch.labels)
    rows = [row for part in gather(rows) for row in part]
    if not rows:
        raise UsageError("no validation image could be read, so there is no score")
    scorecard = Scorecard(data.classes, rows)
    if not math.isfinite(scorecard.metrics["val_loss"]):
        raise UsageError("the validation loss is not finite: the weights diverged; lower --lr")
    return scorecard


# A command does one of three things: it starts a run, resumes one, or evaluates a checkpoint.


def start(command: Command) -> dict[str, Any]:
    """Begin a new run. Its defaults follow from the weights, and then from the data."""
    args = command.parse()
    refuse_results(args.output)
    if (best := args.checkpoint_file.with_name(checkpoint.BEST_NAME)).exists():
        raise UsageError(f"{best} belongs to another run; move it, or choose another --output")
    parent = sources.fetch(args.weights, args, command.explicit) if args.weights else None
    args = command.for_new_run(sources.stated_flags(parent, args, command.explicit))

    train_set, val_set, classes = open_datasets(args)
    model = open_model(args, len(classes))
    state = Checkpoint({}, classes, model={"arch": name_of(model), "outputs": len(classes)})
    state.first_flags = sorted(command.explicit.keys() - flags.PER_COMMAND)
    if parent:
        new_rows = weights.load_pretrained(model, parent, classes, args)
        if parent.fingerprint and not weights.own_head(model, parent.state_dict):
            # This is only a check: it stops if our model does not give the parent's outputs.
            restore_model(args, parent)
        args = command.for_fine_tuning(is_uneven(train_set), has_new_head=new_rows > 0)
        # This run must not score the images that the parent was trained on.
        state.seen_digests, state.unhashed = parent.seen_digests, parent.unhashed
    data = Data(train_set, val_set, classes, args)
    data.record_training_set(state)
    data.leave_out_seen(state)
    return train(model, data, state)


def resume(command: Command, state: Checkpoint) -> dict[str, Any]:
    """Continue from the checkpoint, with its flags, unless the run is finished."""
    if state.classes:
        args = command.for_resume(state.settings)
    else:  # a checkpoint of TorchElastic's example holds neither classes nor a recipe
        args = command.for_new_run(state.settings)
    data = Data(*open_datasets(args), args)
    if change := data.differs_from(state):
        raise UsageError(
            f"cannot resume: the training data has changed, and has {change}.\n"
            "Restore it, or choose another --output for a new run."
        )
    data.record_training_set(state)
    data.leave_out_seen(state)
    if result := result_if_finished(command, data, state):
        return result

    # Keep the step within its epoch. TorchElastic's checkpoints count only epochs.
    epoch_start = state.epochs_done * data.steps_per_epoch
    state.step = min(max(state.step, epoch_start), epoch_start + data.steps_per_epoch)
    say(f"resuming {args.output} at step {state.step}")
    data.skipped.update(state.skipped)
    return train(restore_model(args, state), data, state)


def train(model: nn.Module, data: Data, state: Checkpoint) -> dict[str, Any]:
    """What a new run and a resume have in common."""
    args = data.args
    state.settings, state.preprocessing = flags.to_save(args), flags.preprocessing(args)
    # The model's outputs for one test image. Code that loads the checkpoint must reproduce them.
    state.fingerprint = fingerprint.take(model, data, validation_transform(args))

    precision = choose_precision(model, args)
    with open_log(args, precision, state.log, writes=cluster.local_rank() == 0) as log:
        trainer = Trainer(model, data, state, log, precision)
        announce(trainer)
        scorecard = trainer.fit()
        best = args.checkpoint_file.with_name(checkpoint.BEST_NAME)
        if state.best_epoch and state.best_score > epoch_score(scorecard, args) and best.exists():
            say(f"note: epoch {state.best_epoch} scored better, {state.best_score:.2f}: see {best}")
        return finish(scorecard, data, state, log, args.checkpoint_file)


def evaluate(command: Command) -> dict[str, Any]:
    """Score the checkpoint that --evaluate names, on images that it has not trained on."""
    path = checkpoint.find(command.parse().evaluate)
    state = checkpoint.read(path)
    args = command.for_model(state.settings)

    train_set, val_set, classes = open_datasets(args)
    if state.classes and isinstance(val_set, ImageFiles):  # the folder may lack some classes
        val_set = with_split(val_set, val_set.split._replace(classes=state.classes))
    elif state.classes not in (None, classes):
        raise UsageError(f"{path} knows other classes than create_datasets gives")
    data = Data(train_set, val_set, state.classes or classes, args)
    data.leave_out_seen(state)
    model = restore_model(args, state)
    if state.fingerprint:
        usual_transform = validation_transform(flags.as_trained(args, state.settings))
        fingerprint.check_input(state.fingerprint, usual_transform, data)

    with ExitStack() as stack:
        if rank() == 0:  # the results get a run folder of their own
            folder = run_folder(args.output, flags.RUNS / "evaluations", "*.pth.tar", resume=False)
            args = command.parse(output=stack.enter_context(folder))
        log = open_log(args, "fp32", {"code": state.log.get("code", [])}, writes=rank() == 0)
        say(f"evaluating {path} on {len(data.val_set):,} images")
        return finish(validate(model, data, args), data, state, log, path)


# Helpers for start, resume and evaluate


def open_datasets(args: Namespace) -> tuple[Any, Any, list[str]]:
    seed_everything(args.seed)  # so that a random split is the same on every rank and start
    train_set, val_set, classes = create_datasets(args)
    return train_set, val_set, [str(name) for name in classes]


def result_if_finished(command: Command, data: Data, state: Checkpoint) -> dict[str, Any] | None:
    """The stored result, if the run has taken and validated its last step. It is never rewritten.

    That result would mislead if the flags, the code or the validation images differ, so then stop.
    """
    args = data.args
    validated_steps = [row["step"] for row in state.log.get("rows", [])]
    has_steps_left = state.step < data.last_step and not stops_early(state.scores, args)
    if has_steps_left or state.step not in validated_steps:
        return None
    differing = [name for name in state.first_flags if name not in command.explicit]
    if args.batch_size != state.settings.get("batch_size", args.batch_size):
        differing.append("batch_size")
    if differing and not args.resume:
        raise UsageError(
            f"{args.output} holds a finished run with another {flags.as_flag(differing[0])}; "
            "choose another --output for a new run"
        )
    return finished_result(args.output, state.step, code_digest(HERE), dataset_digest(data.val_set))


def open_model(args: Namespace, outputs: int) -> nn.Module:
    seed_everything(args.seed)
    model = create_model(args, outputs).to(args.device)
    if not model.training:  # as some libraries return it
        model.train()
    if args.freeze_bn:
        for norm in batch_norms(model):
            norm.eval()
    return model


def restore_model(args: Namespace, saved: Checkpoint) -> nn.Module:
    """Rebuild the checkpoint's model, and check that it still gives the saved outputs."""

    def load(args: Namespace) -> nn.Module:
        model = open_model(args, saved.model["outputs"])
        state_dict = weights.adapt(model, saved.state_dict, args.image_size)
        weights.load_strictly(model, state_dict, "the checkpoint")
        return model

    as_trained = flags.as_trained(args, saved.settings)
    model = load(as_trained)
    if saved.fingerprint:
        fingerprint.check_model(saved.fingerprint, model, as_trained)
    return model if flags.preprocessing(args) == flags.preprocessing(as_trained) else load(args)


def open_log(args: Namespace, precision: str, saved: dict[str, Any], writes: bool) -> Log:
    folder, values = args.output if writes else None, vars(args) | {"precision": precision}
    return Log(EXAMPLE, folder, flags.plain(values), code_digest(HERE), args.device, saved)


def announce(trainer: Trainer) -> None:
    args, data = trainer.args, trainer.data
    peaks = " and ".join(f"{args.lr * factor:g}" for factor in sorted(set(trainer.lr_factors)))
    view = ", ".join(f"{name} {value}" for name, value in flags.preprocessing(args).items())
    say(
        f"device {args.device}, precision {trainer.precision}, processes {world_size()}\n"
        f"{name_of(trainer.model)}: epochs {args.epochs}, global batch {args.global_batch_size}, "
        f"{type(trainer.optimizer).__name__} at learning rate {peaks}\n"
        f"{len(data.train_set):,} training and {len(data.val_set):,} validation images "
        f"in {len(data.classes)} classes{', drawn equally often' if args.balance_classes else ''}\n"
        f"preprocessing: {view}"
    )


def finish(
    scorecard: Scorecard, data: Data, state: Checkpoint, log: Log, path: Path
) -> dict[str, Any]:
    """Write predictions.csv and result.json. All ranks call this together."""
    args, name, skipped = data.args, state.model["arch"], data.all_skipped()
    epochs = state.epochs_done if stops_early(state.scores, args) else args.epochs
    details = {
        **extra_metrics(scorecard),
        "model": f"{name} from {args.weights}" if args.weights else name,
        "step": state.step,
        "total_steps": None if args.evaluate else epochs * data.steps_per_epoch,
        "data_digest": state.data_digest,
        "val_digest": dataset_digest(data.val_set),
        "unscored_copies": data.unscored_copies,
        "skipped_pictures": len(skipped),
    }
    if skipped:
        say(f"note: {len(skipped):,} unreadable images were skipped")
    return log.finish(scorecard, path, details, data.val_paths())


def load_classifier(
    path: Path, device: str = "cpu", **given: Any
) -> tuple[nn.Module, list[str], Namespace]:
    """For predict.py and export.py: the model, its classes and its flags.

    `path` names a checkpoint or published weights, and `given` holds preprocessing flags.
    """
    command = Command([], device=device, **given)
    if is_checkpoint(path):
        state = checkpoint.read(checkpoint.find(path))
    else:
        state = sources.published(path.as_posix(), command.parse(), given)
    args = command.for_model(state.settings)
    if state.fingerprint:
        usual_transform = validation_transform(flags.as_trained(args, state.settings))
        fingerprint.check_input(state.fingerprint, usual_transform)
    elif state.own_transform and not flags.preprocessing(args).keys() <= given.keys():
        raise UsageError(
            "this run prepared its validation images with a custom transform; describe it with "
            "all of --image-size, --resize, --interpolation, --mean and --std"
        )
    classes = state.classes or [str(output) for output in range(state.model["outputs"])]
    return restore_model(args, state), classes, args


def training_sets(path: Path) -> list[tuple[int, float]]:
    """For export.py: the number of images and the --val-fraction of each known training set."""
    if not is_checkpoint(path):
        return []
    state = checkpoint.read(checkpoint.find(path))
    own = (state.train_count, state.settings.get("val_fraction", 0.2))
    return [*state.unhashed, own] if state.train_count else state.unhashed


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a run or a checkpoint of ours, as opposed to published weights."""
    return checkpoint.find(path).is_file() and path.name not in sources.HUB_FILES


@flags.short_errors()
def main(argv: Argv = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    command = Command(argv, __doc__)
    # Each call of `parse` may add defaults, which also apply to all later calls.
    args = command.parse(data=command.explicit.get("dir"))
    if not args.data:
        raise UsageError("name the folder of images: train.py DIR [flags]")
    if args.split == "test" and not args.evaluate:
        raise UsageError("--split test is for --evaluate; training validates on val/")

    cluster.set_up_device(args.device)
    with cluster.process_group(args.device, args.dist_backend, args.dist_timeout):
        if args.evaluate:
            return evaluate(command)
        usual = args.checkpoint_file.parent if args.checkpoint_file else flags.RUNS
        output = args.output or usual
        args = command.parse(output=output, checkpoint_file=output / checkpoint.NAME)
        with cluster.locked(args.output, args.checkpoint_file.parent):
            state = checkpoint.newest(args.checkpoint_file)
            return resume(command, state) if state else start(command)


if __name__ == "__main__":
    main()

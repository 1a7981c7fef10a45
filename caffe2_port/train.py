"""Caffe2's ImageNet trainer in PyTorch. It takes that trainer's commands, databases and .mdl files.

  python train.py --train_data null
  python train.py --train_data train_lmdb --test_data val_lmdb --num_gpus 2
  python train.py --train_data train_lmdb --test_data val_lmdb --resume
  python train.py --train_data train_lmdb --load_model_path resnext_model_30.mdl
  python train.py --test_data val_lmdb --evaluate resnext_model_90.mdl

--resume continues a run with its own flags and data. --load_model_path starts a new run, as Caffe2
did: from the file's weights and momentum, and at its epoch of the learning-rate schedule.

A shard is one machine of a job. Every flag may be written with underscores, as Caffe2's were, or
with hyphens.
"""

from __future__ import annotations

import copy
import faulthandler
import math
import statistics
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common.accuracy import Scorecard, ScoreMeter, Scores, score_batch  # copy common/ too
from common.meters import (
    Log,
    code_digest,
    finished_result,
    gather,
    progress,
    rank,
    read_result,
    say,
    world_size,
)

import checkpoint
import fingerprint
import flags
import shards
from checkpoint import EXAMPLE, Checkpoint, Run
from data import Data, Records, Transform, crop, is_sorted_by_class, mirror, resize, seed_everything
from databases import Database, check_same_data, data_digest, describe_data
from experiment_log import ExperimentLog
from flags import Argv, UsageError, Values
from model import TINY_SIZE, caffe2_network, choose_precision, evaluating, network_name
from optimizer import Caffe2SGD

MAX_LOSS = 40  # as in Caffe2, a run has diverged if an epoch's last step has this loss or more

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate and export.py all go through them. EDITS.md has worked examples.


def create_datasets(args: Namespace) -> tuple[Records | None, Records | None]:
    """The training and test sets. With null input or --evaluate, the training set is None.

    A transform takes a uint8 image (H, W, blue-green-red) and a random generator. For test
    records the generator is None, which makes `crop` take the centre.
    """
    shared = validation_transform(args)
    train_set = val_set = None
    if not args.evaluate and str(args.train_data) != "null":
        train_set = Records(Database(args.train_data, args.db_type), [*shared, mirror], args.seed)
    if args.test_data:
        val_set = Records(Database(args.test_data, args.db_type), shared, args.seed)
    return train_set, val_set


def validation_transform(args: Namespace) -> list[Transform]:
    """How an image is prepared for scoring. Training begins with the same transforms."""
    short_side = max(args.resize, args.image_size)
    return [partial(resize, short_side=short_side), partial(crop, size=args.image_size)]


def create_model(args: Namespace, num_classes: int) -> nn.Module:
    """Any module from normalised images (N, blue-green-red, H, W) to logits (N, num_classes)."""
    return caffe2_network(args, num_classes)


def create_optimizer(model: nn.Module, args: Namespace) -> Optimizer:
    """Any optimizer. Pass it lr=args.base_learning_rate, or its own default will replace --lr."""
    return Caffe2SGD(model, args.weight_decay)


def learning_rate(args: Namespace, step: int, steps_per_epoch: int) -> float:
    """Divide by 10 every 30 epochs. Caffe2 counts steps from 1, so each drop is one step early."""
    return args.base_learning_rate * 0.1 ** ((step + 1) // (30 * steps_per_epoch))


def compute_loss(logits: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    """Return the mean loss over these images."""
    return F.cross_entropy(logits, labels)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each test record's prediction."""
    return {}


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    Each device of each shard has a process, called a rank, with a Trainer and a copy of the model.
    Rank 0 writes the files.
    """

    def __init__(self, model: nn.Module, data: Data, run: Run, log: Log, precision: str) -> None:
        self.args = args = data.args
        self.model, self.data, self.run, self.log, self.precision = model, data, run, log, precision
        self.state = run.state  # `state.step` counts the steps taken so far
        self.batches = data.training_batches(range(self.state.step, data.last_step))
        # A mid-epoch checkpoint has the metric sums of all ranks, so only rank 0 restores them.
        self.meter = ScoreMeter(args.device, self.state.train_sums if rank() == 0 else None)
        self.experiment_log = ExperimentLog(args, self.state.step)
        self.sigterm = threading.Event()
        self.saved_at = time.monotonic()

        self.optimizer = create_optimizer(model, args)
        # Each group's learning rate is a fixed multiple of the schedule's. For Caffe2SGD it is 1.
        base, groups = args.base_learning_rate, self.optimizer.param_groups
        self.lr_factors = [group["lr"] / base if group["lr"] and base else 1 for group in groups]
        # In fp16, small gradients would round to zero unless the loss is scaled up first.
        self.scaler = torch.GradScaler(args.device, enabled=precision == "fp16")
        checkpoint.restore_optimizer(run, self.optimizer, self.scaler)

        # DistributedDataParallel (DDP) averages the ranks' gradients in the backward pass.
        self.ddp_model: Any = model
        if world_size() > 1:
            self.ddp_model = DistributedDataParallel(model)
            # DDP's first backward pass adds up the gradients in a different order from later ones.
            # Use a dummy pass for it, or a resumed run would round its first step differently.
            with evaluating(model):
                self.ddp_model(self.state.fingerprint["input"].to(args.device)).sum().backward()
        if args.compile:
            self.ddp_model = torch.compile(self.ddp_model)

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        """Update the weights once, and return this rank's loss."""
        rate = learning_rate(self.args, self.state.step, self.data.steps_per_epoch)
        for group, factor in zip(self.optimizer.param_groups, self.lr_factors):
            group["lr"] = rate * factor

        self.optimizer.zero_grad()
        half = torch.bfloat16 if self.precision == "bf16" else torch.float16
        with torch.autocast(self.args.device, half, enabled=self.precision != "fp32"):
            logits = self.ddp_model(images)
        loss = compute_loss(logits.float(), labels, self.args)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)  # to clip the gradients, do so after this line
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.meter.add(logits, labels, loss * len(labels))
        return loss.detach()

    def train_epoch(self, epoch: int, steps: range) -> None:
        """Take these steps of an epoch, then save, so that a crash in validation loses no step."""
        args, speed = self.args, self.log.throughput
        speed.start()
        for step in self.with_progress(epoch, steps):
            with watchdog(args.first_iter_timeout if step == steps.start else args.timeout):
                images, labels = next(self.batches)
                seed_everything(args.seed, step, rank(), device=args.device)  # for dropout
                loss = self.step(images, labels)
                self.state.step += 1
                speed.step(self.data.global_batch_size)

                if step % 50 == 0:  # not in every step, since it waits for the GPU and all ranks
                    self.stop_if_diverged()
                if step == steps[-1]:
                    check_last_loss(loss, self.state.step)
                save_is_due = time.monotonic() - self.saved_at > args.checkpoint_seconds
                stop, due = shards.anyone(self.sigterm.is_set(), save_is_due)
            if stop or due or step == steps[-1]:
                speed.stop()
                self.save()
                speed.start()
            if stop:
                say(f"SIGTERM: saved at step {self.state.step}")
                raise SystemExit(shards.SIGTERM_STATUS)

    def with_progress(self, epoch: int, steps: range) -> Iterator[int]:
        def status() -> str:
            return self.meter.scores().describe(self.args.num_labels)

        title, length = f"epoch {epoch}/{self.args.num_epochs}", self.data.steps_per_epoch
        return progress(steps, title, length, done=steps.start % length, status=status)

    def fit(self) -> Scorecard | None:
        """Take the run's remaining steps, validate after each epoch, and return the last scores."""
        data, state, scorecard = self.data, self.state, None
        if state.step >= data.last_step and not any(state.train_sums):  # no epoch is under pipeline
            say(
                f"note: the checkpoint is already at step {state.step}, so there is nothing to "
                "train; raise --num-epochs or --max-steps"
            )
            return validate(self.model, data, state.classes)
        # A resumed run may have no step left, but still need to validate its last epoch.
        last_epoch = math.ceil(max(data.last_step, state.step) / data.steps_per_epoch)
        with shards.deferring_sigterm(self.sigterm), closing(self.batches):
            for epoch in range(state.epochs_done + 1, last_epoch + 1):
                end = min(epoch * data.steps_per_epoch, data.last_step)
                self.train_epoch(epoch, range(state.step, end))
                scorecard = validate(self.model, data, state.classes, self.sigterm)
                self.end_epoch(epoch, scorecard)
        return scorecard

    def end_epoch(self, epoch: int, scorecard: Scorecard | None) -> None:
        """Log and save, at the end of an epoch or at --max-steps."""
        args, state = self.args, self.state
        scores = Scores.from_sums(*self.train_sums())
        rate = learning_rate(args, state.step - 1, self.data.steps_per_epoch) * self.lr_factors[0]
        self.log.add_epoch(epoch, args.num_epochs, state.step, rate, scores, scorecard)
        if state.step == epoch * self.data.steps_per_epoch:
            state.epochs_done, self.meter = epoch, ScoreMeter(args.device)
        self.save()
        if rank() == 0:
            self.experiment_log.add(epoch, state.step, rate, scores, scorecard)

    def train_sums(self) -> list[float]:
        """The epoch's sums of loss, correct predictions and images so far, over all ranks."""
        return [sum(column) for column in zip(*gather(self.meter.sums.tolist()))]

    def stop_if_diverged(self) -> None:
        if not all(map(math.isfinite, self.train_sums())):
            raise UsageError(f"the loss is not finite by step {self.state.step}; lower --lr")

    def save(self) -> None:
        """Write a checkpoint. All ranks call this together."""
        state = self.state
        shards.sync_buffers(self.model)
        self.stop_if_diverged()  # so that diverged weights never replace the last good checkpoint
        state.state_dict = self.model.state_dict()
        state.fingerprint = fingerprint.take(self.model, state.fingerprint["input"])
        state.optimizer = {"class": type(self.optimizer).__name__, **self.optimizer.state_dict()}
        state.scaler = self.scaler.state_dict()
        state.train_sums = self.train_sums()
        state.log = self.log.state()
        if rank() == 0:
            self.log.remove_result()
            self.run.write()
            self.log.write_metrics()
        shards.barrier()  # wait for rank 0's write here, where a slow disk cannot trip the watchdog
        self.saved_at = time.monotonic()


@contextmanager
def watchdog(seconds: int) -> Iterator[None]:
    """If the block takes longer than `seconds`, print where each thread is stuck, and exit."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)  # stderr, in a notebook too
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def check_last_loss(loss: Tensor, step: int) -> None:
    """Stop if the loss reaches MAX_LOSS. All ranks check the same mean, so they stop together."""
    mean = statistics.mean(gather(loss.item()))
    if mean >= MAX_LOSS:
        raise UsageError(
            f"training diverged: the loss is {mean:.4g}, over Caffe2's limit of {MAX_LOSS}, "
            f"at step {step}, which was not saved; lower --lr"
        )


@torch.no_grad()
def validate(
    model: nn.Module, data: Data, classes: list[str] | None, sigterm: threading.Event | None = None
) -> Scorecard | None:
    """Score each of `data.val_indices` once. Each rank scores a part, and the results are merged.

    Validation runs in fp32, so that a score does not depend on --precision, and because early in a
    run BatchNorm's running statistics can overflow fp16.
    """
    if data.val_set is None:
        return None
    args, keys = data.args, data.validation_keys()
    rows, sigterm = [], sigterm or threading.Event()
    if args.eval_batch_stats:  # use a copy, as BatchNorm in training mode updates its statistics
        model = copy.deepcopy(model)
    with closing(data.load(data.val_set, keys)) as batches:
        for batch_keys, (images, labels) in progress(zip(keys, batches), "validation", len(keys)):
            if sigterm.is_set():
                break
            # A batch of one tiny image shrinks to a single pixel, too few for batch statistics.
            by_batch = args.eval_batch_stats and (len(labels) > 1 or args.image_size > TINY_SIZE)
            with nullcontext() if by_batch else evaluating(model):
                rows += score_batch([index for _, index in batch_keys], model(images), labels)
    if any(shards.anyone(sigterm.is_set())):
        say("SIGTERM: the epoch is saved, and --resume will validate it")
        raise SystemExit(shards.SIGTERM_STATUS)
    rows = [row for part in gather(rows) for row in part]
    scorecard = Scorecard(classes or [str(label) for label in range(args.num_labels)], rows)
    if not math.isfinite(scorecard.scores.loss):
        raise UsageError("the validation loss is not finite: the weights diverged; lower --lr")
    return scorecard


# A command either trains, from scratch or from a checkpoint, or evaluates a checkpoint.


def train(run: Run, data: Data) -> None:
    """Check that the data suits the run, and take its remaining steps, if it has any."""
    args, state = data.args, run.state
    trained_on = describe_data(data.train_set.database if data.train_set else None)
    if data.steps_per_epoch == 0:
        raise UsageError(
            "the batch is larger than an epoch; lower --batch-size or raise --epoch-size"
        )
    if data.device_batch_size == 1 and args.image_size <= TINY_SIZE:
        raise UsageError("BatchNorm needs two images or more per device; raise --batch-size")
    if run.is_resume:
        check_same_data(state.trained_on, trained_on)
        if state.step > args.num_epochs * data.steps_per_epoch:
            raise UsageError(
                f"cannot resume: the run has taken {state.step} steps, more than --num-epochs "
                f"{args.num_epochs} allows; raise --num-epochs"
            )

    if not (run.is_resume and state.seen_digests):  # a resume reuses the saved image hashes
        digests = {*state.seen_digests.split(), *data.training_digests()}
        state.seen_digests = " ".join(sorted(digests))
    data.leave_out_seen(state.seen_digests)
    # A finished run keeps its result. If the code or the test records have changed since,
    # `finished_result` raises an error.
    has_ended = run.is_resume and state.step >= data.last_step
    if has_ended and finished_result(args.output, state.step, code_digest(HERE), data.val_digest()):
        return

    model = open_model(args, state)
    run.adopt(args, trained_on)  # for a new run from a checkpoint, this may rescale the step
    transforms = data.val_set.transforms if data.val_set else validation_transform(args)
    # The model's outputs for a synthetic test image, which are checked when a checkpoint is loaded.
    state.fingerprint = fingerprint.take(model, fingerprint.drawn_input(transforms, args))
    precision = choose_precision(model, args)
    with open_log(args, precision, state.log) as log:
        trainer = Trainer(model, data, run, log, precision)
        announce(trainer)
        scorecard = trainer.fit()
        finish(scorecard, data, run, log)


def evaluate(run: Run, data: Data) -> None:
    args, state = data.args, run.state
    model = open_model(args, state)
    check_input(state, data)
    data.leave_out_seen(state.seen_digests)
    log = open_log(args, "fp32", {"code": state.log.get("code", [])})
    say(f"evaluating {run.path} on {len(data.val_indices):,} images")
    finish(validate(model, data, state.classes), data, run, log)


# Helpers for `train` and `evaluate`


def open_data(explicit: Values, run: Run, stack: ExitStack) -> Data:
    """Open the databases, and take each flag from the command line, the checkpoint or the data."""
    state, saved = run.state, run.inherited_flags(explicit)
    args = flags.parse(explicit, saved)
    flags.check_complete(args)
    train_set, val_set = create_datasets(args)
    databases = [stack.enter_context(closing(r.database)) for r in (train_set, val_set) if r]

    named = [names for names in (state.classes, *(each.classes for each in databases)) if names]
    if any(names != named[0] for names in named):
        raise UsageError(
            "--train-data, --test-data and the checkpoint name different classes; "
            "write both databases with one make_db.py --val-db command, from the model's classes"
        )
    state.classes = named[0] if named else None  # Caffe2's own files have no class names

    is_sorted = train_set is not None and is_sorted_by_class(train_set.database, args.num_shards)
    inferred: Values = {"shuffle": is_sorted, "epoch_size": flags.CAFFE2_EPOCH_SIZE}
    if state.classes:
        inferred["num_labels"] = len(state.classes)
    if train_set and not run.path:  # a loaded run keeps its own epoch size
        inferred["epoch_size"] = len(train_set)
    elif not args.epoch_size and not args.evaluate:
        say(
            f"note: --epoch-size is Caffe2's {flags.CAFFE2_EPOCH_SIZE:,} images by default; "
            "the learning-rate schedule depends on it"
        )
    recipe = recipe_of_shard_0(flags.parse(explicit, inferred | saved), explicit)
    args = flags.parse(explicit, saved | recipe)

    if is_sorted and args.shuffle:
        say(f"note: {args.train_data} is sorted by class, so it is shuffled, unlike in Caffe2")
    elif is_sorted:
        say(
            f"note: {args.train_data} is sorted by class and is not shuffled, so the model will "
            "learn badly; --shuffle fixes that in a new run"
        )
    if state.classes and len(state.classes) < args.num_labels:
        say(
            f"note: the model has {args.num_labels} outputs, and the database's "
            f"{len(state.classes)} classes use the first of them"
        )
    return Data(train_set, val_set, args)


def recipe_of_shard_0(args: Namespace, explicit: Values) -> Values:
    """Shard 0's saved flags and --max-steps, which all shards must use."""
    own = flags.without(vars(args), flags.PER_COMMAND) | {"max_steps": args.max_steps}
    recipe = shards.broadcast(own)
    must_agree = flags.without(recipe, {"load_model_path"})  # only shard 0 reads that file
    flags.refuse_changes(explicit, must_agree, "shard 0", "Give all shards the same flags.")
    return recipe


def open_model(args: Namespace, state: Checkpoint) -> nn.Module:
    """Create the model. If there is a checkpoint, load its weights and check its fingerprint."""
    seed_everything(args.seed, device=args.device)
    model = create_model(args, args.num_labels).to(args.device)
    if not model.training:  # some libraries return it in eval mode
        model.train()
    if state.network:  # a checkpoint was loaded
        checkpoint.load_weights(model, state)
    if state.fingerprint:
        fingerprint.check_model(state.fingerprint, model)
    return model


def check_input(state: Checkpoint, data: Data | None = None) -> None:
    """Check that this code, given the run's flags, prepares an image as its validation did."""
    if state.fingerprint:
        as_trained = flags.parse({"device": "cpu"}, state.flags)
        pipelines = [validation_transform(as_trained)]
        if data and data.val_set:  # create_datasets may have added more transforms
            pipelines.append(list(data.val_set.transforms))
        fingerprint.check_input(state.fingerprint, pipelines, as_trained)


def open_log(args: Namespace, precision: str, saved: dict[str, Any]) -> Log:
    folder, values = args.output if rank() == 0 else None, vars(args) | {"precision": precision}
    return Log(EXAMPLE, folder, flags.plain(values), code_digest(HERE), args.device, saved)


def announce(trainer: Trainer) -> None:
    args, data = trainer.args, trainer.data
    peaks = sorted({args.base_learning_rate * factor for factor in trainer.lr_factors})
    rates = " and ".join(f"{peak:g}" for peak in peaks)
    training = f"{len(data.train_set):,}" if data.train_set else "synthetic"
    say(
        f"device {args.device}, precision {trainer.precision}, processes {world_size()}\n"
        f"{network_name(args)}: epochs {args.num_epochs}, global batch {data.global_batch_size}, "
        f"{type(trainer.optimizer).__name__} at learning rate {rates}\n"
        f"{training} training and {len(data.val_indices):,} validation images "
        f"in {args.num_labels} classes"
    )
    if trainer.run.path:
        verb = "resuming" if trainer.run.is_resume else "starting from"
        say(f"{verb} {trainer.run.path} at step {trainer.state.step}")


def finish(scorecard: Scorecard | None, data: Data, run: Run, log: Log) -> None:
    """Write predictions.csv and result.json."""
    if not scorecard:
        say("result: not scored, as there is no --test-data")
    name, loaded = network_name(data.args), run.state.settings.get("load_model_path")
    details = {
        **(extra_metrics(scorecard) if scorecard else {}),
        "model": f"{name} from {Path(loaded).name}" if loaded else name,
        "step": run.state.step,
        "total_steps": None if data.args.evaluate else data.args.num_epochs * data.steps_per_epoch,
        "data_digest": data_digest(run.state.trained_on),
        "val_digest": data.val_digest(),
        "unscored_copies": data.unscored_copies,
    }
    if run.path:  # in a new run only rank 0 has a path, and only rank 0 writes files
        log.finish(scorecard, run.path, details)


def run_on_device(explicit: Values, token: str, index: int) -> Path | None:
    """Do the work of this shard's device number `index`. Rank 0 returns the run folder."""
    with shards.process_group(flags.parse(explicit), index, token), ExitStack() as stack:
        # Rank 0 sends the checkpoint to the others, so the shards need no shared disk.
        run = shards.broadcast(checkpoint.open_run(explicit, stack) if rank() == 0 else None)
        for name in sorted(explicit.keys() & flags.NO_EFFECT):
            say(f"note: {flags.as_flag(name)} has no effect: {flags.NO_EFFECT[name]}")
        data = open_data(explicit | {"output": run.output}, run, stack)
        if data.args.evaluate:
            evaluate(run, data)
        else:
            train(run, data)
        return run.output if rank() == 0 else None


def load_classifier(
    path: Path, device: str = "cpu", **given: Any
) -> tuple[nn.Module, list[str], Namespace]:
    """Load a .pt, a .mdl or a run folder. Return the model in eval mode, its classes and its flags.

    Flags in `given` override the saved ones.
    """
    state = checkpoint.read(checkpoint.find(Path(path)))
    args = flags.parse({"device": device, **given}, state.flags)
    model = open_model(args, state).eval()
    check_input(state)
    return model, state.classes or [str(label) for label in range(args.num_labels)], args


@flags.short_errors()
def main(argv: Argv = None) -> dict[str, Any]:
    """Train or evaluate. On shard 0, return the content of result.json, and the `run_folder`."""
    explicit = flags.explicit_flags(argv, __doc__)
    explicit |= shards.shard_flags(flags.parse(explicit))  # mpirun and torchrun number the shards
    args = flags.parse(explicit)
    flags.check_command(args)
    token = shards.meet(args)  # identifies this launch of the job; all shards get the same one
    output = shards.on_each_device(partial(run_on_device, explicit, token), args.num_gpus)
    return {**read_result(output), "run_folder": str(output)} if output else {}


if __name__ == "__main__":
    main()

"""Caffe2's ImageNet trainer in PyTorch. It takes that trainer's commands, databases and .mdl files.

  python train.py --train_data null
  python train.py --train_data train_lmdb --test_data val_lmdb --num_gpus 2
  python train.py --train_data train_lmdb --load_model_path resnext_model_30.mdl
  python train.py --test_data val_lmdb --evaluate resnext_model_90.mdl

Every flag may be written with underscores, as Caffe2's were, or with hyphens.
"""

from __future__ import annotations

import copy
import faulthandler
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common.accuracy import Predictions, Scorecard, ScoreMeter
from common.locking import read_result
from common.meters import Log, code_digest, progress, say

import flags
import harness
import plumbing
import ranks
import shards
import start
from checkpoint import EXAMPLE, CheckpointFolder
from data import Data, Records, Transform, crop, mirror, resize
from databases import Database, data_digest, describe_data
from experiment_log import ExperimentLog
from flags import Config
from model import TINY_SIZE, caffe2_network
from optimizer import Caffe2SGD
from start import Plan

MAX_LOSS = 40  # Caffe2's sign of divergence, at an epoch's last step

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate and export.py all go through them. EDITS.md has worked examples.


def create_datasets(args: Config) -> tuple[Records | None, Records | None]:
    """The records to train on and those to score. Null input and --evaluate have none to train on.

    A transform takes an image (H, W, blue-green-red) and its random generator. For a test record
    that is None, and the crop is the centre's.
    """
    view: list[Transform] = [
        partial(resize, short_side=max(args.resize, args.image_size)),
        partial(crop, size=args.image_size),
    ]
    train_set = val_set = None
    if not args.evaluate and str(args.train_data) != "null":
        train_set = Records(Database(args.train_data, args.db_type), [*view, mirror], args.seed)
    if args.test_data:
        val_set = Records(Database(args.test_data, args.db_type), view, args.seed)
    return train_set, val_set


def create_model(args: Config, num_classes: int) -> nn.Module:
    """Any module from normalised images (N, blue-green-red, H, W) to logits (N, num_classes)."""
    return caffe2_network(args, num_classes)


def create_optimizer(model: nn.Module, args: Config) -> Optimizer:
    """Any optimizer. Each group follows the schedule, from its own learning rate or from --lr."""
    return Caffe2SGD(model, args.weight_decay)


def compute_loss(logits: Tensor, labels: Tensor, args: Config) -> Tensor:
    """The batch's mean."""
    return F.cross_entropy(logits, labels)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each test record's answer."""
    return {}


def learning_rate(args: Config, step: int, steps_per_epoch: int) -> float:
    """At step 0, 1, 2... Caffe2 counts from 1, so the first drop is on the 30th epoch's last."""
    return args.base_learning_rate * 0.1 ** ((step + 1) // (30 * steps_per_epoch))


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    Each device of each shard has a process, called a rank, with a Trainer and a copy of the model.
    Rank 0 writes the files.
    """

    def __init__(self, args: Config, model: nn.Module, data: Data, plan: Plan, log: Log) -> None:
        self.args, self.model, self.data, self.device = args, model, data, data.device
        self.state, self.log = plan.state, log  # `state.step` is the position
        self.steps_per_epoch = args.steps_per_epoch
        self.batches = data.training_batches(range(self.state.step, args.last_step))
        # Each epoch renews these two. With several ranks, the first is the model inside
        # DistributedDataParallel (DDP), whose backward pass averages the ranks' gradients.
        self.ddp_model: Any = model
        self.meter = ScoreMeter(self.device)
        self.sigterm = ranks.Sigterm()
        self.experiment_log = ExperimentLog(args, self.state.step)
        folder = args.file_store_path or args.output
        self.checkpoints = CheckpointFolder(folder, args.save_model_name, args.load_model_path)
        self.saved_at = time.monotonic()

        self.optimizer = create_optimizer(model, args)
        saved = start.optimizer_to_load(plan, self.optimizer)
        harness.adopt_optimizer(self.optimizer, model, args.base_learning_rate, saved)
        # In fp16, small gradients would round to zero unless the loss is scaled up first.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=args.precision == "fp16")
        self.scaler.load_state_dict(self.state.scaler or self.scaler.state_dict())
        say(f"optimizer: {harness.describe_optimizer(self.optimizer, args.base_learning_rate)}")

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        """Update the weights once, and return this rank's loss."""
        self.optimizer.zero_grad()
        with plumbing.autocast(self.device, self.args.precision):
            logits = self.ddp_model(images)
        loss = compute_loss(logits.float(), labels, self.args)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)  # the gradients have their true size: clip them here
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.meter.add(logits, labels, loss * len(labels))
        return loss.detach()

    def train_epoch(self, epoch: int, steps: range) -> None:
        """Take these steps of an epoch, and save whenever that is due."""
        args, throughput = self.args, self.log.throughput
        self.ddp_model = harness.replicate(self.model, self.data.sample)
        # If the epoch was stopped midway, one rank carries its sums on.
        self.meter = ScoreMeter(self.device, self.state.train_sums if ranks.rank() == 0 else None)

        throughput.start()
        for step in self.with_progress(epoch, steps):
            with watchdog(args.first_iter_timeout if step == steps.start else args.timeout):
                images, labels = next(self.batches)
                plumbing.seed_everything(args.seed, step, ranks.rank())  # for dropout
                rate = learning_rate(args, step, self.steps_per_epoch)
                harness.set_learning_rate(self.optimizer, rate)
                loss = self.step(images, labels)
                self.state.step = step + 1
                throughput.step(args.global_batch_size)

                if step % plumbing.CHECK_EVERY == 0:
                    plumbing.check_finite(self.meter.total().scores().loss, step + 1)
                if step == steps[-1]:
                    check_last_loss(loss, step + 1)
                is_due = time.monotonic() - self.saved_at > args.checkpoint_seconds
                stop, due = ranks.anyone(self.sigterm.received, is_due)
            if stop or due:
                throughput.stop()
                self.save_midway(then_exit=stop)
                throughput.start()
        throughput.stop()

    def with_progress(self, epoch: int, steps: range) -> Iterator[int]:
        """Yield the steps under a progress bar, or between the lines of a log."""
        return progress(
            steps,
            f"epoch {epoch}/{self.args.num_epochs}",
            self.steps_per_epoch,
            done=steps.start % self.steps_per_epoch,
            status=lambda: self.meter.scores().describe(self.args.num_labels),
        )

    def fit(self) -> Scorecard | None:
        """Take the run's remaining steps, validate after each epoch, and return the last scores."""
        args, state, scorecard = self.args, self.state, None
        if state.step >= args.last_step and not state.train_sums:  # no epoch is under way
            return validate(self.model, self.data, args, state.classes)
        last_epoch = math.ceil(max(args.last_step, state.step) / self.steps_per_epoch)
        with self.sigterm:
            for epoch in range(state.epochs_done + 1, last_epoch + 1):
                end = min(epoch * self.steps_per_epoch, args.last_step)
                self.train_epoch(epoch, range(state.step, end))
                scorecard = self.end_epoch(epoch)
        return scorecard

    def end_epoch(self, epoch: int) -> Scorecard | None:
        """Validate, log and save an epoch, or the part of one that --max-steps left."""
        args, state = self.args, self.state
        self.agree_on_state()
        try:
            scorecard = validate(
                self.model, self.data, args, state.classes, lambda: self.sigterm.received
            )
        except BaseException:  # a bad record, a lost peer or Ctrl-C must not cost the epoch
            self.write_checkpoint()
            raise
        if ranks.anyone(self.sigterm.received)[0]:
            self.save_midway(then_exit=True)  # the resume validates this epoch again
        if scorecard:
            plumbing.check_scores(scorecard.scores)

        rate = learning_rate(args, state.step - 1, self.steps_per_epoch)
        rate = harness.logged_learning_rate(self.optimizer, rate)
        train = self.meter.total().scores()
        self.log.add_epoch(epoch, args.num_epochs, state.step, rate, train, scorecard)
        if state.step == epoch * self.steps_per_epoch:
            state.epochs_done, state.train_sums = epoch, None
        self.write_checkpoint()
        if ranks.rank() == 0:
            test = scorecard.scores if scorecard else None
            self.experiment_log.add(epoch, state.step, rate, train, test)
        return scorecard

    def save_midway(self, then_exit: bool) -> None:
        """Save in mid-epoch. All ranks call this together."""
        self.agree_on_state()
        self.write_checkpoint()
        if then_exit:
            ranks.exit_after_saving(self.state.step)
        ranks.anyone(True)  # wait for a slow disk here, where no watchdog is running

    def agree_on_state(self) -> None:
        """Give every rank the same state to save. A run that has diverged stops here, unsaved."""
        ranks.sync_buffers(self.model)
        total = self.meter.total()
        plumbing.check_finite(total.scores().loss, self.state.step, self.model)
        self.state.train_sums = total.sums.tolist()

    def write_checkpoint(self) -> None:
        """That needs no other rank, so it outlasts a lost one."""
        if ranks.rank() == 0:
            self.state.state_dict = self.model.state_dict()
            self.state.optimizer = harness.optimizer_state(self.optimizer)
            self.state.scaler = self.scaler.state_dict()
            self.state.log = self.log.state()
            self.checkpoints.write(self.state, self.state.step // self.steps_per_epoch)
            self.log.write_metrics()
        self.saved_at = time.monotonic()


@contextmanager
def watchdog(seconds: int) -> Iterator[None]:
    """If the block outlasts --timeout or --first-iter-timeout, print where it is stuck, and end."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)  # stderr, in a notebook too
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def check_last_loss(loss: Tensor, step: int) -> None:
    """All ranks look at the same mean, so they stop together."""
    mean = statistics.mean(ranks.gather(loss.item()))
    plumbing.check_finite(mean, step)
    if mean >= MAX_LOSS:
        raise plumbing.UsageError(
            f"training diverged: the loss is {mean:.4g}, over Caffe2's limit of {MAX_LOSS}, "
            f"at step {step}, which was not saved; lower --lr"
        )


@torch.no_grad()
def validate(
    model: nn.Module,
    data: Data,
    args: Config,
    classes: list[str] | None,
    interrupted: Callable[[], bool] = lambda: False,
) -> Scorecard | None:
    """Score every test record once. The ranks share the batches, and merge their answers."""
    if data.val_set is None:
        return None
    if args.eval_batch_stats:
        model = copy.deepcopy(model)  # Caffe2 let the test set into the saved statistics
    names = classes or [str(label) for label in range(args.num_labels)]
    predictions = Predictions(names, data.device)
    batches = progress(data.validation_batches(), "validation", len(data.val_keys))
    for indices, images, labels in batches:
        by_batch = args.eval_batch_stats and (len(labels) > 1 or args.image_size > TINY_SIZE)
        mode = nullcontext() if by_batch else harness.evaluating(model)
        with mode, plumbing.autocast(data.device, args.precision):
            logits = model(images)
        predictions.add(indices, logits, labels)
        if interrupted():
            break
    return predictions.scorecard(ranks.gather)


def run_on_device(typed: dict[str, Any], own_plan: Plan | None, token: str, index: int) -> None:
    """The part of this shard's device number `index`, from start to end."""
    with ExitStack() as stack:
        device = stack.enter_context(shards.joined(Config(**typed), index, token))
        plan = ranks.broadcast(own_plan)
        assert plan
        args = start.config_of_this_rank(plan, typed, device)
        train_set, val_set = stack.enter_context(start.opened(create_datasets, args))
        val_digest = data_digest(describe_data(val_set.database if val_set else None))
        if start.result_if_finished(plan, code_digest(HERE), val_digest):
            return
        data = stack.enter_context(Data(train_set, val_set, args, device))
        model = start.build_model(create_model, args, plan.state)
        args = start.fit_to_machine(model, args, data)

        start.announce(plan, args, typed, data)
        if args.evaluate:
            log = open_log(args, device, {"code": plan.state.log.get("code", [])})
            scorecard, path = validate(model, data, args, plan.state.classes), plan.source
        else:
            log = stack.enter_context(open_log(args, device, plan.state.log))
            trainer = Trainer(args, model, data, plan, log)
            scorecard, path = trainer.fit(), trainer.checkpoints.last or plan.source
            del trainer  # its DDP wrapper must not outlive the process group
        if ranks.rank() == 0 and path:
            finish(log, scorecard, args, plan, path, val_digest)


def open_log(args: Config, device: torch.device, saved: dict[str, Any]) -> Log:
    folder = args.output if ranks.rank() == 0 else None
    return Log(EXAMPLE, folder, plumbing.values_of(args), code_digest(HERE), device, saved)


def finish(
    log: Log,
    scorecard: Scorecard | None,
    args: Config,
    plan: Plan,
    path: Path,
    val_digest: str | None,
) -> None:
    """Write predictions.csv and result.json for the checkpoint at `path`."""
    if scorecard:
        plumbing.check_scores(scorecard.scores)
    else:
        say("result: not scored, as there is no --test-data")
    loaded = plan.state.settings.get("load_model_path")
    name = f"resnext{args.num_layers}" if args.model == "resnext" else args.model
    details = {
        **(extra_metrics(scorecard) if scorecard else {}),
        "model": f"{name} from {Path(loaded).name}" if loaded else name,
        "step": plan.state.step,
        "data_digest": data_digest(plan.state.trained_on),
        "val_digest": val_digest,
    }
    log.finish(scorecard, path, details)


def parse_args(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The flags that were typed, with this shard's place in the job."""
    words = [flags.with_hyphens(word) for word in (sys.argv[1:] if argv is None else argv)]
    typed = plumbing.typed_flags(Config, __doc__, words, usage="--train-data DB [flags]")
    typed = flags.translated(typed) | shards.place_in_job(Config(**typed))
    flags.check_command(Config(**typed))
    return typed


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. On shard 0, return what result.json holds, and the `run_folder`."""
    typed = parse_args(argv)
    command = Config(**typed)
    with ExitStack() as locks:
        plan = start.make_plan(create_datasets, typed, locks) if command.shard_id == 0 else None
        work = partial(run_on_device, typed, plan, shards.meet(command))
        if command.num_gpus == 1:
            work(0)
        else:
            shards.spawn(work, command.num_gpus)
    return {**read_result(plan.args.output), "run_folder": str(plan.args.output)} if plan else {}


if __name__ == "__main__":
    main()

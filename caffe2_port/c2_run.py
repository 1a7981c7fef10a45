"""A run's bookkeeping: its checks, its position and its files. Rank 0 keeps the files."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from common.locking import directory_lock
from common.meters import ScoreMeter, Scores, log_metrics, progress, seconds_until, write_result

import seams
from c2_checkpoint import (
    FILE_NAME,
    INPUT,
    MAY_CHANGE,
    NETWORK,
    RECIPE,
    Checkpoint,
    CheckpointFolder,
    read_checkpoint,
    restore_network,
    restore_optimizer,
)
from c2_databases import Database
from c2_experiment_log import ExperimentLog
from c2_flags import NO_SUCH_THING, SHORT_SIDE, Config
from c2_input import Records, load
from c2_machine import choose_precision, choose_workers
from c2_networks import caffe2_network
from c2_settings import at_same_epoch, check_agreement, class_names, left_out, resolve_settings
from c2_start import (
    RUNS,  # noqa: F401 (also importable from here)
    check_same_data,
    claim_run_folder,
    own_checkpoint,
    read_own_checkpoint,
)
from image_folder import Loader
from image_folder.unreadable import UnreadableRecord
from plumbing import (
    SIGTERM_STATUS,
    UsageError,
    agreed_precision,
    check_loss,
    check_result,
    no_step_note,
    short_errors,
)

UNSCORED = {"val_loss": None, "top1": None, "top5": None, "val_count": 0}


class Run(ExitStack):
    """Making one finds every mistake in flags, databases and checkpoint before training starts.

    The databases, the loader workers and rank 0's locks last until the run's `with` block ends.
    `create_model` is train.py's; without it, Caffe2's networks are used.
    """

    args: Config
    rank: int
    world_size: int  # shards times devices
    databases: dict[str, Database]  # "train" and "test", where given
    train: Records | None  # none for null input or an evaluation
    test: Records | None
    notes: list[str]  # printed by `announce`
    started: float  # by time.perf_counter, less the time of the parts that were resumed
    # Rank 0 sets these, and `share` gives them to the other ranks.
    folder: Path = Path()
    checkpoint: Checkpoint  # the one that the run starts from; empty for a new run
    resuming: bool = False  # whether that is this run's own, and not --load_model_path's
    # Set by `share`.
    global_batch_size: int
    steps_per_epoch: int
    # Only rank 0 sets these.
    start: Path | None = None  # the checkpoint's file
    classes: list[str] | None
    settings: dict[str, Any]  # what a resume inherits
    train_checksums: list[int]
    saved: CheckpointFolder
    log: ExperimentLog
    # Set by `network` and `adopt_optimizer`.
    layers: dict[str, int]
    logged_ratio: float = 1.0  # the logged learning rate over the schedule's

    def __init__(
        self,
        args: Config,
        rank: int,
        create_model: Callable[[Config, int], nn.Module] = caffe2_network,
    ) -> None:
        super().__init__()
        vars(args).setdefault("resize", SHORT_SIDE)  # a plain Namespace may lack it
        self.args, self.rank = args, rank
        self.world_size = args.num_shards * args.num_devices
        self.started = time.perf_counter()
        self.notes, self.checkpoint, self.layers = [], {}, {}
        self._create_model = create_model
        self._loaders: dict[Records, Loader] = {}
        with short_errors(OSError, ValueError), ExitStack() as opened:
            self._open_databases(opened)
            if rank == 0:
                self._open(opened)
            self.push(opened.pop_all())

    def _open_databases(self, opened: ExitStack) -> None:
        args = self.args
        self.databases, self.train, self.test = {}, None, None
        if not args.evaluate and str(args.train_data) != "null":
            train = opened.enter_context(closing(Database(args.train_data, args.db_type)))
            self.databases["train"], self.train = train, Records(train, args)
        if args.test_data:
            test = opened.enter_context(closing(Database(args.test_data, args.db_type)))
            self.databases["test"], self.test = test, Records(test, args)

    def _open(self, opened: ExitStack) -> None:
        args = self.args
        store = None if args.evaluate else args.file_store_path
        if store:
            opened.enter_context(directory_lock(store / f".{args.save_model_name}", wait=False))
        own = own_checkpoint(args)
        self.resuming = own is not None
        self.start = own or args.evaluate or args.load_model_path
        if own:
            args.save_model_name = FILE_NAME.sub(r"\g<stem>", own.name)
            self.folder = opened.enter_context(claim_run_folder(args, own))
            self.checkpoint = read_own_checkpoint(own, self.folder)
            logged = seconds_until(self.folder, self.checkpoint["step"])
            self.started -= max(logged, self.checkpoint.get("seconds", 0))
        elif self.start:
            self.checkpoint = read_checkpoint(self.start, training=not args.evaluate)

        self._resolve_settings()
        self._check_data()

        if not own:  # last, so that a mistake leaves no folder behind
            self.folder = opened.enter_context(claim_run_folder(args, None))
        place = store or self.folder
        self.saved = CheckpointFolder(place, args.save_model_name, args.load_model_path)
        self.log = ExperimentLog(self.folder, args, self.checkpoint.get("step", 0))

    def _resolve_settings(self) -> None:
        args, note = self.args, self.notes.append
        resolved = resolve_settings(args, self.checkpoint, self.resuming, self.databases, note)
        vars(args).update(vars(resolved))
        self.settings = self._values(*INPUT, *RECIPE, *MAY_CHANGE)
        self.classes = class_names(self.checkpoint, self.databases)
        self.checkpoint = at_same_epoch(self.checkpoint, args, note)

    def _check_data(self) -> None:
        if self.test:
            self.test.check(training=False)
        self.train_checksums = []
        if self.train:
            self.train.check(training=True)
            self.train_checksums = self.train.database.checksums()
            if self.train.looks_sorted():
                self.notes.append(
                    f"warning: {self.args.train_data} looks sorted by class. It is read in order, "
                    "as Caffe2 did, so the network will learn badly; shuffle it, as make_db.py does"
                )
        if self.resuming:
            check_same_data(self.checkpoint, self.databases.get("train"), self.folder)

    def _values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in names}

    def _from_rank_0(self, value: Any) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def share(self) -> None:
        """Broadcast rank 0's checkpoint and settings, so that no common disk is needed."""
        args = self.args
        self.checkpoint = self._from_rank_0(self.checkpoint)
        self.folder, self.resuming = self._from_rank_0((self.folder, self.resuming))
        values = self._from_rank_0(
            self._values(*NETWORK, *INPUT, *RECIPE, *MAY_CHANGE, "max_steps")
        )
        counts = [len(records or []) for records in (self.train, self.test)]
        first_counts = self._from_rank_0(counts)
        with short_errors(ValueError):
            check_agreement(args, values | {"precision": args.precision}, "shard 0")
            if counts != first_counts:
                raise ValueError(
                    f"shard 0 has {first_counts} training and test records, and this {counts}"
                )
        vars(args).update(left_out(args, values))
        self.global_batch_size = args.batch_size * args.num_shards
        self.steps_per_epoch = (args.epoch_size or 0) // self.global_batch_size
        if self.train:
            self.train.unreadable = UnreadableRecord(self.folder)

    def network(self) -> nn.Module:
        """create_model's network, with the checkpoint's weights or with new ones from the seed."""
        args = self.args
        torch.manual_seed(args.seed)
        network = self._create_model(args, args.num_labels)
        images = torch.zeros(2, args.num_channels, args.image_size, args.image_size)
        seams.choose_memory_format(network, images, args.num_labels)
        self.layers = seams.count_layers(network)
        if self.checkpoint:
            restore_network(self.checkpoint, network)
        return network.train()

    def fit_to(self, device: torch.device, network: nn.Module) -> None:
        """Choose the precision, which all ranks must share, and the number of loader workers."""
        args = self.args
        choices = [choose_precision(args.precision, device, network)] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(choices, choices[0])
        args.precision = agreed_precision(choices)
        if args.workers is None:
            args.workers = choose_workers(device, args.local_processes)

    def adopt_optimizer(self, optimizer: Optimizer, network: nn.Module) -> None:
        """Tie create_optimizer's groups to the schedule, and give them the checkpoint's state."""
        seams.follow_schedule(optimizer, network, self.args.base_learning_rate)
        kind = type(optimizer).__name__
        saved_kind = self.checkpoint.get("optimizer_class", "Caffe2SGD")
        if self.resuming and kind != saved_kind:
            raise UsageError(f"cannot resume: create_optimizer gives {kind}, not {saved_kind}")
        if self.checkpoint and kind != saved_kind:
            self.say(f"note: the checkpoint was trained by {saved_kind}, so {kind} starts afresh")
        elif self.checkpoint:
            restore_optimizer(optimizer, self.checkpoint)
        self.logged_ratio = seams.logged_ratio(optimizer)
        if self.logged_ratio != 1:
            rate = self.args.base_learning_rate * self.logged_ratio
            self.say(f"note: create_optimizer sets the learning rate, {rate:g}")

    def batches(
        self, records: Records, keys: Iterable[Any], device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """A batch for each list of keys, from workers that last for the whole run."""
        if records not in self._loaders:
            self._loaders[records] = self.enter_context(records.loader(device))
        return load(records, keys, device, self._loaders[records])

    @property
    def last_step(self) -> int:
        """Where this command stops."""
        total = self.args.num_epochs * self.steps_per_epoch
        return min(total, self.args.max_steps or total)

    def epochs(self) -> Iterator[tuple[int, range]]:
        """Each epoch (from 1) that has steps left to take, with those steps (from 0)."""
        step, total = self.checkpoint.get("step", 0), self.args.num_epochs * self.steps_per_epoch
        if step >= total and not self.resuming:
            self.say(f"note: no step was taken, since {self.start} is at the end of --num_epochs")
        elif step >= self.last_step:
            self.say(no_step_note(step, total))
        while step < self.last_step:
            epoch = step // self.steps_per_epoch + 1
            steps = range(step, min(epoch * self.steps_per_epoch, self.last_step))
            yield epoch, steps
            step = steps.stop

    def sums_before(self, step: int) -> list[float]:
        """The training sums of an epoch that was stopped midway. One rank carries them on."""
        midway = step % self.steps_per_epoch > 0 and self.rank == 0
        return self.checkpoint.get("train_sums", [0.0] * 4) if midway else [0.0] * 4

    def progress(self, epoch: int, steps: range, meter: ScoreMeter) -> Iterator[int]:
        return progress(
            steps,
            f"epoch {epoch}/{self.args.num_epochs}",
            self.steps_per_epoch,
            done=steps.start % self.steps_per_epoch,
            status=lambda: meter.scores().describe(self.args.num_labels),
            show=self.rank == 0,
        )

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def announce(self, device: torch.device) -> None:
        args = self.args
        self.say(f"device {device.type}, precision {args.precision}, processes {self.world_size}")
        train, test = (f"{len(each):,}" if each else "no" for each in (self.train, self.test))
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {test} images")
        else:
            self.say(
                f"{args.model}: epochs {args.num_epochs}, global batch {self.global_batch_size}, "
                f"learning rate {args.base_learning_rate:g}\n"
                f"{train} training and {test} validation images in {args.num_labels} classes"
            )
            if self.checkpoint:
                self.say(f"resuming {self.start} at step {self.checkpoint['step']}")
        for name in args.given:
            if name in NO_SUCH_THING:
                self.say(f"note: --{name} has no effect: {NO_SUCH_THING[name]}")
        for note in self.notes:
            self.say(note)

    @contextmanager
    def saving(self, state: Checkpoint) -> Iterator[None]:
        """Save the loop's `state` before the block, and take it back if that finds divergence."""
        # The last update, or an overflow that the scaler skipped, can spoil weights or statistics.
        if not all(tensor.isfinite().all() for tensor in state["state_dict"].values()):
            raise FloatingPointError(
                f"training diverged: the weights are not finite at step {state['step']}, "
                "which was not saved; lower --lr"
            )
        if self.rank > 0:
            yield
            return
        checkpoint = state | Checkpoint(
            network=self._values(*NETWORK),
            settings=self.settings,
            classes=self.classes,
            layers=self.layers,
            num_shards=self.args.num_shards,
            train_count=len(self.train or []),
            train_checksums=self.train_checksums,
            train_digest=self.train.database.digest if self.train else None,
            seconds=self.seconds(),
        )
        with self.saved.writing(checkpoint, state["step"] // self.steps_per_epoch):
            yield
        (self.folder / "metrics.jsonl").touch()  # tells other runs that the folder is taken

    def log_epoch(
        self, step: int, rate: float, speed: float, train: Scores, test: Scores | None
    ) -> None:
        """Record the epoch that `step` ends."""
        if self.rank > 0:
            return
        epoch = math.ceil(step / self.steps_per_epoch)
        row = {
            "epoch": epoch,
            "step": step,
            "lr": rate * self.logged_ratio,
            "train_loss": train.loss,
            "train_top1": train.top1,
            "images_per_second": speed,
            "seconds": self.seconds(),
            **(test.as_validation() if test else {}),
        }
        log_metrics(self.folder, row)
        self.log.add(epoch, step, row["lr"], train, test)
        validation = f"val {test.describe(self.args.num_labels)}  " if test else ""
        self.say(
            f"epoch {epoch}/{self.args.num_epochs}  train loss {train.loss:.4f}  {validation}"
            f"{speed:,.1f} images/s  {row['seconds']:.0f} s"
        )

    def end_epoch(
        self, rate: float, speed: float, train: Scores, test: Scores | None, **state: Any
    ) -> None:
        """`saving` and `log_epoch` in one, for a loop that has already validated."""
        with self.saving(cast(Checkpoint, state)):
            check_loss(test.loss if test else 0, f"at step {state['step']}")
        self.log_epoch(state["step"], rate, speed, train, test)

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
        return time.perf_counter() - self.started

    def stop(self, step: int) -> NoReturn:
        self.say(f"SIGTERM: saved at step {step}; --resume continues from there")
        raise SystemExit(SIGTERM_STATUS)

    def finish(self, test: Scores | None, speed: float) -> dict[str, Any]:
        """Write result.json and return what it holds. Other ranks than 0 return nothing."""
        if test:
            check_result(test.loss, test.samples)
        if self.rank > 0:
            return {}
        checkpoint = self.saved.last or self.start
        result = {
            "example": "caffe2_port",
            **(test.as_validation() if test else UNSCORED),
            "images_per_second": speed or None,
            "seconds": self.seconds(),
            "checkpoint": checkpoint and checkpoint.resolve(),
        }
        record = write_result(self.folder, result, vars(self.args))
        score = test.describe(self.args.num_labels) if test else "not scored: no --test_data"
        self.say(f"result: {score}\nrun folder: {self.folder}")
        return record

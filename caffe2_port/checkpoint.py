"""What a checkpoint contains, how each format is read, and which file a run starts from."""

from __future__ import annotations

import re
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import GradScaler, Tensor, nn
from torch.optim import Optimizer

from common.locking import (
    LOCK_TIMEOUT,
    atomic_write,
    checked_load,
    folder_lock,
    newest_run,
    on_cpu,
    refuse_results,
    run_folder,
)
from common.meters import log_from_folder, read_result, say

import flags
from flags import MAY_CHANGE, RUNS, SCORING, UsageError, Values
from mdl import read_mdl
from model import NETWORK_FLAGS
from optimizer import state_from_momentum

EXAMPLE = "caffe2_port"
FORMAT_VERSION = 4
FILE_NAME = re.compile(r"(?P<stem>.*)_(?P<epochs>\d+)(_step(?P<step>\d+))?\.pt")


@dataclass
class Checkpoint:
    """The run's whole state. The file contains these fields, `example` and `format_version`."""

    # The model
    network: Values = field(default_factory=dict)  # the flags that define the architecture
    settings: Values = field(default_factory=dict)  # the other saved flags; a .mdl has none
    classes: list[str] | None = None  # only make_db.py's databases name them
    state_dict: dict[str, Tensor] = field(default_factory=dict)
    fingerprint: dict[str, Tensor] = field(default_factory=dict)  # see fingerprint.py

    # The data
    trained_on: dict[str, Any] = field(default_factory=dict)  # see describe_data in databases.py
    # Hashes of the images that these weights were trained on, also in earlier runs, joined by
    # spaces. A .mdl has none, and a training set larger than MAX_HASHED adds none.
    seen_digests: str = ""
    num_shards: int = 1

    # The progress of training
    step: int = 0  # optimizer steps taken; the epoch and the next batch are computed from it
    epochs_done: int = 0  # epochs that are both trained and validated
    optimizer: dict[str, Any] | None = None
    scaler: dict[str, Any] = field(default_factory=dict)  # fp16's loss scale
    train_sums: list[float] = field(default_factory=list)  # the ScoreMeter's sums, in mid-epoch
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and elapsed time

    @property
    def flags(self) -> Values:
        return self.network | self.settings

    @property
    def steps_per_epoch(self) -> int:
        return self.settings["epoch_size"] // (self.settings["batch_size"] * self.num_shards)


def read(path: Path, run_folder: Path | None = None) -> Checkpoint:
    """Read a .pt or a .mdl. The content decides which it is, since only a .pt is a zip archive."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    with path.open("rb") as file:
        if file.read(4) != b"PK\3\4":
            network, state_dict, momentum, step = read_mdl(path)
            optimizer = state_from_momentum(momentum) if momentum else None
            return Checkpoint(network, state_dict=state_dict, step=step, optimizer=optimizer)
    content = checked_load(path)
    if content.get("example") != EXAMPLE:
        raise UsageError(f"{path} is not a checkpoint of {EXAMPLE}")
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {content['format_version']}, from a newer release; "
                "upgrade to read it"
            )
        if content["format_version"] < FORMAT_VERSION:
            content = upgrade(content, run_folder or path.parent)
        # If you add a field, give it a default, so that older checkpoints still load.
        names = {each.name for each in fields(Checkpoint)} & content.keys()
        names |= {"network", "settings", "state_dict", "trained_on", "step", "optimizer"}
        return Checkpoint(**{name: content[name] for name in names})
    except KeyError as error:
        raise UsageError(f"{path} is an incomplete checkpoint: it lacks {error}") from None


def upgrade(old: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """Convert an older checkpoint to the current format. No other code handles older formats."""
    new, step = {**old, "train_sums": old["train_sums"] or []}, old["step"]
    if old["format_version"] <= 2:
        new["settings"] = settings = {**old["settings"], "shuffle": False}
        new["trained_on"] = {
            "count": old["train_count"],
            "checksums": old.get("train_checksums", []),
            "digest": old.get("train_digest"),
        }
        if "optimizer_class" in old:
            new["optimizer"] = {"class": old["optimizer_class"], **old["optimizer"]}
        else:
            new["optimizer"] = state_from_momentum(old["momentum"])
        new["log"] = log = log_from_folder(run_folder, step)
        log["seconds"] = max(log["seconds"], old.get("seconds", 0))
        # An epoch whose validation was interrupted is not in the log, and does not count as done.
        length = settings["epoch_size"] // (settings["batch_size"] * old["num_shards"])
        is_logged = any(row["step"] == step for row in log["rows"])
        new["epochs_done"] = (step if is_logged else step - 1) // length
        if step == new["epochs_done"] * length:
            new["train_sums"] = []
    if old["format_version"] == 1:  # format 1 saved these three flags only in result.json
        stopped = read_result(run_folder).get("flags", {})
        names = stopped.keys() & {"num_epochs", "test_epoch_size", "eval_batch_stats"}
        new["settings"] |= {name: stopped[name] for name in names}
    # Up to format 3, a run listed its unreadable records, and the user could fix or remove them.
    # So a resume accepts a database that is shorter by up to that many records.
    if unreadable := len(list(run_folder.glob("unreadable/*.json"))):
        new["trained_on"] |= {"may_lack": unreadable, "checksums": [], "digest": None}
    return new


def load_weights(model: nn.Module, state: Checkpoint) -> None:
    try:
        model.load_state_dict(state.state_dict)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip()[:160]
        raise UsageError(
            f"the checkpoint's weights do not fit the model from create_model: {cause}\n"
            "Use the scripts and model flags that wrote the checkpoint."
        ) from error


def restore_optimizer(run: Run, optimizer: Optimizer, scaler: GradScaler) -> None:
    """A resume restores the optimizer's state and settings. A new run restores only its state."""
    saved, kind, groups = run.state.optimizer, type(optimizer).__name__, optimizer.param_groups
    if run.state.scaler:
        scaler.load_state_dict(run.state.scaler)
    if not saved:
        return
    sizes, saved_sizes = ([len(g["params"]) for g in gs] for gs in (groups, saved["param_groups"]))
    if (kind, sizes) != (saved["class"], saved_sizes):
        if run.is_resume:
            raise UsageError(
                f"cannot resume: create_optimizer no longer returns the run's {saved['class']} "
                "with the same parameter groups.\n"
                "Undo the edit, or start a new run with --load-model-path."
            )
        say(
            f"note: the checkpoint's {saved['class']} state does not fit this optimizer, "
            f"so {kind} starts afresh"
        )
        return
    groups = [
        own | (theirs if run.is_resume else {"params": theirs["params"]})
        for own, theirs in zip(groups, saved["param_groups"])
    ]
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    # Fused and foreach updates need the state in the weight's memory layout. A .mdl's differs.
    for weight, values in optimizer.state.items():
        for name, value in values.items():
            if torch.is_tensor(value) and value.ndim == 4 and value.shape == weight.shape:
                values[name] = torch.empty_like(weight).copy_(value)


# A run's files are named <stem>_<epochs trained>.pt


@dataclass
class Run:
    """What a command starts from, and where it saves."""

    output: Path  # the run folder
    store: Path  # the checkpoints' folder: the run folder, or --file-store-path
    stem: str
    state: Checkpoint
    path: Path | None  # the file that contains `state`, if there is one yet
    is_resume: bool
    has_written: bool = False

    def inherited_flags(self, explicit: Values) -> Values:
        """The saved flags that this command inherits. Refuses a change to one that is fixed."""
        state = self.state
        if not self.is_resume:
            flags.refuse_changes(explicit, state.network, "the checkpoint", "Leave that flag out.")
            not_inherited = (
                MAY_CHANGE - SCORING if "evaluate" in explicit else {*MAY_CHANGE, "shuffle"}
            )
            return flags.without(state.flags, not_inherited)
        if not state.settings:
            raise UsageError(
                f"{self.path} was written by Caffe2, and cannot be resumed; "
                "start a new run from it with --load-model-path"
            )
        # A flag that is newer than the checkpoint counts as saved with its default.
        before = flags.to_save(flags.parse({}, state.flags)) | {"num_shards": state.num_shards}
        is_finished = state.epochs_done >= (before | explicit)["num_epochs"]
        # A finished run keeps its result, so flags that would change that result are fixed too.
        free = MAY_CHANGE - {"load_model_path", *SCORING} if is_finished else MAY_CHANGE
        whose = f"cannot resume: the {'finished ' if is_finished else ''}run"
        advice = "Leave that flag out to resume, or choose another --output for a new run."
        flags.refuse_changes(explicit, flags.without(before, free), whose, advice)
        return state.flags | {"save_model_name": self.stem}

    def adopt(self, args: Namespace, trained_on: dict[str, Any]) -> None:
        """Record this command's flags and training data in the state."""
        state = self.state
        before = state.steps_per_epoch if state.settings else None
        state.settings = flags.to_save(args)
        state.network = {name: state.settings.pop(name) for name in NETWORK_FLAGS}
        state.trained_on, state.num_shards = trained_on, args.num_shards
        if self.is_resume:
            return
        # A new run starts an empty log, but continues at the same epoch of the schedule.
        if before and before != state.steps_per_epoch:
            say(
                f"note: an epoch had {before:,} steps and now has {state.steps_per_epoch:,}, "
                "so the step count is rescaled to stay in the same epoch"
            )
            state.step = state.step * state.steps_per_epoch // before
        state.epochs_done, state.train_sums, state.log = state.step // state.steps_per_epoch, [], {}

    def write(self) -> None:
        """Save, and delete this process's previous checkpoint. The loaded file is never deleted.

        If the usual name would overwrite the --load-model-path file, or would sort before a file
        that is already there, the name also includes the step.
        """
        epochs = self.state.step // self.state.steps_per_epoch
        path = self.store / f"{self.stem}_{epochs}.pt"
        has_step_file = any(
            name[0].startswith(f"{path.stem}_step") for name in names_in(self.store)
        )
        if has_step_file or is_loaded(path, self.state.settings["load_model_path"]):
            path = path.with_stem(f"{path.stem}_step{self.state.step}")
        content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **vars(self.state)}
        with atomic_write(path) as file:
            torch.save(on_cpu(content), file)
        if self.has_written and self.path and self.path != path:
            self.path.unlink(missing_ok=True)
        self.path, self.has_written = path, True


def open_run(explicit: Values, locks: ExitStack) -> Run:
    """Lock the run folder, and read the checkpoint to start from.

    With --resume, the run's own newest checkpoint takes priority over --load-model-path. So a
    command that gives both flags can be rerun unchanged after an interruption.
    """
    args = flags.parse(explicit)
    if args.resume:
        output = args.output or newest_run(RUNS, "*.pt")
        locks.enter_context(folder_lock(output))
    else:
        output = locks.enter_context(run_folder(args.output, RUNS, "*.pt", resume=False))
    store, stem = args.file_store_path or output, args.save_model_name
    if args.evaluate:
        return Run(output, store, stem, read(find(args.evaluate)), find(args.evaluate), False)

    if args.file_store_path:  # other jobs may keep their checkpoints there, under other names
        store.mkdir(parents=True, exist_ok=True)
        try:
            locks.enter_context(FileLock(store / f".{stem}.lock", timeout=LOCK_TIMEOUT))
        except Timeout:
            raise OSError(
                f"{store / stem} is in use by another job; choose another --save-model-name"
            ) from None
    elif explicit.keys().isdisjoint({"save_model_name", "load_model_path"}):
        stems = {name["stem"] for name in names_in(store)}  # a run folder has only one job's files
        stem = stems.pop() if len(stems) == 1 else stem
    own = next((store / name[0] for name in names_in(store)[::-1] if name["stem"] == stem), None)
    if own and args.resume:
        return Run(output, store, stem, read(own, output), own, is_resume=True)
    if own and not is_loaded(own, args.load_model_path):
        raise FileExistsError(f"{own} already exists; use --resume, or another --save-model-name")
    if args.resume and not args.load_model_path:
        raise FileNotFoundError(
            f"--resume found no checkpoint {stem}_<epochs>.pt in {store}; "
            "check --output, --file-store-path and --save-model-name"
        )
    refuse_results(output)
    path = find(args.load_model_path) if args.load_model_path else None
    return Run(output, store, stem, read(path) if path else Checkpoint(), path, is_resume=False)


def names_in(folder: Path) -> list[re.Match[str]]:
    """The checkpoints' names, oldest first."""
    names = filter(None, (FILE_NAME.fullmatch(path.name) for path in folder.glob("*.pt")))
    return sorted(names, key=lambda name: (int(name["epochs"]), int(name["step"] or 0)))


def find(path: Path) -> Path:
    """The newest checkpoint if `path` is a folder of one run's checkpoints, or else `path`."""
    names = names_in(path)
    return path / names[-1][0] if len({name["stem"] for name in names}) == 1 else path


def is_loaded(path: Path, load_model_path: Path | str | None) -> bool:
    return load_model_path is not None and path.resolve() == find(Path(load_model_path)).resolve()

"""From the typed flags to a Config, a model and a state: for a new run, a resume or an evaluation.

Shard 0 makes the Plan before any device starts, so that a mistake is told once, and sends it to
all ranks. The other shards therefore need no checkpoint, and no disk in common with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from common.locking import directory_lock, run_folder, run_to_resume
from common.meters import say

import checkpoint
import harness
import plumbing
import ranks
from checkpoint import EXAMPLE, FILE_NAME, Checkpoint, CheckpointFolder
from data import Data, Records, check_records, is_sorted_by_class
from databases import Database, check_same_data, describe_data
from flags import CAFFE2_EPOCH_SIZE, NO_EFFECT, RUNS, Config, resolve, spelt
from model import NETWORK_FLAGS, TINY_SIZE
from plumbing import FIXED, KEPT, UsageError
from shards import local_processes

CreateDatasets = Callable[[Config], tuple[Records | None, Records | None]]
CreateModel = Callable[[Config, int], nn.Module]


@dataclass
class Plan:
    args: Config
    state: Checkpoint  # for a new run, it has no tensors yet
    source: Path | None  # the file that `state` came from
    resuming: bool  # whether that is this run's own
    notes: list[str]  # for `announce`


def make_plan(create_datasets: CreateDatasets, typed: dict[str, Any], locks: ExitStack) -> Plan:
    """Find the checkpoint, settle the flags and check the data. The folders' `locks` stay held."""
    command = Config(**typed)
    if command.file_store_path and not command.evaluate:
        name = command.file_store_path / f".{command.save_model_name}"
        locks.enter_context(directory_lock(name, wait=False))
    own = own_checkpoint(command, typed)
    typed = {**typed, "output": locks.enter_context(claim_run_folder(command, own))}
    if own:
        return plan_resume(create_datasets, typed, own)
    if command.evaluate:
        return plan_evaluation(create_datasets, typed, command.evaluate)
    return plan_new_run(create_datasets, typed, command.load_model_path)


def plan_new_run(
    create_datasets: CreateDatasets, typed: dict[str, Any], source: Path | None
) -> Plan:
    """From random weights, or from the `source` that --load-model-path names."""
    saved = checkpoint.read(source) if source else None
    args = loaded_config(typed, saved) if saved else resolve(typed, {})
    notes: list[str] = []
    with databases_of(create_datasets, args) as (train, test):
        classes = class_names(saved, train, test)
        if classes and not saved and "num_labels" not in typed:
            args = replace(args, num_labels=len(classes))
        check_databases(train, test, args)
        args = with_order(args, train, notes)
        args = with_epoch_size(args, None if saved else train, notes)
        state = new_state(args, classes, describe_data(train))
    if saved:
        state = loaded_state(state, saved, args, notes)
    return Plan(args, state, source, resuming=False, notes=notes)


def plan_resume(create_datasets: CreateDatasets, typed: dict[str, Any], path: Path) -> Plan:
    saved = checkpoint.read(path, typed["output"])
    args = resumed_config(typed, saved, path)
    notes: list[str] = []
    with databases_of(create_datasets, args) as (train, test):
        classes = class_names(saved, train, test)
        check_databases(train, test, args)
        check_same_data(saved.trained_on, train, args.output)
        args = with_order(args, train, notes)
        now = new_state(args, classes, describe_data(train))
    state = replace(saved, settings=now.settings, classes=classes, trained_on=now.trained_on)
    return Plan(args, state, path, resuming=True, notes=notes)


def plan_evaluation(create_datasets: CreateDatasets, typed: dict[str, Any], path: Path) -> Plan:
    saved = checkpoint.read(path)
    args = loaded_config(typed, saved)
    with databases_of(create_datasets, args) as (_, test):
        state = replace(saved, classes=class_names(saved, test))
        check_databases(None, test, args)
    return Plan(args, state, path, resuming=False, notes=[])


# The data


@contextmanager
def opened(create_datasets: CreateDatasets, args: Config) -> Iterator[Any]:
    """The training and test Records. Afterwards, other code can open their databases."""
    with ExitStack() as stack:
        datasets = create_datasets(args)
        for records in filter(None, datasets):
            stack.enter_context(closing(records.database))
        yield datasets


@contextmanager
def databases_of(create_datasets: CreateDatasets, args: Config) -> Iterator[list[Database | None]]:
    with opened(create_datasets, args) as datasets:
        yield [records.database if records else None for records in datasets]


def class_names(saved: Checkpoint | None, *databases: Database | None) -> list[str] | None:
    """The class names, if anything knows them. Caffe2's own files do not."""
    named = [each.classes for each in (saved, *databases) if each and each.classes]
    if any(names != named[0] for names in named):
        raise UsageError("--train-data, --test-data and the checkpoint name different classes")
    return named[0] if named else None


def check_databases(train: Database | None, test: Database | None, args: Config) -> None:
    if (train or test) and args.num_channels not in (1, 3):
        raise UsageError("a database gives --num-channels 3, or 1 for grey")
    if test:
        check_records(test, args, training=False)
    if train:
        check_records(train, args, training=True)
    if train and len(train) < args.num_shards:
        raise UsageError(f"{train.path} has fewer records than --num-shards")
    if not args.evaluate and args.device_batch_size == 1 and args.image_size <= TINY_SIZE:
        raise UsageError("BatchNorm needs two images or more per device; raise --batch-size")


def with_order(args: Config, train: Database | None, notes: list[str]) -> Config:
    """Settle --shuffle, unless the command or the run's checkpoint has."""
    is_sorted = train is not None and is_sorted_by_class(train, args)
    shuffle = is_sorted if args.shuffle is None else args.shuffle
    if is_sorted and shuffle:
        notes.append(
            f"{args.train_data} is sorted by class, and is shuffled; --no-shuffle is Caffe2's way"
        )
    elif is_sorted:
        notes.append(
            f"{args.train_data} is sorted by class and read so: the model will learn badly"
        )
    return replace(args, shuffle=shuffle)


def with_epoch_size(args: Config, train: Database | None, notes: list[str]) -> Config:
    """Unless it is given, an epoch is one pass over `train`, or without that, Caffe2's default."""
    if args.epoch_size is None and train:
        args = replace(args, epoch_size=len(train))
    elif args.epoch_size is None:
        args = replace(args, epoch_size=CAFFE2_EPOCH_SIZE)
        notes.append(
            f"--epoch-size is Caffe2's {CAFFE2_EPOCH_SIZE:,}; the learning rate's drops follow it"
        )
    if args.steps_per_epoch == 0:
        raise UsageError(
            f"the global batch of {args.global_batch_size:,} is larger than an epoch "
            f"of {args.epoch_size:,}; lower --batch-size or raise --epoch-size"
        )
    return args


# The run folder


def own_checkpoint(command: Config, typed: dict[str, Any]) -> Path | None:
    """The checkpoint that --resume continues.

    With --load-model-path there may be none yet, so that one command serves every start.
    """
    if command.evaluate or not (command.resume or command.file_store_path):
        return None
    place = command.file_store_path or command.output or run_to_resume(RUNS, "*.pt")
    stem = command.save_model_name
    if typed.keys().isdisjoint({"save_model_name", "file_store_path", "load_model_path"}):
        matches = [FILE_NAME.fullmatch(path.name) for path in place.glob("*.pt")]
        stems = {match["stem"] for match in matches if match}  # no other job's files lie there
        stem = stems.pop() if len(stems) == 1 else stem
    files = CheckpointFolder(place, stem, command.load_model_path)
    newest = files.newest()
    if not command.resume:
        if newest and not files.is_source(newest):
            raise FileExistsError(f"{newest} is there; use --resume, or another --save-model-name")
        return None
    if not newest and not command.load_model_path:
        raise FileNotFoundError(
            f"--resume found no checkpoint {stem}_<epochs>.pt in {place}; "
            "check --output, --file-store-path and --save-model-name"
        )
    return newest


def claim_run_folder(command: Config, own: Path | None) -> AbstractContextManager[Path]:
    """Lock the folder of the run that `own` continues, or else that of a new run."""
    marker, reopen = "*.pt", own is not None
    if own and command.file_store_path:
        marker = "metrics.jsonl"  # the checkpoints lie elsewhere, and the folder may be new
        reopen = (command.output / marker).exists()
    elif command.resume and not own:
        marker = f"{command.save_model_name}_*.pt"  # --load-model-path's file may lie there
    return run_folder(command.output, RUNS, marker, reopen, EXAMPLE)


# The Config


def resumed_config(typed: dict[str, Any], saved: Checkpoint, path: Path) -> Config:
    if not saved.settings:
        raise UsageError(f"{path} is Caffe2's; start from it with --load-model-path")
    if saved.num_shards != typed["num_shards"]:
        raise UsageError(f"cannot resume: the run had --num-shards {saved.num_shards}")
    values = plumbing.resumed(Config, saved.flags, typed)
    args = resolve({**values, "save_model_name": FILE_NAME.sub(r"\g<stem>", path.name)}, {})
    if saved.epochs_done >= args.num_epochs:  # its result stays, and must not pass for another's
        names = saved.settings.keys() & {"load_model_path", "test_epoch_size", "eval_batch_stats"}
        kept = {name: saved.settings[name] for name in names}
        refuse_contradiction(typed, kept, f"the finished run in {args.output}")
    return args


def loaded_config(typed: dict[str, Any], saved: Checkpoint) -> Config:
    """For --evaluate, --load-model-path and export.py. Only the model must stay as it was."""
    refuse_contradiction(typed, saved.network, "the checkpoint")
    recipe = plumbing.inherited(Config, saved.flags)
    recipe.pop("shuffle", None)  # that was decided for another database
    return resolve(typed, recipe)


def refuse_contradiction(typed: dict[str, Any], values: dict[str, Any], source: str) -> None:
    for name, value in plumbing.known_values(Config, values).items():
        if typed.get(name, value) != value:
            raise UsageError(f"{source} has {spelt(name)} {value}, not {typed[name]}")


def config_of_this_rank(plan: Plan, typed: dict[str, Any], device: torch.device) -> Config:
    """Shard 0's recipe and run folder, with this shard's own paths and devices."""
    shared = {**plumbing.values_of(plan.args, FIXED, KEPT), "max_steps": plan.args.max_steps}
    del shared["load_model_path"]  # only shard 0 reads that
    refuse_contradiction(typed, shared, "shard 0")
    own = {name: value for name, value in typed.items() if name != "output"}
    args = replace(plan.args, **{**own, "device": device.type})
    workers = plumbing.choose_workers(args.workers, device, local_processes(args))
    return replace(args, workers=workers)


# The state


def new_state(args: Config, classes: list[str] | None, trained_on: dict[str, Any]) -> Checkpoint:
    """What the run's checkpoints will say. The Trainer adds the tensors, and moves the step on."""
    settings = plumbing.values_of(args, FIXED, KEPT)
    network = {name: settings.pop(name) for name in NETWORK_FLAGS}
    return Checkpoint(
        network=network,
        settings=settings,
        classes=classes,
        trained_on=trained_on,
        num_shards=args.num_shards,
        state_dict={},
        optimizer=None,
        step=0,
        epochs_done=0,
    )


def loaded_state(new: Checkpoint, saved: Checkpoint, args: Config, notes: list[str]) -> Checkpoint:
    """A new run that carries on from --load-model-path, in the same epoch of the schedule."""
    step, now = saved.step, args.steps_per_epoch
    if saved.settings:
        before = replace(loaded_config({}, saved), num_shards=saved.num_shards).steps_per_epoch
        step = step * now // before
        if now != before:
            notes.append(f"an epoch had {before:,} steps and now has {now:,}; the step moves too")
    if step >= args.last_step:
        notes.append(f"no step is left after step {step}; raise --num-epochs or --max-steps")
    return replace(
        new,
        state_dict=saved.state_dict,
        optimizer=saved.optimizer,
        scaler=saved.scaler,
        step=step,
        epochs_done=step // now,
    )


def optimizer_to_load(plan: Plan, optimizer: Optimizer) -> dict[str, Any] | None:
    """A resume takes the saved optimizer whole. A new run takes its state, not its settings."""
    saved, kind = plan.state.optimizer, type(optimizer).__name__
    if plan.resuming or not saved:
        return saved
    if saved["class"] != kind:
        say(f"note: the checkpoint was trained by {saved['class']}, so {kind} starts afresh")
        return None
    groups = [{"params": group["params"]} for group in saved["param_groups"]]
    return {**saved, "param_groups": groups}


def result_if_finished(plan: Plan, code: str, val_digest: str | None) -> dict[str, Any] | None:
    """The result of a resumed run with no step left."""
    args, state = plan.args, plan.state
    is_validated = any(row["step"] == state.step for row in state.log.get("rows", []))
    if not plan.resuming or not is_validated:
        return None
    total_steps = args.num_epochs * args.steps_per_epoch
    digests = code, val_digest
    return plumbing.finished_result(args.output, state.step, total_steps, args.max_steps, *digests)


# The model


def build_model(create_model: CreateModel, args: Config, state: Checkpoint) -> nn.Module:
    """With the checkpoint's weights, or with new ones from the seed."""
    torch.manual_seed(args.seed)
    model = create_model(args, args.num_labels)
    if state.step or state.state_dict:
        problem = "the checkpoint's weights do not fit create_model's model"
        plumbing.load_weights(model, state.state_dict, problem)
    return model


def fit_to_machine(model: nn.Module, args: Config, data: Data) -> Config:
    """Move the model to the device, and settle "auto" in the flags."""
    model.to(data.device)
    harness.choose_memory_format(model, data.sample, args.num_labels)
    if args.compile and not args.evaluate:
        model.compile()
    if data.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    return replace(args, precision=plumbing.choose_precision(args.precision, data.device, model))


def announce(plan: Plan, args: Config, typed: dict[str, Any], data: Data) -> None:
    say(f"device {args.device}, precision {args.precision}, processes {ranks.world_size()}")
    if args.evaluate:
        say(f"evaluating {args.evaluate} on {data.val_count:,} images")
    else:
        training = f"{len(data.train_set):,}" if data.train_set else "synthetic"
        say(
            f"{args.model}: epochs {args.num_epochs}, global batch {args.global_batch_size}, "
            f"learning rate {args.base_learning_rate:g}\n"
            f"{training} training and {data.val_count:,} validation images "
            f"in {args.num_labels} classes"
        )
        if plan.source:
            say(f"resuming {plan.source} at step {plan.state.step}")
    if plan.state.classes and len(plan.state.classes) < args.num_labels:
        say(f"note: the database's classes are the first of {args.num_labels} outputs")
    for name, reason in NO_EFFECT.items():
        if name in typed:
            say(f"note: {spelt(name)} has no effect: {reason}")
    for note in plan.notes:
        say(f"note: {note}")

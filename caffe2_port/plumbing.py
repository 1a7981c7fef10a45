"""What every example needs and no lesson is about: errors, flags, devices and checkpoints.

This is a shared file: it is the same in all five examples, and runs on Python 3.8.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import io
import math
import os
import platform
import random
import re
import signal
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from common.accuracy import Scores
from common.locking import read_result
from common.meters import say

from ranks import broadcast, gather

T = TypeVar("T")
CHECK_EVERY = 50  # steps between two looks at the loss, each of which waits for the GPU

# Errors and messages


class UsageError(ValueError):
    """A user's mistake. It ends the program with its message, and without a traceback."""

    is_usage_error = True


class DamagedFileError(UsageError):
    """The file cannot be read. Unlike a foreign one, it may be passed over for an older copy."""


@contextmanager
def short_errors() -> Iterator[None]:
    """End with a message and status 2 where the user can mend it. A bug keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception as error:
        if is_out_of_memory(error):
            message = f"out of memory; lower --batch-size or the image size\n{first_line(error)}"
        elif isinstance(error, (OSError, ModuleNotFoundError)) or hasattr(error, "is_usage_error"):
            message = str(error)
        else:
            raise
        print(f"error: {message}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None


def is_out_of_memory(error: BaseException) -> bool:
    on_a_cpu = isinstance(error, RuntimeError) and "allocate memory" in str(error)
    return on_a_cpu or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


class _Console:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        try:
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


@contextmanager
def safe_printing() -> Iterator[None]:
    """Keep any `print` from ending a run, as a closed pipe or an odd file name would."""
    console: Any = _Console(sys.stdout or io.StringIO())  # None, if started without one
    with redirect_stdout(console):
        yield


# Flags. What a resume does with one:

FIXED = "fixed"  # the recipe: saved, inherited by every later command, and never changed
KEPT = "kept"  # saved, and inherited by a resume unless it is typed again
FREE = "free"  # for this command only
KINDS = {"bool": bool, "int": int, "float": float, "Path": Path, "str": str}
METAVARS: dict[type, str] = {int: "N", float: "N", Path: "PATH", str: "NAME"}


def flag(default: Any, text: str, *aliases: str, resume: str = FIXED, **options: Any) -> Any:
    """A field of a Config that is also a flag, of the type that its annotation names.

    `options` are argparse's. Besides, `title` opens a new group in --help, and `positional` lets
    the value stand without the flag's name.
    """
    metadata = {"resume": resume, "help": text, "aliases": aliases, "options": options}
    return dataclasses.field(default=default, metadata=metadata)


def unsaved() -> Any:
    """A field of a Config that is neither a flag nor saved."""
    return dataclasses.field(default=None, metadata={"resume": None})


def at_least(low: float, kind: type = int, high: float = 1e18) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high:g}, not {text}")
        return kind(text)

    return number


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return float(text)


COUNT = at_least(1)
WHOLE = at_least(0)
AMOUNT = at_least(0, float)
PROBABILITY = at_least(0, float, high=1)


def typed_flags(
    config: type, description: str | None, argv: Sequence[str] | None, usage: str = "[flags]"
) -> dict[str, Any]:
    """Only the flags that stand on the command line, by the names of their fields."""
    parser = argparse.ArgumentParser(
        description=description,
        usage=f"%(prog)s {usage}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_flags(parser, config)
    return known_values(config, typed_values(parser.parse_args(argv)))


def add_flags(
    parser: argparse.ArgumentParser, config: type, names: Collection[str] | None = None
) -> None:
    """Declare the flags of `config`, or those in `names`. One that is not typed stays unset."""
    group: Any = parser
    for field in dataclasses.fields(config):
        if "help" not in field.metadata or (names is not None and field.name not in names):
            continue
        options = {"dest": field.name, "default": argparse.SUPPRESS, **field.metadata["options"]}
        if "title" in options:
            group = parser.add_argument_group(options.pop("title"))
        text = field.metadata["help"].replace("%", "%%")
        if options.pop("positional", False):
            group.add_argument(field.name, nargs="?", default=argparse.SUPPRESS, help=text)
            text = "the same, as a flag"
        spellings = [f"--{field.name.replace('_', '-')}", *field.metadata["aliases"]]
        spellings += [f"--{name[2:].replace('_', '-')}" for name in spellings if "_" in name]
        spellings = list(dict.fromkeys(spellings))
        kind = _kind(field)
        if kind is bool:
            group.add_argument(*spellings, action="store_true", help=text, **options)
            opposite = argparse.SUPPRESS if field.default is False else "the opposite"
            negation = f"--no-{spellings[0][2:]}"
            group.add_argument(negation, action="store_false", help=opposite, **options)
            continue
        if "choices" not in options:
            options.setdefault("metavar", METAVARS[kind])
        if re.match("tuple|list", str(field.type)):
            options.setdefault("nargs", "+")
        if field.default not in (None, "", ()):
            text += f" (default: {_as_typed(field.default).replace('%', '%%')})"
        group.add_argument(*spellings, help=text, **{"type": kind, **options})


def _kind(field: dataclasses.Field) -> type:
    """`int | None` and `tuple[int, ...]` both hold ints."""
    return next((KINDS[word] for word in re.findall(r"\w+", str(field.type)) if word in KINDS), str)


def _as_typed(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def typed_values(parsed: argparse.Namespace) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in vars(parsed).items()}


def known_values(config: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that `config` has a field for, as its types: a file holds no Path."""
    known = {}
    for field in dataclasses.fields(config):
        if field.name in values:
            value = values[field.name]
            if isinstance(value, str) and _kind(field) is Path:
                value = Path(value)
            known[field.name] = tuple(value) if isinstance(value, list) else value
    return known


def values_of(args: Any, *kinds: str) -> dict[str, Any]:
    """The fields of `args` that are FIXED, KEPT or FREE, or all three, as plain values."""
    return {
        name: _plain(getattr(args, name)) for name in _names(args, kinds or (FIXED, KEPT, FREE))
    }


def _names(config: Any, kinds: Sequence[str]) -> list[str]:
    fields = dataclasses.fields(config)
    return [field.name for field in fields if field.metadata.get("resume", FIXED) in kinds]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return str(value) if isinstance(value, Path) else value


def inherited(config: type, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved recipe, which --evaluate, predict.py and export.py start from."""
    values, recipe = _saved_values(config, saved), _names(config, [FIXED])
    return {name: value for name, value in values.items() if name in recipe}


def _saved_values(config: type, saved: Mapping[str, Any]) -> dict[str, Any]:
    values = known_values(config, saved)
    if unknown := sorted(saved.keys() - values.keys()):
        raise UsageError(
            f"the checkpoint was trained with --{unknown[0].replace('_', '-')}, which flags.py "
            "lacks; use the scripts of the project that wrote it"
        )
    return values


def resumed(config: type, saved: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings under the typed flags, none of which may change the recipe.

    A flag that is newer than the checkpoint counts as saved with its default.
    """
    values = _saved_values(config, saved)
    recipe = {name: values.get(name, getattr(config, name)) for name in _names(config, [FIXED])}
    conflicts = [
        f"--{name.replace('_', '-')} {_as_typed(value)}, not {_as_typed(typed[name])}"
        for name, value in recipe.items()
        if name in typed and _plain(typed[name]) != _plain(value)
    ]
    if conflicts:
        raise UsageError(
            f"cannot resume: the run was started with {'; '.join(conflicts)}.\n"
            "Leave that out to resume, or choose another --output for a new run."
        )
    return {**values, **typed}


# The machine


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """Also applies the process-wide settings that make this device fast."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        name = next((kind for kind, count in counts.items() if count), "cpu")
    if counts.get(name) == 0:
        raise UsageError(f"--device {name}: PyTorch finds no such device here; try --device cpu")
    if local_rank >= counts.get(name, math.inf):
        raise UsageError(f"there are more processes than GPUs ({counts[name]}); try --device cpu")
    if name == "cuda":
        torch.cuda.set_device(local_rank)
        return torch.device(name, local_rank)
    # Without this, glibc returns each step's activations to the system, only to ask for them again.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 1 << 30)  # M_MMAP_THRESHOLD, bytes
        ctypes.CDLL(None).mallopt(-1, (1 << 31) - 1)  # M_TRIM_THRESHOLD, bytes
    return torch.device(name)


def choose_precision(name: str, device: torch.device, model: nn.Module | None = None) -> str:
    """Take half precision only where it pays: emulated, it is slower than fp32.

    All ranks call this together, since a scaled fp16 gradient must not meet an unscaled one.
    """
    layers = list(model.modules()) if model else []
    if name == "auto" and device.type == "cuda":
        # PyTorch gives BatchNorm to cuDNN in fp16, but not in bf16.
        batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
        native = torch.cuda.get_device_capability(device)[0] >= 8  # Ampere or later
        name = "bf16" if native and not batch_norm else "fp16"
    elif name == "auto":
        # Depthwise convolutions do too little arithmetic to repay a CPU for the casts.
        depthwise = any(isinstance(m, nn.Conv2d) and m.groups == m.in_channels for m in layers)
        features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        native = device.type == "cpu" and any(map(features.get, ["avx512_bf16", "amx_bf16"]))
        name = "bf16" if native and not depthwise else "fp32"
    return name if set(gather(name)) == {name} else "fp32"


def choose_workers(asked: int | None, device: torch.device, local_processes: int = 1) -> int:
    """Loader processes per rank. A GPU needs many; on a CPU they take cores from the model."""
    if asked is not None:
        return asked
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cores = (cores or 1) // local_processes
    return own_cores // 8 if device.type == "cpu" else min(max(own_cores - 1, 1), 16)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


def seed_everything(*numbers: int) -> None:
    """Seed each generator from a position, such as (seed, step, rank), which a resume repeats."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


# Checks that keep a diverged run from being saved or scored


def check_finite(loss: float, step: int, model: nn.Module | None = None) -> None:
    """Stop a diverged run. Give the `model` before a save, so that the last good one stays."""
    sound = math.isfinite(loss)
    if model:
        sound &= all(weight.isfinite().all() for weight in model.parameters())
        # An attention mask may hold -inf, but an infinite variance would silence its channel.
        sound &= all(
            (each < math.inf).all() for each in model.buffers() if each.is_floating_point()
        )
    if not sound:
        raise UsageError(f"the loss is not finite by step {step}, which was not saved; lower --lr")


def check_scores(scores: Scores) -> None:
    """Refuse to report a validation that means nothing."""
    if scores.samples == 0:
        raise UsageError("no validation image could be read, so there is no score")
    if not math.isfinite(scores.loss):
        raise UsageError("the validation loss is not finite: the weights diverged; lower --lr")


# Checkpoints


def read_tensors(path: Path) -> dict[str, Any]:
    """The dict that torch.save wrote, if the file is whole. No code in the file is run."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    with path.open("rb") as file:
        try:
            if file.read(2) == b"PK":  # torch.save's older format is no zip, and has no checksums
                _check_archive(zipfile.ZipFile(file))
            file.seek(0)
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged file can raise nearly anything
            if is_out_of_memory(error):
                raise
            raise DamagedFileError(f"{path} is cut short, damaged or not a checkpoint") from error


def _check_archive(archive: zipfile.ZipFile) -> None:
    """torch.load ignores the checksums, and reads a member marked as a folder as stray memory."""
    if archive.testzip() or any(member.external_attr & 0x10 for member in archive.infolist()):
        raise zipfile.BadZipFile


def read_checkpoint(
    kind: type[T], path: Path, example: str, version: int, upgrade: Callable[[Any, Path], Any]
) -> T:
    """Read a file into the dataclass `kind`. One of an older `version` goes through `upgrade`."""
    content = read_tensors(path)
    try:
        if content.get("example", example) != example:
            raise UsageError(f"{path} is not a checkpoint of {example}")
        if "example" in content and content["format_version"] > version:
            raise UsageError(f"{path} has format {content['format_version']}, from a newer release")
        if "example" not in content or content["format_version"] < version:
            content = upgrade(content, path)
        # A field that you add to `kind` needs a default, which older checkpoints then take.
        fields = dataclasses.fields(kind)  # type: ignore[arg-type]
        needed = [each.name for each in fields if each.name in content or _is_required(each)]
        return kind(**{name: content[name] for name in needed})
    except KeyError as error:
        raise UsageError(
            f"{path} is not a whole checkpoint of {example}: it lacks {error}"
        ) from None


def _is_required(field: dataclasses.Field) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING


def on_cpu(value: Any) -> Any:
    """`value` with its tensors on the CPU, so that a GPU's checkpoint opens on any machine."""
    if isinstance(value, dict):
        moved = type(value)((key, on_cpu(each)) for key, each in value.items())
        if hasattr(value, "_metadata"):  # a state dict's versions of its layers
            vars(moved).update(vars(value))
        return moved
    if type(value) in (list, tuple):
        return type(value)(map(on_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value


def load_weights(model: nn.Module, weights: Mapping[str, Any], problem: str) -> None:
    """Load strictly. `problem` opens the message if the weights do not fit."""
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{problem}: {str(error).splitlines()[-1].strip()[:160]}") from error


def check_before_predicting(saved: Any, preprocessing_is_typed: bool, code: str) -> None:
    """A checkpoint holds no code, so neither a transform of the user's own nor a later edit."""
    if saved.own_transform and not preprocessing_is_typed:
        raise UsageError(
            "this run's create_datasets prepared validation images in a way of its own; "
            "describe it with --image-size, --resize, --interpolation, --mean and --std"
        )
    if saved.log.get("code", [code])[-1] != code:
        say("note: the code has changed since the checkpoint was saved")


def finished_result(
    folder: Path, step: int, total_steps: int, max_steps: int | None, code: str, val_digest: Any
) -> dict[str, Any] | None:
    """If a resumed run has nothing left to do, say so and return its result, which stays as it is.

    All ranks call this together. The digests are of the code and the validation data as they are.
    """
    result = broadcast(read_result(folder))
    if step > total_steps:
        raise UsageError(f"cannot resume: the run is past these epochs, at step {step}; give more")
    if step < min(total_steps, max_steps or total_steps):
        return None
    if not result or result.get("step", step) != step:  # it was killed before it wrote one
        return None
    if result.get("val_digest", val_digest) != val_digest:
        raise UsageError(f"{folder} was scored on other images; score these with --evaluate")
    if step < total_steps:
        say(f"note: no step was taken, since the run is at step {step}; raise --max-steps")
    elif not result.get("code_digest", code).endswith(code):
        raise UsageError(
            f"{folder} holds a finished run of other code; choose another --output for a new run"
        )
    else:
        say(
            "note: this run is already finished, so no step was taken; "
            "for a new run, choose another --output"
        )
    return {**result, "run_folder": str(folder)}

"""What every example needs and no lesson is about: flags, errors, devices, checkpoints, signals."""

from __future__ import annotations

import argparse
import ctypes
import io
import math
import os
import platform
import re
import signal
import sys
import threading
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, TypeVar

import torch
import torch.distributed as dist

Flags = TypeVar("Flags", bound=argparse.Namespace)
CHECK_EVERY = 50  # steps between two looks at the loss, each of which waits for the GPU
SIGTERM_STATUS = 128 + signal.SIGTERM  # not 0, or a launcher would call the job done
# PyTorch raises plain RuntimeErrors for all of these, so only their text tells them from bugs.
PEER_ERRORS = re.compile("gloo|pair closure", re.I)
SHORTAGES = {
    "shared memory|/torch_[0-9]": "shared memory ran out; enlarge /dev/shm, or use 0 workers",
    "DataLoader worker .*(killed|exited)": "a loader worker was killed, perhaps for lack of "
    "memory; use fewer workers or a lower --batch-size",
    "out of memory|allocate memory|size calculation overflowed|MemoryError": "out of memory; "
    "lower --batch-size, the image size or the model's size",
}


class UsageError(ValueError):
    """A user's mistake, found where any other ValueError would be a bug."""


class DamagedFileError(ValueError):
    """The file cannot be read. Unlike a foreign one, it may be passed over for an older copy."""


# Flags


def new_parser(description: str | None, usage: str = "[flags]") -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description,
        usage=f"%(prog)s {usage}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def at_least(low: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= 1e18:
            raise argparse.ArgumentTypeError(f"must be from {low} to 1e18, not {text}")
        return kind(text)

    return number


def flag_group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """Give a function that declares a flag in one line. Hyphens work in place of underscores."""
    group = parser.add_argument_group(title)

    def flag(names: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        spellings = [each for name in names.split() for each in (name, name.replace("_", "-"))]
        if kind is bool:
            more.setdefault("action", "store_true")
        else:
            metavar = None if "choices" in more else {Path: "PATH", str: "NAME"}.get(kind, "N")
            more = {"type": kind, "metavar": metavar, **more}
            text += " (default: %(default)s)" if default not in (None, "", []) else ""
        group.add_argument(*dict.fromkeys(spellings), default=default, help=text, **more)

    return flag


def parse_flags(parser: argparse.ArgumentParser, argv: Sequence[str] | None, args: Flags) -> Flags:
    """Fill `args` from the command line. `args.given` names the flags that were typed."""
    parser.parse_args(argv, args)
    # argparse gives no default to an attribute that exists, so only typed flags replace these.
    typed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(vars(args))))
    args.given = sorted(name for name, value in vars(typed).items() if value is not None)
    return args


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The typed flags with their values. In a Namespace made by hand, all count as typed."""
    names = getattr(args, "given", vars(args))
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def resumed_settings(
    saved: Mapping[str, Any], given: Mapping[str, Any], may_change: Collection[str] = ("epochs",)
) -> dict[str, Any]:
    """The settings that a run resumes with: the saved ones, which few given ones may replace."""
    settings = {name: given.get(name, value) for name, value in saved.items()}
    conflicts = [
        f"--{name.replace('_', '-')} {value}, not {settings[name]}"
        for name, value in saved.items()
        if settings[name] != value and name not in may_change
    ]
    if conflicts:
        told = "; ".join(conflicts).replace("--global-batch-size", "a global batch of")
        raise UsageError(
            f"cannot resume: the run was started with {told}.\n"
            "Leave that out to resume, or choose another --output for a new run."
        )
    return settings


# Messages


@contextmanager
def short_errors(*kinds: type[Exception]) -> Iterator[None]:
    """End with a message and status 2 on these errors, on a UsageError, and if memory runs out.

    Any other error is a bug, and keeps its traceback.
    """
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted; --resume continues a training run from its checkpoint", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception as error:
        message = str(error) if isinstance(error, (UsageError, *kinds)) else shortage(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None


def shortage(error: BaseException) -> str | None:
    """What to tell the user, if this error means that some kind of memory ran out."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, (RuntimeError, MemoryError)):
        for pattern, advice in SHORTAGES.items():
            if re.search(pattern, text):
                return f"{advice}\n{text.strip().splitlines()[-1][:200]}"
    return None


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
    """Keep `print` from ending a run, as a closed pipe or a file name in another encoding would."""
    console: Any = _Console(sys.stdout or io.StringIO())  # None, if started without one
    with redirect_stdout(console):
        yield


def check_loss(loss: float, where: str) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is not finite {where}, which was not saved; lower --lr")


def check_result(loss: float, samples: int) -> None:
    """Refuse to report a score that means nothing."""
    if samples == 0:
        raise UsageError("no validation image could be read, so there is no score")
    if not math.isfinite(loss):
        raise UsageError("the validation loss is not finite: the weights have diverged")


def no_step_note(step: int, total_steps: int) -> str:
    if step < total_steps:
        return f"note: no step was taken, since the run is at step {step}; raise --max-steps"
    return (
        "note: this run is already finished, so no step was taken; "
        "for a new run, choose another --output"
    )


# Devices and ranks


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if not present[name]:
        raise UsageError(f"--device {name}: PyTorch finds no such device here; try --device cpu")
    if name == "cuda" and local_rank >= torch.cuda.device_count():
        raise UsageError(f"there are more processes than GPUs ({torch.cuda.device_count()})")
    if name == "mps" and local_rank > 0:
        raise UsageError("MPS serves one process; several need --device cpu")
    return torch.device(name, local_rank) if name == "cuda" else torch.device(name)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


def agreed_precision(choices: Collection[str]) -> str:
    """One precision for all ranks: a scaled fp16 gradient must not meet an unscaled one."""
    return next(iter(choices)) if len(set(choices)) == 1 else "fp32"


def keep_freed_memory() -> None:
    """Or glibc returns each step's activations to the system, and the next faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 1 << 30)  # M_MMAP_THRESHOLD, bytes
        libc.mallopt(-1, (1 << 31) - 1)  # M_TRIM_THRESHOLD, bytes


@contextmanager
def naming_lost_peers(rank: int) -> Iterator[None]:
    """Turn the many errors that mean a dead or silent rank into one OSError."""
    try:
        yield
    except RuntimeError as error:
        from_dist = isinstance(error, getattr(dist, "DistError", ()))  # torch 2.0 lacks it
        if not from_dist and not PEER_ERRORS.search(str(error)):
            raise
        raise OSError(f"rank {rank} lost a peer: {str(error).splitlines()[0]}") from error


class Sigterm:
    """Within its `with` block SIGTERM is only noted, so that the loop can save between steps."""

    received = False

    def __enter__(self) -> Sigterm:
        self._before = signal.getsignal(signal.SIGTERM)
        self._handle(lambda *_: setattr(self, "received", True))
        return self

    def __exit__(self, *_: object) -> None:
        self._handle(self._before)

    def _handle(self, handler: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            signal.signal(signal.SIGTERM, handler)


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
            if shortage(error):
                raise
            raise DamagedFileError(f"{path} is cut short, damaged or not a checkpoint") from error


def _check_archive(archive: zipfile.ZipFile) -> None:
    """torch.load ignores the checksums, and reads a member marked as a folder as stray memory."""
    if archive.testzip() or any(member.external_attr & 0x10 for member in archive.infolist()):
        raise zipfile.BadZipFile


def check_checkpoint(
    content: Mapping[str, Any], path: Path, example: str, newest: int, keys: Iterable[str]
) -> None:
    """Refuse another example's checkpoint, a newer format than `newest`, and one without `keys`."""
    if content.get("example") != example:
        raise UsageError(f"{path} is not a checkpoint of {example}")
    version = content.get("format_version")
    if isinstance(version, int) and version > newest:
        raise UsageError(f"{path} has format {version}, from a newer release")
    missing = [] if isinstance(version, int) else ["format_version"]
    missing += [key for key in keys if key not in content]
    if missing:
        raise UsageError(f"{path} is not a whole checkpoint: it lacks {', '.join(missing)}")


def load_weights(model: torch.nn.Module, weights: Mapping[str, Any], problem: str) -> None:
    """Load strictly. `problem` opens the message if the weights do not fit."""
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{problem}: {str(error).splitlines()[-1].strip()[:160]}") from error


def load_optimizer(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Load any optimizer's state, and refuse one that lacks a tensor or is another model's."""
    problem = "cannot resume: the checkpoint's optimizer state does not fit this optimizer"
    expected = {weight: set(state) for weight, state in optimizer.state.items()}
    try:
        groups = [dict(group) for group in saved["param_groups"]]
        for group, own in zip(groups, optimizer.param_groups):  # these depend on the device
            group.update({key: own[key] for key in ("fused", "capturable") if key in own})
        optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{problem} ({error})") from error
    for group in optimizer.param_groups:
        states = {weight: optimizer.state.get(weight, {}) for weight in group["params"]}
        kinds = {frozenset(state) for state in states.values()}  # Adafactor, for one, has two
        for weight, state in states.items():
            whole = max((kind for kind in kinds if kind >= state.keys()), key=len)
            # A weight that has never had a gradient may have no state at all.
            missing = (whole if state else expected.get(weight, set())) - state.keys()
            if missing:
                raise UsageError(f"{problem} (it lacks {min(missing)})")
            for key, value in state.items():
                # Fused optimizers walk a weight and its state in memory order.
                if torch.is_tensor(value) and value.ndim and value.shape == weight.shape:
                    state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)

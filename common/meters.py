"""Measure a run and report it, from any number of processes: progress, speed, and the run's log.

The processes of a job are numbered from 0, and a process's number is its rank.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from .accuracy import Scorecard, Scores
from .locking import atomic_write

T = TypeVar("T")
RUN_FORMAT_VERSION = 1  # of metrics.jsonl and result.json
NO_VALIDATION = {"val_loss": None, "top1": None, "top5": None, "val_count": 0}
LIBRARIES = ("torch", "torchvision", "pytorch_lightning", "timm")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's value, in the order of the ranks. All ranks must call this together."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def say(text: str, everywhere: bool = False) -> None:
    """Print once, however many processes the job has, and whatever bytes a file's name has."""
    if everywhere or rank() == 0:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with tqdm.external_write_mode():  # clear of a progress bar
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def progress(
    items: Iterable[T],
    title: str,
    total: int,
    *,
    done: int = 0,
    status: Callable[[], str] = str,
    every: int | None = None,
) -> Iterator[T]:
    """Yield `items` under a bar on a terminal, and with plain lines in a log. Rank 0 shows them.

    A line follows `every` items, or else 15 seconds. `status` is asked only when its text
    is shown, so it may read from a GPU.
    """
    terminal = sys.stdout is not None and sys.stdout.isatty()
    hidden = rank() > 0 or not terminal
    shown = time.monotonic()
    with tqdm(desc=title, total=total, initial=done, leave=False, disable=hidden) as bar:
        for position, item in enumerate(items, done + 1):
            yield item
            bar.update()
            overdue = time.monotonic() - shown > (0.5 if terminal else 15)
            if rank() == 0 and (position % every == 0 if every and not terminal else overdue):
                shown = time.monotonic()
                if terminal:
                    bar.set_postfix_str(status())
                else:
                    say(f"{title}  {position}/{total}  {status()}".rstrip())


class Throughput:
    """Images a second between `start` and `stop`, so that saves and validation stay out."""

    WARM_UP_STEPS = 2  # they allocate, autotune and compile, and count only if no other follows

    def __init__(self, device: str | torch.device) -> None:
        self._device = torch.device(device).type
        self._steps = self._images = 0
        self._seconds = self._started = 0.0
        self._warm = self._lap = (0, 0.0)  # (images, seconds) after the warm-up, at the last lap

    def _now(self) -> float:
        if self._device != "cpu":
            getattr(torch, self._device).synchronize()  # queued work is not yet done
        return time.perf_counter()

    def start(self) -> None:
        self._started = self._now()

    def step(self, images: int) -> None:
        self._steps += 1
        self._images += images
        if self._steps == self.WARM_UP_STEPS:
            self._warm = (self._images, self._seconds + self._now() - self._started)

    def stop(self) -> None:
        self._seconds += self._now() - self._started

    def _rate_since(self, mark: tuple[int, float]) -> float:
        images, seconds = max(mark, self._warm) if self._steps > self.WARM_UP_STEPS else mark
        return (self._images - images) / (self._seconds - seconds) if self._images > images else 0.0

    def lap(self) -> float:
        """The rate since the previous lap. Call it while stopped."""
        mark, self._lap = self._lap, (self._images, self._seconds)
        return self._rate_since(mark)

    def overall(self) -> float:
        """The rate of the whole run. Call it while stopped."""
        return self._rate_since((0, 0.0))


def code_digest(folder: Path) -> str:
    """Changes with any edit to an example, so that runs of different code can be told apart."""
    sources = [path.read_bytes().splitlines() for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]


def read_result(folder: Path) -> dict[str, Any]:
    """The folder's result.json, or an empty dict if that is missing or damaged."""
    try:
        return dict(json.loads((folder / "result.json").read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def finished_result(folder: Path, step: int, code: str, val_digest: Any) -> dict[str, Any] | None:
    """For a resumed run with no step left: its result, unless it was killed before it wrote one.

    The digests are of the current code and validation data. If either has changed, the stored
    result would mislead, so this stops. All ranks call this together.
    """
    result = gather(read_result(folder))[0]
    if not result or result.get("step", step) != step:
        return None
    if not result.get("code_digest", code).endswith(code):
        raise FileExistsError(f"{folder} holds the result of other code; choose another --output")
    if result.get("val_digest", val_digest) != val_digest:
        raise FileExistsError(f"{folder} was scored on other images; score these with --evaluate")
    say(f"note: no step was taken, as the run ends at step {step}; for a new one, change --output")
    return {**result, "run_folder": str(folder)}


class Log(ExitStack):
    """What a run reports: metrics.jsonl, result.json, predictions.csv, TensorBoard and W&B.

    Its `state()` travels in the checkpoint and comes back as `saved`, so a resumed run continues
    the same curves, even on a machine that has seen none of them. Only a process with a `folder`
    writes. `flags` go into result.json, and its "tensorboard" and "wandb" switch those on.
    """

    def __init__(
        self,
        example: str,
        folder: Path | None,
        flags: Mapping[str, Any],
        code: str,
        device: str | torch.device,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        saved = saved or {}
        self.example, self.folder, self.flags = example, folder, flags
        self.rows: list[dict[str, Any]] = list(saved.get("rows", []))
        self.code: list[str] = list(saved.get("code", []))  # a digest for each version that ran
        self.run_id = saved.get("run_id") or uuid.uuid4().hex[:12]
        self.throughput = Throughput(device)
        self._earlier_speed = saved.get("images_per_second")
        self._started = time.monotonic() - saved.get("seconds", 0)
        self._loggers: list[Callable[[dict[str, Any]], None]] = []
        if self.code[-1:] != [code]:
            if self.code:
                say("note: the code has changed since the checkpoint was saved")
            self.code.append(code)
        if folder:
            self._refuse_foreign_results(folder)

    def _refuse_foreign_results(self, folder: Path) -> None:
        """A resumed run replaces its own earlier results, and nobody else's."""
        result, table = read_result(folder), folder / "predictions.csv"
        if (folder / "result.json").exists():
            owner = result.get("example", self.example), result.get("run_id", self.run_id)
            is_training = "format_version" in result and not result["flags"].get("evaluate")
            is_own = is_training and owner == (self.example, self.run_id)
        else:  # the run itself may have been killed between writing the two files
            is_own = not table.exists() or table.read_bytes().startswith(b"path,label,prediction,")
        if not is_own:
            raise FileExistsError(
                f"{folder} holds a result.json or predictions.csv that is not this run's; "
                "move it away, or choose another --output"
            )

    def __enter__(self) -> Log:
        for name, start in ("tensorboard", self._start_tensorboard), ("wandb", self._start_wandb):
            if self.flags.get(name) and not find_spec(name):
                raise ModuleNotFoundError(f"--{name} needs `pip install {name}`")
            if self.flags.get(name) and self.folder and rank() == 0:
                start(self.folder)
        return self

    def _start_tensorboard(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed run logged after its last checkpoint.
        writer = SummaryWriter(str(folder / "tensorboard"), purge_step=self.logged_step + 1)

        def write(row: dict[str, Any]) -> None:
            for name, value in row.items():
                if name != "step" and value is not None:
                    writer.add_scalar(name, value, row["step"])
            writer.flush()

        self.callback(writer.close)
        self._loggers.append(write)

    def _start_wandb(self, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # its own crash reports
        import wandb

        project = os.environ.get("WANDB_PROJECT") or self.example
        try:
            run = wandb.init(project=project, id=self.run_id, resume="allow", dir=folder)
        except wandb.Error as error:
            raise OSError(f"--wandb: {error}") from error
        run.config.update(json.loads(_json(self.flags)), allow_val_change=True)
        self.push(lambda failure, *_: run.finish(exit_code=1 if failure else 0))
        self._loggers.append(lambda row: run.log(row, step=row["step"], commit=True))

    @property
    def logged_step(self) -> int:
        """The step of the last row. A checkpoint at a later step has not been validated."""
        return self.rows[-1]["step"] if self.rows else 0

    def seconds(self) -> float:
        """The run's time so far, including the time before any resume."""
        return time.monotonic() - self._started

    def images_per_second(self) -> float | None:
        return self.throughput.overall() or self._earlier_speed

    def state(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "code": self.code,
            "run_id": self.run_id,
            "seconds": self.seconds(),
            "images_per_second": self.images_per_second(),
        }

    def add_epoch(
        self,
        epoch: int,
        epochs: int,
        step: int,
        lr: float,
        train: Scores,
        val: Scorecard | None,
        mixed_labels: bool = False,
    ) -> None:
        """Record and print an epoch. If --max-steps had cut it short, replace that row."""
        speed = self.throughput.lap()
        row: dict[str, Any] = {"epoch": epoch, "step": step, "lr": lr, "train_loss": train.loss}
        if not mixed_labels:  # top-1 needs one right class for each image
            row["train_top1"] = train.top1
        row.update(val.metrics if val else {})
        row.update(images_per_second=speed or None, seconds=self.seconds())
        # The row goes into the checkpoint, which could not be loaded safely with a NumPy number.
        row = json.loads(json.dumps(row, default=_plain))
        self.rows = [*(old for old in self.rows if old["epoch"] < epoch), row]
        for logger in self._loggers:
            logger(row)
        scores = f"val {val.describe()}  " if val else ""
        say(
            f"epoch {epoch}/{epochs}  train loss {train.loss:.4f}  {scores}"
            f"{speed:,.1f} images/s  {self.seconds():.0f} s"
        )

    def remove_result(self) -> None:
        """Call it before each save, so that a result never outlives the weights that it scored."""
        if self.folder:
            (self.folder / "result.json").unlink(missing_ok=True)
            (self.folder / "predictions.csv").unlink(missing_ok=True)

    def write_metrics(self) -> None:
        """Call it after each save, so that metrics.jsonl is never ahead of the checkpoint."""
        if self.folder:
            with atomic_write(self.folder / "metrics.jsonl") as file:
                file.writelines(map(_json, self.rows))

    def finish(
        self,
        val: Scorecard | None,
        checkpoint: Path,
        details: Mapping[str, Any],
        paths: Sequence[object] | None = None,
    ) -> dict[str, Any]:
        """Write predictions.csv, and result.json with `details`. Return that, with `run_folder`."""
        if not self.folder:
            return {}
        loaded = [name for name in LIBRARIES if name in sys.modules]
        versions = {name: sys.modules[name].__version__ for name in loaded}
        result = {
            "format_version": RUN_FORMAT_VERSION,
            "example": self.example,
            "run_id": self.run_id,
            **(val.as_result() if val else NO_VALIDATION),
            **details,
            "seconds": self.seconds(),
            "images_per_second": self.images_per_second(),
            "checkpoint": checkpoint.resolve(),
            "code_digest": "+".join(self.code),
            "flags": self.flags,
            "versions": {**versions, "python": platform.python_version()},
        }
        if self.rows:
            self.write_metrics()
        if self.rows and self.logged_step == self.flags.get("max_steps"):
            say(f"stopped after step {self.logged_step}, as --max-steps asks")
        if val:
            with atomic_write(self.folder / "predictions.csv") as file:
                file.write(val.as_csv(paths))
            say(val.summary())
        with atomic_write(self.folder / "result.json") as file:
            file.write(_json(result, indent=2))
        say(f"run folder: {self.folder}")
        return {**read_result(self.folder), "run_folder": str(self.folder)}


def log_from_folder(folder: Path, step: int) -> dict[str, Any]:
    """A Log's state at `step`, from metrics.jsonl, for a checkpoint that does not hold one."""
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(KeyError, TypeError, ValueError):  # a kill may have cut the last row short
            row = json.loads(line)
            if row["step"] <= step:
                rows.append(row)
    return {"rows": rows, "seconds": rows[-1].get("seconds", 0) if rows else 0}


def _json(value: Mapping[str, Any], indent: int | None = None) -> bytes:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None)
    return f"{json.dumps(finite, indent=indent)}\n".encode()


def _plain(value: Any) -> Any:
    """A tensor or a NumPy value as numbers, and anything else, such as a path, as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)

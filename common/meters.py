"""Measure a run and report it: throughput, the progress line, and the run's log."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from .accuracy import Scorecard, Scores
from .locking import atomic_write, read_result

T = TypeVar("T")
RUN_FORMAT_VERSION = 1  # of metrics.jsonl and result.json
NO_VALIDATION = {"val_loss": None, "top1": None, "top5": None, "val_count": 0}


def is_rank_zero() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def say(text: str) -> None:
    """Print once, however many processes the job has."""
    if is_rank_zero():
        print(text, flush=True)


class Throughput:
    """Images a second between `start` and `stop`, so that saves and validation stay out."""

    WARM_UP_STEPS = 2  # they allocate, autotune and compile, and count only if no other follows

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps = self._images = 0
        self._seconds = self._started = 0.0
        self._warm = self._lap = (0, 0.0)  # (images, seconds) after the warm-up, at the last lap

    def _now(self) -> float:
        if self._device.type != "cpu":
            getattr(torch, self._device.type).synchronize()  # queued work is not yet done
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
    show, terminal = is_rank_zero(), sys.stdout.isatty()
    hidden = not (show and terminal)
    shown = time.monotonic()
    with tqdm(desc=title, total=total, initial=done, leave=False, disable=hidden) as bar:
        for position, item in enumerate(items, done + 1):
            yield item
            bar.update()
            overdue = time.monotonic() - shown > (0.5 if terminal else 15)
            if show and (position % every == 0 if every and not terminal else overdue):
                shown = time.monotonic()
                if terminal:
                    bar.set_postfix_str(status())
                else:
                    print(f"{title}  {position}/{total}  {status()}".rstrip(), flush=True)


def code_digest(folder: Path) -> str:
    """Changes with any edit to an example, so that runs of different code can be told apart."""
    sources = [path.read_bytes().splitlines() for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]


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
        device: torch.device,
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

    def __enter__(self) -> Log:
        for name, start in ("tensorboard", self._start_tensorboard), ("wandb", self._start_wandb):
            if self.flags.get(name) and not find_spec(name):
                raise ModuleNotFoundError(f"--{name} needs `pip install {name}`")
            if self.flags.get(name) and self.folder and is_rank_zero():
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

        try:
            run = wandb.init(project=self.example, id=self.run_id, resume="allow", dir=folder)
        except wandb.Error as error:
            raise OSError(f"--wandb: {error}") from error
        run.config.update(json.loads(_json(self.flags)), allow_val_change=True)
        self.callback(run.finish)
        self._loggers.append(lambda row: run.log(row, step=row["step"], commit=True))

    @property
    def logged_step(self) -> int:
        """The step of the last row. A checkpoint that is further has not been validated."""
        return self.rows[-1]["step"] if self.rows else 0

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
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
        """Record and print an epoch, or the part of one that --max-steps left."""
        speed = self.throughput.lap()
        row = {"epoch": epoch, "step": step, "lr": lr, "train_loss": train.loss}
        if not mixed_labels:  # a mixed image has no one right answer
            row["train_top1"] = train.top1
        timing = {"images_per_second": speed or None, "seconds": self.seconds()}
        whole = {**row, **timing, **(val.scores.as_validation() if val else {})}
        self.rows = [*(old for old in self.rows if old["epoch"] < epoch), whole]
        for logger in self._loggers:
            logger(whole)
        scores = f"val {val.scores.describe(len(val.classes))}  " if val else ""
        say(
            f"epoch {epoch}/{epochs}  train loss {train.loss:.4f}  {scores}"
            f"{speed:,.1f} images/s  {self.seconds():.0f} s"
        )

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
        path_of: Callable[[int], Any] | None = None,
    ) -> dict[str, Any]:
        """Write predictions.csv, and result.json with `details`. Return that, with `run_folder`."""
        if not self.folder:
            return {}
        libraries = ("torch", "torchvision", "pytorch_lightning", "timm")
        versions = {
            name: sys.modules[name].__version__ for name in libraries if name in sys.modules
        }
        result = {
            "format_version": RUN_FORMAT_VERSION,
            "example": self.example,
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
            val.write_predictions(self.folder, path_of)
            say(val.summary(skipped=details.get("skipped_pictures", 0)))
        with atomic_write(self.folder / "result.json") as file:
            file.write(_json(result, indent=2))
        say(f"run folder: {self.folder}")
        return {**read_result(self.folder), "run_folder": str(self.folder)}


def log_from_folder(folder: Path, step: int) -> dict[str, Any]:
    """A Log's state at `step`, for the older checkpoints that do not hold one."""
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

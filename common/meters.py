"""Measure a run and report it: scores, throughput, the progress line and the run's JSON files."""

from __future__ import annotations

import json
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from .accuracy import topk_hits
from .locking import atomic_write

T = TypeVar("T")
RUN_FORMAT_VERSION = 1  # of metrics.jsonl and result.json


class Scores(NamedTuple):
    loss: float
    top1: float  # percent
    top5: float  # percent
    samples: int

    def as_validation(self) -> dict[str, float]:
        """These scores under the names that metrics.jsonl and result.json use."""
        return dict(zip(("val_loss", "top1", "top5", "val_count"), self))

    def __str__(self) -> str:
        accuracy = f"top-1 {self.top1:.2f}%  top-5 {self.top5:.2f}%"
        return f"loss {self.loss:.4f}  {accuracy}  of {self.samples:,}"


class ScoreMeter:
    """Sums of loss, top-1 hits, top-5 hits and samples. Adding to them never waits for a GPU."""

    def __init__(self, device: torch.device, sums: Sequence[float] = (0, 0, 0, 0)) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
        self.sums = torch.tensor(sums, dtype=dtype, device=device)

    @torch.no_grad()
    def add(self, logits: Tensor, labels: Tensor, loss_sum: Tensor | None = None) -> None:
        """Count one batch. The loss is plain cross-entropy unless its sum is given."""
        if loss_sum is None:
            loss_sum = F.cross_entropy(logits.float(), labels, reduction="sum")
        self.sums[0] += loss_sum
        self.sums[1:3] += topk_hits(logits, labels)
        self.sums[3] += len(labels)

    def total(self) -> ScoreMeter:
        """A new meter with the sums of all ranks. They must all call this together."""
        total = ScoreMeter(self.sums.device, self.sums.tolist())
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(total.sums)
        return total

    def scores(self) -> Scores:
        loss, top1, top5, samples = self.sums.tolist()
        divisor = max(samples, 1)
        return Scores(loss / divisor, 100 * top1 / divisor, 100 * top5 / divisor, round(samples))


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
    show: bool = True,
    every: int | None = None,
) -> Iterator[T]:
    """Yield `items` under a bar on a terminal, and with plain lines in a log.

    A line follows `every` items, or else 15 seconds. `status` is asked only when its text
    is shown, so it may read from a GPU.
    """
    terminal = sys.stdout.isatty()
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


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


def seconds_until(folder: Path, step: int) -> float:
    """The time that a run had logged by `step`, from which a resumed run counts on."""
    return max((row["seconds"] for row in read_metrics(folder) if row["step"] <= step), default=0)


def log_metrics(folder: Path, row: Mapping[str, Any]) -> None:
    """Add an epoch's row to metrics.jsonl. A resumed run replaces the rows that it repeats."""
    earlier = [old for old in read_metrics(folder) if old["epoch"] < row["epoch"]]
    write_metrics(folder, [*earlier, row])


def write_metrics(folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with atomic_write(folder / "metrics.jsonl") as file:
        file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)


def write_result(folder: Path, result: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    """Write result.json, with the flags and the library versions that led to it."""
    loaded = [n for n in ("torch", "torchvision", "pytorch_lightning", "timm") if n in sys.modules]
    versions: dict[str, str] = {name: sys.modules[name].__version__ for name in loaded}
    versions["python"] = platform.python_version()
    record = {"format_version": RUN_FORMAT_VERSION, **result, "flags": flags, "versions": versions}
    with suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads((folder / "result.json").read_bytes())
        if earlier["checkpoint"] == str(result["checkpoint"]) and not result["images_per_second"]:
            record["images_per_second"] = earlier["images_per_second"]  # a finished run, rerun
    with atomic_write(folder / "result.json") as file:
        file.write(f"{json.dumps(record, indent=2, default=str)}\n".encode())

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
from .locking import atomic_write, read_result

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

    def describe(self, num_classes: int) -> str:
        """One line. With five classes or fewer, top-5 is always 100%, so it is left out."""
        top5 = f"  top-5 {self.top5:.2f}%" if num_classes > 5 else ""
        return f"loss {self.loss:.4f}  top-1 {self.top1:.2f}%{top5}  of {self.samples:,}"

    def __str__(self) -> str:
        return self.describe(num_classes=sys.maxsize)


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
        loss, hits, samples = self.sums.split([1, 2, 1])  # views
        loss += loss_sum
        hits += topk_hits(logits, labels)
        samples += len(labels)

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
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = [_parse_row(line) for line in lines if line.strip()]
    if None in rows:
        print(f"note: leaving out a damaged row of {path}", flush=True)
    return [row for row in rows if row]


def _parse_row(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict) and "epoch" in row:
            return row
    return None


def seconds_until(folder: Path, step: int) -> float:
    """The time that a run had logged by `step`, from which a resumed run counts on."""
    rows = [row for row in read_metrics(folder) if row.get("step", 0) <= step]
    return max((row.get("seconds", 0) for row in rows), default=0)


def log_metrics(folder: Path, row: Mapping[str, Any]) -> None:
    """Add an epoch's row to metrics.jsonl. A resumed run replaces the rows that it repeats."""
    with (folder / "metrics.jsonl").open("a+b") as file:
        file.seek(max(0, file.tell() - 4096))  # bytes; the last row is among them
        *_, line, unfinished = [b"", *file.read().split(b"\n")]
        last = _parse_row(line)
        if last and not unfinished and last["epoch"] < row["epoch"]:
            file.write(_json(row))  # rewriting each time would take quadratic time
            return
    earlier = [old for old in read_metrics(folder) if old["epoch"] < row["epoch"]]
    write_metrics(folder, [*earlier, row])


def write_metrics(folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with atomic_write(folder / "metrics.jsonl") as file:
        file.writelines(map(_json, rows))


def write_result(
    folder: Path, result: Mapping[str, Any], flags: Mapping[str, Any]
) -> dict[str, Any]:
    """Write result.json, with the flags and versions behind it. Return that, with `run_folder`."""
    loaded = [n for n in ("torch", "torchvision", "pytorch_lightning", "timm") if n in sys.modules]
    versions: dict[str, str] = {name: sys.modules[name].__version__ for name in loaded}
    versions["python"] = platform.python_version()
    record = {"format_version": RUN_FORMAT_VERSION, **result, "flags": flags, "versions": versions}
    earlier = read_result(folder)
    rerun = earlier.get("checkpoint") == str(result.get("checkpoint"))
    if rerun and not result.get("images_per_second"):  # a finished run took no step to measure
        record["images_per_second"] = earlier.get("images_per_second")
    with atomic_write(folder / "result.json") as file:
        file.write(_json(record, indent=2))
    return {**read_result(folder), "run_folder": str(folder)}


def _json(value: Mapping[str, Any], indent: int | None = None) -> bytes:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return f"{json.dumps(finite, indent=indent)}\n".encode()

"""Judge a model: top-k accuracy as sums that add up over batches and ranks, and the scorecard.

Top-1 alone can flatter. On 28 ants and 4 bees, a model that always answers "ant" scores 87.5%.
Its balanced accuracy, the mean of the classes' own accuracies, is 50%.
"""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .locking import atomic_write

UNEVEN = 1.5  # classes are uneven when the largest has over this many times the smallest's images
FORMULA = re.compile(r"'*\s*[=+\-@]")  # with the apostrophes, so that escaping can be undone
NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def topk_hits(logits: Tensor, labels: Tensor, ks: Sequence[int] = (1, 5)) -> Tensor:
    """For each k, count the rows of `logits` (N, classes) whose label is among the k largest.

    A tie goes to the lower class, as in argmax and on every device. A row that holds a NaN
    is never a hit.
    """
    own = logits.gather(1, labels[:, None])
    earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    ahead = ~torch.where(earlier, logits < own, logits <= own)  # (N, classes)
    places = ahead.sum(1)
    sound = ~logits.isnan().any(1)
    return torch.stack([(sound & (places < k)).sum() for k in ks])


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


class ScoreMeter:
    """Sums of loss, top-1 hits, top-5 hits and samples. Adding to them never waits for a GPU."""

    def __init__(self, device: torch.device, sums: Sequence[float] | None = None) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
        self.sums = torch.tensor(sums or (0, 0, 0, 0), dtype=dtype, device=device)

    @torch.no_grad()
    def add(self, logits: Tensor, labels: Tensor, loss_sum: Tensor | None = None) -> None:
        """Count one batch. The loss is plain cross-entropy unless its sum is given."""
        if loss_sum is None:
            loss_sum = F.cross_entropy(logits.float(), labels, reduction="sum")
        if labels.ndim == 2:  # mixed labels, (N, classes): the larger share counts
            labels = labels.argmax(1)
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


class Row(NamedTuple):
    image: int  # its index in the validation set
    label: int
    prediction: int
    confidence: float  # the probability that the model gives its prediction
    loss: float


class Predictions:
    """What one rank has seen of a validation: a few numbers for each image, and no logits."""

    def __init__(self, classes: Sequence[str], device: torch.device) -> None:
        self.classes = classes
        self.meter = ScoreMeter(device)
        self._batches: list[tuple[Tensor, ...]] = []  # each holds Row's columns

    @torch.no_grad()
    def add(self, indices: Sequence[int] | Tensor, logits: Tensor, labels: Tensor) -> None:
        """Count one batch, without waiting for a GPU. Leave out padding and skipped images."""
        logits = logits.float()
        losses = F.cross_entropy(logits, labels, reduction="none")
        confidences = logits.softmax(1).amax(1)
        self.meter.add(logits, labels, losses.sum())
        # Copies, because a loader's tensor holds a file descriptor for as long as it lives.
        images = torch.as_tensor(indices, dtype=torch.int64).clone()
        self._batches.append((images, labels.clone(), logits.argmax(1), confidences, losses))

    def scorecard(self, gather: Callable[[Any], Sequence[Any]] | None = None) -> Scorecard:
        """Merge the ranks' parts. They must all call this together.

        `gather` takes this rank's value, and returns every rank's. One process needs none.
        """
        columns = [torch.cat(column).tolist() for column in zip(*self._batches)]
        part = (self.meter.sums.tolist(), list(zip(*columns)))
        parts = gather(part) if gather else [part]
        sums = torch.tensor([sums for sums, _ in parts], dtype=torch.float64).sum(0)
        scores = ScoreMeter(sums.device, sums.tolist()).scores()
        rows = sorted(Row(*row) for _, rows in parts for row in rows)
        return Scorecard(self.classes, scores, rows)


class Scorecard:
    """A whole validation: `scores`, and `rows` in the order of the validation set."""

    def __init__(self, classes: Sequence[str], scores: Scores, rows: Sequence[Row]) -> None:
        self.classes, self.scores, self.rows = classes, scores, rows
        self.images = Counter(row.label for row in rows)
        self.hits = Counter(row.label for row in rows if row.prediction == row.label)

    def top1(self, label: int) -> float | None:
        """One class's accuracy in percent, which is also its recall. None if it has no image."""
        return 100 * self.hits[label] / self.images[label] if self.images[label] else None

    def balanced_top1(self) -> float | None:
        """The mean accuracy of the classes that have images."""
        accuracies = [100 * self.hits[label] / count for label, count in self.images.items()]
        return mean(accuracies) if accuracies else None

    def as_result(self) -> dict[str, Any]:
        """The validation's keys in result.json."""
        return {
            **self.scores.as_validation(),
            "balanced_top1": self.balanced_top1(),
            "per_class_top1": {name: self.top1(label) for label, name in enumerate(self.classes)},
        }

    def summary(self, skipped: int = 0) -> str:
        """The result line, below a warning if a constant answer would score as well."""
        line = f"result: {self.scores.describe(len(self.classes))}"
        if skipped:
            line += f"  ({skipped} skipped)"
        if len(self.images) < 2:
            return line
        largest, most = self.images.most_common(1)[0]
        if most > UNEVEN * min(self.images.values()):
            line = line.replace("  of ", f"  balanced accuracy {self.balanced_top1():.2f}%  of ")
        if sum(self.hits.values()) > most:
            return line
        return (
            "warning: top-1 is no better than always answering the largest class, "
            f"{self.classes[largest]!r} ({most / len(self.rows):.2%})\n{line}"
        )

    def write_predictions(self, folder: Path, path_of: Callable[[int], Any] | None = None) -> None:
        """Write predictions.csv. Without `path_of`, an image's index stands for its path."""
        with atomic_write(folder / "predictions.csv") as file:
            writer = csv.writer(codecs.getwriter("utf-8")(file))
            writer.writerow(["path", "label", "prediction", "confidence", "loss"])
            for row in self.rows:
                path = Path(path_of(row.image)).absolute() if path_of else row.image
                texts = [str(path), self._name(row.label), self._name(row.prediction)]
                numbers = [f"{row.confidence:.6f}", f"{abs(row.loss):.6f}"]  # abs: no -0.000000
                writer.writerow([*map(spreadsheet_text, texts), *numbers])

    def _name(self, output: int) -> str:
        """A head that was kept from other weights may have more outputs than there are classes."""
        return str(self.classes[output]) if output < len(self.classes) else f"output {output}"


def spreadsheet_text(text: str) -> str:
    """A CSV cell that is valid UTF-8, and that no spreadsheet runs as a formula.

    A formula gets an apostrophe in front. A file name's byte that is not UTF-8 is spelt as in
    JSON: \\udce9 for 0xE9.
    """
    text = text.encode("utf-8", "backslashreplace").decode("utf-8")
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text

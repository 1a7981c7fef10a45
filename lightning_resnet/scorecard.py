"""Judge a model image by image: predictions.csv, per-class and balanced accuracy, the result line.

Top-1 alone can flatter. On 28 ants and 4 bees, a model that always answers "ant" scores 87.5%.
Its balanced accuracy, the mean of the classes' own accuracies, is 50%.

This file is identical in every example that has it. It runs on Python 3.8 with torch 2.0.1.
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
import torch.nn.functional as F
from torch import Tensor

from common.locking import atomic_write
from common.meters import ScoreMeter, Scores

UNEVEN = 1.5  # classes are uneven when the largest has over this many times the smallest's images
FORMULA = re.compile(r"'*\s*[=+\-@]")  # with the apostrophes, so that escaping can be undone


def spreadsheet_text(text: str) -> str:
    """A CSV cell that is valid UTF-8, and that no spreadsheet runs as a formula.

    A formula gets an apostrophe in front. A file name's byte that is not UTF-8 is spelt as in
    JSON: \\udce9 for 0xE9.
    """
    text = text.encode("utf-8", "backslashreplace").decode("utf-8")
    return f"'{text}" if FORMULA.match(text) else text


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
        """Merge the ranks' parts. All must call this together, each with a `gather` that takes
        its value and returns the list of every rank's. One process needs none.
        """
        columns = [torch.cat(column).tolist() for column in zip(*self._batches)]
        part = (self.meter.sums.tolist(), list(zip(*columns)))
        parts = gather(part) if gather else [part]
        sums = torch.tensor([sums for sums, _ in parts], dtype=torch.float64).sum(0)
        scores = ScoreMeter(sums.device, sums.tolist()).scores()
        rows = sorted(Row(*row) for _, rows in parts for row in rows)
        return Scorecard(self.classes, scores, rows)


class Scorecard:
    """A whole validation, with its rows in the order of the validation set."""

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

"""Judge a model: top-k accuracy as sums that add up over batches and ranks, and the scorecard.

Top-1 alone can flatter. On 28 ants and 4 bees, a model that always answers "ant" scores 87.5%.
Its balanced accuracy, the mean of the classes' own accuracies, is 50%.

Only what works on tensors imports torch, so that a program without it can use the scorecard.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import mean
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor

UNEVEN = 1.5  # classes are uneven when the largest has over this many times the smallest's images
FORMULA = re.compile(r"'*\s*[=+\-@]")  # with the apostrophes, so that escaping can be undone
NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def place_of_label(logits: Tensor, labels: Tensor) -> Tensor:
    """For each row of `logits` (N, classes), how many classes come before its label: 0 is a hit.

    A tie goes to the lower class, as in argmax and on every device.
    """
    import torch

    own = logits.gather(1, labels[:, None])
    is_lower = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    return torch.where(is_lower, logits >= own, logits > own).sum(1)


class Scores(NamedTuple):
    loss: float
    top1: float  # percent
    top5: float  # percent
    samples: int

    @classmethod
    def from_sums(cls, loss: float, top1: float, top5: float, samples: float) -> Scores:
        divisor = max(samples, 1)
        return cls(loss / divisor, 100 * top1 / divisor, 100 * top5 / divisor, round(samples))

    def describe(self, num_classes: int) -> str:
        """One line. With five classes or fewer, top-5 is always 100%, so it is left out."""
        top5 = f"  top-5 {self.top5:.2f}%" if num_classes > 5 else ""
        return f"loss {self.loss:.4f}  top-1 {self.top1:.2f}%{top5}  of {self.samples:,}"


class ScoreMeter:
    """Sums of loss, top-1 hits, top-5 hits and samples. Adding to them never waits for a GPU."""

    def __init__(self, device: str | torch.device, sums: Sequence[float] | None = None) -> None:
        import torch

        is_mps = torch.device(device).type == "mps"  # which has no float64
        dtype = torch.float32 if is_mps else torch.float64
        self.sums = torch.tensor(sums or (0, 0, 0, 0), dtype=dtype, device=device)

    def add(self, logits: Tensor, labels: Tensor, loss_sum: Tensor) -> None:
        if labels.ndim == 2:  # a value for each class, as after mixup: the largest counts
            labels = labels.argmax(1)
        places = place_of_label(logits, labels)
        loss, top1, top5, samples = self.sums.unbind()  # views, so += changes the sums
        loss += loss_sum.detach()
        top1 += (places < 1).sum()
        top5 += (places < 5).sum()
        samples += len(labels)

    def scores(self) -> Scores:
        return Scores.from_sums(*self.sums.tolist())


class Row(NamedTuple):
    """The model's answer for one validation image."""

    image: int  # its index in the validation set
    label: int
    prediction: int
    confidence: float  # the probability that the model gives its prediction
    loss: float
    in_top5: bool


def score_batch(indices: Iterable[int], logits: Tensor, labels: Tensor) -> list[Row]:
    import torch.nn.functional as F

    logits = logits.float()
    columns = [
        labels,
        logits.argmax(1),
        logits.softmax(1).amax(1),
        F.cross_entropy(logits, labels, reduction="none"),
        place_of_label(logits, labels) < 5,
    ]
    return [Row(*row) for row in zip(indices, *(column.tolist() for column in columns))]


class Scorecard:
    """A whole validation: its `metrics`, and its `rows` in the order of the validation set."""

    def __init__(self, classes: Sequence[str], rows: Iterable[Row]) -> None:
        self.classes = classes
        self.rows = sorted(rows)
        self.images = Counter(row.label for row in self.rows)
        self.hits = Counter(row.label for row in self.rows if row.prediction == row.label)
        self.is_uneven = max(self.images.values()) > UNEVEN * min(self.images.values())
        self.scores = Scores.from_sums(
            loss=sum(row.loss for row in self.rows),
            top1=sum(self.hits.values()),
            top5=sum(row.in_top5 for row in self.rows),
            samples=len(self.rows),
        )
        self.per_class = {label: 100 * self.hits[label] / n for label, n in self.images.items()}
        self.metrics = {  # under the names that metrics.jsonl and result.json use
            "val_loss": self.scores.loss,
            "top1": self.scores.top1,
            "top5": self.scores.top5,
            "balanced_top1": mean(self.per_class.values()),
            "val_count": self.scores.samples,
        }

    def as_result(self) -> dict[str, Any]:
        """The validation's keys in result.json. A class without images has no accuracy."""
        by_name = {name: self.per_class.get(label) for label, name in enumerate(self.classes)}
        return {**self.metrics, "per_class_top1": by_name}

    def describe(self) -> str:
        line = self.scores.describe(len(self.classes))
        balanced = f"  balanced accuracy {self.metrics['balanced_top1']:.2f}%  of "
        return line.replace("  of ", balanced) if self.is_uneven else line

    def summary(self) -> str:
        """The result line, below a warning if a constant answer would score as well."""
        line = f"result: {self.describe()}"
        largest, most = self.images.most_common(1)[0]
        if self.is_uneven:
            measure, beats_constant = "balanced accuracy", sum(self.per_class.values()) > 100
        else:
            measure, beats_constant = "top-1", sum(self.hits.values()) > most
        if beats_constant or len(self.images) == 1:
            return line
        name = self.classes[largest]
        return f"warning: {measure} is no better than always answering {name!r}\n{line}"

    def as_csv(self, paths: Sequence[object] | None = None) -> bytes:
        """predictions.csv. Without the validation set's `paths`, an image goes by its index."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["path", "label", "prediction", "confidence", "loss"])
        for row in self.rows:
            path = paths[row.image] if paths else row.image
            names = [str(path), self._name(row.label), self._name(row.prediction)]
            numbers = [f"{row.confidence:.6f}", f"{abs(row.loss):.6f}"]  # abs: no -0.000000
            writer.writerow([*map(spreadsheet_text, names), *numbers])
        return text.getvalue().encode()

    def _name(self, output: int) -> str:
        """A pretrained head may have more outputs than there are classes."""
        return self.classes[output] if output < len(self.classes) else f"output {output}"


def same_outputs(now: Tensor, before: Tensor, tolerance: float = 0.01) -> bool:
    """Whether two outputs agree, to within `tolerance` times the largest earlier value.

    The default allows for another device's rounding.
    """
    limit = tolerance * before.abs().max().item()
    return now.shape == before.shape and now.cpu().allclose(before, rtol=0, atol=limit)


def spreadsheet_text(text: str) -> str:
    """A CSV cell that is valid UTF-8, and that no spreadsheet runs as a formula.

    A formula gets an apostrophe in front. A file name's byte that is not UTF-8 is spelt as in
    JSON: \\udce9 for 0xE9.
    """
    text = text.encode("utf-8", "backslashreplace").decode("utf-8")
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text

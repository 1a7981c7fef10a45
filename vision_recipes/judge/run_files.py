"""Read a run folder, finished or not, without importing torch.

metrics.jsonl gains a row after each epoch. result.json, with the flags and final scores, and
predictions.csv, with a row for each validation image, are written only when the run ends.
"""

from __future__ import annotations

import csv
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vision_recipes.text import original_text, printable

from .intervals import Interval, wilson

FORMAT_VERSION = 1  # the newest version of the run folder that this code can read
# The first release's result.json does not name its example, so a unique flag identifies it.
IDENTIFYING_FLAGS = {
    "recipe": "cifar_resnet",
    "checkpoint_file": "imagenet_elastic",
    "micro_batch_size": "lightning_resnet",
    "pretrained_weights": "dino_linear",
    "train_data": "caffe2_port",
}
# The file name of a run's latest checkpoint, and its example. caffe2_port keeps one per epoch.
CHECKPOINTS = {
    "checkpoint-instance-0.pt": "cifar_resnet",
    "checkpoint.pth.tar": "imagenet_elastic",
    "last.ckpt": "lightning_resnet",
    "checkpoint.pth": "dino_linear",
    "*_[0-9]*.pt": "caffe2_port",
}
EPOCH_FLAGS = ("epochs", "epoch", "num_epochs")  # the examples name this flag differently
# Flags that say where the data is. A run has one or two of them, and the first is used.
DATA_FLAGS = ("imagenet_data_path", "data_path", "test_data", "train_data", "data", "data_dir")
# Flags that say where a run keeps its files, how it logs, or how its processes find each other.
BOOKKEEPING = {
    *("output", "resume", "given", "cache_dir", "save_model_name", "save_freq"),
    *("checkpoint_file", "checkpoint_output_dir", "checkpoint_steps", "checkpoint_seconds"),
    *("log", "log_name", "print_freq", "tensorboard", "wandb"),
    *("file_store_path", "run_id", "redis_host", "redis_port", "launched_with_address"),
    "dir",  # imagenet_elastic's other spelling of --data
    *("timeout", "first_iter_timeout", "dist_timeout"),
}
# The keys of result.json that are a percentage of the scored images.
ACCURACY_KEYS = ("top1", "top1_tta", "top5", "knn_top1")
# The numbers that the unedited examples write to metrics.jsonl and result.json.
STANDARD_KEYS = {
    *ACCURACY_KEYS,
    *("balanced_top1", "val_loss", "val_count", "train_loss", "train_top1", "lr", "chosen_lr"),
    *("epoch", "step", "total_steps", "seconds", "format_version"),
    *("images_per_second", "extraction_images_per_second", "skipped_pictures", "unscored_copies"),
}


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(setting_text, value)) or "none"
    if isinstance(value, float):
        return str(value).removesuffix(".0")  # so that 0 and 0.0 count as one value
    return "none" if value is None else printable(value)


def numbers(record: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are finite numbers."""
    return {
        key: value
        for key, value in record.items()
        if isinstance(value, int | float) and abs(value) <= sys.float_info.max
    }


def is_custom_task(scores: Mapping[str, Any]) -> bool:
    """Whether images were scored without a top-1 accuracy, as after an edit for regression."""
    return bool(scores.get("val_count")) and "top1" not in scores


def custom_metrics(scores: Mapping[str, Any]) -> list[str]:
    """The names of the metrics that an edited example reports instead of top-1, such as `mae`."""
    return [key for key in scores if key not in STANDARD_KEYS] if is_custom_task(scores) else []


@dataclass
class RunFiles:
    folder: Path
    rows: list[dict[str, Any]]  # of metrics.jsonl; an evaluation has none
    result: dict[str, Any]  # result.json, which is empty until the run first ends

    @property
    def flags(self) -> dict[str, Any]:
        return self.result.get("flags", {})

    @property
    def example(self) -> str | None:
        if self.result.get("example"):
            return str(self.result["example"])
        guesses = [example for flag, example in IDENTIFYING_FLAGS.items() if flag in self.flags]
        guesses += [example for name, example in CHECKPOINTS.items() if any(self.folder.glob(name))]
        return guesses[0] if guesses else None

    @property
    def is_evaluation(self) -> bool:
        return bool(self.flags.get("evaluate"))

    @property
    def trains_on_features(self) -> bool:
        """Whether this is a linear probe on cached features, whose images/s are far higher."""
        return self.example == "dino_linear" and not self.flags.get("augment")

    @property
    def model(self) -> str | None:
        """A readable name for the model. For an older result, it is built from the flags."""
        flags = self.flags
        if self.result.get("model"):
            return str(self.result["model"])
        if "widths" in flags:
            return f"ResNet of widths {setting_text(flags['widths'])}"
        if "num_layers" in flags:
            return f"{flags.get('model')}{flags['num_layers']}"
        if "pretrained_weights" in flags:
            return f"linear head on {flags['pretrained_weights']}"
        names = [flags.get("arch") or flags.get("model"), flags.get("weights")]
        return " from ".join(str(name) for name in names if name) or None

    @property
    def data(self) -> str | None:
        """The path of the data, as it was given on the command line."""
        return next((str(self.flags[flag]) for flag in DATA_FLAGS if self.flags.get(flag)), None)

    @property
    def settings(self) -> dict[str, str]:
        """The flags that may change the result. A run that has never ended has recorded none."""
        flags = self.flags.items()
        return {name: setting_text(value) for name, value in flags if name not in BOOKKEEPING}

    @property
    def has_result(self) -> bool:
        """Whether result.json exists and is up to date. A resumed run may have trained past it."""
        if not self.result or not self.rows:
            return bool(self.result)
        row, result = self.rows[-1], numbers(self.result)
        later = row.get("seconds", 0) > result.get("seconds", math.inf)
        return not later or row.get("val_loss") == result.get("val_loss")

    @property
    def scores(self) -> dict[str, Any]:
        """The numbers in result.json, or the last epoch's if there is no up-to-date result."""
        if self.has_result:
            return numbers(self.result)
        return self.rows[-1] if self.rows else {}

    @property
    def is_custom_task(self) -> bool:
        return is_custom_task(self.scores)

    @property
    def custom_metrics(self) -> list[str]:
        return custom_metrics(self.scores)

    @property
    def unfinished(self) -> str | None:
        """Why and where the run stopped early, or None if it finished its last epoch."""
        if self.has_result:
            return None if self.is_evaluation else self._stop_at_max_steps()
        if self.rows:
            return f"it was killed or is still going, after epoch {self.rows[-1]['epoch']}"
        # A run creates .job when it locks the folder, and metrics.jsonl at its first checkpoint.
        has_begun = any((self.folder / name).exists() for name in ("metrics.jsonl", ".job"))
        return "it was killed or is still going, and no epoch has ended" if has_begun else None

    def _stop_at_max_steps(self) -> str | None:
        limit = numbers(self.flags).get("max_steps", 0)
        last_row = self.rows[-1] if self.rows else {}
        step = (last_row | numbers(self.result)).get("step", limit)
        if not limit or step < limit:
            return None
        stopped, total = f"--max-steps stopped it at step {step:,}", self._total_steps()
        if total:
            return f"{stopped} of {total:,}" if step < total else None
        epoch, epochs = last_row.get("epoch"), self._epochs()
        if epoch and epochs and epoch < epochs:
            return f"{stopped}, in epoch {epoch} of {epochs}"
        return f"{stopped}, unless that step was its last"

    def _epochs(self) -> int | None:
        flags = numbers(self.flags)
        return next((flags[name] for name in EPOCH_FLAGS if name in flags), None)

    def _total_steps(self) -> int | None:
        """The planned number of steps. For an older result, it is derived from a full epoch."""
        if total := numbers(self.result).get("total_steps"):
            return int(total)
        flags, epochs = numbers(self.flags), self._epochs()
        full = [row for row in self.rows[:-1] if row["epoch"] > 0 and "step" in row]
        if epochs and full:
            return int(epochs * full[-1]["step"] // full[-1]["epoch"])
        global_batch_size = flags.get("batch_size", 0) * flags.get("num_shards", 1)
        if epochs and global_batch_size and "epoch_size" in flags:  # caffe2_port
            return int(epochs * (flags["epoch_size"] // global_batch_size))
        return None


def accuracy_intervals(scores: Mapping[str, Any]) -> dict[str, Interval]:
    """The 95% interval of each score that is a percentage of the scored images."""
    images = scores.get("val_count", 0)
    known = [key for key in ACCURACY_KEYS if images > 0 and 0 <= scores.get(key, -1) <= 100]
    return {key: wilson(scores[key] / 100, images) for key in known}


def print_note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def read_run(folder: Path, note: Callable[[str], object] = print_note) -> RunFiles:
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no run folder at {folder}")
    metrics, result = folder / "metrics.jsonl", folder / "result.json"
    return RunFiles(
        folder,
        rows=read_metrics(metrics, note) if metrics.exists() else [],
        result=read_result(result) if result.exists() else {},
    )


def no_scores_error(run: RunFiles) -> ValueError:
    """The error for a folder that has nothing to show."""
    if run.unfinished:
        return ValueError(f"{run.folder} is unfinished, and has no score yet: {run.unfinished}")
    return ValueError(f"{run.folder} has no result.json and no metrics.jsonl; name a run folder")


def unfinished_note(folder: Path) -> str | None:
    """A warning for users of the weights in `folder`, or None unless their run is unfinished.

    It never raises or prints, because the weights are usable even if the files beside them are not.
    """
    try:
        # Nothing is known about a checkpoint that is stored outside its run folder.
        if not any((folder / name).exists() for name in ("metrics.jsonl", "result.json")):
            return None
        reason = read_run(folder, note=lambda _: None).unfinished
    except (OSError, ValueError, OverflowError, RecursionError):
        return None
    return reason and f"the run in {printable(folder)} is unfinished: {reason}"


def read_metrics(path: Path, note: Callable[[str], object] = print_note) -> list[dict[str, Any]]:
    """Each epoch's numbers. Damaged rows are dropped, with a note."""
    rows, damaged = [], []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            row = numbers(json.loads(line))
        except (ValueError, AttributeError):
            row = {}
        if "epoch" in row:
            rows.append(row)
        elif line.strip():
            damaged.append(number)
    if damaged:
        more = f" and {len(damaged) - 1} more" if damaged[1:] else ""
        note(f"{path}: left out the damaged line {damaged[0]}{more}")
    return rows


def read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(result, dict) or not isinstance(result.get("flags"), dict):
        raise ValueError(f"{path} is not the result of a run: it has no 'flags' entry")
    if numbers(result).get("format_version", 1) > FORMAT_VERSION:
        raise ValueError(f"{path} is from a newer release; upgrade vision-recipes")
    return result


class Prediction(NamedTuple):
    path: str  # or the image's index, if its data set has no files
    label: str
    prediction: str
    confidence: float
    loss: float


def read_predictions(path: Path) -> Iterator[Prediction]:
    """The rows of predictions.csv, one at a time. A damaged row would skew scores, so it raises."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = csv.reader(file)
        try:
            if tuple(next(rows, ())) != Prediction._fields:
                raise ValueError(f"the header must be {','.join(Prediction._fields)}")
            for row in filter(None, rows):
                if len(row) != len(Prediction._fields):
                    raise ValueError(f"{len(row)} cells, not {len(Prediction._fields)}")
                image, label, prediction = map(original_text, row[:3])
                yield Prediction(image, label, prediction, float(row[3]), float(row[4]))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {max(rows.line_num, 1)}: {error}") from None

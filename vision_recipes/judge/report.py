"""`vision-recipes report`: write one self-contained HTML page about a run, with no script."""

from __future__ import annotations

import io
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from vision_recipes.output import check_replaceable, write_signed
from vision_recipes.page import data_uri, render, thumbnail
from vision_recipes.text import printable

from .calibration import Calibration
from .confusion import Confusion
from .intervals import Interval
from .plot import choose_panels, draw_panel
from .run_files import (
    Prediction,
    RunFiles,
    accuracy_intervals,
    no_scores_error,
    numbers,
    read_predictions,
    read_run,
)

# A key of result.json, then its caption and format at the top of the page.
HEADLINES = {
    "top1": ("top-1 accuracy", "{:.2f}%"),
    "top1_tta": ("with TTA", "{:.2f}%"),
    "balanced_top1": ("balanced accuracy", "{:.2f}%"),
    "top5": ("top-5 accuracy", "{:.2f}%"),
    "knn_top1": ("k-NN top-1", "{:.2f}%"),
    "val_loss": ("validation loss", "{:.4f}"),
    "val_count": ("images", "{:,}"),
}
COMMAND = "vision-recipes report"
TOP5_CLASSES = 20  # top-5 is hidden with fewer classes, where guessing would score over 25%


class Headline(NamedTuple):
    caption: str
    value: str
    interval: Interval | None


class Mistake(NamedTuple):
    row: Prediction
    name: str
    thumbnail: str | None  # a data URI
    problem: str | None  # why there is no thumbnail


def curves(rows: list[dict[str, Any]]) -> dict[str, str]:
    """For each panel that has a curve, its title and its SVG image as a data URI."""
    drawn = {}
    for panel in choose_panels([rows]):
        figure, content = Figure(figsize=(3.4, 2.7), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        draw_panel(axes, panel, [rows])
        if axes.lines:
            axes.set_title("")  # the page shows the title as HTML text
            axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(content, format="svg")
            drawn[panel[0]] = data_uri("svg+xml", content)
    return drawn


def find_image(path: Path, images: Path | None) -> Path | None:
    """Find the file that a run recorded as `path`, or return None.

    If the data has moved to the folder `images`, look only there. Leading folders are dropped from
    `path` one by one, until the rest exists below `images`.
    """
    places = [path]
    if images:  # always keep the class folder, since every class may have a 1.jpg
        starts = range(bool(path.anchor), len(path.parts) - 1)
        places = [images.joinpath(*path.parts[start:]) for start in starts]
    for place in places:
        with suppress(OSError):  # for example, no permission to read the folder
            if place.is_file():
                return place
    return None


def with_thumbnail(row: Prediction, images: Path | None) -> Mistake:
    if row.path.isdecimal():
        return Mistake(row, f"image {row.path}", None, "no file")
    name, path = Path(row.path).name, find_image(Path(row.path), images)
    if path is None:
        return Mistake(row, name, None, "not found")
    try:
        return Mistake(row, name, thumbnail(path), None)
    except ValueError:
        return Mistake(row, name, None, "unreadable")


def read_confusion(run: RunFiles) -> Confusion | None:
    path = run.folder / "predictions.csv"
    if run.is_custom_task or not path.exists():
        return None
    confusion = Confusion(read_predictions(path), run.result.get("per_class_top1") or ())
    if not confusion.total:
        raise ValueError(f"{path} contains no predictions")
    return confusion


def count_classes(run: RunFiles, confusion: Confusion | None) -> int:
    """The number of classes, or zero if the run folder does not record it."""
    classes = confusion.classes if confusion else run.result.get("per_class_top1")
    return len(classes) if classes else numbers(run.flags).get("num_labels", 0)


def headlines(run: RunFiles, confusion: Confusion | None) -> list[Headline]:
    scores = dict(run.scores)
    if confusion and not scores:
        scores["top1"] = 100 * confusion.accuracy()
        scores["balanced_top1"] = 100 * confusion.balanced_accuracy()
        scores["val_count"] = confusion.total
    if count_classes(run, confusion) < TOP5_CLASSES:
        scores.pop("top5", None)
    intervals = accuracy_intervals(scores)
    if confusion:
        intervals["balanced_top1"] = confusion.balanced_interval()
    custom = {name: (name, "{:.4f}") for name in run.custom_metrics}
    return [
        Headline(caption, form.format(scores[key]), intervals.get(key))
        for key, (caption, form) in (custom | HEADLINES).items()
        if key in scores
    ]


def notes(run: RunFiles, confusion: Confusion | None, mistakes: list[Mistake]) -> list[str]:
    found = []
    if run.unfinished:
        found.append(f"The run is unfinished: {run.unfinished}. These are its scores so far.")
    if run.is_custom_task:
        found.append(
            "The run has no top-1 accuracy, so the confusion matrix, the classes and the mistakes "
            "are not shown. They need a model that gives each image one class."
        )
    elif confusion is None:
        found.append(
            "There is no predictions.csv, so no class or image is shown. "
            "A run writes one when it ends, and so does --evaluate."
        )
    elif run.rows and not run.has_result:
        found.append("The classes and the mistakes are from before the run was resumed.")
    elif (scored := run.scores.get("val_count", confusion.total)) != confusion.total:
        found.append(f"predictions.csv has {confusion.total:,} of the {scored:,} images scored.")
    if skipped := run.scores.get("skipped_pictures"):
        found.append(f"Unreadable images left out of the run: {skipped:,}.")
    if copies := run.scores.get("unscored_copies"):
        found.append(f"Images not scored, as they are copies of training images: {copies:,}.")
    if missing := [each.row.path for each in mistakes if each.problem == "not found"]:
        found.append(
            f"Images not found: {len(missing)}, such as {missing[0]}. "
            "If the data folder has moved, name it with --images."
        )
    return found


def report(folder: Path, output: Path | None = None, images: Path | None = None) -> None:
    run = read_run(folder)
    confusion = read_confusion(run)
    if not (run.scores or confusion):
        raise no_scores_error(run)
    if images and not images.is_dir():
        raise FileNotFoundError(f"there is no folder at --images {images}")
    output = output or folder
    if output.is_dir():
        output /= "report.html"
    check_replaceable(output, COMMAND)
    mistakes = [with_thumbnail(row, images) for row in confusion.mistakes] if confusion else []
    remarks = notes(run, confusion, mistakes)
    page = render(
        "judge/report.html",
        run=run,
        headlines=headlines(run, confusion),
        notes=remarks,
        curves=curves(run.rows),
        confusion=confusion,
        mistakes=mistakes,
        calibration=confusion and Calibration(confusion.confidences, confusion.is_right),
    )
    write_signed(output, page, COMMAND)
    for remark in remarks:
        print(f"note: {printable(remark)}")
    print(f"wrote {output}")

"""Read what is to be added: class folders, or the CSV file that `predict` writes."""

import math
from collections.abc import Sequence
from pathlib import Path

from vision_recipes.data.prepare.flags import Options
from vision_recipes.data.prepare.folders import STORAGE
from vision_recipes.data.prepare.messages import stop
from vision_recipes.data.prepare.names import TRUTH, matches
from vision_recipes.images import check_bit_depth, fold

from .classes import Classes
from .listing import MODEL, Item, list_folder
from .tables import Line, read_table

COLUMNS = ("path", "prediction", "confidence")
PREDICT = "`vision-recipes predict RUN IMAGES --format csv`"
FOLDERS = (
    "Give --add a folder that contains a folder for each class. `vision-recipes prepare` makes one "
    f"from other layouts, and {PREDICT} labels unsorted images"
)


def read_addition(more: Path, classes: Classes, options: Options) -> list[Item]:
    if not more.exists():
        raise FileNotFoundError(f"there is no file or folder at {more}")
    if options.destination.resolve().is_relative_to(more.resolve()):
        raise ValueError(
            f"{options.destination} is inside {more}, which must not change; choose a DEST "
            "outside it"
        )
    items = (
        _read_folders(more, classes) if more.is_dir() else _read_predictions(more, classes, options)
    )
    check_bit_depth([Path(item.name) for item in items if not item.left_out])
    return items


def _read_folders(root: Path, classes: Classes) -> list[Item]:
    """List added class folders. Stop at one that looks like storage or contains the classes."""
    items = list_folder(root)
    labelled = [item for item in items if item.label]
    if not labelled:
        stop(f"{root} contains no images in class folders", FOLDERS)
    for item in labelled:
        subfolder = item.inner.rpartition("/")[0]
        contains_classes = subfolder and classes.find(subfolder, item.name)
        is_new = not classes.find(item.label, item.name)
        if is_new and (contains_classes or matches(STORAGE, item.label)):
            stop(f"the folder {item.label} in {root} does not look like a class", FOLDERS)
    for item in items:
        item.name = str(root.absolute() / item.name)
        if item.label:
            item.label = classes.find_or_make(item.label, item.name)
        else:
            item.left_out = "no label"
    return items


def _read_predictions(table: Path, classes: Classes, options: Options) -> list[Item]:
    """Read a model's predictions as training images, which is called pseudo-labelling."""
    advice = f"Give --add class folders, or the output of {PREDICT}"
    lines = read_table(table, COLUMNS, advice, options.encoding)
    start = _where_predict_ran(lines, [Path.cwd(), table.parent, options.source])
    items = []
    for line in lines:
        cell, prediction = line.cells["path"], line.cells["prediction"]
        item = Item(str(start / cell), split="train", listed_as=cell, labelled_by=MODEL)
        item.inner = item.base_name
        item.label = classes.find(prediction, line.place) or prediction
        confidence = _confidence(line)
        if not _is_familiar(line):
            item.left_out = "passed over as unfamiliar"
        elif confidence < options.min_confidence:
            item.left_out = f"passed over by --min-confidence: {confidence:g}"
        elif not prediction.strip():
            item.left_out = "no label"
        items.append(item)
    return items


def _where_predict_ran(lines: Sequence[Line], folders: Sequence[Path]) -> Path:
    """Find which of `folders` the table's relative paths start from. Stop if that is unclear."""
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    missing = {
        folder: [line for line in lines if not (folder / line.cells["path"]).is_file()]
        for folder in folders
    }
    best, *others = sorted(folders, key=lambda folder: len(missing[folder]))
    if missing[best]:
        place, cells = missing[best][0]
        stop(
            f"{len(missing[best]):,} of the {len(lines):,} predicted images are not found, "
            f"such as {cells['path']!r} on {place}",
            "Run this command in the folder where `predict` ran, or predict again",
        )
    for other in (folder for folder in others if not missing[folder]):
        for place, cells in lines:
            if not (best / cells["path"]).samefile(other / cells["path"]):
                cause = f"{cells['path']}, on {place}, could be in {best} or in {other}"
                stop(cause, "Move the table to the folder where `predict` ran, and run this there")
    return best


def _confidence(line: Line) -> float:
    """Parse the confidence, which a spreadsheet may have saved as 0,95 or as 95%."""
    cell = line.cells["confidence"].strip()
    try:
        value = float(cell.replace(",", ".").replace("%", "").strip())
    except ValueError:
        value = math.nan
    value /= 100 if cell.endswith("%") else 1
    if not 0 <= value <= 1:
        cause = f"the confidence on {line.place} is {cell!r}, and not a number from 0 to 1"
        stop(cause, "Fix it, or use the file as `predict` wrote it")
    return value


def _is_familiar(line: Line) -> bool:
    """Whether `predict` found the image similar to the training data.

    The column exists only for a run that `vision-recipes index` has indexed. Without it, all pass.
    """
    cell = line.cells.get("familiar", "true")
    if fold(cell) not in TRUTH:
        cause = f"familiar on {line.place} is {cell!r}, and not true or false"
        stop(cause, "Fix it, or use the file as `predict` wrote it")
    return TRUTH[fold(cell)]

"""`vision-recipes explain`: write an HTML page with heat maps of a model's predictions."""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path

from tqdm import tqdm

from vision_recipes.judge.confusion import Confusion
from vision_recipes.judge.run_files import read_predictions, unfinished_note
from vision_recipes.output import check_replaceable, write_signed
from vision_recipes.page import render
from vision_recipes.text import printable

from ..predict import list_images
from ..runs import find_checkpoint, find_example, say_if_unfinished
from .cases import Case, build_case
from .flags import MAX_IMAGES

COMMAND = "vision-recipes explain"
Subject = tuple[Path, str | None]  # an image, with its true class if it is one of the mistakes


def explain(args: argparse.Namespace) -> None:
    checkpoint = find_checkpoint(args.run)
    folder = args.run if args.run.is_dir() else checkpoint.parent
    if args.data and not args.data.is_dir():
        raise FileNotFoundError(f"there is no folder at --data {args.data}")
    output = args.output or folder
    if output.is_dir():
        output /= "explain.html"
    check_replaceable(output, COMMAND)
    subjects = named_images(args.images) if args.images else worst_mistakes(folder)

    from ..checkpoints import FOLDER_EXAMPLES, Scripts  # imported late, since it needs PyTorch

    say_if_unfinished(checkpoint)
    scripts = Scripts(find_example(checkpoint), args.code)
    model = scripts.load(checkpoint, scripts.default_options(args.device))
    progress = tqdm(subjects, unit="image", leave=False, disable=None)
    cases = [build_case(model, path, label, args.data) for path, label in progress]
    remarks = notes(cases)
    if cases and not any(case.prediction for case in cases):
        raise ValueError(f"no image could be read. {' '.join(remarks)}")
    if not model.index and scripts.example in FOLDER_EXAMPLES:
        remarks.append(index_advice(args))

    page = render(
        "ship/explain/explain.html",
        run=str(args.run),
        are_mistakes=not args.images,
        cases=cases,
        index=model.index,
        unfinished=unfinished_note(checkpoint.parent),
        notes=remarks,
        file_name=os.path.basename,
    )
    write_signed(output, page, COMMAND)
    for remark in remarks:
        print(f"note: {printable(remark)}")
    print(f"wrote {output}")


def named_images(places: list[Path]) -> list[Subject]:
    paths = list_images(places)
    if len(paths) > MAX_IMAGES:
        raise ValueError(
            f"a page shows at most {MAX_IMAGES} images, not {len(paths):,}; name fewer"
        )
    return [(path, None) for path in paths]


def worst_mistakes(folder: Path) -> list[Subject]:
    """The run's most confident mistakes, the same ones that `report` shows."""
    table = folder / "predictions.csv"
    if not table.exists():
        raise FileNotFoundError(
            f"{folder} has no predictions.csv, which a run writes when it ends; "
            "name the images to explain"
        )
    confusion = Confusion(read_predictions(table))
    if not confusion.total:
        raise ValueError(f"{table} contains no predictions")
    if any(row.path.isdecimal() for row in confusion.mistakes):
        raise ValueError(
            f"{table} has image numbers and names no files; name the images to explain"
        )
    return [(Path(row.path), row.label) for row in confusion.mistakes]


def notes(cases: list[Case]) -> list[str]:
    pictures = [(str(case.path), case.picture) for case in cases]
    pictures += [(each.path, picture) for case in cases for each, picture in case.nearest]
    advice = {"missing": " If the data folder has moved, name it with --data.", "unreadable": ""}
    found = []
    for problem, remedy in advice.items():
        if paths := {path for path, picture in pictures if picture.problem == problem}:
            found.append(f"Images that are {problem}: {len(paths)}, such as {min(paths)}.{remedy}")
    if fixed := sum(bool(c.prediction and c.prediction.classes[0] == c.label) for c in cases):
        found.append(
            f"The model now gets {fixed} of these mistakes right. "
            "predictions.csv was written with other weights, preprocessing or precision."
        )
    return found


def index_advice(args: argparse.Namespace) -> str:
    words = ["vision-recipes", "index", str(args.run)]
    words += [str(args.data)] if args.data else []
    words += ["--code", str(args.code)] if args.code else []
    return (
        "The run has no index. To see the nearest training images, and whether an image is "
        f"familiar, run this first: {shlex.join(words)}"
    )

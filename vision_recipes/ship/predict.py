"""`vision-recipes predict`: a JSON line or a CSV row for each image, from any run or export."""

from __future__ import annotations

import argparse
import csv
import io
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from vision_recipes.images import check_bit_depth, find_images
from vision_recipes.text import spreadsheet_text

from .batches import read_batches
from .exports import read_export
from .model import Model, Prediction
from .runs import find_example


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vision-recipes predict RUN", allow_abbrev=False)
    add = parser.add_argument
    add(
        "images",
        type=Path,
        nargs="+",
        metavar="IMAGE_OR_FOLDER",
        help="image files, or folders to search recursively",
    )
    add(
        "--format",
        default="jsonl",
        choices=["jsonl", "csv"],
        help="the output format (default: jsonl, one JSON object per line)",
    )
    add("--top", default=5, type=int, help="classes to list for each image (default: 5)")
    add("--skip-bad-images", action="store_true", help="report unreadable images and continue")
    add("--batch-size", default=32, type=int, help="images per batch (default: 32)")
    add(
        "--workers",
        default=min(os.cpu_count() or 1, 8),
        type=int,
        help="threads that decode images (default: one per core, up to 8)",
    )
    return parser


def predict(checkpoint: Path, code: Path | None, argv: list[str]) -> None:
    parser, scripts = build_parser(), None
    if checkpoint.suffix == ".onnx":
        parser.add_argument(
            "--device", choices=["auto", "cpu"], help="an export always runs on the CPU"
        )
    else:
        from .checkpoints import Scripts  # imported late, since it needs PyTorch

        scripts = Scripts(find_example(checkpoint), code)
        scripts.add_flags(parser)
    args = parser.parse_args(argv)
    if min(args.top, args.batch_size) < 1:
        raise ValueError("--top and --batch-size must be at least 1")

    output = sys.stdout
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(encoding="utf-8", newline="")  # the same bytes on every system
    with redirect_stdout(sys.stderr):  # keep standard output for the predictions
        paths = list_images(args.images)
        model = scripts.load(checkpoint, args) if scripts else read_export(checkpoint).as_model()
        try:
            count = write_predictions(model, paths, args, output)
        except BrokenPipeError:  # the reader has closed the pipe, as `| head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())  # Python flushes at exit
            return
        if count == 0:
            raise ValueError("no image could be read, so there is no prediction")
        print(f"labelled {count:,} of {len(paths):,} images")


def list_images(places: list[Path]) -> list[Path]:
    paths = []
    for place in places:
        names = find_images(place, print) if place.is_dir() else [""]
        if not names or not place.exists():
            raise FileNotFoundError(f"there is no image at {place}")
        paths += [place / name for name in names]
    check_bit_depth(paths)
    return paths


def write_predictions(
    model: Model, paths: list[Path], args: argparse.Namespace, output: TextIO
) -> int:
    """Return how many images were labelled."""
    count = 0
    batches = read_batches(
        model.transform, paths, args.batch_size, args.skip_bad_images, args.workers
    )
    for readable, pixels in batches:
        predictions = model.predict_pixels(pixels, args.top)
        with tqdm.external_write_mode():  # do not print over the progress bar
            for path, prediction in zip(readable, predictions):
                if args.format == "csv":
                    write_row(path, prediction, output, with_header=count == 0)
                else:
                    print(json.dumps(as_record(path, prediction)), file=output)
                count += 1
            output.flush()
    return count


def as_record(path: Path, prediction: Prediction) -> dict[str, Any]:
    record = {"path": str(path), **vars(prediction)}
    record["nearest"] = prediction.nearest and [each._asdict() for each in prediction.nearest]
    return {key: value for key, value in record.items() if value is not None}


def write_row(path: Path, prediction: Prediction, output: TextIO, with_header: bool) -> None:
    row = {"path": spreadsheet_text(str(path))}
    for place, name in enumerate(prediction.classes):
        suffix = f"_{place + 1}" if place else ""
        row[f"prediction{suffix}"] = spreadsheet_text(name)
        row[f"confidence{suffix}"] = f"{prediction.probabilities[place]:.6f}"
    if prediction.familiar is not None:
        row["familiar"] = json.dumps(prediction.familiar)
    if prediction.nearest:
        row["nearest"] = spreadsheet_text(prediction.nearest[0].path)
        row["nearest_label"] = spreadsheet_text(prediction.nearest[0].label)
    csv.writer(output).writerows([row.keys(), row.values()] if with_header else [row.values()])

"""`vision-recipes predict MODEL.onnx`: the flags and the output of predict.py, without PyTorch."""

from __future__ import annotations

import argparse
import csv
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .models import Model, Prediction, load_onnx
from .reader import UnreadableImage, images
from .spreadsheet import spreadsheet_text


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("vision-recipes predict MODEL.onnx", allow_abbrev=False)
    add = parser.add_argument
    add("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="images, at any depth")
    add("--format", default="jsonl", choices=["jsonl", "csv"], help="default: JSON lines")
    add("--top", default=5, type=int, help="classes to list for each image (default: 5)")
    add("--skip-bad-images", action="store_true", help="name unreadable files, and continue")
    add("--batch-size", default=32, type=int, help="images per pass (default: 32)")
    add("--device", choices=["auto", "cpu"], help="an export runs on the CPU")
    args = parser.parse_args(argv)
    if min(args.top, args.batch_size) < 1:
        raise ValueError("--top and --batch-size must be at least 1")
    return args


def find_images(places: list[Path]) -> list[Path]:
    paths = []
    for place in places:
        names = images.find_images(place, print) if place.is_dir() else [""]
        if not names or not place.exists():
            raise FileNotFoundError(f"there is no image at {place}")
        paths += [place / name for name in names]
    images.check_bit_depth(paths)
    return paths


def read_batches(
    model: Model, paths: list[Path], batch_size: int, skip_bad: bool
) -> Iterator[tuple[list[Path], np.ndarray]]:
    """The paths that can be read and their pixels, in order, under a progress bar."""
    for start in tqdm(range(0, len(paths), batch_size), unit="batch", leave=False, disable=None):
        readable, pixels = [], []
        for path in paths[start : start + batch_size]:
            try:
                pixels.append(model.pixels(path))
                readable.append(path)
            except UnreadableImage as error:
                if not skip_bad:
                    raise ValueError(f"{error}; --skip-bad-images leaves it out") from error
                tqdm.write(f"skipped: {error}", sys.stderr)
        if readable:
            yield readable, np.stack(pixels)


def write(path: Path, prediction: Prediction, form: str, is_first: bool) -> None:
    if form == "jsonl":
        print(json.dumps({"path": str(path), **asdict(prediction)}))
        return
    row = {"path": spreadsheet_text(str(path))}
    for place, name in enumerate(prediction.classes):
        suffix = f"_{place + 1}" if place else ""
        row[f"prediction{suffix}"] = spreadsheet_text(name)
        row[f"confidence{suffix}"] = f"{prediction.probabilities[place]:.6f}"
    csv.writer(sys.stdout).writerows([row.keys(), row.values()] if is_first else [row.values()])


def predict(model_path: Path, argv: list[str]) -> None:
    args = parse_args(argv)
    model = load_onnx(model_path)
    with redirect_stdout(sys.stderr):  # for the notes on other files
        paths = find_images(args.images)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # a CSV's, whatever the system's are
    count = 0
    try:
        for readable, pixels in read_batches(model, paths, args.batch_size, args.skip_bad_images):
            predictions = model.predict_pixels(pixels, args.top)
            with tqdm.external_write_mode():  # clear of the progress bar
                for path, prediction in zip(readable, predictions):
                    write(path, prediction, args.format, is_first=count == 0)
                    count += 1
                sys.stdout.flush()
    except BrokenPipeError:  # the reader has left, as `| head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return
    if count == 0:
        raise ValueError("no image could be read, so there is no prediction")
    print(f"labelled {count:,} of {len(paths):,} images", file=sys.stderr)

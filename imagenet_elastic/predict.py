"""Label images with a trained model, and write a JSON line or a CSV row for each.

python predict.py CHECKPOINT photo.jpg more_photos/
python predict.py CHECKPOINT photos/ --format csv > labels.csv

Standard output holds only the predictions. All else goes to standard error.
"""

from __future__ import annotations

import argparse
import csv
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TextIO

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from common.accuracy import spreadsheet_text

import image_files
import plumbing
from image_files import SKIP_HINT, ImageList, Preprocessing, UnreadableImage, load_image
from plumbing import UsageError, at_least

with redirect_stdout(sys.stderr):  # these two are yours to edit, and may print
    import flags
    import train

WRITTEN_BY = "vision-recipes export"  # stands in the header of export.py's .safetensors files


class Classifier(nn.Module):
    """From Pillow's uint8 pixels, (N, height, width, 3), to logits and probabilities."""

    def __init__(
        self, model: nn.Module, classes: list[str] | None, preprocessing: Preprocessing
    ) -> None:
        super().__init__()
        self.model = model
        self.preprocessing = preprocessing
        self.mean = nn.Parameter(255 * torch.tensor(preprocessing.mean), requires_grad=False)
        self.std = nn.Parameter(255 * torch.tensor(preprocessing.std), requires_grad=False)
        self.eval()
        with torch.no_grad():
            logits = model(torch.zeros(1, 3, preprocessing.image_size, preprocessing.image_size))[0]
        self.classes = [str(name) for name in classes or range(logits.numel())]
        if logits.numel() < len(self.classes):
            raise UsageError(
                f"the model has {logits.numel()} outputs for {len(self.classes)} classes"
            )
        if len(self.classes) < 2:
            raise UsageError("the model has one class, whose probability would always be 1")
        if not logits.isfinite().all():
            raise UsageError("the model's outputs are not finite: its weights have diverged")

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        normalised = (pixels.float() - self.mean) / self.std
        logits = self.model(normalised.permute(0, 3, 1, 2).contiguous())
        logits = logits[:, : len(self.classes)].float()  # a kept head may have spare outputs
        return logits, logits.softmax(1)


def load(checkpoint: Path, typed: dict[str, Any]) -> Classifier:
    """The model that train.py builds for this checkpoint. `typed` holds the given flags."""
    if is_exported_safetensors(checkpoint):
        raise UsageError(f"{checkpoint} is an export of weights alone; give the run's checkpoint")
    if checkpoint.suffix == ".onnx":
        raise UsageError(
            f"{checkpoint} is an ONNX export; give the run's checkpoint, "
            "or label images with `vision-recipes predict MODEL.onnx IMAGES`"
        )
    typed = {name: value for name, value in typed.items() if name in flags.PREDICT_FLAGS}
    typed = plumbing.known_values(flags.Config, typed)
    return Classifier(*train.load_classifier(checkpoint, typed))


def is_exported_safetensors(path: Path) -> bool:
    if path.suffix != ".safetensors" or not path.is_file():
        return False
    with path.open("rb") as file:
        return WRITTEN_BY.encode() in file.read(200)


def find_images(places: list[Path]) -> list[Path]:
    paths = []
    for place in places:
        names = image_files.list_images(place) if place.is_dir() else [""]
        if not names or not place.exists():
            raise UsageError(f"there is no image at {place}")
        paths += [place / name for name in names]
    samples = ((str(path.absolute()), 0) for path in paths)
    image_files.check_bit_depth(ImageList(paths[0].parent, samples))
    return paths


def read_batch(preprocessing: Preprocessing, paths: list[Path]) -> tuple[list, Tensor, list[str]]:
    """The paths that can be read, their pixels, and what is wrong with the others."""
    readable, pixels, problems = [], [], []
    for path in paths:
        try:
            pixels.append(np.asarray(preprocessing.crop(load_image(path))))
            readable.append(str(path))
        except UnreadableImage as error:
            problems.append(str(error))
    return readable, torch.from_numpy(np.array(pixels)), problems


def predict(classifier: Classifier, paths: list[Path], args: argparse.Namespace) -> Iterator[dict]:
    """For each image that can be read: its path, its likeliest classes and their probabilities."""
    device = plumbing.choose_device(args.device)
    classifier.to(device)
    workers = min(args.workers, (len(paths) - 1) // args.batch_size)  # none for a single batch
    read = partial(read_batch, classifier.preprocessing)
    dataset: Any = paths  # a list serves as a Dataset
    batches = DataLoader(dataset, args.batch_size, num_workers=workers, collate_fn=read)
    for readable, pixels, problems in tqdm(batches, unit="batch", leave=False, disable=None):
        for problem in problems:
            if not args.skip_bad_images:
                raise UsageError(f"{problem}; {SKIP_HINT}")
            tqdm.write(f"skipped: {problem}")
        if not readable:
            continue
        with torch.no_grad(), plumbing.autocast(device, args.precision):
            _, probabilities = classifier(pixels.to(device))
        top = probabilities.cpu().topk(min(args.top, len(classifier.classes)))
        for path, labels, values in zip(readable, top.indices.tolist(), top.values):
            if not values.isfinite().all():
                why = "the weights diverged" if args.precision == "fp32" else "try --precision fp32"
                raise UsageError(f"the probabilities for {path} are not finite: {why}")
            classes = [classifier.classes[label] for label in labels]
            yield {"path": path, "classes": classes, "probabilities": values.tolist()}


def write(prediction: dict, form: str, is_first: bool, output: TextIO) -> None:
    if form == "jsonl":
        print(json.dumps(prediction), file=output)
        return
    row = {"path": spreadsheet_text(prediction["path"])}
    for place, name in enumerate(prediction["classes"]):
        suffix = f"_{place + 1}" if place else ""
        row[f"prediction{suffix}"] = spreadsheet_text(name)
        row[f"confidence{suffix}"] = f"{prediction['probabilities'][place]:.6f}"
    csv.writer(output).writerows([row.keys(), row.values()] if is_first else [row.values()])


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser of the checkpoint, and of the flags of train.py that may say how to load it."""
    parser = argparse.ArgumentParser(
        description=description,
        epilog="For the model and its input, the checkpoint's values replace these defaults.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="the trained model")
    plumbing.add_flags(parser, flags.Config, flags.PREDICT_FLAGS)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="images, at any depth")
    add("--format", default="jsonl", choices=["jsonl", "csv"], help="default: JSON lines")
    add("--top", default=5, type=at_least(1), help="classes to list for each image (default: 5)")
    add("--skip-bad-images", action="store_true", help="name unreadable files, and continue")
    add("--batch-size", default=32, type=at_least(1), help="images per pass (default: 32)")
    workers = min(torch.get_num_threads() // 2, 8)
    add("--workers", default=workers, type=at_least(0), help=f"processes (default: {workers})")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"], help="default: auto")
    add("--precision", default="fp32", choices=["fp32", "bf16", "fp16"], help="default: fp32")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    output = sys.stdout
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(encoding="utf-8", newline="")  # a CSV's, whatever the system's are
    with plumbing.short_errors(), redirect_stdout(sys.stderr):
        paths = find_images(args.images)
        classifier = load(args.checkpoint, plumbing.typed_values(args))
        count = 0
        try:
            for count, prediction in enumerate(predict(classifier, paths, args), 1):
                with tqdm.external_write_mode():  # clear of the progress bar
                    write(prediction, args.format, count == 1, output)
                    output.flush()
        except BrokenPipeError:  # the reader has left, as `| head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())  # for the flush at exit
            return
        if count == 0:
            raise UsageError("no image could be read, so there is no prediction")
        print(f"labelled {count:,} of {len(paths):,} images")


if __name__ == "__main__":
    main()

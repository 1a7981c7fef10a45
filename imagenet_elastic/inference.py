"""What every predict.py shares: its flags, its loop and its output.

This file is identical in every example that has it.
"""

from __future__ import annotations

import argparse
import csv
import io
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple, TextIO

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import plumbing
from image_folder import SKIP_HINT, PictureDataset, Pictures, Preprocessing, list_unlabelled
from plumbing import UsageError, at_least
from scorecard import spreadsheet_text

# An example's own part. From the flags it makes a float32 model on the CPU that maps normalised
# images to logits, the class names if there are any, and the preprocessing.
Load = Callable[[argparse.Namespace], tuple[nn.Module, Sequence[str] | None, Preprocessing]]


class Classifier(nn.Module):
    """A model behind its normalisation: uint8 images (N, 3, size, size) to a logit per class."""

    def __init__(
        self, model: nn.Module, classes: Sequence[str] | None, preprocessing: Preprocessing
    ) -> None:
        super().__init__()
        self.model, self.preprocessing = model, preprocessing
        self.eval()
        size = preprocessing.image_size
        with torch.no_grad():
            logits = model(torch.zeros(1, 3, size, size))[0]
        self.classes = [str(name) for name in classes or range(len(logits))]
        if len(logits) < len(self.classes):
            raise UsageError(f"the model has {len(logits)} outputs for {len(self.classes)} classes")
        if not logits.isfinite().all():
            raise UsageError("the model's outputs are not finite: its weights have diverged")

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.preprocessing.normalise(images))

    def logits(self, normalised: Tensor) -> Tensor:
        # A head that was kept from other weights may have more outputs than there are classes.
        return self.model(normalised)[:, : len(self.classes)].float()


class Prediction(NamedTuple):
    path: str
    classes: list[str]  # the likeliest first
    probabilities: list[float]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = plumbing.new_parser(description, "CHECKPOINT IMAGE_OR_FOLDER... [flags]")
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="the trained model")
    add("pictures", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="images, at any depth")

    flag = plumbing.flag_group(parser, "predictions")
    flag("--format", str, "jsonl", "JSON lines, or CSV with a header", choices=["jsonl", "csv"])
    flag("--top", at_least(1), 5, "how many classes to list for each image")
    flag(
        "--skip-bad-images --skip-bad-pictures",
        bool,
        False,
        "name the files that cannot be read, and continue",
        dest="skip_bad_pictures",
    )

    flag = plumbing.flag_group(parser, "hardware")
    flag("--batch-size", at_least(1), 32, "images per forward pass")
    flag("--workers", at_least(0), None, "loader processes (default: half the cores, up to 8)")
    flag("--device", str, "auto", "where the model runs", choices=["auto", "cpu", "cuda", "mps"])
    flag("--precision", str, "fp32", "the model's arithmetic", choices=["fp32", "bf16", "fp16"])
    return parser


def label_images(args: argparse.Namespace, load: Load) -> None:
    """Write a prediction for each image to standard output, and all else to standard error."""
    with short_errors(), reserved_stdout() as output:
        device = plumbing.choose_device(args.device)
        files = list_unlabelled(args.pictures, args.skip_bad_pictures)
        classifier = Classifier(*load(args)).to(device)
        plumbing.keep_freed_memory()
        labelled = 0
        with tqdm(total=len(files), unit="image", leave=False, disable=None) as bar:
            for paths, images in read_batches(files, classifier.preprocessing, args, bar):
                batch = predict(classifier, paths, images.to(device), args)
                text = as_csv(batch, labelled == 0) if args.format == "csv" else as_jsonl(batch)
                if not send(text, output):
                    return
                labelled += len(batch)
        if labelled == 0:
            raise UsageError("no image could be read, so there is no prediction")
        print(f"labelled {labelled:,} of {len(files):,} images")


def read_batches(
    files: Pictures, preprocessing: Preprocessing, args: argparse.Namespace, bar: tqdm
) -> Iterator[tuple[list[str], Tensor]]:
    """The paths and the uint8 pixels of the images that can be read, in order."""
    dataset = PictureDataset(files, preprocessing.val_transform())
    workers = min(torch.get_num_threads() // 2, 8) if args.workers is None else args.workers
    spare_batches = math.ceil(len(files) / args.batch_size) - 1  # to load while the model runs
    loader = DataLoader(dataset, args.batch_size, num_workers=min(workers, spare_batches))
    for number, (images, _, problems) in enumerate(loader):
        for problem in filter(None, problems):
            if not args.skip_bad_pictures:
                raise UsageError(f"{problem}; {SKIP_HINT}")
            bar.write(f"skipped: {problem}", file=sys.stderr)
        good = [row for row, problem in enumerate(problems) if not problem]
        if good:
            yield [str(files.path(number * args.batch_size + row)) for row in good], images[good]
        bar.update(len(images))


@torch.no_grad()
def predict(
    classifier: Classifier, paths: Sequence[str], images: Tensor, args: argparse.Namespace
) -> list[Prediction]:
    with plumbing.autocast(images.device, args.precision):
        logits = classifier(images)
    top = logits.softmax(1).topk(min(args.top, len(classifier.classes)))
    predictions = []
    for path, labels, probabilities in zip(paths, top.indices.tolist(), top.values.tolist()):
        if not all(map(math.isfinite, probabilities)):
            cause = "the weights diverged" if args.precision == "fp32" else "try --precision fp32"
            raise UsageError(f"the probabilities for {path} are not finite: {cause}")
        classes = [classifier.classes[label] for label in labels]
        predictions.append(Prediction(path, classes, probabilities))
    return predictions


def as_jsonl(predictions: Sequence[Prediction]) -> str:
    return "".join(f"{json.dumps(prediction._asdict())}\n" for prediction in predictions)


def as_csv(predictions: Sequence[Prediction], with_header: bool) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    if with_header:
        header = ["path", "prediction", "confidence"]
        for place in range(2, len(predictions[0].classes) + 1):
            header += [f"prediction_{place}", f"confidence_{place}"]
        writer.writerow(header)
    for path, classes, probabilities in predictions:
        row = [spreadsheet_text(path)]
        for name, probability in zip(classes, probabilities):
            row += [spreadsheet_text(name), f"{probability:.6f}"]
        writer.writerow(row)
    return text.getvalue()


def send(text: str, output: TextIO) -> bool:
    """Write, clear of the progress bar. False if the reader has left, as `| head` does."""
    try:
        with tqdm.external_write_mode(sys.stderr):
            print(text, end="", file=output, flush=True)
    except BrokenPipeError:
        with Path(os.devnull).open("w") as nowhere:  # or closing `output` would fail as well
            os.dup2(nowhere.fileno(), output.fileno())
        return False
    return True


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Give the caller standard output, and send whatever else is printed to standard error."""
    original = sys.stdout
    with redirect_stdout(sys.stderr):
        if original is not sys.__stdout__ or original is None:
            yield original  # a notebook's or a test's, which only Python writes to
            return
        original.flush()
        with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="") as output:
            os.dup2(2, 1)  # C libraries and child processes write to the descriptor itself
            try:
                yield output
            finally:
                original.flush()
                os.dup2(output.fileno(), 1)


@contextmanager
def short_errors() -> Iterator[None]:
    """As in training, except that there is nothing to resume after Ctrl-C."""
    with plumbing.short_errors(OSError, ValueError):
        try:
            yield
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None

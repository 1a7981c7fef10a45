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
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TextIO

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from common.accuracy import spreadsheet_text
from common.meters import say

with redirect_stdout(sys.stderr):  # these are yours to edit, and may print
    import flags
    import train
    from data import to_input, to_tensor
    from flags import Argv, UsageError
    from images import UnreadableImage, check_bit_depth, find_images, load_image


class Classifier(nn.Module):
    """A checkpoint's model, from a batch of what `transform` gives to logits and probabilities."""

    def __init__(self, checkpoint: Path, device: str = "cpu", **given: Any) -> None:
        super().__init__()
        suffix = checkpoint.suffix
        if suffix in (".onnx", ".safetensors") and checkpoint.with_suffix(".json").is_file():
            raise UsageError(f"{checkpoint} is an export; give the run's checkpoint")
        self.model, self.classes, self.args = train.load_classifier(checkpoint, device, **given)
        if len(self.classes) == 1 and train.to_probabilities(torch.zeros(1, 1)) == 1:  # a softmax
            raise UsageError("the model has one class, whose probability would always be 1")
        self.transform = train.validation_transform(self.args)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(to_input(images, self.args))
        logits = logits[:, : len(self.classes)].float()  # a pretrained head may have more outputs
        return logits, train.to_probabilities(logits)


def list_places(places: list[Path]) -> list[Path]:
    paths = []
    for place in places:
        names = find_images(place, say) if place.is_dir() else [""]
        if not names or not place.exists():
            raise UsageError(f"there is no image at {place}")
        paths += [place / name for name in names]
    check_bit_depth(paths)
    return paths


def read_batch(transform: Callable, paths: list[Path]) -> tuple[list[str], Any, list[str]]:
    """The paths that can be read, their images, and what is wrong with the others."""
    readable, images, problems = [], [], []
    for path in paths:
        try:
            images.append(to_tensor(transform(load_image(path))))
            readable.append(str(path))
        except UnreadableImage as error:
            problems.append(str(error))
    return readable, torch.stack(images) if images else None, problems


@torch.no_grad()
def predict(classifier: Classifier, paths: Any, options: Namespace) -> Iterator[dict[str, Any]]:
    """For each image that can be read: its path, its likeliest classes and their probabilities.

    A model with a single output, as for regression, gives its `value` instead.
    """
    workers = min(options.workers, (len(paths) - 1) // options.batch_size)  # none for one batch
    read = partial(read_batch, classifier.transform)
    batches = DataLoader(paths, options.batch_size, num_workers=workers, collate_fn=read)
    half = torch.bfloat16 if options.precision == "bf16" else torch.float16
    for readable, images, problems in tqdm(batches, unit="batch", leave=False, disable=None):
        for problem in problems:
            if not options.skip_bad_images:
                raise UsageError(f"{problem}; --skip-bad-images leaves it out")
            say(f"skipped: {problem}")
        if not readable:
            continue
        with torch.autocast(options.device, half, enabled=options.precision != "fp32"):
            _, probabilities = classifier(images)
        if not probabilities.isfinite().all():
            why = "the weights diverged" if options.precision == "fp32" else "try --precision fp32"
            raise UsageError(f"the model's probabilities are not finite: {why}")
        top = probabilities.topk(min(options.top, len(classifier.classes)))
        for path, labels, values in zip(readable, top.indices.tolist(), top.values.tolist()):
            names = [classifier.classes[label] for label in labels]
            if len(classifier.classes) == 1:
                yield {"path": path, "value": values[0]}
            else:
                yield {"path": path, "classes": names, "probabilities": values}


def write_row(prediction: dict[str, Any], output: TextIO, with_header: bool) -> None:
    row = {"path": spreadsheet_text(prediction["path"])}
    if "value" in prediction:
        row["value"] = prediction["value"]
    for place, name in enumerate(prediction.get("classes", [])):
        suffix = f"_{place + 1}" if place else ""
        row[f"prediction{suffix}"] = spreadsheet_text(name)
        row[f"confidence{suffix}"] = f"{prediction['probabilities'][place]:.6f}"
    csv.writer(output).writerows([row.keys(), row.values()] if with_header else [row.values()])


def checkpoint_parser(description: str | None) -> ArgumentParser:
    """A parser of the checkpoint, and of the flags of train.py that may overrule its input."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint, or its run folder"
    )
    flags.add_input_flags(parser)
    parser.set_defaults(**dict.fromkeys(flags.INPUT_FLAGS))  # None leaves it to the checkpoint
    return parser


def input_flags(options: Namespace) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in flags.INPUT_FLAGS}
    return {name: value for name, value in values.items() if value is not None}


@flags.short_errors()
def main(argv: Argv = None) -> None:
    parser = checkpoint_parser(__doc__)
    add = parser.add_argument
    add("images", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="images, at any depth")
    add("--format", choices=["jsonl", "csv"], default="jsonl", help="by default JSON lines")
    add("--top", type=flags.count, default=5, help="classes for each image; by default 5")
    add("--skip-bad-images", action="store_true", help="name unreadable files, and continue")
    add("--batch-size", type=flags.count, default=32, help="images in a pass; by default 32")
    workers = min(torch.get_num_threads() // 2, 8)
    add("--workers", type=flags.whole, default=workers, help="processes that read the images")
    add("--device", type=flags.device, default="auto", help="auto, cpu, cuda or mps")
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="by default fp32")
    options = parser.parse_args(argv)

    output, count = sys.stdout, 0
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(encoding="utf-8", newline="")  # as a CSV needs, on any system
    with redirect_stdout(sys.stderr):
        paths = list_places(options.images)
        classifier = Classifier(options.checkpoint, options.device, **input_flags(options))
        try:
            for count, prediction in enumerate(predict(classifier, paths, options), 1):
                with tqdm.external_write_mode():  # clear of the progress bar
                    if options.format == "csv":
                        write_row(prediction, output, with_header=count == 1)
                    else:
                        print(json.dumps(prediction), file=output)
                    output.flush()
        except BrokenPipeError:  # the reader has left, as `| head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())  # for the flush at exit
            return
        if count == 0:
            raise UsageError("no image could be read, so there is no prediction")
        say(f"labelled {count:,} of {len(paths):,} images")


if __name__ == "__main__":
    main()

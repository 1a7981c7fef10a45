"""`vision-recipes evaluate MODEL.onnx DIR`: score an exported model, without PyTorch."""

from __future__ import annotations

import argparse
import json
import platform
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from vision_recipes import images
from vision_recipes.examples import example_module
from vision_recipes.judge.run_files import FORMAT_VERSION
from vision_recipes.output import run_folder, write_whole
from vision_recipes.text import printable

from .batches import read_batches
from .exports import Export, import_onnxruntime, read_export

accuracy = example_module("common", "accuracy")

RUNS = Path("runs/export")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vision-recipes evaluate MODEL.onnx DIR", allow_abbrev=False)
    add = parser.add_argument
    add("--split", choices=["val", "test"], default="val", help="the split to score (default: val)")
    add("--output", type=Path, help=f"the folder for the results (default: a new one in {RUNS})")
    add("--score-copies", action="store_true", help="also score images the model was trained on")
    add("--skip-bad-images", action="store_true", help="report unreadable images and continue")
    add("--batch-size", default=32, type=int, help="images per batch (default: 32)")
    add("--device", choices=["auto", "cpu"], default="cpu", help="an export always runs on the CPU")
    return parser


def evaluate(model: Path, data: Path, argv: list[str]) -> None:
    args = build_parser().parse_args(argv)
    if args.batch_size < 1:
        raise ValueError("--batch-size must be at least 1")
    started, export = time.monotonic(), read_export(model)
    listed = images.list_for_scoring(data.expanduser(), args.split, print)
    listed = listed._replace(classes=export.classes)
    split = listed if args.score_copies else leave_out_seen(listed, export)
    val_set = images.ImageFiles(split, transform=None)

    with run_folder(args.output, RUNS, "checkpoint*.pt*", resume=False) as folder:
        print(f"evaluating {model} on {len(val_set):,} images")
        scorecard = score(export, val_set, args)
        flags = vars(args) | export.view._asdict() | {"data": data, "evaluate": model}
        result = {
            "format_version": FORMAT_VERSION,
            "example": "export",
            "run_id": uuid.uuid4().hex[:12],
            **scorecard.as_result(),
            "model": model.name,
            "val_digest": images.dataset_digest(val_set),
            "unscored_copies": len(listed.files) - len(split.files),
            "skipped_pictures": len(val_set) - len(scorecard.rows),
            "seconds": time.monotonic() - started,
            "images_per_second": None,
            "checkpoint": model.resolve(),
            "flags": flags | {"output": folder},
            "versions": {
                "onnxruntime": import_onnxruntime().__version__,
                "python": platform.python_version(),
            },
        }
        paths = [path.absolute() for path in split.paths()]
        write_whole(folder / "predictions.csv", scorecard.as_csv(paths))
        write_whole(folder / "result.json", json.dumps(result, indent=2, default=str).encode())
    print(f"{scorecard.summary()}\nrun folder: {printable(folder)}")


def leave_out_seen(split: Any, export: Export) -> Any:
    """Remove the images that the model was trained on.

    An export records the size of its training set, but no hashes. So the training images are taken
    from a train/ next to this split, or found by repeating the run's hold-out split.
    """
    unseen = images.without_seen(split, "", export.training_sets)
    if not unseen.files:
        raise ValueError("the model was trained on all of these images; --score-copies scores them")
    if copies := len(split.files) - len(unseen.files):
        print(f"note: {copies:,} images are not scored, as the model was trained on them")
    return unseen


def score(export: Export, val_set: Any, args: argparse.Namespace) -> Any:
    """Run the export on `val_set`, an images.ImageFiles, and return a Scorecard."""
    paths = val_set.split.paths()
    index_of = {path: index for index, path in enumerate(paths)}
    rows = []
    batches = read_batches(export.view.pixels, paths, args.batch_size, args.skip_bad_images)
    for readable, pixels in batches:
        for path, logits in zip(readable, export.run("logits", pixels)):
            index = index_of[path]
            rows.append(score_image(index, val_set.targets[index], logits))
    if not rows:
        raise ValueError("no validation image could be read, so there is no score")
    return accuracy.Scorecard(export.classes, rows)


def score_image(index: int, label: int, logits: np.ndarray) -> Any:
    if not np.isfinite(logits).all():
        raise ValueError("the model's outputs are not finite: its weights diverged")
    log_probabilities = logits - np.logaddexp.reduce(logits.astype(np.float64))
    order = np.argsort(-logits, kind="stable").tolist()  # a tie goes to the lower class
    return accuracy.Row(
        image=index,
        label=label,
        prediction=order[0],
        confidence=float(np.exp(log_probabilities[order[0]])),
        loss=float(-log_probabilities[label]),
        in_top5=label in order[:5],
    )

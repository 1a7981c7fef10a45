"""`vision-recipes index`: store the features of a run's training images, and set the threshold.

The threshold is chosen so that 95% of the validation images reach it. So about one in twenty good
images will be called unfamiliar. index.py describes the features and the file.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vision_recipes import images
from vision_recipes.judge.run_files import read_predictions, read_run

from .batches import read_batches
from .checkpoints import FOLDER_EXAMPLES, Scripts
from .index import Index, as_rows, index_path, weights_digest, write_index
from .model import Model
from .runs import find_checkpoint, find_example, peek, say_if_unfinished

MAX_IMAGES, MAX_VALIDATION_IMAGES = 20_000, 5000
REJECTED = 0.05  # the share of validation images that falls below the threshold


def index(args: argparse.Namespace) -> None:
    checkpoint = find_checkpoint(args.run)
    example = find_example(checkpoint)
    if example not in FOLDER_EXAMPLES:
        raise ValueError(
            f"{example} reads no image folder; index needs a run of {', '.join(FOLDER_EXAMPLES)}"
        )
    digest, saved = weights_digest(checkpoint), peek(checkpoint)
    scripts = Scripts(example, args.code)
    model = scripts.load(checkpoint, scripts.default_options(args.device), with_index=False)
    train, val = list_images(args.data or find_data(checkpoint.parent), saved, model.classes)

    files = {train.folder.absolute() / file.path: file for file in choose_files(train, MAX_IMAGES)}
    paths, features = embed(model, list(files), args)
    test_features = model.embed(images.drawn_image())[0]
    labels = np.array([files[path].class_name for path in paths])
    names = np.array(list(map(str, paths)))
    new_index = Index(as_rows(features), names, labels, 0.0, digest, test_features)

    held_out = [val.folder / file.path for file in choose_files(val, MAX_VALIDATION_IMAGES)]
    _, features = embed(model, held_out, args)
    similarities = np.array([nearest[0].similarity for nearest in new_index.nearest(features)])
    threshold = choose_threshold(similarities)
    write_index(replace(new_index, threshold=threshold), checkpoint)
    print(
        f"indexed {len(paths):,} training images in {index_path(checkpoint)}\n"
        f"an image is familiar if its similarity is at least {threshold:.3f}, which "
        f"{np.mean(similarities >= threshold):.1%} of {len(similarities):,} validation images reach"
    )
    if len(similarities) < 1 / REJECTED:
        print("note: with so few validation images, expect over 5% of good images to be rejected")
    say_if_unfinished(checkpoint)


def find_data(folder: Path) -> Path:
    """Find the image folder of the run in `folder`.

    Its --data may be relative to another working directory, so the absolute paths in
    predictions.csv are tried first.
    """
    named, table = read_run(folder).data, folder / "predictions.csv"
    places = [Path(named)] if named else []
    if named and table.exists():
        scored = (Path(row.path) for row in read_predictions(table))
        above = next(scored, Path()).parents
        places = [place for place in above if place.name == Path(named).name] + places
    for place in filter(Path.is_dir, places):
        return place
    raise FileNotFoundError(f"cannot find the images of {folder}; give their folder: index RUN DIR")


def list_images(root: Path, saved: dict[str, Any], classes: list[str]) -> tuple[Any, Any]:
    """The images that the run trained on, and validation images that it did not."""
    fraction = saved.get("settings", {}).get("val_fraction", 0.2)
    train, val = images.list_for_training(root.expanduser(), fraction, print)
    is_training_folder = {*map(images.fold, train.classes)} <= {*map(images.fold, classes)}
    seen = saved.get("seen_digests", "")
    if seen:
        untrained = set(images.without_seen(train, seen, []).files)
        train = train._replace(files=[file for file in train.files if file not in untrained])
        is_training_folder &= len(train.files) > len(untrained)
    elif len(train.files) <= images.MAX_HASHED:
        seen = " ".join(images.file_digests(train.paths()))
    if not is_training_folder:
        raise ValueError(f"the run was not trained on {root}; name the folder it was trained on")
    # A copy of a training image would be as similar as can be, and so raise the threshold.
    val = images.without_seen(val, seen, [])
    if not val.files:
        raise ValueError(f"{root} has no validation images, which are needed to set the threshold")
    return train, val


def choose_files(split: Any, count: int) -> list[Any]:
    """At most `count` random files, taken from each class in turn so that rare ones keep all."""
    files = random.Random(0).sample(split.files, len(split.files))
    return sorted(images.round_robin(images.by_class(files))[:count])


def embed(
    model: Model, paths: Sequence[Path], args: argparse.Namespace
) -> tuple[list[Path], np.ndarray]:
    """The paths that can be read, and their features."""
    readable, features = [], []
    for batch, pixels in read_batches(model.transform, paths, 32, args.skip_bad_images, workers=4):
        readable += batch
        features.append(model.embed_pixels(pixels))
    if not readable:
        raise ValueError(f"no image could be read; the first is {paths[0]}")
    return readable, np.concatenate(features)


def choose_threshold(similarities: np.ndarray) -> float:
    """The similarity that rejects the lowest 5% of these images.

    It lies halfway between the last image rejected and the first one kept, so that rounding errors
    change the outcome for neither.
    """
    ordered = np.sort(similarities)
    rejected = int(REJECTED * len(ordered))
    below = ordered[rejected - 1] if rejected else ordered[0] - 0.01
    return float((below + ordered[rejected]) / 2)

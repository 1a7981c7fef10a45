"""Run the audit: list the images, get their features, and write the two tables and the page."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from vision_recipes.examples import find_script, import_script
from vision_recipes.images import check_bit_depth
from vision_recipes.text import printable

from .findings import Findings, crosses_classes, crosses_splits
from .listing import HELD_OUT, Entry, list_entries, with_hold_out
from .outputs import PAGE, check_unedited, revise_command, write_findings

# A flag of the audit, and dino_linear's flag that it sets.
FEATURE_FLAGS = {
    "weights": "pretrained_weights",
    "image_size": "image_size",
    "cache_dir": "cache_dir",
    "device": "device",
    "precision": "precision",
    "workers": "num_workers",
}


def audit(args: argparse.Namespace) -> None:
    root, output = args.folder.expanduser().resolve(), args.output.expanduser()
    if not 0 <= args.val_fraction <= 1:
        raise ValueError("--val-fraction must be from 0 to 1")
    find_script("dino_linear")  # for its requirements
    check_destinations(root, output, args.cache_dir)
    listed = with_hold_out(root, list_entries(root), args.val_fraction)
    if len(listed) < 2:
        raise ValueError(f"an audit needs two images or more, and {root} contains {len(listed)}")
    if held := sum(entry.split == HELD_OUT for entry in listed):
        print(f"note: there is no val/, so training holds out {held:,} images (--val-fraction)")
    output.mkdir(parents=True, exist_ok=True)  # fail now, not after the features
    features, images = extract(root, listed, args)
    unreadable = sorted(set(listed).difference(images))
    if len(images) < 2:
        raise ValueError(f"only {len(images)} of the {len(listed):,} images in {root} can be read")
    findings = Findings(root, images, features)
    write_findings(findings, unreadable, output, args.val_fraction)
    print(*summary(findings, unreadable), sep="\n")
    print(f"wrote labels.csv, duplicates.csv and {output / PAGE}")
    print("next: open the page, keep, relabel or remove images, and save decisions.csv. Then run")
    print(f"  {printable(revise_command(root, args.val_fraction))}")


def check_destinations(root: Path, output: Path, cache_dir: Path | None) -> None:
    for flag, folder in {"--output": output, "--cache-dir": cache_dir}.items():
        if folder and folder.expanduser().resolve().is_relative_to(root):
            raise ValueError(
                f"{folder} is inside {root}, which must not be modified; change {flag}"
            )
    check_unedited(output)


def extract(
    root: Path, listed: Sequence[Entry], args: argparse.Namespace
) -> tuple[np.ndarray, list[Entry]]:
    """dino_linear's features, (N, width), and the N images that could be read."""
    paths = [root / entry.name for entry in listed]
    check_bit_depth(paths)
    values = {name: getattr(args, flag) for flag, name in FEATURE_FLAGS.items()}
    given = {name: value for name, value in values.items() if value is not None}
    dino = import_script("dino_linear")
    given["device"] = dino.flags.device(args.device or "auto")  # raises if it is unavailable
    features, readable = dino.cached_features(paths, data_path=root, **given)
    return features.numpy(), [listed[index] for index in readable]


def summary(findings: Findings, unreadable: Sequence[Entry]) -> Iterable[str]:
    yield f"images: {len(findings.images):,}; classes: {len(findings.classes):,}"
    if unreadable:
        example = printable(unreadable[0].name)
        yield f"unreadable, and left out: {len(unreadable):,}, such as {example}"
    yield f"doubtful labels: {len(findings.disputed):,}, ranked with the likeliest mistakes first"
    splits = sum(crosses_splits(pair[:2]) for pair in findings.copies)
    classes = sum(crosses_classes(pair[:2]) for pair in findings.copies)
    yield (
        f"pairs of copies: {len(findings.copies):,}; "
        f"across splits: {splits:,}; across classes: {classes:,}"
    )
    for split, count in findings.leaked().items():
        yield f"images in {split} with a copy in another split: {count:,}"
    if findings.alike:
        yield f"pairs that look alike but are not counted as copies: {len(findings.alike):,}"

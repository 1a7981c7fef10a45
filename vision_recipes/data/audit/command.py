"""Run the audit: list the images, get their features, and write the two tables and the page."""

from __future__ import annotations

import argparse
import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from vision_recipes.examples import find_script, import_script
from vision_recipes.images import check_bit_depth
from vision_recipes.output import write_whole
from vision_recipes.page import render, thumbnail
from vision_recipes.text import printable, spreadsheet_text

from .findings import Findings, crosses_classes, crosses_splits
from .listing import Entry, list_entries

HEADERS = {
    "labels.csv": ("path", "label", "suggested", "score"),
    "duplicates.csv": ("path", "other", "similarity"),
}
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
    find_script("dino_linear")  # for its requirements
    check_destinations(root, output, args.cache_dir)
    listed = list_entries(root)
    if len(listed) < 2:
        raise ValueError(f"an audit needs two images or more, and {root} holds {len(listed)}")
    output.mkdir(parents=True, exist_ok=True)  # fail now, not after the features
    features, images = extract(root, listed, args)
    unreadable = sorted(set(listed).difference(images))
    if len(images) < 2:
        raise ValueError(f"only {len(images)} of the {len(listed):,} images in {root} can be read")
    findings = Findings(root, images, features)
    write_findings(findings, unreadable, output)
    print(*summary(findings, unreadable), sep="\n")
    print(f"wrote labels.csv, duplicates.csv and {output / 'audit.html'}")


def check_destinations(root: Path, output: Path, cache_dir: Path | None) -> None:
    for flag, folder in {"--output": output, "--cache-dir": cache_dir}.items():
        if folder and folder.expanduser().resolve().is_relative_to(root):
            raise ValueError(f"{folder} is inside {root}, which stays as it is; change {flag}")
    for name, header in HEADERS.items():  # many a data set has a labels.csv of its own
        if (output / name).is_file():
            with (output / name).open(encoding="utf-8-sig", errors="replace") as file:
                if file.readline().strip() != ",".join(header):
                    raise FileExistsError(f"{output / name} is not an audit's; change --output")


def extract(
    root: Path, listed: Sequence[Entry], args: argparse.Namespace
) -> tuple[np.ndarray, list[Entry]]:
    """dino_linear's features, (N, width), and the N images that could be read."""
    paths = [root / entry.name for entry in listed]
    check_bit_depth(paths)
    values = {name: getattr(args, flag) for flag, name in FEATURE_FLAGS.items()}
    given = {name: value for name, value in values.items() if value is not None}
    dino = import_script("dino_linear")
    given["device"] = dino.flags.device(args.device or "auto")  # it may not be usable here
    features, readable = dino.cached_features(paths, data_path=root, **given)
    return features.numpy(), [listed[index] for index in readable]


def write_findings(findings: Findings, unreadable: Sequence[Entry], output: Path) -> None:
    root = findings.root
    page = render(
        "data/audit/page.html",
        findings=findings,
        unreadable=unreadable,
        thumbnail=lambda image: thumbnail(root / image.name),
        crosses_splits=crosses_splits,
        crosses_classes=crosses_classes,
    )
    labels = (
        (root / image.name, image.label, suggested, f"{score:.6f}")
        for image, suggested, score, _ in findings.doubts
    )
    duplicates = (
        (root / image.name, root / other.name, f"{similarity:.4f}")
        for image, other, similarity in findings.pairs
    )
    write_table(output / "labels.csv", labels)
    write_table(output / "duplicates.csv", duplicates)
    write_whole(output / "audit.html", page)


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(HEADERS[path.name])
    writer.writerows([spreadsheet_text(str(cell)) for cell in row] for row in rows)
    write_whole(path, text.getvalue().encode())


def summary(findings: Findings, unreadable: Sequence[Entry]) -> Iterable[str]:
    yield f"images: {len(findings.images):,}; classes: {len(findings.classes):,}"
    if unreadable:
        yield f"unreadable, and left out: {len(unreadable):,}, as {printable(unreadable[0].name)}"
    yield f"doubtful labels: {len(findings.disputed):,}, the wrong ones mostly before the hard ones"
    splits = sum(crosses_splits(pair[:2]) for pair in findings.pairs)
    classes = sum(crosses_classes(pair[:2]) for pair in findings.pairs)
    yield (
        f"pairs of copies: {len(findings.pairs):,}; "
        f"across splits: {splits:,}; across classes: {classes:,}"
    )

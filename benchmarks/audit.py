"""Benchmark `vision-recipes audit`: how many planted faults it finds, and its time and memory.

python -m benchmarks.audit planted clothing/train [--image-size 112]   (needs cleanlab)
python -m benchmarks.audit scale [--counts 5000 50000]

`scale` uses synthetic features, so it leaves out the time that the backbone takes.
"""

from __future__ import annotations

import argparse
import csv
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from vision_recipes import cli
from vision_recipes.data.audit.command import audit, extract
from vision_recipes.data.audit.findings import Findings
from vision_recipes.data.audit.listing import Entry, list_entries
from vision_recipes.data.audit.outputs import write_findings

from .runner import machine, row, run, table

WRONG_LABELS, COPIES, DRAWS = 30, 60, 3
CLASSES, WIDTH = 10, 1536  # of the synthetic data; the width is that of DINOv2-S's features


def audited(folder: Path, flags: Sequence[str]) -> argparse.Namespace:
    output = folder.with_name("audit")
    args = cli.parse_args(["audit", str(folder), "--output", str(output), *flags])
    audit(args)
    return args


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def wrong_labels(folder: Path, flags: Sequence[str], draws: random.Random) -> tuple[int, int]:
    """Move images to wrong classes. Count those at the top of our ranking, and of cleanlab's."""
    from cleanlab.rank import get_label_quality_scores

    entries = list_entries(folder)
    classes = sorted({entry.label for entry in entries})
    for entry in draws.sample(entries, WRONG_LABELS):
        label = draws.choice([name for name in classes if name != entry.label])
        path = folder / entry.name
        path.rename(folder / entry.split / label / f"planted-{entry.label}-{path.name}")
    args = audited(folder, flags)
    ours = [each["path"] for each in read_table(args.output / "labels.csv")]

    features, entries = extract(folder, list_entries(folder), args)
    labels = np.array([classes.index(entry.label) for entry in entries])
    probabilities = cross_val_predict(  # as cleanlab's tutorials get them
        LogisticRegression(max_iter=1000), features, labels, cv=5, method="predict_proba"
    )
    theirs = [entries[i].name for i in np.argsort(get_label_quality_scores(labels, probabilities))]
    return count_planted(ours), count_planted(theirs)


def count_planted(ranking: Sequence[str]) -> int:
    return sum(Path(name).name.startswith("planted-") for name in ranking[:WRONG_LABELS])


def copies(folder: Path, flags: Sequence[str], draws: random.Random) -> tuple[int, int, int, int]:
    """Add altered copies of some images, and mirror or rotate every second copy.

    Return four counts: upright copies found, turned copies found, other pairs reported, and images.
    """
    entries = list_entries(folder)
    upright: set[frozenset[str]] = set()
    turned: set[frozenset[str]] = set()
    for number, entry in enumerate(draws.sample(entries, COPIES)):
        path = folder / entry.name
        copy = path.with_name(f"planted-{path.stem}.jpg")
        image = altered(Image.open(path).convert("RGB"), draws)
        if number % 2:
            image = image.transpose(draws.choice(list(Image.Transpose)))
        image.save(copy, quality=draws.randint(40, 80))
        (turned if number % 2 else upright).add(frozenset([str(path), str(copy)]))
    rows = read_table(audited(folder, flags).output / "duplicates.csv")
    found = {frozenset([each["path"], each["other"]]) for each in rows if each["kind"] == "copy"}
    others = found - upright - turned
    return len(found & upright), len(found & turned), len(others), len(entries) + COPIES


def altered(image: Image.Image, draws: random.Random) -> Image.Image:
    """Trim up to a tenth at each edge, and shrink by up to a half, but not below 24 pixels."""
    left, top, right, bottom = (round(draws.uniform(0, 0.1) * side) for side in 2 * image.size)
    image = image.crop((left, top, image.width - right, image.height - bottom))
    scale = max(draws.uniform(0.5, 0.9), 24 / min(image.size))
    return image.resize((round(scale * image.width), round(scale * image.height)))


def planted(source: Path, flags: Sequence[str]) -> None:
    labels = f"Of {WRONG_LABELS} wrong labels"
    pairs = f"Of {COPIES // 2} upright copies", f"Of {COPIES // 2} turned copies"
    table("Draw", labels, "cleanlab", *pairs, "Other copies", "Images")
    for seed in range(DRAWS):
        cells: list[int] = []
        for plant in (wrong_labels, copies):
            with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
                folder = shutil.copytree(source, Path(scratch, "data").resolve())
                cells += plant(folder, flags, random.Random(seed))
        row(seed, *cells)


def write_images(folder: Path, count: int) -> None:
    """Blurred noise, as JPEGs of 128 x 96 pixels."""
    draws = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(draws.integers(0, 256, (9, 12, 3), np.uint8))
        noise.resize((128, 96), Image.Resampling.BICUBIC).save(path)


def made_up_features(entries: Sequence[Entry]) -> np.ndarray:
    """Noise around a centre for each class. The classes overlap, so some labels look wrong."""
    draws = np.random.default_rng(0)
    centres = 0.08 * draws.standard_normal((CLASSES, WIDTH), np.float32)
    features = draws.standard_normal((len(entries), WIDTH), np.float32)
    for feature, entry in zip(features, entries):
        feature += centres[int(entry.label)]
    return features


def without_backbone(folder: Path) -> None:
    """Run an audit on synthetic features, and print its CPU time as the last line."""
    entries = list_entries(folder)
    write_findings(Findings(folder, entries, made_up_features(entries)), [], folder.parent)
    print(time.process_time())


def scale(counts: Sequence[int]) -> None:
    table("Images", "Wall time (s)", "CPU time (s)", "Peak memory (GB)")
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            write_images(Path(scratch, "data"), count)
            measured = run("-m", "benchmarks.audit", "without-backbone", Path(scratch, "data"))
        cpu = float(measured["printed"].split()[-1])
        row(f"{count:,}", f"{measured['wall']:.0f}", f"{cpu:.0f}", f"{measured['peak_gb']:.2f}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    help_text = "plant faults in a copy of a folder; other flags go to the audit"
    faults = commands.add_parser("planted", help=help_text)
    faults.add_argument("folder", type=Path, help="an image folder")
    sizes = commands.add_parser("scale", help="time and memory, on synthetic images")
    sizes.add_argument(
        "--counts", type=int, nargs="+", default=[5000, 50_000], help="the numbers of images to try"
    )
    single = commands.add_parser("without-backbone", help="one measurement; `scale` calls this")
    single.add_argument("folder", type=Path, help="a folder of synthetic images")
    args, flags = parser.parse_known_args(argv)
    if flags and args.command != "planted":
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    if args.command == "without-backbone":
        without_backbone(args.folder)
        return
    print(machine())
    if args.command == "planted":
        planted(args.folder, flags)
    else:
        scale(args.counts)


if __name__ == "__main__":
    main()

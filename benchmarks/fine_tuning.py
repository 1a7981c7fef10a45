"""Compare imagenet_elastic's fine-tuning with a linear probe, timm and fastai, from equal weights.

python -m benchmarks.fine_tuning --data data
python -m benchmarks.fine_tuning --data data --sets cifar arrows --peers probe --epochs 5 --seeds 3
"""

from __future__ import annotations

import argparse
import json
import random
import shlex
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from .runner import ROOT, Result, example, machine, row, run, spread, table

PEER_EPOCHS = 10
Point = tuple[float, float]  # CPU seconds, top-1


def link(source: Path, target: Path, limit: int | None = None) -> None:
    """Symlink the first `limit` images of each class. Each name is prefixed with its split."""
    for folder in sorted(source.iterdir()):
        (target / folder.name).mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.iterdir())[:limit]:
            (target / folder.name / f"{source.name}-{path.name}").symlink_to(path.resolve())


def clothing(data: Path, folder: Path) -> int:
    """Validation and test images are scored together. Each set returns its image size, in px."""
    link(data / "clothing/train", folder / "train")
    link(data / "clothing/val", folder / "val")
    link(data / "clothing/test", folder / "val")
    return 112


def cifar(data: Path, folder: Path) -> int:
    link(data / "cifar10-2k/train", folder / "train", limit=100)
    link(data / "cifar10-2k/val", folder / "val")
    return 64


def arrows(_: Path, folder: Path) -> int:
    """Two classes that are each other's mirror image, which a flip would confuse."""
    draw = random.Random(0)
    for split, count in ("train", 60), ("val", 100):
        for name, way in ("left", -1), ("right", 1):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                paper = tuple(draw.randint(150, 255) for _ in range(3))
                ink = tuple(draw.randint(0, 110) for _ in range(3))
                x, y, half = draw.randint(40, 56), draw.randint(30, 66), draw.randint(18, 32)
                tip, neck = x + way * half, x + way * half // 3
                image = Image.new("RGB", (96, 96), paper)
                pen = ImageDraw.Draw(image)
                pen.line([(x - way * half, y), (neck, y)], ink, width=draw.randint(3, 8))
                pen.polygon([(tip, y), (neck, y - half // 2), (neck, y + half // 2)], ink)
                image.save(folder / split / name / f"{number}.png")
    return 64


SETS = {each.__name__: each for each in (clothing, cifar, arrows)}


def summarise(name: str, epochs: object, runs: list[Result]) -> Point:
    seconds, top1 = ([each[key] for each in runs] for key in ("cpu", "top1"))
    row(name, epochs, spread(top1, 1), f"{statistics.mean(seconds):.0f}")
    return statistics.mean(seconds), statistics.mean(top1)


def compare(args: argparse.Namespace, folder: Path, size: int) -> dict[str, list[Point]]:
    """Each run is a whole process, so its time includes importing, loading and validating."""
    table("Method", "Epochs", "Top-1 (%)", "CPU seconds")
    points: dict[str, list[Point]] = {"imagenet_elastic": []}
    for epochs in args.epochs:
        flags = [folder, "--weights", f"timm/{args.weights}", "--image-size", size]
        flags += ["--epochs", epochs, *shlex.split(args.flags), "--seed"]
        runs = [example("cpu", "imagenet_elastic", *flags, seed) for seed in range(args.seeds)]
        points["imagenet_elastic"].append(summarise("imagenet_elastic", epochs, runs))
    for peer in args.peers:
        flags = [peer, folder, "--weights", args.weights, "--image-size", size]
        measured = run(ROOT / "benchmarks" / "peers.py", *flags, "--epochs", PEER_EPOCHS)
        measured |= json.loads(measured["printed"].splitlines()[-1])
        points[peer] = [summarise(peer, "" if peer == "probe" else PEER_EPOCHS, [measured])]
    return points


def draw(points: dict[str, list[Point]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, runs in points.items():
        axes.plot(*zip(*runs), marker="o", label=name)
    axes.set(title=title, xlabel="CPU seconds, whole process", ylabel="top-1 (%)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
    print(f"\nwrote {path}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag = parser.add_argument
    peers = ["probe", "timm", "fastai"]
    flag("--data", type=Path, default="data", help="the data sets' folder; see docs/benchmarks.md")
    flag(
        "--sets",
        nargs="+",
        choices=SETS,
        default=["clothing"],
        help="the data sets to train on (default: clothing)",
    )
    flag(
        "--weights",
        default="resnet18.a1_in1k",
        help="timm's name for the pretrained weights (default: %(default)s)",
    )
    flag(
        "--epochs",
        type=int,
        nargs="*",
        default=[1, 2, 3, 5],
        help="train imagenet_elastic once for each of these lengths (default: 1 2 3 5)",
    )
    flag("--seeds", type=int, default=1, help="repeats of each of our runs (default: 1)")
    flag("--flags", default="", help="more flags for our runs, as --flags='--precision fp32'")
    flag(
        "--peers",
        nargs="*",
        choices=peers,
        default=peers,
        help="the other methods to compare with (default: all three)",
    )
    flag(
        "--figure",
        type=Path,
        default="fine_tuning.png",
        help="the image file for a plot of the first data set's results",
    )
    args = parser.parse_args(argv)
    print(machine())
    for name in args.sets:
        with tempfile.TemporaryDirectory() as folder:
            size = SETS[name](args.data, Path(folder))
            title = f"{name} at {size} px, from {args.weights}"
            print(f"\n{title}")
            points = compare(args, Path(folder), size)
        if name == args.sets[0]:
            draw(points, title, args.figure)


if __name__ == "__main__":
    main()

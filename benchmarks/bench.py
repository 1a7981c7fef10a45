"""Time each example and the baseline in turn, and print the tables of docs/benchmarks.md."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .fine_tuning import main as run_fine_tuning
from .runner import ROOT, example, machine, plain, row, run, spread, table

RECIPES = ["quick", "standard", "speedrun", "best"]
SEEDS = {"best": 1, "speedrun": 2}  # the short recipes get three


def cifar_resnet(args: argparse.Namespace) -> None:
    floor = run("-c", "import torch")["peak_gb"]
    baseline = plain(args.device, "cifar", args.data)
    table("Recipe", "Test top-1 (%)", "Seconds", "Time over baseline", "GB beyond `import torch`")
    row(
        "baseline",
        f"{baseline['top1']:.2f}",
        f"{baseline['wall']:.0f}",
        1,
        f"{baseline['peak_gb'] - floor:.1f}",
    )
    points = {"baseline": [(baseline["wall"], baseline["top1"])]}
    for recipe in args.recipes:
        flags = ["--data-dir", args.data, "--recipe", recipe, "--seed"]
        seeds = range(args.seeds or SEEDS.get(recipe, 3))
        runs = [example(args.device, "cifar_resnet", *flags, seed) for seed in seeds]
        top1 = spread([each["top1"] for each in runs])
        if "top1_tta" in runs[0]:
            top1 += f"; {spread([each['top1_tta'] for each in runs])} with TTA"
        seconds = [each["wall"] for each in runs]
        ratios = [each / baseline["wall"] for each in seconds]
        peak = max(each["peak_gb"] for each in runs) - floor
        row(f"`{recipe}`", top1, spread(seconds, 0), spread(ratios, 3), f"{peak:.1f}")
        points[recipe] = [(each["wall"], each["top1"]) for each in runs]
    if args.figure:
        draw(points, args.figure)


def draw(points: dict[str, list[tuple[float, float]]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, runs in points.items():
        axes.scatter(*zip(*runs), color="grey" if name == "baseline" else "C0")
        axes.annotate(name, runs[0], xytext=(0, 8), textcoords="offset points", ha="center")
    axes.set(title="CIFAR-10: one point for each run", ylabel="test top-1 (%)", ylim=(50, 100))
    axes.set(xlabel="seconds, whole process", xlim=(0, axes.get_xlim()[1] * 1.05))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def compare(name: str, pairs: Sequence[tuple[dict, dict]]) -> None:
    theirs, ours = ([each["images_per_second"] for each in side] for side in zip(*pairs))
    row(name, spread(theirs, 1), spread(ours, 1), spread([a / b for a, b in zip(ours, theirs)]))


def imagenet_elastic(args: argparse.Namespace) -> None:
    table("`--arch`", "Baseline, images/s", "Here, images/s", "Ratio")
    for arch in args.archs:
        baseline = ["imagenet", args.photos, "--arch", arch, "--steps", args.steps]
        flags = [args.photos, "--arch", arch, "--max-steps", args.steps + 2]
        pairs = [
            (plain(args.device, *baseline), example(args.device, "imagenet_elastic", *flags))
            for _ in range(args.repeats)
        ]
        compare(arch, pairs)


def lightning_resnet(args: argparse.Namespace) -> None:
    table("Model", "imagenet_elastic, images/s", "Here, images/s", "Ratio")
    both = ["--batch-size", 32, "--max-steps", args.steps + 2]
    flags = ["--data", "imagenet", "--imagenet-data-path", args.photos, *both]
    pairs = [
        (
            example(args.device, "imagenet_elastic", args.photos, *both),
            example(args.device, "lightning_resnet", *flags),
        )
        for _ in range(args.repeats)
    ]
    compare("resnet18", pairs)


def dino_linear(args: argparse.Namespace) -> None:
    data = args.data / "cifar10-2k"
    rate = plain(args.device, "probe", data, "--steps", args.steps)["images_per_second"]
    uncached = 100 * len(list(data.glob("train/*/*"))) / rate
    table(
        "Run of 100 epochs", "Seconds", "Speed-up", "Backbone, images/s", "Linear (%)", "k-NN (%)"
    )
    row("baseline, from its rate", f"{uncached:,.0f}", 1, f"{rate:.1f}", "", "")
    with tempfile.TemporaryDirectory() as cache:
        for name in ("cold cache", "warm cache"):
            each = example(args.device, "dino_linear", "--data_path", data, "--cache_dir", cache)
            extraction = each["extraction_images_per_second"]
            times = f"{each['wall']:.0f}", f"{uncached / each['wall']:,.0f}"
            scores = f"{each['top1']:.1f}", f"{each['knn_top1']:.1f}"
            row(name, *times, f"{extraction:.1f}" if extraction else "not run", *scores)


def caffe2_port(args: argparse.Namespace) -> None:
    table("Network and its baseline", "Baseline, images/s", "Here, images/s", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "train")
        run(ROOT / "caffe2_port" / "make_db.py", args.photos / "train", database)
        flags = ["--train_data", database, "--lr", 0.001, "--max-steps", args.steps + 2]
        baseline = ["imagenet", args.photos, "--arch", "resnet50", "--steps", args.steps]
        pairs = [
            (plain(args.device, *baseline), example(args.device, "caffe2_port", *flags))
            for _ in range(args.repeats)
        ]
        compare("ResNet-50, against plain PyTorch", pairs)


def loader(args: argparse.Namespace) -> None:
    """Decoding is the CPU's work, whatever --device says."""
    from .loader import decoding, hashing  # imported late: PyTorch would inflate the memory figures

    decoding(args.data / "imagenet-100")
    hashing(args.data / "imagenet-100")


def fine_tuning(args: argparse.Namespace) -> None:
    """This always runs on the CPU, because it compares CPU time."""
    figure = ["--figure", str(args.figure)] if args.figure else []
    run_fine_tuning(["--data", str(args.data), *figure])


def with_short_validation(photos: Path, folder: Path) -> Path:
    """The same training images, with one to validate on. Throughput leaves validation out."""
    (folder / "train").symlink_to(photos / "train")
    for photo in sorted(photos.glob("val/*/*"))[:1]:
        link = folder / photo.relative_to(photos)
        link.parent.mkdir(parents=True)
        link.symlink_to(photo)
    return folder


EXAMPLES = (cifar_resnet, imagenet_elastic, lightning_resnet, dino_linear, caffe2_port)
JOBS = {job.__name__: job for job in (*EXAMPLES, loader, fine_tuning)}
# The folder under --data that a job reads, where that is not imagenette.
NEEDS = {
    "cifar_resnet": "cifar-10-batches-bin",
    "dino_linear": "cifar10-2k",
    "loader": "imagenet-100",
    "fine_tuning": "clothing",
}
ARCHS = ["resnet18", "resnet50", "shufflenet_v2_x1_0", "mobilenet_v3_large", "vit_b_32"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag = parser.add_argument
    flag(
        "examples",
        nargs="*",
        metavar="EXAMPLE",
        help="examples' names, loader or fine_tuning (default: all but fine_tuning)",
    )
    flag("--data", type=Path, default="data", help="the data sets' folder; see docs/benchmarks.md")
    flag(
        "--device",
        choices=["cpu", "cuda", "mps"],
        default="cpu",
        help="the device for both the baseline and the example",
    )
    flag("--recipes", nargs="+", default=RECIPES, help="cifar_resnet's recipes to time")
    flag("--seeds", type=int, help="runs of each recipe (default: 3, and fewer of the long ones)")
    flag("--figure", type=Path, help="the image file for a plot of accuracy against time")
    flag("--archs", nargs="+", default=ARCHS, help="imagenet_elastic's architectures to time")
    flag("--steps", type=int, help="timed steps of a throughput run (default: 10; 60 on a GPU)")
    flag("--repeats", type=int, default=3, help="pairs of throughput runs (default: 3)")
    args = parser.parse_args(argv)
    args.steps = args.steps or (10 if args.device == "cpu" else 60)
    args.data = args.data.expanduser().resolve()
    names = args.examples or [name for name in JOBS if name != "fine_tuning"]  # that needs fastai
    for name in names:
        if name not in JOBS:
            parser.error(f"{name} is not one of {', '.join(JOBS)}")
        if not (path := args.data / NEEDS.get(name, "imagenette")).is_dir():
            parser.error(f"{name} needs {path}; docs/benchmarks.md says how to make it")
    print(machine(args.device))
    with tempfile.TemporaryDirectory() as folder:
        args.photos = with_short_validation(args.data / "imagenette", Path(folder))
        for name in names:
            print(f"\n## {name}")
            JOBS[name](args)


if __name__ == "__main__":
    main()

"""Let a linear probe label new images, and fine-tune a small model on its confident answers.

python -m benchmarks.second_round --data data
python -m benchmarks.second_round --data data --seeds 3 --true-labels
"""

from __future__ import annotations

import argparse
import csv
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .fine_tuning import link
from .runner import example, machine, row, run, spread, table

LABELLED = 20  # images of each class
COMMAND = ("-m", "vision_recipes.cli")
FINE_TUNING = ("--weights", "timm/resnet18.a1_in1k", "--image-size", 64)
FEW_EPOCHS, EPOCHS = 10, 5  # on the labelled images alone, and on more


def lay_out(cifar: Path, work: Path) -> dict[str, str]:
    """Make first/, a small labelled set, and pile/, unlabelled. Return the pile's true labels."""
    link(cifar / "train", work / "first/train", limit=LABELLED)
    link(cifar / "val", work / "first/val")
    (work / "pile").mkdir()
    truth: dict[str, str] = {}
    for folder in sorted((cifar / "train").iterdir()):
        for path in sorted(folder.iterdir())[LABELLED:]:
            name = f"{len(truth):04}{path.suffix}"
            (work / "pile" / name).symlink_to(path.resolve())
            truth[name] = folder.name
    return truth


def label_pile(work: Path) -> float:
    """Write the probe's answers to pile.csv. Return its top-1 on the validation images."""
    flags = ["--data", work / "first", "--image-size", 112, "--cache-dir", work / "cache"]
    run(*COMMAND, "dino_linear", *flags, "--output", work / "probe")
    answers = run(*COMMAND, "predict", work / "probe", work / "pile", "--format", "csv")
    (work / "pile.csv").write_text(answers["printed"], encoding="utf-8")
    return json.loads((work / "probe/result.json").read_text())["top1"]


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def describe_added(work: Path, truth: dict[str, str]) -> str:
    manifest = read_table(work / "second/manifest.csv")
    added = [each for each in manifest if each["labelled_by"] == "model" and each["destination"]]
    sources = {each["source"] for each in added}
    answers = [each for each in read_table(work / "pile.csv") if each["path"] in sources]
    right = statistics.mean(x["prediction"] == truth[Path(x["path"]).name] for x in answers)
    confidence = statistics.mean(float(each["confidence"]) for each in answers)
    return (
        f"Those, and {len(added):,} of the other {len(truth):,}, model-labelled: "
        f"{right:.1%} are right, at a mean confidence of {confidence:.1%}"
    )


def fine_tune(name: str, data: Path, epochs: int, seeds: int) -> None:
    flags = [data, *FINE_TUNING, "--epochs", epochs, "--seed"]
    runs = [example("cpu", "imagenet_elastic", *flags, seed) for seed in range(seeds)]
    row(name, epochs, spread([each["top1"] for each in runs], 1))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag = parser.add_argument
    flag("--data", type=Path, default="data", help="the data sets' folder; see docs/benchmarks.md")
    flag("--seeds", type=int, default=1, help="repeats of each fine-tuning run (default: 1)")
    flag("--true-labels", action="store_true", help="also train on all the true labels")
    args = parser.parse_args(argv)
    cifar = args.data / "cifar10-2k"
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        truth = lay_out(cifar, work)
        print(f"\nThe probe scores {label_pile(work):.1f}%.")
        run(*COMMAND, "revise", work / "first", work / "second", "--add", work / "pile.csv")
        table("Training images", "Epochs", "Top-1 (%)")
        fine_tune(f"{LABELLED} a class, with true labels", work / "first", FEW_EPOCHS, args.seeds)
        fine_tune(describe_added(work, truth), work / "second", EPOCHS, args.seeds)
        if args.true_labels:
            fine_tune("All, with true labels", cifar, EPOCHS, args.seeds)


if __name__ == "__main__":
    main()

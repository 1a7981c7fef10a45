"""dino_linear on few, uneven images: its choice of learning rate, and --balance-classes.

  python -m benchmarks.small_data IMAGENETTE_DIR --image-size 112

Each draw trains on 120 images of one class and 8 of another, and is scored on all validation
images of the two. Other flags go to dino_linear's train.py.
"""

from __future__ import annotations

import runpy
import sys
import tempfile
from collections.abc import Sequence
from statistics import mean
from unittest.mock import patch

import numpy as np
import torch

from .runner import ROOT, row, table

sys.path.insert(0, str(ROOT / "dino_linear"))
import dino_head
from dino_features import FeatureSet
from scorecard import Scorecard

COUNTS, DRAWS, STEPS = (120, 8), range(300, 340), 100
CPU = torch.device("cpu")


def extract(flags: Sequence[str]) -> tuple[FeatureSet, FeatureSet]:
    script = runpy.run_path(str(ROOT / "dino_linear" / "train.py"))
    with tempfile.TemporaryDirectory() as output:
        args = script["parse_args"](["--num_workers=0", "--output", output, "--data_path", *flags])
        args.precision = script["choose_precision"](args.precision, CPU)
        with script["Run"](args, script["open_safely"], 0, 1) as run:
            extractor = script["prepare"](run, CPU)
            return extractor.features(run, run.train), extractor.features(run, run.val)


def subset(whole: FeatureSet, members: Sequence[np.ndarray]) -> FeatureSet:
    """These images, labelled by the place of their list."""
    features, _, _ = whole.take(torch.from_numpy(np.concatenate(members)))
    labels = torch.cat([torch.full([len(each)], label) for label, each in enumerate(members)])
    return FeatureSet(features, labels, CPU)


def probe(train: FeatureSet, val: FeatureSet, folds: int, balanced: bool) -> Scorecard:
    """train.py's default run, in which each epoch is one step."""
    features, labels = next(train.chunks())
    held = dino_head.deal_folds(labels, 0, folds)
    heads = dino_head.Heads(dino_head.RATES, dino_head.new_head(features.shape[1], 2, 0), folds)
    per_image = dino_head.balanced_weights(labels) if balanced else torch.ones(len(labels))
    weights = heads.loss_weights(held) * per_image[:, None] / len(labels)
    optimizer = torch.optim.SGD(heads.parameters(), momentum=dino_head.MOMENTUM)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = dino_head.rate_factor(step, STEPS, 256)
        optimizer.zero_grad()
        heads.losses(heads(features), labels).backward(weights)
        optimizer.step()
    with patch.object(dino_head, "DOUBT", dino_head.DOUBT if folds > 1 else 0):
        best = dino_head.best_rate(heads.judge(train, held, balanced))
    return dino_head.score(heads.head(best), val, ["common", "rare"]).scorecard()


def main(flags: Sequence[str]) -> None:
    train, val = extract(flags)
    table("Choice of learning rate", "Validation loss, mean", "Worst", "Balanced accuracy (%)")
    for name, folds, balanced in [
        ("Plain loss on a held-out tenth", 1, False),
        ("Cross-validated and smoothed (the default)", dino_head.FOLDS, False),
        ("The same, with `--balance-classes`", dino_head.FOLDS, True),
    ]:
        cards = []
        for seed in DRAWS:
            random = np.random.default_rng(seed)
            classes = random.permutation(train.labels.unique().numpy())[:2]
            pools = [np.flatnonzero(train.labels == label) for label in classes]
            drawn = [random.permutation(pool)[:count] for pool, count in zip(pools, COUNTS)]
            scored = [np.flatnonzero(val.labels == label) for label in classes]
            cards.append(probe(subset(train, drawn), subset(val, scored), folds, balanced))
        losses = [card.scores.loss for card in cards]
        accuracy = mean(card.balanced_top1() or 0 for card in cards)
        row(name, f"{mean(losses):.2f}", f"{max(losses):.2f}", f"{accuracy:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])

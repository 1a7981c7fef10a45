"""dino_linear on few, uneven images: its choice of learning rate, and its balancing of classes.

  python -m benchmarks.small_data IMAGENETTE_DIR --image-size 112

Each draw trains on 120 images of one class and 8 of another, and is scored on all validation
images of the two. Then one image is added, to see whether that changes the learning rate.
Other flags are those of dino_linear's train.py.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from statistics import mean
from typing import Any

import numpy as np
import torch

from tools.isolation import example_module

from .runner import row, table

script, start, search = (
    example_module("dino_linear", name) for name in ("train", "start", "search")
)
RECIPE = search.Recipe(script.create_optimizer, script.compute_losses, script.learning_rate)
COUNTS, DRAWS = (120, 8), range(300, 340)


def extract(flags: Sequence[str]) -> tuple[Any, Any, Any]:
    """The Config, and the features of both splits."""
    args = start.new_config(script.parse_args(["--data", *flags]), own=None)
    device = torch.device("cpu")
    args, backbone = start.load_backbone(start.fit_to_machine(args, device), own=None, saved=None)
    extractor = script.Extractor(backbone, args.preprocessing.crop, args, device)
    train, val, _ = script.read_folder(args.data_path, args)
    return args, extractor.features(train), extractor.features(val)


def subset(whole: Any, members: Sequence[np.ndarray]) -> Any:
    """These images of a FeatureSet, labelled by the place of their list."""
    indices = torch.from_numpy(np.concatenate(members))
    labels = torch.cat([torch.full([len(each)], label) for label, each in enumerate(members)])
    places, digests = whole.places[indices], whole.digests[indices]
    return replace(whole, places=places, labels=labels, digests=digests)


def choose(train: Any, args: Any) -> float:
    with redirect_stdout(io.StringIO()):
        return search.choose_learning_rate(train, search.DINO_RATES, RECIPE, args)


def probe(train: Any, val: Any, args: Any) -> Any:
    """The Scorecard of train.py's run, in which each epoch is one step."""
    features, labels, _ = next(train.chunks())
    weights = script.image_weights(labels, args.balance_classes)
    head = start.first_head(args, features.shape[1])
    optimizer = script.create_optimizer(head)
    for step in range(args.epochs):
        optimizer.param_groups[0]["lr"] = script.learning_rate(args, step, 1)
        optimizer.zero_grad()
        (weights * script.compute_losses(head(features), labels)).mean().backward()
        optimizer.step()
    return script.validate(head, val, ["common", "rare"])


def main(flags: Sequence[str]) -> None:
    config, train, val = extract(flags)
    scores = "Validation loss, mean", "Worst", "Balanced accuracy (%)"
    table("Classes", *scores, "Choices that one more image changed")
    for name, balanced in ("Balanced (the default)", True), ("`--no-balance-classes`", False):
        args, cards, changed = replace(config, num_labels=2, balance_classes=balanced), [], 0
        for seed in DRAWS:
            random = np.random.default_rng(seed)
            classes = random.permutation(train.labels.unique().numpy())[:2]
            common, rare = (random.permutation(np.flatnonzero(train.labels == c)) for c in classes)
            drawn = subset(train, [common[: COUNTS[0]], rare[: COUNTS[1]]])
            grown = subset(train, [common[: COUNTS[0] + 1], rare[: COUNTS[1]]])
            scored = subset(val, [np.flatnonzero(val.labels == label) for label in classes])
            rate = choose(drawn, args)
            changed += rate != choose(grown, args)
            cards.append(probe(drawn, scored, replace(args, lr=rate)))
        losses = [card.scores.loss for card in cards]
        accuracy = mean(card.balanced_top1() for card in cards)
        figures = f"{mean(losses):.2f}", f"{max(losses):.2f}", f"{accuracy:.1f}"
        row(name, *figures, f"{changed} of {len(DRAWS)}")


if __name__ == "__main__":
    main(sys.argv[1:])

"""What an audit finds, from a folder's features, and in the order in which it is shown."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .duplicates import Duplicates, find_duplicates
from .labels import doubt_labels
from .listing import Entry
from .neighbours import embed, typicality
from .pixels import Miniatures


class Doubt(NamedTuple):
    image: Entry
    suggested: str
    score: float
    group: int  # which its copies share


class Pair(NamedTuple):
    image: Entry
    other: Entry
    similarity: float


def crosses_splits(images: Sequence[Entry]) -> bool:
    return len({image.split for image in images}) > 1


def crosses_classes(images: Sequence[Entry]) -> bool:
    return len({image.label for image in images} - {""}) > 1


def harm(images: Sequence[Entry]) -> tuple[bool, bool]:
    """Copies in two splits flatter the score, and copies in two classes contradict each other."""
    return crosses_splits(images), crosses_classes(images)


def rank_pairs(images: Sequence[Entry], copies: Duplicates) -> list[Pair]:
    pairs = [
        Pair(images[first], images[second], similarity)
        for (first, second), similarity in zip(copies.pairs.tolist(), copies.similarities.tolist())
    ]
    return sorted(pairs, key=lambda pair: (harm(pair[:2]), pair.similarity), reverse=True)


def rank_groups(images: Sequence[Entry], copies: Duplicates) -> list[list[Entry]]:
    members = defaultdict(list)
    for image, group in zip(images, copies.groups):
        members[group].append(image)
    groups = [group for group in members.values() if len(group) > 1]
    return sorted(groups, key=lambda group: (harm(group), len(group)), reverse=True)


def rank_labels(
    images: Sequence[Entry], classes: Sequence[str], points: np.ndarray, groups: np.ndarray
) -> list[Doubt]:
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers.get(image.label, -1) for image in images])
    doubts = [
        Doubt(image, classes[suggested] if suggested >= 0 else image.label, score, group)
        for image, suggested, score, group in zip(
            images, *doubt_labels(points, labels, groups), groups
        )
    ]
    return sorted(doubts, key=lambda doubt: doubt.score, reverse=True)


class Findings:
    def __init__(self, root: Path, images: Sequence[Entry], features: np.ndarray) -> None:
        self.root, self.images = root, images
        self.counts = Counter((image.label, image.split) for image in images)
        self.splits = list(dict.fromkeys(image.split for image in images))
        self.classes = sorted({image.label for image in images} - {""})
        points = embed(features)
        copies = find_duplicates(points, Miniatures([root / image.name for image in images]))
        self.pairs, self.groups = rank_pairs(images, copies), rank_groups(images, copies)
        self.doubts = rank_labels(images, self.classes, points, copies.groups)
        self.oddest_first = [images[index] for index in np.argsort(typicality(points))]

    @property
    def disputed(self) -> list[Doubt]:
        """The labelled images for which another class is likelier."""
        return [each for each in self.doubts if each.image.label not in ("", each.suggested)]

    def leaked(self) -> Counter[str]:
        """For each split but the first, its images that have a copy in an earlier split."""
        return Counter(
            image.split for group in self.groups for image in group if image.split != group[0].split
        )

"""Compute an audit's findings from the images' features, and rank them with the worst first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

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
    group: int  # the same for all copies of one image


class Pair(NamedTuple):
    image: Entry
    other: Entry
    similarity: float
    kind: Literal["copy", "alike"]


class Group(NamedTuple):
    images: list[Entry]  # copies of one image, in the order train, val, test
    similarities: list[float]  # of the pairs that link them


def crosses_splits(images: Sequence[Entry]) -> bool:
    return len({image.split for image in images} - {""}) > 1


def crosses_classes(images: Sequence[Entry]) -> bool:
    return len({image.label for image in images} - {""}) > 1


def harm(images: Sequence[Entry]) -> tuple[bool, bool]:
    """A sort key: copies across splits inflate the score, and those across classes conflict."""
    return crosses_splits(images), crosses_classes(images)


def rank_pairs(images: Sequence[Entry], found: Duplicates) -> list[Pair]:
    pairs = [
        Pair(images[first], images[second], similarity, "copy" if is_copy else "alike")
        for (first, second), similarity, is_copy in zip(
            found.pairs.tolist(), found.similarities.tolist(), found.is_copy
        )
    ]
    return sorted(pairs, key=lambda pair: (harm(pair[:2]), pair.similarity), reverse=True)


def rank_groups(images: Sequence[Entry], found: Duplicates) -> list[Group]:
    groups: dict[int, Group] = defaultdict(lambda: Group([], []))
    for image, number in zip(images, found.groups):
        groups[number].images.append(image)
    for first, similarity in zip(found.pairs[found.is_copy, 0], found.similarities[found.is_copy]):
        groups[found.groups[first]].similarities.append(float(similarity))
    chains = [group for group in groups.values() if len(group.images) > 1]
    return sorted(chains, key=lambda group: (harm(group.images), len(group.images)), reverse=True)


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
        found = find_duplicates(points, Miniatures([root / image.name for image in images]))
        pairs = rank_pairs(images, found)
        self.copies = [pair for pair in pairs if pair.kind == "copy"]
        self.alike = [pair for pair in pairs if pair.kind == "alike"]
        self.groups = rank_groups(images, found)
        self.doubts = rank_labels(images, self.classes, points, found.groups)
        self.oddest_first = [images[index] for index in np.argsort(typicality(points))]

    @property
    def disputed(self) -> list[Doubt]:
        """The labelled images for which another class is likelier."""
        return [each for each in self.doubts if each.image.label not in ("", each.suggested)]

    def leaked(self) -> Counter[str]:
        """Count, by split, the images that have a copy in an earlier split."""
        return Counter(
            image.split
            for (first, *others), _ in self.groups
            for image in others
            if crosses_splits([first, image])
        )

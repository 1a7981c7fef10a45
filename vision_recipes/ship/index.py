"""A run's index: features of its training images, by which a stray image is told from its own kind.

An image is familiar if its cosine similarity to the nearest training image reaches a threshold.
"""

from __future__ import annotations

import hashlib
import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from vision_recipes.output import write_whole

from .runs import peek

T = TypeVar("T")

FORMAT_VERSION = 1
CONVOLUTIONS = 5  # at most, whose inputs are among the features
NEAREST = 3  # training images that a prediction names


class Neighbour(NamedTuple):
    path: str
    label: str
    similarity: float


@dataclass(frozen=True)
class Index:
    rows: np.ndarray  # int8 (images, width); only each row's direction counts
    paths: np.ndarray
    labels: np.ndarray
    threshold: float
    weights_digest: str
    drawn_features: np.ndarray  # of images.drawn_image, to notice other preprocessing

    @cached_property
    def directions(self) -> np.ndarray:
        return unit_length(self.rows)

    def nearest(self, features: np.ndarray) -> list[list[Neighbour]]:
        """For each row of `features`, the most similar training images, the nearest first."""
        found = []
        for similarities in unit_length(features) @ self.directions.T:
            best = np.argpartition(-similarities, min(NEAREST, len(similarities)) - 1)[:NEAREST]
            found.append(
                [
                    Neighbour(str(self.paths[i]), str(self.labels[i]), float(similarities[i]))
                    for i in best[np.argsort(-similarities[best])]
                ]
            )
        return found

    def fits(self, drawn_features: np.ndarray) -> bool:
        """Whether a model with these features prepares images as the index's did."""
        if drawn_features.shape != self.drawn_features.shape:
            return False
        error = np.linalg.norm(drawn_features - self.drawn_features)
        return bool(error <= 0.01 * np.linalg.norm(self.drawn_features))  # a GPU rounds otherwise


def feature_layers(layers: Sequence[T]) -> list[T]:
    """Of a network's convolutions and then its head, those whose inputs make up the features.

    The head's input has been trained to keep only what tells the classes apart. So a few
    convolutions of the later half add what else an image holds. A transformer has none there.
    """
    *convolutions, head = layers
    later = convolutions[(len(convolutions) + 1) // 2 :]
    step = max(1, math.ceil(len(later) / CONVOLUTIONS))
    return [*later[::step], head]


def unit_length(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def as_rows(features: np.ndarray) -> np.ndarray:
    """A quarter of float32's size, which matters inside an export."""
    largest = np.maximum(np.abs(features).max(axis=1, keepdims=True), 1e-12)
    return np.round(127 * features / largest).astype(np.int8)


def index_path(checkpoint: Path) -> Path:
    """Each checkpoint of a run folder has its own, as checkpoint.index.npz."""
    return checkpoint.with_name(f"{checkpoint.name.partition('.')[0]}.index.npz")


def weights_digest(checkpoint: Path) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(peek(checkpoint).get("state_dict", {}).items()):
        digest.update(name.encode() + tensor.detach().float().numpy().tobytes())
    return digest.hexdigest()


def write_index(index: Index, checkpoint: Path) -> None:
    content = io.BytesIO()
    arrays = {field.name: getattr(index, field.name) for field in fields(Index)}
    np.savez_compressed(content, format_version=FORMAT_VERSION, **arrays)
    write_whole(index_path(checkpoint), content.getvalue())


def read_index(checkpoint: Path) -> Index | None:
    """The checkpoint's index, if it has one. One that was made with other weights is refused."""
    path = index_path(checkpoint)
    if not path.exists():
        return None
    remedy = "run `vision-recipes index` again, or delete that file"
    try:
        with np.load(path, allow_pickle=False) as file:
            stored = {name: each.item() if each.ndim == 0 else each for name, each in file.items()}
        version = stored.pop("format_version")
        index = Index(**stored) if version <= FORMAT_VERSION else None
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged; {remedy}") from error
    if index is None:
        raise ValueError(f"{path} has format {version}, from a newer release")
    if index.weights_digest != weights_digest(checkpoint):
        raise ValueError(f"{path} is an index of other weights than {checkpoint}; {remedy}")
    return index

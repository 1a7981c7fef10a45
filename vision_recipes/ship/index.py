"""A run's index: the features of its training images, used to detect images unlike them.

A classifier answers with one of its classes whatever it is shown. With an index, it can also say
whether an image is "familiar": whether the cosine similarity between the image's features and the
nearest training image's reaches a threshold. This catches strays, such as a shoe among photographs
of waste. It seldom catches a new class that looks like the known ones.

The features are the input of the head, joined with the inputs of up to five convolutions from the
later half of the network. A convolution's input is averaged over height and width, and each part is
scaled to length 1. indexing.py chooses the images and the threshold.

The index is a NumPy .npz file next to its checkpoint, with `format_version` and one array for each
field of `Index`.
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
CONVOLUTIONS = 5  # the most convolutions whose inputs become part of the features
NEAREST = 3  # how many of the nearest training images a prediction lists


class Neighbour(NamedTuple):
    path: str
    label: str
    similarity: float


@dataclass(frozen=True)
class Index:
    rows: np.ndarray  # the features, int8 (images, width); only a row's direction matters
    paths: np.ndarray  # of the training images, one for each row
    labels: np.ndarray  # their class names
    threshold: float  # the lowest cosine similarity that counts as familiar
    weights_digest: str  # to refuse the index once the weights have changed
    drawn_features: np.ndarray  # of the synthetic test image, to detect a change of preprocessing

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
        """Whether a model gives the synthetic test image the same features as when indexed."""
        if drawn_features.shape != self.drawn_features.shape:
            return False
        error = np.linalg.norm(drawn_features - self.drawn_features)
        return bool(error <= 0.01 * np.linalg.norm(self.drawn_features))  # allow for rounding


def feature_layers(layers: Sequence[T]) -> list[T]:
    """Given a network's convolutions and then its head, choose those that supply features.

    Training has taught the head's input to keep only what tells the classes apart. For a fine-tuned
    ResNet-18, it alone lets a third of the strays through. A few evenly spaced convolutions from
    the later half add the rest of the image's content. A transformer has none there.
    """
    *convolutions, head = layers
    later = convolutions[(len(convolutions) + 1) // 2 :]
    step = max(1, math.ceil(len(later) / CONVOLUTIONS))
    return [*later[::step], head]


def unit_length(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def as_rows(features: np.ndarray) -> np.ndarray:
    """Scale each row to int8. That takes a quarter of the space, which matters in an export."""
    largest = np.maximum(np.abs(features).max(axis=1, keepdims=True), 1e-12)
    return np.round(127 * features / largest).astype(np.int8)


def index_path(checkpoint: Path) -> Path:
    """Each checkpoint has its own index: for checkpoint.pth, it is checkpoint.index.npz."""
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
        raise ValueError(
            f"{path} has format {version}, from a newer release; upgrade vision-recipes"
        )
    if index.weights_digest != weights_digest(checkpoint):
        raise ValueError(
            f"{path} was built from other weights than those in {checkpoint}; {remedy}"
        )
    return index

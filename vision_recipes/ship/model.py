"""The `Model` that `vision_recipes.load` returns: one interface for PyTorch and ONNX models."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vision_recipes.images import MAX_ASPECT, check_bit_depth, load_image, to_rgb

from .index import Index, Neighbour


@dataclass
class Prediction:
    classes: list[str]  # the likeliest first
    probabilities: list[float]
    # These need an index. An export of an indexed run gives `familiar`, but not `nearest`.
    familiar: bool | None = None
    nearest: list[Neighbour] | None = None


class Outputs(NamedTuple):
    probabilities: np.ndarray  # (N, classes)
    features: np.ndarray | None = None  # (N, width), if they were asked for
    familiar: np.ndarray | None = None  # (N,), of an export that has this output


@dataclass(frozen=True)
class Model:
    classes: list[str] = field(repr=False)
    # From an upright RGB image to the model's input, as in validation.
    transform: Callable[[Image.Image], np.ndarray] = field(repr=False)
    # Takes a batch of N such inputs, and optionally `with_features=True`.
    forward: Callable[..., Outputs] = field(repr=False)
    index: Index | None = field(default=None, repr=False)
    # From an upright RGB image and a class's number to a heat map. An export has none.
    evidence: Callable[[Image.Image, int], np.ndarray] | None = field(default=None, repr=False)

    def predict(
        self, images: Any, top: int | None = None, batch_size: int = 32
    ) -> list[Prediction]:
        """A prediction for each image, with all classes or the `top` likeliest.

        An image is a path, a PIL image, an RGB array, a file's bytes, or an open binary file.
        """
        if top is not None and top < 1:
            raise ValueError("top must be at least 1")
        batches = self.batches(images, batch_size)
        return [each for pixels in batches for each in self.predict_pixels(pixels, top)]

    def embed(self, images: Any, batch_size: int = 32) -> np.ndarray:
        """The features (N, width) of the images, as an index stores and compares them."""
        parts = [self.embed_pixels(pixels) for pixels in self.batches(images, batch_size)]
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)

    def heat_map(self, image: Any, class_name: str | None = None) -> np.ndarray:
        """Where the evidence lies, from 0 to 1, as (height, width) of the upright image.

        It is the evidence for the model's answer, unless `class_name` names another class.
        """
        if self.evidence is None:
            raise ValueError("an export gives no heat map; load the run that it came from")
        image = upright_rgb(image)
        if class_name is None:
            class_name = self.predict(image, top=1)[0].classes[0]
        if class_name not in self.classes:
            raise ValueError(f"the model has no class {class_name!r}")
        return self.evidence(image, self.classes.index(class_name))

    def batches(self, images: Any, batch_size: int) -> Iterator[np.ndarray]:
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        waiting = iter([images] if is_one_image(images) else images)
        while batch := list(islice(waiting, batch_size)):
            check_bit_depth([Path(each) for each in batch if isinstance(each, str | os.PathLike)])
            yield np.stack([self.pixels(each) for each in batch])

    def pixels(self, image: Any) -> np.ndarray:
        """The model's input for this image, preprocessed as in validation."""
        return self.transform(upright_rgb(image))

    def predict_pixels(self, pixels: np.ndarray, top: int | None) -> list[Prediction]:
        outputs, predictions = self.forward(pixels, with_features=bool(self.index)), []
        for probabilities in outputs.probabilities:
            if not np.isfinite(probabilities).all():
                raise ValueError("the model's probabilities are not finite: its weights diverged")
            order = np.argsort(-probabilities, kind="stable")[:top]
            names = [self.classes[label] for label in order]
            predictions.append(Prediction(names, probabilities[order].tolist()))
        if outputs.familiar is not None:
            for prediction, familiar in zip(predictions, outputs.familiar.tolist()):
                prediction.familiar = familiar
        if self.index and outputs.features is not None:
            for prediction, nearest in zip(predictions, self.index.nearest(outputs.features)):
                prediction.familiar = nearest[0].similarity >= self.index.threshold
                prediction.nearest = nearest
        return predictions

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray(self.forward(pixels, with_features=True).features)


def is_one_image(images: Any) -> bool:
    """Whether this is a single image. Strings, bytes, files and arrays are iterable too."""
    if isinstance(images, np.ndarray):
        return images.ndim < 4 and images.dtype.kind not in "OU"  # strings would be paths
    is_file = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    return is_file or not isinstance(images, Iterable)


class FileInMemory(io.BytesIO):
    """An image's bytes, usable in place of a path. `__str__` names it in error messages."""

    suffix = ""

    def __str__(self) -> str:
        return "the image's bytes"


def upright_rgb(image: Any) -> Image.Image:
    """Any kind of image that `predict` takes, as training would have decoded it."""
    if isinstance(image, str | os.PathLike):
        Path(image).open("rb").close()  # a missing file must raise OSError, not count as damaged
        return load_image(Path(image))
    if hasattr(image, "read"):
        image = image.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return load_image(FileInMemory(image))
    if isinstance(image, np.ndarray):
        image = from_array(image)
    if not isinstance(image, Image.Image):
        raise ValueError(
            "an image must be a path, a PIL image, a NumPy array, bytes or a file that is open "
            f"in binary mode, not {type(image).__name__}"
        )
    if not 0 < max(image.size) <= MAX_ASPECT * min(image.size):
        raise ValueError(
            f"an image of size {image.size} is empty, or its aspect ratio is over {MAX_ASPECT} to 1"
        )
    try:
        return to_rgb(image.copy())  # copied, since to_rgb rotates in place
    except OSError as error:  # Pillow decodes lazily, so damage shows only here
        raise ValueError(f"cannot read the PIL image: {error}") from error


def from_array(array: np.ndarray) -> Image.Image:
    """Floats are refused, since they may run to 1 or to 255, or be normalised already."""
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            "an array must be uint8 of shape (height, width) or (height, width, channels), "
            f"in RGB order; this one is {array.dtype} of shape {array.shape}"
        )
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)

"""From an image to a model's input. Transforms give uint8; `normalise` follows, on the device."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as vision

from .decoding import load_crop

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MIN_AREA = 0.08  # a training crop's least part of the image
CROP_ASPECT = 4 / 3  # the most that one of its sides exceeds the other by
MAX_ASPECT = 20  # a longer strip is never resized whole: 20,000 x 1 pixels would become 5 GB


class Preprocessing(NamedTuple):
    """How a model's images are prepared. It travels with the weights."""

    image_size: int
    resize: int | None  # the short side before the centre crop; None squashes the whole image
    interpolation: str = "bilinear"
    mean: Sequence[float] = IMAGENET_MEAN  # of red, green and blue, on the scale from 0 to 1
    std: Sequence[float] = IMAGENET_STD

    @classmethod
    def default(cls, image_size: int, interpolation: str = "bilinear") -> Preprocessing:
        """ImageNet's convention: the crop is 7/8 of the short side, as 224 is of 256."""
        return cls(image_size, round(image_size * 8 / 7), interpolation)

    @classmethod
    def from_timm(cls, config: Mapping[str, Any]) -> Preprocessing:
        """What timm's validation transform does for this `pretrained_cfg`, with timm's defaults."""
        size = config.get("input_size", [224])[-1]
        resize = math.floor(size / (config.get("crop_pct") or 0.875))
        mode = config.get("crop_mode", "center")
        whole_image = mode != "center"
        if mode == "border" or (whole_image and resize != size):
            print(f"note: timm's crop mode {mode} becomes a plain resize, so scores may differ")
        colours = {key: tuple(config[key]) for key in ("mean", "std") if key in config}
        interpolation = config.get("interpolation", "bicubic")
        return cls(size, None if whole_image else resize, interpolation, **colours)

    def with_size(self, image_size: int) -> Preprocessing:
        """The same view of the image, at another resolution."""
        if self.resize is None:
            resize = None
        elif self.resize == self.default(self.image_size).resize:  # 7/8 exactly, not as rounded
            resize = self.default(image_size).resize
        else:
            resize = round(image_size * self.resize / self.image_size)
        return self._replace(image_size=image_size, resize=resize)

    def train_transform(self, *more: Callable) -> TrainTransform:
        mode = "bicubic" if self.interpolation == "bicubic" else "bilinear"  # all that uint8 has
        return TrainTransform(self.image_size, more, mode)

    def val_transform(self) -> ValTransform:
        return ValTransform(self.image_size, self.resize, self.interpolation)

    def normalise(self, images: Tensor) -> Tensor:
        return normalise(images, self.mean, self.std)

    def __str__(self) -> str:
        if self.resize is None:
            view = f"whole image resized to {self.image_size} x {self.image_size}"
        else:
            view = f"resize to {self.resize}, centre crop {self.image_size}"
        mean = " ".join(f"{value:.4g}" for value in self.mean)
        std = " ".join(f"{value:.4g}" for value in self.std)
        return f"{view}, {self.interpolation}, mean {mean}, std {std}"


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """(left, top, right, bottom), distributed as in RandomResizedCrop, whose own draw is slow."""
    draw = random.Random(int(torch.randint(2**62, ())))  # so that torch's seed decides
    for _ in range(10):
        area = width * height * draw.uniform(MIN_AREA, 1)
        aspect = CROP_ASPECT ** draw.uniform(-1, 1)
        columns, rows = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < columns <= width and 0 < rows <= height:
            left, top = draw.randint(0, width - columns), draw.randint(0, height - rows)
            break
    else:  # none fitted: take as much of the centre as the aspect ratio allows
        columns = min(width, round(height * CROP_ASPECT))
        rows = min(height, round(width * CROP_ASPECT))
        left, top = (width - columns) // 2, (height - rows) // 2
    return left, top, left + columns, top + rows


class TrainTransform:
    """RandomResizedCrop and a random flip, then `more` transforms from PIL image to PIL image."""

    def __init__(self, size: int, more: Sequence[Callable] = (), mode: str = "bilinear") -> None:
        self.size, self.more, self.mode = size, more, mode

    def __call__(self, image: Image.Image) -> Tensor:
        return self.finish(image.crop(random_box(*image.size)).convert("RGB"))

    def load_crop(self, path: Path) -> Image.Image:
        """Draw the crop first, so that a large JPEG need not be decoded in full. Then `finish`."""
        return load_crop(path, random_box, self.size)

    def finish(self, crop: Image.Image) -> Tensor:
        # PyTorch resizes uint8 several times faster than Pillow, if each pixel is four bytes.
        padded = bytearray(crop.tobytes("raw", "RGBX"))
        pixels = torch.frombuffer(padded, dtype=torch.uint8).view(1, crop.height, crop.width, 4)
        pixels = pixels.permute(0, 3, 1, 2)
        pixels = interpolate(pixels, (self.size, self.size), mode=self.mode, antialias=True)
        if torch.rand(1).item() < 0.5:
            pixels = pixels.flip(3)
        pixels = pixels[0, :3]
        if not self.more:
            return pixels
        image = vision.to_pil_image(pixels)
        for transform in self.more:
            image = transform(image)
        return vision.pil_to_tensor(image)


class ValTransform:
    """Resize the short side and take the centre, with the very pixels of torchvision and timm."""

    def __init__(self, size: int, resize: int | None, interpolation: str) -> None:
        self.size, self.resize = size, resize
        self.mode = InterpolationMode(interpolation)

    def __call__(self, image: Image.Image) -> Tensor:
        if self.resize is None:
            image = vision.resize(image, [self.size, self.size], self.mode)
        elif max(image.size) > MAX_ASPECT * min(image.size):
            image = self._resize_centre(image, self.resize)
        else:
            image = vision.resize(image, [self.resize], self.mode)
        return vision.pil_to_tensor(vision.center_crop(image, [self.size, self.size]))

    def _resize_centre(self, image: Image.Image, resize: int) -> Image.Image:
        """Compute only those pixels of the resized image that the crop will keep."""
        spans = []
        for side in image.size:
            resized = int(resize * side / min(image.size))
            kept = min(self.size, resized)
            start = round((resized - kept) / 2)
            spans.append((kept, start * side / resized, (start + kept) * side / resized))
        (width, left, right), (height, top, bottom) = spans
        method = vision.pil_modes_mapping[self.mode]
        return image.resize((width, height), method, box=(left, top, right, bottom))


def train_transform(size: int, *more: Callable) -> TrainTransform:
    return TrainTransform(size, more)


def val_transform(size: int, resize: int = 0, bicubic: bool = False) -> ValTransform:
    """Resize the short side (by default to 8/7 of `size`: 256 for 224), and take the centre."""
    short_side = resize or Preprocessing.default(size).resize
    return ValTransform(size, short_side, "bicubic" if bicubic else "bilinear")


def normalise(
    images: Tensor, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Tensor:
    """A uint8 batch, (N, 3, height, width), to float32 in standard deviations from the mean."""
    normalised = images.to(torch.float32, copy=True)
    for channel in range(3):  # plain numbers need no copy from the host, as a tensor would
        normalised[:, channel].sub_(255 * mean[channel]).div_(255 * std[channel])
    return normalised

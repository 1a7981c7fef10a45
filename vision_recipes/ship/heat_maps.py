"""Where in an image the evidence for a class lies: class activation maps, summed over all layers.

docs/explain.md has the method and its limits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .classifier import Classifier

MAX_EXTRA_TOKENS = 8  # a ViT's class token and registers, which stand before its patches
NO_VIEW = (
    "a heat map cannot be placed in the image, as the validation transform does more than "
    "crop, resize, pad, flip and normalise it"
)


def heat_map(classifier: Classifier, image: Image.Image, label: int) -> np.ndarray:
    """Float32 (height, width) of the upright RGB `image`, from 0 to 1."""
    with torch.inference_mode(False), torch.enable_grad():
        view = find_view(classifier.transform, image.size)
        in_input = evidence(classifier, classifier.transform(image), label, view.shape)
    heat = view.put_back(in_input, image.size)
    return heat / heat.max() if heat.any() else heat


# The evidence in the model's input


class Activation(NamedTuple):
    values: Tensor
    # Arranges those, or their gradient, as (channels, rows, columns).
    as_grid: Callable[[Tensor], Tensor]


class Recorder(TorchFunctionMode):
    """Keeps the input of each convolution and linear layer, if it is laid out over the image.

    Watching the function calls, we need not know the network's layers. And unlike hooks, a mode
    changes nothing in the network, so that other threads can predict meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self.grid = (0, 0)  # of the last convolution's output: a ViT's patches

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in (F.conv2d, F.linear) or not args:
            return func(*args, **(kwargs or {}))
        values = args[0]
        if not values.requires_grad:  # the pixels, and so all that follows a frozen first layer
            values = values.detach().requires_grad_()
        elif as_grid := self.layout(values, is_convolution=func is F.conv2d):
            self.activations.append(Activation(values, as_grid))
        output = func(values, *args[1:], **(kwargs or {}))
        if func is F.conv2d and output.shape[-2:].numel() > 1:
            self.grid = output.shape[-2:]
        return output

    def layout(self, values: Tensor, is_convolution: bool) -> Callable[[Tensor], Tensor] | None:
        rows, columns = self.grid
        if len(values) != 1:  # windows of the image, as in Swin's attention
            return None
        if values.ndim == 4 and is_convolution:
            return lambda each: each[0]
        if values.ndim == 4:  # channels last, as in ConvNeXt
            return lambda each: each[0].permute(2, 0, 1)
        if values.ndim == 3 and rows and 0 <= values.shape[1] - rows * columns <= MAX_EXTRA_TOKENS:
            return lambda each: each[0, -rows * columns :].T.reshape(-1, rows, columns)
        return None


def evidence(classifier: Classifier, pixels: Tensor, label: int, shape: Sequence[int]) -> Tensor:
    """How much each place of the model's input, of this `shape`, speaks for the class."""
    with Recorder() as recorder:
        logits = classifier.answer(pixels[None])[0][0]
    if not logits.isfinite().all():
        raise ValueError("the model's logits are not finite: its weights diverged")
    activations = recorder.activations
    if not activations or not logits.requires_grad:
        raise ValueError(
            "a heat map needs gradients through convolutions or a ViT's patches, "
            "and this model gives none"
        )
    score = logits[label] - logits.mean()  # what raises all classes is evidence for none
    inputs = [each.values for each in activations]
    gradients = torch.autograd.grad(score, inputs, allow_unused=True, materialize_grads=True)

    total = torch.zeros(3, *shape)
    for (values, as_grid), gradient in zip(activations, gradients):
        maps = layer_maps(as_grid(values.detach()).float(), as_grid(gradient).float())
        total += F.interpolate(maps[None].cpu(), tuple(shape), mode="bilinear")[0]
    reach = min(shape) // 32  # the first layers' maps are speckled
    total = F.avg_pool2d(total, 2 * reach + 1, stride=1, padding=reach, count_include_pad=False)
    # The first map finds things best, but tells classes apart least. So it gives the shape, and
    # the other two dim the places where the evidence against the class outweighs that for it.
    in_favour, grad_cam, hires_cam = (total / total.max().clamp(min=1e-30)).unbind()
    heat = in_favour**2 * (grad_cam * hires_cam) ** 0.25
    return heat - heat.min()


def layer_maps(values: Tensor, gradient: Tensor) -> Tensor:
    """Three maps (3, rows, columns) of a layer's input (channels, rows, columns)."""
    values = values - values.mean((1, 2), keepdim=True)  # what is everywhere marks no place
    weighted = values * gradient.mean((1, 2), keepdim=True)
    in_favour = weighted.relu().sum(0)
    grad_cam = weighted.sum(0).relu()
    hires_cam = (values * gradient).sum(0).relu()
    places = values[0].numel()  # a finer grid shares the score among more of them
    return places * torch.stack([in_favour, grad_cam, hires_cam])


# From the model's input back to the image


class View(NamedTuple):
    """The part of an image that a transform shows to the model."""

    shape: tuple[int, int]  # of the model's input
    # (3, 2): an image's point (x, y, 1) times this is that point in the input, both in pixels.
    matrix: np.ndarray

    def put_back(self, heat: Tensor, size: tuple[int, int]) -> np.ndarray:
        """A map of the input as a map of the image, with zero where the model did not look."""
        placed = Image.fromarray(heat.numpy()).transform(
            size, Image.Transform.AFFINE, self.matrix.T.ravel().tolist(), Image.Resampling.BILINEAR
        )
        return np.array(placed)


def find_view(transform: Callable[[Image.Image], Tensor], size: tuple[int, int]) -> View:
    """Learn how `transform` crops, resizes, pads or flips, by giving it images of coordinates."""

    def shown(levels: np.ndarray) -> np.ndarray:
        """`levels` is a row, a column or one value, from 0 to 1, which fills an image."""
        grey = Image.fromarray(np.round(255 * levels).astype(np.uint8))
        image = grey.resize(size, Image.Resampling.NEAREST).convert("RGB")
        pixels = transform(image).double().numpy()
        if pixels.ndim != 3:
            raise ValueError(f"a heat map needs one image from the transform, not {pixels.shape}")
        return pixels.mean(int(np.argmin(pixels.shape)))  # channels come first or last

    black = shown(np.zeros((1, 1)))
    contrast = shown(np.ones((1, 1))) - black
    inside = np.isclose(contrast, contrast.max(), rtol=0.001) & (contrast > 0)  # not the padding
    if not inside.any():
        raise ValueError(NO_VIEW)

    def levels_inside(levels: np.ndarray) -> np.ndarray:
        return (shown(levels) - black)[inside] / contrast[inside]

    def coordinates(ramp: np.ndarray) -> np.ndarray:
        """A byte is too coarse for a small crop of a long image, so a second look zooms in."""
        rough = ramp.size * levels_inside(ramp / ramp.size)
        start, span = rough.min() - ramp.size / 255, np.ptp(rough) + 2 * ramp.size / 255
        return start + span * levels_inside(np.clip((ramp - start) / span, 0, 1))

    width, height = size
    across, down = np.arange(width)[None] + 0.5, np.arange(height)[:, None] + 0.5
    x, y = coordinates(across), coordinates(down)
    rows, columns = inside.nonzero()
    points = np.stack([columns + 0.5, rows + 0.5, np.ones(len(rows))], axis=1)
    to_image = np.linalg.lstsq(points, np.stack([x, y, points[:, 2]], axis=1), rcond=None)[0]

    # A transform that stretches the contrast would have distorted the ramps. Stripes reveal that.
    for ramp, fitted in zip((across, down), (points @ to_image).T):
        stripe = max(np.ptp(fitted) / 4, 2)
        is_white = levels_inside(ramp // stripe % 2) > 0.5
        if np.mean(is_white == (fitted // stripe % 2 == 1)) < 0.8:
            raise ValueError(NO_VIEW)
    return View(black.shape, np.linalg.pinv(to_image)[:, :2])

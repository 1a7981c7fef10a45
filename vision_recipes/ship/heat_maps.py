"""Heat maps that show where in an image the evidence for a class lies.

This is a variant of Grad-CAM. The usual Grad-CAM reads one late layer, which someone must name, and
whose grid is too coarse for a small object. This one uses all layers, in one backward pass:

1. The score to explain is the class's logit minus the mean of all logits (`evidence`).
2. We keep the input of every convolution and linear layer except the first, if it is a grid of
   features or a ViT's patches (`Recorder`), and compute the score's gradient there.
3. Each layer gives three maps: "in favour", Grad-CAM and HiResCAM (`layer_maps`).
4. Each kind of map is summed over the layers and lightly blurred. The heat is in_favour^2 *
   (grad_cam * hires_cam)^(1/4), minus its minimum (`evidence`).
5. Grey ramps are passed through the validation transform, to learn how it crops, resizes, pads or
   flips (`find_view`). The map is then placed in the original image accordingly.

A heat map is a hint, not a proof. Its limits:

- Each map is scaled to a peak of 1, so even a class with almost no evidence has a hot spot.
- Anything that stands out draws some heat, whatever the class.
- Evidence that is spread evenly, such as the overall colour, does not show. Nor does the absence of
  something. If an object fills most of the crop, a ViT's map often marks the background instead.
- The map is no finer than a ViT's patches, and a convolution's padding can warm the corners.
- A transform that adapts the contrast to each image is refused. One that chooses its crop by the
  image's content is not supported.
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

MAX_EXTRA_TOKENS = 8  # a ViT's class token and registers, which come before its patches
NO_VIEW = (
    "a heat map cannot be placed in the image, as the validation transform does more than "
    "crop, resize, pad, flip and normalise it"
)


def heat_map(classifier: Classifier, image: Image.Image, label: int) -> np.ndarray:
    """The map for class `label`: float32 from 0 to 1, with the height and width of `image`."""
    with torch.inference_mode(False), torch.enable_grad():
        view = find_view(classifier.transform, image.size)
        in_input = evidence(classifier, classifier.transform(image), label, view.shape)
    heat = view.to_image_space(in_input, image.size)
    return heat / heat.max() if heat.any() else heat


# The evidence in the model's input


class Activation(NamedTuple):
    values: Tensor
    # Reshapes the values, or their gradient, to (channels, rows, columns).
    as_grid: Callable[[Tensor], Tensor]


class Recorder(TorchFunctionMode):
    """Records the input of each convolution and linear layer, if it is a grid over the image.

    It intercepts calls to F.conv2d and F.linear, so it needs no knowledge of the architecture.
    Unlike hooks, it does not modify the network, so other threads can predict at the same time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self.grid = (0, 0)  # the last convolution's output size: in a ViT, the grid of patches

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in (F.conv2d, F.linear) or not args:
            return func(*args, **(kwargs or {}))
        values = args[0]
        if not values.requires_grad:  # the first layer: track gradients even if it is frozen
            values = values.detach().requires_grad_()
        elif as_grid := self.layout(values, is_convolution=func is F.conv2d):
            self.activations.append(Activation(values, as_grid))
        output = func(values, *args[1:], **(kwargs or {}))
        if func is F.conv2d and output.shape[-2:].numel() > 1:
            self.grid = output.shape[-2:]
        return output

    def layout(self, values: Tensor, is_convolution: bool) -> Callable[[Tensor], Tensor] | None:
        """A function that reshapes `values` to (channels, rows, columns), if there is one."""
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
    """How strongly each position of the model's input, of size `shape`, supports the class."""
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
    score = logits[label] - logits.mean()  # whatever raises every logit favours no class
    inputs = [each.values for each in activations]
    gradients = torch.autograd.grad(score, inputs, allow_unused=True, materialize_grads=True)

    total = torch.zeros(3, *shape)
    for (values, as_grid), gradient in zip(activations, gradients):
        maps = layer_maps(as_grid(values.detach()).float(), as_grid(gradient).float())
        total += F.interpolate(maps[None].cpu(), tuple(shape), mode="bilinear")[0]
    radius = min(shape) // 32  # of a box blur, since the first layers' maps are noisy
    total = F.avg_pool2d(total, 2 * radius + 1, stride=1, padding=radius, count_include_pad=False)
    # `in_favour` locates objects best, but hardly tells classes apart. So it gives the shape, and
    # the other two dim the places with more evidence against the class than for it. The exponents
    # were tuned on synthetic marks like those of benchmarks/heat_maps.py.
    in_favour, grad_cam, hires_cam = (total / total.max().clamp(min=1e-30)).unbind()
    heat = in_favour**2 * (grad_cam * hires_cam) ** 0.25
    return heat - heat.min()


def layer_maps(values: Tensor, gradient: Tensor) -> Tensor:
    """Three maps (3, rows, columns) of a layer's input (channels, rows, columns).

    Grad-CAM weights each channel by its mean gradient and sums the channels. "In favour" sums only
    the positive terms of that sum. HiResCAM weights each position by its own gradient.
    """
    values = values - values.mean((1, 2), keepdim=True)  # a constant level locates nothing
    weighted = values * gradient.mean((1, 2), keepdim=True)
    in_favour = weighted.relu().sum(0)
    grad_cam = weighted.sum(0).relu()
    hires_cam = (values * gradient).sum(0).relu()
    positions = values[0].numel()  # scaling by this makes fine and coarse grids count equally
    return positions * torch.stack([in_favour, grad_cam, hires_cam])


# From the model's input back to the image


class View(NamedTuple):
    """The part of an image that a transform shows to the model."""

    shape: tuple[int, int]  # of the model's input
    # (3, 2). For a pixel (x, y) of the image, [x, y, 1] @ matrix is its position in the input.
    matrix: np.ndarray

    def to_image_space(self, heat: Tensor, size: tuple[int, int]) -> np.ndarray:
        """Warp a map of the model's input onto the image. It is zero outside the crop."""
        placed = Image.fromarray(heat.numpy()).transform(
            size, Image.Transform.AFFINE, self.matrix.T.ravel().tolist(), Image.Resampling.BILINEAR
        )
        return np.array(placed)


def find_view(transform: Callable[[Image.Image], Tensor], size: tuple[int, int]) -> View:
    """Measure how `transform` crops, resizes, pads or flips an image of this size.

    We pass it a horizontal and a vertical grey ramp, in which a pixel's brightness encodes its x or
    y coordinate. The outputs then show where each pixel of the model's input came from, and a
    least-squares fit turns that into an affine map.
    """

    def transformed(levels: np.ndarray) -> np.ndarray:
        """Transform a grey image filled with `levels`: a row, a column or one value, 0 to 1."""
        grey = Image.fromarray(np.round(255 * levels).astype(np.uint8))
        image = grey.resize(size, Image.Resampling.NEAREST).convert("RGB")
        pixels = transform(image).double().numpy()
        if pixels.ndim != 3:
            raise ValueError(f"a heat map needs one image from the transform, not {pixels.shape}")
        return pixels.mean(int(np.argmin(pixels.shape)))  # channels come first or last

    black = transformed(np.zeros((1, 1)))
    contrast = transformed(np.ones((1, 1))) - black
    inside = np.isclose(contrast, contrast.max(), rtol=0.001) & (contrast > 0)  # not the padding
    if not inside.any():
        raise ValueError(NO_VIEW)

    def levels_inside(levels: np.ndarray) -> np.ndarray:
        return (transformed(levels) - black)[inside] / contrast[inside]

    def coordinates(ramp: np.ndarray) -> np.ndarray:
        """Each input pixel's coordinate in the image, along the direction of `ramp`.

        256 grey levels are too coarse for a small crop of a long image. So a second pass spreads
        them over just the range that the first pass found.
        """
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

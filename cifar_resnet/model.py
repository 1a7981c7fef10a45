"""A small residual network for 32 px images, and the original example's ResNet-18.

The layout is David Page's ResNet-9. The whitening stem, the identity initialisation and the
scaled logits are ideas from Keller Jordan's airbench (arXiv 2404.00498).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def build_model(widths: Sequence[int], classes: int) -> nn.Module:
    """A SmallResNet with these stage widths, or torchvision's ResNet-18 if `widths` is empty."""
    if widths:
        return SmallResNet(widths, classes)
    from torchvision.models import resnet18  # a slow import, which the other recipes do not need

    return resnet18(num_classes=classes)


def with_fast_layout(model: nn.Module, device: str) -> nn.Module:
    """Use the channels-last memory layout, in which convolutions are fastest, where it is safe.

    In that layout PyTorch computes wrong gradients for BatchNorm on MPS, and for padded average
    pooling on CUDA before version 2.14.
    """
    pools_padded = any(isinstance(m, nn.AvgPool2d) and m.padding for m in model.modules())
    is_wrong_on_cuda = pools_padded and torch.__version__ < "2.14"
    if device == "cpu" or (device == "cuda" and not is_wrong_on_cuda):
        model.to(memory_format=torch.channels_last)  # the activations take the weights' layout
    return model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Use eval mode in this block, then restore each layer's own mode, so frozen layers stay so."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            layer.train(training)


class SmallResNet(nn.Module):
    """A stem, then three stages at 15, 7 and 3 px: a convolution, pooling and a residual block."""

    LOGIT_SCALE = 1 / 9  # small logits let the head take the same high learning rate as the rest

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.stem = WhiteningStem()
        self.stages = nn.Sequential()
        for in_channels, width in zip([self.stem.out_channels, *widths], widths):
            stage = nn.Sequential(conv_unit(in_channels, width, pool=True), Residual(width))
            self.stages.append(stage)
        self.head = nn.Linear(widths[-1], classes, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        features = F.silu(self.stem(images), inplace=True)
        features = self.stages(features)  # (N, widths[-1], 3, 3) at 32 px
        size = features.shape[2:]
        strongest = F.max_pool2d(features, size, stride=size).flatten(1)  # an IPU needs the stride
        return self.head(strongest) * self.LOGIT_SCALE


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(conv_unit(width, width), conv_unit(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def conv_unit(in_channels: int, width: int, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
    # These channels start as the identity, so the deep network begins as a shallow one.
    nn.init.dirac_(conv.weight[:in_channels])
    norm = nn.BatchNorm2d(width, momentum=0.3)  # in a short run the statistics move fast
    norm.weight.requires_grad_(False)  # the next convolution can do the scaling
    # Pooling comes first, so that the norm and the activation see a quarter of the pixels.
    return nn.Sequential(conv, nn.MaxPool2d(2) if pool else nn.Identity(), norm, nn.SiLU())


class WhiteningStem(nn.Conv2d):
    """A frozen convolution that turns each 2 x 2 patch into uncorrelated values of variance 1.

    Neighbouring pixels are nearly equal, and without whitening that would drown out the edges.
    """

    def __init__(self) -> None:
        super().__init__(3, 24, kernel_size=2)
        self.requires_grad_(False)

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images, 2, stride=2).transpose(1, 2).flatten(0, 1).double()  # (N, 12)
        variances, directions = torch.linalg.eigh(patches.T.cov())
        # Grey images have directions with zero variance, so 1e-4 avoids a division by zero.
        filters = (directions / (variances + 1e-4).sqrt()).T
        filters = torch.cat([filters, -filters])  # both signs, so the activation drops neither
        self.load_state_dict(
            {"weight": filters.view(24, 3, 2, 2), "bias": -filters @ patches.mean(0)}
        )

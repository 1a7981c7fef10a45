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
    """The small network with these stage widths, or with none, torchvision's ResNet-18."""
    if widths:
        return SmallResNet(widths, classes)
    from torchvision.models import resnet18  # a slow import that the other recipes do without

    return resnet18(num_classes=classes)


def with_fast_layout(model: nn.Module, device: str) -> nn.Module:
    """Convolutions are fastest in channels-last memory, but PyTorch gets some gradients wrong.

    On MPS those are BatchNorm's, and on CUDA before 2.14 those of padded average pooling.
    """
    pools_padded = any(isinstance(m, nn.AvgPool2d) and m.padding for m in model.modules())
    is_wrong_on_cuda = pools_padded and torch.__version__ < "2.14"
    if device == "cpu" or (device == "cuda" and not is_wrong_on_cuda):
        model.to(memory_format=torch.channels_last)  # the activations follow the weights
    return model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Then each layer has its own mode back, so a frozen one stays so."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            layer.train(training)


class SmallResNet(nn.Module):
    """A stem, then stages at 15, 7 and 3 px: each a pooled convolution and a residual block."""

    LOGIT_SCALE = 1 / 9  # small logits let the head take the same high learning rate as the rest

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.stem = WhiteningStem()
        self.stages = nn.Sequential()
        for before, width in zip([self.stem.out_channels, *widths], widths):
            self.stages.append(nn.Sequential(conv_unit(before, width, pool=True), Residual(width)))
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


def conv_unit(before: int, width: int, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(before, width, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:before])  # these channels begin by passing their input through
    norm = nn.BatchNorm2d(width, momentum=0.3)  # in a short run the statistics move fast
    norm.weight.requires_grad_(False)  # the next convolution can do the scaling
    # Pooling comes first, so that the norm and the activation see a quarter of the pixels.
    return nn.Sequential(conv, nn.MaxPool2d(2) if pool else nn.Identity(), norm, nn.SiLU())


class WhiteningStem(nn.Conv2d):
    """A frozen convolution that turns each 2 x 2 patch into uncorrelated values of variance 1.

    Neighbouring pixels are nearly equal. Left so, they would swamp the edges that matter.
    """

    def __init__(self) -> None:
        super().__init__(3, 24, kernel_size=2)
        self.requires_grad_(False)

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images, 2, stride=2).transpose(1, 2).flatten(0, 1).double()  # (N, 12)
        variances, directions = torch.linalg.eigh(patches.T.cov())
        filters = (directions / (variances + 1e-4).sqrt()).T  # 1e-4: grey images have zeros
        filters = torch.cat([filters, -filters])  # both signs, so the activation drops neither
        self.load_state_dict(
            {"weight": filters.view(24, 3, 2, 2), "bias": -filters @ patches.mean(0)}
        )

"""torchvision's ResNet, ResNeXt and wide ResNet, with a choice of normalisation, stem and width."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from parsing import UsageError

MIN_WIDTH = 16  # with fewer channels, PyTorch's strided 1 x 1 convolution can crash
# For each model: the kind of block, the blocks per stage, the convolution groups, and their width.
MODELS = {
    "resnet18": (BasicBlock, [2, 2, 2, 2], 1, 64),
    "resnet34": (BasicBlock, [3, 4, 6, 3], 1, 64),
    "resnet50": (Bottleneck, [3, 4, 6, 3], 1, 64),
    "resnet101": (Bottleneck, [3, 4, 23, 3], 1, 64),
    "resnet152": (Bottleneck, [3, 8, 36, 3], 1, 64),
    "resnext50_32x4d": (Bottleneck, [3, 4, 6, 3], 32, 4),
    "resnext101_32x8d": (Bottleneck, [3, 4, 23, 3], 32, 8),
    "resnext101_64x4d": (Bottleneck, [3, 4, 23, 3], 64, 4),
    "wide_resnet50_2": (Bottleneck, [3, 4, 6, 3], 1, 128),
    "wide_resnet101_2": (Bottleneck, [3, 4, 23, 3], 1, 128),
}


class ScaledResNet(ResNet):
    """At a width of 64, with BatchNorm and the standard stem, this is torchvision's own model."""

    def __init__(
        self, name: str, classes: int, norm_type: str, norm_groups: int, stem: str, width: int
    ) -> None:
        if width < MIN_WIDTH:
            raise UsageError(f"--width must be {MIN_WIDTH} or more")
        if norm_type == "group" and width % norm_groups:
            raise UsageError(f"--norm-num-groups {norm_groups} must divide the width, {width}")
        norms: dict[str, Any] = {"batch": nn.BatchNorm2d, "none": nn.Identity}
        norm = norms.get(norm_type, partial(nn.GroupNorm, norm_groups))
        block, depths, groups, group_width = MODELS[name]
        self.width = width
        super().__init__(block, depths, classes, False, groups, group_width, norm_layer=norm)

        size, stride = (7, 2) if stem == "standard" else (3, 1)
        self.conv1 = nn.Conv2d(3, width, size, stride, size // 2, bias=False)
        nn.init.kaiming_normal_(self.conv1.weight, mode="fan_out")
        self.bn1 = norm(width)
        if stem == "small":
            self.maxpool = nn.Identity()
        self.fc = nn.Linear(self.inplanes, classes)
        for each in self.modules():
            if isinstance(each, block) and norm_type == "none":
                # Without normalisation the activations grow, so start each block as the identity.
                nn.init.zeros_(getattr(each, "conv3", each.conv2).weight)

    def _make_layer(self, block: Any, planes: int, *args: Any, **kwargs: Any) -> nn.Sequential:
        if planes == 64:  # the first stage, which the stem feeds
            self.inplanes = self.width
        return super()._make_layer(block, planes * self.width // 64, *args, **kwargs)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then restore each layer's own mode, so a frozen layer stays frozen."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            layer.train(training)

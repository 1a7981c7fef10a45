"""Caffe2's ResNe(X)t and ShuffleNet. They differ from torchvision's where the comments say.

Each layer with weights stores its Caffe2 name in `blob`, which is all that loading a .mdl needs.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meters import gather

BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
# The flags that define the architecture. For a .mdl, they are inferred from its tensors.
NETWORK_FLAGS = (
    "model",
    "num_layers",
    "resnext_num_groups",
    "resnext_width_per_group",
    "num_channels",
    "num_labels",
)
TINY_SIZE = 38  # px; up to this size the last stage may be one pixel, so BatchNorm needs two images


class Conv(nn.Conv2d):
    def __init__(
        self,
        blob: str,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        pad: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2 * pad, groups=groups, bias=bias)
        self.blob = blob
        nn.init.kaiming_normal_(self.weight, mode="fan_out")  # Caffe2's MSRAFill
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Norm(nn.BatchNorm2d):
    def __init__(self, blob: str, channels: int) -> None:
        super().__init__(channels)
        self.blob = blob


class Head(nn.Linear):
    def __init__(self, channels: int, labels: int) -> None:
        super().__init__(channels, labels)
        self.blob = f"last_out_L{labels}"
        xavier_fill(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.mean((2, 3)))


def xavier_fill(weight: Tensor) -> None:
    """Uniform within sqrt(3 / fan-in). PyTorch's xavier_uniform_ counts the fan-out too."""
    nn.init.kaiming_uniform_(weight, nonlinearity="linear")


class Bottleneck(nn.Module):
    """Caffe2 uses this block at every depth, so its 18 and 34 are not the usual ResNets."""

    def __init__(
        self, index: int, inputs: int, inner: int, outputs: int, stride: int, groups: int
    ) -> None:
        super().__init__()
        conv, norm = f"comp_{index}_conv", f"comp_{index}_spatbn"
        self.branch = nn.Sequential(
            Conv(f"{conv}_1", inputs, inner, 1),
            Norm(f"{norm}_1", inner),
            nn.ReLU(inplace=True),
            Conv(f"{conv}_2", inner, inner, 3, stride, groups),
            Norm(f"{norm}_2", inner),
            nn.ReLU(inplace=True),
            Conv(f"{conv}_3", inner, outputs, 1),
            Norm(f"{norm}_3", outputs),
        )
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            name = f"shortcut_projection_{index}"
            self.shortcut.extend(
                [Conv(name, inputs, outputs, 1, stride), Norm(f"{name}_spatbn", outputs)]
            )

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.branch(features).add_(self.shortcut(features)), inplace=True)


def resnext(depth: int, groups: int, width: int, channels: int, labels: int) -> nn.Sequential:
    stem = nn.Sequential(
        Conv("conv1", channels, 64, 7, stride=2),
        Norm("conv1_spatbn_relu", 64),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
    )
    blocks, inputs = nn.Sequential(), 64
    for stage, count in enumerate(BLOCKS[depth]):
        inner, outputs = groups * width * 2**stage, (64 if depth < 50 else 256) * 2**stage
        for position in range(count):
            stride = 2 if stage > 0 and position == 0 else 1
            blocks.append(Bottleneck(len(blocks), inputs, inner, outputs, stride, groups))
            inputs = outputs
    return nn.Sequential(stem, blocks, Head(inputs, labels))


def conv_norm(blob: str, inputs: int, outputs: int, stride: int = 0) -> nn.Sequential:
    """Without a stride: a 1 x 1 convolution, BatchNorm and ReLU.

    With a stride: a depthwise 3 x 3 convolution and BatchNorm. Both convolutions have a bias.
    """
    if stride:
        depthwise = Conv(blob, inputs, outputs, 3, stride, groups=inputs, bias=True)
        return nn.Sequential(depthwise, Norm(f"{blob}_bn", outputs))
    pointwise = Conv(blob, inputs, outputs, 1, bias=True)
    return nn.Sequential(pointwise, Norm(f"{blob}_bn", outputs), nn.ReLU(inplace=True))


class ShuffleUnit(nn.Module):
    def __init__(self, name: str, inputs: int, outputs: int) -> None:
        super().__init__()
        half, self.downsamples = outputs // 2, inputs != outputs
        self.left = nn.Sequential()
        if self.downsamples:  # the missing underscore in the first name is Caffe2's
            self.left.append(conv_norm(f"{name}left_dwconv", inputs, inputs, stride=2))
            self.left.append(conv_norm(f"{name}_left_conv1", inputs, half))
        self.right = nn.Sequential(
            conv_norm(f"{name}_right_conv1", inputs if self.downsamples else half, half),
            conv_norm(f"{name}_right_dwconv", half, half, stride=2 if self.downsamples else 1),
            conv_norm(f"{name}_right_conv2", half, half),
        )

    def forward(self, features: Tensor) -> Tensor:
        left, right = (features, features) if self.downsamples else features.chunk(2, dim=1)
        # The shuffle interleaves the branches, right first. Joining them as (N, H, W, C, 2)
        # does that in one copy, and leaves the result channels-last.
        branches = [each.permute(0, 2, 3, 1) for each in (self.right(right), self.left(left))]
        shuffled = torch.stack(branches, dim=4).flatten(3).permute(0, 3, 1, 2)
        return shuffled.contiguous() if shuffled.is_mps else shuffled  # see caffe2_network


def shufflenet(channels: int, labels: int) -> nn.Sequential:
    """ShuffleNet V2 1.0x. Its first and last convolutions have no padding, BatchNorm or ReLU."""
    first = Conv("stage1_conv", channels, 24, 3, stride=2, bias=True, pad=False)
    units, inputs = nn.Sequential(), 24
    for stage, width, repeats in ((2, 116, 3), (3, 232, 7), (4, 464, 3)):
        units.append(ShuffleUnit(f"stage{stage}_stride2", inputs, width))
        for repeat in range(1, repeats + 1):
            units.append(ShuffleUnit(f"stage{stage}_stride1_repeat{repeat}", width, width))
        inputs = width
    last = Conv("conv5", inputs, 1024, 1, bias=True)
    xavier_fill(last.weight)
    return nn.Sequential(first, nn.MaxPool2d(3, stride=2), units, last, Head(1024, labels))


def caffe2_network(args: Namespace, num_labels: int) -> nn.Module:
    """The network that --model and its flags describe."""
    if args.model == "shufflenet":
        network = shufflenet(args.num_channels, num_labels)
    else:
        groups, width = args.resnext_num_groups, args.resnext_width_per_group
        network = resnext(args.num_layers, groups, width, args.num_channels, num_labels)
    # Channels-last is faster, but on MPS PyTorch gets BatchNorm's gradients wrong in it.
    return network if args.device == "mps" else network.to(memory_format=torch.channels_last)


def network_name(args: Namespace) -> str:
    return f"resnext{args.num_layers}" if args.model == "resnext" else args.model


def blob_names(network: nn.Module) -> dict[str, str]:
    """Caffe2's name for each tensor, by its key in the state dict."""
    names = {}
    for path, layer in network.named_modules():
        if isinstance(layer, (Conv, Norm, Head)):
            suffixes = {"weight": "s" if isinstance(layer, Norm) else "w", "bias": "b"}
            # Although "riv" stands for running inverse variance, Caffe2 stores the variance there.
            suffixes.update(running_mean="rm", running_var="riv")
            for kind, suffix in suffixes.items():
                if getattr(layer, kind, None) is not None:
                    names[f"{path}.{kind}"] = f"{layer.blob}_{suffix}"
    return names


def choose_precision(model: nn.Module, args: Namespace) -> str:
    """Resolve "auto" to half precision where that is faster. All ranks call this together."""
    precision = args.precision
    if precision == "auto" and args.device == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        # cuDNN supports BatchNorm in fp16, but not in bf16.
        has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
        precision = "bf16" if has_bf16 and not has_norms else "fp16"
    elif precision == "auto":
        cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # in recent PyTorch
        has_bf16 = args.device == "cpu" and any(map(cpu.get, ["avx512_bf16", "amx_bf16"]))
        # On a CPU, depthwise convolutions gain less from bf16 than the conversions cost.
        convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
        is_depthwise = any(layer.groups == layer.in_channels for layer in convolutions)
        precision = "bf16" if has_bf16 and not is_depthwise else "fp32"
    # If the ranks disagree, all use fp32: scaled fp16 gradients cannot be averaged with others.
    return precision if set(gather(precision)) == {precision} else "fp32"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Use eval mode in this block, then restore each layer's own mode, so frozen layers stay so."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            if layer.training != training:
                layer.train(training)

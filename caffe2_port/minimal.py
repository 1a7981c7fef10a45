"""A port with proof in one file: five training steps of Caffe2, repeated in PyTorch.

python minimal.py

The idea: a wrong port can still learn well, so its accuracy proves nothing. Instead, give the old
system known weights and known batches, and record its numbers. The port must then reproduce them.
This file tries two ports. The obvious one, torch.optim.SGD, fails once the learning rate drops.
"""

from __future__ import annotations

import zlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# What Caffe2 (in torch 1.8.1) was given...
LEARNING_RATES = [5e-4, 5e-4, 5e-5, 5e-5, 5e-5]
MOMENTUM, WEIGHT_DECAY = 0.9, 0.05
# ...and what it gave: each step's loss, and the last layer's bias after the last step.
RECORDED_LOSSES = [3.325548, 3.603252, 2.399566, 4.361650, 2.534036]
RECORDED_BIAS = [
    1.0289937, 0.9250427, 0.8148463, 0.9504366, 0.9721726,
    1.3492737, 0.9893382, 0.8844407, 0.9363595, 0.8397928,
]  # fmt: skip


def generator(name: str) -> np.random.RandomState:
    """Two frameworks draw different numbers from one seed, so both get their input from NumPy."""
    return np.random.RandomState(zlib.crc32(f"1:{name}".encode()))


def initial_value(name: str, shape: torch.Size) -> nn.Parameter:
    """A tensor's first value. Its name in Caffe2 ends in _w (weight), _s (scale) or _b (bias)."""
    if name.endswith("_w"):
        value = generator(name).standard_normal(shape) * np.sqrt(1.5 / np.prod(shape[1:]))
    elif name.endswith("_s"):
        value = generator(name).uniform(0.75, 1.25, shape)
    else:  # far from zero, so that it would show if a bias decayed
        value = 1 + generator(name).standard_normal(shape) * 0.1
    return nn.Parameter(torch.tensor(value, dtype=torch.float32))


def batch_of(step: int) -> tuple[Tensor, Tensor]:
    """Four images (4, 3, 64, 64) of coloured squares with noise, and their random labels."""
    draws = generator(f"step{step}")
    squares = draws.randint(0, 192, (4, 3, 4, 4)).repeat(16, axis=2).repeat(16, axis=3)
    pixels = torch.tensor(squares + draws.randint(0, 64, squares.shape))
    return (pixels - 128) / 128, torch.tensor(draws.randint(0, 10, 4)).long()


def conv_norm(
    names: tuple[str, str], inputs: int, outputs: int, size: int, stride: int = 1
) -> nn.Module:
    """A convolution and its BatchNorm, with their names in Caffe2."""
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    norm = nn.BatchNorm2d(outputs)
    conv.weight = initial_value(f"{names[0]}_w", conv.weight.shape)
    norm.weight = initial_value(f"{names[1]}_s", norm.weight.shape)
    norm.bias = initial_value(f"{names[1]}_b", norm.bias.shape)
    return nn.Sequential(conv, norm)


class Bottleneck(nn.Module):
    def __init__(self, number: int, inputs: int, outputs: int) -> None:
        super().__init__()
        names = [(f"comp_{number}_conv_{n}", f"comp_{number}_spatbn_{n}") for n in (1, 2, 3)]
        inner, stride = outputs // 8, outputs // inputs
        self.branch = nn.Sequential(
            conv_norm(names[0], inputs, inner, 1),
            nn.ReLU(),
            conv_norm(names[1], inner, inner, 3, stride),
            nn.ReLU(),
            conv_norm(names[2], inner, outputs, 1),
        )
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            name = f"shortcut_projection_{number}"
            self.shortcut = conv_norm((name, f"{name}_spatbn"), inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.branch(features) + self.shortcut(features))


def create_model() -> nn.Sequential:
    """Caffe2's smallest ResNet."""
    stem = conv_norm(("conv1", "conv1_spatbn_relu"), 3, 64, 7, stride=2)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Bottleneck(number, widths[number], widths[number + 1]) for number in range(8)]
    head = nn.Linear(512, 10)
    head.weight = initial_value("last_out_L10_w", head.weight.shape)
    head.bias = initial_value("last_out_L10_b", head.bias.shape)
    pool = nn.MaxPool2d(3, stride=2, padding=1)
    return nn.Sequential(
        stem, nn.ReLU(), pool, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head
    )


class Caffe2SGD(torch.optim.Optimizer):
    """Nesterov momentum, with each gradient multiplied by the learning rate before it is stored.

    torch.optim.SGD stores plain gradients, and multiplies their sum by the current learning rate.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                change = group["lr"] * (weight.grad + group["weight_decay"] * weight)
                velocity = MOMENTUM * self.state[weight].get("velocity", 0) + change
                weight -= change + MOMENTUM * velocity
                self.state[weight]["velocity"] = velocity


def compare(port: str) -> float:
    """Take the five steps. Return the error in the bias, as a share of the bias's true change."""
    model = create_model()
    biases = [each for name, each in model.named_parameters() if name.endswith("bias")]
    others = [each for name, each in model.named_parameters() if not name.endswith("bias")]
    groups: list[dict] = [
        {"params": others, "weight_decay": WEIGHT_DECAY},
        {"params": biases, "weight_decay": 0},
    ]
    optimizer: torch.optim.Optimizer
    if port == "Caffe2SGD":
        optimizer = Caffe2SGD(groups, defaults={})
    else:
        optimizer = torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True)
    first_bias = biases[-1].detach().clone()

    print(port)
    for step, (lr, recorded) in enumerate(zip(LEARNING_RATES, RECORDED_LOSSES)):
        for group in optimizer.param_groups:
            group["lr"] = lr
        images, labels = batch_of(step)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"  step {step}  lr {lr:.5f}  loss {loss.item():.4f}  in Caffe2 {recorded:.4f}")

    # Five small steps barely move the weights, so any port ends close to the recorded ones.
    # Compare the error with the change instead.
    recorded_bias = torch.tensor(RECORDED_BIAS)
    error = (biases[-1].detach() - recorded_bias).norm()
    of_value, of_change = error / recorded_bias.norm(), error / (recorded_bias - first_bias).norm()
    print(
        f"  the last bias is off by {of_value:.2%} of its value, and {of_change:.2%} of its change"
    )
    return of_change.item()


def main() -> dict[str, float]:
    return {port: compare(port) for port in ("torch.optim.SGD", "Caffe2SGD")}


if __name__ == "__main__":
    main()

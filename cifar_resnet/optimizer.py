"""The optimizer: SGD, with orthogonalised steps (Muon) for the convolutions."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

BIAS_RATIO = 32  # BatchNorm's biases get tiny gradients, so their learning rate is this much higher
MUON_RATIO = 0.25  # Muon's learning rate, as a fraction of --lr
MUON_MOMENTUM = 0.6
WEIGHT_DECAY = 1e-4


def parameter_groups(model: nn.Module, args: Namespace) -> list[dict[str, Any]]:
    """SGD's settings for each kind of parameter. A group's "lr" is its peak learning rate."""
    lr = args.learning_rate
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    plain = {"lr": lr, "momentum": args.momentum}
    if args.recipe == "original":
        return [{**plain, "params": trained}]
    norm_biases = {layer.bias for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)}
    conv_weights = {layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d)}
    biases = [each for each in trained if each in norm_biases]
    convolutions = [each for each in trained if each in conv_weights]
    others = [each for each in trained if each not in norm_biases | conv_weights]
    sgd = {**plain, "nesterov": args.momentum > 0, "weight_decay": WEIGHT_DECAY}
    muon = {"lr": lr * MUON_RATIO, "momentum": MUON_MOMENTUM, "nesterov": True, "orthogonal": True}
    return [
        {**sgd, "params": biases, "lr": lr * BIAS_RATIO, "weight_decay": WEIGHT_DECAY / BIAS_RATIO},
        {**sgd, "params": others},
        {**(muon if args.optimizer == "muon" else sgd), "params": convolutions},
    ]


class MuonSGD(torch.optim.Optimizer):
    """SGD with momentum. Groups marked `orthogonal` follow Muon (Keller Jordan and others, 2024).

    A convolution's gradient is dominated by a few directions. Muon gives all of its directions
    about the same length, so the rare ones are learnt as early as the common ones.
    """

    graph_safe = True  # for cuda_graph.py: all state is in tensors, and "lr" may be a tensor too

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        defaults = {"nesterov": False, "weight_decay": 0.0, "orthogonal": False}
        super().__init__(groups, defaults)
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                gradient = weight.grad.add(weight, alpha=group["weight_decay"])
                update = self.state[weight]["velocity"].mul_(group["momentum"]).add_(gradient)
                if group["nesterov"]:
                    update = gradient.add_(update, alpha=group["momentum"])
                if group["orthogonal"]:
                    update = orthogonalise(update.flatten(1)).view(weight.shape)
                    # The BatchNorm that follows cancels the weights' scale, so keep their norm
                    # constant instead of using weight decay.
                    weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
                # Passing a tensor "lr" as `alpha=` would copy it to the CPU, and wait for the GPU.
                weight.sub_(update * group["lr"])


def orthogonalise(matrix: Tensor) -> Tensor:
    """Move the singular values towards 1, by three Newton-Schulz steps with Muon's constants."""
    matrix = matrix / (matrix.norm() + 1e-7)
    if matrix.is_cuda and torch.cuda.get_device_capability(matrix.device)[0] >= 8:
        matrix = matrix.bfloat16()  # for the tensor cores; the iteration tolerates the rounding
    for _ in range(3):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix

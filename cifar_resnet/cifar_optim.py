"""The optimizer and its schedule: SGD, whose steps for filters may be orthogonalised (Muon)."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

BIAS_RATIO = 32  # BatchNorm's biases get tiny gradients, so their rate is this much higher
MUON_RATIO = 0.25
MUON_MOMENTUM = 0.6
WEIGHT_DECAY = 1e-4


def learning_rate(args: Namespace, step: int, total_steps: int) -> float:
    """The rate of step 0, 1, 2...: a straight line to zero, after a warm-up for plain SGD."""
    if args.recipe == "original":
        return args.learning_rate
    warm_up = 0.2 * total_steps if args.optimizer == "sgd" else 0
    rising, falling = (step + 1) / (warm_up + 1), (total_steps - step) / (total_steps - warm_up)
    return args.learning_rate * min(rising, falling)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["ratio"]


def parameter_groups(model: nn.Module, args: Namespace) -> list[dict[str, Any]]:
    """SGD's settings for each kind of parameter. `ratio` is a group's rate over the peak rate."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    plain = {"ratio": 1, "momentum": args.momentum}
    if args.recipe == "original":
        return [{**plain, "params": trained}]
    biases, head, filters = ([p for p in trained if p.ndim == ndim] for ndim in (1, 2, 4))
    sgd = {**plain, "nesterov": args.momentum > 0, "weight_decay": WEIGHT_DECAY}
    muon = {"ratio": MUON_RATIO, "momentum": MUON_MOMENTUM, "nesterov": True, "orthogonal": True}
    return [
        {**sgd, "params": biases, "ratio": BIAS_RATIO, "weight_decay": WEIGHT_DECAY / BIAS_RATIO},
        {**sgd, "params": head},
        {**(muon if args.optimizer == "muon" else sgd), "params": filters},
    ]


class MuonSGD(torch.optim.Optimizer):
    """SGD with momentum. Groups marked `orthogonal` follow Muon (Keller Jordan and others, 2024).

    A filter bank's gradient is dominated by a few directions. Muon gives all of its directions
    about the same length, so the rare ones are learnt as early as the common ones.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        defaults = {"lr": 0.0, "nesterov": False, "weight_decay": 0.0, "orthogonal": False}
        super().__init__(groups, defaults)
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                gradient = weight.grad.add(weight, alpha=group["weight_decay"])
                update = self.state[weight]["velocity"].mul_(group["momentum"]).add_(gradient)
                if group["nesterov"]:
                    update = gradient.add_(update, alpha=group["momentum"])
                if group["orthogonal"]:
                    update = orthogonalise(update.flatten(1)).view(weight.shape)
                    # BatchNorm hides a filter's length, so fixing it takes the place of decay.
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                weight.sub_(update, alpha=group["lr"])


def orthogonalise(matrix: Tensor) -> Tensor:
    """Move the singular values towards 1, by three Newton-Schulz steps with Muon's constants."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.7750 * gram) @ matrix
    return matrix

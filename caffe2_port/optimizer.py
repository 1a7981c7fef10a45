"""Caffe2's SGD, which differs from PyTorch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9


class Caffe2SGD(torch.optim.Optimizer):
    """Nesterov momentum with the learning rate inside it:

        change = learning rate * (gradient + decay * weight)
        momentum = 0.9 * momentum + change
        weight = weight - (change + 0.9 * momentum)

    torch.optim.SGD applies the learning rate after the momentum instead, so the two agree only
    until the learning rate first changes. Weights and BatchNorm's scales decay; biases do not.
    """

    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        weights, biases = split_off_biases(dict(model.named_parameters()))
        groups = [{"params": weights, "decay": weight_decay}, {"params": biases, "decay": 0}]
        super().__init__(groups, {"lr": 0.0})  # the schedule sets it before each step
        for weight in model.parameters():
            self.state[weight]["momentum"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:  # they are frozen, or the model has no biases
                continue
            gradients = [weight.grad for weight in weights]
            momentum = [self.state[weight]["momentum"] for weight in weights]
            # Each call works on a whole list of tensors, which saves many GPU kernel launches.
            change = torch._foreach_add(gradients, weights, alpha=group["decay"])
            torch._foreach_mul_(change, group["lr"])
            torch._foreach_mul_(momentum, MOMENTUM)
            torch._foreach_add_(momentum, change)
            # Caffe2 writes this as 1.9 x the new momentum - 0.9 x the old.
            torch._foreach_add_(change, momentum, alpha=MOMENTUM)
            torch._foreach_sub_(weights, change)


def split_off_biases(named: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    biases = [tensor for name, tensor in named.items() if name.endswith("bias")]
    others = [tensor for name, tensor in named.items() if not name.endswith("bias")]
    return others, biases


def state_from_momentum(momentum: dict[str, Tensor]) -> dict[str, Any]:
    """Build Caffe2SGD's saved state from each parameter's momentum, given in the model's order."""
    weights, biases = split_off_biases(momentum)
    state = {number: {"momentum": tensor} for number, tensor in enumerate(weights + biases)}
    numbers = list(state)
    groups = [{"params": numbers[: len(weights)]}, {"params": numbers[len(weights) :]}]
    return {"class": Caffe2SGD.__name__, "state": state, "param_groups": groups}

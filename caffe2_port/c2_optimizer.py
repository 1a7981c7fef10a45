"""Caffe2's SGD and its schedule."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from plumbing import UsageError

MOMENTUM = 0.9


def learning_rate(base: float, step: int, steps_per_epoch: int) -> float:
    """At step 0, 1, 2... Caffe2 counts from 1, so the first drop is on the 30th epoch's last."""
    return base * 0.1 ** ((step + 1) // (30 * steps_per_epoch))


class Caffe2SGD(torch.optim.Optimizer):
    """Nesterov momentum with the learning rate inside it.

    torch.optim.SGD keeps it outside, so the two agree only until the learning rate first changes.
    Weights and BatchNorm's scales decay; biases do not.
    """

    def __init__(
        self, network: nn.Module, weight_decay: float, momentum: dict[str, Tensor] | None = None
    ) -> None:
        named = dict(network.named_parameters())
        biases = [weight for name, weight in named.items() if name.endswith("bias")]
        others = [weight for name, weight in named.items() if not name.endswith("bias")]
        groups = [{"params": others, "decay": weight_decay}, {"params": biases, "decay": 0}]
        super().__init__(groups, {"lr": 0.0})
        self.momentum = {name: torch.zeros_like(weight) for name, weight in named.items()}
        for name, weight in named.items():
            self.state[weight]["momentum"] = self.momentum[name]
        if momentum:
            self.load_momentum(momentum)

    def load_momentum(self, saved: dict[str, Tensor]) -> None:
        """Take it by parameter name, as Caffe2's checkpoints and ours hold it."""
        for name, momentum in self.momentum.items():
            if name not in saved or saved[name].shape != momentum.shape:
                raise UsageError(f"the checkpoint lacks the optimizer's momentum for {name}")
            momentum.copy_(saved[name])

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:  # they are frozen, or the network has no biases
                continue
            # Each call works on a whole list of tensors, which spares a GPU a thousand launches.
            momentum = [self.state[weight]["momentum"] for weight in weights]
            change = torch._foreach_add([w.grad for w in weights], weights, alpha=group["decay"])
            torch._foreach_mul_(change, group["lr"])
            torch._foreach_mul_(momentum, MOMENTUM)
            torch._foreach_add_(momentum, change)
            # Caffe2 writes this as 1.9 x the new momentum - 0.9 x the old.
            torch._foreach_add_(change, momentum, alpha=MOMENTUM)
            torch._foreach_sub_(weights, change)

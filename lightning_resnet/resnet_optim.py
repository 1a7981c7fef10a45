"""The three schedules, and the optimizers that --optimizer names."""

from __future__ import annotations

import math
from argparse import Namespace
from typing import Any

import torch
from torch import nn


def rate_factor(args: Namespace, step: int, steps_per_epoch: int, total_steps: float) -> float:
    """What --lr is multiplied by at optimizer step 0, 1, 2...

    It depends only on the optimizer step, so accumulation and replicas cannot shift the schedule.
    """
    epochs = step / steps_per_epoch
    if args.lr_scheduler_freq:  # the decay is constant between its updates
        updates: float = math.floor(epochs * args.lr_scheduler_freq + 1e-9)
        last_update = updates / args.lr_scheduler_freq  # in epochs
    else:  # one update an epoch, spread smoothly over its steps
        updates = last_update = epochs

    if args.lr_schedule == "cosine":
        decay = (1 + math.cos(math.pi * last_update * steps_per_epoch / total_steps)) / 2
    elif args.lr_schedule == "step":
        drops = sum(last_update >= drop for drop in args.lr_epoch_decay)
        decay = args.lr_decay**drops
    else:
        decay = args.lr_decay**updates

    # The warm-up rises at every step. Otherwise the rate would be 0 until the first update.
    warm_up = min(1, epochs / args.warmup_epoch) if args.warmup_epoch else 1
    return decay * warm_up


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and normalisation scales, the one-dimensional parameters, get no weight decay."""
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]


def optimizer_options(args: Namespace) -> dict[str, float]:
    """The arguments that PyTorch's optimizers and PopTorch's have in common."""
    options = {"lr": args.lr, "weight_decay": args.weight_decay}
    if args.optimizer != "adamw":
        options["momentum"] = args.momentum
    if not args.optimizer.startswith("sgd"):
        options["eps"] = args.optimizer_eps
    if args.optimizer.startswith("rmsprop"):
        options["alpha"] = args.rmsprop_decay
    return options


class TFRMSprop(torch.optim.Optimizer):
    """TensorFlow's form: the mean square starts at 1, eps is under the root, and the learning
    rate is inside the momentum."""

    def __init__(self, params: Any, **defaults: float) -> None:
        super().__init__(params, defaults)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None  # Lightning runs forward and backward in here
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, self.state[weight], group)
        return loss

    @torch.no_grad()
    def _update(self, weight: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state.update(square=torch.ones_like(weight), momentum=torch.zeros_like(weight))
        gradient = weight.grad.add(weight, alpha=group["weight_decay"])
        state["square"].lerp_(gradient.square(), 1 - group["alpha"])
        root = (state["square"] + group["eps"]).sqrt()
        state["momentum"].mul_(group["momentum"]).addcdiv_(gradient, root, value=group["lr"])
        weight.sub_(state["momentum"])


OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "sgd_combined": torch.optim.SGD,  # it differs only in how an IPU stores its momentum
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "rmsprop_tf": TFRMSprop,
}

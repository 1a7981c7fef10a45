"""The optimizer's parameter groups, and its state at the start of a run or a resume."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from elastic_architectures import head_names
from elastic_flags import Config
from plumbing import UsageError, load_optimizer


def parameter_groups(model: nn.Module, args: Config) -> list[dict[str, Any]]:
    """One group for each pair of a peak learning rate and a weight decay.

    The head takes --head-lr-factor. AdamW's strong decay spares biases, norms and embeddings.
    """
    head = {
        weight for name in head_names(model) for weight in model.get_submodule(name).parameters()
    }
    spared: set[str] = getattr(model, "no_weight_decay", set)()  # timm's name their embeddings
    groups = defaultdict(list)
    for name, weight in model.named_parameters():
        lr = args.lr * args.head_lr_factor if weight in head else args.lr
        is_matrix = weight.ndim > 1 and name not in spared
        decay = args.weight_decay if is_matrix or args.optimizer == "sgd" else 0.0
        groups[lr, decay].append(weight)
    return [
        {"params": weights, "lr": lr, "weight_decay": decay}
        for (lr, decay), weights in groups.items()
    ]


def prepare_optimizer(optimizer: Optimizer, saved: Mapping[str, Any] | None, kind: str) -> None:
    """Give the optimizer its first state, or the `saved` one of an optimizer of this `kind`."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("create_optimizer: LBFGS repeats each forward pass, which a step does not")
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["fused"]:
        set_momentum(optimizer, None)
    if saved is None:
        return
    if type(optimizer).__name__ != kind:
        raise UsageError(
            f"cannot resume: create_optimizer gives {type(optimizer).__name__}, not {kind}.\n"
            "Undo the change, or choose another --output for a new run."
        )
    groups = [dict(group) for group in saved.get("param_groups", [])]
    for group, own in zip(groups, optimizer.param_groups):  # older checkpoints lack some keys
        group.update({key: value for key, value in own.items() if key not in group})
    load_optimizer(optimizer, {**saved, "param_groups": groups})


def set_momentum(optimizer: Optimizer, saved: dict[str, Any] | None) -> None:
    """Give SGD a saved optimizer's momentum, or zeros.

    Fused SGD needs the zeros: a first step that fp16 skips would leave its buffers unset.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    if saved:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        for weight, number in zip(weights, numbers):
            momentum = saved["state"].get(number, {}).get("momentum_buffer")
            if momentum is not None:
                optimizer.state[weight]["momentum_buffer"].copy_(momentum)

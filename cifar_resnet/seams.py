"""Take on what train.py's seams return, and refuse by name what could only go quietly wrong."""

from __future__ import annotations

import random
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from plumbing import UsageError, shortage


def forward_problem(model: nn.Module, images: Tensor, num_classes: int) -> str | None:
    """Why the model cannot classify these images, if it cannot. It is left in eval mode."""
    try:
        with torch.no_grad():
            logits = model.eval()(images)
    except (AssertionError, RuntimeError, ValueError) as error:
        if shortage(error):
            raise
        return str(error).partition("\n")[0] or type(error).__name__
    if not isinstance(logits, Tensor):
        return f"it returns a {type(logits).__name__}, not a tensor of logits"
    if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < num_classes:
        return f"it returns shape {list(logits.shape)} for {num_classes} classes"
    return None


def choose_memory_format(model: nn.Module, images: Tensor, num_classes: int) -> None:
    """Use channels-last, where convolutions are fastest, unless the model cannot take it.

    One that calls `x.view(n, -1)` cannot. It keeps the usual layout, and gets its input so.
    """
    lay_out_weights(model, torch.channels_last)
    if not forward_problem(model, images.to(memory_format=torch.channels_last), num_classes):
        return
    lay_out_weights(model, torch.contiguous_format)
    model.register_forward_pre_hook(_make_contiguous)
    problem = forward_problem(model, images, num_classes)
    if problem:
        raise UsageError(f"create_model's model fails on shape {list(images.shape)}: {problem}")


def lay_out_weights(model: nn.Module, memory_format: torch.memory_format) -> None:
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.clone(memory_format=memory_format)


def _make_contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # With one channel, `contiguous` would keep the strides of channels-last.
    return inputs[0].clone(memory_format=torch.contiguous_format)


def count_layers(model: nn.Module) -> dict[str, int]:
    """For a checkpoint. Weights alone would not show that, say, ReLU has become GELU."""
    leaves = [layer for layer in model.modules() if not list(layer.children())]
    return dict(Counter(type(layer).__name__ for layer in leaves))


def check_layers(model: nn.Module, saved: Mapping[str, int] | None) -> None:
    layers = count_layers(model)
    if saved and saved != layers:
        changed = sorted({name for name, _ in saved.items() ^ layers.items()})
        raise UsageError(
            f"create_model's model differs from the checkpoint's in its {', '.join(changed)} "
            "layers.\nUndo the edit, or choose another --output for a new run."
        )


def follow_schedule(optimizer: Optimizer, model: nn.Module, peak: float) -> None:
    """Give each group a `ratio` to the schedule, so that it peaks at its own learning rate."""
    optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in optimized:
            raise UsageError(
                f"create_optimizer leaves out {name}, which would never train; "
                "add it to a group, or freeze it with requires_grad_(False)"
            )
    for group in optimizer.param_groups:
        own = float(group["lr"]) / peak if group["lr"] and peak else 1.0
        group["ratio"] = group.get("ratio", 1) * own


def set_learning_rate(optimizer: Optimizer, rate: float | Tensor) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["ratio"]


def logged_ratio(optimizer: Optimizer) -> float:
    """The `ratio` of the group whose learning rate is logged: the one that follows --lr, if any."""
    ratios = [group["ratio"] for group in optimizer.param_groups]
    return 1.0 if 1 in ratios else ratios[0]


def check_mean_loss(
    compute_loss: Callable[..., Tensor], args: Namespace, outputs: int, device: torch.device
) -> None:
    """A mean stays as it is when the batch is repeated. A sum would scale the learning rate."""
    logits = torch.linspace(-1, 1, 2 * outputs, device=device).view(2, outputs)
    labels = torch.tensor([0, outputs - 1], device=device)
    once = compute_loss(logits, labels, args)
    repeated = compute_loss(logits.repeat(8, 1), labels.repeat(8), args)
    if once.ndim > 0 or repeated.abs() > 4 * once.abs():
        raise UsageError("compute_loss must return one number, the mean over the batch")


def seed_everything(*numbers: int) -> None:
    """Seed each generator that a model or a loss may draw from, so that a resume draws the same."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)

"""Take on the model and the optimizer that the seams return, whatever they are.

This is a shared file: it is the same in every example that has it, and runs on Python 3.8.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from plumbing import UsageError, first_line, is_out_of_memory
from ranks import world_size

# The keys of an optimizer's group that follow the step or the device, and not the recipe.
OF_THIS_PROCESS = ("params", "lr", "lr_as_set", "fused", "foreach", "capturable")


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Then each layer has its own mode back, so a frozen one stays so."""
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            layer.train(training)


def choose_memory_format(model: nn.Module, sample: Tensor, num_classes: int) -> None:
    """Try the model, with its weights loaded, and leave it in the fastest layout that it can take.

    That is channels-last, unless it calls `x.view(n, -1)` or PyTorch gets its gradients wrong: on
    MPS for BatchNorm, and on CUDA before 2.14 for padded average pooling.
    """
    if not model.training:  # a whole model in eval mode, as some libraries return it
        model.train()
    _lay_out(model, torch.channels_last)
    with _PaddedPooling() as pooling:
        problem = _problem(model, sample.to(memory_format=torch.channels_last), num_classes)
    wrong_on_cuda = pooling.seen and sample.is_cuda and torch.__version__ < "2.14"
    if problem or wrong_on_cuda or sample.device.type == "mps":
        _lay_out(model, torch.contiguous_format)
        model.register_forward_pre_hook(_make_contiguous)
        problem = _problem(model, sample, num_classes)
    if problem:
        size = sample.shape[-1]
        raise UsageError(f"create_model's model fails at an image size of {size}: {problem}")


def _lay_out(model: nn.Module, memory_format: torch.memory_format) -> None:
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.clone(memory_format=memory_format)


def _make_contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # With one channel, `contiguous` would keep the strides of channels-last.
    return inputs[0].clone(memory_format=torch.contiguous_format)


def _problem(model: nn.Module, images: Tensor, num_classes: int) -> str | None:
    try:
        with torch.no_grad(), evaluating(model):
            logits = model(images)
    except (AssertionError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    if not isinstance(logits, Tensor):
        return f"it returns a {type(logits).__name__}, not a tensor of logits"
    if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < num_classes:
        return f"it returns shape {list(logits.shape)} for {num_classes} classes"
    return None


class _PaddedPooling(TorchFunctionMode):
    """Notices padded average pooling, which a model may call without having a layer for it."""

    seen = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.avg_pool2d and np.any(args[3] if len(args) > 3 else kwargs.get("padding")):
            self.seen = True
        return func(*args, **kwargs)


def replicate(model: nn.Module, sample: Tensor) -> Any:
    """Wrap the model so that backward averages the ranks' gradients. One rank needs no wrapper.

    The wrapper knows only the weights that are trainable now, so make one for each epoch.
    """
    if world_size() == 1:
        return model
    model.zero_grad()
    with evaluating(model):
        model(sample).sum().backward()
    unused = any(each.requires_grad and each.grad is None for each in model.parameters())
    replicated = nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
    # After its first pass, the wrapper changes the order in which it sums the gradients.
    # Throwing that pass away makes a resumed run round exactly as an uninterrupted one.
    with evaluating(model):  # a block of its own, since some models cache until they train again
        replicated(sample).sum().backward()
    model.zero_grad()
    return replicated


def adopt_optimizer(
    optimizer: Optimizer, model: nn.Module, peak: float, saved: Mapping[str, Any] | None = None
) -> None:
    """Tie each group to the schedule by a `ratio`, so that it peaks at its own learning rate.

    `saved` is the `optimizer_state` of a run that is being resumed.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("create_optimizer: LBFGS repeats each forward pass, which a step does not")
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
        group["settings"] = _settings(group)  # as created: some optimizers change their groups
        if isinstance(optimizer, torch.optim.SGD) and group.get("fused") and group["momentum"]:
            for weight in group["params"]:  # it fails on a mix of set and unset buffers
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    if saved:
        _load_optimizer(optimizer, saved)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in OF_THIS_PROCESS}


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    return {"class": type(optimizer).__name__, **optimizer.state_dict()}


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    def refuse(difference: str) -> NoReturn:
        raise UsageError(
            f"cannot resume: create_optimizer's optimizer is not the checkpoint's ({difference}).\n"
            "Undo the edit, or choose another --output for a new run."
        )

    if saved["class"] != type(optimizer).__name__:
        refuse(f"that one is {saved['class']}")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != [len(group["params"]) for group in saved["param_groups"]]:
        refuse("it has other groups of weights")
    groups = []
    for own, theirs in zip(optimizer.state_dict()["param_groups"], saved["param_groups"]):
        for key, value in theirs.get("settings", _settings(theirs)).items():
            if own["settings"].get(key, value) != value:
                refuse(f"{'its learning rate' if key == 'ratio' else key} has changed")
        groups.append({**own, **_settings(theirs), "params": theirs["params"]})
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    for weight, state in optimizer.state.items():
        for key, value in state.items():  # fused optimizers walk both in memory order
            if torch.is_tensor(value) and value.ndim and value.shape == weight.shape:
                state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if "initial_lr" in group or group["lr"] is not group.get("lr_as_set", group["lr"]):
            raise UsageError(
                "something else sets the optimizer's learning rate, and would be overruled; "
                "put your schedule into the function learning_rate"
            )
        if isinstance(group["lr"], Tensor):  # a CUDA graph reads it from there
            group["lr"].fill_(rate * group["ratio"])
        else:
            group["lr"] = rate * group["ratio"]
        group["lr_as_set"] = group["lr"]


def describe_optimizer(optimizer: Optimizer, peak: float) -> str:
    peaks = sorted({peak * group["ratio"] for group in optimizer.param_groups})
    rates = " and ".join(f"{each:g}" for each in peaks)
    return f"{type(optimizer).__name__}, peak learning rate {rates}"


def logged_learning_rate(optimizer: Optimizer, rate: float) -> float:
    """At the schedule's `rate`, that of the group which follows --lr, or else of the first."""
    ratios = [group["ratio"] for group in optimizer.param_groups]
    return rate if 1 in ratios else rate * ratios[0]

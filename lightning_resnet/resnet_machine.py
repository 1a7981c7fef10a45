"""Fit a run to its machine: the precision, the workers and the settings that make it fast."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn

from plumbing import (
    choose_device,  # noqa: F401 (also importable from here)
    keep_freed_memory,
    shortage,
)


def choose_precision(name: str, device: torch.device, batch_norm: bool = True) -> str:
    """Take half precision only where the hardware has it: emulated, it is slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        if generation >= 8 and not batch_norm:  # PyTorch keeps cuDNN's BatchNorm from bf16
            return "bf16"
        return "fp16" if generation >= 7 else "fp32"
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    native = features.get("avx512_bf16") or features.get("amx_bf16")
    return "bf16" if native and device.type == "cpu" else "fp32"


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


def choose_workers(device: torch.device, local_processes: int) -> int:
    """Loader processes per rank. A GPU needs many; on a CPU they take cores from the model."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cores = (cores or 1) // local_processes
    return own_cores // 8 if device.type == "cpu" else min(max(own_cores - 1, 1), 16)


@torch.no_grad()
def choose_memory_format(model: nn.Module, image_size: int) -> torch.memory_format:
    """Channels-last, which is faster, unless the model cannot take it, as `x.view` cannot."""
    images = torch.zeros(1, 3, image_size, image_size).to(memory_format=torch.channels_last)
    modes = {layer: layer.training for layer in model.modules()}
    try:
        model.eval()(images)
    except RuntimeError as error:
        if shortage(error):
            raise
        return torch.contiguous_format
    finally:
        for layer, training in modes.items():
            layer.training = training
    return torch.channels_last


def tune(device: torch.device) -> None:
    """Change the process-wide settings that make training faster on this device."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    else:
        keep_freed_memory()

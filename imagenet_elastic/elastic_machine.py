"""Fit a run to its machine: the precision, the workers and the settings that make it fast."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch
from torch import nn

from plumbing import (
    autocast,  # noqa: F401 (also importable from here)
    choose_device,  # noqa: F401 (also importable from here)
    keep_freed_memory,
)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return [layer for layer in model.modules() if isinstance(layer, kinds)]


def choose_precision(name: str, device: torch.device, model: nn.Module) -> str:
    """Take half precision only where the hardware has it: emulated, it is slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        if generation < 7:
            return "fp32"
        # PyTorch gives BatchNorm to cuDNN in fp16, but not in bf16.
        return "bf16" if generation >= 8 and not batch_norms(model) else "fp16"
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    native = features.get("avx512_bf16") or features.get("amx_bf16")
    # Depthwise convolutions do too little arithmetic to repay a CPU for the casts.
    depthwise = any(isinstance(m, nn.Conv2d) and m.groups == m.in_channels for m in model.modules())
    return "bf16" if native and device.type == "cpu" and not depthwise else "fp32"


def choose_workers(device: torch.device, local_processes: int) -> int:
    """Loader processes per rank. A GPU needs many; on a CPU they take cores from the model."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cores = (cores or 1) // local_processes
    return own_cores // 8 if device.type == "cpu" else min(max(own_cores - 1, 1), 16)


def tune(device: torch.device) -> None:
    """Change the process-wide settings that make training faster on this device."""
    # AdamW gives this warning at every step that is not recorded, such as the first.
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        keep_freed_memory()

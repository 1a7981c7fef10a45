"""Fit a run to its machine: the precision, the workers and the settings that make it fast."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn

from plumbing import (
    autocast,  # noqa: F401 (also importable from here)
    choose_device,  # noqa: F401
    keep_freed_memory,
)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(name: str, device: torch.device) -> str:
    """Take half precision only where the hardware has it: emulated, it is slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    native = features.get("avx512_bf16") or features.get("amx_bf16")
    return "bf16" if native and device.type == "cpu" else "fp32"


def choose_workers(device: torch.device, local_processes: int) -> int:
    """Loader processes per rank. A GPU needs many; on a CPU they take cores from the model."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own = (cores or 1) // local_processes
    return own // 8 if device.type == "cpu" else min(max(own - 1, 1), 16)


def lay_out(frozen: nn.Module, precision: str) -> None:
    """Store the matrices as their products want them. Autocast would cast them in every call."""
    for layer in frozen.modules():
        if isinstance(layer, nn.Linear):
            weight = layer.weight.to(DTYPES[precision])
            by_column = weight.is_cpu and precision == "fp32"  # a few percent faster there
            layer.weight.data = weight.T.contiguous().T if by_column else weight


def tune(device: torch.device) -> None:
    """Change the process-wide settings that make extraction faster on this device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # its 10-bit fractions move fp32 features by 1e-4
    else:
        keep_freed_memory()

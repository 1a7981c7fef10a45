"""Fit a run to its machine: the device, the precision and the settings that make them fast."""

from __future__ import annotations

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if not present[name]:
        raise ValueError(f"--device {name}: PyTorch finds no such device here; try --device cpu")
    if name == "cuda" and local_rank >= torch.cuda.device_count():
        raise ValueError(f"there are more processes than GPUs ({torch.cuda.device_count()})")
    if name == "mps" and local_rank > 0:
        raise ValueError("MPS serves one process; several need --device cpu")
    return torch.device(name, local_rank) if name == "cuda" else torch.device(name)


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
    share = (cores or 1) // local_processes
    return share // 8 if device.type == "cpu" else min(max(share - 1, 1), 16)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


def lay_out(frozen: nn.Module, precision: str) -> None:
    """Store the matrices as their products want them. Autocast would cast them in every call."""
    for layer in frozen.modules():
        if isinstance(layer, nn.Linear):
            weight = layer.weight.to(DTYPES[precision])
            by_column = weight.is_cpu and precision == "fp32"  # a few percent faster there
            layer.weight.data = weight.T.contiguous().T if by_column else weight


def tune(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # its 10-bit fractions move fp32 features by 1e-4
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed memory. Otherwise each step returns its activations to the system, and the
        # next one faults them in again, page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 1 << 30)  # M_MMAP_THRESHOLD, bytes
        libc.mallopt(-1, (1 << 31) - 1)  # M_TRIM_THRESHOLD, bytes

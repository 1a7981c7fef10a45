"""Fit a run to its machine: the precision, and the settings that make it fast."""

from __future__ import annotations

from typing import Any

import torch

from plumbing import (
    autocast,  # noqa: F401 (also importable from here)
    choose_device,  # noqa: F401 (also importable from here)
    keep_freed_memory,
)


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


def tune(device: torch.device) -> None:
    """Change the process-wide settings that make training faster on this device."""
    if device.type == "cuda":
        # No cuDNN autotuning: its five seconds would outlast the whole of training.
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()

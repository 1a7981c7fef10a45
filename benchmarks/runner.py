"""Run the baseline and the examples as whole processes, and print what they measured."""

from __future__ import annotations

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
Result = dict[str, Any]


def run(*command: object) -> Result:
    """Run Python. Return its output, its wall and CPU time, and its peak memory on the host."""
    words = [str(word) for word in command]
    print("$ python", *words, file=sys.stderr, flush=True)
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"{printed}\nThat command failed.")
    cpu = usage.ru_utime + usage.ru_stime
    times = f"{seconds:.0f} s, and {cpu:.0f} s of CPU time"
    print(*printed.splitlines()[-3:], times, sep="\n", file=sys.stderr, flush=True)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)  # bytes
    return {"printed": printed, "wall": seconds, "cpu": cpu, "peak_gb": peak / 1e9}


def plain(device: str, *flags: object) -> Result:
    measured = run(ROOT / "benchmarks" / "plain.py", *flags, "--device", device)
    return json.loads(measured["printed"].splitlines()[-1]) | measured


def example(device: str, name: str, *flags: object) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        measured = run(ROOT / name / "train.py", *flags, "--device", device, "--output", folder)
        return json.loads(Path(folder, "result.json").read_text()) | measured


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The mean, with the range if there are several."""
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ({min(values):.{digits}f} to {max(values):.{digits}f})" if values[1:] else mean


def table(*heads: str) -> None:
    print()
    row(*heads)
    row(*["---"] * len(heads))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def machine(device: str = "cpu") -> str:
    info = Path("/proc/cpuinfo")
    cpu_info = dict(
        re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.M)
    )
    name = cpu_info.get("model name", platform.processor())
    name += (
        f" (family {cpu_info['cpu family']}, model {cpu_info['model']})"
        if "model" in cpu_info
        else ""
    )
    native = {"avx512_bf16", "amx_bf16"} & set(cpu_info.get("flags", "").split())
    if device == "cuda":  # ask in another process, so that this one takes no GPU memory
        card = run("-c", "import torch; print(torch.cuda.get_device_name())")["printed"].strip()
        name = f"{card} on {name}"
    return (
        f"{name}, {os.cpu_count()} cores, {'with' if native else 'no'} native bf16; Python "
        f"{platform.python_version()}, torch {version('torch')}, "
        f"torchvision {version('torchvision')}"
    )

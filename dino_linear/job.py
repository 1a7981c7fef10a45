"""Set up a run's device and processes, handle SIGTERM, and copy what it prints to a file.

The processes are numbered from 0, and a process's number is its rank. All ranks must call a gather
or a broadcast together. Without torchrun there is one rank.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO, TypeVar

import torch
import torch.distributed as dist

from common.meters import rank, say, world_size

from flags import UsageError

T = TypeVar("T")


def set_up_device(device: str) -> None:
    """From here on, "cuda" means this process's own GPU."""
    if device == "cuda":
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if local_rank >= torch.cuda.device_count():
            raise UsageError("there are more processes than GPUs; start fewer")
        torch.cuda.set_device(local_rank)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # it would move fp32 features by 1e-4
        return
    if not torch.cuda.is_available() and torch.cuda.device_count():
        say("note: there is a GPU, but PyTorch cannot use it; its driver may be too old")
    if platform.libc_ver()[0] == "glibc":
        # Make glibc keep freed memory. By default it returns each pass's activations to the
        # system and then allocates them again, which is slow.
        ctypes.CDLL(None).mallopt(-3, 2**30)  # M_MMAP_THRESHOLD, in bytes
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD, in bytes


@contextmanager
def process_group(device: str) -> Iterator[None]:
    """Join the other ranks, if torchrun started this process."""
    has_nccl = device == "cuda" and dist.is_nccl_available()  # Windows has none
    try:
        if "LOCAL_RANK" in os.environ:
            # The others may wait long for rank 0, which may itself wait for the cache's lock.
            backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
            dist.init_process_group(backend, timeout=timedelta(hours=12))
        yield
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        if isinstance(error, dist.DistError) or re.search("gloo|pair closure", cause, re.I):
            raise OSError(f"rank {rank()} lost a peer: {cause}") from error
        raise
    leave_group()  # not after an error: NCCL would wait for peers that wait for us


def leave_group() -> None:
    """From here on, this process is alone, and so it is rank 0."""
    if "LOCAL_RANK" in os.environ and dist.is_initialized():
        dist.destroy_process_group()


def broadcast(value: T) -> T:
    """Return rank 0's value on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, 0)
    return box[0]


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """End as on Ctrl-C, but with status 143. The cache then keeps what has been extracted."""
    if threading.current_thread() is not threading.main_thread():  # only it may set a handler
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


class Tee:
    """Stands in for standard output, and also writes to a file."""

    def __init__(self, console: TextIO, file: TextIO) -> None:
        self.console, self.file = console, file

    def __getattr__(self, name: str) -> Any:
        return getattr(self.console, name)

    def write(self, text: str) -> int:
        self.file.write(text)
        return self.console.write(text)


@contextmanager
def also_printing_to(path: Path) -> Iterator[None]:
    with path.open("a", buffering=1, encoding="utf-8", errors="replace") as file:
        tee: Any = Tee(sys.stdout, file)
        with redirect_stdout(tee):
            yield

"""How the processes of a job act together: joining, voting, sharing values, and stopping.

The processes are numbered from 0, and a process's number is its rank. A node is one machine.
All ranks must call a vote, a gather or a broadcast together. Without torchrun there is one rank.
"""

from __future__ import annotations

import ctypes
import gc
import os
import platform
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive past its end

from common.locking import folder_lock
from common.meters import rank, say, world_size

from flags import UsageError

T = TypeVar("T")
SIGTERM_STATUS = 128 + signal.SIGTERM  # not 0, or a launcher would call the job done


def local_rank() -> int:
    """This process's number on its node."""
    return int(os.environ.get("LOCAL_RANK", 0))


def set_up_device(device: str) -> None:
    """From here on, "cuda" means this process's own GPU."""
    if device == "cuda":
        if local_rank() >= torch.cuda.device_count():
            raise UsageError("there are more processes than GPUs; start fewer")
        torch.cuda.set_device(local_rank())
        torch.backends.cudnn.benchmark = True
        return
    if not torch.cuda.is_available() and torch.cuda.device_count():
        say("note: there is a GPU, but PyTorch cannot use it; its driver may be too old")
    if platform.libc_ver()[0] == "glibc":
        # By default, glibc returns each step's activations to the system, which is slow.
        ctypes.CDLL(None).mallopt(-3, 2**30)  # M_MMAP_THRESHOLD, in bytes
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD, in bytes


@contextmanager
def locked(*folders: Path) -> Iterator[None]:
    """Keep other jobs out of these folders, on every node."""
    with ExitStack() as locks:
        if local_rank() == 0:
            for folder in sorted({each.resolve() for each in folders}):
                locks.enter_context(folder_lock(folder, job_name()))
        yield


def job_name() -> str:
    """The same on all nodes of a job and across its restarts, and different between jobs."""
    if "LOCAL_RANK" not in os.environ:
        return ""
    name = os.environ.get("TORCHELASTIC_RUN_ID", "none")  # "none" without --rdzv-id
    return name if name != "none" else "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)


@contextmanager
def process_group(device: str, backend: str | None, seconds: float) -> Iterator[None]:
    """Join the other ranks, if torchrun started this process."""
    has_nccl = device == "cuda" and dist.is_nccl_available()  # Windows has none
    if backend == "nccl" and not has_nccl:
        raise UsageError("--dist-backend nccl needs GPUs and NCCL; leave it out, or use gloo")
    if "LOCAL_RANK" not in os.environ:
        yield
        return
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    # With both backends, a vote goes over gloo, and does not wait for the GPU.
    backend = "cpu:gloo,cuda:nccl" if has_nccl and backend != "gloo" else "gloo"
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=seconds))
        yield
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        if isinstance(error, dist.DistError) or re.search("gloo|pair closure", cause, re.I):
            raise OSError(f"rank {rank()} lost a peer: {cause}") from error
        raise
    gc.collect()  # a DDP wrapper that outlived the group would keep its threads running
    dist.destroy_process_group()  # not after an error: NCCL would wait for peers that wait for us


def _end_with_parent(parent: int) -> None:
    """kill -9 on torchrun leaves its workers running, and they would clash with a restart."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def anyone(*votes: bool) -> list[bool]:
    """For each question, whether any rank says yes. Signals and clocks differ between ranks."""
    tally = torch.tensor(votes, dtype=torch.int32)
    if world_size() > 1:
        dist.all_reduce(tally)
    return tally.bool().tolist()


def barrier() -> None:
    """Wait for all ranks. Unlike dist.barrier, summing a tensor on the CPU involves no GPU."""
    if world_size() > 1:
        dist.all_reduce(torch.zeros(1))


def broadcast(value: T, source: int = 0) -> T:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, source)
    return box[0]


def sync_buffers(model: torch.nn.Module) -> None:
    """Each rank's BatchNorm statistics come from its own images. Score and save rank 0's.

    DDP does the same before each step, so it does not matter to the result when a save happens.
    """
    if world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)


@contextmanager
def deferring_sigterm(received: threading.Event) -> Iterator[None]:
    """Within this block SIGTERM only sets the event, so that the loop can save between steps."""
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)

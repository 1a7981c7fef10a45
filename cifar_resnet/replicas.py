"""Start a process for each replica, give it a device, and let it join the others."""

from __future__ import annotations

import ctypes
import gc
import json
import logging
import platform
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # if first imported after the process group starts, it keeps it alive
import torch.multiprocessing as mp

from common.meters import gather, say, world_size

from flags import UsageError, explanation


def set_up_device(device: str, local_rank: int = 0) -> None:
    """Make "cuda" mean this process's own GPU. `local_rank` is its number on this machine."""
    if device == "cuda":
        if local_rank >= torch.cuda.device_count():
            raise UsageError("there are more replicas than GPUs; start fewer, or use --device cpu")
        # cuDNN's autotuning stays off: on runs this short, it would cost more time than it saves.
        torch.cuda.set_device(local_rank)
        return
    if local_rank == 0 and not torch.cuda.is_available() and torch.cuda.device_count():
        say("note: there is a GPU, but PyTorch cannot use it; its driver may be too old")
    if platform.libc_ver()[0] == "glibc":
        # Make glibc keep freed memory. Otherwise each step must get it from the system again.
        ctypes.CDLL(None).mallopt(-3, 2**30)  # M_MMAP_THRESHOLD, in bytes
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD, in bytes


def choose_precision(precision: str, device: str) -> str:
    """Resolve "auto" to half precision where that is faster. All ranks call this together."""
    if precision == "auto" and device == "cuda":
        has_bf16 = torch.cuda.get_device_capability()[0] >= 8  # Ampere or later
        precision = "bf16" if has_bf16 else "fp16"
    elif precision == "auto":
        cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # in recent PyTorch
        has_bf16 = device == "cpu" and any(map(cpu.get, ["avx512_bf16", "amx_bf16"]))
        precision = "bf16" if has_bf16 else "fp32"
    # If the ranks disagree, all use fp32: scaled fp16 gradients cannot be averaged with others.
    return precision if set(gather(precision)) == {precision} else "fp32"


@contextmanager
def process_group(device: str, **rendezvous: Any) -> Iterator[None]:
    """Join the other ranks. Without `rendezvous` arguments, torchrun's variables are used."""
    if device == "mps":
        raise UsageError("--device mps supports only one replica; start one, or use --device cpu")
    has_nccl = device == "cuda" and dist.is_nccl_available()  # Windows has none
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", **rendezvous)
        yield
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        if re.search("gloo|pair closure|NCCL error", cause, re.IGNORECASE):
            raise OSError(f"a replica lost its connection to another: {cause}") from error
        raise
    gc.collect()  # a DDP wrapper that outlived the group would keep its threads running
    dist.destroy_process_group()  # skipped after an error, when it could deadlock under NCCL


def sync_buffers(model: torch.nn.Module) -> None:
    """Copy rank 0's BatchNorm statistics to all ranks. Each had computed its own from its shard."""
    if world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)


def spawn(job: Callable[[], dict[str, Any]], device: str, count: int) -> dict[str, Any]:
    """Call `job` in `count` new processes, as torchrun would, and return rank 0's result.

    If one of them fails, the others are stopped.
    """
    # Hide the warning that PyTorch logs for each process that it stops.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with TemporaryDirectory() as name:
        folder = Path(name)
        replicas = mp.spawn(_replica, (job, device, count, folder), count, join=False, daemon=True)
        try:
            while not replicas.join():
                pass
        except mp.ProcessExitedException as ended:
            if (folder / "mistake").exists():
                raise UsageError(json.loads((folder / "mistake").read_text())) from None
            raise UsageError(f"a replica ended unexpectedly: {ended}") from None
        finally:
            for process in replicas.processes:
                process.terminate()
                process.join()
        return json.loads((folder / "result-0").read_text())


def _replica(rank: int, job: Callable[[], Any], device: str, count: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end without a traceback
    torch.set_num_threads(max(1, torch.get_num_threads() // count))  # the replicas split the cores
    store = dist.FileStore(str(folder / "store"), count)  # unlike a TCPStore, it needs no free port
    try:
        set_up_device(device, rank)
        with process_group(device, store=store, rank=rank, world_size=count):
            (folder / f"result-{rank}").write_text(json.dumps(job()))
    except Exception as error:
        if not explanation(error):
            raise
        # All replicas may raise the same error, so only the first is written for the parent.
        with suppress(FileExistsError), (folder / "mistake").open("x") as file:
            json.dump(explanation(error), file)
        sys.exit(2)

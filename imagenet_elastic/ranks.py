"""How the processes of a job act together: joining, voting, sharing values, and stopping.

The processes are numbered from 0, and a process's number is its rank. All ranks must call a
vote, a gather or a broadcast together. Without a process group, the job is this process alone.

This is a shared file: it is the same in all five examples, and runs on Python 3.8.
"""

from __future__ import annotations

import gc
import io
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive past its end
from torch import nn

from common.meters import say

T = TypeVar("T")
SIGTERM_STATUS = 128 + signal.SIGTERM  # not 0, or a launcher would call the job done


def from_launcher(name: str, alone: int) -> int:
    """One of torchrun's variables, or its value for a process that runs `alone`."""
    return int(os.environ.get(name, alone)) if "LOCAL_RANK" in os.environ else alone


@contextmanager
def process_group(
    device: torch.device,
    rank: int,
    size: int,
    seconds: float = 1800,
    backend: str | None = None,
    store: Any = None,
) -> Iterator[None]:
    """Join the other ranks, at `store` or where torchrun's variables say."""
    # With both backends, a vote goes over gloo, and does not wait for the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and backend != "gloo" else "gloo"
    with naming_lost_peers(rank):
        if size > 1:
            timeout = timedelta(seconds=seconds)
            dist.init_process_group(
                backend, timeout=timeout, world_size=size, rank=rank, store=store
            )
        yield
    if size > 1:  # not after an error: NCCL would wait for peers that wait for us
        gc.collect()  # a DDP wrapper that outlived the group would keep its threads running
        dist.destroy_process_group()


@contextmanager
def naming_lost_peers(rank: int) -> Iterator[None]:
    """Turn a failure to communicate into an OSError, with all of its cause."""
    try:
        yield
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        if re.search("gloo|pair closure|remote process", cause, re.I):
            raise OSError(f"rank {rank} lost a peer: {cause}") from error
        if isinstance(error, getattr(dist, "DistError", ())):  # torch 2.0 lacks it
            raise OSError(f"rank {rank} cannot communicate: {cause}") from error
        raise


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def anyone(*votes: bool) -> list[bool]:
    """For each question, whether any rank says yes. Signals and clocks differ between ranks."""
    if world_size() == 1:
        return list(votes)
    tally = torch.tensor(votes, dtype=torch.int32)
    dist.all_reduce(tally)
    return tally.bool().tolist()


def gather(value: T) -> list[T]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast(value: T, source: int = 0) -> T:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, source)
    return box[0]


def validation_keys(count: int, batch_size: int, rank: int, world_size: int) -> list[range]:
    """Whole batches are sharded, so an image has the same neighbours at any rank count."""
    starts = range(0, count, batch_size)[rank::world_size]
    return [range(start, min(start + batch_size, count)) for start in starts]


def sync_buffers(model: nn.Module) -> None:
    """Each rank's BatchNorm statistics come from its own images. Score and save rank 0's."""
    if world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)


def printing_once() -> AbstractContextManager[Any]:
    """A `with` block in which only rank 0's `print` is heard."""
    return nullcontext() if rank() == 0 else redirect_stdout(io.StringIO())


class Sigterm:
    """Within its `with` block SIGTERM is only noted, so that the loop can save between steps."""

    received = False

    def __enter__(self) -> Sigterm:
        self._before = signal.getsignal(signal.SIGTERM)
        self.listen()
        return self

    def listen(self) -> None:
        """Call this again after a framework has set a handler of its own."""
        self._handle(lambda *_: setattr(self, "received", True))

    def __exit__(self, *_: object) -> None:
        self._handle(self._before)

    def _handle(self, handler: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            signal.signal(signal.SIGTERM, handler)


def exit_after_saving(step: int) -> NoReturn:
    anyone(True)  # one process's exit makes a launcher end the rest, so wait until all have saved
    say(f"SIGTERM: saved at step {step}")
    raise SystemExit(SIGTERM_STATUS)

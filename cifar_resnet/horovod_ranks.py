"""The functions of ranks.py, for processes that horovodrun or poprun started."""

from __future__ import annotations

import io
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, NoReturn

import torch
from torch import nn

import ranks

try:
    import horovod.torch as hvd
except ImportError:  # --help needs no Horovod
    hvd = None


def join() -> None:
    if hvd is None:
        raise ModuleNotFoundError("this needs Horovod, which docs/horovod.md says how to install")
    hvd.init()


def rank() -> int:
    return hvd.rank()


def world_size() -> int:
    return hvd.size()


def anyone(*votes: bool) -> list[bool]:
    tally = hvd.allreduce(torch.tensor(votes, dtype=torch.int32), op=hvd.Sum)
    return tally.bool().tolist()


def gather(value: Any) -> list[Any]:
    return hvd.allgather_object(value)


def broadcast(value: Any) -> Any:
    return hvd.broadcast_object(value, root_rank=0)


def sync_weights(model: nn.Module) -> None:
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)


def sync_buffers(model: nn.Module) -> None:
    hvd.broadcast_parameters(dict(model.named_buffers()), root_rank=0)


def printing_once() -> AbstractContextManager[Any]:
    return nullcontext() if rank() == 0 else redirect_stdout(io.StringIO())


def exit_after_saving(step: int) -> NoReturn:
    anyone(True)  # one process's exit makes the launcher end the rest, so wait until all have saved
    ranks.exit_after_saving(step)

"""This process's place among the others. Without torchrun it is a cluster of one."""

from __future__ import annotations

import io
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from plumbing import (
    PEER_ERRORS,  # noqa: F401 (also importable from here)
    Sigterm,
    UsageError,
    naming_lost_peers,
)


class Cluster:
    def __init__(self) -> None:
        self.launched = "LOCAL_RANK" in os.environ
        variables = os.environ if self.launched else {}
        self.rank = int(variables.get("RANK", 0))
        self.local_rank = int(variables.get("LOCAL_RANK", 0))
        self.world_size = int(variables.get("WORLD_SIZE", 1))
        self.local_size = int(variables.get("LOCAL_WORLD_SIZE", 1))
        self._sigterm = Sigterm()
        self._control: Any = None  # a gloo group: its messages never wait for a GPU

    def job_name(self) -> str:
        """The same on all nodes of a job and across its restarts, and different between jobs."""
        if not self.launched:
            return f"process {os.getpid()} at {time.time()}"
        name = os.environ.get("TORCHELASTIC_RUN_ID", "none")  # "none" without --rdzv-id
        return name if name != "none" else "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)

    @contextmanager
    def connected(
        self, device: torch.device, backend: str | None, seconds: float
    ) -> Iterator[None]:
        if backend == "nccl" and device.type != "cuda":
            raise UsageError("--dist-backend nccl needs GPUs; leave it out, or use gloo")
        if self.launched:
            threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        with naming_lost_peers(self.rank):
            if self.world_size > 1:
                timeout = timedelta(seconds=seconds)
                dist.init_process_group(backend, timeout=timeout)
                self._control = dist.new_group(backend="gloo", timeout=timeout)
            yield
        if self.world_size > 1:  # not after an error: NCCL would wait for peers that wait for us
            dist.destroy_process_group()

    def deferring_sigterm(self) -> Sigterm:
        """A `with` block that only notes the signal. The ranks act on it between two steps."""
        return self._sigterm

    @property
    def signalled(self) -> bool:
        return self._sigterm.received

    @signalled.setter
    def signalled(self, value: bool) -> None:
        self._sigterm.received = value

    def anyone(self, *votes: bool) -> list[bool]:
        """A vote, for all ranks to call together: for each question, whether any says yes."""
        tally = torch.tensor(votes, dtype=torch.int32)
        if self.world_size > 1:
            dist.all_reduce(tally, group=self._control)
        return tally.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values

    def broadcast(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, source, group=self._control)
        return box[0]

    def sync_buffers(self, model: nn.Module) -> None:
        """Each rank's BatchNorm statistics come from its own images. Score and save rank 0's."""
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def printing_once(self) -> AbstractContextManager[Any]:
        """A `with` block in which only rank 0's `print` is heard."""
        return nullcontext() if self.rank == 0 else redirect_stdout(io.StringIO())


def replicate(model: nn.Module, sample: Tensor) -> DistributedDataParallel:
    """Wrap the model so that backward averages the ranks' gradients."""
    model.eval()(sample).sum().backward()
    unused = any(weight.requires_grad and weight.grad is None for weight in model.parameters())
    model.zero_grad()
    replicated = DistributedDataParallel(model, find_unused_parameters=unused)
    # DDP regroups the gradients after its first pass, which changes the order of their sums.
    # Throwing that pass away makes a resumed run round exactly as an uninterrupted one.
    replicated.eval()(sample).sum().backward()
    return replicated


def _end_with_parent(parent: int) -> None:
    """kill -9 on torchrun leaves its workers running, and they would train on beside a restart."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)

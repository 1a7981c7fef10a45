"""This process's place among the others. Without torchrun it is a cluster of one."""

from __future__ import annotations

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

PEER_ERRORS = re.compile("gloo|pair closure", re.I)  # gloo raises plain RuntimeErrors


class Cluster:
    def __init__(self) -> None:
        self.launched = "LOCAL_RANK" in os.environ
        variables = os.environ if self.launched else {}
        self.rank = int(variables.get("RANK", 0))
        self.local_rank = int(variables.get("LOCAL_RANK", 0))
        self.world_size = int(variables.get("WORLD_SIZE", 1))
        self.local_size = int(variables.get("LOCAL_WORLD_SIZE", 1))
        self.signalled = False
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
        if self.launched:
            threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        try:
            if self.world_size > 1:
                timeout = timedelta(seconds=seconds)
                dist.init_process_group(backend, timeout=timeout)
                self._control = dist.new_group(backend="gloo", timeout=timeout)
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and not PEER_ERRORS.search(str(error)):
                raise
            sys.exit(f"rank {self.rank} lost a peer: {str(error).splitlines()[0]}")
        if self.world_size > 1:  # not after an error: NCCL would wait for peers that wait for us
            dist.destroy_process_group()

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        """Only note the signal. The ranks act on it together, between two steps."""
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def anyone(self, *votes: bool) -> list[bool]:
        """For each question, whether any rank says yes."""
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
        """Each rank's BatchNorm statistics come from its own pictures. Score and save rank 0's."""
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)


def _end_with_parent(parent: int) -> None:
    """kill -9 on torchrun leaves its workers running, and they would train on beside a restart."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)

"""Start the replicas of --num-replicas on this machine, as torchrun would, and watch over them."""

from __future__ import annotations

import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from plumbing import UsageError
from ranks import SIGTERM_STATUS, Sigterm


def spawn(replica: Callable[..., Any], typed: dict[str, Any]) -> None:
    """Call `replica(typed, rank, local_rank, store)` in a new process for each rank, and wait.

    If one of them fails, the others are stopped, and this process ends with its status.
    """
    count = typed["num_replicas"]
    threads = max(1, torch.get_num_threads() // count)  # the replicas split the cores
    with tempfile.TemporaryDirectory() as folder, Sigterm() as sigterm:
        common = (replica, typed, str(Path(folder, "store")), threads)
        processes = mp.spawn(_spawned, common, count, join=False, daemon=True)
        try:
            while not processes.join(timeout=0.1):
                if sigterm.received:
                    sigterm.received = False
                    with suppress(ProcessLookupError):  # the replicas vote, so tell one
                        os.kill(processes.pids()[0], signal.SIGTERM)
        except mp.ProcessExitedException as ended:
            if ended.exit_code == -signal.SIGTERM:  # outside the loop, with nothing to save
                raise SystemExit(SIGTERM_STATUS) from None
            if ended.exit_code < 0:
                raise UsageError(f"lost a replica: {ended}") from ended
            raise SystemExit(ended.exit_code) from None


def _spawned(
    rank: int, replica: Callable[..., Any], typed: dict[str, Any], store: str, threads: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end quietly: the parent reports it
    torch.set_num_threads(threads)
    # The replicas find each other through a file, which needs no free port.
    replica(typed, rank, rank, dist.FileStore(store, typed["num_replicas"]))

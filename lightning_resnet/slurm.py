"""Under SLURM, save and requeue the job when its time runs out, and find its run again."""

from __future__ import annotations

import os
import signal
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from checkpoint import NAME
from flags import RUNS
from ranks import SIGTERM_STATUS, Sigterm


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def marker(flags: dict[str, Any]) -> str | None:
    """The name of an empty file by which a requeued job finds this command's run folder."""
    if flags.get("evaluate") or not job_id():
        return None
    command = zlib.crc32(ascii(sorted(flags.items())).encode())  # one job may run several
    return f".slurm-{job_id()}-{command:08x}"


def requeued_run(flags: dict[str, Any]) -> Path | None:
    """A requeued job repeats its command. If that had saved anything, this is its run folder."""
    if not marker(flags) or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    marked = [path.parent for path in RUNS.glob(f"*/{marker(flags)}")]
    for folder in [flags["output"]] if "output" in flags else marked:
        saved = flags.get("checkpoint_output_dir", folder) / NAME
        if saved.exists() and (folder / "metrics.jsonl").exists():
            return folder
    return None


@contextmanager
def requeueing(sigterm: Sigterm, rank: int) -> Iterator[None]:
    """Take SIGUSR1 for a SIGTERM after which the job is to be requeued.

    Lightning's own `auto_requeue` saves inside the signal's handler, in the middle of a step.
    """
    job, asked = job_id(), False
    if job is None:
        yield
        return

    def on_sigusr1(*_: object) -> None:
        nonlocal asked
        asked = sigterm.received = True

    before = signal.signal(signal.SIGUSR1, on_sigusr1)
    try:
        yield
    except SystemExit as ended:
        if asked and rank == 0 and ended.code == SIGTERM_STATUS:
            subprocess.run(["scontrol", "requeue", job], check=False)  # it reports its own errors
        raise
    finally:
        signal.signal(signal.SIGUSR1, before)

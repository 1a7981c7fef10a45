"""Who starts the processes (Lightning, torchrun or SLURM), and SLURM's requeueing."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)

from common.locking import newest_run

from plumbing import SIGTERM_STATUS, Sigterm, UsageError, given_flags
from resnet_checkpoint import NAME
from resnet_flags import Config


def launcher_values(args: Config) -> dict[str, int]:
    """The replicas per node, and the nodes. Under torchrun, the launcher decides."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return {"replicas": args.replicas, "num_nodes": args.num_nodes}
    replicas = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"replicas": replicas, "num_nodes": int(os.environ["WORLD_SIZE"]) // replicas}


def slurm_environment(args: Config) -> ClusterEnvironment | None:
    """Left to itself, Lightning takes SLURM's tasks for the replicas, however many there are."""
    if "TORCHELASTIC_RUN_ID" in os.environ or not SLURMEnvironment.detect():
        return None
    tasks = int(os.environ["SLURM_NTASKS"])
    if tasks == args.num_nodes == 1:
        return LightningEnvironment()  # which starts the other replicas
    nodes = int(os.environ.get("SLURM_NNODES", args.num_nodes))
    per_node = os.environ.get("SLURM_NTASKS_PER_NODE")
    if (tasks, nodes, per_node) != (args.replicas * nodes, args.num_nodes, str(args.replicas)):
        raise UsageError(
            f"SLURM has {tasks} tasks, but --replicas {args.replicas} and --num-nodes "
            f"{args.num_nodes} need `srun --ntasks-per-node {args.replicas} --nodes "
            f"{args.num_nodes}`; change either"
        )
    return SLURMEnvironment(auto_requeue=False)


def find_rank(args: Config) -> int:
    """This process's rank. The run folder is claimed before there is a Trainer to ask."""
    slurm_environment(args)
    launched = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
    node = int(os.environ.get("NODE_RANK", 0))
    rank = launched or node * args.replicas + int(os.environ.get("LOCAL_RANK", 0))
    if rank >= args.replicas * args.num_nodes:
        raise UsageError(
            f"the launcher started rank {rank}; --replicas and --num-nodes must match it"
        )
    return rank


@contextmanager
def as_command(script: str, argv: Sequence[str] | None) -> Iterator[None]:
    """Lightning starts the other replicas by repeating this process's command: make it ours.

    Afterwards undo what Lightning leaves behind, which a second call of `main` would misread.
    """
    main = sys.modules["__main__"]
    command, spec = sys.argv, getattr(main, "__spec__", None)
    variables, on_ctrl_c = dict(os.environ), signal.getsignal(signal.SIGINT)
    if argv is not None:
        sys.argv, main.__spec__ = [script, *argv], None
    try:
        yield
    finally:
        sys.argv, main.__spec__ = command, spec
        for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        os.environ.update(variables)
        if signal.getsignal(signal.SIGINT) != on_ctrl_c:
            signal.signal(signal.SIGINT, on_ctrl_c)


def slurm_job() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def job_marker(args: Config) -> str | None:
    """The name of an empty file by which a requeued job finds this command's run folder."""
    if args.evaluate or not slurm_job():
        return None
    command = zlib.crc32(ascii(given_flags(args)).encode())  # one job may run several
    return f".slurm-{slurm_job()}-{command:08x}"


def requeued_values(args: Config, runs: Path, marker: str | None) -> dict[str, Any]:
    """A requeued job repeats its command. If that had saved anything, it resumes."""
    if args.evaluate or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return {}
    folder = args.output or (newest_run(runs, marker) if marker else None)
    if folder and ((args.checkpoint_output_dir or folder) / NAME).exists():
        return {"resume": True, "output": folder}
    return {}


@contextmanager
def requeueing(sigterm: Sigterm, rank: int) -> Iterator[None]:
    """Under SLURM, take SIGUSR1 for a SIGTERM after which the job is to be requeued."""
    job, asked = slurm_job(), False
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

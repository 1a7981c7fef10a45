"""Start the job's processes, unless torchrun or SLURM has, and join them.

Each process, called a rank, trains one replica of the model. Lightning would join them only in
`fit`, but before that they must agree on the run folder, the data and the precision.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

import ranks
from flags import Config
from plumbing import UsageError, choose_device


class Place(NamedTuple):
    """Where this process stands in its job."""

    environment: ClusterEnvironment  # tells Lightning the same
    replicas: int  # on each machine
    num_nodes: int
    device: torch.device


def find_place(args: Config) -> Place:
    replicas, nodes = args.replicas, args.num_nodes
    environment: ClusterEnvironment = LightningEnvironment()
    if TorchElasticEnvironment.detect():  # torchrun decides, whatever the flags say
        environment = TorchElasticEnvironment()
        replicas = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = environment.world_size() // replicas
    elif SLURMEnvironment.detect() and (os.environ["SLURM_NTASKS"], nodes) != ("1", 1):
        _check_slurm_tasks(replicas, nodes)
        environment = SLURMEnvironment(auto_requeue=False)
    device = choose_device(args.device, environment.local_rank())
    most = {"cuda": torch.cuda.device_count(), "mps": 1}.get(device.type, replicas)
    if replicas > most:
        raise UsageError(f"--replicas {replicas} is more than this machine's GPUs ({most})")
    return Place(environment, replicas, nodes, device)


def _check_slurm_tasks(replicas: int, nodes: int) -> None:
    """Left to itself, Lightning takes SLURM's tasks for the replicas, however many there are."""
    tasks = int(os.environ["SLURM_NTASKS"])
    per_node = os.environ.get("SLURM_NTASKS_PER_NODE")
    found = tasks, int(os.environ.get("SLURM_NNODES", nodes)), per_node
    if found != (replicas * nodes, nodes, str(replicas)):
        raise UsageError(
            f"SLURM has {tasks} tasks, but --replicas {replicas} and --num-nodes {nodes} need "
            f"`srun --ntasks-per-node {replicas} --nodes {nodes}`; change either"
        )


@contextmanager
def joined(args: Config, command: Sequence[str]) -> Iterator[Place]:
    """`command` is the script and the flags that start another replica."""
    place = find_place(args)
    environment, size = place.environment, place.replicas * place.num_nodes
    rank = environment.node_rank() * place.replicas + environment.local_rank()
    if rank >= size:
        raise UsageError(f"the launcher started rank {rank}; set --replicas and --num-nodes to fit")
    stopped = False
    with _other_replicas(place, command), ranks.process_group(place.device, rank, size):
        try:
            yield place
        except SystemExit as ended:
            stopped = ended.code == ranks.SIGTERM_STATUS  # by a vote, so all can part in order
            if not stopped:
                raise
        except (OSError, ValueError):
            if rank > 0:  # if rank 0 fails alike, it reports that and ends the job meanwhile
                time.sleep(1)
            raise
    if stopped:
        raise SystemExit(ranks.SIGTERM_STATUS)


@contextmanager
def _other_replicas(place: Place, command: Sequence[str]) -> Iterator[None]:
    """Start this machine's other processes if nobody has. Leave none of them behind."""
    environment, variables, others = place.environment, dict(os.environ), []
    try:
        if place.replicas * place.num_nodes > 1:
            os.environ["MASTER_ADDR"] = environment.main_address
            os.environ["MASTER_PORT"] = str(environment.main_port)
        if not environment.creates_processes_externally:
            os.environ["LOCAL_RANK"] = "0"  # this keeps Lightning from starting them again
            for local_rank in range(1, place.replicas):
                own = {**os.environ, "LOCAL_RANK": str(local_rank)}
                others.append(subprocess.Popen([sys.executable, *command], env=own))
        yield
        for process in others:
            process.wait()
    finally:
        for process in others:
            process.kill()
            process.wait()
        for name in os.environ.keys() - variables.keys():  # a second `main` would misread them
            del os.environ[name]

"""Fit the Trainer to the machine, and to whoever starts the job's processes."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from common.meters import say

from flags import UsageError

Launcher = ClusterEnvironment


def find_launcher(args: Namespace) -> tuple[Launcher, int, int]:
    """Who starts the processes, how many each machine has, and how many machines there are."""
    if TorchElasticEnvironment.detect():  # torchrun decides, whatever the flags say
        replicas = int(os.environ["LOCAL_WORLD_SIZE"])
        return TorchElasticEnvironment(), replicas, int(os.environ["WORLD_SIZE"]) // replicas
    replicas, nodes = args.replicas, args.num_nodes
    # Lightning alone overlooks srun's tasks inside salloc, so that each would train by itself.
    is_slurm = SLURMEnvironment.detect() or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    if not is_slurm or tasks == nodes == 1 < replicas:
        return LightningEnvironment(), replicas, nodes
    per_node = int(os.environ.get("SLURM_NTASKS_PER_NODE", tasks == 1))
    if (tasks, per_node) != (replicas * nodes, replicas):
        raise UsageError(
            f"SLURM has {tasks} tasks, but --replicas {replicas} and --num-nodes {nodes} need "
            f"`srun --ntasks-per-node {replicas} --nodes {nodes}`; change either"
        )
    if tasks > 1 and os.environ.get("SLURM_PROCID", "0") == "0":
        say(f"note: this job waits for all of its {tasks} tasks, which only srun starts")
    return SLURMEnvironment(), replicas, nodes


def set_up_device(args: Namespace) -> None:
    most = {"cuda": torch.cuda.device_count(), "mps": 1}.get(args.device, args.replicas)
    if args.replicas > most:
        raise UsageError(f"--replicas {args.replicas} is more than this machine's GPUs ({most})")
    if not torch.cuda.is_available() and torch.cuda.device_count():
        say("note: there is a GPU, but PyTorch cannot use it; its driver may be too old")
    if args.device == "cpu" and platform.libc_ver()[0] == "glibc":
        # Or else glibc gives each step's activations back to the system, only to ask again.
        ctypes.CDLL(None).mallopt(-3, 2**30)  # M_MMAP_THRESHOLD, in bytes
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD, in bytes


def choose_precision(args: Namespace) -> str:
    """Half precision where it pays. Every GPU has fp16, and cuDNN takes no BatchNorm in bf16."""
    if args.evaluate:
        return "fp32"
    if args.precision != "auto":
        originals = {"16.16": "fp16", "16.32": "fp16", "32.32": "fp32"}
        return originals.get(args.precision, args.precision)
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # in recent PyTorch
    has_bf16 = any(map(cpu.get, ["avx512_bf16", "amx_bf16"]))
    return {"cuda": "fp16", "cpu": "bf16" if has_bf16 else "fp32"}.get(args.device, "fp32")


def leave_process_group() -> None:
    """Lightning leaves gloo's threads running, which can abort a process as Python ends."""
    if dist.is_available() and dist.is_initialized():
        gc.collect()  # a DDP wrapper that outlived the group would keep them alive
        dist.destroy_process_group()

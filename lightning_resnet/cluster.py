"""Set up the device and its precision, and detect what starts the job's processes."""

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
    """Return the launcher, the number of processes on each machine, and the number of machines.

    The launcher is what starts the processes: torchrun, SLURM's srun, or else Lightning itself.
    """
    if TorchElasticEnvironment.detect():  # torchrun decides, whatever the flags say
        replicas = int(os.environ["LOCAL_WORLD_SIZE"])
        return TorchElasticEnvironment(), replicas, int(os.environ["WORLD_SIZE"]) // replicas
    replicas, nodes = args.replicas, args.num_nodes
    # Lightning does not detect srun inside salloc, so each task would train a model of its own.
    is_slurm = SLURMEnvironment.detect() or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    # A SLURM job of one task may start its own replicas, but then it is not requeued.
    if not is_slurm or tasks == nodes == 1 < replicas:
        return LightningEnvironment(), replicas, nodes
    per_node = int(os.environ.get("SLURM_NTASKS_PER_NODE", tasks == 1))
    if (tasks, per_node) != (replicas * nodes, replicas):
        raise UsageError(
            f"SLURM has {tasks} tasks, but --replicas {replicas} and --num-nodes {nodes} need "
            f"`srun --ntasks-per-node {replicas} --nodes {nodes}`; make them agree"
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
        # Make glibc keep freed memory. By default it returns each step's activations to the
        # system and then allocates them again, which is slow.
        ctypes.CDLL(None).mallopt(-3, 2**30)  # M_MMAP_THRESHOLD, in bytes
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD, in bytes


def choose_precision(args: Namespace) -> str:
    """Resolve --precision auto: use half precision where the hardware makes it faster.

    On CUDA that is fp16, since every GPU supports it and cuDNN has no BatchNorm in bf16.
    """
    if args.evaluate:
        return "fp32"
    if args.precision != "auto":
        originals = {"16.16": "fp16", "16.32": "fp16", "32.32": "fp32"}
        return originals.get(args.precision, args.precision)
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # old PyTorch lacks it
    has_bf16 = any(map(cpu.get, ["avx512_bf16", "amx_bf16"]))
    return {"cuda": "fp16", "cpu": "bf16" if has_bf16 else "fp32"}.get(args.device, "fp32")


def leave_process_group() -> None:
    """Lightning leaves gloo's threads running, which can abort a process as Python ends."""
    if dist.is_available() and dist.is_initialized():
        gc.collect()  # a DDP wrapper that outlived the group would keep them alive
        dist.destroy_process_group()

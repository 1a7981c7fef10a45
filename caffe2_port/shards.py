"""Caffe2's data parallelism: a shard is a machine, and each of its devices gets a process.

The processes of all shards are numbered from 0, and a process's number is its rank.

Shards find each other through Redis, through files, or through a launcher's environment variables.
That is called the rendezvous. A crashed run leaves its keys in Redis or in the files, and a shard
that trusted them would connect to a dead address. So the shards first agree on a new random token,
and PyTorch's own keys are stored under that token.
"""

from __future__ import annotations

import ctypes
import gc
import getpass
import logging
import os
import platform
import re
import signal
import sys
import tempfile
import threading
import time
import uuid
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import torch.distributed as dist
import torch.distributed.nn  # if first imported after the process group starts, it keeps it alive
import torch.multiprocessing as mp

from common.locking import atomic_write
from common.meters import say, world_size

from flags import UsageError, Values, explain

SIGTERM_STATUS = 128 + signal.SIGTERM  # not 0, or a launcher would treat the job as finished
LAUNCHER = "launcher"  # used instead of a token when the shards connect through MASTER_ADDR
TORCHRUN = ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
MPIRUN = tuple(f"OMPI_COMM_WORLD_{each}" for each in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))

# This shard's place in the job


def launcher_variables() -> tuple[str, ...]:
    """The names of torchrun's or mpirun's environment variables, if either started this process."""
    if "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ:
        return TORCHRUN
    return MPIRUN if MPIRUN[0] in os.environ else ()


def from_launcher(args: Namespace) -> list[int]:
    """[shards in the job, this shard's id, shards on this machine, this shard's id among those]."""
    alone = [args.num_shards, args.shard_id, 1, 0]
    given = [int(os.environ.get(name, value)) for name, value in zip(launcher_variables(), alone)]
    return given or alone


def shard_flags(args: Namespace) -> Values:
    """This shard's id and GPUs, as flags. A launcher's variables override the command line."""
    num_shards, shard_id, _, local_shard = from_launcher(args)
    first_gpu = local_shard * args.num_gpus
    gpus = args.gpus or list(range(first_gpu, first_gpu + args.num_gpus))
    if "LOCAL_RANK" in os.environ and len(gpus) > 1:
        raise UsageError(
            "under torchrun each process has one device; "
            "use torchrun's --nproc-per-node instead of --num-gpus or --gpus"
        )
    job_name = os.environ.get("PMIX_NAMESPACE") if launcher_variables() else None  # mpirun's
    return {
        "num_shards": num_shards,
        "shard_id": shard_id,
        "run_id": args.run_id or job_name,
        "gpus": gpus,
        "num_gpus": len(gpus),
    }


def local_processes(args: Namespace) -> int:
    """The number of training processes on this machine, over all of its shards."""
    _, _, local_shards, _ = from_launcher(args)
    return local_shards * args.num_gpus


# The rendezvous


class FileKeys:
    """A key-value store with one file per key, in a folder that all shards can access."""

    def __init__(self, args: Namespace) -> None:
        root = args.file_store_path or Path(
            tempfile.gettempdir(), f"caffe2_port-{getpass.getuser()}"
        )
        self.folder = root / f"rendezvous-{quote(args.run_id or '', safe='')}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.place = str(self.folder)

    def peek(self, key: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self.folder / key).read_bytes()
        return b""

    def set(self, key: str, value: bytes) -> None:
        with atomic_write(self.folder / key) as file:
            file.write(value)


class RedisStore(dist.Store):
    """The methods of a Store that a process group needs. Keys set here expire after a day."""

    def __init__(self, args: Namespace, token: str = "") -> None:
        super().__init__()
        try:
            import redis
        except ImportError:
            raise OSError("--redis-host needs `pip install redis`") from None
        self.place = f"Redis at {args.redis_host}:{args.redis_port}"
        self.prefix, self.seconds = f"{args.run_id or ''}/{token}/", args.first_iter_timeout
        assert args.redis_host
        self.client: Any = redis.Redis(args.redis_host, args.redis_port, socket_connect_timeout=5)
        try:
            self.client.ping()
        except redis.RedisError as error:
            raise OSError(f"cannot use {self.place} (--redis-host): {error}") from error

    def peek(self, key: str) -> bytes:
        return self.client.get(self.prefix + key) or b""

    def set(self, key: str, value: Any) -> None:
        self.client.set(self.prefix + key, value, ex=86_400)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.peek(key)

    def add(self, key: str, value: int) -> int:
        return self.client.incrby(self.prefix + key, value)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self.client.exists(self.prefix + key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else self.seconds)
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError(f"a shard that had connected to {self.place} stopped responding")
            time.sleep(0.01)


def meet(args: Namespace) -> str:
    """Agree on a token with the other shards, without being misled by keys from an earlier run.

    Each other shard posts a new random greeting. Shard 0 answers with that greeting followed by its
    token. The shard accepts only an answer that starts with its own greeting, and confirms it by
    posting the token back. Shard 0 waits until all shards have confirmed.
    """
    if launcher_variables() and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return LAUNCHER
    token = uuid.uuid4().hex.encode()
    if args.num_shards == 1:
        return token.decode()
    keys = RedisStore(args) if args.redis_host else FileKeys(args)
    deadline = time.monotonic() + args.timeout

    def wait_for(missing: list[int]) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"shard {', '.join(map(str, missing))} did not connect to {keys.place} within "
                f"--timeout {args.timeout} s; "
                "all need the same --run-id, --num-shards and device count"
            )
        time.sleep(0.02)

    def name(kind: str, shard: int) -> str:
        return f"{kind}-{shard}-of-{args.num_shards}x{args.num_gpus}"

    if args.shard_id > 0:
        greeting = token
        keys.set(name("greeting", args.shard_id), greeting)
        while not (answer := keys.peek(name("answer", args.shard_id))).startswith(greeting):
            wait_for([0])
        token = answer.removeprefix(greeting)
        keys.set(name("thanks", args.shard_id), token)
        return token.decode()
    others = range(1, args.num_shards)
    while missing := [shard for shard in others if keys.peek(name("thanks", shard)) != token]:
        for shard in missing:
            keys.set(name("answer", shard), keys.peek(name("greeting", shard)) + token)
        wait_for(missing)
    return token.decode()


# A process for each device


def on_each_device(work: Callable[[int], Any], devices: int) -> Any:
    """Run `work(index)` for each device. Return the one result, or raise the first error."""
    if devices == 1:
        return work(0)
    reports = mp.get_context("spawn").SimpleQueue()
    threads = max(1, torch.get_num_threads() // devices)  # the devices split the cores
    # Hide the warning that PyTorch logs for each process that it stops.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    job = mp.spawn(_spawned, (work, threads, reports), devices, join=False)
    try:
        with deferring_sigterm(sigterm := threading.Event()):
            while not job.join(timeout=0.1):
                if sigterm.is_set():
                    sigterm.clear()
                    job.processes[0].terminate()  # one is enough: the ranks vote after each step
    except mp.ProcessExitedException as ended:  # the other devices have been stopped too
        if ended.exit_code == 2 and not reports.empty():
            raise UsageError(reports.get()) from None
        if ended.exit_code == -signal.SIGTERM:  # before the first step, with nothing to save
            raise SystemExit(SIGTERM_STATUS) from None
        if ended.exit_code < 0:
            raise OSError(f"a device's process ended unexpectedly: {ended}") from ended
        raise SystemExit(ended.exit_code) from None
    finally:
        for process in job.processes:
            process.kill()
    return None if reports.empty() else reports.get()


def _spawned(index: int, work: Callable[[int], Any], threads: int, reports: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end quietly: the parent reports it
    torch.set_num_threads(threads)
    try:
        if outcome := work(index):
            reports.put(outcome)
    except Exception as error:
        if explain(error) is None:
            raise
        reports.put(explain(error))  # the parent prints it once, instead of once per device
        sys.exit(2)


def set_up_device(device: str, gpu: int) -> None:
    """Make "cuda" mean this process's own GPU."""
    gpus = torch.cuda.device_count() if device == "cuda" else 1
    if device != "cpu" and gpu >= gpus:
        raise UsageError(
            f"there is no GPU {gpu}, as this machine has {gpus}; "
            "change --num-gpus or --gpus, or give --use-cpu"
        )
    if device == "cuda":
        torch.cuda.set_device(gpu)
        torch.backends.cudnn.benchmark = True
        return
    if not torch.cuda.is_available() and torch.cuda.device_count():
        say("note: there is a GPU, but PyTorch cannot use it; its driver may be too old")
    if platform.libc_ver()[0] == "glibc":
        # Make glibc keep freed memory. Otherwise each step must get it from the system again.
        ctypes.CDLL(None).mallopt(-3, 2**30)  # M_MMAP_THRESHOLD, in bytes
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD, in bytes


@contextmanager
def process_group(args: Namespace, index: int, token: str) -> Iterator[None]:
    """Join the job's other processes, as this shard's device number `index`."""
    set_up_device(args.device, args.gpus[index])
    rank, size = args.shard_id * args.num_gpus + index, args.num_shards * args.num_gpus
    if size == 1:
        yield
        return
    if interface := args.distributed_interfaces.split(",")[0]:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    store: dist.Store | None  # this reference must outlive the group
    if token == LAUNCHER:
        store = None
    elif args.redis_host and args.num_shards > 1:
        store = RedisStore(args, token)
    else:
        store = dist.FileStore(str(FileKeys(args).folder / token), size)
    # With both backends, `anyone` uses gloo, and so does not wait for the GPU. Windows has no NCCL.
    backend = "cpu:gloo,cuda:nccl" if args.device == "cuda" and dist.is_nccl_available() else "gloo"
    timeout = timedelta(seconds=max(args.timeout, args.first_iter_timeout))
    try:
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
        yield
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        if isinstance(error, dist.DistError) or re.search("gloo|pair closure", cause, re.I):
            raise OSError(f"rank {rank} lost a peer: {cause}") from error
        raise
    gc.collect()  # a DDP wrapper that outlived the group would keep its threads running
    dist.destroy_process_group()  # skipped after an error, when it could deadlock under NCCL


# Collective operations. All ranks must call each of these at the same point.


def anyone(*votes: bool) -> list[bool]:
    """Hold a vote: for each argument, whether it is True on any rank.

    Signals and clocks differ between ranks, so they vote in order to stop or save at the same step.
    """
    tally = torch.tensor(votes, dtype=torch.int32)
    if world_size() > 1:
        dist.all_reduce(tally)
    return tally.bool().tolist()


def barrier() -> None:
    """Wait for all ranks. Unlike dist.barrier, summing a tensor on the CPU involves no GPU."""
    if world_size() > 1:
        dist.all_reduce(torch.zeros(1))


def broadcast(value: Any) -> Any:
    """Return rank 0's value on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def sync_buffers(model: torch.nn.Module) -> None:
    """Copy rank 0's BatchNorm statistics to all ranks. Each computed its own from its images."""
    if world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)


@contextmanager
def deferring_sigterm(received: threading.Event) -> Iterator[None]:
    """Within this block SIGTERM only sets the event, so that the loop can save between steps."""
    # Only the main thread may set a signal handler.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)

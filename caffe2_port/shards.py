"""Caffe2's data parallelism: a shard is a machine, and each of its devices gets a process.

Shards find each other through Redis, through files, or by a launcher's variables. Keys outlive a
crashed run, and a shard that trusted them would call a dead address. So the shards first agree on
a fresh token, and PyTorch's own keys go under that.
"""

from __future__ import annotations

import getpass
import os
import pickle
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from common.locking import atomic_write

from flags import Config
from plumbing import UsageError, choose_device, safe_printing, short_errors
from ranks import SIGTERM_STATUS, Sigterm, process_group

LAUNCHER = "launcher"  # in place of a token, where MASTER_ADDR names the rendezvous
TORCHRUN = ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
MPIRUN = tuple(f"OMPI_COMM_WORLD_{each}" for each in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))

# This shard's place in the job


def launcher_variables() -> tuple[str, ...]:
    """Their names, if a launcher has started each shard."""
    if "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ:
        return TORCHRUN
    return MPIRUN if MPIRUN[0] in os.environ else ()


def from_launcher(args: Config) -> list[int]:
    """The number of shards and this one's, in the job and then on this machine."""
    alone = [args.num_shards, args.shard_id, 1, 0]
    given = [int(os.environ.get(name, value)) for name, value in zip(launcher_variables(), alone)]
    return given or alone


def place_in_job(args: Config) -> dict[str, Any]:
    """The flags that say where this shard stands. A launcher's variables win over typed ones."""
    num_shards, shard_id, _, local_shard = from_launcher(args)
    first_gpu = local_shard * args.num_gpus
    gpus = args.gpus or tuple(range(first_gpu, first_gpu + args.num_gpus))
    if "LOCAL_RANK" in os.environ and len(gpus) > 1:
        raise UsageError("under torchrun a shard has one device; use --nproc-per-node")
    job_name = os.environ.get("PMIX_NAMESPACE") if launcher_variables() else None  # mpirun's
    return {
        "num_shards": num_shards,
        "shard_id": shard_id,
        "run_id": args.run_id or job_name,
        "gpus": gpus,
        "num_gpus": len(gpus),
    }


def local_processes(args: Config) -> int:
    """The devices of all shards on this machine."""
    _, _, local_shards, _ = from_launcher(args)
    return local_shards * args.num_gpus


# The rendezvous


class FileKeys:
    """Keys as files, in a folder that all shards see."""

    def __init__(self, args: Config) -> None:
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
    """All that a process group asks of a store. Its keys expire after a day."""

    def __init__(self, args: Config, token: str = "") -> None:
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
                raise TimeoutError(f"a shard that had come to {self.place} is gone")
            time.sleep(0.01)


def meet(args: Config) -> str:
    """Agree on a token. A shard believes only an answer that repeats its own new greeting."""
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
                f"shard {', '.join(map(str, missing))} did not come to {keys.place} within "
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


@contextmanager
def joined(args: Config, index: int, token: str) -> Iterator[torch.device]:
    """Join the job's other processes, as this shard's device number `index`. Gives that device."""
    device = choose_device(args.device, args.gpus[index])
    rank, size = args.shard_id * args.num_gpus + index, args.num_shards * args.num_gpus
    if interface := args.distributed_interfaces.split(",")[0]:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    store: dist.Store | None  # this reference must outlive the group
    if size == 1 or token == LAUNCHER:
        store = None
    elif args.redis_host and args.num_shards > 1:
        store = RedisStore(args, token)
    else:
        store = dist.FileStore(str(FileKeys(args).folder / token), size)
    with process_group(device, rank, size, max(args.timeout, args.first_iter_timeout), store=store):
        yield device


# A process for each device


def spawn(work: Callable[[int], Any], devices: int) -> None:
    """Run `work(index)` for each device. Pass SIGTERM on, and end as the first that fails does."""
    threads = max(1, torch.get_num_threads() // devices)  # the devices split the cores
    # As bytes, since PyTorch would open a file for each tensor that it hands to a process.
    job = mp.spawn(_spawned, (pickle.dumps(work), threads), devices, join=False)
    try:
        with Sigterm() as sigterm:
            while not job.join(timeout=0.1):
                if sigterm.received:
                    sigterm.received = False
                    job.processes[0].terminate()  # the ranks vote, so tell one
    except mp.ProcessExitedException as ended:  # the other devices have been stopped too
        if ended.exit_code == -signal.SIGTERM:  # before the first step, with nothing to save
            raise SystemExit(SIGTERM_STATUS) from None
        if ended.exit_code < 0:
            raise OSError(f"lost a device's process: {ended}") from ended
        raise SystemExit(ended.exit_code) from None
    finally:
        for process in job.processes:
            process.kill()


def _spawned(index: int, work: bytes, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end quietly: the parent reports it
    torch.set_num_threads(threads)
    with short_errors(), safe_printing():
        pickle.loads(work)(index)

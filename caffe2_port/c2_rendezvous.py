"""How shards find each other: through Redis, through files, or by a launcher's variables.

Keys outlive a crashed run, and a shard that trusted them would call a dead address. So the
shards first agree on a fresh token, and PyTorch's own keys go under that.
"""

from __future__ import annotations

import getpass
import os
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
import torch.distributed.nn  # imported later, it would keep the process group alive past its end

from common.locking import atomic_write

from c2_flags import Config
from plumbing import (
    PEER_ERRORS,  # noqa: F401 (also importable from here)
    naming_lost_peers,
)

LAUNCHER = "launcher"  # in place of a token, where MASTER_ADDR names the rendezvous


class FileKeys:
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
            raise OSError("--redis_host needs `pip install redis`") from None
        self.place = f"Redis at {args.redis_host}:{args.redis_port}"
        self.prefix, self.seconds = f"{args.run_id or ''}/{token}/", args.first_iter_timeout
        assert args.redis_host
        self.client: Any = redis.Redis(args.redis_host, args.redis_port, socket_connect_timeout=5)
        try:
            self.client.ping()
        except redis.RedisError as error:
            raise OSError(f"cannot use {self.place} (--redis_host): {error}") from error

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
    """The rendezvous: agree on a token.

    A shard believes only an answer that repeats its own new greeting.
    """
    if args.launched_with_address:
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
                "all need the same --run_id, --num_shards and device count"
            )
        time.sleep(0.02)

    def name(kind: str, shard: int) -> str:
        return f"{kind}-{shard}-of-{args.num_shards}x{args.num_devices}"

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
def process_group(args: Config, rank: int, device: torch.device, token: str) -> Iterator[None]:
    size = args.num_shards * args.num_devices
    if size == 1:
        yield
        return
    if interface := args.distributed_interfaces.split(",")[0]:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    store: dist.Store | None = None  # this reference must outlive the group
    if token != LAUNCHER and args.redis_host and args.num_shards > 1:
        store = RedisStore(args, token)
    elif token != LAUNCHER:
        store = dist.FileStore(str(FileKeys(args).folder / token), size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=max(args.timeout, args.first_iter_timeout))
    with naming_lost_peers(rank):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        yield
    dist.destroy_process_group()  # not after an error: NCCL would wait for peers that wait for us


def make_vote(world_size: int, device: torch.device) -> Callable[[bool], bool]:
    """A function that tells whether any rank says yes. Signals reach them at different times."""
    if world_size == 1:
        return bool
    # Over gloo, a vote does not wait for the GPU.
    group: Any = dist.new_group(backend="gloo") if device.type == "cuda" else None

    def any_rank(vote: bool) -> bool:
        tally = torch.tensor(int(vote))
        dist.all_reduce(tally, group=group)
        return bool(tally)

    return any_rank

"""This process's place in a job that torchrun may stop, grow, shrink and start again.

A node is one machine. The nodes need no common disk: the first process of each keeps a copy of
the run folder, and at every start they compare what they have.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from common.locking import FolderLock, refuse_other_run
from common.meters import say

import checkpoint
from checkpoint import Checkpoint
from flags import Config
from image_files import read_unreadable, record_unreadable
from plumbing import DamagedFileError, UsageError, choose_device
from ranks import broadcast, from_launcher, gather, process_group


def is_first_on_node() -> bool:
    return from_launcher("LOCAL_RANK", 0) == 0


@contextmanager
def joined(args: Config) -> Iterator[torch.device]:
    """Join the job's other processes, if there are any. Gives this one's device."""
    device = choose_device(args.device, from_launcher("LOCAL_RANK", 0))
    if args.dist_backend == "nccl" and device.type != "cuda":
        raise UsageError("--dist-backend nccl needs GPUs; leave it out, or use gloo")
    if "LOCAL_RANK" in os.environ:
        threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    rank, size = from_launcher("RANK", 0), from_launcher("WORLD_SIZE", 1)
    with process_group(device, rank, size, args.dist_timeout, args.dist_backend):
        yield device


def _end_with_parent(parent: int) -> None:
    """kill -9 on torchrun leaves its workers running, and they would train on beside a restart."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


@contextmanager
def locked(*folders: Path) -> Iterator[list[FolderLock]]:
    """Keep other jobs out of these folders. Nodes of this job may share them."""
    with ExitStack() as stack:
        own = sorted({folder.resolve(): folder for folder in folders}.values())
        locks = [FolderLock(folder, _job_name()) for folder in own if is_first_on_node()]
        yield [stack.enter_context(lock) for lock in locks]


def _job_name() -> str:
    """The same on all nodes of a job and across its restarts, and different between jobs."""
    if "LOCAL_RANK" not in os.environ:
        return f"process {os.getpid()} at {time.time()}"
    name = os.environ.get("TORCHELASTIC_RUN_ID", "none")  # "none" without --rdzv-id
    return name if name != "none" else "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)


def find_run(folder: Path, path: Path) -> Checkpoint | None:
    """The checkpoint to resume. Without one, the run folder must hold nothing of another run."""
    if path.is_dir():
        raise UsageError(f"--checkpoint-file {path} is a folder")
    refuse_other_run(folder, checkpoint.EXAMPLE, resume=True)
    found = _newest_checkpoint(path)
    best = path.with_name(checkpoint.BEST_NAME)
    if best.exists() and not found:
        raise FileExistsError(f"{best} is another run's; move it, or choose another folder")
    refuse_other_run(folder, checkpoint.EXAMPLE, resume=found is not None)
    _share_unreadable_images(folder)
    return found


def _newest_checkpoint(path: Path) -> Checkpoint | None:
    """Each node reads its own disk, and the one that got furthest sends its checkpoint to all."""
    own, damage = _read_whole_copy(path) if is_first_on_node() else (None, [])
    position = (own.step, own.epochs_done) if own else (-1, -1)
    positions, damages, runs = zip(*gather((position, damage, own and own.identity())))
    if len(set(runs) - {None}) > 1:
        raise UsageError(f"the nodes hold different runs in {path}; choose another --output")
    for problem in sorted(set().union(*damages)):
        if max(positions) == (-1, -1):
            raise UsageError(f"{problem}, and no node has another; choose another --output")
        say(f"warning: {problem}; resuming from the newest whole checkpoint")
    if own and damage:
        path.unlink(missing_ok=True)  # or the next save would keep it in place of the whole one
    return broadcast(own, source=positions.index(max(positions)))


def _read_whole_copy(path: Path) -> tuple[Checkpoint | None, list[str]]:
    """This node's latest checkpoint or the one before it, and what was wrong on the way."""
    damage: list[str] = []
    for each in filter(Path.exists, (path, checkpoint.previous(path))):
        try:
            return checkpoint.read(each), damage
        except DamagedFileError as error:
            damage.append(str(error))
    return None, damage


def _share_unreadable_images(folder: Path) -> None:
    """Tell each node of the bad images that others met, so that all list the same training set."""
    known = read_unreadable(folder)
    for problems in gather(known):
        for name in problems.keys() - known.keys():
            record_unreadable(folder, name, problems[name])

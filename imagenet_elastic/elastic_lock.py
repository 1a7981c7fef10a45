"""Keep a folder for one job, whose nodes may share it and whose workers come and go."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from common.locking import atomic_write, directory_lock, remove_leftovers

PATIENCE = 3.0  # seconds for a killed job's workers to end, or a new holder to write its name


class JobLock(ExitStack):
    """The directory lock, with the name of the job that holds it in a file beside it.

    A holder of the same name is another node, or a frozen worker from before a restart. Neither
    is a reason to stop.
    """

    def __init__(self, folder: Path, job: str) -> None:
        super().__init__()
        self.folder, self.job, self.held = folder, job, False

    def claim(self) -> None:
        """Call this before each write: the process that held the lock for the job may be gone."""
        owner, deadline = self.folder / ".job", time.monotonic() + PATIENCE
        while not self.held:
            try:
                self.enter_context(directory_lock(self.folder, wait=False))
            except BlockingIOError:
                with suppress(FileNotFoundError):
                    if owner.read_text() == self.job:
                        return
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
            else:
                self.held = True
                with atomic_write(owner) as file:
                    file.write(self.job.encode())

    def __enter__(self) -> JobLock:
        try:
            self.claim()
        except OSError as error:
            raise OSError(f"{error}; choose another --output or --checkpoint-file") from error
        if self.held:  # no node saves before all have started
            remove_leftovers(self.folder)
        return self


class FolderLocks(ExitStack):
    """The JobLocks of a run's folders. A process that writes nothing holds none."""

    def __init__(self, job: str, writes: bool) -> None:
        super().__init__()
        self.job, self.writes = job, writes
        self.locks: dict[Path, JobLock] = {}

    def add(self, folders: Iterable[Path]) -> None:
        for folder in folders:
            if self.writes and folder not in self.locks:
                self.locks[folder] = self.enter_context(JobLock(folder, self.job))

    def claim(self) -> None:
        for lock in self.locks.values():
            lock.claim()

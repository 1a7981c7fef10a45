"""Loader workers that last for the whole run, and a watch on the time spent waiting for them."""

from __future__ import annotations

import atexit
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset


class Loader:
    """A DataLoader that is told its batches anew for each pass, and keeps its workers.

    Workers copy the dataset when the first pass starts, so whatever changes goes in the keys.
    """

    def __init__(self, dataset: Dataset, workers: int, device: torch.device | None = None) -> None:
        self._keys = _Keys()
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._keys,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device is not None and device.type == "cuda",
            worker_init_fn=outlast_sigterm,
            generator=torch.Generator(),  # or starting a pass would draw from the model's stream
        )

    def batches(self, keys: Iterable[Any]) -> Generator[Any, None, None]:
        """One batch for each list of dataset keys. Starting a pass abandons the one before it."""
        self._keys.batches = keys
        atexit.unregister(self.close)
        atexit.register(self.close)  # Python ends workers by SIGTERM, and would wait for ours
        yield from self._loader

    def close(self) -> None:
        """End the workers. A later pass starts others."""
        atexit.unregister(self.close)
        running: Any = self._loader._iterator  # DataLoader has no public way to do this
        self._loader._iterator = None
        if running is not None:
            running._shutdown_workers()
            for worker in running._workers:
                worker.kill()  # one that is stuck in a read has outlasted PyTorch's SIGTERM

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Keys:
    """A batch sampler whose batches can be replaced, as a DataLoader's sampler cannot."""

    batches: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def outlast_sigterm(_worker: int) -> None:
    """Launchers signal the loader's workers too, but the step must end before the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))


class DataWait:
    """Says once what would help, when waiting for data takes over a third of the time."""

    MIN_SECONDS = 5  # less is too little to judge by, or to care about

    def __init__(
        self,
        workers_flag: str,
        say: Callable[[str], object] = print,
        remedy: str = "shrink large images once with `vision-recipes prepare SRC DEST --size 256`",
    ) -> None:
        self.workers_flag, self.say, self.remedy = workers_flag, say, remedy
        self.waited = self.total = 0.0  # seconds
        self.said = False

    def watch(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        """Pass one epoch's batches through. Its first two are start-up, and do not count."""
        asked = perf_counter()
        for number, batch in enumerate(batches):
            received = perf_counter()
            yield batch
            finished = perf_counter()
            if number >= 2:
                self.add(waited=received - asked, total=finished - asked)
            asked = finished

    def add(self, waited: float, total: float) -> None:
        """Count a step that took `total` seconds, of which it `waited` some for its batch."""
        self.waited += waited
        self.total += total
        if not self.said and self.total >= self.MIN_SECONDS and self.waited > self.total / 3:
            self.said = True
            self.say(
                f"note: {self.waited / self.total:.0%} of the time goes on waiting for data. Raise "
                f"{self.workers_flag} if cores are idle, or {self.remedy}"
            )

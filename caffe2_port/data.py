"""From records to batches: Caffe2's ImageInput operator, and its reading order."""

from __future__ import annotations

import itertools
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from google.protobuf.message import DecodeError
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from common.meters import say

import ranks
from databases import Database, spread
from flags import Config
from formats import Datum
from image_files import MAX_PIXELS, record_unreadable
from plumbing import UsageError, seed_everything

MAX_ASPECT = 32  # a longer image is cut before it is resized, or its length would set the memory

Key = tuple[int | None, int]  # (draw, index): the pass over the database, if training; the record
Transform = Callable[..., np.ndarray]

# One record. Its image is (height, width, 3) uint8, in Caffe's order: blue, green, red.


def parse(record: bytes) -> Any:
    try:
        datum = Datum.FromString(record)
    except DecodeError:
        datum = Datum()
    # Another message may parse without complaint, as a Datum with no pixels and label 0.
    if not datum.data:
        raise UsageError("it is not a Caffe Datum with uint8 or encoded pixels")
    return datum


@contextmanager
def opencv_memory() -> Iterator[None]:
    """OpenCV has one error for everything, but running out of memory is no fault of an image."""
    try:
        yield
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError(error.err) from error
        raise


def decode(datum: Any) -> np.ndarray:
    data = np.frombuffer(datum.data, np.uint8)
    if datum.encoded:
        image = None
        with suppress(cv2.error), opencv_memory():
            image = cv2.imdecode(data, cv2.IMREAD_COLOR)
        if image is None:
            raise UsageError("its image cannot be decoded")
        return image
    shape = (datum.channels, datum.height, datum.width)
    if datum.channels not in (1, 3) or min(shape) < 1 or math.prod(shape) != data.size:
        raise UsageError(f"its {data.size:,} bytes are not an image of shape {shape}")
    return data.reshape(shape).repeat(3 // datum.channels, axis=0).transpose(1, 2, 0)


@opencv_memory()
def scale(image: np.ndarray, short_side: int) -> np.ndarray:
    """OpenCV's area filter, which none of Pillow's matches."""
    height, width = (side * short_side // min(image.shape[:2]) for side in image.shape[:2])
    if height * width > MAX_PIXELS:
        raise UsageError(f"at {width} x {height}, it is over the limit of {MAX_PIXELS:,} pixels")
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def window(image: np.ndarray, height: int, width: int, random: Generator | None) -> np.ndarray:
    """At a random place, or without a generator, at the centre."""
    room = np.array(image.shape[:2]) - (height, width)
    top, left = random.integers(room + 1) if random else room // 2
    return image[top : top + height, left : left + width]


# The transforms. In training, each gets the image's own generator; in validation, None.


def resize(image: np.ndarray, random: Generator | None, short_side: int) -> np.ndarray:
    height, width = image.shape[:2]
    longest = MAX_ASPECT * min(height, width) + max(height, width) % 2  # the centre stays put
    if max(height, width) > longest:
        image = window(image, min(height, longest), min(width, longest), random)
    return scale(image, short_side)


def crop(image: np.ndarray, random: Generator | None, size: int) -> np.ndarray:
    return window(image, size, size, random)


def mirror(image: np.ndarray, random: Generator | None) -> np.ndarray:
    return cv2.flip(image, 1) if random and random.random() < 0.5 else image


@dataclass
class Records(Dataset):
    """Gives (transformed image, label) for a key. The key and the seed decide the random draws."""

    database: Database
    transforms: Sequence[Transform]
    seed: int

    def __len__(self) -> int:
        return len(self.database)

    def __getitem__(self, key: Key) -> tuple[np.ndarray, int]:
        draw, index = key
        random = None if draw is None else np.random.default_rng([self.seed, draw, index])
        datum = parse(self.database[index])
        image = decode(datum)
        for transform in self.transforms:
            image = transform(image, random)
        return image, datum.label


@contextmanager
def naming_record(database: Database, index: int) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{database.path}, record {index}: {error}") from error


def checked(label: int, args: Config) -> int:
    if not 0 <= label < args.num_labels:
        raise UsageError(f"its label {label} is outside --num-labels {args.num_labels}")
    return label


def labels_at(database: Database, indices: Iterable[int], args: Config) -> Iterator[int]:
    for index in indices:
        with naming_record(database, index):
            label = checked(parse(database[index]).label, args)
        yield label


def check_records(database: Database, args: Config, training: bool) -> None:
    """Look at records from all through the database. The rest are checked as they are read."""
    for index in spread(len(database), 16):
        with naming_record(database, index):
            decode(parse(database[index]))
    first, *others = set(labels_at(database, spread(len(database)), args))
    all_labels = labels_at(database, range(len(database)), args)
    if training and not others and all(label == first for label in all_labels):
        raise UsageError(f"every record of {database.path} has the label {first}")


# The reading order


def training_keys(count: int, args: Config, device: int, steps: range) -> Iterator[list[Key]]:
    """Shard s of n reads places s, s + n... round and round, and its devices split each batch.

    An epoch is only a number of steps: the reading carries on from one into the next.
    """
    places = range(args.shard_id, count, args.num_shards)
    order: Any = range(count)  # the record at each place
    shuffled_for = None
    for step in steps:
        start = step * args.batch_size + device * args.device_batch_size
        keys: list[Key] = []
        for cursor in range(start, start + args.device_batch_size):
            draw, position = divmod(cursor, len(places))
            if args.shuffle and draw != shuffled_for:
                order = np.random.default_rng([args.seed, draw]).permutation(count)
                shuffled_for = draw
            keys.append((draw, int(order[places[position]])))
        yield keys


def validation_keys(count: int, batch_size: int, rank: int, world_size: int) -> list[list[Key]]:
    """The batches of this rank, as keys that draw nothing."""
    batches = ranks.validation_keys(count, batch_size, rank, world_size)
    return [[(None, index) for index in batch] for batch in batches]


def is_sorted_by_class(database: Database, args: Config) -> bool:
    """Whether Caffe2's order would give batches of too few classes, judged by a sample.

    That takes in a database that is sorted only in runs or in parts.
    """
    count = len(database)
    order = np.argsort(np.arange(count) % args.num_shards, kind="stable")  # shard after shard
    stretches = [part[-32:] for part in np.array_split(order, min(math.ceil(count / 32), 64))]
    labels = np.fromiter(labels_at(database, np.concatenate(stretches).tolist(), args), int)
    sizes = np.unique(labels, return_counts=True)[1]
    runs = 1 + np.count_nonzero(np.diff(labels))
    if 1 < runs == len(sizes) <= len(labels) / 2:  # each class comes all at once
        return True
    chance = (sizes * (sizes - 1)).sum() / (len(labels) * (len(labels) - 1))  # of equal labels
    for reach in (2, 16):  # the first notices short runs, and the second a narrow choice of classes
        alike = np.concatenate([labels[gap:] == labels[:-gap] for gap in range(1, reach + 1)])
        expected = chance * len(alike)
        if alike.sum() > expected + 5 * math.sqrt(expected * (1 - chance)) + 3:  # beyond luck
            return True
    return False


# Batches


class Batches(Dataset):
    """Makes a batch in a worker. It returns an error: raised, that would come with a traceback."""

    def __init__(self, records: Records, args: Config) -> None:
        self.records, self.args = records, args

    def __getitem__(self, keys: list[Key]) -> Any:
        draw, first = keys[0]
        seed_everything(self.args.seed, draw or 0, first, 1)  # for another library's transforms
        samples = []
        for key in keys:
            try:
                samples.append(self.read(key))
            except UsageError as error:
                if draw is not None:  # so that the resume lets the user mend or remove it
                    name = f"{key[1]} of {len(self.records)}"
                    record_unreadable(self.args.output, name, str(error))
                return error
        return default_collate(samples)

    def read(self, key: Key) -> tuple[Tensor, int]:
        with naming_record(self.records.database, key[1]):
            image, label = self.records[key]
            checked(label, self.args)
        if self.args.num_channels == 1:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[:, :, None]
        return torch.from_numpy(np.ascontiguousarray(image)), label


def start_worker(_number: int) -> None:
    """Launchers send SIGTERM to the loader's workers too, but the step must end before the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))
    cv2.setNumThreads(0)


class Data(ExitStack):
    """One rank's batches of the Records. Its `with` block ends the loaders' workers."""

    def __init__(
        self, train_set: Records | None, val_set: Records | None, args: Config, device: torch.device
    ) -> None:
        super().__init__()
        cv2.setNumThreads(0)  # one image is too small a job for several threads
        self.train_set, self.val_set, self.args, self.device = train_set, val_set, args, device
        self.mean = torch.tensor(args.image_mean_per_channel, device=device)
        self.std = torch.tensor(args.image_std_per_channel, device=device)
        counts = ranks.gather([len(records or []) for records in (train_set, val_set)])
        if any(each != counts[0] for each in counts):
            raise UsageError(f"the ranks' counts of training and test records differ: {counts}")

        self.val_count = min(len(val_set or []), args.test_epoch_size or len(val_set or []))
        self.val_keys = validation_keys(
            self.val_count, args.device_batch_size, ranks.rank(), ranks.world_size()
        )
        self.val_loader: Iterable[Any] = self._loader(val_set, self.val_keys) if val_set else []
        # One real image, for a pass that only tries the model.
        if records := train_set or val_set:
            first = (0 if train_set else None, 0)
            self.sample = self.to_device(Batches(records, args)[[first]])[0]
        else:
            self.sample = self.null_batch()[0][:1]

    def _loader(self, records: Records, keys: Iterable[list[Key]]) -> DataLoader:
        # LevelDB's own threads do not survive a fork.
        workers = 0 if records.database.kind == "leveldb" else self.args.workers or 0
        loader = DataLoader(
            Batches(records, self.args),
            batch_size=None,  # Batches makes them
            sampler=keys,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=start_worker,
        )
        self.callback(end_workers, loader)
        return loader

    def to_device(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The model's input, (N, blue-green-red, H, W) and normalised, and the labels."""
        if isinstance(batch, UsageError):
            raise batch
        pinned = self.device.type == "cuda"  # on MPS, a copy that does not block may read garbage
        crops, labels = (tensor.to(self.device, non_blocking=pinned) for tensor in batch)
        return crops.float().sub_(self.mean).div_(self.std).permute(0, 3, 1, 2), labels

    def null_batch(self) -> tuple[Tensor, Tensor]:
        """Caffe2's synthetic input: one normal batch, labelled 1 and used for every step."""
        args = self.args
        shape = (args.device_batch_size, args.image_size, args.image_size, args.num_channels)
        images = torch.randn(shape, generator=torch.Generator().manual_seed(args.seed))
        labels = torch.ones(len(images), dtype=torch.int64)
        return images.permute(0, 3, 1, 2).to(self.device), labels.to(self.device)

    def training_batches(self, steps: range) -> Iterator[tuple[Tensor, Tensor]]:
        """A batch for each of these steps, however many epochs they span."""
        if self.train_set is None:
            return itertools.repeat(self.null_batch())
        device = ranks.rank() % self.args.num_gpus
        keys = training_keys(len(self.train_set), self.args, device, steps)
        return map(self.to_device, noting_waits(self._loader(self.train_set, keys)))

    def validation_batches(self) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """This rank's part of the test records, as (indices, images, labels)."""
        for keys, batch in zip(self.val_keys, self.val_loader):
            yield [index for _, index in keys], *self.to_device(batch)


def end_workers(loader: Any) -> None:
    """DataLoader has no public way to do this, and Python's own, by SIGTERM, would have to wait."""
    running = loader._iterator
    if running is not None:
        running._shutdown_workers()
        for worker in running._workers:
            worker.kill()  # one that is stuck in a read
        loader._iterator = None


def noting_waits(loader: DataLoader) -> Iterator[Any]:
    """Say once what would help, if over a third of five seconds or more goes on waiting."""
    batches = (batch for batch in loader)
    yield from itertools.islice(batches, 2)  # these are start-up
    waited = 0.0
    started = asked = time.perf_counter()
    for batch in batches:
        now = time.perf_counter()
        waited += now - asked
        yield batch
        if now - started >= 5 and waited > (now - started) / 3:
            say(
                f"note: {waited / (now - started):.0%} of the time goes on waiting for data. Raise "
                "--workers if cores are idle, or write the database with `make_db.py --raw`"
            )
            break
        asked = time.perf_counter()
    yield from batches

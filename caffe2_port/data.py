"""From records to batches: Caffe2's ImageInput operator, and its reading order.

The order and the augmentation are computed from the step, so a resume has no cursor to restore.
"""

from __future__ import annotations

import hashlib
import math
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from random import seed as seed_python
from typing import Any

import cv2
import numpy as np
import torch
from google.protobuf.message import DecodeError
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from common.meters import gather, progress, rank, say, world_size

from databases import Database, data_digest, describe_data, spread
from flags import UsageError
from formats import Datum
from shards import local_processes

MAX_PIXELS = 80_000_000  # per image; that many take 320 MB in Pillow
MAX_ASPECT = 32  # a longer, thinner image is cropped before it is resized, to limit its memory
MAX_HASHED = 200_000  # records; a larger training set would take too long to hash at the start

Key = tuple[int | None, int]  # (number of the pass over the database or None in validation, record)
Transform = Callable[..., np.ndarray]

# One record. Its image is (height, width, 3) uint8, in Caffe's order: blue, green, red.


def parse(record: bytes) -> Any:
    try:
        datum = Datum.FromString(record)
    except DecodeError:
        datum = Datum()
    # A different protobuf message may parse without an error, as a Datum with no pixels.
    if not datum.data:
        raise UsageError("it is not a Caffe Datum with uint8 or encoded pixels")
    return datum


@contextmanager
def opencv_memory() -> Iterator[None]:
    """Turn OpenCV's out-of-memory error into MemoryError, so that it is not blamed on an image."""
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
    """Resize with OpenCV's area filter, as Caffe2 did. None of Pillow's filters matches it."""
    height, width = (side * short_side // min(image.shape[:2]) for side in image.shape[:2])
    if height * width > MAX_PIXELS:
        raise UsageError(f"at {width} x {height}, it is over the limit of {MAX_PIXELS:,} pixels")
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def window(image: np.ndarray, height: int, width: int, random: Generator | None) -> np.ndarray:
    """Crop at a random position, or at the centre if `random` is None."""
    room = np.array(image.shape[:2]) - (height, width)
    top, left = random.integers(room + 1) if random else room // 2
    return image[top : top + height, left : left + width]


# The transforms. In training, each gets the image's own generator; in validation, None.


def resize(image: np.ndarray, random: Generator | None, short_side: int) -> np.ndarray:
    height, width = image.shape[:2]
    longest = MAX_ASPECT * min(height, width) + max(height, width) % 2  # % 2 keeps the same centre
    if max(height, width) > longest:
        image = window(image, min(height, longest), min(width, longest), random)
    return scale(image, short_side)


def crop(image: np.ndarray, random: Generator | None, size: int) -> np.ndarray:
    return window(image, size, size, random)


def mirror(image: np.ndarray, random: Generator | None) -> np.ndarray:
    return cv2.flip(image, 1) if random and random.random() < 0.5 else image


def transformed(image: Any, transforms: Sequence[Transform], random: Generator | None) -> Any:
    for transform in transforms:
        image = transform(image, random)
    if image.dtype != np.uint8:  # floats from 0 to 1 would be normalised as nearly black
        raise UsageError(
            f"the transforms return {image.dtype}; the last must return uint8, 0 to 255"
        )
    return image


@dataclass
class Records(Dataset):
    """Returns (transformed image, label) for a key. The key and the seed fix the augmentation."""

    database: Database
    transforms: Sequence[Transform]
    seed: int

    def __len__(self) -> int:
        return len(self.database)

    def __getitem__(self, key: Key) -> tuple[np.ndarray, int]:
        pass_number, index = key
        random = (
            None if pass_number is None else np.random.default_rng([self.seed, pass_number, index])
        )
        datum = parse(self.database[index])
        return transformed(decode(datum), self.transforms, random), datum.label


@contextmanager
def naming_record(database: Database, index: int) -> Iterator[None]:
    """Add the database and the record's number to the message of a UsageError."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{database.path}, record {index}: {error}") from error


def datums(database: Database, indices: Iterable[int]) -> Iterator[Any]:
    for index in indices:
        with naming_record(database, index):
            datum = parse(database[index])
        yield datum


def check_label(label: int, args: Namespace) -> None:
    if not 0 <= label < args.num_labels:
        raise UsageError(
            f"it has label {label}, but --num-labels {args.num_labels} allows only 0 to "
            f"{args.num_labels - 1}"
        )


def check_records(database: Database, args: Namespace) -> None:
    """Check a sample from across the database. The other records are checked as they are read."""
    if args.num_channels not in (1, 3):
        raise UsageError("with a database, --num-channels must be 3, or 1 for grey")
    to_decode = spread(len(database), 16)
    for index in sorted({*spread(len(database)), *to_decode}):
        with naming_record(database, index):
            datum = parse(database[index])
            check_label(datum.label, args)
            if index in to_decode:
                decode(datum)


def image_digests(database: Database, count: int) -> list[str]:
    """Hash the first `count` records' images, to recognise copies. Each rank reads its share."""
    own = np.array_split(np.arange(count), world_size())[rank()]
    read = progress(datums(database, own), f"hashing {database.path}", len(own))
    digests = [hashlib.sha256(datum.data).hexdigest()[:16] for datum in read]
    return [digest for part in gather(digests) for digest in part]


# The reading order


def training_keys(count: int, args: Namespace, device: int, steps: range) -> Iterator[list[Key]]:
    """Each step's keys for one device of this shard, in Caffe2's order.

    Shard s of n reads the records at positions s, s + n, s + 2n..., and starts again at the end.
    Its devices split each batch. With --shuffle, each pass has a new permutation of the records.
    An epoch is only a number of steps, so reading continues from one epoch into the next.
    """
    size = args.batch_size // args.num_gpus
    places = range(args.shard_id, count, args.num_shards)
    order: Any = range(count)  # the record at each position
    shuffled_for = None
    for step in steps:
        start = step * args.batch_size + device * size
        keys: list[Key] = []
        for cursor in range(start, start + size):
            pass_number, position = divmod(cursor, len(places))
            if args.shuffle and pass_number != shuffled_for:
                order = np.random.default_rng([args.seed, pass_number]).permutation(count)
                shuffled_for = pass_number
            keys.append((pass_number, int(order[places[position]])))
        yield keys


def is_sorted_by_class(database: Database, num_shards: int) -> bool:
    """Whether Caffe2's order would give batches with too few classes to learn from.

    This reads the labels of up to 64 stretches of 32 consecutive records. The database counts as
    sorted if each class forms one unbroken run, or if nearby records share a label far more often
    than by chance. The second test also detects a database that is only partly sorted.
    """
    count = len(database)
    order = np.argsort(np.arange(count) % num_shards, kind="stable")  # shard after shard
    stretches = [part[-32:] for part in np.array_split(order, min(math.ceil(count / 32), 64))]
    labels = np.array([datum.label for datum in datums(database, np.concatenate(stretches))])
    sizes = np.unique(labels, return_counts=True)[1]
    runs = 1 + np.count_nonzero(np.diff(labels))
    if 1 < runs == len(sizes) <= len(labels) / 2:  # each class forms one unbroken run
        return True
    pairs = max(1, len(labels) * (len(labels) - 1))
    chance = (sizes * (sizes - 1)).sum() / pairs  # that two random records have the same label
    for reach in (2, 16):  # 2 detects short runs of one class, and 16 stretches with few classes
        alike = np.concatenate([labels[gap:] == labels[:-gap] for gap in range(1, reach + 1)])
        expected = chance * len(alike)
        # More than five standard deviations above what a shuffled database would give.
        if alike.sum() > expected + 5 * math.sqrt(expected * (1 - chance)) + 3:
            return True
    return False


# Batches


class Data:
    """The Records of create_datasets, and this rank's batches of them."""

    def __init__(self, train_set: Records | None, val_set: Records | None, args: Namespace) -> None:
        cv2.setNumThreads(0)  # one image is too small a job for several threads
        self.train_set, self.val_set, self.args = train_set, val_set, args
        self.device_batch_size = args.batch_size // args.num_gpus
        self.global_batch_size = args.batch_size * args.num_shards
        self.steps_per_epoch = args.epoch_size // self.global_batch_size
        self.last_step = min(args.num_epochs * self.steps_per_epoch, args.max_steps or sys.maxsize)
        self.val_indices = list(range(len(val_set or []))[: args.test_epoch_size])
        self.unscored_copies = 0

        if args.batch_size % args.num_gpus:
            raise UsageError(
                f"{args.num_gpus} devices cannot split --batch-size {args.batch_size} evenly; "
                f"give a multiple of {args.num_gpus}"
            )
        counts = gather((len(train_set or []), len(val_set or [])))
        if len(set(counts)) > 1:
            raise UsageError(
                f"the ranks have different numbers of (training, test) records: {counts}; "
                "give every shard the same databases"
            )
        for records in filter(None, (train_set, val_set)):
            check_records(records.database, args)
        if train_set:
            database = train_set.database
            labels = (datum.label for datum in datums(database, range(len(database))))
            first = next(labels)
            if all(label == first for label in labels):
                raise UsageError(
                    f"every record of {database.path} has the label {first}; "
                    "training needs two classes or more"
                )
            if len(database) < args.num_shards:
                raise UsageError(f"{database.path} has fewer records than --num-shards")

    def training_digests(self) -> list[str]:
        if not self.train_set or len(self.train_set) > MAX_HASHED:
            return []
        return image_digests(self.train_set.database, len(self.train_set))

    def leave_out_seen(self, seen_digests: str) -> None:
        """Score only the test records whose images the model has not trained on."""
        seen = set(seen_digests.split())
        if not self.val_set or not seen or self.args.score_copies:
            return
        digests = image_digests(self.val_set.database, len(self.val_indices))
        self.val_indices = [index for index, each in enumerate(digests) if each not in seen]
        self.unscored_copies = len(digests) - len(self.val_indices)
        if not self.val_indices:
            raise UsageError(
                "every test image is a copy of a training image; "
                "use other --test-data, or give --score-copies to score them anyway"
            )
        if self.unscored_copies:
            say(
                f"note: {self.unscored_copies:,} test images are not scored, "
                "because they are copies of training images"
            )

    def val_digest(self) -> str | None:
        """One short string that is equal for runs that score the same images."""
        summary = describe_data(self.val_set.database if self.val_set else None)
        scores_all = len(self.val_indices) == summary["count"]
        return data_digest(summary if scores_all else summary | {"scored": self.val_indices})

    def training_batches(self, steps: range) -> Any:
        """A generator of (images, labels) for these steps, however many epochs they span."""
        args = self.args
        if self.train_set:
            keys = training_keys(len(self.train_set), args, rank() % args.num_gpus, steps)
            return self.load(self.train_set, keys)
        # Caffe2's null input: one batch of Gaussian noise, labelled 1 and used for every step.
        shape = (self.device_batch_size, args.num_channels, args.image_size, args.image_size)
        images = torch.randn(shape, generator=torch.Generator().manual_seed(args.seed))
        batch = images.to(args.device), torch.ones(shape[0], dtype=torch.int64, device=args.device)
        return (batch for _ in steps)

    def validation_keys(self) -> list[list[Key]]:
        """This rank's test batches. DistributedSampler is not used, as it would repeat records."""
        keys: list[Key] = [(None, index) for index in self.val_indices]
        size = self.device_batch_size
        batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        return batches[rank() :: world_size()]

    def load(self, records: Records, keys: Iterable[list[Key]]) -> Any:
        """A generator of (images, labels) for each list of keys. Closing it ends the workers."""
        args, on_cuda = self.args, self.args.device == "cuda"
        workers = choose_workers(args) if args.workers is None else args.workers
        loader = DataLoader(
            Batches(records, args),
            batch_size=None,  # each item of Batches is already a batch
            sampler=keys,
            # An open LevelDB does not survive a fork, so it is read without workers.
            num_workers=0 if records.database.kind == "leveldb" else workers,
            pin_memory=on_cuda,
            worker_init_fn=start_worker,
        )
        for batch in loader:
            if isinstance(batch, UsageError):
                raise batch
            pixels, labels = batch
            yield to_input(pixels, args), labels.to(args.device, non_blocking=on_cuda)


class Batches(Dataset):
    """Makes a batch in a worker. It returns a UsageError, as raising would add a traceback."""

    def __init__(self, records: Records, args: Namespace) -> None:
        self.records, self.args = records, args

    def __getitem__(self, keys: list[Key]) -> Any:
        pass_number, first = keys[0]
        # Seed the global generators, for the transforms of other libraries.
        seed_everything(self.args.seed, pass_number or 0, first, 1)
        try:
            return default_collate([self.read(key) for key in keys])
        except UsageError as error:
            return error

    def read(self, key: Key) -> tuple[Tensor, int]:
        with naming_record(self.records.database, key[1]):
            image, label = self.records[key]
            check_label(label, self.args)
        return to_tensor(image, self.args), label


def to_tensor(image: np.ndarray, args: Namespace) -> Tensor:
    if args.num_channels == 1:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[:, :, None]
    return torch.from_numpy(np.ascontiguousarray(image))


def to_input(pixels: Tensor, args: Namespace) -> Tensor:
    """Copy uint8 (N, H, W, C) to the device, and normalise it there into floats (N, C, H, W)."""
    on_cuda = args.device == "cuda"  # on MPS, a non-blocking copy may read garbage
    statistics = torch.tensor([args.image_mean_per_channel, args.image_std_per_channel])
    mean, std = statistics[:, :, None, None].to(args.device, non_blocking=on_cuda)
    pixels = pixels.to(args.device, non_blocking=on_cuda).permute(0, 3, 1, 2)
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def seed_everything(*position: int, device: str = "cpu") -> None:
    """Seed all random generators from numbers that a resume repeats, such as (seed, step, rank)."""
    seed = int(np.random.SeedSequence(position).generate_state(1)[0])
    # torch.manual_seed also seeds every GPU, which is slower, so a CPU run avoids it.
    (torch.default_generator if device == "cpu" else torch).manual_seed(seed)
    np.random.seed(seed)
    seed_python(seed)


def choose_workers(args: Namespace) -> int:
    """Loader processes for each rank. A GPU needs many; on a CPU they take cores from the model."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cores = (cores or 1) // local_processes(args)
    return own_cores // 8 if args.device == "cpu" else min(max(own_cores - 1, 1), 16)


def start_worker(_number: int) -> None:
    """Launchers send SIGTERM to workers too. Stay alive for 30 s, so that the step can finish."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))
    cv2.setNumThreads(0)

"""Caffe2's ImageInput operator and its reading order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import cv2
import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor
from torch.utils.data import Dataset

from c2_databases import Database, sample
from c2_flags import SHORT_SIDE, Config
from c2_formats import Datum
from image_folder import Loader
from image_folder.unreadable import UnreadableRecord

MAX_PIXELS = 80_000_000
MAX_ASPECT = 32  # a longer image is cut before it is resized, or its length would set the memory


def parse(record: bytes, num_labels: int) -> Any:
    try:
        datum = Datum.FromString(record)
    except DecodeError:
        datum = Datum()
    # Another message may parse without complaint, as a Datum with no pixels and label 0.
    if not datum.data:
        raise ValueError("it is not a Caffe Datum with uint8 or encoded pixels")
    if not 0 <= datum.label < num_labels:
        raise ValueError(f"its label {datum.label} is outside --num_labels {num_labels}")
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
    """(height, width, 3) uint8, in Caffe's order: blue, green, red."""
    data = np.frombuffer(datum.data, np.uint8)
    if datum.encoded:
        image = None
        with suppress(cv2.error), opencv_memory():
            image = cv2.imdecode(data, cv2.IMREAD_COLOR)
        if image is None:
            raise ValueError("its image cannot be decoded")
        return image
    shape = (datum.channels, datum.height, datum.width)
    if datum.channels not in (1, 3) or min(shape) < 1 or math.prod(shape) != data.size:
        raise ValueError(f"its {data.size:,} bytes are not an image of shape {shape}")
    return data.reshape(shape).repeat(3 // datum.channels, axis=0).transpose(1, 2, 0)


@opencv_memory()
def resize(picture: np.ndarray, short_side: int) -> np.ndarray:
    height, width = (side * short_side // min(picture.shape[:2]) for side in picture.shape[:2])
    if height * width > MAX_PIXELS:
        raise ValueError(f"at {width} x {height}, it is over the limit of {MAX_PIXELS:,} pixels")
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


def crop(
    image: np.ndarray, height: int, width: int, random: np.random.Generator | None
) -> np.ndarray:
    """A window at a random place, or without a generator, at the centre."""
    room = np.array(image.shape[:2]) - (height, width)
    top, left = random.integers(room + 1) if random else room // 2
    return image[top : top + height, left : left + width]


def shorten(image: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
    """Cut an image of over MAX_ASPECT to 1 down to about that. Its centre can stay where it is."""
    height, width = image.shape[:2]
    longest = MAX_ASPECT * min(height, width) + max(height, width) % 2
    if max(height, width) <= longest:
        return image
    return crop(image, min(height, longest), min(width, longest), random)


class Records(Dataset):
    """Gives (uint8 crop, label, problem) for (index, draw). With no draw, it crops the centre.

    A problem travels as text, since an exception in a loader worker would bring a traceback.
    """

    def __init__(self, database: Database, args: Config) -> None:
        self.database, self.args = database, args
        self.unreadable = UnreadableRecord()  # a run notes bad records here, for its resume

    def __len__(self) -> int:
        return len(self.database)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int, str]:
        index, draw = key
        args, size = self.args, self.args.image_size
        random = None if draw is None else np.random.default_rng([args.seed, draw, index])
        short_side = max(getattr(args, "resize", SHORT_SIDE), size)
        try:
            datum = parse(self.database[index], args.num_labels)
            image = resize(shorten(decode(datum), random), short_side)
        except ValueError as error:
            problem = f"{self.database.path}, record {index}: {error}"
            self.unreadable.add(f"{index} of {len(self)}", problem)
            return torch.zeros(size, size, args.num_channels, dtype=torch.uint8), 0, problem
        image = crop(image, size, size, random)
        if random and random.random() < 0.5:
            image = cv2.flip(image, 1)
        if args.num_channels == 1:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[:, :, None]
        return torch.from_numpy(np.ascontiguousarray(image)), datum.label, ""

    def label(self, index: int) -> int:
        try:
            return parse(self.database[index], self.args.num_labels).label
        except ValueError as error:
            raise ValueError(f"{self.database.path}, record {index}: {error}") from error

    def check(self, training: bool) -> None:
        """Look at records from all through the database. The rest are checked as they are read."""
        for index in sample(len(self), 16):
            if problem := self[index, None][2]:
                raise ValueError(problem)
        labels = {self.label(index) for index in sample(len(self))}
        if training and len(labels) == 1:
            (only,) = labels
            if all(self.label(index) == only for index in range(len(self))):
                raise ValueError(f"every record of {self.database.path} has the label {only}")

    def looks_sorted(self) -> bool:
        """Whether neighbours differ in label under half as often as they would after a shuffle."""
        pairs = [(self.label(i), self.label(i + 1)) for i in sample(len(self) - 1, 250)]
        counts = Counter(first for first, _ in pairs)
        changes = sum(first != second for first, second in pairs)
        expected = sum(1 - counts[first] / len(pairs) for first, _ in pairs)
        return changes < expected / 2

    def loader(self, device: torch.device) -> Loader:
        cv2.setNumThreads(0)  # one image is too small a job for several threads
        # LevelDB's own threads do not survive a fork.
        return Loader(self, 0 if self.database.kind == "leveldb" else self.args.workers, device)


def training_keys(count: int, args: Config, device: int, step: int) -> list[tuple[int, int]]:
    """Shard s of n reads records s, s + n... round and round; its devices split each batch."""
    own = range(args.shard_id, count, args.num_shards)
    size = args.batch_size // args.num_devices
    start = step * args.batch_size + device * size
    return [(own[cursor % len(own)], cursor // len(own)) for cursor in range(start, start + size)]


def evaluation_keys(
    count: int, size: int, rank: int, world_size: int
) -> list[list[tuple[int, None]]]:
    """Whole batches are sharded, so a record has the same neighbours at any rank count."""
    starts = range(0, count, size)[rank::world_size]
    return [[(index, None) for index in range(count)[start : start + size]] for start in starts]


def load(
    records: Records, keys: Iterable[Any], device: torch.device, loader: Loader | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of network input and labels, on the device. Without a `loader`, it starts its own."""
    mean = torch.tensor(records.args.image_mean_per_channel, device=device)
    std = torch.tensor(records.args.image_std_per_channel, device=device)
    pinned = device.type == "cuda"  # on MPS, a copy that does not block may read freed memory
    with nullcontext(loader) if loader else records.loader(device) as source:
        for crops, labels, problems in source.batches(keys):
            if any(problems):
                raise OSError(next(filter(None, problems)))
            images = crops.to(device, non_blocking=pinned).float().sub_(mean).div_(std)
            yield images.permute(0, 3, 1, 2), labels.to(device, non_blocking=pinned)


def null_batch(args: Config, device: torch.device) -> tuple[Tensor, Tensor]:
    """Caffe2's synthetic input: one normal batch, labelled 1 and used for every step."""
    count = args.batch_size // args.num_devices
    shape = (count, args.image_size, args.image_size, args.num_channels)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(args.seed))
    return images.permute(0, 3, 1, 2).to(device), torch.ones(count, dtype=torch.int64).to(device)

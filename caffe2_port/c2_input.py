"""Caffe2's ImageInput operator and its reading order."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import cv2
import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from c2_databases import Database
from c2_formats import Datum

SHORT_SIDE = 256  # px, whatever the crop, unless that is larger
MAX_PIXELS = 80_000_000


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


def decode(datum: Any) -> np.ndarray:
    """(height, width, 3) uint8, in Caffe's order: blue, green, red."""
    data = np.frombuffer(datum.data, np.uint8)
    if datum.encoded:
        try:
            picture = cv2.imdecode(data, cv2.IMREAD_COLOR)
        except cv2.error:
            picture = None
        if picture is None:
            raise ValueError("its picture cannot be decoded")
        return picture
    shape = (datum.channels, datum.height, datum.width)
    if datum.channels not in (1, 3) or min(shape) < 1 or np.prod(shape, dtype=object) != data.size:
        raise ValueError(f"its {data.size:,} bytes are not a picture of shape {shape}")
    return data.reshape(shape).repeat(3 // datum.channels, axis=0).transpose(1, 2, 0)


def resize(picture: np.ndarray, short_side: int) -> np.ndarray:
    height, width = (side * short_side // min(picture.shape[:2]) for side in picture.shape[:2])
    if height * width > MAX_PIXELS:
        raise ValueError(f"its picture is too long and thin: {picture.shape[:2]}")
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


class Records(Dataset):
    """Gives (uint8 crop, label, problem) for (index, draw). With no draw, it crops the centre.

    A problem travels as text, since an exception in a loader worker would bring a traceback.
    """

    def __init__(self, database: Database, args: Namespace) -> None:
        self.database, self.args = database, args

    def __len__(self) -> int:
        return len(self.database)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int, str]:
        (index, draw), size = key, self.args.image_size
        try:
            datum = parse(self.database[index], self.args.num_labels)
            picture = resize(decode(datum), max(SHORT_SIDE, size))
        except ValueError as error:
            blank = torch.zeros(size, size, self.args.num_channels, dtype=torch.uint8)
            return blank, 0, f"{self.database.path}, record {index}: {error}"
        room = np.array(picture.shape[:2]) - size
        (top, left), mirrored = room // 2, False
        if draw is not None:
            draws = np.random.default_rng([self.args.seed, draw, index])
            (top, left), mirrored = draws.integers(room + 1), draws.random() < 0.5
        crop = picture[top : top + size, left : left + size]
        crop = cv2.flip(crop, 1) if mirrored else crop
        if self.args.num_channels == 1:
            crop = cv2.cvtColor(crop, cv2.COLOR_BGR2GRAY)[:, :, None]
        return torch.from_numpy(np.ascontiguousarray(crop)), datum.label, ""

    def check(self, training: bool) -> None:
        """Look at records from all through the database. The rest are checked as they are read."""
        sample = range(0, len(self), len(self) // 1000 + 1)
        for index in sample[:: len(sample) // 16 + 1]:
            if problem := self[index, None][2]:
                raise ValueError(problem)
        labels = set()
        for seen, index in enumerate(chain(sample, range(len(self) if training else 0))):
            try:
                labels.add(parse(self.database[index], self.args.num_labels).label)
            except ValueError as error:
                raise ValueError(f"{self.database.path}, record {index}: {error}") from error
            if len(labels) > 1 and seen >= len(sample) - 1:
                return
        if training:
            raise ValueError(f"every record of {self.database.path} has the label {labels.pop()}")


def training_keys(count: int, args: Namespace, device: int, step: int) -> list[tuple[int, int]]:
    """Shard s of n reads records s, s + n... round and round; its devices split each batch."""
    own = range(args.shard_id, count, args.num_shards)
    share = args.batch_size // args.num_devices
    start = step * args.batch_size + device * share
    return [(own[cursor % len(own)], cursor // len(own)) for cursor in range(start, start + share)]


def evaluation_keys(
    count: int, size: int, rank: int, world_size: int
) -> list[list[tuple[int, None]]]:
    """Whole batches are dealt out, so a record has the same neighbours at any rank count."""
    starts = range(0, count, size)[rank::world_size]
    return [[(index, None) for index in range(count)[start : start + size]] for start in starts]


def load(
    records: Records, keys: Iterable[Any], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of network input and labels, on the device."""
    args = records.args
    mean, deviation = (
        torch.tensor(values, device=device)
        for values in (args.image_mean_per_channel, args.image_std_per_channel)
    )
    # LevelDB's own threads do not survive a fork.
    workers = 0 if records.database.kind == "leveldb" else args.workers
    pinned = device.type == "cuda"
    cv2.setNumThreads(0)  # one picture is too small a job to share out
    for crops, labels, problems in DataLoader(
        records, batch_sampler=keys, num_workers=workers, pin_memory=pinned
    ):
        if any(problems):
            raise OSError(next(filter(None, problems)))
        # On MPS, a copy that does not block may read freed memory.
        images = crops.to(device, non_blocking=pinned).float().sub_(mean).div_(deviation)
        yield images.permute(0, 3, 1, 2), labels.to(device, non_blocking=pinned)


def null_batch(args: Namespace, device: torch.device) -> tuple[Tensor, Tensor]:
    """Caffe2's synthetic input: one normal batch, labelled 1 and used for every step."""
    shape = (
        args.batch_size // args.num_devices,
        args.image_size,
        args.image_size,
        args.num_channels,
    )
    images = torch.randn(shape, generator=torch.Generator().manual_seed(args.seed))
    return images.permute(0, 3, 1, 2).to(device), torch.ones(shape[0], dtype=torch.int64).to(device)

"""The data as the loop sees it: which rank takes which image when, and the batches.

The order and the augmentation follow from the step alone, so a resume has no sampler to restore.
"""

from __future__ import annotations

import math
import os
import random
import signal
import sys
from argparse import Namespace
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import v2

from common.meters import gather, progress, rank, say, world_size

from checkpoint import Checkpoint
from flags import UsageError
from images import (
    MAX_HASHED,
    DataError,
    ImageFiles,
    Split,
    UnreadableImage,
    dataset_digest,
    file_digests,
    without_seen,
)

AUTO_AUGMENT = {
    "ta_wide": v2.TrivialAugmentWide,
    "ra": v2.RandAugment,
    "augmix": v2.AugMix,
    "imagenet": v2.AutoAugment,
}
Key = tuple[int, int, int]  # an epoch, a position in its order, and the index of the image there


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: list[int]  # in the Dataset
    errors: list[DataError]  # one for each image that could not be loaded


class Data:
    """The Datasets of create_datasets, and this rank's batches of them."""

    def __init__(self, train_set: Any, val_set: Any, classes: list[str], args: Namespace) -> None:
        self.train_set, self.val_set, self.classes, self.args = train_set, val_set, classes, args
        if len(val_set) == 0:
            raise UsageError("there is no validation image; see --val-fraction")
        self.steps_per_epoch = math.ceil(len(train_set) / (args.global_batch_size or 1))
        self.last_step = min(args.epochs * self.steps_per_epoch, args.max_steps or sys.maxsize)
        first = first_image(val_set)
        self.sample = first.images  # for a pass that only tests the model
        self.labels_are_classes = first.labels.ndim == 1  # or else each has a value for each output
        self.skipped: set[str] = set()  # the error message of each image that this rank left out
        self.unscored_copies = 0

        self.digest = dataset_digest(train_set)
        if len(set(gather((self.digest, dataset_digest(val_set))))) > 1:
            raise UsageError(f"the nodes do not all have the same images in {args.data}")

    def differs_from(self, saved: Checkpoint) -> str | None:
        """How the training set differs from a checkpoint's, if it does."""
        count = len(self.train_set)
        if saved.classes not in (None, self.classes):
            return "other classes"
        if saved.classes and abs(count - saved.train_count) > saved.count_may_differ_by:
            return f"{count:,} images, not {saved.train_count:,}"
        return None if saved.data_digest in (None, self.digest) else "other files or labels"

    def record_training_set(self, state: Checkpoint) -> None:
        """At a run's first start, note in its state what it trains on. Each rank hashes a share."""
        first_image(self.train_set)  # which stops if none can be read
        if state.data_digest:
            return
        state.classes, state.data_digest = self.classes, self.digest
        state.train_count, state.count_may_differ_by = len(self.train_set), 0
        if isinstance(self.train_set, ImageFiles) and len(self.train_set) <= MAX_HASHED:
            paths = self.train_set.split.paths()[rank() :: world_size()]
            own = list(progress(file_digests(paths), "hashing the training images", len(paths)))
            state.seen_digests = " ".join(
                sorted(set(state.seen_digests.split()).union(*gather(own)))
            )
        else:  # without hashes, this training set can be recognised only by its size
            state.unhashed = [*state.unhashed, (len(self.train_set), self.args.val_fraction)]

    def leave_out_seen(self, state: Checkpoint) -> None:
        """Keep only the validation images that the model has not trained on, under any name."""
        if not isinstance(self.val_set, ImageFiles):
            return
        if self.args.score_copies:
            say("note: under --score-copies, images that were trained on are scored too")
            return
        # This run's own training set was just split from its validation set, so skip its entry.
        this_run = None if self.args.evaluate else (len(self.train_set), self.args.val_fraction)
        unhashed = [each for each in state.unhashed if each != this_run]
        unseen = without_seen(self.val_set.split, state.seen_digests, unhashed)
        if not unseen.files:
            raise UsageError("every validation image was trained on; --score-copies scores them")
        self.unscored_copies = len(self.val_set) - len(unseen.files)
        if self.unscored_copies:
            say(f"note: {self.unscored_copies:,} images are not scored, as they were trained on")
        self.val_set = with_split(self.val_set, unseen)

    def order(self, epoch: int) -> list[int]:
        """The indices of the images, in the order of this epoch."""
        generator = np.random.default_rng([self.args.seed, epoch])
        if not self.args.balance_classes:
            return generator.permutation(len(self.train_set)).tolist()
        labels = labels_of(self.train_set)
        if labels is None:
            raise UsageError("--balance-classes needs a Dataset with its labels in `targets`")
        return balanced_order(labels, generator).tolist()

    def global_batch(self, step: int) -> np.ndarray:
        """The positions in the order that a step trains on. An epoch's last batch may be short."""
        size = self.args.global_batch_size
        start = step % self.steps_per_epoch * size
        return np.arange(start, min(start + size, len(self.train_set)))

    def micro_batches(self, step: int) -> list[np.ndarray]:
        """This rank's shard of those positions, in even parts: 33 go as 17 + 16, not as 32 + 1.

        Nothing is padded, so a short batch may leave a rank with one empty part.
        """
        shard = self.global_batch(step)[rank() :: world_size()]
        return np.array_split(shard, max(1, math.ceil(len(shard) / self.args.batch_size)))

    def train_batches(self, epoch: int, steps: range) -> Generator[Batch, None, None]:
        order = self.order(epoch)
        parts = (part.tolist() for step in steps for part in self.micro_batches(step))
        keys = ([(epoch, position, order[position]) for position in part] for part in parts)
        return self.load(self.train_set, keys)

    def val_shards(self) -> list[list[Key]]:
        """Whole batches go to the ranks in turn. DistributedSampler would repeat images."""
        keys, size = [(0, i, i) for i in range(len(self.val_set))], self.args.batch_size
        batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        return batches[rank() :: world_size()]

    def load(self, dataset: Dataset, keys: Iterable[list[Key]]) -> Generator[Batch, None, None]:
        """A batch for each list of keys. Closing the generator ends the loader's workers."""
        args = self.args
        loader = DataLoader(
            Seeded(dataset, args.seed, like=self.sample),
            batch_sampler=keys,
            collate_fn=collate,
            num_workers=choose_workers(args.device) if args.workers is None else args.workers,
            pin_memory=args.device == "cuda",
            worker_init_fn=delay_sigterm,
        )
        for batch in loader:
            for error in batch.errors:
                if not isinstance(error, UnreadableImage):
                    raise error
                if not args.skip_bad_images:
                    raise UsageError(f"{error}; --skip-bad-images leaves it out")
                if str(error) not in self.skipped:
                    say(f"skipped: {error}", everywhere=True)
                    self.skipped.add(str(error))
            yield batch

    def all_skipped(self) -> list[str]:
        """What any rank has left out. All ranks call this together."""
        return sorted(set().union(*gather(self.skipped)))

    def val_paths(self) -> list[Any] | None:
        if isinstance(self.val_set, ImageFiles):
            return [path.absolute() for path in self.val_set.split.paths()]
        return None


def with_split(dataset: ImageFiles, split: Split) -> ImageFiles:
    """The same kind of Dataset, which may be your subclass of ImageFiles, for other files."""
    return type(dataset)(split, dataset.transform)


def labels_of(dataset: Any) -> np.ndarray | None:
    """The Dataset's `targets`, if they are one label for each image."""
    labels = np.asarray(getattr(dataset, "targets", []))
    return labels if labels.shape == (len(dataset),) else None


def is_uneven(dataset: Any) -> bool:
    """Whether the largest class has over three times the images of the smallest."""
    labels = labels_of(dataset)
    if labels is None:
        return False
    _, sizes = np.unique(labels, return_counts=True)
    return bool(sizes.max() > 3 * sizes.min())


def balanced_order(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """As many indices as there are labels, split evenly between the classes.

    A class repeats an image only after using all of its others.
    """
    classes = generator.permutation(np.unique(labels))  # the first ones take the remainder
    parts = []
    for label, positions in zip(classes, np.array_split(np.arange(len(labels)), len(classes))):
        members = generator.permutation(np.flatnonzero(labels == label))
        parts.append(np.resize(members, len(positions)))
    return generator.permutation(np.concatenate(parts))


class Seeded(Dataset):
    """Seeds each image's augmentation from its key, so it is the same on any rank or worker.

    It returns a DataError instead of raising it, since an exception in a worker ends the epoch.
    """

    def __init__(self, dataset: Dataset, seed: int, like: Tensor | None = None) -> None:
        self.dataset, self.seed, self.like = dataset, seed, like

    def __getitem__(self, key: Key) -> tuple[Tensor, Tensor, int] | DataError:
        epoch, position, index = key
        seed_everything(self.seed, epoch, position, gpus=False)
        try:
            image, label = self.dataset[index]
        except UnreadableImage as error:
            return error
        image, label = to_tensor(image), torch.as_tensor(label)
        if self.like is not None and image.is_floating_point() != self.like.is_floating_point():
            return DataError(
                f"create_datasets gives both {image.dtype} and {self.like.dtype} images, but only "
                "uint8 is normalised for you.\nEnd a transform that makes floats from 0 to 1 with "
                "v2.ToDtype(torch.uint8, scale=True), or normalise all images yourself."
            )
        if label.ndim == 0 and label != label.long():
            return DataError(
                f"create_datasets gives the label {label.item():g}, which is not a class's index. "
                "To predict a number, see EDITS.md."
            )
        # A label is a class's index, or a list with one value for each of the model's outputs.
        return image, label.long() if label.ndim == 0 else label.float(), index


def seed_everything(*position: int, gpus: bool = True) -> None:
    """Seed each generator from a position, such as (seed, step, rank), which a resume repeats."""
    seed = int(np.random.SeedSequence(position).generate_state(1)[0])
    (torch if gpus else torch.default_generator).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def collate(samples: list[Any]) -> Batch:
    errors = [each for each in samples if isinstance(each, DataError)]
    readable = [each for each in samples if not isinstance(each, DataError)]
    if not readable:
        return Batch(torch.empty(0), torch.empty(0), [], errors)
    images, labels, indices = default_collate(readable)
    return Batch(images, labels, indices.tolist(), errors)


def first_image(dataset: Any) -> Batch:
    """A batch of the first readable image."""
    for index in range(len(dataset)):
        batch = collate([Seeded(dataset, seed=0)[0, 0, index]])
        if batch.indices:
            return batch
        if not isinstance(batch.errors[0], UnreadableImage):
            raise batch.errors[0]
    raise UsageError("create_datasets gives a Dataset with no readable image")


def choose_workers(device: str) -> int:
    """Loader processes for each rank. A GPU needs many; on a CPU they take cores from the model."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cores = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return own_cores // 8 if device == "cpu" else min(max(own_cores - 1, 1), 16)


def delay_sigterm(_worker: int) -> None:
    """SIGTERM reaches the loader's workers too. They must live until the step is finished."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))


def to_tensor(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        image = v2.functional.pil_to_tensor(image.convert("RGB"))
    return image.contiguous()  # which is faster to stack


def resize_to_tensor(image: Image.Image, size: int, interpolation: str) -> Tensor:
    """As PILToTensor and then Resize, whose overhead would slow the loader by several percent."""
    pixels = v2.functional.pil_to_tensor(image)[None]
    mode = "bicubic" if interpolation == "bicubic" else "bilinear"  # uint8 has only these two
    return F.interpolate(pixels, (size, size), mode=mode, antialias=True)[0].contiguous()


def to_input(images: Tensor, args: Namespace) -> Tensor:
    """Bytes are normalised on the device, as they are a quarter as much to copy."""
    on_cuda = args.device == "cuda"
    images = images.to(args.device, non_blocking=on_cuda).contiguous()
    if images.dtype != torch.uint8:
        return images.float()
    statistics = 255 * torch.tensor([args.mean, args.std]).view(2, -1, 1, 1)  # for each channel
    mean, std = statistics.to(args.device, non_blocking=on_cuda)
    return images.float().sub_(mean).div_(std)


def batch_mixer(args: Namespace, num_classes: int) -> v2.Transform | None:
    """Mixup or CutMix, or one of the two for each batch. Labels become class probabilities."""
    strengths = {v2.MixUp: args.mixup, v2.CutMix: args.cutmix}
    mixers = [kind(alpha=a, num_classes=num_classes) for kind, a in strengths.items() if a]
    return v2.RandomChoice(mixers) if mixers else None

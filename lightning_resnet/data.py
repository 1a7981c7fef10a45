"""The data: its seams, and the LightningDataModule, which says which rank takes which image when.

The order follows from the step alone, so a resume has no sampler to restore.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision import transforms as T

import image_folder
import plumbing
import ranks
from cifar_files import load_cifar
from flags import Config
from image_files import DataError, read_folder, spread
from image_folder import Batch, CropAndFlip, ImageDataset, Loader, to_input
from plumbing import UsageError

MEAN_COLOUR = (124, 116, 104)  # ImageNet's, which normalising turns into zeros

# The seams of the data. The others are in resnet_module.py.


def create_datasets(args: Config) -> tuple[Dataset | None, Dataset, Sequence[str]]:
    """Any two Datasets of (image, label), for training and validation, and the class names.

    A PIL image or a uint8 tensor (3, H, W) is normalised for you. Floats are taken as they are.
    Under --evaluate, the first may be None.
    """
    augment, centre = train_transform(args), args.preprocessing.crop
    if args.data == "imagenet":
        files, val_files, classes = read_folder(args.imagenet_data_path, args, args.validates)
        train_set = ImageDataset(files, augment) if files else None
        return train_set, ImageDataset(val_files, centre), classes
    if args.data == "cifar10":
        val: Any = Cifar(args, "test")
        train: Any = None if args.evaluate else Cifar(args, "train")
    else:
        train, val = Noise(args, 20 * args.global_batch_size), Noise(args, 100)
    return Transformed(train, augment), Transformed(val, centre), val.classes


def train_transform(args: Config) -> Callable[[Image.Image], Any]:
    """The augmentation, from a PIL image to uint8 (3, size, size)."""
    size = args.image_size
    steps: list[Callable] = []
    if args.scale:
        steps.append(CropAndFlip(size, args.scale, args.hflip, interpolation=args.interpolation))
        if args.trivial_augment:
            steps.append(T.ToPILImage())
    elif args.data == "cifar10":
        shift = T.RandomCrop(32, padding=4, padding_mode="reflect")
        steps += [T.Resize(32), shift, T.Resize(size), T.RandomHorizontalFlip(args.hflip)]
    if args.trivial_augment:
        steps.append(T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR))
    if args.trivial_augment or not args.scale:  # CropAndFlip gives a tensor already
        steps.append(T.PILToTensor())
    if args.random_erasing:
        steps.append(T.RandomErasing(args.random_erasing, value=MEAN_COLOUR))
    return T.Compose(steps)


class DataModule(pl.LightningDataModule):
    """The Trainer must ask for a new loader in each epoch, and add no sampler of its own."""

    trainer: Any

    def __init__(self, args: Config, device: torch.device, workers: int) -> None:
        super().__init__()
        self.args, self.device = args, device
        plumbing.seed_everything(args.seed)  # so that a random split is the same on every rank
        with ranks.printing_once():
            datasets: Any = create_datasets(args)
        if len(datasets) != 3:
            raise UsageError("create_datasets must return (train set, val set, class names)")
        self.train_set, self.val_set, names = datasets
        self.classes = [str(name) for name in names]
        self.opened: list[Loader] = []
        if args.evaluate:
            self.steps_per_epoch = 0
            if args.trained_on and args.trained_on["classes"] != self.classes:
                raise UsageError(f"{args.evaluate} knows other classes than the data has")
        else:
            self._open_training_set(workers)
        if args.validates:
            self.val = self._open(self.val_set, workers)
            self.val.advises = False  # without a backward pass, any loader looks slow
        self.val_count = len(self.val_set) if args.validates else 0
        # One real image, to try the model on. Reading it fails now if no image can be read.
        samples = [loader.sample() for loader in self.opened]
        self.sample = to_input(samples[-1], device, args.preprocessing)

    def _open_training_set(self, workers: int) -> None:
        args, count = self.args, len(self.train_set)
        # The few images beyond the last whole step are different ones in each epoch.
        call = args.global_batch_size * args.device_iterations
        self.steps_per_epoch = count // call * args.device_iterations
        if self.steps_per_epoch == 0:
            raise UsageError(
                f"a step of {call:,} images is larger than the {count:,} training images; "
                "lower --batch-size"
            )
        # An image's number seeds its augmentation, and this example's numbers start at 1.
        numbered = Subset(self.train_set, np.arange(-1, count) % count)  # type: ignore[arg-type]
        self.train = self._open(numbered, workers)
        self.substitutes = self._open(numbered, workers=0)
        self.substitutes.skipped = self.train.skipped
        self.record = image_folder.describe_data(self.train_set, self.classes, args.trained_on)
        image_folder.check_same_data(args.trained_on or {}, self.record)

    def _open(self, dataset: Any, workers: int) -> Loader:
        loader = Loader(
            dataset,
            len(self.classes),
            seed=self.args.seed,
            workers=workers,
            device=self.device,
            skip_bad=self.args.skip_bad_images,
            run_folder=None if self.args.evaluate else self.args.output,
        )
        self.opened.append(loader)
        return loader

    def train_dataloader(self) -> Batches:
        place = ranks.rank(), ranks.world_size()
        return self.training_batches(self.trainer.global_step, self.args.micro_batch_size, *place)

    def val_dataloader(self) -> Batches:
        return self.validation_batches(self.args.micro_batch_size, ranks.rank(), ranks.world_size())

    def transfer_batch_to_device(self, batch: Batch, device: Any, dataloader_idx: int) -> Batch:
        """Images travel as uint8, a quarter of the bytes, and become floats on the device."""
        images = to_input(batch.images, device, self.args.preprocessing)
        labels = batch.labels.to(device, non_blocking=device.type == "cuda")
        return Batch(images, labels, batch.indices)

    def training_batches(self, step: int, size: int, rank: int, world_size: int) -> Batches:
        """This rank's micro-batches, from optimizer step `step` to the end of its epoch."""
        steps, global_batch = self.steps_per_epoch, self.args.global_batch_size
        epoch, done = divmod(step, steps)
        order = np.random.default_rng([self.args.seed, epoch]).permutation(len(self.train_set)) + 1
        global_batches = order[: steps * global_batch].reshape(steps, global_batch)
        numbers = global_batches[done:, rank::world_size].reshape(-1, size)
        return Batches(len(numbers), partial(self._read_whole, epoch, numbers))

    def _read_whole(self, epoch: int, numbers: np.ndarray) -> Iterator[Batch]:
        """Every batch keeps its size: an unreadable image gives way to the next readable one."""
        keys = ([(epoch, number) for number in row] for row in map(np.ndarray.tolist, numbers))
        for batch, row in zip(self.train.batches(keys), numbers):
            if len(batch.labels) < len(row):
                missing = np.setdiff1d(row, batch.indices).tolist()
                parts = [batch, *(self._next_readable(epoch, number) for number in missing)]
                batch = Batch(*map(torch.cat, zip(*(part for part in parts if len(part.labels)))))
            yield batch

    def _next_readable(self, epoch: int, number: int) -> Batch:
        count = len(self.train_set)
        keys = ([(epoch, (number + offset) % count + 1)] for offset in range(count))
        for batch in self.substitutes.batches(keys):
            if len(batch.labels):
                return batch
        raise DataError("no training image can be read any more")

    def validation_batches(self, size: int, rank: int, world_size: int) -> Batches:
        keys = validation_keys(self.val_count, size, rank, world_size)
        return Batches(len(keys), lambda: self.val.batches(keys))

    def skipped(self, gather: Callable[[Any], list[Any]] = ranks.gather) -> list[str]:
        """Why each bad image that any rank has met was left out. All ranks call this together."""
        own = {problem for loader in self.opened for problem in loader.skipped}
        return sorted(set().union(*gather(own)))

    def has_own_transform(self) -> bool:
        """Whether validation prepares its images in another way than predict.py would."""
        preprocessing = self.args.preprocessing
        owner = getattr(getattr(self.val_set, "transform", None), "__self__", None)
        return owner != preprocessing and not image_folder.follows(self.val_set, preprocessing)

    def close(self) -> None:
        """End the workers. They outlast Lightning's `teardown`, which follows every stage."""
        for loader in self.opened:
            loader.close()


def validation_keys(count: int, size: int, rank: int, world_size: int) -> list[range]:
    """Whole batches, for each rank in turn, with empty ones to give all ranks as many.

    Lightning's own sampler would fill up with repeated images, which change the score.
    """
    starts = [first + rank * size for first in range(0, count, size * world_size)]
    return [range(start, min(start + size, count)) for start in starts]


class Batches:
    """One pass, with the length that Lightning needs. A new DataLoader would start new workers."""

    def __init__(self, count: int, read: Callable[[], Iterator[Any]]) -> None:
        self.count, self.read = count, read

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return self.read()


class Transformed(Dataset):
    """Any Dataset of (PIL image, label), in RGB and under a transform."""

    def __init__(self, source: Any, transform: Callable[[Image.Image], Any]) -> None:
        self.source, self.transform = source, transform

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self._read(index)
        return self.transform(image), label

    def _read(self, index: int) -> tuple[Image.Image, int]:
        image, label = self.source[int(index)]
        if not isinstance(image, Image.Image):
            raise DataError("create_datasets: Transformed needs a Dataset of PIL images")
        return image.convert("RGB"), label

    def digest(self) -> str:
        """How a resume knows its data again: by the source's own digest, or by some images."""
        if hasattr(self.source, "digest"):
            return self.source.digest()
        checksum = 0
        for image, label in map(self._read, spread(len(self))):
            checksum = zlib.crc32(image.tobytes() + ascii(label).encode(), checksum)
        return f"{checksum:08x}"


class Cifar:
    """A split of CIFAR-10, which is downloaded if --data-dir lacks it."""

    def __init__(self, args: Config, split: str) -> None:
        (self.split,) = load_cifar(args.data_dir, split)
        self.classes, self.digest = self.split.classes, self.split.digest

    def __len__(self) -> int:
        return len(self.split.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        pixels = self.split.images[index].permute(1, 2, 0).numpy()
        return Image.fromarray(pixels), int(self.split.labels[index])


class Noise:
    """Random images, to time a run without a disk. Under --data synthetic, all are the same one."""

    def __init__(self, args: Config, count: int) -> None:
        self.count, self.size = count, args.image_size
        self.classes = args.trained_on["classes"] if args.trained_on else range(1000)
        self.only = self.draw(0) if args.data == "synthetic" else None

    def draw(self, index: int) -> Image.Image:
        shape = (self.size, self.size, 3)
        pixels = np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)
        return Image.fromarray(pixels)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return self.only or self.draw(index), index % len(self.classes)

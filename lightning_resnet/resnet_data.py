"""The data as Datasets of uint8 images, and the order in which the ranks read them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

from cifar_files import Split, load_cifar
from image_folder import BAD, SKIP_HINT, Pictures, Preprocessing, Scanner, load_picture, mix_seeds
from image_folder.transforms import TrainTransform
from plumbing import UsageError
from resnet_flags import Config

PADDING = -2  # as a sampler's index: no image, only something to fill the batch
NONE = -3  # as an item's unreadable index: its image could be read
MEAN_COLOUR = (124, 116, 104)  # ImageNet's, which normalising turns into zeros


def create_datasets(args: Config) -> tuple[Any, Any, list[str]]:
    """What --data cifar10 reads: training data (none for --evaluate), validation data, classes.

    Any map-style Dataset of (PIL image, label) will do in place of a Split.
    """
    (val,) = load_cifar(args.data_dir, "test")
    train = None if args.evaluate else load_cifar(args.data_dir, "train")[0]
    return train, val, val.classes


def train_transform(args: Config) -> Callable[..., Tensor]:
    """The augmentation, from a PIL image to uint8 (3, size, size)."""
    size, on_images, on_tensors = args.image_size, [], []
    if args.trivial_augment:
        bilinear = transforms.InterpolationMode.BILINEAR
        on_images.append(transforms.TrivialAugmentWide(interpolation=bilinear))
    if args.random_erasing:
        on_tensors.append(transforms.RandomErasing(args.random_erasing, value=MEAN_COLOUR))
    if args.data == "imagenet":
        return FolderTransform(size, on_images, on_tensors)
    if args.data == "cifar10":
        shift = [transforms.Resize(32), transforms.RandomCrop(32, 4, padding_mode="reflect")]
        on_images = [*shift, transforms.Resize(size), transforms.RandomHorizontalFlip(), *on_images]
    return transforms.Compose([*on_images, transforms.PILToTensor(), *on_tensors])


class FolderTransform(TrainTransform):
    """RandomResizedCrop and a flip, then the transforms of images, then those of tensors."""

    def __init__(self, size: int, on_images: list[Callable], on_tensors: list[Callable]) -> None:
        super().__init__(size, on_images)
        self.on_tensors = transforms.Compose(on_tensors)

    def finish(self, crop: Image.Image) -> Tensor:
        return self.on_tensors(super().finish(crop))


class Noise:
    """Random images, to time a run without a disk. Unless `fresh`, they are all the same one."""

    def __init__(self, count: int, classes: int, size: int, fresh: bool) -> None:
        self.labels, self.size = torch.arange(count) % classes, size
        self.only = None if fresh else self.draw(0)

    def draw(self, index: int) -> Image.Image:
        shape = (self.size, self.size, 3)
        pixels = np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)
        return Image.fromarray(pixels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return self.only or self.draw(index), int(self.labels[index])


class Samples(Dataset):
    """Gives (image, label, the index if it was unreadable or else NONE) for (epoch, index).

    Every batch keeps its shape. Training takes the next image in place of an unreadable one.
    Validation gives it the label BAD, like padding, and neither is counted.
    """

    def __init__(
        self, source: Any, transform: Callable, seed: int, training: bool, skip_bad: bool = True
    ) -> None:
        self.source, self.transform, self.seed = source, transform, seed
        self.training, self.skip_bad = training, skip_bad

    def __len__(self) -> int:
        return len(self.source.labels if isinstance(self.source, Split) else self.source)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int, int]:
        epoch, index = key
        if index == PADDING:
            return self._blank(), BAD, NONE
        with torch.random.fork_rng(devices=[]):  # the same draws in any worker, on any rank
            torch.default_generator.manual_seed(mix_seeds(self.seed, epoch, index + 1))
            if not isinstance(self.source, Pictures):
                image, label = self.read(index)
                return self.transform(image), label, NONE
            try:
                return *self._load_file(index), NONE
            except ValueError:  # raised in a worker, it would reach the user as a traceback
                return *self._substitute(index), index

    def read(self, index: int) -> tuple[Image.Image, int]:
        source = self.source
        if isinstance(source, Pictures):
            return load_picture(source.path(index)), int(source.labels[index])
        if isinstance(source, Split):
            pixels = source.images[index].permute(1, 2, 0).numpy()
            return Image.fromarray(pixels), int(source.labels[index])
        image, label = source[index]
        if not isinstance(image, Image.Image):
            raise UsageError("create_datasets must give PIL images; train_transform augments them")
        return image.convert("RGB"), int(label)

    def picture(self, index: int) -> Image.Image:
        """The image alone."""
        return self.read(index)[0]

    def _load_file(self, index: int) -> tuple[Tensor, int]:
        path, label = self.source.path(index), int(self.source.labels[index])
        if isinstance(self.transform, TrainTransform):  # the same in two halves, and faster
            return self.transform.finish(self.transform.load_crop(path)), label
        return self.transform(load_picture(path)), label

    def _substitute(self, index: int) -> tuple[Tensor, int]:
        ends_the_run = not self.skip_bad and self.source.name(index) not in self.source.removed
        if self.training and not ends_the_run:
            for offset in range(1, len(self)):
                with suppress(ValueError):
                    return self._load_file((index + offset) % len(self))
        return self._blank(), BAD

    def _blank(self) -> Tensor:
        return self.transform(Image.new("RGB", (32, 32)))

    def problem(self, index: int) -> str:
        """Why an image was unreadable. Empty if it has been removed: the Scanner counts those."""
        if self.source.name(index) in self.source.removed:
            return ""
        try:
            self.read(index)
        except ValueError as error:
            return str(error)
        return f"cannot read {self.source.path(index)} every time"


class Keys:
    """A sampler of (epoch, index), which keeps the indices in one array."""

    def __init__(self, epoch: int, indices: np.ndarray) -> None:
        self.epoch, self.indices = epoch, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((self.epoch, int(index)) for index in self.indices)


def validation_keys(count: int, batch_size: int, rank: int, world_size: int) -> Keys:
    """Whole batches, for each rank in turn. Lightning's sampler would pad with repeats."""
    missing = -count % (batch_size * world_size)
    padded = np.pad(np.arange(count), (0, missing), constant_values=PADDING)
    return Keys(0, padded.reshape(-1, world_size, batch_size)[:, rank].ravel())


class UnreadableImageError(OSError):
    """All ranks raise it together, whichever of them met the image."""


class Data:
    """Reads what `--data` names. To evaluate, give the checkpoint's `classes`."""

    classes: list[str]
    preprocessing: Preprocessing
    train: Samples
    val: Samples
    val_count: int  # 0 under --validation-mode none
    scanner: Scanner | None = None  # only for an image folder
    skipped: set[str]  # the problem of each image that was left out, on any rank
    unreadable: set[int]  # the training images among them, which a resume may not meet again

    def __init__(
        self,
        args: Config,
        say: Callable[[str], object],
        classes: list[str] | None = None,
        preprocessing: Preprocessing | None = None,
        run_folder: Path | None = None,
    ) -> None:
        self.args, self.say = args, say
        self.skipped, self.unreadable = set(), set()
        validates = bool(classes) or args.validation_mode != "none"
        if args.data == "imagenet":
            train, val, self.classes = self._scan_folder(classes, validates, run_folder)
        elif args.data == "cifar10":
            train, val, names = create_datasets(args)
            self.classes = [str(name) for name in names]
            if classes and classes != self.classes:
                raise UsageError(f"{args.evaluate} has other classes than those in --data-dir")
        else:
            self.classes = classes or [str(label) for label in range(1000)]
            fresh = args.data == "generated"
            train = Noise(20 * args.global_batch_size, len(self.classes), args.image_size, fresh)
            val = Noise(100, len(self.classes), args.image_size, fresh)

        self.preprocessing = preprocessing or Preprocessing(args.image_size, args.val_resize_size)
        augment, skip_bad = train_transform(args), args.skip_bad_pictures
        self.train = Samples(train, augment, args.seed, training=True, skip_bad=skip_bad)
        self.val = Samples(val, self.preprocessing.val_transform(), args.seed, training=False)
        self.val_count = len(self.val) if validates else 0
        if args.data == "cifar10":  # a wrong kind of Dataset must not fail in a worker
            (self.val if train is None else self.train).read(0)

    def _scan_folder(
        self, classes: list[str] | None, validates: bool, run_folder: Path | None
    ) -> tuple[Any, Any, list[str]]:
        args, train, val = self.args, None, None
        fraction = getattr(args, "val_fraction", 0)  # a plain Namespace may lack it
        root = args.imagenet_data_path
        self.scanner = Scanner(root, args.skip_bad_pictures, self.say, fraction, run_folder)
        if not classes:
            train, classes = self.scanner.train()
        if validates:
            val = self.scanner.val(classes)
        self.skipped.update(self.scanner.skipped)
        return train, val, classes

    def digest(self) -> str:
        """Changes with the training data. A Dataset with no `digest` method is only counted."""
        return self.train.source.digest() if hasattr(self.train.source, "digest") else ""

    def steps_per_epoch(self) -> int:
        """The few images beyond the last whole step are different ones in each epoch."""
        call = self.args.global_batch_size * self.args.device_iterations
        if call > len(self.train):
            raise UsageError(
                f"a step of {call:,} images is larger than the {len(self.train):,} training "
                "images; lower --batch-size"
            )
        return len(self.train) // call * self.args.device_iterations

    def training_keys(self, step: int, rank: int, world_size: int) -> Keys:
        """This rank's images from optimizer step `step` to the end of its epoch."""
        steps, size = self.steps_per_epoch(), self.args.global_batch_size
        epoch, done = divmod(step, steps)
        order = np.random.default_rng([self.args.seed, epoch]).permutation(len(self.train))
        batches = order[: steps * size].reshape(steps, size)
        return Keys(epoch, batches[done:, rank::world_size].ravel())

    def check(
        self,
        batch: Sequence[Tensor],
        training: bool,
        gather: Callable[[Any], list[Any]] = lambda value: [value],
    ) -> None:
        """Name every rank's unreadable images. Unless skipping is on, the first ends the run."""
        if self.scanner is None:
            return
        samples = self.train if training else self.val
        indices = batch[2][batch[2] != NONE].tolist()
        for problems in gather({index: samples.problem(index) for index in indices}):
            for index, problem in problems.items():
                if problem:
                    self._skip(samples, index, problem)

    def recount(self, unreadable: Sequence[int]) -> None:
        """Count the training images that were skipped before a resume."""
        self.unreadable.update(unreadable)
        problems = [self.train.problem(index) for index in unreadable]
        self.skipped.update(problem for problem in problems if problem)

    def _skip(self, samples: Samples, index: int, problem: str) -> None:
        samples.source.record.add(samples.source.name(index), problem)  # so that it may be removed
        if not self.args.skip_bad_pictures:
            raise UnreadableImageError(f"{problem}; {SKIP_HINT}")
        if problem not in self.skipped:
            self.say(f"skipped: {problem}")
        self.skipped.add(problem)
        if samples.training:
            self.unreadable.add(index)

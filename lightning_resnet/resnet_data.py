"""The four kinds of data as data sets of uint8 pictures, and the order in which ranks read them."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

from cifar_files import Split, load_cifar
from image_folder import BAD, SKIP_HINT, Pictures, Scanner, load_picture, mix_seeds, val_transform

PADDING = NONE = -1  # in place of an index
MEAN_COLOUR = (124, 116, 104)  # ImageNet's, which normalising turns into zeros


class Noise:
    """Random pictures, to time a run without a disk. Unless `fresh`, they are all the same one."""

    def __init__(self, count: int, classes: int, size: int, fresh: bool) -> None:
        self.labels, self.size = torch.arange(count) % classes, size
        self.only = None if fresh else self.draw(0)

    def draw(self, index: int) -> Image.Image:
        shape = (self.size, self.size, 3)
        return Image.fromarray(
            np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)
        )


class Samples(Dataset):
    """Gives (picture, label, index of an unreadable picture or NONE) for (epoch, index).

    Every batch keeps its shape. Training takes the next picture in place of an unreadable one.
    Validation gives it the label BAD, like padding, and neither is counted.
    """

    def __init__(
        self, source: Pictures | Split | Noise, transform: Callable, seed: int, training: bool
    ) -> None:
        self.source, self.transform, self.seed, self.training = source, transform, seed, training

    def __len__(self) -> int:
        return len(self.source.labels)

    def picture(self, index: int) -> Image.Image:
        if isinstance(self.source, Pictures):
            return load_picture(self.source.path(index))
        if isinstance(self.source, Split):
            return Image.fromarray(self.source.images[index].permute(1, 2, 0).numpy())
        return self.source.only or self.source.draw(index)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int, int]:
        epoch, index = key
        picture, label, unreadable = Image.new("RGB", (32, 32)), BAD, NONE
        for offset in range(0 if index == PADDING else len(self) if self.training else 1):
            taken = (index + offset) % len(self)
            try:
                picture, label = self.picture(taken), int(self.source.labels[taken])
                break
            except ValueError:  # raised in a worker, it would reach the user as a traceback
                unreadable = index
        with torch.random.fork_rng(devices=[]):  # the same draws in any worker, on any rank
            torch.default_generator.manual_seed(mix_seeds(self.seed, epoch, index + 1))
            return self.transform(picture), label, unreadable


class Keys:
    """A sampler of (epoch, index), which keeps the indices in one array."""

    def __init__(self, epoch: int, indices: np.ndarray) -> None:
        self.epoch, self.indices = epoch, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((self.epoch, int(index)) for index in self.indices)


def validation_keys(count: int, batch_size: int, rank: int, world_size: int) -> Keys:
    """Whole batches, equally many for each rank. Lightning's sampler would pad with repeats."""
    padded = np.pad(
        np.arange(count), (0, -count % (batch_size * world_size)), constant_values=PADDING
    )
    return Keys(0, padded.reshape(-1, world_size, batch_size)[:, rank].ravel())


class Data:
    """Reads what `--data` names. To evaluate, give the checkpoint's `classes`."""

    def __init__(
        self, args: Namespace, say: Callable[[str], object], classes: list[str] | None = None
    ) -> None:
        self.args = args
        self.skipped: set[str] = set()
        train: Any = None
        val: Any = None
        wants_val = bool(classes) or args.validation_mode != "none"
        if args.data == "imagenet":
            scanner = Scanner(args.imagenet_data_path, args.skip_bad_pictures, say)
            train, self.classes = (None, classes) if classes else scanner.train()
            val = scanner.val(self.classes) if wants_val else None
            self.skipped.update(scanner.skipped)
        elif args.data == "cifar10":
            val, *rest = load_cifar(args.data_dir, *(["test"] if classes else ["test", "train"]))
            train, self.classes = rest[0] if rest else None, val.classes
            if classes and classes != self.classes:
                raise ValueError(f"{args.evaluate} has other classes than those in --data-dir")
        else:
            self.classes = classes or [str(label) for label in range(1000)]
            shape = (len(self.classes), args.image_size, args.data == "generated")
            train, val = Noise(20 * args.global_batch_size, *shape), Noise(100, *shape)

        scored = val_transform(args.image_size, args.val_resize_size)
        self.val = Samples(val, scored, args.seed, training=False)
        self.train = Samples(train, train_transform(args), args.seed, training=True)
        self.val_count = len(self.val) if wants_val else 0

    def steps_per_epoch(self) -> int:
        """The few pictures beyond the last whole step are different ones in each epoch."""
        call = self.args.global_batch_size * self.args.device_iterations
        if call > len(self.train):
            raise ValueError(
                f"a step of {call:,} pictures is larger than the {len(self.train):,} training "
                "pictures; lower --batch-size"
            )
        return len(self.train) // call * self.args.device_iterations

    def training_keys(self, step: int, rank: int, world_size: int) -> Keys:
        """This rank's pictures from optimizer step `step` to the end of its epoch."""
        steps, size = self.steps_per_epoch(), self.args.global_batch_size
        epoch, done = divmod(step, steps)
        order = np.random.default_rng([self.args.seed, epoch]).permutation(len(self.train))
        batches = order[: steps * size].reshape(steps, size)
        return Keys(epoch, batches[done:, rank::world_size].ravel())

    def check(self, batch: Sequence[Tensor], training: bool) -> None:
        """Name a batch's unreadable pictures. Unless skipping is on, the first ends the run."""
        for index in batch[2][batch[2] != NONE].tolist():
            try:
                (self.train if training else self.val).picture(index)
            except ValueError as error:
                if not self.args.skip_bad_pictures:
                    raise OSError(f"{error}; {SKIP_HINT}") from error
                if str(error) not in self.skipped:
                    print(f"skipped: {error}", flush=True)
                self.skipped.add(str(error))


def train_transform(args: Namespace) -> Callable[..., Tensor]:
    size, steps = args.image_size, []
    if args.data == "imagenet":
        steps += [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    elif args.data == "cifar10":
        steps += [transforms.RandomCrop(32, 4, padding_mode="reflect"), transforms.Resize(size)]
        steps.append(transforms.RandomHorizontalFlip())
    if args.trivial_augment:
        steps.append(
            transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR)
        )
    steps.append(transforms.PILToTensor())
    if args.random_erasing:
        steps.append(transforms.RandomErasing(args.random_erasing, value=MEAN_COLOUR))
    return transforms.Compose(steps)

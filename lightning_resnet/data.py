"""The data: its seams, and the LightningDataModule.

The order of the images and their augmentation depend only on the seed and the epoch, so a resume
has no random state to restore.
"""

from __future__ import annotations

import os
import random
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.transforms import InterpolationMode, v2

from common.meters import gather, progress, say

import images
from builtin_data import Cifar, Noise
from flags import UsageError
from images import DataError, ImageFiles, RandomCrop, UnreadableImage

MEAN_COLOUR = (124, 116, 104)  # ImageNet's, which normalising turns into zeros

# The seams of the data. The others are in resnet_module.py.


def create_datasets(args: Namespace) -> tuple[Any, Any, Sequence[str]]:
    """Any two Datasets of (image, label), for training and validation, and the class names.

    A PIL image or a uint8 tensor (3, H, W) is normalised for you. Floats are taken as they are.
    With --evaluate, the training set may be None.
    """
    augment, centre = train_transform(args), validation_transform(args)
    folder = args.imagenet_data_path
    if args.data == "imagenet" and not folder:
        raise UsageError("name the folder of images, with --data DIR or --imagenet-data-path DIR")
    if args.data != "imagenet" and folder:
        raise UsageError(f"--data {args.data} takes no --imagenet-data-path; leave one out")
    if folder and args.evaluate:
        files = images.list_for_scoring(folder, args.split, say)
        return None, ImageFiles(files, centre), files.classes
    if folder:
        files, val_files = images.list_for_training(folder, args.val_fraction, say)
        return ImageFiles(files, augment), ImageFiles(val_files, centre), files.classes
    if args.data == "cifar10":
        val_set: Any = Cifar(args.data_dir, train=False, transform=centre)
        train_set: Any = None if args.evaluate else Cifar(args.data_dir, True, augment)
    else:
        size, repeat = args.image_size, args.data == "synthetic"
        val_set = Noise(100, size, repeat, centre)
        train_set = Noise(20 * args.global_batch_size, size, repeat, augment)
    return train_set, val_set, val_set.classes


def train_transform(args: Namespace) -> Callable:
    """The augmentation, from a PIL image to uint8 (3, size, size)."""
    size = args.image_size
    resize = v2.Resize((size, size), InterpolationMode(args.interpolation))
    flip = v2.RandomHorizontalFlip(args.hflip)
    steps: list[Callable] = [v2.PILToTensor()]
    if args.scale:
        steps = [RandomCrop(size, args.scale), v2.PILToTensor(), resize, flip]
    elif args.data == "cifar10":
        steps += [v2.Resize(32), v2.RandomCrop(32, padding=4, padding_mode="reflect"), resize, flip]
    if args.trivial_augment:
        steps.append(v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR))
    if args.random_erasing:
        steps.append(v2.RandomErasing(args.random_erasing, value=MEAN_COLOUR))
    return v2.Compose(steps)


def validation_transform(args: Namespace) -> Callable:
    """How a PIL image is prepared for scoring, here and in predict.py."""
    if not 1 <= args.val_resize_size / args.image_size <= 1.5:
        raise UsageError(
            f"--val-resize-size {args.val_resize_size} must be 1 to 1.5 times --image-size, "
            f"which is {args.image_size}"
        )
    resize = v2.Resize(args.val_resize_size, InterpolationMode(args.interpolation))
    return v2.Compose([resize, v2.CenterCrop(args.image_size), v2.PILToTensor()])


class DataModule(pl.LightningDataModule):
    """Gives any Trainer batches of (normalised images, labels, indices in the Dataset).

    `saved` is the checkpoint that is being resumed or evaluated.
    """

    @isolate_rng(include_cuda=False)  # so that your own seed still decides the initial weights
    def __init__(self, args: Namespace, saved: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.args, saved = args, saved or {}
        seed_everything(args.seed, gpus=False)  # so that a random split is the same everywhere
        self.train_set, self.val_set, names = create_datasets(args)
        self.classes = saved.get("classes") or [str(name) for name in names]
        if args.evaluate and isinstance(self.val_set, ImageFiles):  # it may lack some classes
            files = self.val_set.split._replace(classes=self.classes)
            self.val_set = ImageFiles(files, self.val_set.transform)
        elif self.classes != [str(name) for name in names]:
            raise UsageError(
                "cannot resume or evaluate: the checkpoint has other classes than the data"
            )

        self.validates = bool(args.evaluate) or args.validation_mode != "none"
        if self.validates and len(self.val_set) == 0:
            raise UsageError("there is no validation image; see --val-fraction")
        self.sample = Seeded(self.val_set if self.validates else self.train_set, 0)[0][0]
        # The error message of each file that was left out.
        self.skipped = set() if args.evaluate else {*saved.get("skipped", [])}
        self.record = saved if args.evaluate else self.describe_training_set(saved)
        self.unscored_copies = self.leave_out_seen()

    def describe_training_set(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Check the training set against the checkpoint, and return what to record about it.

        A resume compares `train_count` and `data_digest`, to detect changed data. `seen_digests`
        has a hash of each training file, so that copies can be left out of validation. If the
        files are not hashed, `unhashed` has their count and --val-fraction instead.
        """
        Seeded(self.train_set, 0, like=self.sample)[0]  # raises early if the images are unusable
        count, digest = len(self.train_set), digest_of(self.train_set)
        if count < self.args.global_batch_size:
            raise UsageError(
                f"{count:,} training images are fewer than one global batch; lower --batch-size"
            )
        if saved and abs(count - saved["train_count"]) > saved.get("count_may_differ_by", 0):
            raise UsageError(
                f"cannot resume: {count:,} training images, not {saved['train_count']:,}"
            )
        if saved.get("data_digest") not in (None, digest):
            raise UsageError("cannot resume: the training images or their labels have changed")
        seen = saved.get("seen_digests", "")
        if not seen and isinstance(self.train_set, ImageFiles) and count <= images.MAX_HASHED:
            digests = images.file_digests(self.train_set.split.paths())
            distinct = set(progress(digests, "hashing the training images", count))
            seen = " ".join(sorted(distinct - {""}))  # one string: a long list is slow to load
        unhashed = [] if seen else [(count, self.args.val_fraction)]
        record = {"train_count": count, "data_digest": digest}
        return record | {"seen_digests": seen, "unhashed": unhashed}

    def leave_out_seen(self) -> int:
        """Remove the validation images that are also training images, and return their number."""
        before = self.val_set
        if not self.validates or self.args.score_copies or not isinstance(before, ImageFiles):
            return 0
        # A training run has just split its data itself. Only --evaluate has to search for the
        # training set, if its files were not hashed.
        unhashed = self.record["unhashed"] if self.args.evaluate else []
        unseen = images.without_seen(before.split, self.record["seen_digests"], unhashed)
        if not unseen.files:
            raise UsageError("every validation image was trained on; --score-copies scores them")
        self.val_set = ImageFiles(unseen, before.transform)
        if copies := len(before) - len(self.val_set):
            say(f"note: {copies:,} images are not scored, as they were trained on")
        return copies

    def fingerprint_input(self) -> dict[str, Any]:
        """The fingerprint's input: a synthetic test image, prepared as in validation."""
        dataset = getattr(self.val_set, "dataset", self.val_set)  # look inside a Subset
        transform = getattr(dataset, "transform", None) or validation_transform(self.args)
        with suppress(Exception):  # your own transform may not take a PIL image
            image = to_tensor(transform(images.drawn_image()))
            if (image.shape, image.dtype) == (self.sample.shape, self.sample.dtype):
                return {"image": image, "is_drawn": True}
        noise = torch.randint(256, self.sample.shape, generator=torch.Generator().manual_seed(0))
        image = noise / 255 if self.sample.is_floating_point() else noise
        return {"image": image.to(self.sample.dtype), "is_drawn": False}

    def setup(self, stage: str) -> None:
        if len(set(gather((self.record.get("data_digest"), len(self.val_set))))) > 1:
            raise UsageError("the machines do not all have the same images")

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.train_set, EpochSampler(self.train_set, self.args, self.trainer))

    def val_dataloader(self) -> DataLoader:
        """Lightning shards it, and pads the shards with repeats. Classifier drops those again."""
        return self.loader(self.val_set)

    def loader(self, dataset: Dataset, sampler: EpochSampler | None = None) -> DataLoader:
        args = self.args
        workers = choose_workers(args) if args.dataloader_worker is None else args.dataloader_worker
        return DataLoader(
            Seeded(dataset, args.seed, like=self.sample),
            args.micro_batch_size,
            sampler=sampler,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=args.device == "cuda",
        )

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, ...]:
        pixels, labels, indices, problems = batch
        for problem in filter(None, problems):
            if not self.args.skip_bad_images:
                raise UsageError(f"{problem}; --skip-bad-images leaves it out")
            if problem not in self.skipped:
                say(f"skipped: {problem}", everywhere=True)
                self.skipped.add(problem)
        return normalise(pixels, self.args), labels.long() if labels.ndim == 1 else labels, indices


class EpochSampler(DistributedSampler):
    """Yields this process's (epoch, index) pairs, for a whole number of optimizer steps.

    The few images that do not fill a last step are dropped. They differ from epoch to epoch.
    """

    def __init__(self, dataset: Any, args: Namespace, trainer: Any) -> None:
        replicas, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        seed = args.seed * 1_000_003  # the epoch is added to it
        super().__init__(dataset, replicas, rank, seed=seed, drop_last=True)
        passes = trainer.accumulate_grad_batches if trainer else 1
        step = args.micro_batch_size * passes * replicas
        self.total_size = len(dataset) // step * step
        self.num_samples = self.total_size // replicas
        if trainer:  # on a resume, Lightning starts the workers before it calls set_epoch
            self.set_epoch(trainer.fit_loop.epoch_progress.current.processed)

    def __iter__(self) -> Iterator[Any]:
        for index in super().__iter__():
            yield self.epoch, index


class Seeded(Dataset):
    """Seeds each image's augmentation from its epoch and index, so it is the same in any worker.

    An unreadable image is replaced by the next readable one, so that batches keep their size. An
    item is (image, label, index, problem), where `problem` is the error message, or else "".
    """

    def __init__(self, dataset: Any, seed: int, like: Tensor | None = None) -> None:
        self.dataset, self.seed, self.like = dataset, seed, like

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: int | tuple[int, int]) -> tuple[Tensor, Any, int, str]:
        epoch, first = key if isinstance(key, tuple) else (0, key)
        problem = ""
        for index in chain(range(first, len(self)), range(first)):
            seed_everything(self.seed, epoch, index, gpus=False)
            try:
                image, label = self.dataset[index]
            except UnreadableImage as error:
                problem = problem or str(error)
                continue
            image = to_tensor(image)
            if self.like is not None and image.is_floating_point() != self.like.is_floating_point():
                raise DataError(
                    f"create_datasets gives both {image.dtype} and {self.like.dtype} images, but "
                    "only uint8 is normalised for you.\nEnd a transform that makes floats with "
                    "v2.ToDtype(torch.uint8, scale=True), or normalise all images yourself."
                )
            return image, label, index, problem
        raise DataError(f"create_datasets gives a Dataset with no readable image; {problem}")


def seed_everything(*position: int, gpus: bool = True) -> None:
    """Seed each generator from a position, such as (seed, epoch, index), which a resume repeats."""
    seed = int(np.random.SeedSequence(position).generate_state(1)[0])
    (torch if gpus else torch.default_generator).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def digest_of(dataset: Any) -> str:
    return images.dataset_digest(dataset) + getattr(dataset, "checksum", "")


def choose_workers(args: Namespace) -> int:
    """Loader processes per replica. A GPU needs many, but on a CPU they compete with the model."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cores = (cores or 1) // args.replicas
    return own_cores // 8 if args.device == "cpu" else min(max(own_cores - 1, 1), 16)


def to_tensor(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        image = v2.functional.pil_to_tensor(image.convert("RGB"))
    return image.contiguous()  # which is faster to stack


def normalise(pixels: Tensor, args: Namespace) -> Tensor:
    """Normalise on the device, since uint8 pixels are a quarter the size of floats to copy."""
    if pixels.dtype != torch.uint8:
        return pixels.float()
    statistics = 255 * torch.tensor([args.mean, args.std]).view(2, 3, 1, 1)
    mean, std = statistics.to(pixels.device, non_blocking=pixels.is_cuda)
    return pixels.float().sub_(mean).div_(std)


def to_input(pixels: Tensor, args: Namespace) -> Tensor:
    """For predict.py, which has no Trainer to move a batch."""
    return normalise(pixels.to(args.device).contiguous(), args)

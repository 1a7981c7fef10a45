"""The data as the loop sees it: the two splits, the order of an epoch, and batches of images.

The order of the images and their augmentation depend only on the seed and the step, so a resume has
no sampler state to restore.
"""

from __future__ import annotations

import math
import os
import random
import sys
from argparse import Namespace
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

from common.meters import say

from checkpoint import Checkpoint
from flags import UsageError
from images import MAX_HASHED, ImageFiles, UnreadableImage, dataset_digest, without_seen


class Data:
    """The Datasets of create_datasets."""

    def __init__(
        self, train_set: Any, val_set: Any, classes: Sequence[str], args: Namespace
    ) -> None:
        if {type(train_set), type(val_set)} != {ImageFiles}:
            raise UsageError("create_datasets must return ImageFiles, since the cache needs files")
        if len(val_set) == 0:
            raise UsageError("there is no validation image; see --val-fraction")
        if args.num_labels and args.num_labels < len(classes):
            raise UsageError(
                f"--num_labels {args.num_labels} is less than the data's {len(classes)} classes"
            )
        if args.num_labels and args.num_labels > len(classes):
            say(f"note: the sorted classes are the first of the head's {args.num_labels} outputs")
        self.classes = [str(name) for name in classes]
        self.train_set, self.val_set = train_set, val_set
        self.labels = torch.tensor(train_set.targets)
        self.unscored_copies = 0

    def default_flags(self) -> dict[str, Any]:
        """Balance the classes if the largest has over three times the images of the smallest."""
        _, sizes = self.labels.unique(return_counts=True)
        is_uneven = bool(sizes.max() > 3 * sizes.min())
        return {"num_labels": len(self.classes), "balance_classes": is_uneven}

    def image_weights(self, balanced: bool) -> Tensor:
        """Each image's weight in the loss, 1 on average. `balanced` classes all weigh the same."""
        if not balanced:
            return torch.ones(len(self.labels))
        sizes = self.labels.bincount()
        return len(self.labels) / (sizes.count_nonzero() * sizes[self.labels])

    def steps_per_epoch(self, args: Namespace) -> int:
        return math.ceil(len(self.train_set) / args.global_batch_size)

    def last_step(self, args: Namespace) -> int:
        return min(args.epochs * self.steps_per_epoch(args), args.max_steps or sys.maxsize)

    def global_batches(self, args: Namespace, epoch: int) -> Sequence[Tensor]:
        """The indices of the images of each step. An epoch's last batch may be short."""
        order = np.random.default_rng([args.seed, epoch]).permutation(len(self.train_set))
        return torch.tensor(order).split(args.global_batch_size)

    def check_resume(self, saved: Checkpoint, args: Namespace) -> None:
        count = len(self.train_set)
        if saved.classes != self.classes:
            change = "other classes"
        elif abs(count - saved.train_count) > saved.count_may_differ_by:
            change = f"{count:,} images, not {saved.train_count:,}"
        elif saved.data_digest not in (None, dataset_digest(self.train_set)):
            change = "other files or labels"
        elif saved.step > args.epochs * self.steps_per_epoch(args):
            raise UsageError(f"cannot resume: the run is already past --epochs {args.epochs}")
        else:
            return
        raise UsageError(
            f"cannot resume: the training data has changed, and has {change}.\n"
            "Restore it, or choose another --output for a new run."
        )

    def record_in(self, state: Checkpoint, digests: Iterable[str]) -> None:
        """Record what the run trains on. `digests` are those of the training files."""
        state.train_count, state.count_may_differ_by = len(self.train_set), 0
        state.data_digest = dataset_digest(self.train_set)
        if len(self.train_set) <= MAX_HASHED:
            state.seen_digests = " ".join(sorted({*state.seen_digests.split(), *digests} - {""}))

    def leave_out_seen(self, state: Checkpoint, args: Namespace, digests: Iterable[str]) -> None:
        """Keep only the validation images that the head has not trained on, under any name.

        `digests` are those of the validation files.
        """
        if args.score_copies:
            say("note: under --score-copies, images that were trained on are scored too")
            return
        split, seen = self.val_set.split, set(state.seen_digests.split())
        if seen:
            files = [file for file, digest in zip(split.files, digests) if digest not in seen]
            unseen = split._replace(files=files)
        else:  # no hashes: a run has just split its data, but --evaluate must find that split again
            must_search = args.evaluate and state.train_count
            unhashed = [(state.train_count, state.settings.get("val_fraction", 0.2))]
            unseen = without_seen(split, "", unhashed if must_search else [])
        if not unseen.files:
            raise UsageError("every validation image was trained on; --score-copies scores them")
        self.unscored_copies = len(split.files) - len(unseen.files)
        if self.unscored_copies:
            say(f"note: {self.unscored_copies:,} images are not scored, as they were trained on")
        self.val_set = ImageFiles(unseen, self.val_set.transform)

    def describe(self, args: Namespace) -> str:
        balance = ", which count equally in the loss"
        return (
            f"{len(self.train_set):,} training and {len(self.val_set):,} validation images "
            f"in {len(self.classes)} classes{balance if args.balance_classes else ''}"
        )

    def val_paths(self) -> list[Any]:
        return [path.absolute() for path in self.val_set.split.paths()]

    def details(self, state: Checkpoint) -> dict[str, Any]:
        """For result.json."""
        return {
            "step": state.step,
            "data_digest": state.data_digest,
            "val_digest": dataset_digest(self.val_set),
            "unscored_copies": self.unscored_copies,
        }


class Loader:
    """Reads batches of images, and remembers what was wrong with each one that it left out."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.skipped: set[str] = set()

    def batches(
        self, dataset: ImageFiles, batches: Iterable[list[int]], epoch: int = 0
    ) -> Generator[tuple[Tensor, list[int]], None, None]:
        """For each list of indices: the images that can be read, and their indices.

        Closing the generator ends the loader's workers.
        """
        args = self.args
        loader = DataLoader(
            Seeded(dataset, args.seed, epoch),
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=choose_workers(args),
            pin_memory=args.device == "cuda",
        )
        for images, indices, problems in loader:
            for problem in problems:
                if not args.skip_bad_images:
                    raise UsageError(f"{problem}; --skip-bad-images leaves it out")
                if problem not in self.skipped:
                    say(f"skipped: {problem}", everywhere=True)
                    self.skipped.add(problem)
            yield images, indices


class Seeded(Dataset):
    """Seeds each image's augmentation, so that it is the same on any rank or worker.

    For an unreadable image it returns the error message: raising in a worker would end the epoch.
    """

    def __init__(self, dataset: ImageFiles, seed: int, epoch: int) -> None:
        self.dataset, self.seed, self.epoch = dataset, seed, epoch

    def __getitem__(self, index: int) -> tuple[Tensor, int] | str:
        seed_everything(self.seed, self.epoch, index)
        try:
            image, _ = self.dataset[index]
        except UnreadableImage as error:
            return str(error)
        return to_tensor(image), index


def collate(samples: list[Any]) -> tuple[Tensor, list[int], list[str]]:
    problems = [each for each in samples if isinstance(each, str)]
    readable = [each for each in samples if not isinstance(each, str)]
    images = torch.stack([image for image, _ in readable]) if readable else torch.empty(0)
    return images, [index for _, index in readable], problems


def seed_everything(*position: int, gpus: bool = False) -> None:
    """Seed each generator from a position, such as (seed, epoch, image), which a resume repeats."""
    seed = int(np.random.SeedSequence(position).generate_state(1)[0])
    (torch if gpus else torch.default_generator).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def choose_workers(args: Namespace) -> int:
    """Loader processes per rank. A GPU needs many, but on a CPU they compete with the model."""
    if args.num_workers is not None:
        return args.num_workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cores = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return own_cores // 8 if args.device == "cpu" else min(max(own_cores - 1, 1), 16)


def plain_transform(args: Namespace) -> Any:
    """The resize and the centre crop that the flags describe."""
    square, interpolation = [args.image_size] * 2, T.InterpolationMode(args.interpolation)
    return T.Compose([T.Resize(args.resize or square, interpolation), T.CenterCrop(square)])


def to_tensor(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        image = T.functional.pil_to_tensor(image.convert("RGB"))
    return image.contiguous()  # which is faster to stack


def upload(tensor: Tensor, device: str) -> Tensor:
    """Copy to the device. For CUDA, pinned memory lets the host continue without waiting."""
    if device == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_input(images: Tensor, args: Namespace) -> Tensor:
    """Normalise on the device, since uint8 pixels are a quarter the size of floats to copy."""
    images = upload(images, args.device).contiguous()
    if images.dtype != torch.uint8:
        return images.float()
    mean, std = upload(255 * torch.tensor([args.mean, args.std]).view(2, 3, 1, 1), args.device)
    return images.float().sub_(mean).div_(std)

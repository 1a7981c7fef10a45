"""The data as the loop sees it: two loaders, which rank takes which image when, and mixing.

The order follows from the step alone, so a resume has no sampler to restore.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

import image_folder
import ranks
from flags import Config
from plumbing import UsageError, choose_workers, seed_everything
from ranks import from_launcher

AUTO_AUGMENT = {
    "ta_wide": v2.TrivialAugmentWide,
    "ra": v2.RandAugment,
    "augmix": v2.AugMix,
    "imagenet": v2.AutoAugment,
}


class Data(ExitStack):
    """The Datasets of create_datasets, with their loaders. Its `with` block ends their workers."""

    def __init__(
        self, create_datasets: Callable[[Config], Any], args: Config, device: torch.device
    ) -> None:
        super().__init__()
        seed_everything(args.seed)  # so that a random split is the same on every rank and start
        with ranks.printing_once():
            datasets = create_datasets(args)
        if len(datasets) != 3:
            raise UsageError("create_datasets must return (train set, val set, class names)")
        self.train_set, self.val_set, names = datasets
        self.classes = [str(name) for name in names]
        self.device = device
        self.val = self._open(self.val_set, args)
        self.val.advises = False  # without a backward pass, any loader looks slow
        self.train = self.val if args.evaluate else self._open(self.train_set, args)
        self.val_path = image_folder.path_of(self.val_set)
        self.unscored_copies = image_folder.copies_in(self.val_set)
        # One real image, for a pass that only tries the model or keeps a rank in step.
        self.sample = image_folder.to_input(self.val.sample(), device, args.preprocessing)

        saved = args.trained_on or {}
        if args.evaluate and (saved.get("classes") or self.classes) != self.classes:
            raise UsageError(f"{args.evaluate} knows other classes than create_datasets gives")
        if not args.evaluate:
            self.train.sample()  # which fails now if no image can be read
            self.steps_per_epoch = math.ceil(len(self.train_set) / args.global_batch_size)
            self.record = image_folder.describe_data(self.train_set, self.classes, saved)
            image_folder.check_same_data(saved, self.record)
            if len(set(ranks.gather((self.record["digest"], len(self.val_set))))) > 1:
                raise UsageError(f"the nodes do not all have the same images in {args.data}")

    def _open(self, dataset: Any, args: Config) -> image_folder.Loader:
        loader = image_folder.Loader(
            dataset,
            len(self.classes),
            seed=args.seed,
            workers=choose_workers(args.workers, self.device, from_launcher("LOCAL_WORLD_SIZE", 1)),
            device=self.device,
            skip_bad=args.skip_bad_images,
            run_folder=None if args.evaluate else args.output,
        )
        return self.enter_context(loader)

    @cached_property
    def train_labels(self) -> np.ndarray:
        return image_folder.labels_of(self.train_set)

    def skipped(self) -> list[str]:
        """Why each bad image that any rank has met was left out. All ranks call this together."""
        return sorted(set().union(*ranks.gather(self.train.skipped | self.val.skipped)))


@dataclass
class EpochPlan:
    """One shuffled order per epoch, cut into global batches, each sharded over the ranks.

    A rank takes its shard in micro-batches, whose gradients add up. Nothing is padded and nothing
    dropped: the last batch may be short, and a shard empty.
    """

    count: int  # images
    seed: int
    epoch: int
    global_batch_size: int
    micro_batch_size: int
    rank: int
    world_size: int
    labels: np.ndarray | None = None  # with these, every class comes equally often

    @classmethod
    def for_this_rank(cls, args: Config, data: Data, epoch: int) -> EpochPlan:
        return cls(
            count=len(data.train_set),
            seed=args.seed,
            epoch=epoch,
            global_batch_size=args.global_batch_size,
            micro_batch_size=args.batch_size,
            rank=ranks.rank(),
            world_size=ranks.world_size(),
            labels=data.train_labels if args.balance_classes else None,
        )

    @cached_property
    def order(self) -> np.ndarray:
        """The index of the image at each place of the epoch."""
        random = np.random.default_rng([self.seed, self.epoch])
        if self.labels is None:
            return random.permutation(self.count)
        return balanced_order(self.labels, random)

    def global_batch(self, step: int) -> np.ndarray:
        """The places in `order` that this step trains on."""
        start = step % math.ceil(self.count / self.global_batch_size) * self.global_batch_size
        return np.arange(start, min(start + self.global_batch_size, self.count))

    def micro_batches(self, step: int) -> list[np.ndarray]:
        """This rank's places, in even parts: 33 images go as 17 + 16, not 32 + 1."""
        shard = self.global_batch(step)[self.rank :: self.world_size]
        parts = math.ceil(len(shard) / self.micro_batch_size)
        return np.array_split(shard, parts) if parts else []

    def keys(self, steps: range) -> Iterator[list[tuple[int, int]]]:
        """What the loader fetches for these steps: a list of (draw, index) per micro-batch."""
        for step in steps:
            for places in self.micro_batches(step):
                yield [self._key(place) for place in places.tolist()]

    def _key(self, place: int) -> tuple[int, int]:
        """The key seeds the augmentation. A balanced epoch repeats images, so it counts places."""
        draw = self.epoch if self.labels is None else self.epoch * self.count + place
        return draw, int(self.order[place])


def balanced_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As many indices as labels, split evenly between the classes.

    A class repeats an image only after using all of its others.
    """
    classes = random.permutation(np.unique(labels))  # the first ones take the remainder
    parts = []
    for label, places in zip(classes, np.array_split(np.arange(len(labels)), len(classes))):
        members = random.permutation(np.flatnonzero(labels == label))
        parts.append(np.resize(members, len(places)))
    return random.permutation(np.concatenate(parts))


def batch_mixer(args: Config, num_classes: int) -> Callable[..., Any] | None:
    """Mixup or CutMix, or one of the two for each batch. Labels become class probabilities."""
    strengths = {v2.MixUp: args.mixup, v2.CutMix: args.cutmix}
    mixers = [kind(alpha=a, num_classes=num_classes) for kind, a in strengths.items() if a]
    return v2.RandomChoice(mixers) if mixers else None


def describe_augmentation(dataset: Any, args: Config) -> str:
    """Read from the dataset itself, so that it stays true when create_datasets is edited."""
    transform = getattr(dataset, "transform", "that of create_datasets")
    parts = [" ".join(str(each).split()) for each in getattr(transform, "transforms", [transform])]
    strengths = {"mixup": args.mixup, "CutMix": args.cutmix}
    parts += [f"{name} {alpha:g}" for name, alpha in strengths.items() if alpha]
    return "; ".join(parts)

"""The data as the loop sees it: the two splits, the order of an epoch, and each image's weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import image_folder
import ranks
from flags import Config
from image_folder import ImageDataset, Loader
from plumbing import UsageError, choose_workers, seed_everything
from ranks import from_launcher


class Data:
    """The Datasets of create_datasets, checked against the checkpoint's record of them."""

    def __init__(self, create_datasets: Callable[[Config], Any], args: Config) -> None:
        seed_everything(args.seed)  # so that a random split is the same on every rank and start
        with ranks.printing_once():
            self.train_set, self.val_set, names = create_datasets(args)
        for dataset in [self.val_set] if args.evaluate else [self.train_set, self.val_set]:
            if not isinstance(dataset, ImageDataset):
                raise UsageError("create_datasets must return ImageDatasets: the cache needs files")
        self.classes = [str(name) for name in names]

        saved = args.trained_on or {}
        if args.evaluate and (saved.get("classes") or self.classes) != self.classes:
            raise UsageError(f"{args.evaluate} knows other classes than create_datasets gives")
        if not args.evaluate:
            self.train_labels = torch.tensor(self.train_set.images.labels)
            self.steps_per_epoch = math.ceil(len(self.train_set) / args.global_batch_size)
            self.record = image_folder.describe_data(self.train_set, self.classes, saved)
            image_folder.check_same_data(saved, self.record)


def open_loader(dataset: ImageDataset, args: Config, device: torch.device) -> Loader:
    return Loader(
        dataset,
        args.num_labels or 1 + int(dataset.images.labels.max(initial=0)),
        seed=args.seed,
        workers=choose_workers(args.num_workers, device, from_launcher("LOCAL_WORLD_SIZE", 1)),
        device=device,
        skip_bad=args.skip_bad_images,
        run_folder=None if args.evaluate else args.output,
    )


def global_batches(args: Config, count: int, epoch: int) -> Sequence[Tensor]:
    """The indices of each step of an epoch. A resume has no sampler to restore."""
    order = np.random.default_rng([args.seed, epoch]).permutation(count)
    return torch.tensor(order).split(args.global_batch_size)


def image_weights(labels: Tensor, balanced: bool | None) -> Tensor:
    """Each image's weight in the loss, 1 on average. If `balanced`, all classes weigh the same."""
    if not balanced:
        return torch.ones(len(labels))
    counts = labels.bincount()
    return len(labels) / (counts.count_nonzero() * counts[labels])

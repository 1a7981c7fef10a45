"""The LightningDataModule for IPUs, which makes each batch ready on the host."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from image_folder import normalise, outlast_sigterm
from resnet_data import Keys, Samples, validation_keys
from resnet_flags import Config
from resnet_run import Run

with suppress(ImportError):  # Instances says what is missing
    import poptorch


def collate(
    args: Config, classes: int, samples: list[Any], normalise: Callable = normalise
) -> list[Tensor]:
    """Normalise, and given `classes`, turn the labels into probabilities and apply mixup."""
    pixels, targets, unreadable = default_collate(samples)
    images = normalise(pixels).contiguous()
    if classes:
        targets = F.one_hot(targets.clamp(min=0), classes).float()
    if classes and args.mixup_alpha:
        # The crops already follow (seed, epoch, index), so a draw seeded by one of them does too.
        draws = np.random.default_rng(zlib.crc32(pixels[0].numpy().tobytes()))
        weight = draws.beta(args.mixup_alpha, args.mixup_alpha)
        images = images.lerp(images.roll(1, 0), weight)
        targets = targets.lerp(targets.roll(1, 0), weight)
    if args.precision.startswith("16"):
        images = images.half()
    return [images, targets, unreadable]


class IpuDataModule(pl.LightningDataModule):
    """An asynchronous loader works on its own copy of the sampler, so each epoch gets a new one."""

    trainer: pl.Trainer

    def __init__(self, run: Run, options: dict[bool, Any], instance: int, instances: int) -> None:
        super().__init__()
        self.run, self.data, self.args = run, run.data, run.args
        self.place = (instance, instances)
        self.options = options  # by whether they are for training
        self.loaders: dict[bool, Any] = {}

    def train_dataloader(self) -> Any:
        keys = self.data.training_keys(self.run.module.step, *self.place)
        return self._loader(self.data.train, keys)

    def val_dataloader(self) -> Any:
        options = self.options[False]
        rows = self.args.micro_batch_size * options.replication_factor * options.device_iterations
        return self._loader(self.data.val, validation_keys(self.data.val_count, rows, *self.place))

    def _loader(self, samples: Samples, keys: Keys) -> Any:
        if samples.training in self.loaders:
            self.loaders[samples.training].terminate()
        classes = len(self.data.classes) if samples.training else 0  # validation keeps its labels
        prepare = partial(collate, self.args, classes, normalise=self.data.preprocessing.normalise)
        self.loaders[samples.training] = poptorch.DataLoader(
            self.options[samples.training],
            samples,
            batch_size=self.args.micro_batch_size,
            sampler=keys,
            num_workers=self.args.dataloader_worker,
            auto_distributed_partitioning=False,  # the keys are the partition
            mode=poptorch.DataLoaderMode.Async,
            collate_fn=prepare,
            worker_init_fn=outlast_sigterm,
        )
        return self.loaders[samples.training]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> list[Tensor]:
        self.data.check(batch, self.trainer.training, self.run.module.gather)
        return list(batch[:2])

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.terminate()

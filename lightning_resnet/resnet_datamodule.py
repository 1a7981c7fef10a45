"""The LightningDataModule for CPUs and GPUs."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from image_folder import DataWait, Loader
from resnet_data import Data, Keys, Samples, validation_keys


class Batches:
    """One pass over some keys. A DataLoader made for each pass would start new workers."""

    def __init__(self, loader: Loader, keys: Keys, size: int, wait: DataWait | None = None) -> None:
        self.loader, self.keys, self.size, self.wait = loader, keys, size, wait

    def __len__(self) -> int:
        return len(self.keys) // self.size  # the keys always fill their batches

    def __iter__(self) -> Iterator[list[Tensor]]:
        keys = iter(self.keys)
        batches = self.loader.batches(list(islice(keys, self.size)) for _ in range(len(self)))
        return self.wait.watch(batches) if self.wait else batches


class DataModule(pl.LightningDataModule):
    """The Trainer must ask for new loaders in each epoch, and add no sampler of its own."""

    trainer: Any

    def __init__(
        self, data: Data, memory_format: torch.memory_format = torch.channels_last
    ) -> None:
        super().__init__()
        self.data, self.args, self.memory_format = data, data.args, memory_format
        self.loaders: dict[Samples, Loader] = {}
        self.wait = DataWait("--dataloader-worker", data.say)
        if data.scanner is None:  # then there are no files to shrink
            self.wait.remedy = "make train_transform cheaper"

    def train_dataloader(self) -> Batches:
        trainer, size = self.trainer, self.args.micro_batch_size
        keys = self.data.training_keys(trainer.global_step, trainer.global_rank, trainer.world_size)
        return Batches(self._loader(self.data.train), keys, size, self.wait)

    def val_dataloader(self) -> Batches:
        trainer, size = self.trainer, min(self.args.micro_batch_size, max(1, self.data.val_count))
        keys = validation_keys(self.data.val_count, size, trainer.global_rank, trainer.world_size)
        return Batches(self._loader(self.data.val), keys, size)

    def _loader(self, samples: Samples) -> Loader:
        if samples not in self.loaders:
            device = self.trainer.strategy.root_device
            self.loaders[samples] = Loader(samples, self.args.dataloader_worker, device)
        return self.loaders[samples]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> list[Tensor]:
        self.data.check(batch, self.trainer.training, self.trainer.lightning_module.gather)
        return batch[:2]

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> list[Tensor]:
        """Images travel as uint8, a quarter of the bytes, and become floats on the device."""
        pixels, labels = batch[:2]
        pixels = pixels.contiguous(memory_format=self.memory_format)
        return [self.data.preprocessing.normalise(pixels), labels]

    def teardown(self, stage: str = "") -> None:
        for loader in self.loaders.values():
            loader.close()

"""The LightningDataModule for CPUs and GPUs."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from image_folder import normalise
from resnet_data import Data, Keys, Samples, validation_keys


class DataModule(pl.LightningDataModule):
    """The Trainer must ask for new loaders in each epoch, and leave their samplers alone."""

    trainer: pl.Trainer

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.data, self.args = data, data.args

    def train_dataloader(self) -> DataLoader:
        trainer = self.trainer
        keys = self.data.training_keys(trainer.global_step, trainer.global_rank, trainer.world_size)
        return self._loader(self.data.train, keys)

    def val_dataloader(self) -> DataLoader:
        trainer, size = self.trainer, min(self.args.micro_batch_size, max(1, self.data.val_count))
        keys = validation_keys(self.data.val_count, size, trainer.global_rank, trainer.world_size)
        return self._loader(self.data.val, keys)

    def _loader(self, samples: Samples, keys: Keys) -> DataLoader:
        return DataLoader(
            samples,
            self.args.micro_batch_size,
            sampler=keys,
            num_workers=self.args.dataloader_worker,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
        )

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> list[Tensor]:
        self.data.check(batch, self.trainer.training)
        return batch[:2]

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> list[Tensor]:
        """Pictures travel as uint8, a quarter of the bytes, and become floats on the device."""
        return [normalise(batch[0].contiguous(memory_format=torch.channels_last)), batch[1]]

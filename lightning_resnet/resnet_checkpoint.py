"""Lightning's checkpoints, written atomically and read safely."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from common.locking import atomic_write

from resnet_module import FORMAT_VERSION

NAME = "last.ckpt"


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{path} is cut short, damaged or not a checkpoint") from error
    if not isinstance(checkpoint, dict) or checkpoint.get("example") != "lightning_resnet":
        raise ValueError(f"{path} is not a checkpoint of lightning_resnet")
    if checkpoint["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {checkpoint['format_version']}, from a newer release")
    return checkpoint


class SafeCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))

"""Read either kind of checkpoint, and keep this example's own in their folder."""

from __future__ import annotations

import glob
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.locking import atomic_write  # copy common/ with this folder

from c2_mdl import read_mdl
from c2_networks import build_network

FORMAT_VERSION = 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The content decides the kind, not the name. Only this example's own has "settings"."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    with path.open("rb") as file:
        if file.read(4) != b"PK\3\4":  # PyTorch writes zip archives
            return read_mdl(path)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{path} is cut short, damaged or not a checkpoint") from error
    if not isinstance(checkpoint, dict) or checkpoint.get("example") != "caffe2_port":
        raise ValueError(f"{path} is not a checkpoint of caffe2_port")
    if checkpoint["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {checkpoint['format_version']}, from a newer release")
    return checkpoint


def restore_network(checkpoint: dict[str, Any]) -> nn.Module:
    network = build_network(**checkpoint["network"])
    network.load_state_dict(checkpoint["state_dict"])
    return network


class CheckpointFolder:
    """Holds `<stem>_<epochs done>.pt`. Each save replaces the one that this run made before."""

    def __init__(self, folder: Path, stem: str, source: Path | None) -> None:
        self.folder, self.stem, self.source = folder, stem, source
        self.last: Path | None = None

    def newest(self) -> Path | None:
        found = {}
        for path in self.folder.glob("*.pt"):
            if match := re.fullmatch(
                rf"{re.escape(self.stem)}_(\d+)(?:_step(\d+))?\.pt", path.name
            ):
                found[int(match[1]), int(match[2] or 0)] = path
        return found[max(found)] if found else None

    def is_source(self, path: Path) -> bool:
        return self.source is not None and path.resolve() == self.source.resolve()

    def write(self, checkpoint: dict[str, Any], epochs_done: int) -> None:
        path = self.folder / f"{self.stem}_{epochs_done}.pt"
        if self.is_source(path) or any(self.folder.glob(f"{glob.escape(path.stem)}_step*.pt")):
            # --max-steps stopped within the epoch that was loaded, whose file must stay.
            path = path.with_stem(f"{path.stem}_step{checkpoint['step']}")
        with atomic_write(path) as file:
            torch.save(
                {"example": "caffe2_port", "format_version": FORMAT_VERSION, **checkpoint}, file
            )
        if self.last and self.last != path:
            self.last.unlink(missing_ok=True)
        self.last = path

"""Run `pytest` after an edit. It needs no download and no GPU."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import train

DATA = "--data-dir data --device cpu --precision fp32"


@pytest.fixture
def batches(colours: None) -> None:
    """The images of `data` in CIFAR-10's binary layout: a label byte, then the three planes."""
    records: dict[str, list[bytes]] = {"train": [], "val": []}
    for split, found in records.items():
        for label, folder in enumerate(sorted(Path("data", split).iterdir())):
            for path in sorted(folder.iterdir()):
                planes = np.asarray(Image.open(path)).transpose(2, 0, 1)
                found.append(bytes([label]) + planes.tobytes())
    folder = Path("data/cifar-10-batches-bin")
    folder.mkdir()
    for part in range(5):
        (folder / f"data_batch_{part + 1}.bin").write_bytes(b"".join(records["train"][part::5]))
    (folder / "test_batch.bin").write_bytes(b"".join(records["val"]))


def test_the_model_learns_and_its_checkpoint_scores_the_same(batches: None) -> None:
    result = train.main(f"{DATA} --recipe quick --epochs 2 --batch-size 12".split())
    assert result["top1"] > 90

    again = train.main([*DATA.split(), "--evaluate", str(result["checkpoint"])])
    assert again["val_loss"] == pytest.approx(result["val_loss"], abs=1e-4)

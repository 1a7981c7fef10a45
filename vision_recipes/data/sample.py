"""Write scikit-learn's handwritten digits in the layouts that the examples read.

The images are the test part of "Optical Recognition of Handwritten Digits" (Alpaydin and
Kaynak, 1998; UCI Machine Learning Repository, CC BY 4.0), enlarged from 8 x 8 to 32 x 32.
"""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from vision_recipes.examples import example_module, missing

CLASSES = [str(digit) for digit in range(10)]
MARKER = "digits.txt"  # marks a folder that this command wrote, and so may overwrite
OUTPUTS = ("cifar-10-batches-*", "cifar-10-*.tar.gz", "train", "val", "*_lmdb")

Split = tuple[np.ndarray, np.ndarray]  # images (N, 32, 32, 3) uint8, labels (N,)


def write_sample_data(folder: Path) -> None:
    taken = [path for pattern in OUTPUTS for path in folder.glob(pattern)]
    if taken and not (folder / MARKER).exists():
        raise FileExistsError(f"{taken[0]} is already there; name another folder")
    train, val = load_splits()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).write_text(str(__doc__).partition("\n\n")[2])
    write_cifar_layout(folder, train, val, CLASSES)
    write_image_folder(folder / "train", train, CLASSES)
    write_image_folder(folder / "val", val, CLASSES)
    print(f"wrote {len(train[1]):,} training and {len(val[1]):,} validation digits to {folder}")
    if absent := {"lmdb", "opencv-python-headless", "protobuf"}.intersection(
        missing("caffe2_port")
    ):
        print(f"caffe2_port's databases are left out: they need {', '.join(sorted(absent))}")
    else:
        write_databases(folder)


def load_splits() -> tuple[Split, Split]:
    """Every fifth digit is for validation."""
    digits = load_digits()
    small = (digits.images * 255 / 16).round().astype(np.uint8)  # their ink runs from 0 to 16
    large = [Image.fromarray(each).resize((32, 32), Image.Resampling.BICUBIC) for each in small]
    images = np.stack([np.asarray(each.convert("RGB")) for each in large])
    held = np.arange(len(images)) % 5 == 0
    return (images[~held], digits.target[~held]), (images[held], digits.target[held])


def write_cifar_layout(folder: Path, train: Split, test: Split, classes: list[str]) -> None:
    """CIFAR-10's binary layout: a label byte, then the red, green and blue planes."""
    batches = folder / "cifar-10-batches-bin"
    batches.mkdir(parents=True, exist_ok=True)
    train_records, test_records = (
        np.column_stack([labels.astype(np.uint8), images.transpose(0, 3, 1, 2).reshape(-1, 3072)])
        for images, labels in (train, test)
    )
    for number, records in enumerate(np.array_split(train_records, 5), 1):
        records.tofile(batches / f"data_batch_{number}.bin")
    test_records.tofile(batches / "test_batch.bin")
    (batches / "batches.meta.txt").write_text("\n".join(classes) + "\n")


def write_databases(folder: Path) -> None:
    make_db = example_module("caffe2_port", "make_db").main
    for split in ("train", "val"):
        shutil.rmtree(folder / f"{split}_lmdb", ignore_errors=True)
        make_db([str(folder / split), str(folder / f"{split}_lmdb"), "--raw"])


def write_image_folder(folder: Path, split: Split, classes: list[str]) -> None:
    for index, (image, label) in enumerate(zip(*split)):
        path = folder / classes[label] / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)

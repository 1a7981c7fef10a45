"""For each example, a tiny job: its flags, its data, and two ways to harm that data."""

import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from . import load_script, words
from .dino import tiny_vit

MACHINE = "--device cpu --precision fp32"


class Job(NamedTuple):
    flags: str  # of the model and the recipe, for at least three steps an epoch
    write_data: Callable  # (place, (CIFAR files, image folder)) -> the flags that name the data
    relabel: Callable  # (place): changes the training labels, but no count and no class name
    spoil: Callable  # (place, split) -> the flags that skip the images, none of which is readable


def cifar_files(place, sources):
    return ["--data-dir", shutil.copytree(sources[0], place / "data")]


def relabel_cifar(place):
    (path,) = place.glob("data/*/data_batch_1.bin")
    records = np.fromfile(path, np.uint8).reshape(-1, 3073)
    records[:, 0] = 9 - records[:, 0]
    records.tofile(path)


def spoil_cifar(place, split):
    for path in place.glob(f"data/*/{'data' if split == 'train' else 'test'}_batch*"):
        path.write_bytes(b"")
    return ""


def image_folder(*flag):
    return lambda place, sources: [*flag, shutil.copytree(sources[1], place / "data")]


def dino_data(place, sources):
    data = image_folder("--data_path")(place, sources)
    torch.save(tiny_vit(), place / "vit.pth")
    return [*data, "--cache_dir", place / "cache", "--pretrained_weights", place / "vit.pth"]


def swap_two_classes(place):
    first, second = sorted((place / "data" / "train").iterdir())[:2]
    aside = first.rename(place / "aside")
    second.rename(first)
    aside.rename(second)


def spoil_images(place, split):
    for path in (place / "data" / split).glob("*/*"):
        path.write_bytes(path.read_bytes()[:-200])  # the header still opens
    return "--skip-bad-images"


def make_databases(place, splits=("train", "val")):
    for split in splits:
        shutil.rmtree(place / split, ignore_errors=True)
        load_script("caffe2_port/make_db.py").main(words(place / "data" / split, place / split))
    return ["--train_data", place / "train", "--test_data", place / "val"]


def caffe2_data(place, sources):
    image_folder()(place, sources)
    return make_databases(place)


def relabel_database(place):
    swap_two_classes(place)
    make_databases(place, ["train"])


def spoil_database(place, split):
    (place / split / "data.mdb").write_bytes(b"no database")
    return ""


IMAGE_FAULTS = (swap_two_classes, spoil_images)
JOBS = {
    "cifar_resnet": Job("--recipe quick --batch-size 20", cifar_files, relabel_cifar, spoil_cifar),
    "imagenet_elastic": Job(
        "--arch squeezenet1_1 --image-size 32 --lr 0.001 --batch-size 8",
        image_folder(),
        *IMAGE_FAULTS,
    ),
    "lightning_resnet": Job(
        "--width 16 --image-size 16 --batch-size 8",
        image_folder("--imagenet-data-path"),
        *IMAGE_FAULTS,
    ),
    "dino_linear": Job(
        "--image-size 24 --n_last_blocks 1 --lr 0.1 --batch-size 8", dino_data, *IMAGE_FAULTS
    ),
    "caffe2_port": Job(
        "--num_layers 18 --resnext_width_per_group 1 --image_size 32 --lr 1e-6 --batch-size 8",
        caffe2_data,
        relabel_database,
        spoil_database,
    ),
}

"""What image_folder costs in CPU time, on one thread: python -m benchmarks.loader PHOTOGRAPHS."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import process_time

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from tools.prepare.images import store
from tools.prepare.samples import Sample

from .runner import ROOT, machine, row, spread, table

sys.path.insert(0, str(ROOT / "imagenet_elastic"))
import image_folder

SIZE = 224
PHONE_SIZE = (4000, 3000)
GRAIN = 6  # grey levels either way. An enlargement is smooth, and its file smaller than a phone's.


def decoding(photographs: Path, rounds: int = 5, large: int = 10) -> None:
    """Print the cost of a training image: for these photographs, and `large` of 12 megapixels."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader worker
    found = image_folder.list_unlabelled([photographs], skip_bad=False)
    paths = [found.path(index) for index in range(min(len(found), 500))]
    table("Images", "Mean KB", "torchvision, ms", "image_folder, ms", "Speed-up")
    _compare(photographs.name, paths, paths, rounds)
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(paths):
            store(Sample("", path.name, "", "train", path), Path(folder), number, size=256)
        _compare("Ours after `prepare --size 256`", paths, list(Path(folder).iterdir()), rounds)
    for title, grain in (("Enlarged to 12 megapixels", 0), ("The same with sensor noise", GRAIN)):
        with tempfile.TemporaryDirectory() as folder:
            enlarged = [Path(folder, f"{index}.jpg") for index in range(min(large, len(paths)))]
            for source, target in zip(paths, enlarged):
                _enlarge(source, grain).save(target, quality=90)
            _compare(title, enlarged, enlarged, rounds)
    torch.set_num_threads(threads)


def digest(classes: int = 100, files_a_class: int = 1300) -> None:
    """Print what a resume's check of the data adds to listing it."""
    with tempfile.TemporaryDirectory() as folder:
        for label in range(classes):
            place = Path(folder, "train", f"n{label:08d}")
            place.mkdir(parents=True)
            first = place / f"{place.name}_0.JPEG"
            Image.new("RGB", (8, 8)).save(first)
            for number in range(1, files_a_class):
                os.link(first, place / f"{place.name}_{number}.JPEG")
        started = process_time()
        pictures, _ = image_folder.Scanner(Path(folder), False, val_fraction=0).train()
        listing = process_time() - started
    digesting = _cpu_seconds(pictures.digest)
    table("Files", "Listing, s", "Digest, s", "Added")
    row(f"{len(pictures):,}", f"{listing:.2f}", f"{digesting:.3f}", f"{digesting / listing:.1%}")


def _compare(title: str, originals: list[Path], paths: list[Path], rounds: int) -> None:
    """torchvision reads `originals`. The two take turns, so a busy machine slows both."""
    preprocessing = image_folder.Preprocessing.default(SIZE)
    usual = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )
    pictures = image_folder.Pictures(Path(), [(str(path), 0) for path in paths])
    dataset = image_folder.PictureDataset(pictures, image_folder.train_transform(SIZE))

    def torchvision_epoch() -> None:
        for path in originals:
            usual(datasets.folder.pil_loader(path))

    def our_epoch(epoch: int) -> None:
        for index in range(len(paths)):
            dataset[epoch, index]

    seconds = np.array(
        [(_cpu_seconds(torchvision_epoch), _cpu_seconds(our_epoch, n)) for n in range(rounds + 1)]
    )
    theirs, ours = 1000 * seconds[1:].T / len(paths)  # the first round warms the caches
    kilobytes = np.mean([path.stat().st_size for path in paths]) / 1000
    ratio = spread((theirs / ours).tolist())
    row(title, f"{kilobytes:,.0f}", f"{theirs.mean():.2f}", f"{ours.mean():.2f}", ratio)


def _enlarge(source: Path, grain: int) -> Image.Image:
    image = image_folder.load_picture(source).resize(PHONE_SIZE, Image.Resampling.BICUBIC)
    shape = (image.height, image.width, 1)
    noise = np.random.default_rng(0).integers(-grain, grain + 1, shape, dtype=np.int16)
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def _cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    started = process_time()
    function(*arguments)
    return process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder of JPEG photographs")
    photographs = parser.parse_args().photographs
    print(machine())
    decoding(photographs)
    digest()

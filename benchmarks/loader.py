"""What reading images costs in CPU time, on one thread: python -m benchmarks.loader PHOTOGRAPHS."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path
from time import perf_counter, process_time
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import datasets, transforms

from vision_recipes.examples import example_module

from .runner import machine, row, run, spread, table

train, data, images = (
    example_module("imagenet_elastic", name) for name in ("train", "data", "images")
)

SIZE = 224
BATCH_SIZE = 32
PHONE_SIZE = (4000, 3000)
# Noise of up to this many grey levels. Without it, an enlarged image is smoother than a phone's
# photograph, so its file is smaller and quicker to decode.
GRAIN = 6


def decoding(photographs: Path, rounds: int = 7, large: int = 10) -> None:
    """Print the CPU time per training image, for these photographs and for 12-megapixel ones.

    `large` is the number of 12-megapixel images. Both loaders are timed until a batch is collated,
    and ours includes seeding every image. Our batch is still uint8 at that point. The last two
    columns add `to_input` on the CPU, which a GPU would otherwise do.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader worker
    paths = [photographs / name for name in images.find_images(photographs, print)[:500]]
    heads = "Mean KB", "torchvision, ms", "Ours, ms", "Speed-up", "With to_input, ms", "Speed-up"
    table("Images", *heads)
    _compare(photographs.name, paths, paths, rounds)
    with tempfile.TemporaryDirectory() as folder:
        _compare("Ours after `prepare --size 256`", paths, _shrink(paths, Path(folder)), rounds)
    for title, grain in (("Enlarged to 12 megapixels", 0), ("The same with sensor noise", GRAIN)):
        with tempfile.TemporaryDirectory() as folder:
            enlarged = [Path(folder, f"{index}.jpg") for index in range(min(large, len(paths)))]
            for source, target in zip(paths, enlarged):
                _enlarge(source, grain).save(target, quality=90)
            _compare(title, enlarged, enlarged, min(rounds, 3))
    torch.set_num_threads(threads)


def hashing(photographs: Path, count: int = 100_000) -> None:
    """Print what listing and hashing add to the start of a new run on `count` photographs.

    The files are hard links to these photographs, so they come from the disk's cache. A cold disk
    adds the time that it takes to read them once.
    """
    sources = [photographs / name for name in images.find_images(photographs, print)]
    table("Files", "GB", "Listing, s", "Hashing, s", "Hashing, CPU s")
    with tempfile.TemporaryDirectory() as folder:
        originals = [
            Path(shutil.copy(path, Path(folder, f".{n}"))) for n, path in enumerate(sources)
        ]
        for number in range(count):
            place = Path(folder, f"class{number % 100}")
            place.mkdir(exist_ok=True)
            (place / f"{number}.jpg").hardlink_to(originals[number % len(originals)])
        started = perf_counter()
        training, val = images.list_for_training(Path(folder), 0.2, lambda _: None)
        listed, cpu_before = perf_counter(), process_time()
        images.without_seen(val, " ".join(images.file_digests(training.paths())), [])
        seconds = [listed - started, perf_counter() - listed, process_time() - cpu_before]
        size = sum(path.stat().st_size for path in training.paths() + val.paths())
    row(f"{count:,}", f"{size / 1e9:.1f}", *(f"{each:.1f}" for each in seconds))


def _compare(title: str, originals: list[Path], paths: list[Path], rounds: int) -> None:
    """torchvision reads `originals`. The two take turns, so a busy machine slows both."""
    args = train.Command(["--device", "cpu", "--image-size", str(SIZE)]).parse()
    usual = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(args.mean, args.std),
        ]
    )
    split = images.Split(Path(), [images.File(str(path), "a") for path in paths], ["a"])
    with mock.patch.object(train, "list_for_training", return_value=(split, split)):
        dataset = data.Seeded(train.create_datasets(args)[0], seed=0)

    def their_batch(indices: range) -> None:
        default_collate([(usual(datasets.folder.pil_loader(originals[i])), 0) for i in indices])

    seconds = np.zeros((rounds + 1, 3))
    for epoch in range(rounds + 1):
        for start in range(0, len(paths), BATCH_SIZE):
            indices = range(len(paths))[start : start + BATCH_SIZE]
            clock = [process_time()]
            their_batch(indices)
            clock.append(process_time())
            batch = data.collate([dataset[epoch, index, index] for index in indices])
            clock.append(process_time())
            data.to_input(batch.images, args)
            seconds[epoch] += np.diff([*clock, process_time()])
    theirs, ours, normalising = 1000 * seconds[1:].T / len(paths)  # the first round warms caches
    cells = [f"{np.mean([path.stat().st_size for path in paths]) / 1000:,.0f}"]
    cells.append(f"{theirs.mean():.2f}")
    for cost in (ours, ours + normalising):
        cells += [f"{cost.mean():.2f}", spread((theirs / cost).tolist())]
    row(title, *cells)


def _shrink(paths: list[Path], folder: Path) -> list[Path]:
    """The images as `prepare --size 256` writes them. That command needs two classes."""
    for number, path in enumerate(paths):
        place = folder / "source" / "ab"[number % 2]
        place.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place / f"{number}{path.suffix}")
    run("-m", "vision_recipes.cli", "prepare", folder / "source", folder / "small", "--size", 256)
    return sorted(folder.glob("small/*/*/*"))


def _enlarge(source: Path, grain: int) -> Image.Image:
    image = images.load_image(source).resize(PHONE_SIZE, Image.Resampling.BICUBIC)
    shape = (image.height, image.width, 1)
    noise = np.random.default_rng(0).integers(-grain, grain + 1, shape, dtype=np.int16)
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder of JPEG photographs")
    photographs = parser.parse_args().photographs
    print(machine())
    decoding(photographs)
    hashing(photographs)

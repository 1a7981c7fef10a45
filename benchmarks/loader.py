"""What reading images costs in CPU time, on one thread: python -m benchmarks.loader PHOTOGRAPHS."""

from __future__ import annotations

import argparse
import io
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from time import process_time
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import datasets, transforms

from .runner import ROOT, machine, row, run, spread, table

sys.path.insert(0, str(ROOT / "imagenet_elastic"))
import image_files
import image_folder

SIZE = 224
BATCH_SIZE = 32
PHONE_SIZE = (4000, 3000)
GRAIN = 6  # grey levels either way. An enlargement is smooth, and its file smaller than a phone's.
CPU = torch.device("cpu")


def decoding(photographs: Path, rounds: int = 7, large: int = 10) -> None:
    """Print the cost of a training image: for these photographs, and `large` of 12 megapixels.

    Both sides are timed to a whole batch, and ours seeds every image. Ours is uint8 at that point;
    the last two columns add `to_input` on the CPU, which is otherwise the GPU's work.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader worker
    paths = [photographs / name for name in image_files.list_images(photographs)[:500]]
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


def listing(classes: int = 100, files_a_class: int = 1300) -> None:
    """Print what listing a folder costs, and what the checks of its content add.

    The files are small, but their sizes repeat as often as those of ImageNet's photographs, which
    spread over some 200,000 values, or always, as those of BMPs do.
    """
    table("Files", "Listing, s", "Finding copies adds, s", "Describing it for a resume adds, s")
    for title, sizes in (("of many sizes", 200_000), ("of one size", 1)):
        with tempfile.TemporaryDirectory() as folder:
            _write_files(Path(folder), classes, files_a_class, sizes)
            _read(Path(folder), score_copies=True)  # warms the caches
            listed = _cpu_seconds(_read, Path(folder), True)
            compared = _cpu_seconds(_read, Path(folder), False)
            train, _, names = _read(Path(folder), score_copies=True)
            assert train
            dataset = image_folder.ImageDataset(train, image_folder.CropAndFlip(SIZE))
            described = _cpu_seconds(image_folder.describe_data, dataset, names)
        seconds = (f"{each:.2f}" for each in (listed, compared - listed, described))
        row(f"{classes * files_a_class:,} {title}", *seconds)


def _write_files(root: Path, classes: int, files_a_class: int, sizes: int) -> None:
    """Each is a tiny JPEG, then a hole that takes no room on the disk, with noise in its middle."""
    random, image = np.random.default_rng(0), io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    for label in range(classes):
        place = root / f"n{label:08d}"
        place.mkdir()
        for number in range(files_a_class):
            size = 3000 + int(random.integers(sizes))
            with (place / f"{place.name}_{number}.JPEG").open("wb") as file:
                file.write(image.getvalue())
                file.seek(size // 2)
                file.write(random.bytes(16))
                file.truncate(size)


def _read(root: Path, score_copies: bool) -> image_files.Folder:
    flags = SimpleNamespace(val_fraction=0.2, skip_bad_images=False, score_copies=score_copies)
    flags.evaluate = flags.output = flags.trained_on = None
    with redirect_stdout(io.StringIO()):
        return image_files.read_folder(root, flags)


def _compare(title: str, originals: list[Path], paths: list[Path], rounds: int) -> None:
    """torchvision reads `originals`. The two take turns, so a busy machine slows both."""
    preprocessing = image_files.Preprocessing.default(SIZE)
    usual = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )
    images = image_files.ImageList(Path(), [(str(path), 0) for path in paths])
    dataset = image_folder.ImageDataset(images, image_folder.CropAndFlip(SIZE))
    loader = image_folder.Loader(dataset, 1, seed=0, workers=0, device=CPU, skip_bad=False)

    def their_batch(indices: range) -> None:
        default_collate([(usual(datasets.folder.pil_loader(originals[i])), 0) for i in indices])

    seconds = np.zeros((rounds + 1, 3))
    for epoch in range(rounds + 1):
        for start in range(0, len(paths), BATCH_SIZE):
            indices = range(len(paths))[start : start + BATCH_SIZE]
            clock = [process_time()]
            their_batch(indices)
            clock.append(process_time())
            (batch,) = loader.batches([[(epoch, index) for index in indices]])
            clock.append(process_time())
            image_folder.to_input(batch.images, CPU, preprocessing)
            seconds[epoch] += np.diff([*clock, process_time()])
    theirs, ours, normalising = 1000 * seconds[1:].T / len(paths)  # the first round warms caches
    cells = [f"{np.mean([path.stat().st_size for path in paths]) / 1000:,.0f}"]
    cells.append(f"{theirs.mean():.2f}")
    for cost in (ours, ours + normalising):
        cells += [f"{cost.mean():.2f}", spread((theirs / cost).tolist())]
    row(title, *cells)


def _shrink(paths: list[Path], folder: Path) -> list[Path]:
    """The images as `prepare --size 256` writes them. It wants two classes."""
    for number, path in enumerate(paths):
        place = folder / "source" / "ab"[number % 2]
        place.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place / f"{number}{path.suffix}")
    command = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tools.cli import main; main()"
    run("-c", command, "prepare", folder / "source", folder / "small", "--size", 256)
    return sorted(folder.glob("small/*/*/*"))


def _enlarge(source: Path, grain: int) -> Image.Image:
    image = image_files.load_image(source).resize(PHONE_SIZE, Image.Resampling.BICUBIC)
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
    listing()

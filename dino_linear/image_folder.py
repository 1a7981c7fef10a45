"""From image files, or any Dataset of (image, label), to the batches that a training step sees.

Images stay uint8 until `to_input` normalises them on the device. Where we make them, each pixel
takes four bytes, as that is several times faster to resize and copy; a view hides the fourth.
"""

from __future__ import annotations

import atexit
import hashlib
import math
import random
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)
from torchvision.datasets import DatasetFolder

import image_files
from image_files import Box, DataError, ImageList, Preprocessing, UnreadableImage

CROP_ASPECT = 4 / 3  # the most that one side of a training crop exceeds the other by


class CropAndFlip:
    """RandomResizedCrop and random flips, from a PIL image to uint8 (3, size, size).

    `scale` bounds the crop's part of the image's area; `hflip` and `vflip` are probabilities.
    With `whole_image` a crop takes the image's shape, so that tall or wide ones keep their ends.
    """

    def __init__(
        self,
        size: int,
        scale: Sequence[float] = (0.08, 1.0),
        hflip: float = 0.5,
        vflip: float = 0.0,
        interpolation: str = "bilinear",
        whole_image: bool = False,
    ) -> None:
        if not 0 < scale[0] <= scale[1] <= 1:
            raise DataError(f"--scale needs 0 < MIN <= MAX <= 1, not {scale[0]} {scale[1]}")
        if not (0 <= hflip <= 1 and 0 <= vflip <= 1):
            raise DataError("--hflip and --vflip are probabilities, from 0 to 1")
        self.size, self.scale, self.hflip, self.vflip = size, scale, hflip, vflip
        self.whole_image = whole_image
        self.mode = "bicubic" if interpolation == "bicubic" else "bilinear"  # all that uint8 has

    def __call__(self, image: Image.Image) -> Tensor:
        return self.resize_and_flip(image, self.box(*image.size))

    def __repr__(self) -> str:
        chances = {"horizontal": self.hflip, "vertical": self.vflip}
        flips = [f"{way} flip of {chance:.0%}" for way, chance in chances.items() if chance]
        area = f"{100 * self.scale[0]:g} to {100 * self.scale[1]:g}% of the area"
        return f"random crop of {area}, {', '.join(flips) or 'no flip'}"

    def box(self, width: int, height: int) -> Box:
        """A crop that is distributed as in RandomResizedCrop, which draws slowly."""
        draw = random.Random(int(torch.randint(2**62, ())))  # so that torch's seed decides
        shape = width / height if self.whole_image else 1
        for _ in range(10):
            area = width * height * draw.uniform(*self.scale)
            aspect = shape * CROP_ASPECT ** draw.uniform(-1, 1)
            columns, rows = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < columns <= width and 0 < rows <= height:
                left, top = draw.randint(0, width - columns), draw.randint(0, height - rows)
                break
        else:  # none fitted: take as much of the centre as the aspect ratio allows
            columns = min(width, round(height * CROP_ASPECT * shape))
            rows = min(height, round(width * CROP_ASPECT / shape))
            left, top = (width - columns) // 2, (height - rows) // 2
        return left, top, left + columns, top + rows

    def resize_and_flip(self, image: Image.Image, box: Box) -> Tensor:
        size = (self.size, self.size)
        pixels = interpolate(_rgbx(image, box), size, mode=self.mode, antialias=True)
        if torch.rand(1).item() < self.hflip:
            pixels = pixels.flip(3)
        if self.vflip and torch.rand(1).item() < self.vflip:
            pixels = pixels.flip(2)
        return pixels[0, :3]


class ImageDataset(Dataset):
    """Gives (transform(image), label), or raises UnreadableImage."""

    def __init__(self, images: ImageList, transform: Callable[[Image.Image], Any]) -> None:
        self.images, self.transform = images, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        label, path = int(self.images.labels[index]), self.images.path(index)
        is_compose = type(self.transform).__name__ == "Compose"  # torchvision's v1 or v2
        steps = list(vars(self.transform)["transforms"]) if is_compose else [self.transform]
        try:
            if steps and type(steps[0]) is CropAndFlip:
                # With the crop drawn first, a large JPEG need not be decoded in full.
                crop: Any = steps.pop(0)
                image = crop.resize_and_flip(*image_files.load_crop(path, crop.box, crop.size))
            else:
                image = image_files.load_image(path)
        except UnreadableImage as error:
            name, recorded = self.images.name(index), self.images.unreadable
            if recorded and name in recorded and not path.exists():
                raise UnreadableImage(recorded[name]) from error  # the listing has skipped it
            error.name = None if recorded is None else name
            raise
        for step in steps:
            image = step(image)
        return image, label


class Batch(NamedTuple):
    images: Tensor  # (N, channels, height, width): uint8 RGB, or floats that are normalised
    labels: Tensor
    indices: Tensor  # in the Dataset


def to_input(images: Tensor, device: torch.device, preprocessing: Preprocessing) -> Tensor:
    """A batch as the model takes it: on the device, in float32, and normalised if it was uint8."""
    # On Apple's GPUs, BatchNorm's backward pass crashes or is wrong in channels-last.
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    on_cuda = device.type == "cuda"
    if images.dtype != torch.uint8:
        inputs = images.to(device, torch.float32, non_blocking=on_cuda)
        return inputs.contiguous(memory_format=layout)
    pixels = _padded(images).to(device, non_blocking=on_cuda)
    count, _, height, width = images.shape
    inputs = torch.empty(count, height, width, 3, dtype=torch.float32, device=device)
    for channel in range(3):
        inputs[..., channel] = pixels[:, channel]
    # A whole row at a time is several times faster on a CPU than three numbers at a time.
    mean, std = _row_statistics(tuple(preprocessing.mean), tuple(preprocessing.std), width, device)
    inputs.flatten(2).sub_(mean).div_(std)
    return inputs.permute(0, 3, 1, 2).contiguous(memory_format=layout)


@lru_cache
def _row_statistics(mean: tuple, std: tuple, width: int, device: torch.device) -> Tensor:
    """The mean and std on the scale to 255, repeated for each pixel of a row: (2, 3 * width)."""
    levels = [[255 * value for value in values] * width for values in (mean, std)]
    return torch.tensor(levels, dtype=torch.float32, device=device)


def _rgbx(image: Image.Image, box: Box) -> Tensor:
    """The box as (1, 4, height, width) in channels-last, which is how Pillow holds RGB."""
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.load()
    left, top, right, bottom = box
    pixels = np.empty((1, bottom - top, right - left, 4), np.uint8)
    canvas = Image.frombuffer("RGBX", (right - left, bottom - top), pixels, "raw", "RGBX", 0, 1)
    # The canvas shares the array's memory, so this is one copy. crop and tobytes would make four.
    canvas.im.paste(image.im, (-left, -top, image.width - left, image.height - top))
    return torch.from_numpy(pixels.transpose(0, 3, 1, 2))


def _padded(images: Tensor) -> Tensor:
    """The four channels behind a three-channel view. Any other tensor is returned as it is."""
    *batch, channels, height, width = images.shape
    is_view = channels == 3 and images.stride()[-3:] == (1, 4 * width, 4)
    if is_view and images.dtype == torch.uint8 and images.storage_offset() % 4 == 0:
        return images.as_strided((*batch, 4, height, width), images.stride())
    return images


class Loader:
    """Batches from any map-style Dataset of (image, label), by workers that last the whole run.

    Workers copy the Dataset when the first pass starts, so whatever changes goes in the keys.
    """

    def __init__(
        self,
        dataset: Any,
        num_classes: int,
        *,
        seed: int,
        workers: int,
        device: torch.device,
        skip_bad: bool,
        run_folder: Path | None = None,
    ) -> None:
        if not hasattr(dataset, "__len__") or isinstance(dataset, IterableDataset):
            raise DataError("create_datasets must return map-style Datasets, which have a length")
        if len(dataset) == 0:
            raise DataError("create_datasets returned an empty Dataset")
        self.skip_bad, self.run_folder = skip_bad, run_folder
        images = _image_list(dataset)
        self.skipped = set(images.skipped if images else [])  # the problem of each image left out
        self.waited = self._watched = 0.0  # seconds
        self.advises = True  # whether to say, once, that waiting for data takes much of the time
        self._fetcher, self._keys = _Fetcher(dataset, num_classes, seed), _Keys()
        self._loader = DataLoader(
            self._fetcher,
            batch_size=None,  # the fetcher makes the batches
            sampler=self._keys,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=outlast_sigterm,
            generator=torch.Generator(),  # or starting a pass would draw from the model's stream
        )

    def batches(self, keys: Iterable[Any]) -> Generator[Batch, None, None]:
        """One batch for each list of indices, or of (draw, index) pairs.

        An image's random draws follow from (seed, draw, index) alone. Unreadable images are left
        out if `skip_bad`, so a batch may be empty. Starting a pass abandons the one before it.
        """
        self._keys.batches = keys
        atexit.unregister(self.close)
        atexit.register(self.close)  # Python ends workers by SIGTERM, and would wait for ours
        asked = perf_counter()
        for number, fetched in enumerate(self._loader):
            waited = perf_counter() - asked
            yield self._accept(*fetched)
            if number >= 2:  # the first two are start-up
                self._watch(waited, perf_counter() - asked)
            asked = perf_counter()

    def sample(self) -> Tensor:
        """A batch of the first readable image."""
        for index in range(len(self._fetcher.dataset)):
            batch, errors = self._fetcher[[index]]
            if not errors:
                return self._accept(batch, errors).images
            if not isinstance(errors[0], UnreadableImage):
                break
        raise errors[0]

    def close(self) -> None:
        """End the workers. A later pass starts others."""
        atexit.unregister(self.close)
        running: Any = self._loader._iterator  # DataLoader has no public way to do this
        self._loader._iterator = None
        if running is not None:
            running._shutdown_workers()
            for worker in running._workers:
                worker.kill()  # one that is stuck in a read has outlasted PyTorch's SIGTERM

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self, batch: Batch, errors: list[DataError]) -> Batch:
        for error in errors:
            if not isinstance(error, UnreadableImage):
                raise error
            if str(error) in self.skipped:
                continue
            if self.run_folder and error.name:
                image_files.record_unreadable(self.run_folder, error.name, str(error))
            if not self.skip_bad:
                raise UnreadableImage(f"{error}; {image_files.SKIP_HINT}")
            print(f"skipped: {error}", flush=True)
            self.skipped.add(str(error))
        is_rgb = batch.images.dtype == torch.uint8
        return batch._replace(images=batch.images[:, :3]) if is_rgb else batch

    def _watch(self, waited: float, seconds: float) -> None:
        """Say once what would help, if over a third of five seconds or more goes on waiting."""
        self.waited += waited
        self._watched += seconds
        if self.advises and self._watched >= 5 and self.waited > self._watched / 3:
            self.advises = False
            print(
                f"note: {self.waited / self._watched:.0%} of the time goes on waiting for data. "
                "Raise --workers if cores are idle, or shrink large images once with "
                "`vision-recipes prepare SRC DEST --size 256`"
            )


class _Keys:
    """A sampler whose batches can be replaced, as a DataLoader's sampler cannot."""

    batches: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class _Fetcher(Dataset):
    """Makes a batch in a worker. It returns errors: raised, they would come with a traceback."""

    def __init__(self, dataset: Any, num_classes: int, seed: int) -> None:
        self.dataset, self.num_classes, self.seed = dataset, num_classes, seed

    def __getitem__(self, keys: Iterable[Any]) -> tuple[Batch, list[DataError]]:
        """The batch, with the fourth bytes if it has them, and the errors."""
        pairs = [key if isinstance(key, (tuple, list)) else (0, int(key)) for key in keys]
        seeds = [mix_seeds(self.seed, draw, index) for draw, index in pairs]
        images: list[Tensor] = []
        indices: list[int] = []
        labels, errors = [], []
        with generators_restored():
            for (_, index), seed in zip(pairs, seeds):
                torch.default_generator.manual_seed(seed)
                np.random.seed(seed)
                random.seed(seed)
                try:
                    image, label = self._read(index)
                    if images and (image.shape, image.dtype) != (images[0].shape, images[0].dtype):
                        raise DataError(
                            f"create_datasets: images {indices[0]} and {index} differ in shape or "
                            f"type, {list(images[0].shape)} and {list(image.shape)}; resize them"
                        )
                except DataError as error:
                    errors.append(error)
                    continue
                images.append(image)
                labels.append(label)
                indices.append(index)
        numbers = torch.tensor([labels, indices], dtype=torch.int64)
        return Batch(_stack(images), *numbers), errors

    def _read(self, index: int) -> tuple[Tensor, int]:
        try:
            sample = self.dataset[index]
        except OSError as error:  # Pillow's have no number; torchvision's ImageFolder lets them by
            path = path_of(self.dataset)
            if path is None or error.errno or image_files.is_readable(path(index)):
                raise
            raise UnreadableImage(f"cannot read {path(index)}: {error}") from error
        if not isinstance(sample, (tuple, list)) or len(sample) != 2:
            raise DataError("create_datasets must return Datasets of (image, label) pairs")
        image, label = sample
        number = np.asarray(label)
        if number.size != 1 or number.item() not in range(self.num_classes):
            raise DataError(
                f"create_datasets: labels must be class indices, from 0 to {self.num_classes - 1}, "
                f"but image {index} has the label {label!r}"
            )
        return _as_tensor(image), int(number.item())


def _as_tensor(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        return _rgbx(image, (0, 0, *image.size))[0, :3]
    if not isinstance(image, Tensor) or image.ndim != 3:
        raise DataError("create_datasets: an image must be a PIL image or a (C, H, W) tensor")
    if not image.is_floating_point() and (image.dtype != torch.uint8 or len(image) != 3):
        raise DataError("create_datasets: an image must be normalised floats, or RGB in uint8")
    return image


def _stack(images: list[Tensor]) -> Tensor:
    """One batch, of whole four-byte pixels if every image has them."""
    if not images:
        return torch.zeros(0, 3, 1, 1, dtype=torch.uint8)
    padded = [_padded(image) for image in images]
    if any(whole is image for whole, image in zip(padded, images)):
        return default_collate(images)  # in a worker, it stacks straight into shared memory
    return default_collate([image.permute(1, 2, 0) for image in padded]).permute(0, 3, 1, 2)


def outlast_sigterm(_worker: int) -> None:
    """Launchers signal the loader's workers too, but the step must end before the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))


def mix_seeds(*numbers: int) -> int:
    """One seed from several, such as (seed, epoch, index), unrelated to its neighbours'."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@contextmanager
def generators_restored() -> Iterator[None]:
    """Put back the generators that a transform may use. Without workers, the model shares them."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


# What a run asks of a Dataset, ours or the user's


def labels_of(dataset: Any) -> np.ndarray:
    """The labels that a Dataset lists, unless it transforms them. Otherwise it is read once."""
    if isinstance(dataset, Subset):
        return labels_of(dataset.dataset)[np.asarray(dataset.indices)]
    labels = _listed_labels(dataset)
    if labels is not None and not getattr(dataset, "target_transform", None):
        return labels
    with generators_restored():
        return np.array([int(dataset[index][1]) for index in range(len(dataset))])


def path_of(dataset: Any) -> Callable[[int], Path] | None:
    """A function from an index to its image's file, if the Dataset has files."""
    if isinstance(dataset, Subset):
        path = path_of(dataset.dataset)
        return (lambda index: path(int(dataset.indices[index]))) if path else None
    if isinstance(dataset, DatasetFolder):
        return lambda index: Path(dataset.samples[index][0])
    return dataset.images.path if isinstance(dataset, ImageDataset) else None


def copies_in(dataset: Any) -> int:
    """How many validation images are left unscored, as copies of training images."""
    images = _image_list(dataset)
    return images.copies if images else 0


def follows(dataset: Any, preprocessing: Preprocessing) -> bool:
    """Whether a validation Dataset gives the model the input that predict.py would."""
    path, cpu = path_of(dataset), torch.device("cpu")
    if path is None:
        return False
    for index in range(len(dataset)):
        if image_files.is_readable(path(index)):
            with generators_restored():
                actual = to_input(_as_tensor(dataset[index][0])[None], cpu, preprocessing)
            crop = preprocessing.crop(image_files.load_image(path(index)))
            expected = to_input(_as_tensor(crop)[None], cpu, preprocessing)
            return actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4)
    return False


def describe_data(
    dataset: Any, classes: Sequence[str] | None, trained_on: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What a checkpoint keeps of its training set, to know it again. On a resume, pass that."""
    saved = trained_on or {}
    names = None if classes is None else [str(name) for name in classes]
    record = {"classes": names, "count": len(dataset), "digest": _digest(dataset)}
    images, path = _image_list(dataset), path_of(dataset)
    files: dict[str, Path] = {}
    if images:
        record.update(images.reading, listing=images.digest(content=False))
        if record["listing"] == saved.get("listing"):  # the sample below compares the bytes
            record.update({key: saved[key] for key in ("digest", *images.reading) if key in saved})
        indices = [*image_files.spread(len(images)), *images.namesakes()]
        files = {
            name: images.root / name for name in saved.get("sample") or map(images.name, indices)
        }
    elif path:
        files = {str(index): path(index) for index in image_files.spread(len(dataset))}
    # A file that is unreadable, then or now, says nothing about whether the data has changed.
    readable = {key: file for key, file in files.items() if image_files.is_readable(file)}
    sample = {key: image_files.fingerprint(file) for key, file in readable.items()}
    if saved.get("sample"):
        sample = {key: sample.get(key, before) for key, before in saved["sample"].items()}
    return {**record, "sample": sample, "first_rules": image_files.has_first_rules(saved)}


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to go on with other training data. Whatever `saved` lacks is not compared."""
    changes = {
        "classes": "other classes",
        "count": f"{now['count']:,} images, not {saved.get('count') or 0:,}",
        "digest": "other files or labels",
        "listing": "other files or labels",
        "sample": "other pixels under the same names",
    }
    for key, change in changes.items():
        if saved.get(key) and saved[key] != now.get(key):
            raise DataError(
                f"cannot resume: the training data has changed, and has {change}. "
                "Restore it, or start a new run with another --output"
            )


def data_digest(record: Mapping[str, Any]) -> str:
    """One short string that is equal for runs on the same training data."""
    facts = [record.get(key) for key in ("classes", "count", "digest", "sample")]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def val_digest(dataset: Any) -> str | None:
    """One short string that is equal for runs that are scored on the same images."""
    return data_digest(describe_data(dataset, None)) if dataset else None


def _image_list(dataset: Any) -> ImageList | None:
    if isinstance(dataset, Subset):
        return _image_list(dataset.dataset)
    return dataset.images if isinstance(dataset, ImageDataset) else None


def _listed_labels(dataset: Any) -> np.ndarray | None:
    """Ours, torchvision's Datasets and TensorDataset have their labels at hand."""
    labels = getattr(dataset, "targets", None)
    if isinstance(dataset, ImageDataset):
        labels = dataset.images.labels
    elif isinstance(dataset, TensorDataset):
        labels = dataset.tensors[1].cpu()
    return np.asarray(labels) if labels is not None and len(labels) == len(dataset) else None


def _digest(dataset: Any) -> str | None:
    """Of the file names and labels, where the Dataset lists them."""
    if isinstance(dataset, ImageDataset):
        return dataset.images.digest()
    if hasattr(dataset, "digest"):
        return dataset.digest()
    labels = _listed_labels(dataset)
    if labels is None:
        return None
    files = dataset.samples if isinstance(dataset, DatasetFolder) else []
    names = [Path(path).name for path, _ in files]
    return hashlib.sha256(ascii([names, labels.tolist()]).encode()).hexdigest()

"""The Dataset: repeatable augmentation, and bad images that are named rather than raised."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from .decoding import load_picture
from .pictures import Pictures
from .transforms import TrainTransform
from .walking import SKIP_HINT

BAD = -1  # the label of an image that could not be read


class PictureDataset(Dataset):
    """Gives (uint8 image, label, problem) for an index, or for (epoch, index) when training.

    A bad image comes black, with the label BAD and its problem as text: an exception in a loader
    worker would reach the user as a traceback. One that has since been removed comes with no
    problem, for the Scanner has counted it. Pass each batch through `readable`.
    """

    def __init__(self, pictures: Pictures, transform: Callable[..., Tensor], seed: int = 0) -> None:
        self.pictures, self.transform, self.seed = pictures, transform, seed

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, key: int | tuple[int, int]) -> tuple[Tensor, int, str]:
        epoch, index = key if isinstance(key, tuple) else (0, int(key))
        load: Callable[[Path], Image.Image] = load_picture
        finish = self.transform
        if type(self.transform) is TrainTransform:  # the same in two halves, and faster
            load, finish = self.transform.load_crop, self.transform.finish
        generator = torch.default_generator
        state = generator.get_state()  # torch.random.fork_rng would add 4% to an image's time
        generator.manual_seed(mix_seeds(self.seed, epoch, index))  # the same draws in any worker
        try:
            image, label, problem = self._read(index, load)
            return finish(image), label, problem
        finally:
            generator.set_state(state)

    def _read(
        self, index: int, load: Callable[[Path], Image.Image]
    ) -> tuple[Image.Image, int, str]:
        name, problem = self.pictures.name(index), ""
        if name not in self.pictures.removed:
            try:
                return load(self.pictures.root / name), int(self.pictures.labels[index]), ""
            except ValueError as error:
                problem = str(error)
                self.pictures.record.add(name, problem)
        return Image.new("RGB", (8, 8)), BAD, problem


def mix_seeds(*numbers: int) -> int:
    """One seed from several, such as (seed, epoch, index), unrelated to its neighbours'."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def readable(batch: Sequence, skipped: set[str] | None) -> tuple[Tensor, Tensor]:
    """A batch's good images and labels. Problems go into `skipped`; without one, they raise."""
    images, labels, problems = batch
    for problem in filter(None, problems):
        if skipped is None:
            raise OSError(f"{problem}; {SKIP_HINT}")
        if problem not in skipped:
            print(f"skipped: {problem}", flush=True)
            skipped.add(problem)
    good = labels != BAD
    return (images, labels) if good.all() else (images[good], labels[good])

"""Read many image files as a model's input, a batch at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from vision_recipes.images import UnreadableImage, load_image
from vision_recipes.text import printable


def read_batches(
    transform: Callable[[Image.Image], np.ndarray],
    paths: Sequence[Path],
    batch_size: int,
    skip_bad: bool,
    workers: int = 1,
) -> Iterator[tuple[list[Path], np.ndarray]]:
    """Yield the readable paths of each batch and their pixels, in order, with a progress bar."""

    def read(path: Path) -> np.ndarray | Exception:
        try:
            return transform(load_image(path))
        except UnreadableImage as error:
            return error

    starts = range(0, len(paths), batch_size)
    with ThreadPool(max(workers, 1)) as pool:  # Pillow decodes outside Python's global lock
        for start in tqdm(starts, unit="batch", leave=False, disable=None):
            batch, readable, pixels = paths[start : start + batch_size], [], []
            for path, outcome in zip(batch, pool.map(read, batch)):
                if isinstance(outcome, np.ndarray):
                    readable.append(path)
                    pixels.append(outcome)
                elif skip_bad:
                    tqdm.write(f"skipped: {printable(outcome)}", sys.stderr)
                else:
                    raise ValueError(f"{outcome}; --skip-bad-images leaves it out") from outcome
            if readable:
                yield readable, np.stack(pixels)

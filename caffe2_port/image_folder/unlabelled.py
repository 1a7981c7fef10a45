"""The images to predict. Notes go to standard error, which leaves the output to the predictions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .decoding import load_picture
from .pictures import Pictures
from .walking import SKIP_HINT, Walker


def _to_stderr(note: str) -> None:
    print(note, file=sys.stderr)


def list_unlabelled(
    places: Sequence[Path], skip_bad: bool, say: Callable[[str], object] = _to_stderr
) -> Pictures:
    """These files, and the images in these folders, labelled 0. Other files are counted aloud."""
    walker = Walker(skip_bad, say)

    def samples() -> Iterator[tuple[str, int]]:
        for place in places:
            paths = [place / name for name in walker.walk(place)] if place.is_dir() else [place]
            hint = walker.report_left_out(place)
            if not (paths and place.exists()):
                raise FileNotFoundError(f"there is no image at {place}{hint}")
            yield from ((str(path), 0) for path in paths)

    return Pictures(Path(), samples())


def unlabelled_batches(
    places: Sequence[Path], transform: Callable[..., Tensor], skip_bad: bool
) -> Iterator[tuple[list[Path], Tensor]]:
    """The images in these files and folders, with their paths, read in this process."""
    pictures = list_unlabelled(places, skip_bad)
    skipped = 0
    for start in range(0, len(pictures), 32):
        paths, images = [], []
        for path in map(pictures.path, range(len(pictures))[start : start + 32]):
            try:
                images.append(transform(load_picture(path)))
                paths.append(path)
            except ValueError as error:
                if not skip_bad:
                    raise ValueError(f"{error}; {SKIP_HINT}") from error
                _to_stderr(f"skipped: {error}")
                skipped += 1
        if paths:
            yield paths, torch.stack(images)
    if skipped and skipped == len(pictures):
        raise ValueError(f"no image is readable, of {skipped:,}")

"""What every layout is read into, and what was noticed on the way."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Sample(NamedTuple):
    """One labelled image in SRC. Its name and label are only text, never paths."""

    origin: str  # where it is, for messages
    name: str  # its file's name, perhaps with folders; "" if it has none
    label: str
    split: str  # "train", "val" or "test"
    content: Path | bytes


class Source(NamedTuple):
    samples: Iterator[Sample]
    total: int | None  # for the progress bar; None where counting would mean reading everything


@dataclass(slots=True)
class Stored:
    """A sample whose image has been checked and written, but not yet put into a class folder."""

    origin: str
    name: str
    label: str
    split: str
    number: int  # the name of its temporary file
    problem: str = ""  # why it is unreadable, in which case there is no file
    digest: bytes = b""  # of the original bytes
    suffix: str = ""  # of the file as it was written
    how: str = "copied"  # or "hard-linked" or "shrunk"

    @property
    def base_name(self) -> str:
        """Without folders. An image that came with no name is called after its content."""
        return self.name.replace("\\", "/").rpartition("/")[2] or self.digest.hex()[:16]


@dataclass
class Findings:
    """What was left out of DEST, for the summary."""

    unreadable: list[str] = field(default_factory=list)  # each with its cause
    missing: list[str] = field(default_factory=list)  # have a label, but no file
    unlabelled: list[str] = field(default_factory=list)


def say(message: str) -> None:
    try:
        print(printable(message), flush=True)
    except BrokenPipeError:  # as after `| head`, which must not cost the work
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def printable(text: str) -> str:
    """Escape what a terminal would obey, or could not encode, in a user's text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def some(names: Iterable[object]) -> str:
    """A list that is short enough for a message."""
    listed = [printable(str(name)) for name in names]
    more = f" and {len(listed) - 8:,} more" if len(listed) > 8 else ""
    return ", ".join(listed[:8]) + more or "nothing"

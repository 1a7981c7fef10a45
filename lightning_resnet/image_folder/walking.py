"""Find the image files below a folder, and account for every file that is left out."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from .decoding import FORMATS, HEIC_HINT, SUFFIXES, printable

MAX_DEPTH = 100  # folders within folders
SKIP_HINT = "mend or remove it, or pass --skip-bad-images"
JUNK = re.compile(
    r"\..*|__macosx|__pycache__|@eadir|#recycle|\$recycle\.bin|system volume information"
    r"|lost\+found|(eh)?thumbs\.db|desktop\.ini|icon\r|.*zone\.identifier|.*~",
    re.IGNORECASE,
)
NEVER_PICTURES = {".txt", ".xml", ".json", ".csv"}  # annotations, too many to look into


class Walker:
    """Lists image files. `say` hears of all that is odd but no reason to stop."""

    def __init__(self, skip_bad: bool, say: Callable[[str], object] = print) -> None:
        self.skip_bad = skip_bad
        self._say = say
        self.skipped: list[str] = []  # why each bad image was left out
        self._others: Counter[str] = Counter()  # the files that are no images, by kind
        self._off_limits: list[Path] = []  # links may not lead into these folders
        self._refused_links: list[str] = []

    def say(self, note: str) -> None:
        self._say(printable(note))

    def walk(self, folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
        """The images at any depth below `folder`, as relative paths. Links are followed."""
        if len(above) > MAX_DEPTH:
            raise ValueError(f"{above[1]} has folders nested over the limit of {MAX_DEPTH} deep")
        above = (*above, folder.resolve())
        found = self._entries_to_follow(folder, above)
        for entry in found:
            if not is_folder(entry) and self._is_image(entry):
                yield prefix + entry.name
        for entry in filter(is_folder, found):
            yield from self.walk(Path(entry), f"{prefix}{entry.name}/", above)

    def report_left_out(self, folder: Path) -> str:
        """Say what has been left out since the last report. Gives a hint to add to an error."""
        if self._refused_links:
            self.say(
                "note: left out links that lead back up or could mix the splits: "
                + some(self._refused_links)
            )
        heic = self._others.keys() & {".heic", ".heif", ".hif"}
        hint = f"; {HEIC_HINT}" if heic else ""
        if self._others:
            counts = [f"{count} {kind}" for kind, count in self._others.most_common()]
            self.say(f"note: other files in {folder}, left out: {some(counts)}{hint}")
        self._others.clear()
        self._refused_links.clear()
        return hint

    def _entries_to_follow(self, folder: Path, above: Sequence[Path]) -> list[os.DirEntry[str]]:
        kept = []
        for entry in entries(folder):
            if entry.is_symlink() and self._leads_astray(entry, above):
                self._refused_links.append(entry.path)
            else:
                kept.append(entry)
        return kept

    def _leads_astray(self, link: os.DirEntry[str], above: Sequence[Path]) -> bool:
        end = Path(os.path.realpath(link))
        if is_folder(link):
            for folder in (*above, *self._off_limits):
                if end == folder or end in folder.parents:
                    return True
        # The other split's file may itself be a link, to a store that both splits draw on.
        first_hop = Path(os.path.normpath(above[-1] / os.readlink(link)))
        return any(_lists(folder, to) for folder in self._off_limits for to in (first_hop, end))

    def _is_image(self, entry: os.DirEntry[str]) -> bool:
        suffix = Path(entry.name).suffix.lower()
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
            self._skip(f"cannot read {entry.path}: a broken link")
            return False
        if suffix in SUFFIXES:
            if entry.stat().st_size == 0:
                self._skip(f"cannot read {entry.path}: empty")
            return entry.stat().st_size > 0
        if suffix not in NEVER_PICTURES and entry.is_file():
            with suppress(Exception), Image.open(entry.path, formats=FORMATS):
                return True
        self._others[suffix or "without a suffix"] += 1
        return False

    def _skip(self, problem: str) -> None:
        if not self.skip_bad:
            raise ValueError(printable(f"{problem}; {SKIP_HINT}"))
        self.say(f"skipped: {problem}")
        self.skipped.append(printable(problem))


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, sorted by name, without the files that systems leave behind."""
    with os.scandir(folder) as found:
        kept = [entry for entry in found if not JUNK.fullmatch(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if is_folder(entry)]


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more or "nothing"


def _lists(folder: Path, path: Path) -> bool:
    """Whether a walk of `folder` reaches `path`. It does not enter hidden stores, such as .git."""
    depth = len(folder.parts)
    return path.parts[:depth] == folder.parts and not any(map(JUNK.fullmatch, path.parts[depth:]))

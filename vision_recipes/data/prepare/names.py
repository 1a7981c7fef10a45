"""Turn labels and file names, which may be any text, into names that are safe on any disk."""

import re
from collections.abc import Iterable

from vision_recipes import images
from vision_recipes.images import fold, is_junk

# With HEIC's in any case, so that such a file is tried, and its error names the missing library.
IMAGE_SUFFIXES = {*images.SUFFIXES, ".heic", ".heif"}
IMAGE_NAME = re.compile(rf'.*?({"|".join(map(re.escape, IMAGE_SUFFIXES))})"?(?!\S)', re.IGNORECASE)
MAX_BYTES = 200  # file systems allow 255, and a number and a suffix may follow
# Separators, what Windows forbids, control characters, and bytes that were not UTF-8.
FORBIDDEN = re.compile(r'[/\\<>:"|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]')
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)


def split_suffix(name: str) -> tuple[str, str]:
    """Like os.path.splitext, but for an image's suffix only: "scan.v2" has none."""
    stem, dot, ending = name.rpartition(".")
    return (stem, dot + ending) if dot + ending.lower() in IMAGE_SUFFIXES else (name, "")


def safe_name(text: str) -> str:
    """One part of a path, which the examples' reader does not take for junk."""
    name = FORBIDDEN.sub("_", text)
    name = name.encode()[:MAX_BYTES].decode(errors="ignore").strip()
    if not name or name.startswith(".") or WINDOWS_DEVICE.fullmatch(name):
        name = "_" + name
    if name.endswith(".") or is_junk(name):  # Windows drops a final dot
        name += "_"
    return name


class FolderNames:
    """Gives out the names of one folder. No two are alike, even to a disk that ignores case."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def claim(self, text: str, suffix: str = "") -> str:
        stem = safe_name(text)
        name = stem + suffix
        wanted = fold(name)
        while fold(name) in self._uses:
            self._uses[wanted] += 1
            name = f"{stem} ({self._uses[wanted]}){suffix}"
        self._uses[fold(name)] = 1
        return name


def class_folders(labels: Iterable[str]) -> dict[str, str]:
    """A folder name for each label. Labels that need no change get the first pick."""
    names = FolderNames()
    ordered = sorted(set(labels), key=lambda label: (safe_name(label) != label, label))
    return {label: names.claim(label) for label in ordered}

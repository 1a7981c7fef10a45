"""What every layout is read into: a row for each image, and sheets that describe them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

SIDECAR_SHEET = "the sidecar files"  # the name of the sheet of those that are on the disk


@dataclass(slots=True, eq=False)
class Row:
    """One image of SRC. Reading fills in the first fields, and deciding the rest."""

    name: str  # its path in SRC or in its shard; "" if it has none
    shard: str = ""
    position: int = 0  # in the shard: a row's number, or the offset of a member's bytes
    size: int = 0  # of a member's bytes
    label: str = ""
    split: str = ""  # until it is checked, whatever SRC calls it
    group: str = ""
    left_out: str = ""  # why it does not go to DEST
    digest: str = ""  # of the original bytes
    brightest: int | None = None  # its highest level, if it is a 16-bit file
    file: str = ""  # where it has been written
    suffix: str = ""
    how: str = "copied"

    @property
    def origin(self) -> str:
        if self.shard.lower().endswith(".parquet"):
            return f"{self.shard} row {self.position}"
        return f"{self.name} in {self.shard}" if self.shard else self.name

    @property
    def base_name(self) -> str:
        """An image that came with no name is called after its content."""
        return self.name.rpartition("/")[2] or self.digest[:16]


AnyRow = TypeVar("AnyRow", bound=Row)  # `revise` has a subclass


@dataclass
class Sheet:
    """What one file, or one kind of sidecar file, says of some rows: a cell for each."""

    name: str
    rows: list[Row]
    columns: dict[str, list[str]]
    marked: Sequence[str] = ()  # the columns that the format itself marks as labels
    numbers: str = ""  # whether it takes numbers for the "names" of images, or for their "ids"
    missing: list[str] = field(default_factory=list)  # the images it names that SRC lacks


@dataclass
class Dataset:
    rows: list[Row] = field(default_factory=list)
    sheets: list[Sheet] = field(default_factory=list)
    # Files that cannot be used, but may hold "labels" or a "split", or have "names" of images.
    unread: dict[str, str] = field(default_factory=dict)

    def kept(self, *splits: str) -> list[Row]:
        """The rows that are not left out; of these splits only, if any are given."""
        rows = [row for row in self.rows if not row.left_out]
        return [row for row in rows if row.split in splits] if splits else rows

    def missing(self) -> list[str]:
        return [name for sheet in self.sheets for name in sheet.missing]


def sets_of(rows: Iterable[AnyRow], key: Callable[[AnyRow], object]) -> list[list[AnyRow]]:
    """The sets of two rows or more that share a key that is not empty."""
    sets = defaultdict(list)
    for row in rows:
        sets[key(row)].append(row)
    return [members for shared, members in sets.items() if shared and len(members) > 1]

"""The form that every layout is read into.

A `Row` is one image. A `Sheet` is a table whose lines have been matched to those images. A shard is
a parquet or tar file that contains images. A sidecar is a small file that describes one image, such
as 1.cls beside 1.jpg.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

SIDECAR_SHEET = "the sidecar files"  # the sheet's name, for sidecars that are not in a shard


@dataclass(slots=True, eq=False)
class Row:
    """One image of SRC. Reading SRC fills in the first four fields, and later steps the rest."""

    name: str  # its path in SRC or in its shard; "" if it has none
    shard: str = ""
    position: int = 0  # its row number in a parquet file, or its byte offset in a tar file
    size: int = 0  # in bytes, for a member of a tar file
    label: str = ""
    split: str = ""  # train, val or test; before check_splits(), any name that SRC uses
    group: str = ""
    left_out: str = ""  # why it is not written to DEST, as "reason" or "reason: detail"
    digest: str = ""  # a hash of the original bytes
    brightest: int | None = None  # its highest pixel value, if it is a 16-bit file
    file: str = ""  # where it has been written
    suffix: str = ""
    how: str = "copied"  # how it was written, for the summary

    @property
    def origin(self) -> str:
        """Where the image is in SRC, for messages and for the manifest."""
        if self.shard.lower().endswith(".parquet"):
            return f"{self.shard} row {self.position}"
        return f"{self.name} in {self.shard}" if self.shard else self.name

    @property
    def base_name(self) -> str:
        """The file name without folders. An image that has no name is named by its hash."""
        return self.name.rpartition("/")[2] or self.digest[:16]


AnyRow = TypeVar("AnyRow", bound=Row)  # `revise` has a subclass


@dataclass
class Sheet:
    """Columns from one table, one shard or the sidecar files. Cell i describes `rows[i]`."""

    name: str
    rows: list[Row]
    columns: dict[str, list[str]]
    marked: Sequence[str] = ()  # the columns that the format itself marks as labels
    # "names" if the file column contains only numbers. "ids" if the table has numeric ids that
    # differ from its file names. Otherwise "".
    numbers: str = ""
    missing: list[str] = field(default_factory=list)  # the images it names that SRC lacks


@dataclass
class Dataset:
    rows: list[Row] = field(default_factory=list)
    sheets: list[Sheet] = field(default_factory=list)
    # Files that could not be matched to the images, each with what it may contain: "labels", a
    # "split", or the "names" of images.
    unread: dict[str, str] = field(default_factory=dict)

    def kept(self, *splits: str) -> list[Row]:
        """The rows that are not left out; of these splits only, if any are given."""
        rows = [row for row in self.rows if not row.left_out]
        return [row for row in rows if row.split in splits] if splits else rows

    def missing(self) -> list[str]:
        """The images that a table lists but that SRC does not contain."""
        return [name for sheet in self.sheets for name in sheet.missing]


def sets_of(rows: Iterable[AnyRow], key: Callable[[AnyRow], object]) -> list[list[AnyRow]]:
    """Group the rows by `key`, and return the groups of two or more. Empty keys are skipped."""
    sets = defaultdict(list)
    for row in rows:
        sets[key(row)].append(row)
    return [members for shared, members in sets.items() if shared and len(members) > 1]

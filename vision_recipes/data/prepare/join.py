"""Match a table to the images: find its header, its file column, and each line's image."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import median_high
from urllib.parse import unquote

from vision_recipes.images import fold
from vision_recipes.text import original_text

from .dataset import Row, Sheet
from .flags import Options
from .messages import flags, listed, stop
from .names import is_label_heading, matches, split_called, split_of_file, split_suffix, text
from .tables import Grid

FILE_HEADING = r"(.* )?(file|filename|path|filepath|image|img|photo|fname)( name| id)?"
URL_MARK = re.compile("[%?]")
OUR_HEADINGS = {"path", "manifest_version"}  # every CSV file that we write has one of them
# Headings of a column that may only number the rows. The last alternative is an empty heading.
ROW_NUMBERS = r"unnamed \d+|index|row|no|nr|"


class Index:
    """Finds the image that a table cell names.

    The cell may omit the suffix, the folders or leading zeros, and may differ in case. It may also
    be a URL, or a path on another machine.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows: dict[str, list[Row]] = defaultdict(list)
        self._endings: set[tuple[str, ...]] = {()}  # for a/b/1.jpg: (a, b), (b,) and ()
        self._tagged: dict[str, dict[object, set[Row]]] = {}
        for row in rows:
            *folders, name = _parts(row.name)
            self._rows[_key(name)].append(row)
            self._endings.update(tuple(folders[start:]) for start in range(len(folders)))
        # Real names that contain % or ?, and so must not be decoded as URLs.
        self._literal = {*filter(URL_MARK.search, chain(self._rows, *self._endings))}
        # Each name as Label Studio rewrites it on upload.
        self._uploads = {re.sub(r"[^-\w.]", "", key.replace(" ", "_")): key for key in self._rows}
        splits = [{row.split for row in rows} for rows in self._rows.values()]
        self._splits = set().union(*splits)
        shared = [len(each) > 1 for each in splits if each - {"train", ""}]
        # Whether most held-out names also occur in another split, as train/1.jpg and test/1.jpg do.
        # A name alone then refers only to an image of the table's own split.
        self._splits_reuse_names = 2 * sum(shared) > len(shared)

    def __len__(self) -> int:
        return len(self._rows)

    def knows(self, cell: str) -> bool:
        """Whether some image has the file name in this cell, whatever its folders."""
        return bool(cell) and self._key_of(_parts(cell)[-1]) in self._rows

    def path_in(self, cell: str) -> str:
        """Extract the path from a URL such as Label Studio's ?d=my%20cat.jpg. Keep other cells."""
        if not URL_MARK.search(cell) or not self._literal.isdisjoint(map(_key, _parts(cell))):
            return cell
        path = unquote(cell.rpartition("?d=")[2].partition("?")[0], errors="surrogateescape")
        return path if _suffix(path) else cell

    def find(self, cell: str, split: str, hints: Iterable[str]) -> tuple[list[Row], int]:
        """Return the images that a cell may mean, and how many of its folders matched.

        If several images have that name, `hints` narrow them down. They are strings that may be the
        name of the image's folder, such as the line's other cells. After that, the closest spelling
        wins, and then an image that is in `split`.
        """
        *folders, name = _parts(cell)
        while tuple(folders) not in self._endings:  # drop outer folders that SRC does not have
            del folders[0]
        tags = self._tags(self._key_of(name))
        found = tags.get(tuple(folders), set())
        if len(found) > 1 and (hinted := [tags[fold(x)] for x in hints if fold(x) in tags]):
            found = set.intersection(*sorted([found, *hinted], key=len)) or found
        own = [row for row in found if row.split == (split if split in self._splits else "train")]
        if self._splits_reuse_names and not any(map(split_of_file, folders)):
            found = {*own, *(row for row in found if not row.split)}
        written = "/" + cell.replace("\\", "/")
        best = (
            [row for row in found if f"/{row.name}" == written and folders]
            or [row for row in found if row.base_name == written.rpartition("/")[2]]
            or [row for row in found if _has_exact_name(row, cell)]
            or list(found)
        )
        return [row for row in best if row in own and split] or best, len(folders)

    def _key_of(self, name: str) -> str:
        """The name's lookup key, allowing for the eight hex digits that Label Studio prepends."""
        key = _key(name)
        if key in self._rows or not re.match("[0-9a-f]{8}-", name):
            return key
        return self._uploads.get(_key(name[9:]), _key(name[9:]))

    def _tags(self, key: str) -> Mapping[object, set[Row]]:
        """The images with this key, indexed by each folder name and each tail of their folders."""
        tags = self._tagged.get(key) or defaultdict(set)
        if not tags:
            for row in self._rows.get(key, ()):
                folders = _parts(row.name)[:-1]
                for tag in ((), *folders, *(tuple(folders[n:]) for n in range(len(folders)))):
                    tags[tag].add(row)
            if len(tags[()]) > 1:
                self._tagged[key] = tags
        return tags


def join(grid: Grid, index: Index, options: Options, split: str) -> Sheet | None:
    """Match the table's lines to images. Return None if it does not describe these images.

    `split` is the split that the table's file name mentions, or "".
    """
    lines = {number: [*map(index.path_in, cells)] for number, cells in grid.lines.items()}
    headings, lines = _header_and_lines(grid._replace(lines=lines), index)
    # Our own CSV files put an apostrophe before cells that a spreadsheet would run as formulas.
    if grid.headings is None and OUR_HEADINGS & {*headings}:
        lines = {number: [*map(original_text, cells)] for number, cells in lines.items()}
    columns = {
        heading: [cells[place] if place < len(cells) else "" for cells in lines.values()]
        for place, heading in enumerate(headings)
    }
    file = _file_column(grid.name, columns, index, options.file_column)
    if file is None or (not split and _lists_classes(columns[file], columns, len(index))):
        return None
    for number, cells in lines.items():
        if any(cells[len(headings) :]):
            cause = f"line {number} of {grid.name} has more than {len(headings)} cells"
            stop(cause, "Put quotes around any label that contains the delimiter")
    names = columns.pop(file)
    rows = _find_all(grid.name, names, lines, index, split)
    if not any(rows):
        return None
    cells_of = {
        heading: [cell for cell, row in zip(cells, rows) if row]
        for heading, cells in columns.items()
        if not _numbers_the_rows(heading, cells) and (any(cells) or is_label_heading(heading))
    }
    places = [next(filter(None, map(split_called, _parts(name)[:-1])), "") for name in names]
    if len({*places} - {""}) > 1 and not any(row.split for row in rows if row):
        # The table's paths have folders such as train/ and val/, but the images are no longer in
        # them. Keep that split as an extra column.
        cells_of[f"split in {file}"] = [place for place, row in zip(places, rows) if row]
    sheet = Sheet(grid.name, list(filter(None, rows)), cells_of)
    ids = [cells for heading, cells in columns.items() if matches("(.* )?id|1", heading)]
    if "".join(names).isdecimal():
        sheet.numbers = "names"
    elif any(x.isdecimal() and x != _key(_parts(y)[-1]) for c in ids for x, y in zip(c, names)):
        sheet.numbers = "ids"
    for name, number, row in zip(names, lines, rows):
        if name and not row:
            sheet.missing.append(f"{name} (line {number} of {grid.name})")
    return sheet


def _header_and_lines(grid: Grid, index: Index) -> tuple[list[str], dict[int, list[str]]]:
    """Return the headings, and the lines below them by line number.

    The header is the first line with a heading such as "label". Failing that, it is the fullest
    line above the first one that names an image, which skips any title rows. A table without a
    header gets the headings "1", "2" and so on.
    """
    if grid.headings is not None:
        return grid.headings, grid.lines
    lines = list(grid.lines.items())
    has_suffixes = 2 * sum(any(map(_suffix, cells)) for _, cells in lines) > len(lines)
    above = []
    for number, cells in lines:
        if _filled(cells) > 1 and any(map(is_label_heading, cells)) and not _suffix(cells[0]):
            above = [(number, cells)]
            break
        if any(map(_suffix if has_suffixes else index.knows, cells)):
            break
        above.append((number, cells))
    start, header = max(above, key=lambda line: _filled(line[1]), default=(0, []))
    body = {number: cells for number, cells in lines if number > start and cells != header}
    width = median_high([len(cells) for cells in body.values()] or [0])
    is_comment = header and header[0].startswith("#") and len(header) != width
    if not header or len(header) < min(2, width) or is_comment:
        return [str(place + 1) for place in range(width)], body
    headings: list[str] = []
    for place, cell in enumerate(header):
        heading = cell or f"Unnamed: {place}"  # as pandas reads it, and writes it back
        headings.append(f"{heading} ({place + 1})" if heading in headings else heading)
    return headings, body


def _file_column(
    name: str, columns: dict[str, list[str]], index: Index, wanted: str | None
) -> str | None:
    """The heading of the column that names the most images, or None if no column names any.

    If the images are called 1.jpg, 2.jpg and so on, any column of small numbers matches some of
    them by accident. So columns with image suffixes are preferred, and label columns and row
    numbers are avoided. If two columns remain plausible, the user is asked.
    """
    if named := [each for each in columns if wanted and fold(each) == fold(wanted)]:
        return named[0]
    counts = {heading: sum(map(index.knows, set(cells))) for heading, cells in columns.items()}
    files = [x for x, cells in columns.items() if 2 * _filled(map(_suffix, cells)) > len(cells)]
    ids = [each for each in columns if counts[each] and not is_label_heading(each)]
    ids = [each for each in ids if not _numbers_the_rows(each, columns[each]) or len(columns) < 3]
    found = [each for each in files if counts[each]] or ids
    best = [each for each in found if counts[each] >= 0.9 * max(map(counts.__getitem__, found))]
    if not best:
        return None
    file = max(best, key=lambda each: len(columns[each][0]))  # prefer a full path to a bare name
    rivals = [each for each in best if not all(map(str.endswith, columns[file], columns[each]))]
    if "".join(columns[file]).isdecimal():
        named = [each for each in columns if matches(FILE_HEADING, each)]
        rivals += [] if file in named else files + named
    if rivals:
        choices = [each for each in columns if each in (file, *rivals)]
        advice = flags("file-column", [each for each in choices if counts[each]], " or ")
        stop(f"the images of {name} could be named in {listed(choices)}", f"Choose with {advice}")
    return file


def _find_all(
    sheet: str, names: list[str], lines: dict[int, list[str]], index: Index, split: str
) -> list[Row | None]:
    """Return each line's image, or None where it is missing.

    A similar name must not replace a missing image. If several lines lead to one image, only the
    closest matches keep it. And 3.jpg does not match 3.png, which could be its mask, unless no
    suffix in the table matches at all.
    """
    rows: list[Row | None] = []
    fits: list[tuple[int, bool]] = []
    best: dict[Row | None, tuple[int, bool]] = {}
    for name, (number, cells) in zip(names, lines.items()):
        marks = map(split_called, cells) if split in ("", "train") else ()
        own_split = next(filter(None, marks), split)
        found, depth = index.find(name, own_split, [*cells, *sheet.split("/")[:-1]])
        if name and len(found) > 1:
            paths = sorted(row.name for row in found)
            folders = dict.fromkeys(path.rpartition("/")[0] for path in paths)
            kinds = folders if len(folders) > 1 else [f"*{split_suffix(x)[1]}" for x in paths]
            stop(
                f"line {number} of {sheet} could mean any of {listed(paths)}",
                "Write full paths in the table, or exclude the wrong files with "
                + flags("ignore", [*filter(None, kinds), sheet], " or "),
            )
        rows.append(found[0] if name and found else None)
        fits.append((depth, bool(found) and _has_exact_name(found[0], name)))
        best[rows[-1]] = max(best.get(rows[-1], fits[-1]), fits[-1])
    same = [row and _suffix(name) == _suffix(row.name) for name, row in zip(names, rows)]
    converted = not any(same)  # all images were converted after the table was written
    return [
        row if fit == best[row] and (alike or converted or not _suffix(name)) else None
        for name, row, fit, alike in zip(names, rows, fits, same)
    ]


def _lists_classes(names: Sequence[str], columns: Mapping[str, list[str]], images: int) -> bool:
    """Whether the table is a short list of classes, such as "0 cat" and "1 dog".

    Such lines would otherwise be read as the labels of 0.jpg and 1.jpg.
    """
    counts_up = any({*names} == {str(first + n) for n in range(len(names))} for first in (0, 1))
    return counts_up and 2 * len(names) < images and all(map(_all_differ, columns.values()))


def _all_differ(cells: Sequence[str]) -> bool:
    return len(set(cells)) == len(cells)


def _numbers_the_rows(heading: str, cells: Sequence[str]) -> bool:
    return matches(ROW_NUMBERS, heading) and _all_differ(cells) and all(map(str.isdecimal, cells))


def _parts(path: str) -> list[str]:
    """A path's folders and file name, in lower case. Either kind of slash separates them."""
    return [part for part in fold(text(path)).replace("\\", "/").split("/") if part != "."] or [""]


def _key(name: str) -> str:
    """The lookup key of a file name: "12" for 0012.jpg, and for a spreadsheet's 12.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", split_suffix(name)[0])


def _has_exact_name(row: Row, cell: str) -> bool:
    """Whether the cell has the image's name with the same leading zeros, and no other suffix."""
    name = _parts(row.name)[-1]
    return _parts(cell)[-1] in (name, split_suffix(name)[0])


def _suffix(name: str) -> str:
    return split_suffix(name)[1].lower()


def _filled(cells: Iterable[str]) -> int:
    return sum(map(bool, cells))

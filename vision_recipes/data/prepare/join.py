"""Join a table file to the images: find its header, its file column and each line's image."""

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
ROW_NUMBERS = r"unnamed \d+|index|row|no|nr|"


class Index:
    """Finds the image that a cell names: with or without its suffix, folders, case or zeros."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows: dict[str, list[Row]] = defaultdict(list)
        self._endings: set[tuple[str, ...]] = {()}  # of the folders' paths
        self._tagged: dict[str, dict[object, set[Row]]] = {}
        for row in rows:
            *folders, name = _parts(row.name)
            self._rows[_key(name)].append(row)
            self._endings.update(tuple(folders[start:]) for start in range(len(folders)))
        self._literal = {*filter(URL_MARK.search, chain(self._rows, *self._endings))}
        self._uploads = {re.sub(r"[^-\w.]", "", key.replace(" ", "_")): key for key in self._rows}
        splits = [{row.split for row in rows} for rows in self._rows.values()]
        self._splits = set().union(*splits)
        shared = [len(each) > 1 for each in splits if each - {"train", ""}]
        self._numbered_afresh = 2 * sum(shared) > len(shared)  # train/1.jpg and test/1.jpg

    def __len__(self) -> int:
        return len(self._rows)

    def knows(self, cell: str) -> bool:
        return bool(cell) and self._key_of(_parts(cell)[-1]) in self._rows

    def path_in(self, cell: str) -> str:
        """The path in a URL, such as Label Studio's ?d=my%20cat.jpg, unless SRC spells it so."""
        if not URL_MARK.search(cell) or not self._literal.isdisjoint(map(_key, _parts(cell))):
            return cell
        path = unquote(cell.rpartition("?d=")[2].partition("?")[0], errors="surrogateescape")
        return path if _suffix(path) else cell

    def find(self, cell: str, split: str, hints: Iterable[str]) -> tuple[list[Row], int]:
        """The images it may mean, and how many of its folders they have. `hints` may be folders."""
        *folders, name = _parts(cell)
        while tuple(folders) not in self._endings:  # another machine's path has folders to spare
            del folders[0]
        tags = self._tags(self._key_of(name))
        found = tags.get(tuple(folders), set())
        if len(found) > 1 and (hinted := [tags[fold(x)] for x in hints if fold(x) in tags]):
            found = set.intersection(*sorted([found, *hinted], key=len)) or found
        own = [row for row in found if row.split == (split if split in self._splits else "train")]
        if self._numbered_afresh and not any(map(split_of_file, folders)):
            found = {*own, *(row for row in found if not row.split)}
        written = "/" + cell.replace("\\", "/")
        best = (
            [row for row in found if f"/{row.name}" == written and folders]
            or [row for row in found if row.base_name == written.rpartition("/")[2]]
            or [row for row in found if _is_spelt(row, cell)]
            or list(found)
        )
        return [row for row in best if row in own and split] or best, len(folders)

    def _key_of(self, name: str) -> str:
        """Label Studio puts eight hex digits before an upload's name, and drops odd characters."""
        key = _key(name)
        if key in self._rows or not re.match("[0-9a-f]{8}-", name):
            return key
        return self._uploads.get(_key(name[9:]), _key(name[9:]))

    def _tags(self, key: str) -> Mapping[object, set[Row]]:
        """The images of one name, by each of their folders and each ending of their path."""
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
    """None if the grid is not about these images. `split` is the one that its name gives."""
    lines = {number: [*map(index.path_in, cells)] for number, cells in grid.lines.items()}
    headings, lines = _header_and_lines(grid._replace(lines=lines), index)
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
            stop(cause, "Put quotes around a label that holds the delimiter")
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
        # The images have left the folders of their splits, but the table remembers those.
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
    """The header is below any title, and above the first line that names an image."""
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
    """The column that names the most images. Beside 1.jpg and 2.jpg, any numbers name some."""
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
    file = max(best, key=lambda each: len(columns[each][0]))  # a path, rather than its last part
    rivals = [each for each in best if not all(map(str.endswith, columns[file], columns[each]))]
    if "".join(columns[file]).isdecimal():
        named = [each for each in columns if matches(FILE_HEADING, each)]
        rivals += [] if file in named else files + named
    if rivals:
        choices = [each for each in columns if each in (file, *rivals)]
        advice = flags("file-column", [each for each in choices if counts[each]], " or ")
        stop(f"the images of {name} could be named in {listed(choices)}", f"If so, pass {advice}")
    return file


def _find_all(
    sheet: str, names: list[str], lines: dict[int, list[str]], index: Index, split: str
) -> list[Row | None]:
    """Each line's image. One that is merely alike never stands in for a missing one."""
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
                "Put the path into the table, or pass over what is wrong, with "
                + flags("ignore", [*filter(None, kinds), sheet], " or "),
            )
        rows.append(found[0] if name and found else None)
        fits.append((depth, bool(found) and _is_spelt(found[0], name)))
        best[rows[-1]] = max(best.get(rows[-1], fits[-1]), fits[-1])
    same = [row and _suffix(name) == _suffix(row.name) for name, row in zip(names, rows)]
    converted = not any(same)  # the table may be older than the conversion of all its images
    return [
        row if fit == best[row] and (alike or converted or not _suffix(name)) else None
        for name, row, fit, alike in zip(names, rows, fits, same)
    ]


def _lists_classes(names: Sequence[str], columns: Mapping[str, list[str]], images: int) -> bool:
    """A few lines that count up, as "0 cat" and "1 dog" do, are not about 0.jpg and 1.jpg."""
    counts_up = any({*names} == {str(first + n) for n in range(len(names))} for first in (0, 1))
    return counts_up and 2 * len(names) < images and all(map(_all_differ, columns.values()))


def _all_differ(cells: Sequence[str]) -> bool:
    return len(set(cells)) == len(cells)


def _numbers_the_rows(heading: str, cells: Sequence[str]) -> bool:
    return matches(ROW_NUMBERS, heading) and _all_differ(cells) and all(map(str.isdecimal, cells))


def _parts(path: str) -> list[str]:
    return [part for part in fold(text(path)).replace("\\", "/").split("/") if part != "."] or [""]


def _key(name: str) -> str:
    """0012.jpg gives 12, as does the 12.0 that a spreadsheet makes of it."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", split_suffix(name)[0])


def _is_spelt(row: Row, cell: str) -> bool:
    name = _parts(row.name)[-1]
    return _parts(cell)[-1] in (name, split_suffix(name)[0])


def _suffix(name: str) -> str:
    return split_suffix(name)[1].lower()


def _filled(cells: Iterable[str]) -> int:
    return sum(map(bool, cells))

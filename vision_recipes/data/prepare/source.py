"""Read SRC into a Dataset: a row for each image, and a sheet for each file that describes some."""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import Path

from vision_recipes.images import UnreadableImage, is_junk, open_image

from .dataset import Dataset, Row
from .flags import Options
from .folders import Folders
from .join import Index, join
from .manifest import is_unedited_manifest
from .messages import flag, flags, listed, say, stop
from .names import is_label_heading, matches, split_called, split_in, split_of_file, split_suffix
from .parquet import image_columns, read_parquet
from .sidecars import TARS, disk_sidecars, read_start, read_tar
from .tables import MAYBE_TABLES, TABLES, Grid, decode, read_grids

# Files that may contain labels, but that are not read as tables.
OTHER_FORMATS = re.compile(
    r".*\.(txt|json|xls|xlsb|ods|numbers|xml|mat|np[yz]|pkl|pickle|db|sqlite3?|arrow|feather"
    r"|data?|psv|h5|tfrecords?|(csv|tsv|jsonl?)\.\w+)"
    r"|.*(label|annotation).*(?<!\.py)(?<!\.md)(?<!\.ipynb)"
)
# Hidden names that a user may have chosen, unlike those that well-known programs create.
USER_HIDDEN = re.compile(r"\.(?![_~]|ipynb_checkpoints$|cache$|thumb|trash)", re.I)
LABEL_HINT = r".*\b(label|class|categor|annot|gt\b|ground|solution).*"
SPLIT_HINT = r".*\b(split|partition|set ?id).*"
# Files that are known to contain no labels: the end of the name, and a pattern for the first line.
KNOWN_FILES = {
    "_boxes.txt": r"\S+( \d+){4}",  # Tiny ImageNet's boxes
    "words.txt": r"n\d{8} .*",  # and its WordNet names, among which are train and test
    "problems.txt": r"(unreadable files|identical files|labels without).*",  # from an early release
}
IGNORED = "passed over by --ignore"


def root_of(source: Path) -> Path:
    """The path that must not be modified: SRC, or its folder if SRC is a table."""
    if not source.exists():
        raise FileNotFoundError(f"there is no file or folder at {source}")
    if source.is_dir() or _is_shard(source):
        return source
    if not source.name.lower().endswith(TABLES + MAYBE_TABLES):
        raise ValueError(f"{source} is not a folder or a CSV, parquet or tar file; unpack it")
    return source.parent


def read_source(root: Path, options: Options) -> tuple[Dataset, Folders]:
    for pattern in options.ignore:
        paths = (pattern, pattern.rpartition(":")[0] or pattern)  # a sheet is FILE:TITLE
        exists = any(os.path.lexists(root / path) for path in paths)
        if Path(pattern).is_absolute() or not (exists or re.search(r"[*?\[]", pattern)):
            raise ValueError(f"--ignore {pattern} is not in {root}; give it relative to SRC")
    is_shard = options.source.is_file() and _is_shard(options.source)
    names = [options.source.name] if is_shard else list(_walk(root, "", {}, options))
    data, others = Dataset(), []
    for name in names:
        if split_suffix(name)[1] or _is_image_by_content(root / name):
            data.rows.append(Row(name, left_out=IGNORED if _is_ignored(name, options) else ""))
        elif not _is_ignored(name, options):
            others.append(name)
    others = disk_sidecars(root, others, data, options)
    shards = [name for name in others if _is_shard(root / name)]
    _read_shards(root, shards, data, options)
    folders = Folders(data.kept(), options)
    if not data.kept():
        raise ValueError(f"{options.source} contains no images, only {listed(names)}")
    _read_tables(root, sorted(set(others) - set(shards)), data, options)
    return data, folders


def _is_ignored(name: str, options: Options) -> bool:
    patterns = (Path(each).as_posix() for each in options.ignore)
    return any(f"{name}/".startswith(f"{each}/") or fnmatchcase(name, each) for each in patterns)


def _walk(root: Path, prefix: str, seen: dict[Path, str], options: Options) -> Iterator[str]:
    """Yield the path of every file except junk.

    Links are followed. `seen` records each real folder, so that one reached by two paths is
    refused.
    """
    real = (root / prefix).resolve()
    if prefix.count("/") > 100:
        raise ValueError(f"{root / prefix.split('/')[0]} has folders nested over 100 deep")
    if not _is_ignored(prefix[:-1], options) and seen.setdefault(real, prefix) != prefix:
        first, second = seen[real][:-1], prefix[:-1]
        link = second if (root / second).is_symlink() else first
        cause = (
            f"{first} and {second} are the same folder through a link, which could mix classes or "
            "splits"
        )
        stop(cause, f"Remove the link, or pass {flag('ignore', link)}")
    with os.scandir(root / prefix) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        name = prefix + entry.name
        is_hidden_table = USER_HIDDEN.match(entry.name) and name.lower().endswith(TABLES)
        if is_junk(entry.name) and not is_hidden_table:
            # Hidden folders are skipped, as in the examples. But one that contains images may be a
            # class with a name such as .22, so ask.
            is_own = USER_HIDDEN.match(entry.name) and not _is_ignored(name, options)
            count = sum(bool(split_suffix(x.name)[1]) for x in Path(entry).glob("*") if is_own)
            if count > 2:
                cause = f"the hidden folder {name} contains {count:,} images"
                stop(cause, f"Rename it if it is a class, or pass {flag('ignore', name)}")
        elif not os.path.isdir(entry):  # noqa: PTH112  (false for a link to itself)
            yield name
        elif entry.is_symlink() and real.is_relative_to(Path(entry).resolve()):
            say(f"note: {name} is a link to a folder that contains it, and is not followed")
        elif not (entry.is_symlink() and _is_ignored(name, options)):
            yield from _walk(root, f"{name}/", seen, options)


def _is_image_by_content(path: Path) -> bool:
    """Whether a file without an image's suffix can be opened as an image anyway."""
    known = path.name.lower().endswith((*TABLES, *MAYBE_TABLES, *TARS, ".xml", ".cls"))
    if not known and path.is_file():
        with suppress(UnreadableImage), open_image(path):
            return True
    return False


def _is_shard(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(TARS) or (name.endswith(".parquet") and bool(image_columns(path)))


def _read_shards(root: Path, names: Sequence[str], data: Dataset, options: Options) -> None:
    """Read the parquet and tar shards. Ask if SRC stores its images in more than one way."""
    loose = data.kept()
    parquet = [name for name in names if name.lower().endswith(".parquet")]
    if parquet and options.layout in (None, "parquet"):
        read_parquet(root, parquet, data, options)
    if options.layout in (None, "webdataset") and (tars := sorted(set(names) - set(parquet))):
        unpacked = _names_and_sizes(root, data.rows)
        for name in tars:
            read_tar(root, name, data, options, unpacked)
    for row in data.rows:
        if row.shard and _is_ignored(row.name, options):
            row.left_out = IGNORED
    shards = {row.shard for row in data.kept() if row.shard or len(loose) > 2}
    layouts = {"parquet" if x in parquet else "webdataset" if x else "folders" for x in shards}
    if options.layout in ("parquet", "webdataset"):
        for row in loose:
            row.left_out = f"passed over by --layout {options.layout}"
    elif len(layouts) > 1:
        choices = flags("layout", sorted(layouts) + ["csv"] * ("folders" in layouts), " or ")
        stop(
            f"{root} has images in more than one layout, including in {listed(names)}",
            f"Choose with {choices}",
        )


def _read_tables(root: Path, names: Sequence[str], data: Dataset, options: Options) -> None:
    """Read the tables given on the command line, or else every file that may be a table."""
    given = [path if path.exists() else root / path for path in options.labels]
    if not given and options.source.is_file() and not _is_shard(options.source):
        given = [options.source]
    if not (given or names):
        return
    index = Index(data.kept())
    for path in given:
        if not path.is_file():
            raise ValueError(f"--labels {path.name} is not a file")
        name = os.path.relpath(path, root)  # folders above SRC must not be mistaken for splits
        if not _read_table(path, path.name if ".." in name else name, data, index, options):
            first = data.kept()[0].name
            raise ValueError(f"no column of {path} names images in SRC, such as {first!r}")
    for name in [] if given else names:
        lower = Path(name).name.lower()
        is_of_one_image = index.knows(Path(name).stem + ".png")  # such as labels/1.txt
        if lower.endswith(TABLES) or (lower.endswith(MAYBE_TABLES) and not is_of_one_image):
            _read_table(root / name, name, data, index, options)
        elif lower.endswith(".zip") and _contains_other_images(root, name, data.rows):
            stop(
                f"{name} contains images that are not unpacked in SRC",
                f"Unpack it, or pass {flag('ignore', name)}",
            )
        else:
            _note_unread(root / name, name, data, index, bool(OTHER_FORMATS.fullmatch(lower)))
    uses = {sheet.numbers: sheet.name for sheet in data.sheets}
    if "names" in uses and "ids" in uses:
        cause = f"the numbers in {uses['names']} could be file names, or the ids in {uses['ids']}"
        stop(cause, f"Merge the tables, or pass {flag('ignore', uses['ids'])} if they are names")


def _read_table(path: Path, name: str, data: Dataset, index: Index, options: Options) -> bool:
    """Add the file's sheets to `data`, and return whether any matched the images.

    A file that does not match, but may still contain labels or a split, is noted in `data.unread`.
    """
    before, is_given = len(data.sheets), bool(options.labels) or path == options.source
    is_table, grids = is_given or name.lower().endswith(TABLES), []
    try:
        grids = read_grids(path, name, options.encoding)
    except ValueError as error:
        if is_table:
            other = "" if is_given else f", or pass {flag('ignore', name)} if it contains no labels"
            stop(str(error), f"Fix it{other}")
        _note_unread(path, name, data, index, matches(LABEL_HINT, name) or _named_as_split(name))
    for grid in grids:
        if _is_ignored(grid.name, options) or not (is_given or _could_be_labels(grid)):
            continue
        if {"annotations", "data"} <= {each.partition(".")[0] for each in grid.headings or ()}:
            stop(f"{name} is Label Studio's full JSON", "Export the project as JSON-MIN instead")
        sheet = join(grid, index, options, split_of_file(grid.name))
        if sheet and not is_given and "submission" in path.name.lower():
            advice = f"Pass {flag('ignore', name)}, or {flag('labels', str(path))} to read only it"
            stop(f"{grid.name} could contain true labels, or a model's predictions", advice)
        if sheet and (is_table or 2 * len(sheet.rows) > len(grid.lines)):
            data.sheets.append(sheet)
        elif content := _may_contain(grid, index, len(data.rows)):
            data.unread[grid.name] = content
    return len(data.sheets) > before


def _note_unread(path: Path, name: str, data: Dataset, index: Index, is_suspect: bool) -> None:
    """Note a file in `data.unread` if it `is_suspect`, or if its first 64 KiB name images."""
    is_searched = path.is_file() and path.suffix.lower() not in (".py", ".ipynb", ".xml")
    start = decode(read_start(path, 1 << 16), name, None, errors="replace") if is_searched else ""
    if "\0" not in start and _names_images(start, index):
        data.unread[name] = "names"
    elif is_suspect:
        data.unread[name] = "split" if _named_as_split(name) else "labels"


def _could_be_labels(grid: Grid) -> bool:
    """False for a sample submission, one of KNOWN_FILES, or an unedited manifest of ours."""
    name, lines = Path(grid.name).name.lower(), list(grid.lines.values())
    if "submission" in name:  # in a competition's sample submission, only the image column varies
        return sum(len(set(column)) > 1 for column in zip_longest(*lines[1:])) > 1
    for ending, pattern in KNOWN_FILES.items():
        if name.endswith(ending):
            return not all(re.fullmatch(pattern, " ".join(line)) for line in lines[:1])
    return not is_unedited_manifest(lines)


def _may_contain(grid: Grid, index: Index, images: int) -> str:
    """What an unmatched table may contain: "split", "names", "labels", or "" for nothing.

    Labels are recognised by a column whose values repeat. In a mere list of classes, none do.
    """
    lines = list(grid.lines.values())
    cells = {cell for line in lines for cell in line}
    if (lines and _named_as_split(grid.name)) or len({*map(split_called, cells)} - {""}) > 1:
        return "split"
    if _names_images("\n".join(cells), index):
        return "names"
    columns = ([line[n] for line in lines if any(line[n : n + 1])] for n in range(20))
    repeats = any(1 < len(set(column)) <= len(column) / 2 for column in columns)
    has_heading = any(map(is_label_heading, grid.headings or cells))
    hinted = has_heading or matches(LABEL_HINT, grid.name)
    is_failed_export = (has_heading and len(lines) == 1) or (hinted and not lines)
    has_labels = repeats and (hinted or 2 * len(lines) >= images)
    return "labels" if has_labels or is_failed_export else ""


def _contains_other_images(root: Path, name: str, rows: Sequence[Row]) -> bool:
    """Whether a zip file contains images that are not already unpacked in SRC."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(root / name) as archive:
        packed = {(Path(each.filename).name, each.file_size) for each in archive.infolist()}
        others = packed - _names_and_sizes(root, rows)
        return any(split_suffix(other)[1] and not is_junk(other) for other, _ in others)
    return False


def _names_and_sizes(root: Path, rows: Sequence[Row]) -> set[tuple[str, int]]:
    """The name and size of each image on disk, to recognise an archive that was unpacked."""
    paths = (root / row.name for row in rows if not row.shard)
    return {(path.name, path.stat().st_size) for path in paths if path.is_file()}


def _names_images(content: str, index: Index) -> bool:
    """Whether the text names three images or more.

    A README may mention one or two. Bare numbers do not count, because any file may contain them.
    """
    cells = {*re.split(r"[\n\r\t,;:|<>=\"']", content)}
    words = cells | {word for cell in cells for word in cell.split()}
    return sum(index.knows(word) for word in words if re.search(r"[^\W\d]\w", word)) > 2


def _named_as_split(name: str) -> bool:
    split, rest = split_in(Path(name).stem)
    return bool(split and rest in ("", "ids")) or matches(SPLIT_HINT, name)

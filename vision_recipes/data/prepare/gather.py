"""Read SRC into the table: a row for each image, and a sheet for each file that describes some."""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from vision_recipes.images import UnreadableImage, is_junk, open_image

from .flags import Options
from .folders import Folders
from .formats import MAYBE_TABLES, TABLES, Grid, read_grids
from .join import Index, join
from .manifest import is_manifest
from .names import split_suffix
from .shards import TARS, disk_sidecars, read_tar
from .table import Row, Table, flag, flags, say, some, stop
from .words import is_label_heading, matches, split_called, split_in, split_of_file

OTHER_FORMATS = re.compile(
    r".*\.(xls|xlsb|ods|numbers|xml|mat|np[yz]|pkl|pickle|db|sqlite3?|arrow|feather|h5|tfrecords?)"
    r"|.*\.(csv|tsv|jsonl?)\.\w+|(.*/)?[^/]*(label|annotation)[^/]*(?<!\.py)(?<!\.md)(?<!\.ipynb)"
)
HIDDEN_BY_PROGRAMS = re.compile(r"\.(ipynb_checkpoints|cache|thumb.*|trash.*)", re.IGNORECASE)
LABEL_HINT = r".*\b(label|class|categor|annot|gt\b|ground|solution).*"
SPLIT_HINT = r".*\b(split|partition|set ?id).*"
# Tiny ImageNet's and Kaggle's ImageNet files: an image, its class, and then boxes.
BOX_FILES = ("val_annotations.txt", "LOC_val_solution.csv", "LOC_train_solution.csv")
IGNORED = "passed over by --ignore"


def root_of(source: Path) -> Path:
    """What must not change. A table given as SRC stands for the images beside and below it."""
    if not source.exists():
        raise FileNotFoundError(f"there is no file or folder at {source}")
    if source.is_dir() or _is_shard(source):
        return source
    if not source.name.lower().endswith(TABLES + MAYBE_TABLES):
        raise ValueError(f"{source} is not a folder or a CSV, parquet or tar file; unpack it")
    return source.parent


def gather(root: Path, options: Options) -> tuple[Table, Folders]:
    if options.labels and options.layout not in (None, "csv"):
        raise ValueError(f"--labels does not go with --layout {options.layout}")
    for pattern in options.ignore:
        exists = os.path.lexists(root / pattern.partition(":")[0])  # a sheet is FILE:TITLE
        if Path(pattern).is_absolute() or not (exists or re.search(r"[*?\[]", pattern)):
            raise ValueError(f"--ignore {pattern} is not in {root}; give it relative to SRC")
    is_shard = options.source.is_file() and _is_shard(options.source)
    names = [options.source.name] if is_shard else list(_walk(root, "", {}, options))
    table, others = Table(), []
    for name in names:
        if split_suffix(name)[1] or _is_image_in_disguise(root / name):
            table.rows.append(Row(name))
        elif not is_ignored(name, options):
            others.append(name)
    for row in table.rows:
        row.left_out = IGNORED if is_ignored(row.name, options) else ""
    others = disk_sidecars(root, others, table, options)
    shards = [name for name in others if _is_shard(root / name)]
    _read_shards(root, shards, table, options)
    folders = Folders(table.kept(), options)
    if not table.kept():
        raise ValueError(f"{options.source} holds no images, only {some(names)}")
    _read_tables(root, sorted(set(others) - set(shards)), table, options)
    return table, folders


def is_ignored(name: str, options: Options) -> bool:
    for pattern in (Path(each).as_posix() for each in options.ignore):
        if f"{name}/".startswith(f"{pattern}/") or fnmatchcase(name, pattern):
            return True
    return False


def _walk(root: Path, prefix: str, seen: dict[Path, str], options: Options) -> Iterator[str]:
    """Every file but junk. Links are followed, but no folder may be in two places."""
    real = (root / prefix).resolve()
    if prefix.count("/") > 100:
        raise ValueError(f"{root / prefix.split('/')[0]} has folders nested over 100 deep")
    if not is_ignored(prefix[:-1], options) and seen.setdefault(real, prefix) != prefix:
        first, second = seen[real][:-1], prefix[:-1]
        link = second if (root / second).is_symlink() else first
        cause = f"{first} and {second} are one folder, by a link, which could mix classes or splits"
        stop(cause, f"Remove the link, or pass {flag('ignore', link)}")
    with os.scandir(root / prefix) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        name = prefix + entry.name
        if is_junk(entry.name):
            is_own = entry.name.startswith(".") and not HIDDEN_BY_PROGRAMS.fullmatch(entry.name)
            if is_own and entry.is_dir() and not is_ignored(name, options):
                _require_few_images(Path(entry), name)
        elif not os.path.isdir(entry):  # noqa: PTH112  (false for a link to itself)
            yield name
        elif entry.is_symlink() and real.is_relative_to(Path(entry).resolve()):
            say(f"note: {name} is a link that leads back up, and is not followed")
        elif not (entry.is_symlink() and is_ignored(name, options)):
            yield from _walk(root, f"{name}/", seen, options)


def _require_few_images(hidden: Path, name: str) -> None:
    """The examples pass over a hidden folder too, but .22 may be a class."""
    count = sum(bool(split_suffix(path.name)[1]) for path in hidden.iterdir())
    if count > 2:
        cause = f"the hidden folder {name} holds {count:,} images"
        stop(cause, f"Rename it if it is a class, or pass {flag('ignore', name)}")


def _is_image_in_disguise(path: Path) -> bool:
    known = path.name.lower().endswith((*TABLES, *MAYBE_TABLES, *TARS, ".xml", ".cls"))
    if not known and path.is_file():
        with suppress(UnreadableImage), open_image(path):
            return True
    return False


def _is_shard(path: Path) -> bool:
    if path.suffix.lower() != ".parquet":
        return path.name.lower().endswith(TARS)
    from .parquet import image_columns  # pyarrow is optional

    return bool(image_columns(path))


def _read_shards(root: Path, names: Sequence[str], table: Table, options: Options) -> None:
    loose = table.kept()
    parquet = [name for name in names if name.lower().endswith(".parquet")]
    if parquet and options.layout in (None, "parquet"):
        from .parquet import read_parquet

        read_parquet(root, parquet, table, options)
    if options.layout in (None, "webdataset") and (tars := sorted(set(names) - set(parquet))):
        unpacked = _names_and_sizes(root, loose)
        for name in tars:
            read_tar(root, name, table, options, unpacked)
    for row in table.rows:
        if row.shard and is_ignored(row.name, options):
            row.left_out = IGNORED
    layouts = {_layout(row) for row in table.kept() if row.shard or len(loose) > 2}
    if options.layout in ("parquet", "webdataset"):
        for row in loose:
            row.left_out = f"passed over by --layout {options.layout}"
    elif len(layouts) > 1:
        choices = flags("layout", sorted(layouts) + ["csv"] * ("folders" in layouts), " or ")
        stop(f"{root} holds images in {some(names)}, and in other ways", f"Choose with {choices}")


def _layout(row: Row) -> str:
    if not row.shard:
        return "folders"
    return "parquet" if row.shard.lower().endswith(".parquet") else "webdataset"


def _read_tables(root: Path, names: Sequence[str], table: Table, options: Options) -> None:
    given = [path if path.exists() else root / path for path in options.labels]
    if not given and options.source.is_file() and not _is_shard(options.source):
        given = [options.source]
    if not (given or names):
        return
    index = Index(table.kept())
    for path in given:
        if not path.is_file():
            raise ValueError(f"--labels {path.name} is not a file")
        name = os.path.relpath(path, root)  # folders above SRC say nothing, whatever their names
        if not _read_table(path, path.name if ".." in name else name, table, index, options):
            first = table.kept()[0].name
            raise ValueError(f"no column of {path} names images in SRC, such as {first!r}")
    for name in [] if given else names:
        lower = Path(name).name.lower()
        if "submission" in lower or lower == "problems.txt":  # Kaggle's sample has made-up labels
            continue
        is_of_one_image = index.knows(Path(name).stem + ".png")  # such as labels/1.txt
        if lower.endswith(TABLES) or (lower.endswith(MAYBE_TABLES) and not is_of_one_image):
            _read_table(root / name, name, table, index, options)
        elif lower.endswith(".zip") and _holds_other_images(root, name, table):
            stop(f"{name} holds more images", f"Unpack it, or pass {flag('ignore', name)}")
        elif lower.endswith(MAYBE_TABLES) or OTHER_FORMATS.fullmatch(lower):
            table.unread[name] = "split" if _named_as_split(name) else "labels"
    uses = {sheet.numbers: sheet.name for sheet in table.sheets}
    if "names" in uses and "ids" in uses:
        stop(
            f"the numbers in {uses['names']} could be file names, or the ids in {uses['ids']}",
            f"Merge the two tables, or pass {flag('ignore', uses['ids'])} if they are the names",
        )


def _read_table(path: Path, name: str, table: Table, index: Index, options: Options) -> bool:
    """Join its sheets to the images. Otherwise, note whether it may hold labels all the same."""
    before = len(table.sheets)
    is_table = name.lower().endswith(TABLES) or bool(options.labels) or path == options.source
    try:
        grids = [grid for grid in read_grids(path, name) if not is_ignored(grid.name, options)]
    except ValueError as error:
        if is_table:
            stop(str(error), f"Mend it, or pass {flag('ignore', name)} if it holds no labels")
        if matches(LABEL_HINT, name) or _named_as_split(name):
            table.unread[name] = "split" if _named_as_split(name) else "labels"
        return False
    for grid in grids:
        if is_manifest(grid.lines.get(1, [])):
            continue
        if path.name in BOX_FILES:
            lines = {n: [cells[0], cells[-1].split()[0]] for n, cells in _two_columns(grid)}
            grid = Grid(name, lines, ["file", "label"])
        sheet = join(grid, index, options, split_of_file(grid.name))
        if sheet and (is_table or 2 * len(sheet.rows) > len(grid.lines)):
            table.sheets.append(sheet)
        elif content := _may_hold(grid, index, len(table.rows)):
            table.unread[grid.name] = content
    return len(table.sheets) > before


def _two_columns(grid: Grid) -> Iterator[tuple[int, list[str]]]:
    """The image and what follows it in one of BOX_FILES, by the header if there is one."""
    header = next(iter(grid.lines.values()), [])
    order = -1 if header[:1] == ["PredictionString"] else 1
    for number, cells in grid.lines.items():
        if "ImageId" not in cells and all(cells[:2]):
            yield number, cells[:2][::order]


def _may_hold(grid: Grid, index: Index, images: int) -> str:
    """A "split", "labels" or "". Labels repeat, unlike the names in a list of the classes."""
    lines = list(grid.lines.values())
    cells = {cell for line in lines for cell in line}
    if (lines and _named_as_split(grid.name)) or len({*map(split_called, cells)} - {""}) > 1:
        return "split"
    words = {word for cell in cells for word in re.split(r"[\s\"'|]", cell)}
    mentions = sum(index.knows(word) for word in words if split_suffix(word)[1])
    columns = ([line[n] for line in lines if any(line[n : n + 1])] for n in range(20))
    repeats = any(1 < len(set(column)) <= len(column) / 2 for column in columns)
    headings = grid.headings or (lines[0] if lines else [])
    hinted = matches(LABEL_HINT, grid.name) or any(map(is_label_heading, headings))
    return "labels" if mentions > 2 or (repeats and (hinted or 2 * len(lines) >= images)) else ""


def _named_as_split(name: str) -> bool:
    split, rest = split_in(Path(name).stem)
    return bool(split and rest in ("", "ids")) or matches(SPLIT_HINT, name)


def _holds_other_images(root: Path, name: str, table: Table) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(root / name) as archive:
        packed = {(Path(each.filename).name, each.file_size) for each in archive.infolist()}
        others = packed - _names_and_sizes(root, table.rows)
        return any(split_suffix(name)[1] and not is_junk(name) for name, _ in others)
    return False


def _names_and_sizes(root: Path, rows: Sequence[Row]) -> set[tuple[str, int]]:
    """By these, an archive is known to lie beside its own content."""
    paths = (root / row.name for row in rows if not row.shard)
    return {(path.name, path.stat().st_size) for path in paths if path.is_file()}

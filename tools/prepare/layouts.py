"""Work out which layout SRC has, and open it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from .csv_search import find_tables
from .flags import Options
from .from_csv import read_csv
from .from_folders import read_folders
from .from_webdataset import holds_samples, read_webdataset
from .image_index import ImageIndex
from .samples import Findings, Source, say, some
from image_folder import JUNK, Walker

ENDINGS = {
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
    "webdataset": (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"),
}
MAX_DEPTH = 4  # how far below SRC to look for such files


def root_of(source: Path) -> Path:
    """What must not change. A CSV given as SRC stands for the images beside and below it."""
    if not source.exists():
        raise FileNotFoundError(f"there is no file or folder at {source}")
    is_table = source.is_file() and source.name.lower().endswith(ENDINGS["csv"])
    return source.parent if is_table else source


def open_source(options: Options, findings: Findings) -> Source:
    """Shards come first, then a CSV, then class folders; --layout overrides that."""
    layout = "csv" if options.labels else options.layout
    if options.layout not in (None, layout):
        raise ValueError(f"--labels does not go with --layout {options.layout}")
    if options.source.is_dir():
        root, files = options.source, _data_files(options.source)
    else:
        root, files = options.source.parent, [options.source.name]
    found = {
        kind: [name for name in files if name.lower().endswith(endings)]
        for kind, endings in ENDINGS.items()
        if layout in (None, kind)
    }
    if options.source.is_file():
        layout = next((kind for kind in found if found[kind]), None)
        if not layout:
            raise ValueError(
                f"{options.source} is not a folder or a CSV, parquet or tar file; "
                "if it is another archive, unpack it"
            )

    if parquet := found.get("parquet"):
        from .from_parquet import holds_images, read_parquet  # pyarrow is optional

        if with_images := [name for name in parquet if holds_images(root / name)]:
            return read_parquet(root, with_images, options, findings)
    tars = found.get("webdataset", [])
    if tars and (layout or any(holds_samples(root / name) for name in tars[:3])):
        return read_webdataset(root, tars, options, findings)
    if options.labels or found.get("csv"):
        source = _open_tables(root, found["csv"], bool(layout), options, findings)
        if source:
            return source
    if layout not in (None, "folders"):
        raise ValueError(f"{options.source} holds no {layout} data with images")
    if options.file_column or options.label_column or options.split_column:
        raise ValueError(f"{root} has no table for the column flags; name a CSV with --labels")
    if tars:
        say(f"note: unpack {some(tars)} to use it: its images have no label files beside them")
    return read_folders(root, findings)


def _data_files(root: Path) -> list[str]:
    endings = tuple(ending for each in ENDINGS.values() for ending in each)
    files = []
    for folder, inner, names in os.walk(root, followlinks=True):
        relative = Path(folder).relative_to(root)
        deeper = len(relative.parts) < MAX_DEPTH
        inner[:] = [name for name in inner if deeper and not JUNK.fullmatch(name)]
        for name in names:
            if name.lower().endswith(endings) and not JUNK.fullmatch(name):
                files.append((relative / name).as_posix())
    return sorted(files)


def _open_tables(
    root: Path, names: Sequence[str], required: bool, options: Options, findings: Findings
) -> Source | None:
    """Read the CSVs that were given, or else those that label the images, if there are any."""
    walker = Walker(skip_bad=True, say=lambda note: None)
    index = ImageIndex(list(walker.walk(root)))
    hint = walker.report_left_out(root)  # about HEIC
    if not index.paths:
        raise ValueError(f"{root} holds no images for a CSV to label{hint}")
    if options.labels:
        tables = [path if path.exists() else root / path for path in options.labels]
        for given, table in zip(options.labels, tables):
            if not table.is_file():
                raise ValueError(f"--labels {given} is not a file")
    elif options.source.is_file():
        tables = [options.source]
    else:
        required = required or bool(options.label_column or options.file_column)
        tables = find_tables(root, names, index, required)
    if not tables:
        return None
    if hint:
        say(f"warning: some images are left out{hint}")
    findings.unreadable += [problem.removeprefix("cannot read ") for problem in walker.skipped]
    return read_csv(root, tables, index, options, findings)

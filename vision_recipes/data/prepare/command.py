"""The steps: read SRC into one table, decide each row's label, split and group, and write."""

import shutil
import sys
from collections import defaultdict
from pathlib import Path

from .classes import settle_classes
from .destination import building
from .divide import assign_groups, divide
from .flags import Options
from .gather import gather, root_of
from .images import store_all
from .labels import assign_labels
from .manifest import print_summary, write_manifest
from .names import FolderNames, class_folders, split_suffix
from .splits import assign_splits, check_splits
from .table import Table


def prepare(options: Options) -> None:
    destination = options.destination
    try:
        _prepare(options)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None
    except MemoryError as error:
        raise OSError(f"{str(error) or 'out of memory'}; {destination} was not written") from error
    except OSError as error:
        if error.errno and not (error.filename and options.source in Path(error.filename).parents):
            raise OSError(f"could not write {destination}: {error.strerror}") from error
        raise


def _prepare(options: Options) -> None:
    root = options.source if options.source.is_dir() else options.source.parent
    with building(options.destination, root_of(options.source)) as folder:
        table, folders = gather(root, options)
        assign_splits(table, folders, options)
        are_names = assign_labels(table, folders, options)
        check_splits(table, options)
        settle_classes(table, options, are_names)
        assign_groups(table, options)

        numbered, labelled = folder / "numbered", table.kept()
        numbered.mkdir()
        store_all(labelled, root, numbered, options)
        divide(table, labelled, options.val_fraction)
        classes = class_folders(row.label for row in table.kept())
        _sort_into(folder, table, classes)
        shutil.rmtree(numbered)  # with any images that were left out
        write_manifest(table, folder)
    print_summary(table, classes, options.destination)


def _sort_into(folder: Path, table: Table, classes: dict[str, str]) -> None:
    names: dict[str, FolderNames] = defaultdict(FolderNames)
    for row in table.kept():
        place = f"{row.split}/{classes[row.label]}"
        if place not in names:
            (folder / place).mkdir(parents=True)
        name = names[place].claim(split_suffix(row.base_name)[0], row.suffix)
        (folder / "numbered" / row.file).rename(folder / place / name)
        row.file = f"{place}/{name}"

"""Run `prepare`: list the images, decide each one's label, split and group, and write DEST.

`prepare` never guesses a label or a split. If SRC can be read in two ways, or labelled images would
be lost, it writes nothing and names the flag that resolves the question. In this package, "to ask"
means to stop with such a message. dataset.py defines the data that the steps share.
"""

import shutil

from .classes import settle_classes
from .destination import building, sort_into
from .divide import divide, settle_roles
from .flags import Options
from .groups import assign_groups
from .labels import assign_labels
from .manifest import print_summary, write_manifest
from .messages import say
from .source import read_source, root_of
from .splits import assign_splits, check_splits
from .store import check_levels, store_all


def prepare(options: Options) -> None:
    root = options.source if options.source.is_dir() else options.source.parent
    with building(options.destination, root_of(options.source)) as folder:
        data, folders = read_source(root, options)
        has_split_column = assign_splits(data, folders, options)
        are_names = assign_labels(data, folders, options)
        check_splits(data, options, has_split_column)
        settle_classes(data, options, are_names)
        settle_roles(data)
        assign_groups(data, folders, options)

        # Images are first stored under serial numbers. Their final paths depend on the split, which
        # cannot be made until the unreadable and the identical files are known.
        numbered, labelled = folder / "numbered", data.kept()
        numbered.mkdir()
        store_all(labelled, root, numbered, options)
        check_levels(labelled, options)
        divide(data, labelled, options.val_fraction)
        classes = sort_into(folder, data, numbered)
        shutil.rmtree(numbered)  # with any images that were left out
        write_manifest(data, folder)
    print_summary(data, classes, options.destination)
    if data.sheets and not options.encoding and not "".join(classes).isascii():
        say("note: if the classes look garbled, name the encoding, as in --encoding cp1251")

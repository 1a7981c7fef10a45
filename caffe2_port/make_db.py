"""Write a folder of class folders as a shuffled database of Caffe Datum records.

  python make_db.py images/train train_lmdb
  python make_db.py images/val val_lmdb
  python make_db.py images train_lmdb --val-db val_lmdb

If there is a train/ beside FOLDER, the class numbers come from there, so that the two databases
agree. With --val-db, FOLDER contains either train/ and val/, or only class folders, in which case a
part of each class is held out for validation.

The class names go into classes.json inside an LMDB, or into DB.classes.json beside a minidb.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import cv2
import lmdb
import numpy as np

from common.meters import progress, say

import flags
from class_folders import Split, UnreadableImage, list_both, list_one, load_image
from data import opencv_memory, scale
from databases import FORMAT_VERSION, classes_file
from flags import SHORT_SIDE, Argv, UsageError
from formats import Datum, write_minidb_record
from shards import SIGTERM_STATUS, deferring_sigterm

MAX_JPEG_SIDE = 65_500  # px
SPARE_PAGES = 1024  # for LMDB's own tree


@opencv_memory()
def to_datum(path: Path, label: int, raw: bool) -> bytes:
    image = cv2.cvtColor(load_image(path), cv2.COLOR_RGB2BGR)
    if min(image.shape[:2]) > SHORT_SIDE:  # shrink it once here, instead of in every epoch
        image = scale(image, SHORT_SIDE)
    height, width, channels = image.shape
    encoded = not raw and max(height, width) <= MAX_JPEG_SIDE
    data = cv2.imencode(".jpg", image)[1] if encoded else image.transpose(2, 0, 1)
    datum = Datum(channels=channels, height=height, width=width, label=label, encoded=encoded)
    datum.data = data.tobytes()
    return datum.SerializeToString()


def shuffled_records(
    split: Split, args: argparse.Namespace, skipped: list[str], sigterm: threading.Event
) -> Iterator[tuple[bytes, bytes]]:
    """(key, record) pairs. Caffe2 reads in key order and never shuffles, so that happens here."""
    order = np.random.default_rng(args.seed).permutation(len(split.files))
    for position, index in enumerate(progress(order, str(split.folder), len(order))):
        if sigterm.is_set():  # exit by an exception, so that the incomplete database is removed
            raise SystemExit(SIGTERM_STATUS)
        name, label = split.files[index]
        try:
            yield b"%010d" % position, to_datum(split.folder / name, label, args.raw)
        except UnreadableImage as error:
            if not args.skip_bad_images:
                raise UsageError(f"{error}; --skip-bad-images leaves it out") from error
            say(f"skipped: {error}")
            skipped.append(name)


def write_lmdb(path: Path, entries: Iterator[tuple[bytes, bytes]]) -> None:
    try:
        with lmdb.open(str(path), lock=False) as database:
            while batch := list(islice(entries, 500)):
                # Grow the memory map as needed. Windows would allocate all of a huge one on disk,
                # and `ulimit -v` would refuse it.
                page = database.stat()["psize"]
                pages = sum(len(value) // page + 2 for _, value in batch)
                database.set_mapsize((database.info()["last_pgno"] + pages + SPARE_PAGES) * page)
                with database.begin(write=True) as writer:
                    writer.cursor().putmulti(batch, append=True)
    except lmdb.Error as error:
        raise OSError(f"cannot write {path}: {error}") from error


def write_minidb(path: Path, entries: Iterable[tuple[bytes, bytes]]) -> None:
    with path.open("wb") as file:
        for key, value in entries:
            write_minidb_record(file, key, value)


def write_classes(database: Path, split: Split) -> None:
    """Write the class names, and a hash of the files' names and labels for a resume to check."""
    names = [os.fsencode(name) for name, _ in split.files]
    numbers = [*np.cumsum([0, *map(len, names)]), *(label for _, label in split.files)]
    digest = hashlib.sha256(np.array(numbers, np.int64).tobytes() + b"".join(names)).hexdigest()
    content = {"format_version": FORMAT_VERSION, "classes": split.classes, "digest": digest}
    classes_file(database).write_text(json.dumps(content) + "\n")


@contextmanager
def atomic_database(database: Path) -> Iterator[Path]:
    """A hidden temporary path to write to. It is renamed to `database` if the block succeeds."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=database.parent) as scratch:
        yield Path(scratch, database.name)
        for each in sorted(Path(scratch).iterdir(), reverse=True):  # the class names first
            each.rename(database.with_name(each.name))


def parse_args(argv: Argv) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=flags.HelpWithDefaults, allow_abbrev=False
    )
    add, fraction = parser.add_argument, flags.between(1e-6, 0.999, float)
    add("folder", type=flags.path, metavar="FOLDER", help="the images, in one subfolder per class")
    add("database", type=flags.path, metavar="DB", help="the database to write")
    add("--val-db", type=flags.path, help="a second database, for the validation images")
    add(
        "--val-fraction",
        type=fraction,
        help="fraction of each class to hold out for --val-db if FOLDER has no val/ (default: 0.2)",
    )
    add("--skip-bad-images", action="store_true", help="leave out and count unreadable files")
    add("--db-type", choices=["lmdb", "minidb"], default="lmdb", help="the database format")
    add("--raw", action="store_true", help="store pixels, not JPEG: quicker to read, but larger")
    add("--seed", type=flags.whole, default=0, help="random seed for the order of the records")
    return parser.parse_args(flags.respell_flags(argv, parser))


@flags.short_errors()
def main(argv: Argv = None) -> None:
    args = parse_args(argv)
    databases = [each for each in (args.database, args.val_db) if each]
    if args.val_fraction and not args.val_db:
        raise UsageError("--val-fraction needs --val-db, the database for the images held out")
    if args.val_db and args.val_db.resolve() == args.database.resolve():
        raise UsageError("--val-db and DB must be different paths")
    for database in filter(Path.exists, databases):
        raise FileExistsError(f"{database} is already there; name another database")
    if args.val_db:
        splits = list_both(args.folder, args.val_fraction or 0.2)
    else:
        splits = [list_one(args.folder)]

    write, lines = write_lmdb if args.db_type == "lmdb" else write_minidb, []
    with deferring_sigterm(sigterm := threading.Event()), ExitStack() as unfinished:
        for database, split in zip(databases, splits):
            path = unfinished.enter_context(atomic_database(database))
            skipped: list[str] = []
            write(path, shuffled_records(split, args, skipped, sigterm))
            write_classes(path, split)
            count = len(split.files) - len(skipped)
            if count == 0:
                raise UsageError(f"{split.folder} has no readable image for {database}")
            line = f"wrote {count:,} records in {len(split.classes)} classes to {database}"
            lines.append(f"{line}, and skipped {len(skipped):,}" if skipped else line)
    say("\n".join(lines))


if __name__ == "__main__":
    main()

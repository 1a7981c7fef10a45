"""Write a folder of class folders as a shuffled database of Caffe Datum records.

  python make_db.py images/train train_lmdb
  python make_db.py images/val val_lmdb
  python make_db.py images train_lmdb --val-db val_lmdb

A folder beside one named train takes its class numbers from that one, so that the two agree.
With --val-db, FOLDER holds both splits, or only class folders, of which a part is held out.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import cv2
import lmdb
import numpy as np

from common.meters import progress  # copy common/ with this folder

from c2_databases import FORMAT_VERSION, classes_file
from c2_formats import Datum, write_minidb_record
from c2_input import SHORT_SIDE, opencv_memory, resize
from image_folder import (
    SKIP_HINT,
    TRAIN_NAMES,
    VAL_FRACTION,
    VAL_NAMES,
    Pictures,
    Scanner,
    load_picture,
)
from image_folder.splits import named_folders
from image_folder.walking import subfolders
from plumbing import (
    SIGTERM_STATUS,
    Sigterm,
    at_least,
    flag_group,
    new_parser,
    safe_printing,
    short_errors,
)

MAX_JPEG_SIDE = 65_500  # px
SPARE_PAGES = 1024  # for LMDB's own tree


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__, "FOLDER DB [flags]")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="holds a folder for each class")
    parser.add_argument("database", type=Path, metavar="DB", help="the database to write")
    flag = flag_group(parser, "data")
    flag("--val-db", Path, None, "write the validation images to this second database")
    fraction = f"part of each class to hold out, if no split is there (default: {VAL_FRACTION})"
    flag("--val-fraction", at_least(0, float), None, fraction)
    skip = "--skip-bad-images --skip-bad-pictures"
    flag(skip, bool, False, "leave out and count unreadable files", dest="skip_bad_pictures")
    flag = flag_group(parser, "database")
    flag("--db_type --db-type", str, "lmdb", "format of the database", choices=["lmdb", "minidb"])
    flag("--raw", bool, False, "store pixels, not JPEG: lossless, quicker to read, and far larger")
    flag("--seed", at_least(0), 0, "random seed of the records' order")
    args = parser.parse_args(argv)
    if args.val_fraction is not None and not args.val_db:
        parser.error("--val-fraction needs --val-db, the database for the images held out")
    if args.val_db and args.val_db.resolve() == args.database.resolve():
        parser.error("--val-db must be another path than DB")
    return args


def list_pictures(folder: Path, scanner: Scanner) -> tuple[Pictures, list[str]]:
    """All the images of one split, and the class names."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder at {folder}")
    inner = named_folders(folder, TRAIN_NAMES)
    if inner and (named_folders(folder, VAL_NAMES) or len(subfolders(folder)) == 1):
        raise ValueError(f"{folder} holds splits; name one, such as {inner[0]}, or add --val-db")
    train = folder.parent / "train"
    if folder.name.lower() in VAL_NAMES:
        train = next(iter(named_folders(folder.parent, TRAIN_NAMES)), train)
    if folder == train or not train.is_dir():
        return scanner.train(folder)
    _, classes = scanner.train(train)
    scanner.skipped.clear()
    return scanner.val(classes, folder), classes


def plan(args: argparse.Namespace) -> tuple[dict[Path, Pictures], list[str], list[str]]:
    """The images for each database, the class names, and why files were skipped so far."""
    if not args.val_db:
        scanner = Scanner(args.folder.parent, args.skip_bad_pictures)
        images, classes = list_pictures(args.folder, scanner)
        return {args.database: images}, classes, scanner.skipped
    fraction = VAL_FRACTION if args.val_fraction is None else args.val_fraction
    scanner = Scanner(args.folder, args.skip_bad_pictures, val_fraction=fraction)
    train, classes = scanner.train()
    return {args.database: train, args.val_db: scanner.val(classes)}, classes, scanner.skipped


@opencv_memory()
def to_datum(path: Path, label: int, raw: bool) -> bytes:
    image = cv2.cvtColor(np.asarray(load_picture(path)), cv2.COLOR_RGB2BGR)
    if min(image.shape[:2]) > SHORT_SIDE:  # the reader would do the same in every epoch
        image = resize(image, SHORT_SIDE)
    height, width, channels = image.shape
    encoded = not raw and max(height, width) <= MAX_JPEG_SIDE
    data = cv2.imencode(".jpg", image)[1] if encoded else image.transpose(2, 0, 1)
    datum = Datum(channels=channels, height=height, width=width, label=label, encoded=encoded)
    datum.data = data.tobytes()
    return datum.SerializeToString()


def records(
    pictures: Pictures, args: argparse.Namespace, skipped: list[str]
) -> Iterator[tuple[bytes, bytes]]:
    """The trainer reads in key order and never shuffles, so the shuffle happens here."""
    order = np.random.default_rng(args.seed).permutation(len(pictures)).tolist()
    for position, index in enumerate(progress(order, str(pictures.root), len(order))):
        try:
            datum = to_datum(pictures.path(index), int(pictures.labels[index]), args.raw)
        except ValueError as error:
            if not args.skip_bad_pictures:
                raise ValueError(f"{error}; {SKIP_HINT}") from error
            print(f"skipped: {error}")
            skipped.append(str(error))
        else:
            yield b"%010d" % position, datum


def write_lmdb(path: Path, entries: Iterator[tuple[bytes, bytes]]) -> None:
    try:
        with lmdb.open(str(path), lock=False) as database:
            while batch := list(islice(entries, 500)):
                # The map grows as needed: Windows fills a huge one, and `ulimit -v` refuses it.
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


def write_classes(database: Path, classes: list[str], digest: str) -> None:
    content = {"format_version": FORMAT_VERSION, "classes": classes, "digest": digest}
    classes_file(database).write_text(json.dumps(content) + "\n")


def until(
    sigterm: Sigterm, entries: Iterable[tuple[bytes, bytes]]
) -> Iterator[tuple[bytes, bytes]]:
    """Stop by an exception, which removes the unfinished database. The signal alone would not."""
    for entry in entries:
        if sigterm.received:
            print("SIGTERM: nothing was written", file=sys.stderr)
            raise SystemExit(SIGTERM_STATUS)
        yield entry


@contextmanager
def named_when_whole(database: Path) -> Iterator[Path]:
    """A hidden place to write the database. It moves to its name if the block succeeds."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=database.parent) as scratch:
        yield Path(scratch, database.name)
        for each in sorted(Path(scratch).iterdir(), reverse=True):  # the class names first
            each.rename(database.with_name(each.name))


@safe_printing()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        for database in filter(None, (args.database, args.val_db)):
            if database.exists():
                raise FileExistsError(f"{database} is already there; name another database")
        databases, classes, skipped = plan(args)
        write = write_lmdb if args.db_type == "lmdb" else write_minidb
        lines = []
        with Sigterm() as sigterm, ExitStack() as unfinished:
            for database, images in databases.items():
                path = unfinished.enter_context(named_when_whole(database))
                skipped_before = len(skipped)
                write(path, until(sigterm, records(images, args, skipped)))
                write_classes(path, classes, images.digest())
                count = len(images) - (len(skipped) - skipped_before)
                lines.append(f"wrote {count:,} records in {len(classes)} classes to {database}")
    print("\n".join(lines) + (f", and skipped {len(skipped):,}" if skipped else ""))


if __name__ == "__main__":
    main()

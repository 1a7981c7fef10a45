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
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import cv2
import lmdb
import numpy as np

from common.meters import progress

import image_files
import plumbing
from data import opencv_memory, scale
from databases import FORMAT_VERSION, classes_file
from flags import SHORT_SIDE, with_hyphens
from formats import Datum, write_minidb_record
from image_files import (
    SKIP_HINT,
    VAL_FRACTION,
    ImageList,
    UnreadableImage,
    find_splits,
    read_folder,
)
from plumbing import UsageError
from ranks import SIGTERM_STATUS, Sigterm

MAX_JPEG_SIDE = 65_500  # px
SPARE_PAGES = 1024  # for LMDB's own tree


class Reading(NamedTuple):
    """The options of `read_folder`. A database takes every image, and belongs to no run."""

    skip_bad_images: bool
    val_fraction: float = 0
    score_copies: bool = True
    split: str = ""
    evaluate: None = None
    output: None = None
    trained_on: None = None


def list_split(folder: Path, reading: Reading) -> tuple[ImageList, list[str]]:
    """All the images of one folder, and the class names."""
    if "train" in (inner := find_splits(folder)):
        raise UsageError(f"{folder} holds splits; name one, as {inner['train']}, or add --val-db")
    splits = find_splits(folder.parent)
    train = splits.get("train", folder) if folder.is_dir() else folder
    # Seen from above, among other splits, even a class named "test" is plainly a class.
    root = folder.parent if len(splits) > 1 and train in splits.values() else train
    images, _, classes = read_folder(root, reading, validate=False)
    assert images
    if folder != train:
        images = image_files.read_split(folder, classes, reading)
    return images, classes


def list_databases(args: argparse.Namespace) -> tuple[dict[Path, ImageList], list[str]]:
    """The images for each database, and the class names."""
    if not args.val_db:
        images, classes = list_split(args.folder, Reading(args.skip_bad_images))
        return {args.database: images}, classes
    fraction = VAL_FRACTION if args.val_fraction is None else args.val_fraction
    train, val, classes = read_folder(args.folder, Reading(args.skip_bad_images, fraction))
    assert train
    return {args.database: train, args.val_db: val}, classes


@opencv_memory()
def to_datum(path: Path, label: int, raw: bool) -> bytes:
    image = cv2.cvtColor(np.asarray(image_files.load_image(path)), cv2.COLOR_RGB2BGR)
    if min(image.shape[:2]) > SHORT_SIDE:  # the reader would do the same in every epoch
        image = scale(image, SHORT_SIDE)
    height, width, channels = image.shape
    encoded = not raw and max(height, width) <= MAX_JPEG_SIDE
    data = cv2.imencode(".jpg", image)[1] if encoded else image.transpose(2, 0, 1)
    datum = Datum(channels=channels, height=height, width=width, label=label, encoded=encoded)
    datum.data = data.tobytes()
    return datum.SerializeToString()


def shuffled_records(
    images: ImageList, args: argparse.Namespace, skipped: set[str], sigterm: Sigterm
) -> Iterator[tuple[bytes, bytes]]:
    """(key, record) pairs. Caffe2 reads in key order and never shuffles, so that happens here."""
    order = np.random.default_rng(args.seed).permutation(len(images)).tolist()
    for position, index in enumerate(progress(order, str(images.root), len(order))):
        if sigterm.received:  # an exception removes the unfinished database, as a signal would not
            print("SIGTERM: nothing was written", file=sys.stderr)
            raise SystemExit(SIGTERM_STATUS)
        try:
            datum = to_datum(images.path(index), int(images.labels[index]), args.raw)
        except UnreadableImage as error:
            if not args.skip_bad_images:
                raise UsageError(f"{error}; {SKIP_HINT}") from error
            print(f"skipped: {error}")
            skipped.add(str(error))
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


@contextmanager
def named_when_whole(database: Path) -> Iterator[Path]:
    """A hidden place to write the database. It moves to its name if the block succeeds."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=database.parent) as scratch:
        yield Path(scratch, database.name)
        for each in sorted(Path(scratch).iterdir(), reverse=True):  # the class names first
            each.rename(database.with_name(each.name))


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="holds a folder for each class")
    add("database", type=Path, metavar="DB", help="the database to write")
    add("--val-db", type=Path, metavar="PATH", help="a second database, for the validation images")
    fraction = f"part of each class to hold out, if no split is there (default: {VAL_FRACTION})"
    add("--val-fraction", type=plumbing.fraction, metavar="N", help=fraction)
    add("--skip-bad-images", action="store_true", help="leave out and count unreadable files")
    add("--db-type", choices=["lmdb", "minidb"], default="lmdb", help="its format (default: lmdb)")
    add("--raw", action="store_true", help="store pixels, not JPEG: quicker to read, but larger")
    add("--seed", type=plumbing.WHOLE, default=0, metavar="N", help="random seed of the order")
    words = sys.argv[1:] if argv is None else argv
    args = parser.parse_args([with_hyphens(word) for word in words])
    if args.val_fraction is not None and not args.val_db:
        raise UsageError("--val-fraction needs --val-db, the database for the images held out")
    if args.val_db and args.val_db.resolve() == args.database.resolve():
        raise UsageError("--val-db must be another path than DB")
    return args


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    for database in filter(None, (args.database, args.val_db)):
        if database.exists():
            raise FileExistsError(f"{database} is already there; name another database")
    databases, classes = list_databases(args)
    write = write_lmdb if args.db_type == "lmdb" else write_minidb
    skipped = {problem for images in databases.values() for problem in images.skipped}
    lines = []
    with Sigterm() as sigterm, ExitStack() as unfinished:
        for database, images in databases.items():
            path = unfinished.enter_context(named_when_whole(database))
            skipped_before = len(skipped)
            write(path, shuffled_records(images, args, skipped, sigterm))
            write_classes(path, classes, images.digest())
            count = len(images) - (len(skipped) - skipped_before)
            lines.append(f"wrote {count:,} records in {len(classes)} classes to {database}")
    print("\n".join(lines) + (f", and skipped {len(skipped):,}" if skipped else ""))


if __name__ == "__main__":
    main()

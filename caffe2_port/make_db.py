"""Write a folder of class folders as a shuffled database of Caffe Datum records.

  python make_db.py pictures/train train_lmdb
  python make_db.py pictures/val val_lmdb

A folder beside one named train takes its class numbers from that one, so that the two agree.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import cv2
import lmdb
import numpy as np

from common.meters import progress  # copy common/ with this folder

from c2_databases import classes_file
from c2_flags import at_least, short_errors
from c2_formats import Datum, write_minidb_record
from c2_input import SHORT_SIDE, resize
from image_folder import SKIP_HINT, VAL_NAMES, Pictures, Scanner, load_picture

FORMAT_VERSION = 1  # of the class names' file; the records are Caffe's format


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="%(prog)s FOLDER DB [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flag = parser.add_argument
    flag("folder", type=Path, metavar="FOLDER")
    flag("database", type=Path, metavar="DB")
    flag(
        "--db_type", "--db-type", choices=["lmdb", "minidb"], default="lmdb", help="(default: lmdb)"
    )
    flag("--raw", action="store_true", help="store pixels, not JPEG: lossless, and far larger")
    flag("--seed", type=at_least(0), default=0, metavar="N", help="of the order (default: 0)")
    flag("--skip-bad-pictures", action="store_true", help="leave out and count unreadable files")
    return parser.parse_args(argv)


def list_pictures(folder: Path, scanner: Scanner) -> tuple[Pictures, list[str]]:
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder at {folder}")
    train = folder.parent / "train"
    if (folder / "train").is_dir() and any((folder / name).is_dir() for name in VAL_NAMES):
        raise ValueError(f"{folder} holds several splits; name one, such as {folder / 'train'}")
    if folder == train or not train.is_dir():
        return scanner.train(folder)
    classes = scanner.train(train)[1]
    scanner.skipped.clear()
    return scanner.val(classes, folder), classes


def to_datum(path: Path, label: int, raw: bool) -> bytes:
    picture = cv2.cvtColor(np.asarray(load_picture(path)), cv2.COLOR_RGB2BGR)
    if min(picture.shape[:2]) > SHORT_SIDE:  # the reader would do the same in every epoch
        picture = resize(picture, SHORT_SIDE)
    height, width, channels = picture.shape
    data = picture.transpose(2, 0, 1) if raw else cv2.imencode(".jpg", picture)[1]
    datum = Datum(channels=channels, height=height, width=width, label=label, encoded=not raw)
    datum.data = data.tobytes()
    return datum.SerializeToString()


def records(
    pictures: Pictures, args: argparse.Namespace, skipped: list[str]
) -> Iterator[tuple[bytes, bytes]]:
    """The trainer reads in key order and never shuffles, so the shuffle happens here."""
    order = np.random.default_rng(args.seed).permutation(len(pictures)).tolist()
    for position, index in enumerate(progress(order, str(args.database), len(order))):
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
        with lmdb.open(str(path), map_size=1 << 40, lock=False) as database:  # a limit, not a size
            while batch := list(islice(entries, 500)):
                with database.begin(write=True) as writer:
                    writer.cursor().putmulti(batch, append=True)
    except lmdb.Error as error:
        raise OSError(f"cannot write {path}: {error}") from error


def write_minidb(path: Path, entries: Iterable[tuple[bytes, bytes]]) -> None:
    with path.open("wb") as file:
        for key, value in entries:
            write_minidb_record(file, key, value)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        if args.database.exists():
            raise FileExistsError(f"{args.database} is already there; name another database")
        scanner = Scanner(args.folder.parent, args.skip_bad_pictures)
        pictures, classes = list_pictures(args.folder, scanner)
        count = len(pictures) + len(scanner.skipped)
        args.database.parent.mkdir(parents=True, exist_ok=True)
        # The database gets its name only once it is whole.
        with tempfile.TemporaryDirectory(prefix=".", dir=args.database.parent) as scratch:
            path = Path(scratch, args.database.name)
            write = write_lmdb if args.db_type == "lmdb" else write_minidb
            write(path, records(pictures, args, scanner.skipped))
            names = {"format_version": FORMAT_VERSION, "classes": classes}
            classes_file(path).write_text(json.dumps(names) + "\n")
            for each in sorted(Path(scratch).iterdir(), reverse=True):
                each.rename(args.database.with_name(each.name))
        skips = f", and skipped {len(scanner.skipped):,}" if scanner.skipped else ""
        count -= len(scanner.skipped)
        print(f"wrote {count:,} records in {len(classes)} classes to {args.database}{skips}")


if __name__ == "__main__":
    main()

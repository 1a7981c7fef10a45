"""Read records by position from LMDB, minidb or LevelDB. A Database can be pickled for workers."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from flags import UsageError
from formats import minidb_spans, read_span

FORMAT_VERSION = 1  # of the file of class names; the records themselves are in Caffe's format
SAMPLE_SIZE = 2000  # start-up checks read at most this many records; ImageNet would take an hour
# LMDB allows a process only one handle for each file. It closes when no Database uses it any more.
_lmdb_handles: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


class Database:
    """A sequence of records, as bytes, in the order of their keys."""

    # Only databases from make_db.py have these two.
    classes: list[str] | None = None
    digest: str | None = None  # a hash of the names and labels of the source image files

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind = path, kind
        self._lmdb: Any = None  # opened by the first read
        if not path.exists():
            raise FileNotFoundError(f"there is no database at {path}")
        marker = {"lmdb": _lmdb_file(path), "leveldb": path / "CURRENT", "minidb": path}[kind]
        if not marker.is_file():
            raise UsageError(
                f"{path} is not of --db-type {kind}; check that flag, "
                "or use make_db.py to turn a folder of images into a database"
            )
        if kind == "minidb":
            self._places = np.fromiter(minidb_spans(path), np.dtype((np.int64, 2)))
        elif kind == "lmdb":
            with self._lmdb_reader() as reader:
                self._places = _pack(reader.cursor().iternext(values=False))
        else:
            self._places = _pack(_open_leveldb(path)[0].iterator(include_value=False))
        if len(self) == 0:
            raise UsageError(f"{path} contains no records")
        if classes_file(path).is_file():
            self.classes, self.digest = _read_classes(classes_file(path))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        if self.kind == "minidb":
            return read_span(self.path, *self._places[index].tolist())
        key = bytes(self._places[index])[:-1]
        if self.kind == "leveldb":
            return _open_leveldb(self.path)[0].get(key)
        with self._lmdb_reader() as reader:
            return reader.get(key, b"")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lmdb": None}

    def close(self) -> None:
        """Release an LMDB, so that other code in this process can open it. A read reopens it."""
        self._lmdb = None

    @contextmanager
    def _lmdb_reader(self) -> Iterator[Any]:
        try:
            self._lmdb = self._lmdb or _open_lmdb(_lmdb_file(self.path))
            with self._lmdb.begin() as reader:
                yield reader
        except lmdb.Error as error:
            raise UsageError(
                f"cannot read {self.path}; check that it is intact and of --db-type lmdb.\n{error}"
            ) from error


def spread(count: int, size: int = SAMPLE_SIZE) -> range:
    """At most `size` positions, spread evenly over `count` records."""
    return range(0, count, max(1, math.ceil(count / size)))


def describe_data(database: Database | None) -> dict[str, Any]:
    """A summary of the training database, which a checkpoint stores to detect a change."""
    if database is None:
        return {"count": 0, "checksums": [], "digest": None}
    checksums = [zlib.crc32(database[index]) for index in spread(len(database))]
    return {"count": len(database), "checksums": checksums, "digest": database.digest}


def data_digest(record: Mapping[str, Any]) -> str | None:
    """One short string that is equal for runs on the same training data. None for a .mdl."""
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()[:16] if record else None


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse a resume if two results of `describe_data` differ in any field that both have."""
    digests = {saved["digest"], now["digest"]} - {None}
    same_sample = all(old == new for old, new in zip(saved["checksums"], now["checksums"]))
    same_count = 0 <= saved["count"] - now["count"] <= saved.get("may_lack", 0)
    if not same_count or not same_sample or len(digests) > 1:
        raise UsageError(
            "cannot resume: --train-data has changed since the run began "
            f"({saved['count']:,} records then, {now['count']:,} now).\n"
            "Restore it, or start a new run in another --output with --load-model-path CHECKPOINT."
        )


def classes_file(database: Path) -> Path:
    """Where make_db.py keeps the class names. Caffe2's own databases have none."""
    return database / "classes.json" if database.is_dir() else Path(f"{database}.classes.json")


def _read_classes(path: Path) -> tuple[list[str], str | None]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format {version!r}, from a newer release")
        classes = content["classes"]
        if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
            raise ValueError("its classes are not a list of names")
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"cannot read {path} ({cause}); rerun make_db.py, or remove it and give --num-labels"
        ) from error
    return classes, content.get("digest")


def _pack(keys: Iterable[bytes]) -> np.ndarray:
    """Put the keys in one array, which forked workers can share without copying.

    NumPy drops trailing zero bytes, so each key gets a final "." that `__getitem__` removes.
    """
    return np.array([key + b"." for key in keys])


def _lmdb_file(path: Path) -> Path:
    """An LMDB is either a folder that contains data.mdb, or a single data file."""
    return path / "data.mdb" if path.is_dir() else path


def _open_lmdb(file: Path) -> Any:
    status = file.stat()
    identity = (status.st_dev, status.st_ino)
    handle = _lmdb_handles.get(identity)
    if handle is None:
        handle = lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=False)
        # Reading a mapped page beyond the end of the file would kill the process.
        if (handle.info()["last_pgno"] + 1) * handle.stat()["psize"] > status.st_size:
            handle.close()
            raise UsageError(f"{file} is cut short; copy or create the database again")
        _lmdb_handles[identity] = handle
    return handle


@functools.cache
def _open_leveldb(path: Path) -> tuple[Any, tempfile.TemporaryDirectory]:
    """LevelDB locks and rewrites the folder that it opens, so each process opens its own copy.

    The copy is cheap, since its large table files are only symbolic links.
    """
    try:
        import plyvel
    except ImportError:
        raise UsageError("--db-type leveldb needs `pip install plyvel`") from None
    view = tempfile.TemporaryDirectory()
    for file in path.resolve().iterdir():
        if file.suffix in (".ldb", ".sst"):
            Path(view.name, file.name).symlink_to(file)
        elif file.is_file():
            shutil.copyfile(file, Path(view.name, file.name))
    try:
        return plyvel.DB(view.name), view
    except plyvel.Error as error:
        raise UsageError(f"cannot open the LevelDB {path}: {error}") from error

"""Records by position, from LMDB, minidb or LevelDB. No open handle is ever pickled."""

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

FORMAT_VERSION = 1  # of the class names' file; the records are Caffe's format
SAMPLE_SIZE = 2000  # records that start-up checks read at most: all of ImageNet would take an hour
# LMDB allows a process one handle for each file. It closes when no Database holds it any more.
_lmdb_handles: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


class Database:
    """A sequence of records, as bytes, in the order of their keys."""

    classes: list[str] | None = None  # only make_db.py's databases have these two
    digest: str | None = None  # of the names and labels of the files that it was made from

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind = path, kind
        self._lmdb: Any = None  # opened by the first read
        if not path.exists():
            raise FileNotFoundError(f"there is no database at {path}")
        marker = {"lmdb": _lmdb_file(path), "leveldb": path / "CURRENT", "minidb": path}[kind]
        if not marker.is_file():
            raise UsageError(
                f"{path} is not of --db-type {kind}; make_db.py turns images into a database"
            )
        if kind == "minidb":
            self._places = np.fromiter(minidb_spans(path), np.dtype((np.int64, 2)))
        elif kind == "lmdb":
            with self._lmdb_reader() as reader:
                self._places = _pack(reader.cursor().iternext(values=False))
        else:
            self._places = _pack(_open_leveldb(path)[0].iterator(include_value=False))
        if len(self) == 0:
            raise UsageError(f"{path} holds no records")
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
        """Let go of an LMDB, so that other code in this process can open it. A read reopens it."""
        self._lmdb = None

    @contextmanager
    def _lmdb_reader(self) -> Iterator[Any]:
        try:
            self._lmdb = self._lmdb or _open_lmdb(_lmdb_file(self.path))
            with self._lmdb.begin() as reader:
                yield reader
        except lmdb.Error as error:
            raise UsageError(
                f"cannot read {self.path}; is it whole, and of --db-type lmdb?\n{error}"
            ) from error


def spread(count: int, size: int = SAMPLE_SIZE) -> range:
    """At most `size` positions, spread evenly over `count` records."""
    return range(0, count, max(1, math.ceil(count / size)))


def describe_data(database: Database | None) -> dict[str, Any]:
    """What a checkpoint keeps of its training database, to know it again. Null input has none."""
    if database is None:
        return {"count": 0, "checksums": [], "digest": None}
    checksums = [zlib.crc32(database[index]) for index in spread(len(database))]
    return {"count": len(database), "checksums": checksums, "digest": database.digest}


def data_digest(record: Mapping[str, Any]) -> str | None:
    """One short string that is equal for runs on the same training data. A .mdl has no record."""
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()[:16] if record else None


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse a resume if two results of `describe_data` differ in anything that both know."""
    digests = {saved["digest"], now["digest"]} - {None}
    same_sample = all(old == new for old, new in zip(saved["checksums"], now["checksums"]))
    same_count = 0 <= saved["count"] - now["count"] <= saved.get("may_lack", 0)
    if not same_count or not same_sample or len(digests) > 1:
        raise UsageError(
            f"cannot resume: --train-data has changed, and its {now['count']:,} records are not "
            f"the run's {saved['count']:,}.\n"
            "Restore it, or continue in another --output with --load-model-path CHECKPOINT."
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
    """One array, which forked workers share. The full stop keeps NumPy from trimming zero bytes."""
    return np.array([key + b"." for key in keys])


def _lmdb_file(path: Path) -> Path:
    """An LMDB is a folder that holds its data file, or that file by itself."""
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
            raise UsageError(f"{file} is cut short")
        _lmdb_handles[identity] = handle
    return handle


@functools.cache
def _open_leveldb(path: Path) -> tuple[Any, tempfile.TemporaryDirectory]:
    """LevelDB locks and rewrites what it opens, so each process opens links to the tables."""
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

"""Records by position, from LMDB, minidb or LevelDB. No open handle is ever pickled."""

from __future__ import annotations

import functools
import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from c2_formats import minidb_spans, read_span


class Database:
    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind = path, kind
        if not path.exists():
            raise FileNotFoundError(f"there is no database at {path}")
        marker = {"lmdb": path / "data.mdb", "leveldb": path / "CURRENT", "minidb": path}[kind]
        if not marker.is_file():
            raise ValueError(f"{path} is not of --db_type {kind}")
        if kind == "minidb":
            self._places = np.fromiter(minidb_spans(path), np.dtype((np.int64, 2)))
        elif kind == "lmdb":
            with _open_lmdb(path).begin() as reader:
                self._places = _pack(reader.cursor().iternext(values=False))
        else:
            self._places = _pack(_open_leveldb(path)[0].iterator(include_value=False))
        if len(self) == 0:
            raise ValueError(f"{path} holds no records")
        names = classes_file(path)
        self.classes = json.loads(names.read_bytes())["classes"] if names.is_file() else None

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        if self.kind == "minidb":
            return read_span(self.path, *self._places[index].tolist())
        key = bytes(self._places[index])[:-1]
        if self.kind == "leveldb":
            return _open_leveldb(self.path)[0].get(key)
        with _open_lmdb(self.path).begin() as reader:
            return reader.get(key)


def classes_file(database: Path) -> Path:
    """Where make_db.py keeps the class names. Caffe2's own databases have none."""
    return database / "classes.json" if database.is_dir() else Path(f"{database}.classes.json")


def _pack(keys: Iterable[bytes]) -> np.ndarray:
    """One array, which forked workers share. The full stop keeps NumPy from trimming zero bytes."""
    return np.array([key + b"." for key in keys])


def _open_lmdb(path: Path) -> Any:
    status = (path / "data.mdb").stat()
    return _open_lmdb_once(path.resolve(), status.st_ino, status.st_size)


@functools.cache  # LMDB allows one handle for each file in a process
def _open_lmdb_once(path: Path, _inode: int, size: int) -> Any:
    try:
        database = lmdb.open(str(path), readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise ValueError(f"cannot open the LMDB {error}") from error
    # Reading a mapped page beyond the end of the file would kill the process.
    if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > size:
        database.close()
        raise ValueError(f"{path / 'data.mdb'} is cut short")
    return database


@functools.cache
def _open_leveldb(path: Path) -> tuple[Any, tempfile.TemporaryDirectory]:
    """LevelDB locks and rewrites what it opens, so each process opens links to the tables."""
    try:
        import plyvel
    except ImportError:
        raise ValueError("--db_type leveldb needs `pip install plyvel`") from None
    view = tempfile.TemporaryDirectory()
    for file in path.resolve().iterdir():
        if file.suffix in (".ldb", ".sst"):
            Path(view.name, file.name).symlink_to(file)
        elif file.is_file():
            shutil.copyfile(file, Path(view.name, file.name))
    try:
        return plyvel.DB(view.name), view
    except plyvel.Error as error:
        raise ValueError(f"cannot open the LevelDB {path}: {error}") from error

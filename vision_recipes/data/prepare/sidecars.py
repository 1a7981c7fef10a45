"""Read sidecar files, such as KEY.cls beside KEY.jpg, from WebDataset tar shards or from disk.

Tar members are only read as bytes. Nothing is extracted under a member's own name, so a name such
as ../../x cannot write outside DEST.
"""

import lzma
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from vision_recipes.images import is_junk

from .dataset import SIDECAR_SHEET, Dataset, Row, Sheet
from .flags import Options
from .messages import flag, flags, stop
from .names import split_of_file, split_suffix, text
from .tables import decode, flatten, parse_json

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SIDECARS = ("cls", "class", "label", "split", "json", "txt")
MAX_IMAGE_BYTES = 1 << 28
MAX_LABEL_BYTES = 1 << 20


def read_tar(
    root: Path, shard: str, data: Dataset, options: Options, unpacked: Container[tuple[str, int]]
) -> None:
    """Add a shard's images as rows, and its sidecars as a sheet.

    `unpacked` has the name and size of each image on disk. A shard whose images are all there is an
    archive that was already unpacked, and is skipped.
    """
    rows, sidecars = [], {}
    with _opened(root / shard) as tar:
        for name, info in _members(tar):
            size = info.size if info.isfile() and not info.issparse() else 0
            if split_suffix(name)[1]:
                rows.append(Row(name, shard, info.offset_data, size))
            elif _is_sidecar(name, options):
                sidecars[name] = _read(tar, info.offset_data, min(size, MAX_LABEL_BYTES + 1))
    if not rows:
        data.unread[shard] = "labels"
    if all((row.base_name, row.size) in unpacked for row in rows):
        return
    suffix = "." + (options.file_column or "").lower().lstrip(".")
    chosen = [row for row in rows if row.name.lower().endswith(suffix)]
    for row in set(rows).difference(chosen or rows):
        row.left_out = "passed over by --file-column"
    for row in rows:
        if not 0 < row.size <= MAX_IMAGE_BYTES:
            row.left_out = f"unreadable: {'over 256 MiB' if row.size else 'empty, or a link'}"
    sheet, unmatched = _pair(shard, chosen or rows, sidecars, options)
    if not sheet.rows and split_of_file(shard) != "test":
        cause = f"no image in {shard} has a .cls, .json or .txt file with the same name"
        advice = "Give another suffix with --label-column, or unpack the archive"
        stop(cause, f"{advice}, or pass {flag('ignore', shard)}")
    sheet.missing = [f"{name} in {shard}" for name in unmatched if name.endswith(".cls")]
    data.rows += rows
    data.sheets.append(sheet)


def tar_contents(path: Path, rows: Iterable[Row]) -> Iterator[bytes]:
    with _opened(path) as tar:
        yield from (_read(tar, row.position, row.size) for row in rows)


def disk_sidecars(root: Path, names: Sequence[str], data: Dataset, options: Options) -> list[str]:
    """Add a sheet for the sidecars among these files, and return the files that remain."""
    sidecars = {name: read_start(root / name) for name in names if _is_sidecar(name, options)}
    if len(sidecars) < 2 or options.labels:
        return list(names)
    sheet, unmatched = _pair("", data.kept(), sidecars, options)
    if sheet.columns:
        data.sheets.append(sheet)
    return sorted(set(names).difference(sidecars).union(unmatched))


def read_start(path: Path, size: int = MAX_LABEL_BYTES + 1) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _pair(
    shard: str, rows: Sequence[Row], sidecars: Mapping[str, bytes], options: Options
) -> tuple[Sheet, list[str]]:
    """Match sidecars to images. Return their sheet, and the sidecars that have no image.

    A sidecar and its image share a key, which is the file's name up to any of its dots.
    """
    images = defaultdict(list)
    for row in rows:
        for key in (row.name, *_keys(row.name)):
            images[key].append(row)
    records: dict[Row, dict[str, str]] = defaultdict(dict)
    unmatched = []
    for name, raw in sidecars.items():
        key = next((key for key in _keys(name) if key in images), "")
        if not key or name[len(key) + 1].isdigit():  # a.2.cls does not describe a.1.jpg
            unmatched.append(name)
            continue
        where, suffix = f"{name} in {shard}" if shard else name, name[len(key) + 1 :].lower()
        row, *rivals = sorted(images[key], key=lambda row: len(row.name))
        if rivals:
            endings = [each.name[len(key) + 1 :] for each in (row, *rivals)]
            choices = flags("file-column", endings, " or ")
            choices = choices if shard else flags("ignore", (f"*.{x}" for x in endings), " or ")
            advice = f"Choose with {choices}" if len(set(endings)) > 1 else "Rename one"
            stop(f"{where} could describe {row.name} or {rivals[0].name}", advice)
        try:
            records[row] |= _cells(raw, suffix, where, options.encoding)
        except ValueError as error:
            stop(str(error), "Fix it" + ("" if shard else f", or pass {flag('ignore', name)}"))
    headings = dict.fromkeys(heading for record in records.values() for heading in record)
    columns = {each: [record.get(each, "") for record in records.values()] for each in headings}
    return Sheet(shard or SIDECAR_SHEET, list(records), columns), unmatched


def _cells(raw: bytes, suffix: str, where: str, encoding: str | None) -> dict[str, str]:
    if len(raw) > MAX_LABEL_BYTES:
        raise ValueError(f"{where} is over the limit of 1 MiB for a label")
    content = decode(raw, where, encoding)
    if suffix.endswith("json"):
        return flatten(parse_json(content, where), suffix)
    return {suffix: text(content.strip().splitlines())}


def _keys(name: str) -> list[str]:
    """The keys that a file may have, longest first: a/1.input.jpg gives a/1.input and a/1."""
    dots = [n for n in range(name.rfind("/") + 2, len(name) - 1) if name[n] == "."]
    return [name[:dot] for dot in reversed(dots)]


def _is_sidecar(name: str, options: Options) -> bool:
    columns = (options.label_column, options.split_column, options.group_column)
    suffix = name.rpartition(".")[2].lower()
    return suffix in SIDECARS or suffix in (each.lstrip(".") for each in columns if each)


def _members(tar: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
    while info := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
        parts = [part for part in re.split(r"[/\\]", info.name) if part not in ("", ".", "..")]
        if not info.isdir() and not any(map(is_junk, parts)):
            yield "/".join(parts), info
    # tarfile stops silently at a damaged or missing header. An intact archive ends in zeros.
    assert tar.fileobj
    if not (block := tar.fileobj.read(1 << 20)):
        raise tarfile.ReadError("it is truncated")
    while block:
        if any(block):
            raise tarfile.ReadError("a header is damaged")
        block = tar.fileobj.read(1 << 20)


def _read(tar: tarfile.TarFile, offset: int, size: int) -> bytes:
    assert tar.fileobj
    tar.fileobj.seek(offset)
    return tar.fileobj.read(size)


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as tar:
            yield tar
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).partition(":\n")[0]
        raise ValueError(f"cannot read {path} as a tar archive: {cause}") from error

"""WebDataset's tar shards, in which KEY.jpg has its label in KEY.cls, KEY.json or KEY.txt.

Members are only ever read as bytes. Nothing is extracted under a member's own name.
"""

from __future__ import annotations

import json
import lzma
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .columns import is_label_heading, label_columns, named_column, only
from .flags import Options
from .names import split_suffix
from .samples import Findings, Sample, Source, say
from .splits import split_called, splits_of_files
from image_folder import JUNK

LABEL_SUFFIXES = ("cls", "json", "txt")  # in order of trust: a .txt is often a caption
PROBED_MEMBERS = 10_000
MAX_IMAGE_BYTES = 1 << 28
MAX_LABEL_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    offset: int  # of its bytes, in the decompressed archive
    size: int


class Field(NamedTuple):
    """Where labels are: in the members with this suffix, and for JSON under this key."""

    suffix: str
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.key!r} in .{self.suffix}" if self.key else f".{self.suffix}"


def holds_samples(path: Path) -> bool:
    """Whether an image near the start has a companion. In a plain archive of images, none has."""
    with _opened(path) as tar:
        names = [member.name for member in islice(_members(tar), PROBED_MEMBERS)]
        if len(names) < PROBED_MEMBERS:
            _check_end(tar)
    keys = {_short_key(name) for name in names if _is_image(name)}
    return any(_short_key(name) in keys for name in names if not _is_image(name))


def read_webdataset(
    root: Path, names: Sequence[str], options: Options, findings: Findings
) -> Source:
    def samples() -> Iterator[Sample]:
        field = None  # chosen once, so that a caption never stands in for a missing label
        for name, split in splits_of_files(names).items():
            with _opened(root / name) as tar:
                # Headers first: `tar` itself does not keep a sample's members together.
                images, companions = _list(tar, root / name, options.file_column)
                field = field or _choose_field(tar, companions, options.label_column, root / name)
                labels = _read_labels(tar, companions.get(field.suffix, {}), field, name)
                for key, image in images.items():
                    origin = f"{image.name} in {name}"
                    own_split = split or _split_of_member(image.name, labels.get(key, ""))
                    if not labels.get(key) or (labels[key], own_split) == ("-1", "test"):
                        findings.unlabelled.append(origin)
                    elif not 0 < image.size <= MAX_IMAGE_BYTES:
                        cause = "over the limit of 256 MiB" if image.size else "empty, or a link"
                        findings.unreadable.append(f"{origin}: {cause}")
                    else:
                        yield Sample(origin, image.name, labels[key], own_split, _read(tar, image))
                findings.missing += [f"{key} in {name}" for key in labels if key not in images]

    return Source(samples(), None)


def _list(
    tar: tarfile.TarFile, path: Path, image_suffix: str | None
) -> tuple[dict[str, Member], dict[str, dict[str, Member]]]:
    """The images by key, and the members that go with them by suffix and key."""
    members = list(_members(tar))
    _check_end(tar)
    images, companions = _group(members, _key, path, image_suffix)
    if not companions:
        return _group(members, _short_key, path, image_suffix)
    return images, companions


def _group(
    members: Sequence[Member], key_of: Callable[[str], str], path: Path, image_suffix: str | None
) -> tuple[dict[str, Member], dict[str, dict[str, Member]]]:
    images: dict[str, Member] = {}
    companions: dict[str, dict[str, Member]] = defaultdict(dict)
    for member in members:
        key, suffix = key_of(member.name), member.name.rpartition(".")[2].lower()
        if image_suffix:
            group = images if suffix == image_suffix.lower().lstrip(".") else companions[suffix]
        else:
            group = images if _is_image(member.name) else companions[suffix]
        if key in group:
            twice = group[key].name == member.name
            advice = "keys must differ" if twice else "choose a suffix with --file-column"
            raise ValueError(f"{path} holds {group[key].name!r} and {member.name!r}; {advice}")
        group[key] = member
    return images, {suffix: group for suffix, group in companions.items() if images.keys() & group}


def _members(tar: tarfile.TarFile) -> Iterator[Member]:
    while info := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
        parts = [part for part in re.split(r"[/\\]", info.name) if part not in (".", "..")]
        if not info.isdir() and not any(map(JUNK.fullmatch, parts)):
            plain = info.isfile() and not info.issparse()
            yield Member(info.name, info.offset_data, info.size if plain else 0)


def _check_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a damaged or missing header for the end. At the real end, zeros follow."""
    assert tar.fileobj
    block = tar.fileobj.read(1 << 20)
    if not block:
        raise tarfile.ReadError("it is cut short")
    while block:
        if any(block):
            raise tarfile.ReadError("a header is damaged")
        block = tar.fileobj.read(1 << 20)


def _choose_field(
    tar: tarfile.TarFile, companions: dict[str, dict[str, Member]], wanted: str | None, path: Path
) -> Field:
    records = islice(companions.get("json", {}).values(), 20)
    documents = [_parse_json(_text(tar, member, path), member, path) for member in records]
    keys = sorted({key for each in documents if isinstance(each, dict) for key in each})
    suffixes = [suffix for suffix in LABEL_SUFFIXES if suffix in companions]
    if wanted:
        chosen = named_column(wanted.lstrip("."), [*companions, *keys], "--label-column", path)
        field = Field("json", chosen) if chosen in keys else Field(chosen)
    elif not suffixes:
        raise ValueError(
            f"no image in {path} has a .cls, .json or .txt file of its name. Give another suffix "
            "with --label-column, or unpack the archive if it holds class folders or a CSV"
        )
    elif suffixes[0] != "json" or not keys:
        field = Field(suffixes[0])
    elif "txt" in suffixes and not any(map(is_label_heading, keys)):
        field = Field("txt")
    else:
        field = Field("json", only(label_columns(keys), "labels", "--label-column", path))
    say(f"reading tar shards: labels from {field}")
    return field


def _read_labels(
    tar: tarfile.TarFile, members: dict[str, Member], field: Field, shard: str
) -> dict[str, str]:
    """Label by key."""
    labels = {}
    for key, member in members.items():
        value: object = _text(tar, member, shard)
        if field.suffix == "json":
            value = _parse_json(str(value), member, shard)
        if field.key:
            value = value.get(field.key) if isinstance(value, dict) else None
        if isinstance(value, dict | list):
            raise ValueError(f"{member.name!r} in {shard} must hold one label; see --label-column")
        labels[key] = "" if value is None else str(value).strip()
    return labels


def _text(tar: tarfile.TarFile, member: Member, shard: object) -> str:
    if member.size > MAX_LABEL_BYTES:
        raise ValueError(f"{member.name!r} in {shard} is over the limit of 1 MiB for a label")
    try:
        return _read(tar, member).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{member.name!r} in {shard} is not UTF-8 text") from None


def _parse_json(text: str, member: Member, shard: object) -> object:
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{member.name!r} in {shard} is not JSON: {error}") from None


def _read(tar: tarfile.TarFile, member: Member) -> bytes:
    assert tar.fileobj
    tar.fileobj.seek(member.offset)
    return tar.fileobj.read(member.size)


def _split_of_member(name: str, label: str) -> str:
    """One shard may hold train/ and val/. A class of vehicles may be called train too."""
    folder = name.removeprefix("./").partition("/")[0]
    return "train" if folder == label else split_called(folder) or "train"


def _key(name: str) -> str:
    return name.rpartition(".")[0] or name


def _short_key(name: str) -> str:
    """Up to the first dot of the base name, which pairs 0001.input.jpg with 0001.cls."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _is_image(name: str) -> bool:
    return bool(split_suffix(name)[1])


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as tar:
            yield tar
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).partition(":\n")[0]
        raise ValueError(f"cannot read {path} as a tar archive: {cause}") from error

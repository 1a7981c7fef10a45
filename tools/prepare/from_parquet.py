"""Hugging Face's parquet files: a column of encoded images and a column of labels."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .columns import is_label_heading, named_column, only
from .flags import Options
from .samples import Findings, Sample, Source, say, some
from .splits import split_called, splits_of_files

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise ValueError("parquet files need `pip install pyarrow`, or the extra [parquet]") from None

BATCH_ROWS = 16


class Columns(NamedTuple):
    image: str
    label: str
    class_names: list[str] | None
    split: str | None


def holds_images(path: Path) -> bool:
    with _opened(path) as file:
        return any(_is_image(field.type) for field in file.schema_arrow)


def read_parquet(root: Path, names: Sequence[str], options: Options, findings: Findings) -> Source:
    folders = {Path(name).parent for name in names}
    configurations = {each.parent if split_called(each.name) else each for each in folders}
    if len(configurations) > 1:
        raise ValueError(
            f"{root} holds parquet files in each of {some(sorted(configurations))}; name one as SRC"
        )
    splits = splits_of_files(names)
    columns = _choose_columns(root / next(iter(splits)), options)
    say(f"reading parquet: images from {columns.image!r}, labels from {columns.label!r}")

    def samples() -> Iterator[Sample]:
        for name, split in splits.items():
            yield from _samples(root, name, split or "train", columns, findings)

    return Source(samples(), sum(pq.read_metadata(root / name).num_rows for name in splits))


def _choose_columns(path: Path, options: Options) -> Columns:
    with _opened(path) as file:
        schema = file.schema_arrow
        class_names = _class_names(schema)
    images = [field.name for field in schema if _is_image(field.type)]
    if options.file_column:
        image = named_column(options.file_column, images, "--file-column", path)
    else:
        image = only(images, "images", "--file-column", path)

    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    others = [name for name in flat if name not in images]
    split = next((name for name in others if name.casefold() == "split"), None)
    if options.split_column:
        split = named_column(options.split_column, others, "--split-column", path)
    if options.label_column:
        label = named_column(options.label_column, others, "--label-column", path)
    else:
        headed = list(filter(is_label_heading, others))
        likely = headed or [name for name in others if name != split]
        named = [name for name in likely if name in class_names]
        label = only(named or likely, "labels", "--label-column", path)
    return Columns(image, label, class_names.get(label), split)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each ClassLabel column. ImageNet has two cranes, which must stay apart."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    columns = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("names"):
            uses: Counter[str] = Counter(feature["names"])
            columns[column] = [
                str(name) if uses[name] == 1 and name != "" else f"{name} ({number})".lstrip()
                for number, name in enumerate(feature["names"])
            ]
    return columns


def _samples(
    root: Path, name: str, split: str, columns: Columns, findings: Findings
) -> Iterator[Sample]:
    with _opened(root / name) as file:
        class_names = _class_names(file.schema_arrow).get(columns.label, columns.class_names)
        wanted = [columns.image, columns.label]  # pyarrow passes over one that the file lacks
        if columns.split and split == "train":  # another name of the file has settled it
            wanted.append(columns.split)
        batches = file.iter_batches(BATCH_ROWS, columns=wanted, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            origin = f"{name} row {number}"
            own_split = split_called(str(row.get(columns.split))) or split
            value = row.get(columns.label)
            hidden = value == -1 and (class_names or own_split == "test")  # Hugging Face's way
            label = "" if hidden else _label(value, class_names, origin)
            cell = row.get(columns.image)
            image = cell if isinstance(cell, dict) else {"bytes": cell}
            if not label:
                findings.unlabelled.append(origin)
            elif not image["bytes"]:
                findings.unreadable.append(f"{origin}: it holds no image bytes")
            else:
                yield Sample(origin, image.get("path") or "", label, own_split, image["bytes"])


def _label(value: Any, class_names: Sequence[str] | None, origin: str) -> str:
    """The class's name, or "" for no label."""
    if value is None or value != value:  # the last is NaN
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not (class_names and isinstance(value, int)):
        return str(value).strip()
    if not 0 <= value < len(class_names):
        raise ValueError(f"{origin} has label {value}, but there are {len(class_names)} classes")
    return class_names[value]


def _is_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and _is_image(field.type) for field in kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Without a buffer, pyarrow reads a whole row group at once, which may be gigabytes.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot read {path} as parquet: {cause}") from error

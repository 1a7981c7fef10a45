"""Parquet files: Hugging Face's, with a column of encoded images, or plain tables."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vision_recipes.images import fold

from .dataset import Dataset, Row, Sheet
from .flags import Options
from .messages import flags, listed, stop
from .names import split_in, text

# The type of a column of encoded images, as pyarrow spells it.
IMAGE_TYPE = re.compile(r"(struct<(.*, )?bytes: )?(large_)?binary.*")


def image_columns(path: Path) -> list[str]:
    with _opened(path) as file:
        return [field.name for field in file.schema_arrow if IMAGE_TYPE.match(str(field.type))]


def read_columns(path: Path) -> dict[str, list[Any]]:
    """Read every column except the images. A struct's fields become columns such as meta.label."""
    with _opened(path) as file:
        names = [field.name for field in file.schema_arrow if not IMAGE_TYPE.match(str(field.type))]
        return file.read(names).flatten().to_pydict()


def read_parquet(root: Path, shards: Sequence[str], data: Dataset, options: Options) -> None:
    """Add a row for each image in these shards, and a sheet for each shard's other columns."""
    folders = {Path(shard).parent for shard in shards}
    subsets = sorted({each.parent if split_in(each.name)[0] else each for each in folders})
    if len(subsets) > 1:
        stop(f"{root} has parquet files in each of {listed(subsets)}", "Pass one of them as SRC")
    class_names: dict[str, list[str]] = {}  # carried over to files that have no class names
    for shard in shards:
        columns = read_columns(root / shard)
        with _opened(root / shard) as file:
            class_names |= _class_names(file.schema_arrow)
            rows = [Row("", shard, number) for number in range(file.metadata.num_rows)]
            paths = file.read([f"{_image_column(root / shard, options)}.path"]).flatten()
        for row, path in zip(rows, paths[0].to_pylist() if paths.num_columns else ()):
            row.name = text(path).replace("\\", "/")
        marked = [heading for heading in class_names if heading in columns]
        for heading in marked:
            columns[heading] = [_name(x, class_names[heading], shard) for x in columns[heading]]
        cells = {heading: list(map(text, values)) for heading, values in columns.items()}
        data.rows += rows
        data.sheets.append(Sheet(shard, rows, cells, marked=marked))


def parquet_contents(path: Path, rows: Sequence[Row], options: Options) -> Iterator[bytes]:
    """Yield the encoded image of each row, reading only a few at a time."""
    column, wanted = _image_column(path, options), {row.position for row in rows}
    with _opened(path) as file:
        batches = file.iter_batches(16, columns=[column], use_threads=False)
        for number, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            if number in wanted:
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _image_column(path: Path, options: Options) -> str:
    columns = image_columns(path)
    wanted = [each for each in columns if fold(each) == fold(options.file_column or each)]
    if len(wanted) != 1:
        choices = flags("file-column", columns, " or ")
        stop(f"{path} has images in {listed(columns)}", f"Choose with {choices}")
    return wanted[0]


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The class names of each Hugging Face ClassLabel column.

    A repeated name gets its index appended: ImageNet has two different classes called "crane".
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    columns = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("names"):
            uses: Counter[str] = Counter(feature["names"])
            columns[column] = [
                str(name) if uses[name] == 1 and name != "" else f"{name} ({number})".lstrip()
                for number, name in enumerate(feature["names"])
            ]
    return columns


def _name(value: Any, names: Sequence[str], shard: str) -> Any:
    if not isinstance(value, int):
        return value
    if not -1 <= value < len(names):
        raise ValueError(f"{shard} has the label {value}, but there are {len(names)} classes")
    return None if value == -1 else names[value]  # -1 hides a test set's labels


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ValueError(f"{path} needs `pip install pyarrow`, or the extra [parquet]") from None
    try:
        # Without a buffer, pyarrow reads a whole row group at once, which may be gigabytes.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot read {path} as parquet: {cause}") from error

"""Time and peak memory of `vision-recipes prepare`, on small synthetic JPEGs in each layout.

python -m benchmarks.prepare [--counts 10000 100000]
"""

from __future__ import annotations

import argparse
import io
import resource
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from .runner import machine, row, run, table

CLASSES = 100
SHARD = 5000  # images


def images(count: int) -> Iterator[tuple[str, int, bytes]]:
    """Key, label and JPEG: 64 x 48 pixels of noise, made distinct by the bytes after its end."""
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).save(file, "JPEG")
    for number in range(count):
        yield f"{number:07}", number % CLASSES, file.getvalue() + b"%d" % number


def shards(count: int) -> Iterator[list[tuple[str, int, bytes]]]:
    stream = images(count)
    while shard := list(islice(stream, SHARD)):
        yield shard


def write_folders(root: Path, count: int) -> None:
    for key, label, content in images(count):
        (root / str(label)).mkdir(exist_ok=True)
        (root / str(label) / f"{key}.jpg").write_bytes(content)


def write_csv(root: Path, count: int) -> None:
    with (root / "labels.csv").open("w") as labels:
        print("id,label", file=labels)
        for key, label, content in images(count):
            print(key, label, sep=",", file=labels)
            (root / f"{key}.jpg").write_bytes(content)


def write_reused_names(root: Path, count: int) -> None:
    """Every class folder uses the same file names, so a name in the CSV matches 100 files."""
    with (root / "labels.csv").open("w") as labels:
        print("file,label", file=labels)
        for key, label, content in images(count):
            name = f"{int(key) // CLASSES}.jpg"
            print(name, label, sep=",", file=labels)
            (root / str(label)).mkdir(exist_ok=True)
            (root / str(label) / name).write_bytes(content)


def write_parquet(root: Path, count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, shard in enumerate(shards(count)):
        rows = [
            {"image": {"bytes": content, "path": f"{key}.jpg"}, "label": label}
            for key, label, content in shard
        ]
        pq.write_table(pa.Table.from_pylist(rows), root / f"train-{number:05}.parquet")


def write_webdataset(root: Path, count: int) -> None:
    for number, shard in enumerate(shards(count)):
        with tarfile.open(root / f"train-{number:05}.tar", "w") as tar:
            for key, label, content in shard:
                for name, raw in ((f"{key}.jpg", content), (f"{key}.cls", b"%d" % label)):
                    header = tarfile.TarInfo(name)
                    header.size = len(raw)
                    tar.addfile(header, io.BytesIO(raw))


WRITERS = {
    "class folders": write_folders,
    "CSV": write_csv,
    "CSV, with names that recur": write_reused_names,
    "parquet": write_parquet,
    "tar shards": write_webdataset,
}


def measure(case: str, count: int) -> tuple[float, float, float]:
    """Seconds of wall time and of CPU time, and the peak resident memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        source, destination = Path(folder, "source"), Path(folder, "prepared")
        source.mkdir()
        WRITERS[case](source, count)
        before = children_cpu_seconds()
        measured = run("-m", "vision_recipes.cli", "prepare", source, destination)
        cpu = children_cpu_seconds() - before
        written = sum(1 for _ in destination.glob("*/*/*.jpg"))
    if written != count:
        raise SystemExit(f"{case}: {written:,} of {count:,} images were written")
    return measured["wall"], cpu, measured["peak_gb"]


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--counts", type=int, nargs="+", default=[10_000, 100_000], help="numbers of images"
    )
    args = parser.parse_args(argv)
    print(machine())
    table("SRC", "Images", "Wall time (s)", "CPU time (s)", "Peak memory (GB)")
    for case in WRITERS:
        for count in args.counts:
            wall, cpu, peak = measure(case, count)
            row(case, f"{count:,}", f"{wall:.1f}", f"{cpu:.1f}", f"{peak:.2f}")


if __name__ == "__main__":
    main()

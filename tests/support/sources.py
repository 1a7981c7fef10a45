"""Tiny data sets in the layouts that `vision-recipes prepare` reads, and a view of its output."""

import csv
import io
import tarfile
from pathlib import Path

from PIL import Image

from vision_recipes.cli import main

from support import load_script, words


def image(number, kind="PNG", size=(8, 6)):
    """An encoded image whose bytes differ for each number."""
    file = io.BytesIO()
    colour = (number % 256, number // 256, 99)
    Image.new("RGB", size, colour).save(file, kind, comment=str(number))
    return file.getvalue()


def write(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(root)


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as tar:
        for name, content in members.items():
            raw = content if isinstance(content, bytes) else content.encode()
            header = tarfile.TarInfo(name)
            header.size = len(raw)
            tar.addfile(header, io.BytesIO(raw))


def prepare(*flags, source="src", destination="out"):
    main(words("prepare", source, destination, *flags))


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def files(root):
    found = (path for path in Path(root).rglob("*") if path.is_file())
    named = {path.relative_to(root).as_posix(): path for path in found}
    return {name: path.read_bytes() for name, path in named.items() if name != "manifest.csv"}


def manifest(root="out"):
    """Its rows, by their source."""
    with Path(root, "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["source"]: row for row in csv.DictReader(file)}


def as_the_examples_see(root):
    """(split, class) by each image's bytes."""
    images = load_script("imagenet_elastic/images.py")
    train, val = images.list_for_training(Path(root), 0.2, lambda _note: None)
    return {
        path.read_bytes(): (name, train.classes[label])
        for name, split in (("train", train), ("val", val))
        for path, label in zip(split.paths(), images.ImageFiles(split, None).targets)
    }


def places(root="out"):
    """(split, class) by each image's bytes. Fails if one was written twice."""
    written = files(root)
    assert len(set(written.values())) == len(written)
    return {content: tuple(name.split("/")[:-1]) for name, content in written.items()}


def labels(root="out"):
    return {content: label for content, (_, label) in places(root).items()}

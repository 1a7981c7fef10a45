"""Tiny data sets in the layouts that `vision-recipes prepare` reads, and a view of its output."""

import io
import tarfile
from pathlib import Path

from PIL import Image

from tools.cli import main

from support import words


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
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in found}


def places(root="out"):
    """(split, class) by each image's bytes. Fails if one was written twice."""
    written = files(root)
    assert len(set(written.values())) == len(written)
    return {content: tuple(name.split("/")[:-1]) for name, content in written.items()}


def labels(root="out"):
    return {content: label for content, (_, label) in places(root).items()}

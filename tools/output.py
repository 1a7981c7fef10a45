"""Write a command's output file whole, or not at all."""

from __future__ import annotations

from pathlib import Path

from .isolation import example_module

atomic_write = example_module("common", "locking").atomic_write


def write_whole(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)

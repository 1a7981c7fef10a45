"""Write a command's output files atomically, without overwriting a user's own files."""

from __future__ import annotations

from pathlib import Path

from .examples import example_module

locking = example_module("common", "locking")
atomic_write, run_folder = locking.atomic_write, locking.run_folder
BLANK_CHECKSUM, with_checksum = locking.BLANK_CHECKSUM, locking.with_checksum
matches_checksum = locking.matches_checksum


def write_whole(path: Path, content: bytes) -> None:
    """Write atomically: `path` has either its old content or all of the new, never a part."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)


def write_signed(path: Path, content: bytes, command: str) -> None:
    """Write a page or a figure, and append a line with the command's name and a checksum.

    That line lets `check_replaceable` recognise an unedited output later. It is a comment in HTML
    and SVG, and readers of PNG and PDF stop before it.
    """
    check_replaceable(path, command)
    signature = f"\n<!-- {command}, {BLANK_CHECKSUM} -->\n".encode()
    write_whole(path, with_checksum(content + signature))


def check_replaceable(path: Path, command: str) -> None:
    """Raise unless `path` is absent, empty, or an unedited output of `command`."""
    content = path.read_bytes() if path.is_file() else b""
    is_own = f"\n<!-- {command}, ".encode() in content[-200:]
    if content and not (is_own and matches_checksum(content)):
        raise FileExistsError(
            f"{path} exists, and is not an unedited output of `{command}`; "
            "choose another --output, or delete the file if you no longer need it"
        )

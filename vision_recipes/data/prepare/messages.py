"""Helpers for notes and error messages. Suggested flags are quoted for pasting into a shell."""

import os
import shlex
import sys
from collections.abc import Iterable
from typing import NoReturn

from vision_recipes import images
from vision_recipes.text import printable


def stop(cause: str, advice: str) -> NoReturn:
    raise ValueError(f"{printable(cause)}.\n{printable(advice)}")


def flag(name: str, value: str) -> str:
    """Format `--name value` so that a shell passes the value on unchanged."""
    quoted = shlex.quote(value)
    if printable(value) != value:  # such as a file's name that is not UTF-8
        quoted = "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(value)) + "'"
    return f"--{name}={quoted}" if value.startswith("-") else f"--{name} {quoted}"


def flags(name: str, values: Iterable[str], between: str = " ") -> str:
    return between.join(flag(name, value) for value in dict.fromkeys(values))


def listed(names: Iterable[object]) -> str:
    """A list without repeats that is short enough for a message."""
    return images.some(list(dict.fromkeys(str(name)[:300] for name in names))) or "nothing"


def say(message: str) -> None:
    try:
        print(printable(message), flush=True)
    except BrokenPipeError:  # as after `| head`: discard further output, but finish the work
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

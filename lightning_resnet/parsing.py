"""What the command lines of train.py and train_ipu.py share: types, --config and short errors.

It runs on Python 3.8, as train_ipu.py must.
"""

from __future__ import annotations

import argparse
import difflib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import yaml

from common.locking import OUT_OF_MEMORY

from images import DataError

PRESETS = Path(__file__).with_name("presets.yaml")
# Words that PyTorch's errors contain when another process of the job has gone
LOST_PEER = re.compile("gloo|nccl|pair closure", re.IGNORECASE)


def config_arguments(parser: argparse.ArgumentParser, name: str) -> list[str]:
    """Turn a preset or a YAML file into command-line arguments, so that the parser checks them."""
    presets = read_yaml(PRESETS)
    if name not in presets and not path(name).is_file():
        raise UsageError(
            f"--config {name}: there is no file and no preset of that name; "
            f"the presets are {', '.join(presets)}"
        )
    actions, words = parser._option_string_actions, []  # argparse has no public list of its flags
    for key, value in (presets.get(name) or read_yaml(path(name))).items():
        flag = as_flag(key)
        if flag not in actions or flag == "--config":
            (nearest,) = difflib.get_close_matches(flag, actions, n=1, cutoff=0)
            raise UsageError(f"{name} sets {key}, which is not a flag; the nearest is {nearest}")
        if actions[flag].nargs != 0:
            words += [flag, *map(str, value)] if isinstance(value, list) else [f"{flag}={value}"]
        elif str(value).lower() in ("true", "yes", "on"):
            words.append(flag)
        elif str(value).lower() not in ("false", "no", "off"):
            raise UsageError(f"{name} must set {key} to true or false, not {value}")
        elif as_flag(f"no-{key}") in actions:
            words.append(as_flag(f"no-{key}"))
    return words


def read_yaml(file: Path) -> dict[str, Any]:
    """Read every value as text, for argparse to convert. YAML would not take 1e-4 for a number."""
    try:
        entries = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not YAML: {' '.join(str(error).split())}") from error
    if not isinstance(entries, dict):
        raise UsageError(f"{file} must contain lines of `flag: value`")
    lines: Any = yaml.compose(file.read_bytes())  # unlike `entries`, this keeps repeated keys
    if len({*map(as_flag, entries)}) < len(lines.value):
        raise UsageError(f"{file} sets a flag twice")
    return entries


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        default = action.default
        has_default = default is not False and default not in (None, [], argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if has_default else action.help


# The types of the flags. Each converts the text of the command line, or refuses it.


def amount(text: str) -> float:
    return float(text) if 0 <= float(text) < 1e30 else refuse("must be a number, 0 or more")


def positive(text: str) -> float:
    return amount(text) or refuse("must be above 0")


def fraction(text: str) -> float:
    return float(text) if 0 <= float(text) <= 1 else refuse("must be from 0 to 1")


def whole(text: str) -> int:
    return int(text) if int(text) >= 0 else refuse("must not be negative")


def count(text: str) -> int:
    return int(text) if int(text) >= 1 else refuse("must be 1 or more")


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell does not expand the ~ in --data=~/photos


def refuse(reason: str) -> NoReturn:
    raise argparse.ArgumentTypeError(reason)


class UsageError(ValueError):
    """A user's mistake. It ends the program with its message, and without a traceback."""


@contextmanager
def short_errors() -> Iterator[None]:
    """If the user can fix an error, print it and exit with status 2. A bug keeps its traceback."""
    try:
        yield
        return
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as ended:  # Lightning turns Ctrl-C into status 1
        sys.exit(130 if isinstance(ended.__context__, KeyboardInterrupt) else ended.code)
    except (UsageError, DataError, OSError, ModuleNotFoundError) as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
            message = "out of memory; lower --batch-size or --image-size"
        elif LOST_PEER.search(str(error)):
            message = f"this process lost a peer: {' '.join(str(error).split())}"
        else:
            raise
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)

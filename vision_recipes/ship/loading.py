"""`vision_recipes.load`: a checkpoint in PyTorch, or an export in onnxruntime."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from .exports import read_export
from .model import Model
from .runs import find_checkpoint, find_example


def load(run: Path, device: str, code: Path | None, flags: dict[str, Any]) -> Model:
    path = find_checkpoint(run)
    if path.suffix == ".onnx":
        if flags or code or device not in ("auto", "cpu"):
            raise ValueError(
                f"{path} always runs on the CPU as it was exported; pass no device, code or flags"
            )
        return read_export(path).as_model()

    from .checkpoints import Scripts  # imported late, since it needs PyTorch

    scripts = Scripts(find_example(path), code)
    if unknown := flags.keys() - scripts.input_flags:
        known = ", ".join(scripts.input_flags) or "no flags"
        raise ValueError(f"{scripts.example} takes no {min(unknown)} here; it takes {known}")
    parser = RaisingParser()
    scripts.add_flags(parser)
    return scripts.load(path, parser.parse_args(as_argv(parser, {"device": device, **flags})))


class RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def as_argv(parser: argparse.ArgumentParser, values: dict[str, Any]) -> list[str]:
    """Turn the values into a command line, so that the parser checks them. None is skipped."""
    actions = {action.dest: action for action in parser._actions}  # there is no public list
    words = []
    for name, value in values.items():
        if value is None:
            continue
        flag = actions[name].option_strings[0]
        if actions[name].nargs == 0:  # an on/off flag
            words.append(flag if value else flag.replace("--", "--no-", 1))
        elif isinstance(value, list | tuple | np.ndarray):
            words += [flag, *map(str, value)]
        else:
            words.append(f"{flag}={value}")
    return words

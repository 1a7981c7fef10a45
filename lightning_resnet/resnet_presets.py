"""Turn a preset, or the user's own YAML file, into the flags that it stands for."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

PRESETS = Path(__file__).with_name("presets.yaml")
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def preset_flags(name: str, parser: argparse.ArgumentParser) -> list[str]:
    presets = _entries(_compose(PRESETS), "presets.yaml")
    if name in presets:
        entries = _entries(presets[name], name)
    elif Path(name).is_file():
        entries = _entries(_compose(Path(name)), name)
    else:
        raise ValueError(
            f"--config {name} is no file and no preset; those are {', '.join(presets)}"
        )
    actions = {flag[2:]: action for flag, action in parser._option_string_actions.items()}
    keys = [key for key in actions if key not in ("config", "help", "")]
    flags = []
    for key, node in entries.items():
        if key not in keys:
            raise ValueError(f"{name}: unknown key {key}; the nearest is {_nearest(key, keys)}")
        try:
            flags += _as_flags(key, node, actions[key])
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise ValueError(f"{name}, line {node.start_mark.line + 1}: {key}: {error}") from error
    return flags


def _compose(path: Path) -> Any:
    """Values stay text, for the flags to parse. YAML's own guess is that 1e-4 is no number."""
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from error


def _entries(node: Any, name: str) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"{name} must hold lines of `flag: value`")
    entries = {}
    for key_node, value in node.value:
        key = str(key_node.value).replace("_", "-")
        if key in entries:
            raise ValueError(f"{name} sets {key} twice")
        entries[key] = value
    return entries


def _as_flags(key: str, node: Any, action: Any) -> list[str]:
    several = isinstance(node, yaml.SequenceNode) and action.nargs == "+"
    items = node.value if several else [node]
    if not all(isinstance(item, yaml.ScalarNode) and item.value for item in items):
        raise ValueError("needs a single value")
    texts = [item.value for item in items]
    if action.nargs == 0:
        if texts[0].lower() not in SWITCHES:
            raise ValueError(f"must be true or false, not {texts[0]}")
        return [f"--{key}"] * SWITCHES[texts[0].lower()]
    for text in texts:
        try:
            value = action.type(text)
        except ValueError:
            raise ValueError(f"{text} is not the kind of number that it takes") from None
        if action.choices and value not in action.choices:
            raise ValueError(
                f"{text} is no choice; the nearest is {_nearest(text, action.choices)}"
            )
    return [f"--{key}", *texts] if texts else []


def _nearest(word: str, words: Iterable[Any]) -> str:
    return difflib.get_close_matches(word.lower(), list(map(str, words)), n=1, cutoff=0)[0]

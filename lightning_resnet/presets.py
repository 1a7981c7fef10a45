"""What a command asks for: its typed flags, over those of a preset or of your own YAML file."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

import plumbing
from flags import KINDS_OF_DATA, Config
from plumbing import UsageError

PRESETS = Path(__file__).with_name("presets.yaml")
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Request(NamedTuple):
    typed: dict[str, Any]  # on the command line
    preset: dict[str, Any]  # in --config

    def flags(self, earlier_preset: dict[str, Any] | None = None) -> dict[str, Any]:
        """Both together. Naming a run's `earlier_preset` again must not undo what overrode it."""
        earlier = (earlier_preset or {}).items()
        preset = {key: value for key, value in self.preset.items() if (key, value) not in earlier}
        if "gradient_accumulation" in self.typed:  # the two are ways of saying the same
            preset.pop("global_batch_size", None)
        flags = {**preset, **self.typed}
        if "imagenet_data_path" in flags:
            flags.setdefault("data", "imagenet")
        return flags


def parse(description: str | None, argv: Sequence[str] | None) -> Request:
    typed = plumbing.typed_flags(Config, description, argv)
    preset = read_preset(typed["config"]) if "config" in typed else {}
    request = Request(_with_folder(typed), _with_folder(preset))
    if request.flags().get("evaluate") and request.flags().get("resume"):
        raise UsageError("--evaluate and --resume exclude each other")
    return request


def _with_folder(values: dict[str, Any]) -> dict[str, Any]:
    """--data DIR is short for --data imagenet --imagenet-data-path DIR."""
    if values.get("data", "cifar10") in KINDS_OF_DATA:
        return values
    folder = Path(values["data"])
    if not folder.expanduser().exists():
        raise UsageError(f"--data {folder} is no folder, and none of {', '.join(KINDS_OF_DATA)}")
    if values.get("imagenet_data_path", folder) != folder:
        raise UsageError("--data and --imagenet-data-path name two folders; leave one out")
    return {**values, "data": "imagenet", "imagenet_data_path": folder}


def read_preset(name: str) -> dict[str, Any]:
    presets = _entries(_compose(PRESETS), "presets.yaml")
    if name not in presets and not Path(name).is_file():
        raise UsageError(f"--config {name} is no file, and no preset: {', '.join(presets)}")
    entries = _entries(presets[name] if name in presets else _compose(Path(name)), name)
    parser, values = _Parser(allow_abbrev=False), {}
    plumbing.add_flags(parser, Config)
    for key, node in entries.items():
        try:
            values.update(plumbing.typed_values(parser.parse_args(_as_words(key, node))))
        except UsageError as error:
            raise UsageError(f"{name}, line {node.start_mark.line + 1}: {key}: {error}") from None
    return values


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message.split(": ", 1)[-1])


def _compose(path: Path) -> Any:
    """Values stay text, for the flags to parse. YAML's own guess is that 1e-4 is no number."""
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {' '.join(str(error).split())}") from error


def _entries(node: Any, name: str) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{name} must hold lines of `flag: value`")
    entries = {}
    for key_node, value in node.value:
        key = str(key_node.value).replace("_", "-")
        if key in entries:
            raise UsageError(f"{name} sets {key} twice")
        entries[key] = value
    return entries


def _as_words(key: str, node: Any) -> list[str]:
    """One line of the file, as it would be typed."""
    annotations = _annotations()
    if key not in annotations:
        (nearest,) = difflib.get_close_matches(key.lower(), annotations, n=1, cutoff=0)
        raise UsageError(f"there is no such flag; the nearest is {nearest}")
    is_list = isinstance(node, yaml.SequenceNode) and "tuple" in annotations[key]
    items = node.value if is_list else [node]
    if not all(isinstance(item, yaml.ScalarNode) and item.value for item in items):
        raise UsageError("needs a single value")
    texts = [item.value for item in items]
    if "bool" not in annotations[key]:
        return [f"--{key}", *texts] if texts else []
    if texts[0].lower() not in SWITCHES:
        raise UsageError(f"must be true or false, not {texts[0]}")
    if SWITCHES[texts[0].lower()]:
        return [f"--{key}"]
    return [] if key.startswith("no-") else [f"--no-{key}"]


def _annotations() -> dict[str, str]:
    """The type of each key that a file may hold."""
    annotations = {}
    for field in dataclasses.fields(Config):
        if "help" in field.metadata and field.name != "config":
            name = field.name.replace("_", "-")
            keys = [name, *(alias.lstrip("-") for alias in field.metadata["aliases"])]
            if "bool" in str(field.type):
                keys.append(f"no-{name}")
            annotations.update(dict.fromkeys(keys, str(field.type)))
    return annotations

"""Call trained models and the examples from Python. Importing this imports no library."""

from __future__ import annotations

from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .tools.models import Model


def load(run: str | PathLike[str], device: str = "auto", **flags: Any) -> Model:
    """The model of a run folder, a checkpoint or an exported .onnx file.

    `flags` are those that the example's predict.py shares with its train.py, with underscores:
    `image_size=160`. A mistake raises ValueError or OSError.
    """
    from .tools.models import load

    return load(run, device, **flags)


def example(name: str) -> ModuleType:
    """An example's train.py as a module, or with "EXAMPLE/SCRIPT" another of its files.

    It is imported apart from the other examples and from the program's own modules.
    """
    from .tools.door import import_script

    return import_script(name)

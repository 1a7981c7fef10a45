"""Call trained models and the examples from Python. Importing this imports no library."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ship.model import Model


def load(
    run: str | PathLike[str],
    device: str = "auto",
    code: str | PathLike[str] | None = None,
    **flags: Any,
) -> Model:
    """The model of a run folder, a checkpoint or an exported .onnx file.

    `code` is the folder of the edited copy that made the run, if one did. `flags` overrule the
    run's preprocessing, with underscores in their names: `image_size=160`.
    A file that cannot be opened raises OSError, and any other mistake ValueError.
    """
    from .ship.loading import load

    return load(Path(run), device, Path(code) if code else None, flags)


def example(name: str) -> ModuleType:
    """An example's train.py as a module, or with "EXAMPLE/SCRIPT" another of its files.

    It is imported apart from the other examples and from the program's own modules.
    """
    from .examples import import_script

    return import_script(name)

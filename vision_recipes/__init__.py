"""Use trained models and the examples from Python. PyTorch is imported only when needed."""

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
    """Load the model of a run folder, a checkpoint or an exported .onnx file.

    If the run was trained with an edited copy of an example, pass that copy's folder as `code`.
    `flags` override the run's preprocessing, with underscores in their names: `image_size=160`. A
    file that cannot be opened raises OSError, and any other mistake raises ValueError.
    """
    from .ship.loading import load

    return load(Path(run), device, Path(code) if code else None, flags)


def example(name: str) -> ModuleType:
    """Import an example's train.py as a module, or with "EXAMPLE/SCRIPT" another of its files.

    Its modules do not clash with other examples' modules, or with your own, of the same names.
    """
    from .examples import import_script

    return import_script(name)

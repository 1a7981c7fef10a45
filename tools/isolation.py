"""Import the examples' files side by side, in a program that may have its own `model.py`.

An example's files import each other by plain names, such as `flags`, which all five share. Here
they become submodules of this module, as in `isolation.dino_linear.flags`, and their own `import`
statements are pointed there. Nothing is left under a plain name in `sys.modules`, or on `sys.path`.
A spawned process finds the same modules by the same names, so pickling works.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
__path__ = [str(ROOT)]  # makes this module a package, whose content is the project's folders


def example_module(folder: str, name: str) -> ModuleType:
    """The module `name` of an example, or of `common`."""
    return import_module(f"{__name__}.{folder}.{name}")


def import_from(
    folder: str,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """What an `import` statement calls in the files of `folder`, in place of `__import__`."""
    top = name.partition(".")[0]
    if level == 0 and (top == "common" or (ROOT / folder / f"{top}.py").is_file()):
        package = __name__ if top == "common" else f"{__name__}.{folder}"
        module = builtins.__import__(f"{package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{package}.{top}"]
    return builtins.__import__(name, globals, locals, fromlist, level)


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        folder = self.name.removeprefix(f"{__name__}.").partition(".")[0]
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(import_from, folder)}
        before = sys.path.copy()
        try:
            super().exec_module(module)
        finally:  # a script puts its folders first, where they would hide the program's modules
            known = {*before, str(ROOT), str(ROOT / folder)}
            sys.path[:] = before + [place for place in sys.path if place not in known]


class Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder())

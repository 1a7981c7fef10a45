"""Find, run or import an example's script. All use of the examples goes through this module.

An example's files import each other by plain names, such as `flags`. All five examples use the same
names, and the calling program may use them too. So each folder is imported as a package below this
module, as in `examples.dino_linear.flags`, and its files' `import` statements are redirected there.
Nothing is left on `sys.path`. A spawned process finds the same modules by those names, so pickling
works.
"""

from __future__ import annotations

import builtins
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the examples inside the package. In a checkout they are next to it.
ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
EXAMPLES = {
    "cifar_resnet": "a small ResNet on CIFAR-10, fast and data-parallel",
    "imagenet_elastic": "train on any image folder; machines may join or leave",
    "lightning_resnet": "a modern ResNet recipe in Lightning",
    "dino_linear": "a linear probe and k-NN on frozen DINO features",
    "caffe2_port": "Caffe2's ImageNet trainer, with its databases and checkpoints",
}
IMPORT_NAMES = {
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "protobuf": "google.protobuf",
    "pytorch-lightning": "pytorch_lightning",
    "pyyaml": "yaml",
}

# Finding and running


def requirements(example: str) -> dict[str, str]:
    """For each package in an example's requirements.txt, the name by which it is imported."""
    names = re.findall(r"^[\w-]+", (ROOT / example / "requirements.txt").read_text(), re.M)
    return {name: IMPORT_NAMES.get(name, name) for name in names}


def missing(example: str) -> list[str]:
    def found(module: str) -> bool:
        return bool(find_spec(module.partition(".")[0]) and find_spec(module))

    return [name for name, module in requirements(example).items() if not found(module)]


def find_script(name: str, code: Path | None = None) -> Path:
    """The path of EXAMPLE's train.py or of EXAMPLE/SCRIPT. Raises if a requirement is missing.

    If `code` is the folder of a copy of that example, the script is taken from there.
    """
    example, _, script = name.partition("/")
    if example not in EXAMPLES:
        raise ValueError(f"there is no example {example}; choose from {', '.join(EXAMPLES)}")
    folder = code.expanduser().resolve() if code else ROOT / example
    path = (folder / (script or "train")).with_suffix(".py")
    if not path.is_file():
        advice = f"; name the copy of {example} that made the run" if code else ""
        raise FileNotFoundError(f"{code or example} has no script {path.name}{advice}")
    if not code and (absent := missing(example)):
        raise ValueError(
            f"{example} needs {', '.join(absent)}.\n"
            f"Install its extra, [{example.replace('_', '-')}], or: "
            f"pip install -r {folder / 'requirements.txt'}"
        )
    return path


def run(name: str, flags: list[str]) -> None:
    """Replace this process with the script, so that it behaves as if it were started directly."""
    command = [sys.executable, str(find_script(name)), *flags]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    # On Windows, execv would start the script and return to the prompt at once.
    with subprocess.Popen(command) as script:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the script receives Ctrl-C itself
        raise SystemExit(script.wait())


# Importing


def import_script(name: str, code: Path | None = None) -> ModuleType:
    """Import the file that `find_script` finds."""
    path = find_script(name, code)
    return example_module(path.parent, path.stem)


def example_module(folder: str | Path, name: str) -> ModuleType:
    """The module `name` of an example, of `common`, or of the folder at an absolute path."""
    return import_module(f"{package_of(ROOT / folder)}.{name}")


def package_of(folder: Path) -> str:
    """The package name for a folder. A copy's name encodes its path, for new processes to find."""
    key = folder.name if folder.parent == ROOT else f"at_{os.fsencode(folder).hex()}"
    return f"{__name__}.{key}"


def folder_of(module: str) -> Path:
    key = module.removeprefix(f"{__name__}.").partition(".")[0]
    is_path = key.startswith("at_")
    return Path(os.fsdecode(bytes.fromhex(key.removeprefix("at_")))) if is_path else ROOT / key


def import_in(
    folder: Path,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """What an `import` statement calls in the files of `folder`, in place of `__import__`."""
    top, dot, rest = name.partition(".")
    is_own = (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()
    if level == 0 and top == "common":  # it is inside a copy, but next to an example
        place = folder if (folder / top).is_dir() else folder.parent
        target = package_of(place / top)
    elif level == 0 and is_own:
        target = f"{package_of(folder)}.{top}"
    else:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{target}{dot}{rest}", fromlist=fromlist)
    return module if fromlist else sys.modules[target]


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        folder = folder_of(self.name)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(import_in, folder)}
        before = sys.path.copy()
        try:
            super().exec_module(module)
        finally:  # undo the script's sys.path edits, which would hide the caller's modules
            known = {*before, str(folder), str(folder.parent)}
            sys.path[:] = before + [place for place in sys.path if place not in known]


class Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        if name.rpartition(".")[0] == __name__:  # a folder's package, which has no file
            package = ModuleSpec(name, None)
            package.submodule_search_locations = [str(folder_of(name))]
            return package
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


__path__: list[str] = []  # makes this module a package, whose content the Finder supplies
sys.meta_path.insert(0, Finder())

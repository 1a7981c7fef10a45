"""The examples as the command sees them: folders to run, and folders to copy."""

from __future__ import annotations

import os
import re
import shutil
import sys
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from .copy_readme import fit_readme

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = {
    "cifar_resnet": "a small ResNet on CIFAR-10, fast and data-parallel",
    "imagenet_elastic": "any image folder, on machines that come and go",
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
SET_UP = """## Set-up

This project is a copy of `{example}` from vision-recipes, whose `make` targets and
`vision-recipes` command this page mentions. To train, it needs only:

```sh
pip install -r requirements.txt
```

After an edit, `pip install pytest` and run `pytest`. It trains a tiny model, with no download.
"""
GITIGNORE = """.venv*/
__pycache__/
.*_cache/
/runs/
/data/
/digits/
/wandb/
"""
NOT_LEAN = ("*ipu*", "*horovod*", "*_instances.py")  # the IPU and Horovod back ends' files


def requirements(example: str) -> dict[str, str]:
    """The module that each of an example's requirements provides."""
    names = re.findall(r"^[\w-]+", (ROOT / example / "requirements.txt").read_text(), re.M)
    return {name: IMPORT_NAMES.get(name, name) for name in names}


def missing(example: str) -> list[str]:
    def found(module: str) -> bool:
        return bool(find_spec(module.partition(".")[0]) and find_spec(module))

    return [name for name, module in requirements(example).items() if not found(module)]


def run(name: str, flags: list[str]) -> None:
    """Become the script, so that signals, launchers and spawned processes see no difference."""
    example, _, script = name.partition("/")
    path = (ROOT / example / (script or "train")).with_suffix(".py")
    if not path.is_file():
        raise FileNotFoundError(f"{example} has no script {path.name}")
    if absent := missing(example):
        raise ValueError(
            f"{example} needs {', '.join(absent)}.\n"
            f"Install its extra, [{example.replace('_', '-')}], or: "
            f"pip install -r {path.with_name('requirements.txt')}"
        )
    os.execv(sys.executable, [sys.executable, str(path), *flags])


def source_files(folder: Path) -> list[Path]:
    """A folder's code, with that of its packages, but not its runs or caches."""
    files = []
    for path in sorted(folder.iterdir()):
        if (path / "__init__.py").is_file():
            files += source_files(path)
        elif path.suffix in (".py", ".txt", ".yaml") and path.is_file():
            files.append(path)
    return files


def files_of_a_copy(example: str) -> dict[str, Path]:
    """Each file's path in the copy, and its source."""
    folder, tests = ROOT / example, ROOT / "tools" / "copy_tests"
    files = {path.relative_to(folder).as_posix(): path for path in source_files(folder)}
    for path in [*source_files(ROOT / "common"), ROOT / "LICENSE"]:
        files[path.relative_to(ROOT).as_posix()] = path
    files["tests/conftest.py"] = tests / "conftest.py"
    files["tests/test_training.py"] = tests / f"test_{example}.py"
    return files


def copy(example: str, destination: Path, lean: bool = False) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} is not empty; name a new folder")
    files = files_of_a_copy(example)
    left_out = [name for name in files if lean and any(fnmatch(name, each) for each in NOT_LEAN)]
    for name in left_out:
        del files[name]
    for name, source in files.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination / name)

    readme = (ROOT / example / "README.md").read_text(encoding="utf-8")
    readme = fit_readme(readme, example, files, left_out) + SET_UP.format(example=example)
    (destination / "README.md").write_text(readme, encoding="utf-8")
    (destination / ".gitignore").write_text(GITIGNORE)
    print(f"wrote {destination}; there, run `pip install -r requirements.txt` and read README.md")

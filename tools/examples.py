"""The examples as the command sees them: folders to run, and folders to copy."""

from __future__ import annotations

import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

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

This project is a copy of `{example}` from vision-recipes, whose `make` targets, tests and
`vision-recipes` command this page mentions. To train, it needs only:

```sh
pip install -r requirements.txt
```
"""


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


def copy(example: str, destination: Path) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} is not empty; name a new folder")
    for source, target in ((example, destination), ("common", destination / "common")):
        target.mkdir(parents=True, exist_ok=True)
        for path in (ROOT / source).iterdir():
            if path.suffix in (".py", ".txt", ".yaml"):  # not runs or caches
                shutil.copyfile(path, target / path.name)
    shutil.copyfile(ROOT / "LICENSE", destination / "LICENSE")

    readme = (ROOT / example / "README.md").read_text(encoding="utf-8")
    readme = re.sub(rf"(?<![\w/]){example}/", "", readme)  # the scripts are now at the root
    readme = readme.partition("## Copy it")[0] + SET_UP.format(example=example)
    (destination / "README.md").write_text(readme, encoding="utf-8")
    print(f"wrote {destination}; there, run `pip install -r requirements.txt` and read README.md")

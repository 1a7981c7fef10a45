"""The examples as the command sees them: folders to run, and folders to copy."""

from __future__ import annotations

import os
import re
import signal
import subprocess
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
SET_UP = """
## Set-up

This project is a copy of `{example}` from vision-recipes, whose docs, `make` targets and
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
BACK_ENDS = ("ipu", "horovod")  # a lean copy has no file with one of these in its name


def requirements(example: str) -> dict[str, str]:
    """The module that each of an example's requirements provides."""
    names = re.findall(r"^[\w-]+", (ROOT / example / "requirements.txt").read_text(), re.M)
    return {name: IMPORT_NAMES.get(name, name) for name in names}


def missing(example: str) -> list[str]:
    def found(module: str) -> bool:
        return bool(find_spec(module.partition(".")[0]) and find_spec(module))

    return [name for name, module in requirements(example).items() if not found(module)]


def require(example: str) -> None:
    if absent := missing(example):
        raise ValueError(
            f"{example} needs {', '.join(absent)}.\n"
            f"Install its extra, [{example.replace('_', '-')}], or: "
            f"pip install -r {ROOT / example / 'requirements.txt'}"
        )


def find_script(name: str) -> Path:
    """The file that EXAMPLE or EXAMPLE/SCRIPT means, if its requirements are installed."""
    example, _, script = name.partition("/")
    if example not in EXAMPLES:
        raise ValueError(f"there is no example {example}; choose from {', '.join(EXAMPLES)}")
    path = (ROOT / example / (script or "train")).with_suffix(".py")
    if not path.is_file():
        raise FileNotFoundError(f"{example} has no script {path.name}")
    require(example)
    return path


def run(name: str, flags: list[str]) -> None:
    """Become the script, so that signals, launchers and spawned processes see no difference."""
    command = [sys.executable, str(find_script(name)), *flags]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    # On Windows, execv would start the script and return to the prompt at once.
    with subprocess.Popen(command) as script:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console tells the script of Ctrl-C too
        raise SystemExit(script.wait())


def source_files(folder: Path) -> list[Path]:
    """A folder's code and pages, but not its runs or caches."""
    suffixes = (".py", ".txt", ".yaml", ".md")
    return [path for path in sorted(folder.iterdir()) if path.suffix in suffixes and path.is_file()]


def fit_page(text: str, example: str, left_out: list[str]) -> str:
    """A page for the root of a copy, where a link to a file that is not there becomes text."""
    replacements = {
        f" {example}/": " ",
        f"`{example}/": "`",
        "](../common/": "](common/",
        "](../": "] (see vision-recipes' ",
        **{f"]({name}": f"] (see vision-recipes' {example}/{name}" for name in left_out},
    }
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def files_of_a_copy(example: str, lean: bool) -> dict[str, bytes]:
    """Each file's path in the copy, and its content."""
    sources = {path.name: path for path in source_files(ROOT / example)}
    left_out = [name for name in sources if lean and any(word in name for word in BACK_ENDS)]
    sources |= {f"common/{path.name}": path for path in source_files(ROOT / "common")}
    sources["LICENSE"] = ROOT / "LICENSE"
    sources["tests/conftest.py"] = ROOT / "tools/copy_tests/conftest.py"
    sources["tests/test_training.py"] = ROOT / f"tools/copy_tests/test_{example}.py"

    files = {name: path.read_bytes() for name, path in sources.items() if name not in left_out}
    for name, content in files.items():
        if name.endswith(".md"):
            files[name] = fit_page(content.decode(), example, left_out).encode()
    files["README.md"] += SET_UP.format(example=example).encode()
    if left_out:
        files["README.md"] += f"\nThis lean copy leaves out {', '.join(left_out)}.\n".encode()
    files[".gitignore"] = GITIGNORE.encode()
    return files


def copy(example: str, destination: Path, lean: bool = False) -> None:
    """Write the whole project, or nothing."""
    existed = destination.exists()
    if existed and (destination.is_file() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} is not empty; name a new folder")
    files = files_of_a_copy(example, lean)
    destination.mkdir(parents=True, exist_ok=True)
    try:
        for name, content in files.items():
            (destination / name).parent.mkdir(exist_ok=True)
            (destination / name).write_bytes(content)
    except BaseException:
        for name in files:
            (destination / name).unlink(missing_ok=True)
        for folder in filter(Path.is_dir, (destination / "common", destination / "tests")):
            folder.rmdir()
        if not existed:
            destination.rmdir()
        raise
    print(f"wrote {destination}; there, run `pip install -r requirements.txt` and read README.md")

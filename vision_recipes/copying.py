"""`vision-recipes copy`: an example as a project of its own."""

from __future__ import annotations

import re
from pathlib import Path

from .examples import PACKAGE, ROOT

SET_UP = """
## Set-up

This project is a copy of `{example}` from vision-recipes. The docs and the `vision-recipes` command
that this page mentions are part of that project. To train, this copy needs only:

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
LINK = re.compile(r"\[(?P<label>[^]]+)\]\((?P<file>[^)#]+)[^)]*\)")


def source_files(folder: Path) -> list[Path]:
    """A folder's code and pages, but not its runs or caches."""
    suffixes = (".py", ".txt", ".yaml", ".md")
    return [path for path in sorted(folder.iterdir()) if path.suffix in suffixes and path.is_file()]


def fit_page(text: str, example: str, left_out: list[str]) -> str:
    """Adapt a page to the root of a copy. A link to a file that the copy lacks becomes text."""

    def fit_link(link: re.Match[str]) -> str:
        label, target = link["label"], link["file"]
        if target.startswith("../common/"):
            return link[0].replace("](../", "](")
        if target.startswith("../"):
            return f"{label} (`{target.removeprefix('../')}` in vision-recipes)"
        if target in left_out:
            return f"{label} (`{example}/{target}` in vision-recipes)"
        return link[0]

    text = re.sub(rf"(?<=[ `]){example}/", "", text)  # from commands and file names
    return LINK.sub(fit_link, text)


def files_of_a_copy(example: str, lean: bool) -> dict[str, bytes]:
    """Each file's path in the copy, and its content."""
    sources = {path.name: path for path in source_files(ROOT / example)}
    left_out = [name for name in sources if lean and any(word in name for word in BACK_ENDS)]
    sources |= {f"common/{path.name}": path for path in source_files(ROOT / "common")}
    sources["LICENSE"] = ROOT / "LICENSE"
    sources["tests/conftest.py"] = PACKAGE / "copy_tests/conftest.py"
    sources["tests/test_training.py"] = PACKAGE / f"copy_tests/test_{example}.py"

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

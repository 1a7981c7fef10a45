"""Apply the edits of an example's EDITS.md, as printed, to a fresh copy.

An edit is a `## Title` and then a ```diff block. A line `--- FILE` names the file, and `@@` parts
the hunks. A hunk's context and removed lines must stand in that file exactly once.
"""

import re
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path

from vision_recipes.copying import copy

from . import ROOT


def documented_edits(example):
    """Each edit's diff, by its title."""
    sections = (ROOT / example / "EDITS.md").read_text().split("\n## ")[1:]
    diffs = {
        text.partition("\n")[0]: re.findall(r"```diff\n(.*?)```", text, re.S) for text in sections
    }
    return {title: "".join(found) for title, found in diffs.items() if found}


def apply_diff(diff, project):
    for part in re.split(r"^--- ", diff, flags=re.M)[1:]:
        name, _, hunks = part.partition("\n")
        text = (project / name).read_text() if (project / name).exists() else ""  # a new file
        for hunk in filter(str.strip, re.split(r"^@@.*\n", hunks, flags=re.M)):
            lines = hunk.splitlines()
            old = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("+"))
            new = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("-"))
            assert text.count(old) == 1, f"{name} must hold these lines once:\n{old}"
            text = text.replace(old, new)
        (project / name).write_text(text)


@contextmanager
def edited_copy(example, *diffs, project=Path("project")):
    """Give a function from a script's name to its `main`, in a copy with these diffs applied.

    The copy runs in this process, since a new one takes seconds to import PyTorch.
    """
    copy(example, project)
    for diff in diffs:
        apply_diff(diff, project)
    own = {path.stem for path in project.iterdir()} - {"common"}

    def take_own_modules():
        names = [name for name in sys.modules if name.partition(".")[0] in own]
        return {name: sys.modules.pop(name) for name in names}

    path, modules = sys.path[:], take_own_modules()
    try:
        yield lambda script="train.py": runpy.run_path(str(project.resolve() / script))["main"]
    finally:
        take_own_modules()
        sys.modules.update(modules)
        sys.path[:] = path

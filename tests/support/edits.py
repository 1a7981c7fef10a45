"""Apply the edits of a README's "Make it yours" section, as printed, to a fresh copy.

An edit is a `### Title` and then a ```diff block. A line `--- FILE` names the file, and `@@` parts
the hunks. A hunk's context and removed lines must stand in that file exactly once.
"""

import re
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path

from tools.examples import copy

from . import ROOT


def readme_edits(example):
    """Each edit's diff, by its title."""
    readme = (ROOT / example / "README.md").read_text()
    section = readme.partition("\n## Make it yours\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^### ([^\n]+)\n.*?^```diff\n(.*?)^```", section, re.M | re.S))


def apply_diff(diff, project):
    for part in re.split(r"^--- ", diff, flags=re.M)[1:]:
        name, _, hunks = part.partition("\n")
        text = (project / name).read_text()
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

"""Apply tables of decisions: each line keeps, relabels or removes one image of SRC."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from vision_recipes.data.prepare.flags import Options
from vision_recipes.data.prepare.messages import stop
from vision_recipes.data.prepare.names import text
from vision_recipes.images import fold

from .classes import Classes
from .listing import Item
from .tables import Line, read_table

REMOVED = "removed by a decision"
ADVICE = (
    "Give --decisions a CSV file like the one that the audit's page saves; predictions go to --add"
)


def apply_decisions(items: Sequence[Item], classes: Classes, options: Options) -> None:
    finder = Finder(options.source, items)
    decided: dict[Item, tuple[str, str]] = {}  # the label, and the first line that gives it
    for table in options.decisions:
        for line in read_table(table, ("path", "label"), ADVICE, options.encoding):
            item, cell = finder.find(line), line.cells["label"]
            label = classes.find_or_make(cell, line.place) if text(cell) else ""
            before, first = decided.setdefault(item, (label, line.place))
            if label != before:
                says = [f"labels it {each!r}" if each else "removes it" for each in (before, label)]
                cause = (
                    f"{item.name} has conflicting decisions: {first} {says[0]}; {line.place} "
                    f"{says[1]}"
                )
                stop(cause, "Delete one of the two lines")

    for item, (label, _) in decided.items():
        if not label:
            item.left_out = REMOVED
        elif label != item.label:
            if not item.label:
                item.inner, item.split = item.base_name, item.split or "train"
            item.previous_label, item.label = item.label, label
            item.is_relabelled, item.labelled_by = True, ""


class Finder:
    """Finds an image by its absolute path, or by a path relative to SRC or the current folder."""

    def __init__(self, root: Path, items: Sequence[Item]) -> None:
        self._root = root
        self._by_name = {item.name: item for item in items}
        self._by_spelling: dict[str, list[Item]] = defaultdict(list)
        for item in items:
            self._by_spelling[fold(text(item.name))].append(item)
        self._is_root = cache(lambda folder: folder.is_dir() and folder.samefile(root))

    def find(self, line: Line) -> Item:
        cell = line.cells["path"]
        for path in (cell, cell.strip().replace("\\", "/")):
            for name in (Path(path).as_posix(), self._below_root(path)):
                if name in self._by_name:
                    return self._by_name[name]
                if len(alike := self._by_spelling.get(fold(text(name)), [])) == 1:
                    return alike[0]
        example = next(iter(self._by_name))
        stop(
            f"{line.place} names {cell!r}, which is not an image of {self._root}",
            f"Name the folder that was audited as SRC, or give paths within it, such as {example}",
        )

    def _below_root(self, cell: str) -> str:
        """The path relative to SRC, or "". Links are not resolved, as they may lead out of SRC."""
        path = Path(os.path.abspath(cell))  # noqa: PTH100
        root = next(filter(self._is_root, reversed(path.parents)), None)
        return path.relative_to(root).as_posix() if root else ""

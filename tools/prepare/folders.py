"""What the folders say: which of them are splits, and which could be the classes."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from .flags import Options
from .shared import fold
from .table import Row, flag, some, stop
from .words import SPLITS, matches, split_in

Folder = tuple[str, ...]  # the names on its path
STORAGE = (
    r"(jpeg )?(images?|imgs?|annotations?|labels|thumbnails|un(labell?ed|sorted))( \d+)?"
    r"|(.* )?(part|batch|shard|chunk|fold|folder|disk|volume|images) \d+|0000\d+"
)


class Folders:
    """Gives each row the split of its folder, and offers the folder's class in `labels`."""

    def __init__(self, rows: Sequence[Row], options: Options) -> None:
        self._options = options
        self._rows: dict[Folder, list[Row]] = defaultdict(list)
        for row in rows:
            self._rows[tuple(row.name.split("/")[:-1])].append(row)
        self._inner: dict[Folder, set[str]] = defaultdict(set)
        for folder in self._rows:
            for depth, name in enumerate(folder):
                self._inner[folder[:depth]].add(name)
        self._lone_split = ""  # a folder that could as well be a class
        self._splits = {parent: self._splits_in(parent) for parent in self._inner}

        parts: dict[str, dict[Folder, Folder]] = defaultdict(dict)
        for folder, members in self._rows.items():
            split, rest = self._without_split(folder)
            parts[split][folder] = rest
            for row in members:
                row.split = split
        self._below = self._unwrapped(parts)
        level = (options.class_level or 1) - 1
        self.labels = {
            row: below[level]
            for folder, below in self._below.items()
            for row in self._rows[folder]
            if len(below) > level
        }
        classes = set(self.labels.values())
        self.storage = [] if options.class_level else [x for x in classes if matches(STORAGE, x)]
        self.could_be_classes = len(classes) > 1 and not self.storage

    def check(self) -> None:
        """Before the folders are taken for the classes, stop if they can be read another way."""
        if name := self._lone_split:
            stop(
                f"the folder {name} could be a split or a class",
                f"Pass {flag('split-value', f'{name}=none')} for a class, or else say which split, "
                f"as with {flag('split-value', f'{name}={split_in(name)[0]}')}",
            )
        nested = {below[:2] for below in self._below.values() if len(below) > 1}
        inner = Counter(name for _, name in nested)
        top, count = Counter(self.labels.values()).most_common(1)[0]
        is_wrapper = count >= 0.9 * len(self.labels) and (top,) not in self._below.values()
        if (
            not self._options.class_level
            and len(inner) > 1
            and (is_wrapper or len(inner) < len(nested))
        ):
            stop(
                f"the classes could be {some(sorted(set(self.labels.values())))}, "
                f"or the folders within them: {some(sorted(inner))}",
                "Pass --class-level 1 for the outer folders, or --class-level 2 for the inner ones",
            )

    def _splits_in(self, parent: Folder) -> dict[str, str]:
        """The split of each folder in `parent` that has one. test_tube has none, seg_test may."""
        names, told = self._inner[parent], dict(self._options.split_value)
        found = {name: split_in(name) for name in names if split_in(name)[0]}
        kinds = Counter(rest for _, rest in set(found.values()))
        splits = {
            name: split
            for name, (split, rest) in found.items()
            if (not rest or kinds[rest] > 1) and told.get(name) != "none"
        }
        splits |= {name: told[name] for name in names if told.get(name, "none") != "none"}
        others = names - splits.keys()
        if len(set(splits.values())) > 1 or not splits or not others:
            # The others' names stand for their splits, to be asked about if they hold labels.
            return splits | {name: name for name in others if splits}
        name = min(splits)
        inner = self._inner.get((*parent, name), set())
        if name in told or (inner and inner <= others and splits[name] != "train"):
            return splits | {each: each for each in others if splits[name] == "train"}
        if not inner and (splits[name] == "train" or f"in{fold(name)}" in map(fold, others)):
            return {}  # as beside bus, or beside invalid
        self._lone_split = name
        return splits

    def _without_split(self, folder: Folder) -> tuple[str, Folder]:
        """Within a split, train and val are classes, unless they hold folders in turn."""
        split, rest = "", []
        for depth, name in enumerate(folder):
            own = self._splits[folder[:depth]].get(name, "")
            if own and (not split or (own in SPLITS and depth + 1 < len(folder))):
                split = own if split in ("", "train") else split
                rest += [name] if own == name and own not in SPLITS else []
            else:
                rest.append(name)
        return split, tuple(rest)

    @staticmethod
    def _unwrapped(parts: Mapping[str, Mapping[Folder, Folder]]) -> dict[Folder, Folder]:
        """Without the levels that all of a split share: flowers/, or the unknown/ of test/."""
        below: dict[Folder, Folder] = {}
        known: Collection[str] = ()  # val/cat/ may be all of val/
        for split in sorted(parts, key=lambda split: (split != "train", split != "")):
            paths = [path for path in parts[split].values() if path]
            shared = list(os.path.commonprefix(paths))  # noqa: RUF071  (it compares whole names)
            depth = next((n for n, name in enumerate(shared) if fold(name) in known), len(shared))
            below |= {folder: path[depth:] for folder, path in parts[split].items()}
            known = known or {fold(name) for path in below.values() for name in path}
        return below

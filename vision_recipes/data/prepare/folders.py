"""What the folders say: which of them are splits, and which could be the classes."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest

from vision_recipes.images import fold

from .dataset import Row
from .flags import Options
from .messages import flags, listed, stop
from .names import SPLITS, is_subject, matches, split_in

Folder = tuple[str, ...]  # the names on its path
STORAGE = (
    r"(jpeg )?(images?|imgs?|annotations?|labels|thumb(nail)?s|un(labell?ed|sorted))( \d+)?"
    r"|(.* )?(part|batch|shard|chunk|fold|folder|disk|volume|images) \d+|0000\d+"
)


class Folders:
    """Gives each row the split of its folder, and offers the folder's class in `labels`."""

    def __init__(self, rows: Sequence[Row], options: Options) -> None:
        self._options = options
        self._rows: dict[Folder, list[Row]] = defaultdict(list)
        for row in rows:
            self._rows[_folder_of(row)].append(row)
        self._inner: dict[Folder, set[str]] = defaultdict(set)
        for folder in self._rows:
            for depth, name in enumerate(folder):
                self._inner[folder[:depth]].add(name)
        # What holds every image divides nothing, whatever it is called.
        self._wrappers = len(os.path.commonprefix(list(self._rows)))  # noqa: RUF071
        self._doubtful: list[Folder] = []  # splits that could as well be classes
        self._splits = {parent: self._splits_in(parent) for parent in self._inner}

        parts: dict[str, dict[Folder, Folder]] = defaultdict(dict)
        for folder, members in self._rows.items():
            split, rest = self._without_split(folder)
            parts[split][folder] = rest
            for row in members:
                row.split = split
        level = (options.class_level or 1) - 1
        self._below = _unwrapped(parts, level)
        self.labels = {
            row: below[level]
            for folder, below in self._below.items()
            for row in self._rows[folder]
            if len(below) > level and not row.shard.endswith(".parquet")  # its paths are leftovers
        }
        classes = sorted(set(self.labels.values()))
        self._storage = [name for name in classes if matches(STORAGE, name)]
        masks = [name for name in classes if "mask" in fold(name)]
        if list(map(fold, masks)) == ["masks"]:  # beside no_masks, it is a class
            self._storage += masks
        self.could_be_classes = len(classes) - len(self._storage) > 1 or bool(options.class_level)

    def take_for_a_class(self, row: Row, label: str) -> None:
        """A folder such as test/ is no split for an image whose label says the same."""
        path = _folder_of(row)
        if row.split and path and fold(path[-1]) == fold(label):
            row.split = self._without_split(path[:-1])[0]

    def group_of(self, row: Row, level: int | None) -> str:
        """The path down to that level, the same under any split's folder or class's folder."""
        names = [*map(fold, self._without_split(_folder_of(row))[1][:level])]
        return "/".join([name for name in names[:-1] if name != fold(row.label)] + names[-1:])

    def check(self, labels: Mapping[Row, str], as_classes: bool) -> None:
        """Stop if the folders can be read another way, and that would change the result."""
        for *parent, name in self._doubtful:
            within = [row for row in self._rows.get((*parent, name), ()) if row.split]
            if as_classes or len({labels[row] for row in within if row in labels}) == 1:
                meanings = [f"{name}=none", f"{name}={self._splits[tuple(parent)][name]}"]
                advice = f"Say which, with {flags('split-value', meanings, ' or ')}"
                stop(f"the folder {name} could be a class or a split", advice)
        if not as_classes or self._options.class_level:
            return
        if self._storage and self._options.layout != "folders":
            stop(
                f"folders such as {listed(self._storage)} do not look like classes",
                "Pass --layout folders if they are, or name a table of labels with --labels, "
                f"or pass {flags('ignore', self._storage)}",
            )
        loose = [x for x, below in self._below.items() if not below and not self._rows[x][0].split]
        count = sum(len(self._rows[folder]) for folder in loose)
        if count > len(self.labels) > 0 and self._options.layout != "folders":
            cause = f"most images are in no class folder, such as {self._rows[loose[0]][0].origin}"
            stop(cause, "Name their table with --labels, or pass --layout folders to omit them")
        self._require_one_level()

    def _require_one_level(self) -> None:
        """One name, such as images/, is no level of classes. Nor are subjects within classes."""
        paths = zip_longest(*self._below.values(), fillvalue="")
        levels = {number: {*names} - {""} for number, names in enumerate(paths, 1)}
        inner = [n for n, names in levels.items() if n > 1 and len({*map(fold, names)}) > 1]
        if not inner:
            return
        names = levels[inner[0]]
        deep = {x: below[: inner[0]] for x, below in self._below.items() if len(below) >= inner[0]}
        is_nested = len(names) == len(set(deep.values()))  # no inner name is in two outer folders
        if is_nested and 2 * sum(len(self._rows[folder]) for folder in deep) < len(self.labels):
            return  # that level would leave most images without a class
        is_grouped = is_nested and self._options.group_column == "folder"
        are_groups = is_grouped or all(map(is_subject, names))
        if not are_groups or all(map(is_subject, levels[1])):
            kinds = "; or ".join(f"at level {n}, {listed(sorted(levels[n]))}" for n in (1, *inner))
            stop(
                f"the classes could be the folders {kinds}",
                f"Pass {flags('class-level', map(str, (1, *inner)), ' or ')}; "
                "to leave out some folders, such as masks, name them with --ignore",
            )

    def _splits_in(self, parent: Folder) -> dict[str, str]:
        """The split of each folder in `parent` that has one. test_tube has none, seg_test may."""
        names, told = self._inner[parent], dict(self._options.split_value)
        if len(parent) < self._wrappers:
            return {}
        found = {name: split_in(name) for name in names if split_in(name)[0]}
        kinds = Counter(rest for _, rest in set(found.values()))
        splits = {
            name: split for name, (split, rest) in found.items() if not rest or kinds[rest] > 1
        }
        splits |= {name: told[name] for name in names & told.keys() if name not in SPLITS}
        splits = {name: split for name, split in splits.items() if told.get(name) != "none"}
        others = names - splits.keys()
        if "train" in splits.values() and (len(set(splits.values())) > 1 or told.keys() & splits):
            # The others' names stand for their splits, to be asked about if they hold labels.
            return splits | {name: name for name in others}
        for name in sorted(splits.keys() - told.keys()) if others else ():
            inner = self._inner.get((*parent, name), set())
            if not inner and (splits[name] == "train" or f"in{fold(name)}" in map(fold, others)):
                del splits[name]  # as beside bus, or beside invalid
            elif not (inner and inner <= others):  # as test/cat/ is beside cat/
                self._doubtful.append((*parent, name))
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


def _folder_of(row: Row) -> Folder:
    return tuple(row.name.split("/")[:-1])


def _unwrapped(parts: Mapping[str, Mapping[Folder, Folder]], level: int) -> dict[Folder, Folder]:
    """Without the levels that all of a split share: flowers/, or the unknown/ of test/."""
    below: dict[Folder, Folder] = {}
    known: Collection[str] = ()  # val/cat/ may be all of val/
    for split in sorted(parts, key=lambda split: (split != "train", split != "")):
        paths = [path for path in parts[split].values() if path]
        shared = list(os.path.commonprefix(paths))  # noqa: RUF071  (it compares whole names)
        depth = next((n for n, name in enumerate(shared) if fold(name) in known), len(shared))
        below |= {folder: path[depth:] for folder, path in parts[split].items()}
        known = known or {fold(name) for path in below.values() for name in path[: level + 1]}
    return below

"""Work out which of SRC's folders are splits, and which could be the classes."""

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
# Folder names that say how the files are stored rather than what they show: images/, batch_3/.
STORAGE = (
    r"(jpeg )?(images?|imgs?|annotations?|labels|thumb(nail)?s|un(labell?ed|sorted))( \d+)?"
    r"|(.* )?(part|batch|shard|chunk|fold|folder|disk|volume|images) \d+|0000\d+"
)


class Folders:
    """The folder tree of SRC. Creating it sets each row's split from the row's folders.

    `labels` maps each row to the class that its folder suggests. labels.py decides whether to use
    it.
    """

    def __init__(self, rows: Sequence[Row], options: Options) -> None:
        self._options = options
        self._rows: dict[Folder, list[Row]] = defaultdict(list)
        for row in rows:
            self._rows[_folder_of(row)].append(row)
        self._inner: dict[Folder, set[str]] = defaultdict(set)
        for folder in self._rows:
            for depth, name in enumerate(folder):
                self._inner[folder[:depth]].add(name)
        # The number of outer folders that contain every image. They are never splits, even if one
        # is called test.
        self._wrappers = len(os.path.commonprefix(list(self._rows)))  # noqa: RUF071
        self._ambiguous: list[Folder] = []  # splits that could as well be classes
        self._splits = {parent: self._splits_in(parent) for parent in self._inner}

        parts: dict[str, dict[Folder, Folder]] = defaultdict(dict)
        for folder, members in self._rows.items():
            split, rest = self._without_split(folder)
            parts[split][folder] = rest
            for row in members:
                row.split = split
        level = (options.class_level or 1) - 1
        self._below = _unwrapped(parts, level)
        # Paths in a parquet file are left over from its author's disk, so they give no class.
        self.labels = {
            row: below[level]
            for folder, below in self._below.items()
            for row in self._rows[folder]
            if len(below) > level and not row.shard.endswith(".parquet")
        }
        classes = sorted(set(self.labels.values()))
        self._storage = [name for name in classes if matches(STORAGE, name)]
        masks = [name for name in classes if "mask" in fold(name)]
        if list(map(fold, masks)) == ["masks"]:  # masks/ is a class only beside one like no_masks/
            self._storage += masks
        self.could_be_classes = len(classes) - len(self._storage) > 1 or bool(options.class_level)

    def treat_as_class(self, row: Row, label: str) -> None:
        """If an image in test/ is also labelled "test", treat that folder as a class."""
        path = _folder_of(row)
        if row.split and path and fold(path[-1]) == fold(label):
            row.split = self._without_split(path[:-1])[0]

    def group_of(self, row: Row, level: int | None) -> str:
        """The image's group for --group-column folder: its path down to `level`.

        Split and class folders are dropped, so train/cat/p7/ and val/dog/p7/ are one group.
        """
        names = [*map(fold, self._without_split(_folder_of(row))[1][:level])]
        return "/".join([name for name in names[:-1] if name != fold(row.label)] + names[-1:])

    def check(self, labels: Mapping[Row, str], as_classes: bool) -> None:
        """Stop if the folders can be read another way, and that would change the result."""
        for *parent, name in self._ambiguous:
            within = [row for row in self._rows.get((*parent, name), ()) if row.split]
            if as_classes or len({labels[row] for row in within if row in labels}) == 1:
                meanings = [f"{name}=none", f"{name}={self._splits[tuple(parent)][name]}"]
                advice = f"Choose with {flags('split-value', meanings, ' or ')}"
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
            stop(
                cause,
                "Name a table of their labels with --labels, or pass --layout folders to omit them",
            )
        self._require_one_level()

    def _require_one_level(self) -> None:
        """Stop if more than one level of folders could be the classes, as in Birds/216/.

        An inner level does not count if it has only one name, such as images/, if its folders are
        subjects, such as video3/, or if most images are not in it.
        """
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
        """Map each subfolder of `parent` that is a split to that split.

        A name with extra words counts only if a sibling has the same extra words. So seg_test
        beside seg_train is a split, but test_tube is not.
        """
        names, overrides = self._inner[parent], dict(self._options.split_value)
        if len(parent) < self._wrappers:
            return {}
        found = {name: split_in(name) for name in names if split_in(name)[0]}
        kinds = Counter(rest for _, rest in set(found.values()))
        splits = {
            name: split for name, (split, rest) in found.items() if not rest or kinds[rest] > 1
        }
        splits |= {name: overrides[name] for name in names & overrides.keys() if name not in SPLITS}
        splits = {name: split for name, split in splits.items() if overrides.get(name) != "none"}
        others = names - splits.keys()
        if "train" in splits.values() and (
            len(set(splits.values())) > 1 or overrides.keys() & splits
        ):
            # Beside real splits, a folder such as extra/ is an unknown split. check_splits() asks
            # about it if its images have labels.
            return splits | {name: name for name in others}
        for name in sorted(splits.keys() - overrides.keys()) if others else ():
            inner = self._inner.get((*parent, name), set())
            if not inner and (splits[name] == "train" or f"in{fold(name)}" in map(fold, others)):
                del splits[name]  # a class: train/ beside bus/, or valid/ beside invalid/
            elif not (inner and inner <= others):  # test/cat/ beside cat/ is clearly a split
                self._ambiguous.append((*parent, name))
        return splits

    def _without_split(self, folder: Folder) -> tuple[str, Folder]:
        """Return the folder's split, and its path without the split's name.

        Inside a split, another folder called train or val is a class, unless it has subfolders.
        """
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
    """Drop the outer folders that all images of a split share, such as flowers/.

    `parts` maps each split to its folders and their paths without the split's name.
    """
    below: dict[Folder, Folder] = {}
    # The folder names seen in training. These are never dropped, since val/ may contain only cat/.
    known: Collection[str] = ()
    for split in sorted(parts, key=lambda split: (split != "train", split != "")):
        paths = [path for path in parts[split].values() if path]
        shared = list(os.path.commonprefix(paths))  # noqa: RUF071  (it compares whole names)
        depth = next((n for n, name in enumerate(shared) if fold(name) in known), len(shared))
        below |= {folder: path[depth:] for folder, path in parts[split].items()}
        known = known or {fold(name) for path in below.values() for name in path[: level + 1]}
    return below

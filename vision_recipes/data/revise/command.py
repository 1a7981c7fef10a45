"""Run `revise`: list SRC, apply the decisions, choose splits for added images, and write DEST.

Images of SRC keep their split, even when relabelled, so that no validation image enters training.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from vision_recipes.data.prepare.dataset import Dataset
from vision_recipes.data.prepare.destination import building, unique_name
from vision_recipes.data.prepare.flags import Options
from vision_recipes.data.prepare.manifest import print_summary, write_manifest
from vision_recipes.data.prepare.messages import listed, say, stop
from vision_recipes.data.prepare.names import SPLITS, split_suffix
from vision_recipes.data.prepare.store import store_all
from vision_recipes.images import fold

from .additions import read_addition
from .classes import Classes
from .decisions import REMOVED, apply_decisions
from .groups import assign_groups
from .listing import MODEL, Item, kept, list_source
from .splits import choose_splits


def revise(options: Options) -> None:
    old = list_source(options.source, options.val_fraction)
    classes, untrained = Classes(old), _untrained_classes(old)
    apply_decisions(old, classes, options)
    additions = [read_addition(more, classes, options) for more in options.add]
    added = [item for items in additions for item in items]
    assign_groups(old, added, options.group_pattern)

    with building(options.destination, options.source) as folder:
        numbered = folder / ".numbered"  # hidden, so it cannot clash with a folder from SRC
        numbered.mkdir()
        # If images are added, removed ones are read too, so that their copies are not added back.
        store_all([*(old if added else kept(old)), *kept(added)], options.source, numbered, options)
        choose_splits(old, additions, options)
        _require_trainable(kept([*old, *added]), untrained)
        _move_into_place(old, added, numbered, folder)
        shutil.rmtree(numbered)  # with the images that were left out
        data = Dataset([*old, *added])
        for row in data.rows:
            if row.left_out or not row.label:
                row.digest = ""  # do not report it as an identical file with another label
        write_manifest(data, folder, further=("labelled_by", "previous_label"))
    folders = {row.label: row.label for row in data.kept() if row.label}
    print_summary(data, folders, options.destination)
    _print_changes(old, added, classes, options.destination)


def _untrained_classes(items: Sequence[Item]) -> set[str]:
    trained = {item.label for item in items if item.split == "train"}
    return {item.label for item in items} - trained - {""}


def _require_trainable(items: Sequence[Item], untrained_before: set[str]) -> None:
    """Stop if the revision leaves a class without training images, or nothing to validate on."""
    if stranded := _untrained_classes(items) - untrained_before:
        example = next(item.name for item in items if item.label in stranded)
        stop(
            f"{listed(sorted(stranded))} would have no training image, but would still have "
            "held-out "
            f"images, such as {example}",
            "Give that class training images, or relabel or remove its other images too",
        )
    classes = {item.label for item in items if item.split == "train"} - {""}
    if len(classes) < 2 or not any(item.label and item.split != "train" for item in items):
        cause = "DEST needs at least two classes to train on, and some images to validate on"
        stop(cause, "Check the decisions: a blank label removes an image")


def _move_into_place(
    old: Sequence[Item], added: Sequence[Item], numbered: Path, folder: Path
) -> None:
    """Move stored images to their paths. Relabelled or added ones get a number on a name clash."""
    staying = [item for item in kept(old) if not item.is_relabelled]
    settled = set(staying)
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for item in [*staying, *(each for each in kept([*old, *added]) if each not in settled)]:
        path = f"{item.split}/{item.label}/{item.inner}" if item.label else item.inner
        place, _, name = path.rpartition("/")
        is_taken = uses[place][fold(name)] and item not in settled
        if is_taken or (folder / path).exists():
            name = unique_name(*split_suffix(name), uses[place])
        uses[place][fold(name)] += 1
        (folder / place).mkdir(parents=True, exist_ok=True)
        (numbered / item.file).rename(folder / place / name)
        item.file = Path(place, name).as_posix()


def _print_changes(
    old: Sequence[Item], added: Sequence[Item], classes: Classes, destination: Path
) -> None:
    changes = {
        "labels changed": [item for item in kept(old) if item.is_relabelled],
        "images removed": [item for item in old if item.left_out == REMOVED],
        "images added": kept(added),
    }
    for heading, items in changes.items():
        counts = Counter(item.split for item in items)
        say(f"{heading}: " + ", ".join(f"{counts[split]:,} {split}" for split in SPLITS))
    if classes.respelt:
        say(f"labels matched to a class with another spelling: {listed(classes.respelt)}")
    written = kept([*old, *added])
    if new := sorted({item.label for item in written}.intersection(classes.new)):
        say(f"new classes: {listed(new)}")
    if count := sum(item.labelled_by == MODEL for item in written):
        say(f"model-labelled images, all in train: {count:,}")
    if count := sum(not item.label for item in written):
        say(f"images without a label, kept as they were: {count:,}")
    if any(item.split in ("val", "test") for items in changes.values() for item in items):
        say(
            "note: the validation or test images have changed; to compare scores, evaluate "
            f"earlier runs on {destination}"
        )

"""List a folder's images with their splits and classes, and what its manifest records of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vision_recipes.data.audit.listing import quiet
from vision_recipes.data.prepare.dataset import Row
from vision_recipes.data.prepare.manifest import REVISED_VERSION
from vision_recipes.data.prepare.messages import say, stop
from vision_recipes.data.prepare.tables import decode
from vision_recipes.images import find_images, find_splits, list_for_training, split_named

from .tables import read_table

MANIFEST = "manifest.csv"
MODEL = "model"


@dataclass(slots=True, eq=False)
class Item(Row):
    """One image. `name` is relative to SRC for an existing image, and absolute for an added one."""

    listed_as: str = ""  # its path in the folder or the table that it came from
    inner: str = ""  # its path below its class's folder, or below DEST if it has no class
    labelled_by: str = ""  # MODEL for a model-labelled image, and otherwise ""
    is_relabelled: bool = False  # by a decision
    previous_label: str = ""  # its label before that decision


def kept(items: Sequence[Item]) -> list[Item]:
    return [item for item in items if not item.left_out]


def list_source(root: Path, val_fraction: float) -> list[Item]:
    """List every image of SRC, in the split in which training uses it."""
    train, val = list_for_training(root, val_fraction, quiet)
    items = list_folder(root)
    by_path = {root / item.name: item for item in items}
    is_implicit = val.folder == train.folder
    if is_implicit:
        say(
            f"note: SRC has no val/, so DEST/val/ gets the {len(val.files):,} images that training "
            f"holds out with --val-fraction {val_fraction:g}"
        )
    for path, file in zip(val.paths(), val.files):
        item = by_path[path]
        if item.label != file.class_name:  # it comes from a table, as in Tiny ImageNet
            item.label, item.inner = file.class_name, path.name
        if is_implicit:
            item.split = "val"
    for item in items:
        if item.labelled_by == MODEL and item.split != "train":
            say(f"note: {item.name} is model-labelled, so it moves from {item.split} to train")
            item.split = "train"
    return items


def list_folder(root: Path) -> list[Item]:
    """Class folders, alone or in splits. An image that is in no class has a blank label."""
    splits = {folder.name: split for split, folder in find_splits(root, quiet).items()}
    notes: list[str] = []
    items = [_item(name, splits) for name in find_images(root, notes.append)]
    has_manifest = _read_manifest(root / MANIFEST, items)
    for note in notes:
        if not (has_manifest and note.endswith(": 1 .csv")):  # that file is the manifest
            say(note)
    return items


def _item(name: str, splits: dict[str, str]) -> Item:
    parts = name.split("/")
    if splits and parts[0] not in splits:  # a test/ without labels, or a folder that is not used
        return Item(name, split=split_named(parts[0]) or "", listed_as=name, inner=name)
    split = splits[parts.pop(0)] if splits else "train"
    if len(parts) == 1:
        return Item(name, split=split, listed_as=name, inner=f"{split}/{parts[0]}")
    return Item(name, label=parts[0], split=split, listed_as=name, inner="/".join(parts[1:]))


def _read_manifest(manifest: Path, items: Sequence[Item]) -> bool:
    """Restore each item's `group` and `labelled_by`. Return whether there is a manifest of ours."""
    start = manifest.read_bytes()[:1000] if manifest.is_file() else b""
    if "manifest_version" not in decode(start, MANIFEST, None, errors="replace").lower():
        return False
    columns = ("destination", "group", "manifest_version")
    records = {}
    for place, cells in read_table(manifest, columns, "Restore it as it was written"):
        version = cells["manifest_version"]
        if version.isdecimal() and int(version) > REVISED_VERSION:
            stop(f"{place} is of version {version}, from a newer release", "Upgrade vision-recipes")
        records[cells["destination"]] = cells
    # An image that was moved by hand, or whose class was renamed, is matched by its file name.
    moved = defaultdict(list)
    for name in records.keys() - {item.name for item in items}:
        moved[name.split("/", 2)[-1]].append(records[name])
    for item in items:
        found = [records[item.name]] if item.name in records else moved[item.inner]
        if len(found) > 1:
            found = [each for each in found if each["destination"].startswith(f"{item.split}/")]
        if len(found) == 1:
            item.group, item.labelled_by = found[0]["group"], found[0].get("labelled_by", "")
    return True

"""Keep the images of one subject, such as a patient, in the same split when more are added."""

from collections.abc import Sequence

from vision_recipes.data.prepare.dataset import sets_of
from vision_recipes.data.prepare.groups import find_leak, ids_in, subject_patterns
from vision_recipes.data.prepare.messages import flag, stop

from .listing import MODEL, Item, kept


def assign_groups(old: Sequence[Item], added: Sequence[Item], pattern: str | None) -> None:
    """Group added images by --group-pattern. Without it, stop if paths seem to have subject ids."""
    if pattern is None:
        _ask_about_subjects([item for item in old if item.label], kept(added))
    elif pattern != "none":
        ids = ids_in(pattern, {item: item.listed_as for item in added})
        if not ids:
            raise ValueError(f"--group-pattern {pattern} is not found in any added image's path")
        for item in added:
            item.group = ids.get(item, item.group)


def _ids_of(items: Sequence[Item], pattern: str) -> dict[Item, str]:
    """Each item's id, which the pattern finds in its path or in its recorded group.

    `prepare` drops a patient's folder from the path, but its manifest keeps that name as the group.
    """
    ids = ids_in(pattern, {item: f"{item.listed_as}/{item.group}" for item in items})
    return {item: ids.get(item, item.group) for item in items if item in ids or item.group}


def _ask_about_subjects(old: Sequence[Item], added: Sequence[Item]) -> None:
    ungrouped = [item for item in added if not item.group]
    paths = {item: item.listed_as for item in [*old, *ungrouped]}
    for pattern in subject_patterns(paths) if ungrouped else []:
        known, new = _ids_of(old, pattern), _ids_of(ungrouped, pattern)
        if find_leak(known):
            continue  # SRC's own split already separates images with these ids
        held = {group for item, group in known.items() if item.split != "train"}
        shared = {item for members in sets_of(known | new, (known | new).get) for item in members}
        for item, group in new.items():
            if group in held or (item in shared and item.labelled_by != MODEL):
                stop(
                    f"added images seem to share a patient or other subject with other images, "
                    f"such as {group!r} for {item.name}",
                    f"Pass {flag('group-pattern', pattern)} to keep each subject in one split, "
                    "or --group-pattern none",
                )


def follow_groups(old: Sequence[Item], added: Sequence[Item], pattern: str | None) -> None:
    """Move each added image to the split that its group is already in.

    A model-labelled image may only be trained on, so it is left out if its group is held out.
    """
    groups = [(item.group, item.split) for item in [*old, *added] if item.group]
    if pattern and pattern != "none":
        groups = [(group, item.split) for item, group in _ids_of(old, pattern).items()] + groups
    splits = dict(reversed(groups))  # the first image of a group decides
    for item in added:
        item.split = splits.get(item.group, item.split)
        if item.labelled_by == MODEL and item.split != "train":
            item.left_out = f"model-labelled, but belongs in {item.split}: {item.group}"

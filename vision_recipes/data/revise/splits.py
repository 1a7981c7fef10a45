"""Give each added image a split, or leave it out, so that nothing leaks between the splits."""

from collections.abc import Sequence

from vision_recipes.data.prepare.dataset import sets_of
from vision_recipes.data.prepare.divide import hold_out, leave_out_leaks
from vision_recipes.data.prepare.flags import Options

from .groups import follow_groups
from .listing import MODEL, Item, kept

UNREADABLE = "unreadable"


def choose_splits(old: Sequence[Item], additions: Sequence[list[Item]], options: Options) -> None:
    """Set the split of each added image. Call it after store_all(), which computes the hashes."""
    added = [item for items in additions for item in items if not item.left_out]
    if not added:
        return
    # The images whose copies may not be added. Unlabelled ones outside val and test, as in
    # SRC/unlabelled/, are exempt, so that they can be added with a label.
    present = [x for x in old if x.digest and (x.label or x.split in ("val", "test"))]
    _leave_out_repeats(present, added, options)
    # Without a val/, training validates on test/. A new val/ would replace that as the validation
    # set, so held-out images go to test/ instead.
    scored = "val" if any(item.split == "val" and item.label for item in old) else "test"
    for items in additions:
        _divide(items, options.val_fraction, scored)
    follow_groups(present, kept(added), options.group_pattern)
    leave_out_leaks(kept(added))

    classes = {item.label for item in kept(old) if item.split == "train"}
    classes |= {x.label for x in kept(added) if x.split == "train" and x.labelled_by != MODEL}
    for item in kept(added):
        if item.label not in classes:
            item.left_out = f"of a class that training lacks: {item.label}"


def _leave_out_repeats(present: Sequence[Item], added: Sequence[Item], options: Options) -> None:
    """Leave out added images that are copies of images in SRC, even of removed ones.

    Added images that are copies of each other get the same digest, which keeps them in one split.
    """
    from .copies import sets_of_copies  # imported late: scikit-learn takes a second

    is_old = set(present)
    for copies in sets_of_copies(present, added, options.source):
        old, new = [x for x in copies if x in is_old], [x for x in copies if x not in is_old]
        if old:
            first = min(old, key=lambda item: item.split == "train")
            where = "was removed" if first.left_out else f"is in {first.split}"
            for item in new:
                item.left_out = f"already in SRC: as {first.name}, which {where}"
        else:
            _leave_out_identical(new)
            for item in new:
                item.digest = new[0].digest


def _leave_out_identical(items: Sequence[Item]) -> None:
    """One of each set of identical files stays, unless their labels contradict each other."""
    for members in sets_of(items, lambda item: item.digest):
        trusted = [item for item in members if item.labelled_by != MODEL] or members
        first = min(trusted, key=lambda item: item.split == "train")
        labels = sorted({item.label for item in trusted})
        for item in members:
            if len(labels) > 1:
                item.left_out = f"given two labels: {' and '.join(labels)}"
            elif item is not first:
                item.left_out = f"added twice: also as {first.name}"


def _divide(items: Sequence[Item], fraction: float, scored: str) -> None:
    """Hold out `fraction` of the items into the split `scored`, unless they have their own split.

    Model-labelled images are never held out.
    """
    if not any(item.split != "train" and item.label for item in items):
        # Unreadable images count, as they do in `prepare` and in training.
        counted = [x for x in items if x.left_out.partition(":")[0] in ("", UNREADABLE)]
        hold_out([item for item in counted if item.labelled_by != MODEL], fraction)
    for item in items:
        if item.split == "val":
            item.split = scored

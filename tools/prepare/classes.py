"""From labels as they are written to classes: one spelling each, and one for each image."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from unicodedata import normalize

from .flags import Options
from .table import Table, flag, some, stop

NO_VALUE = re.compile(r"(?i:#?n/a|<?na>?|nan|null|nat|\\n|undefined)|None|[-?.]+|#[A-Z/0]+[!?]")
AS_WRITTEN = "--labels-as-written"


def settle_classes(table: Table, options: Options) -> None:
    renamed = dict(options.label_value)
    numbers = [row.label for row in table.kept() if re.fullmatch(r"-?\d+([.,]\d+)?", row.label)]
    whole = {label: re.sub("[.,]0+$", "", label) for label in numbers}  # 1.0, as pandas writes 1
    if not all(re.fullmatch(r"-?\d+", label) for label in whole.values()):
        whole = {}
    for row in table.kept():
        row.label = whole.get(row.label, row.label)
        row.label = renamed.get(row.label, row.label)
        row.left_out = "" if row.label else "no label"

    counts = Counter(row.label for row in table.kept("train") or table.kept())
    spellings = defaultdict(list)
    for label, _ in counts.most_common():
        spellings[_plain(label)].append(label)
    for row in table.kept():  # val/Dog/ goes with train/dog/
        if row.label not in counts and len(spellings.get(_plain(row.label), ())) == 1:
            row.label = spellings[_plain(row.label)][0]
    if options.labels_as_written:
        return
    _require_one_label_each(counts)
    hidden = ["-1"] if "-1" in counts and "0" in counts else []
    if blanks := [label for label in counts if NO_VALUE.fullmatch(label)] + hidden:
        advice = some((flag("label-value", f"{label}=") for label in blanks), " ")
        stop(
            f"{some(map(repr, blanks))} could be a class, or mean that an image has no label",
            f"Pass {advice} to leave those out (or name a class after the =), or {AS_WRITTEN}",
        )
    merges = [(each, first) for first, *rest in spellings.values() for each in rest]
    if merges := [(old, new) for old, new in merges if len(old) > 1]:  # a and A may be letters
        advice = some((flag("label-value", f"{old}={new}") for old, new in merges), " ")
        cause = f"{merges[0][0]!r} and {merges[0][1]!r} could be one class or two"
        stop(cause, f"Pass {advice} to merge them, or {AS_WRITTEN}")


def _plain(label: str) -> str:
    """Without what typists vary: case, kinds of space, a final dot, a number's zeros."""
    label = re.sub(r"[\s_]+", " ", normalize("NFKC", label).casefold()).strip().rstrip(".")
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", label)


def _require_one_label_each(labels: Collection[str]) -> None:
    """A cell is a list if it has bars, or if its parts are labels too or come in other lists."""
    listed = {x: [*filter(None, re.split(r"\s*[;,]\s*|[][\"']", x))] for x in labels}
    uses = Counter(part for parts in listed.values() for part in set(parts))
    for label, parts in listed.items():
        loose = re.split(r"\s*[/+&]\s*|\s+", label)
        if (
            "|" in label
            or (len(parts) > 1 and (label[0] == "[" or sum(uses[x] > 1 for x in parts) > 1))
            or (len(parts) > 1 and ";" in label and any(uses[x] > 1 for x in parts))
            or (len(loose) > 1 and all(x in labels or x.isdecimal() for x in loose))
        ):
            stop(
                f"{label!r} looks like several labels, but an image can have only one",
                f"Keep one for each image, or pass {AS_WRITTEN} to make a class of each combination",
            )

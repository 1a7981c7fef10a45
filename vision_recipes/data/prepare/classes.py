"""Turn labels as they are written into classes, with one spelling for each class."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from unicodedata import normalize

from .dataset import Dataset
from .flags import Options
from .messages import flags, listed, stop

# How pandas, R, databases and spreadsheets write a missing value.
NO_VALUE = re.compile(
    r"(?i:#?n/a|<?na>?|nan|null|nat|\\n|undefined|unlabell?ed)|None|[-?]+|\.|#[A-Z/0]+[!?]"
)
LIST = re.compile(r"\||^[\[({].*,")  # a|b, or a list as Python prints it
AS_WRITTEN = "--labels-as-written"


def settle_classes(data: Dataset, options: Options, are_names: bool) -> None:
    """Apply --label-value, unify spellings, and stop at labels that may not be classes.

    `are_names` is true if the labels are known to be class names, as folder names are. Otherwise
    they are table cells, which may also be numbers, lists of labels or missing values.
    """
    numbers = {row.label for row in data.kept() if re.fullmatch(r"-?\d+([.,]\d+)?", row.label)}
    integers = {label: re.sub("[.,]0+$", "", label) for label in numbers}  # pandas writes 1 as 1.0
    if are_names or not all(re.fullmatch(r"-?\d+", label) for label in integers.values()):
        integers = {}
    labels, renamed = {integers.get(row.label, row.label) for row in data.kept()}, {}
    for value in options.label_value:  # OLD and NEW may themselves contain an =
        if "=" not in value:
            raise ValueError(f"--label-value {value} must be OLD=NEW, or OLD=")
        old = max((x for x in labels if value.startswith(f"{x}=")), key=len, default="")
        renamed[old] = value.removeprefix(f"{old}=")
    for row in data.kept():
        row.label = integers.get(row.label, row.label)
        row.label = renamed.get(row.label, row.label)
        row.left_out = "" if row.label else "no label"

    counts = Counter(row.label for row in data.kept("train") or data.kept())
    spellings = defaultdict(list)
    for label, _ in counts.most_common():
        spellings[plain_spelling(label)].append(label)
    for row in data.kept():  # val/Dog/ takes the spelling of train/dog/
        if row.label not in counts and len(spellings.get(plain_spelling(row.label), ())) == 1:
            row.label = spellings[plain_spelling(row.label)][0]
    if options.labels_as_written:
        return
    if not are_names:
        _require_one_label_each(counts)
        _require_values(counts)
    # Map each rarer spelling to the most common one. Single letters are exempt, because A and a may
    # really be two classes.
    variants = {x: first for first, *rest in spellings.values() for x in rest if len(x) > 1}
    if variants:
        cause = "{!r} and {!r} could be one class or two".format(*next(iter(variants.items())))
        advice = flags("label-value", map("=".join, variants.items()))
        stop(cause, f"Pass {advice} to merge them, or {AS_WRITTEN}")


def plain_spelling(label: str) -> str:
    """The label, ignoring case, underscores, extra spaces, a final dot and zero padding."""
    label = re.sub(r"[\s_]+", " ", normalize("NFKC", label).casefold()).strip().rstrip(".")
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", label)


def _require_values(labels: Collection[str]) -> None:
    """Stop at labels such as NA, which usually mean that the label is missing."""
    if blanks := [x for x in labels if NO_VALUE.fullmatch(x) or (x == "-1" and "0" in labels)]:
        advice = flags("label-value", (f"{label}=" for label in blanks))
        stop(
            f"{listed(map(repr, blanks))} could be a class, or mean that an image has no label",
            f"Pass {advice} to leave those out (or name a class after the =), or {AS_WRITTEN}",
        )


def _require_one_label_each(labels: Collection[str]) -> None:
    """Stop if the labels look like a multi-label data set, which is not supported.

    A label is taken to be a list in any of these cases:

    - It is written as one, like "a|b" or "[a, b]".
    - Its parts, separated by commas or semicolons, also occur in other labels.
    - Each of its words is a number or a label on its own, like "cat dog".
    - Over a third of the labels are another label plus one word, as happens with tags.
    """
    items = {x: set(re.split(r"\s*[;,]\s*", x)) for x in labels}
    words = {x: frozenset(re.split(r"[\s/+&]+", x)) for x in labels}
    uses, word_sets = Counter(item for each in items.values() for item in each), set(words.values())
    extended = [x for x in labels if any(words[x] - {word} in word_sets for word in words[x])]
    for label in labels:
        shared = [uses[item] > 1 for item in items[label]]
        is_list = len(shared) > 1 and (any(shared) if ";" in label else all(shared))
        parts = [word in labels or word.isdecimal() for word in words[label]]
        are_tags = len(extended) > max(1, len(labels) / 3) and label == extended[0]
        if LIST.search(label) or is_list or (len(parts) > 1 and all(parts)) or are_tags:
            stop(
                f"{label!r} looks like several labels, but an image can have only one",
                f"Keep one for each image, or pass {AS_WRITTEN} to make each combination a class",
            )

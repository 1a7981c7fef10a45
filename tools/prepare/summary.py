"""The lines that the command ends with: counts per class, and all that is wrong with the data."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from unicodedata import normalize

from .samples import Findings, Stored, printable, say, some

SHOWN = 20  # of each kind of problem
PROBLEMS_FILE = "problems.txt"


def list_problems(
    train: Sequence[Stored], val: Sequence[Stored], findings: Findings
) -> dict[str, list[str]]:
    """Each kind's heading, and a line for each problem of that kind."""
    copies = Counter(image.digest for images in (train, val) for image in images)
    groups: dict[bytes, list[tuple[str, Stored]]] = defaultdict(list)
    for split, images in (("train", train), ("val", val)):
        for image in images:
            if copies[image.digest] > 1:
                groups[image.digest].append((split, image))

    two_labels, both_splits = [], []
    for group in groups.values():
        line = " = ".join(f"{image.origin} ({split}, {image.label})" for split, image in group)
        if len({image.label for _, image in group}) > 1:
            two_labels.append(line)
        if len({split for split, _ in group}) > 1:
            both_splits.append(line)

    problems = {
        "unreadable files, left out": findings.unreadable,
        "identical files under two labels, kept": two_labels,
        "identical files in both splits, kept": both_splits,
    }
    if findings.missing:
        problems["labels without an image"] = findings.missing
    return problems


def save_long_lists(problems: Mapping[str, Sequence[str]], folder: Path) -> None:
    """If the terminal gets only the start of a list, a file gets all."""
    if any(len(lines) > SHOWN for lines in problems.values()):
        with (folder / PROBLEMS_FILE).open("x", encoding="utf-8") as file:
            for heading, lines in problems.items():
                print(f"{heading}: {len(lines):,}", file=file)
                file.writelines(f"  {printable(line)}\n" for line in lines)


def print_counts(
    train: Sequence[Stored], val: Sequence[Stored], folders: Mapping[str, str]
) -> None:
    in_train, in_val = (Counter(image.label for image in images) for images in (train, val))
    labels = sorted(folders, key=folders.__getitem__)
    width = min(40, max(len("class"), *map(len, folders.values())))
    say(f"{'class':<{width}} {'train':>9} {'val':>9}")
    for label in labels:
        say(f"{folders[label]:<{width}} {in_train[label]:>9,} {in_val[label]:>9,}")
    for label in labels:
        if folders[label] != label:
            say(f"note: the label {label[:200]!r} is the class {folders[label]!r}")


def warn_of_similar_labels(labels: Iterable[str]) -> None:
    """Dog beside dog is usually a slip, but not in a data set of letters. So none is merged."""
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[normalize("NFKC", label).casefold().rstrip(".")].append(repr(label))
    for alike in spellings.values():
        if len(alike) > 1:
            say(f"warning: {some(alike)} are separate classes; if they are one, spell them alike")


def print_problems(
    problems: Mapping[str, Sequence[str]], unlabelled: Sequence[str], destination: Path
) -> None:
    if unlabelled:
        say(f"images without a label, left out: {len(unlabelled):,}, such as {unlabelled[0]}")
    for heading, lines in problems.items():
        say(f"{heading}: {len(lines):,}")
        for line in lines[:SHOWN]:
            say(f"  {line[:500]}")
        if len(lines) > SHOWN:
            say(f"  and {len(lines) - SHOWN:,} more, in {destination / PROBLEMS_FILE}")


def print_total(train: Sequence[Stored], val: Sequence[Stored], destination: Path) -> None:
    ways = Counter(image.how for image in (*train, *val))
    how = ", ".join(f"{count:,} {way}" for way, count in ways.most_common())
    say(f"wrote {len(train):,} training and {len(val):,} validation images to {destination}: {how}")

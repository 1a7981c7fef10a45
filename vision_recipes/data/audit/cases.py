"""Choose the cases that the page shows, and encode their images, within a size limit.

A case is one image, or several side by side, for the user to decide on. The records made here
become the page's JSON. Each name appears twice: as `name` for display, and as `cell` for writing to
decisions.csv. So the page's script need not know how either is escaped.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from jinja2.utils import htmlsafe_json_dumps

from vision_recipes.images import load_small
from vision_recipes.page import data_uri
from vision_recipes.text import printable, spreadsheet_text

from .findings import Findings, Group, crosses_classes, crosses_splits
from .listing import Entry

# The image sizes to try, in pixels on the long side. Smaller images are too hard to judge.
SIDES = (640, 512, 384, 288, 224)
SAMPLE = 16  # images that are encoded to estimate the total size
PER_PAGE = 12  # images
ODDEST = 18  # how many of the most unusual images are shown

Record = dict[str, Any]


class Case(NamedTuple):
    """Images that are judged side by side, or a single one."""

    images: Sequence[Entry]
    title: str = ""
    harm: str = ""  # whether a group of copies spans splits or classes, in words
    suggested: str = ""  # a likelier class
    group: int | None = None  # the same for all parts of one group of copies


class Selection(NamedTuple):
    cases: dict[str, list[Record]]  # by section; each names its images by their index in `images`
    images: list[Record]
    left_out: dict[str, int]  # by section, the cases for which there was no room


def list_cases(findings: Findings) -> dict[str, list[Case]]:
    """The cases of each section of the page, the worst first."""
    return {
        "labels": [
            Case([doubt.image], f"doubt {doubt.score:.3f}", suggested=doubt.suggested)
            for doubt in findings.disputed
        ],
        "copies": [
            part for number, group in enumerate(findings.groups) for part in parts(group, number)
        ],
        "alike": [Case(pair[:2], f"similarity {pair.similarity:.3f}") for pair in findings.alike],
        "odd": [Case([image]) for image in findings.oddest_first[:ODDEST]],
    }


def parts(group: Group, number: int) -> Iterator[Case]:
    """Divide a group of copies into cases that each fit on one page."""
    lowest, highest = f"{min(group.similarities):.3f}", f"{max(group.similarities):.3f}"
    similarity = lowest if lowest == highest else f"{lowest} to {highest}"
    crossed = {"splits": crosses_splits(group.images), "classes": crosses_classes(group.images)}
    harm = " · ".join(f"across {what}" for what, crosses in crossed.items() if crosses)
    # Put one image of each split and class first, so that the first page shows the conflict.
    leaders: dict[tuple[str, str], Entry] = {}
    for image in group.images:
        leaders.setdefault((image.split, image.label), image)
    images = list(dict.fromkeys([*leaders.values(), *group.images]))
    starts = range(0, len(images), PER_PAGE)
    for count, start in enumerate(starts, 1):
        part = f", part {count:,} of {len(starts):,}" if len(starts) > 1 else ""
        title = f"{len(images):,} copies{part} · similarity {similarity}"
        yield Case(images[start : start + PER_PAGE], title, harm, group=number)


def select(root: Path, sections: dict[str, list[Case]], budget: int) -> Selection:
    """Use the largest image size at which all cases fit in `budget` bytes.

    If they do not fit even at the smallest size, keep only the worst cases.
    """
    cases = chain.from_iterable(sections.values())
    images = list(dict.fromkeys(image for case in cases for image in case.images))
    sample = images[:: 1 + len(images) // SAMPLE]
    for side in SIDES[:-1]:
        mean = sum(size(image_record(root, image, side)) for image in sample) / len(sample)
        if mean * len(images) <= budget:
            selection = fill(root, sections, side, budget)
            if not any(selection.left_out.values()):
                return selection
    return fill(root, sections, SIDES[-1], budget)


def fill(root: Path, sections: dict[str, list[Case]], side: int, budget: int) -> Selection:
    """Add cases until the budget is spent. Sections alternate, so that each gets its share."""
    shown: dict[str, list[Record]] = {section: [] for section in sections}
    records: list[Record] = []
    places: dict[Entry, int] = {}  # an image is stored once, however many cases it is in
    for section, case in take_turns(sections):
        new = [image for image in case.images if image not in places]
        places.update({image: place for place, image in enumerate(new, len(records))})
        new_records = [image_record(root, image, side) for image in new]
        record = case_record(case, places)
        budget -= size(record) + sum(map(size, new_records))
        if budget < 0:
            break
        shown[section].append(record)
        records += new_records
    left_out = {section: len(sections[section]) - len(shown[section]) for section in sections}
    return Selection(shown, records, left_out)


def take_turns(sections: dict[str, list[Case]]) -> Iterable[tuple[str, Case]]:
    for cases in zip_longest(*sections.values()):
        yield from ((section, case) for section, case in zip(sections, cases) if case)


def size(record: Record) -> int:
    """A record's size in the page, in bytes, including the ", " that follows it in a list."""
    return len(htmlsafe_json_dumps(record)) + 2


def case_record(case: Case, places: dict[Entry, int]) -> Record:
    images = [places[image] for image in case.images]
    return case._asdict() | {"images": images, "suggested": class_record(case.suggested)}


def class_record(label: str) -> Record:
    return {"name": printable(label), "cell": spreadsheet_text(label)}


def image_record(root: Path, image: Entry, side: int) -> Record:
    path = root / image.name
    return {
        "name": printable(image.name),
        "cell": spreadsheet_text(str(path.absolute())),
        "split": printable(image.split),
        "label": class_record(image.label),
        "src": as_webp(path, side),
    }


def as_webp(path: Path, side: int) -> str:
    """A data URI. WebP is smaller than JPEG, so the page holds more images."""
    image, content = load_small(path, side), io.BytesIO()
    image.thumbnail((side, side))
    tiny = max(image.size) <= 64  # the page would enlarge the artefacts of compression
    image.save(content, "webp", lossless=tiny, quality=75, method=2)
    return data_uri("webp", content)

"""Render audit.html: a single file under 30 MB that contains its own images and script."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from vision_recipes.page import render

from .cases import PER_PAGE, class_record, list_cases, select, size
from .findings import Findings
from .listing import HELD_OUT, Entry

MAX_BYTES = 29_000_000  # which leaves room for the notes on what is not shown, and the signature
CLASS_BYTES = 6_000_000  # the part of MAX_BYTES for the list of classes to relabel with
COUNTED_CLASSES = 2_000  # rows of the table of counts; one with the longest name takes 3 kB
SCRIPT = Path(__file__).with_name("review.js")


def draw_page(findings: Findings, unreadable: Sequence[Entry], next_command: str) -> bytes:
    sections = list_cases(findings)
    classes = [class_record(label) for label in findings.classes]
    fitting = sum(total <= CLASS_BYTES for total in accumulate(map(size, classes)))
    script = SCRIPT.read_text(encoding="utf-8")
    fixed = {"dataset": fingerprint(findings), "perPage": PER_PAGE, "classes": classes[:fitting]}

    def draw(cases: dict, images: list, left_out: dict[str, int]) -> bytes:
        return render(
            "data/audit/page.html",
            findings=findings,
            unreadable=unreadable,
            held_out=HELD_OUT,
            counted_classes=COUNTED_CLASSES,
            next_command=next_command,
            left_out=left_out,
            data=fixed | {"cases": cases, "images": images},
            script=script,
        )

    budget = MAX_BYTES - len(draw({}, [], {}))
    return allow_script(draw(*select(findings.root, sections, budget)), script)


def fingerprint(findings: Findings) -> str:
    """The key under which the browser stores decisions, since all local pages share one storage.

    It is the same for a second audit of the same files, and changes if any image does.
    """
    digest = hashlib.sha256(bytes(findings.root.absolute()))
    for name, label in sorted((image.name, image.label) for image in findings.images):
        status = (findings.root / name).stat()
        digest.update(json.dumps([name, label, status.st_size, status.st_mtime_ns]).encode())
    return digest.hexdigest()


def allow_script(page: bytes, script: str) -> bytes:
    """The pages' content security policy forbids every script. Allow this one, by its digest."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest())
    policy = b"default-src 'none';"
    return page.replace(policy, policy + b" script-src 'sha256-%s';" % digest, 1)

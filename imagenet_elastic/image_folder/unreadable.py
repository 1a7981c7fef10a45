"""A run's record of the training images that it could not read.

A resume refuses changed data, yet removing an unreadable image is the natural way to mend a run.
So the Scanner keeps a recorded image's place in the listing, and the order of the rest holds.
"""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

FORMAT_VERSION = 1


class UnreadableRecord:
    """One small file for each image in RUN/unreadable/, so that any rank or worker can write."""

    def __init__(self, run_folder: Path | None = None) -> None:
        self.run_folder = run_folder

    def add(self, name: str, problem: str) -> None:
        if self.run_folder is None:
            return
        key = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        path = self.run_folder / "unreadable" / f"{key}.json"
        partial = path.with_suffix(f".{os.getpid()}.partial")
        entry = {"format_version": FORMAT_VERSION, "name": name, "problem": problem}
        with suppress(OSError):  # a full disk must not hide the problem that is being reported
            path.parent.mkdir(exist_ok=True)
            partial.write_text(json.dumps(entry) + "\n")
            partial.replace(path)

    def read(self) -> dict[str, str]:
        """The problem of each image, by its path within the training folder."""
        if self.run_folder is None:
            return {}
        problems = {}
        for path in sorted(self.run_folder.glob("unreadable/*.json")):
            try:
                entry = json.loads(path.read_text())
                if entry["format_version"] != FORMAT_VERSION:
                    raise ValueError(f"its format version is not {FORMAT_VERSION}")
                problems[str(entry["name"])] = str(entry["problem"])
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{path} is damaged or from a newer release: {error}") from error
        return problems

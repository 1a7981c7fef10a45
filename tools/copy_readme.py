"""Fit an example's README to a copy, which has the scripts at its root and no other page."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection

FENCE = r"^ *```.*\n(?:.*\n)*? *``` *\n"
# A code block, a heading, a table's row, or a list item or paragraph with the lines that run on.
BLOCK = re.compile(rf"{FENCE}|^[#|].*\n|^\n|^.+\n(?:(?! *(?:```|[-*] |\d+\. )|[#|]).+\n)*", re.M)
HEADING = re.compile(r"(#+) (.*)")
CODE_OR_LINK = re.compile(rf"{FENCE}|!?\[(?P<text>[^\[\]]*)\]\((?P<target>[^)\s]+)\)", re.M)
LEFT_OUT_BACK_END = re.compile(r"\bIPUs?\b|Horovod")


def fit_readme(text: str, example: str, files: Collection[str], left_out: Collection[str]) -> str:
    """`files` are the copy's, and `left_out` those of the example that it lacks."""
    text = text.partition("## Copy it")[0]
    if left_out:
        text = without_back_ends(text, left_out)
    anchors = {anchor(match[2]) for match in map(HEADING.match, BLOCK.findall(text)) if match}
    text = CODE_OR_LINK.sub(lambda match: relink(match, example, files, anchors), text)
    return re.sub(rf"(?<![\w/]){example}/", "", text)


def without_back_ends(text: str, left_out: Collection[str]) -> str:
    """Drop the sections on IPUs and Horovod, and any other block that names one of their files."""
    kept, dropped_level = [], None
    for block in BLOCK.findall(text):
        if heading := HEADING.match(block):
            level = len(heading[1])
            if dropped_level is None or level <= dropped_level:
                dropped_level = level if LEFT_OUT_BACK_END.search(heading[2]) else None
        if dropped_level is None and not any(name in block for name in left_out):
            kept.append(block)
    return "".join(kept)


def anchor(heading: str) -> str:
    """The name by which GitHub links to a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def relink(match: re.Match[str], example: str, files: Collection[str], anchors: set[str]) -> str:
    """Keep a link that works in the copy. Turn any other into words."""
    text, target = match["text"], match["target"]
    if target is None or "://" in target:
        return match[0]
    path, mark, section = target.partition("#")
    if not path:
        return match[0] if section in anchors else text
    in_repository = posixpath.normpath(f"{example}/{path}")
    in_copy = in_repository.removeprefix(f"{example}/")
    beside = in_copy != in_repository or in_copy.startswith(("common", "LICENSE"))
    if beside and any(f"{file}/".startswith(f"{in_copy}/") for file in files):
        return match[0].replace(f"]({target})", f"]({in_copy}{mark}{section})")
    if text.strip("`") in (in_repository, posixpath.basename(in_repository)):
        return f"vision-recipes' {in_repository}"
    return f"{text} (vision-recipes' {in_repository})"

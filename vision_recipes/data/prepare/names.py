"""Normalise cells and names, and recognise those of images, labels, splits and subjects."""

import re
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from vision_recipes.images import SUFFIXES, fold, split_named

SPLITS = ("train", "val", "test")
# "holdout" could mean val or test, so it maps to itself and check_splits() asks which it is.
MORE_SPLITS = {"eval": "val", "evaluation": "val", "trainval": "train"}
MORE_SPLITS |= {name: name for name in ("holdout", "heldout", "unseen")}
LABEL_WORDS = {"label", "labels", "class", "classes", "category", "categories", "cls"}
TRUTH = dict.fromkeys(("1", "1.0", "true", "yes"), True)
TRUTH |= dict.fromkeys(("0", "0.0", "false", "no"), False)
# Words that add nothing to the name of a split, as in train_images or testset.
FILLER = r"set|data|dataset|split|images?|imgs?|labels?|list|files|partial|\d+"
SUBJECT = (  # words for what several images may share, from the broadest to the narrowest
    "patient|subject|subj|participant|person|individual|user|case|sub|lesion|specimen|slide"
    "|study|exam|session|video|vid|series|scan|scene|sequence|seq|clip|track|group"
)
SUBJECTS = SUBJECT.split("|")
# HEIC files count as images even without their library, so that the error can name that library.
IMAGE_SUFFIXES = {*SUFFIXES, ".heic", ".heif"}
IMAGE_NAME = re.compile(rf'.*?({"|".join(map(re.escape, IMAGE_SUFFIXES))})"?(?!\S)', re.IGNORECASE)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+|\d+")


def text(value: Any) -> str:
    """Convert a cell to text, normalising whitespace, Unicode accents and floats such as 1.0."""
    if value is None or value != value:  # only NaN differs from itself
        return ""
    if isinstance(value, list):
        return "|".join(map(text, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _tidy(str(value))


@lru_cache(10_000)  # saves memory, since repeated cells then share one string
def _tidy(cell: str) -> str:
    return " ".join(re.sub("[\0\u200b\ufeff]", "", normalize("NFC", cell)).split())


@lru_cache(10_000)
def words(name: str) -> tuple[str, ...]:
    """Split a name into lower-case words: trainLabels-01 gives train, labels and 01."""
    return tuple(word.lower() for word in WORD.findall(name))


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern matches all of the name's words, joined by single spaces."""
    return bool(re.fullmatch(pattern, " ".join(words(name))))


def split_suffix(name: str) -> tuple[str, str]:
    """Like os.path.splitext, but for an image's suffix only: "scan.v2" has none."""
    stem, dot, ending = name.rpartition(".")
    return (stem, dot + ending) if dot + ending.lower() in IMAGE_SUFFIXES else (name, "")


def is_label_heading(heading: str) -> bool:
    """Whether a heading is "label", "class" or the like.

    It may have a prefix, as in meta.label, or the number of a repeated column, as in label.1.
    """
    return re.sub(r" \(\d+\)$|\.\d$", "", fold(heading)).rpartition(".")[2] in LABEL_WORDS


def is_subject(name: str) -> bool:
    """Whether the name is a subject with a number, such as patient07 or left_video_3."""
    return matches(rf"(.* )?({SUBJECT})( id)? \d+", name)


def split_called(name: str) -> str:
    """The split that has exactly this name, or ""."""
    return split_named(name.strip()) or MORE_SPLITS.get(fold(name), "")


@lru_cache(10_000)
def split_in(name: str) -> tuple[str, str]:
    """Return the one split that a name mentions, or "", and its other words without filler.

    For example, seg_test_images gives ("test", "seg").
    """
    splits, others = set(), []
    for word in words(re.sub("(?i)(hold|held)[-_ ]?out", r"\1out", name)):
        if split := not word.isdecimal() and split_called(re.sub(f"({FILLER})$", "", word)):
            splits.add(split)
        elif not re.fullmatch(FILLER, word):
            others.append(word)
    if splits == {"train", "val"}:  # train_val.txt lists everything except the test set
        splits.remove("val")
    return splits.pop() if len(splits) == 1 else "", " ".join(others)


def split_of_file(path: str) -> str:
    """The split that a file's name mentions, or else the nearest of its folders, or ""."""
    return next(filter(None, (split_in(part)[0] for part in reversed(path.split("/")))), "")

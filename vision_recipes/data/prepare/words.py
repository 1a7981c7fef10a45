"""What the names of columns, files and folders say about labels, splits and subjects."""

import re
from functools import lru_cache

from vision_recipes.images import fold, split_named

SPLITS = ("train", "val", "test")
# A hold-out set is a split, but only its author knows which. So it is named, and then asked about.
MORE_SPLITS = {"eval": "val", "evaluation": "val", "trainval": "train"}
MORE_SPLITS |= {name: name for name in ("holdout", "heldout", "unseen")}
LABEL_WORDS = {"label", "labels", "class", "classes", "category", "categories", "cls"}
TRUTH = dict.fromkeys(("1", "1.0", "true", "yes"), True)
TRUTH |= dict.fromkeys(("0", "0.0", "false", "no"), False)
FILLER = r"set|data|dataset|split|images?|imgs?|labels?|list|files|partial|\d+"
SUBJECT = (
    "patient|lesion|subject|video|case|study|series|person|participant|individual|user|slide"
    "|specimen|session|clip|sequence|seq|scene|track|scan|exam|group"
)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+|\d+")


@lru_cache(10_000)
def words(name: str) -> tuple[str, ...]:
    """trainLabels-01 gives train, labels and 01."""
    return tuple(word.lower() for word in WORD.findall(name))


def matches(pattern: str, name: str) -> bool:
    """Whether the name's words, with spaces between them, are the pattern."""
    return bool(re.fullmatch(pattern, " ".join(words(name))))


def is_label_heading(heading: str) -> bool:
    """Also label.cls, meta.label, and a second column of that name: label (3) or label.1."""
    return re.sub(r" \(\d+\)$|\.\d$", "", fold(heading)).rpartition(".")[2] in LABEL_WORDS


def split_called(name: str) -> str:
    """The split that has exactly this name, or ""."""
    return split_named(name.strip()) or MORE_SPLITS.get(fold(name), "")


@lru_cache(10_000)
def split_in(name: str) -> tuple[str, str]:
    """The one split that a name mentions, or "", and the name's other telling words."""
    splits, others = set(), []
    for word in words(re.sub("(?i)(hold|held)[-_ ]?out", r"\1out", name)):
        if split := not word.isdecimal() and split_called(re.sub(f"({FILLER})$", "", word)):
            splits.add(split)
        elif not re.fullmatch(FILLER, word):
            others.append(word)
    if splits == {"train", "val"}:  # train_val.txt is all but the test set
        splits.remove("val")
    return splits.pop() if len(splits) == 1 else "", " ".join(others)


def split_of_file(path: str) -> str:
    """By its name, or else by the nearest of its folders that mentions a split."""
    return next(filter(None, (split_in(part)[0] for part in reversed(path.split("/")))), "")

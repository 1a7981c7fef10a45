"""Match labels to the existing classes, so that a different spelling creates no new class."""

from collections import defaultdict
from collections.abc import Sequence

from vision_recipes.data.prepare.classes import NO_VALUE, plain_spelling
from vision_recipes.data.prepare.destination import safe_name
from vision_recipes.data.prepare.messages import stop
from vision_recipes.data.prepare.names import text

from .listing import Item


class Classes:
    """The known classes. Creating it also relabels the items of val/Dog/ to match train/dog/."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._old = {item.label for item in items if item.split == "train"} - {""}
        self._by_spelling: dict[str, list[str]] = defaultdict(list)
        self.new: list[str] = []
        self.respelt: list[str] = []  # for the summary, as in "Dog as dog"
        for name in sorted(self._old):
            self._by_spelling[_spelling(name)].append(name)
        for item in (each for each in items if each.label):
            if known := self.find(item.label, item.name):
                item.label = known
            else:  # a class that training lacks
                self._by_spelling[_spelling(item.label)].append(item.label)

    def find(self, label: str, place: str) -> str:
        """The class that a label means, or "". `place` locates the label in error messages."""
        alike = self._by_spelling.get(_spelling(label), [])
        if label in alike:
            return label
        if len(alike) > 1:
            cause = f"{label!r}, at {place}, could be the class {' or '.join(map(repr, alike))}"
            stop(cause, "Spell it as one of them")
        if alike:
            return alike[0]
        return safe_name(label) if safe_name(label) in self._old else ""  # as `prepare` names it

    def find_or_make(self, label: str, place: str) -> str:
        """Like find(), but an unknown label starts a new class."""
        if known := self.find(label, place):
            if known != text(label):
                self.respelt.append(f"{text(label)} as {known}")
            return known
        if NO_VALUE.fullmatch(label):
            cause = f"{label!r}, at {place}, could be a new class, or mean that there is no label"
            stop(cause, "Give the class another name; in a table, a blank label removes the image")
        name = safe_name(text(label))
        if name.casefold() in map(str.casefold, self.new):
            stop(f"{label!r}, at {place}, would share the folder {name}", "Give it another name")
        self._by_spelling[_spelling(label)].append(name)
        self.new.append(name)
        return name


def _spelling(label: str) -> str:
    return plain_spelling(text(label).replace(",", "."))  # a spreadsheet may save 0.5 as 0,5

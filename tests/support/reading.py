"""What the tests of images.py share."""

from pathlib import Path
from types import SimpleNamespace

from images import ImageFiles, list_for_training, load_image
from support.messy_folder import class_by_colour


def scan(root, val_fraction=0.2):
    """The folder as an example reads it for training, with all that was noted."""
    notes = []
    splits = list_for_training(Path(root), val_fraction, notes.append)
    train, val = (ImageFiles(split, class_by_colour) for split in splits)
    return SimpleNamespace(train=train, val=val, classes=splits[0].classes, notes="\n".join(notes))


def names(images):
    return [file.path for file in images.split.files]


def assert_labelled_by_colour(images, classes):
    assert len(images) > 0
    for index, path in enumerate(images.split.paths()):
        colour, label = images[index]
        assert (load_image(path).mode, colour) == ("RGB", classes[label])

"""What the tests of image_folder share."""

from pathlib import Path
from types import SimpleNamespace

from image_folder import Scanner, load_picture
from support.messy_folder import class_by_colour


def scan(root, skip_bad=False, **options):
    """Both splits, with all that the Scanner said."""
    notes = []
    scanner = Scanner(Path(root), skip_bad, notes.append, **options)
    train, classes = scanner.train()
    val = scanner.val(classes)
    return SimpleNamespace(
        train=train, val=val, classes=classes, notes="\n".join(notes), skipped=scanner.skipped
    )


def names(pictures):
    return [pictures.name(index) for index in range(len(pictures))]


def assert_labelled_by_colour(pictures, classes):
    assert len(pictures) > 0
    for index, label in enumerate(pictures.labels.tolist()):
        image = load_picture(pictures.path(index))
        assert image.mode == "RGB"
        assert class_by_colour(image) == classes[label]

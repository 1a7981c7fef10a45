"""What the tests of image_files and image_folder share."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import torch

from image_files import load_image, read_folder
from image_folder import CropAndFlip, ImageDataset, Loader, describe_data
from support.messy_folder import class_by_colour

CPU = torch.device("cpu")
FLAGS = {
    "val_fraction": 0.2,
    "skip_bad_images": False,
    "evaluate": None,
    "split": "val",
    "score_copies": False,
    "output": None,
    "trained_on": None,
}


def scan(root, validate=True, **flags):
    """The folder as an example with these flags reads it, with all that was printed."""
    with redirect_stdout(io.StringIO()) as printed:
        folder = read_folder(Path(root), SimpleNamespace(**{**FLAGS, **flags}), validate)
    return SimpleNamespace(**folder._asdict(), notes=printed.getvalue())


def record(found, trained_on=None):
    """What a checkpoint would keep of this training set."""
    return describe_data(ImageDataset(found.train, CropAndFlip(8)), found.classes, trained_on)


def evaluate(root, trained_on, **flags):
    return scan(root, evaluate=Path("run/checkpoint.pt"), trained_on=trained_on, **flags)


def loader(dataset, classes=6, **options):
    defaults = {"seed": 0, "workers": 0, "device": CPU, "skip_bad": False}
    return Loader(dataset, classes, **{**defaults, **options})


def read_all(images, transform=None, **options):
    """One batch of all the images, and the problems of those that were skipped."""
    with loader(ImageDataset(images, transform or CropAndFlip(8)), **options) as opened:
        (batch,) = opened.batches([range(len(images))])
    return batch, opened.skipped


def names(images):
    return [name for name, _ in images.samples()]


def assert_labelled_by_colour(images, classes):
    assert len(images) > 0
    for index, label in enumerate(images.labels.tolist()):
        image = load_image(images.path(index))
        assert image.mode == "RGB"
        assert class_by_colour(image) == classes[label]

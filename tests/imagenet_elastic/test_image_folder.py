import pickle
import random
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import image_folder
from image_folder import (
    PictureDataset,
    Scanner,
    load_picture,
    normalise,
    readable,
    train_transform,
    val_transform,
)
from support import assert_identical
from support.messy_folder import CAT, CLASSES, STATES, put, write

pytestmark = pytest.mark.filterwarnings("error")

REFUSED = {
    "class_only_in_val": "'bee'",
    "empty_class_in_train": "'bee'",
    "no_val": "val or valid.* holds train",
    "flat_val_no_labels": "no labels",
}
BAD_PICTURES = ["truncated", "empty_file", "web_page_named_jpg", "broken_link"]
COUNTS = {
    "class_missing_in_val": (24, 10),
    "empty_class_in_val": (24, 10),
    "three_classes": (12, 6),
    "train_copy_in_val": (24, 13),
}
NOTES = {
    "class_missing_in_val": "no validation pictures of bee",
    "empty_class_in_val": "no validation pictures of bee",
    "class_case_differs": "'Dog'",
    "flat_val_tiny": "val_annotations.txt",
    "flat_val_kaggle": "LOC_val_solution.csv",
    "stray_picture": "1 outside any class folder",
    "named_validation": "validation",
    "named_test": "test data",
}


def class_by_colour(picture):
    """The generator paints each class in its own colour."""
    colour = np.asarray(picture)[-1, -1]
    return CLASSES[sum(int(level > 120) << bit for bit, level in enumerate(colour)) - 1]


def scan(root, skip_bad=False):
    notes = []
    scanner = Scanner(root, skip_bad, notes.append)
    train, classes = scanner.train()
    return train, scanner.val(classes), classes, "\n".join(notes), scanner.skipped


def samples(pictures):
    return [
        (str(pictures.path(index)), label) for index, label in enumerate(pictures.labels.tolist())
    ]


def assert_labelled_by_colour(pictures, classes):
    for path, label in samples(pictures):
        picture = load_picture(Path(path))
        assert picture.mode == "RGB"
        assert class_by_colour(picture) == classes[label]


@pytest.mark.parametrize("state", sorted(STATES.keys() - REFUSED.keys() - set(BAD_PICTURES)))
def test_an_untidy_folder_is_read_right(state):
    train, val, classes, notes, _ = scan(write(Path("data"), state))
    assert (len(train), len(val)) == COUNTS.get(state, (24, 12))
    assert NOTES[state] in notes if state in NOTES else not notes
    if state == "numbered_classes":
        assert classes == ["10", "11", "12", "7", "8", "9"]
        classes = [CLASSES[int(name) - 7] for name in classes]
    assert_labelled_by_colour(val, classes)
    if state not in ("greyscale", "grey_16_bit", "palette"):  # their colours are checked below
        assert_labelled_by_colour(train, classes)


@pytest.mark.parametrize("state", REFUSED)
def test_a_folder_that_would_mislabel_is_refused(state):
    with pytest.raises((OSError, ValueError), match=REFUSED[state]):
        scan(write(Path("data"), state))


@pytest.mark.parametrize("state", BAD_PICTURES)
def test_a_bad_picture_is_named_or_skipped_and_counted(state):
    def read_all(skip):
        train, *_, skipped = scan(Path("data"), skip)
        skipped = set(skipped) if skip else None
        loader = DataLoader(PictureDataset(train, val_transform(8)), 5)
        return sum(len(readable(batch, skipped)[1]) for batch in loader), len(skipped)

    write(Path("data"), state)
    with pytest.raises((OSError, ValueError), match=r"cat/(cat_train_0|link)\.jpg.*--skip-bad"):
        read_all(skip=False)
    assert read_all(skip=True) == (24 if state == "broken_link" else 23, 1)


@pytest.mark.parametrize(
    "state",
    ["greyscale", "grey_16_bit", "alpha", "palette", "exif_rotated", "cmyk", "png_named_jpeg"],
)
def test_pixels_are_what_a_viewer_shows(state):
    (path,) = write(Path("data"), state).glob("train/cat/cat_train_0.*")
    expected = np.array(CAT.convert("L").convert("RGB") if "grey" in state else CAT, dtype=float)
    if state == "alpha":
        expected[:, :24] = 255
    if state == "palette":
        rgba = np.asarray(Image.open(path).convert("RGBA"), dtype=float)
        expected = 255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255
    error = np.abs(np.asarray(load_picture(path)) - expected)
    assert error.mean() < 8 if state in ("greyscale", "exif_rotated", "cmyk") else error.max() <= 1


def test_a_tidy_folder_gives_torchvisions_samples_and_tensors():
    root = write(Path("data"))
    put(root / "train/cat/a/nested.png", CAT)
    train, val, classes, *_ = scan(root)
    stock = datasets.ImageFolder(root / "train")
    assert (samples(train), classes) == (stock.samples, stock.classes)
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    expected = datasets.ImageFolder(root / "val", transforms.Compose(steps))[3][0]
    actual = normalise(PictureDataset(val, val_transform(224))[3][0][None])[0]
    torch.testing.assert_close(actual, expected)


def test_other_junk_links_and_spellings():
    root = write(Path("data"))
    for junk in ("@eaDir/a.jpg", "cat/@eaDir/a.jpg/SYNO.jpg", "$RECYCLE.BIN/a.jpg", "cat/a.jpg~"):
        put(root / "train" / junk, CAT, format="JPEG")
    put(root / "train/cat/no_suffix", CAT, format="PNG")
    put(root / "train/cat/boxes.XML", b"<boxes/>")
    (root / "train/cat/loop").symlink_to("..")
    shutil.move(root / "train/dog", "elsewhere")
    (root / "train/dog").symlink_to(Path("elsewhere").resolve())
    (root / "train/eel").rename(root / "train" / unicodedata.normalize("NFC", "éel"))
    (root / "val/eel").rename(root / "val" / unicodedata.normalize("NFD", "Éel"))
    (root / "train/unused").mkdir()
    (root / "val").rename(root / "Valid")
    train, val, classes, notes, _ = scan(root)
    assert (len(train), len(val), len(classes)) == (25, 12, 6)
    assert "1 .xml" in notes and "unused" in notes
    assert_labelled_by_colour(val, [name.replace("é", "e") for name in classes])


def test_an_ambiguous_spelling_shows_both():
    root = write(Path("data"))
    (root / "train/eel").rename(root / "train/DOG")
    (root / "val/dog").rename(root / "val/Dog")
    with pytest.raises(ValueError, match="'Dog', which could be 'DOG' or 'dog'"):
        scan(root)


@pytest.mark.parametrize("seed", range(25))
def test_a_label_file_is_read_however_it_was_saved(seed):
    draw = random.Random(seed)
    path = write(Path("data"), "flat_val_tiny") / "val/val_annotations.txt"
    rows = [line.split("\t")[: draw.choice([2, 6])] for line in path.read_text().splitlines()]
    draw.shuffle(rows)
    delimiter, quote = draw.choice(["\t", ",", ", ", ";", " "]), draw.choice(["", '"'])
    name = draw.choice([str, str.lower, "images\\{}".format, lambda text: text[:-5]])
    rows = [["picture", "class"], *([name(row[0]), *row[1:]] for row in rows), []]
    lines = [delimiter.join(f"{quote}{cell}{quote}" for cell in row) for row in rows]
    text = draw.choice(["\n", "\r\n", "\r"]).join(["Étiquettes", *lines])
    path.write_bytes(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    _, val, classes, *_ = scan(Path("data"))
    assert len(val) == 12
    assert_labelled_by_colour(val, classes)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda rows: rows[1:], "no label for"),
        (lambda rows: [*rows, "val_0.JPEG\tfox"], "two labels"),
    ],
)
def test_a_gap_or_a_contradiction_in_a_label_file_is_refused(edit, cause):
    path = write(Path("data"), "flat_val_tiny") / "val/val_annotations.txt"
    path.write_text("\n".join(edit(path.read_text().splitlines())))
    with pytest.raises(ValueError, match=cause):
        scan(Path("data"))


def test_a_picture_over_the_limit_is_refused_by_name():
    Image.new("1", (10_000, image_folder.MAX_PIXELS // 10_000 + 1)).save("huge.png")
    with pytest.raises(ValueError, match=r"huge\.png: over the limit"):
        load_picture(Path("huge.png"))


def test_augmentation_follows_seed_epoch_and_index_alone(folder):
    dataset = PictureDataset(scan(folder)[0], train_transform(32), seed=1)
    state = torch.get_rng_state()
    first = dataset[3, 5][0]
    assert_identical(torch.get_rng_state(), state)
    torch.rand(1)
    assert_identical(pickle.loads(pickle.dumps(dataset))[3, 5][0], first)
    assert not torch.equal(dataset[4, 5][0], first)

import random
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from images import DataError, File, Split, hold_out
from support.messy_folder import CAT, CLASSES, put, write
from support.reading import assert_labelled_by_colour, names, scan


def held_out(files, fraction=0.2):
    for name in files:
        put(Path(name), b"content")
    _, val = hold_out(Split(Path(), [File(name, "cat") for name in files], ["cat"]), fraction)
    return {file.path for file in val.files}


@pytest.fixture
def unsplit():
    """Six class folders of four images each."""
    return (write(Path("source")) / "train").rename("data")


@pytest.mark.parametrize("seed", range(30))
def test_a_hold_out_has_its_size_and_barely_moves_when_a_file_is_added(seed):
    draw = random.Random(seed)
    files = [
        f"cat/{number}.jpg" for number in draw.sample(range(10**6), draw.choice([2, 3, 9, 200]))
    ]
    fraction = draw.choice([0.01, 0.2, 0.5, 0.99])
    held = held_out(files, fraction)
    assert held < set(files) and held
    assert abs(len(held) - fraction * len(files)) <= 0.5 or len(held) in (1, len(files) - 1)
    assert held_out(draw.sample(files, len(files)), fraction) == held
    assert len((held_out([*files, "cat/new.jpg"], fraction) - {"cat/new.jpg"}) ^ held) <= 1


def test_a_hold_out_follows_the_file_names_alone():
    files = [f"é{number}.jpg" for number in range(10)]
    assert held_out(files) == {
        "é3.jpg",
        "é4.jpg",
    }  # a change would score old runs on training images
    elsewhere = [unicodedata.normalize("NFD", f"cat/{name}") for name in files]
    assert {unicodedata.normalize("NFC", name[4:]) for name in held_out(elsewhere)} == held_out(
        files
    )
    assert held_out(files[:1]) == held_out(files, 0) == set()


def test_class_folders_and_train_alone_are_split_alike_by_class(unsplit):
    everything = {path.relative_to(unsplit).as_posix() for path in unsplit.glob("*/*")}
    found = scan(unsplit, val_fraction=0.5)
    assert sorted(names(found.train) + names(found.val)) == sorted(everything)
    assert np.bincount(found.val.targets).tolist() == [2] * 6
    assert "12 images are held out" in found.notes
    assert_labelled_by_colour(found.train, found.classes)
    assert_labelled_by_colour(found.val, found.classes)
    put(Path("contest/test/0001.jpg"), CAT)  # no labels, so no use for validation
    unsplit.rename("contest/train")
    assert names(scan("contest", val_fraction=0.5).val) == names(found.val)


def test_nothing_is_held_out_at_fraction_0(unsplit):
    found = scan(unsplit, val_fraction=0)
    assert (len(found.train), len(found.val)) == (24, 0)


def test_a_fraction_that_is_not_used_gets_a_note():
    found = scan(write(Path("data")), val_fraction=0.5)
    assert (len(found.train), len(found.val)) == (24, 12)
    assert "--val-fraction is not used" in found.notes


@pytest.mark.parametrize(
    "renamed",
    [("test_tube", "train"), ("invalid", "valid"), ("dev", "train"), ("approx~", "~approx~")],
)
@pytest.mark.parametrize("others", [0, 4])
def test_classes_may_be_named_like_splits_or_junk(unsplit, renamed, others):
    for name in CLASSES[others:4]:
        shutil.rmtree(unsplit / name)
    for old, new in zip(("eel", "fox"), renamed):
        (unsplit / old).rename(unsplit / new)
    if not others and "train" in renamed:  # these could as well be two splits with no labels
        with pytest.raises(DataError, match="if they are classes, move them into a new train/"):
            scan(unsplit)
        Path("new").mkdir()
        unsplit = unsplit.rename("new/train").parent
    assert scan(unsplit).classes == sorted([*CLASSES[:others], *renamed])


def test_a_class_named_train_with_folders_of_its_own_is_not_taken_for_the_split(unsplit):
    (unsplit / "train").mkdir()
    (unsplit / "eel").rename(unsplit / "train/old")
    (unsplit / "fox").rename(unsplit / "train/new")
    with pytest.raises(DataError, match=r"ant, .*train\. If those are splits"):
        scan(unsplit)
    assert scan(unsplit / "train").classes == ["new", "old"]
    Path("new").mkdir()
    unsplit.rename("new/train")
    assert scan("new").classes == [*CLASSES[:4], "train"]


def test_dev_is_a_validation_split_and_goes_before_test():
    root = write(Path("data"))
    (root / "val").rename(root / "dev")
    put(root / "test/cat/a.jpg", CAT)
    found = scan(root)
    assert (len(found.train), len(found.val), found.val.split.folder) == (24, 12, root / "dev")


def test_unlabelled_test_images_beside_the_classes_are_not_a_class(unsplit):
    put(unsplit / "test/1.jpg", CAT)
    with pytest.raises(DataError, match="If those are splits"):
        scan(unsplit)


@pytest.mark.parametrize(
    "splits",
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainSet", "TestSet"),
        ("apprentissage", "essai"),
        ("learn", "val"),
    ],
)
def test_splits_with_other_names_are_not_taken_for_classes(splits):
    source = write(Path("source"))
    for old, new in zip(("train", "val"), splits):
        shutil.copytree(source / old, Path("data", new))
    with pytest.raises(DataError, match=f"{splits[0][:5]}.*name them train and val"):
        scan("data")


@pytest.mark.parametrize(
    "files",
    [
        ["1.jpg", "2.jpg"],
        ["labels.csv", "images/1.jpg"],
        ["train.csv", "train/1.jpg", "test/2.jpg"],
        ["train.csv", "train_images/1.jpg", "test_images/2.jpg"],
        ["data/train-00000-of-00001.parquet"],
        ["train/0.tar", "val/0.tar"],
    ],
)
def test_other_layouts_are_sent_to_prepare(files):
    for name in files:
        put(Path("data", name), CAT if name.endswith(".jpg") else b"other")
    with pytest.raises(DataError, match="vision-recipes prepare") as refusal:
        scan("data")
    assert len(str(refusal.value).splitlines()) <= 2


def test_an_empty_file_moves_no_image_between_the_sides(unsplit):
    before = names(scan(unsplit).val)
    for number in range(9):
        put(unsplit / f"cat/{number}.jpg", b"")
    assert names(scan(unsplit).val) == before

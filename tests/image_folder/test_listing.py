import os
import shutil
import unicodedata
from pathlib import Path

import pytest
from torchvision import datasets

from image_files import DataError, list_images, median_aspect
from support.messy_folder import CAT, CLASSES, STATES, put, write
from support.reading import assert_labelled_by_colour, evaluate, names, scan

pytestmark = pytest.mark.filterwarnings("error")

REFUSED = {
    "class_only_in_val": "'bee'",
    "empty_class_in_train": "'bee'",
    "flat_val_no_labels": "(?s)no labels.*vision-recipes prepare",
}
BAD_IMAGES = {"truncated", "empty_file", "web_page_named_jpg", "broken_link"}
COUNTS = {
    "class_missing_in_val": (24, 10),
    "empty_class_in_val": (24, 10),
    "three_classes": (12, 6),
    "no_val": (18, 6),
}
NOTES = {
    "class_missing_in_val": "no validation images of bee",
    "empty_class_in_val": "no validation images of bee",
    "class_case_differs": "'Dog'",
    "flat_val_tiny": "val_annotations.txt",
    "flat_val_kaggle": "LOC_val_solution.csv",
    "stray_image": "1 outside any class folder",
    "named_validation": "validation",
    "named_test": "test data",
    "named_testing": "test data",
    "train_copy_in_val": "1 of 13 validation images are in the training set too",
    "no_val": "6 of 24 images are held out",
}


@pytest.mark.parametrize("state", sorted(STATES.keys() - REFUSED.keys() - BAD_IMAGES))
def test_an_untidy_folder_is_read_right(state):
    found = scan(write(Path("data"), state))
    classes = found.classes
    assert (len(found.train), len(found.val)) == COUNTS.get(state, (24, 12))
    assert NOTES[state] in found.notes if state in NOTES else not found.notes
    assert "warning" not in found.notes
    if state == "numbered_classes":
        assert classes == ["10", "11", "12", "7", "8", "9"]
        classes = [CLASSES[int(name) - 7] for name in classes]
    assert_labelled_by_colour(found.val, classes)
    if state not in ("greyscale", "grey_16_bit", "palette"):  # test_decoding has their colours
        assert_labelled_by_colour(found.train, classes)


@pytest.mark.parametrize("state", REFUSED)
def test_a_folder_that_would_mislabel_is_refused(state):
    with pytest.raises(DataError, match=REFUSED[state]):
        scan(write(Path("data"), state))


def test_a_tidy_folder_gives_torchvisions_samples():
    root = write(Path("data"))
    put(root / "train/cat/a/nested.png", CAT)
    found, stock = scan(root), datasets.ImageFolder(root / "train")
    assert found.classes == stock.classes
    assert found.train.labels.tolist() == stock.targets
    assert [str(found.train.path(index)) for index in range(25)] == [p for p, _ in stock.samples]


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
    found = scan(root)
    assert (len(found.train), len(found.val), len(found.classes)) == (25, 12, 6)
    assert "1 .xml" in found.notes and "unused" in found.notes
    assert_labelled_by_colour(found.val, [name.replace("é", "e") for name in found.classes])


def test_an_ambiguous_spelling_shows_both():
    root = write(Path("data"))
    (root / "train/eel").rename(root / "train/DOG")
    (root / "val/dog").rename(root / "val/Dog")
    with pytest.raises(DataError, match="'Dog', which could be 'DOG' or 'dog'"):
        scan(root)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("train/ant/data", "../.."),
        ("train/ant/above", "../../.."),
        ("train/ant/more", "../../val/ant"),
        ("train/ant/one.jpg", "../../val/ant/ant_val_4.jpg"),
        ("train/other", "../val"),
        ("val/ant/data", "../.."),
        ("val/ant/more", "../../train/ant"),
        ("val/ant/one.jpg", "../../train/ant/ant_train_0.jpg"),
    ],
)
@pytest.mark.parametrize("val_is_elsewhere", [False, True])
def test_a_link_never_mixes_the_splits(link, target, val_is_elsewhere):
    root = write(Path("data"))
    clean = scan(root)
    target = os.path.normpath((root / link).absolute().parent / target)
    if val_is_elsewhere:
        (root / "val").rename("moved")
        (root / "val").symlink_to("../moved")
    (root / link).symlink_to(target)
    found = scan(root)
    assert (names(found.train), names(found.val)) == (names(clean.train), names(clean.val))
    assert link in found.notes


def test_splits_may_be_links_into_one_store_but_not_into_each_other():
    root = write(Path("data"))
    clean = scan(root)
    (root / "store").mkdir()
    for path in list(root.glob("*/*/*.jpg")):
        path.rename(root / "store" / path.name)
        path.symlink_to(f"../../store/{path.name}")
    (root / "train/ant/leak.jpg").symlink_to("../../val/ant/ant_val_4.jpg")
    found = scan(root)
    assert (names(found.train), names(found.val)) == (names(clean.train), names(clean.val))
    shutil.rmtree(root / "val")
    (root / "train/ant/leak.jpg").unlink()
    (root / "val").symlink_to("train")
    with pytest.raises(DataError, match="val is the training folder"):
        scan(root)


def test_a_link_to_itself_is_a_broken_link():
    (write(Path("data")) / "train/cat/knot.jpg").symlink_to("knot.jpg")
    assert scan("data", skip_bad_images=True).val.skipped == [
        "cannot read data/train/cat/knot.jpg: a broken link"
    ]


def test_folders_nested_past_the_limit_are_refused():
    deep = write(Path("data")) / "train/cat" / ("d/" * 99)
    put(deep / "a.png", CAT)
    assert len(scan("data").train) == 25
    (deep / "d").mkdir()
    with pytest.raises(DataError, match="cat has folders nested over the limit of 100"):
        scan("data")


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("content", [b"", b"<html>404</html>"])
def test_skipping_must_leave_something(split, content):
    for path in write(Path("data")).glob(f"{split}/*/*"):
        path.write_bytes(content)
    with pytest.raises(DataError, match=f"data/{split} "):
        scan("data", skip_bad_images=True)


def test_weights_without_names_take_the_training_classes_or_else_validations():
    root = write(Path("data"), "class_missing_in_val")
    assert evaluate(root, None).classes == list(CLASSES)
    shutil.rmtree(root / "train")
    assert evaluate(root, None).classes == [name for name in CLASSES if name != "bee"]


@pytest.mark.parametrize(
    "place", ["train/.NET", "train/cat/.old", "extra", "test/cat", "valid/cat"]
)
def test_no_folder_of_images_is_passed_over_in_silence(place):
    put(write(Path("data")) / place / "a.jpg", CAT)
    found = scan("data")
    assert (len(found.train), len(found.val)) == (24, 12)
    assert f"data/{place}".removesuffix("/cat") in found.notes


def test_files_left_out_of_a_prediction_are_counted(capsys):
    for name in ("b.jpg", "more/a.png"):
        put(Path("photos", name), CAT)
    for name in ("1.mov", "more/2.MOV", "notes.txt", ".DS_Store"):
        put(Path("photos", name), b"other")
    put(Path("photos/empty.jpg"), b"")
    assert list_images(Path("photos")) == ["b.jpg", "empty.jpg", "more/a.png"]
    assert capsys.readouterr().out == "note: other files in photos, left out: 2 .mov, 1 .txt\n"


def test_the_median_aspect_is_of_the_long_side_over_the_short():
    assert median_aspect(Path("absent")) == median_aspect(Path()) == 1
    for number, size in enumerate([(30, 10), (10, 40), (10, 10), (500, 10), (10, 30)]):
        put(Path(f"data/{number % 2}/{number}.png"), CAT.resize(size))
    put(Path("data/0/bad.png"), b"<html>404</html>")
    assert median_aspect(Path("data")) == 3

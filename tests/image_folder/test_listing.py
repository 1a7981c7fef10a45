import shutil
import unicodedata
from pathlib import Path

import pytest
from torchvision import datasets

from images import DataError, UnreadableImage, find_images, is_mostly_tall, list_for_scoring
from support.messy_folder import CAT, CLASSES, STATES, put, write
from support.reading import assert_labelled_by_colour, names, scan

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
    "train_copy_in_val": (24, 13),  # test_seen.py leaves it out
}
NOTES = {
    "class_missing_in_val": "no images of bee",
    "empty_class_in_val": "no images of bee",
    "flat_val_tiny": "val_annotations.txt",
    "flat_val_kaggle": "LOC_val_solution.csv",
    "stray_image": "are in no class",
    "named_test": "test data",
    "named_testing": "test data",
    "no_val": "6 images are held out",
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
    assert found.train.targets == stock.targets
    assert list(map(str, found.train.split.paths())) == [p for p, _ in stock.samples]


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
    assert "1 .xml" in found.notes
    assert_labelled_by_colour(found.val, [name.replace("é", "e") for name in found.classes])


def test_an_ambiguous_spelling_shows_both():
    root = write(Path("data"))
    (root / "train/eel").rename(root / "train/DOG")
    (root / "val/dog").rename(root / "val/Dog")
    with pytest.raises(DataError, match="'Dog', which could be 'DOG' or 'dog'"):
        scan(root)


def test_weights_without_names_take_the_training_classes_or_else_validations():
    root = write(Path("data"), "class_missing_in_val")
    assert list_for_scoring(root, "val", print).classes == list(CLASSES)
    shutil.rmtree(root / "train")
    assert list_for_scoring(root, "val", print).classes == [
        name for name in CLASSES if name != "bee"
    ]


@pytest.mark.parametrize("place", ["extra", "valid/cat"])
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
    assert find_images(Path("photos"), print) == ["b.jpg", "empty.jpg", "more/a.png"]
    assert capsys.readouterr().out == "note: other files in photos are left out: 2 .mov, 1 .txt\n"


@pytest.mark.parametrize("state", sorted(BAD_IMAGES))
def test_a_bad_image_is_named_when_it_is_read(state):
    train = scan(write(Path("data"), state)).train
    with pytest.raises(UnreadableImage, match=r"data/train/cat/\w+\.jpg"):
        list(map(train.__getitem__, range(len(train))))


@pytest.mark.parametrize("target", ["..", "../..", "../../..", "."])
def test_a_link_that_leads_back_up_adds_nothing(target):
    root = write(Path("data"))
    clean = scan(root)
    (root / "train/ant/link").symlink_to(target)
    assert names(scan(root).train) == names(clean.train)


def test_tall_and_wide_images_are_noticed_if_they_are_most():
    assert not is_mostly_tall(Path("absent"))
    for number, size in enumerate([(30, 10), (10, 40), (10, 10), (20, 10)]):
        put(Path(f"data/{number % 2}/{number}.png"), CAT.resize(size))
    put(Path("data/0/bad.png"), b"<html>404</html>")
    assert not is_mostly_tall(Path("data"))
    put(Path("data/0/more.png"), CAT.resize((500, 10)))
    assert is_mostly_tall(Path("data"))

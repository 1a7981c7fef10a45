"""From image folders, as people have them, to databases."""

import gzip
import io
import json
import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder

from support import STORED, load_script, messy_folder, refusal, words
from support.caffe2 import Database, data, records_of

make_db = load_script("caffe2_port/make_db.py")


def datums(path, kind="lmdb"):
    return [data.parse(record) for record in records_of(path, kind)]


def labels(path):
    return sorted(datum.label for datum in datums(path))


def files_here():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("kind", ["lmdb", "minidb"])
def test_make_db_keeps_pixels_and_the_training_class_numbers(kind):
    root = messy_folder.write(Path("data"), "class_missing_in_val")
    make_db.main(words(root / "val", "db --raw --db_type", kind))
    classes, order = Database(Path("db"), kind).classes, [each.label for each in datums("db", kind)]
    assert classes == list(messy_folder.CLASSES)
    assert order != sorted(order) == [0, 0, 2, 2, 3, 3, 4, 4, 5, 5]
    for datum in datums("db", kind):
        sources = (root / "val" / classes[datum.label]).iterdir()
        assert (
            min(cv2.norm(data.decode(datum), cv2.imread(str(p)), cv2.NORM_INF) for p in sources)
            <= 1
        )


def test_testing_takes_its_class_numbers_from_training():
    root = messy_folder.write(Path("data"), "class_missing_in_val")
    (root / "train").rename(root / "Training")
    make_db.main(words((root / "val").rename(root / "Testing"), "db"))
    assert labels("db") == [0, 0, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_class_may_be_named_test():
    root = messy_folder.write(Path("data"))
    for split in ("train", "val"):
        (root / split / "ant").rename(root / split / "test")
    for split in ("train", "val"):
        make_db.main(words(root / split, split))
        assert Database(Path(split), "lmdb").classes[-1] == "test"


def test_val_db_keeps_a_split_that_is_there(folder, databases, capsys):
    assert "--val-db" in refusal(capsys, make_db.main, words(folder, "db"))
    make_db.main(words(folder, "train --val-db val"))
    assert (datums("train"), datums("val")) == (datums(databases[1]), datums(databases[3]))


def test_val_db_holds_out_a_part_of_each_class_whatever_the_seed(folder, capsys):
    shutil.copytree(folder / "train", "images")
    assert "--val-db" in refusal(capsys, make_db.main, words("images db --val-fraction 0.5"))
    make_db.main(words("images whole"))
    for seed in "01":
        make_db.main(
            words(f"images train{seed} --val-db val{seed} --val-fraction 0.25 --seed", seed)
        )
    assert "6 of 24 images are held out" in capsys.readouterr().out
    whole, train, val, val_again = (
        {datum.data for datum in datums(name)} for name in ("whole", "train0", "val0", "val1")
    )
    assert labels("val0") == list(range(6)) and val == val_again
    assert train == whole - val and len(train) == 18


def test_make_db_leaves_nothing_half_done_and_overwrites_nothing(capsys):
    train = messy_folder.write(Path("data"), "truncated") / "train"
    assert "cat_train_0.jpg" in refusal(capsys, make_db.main, words(train, "db"))
    assert files_here() == ["data"]
    make_db.main(words(train, "db --skip-bad-images"))
    assert "wrote 23 records in 6 classes to db, and skipped 1" in capsys.readouterr().out
    assert "already there" in refusal(capsys, make_db.main, words(train, "db"))
    assert len(datums("db")) == 23


def test_nothing_readable_makes_no_database(folder, capsys):
    shutil.copytree(folder, "data")
    for path in Path("data/val").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-200])
    for command in ("data/val db", "data train --val-db val"):
        assert "readable" in refusal(capsys, make_db.main, words(command, "--skip-bad-images"))
    assert files_here() == ["data"]


def test_sigterm_leaves_nothing_behind(folder, monkeypatch):
    def signalling(path, *more, real=make_db.to_datum):
        if "val" in path.parts:
            assert callable(signal.getsignal(signal.SIGTERM))  # or it would end the tests
            signal.raise_signal(signal.SIGTERM)
        return real(path, *more)

    monkeypatch.setattr(make_db, "to_datum", signalling)
    with pytest.raises(SystemExit) as ended:
        make_db.main(words(folder, "train --val-db val"))
    assert ended.value.code == 143 and files_here() == []


def test_an_image_too_long_for_jpeg_is_stored_raw():
    Image.new("RGB", (70_000, 1), "red").save("long.png")
    image = data.decode(data.parse(make_db.to_datum(Path("long.png"), 0, raw=False)))
    assert image.shape == (1, 70_000, 3) and (image == (0, 0, 255)).all()


def test_the_lmdb_map_grows_with_the_records():
    values = [bytes([index % 256]) * (index * 37 % 30_000 + 1) for index in range(1200)]
    make_db.write_lmdb(Path("db"), ((b"%010d" % index, each) for index, each in enumerate(values)))
    database = Database(Path("db"), "lmdb")
    assert [database[index] for index in range(len(database))] == values


def test_the_order_and_the_labels_are_torchvisions():
    random = np.random.default_rng(0)
    for number in range(60):
        parts = random.choice(["10", "7", "B", "a", "é"], random.integers(1, 3))
        messy_folder.put(Path("data/train", *parts, f"{number}.png"), Image.new("L", (1, 1)))
    ours, theirs = make_db.list_one(Path("data/train")), ImageFolder("data/train")
    assert [(f"data/train/{name}", label) for name, label in ours.files] == theirs.samples
    assert ours.classes == theirs.classes


@pytest.mark.parametrize(
    "state",
    [
        *("ds_store", "thumbs_db", "apple_double", "macosx", "stray_image", "class_case_differs"),
        *("ipynb_empty", "ipynb_as_class", "ipynb_in_class", "named_validation", "named_test"),
    ],
)
def test_junk_and_other_names_give_the_clean_databases(state):
    for name in ("clean", state):
        root = messy_folder.write(Path(name), name)
        make_db.main(words(root, f"{name}_train --val-db {name}_val"))
    for split in ("train", "val"):
        assert sorted(records_of(f"{state}_{split}")) == sorted(records_of(f"clean_{split}"))


def test_a_link_that_loops_repeats_no_image():
    train = messy_folder.write(Path("data")) / "train"
    (train / "cat" / "up").symlink_to("..")
    assert len(make_db.list_one(train).files) == 24


@pytest.mark.parametrize(
    "state", ["cmyk", "png_named_jpeg", "grey_16_bit", "alpha", "exif_rotated", "exif_corrupt"]
)
def test_pixels_are_those_that_a_viewer_shows(state):
    (path,) = messy_folder.write(Path("data"), state).glob("train/cat/cat_train_0.*")
    expected = np.array(messy_folder.CAT)
    if state == "grey_16_bit":
        expected = np.array(ImageOps.grayscale(messy_folder.CAT).convert("RGB"))
    if state == "alpha":
        expected[:, :24] = 255
    stored = data.decode(data.parse(make_db.to_datum(path, 0, raw=True)))[:, :, ::-1]
    assert np.abs(stored.astype(int) - expected).mean() < 8  # JPEG smooths the noise


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("class_only_in_val", "'bee', which is not a training class"),
        ("empty_class_in_train", "'bee', which is not a training class"),
        ("flat_val_kaggle", "vision-recipes prepare"),
        ("flat_val_tiny", "vision-recipes prepare"),
        ("empty_file", "cat_train_0.jpg"),
        ("web_page_named_jpg", "cat_train_0.jpg"),
        ("broken_link", "link.jpg"),
    ],
)
def test_a_folder_that_would_give_wrong_records_is_refused(state, cause, capsys):
    root = messy_folder.write(Path("data"), state)
    assert cause in refusal(capsys, make_db.main, words(root, "train --val-db val"))
    assert files_here() == ["data"]


def test_splits_under_other_names_are_not_taken_for_classes(capsys):
    root = messy_folder.write(Path("data"))
    for split in ("train", "val"):
        (root / split).rename(root / f"seg_{split}")
    assert "are splits" in refusal(capsys, make_db.main, words(root, "db"))


def test_the_working_directory_finds_the_train_beside_it(monkeypatch, tmp_path):
    monkeypatch.chdir(messy_folder.write(Path("data"), "class_missing_in_val") / "val")
    make_db.main(words(".", tmp_path / "db"))
    assert labels(tmp_path / "db") == [0, 0, 2, 2, 3, 3, 4, 4, 5, 5]


def test_other_class_numbers_are_named_and_never_scored(train, capsys):
    apart = (messy_folder.write(Path("data"), "class_missing_in_val") / "val").rename("apart")
    make_db.main(words(apart, "db"))
    assert "its own classes decide the class numbers" in capsys.readouterr().out
    assert "different classes" in refusal(capsys, train, "run", "--test_data db")


def test_a_tidy_folder_has_the_digest_that_a_stored_run_knows(databases):
    stored = gzip.decompress((STORED / "v3/caffe2_port/resnext_model_1.pt.gz").read_bytes())
    trained_on = torch.load(io.BytesIO(stored), weights_only=True)["trained_on"]
    assert json.loads(Path(databases[1], "classes.json").read_text()) == {
        "format_version": 1,
        "classes": list(messy_folder.CLASSES),
        "digest": trained_on["digest"],
    }

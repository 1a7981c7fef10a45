"""No image that was trained on is scored, however the folders have changed since."""

import random
import shutil
from pathlib import Path

import pytest

from images import DataError, dataset_digest, file_digests, list_for_scoring, without_seen
from support.messy_folder import CAT, VICTIM, draw, put, write
from support.reading import names, scan


def digests_of(images):
    return " ".join(file_digests(images.split.paths()))


def contents(split):
    return {path.read_bytes() for path in split.paths()}


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_unseen_images_are_kept_after_any_renaming_and_pooling(seed):
    shuffle = random.Random(seed)
    found = scan(write(Path("data")))
    chosen = shuffle.sample(found.train.split.paths() + found.val.split.paths(), 30)
    for number, path in enumerate(chosen):
        put(Path("pooled", shuffle.choice("ab"), f"{number}.jpg"), path.read_bytes())
    pooled = list_for_scoring(Path("pooled"), "val", print)
    unseen = without_seen(pooled, digests_of(found.train), [])
    assert contents(unseen) == contents(pooled) - contents(found.train.split)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("train/ant/more", "../../val/ant"),
        ("train/ant/one.jpg", "../../val/ant/ant_val_4.jpg"),
        ("val/ant/more", "../../train/ant"),
        ("val/ant/one.jpg", "../../train/ant/ant_train_0.jpg"),
    ],
)
def test_a_link_between_the_splits_leaks_nothing(link, target):
    (write(Path("data")) / link).symlink_to(target)
    found = scan("data")
    unseen = without_seen(found.val.split, digests_of(found.train), [])
    assert contents(unseen) == contents(found.val.split) - contents(found.train.split)
    assert len(unseen.files) < len(found.val)


def test_without_hashes_a_split_loses_the_copies_of_the_training_folder_beside_it():
    val = scan(write(Path("data"), "train_copy_in_val")).val.split
    for unhashed in ([], [(24, 0.2)]):
        assert len(without_seen(val, "", unhashed).files) == 12


def test_without_hashes_class_folders_go_by_their_count():
    root = write(Path("source")) / "train"
    run, everything = scan(root, 0.5), list_for_scoring(root, "val", print)
    assert without_seen(everything, "", [(12, 0.5)]).files == run.val.split.files
    assert without_seen(everything, "", [(25, 0.5)]).files == everything.files
    for count in (11, 13, 24):
        with pytest.raises(DataError, match="--score-copies"):
            without_seen(everything, "", [(count, 0.5)])


def test_the_digest_follows_names_labels_and_pixels_but_not_the_place():
    root = write(Path("data"))
    before = dataset_digest(scan(root).train)
    assert dataset_digest(scan(shutil.copytree(root, "moved")).train) == before
    changes = [
        lambda copy: (copy / VICTIM).rename(copy / "train/cat/cat_train_00.jpg"),
        lambda copy: (copy / VICTIM).rename(copy / "train/dog/cat_train_0.jpg"),
        lambda copy: put(copy / VICTIM, draw(0, 99)),
        lambda copy: put(copy / "train/cat/new.jpg", CAT),
    ]
    for number, change in enumerate(changes):
        change(shutil.copytree(root, Path(str(number))))
        assert dataset_digest(scan(str(number)).train) != before


def test_unreadable_files_are_not_taken_for_copies_of_each_other():
    root = write(Path("data"), "empty_file")
    put(root / "val/cat/empty.jpg", b"")
    found = scan(root)
    kept = without_seen(found.val.split, digests_of(found.train), [])
    assert [file.path for file in kept.files] == names(found.val)

import shutil
from pathlib import Path

import pytest
import torch

from image_folder import BAD, Loader, PictureDataset, Scanner, readable, train_transform
from support import STORED, assert_identical
from support.messy_folder import CAT, VICTIM, put, write
from support.reading import names, scan

CHANGES = {
    "classes swapped": lambda t: [
        (t / old).rename(t / new) for old, new in (("ant", "x"), ("bee", "ant"), ("x", "bee"))
    ],
    "class renamed": lambda t: (t / "fox").rename(t / "foxes"),
    "relabelled": lambda t: (t / "bee/bee_train_0.jpg").rename(t / "ant/bee_train_0.jpg"),
    "renamed": lambda t: (t / "bee/bee_train_3.jpg").rename(t / "bee/bee_train_4.jpg"),
    "removed": lambda t: (t / "bee/bee_train_0.jpg").unlink(),
    "added": lambda t: put(t / "cat/more.jpg", CAT),
}


def read_all(pictures, skipped, workers=0):
    with Loader(PictureDataset(pictures, train_transform(8)), workers) as loader:
        (batch,) = loader.batches([range(len(pictures))])
    return readable(batch, skipped)


@pytest.mark.parametrize("change", CHANGES)
def test_the_digest_follows_the_training_split_but_not_its_place(change, folder):
    digest = scan(folder).train.digest()
    root = shutil.copytree(folder, Path("moved"))
    (root / "val/ant/extra.jpg").unlink()
    assert scan(root).train.digest() == digest
    CHANGES[change](root / "train")
    assert Scanner(root, False).train()[0].digest() != digest


def test_the_digest_sees_a_swap_of_classes_whose_files_have_the_same_names():
    root = write(Path("data"))
    for folder in (root / "train").iterdir():
        for number, path in enumerate(sorted(folder.iterdir())):
            path.rename(folder / f"{number}.jpg")
    digest = scan(root).train.digest()
    assert scan(shutil.copytree(root, Path("moved"))).train.digest() == digest
    CHANGES["classes swapped"](root / "train")
    assert scan(root).train.digest() != digest

    first, run = root / "train/ant/0.jpg", Path("run")
    whole = first.read_bytes()
    first.write_bytes(whole[:300])
    run.mkdir()
    before = scan(root, run_folder=run).train
    digest = before.digest()
    read_all(before, set())
    first.write_bytes(whole)  # mended
    assert scan(root, run_folder=run).train.digest() == digest


@pytest.mark.parametrize("workers", [0, 1])
def test_removing_the_image_that_stopped_a_run_equals_skipping_it(workers):
    root, run = write(Path("data"), "truncated"), Path("run")
    put(root / "train/cat/a/nested.png", CAT)
    scanner = Scanner(root, False)
    before = scanner.train()[0]
    run.mkdir()
    scanner.record_in(run)
    with pytest.raises(OSError, match=r"cat_train_0\.jpg"):
        read_all(before, None, workers)
    skipped = set()
    expected = read_all(before, skipped)

    (root / VICTIM).unlink()
    after = scan(root, run_folder=run)
    assert after.train.digest() == before.digest()
    assert_identical(read_all(after.train, None), expected)
    assert after.skipped == list(skipped)
    assert "cat_train_0.jpg, which was unreadable and is gone" in after.notes

    (root / "train/cat/cat_train_1.jpg").unlink()  # a healthy one
    assert scan(root, run_folder=run).train.digest() != before.digest()


@pytest.mark.parametrize("number", range(4))
def test_removing_an_unreadable_image_moves_none_across_a_hold_out(number):
    root, run = write(Path("data"), "no_val"), Path("run")
    victim = root / f"train/cat/cat_train_{number}.jpg"
    victim.write_bytes(b"<html>404</html>")
    run.mkdir()
    before = scan(root, run_folder=run)
    read_all(before.train, set())
    read_all(before.val, set())
    victim.unlink()
    after = scan(root, run_folder=run)
    assert (names(after.train), names(after.val)) == (names(before.train), names(before.val))
    assert len(read_all(after.train, None)[1]) + len(read_all(after.val, None)[1]) == 23


def test_a_mended_image_is_read_again_and_validations_are_not_recorded():
    root, run = write(Path("data"), "truncated"), Path("run")
    put(root / "val/cat/bad.jpg", b"<html>404</html>")
    run.mkdir()
    before = scan(root, run_folder=run)
    read_all(before.train, set())
    read_all(before.val, set())
    put(root / VICTIM, CAT)
    after = scan(root, run_folder=run)
    assert torch.equal(read_all(after.train, None)[1], before.train.labels)
    assert not after.skipped


def test_the_stored_record_opens_and_a_newer_one_is_refused():
    root = write(Path("data"))
    run = shutil.copytree(STORED / "v1/unreadable_record", Path("run"))
    (root / VICTIM).unlink()
    train = scan(root, run_folder=run).train
    assert train.digest().startswith(
        "e6857ce5f3c7e9e7"
    )  # checkpoints hold it, so it must not change
    assert PictureDataset(train, train_transform(8))[8][1:] == (BAD, "")
    (path,) = run.glob("unreadable/*.json")
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ValueError, match=f"{path.name} is damaged or from a newer release"):
        scan(root, run_folder=run)

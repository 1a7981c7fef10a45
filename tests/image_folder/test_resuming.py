import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from image_files import DataError, UnreadableImage
from image_folder import ImageDataset, check_same_data, data_digest, describe_data
from support import STORED, assert_identical
from support.messy_folder import CAT, CLASSES, VICTIM, draw, put, write
from support.reading import names, read_all, record, scan

CHANGES = {
    "classes swapped": lambda t: [
        (t / old).rename(t / new) for old, new in (("ant", "x"), ("bee", "ant"), ("x", "bee"))
    ],
    "class renamed": lambda t: (t / "fox").rename(t / "foxes"),
    "relabelled": lambda t: (t / "bee/bee_train_0.jpg").rename(t / "ant/bee_train_0.jpg"),
    "renamed": lambda t: (t / "bee/bee_train_3.jpg").rename(t / "bee/bee_train_4.jpg"),
    "removed": lambda t: (t / "bee/bee_train_0.jpg").unlink(),
    "added": lambda t: put(t / "cat/more.jpg", CAT),
    "other pixels": lambda t: put(t / "cat/cat_train_1.jpg", draw(2, 99)),
}
# Layouts that version 0.1 read differently, with the count and digest that its checkpoints hold.
FIRST_READINGS = {
    "dev": (
        lambda r: (r / "val").rename(r / "dev"),
        18,
        "ada7b71ba18d4e292e817d7e31cce99eabedabbe4e75000df10c2a8fdadbb19b",
    ),
    "dev and test": (
        lambda r: [shutil.copytree(r / "val", r / "test"), (r / "val").rename(r / "dev")],
        24,
        "e6857ce5f3c7e9e760932acc91ac8a8c7542fdc7e30709a85f08247ce22f2f82",
    ),
    "train beside a class": (
        lambda r: (r / "val").rename(r / "bus"),
        18,
        "ada7b71ba18d4e292e817d7e31cce99eabedabbe4e75000df10c2a8fdadbb19b",
    ),
    "empty file": (
        lambda r: put(r / VICTIM, b""),
        23,
        "65fda09615b6b133579ed10edeedb75c6ca217cd739f0e03d4b7e8fc79c72d41",
    ),
}
RUN = Path("run")


def resume(root, saved, **flags):
    """Read the folder as a resume does, and go on only if it is the same data."""
    found = scan(root, trained_on=saved, **flags)
    found.record = record(found, saved)
    check_same_data(saved, found.record)
    return found


def number_the_files(root):
    for folder in (root / "train").iterdir():
        for number, path in enumerate(sorted(folder.iterdir())):
            path.rename(folder / f"{number}.jpg")
    return root


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_follows_the_training_split_but_not_its_place(change, folder):
    saved = record(scan(folder))
    root = shutil.copytree(folder, Path("moved"))
    (root / "val/ant/extra.jpg").unlink()
    assert resume(root, saved).record == saved == record(scan(root))
    CHANGES[change](root / "train")
    with pytest.raises(DataError, match="cannot resume"):
        resume(root, saved, validate=False)
    changed = record(scan(root, validate=False))
    assert data_digest(changed) != data_digest(saved)
    assert (changed["digest"] == saved["digest"]) == (change == "other pixels")


@pytest.mark.parametrize(
    "create",
    [
        lambda root: ImageFolder(root / "train"),
        lambda root: Subset(ImageFolder(root / "train"), range(4, 20)),
        lambda root: Subset(ImageDataset(scan(root).train, None), range(4, 20)),
    ],
)
def test_a_users_dataset_of_files_is_known_by_its_pixels_too(create):
    root = write(Path("data"))
    saved = describe_data(create(root), CLASSES)
    put(root / VICTIM, b"<html>404</html>")
    assert describe_data(create(root), CLASSES, saved) == saved
    CHANGES["other pixels"](root / "train")
    with pytest.raises(DataError, match=r"cannot resume.*other pixels"):
        check_same_data(saved, describe_data(create(root), CLASSES, saved))


@pytest.mark.parametrize("layout", FIRST_READINGS)
def test_a_run_of_the_first_release_finds_its_images_again_at_every_resume(layout):
    change, count, digest = FIRST_READINGS[layout]
    root = write(Path("data"))
    change(root)
    saved = {"classes": None, "count": count, "digest": digest}
    for _ in range(2):
        found = resume(root, saved, skip_bad_images=True)
        assert found.train.digest() == digest
        saved = found.record


def test_a_run_of_the_first_release_goes_on_without_a_folder_that_it_took_for_junk():
    root = write(Path("data"))
    saved = {"classes": list(CLASSES), "count": 24, "digest": scan(root).train.digest()}
    for folder in ("train/~approx~", "train/cat/old~", "val/~approx~"):
        put(root / folder / "a.jpg", CAT)
    assert resume(root, saved).train.digest() == saved["digest"]


@pytest.mark.parametrize("state", ["clean", "no_val"])
@pytest.mark.parametrize("spoil", [lambda path: put(path, b""), lambda path: put(path, b"404")])
def test_an_image_that_has_become_unreadable_is_not_changed_data(state, spoil):
    root = number_the_files(write(Path("data"), state))  # so that the digest reads some files
    put(root / "train/dog/empty.jpg", b"")
    before = scan(root, skip_bad_images=True)
    saved = record(before)
    spoil(before.train.path(0))
    after = resume(root, saved, skip_bad_images=True)
    assert (names(after.train), after.record) == (names(before.train), saved)
    with pytest.raises(UnreadableImage, match=f"{before.train.name(0)}.*--skip-bad-images"):
        read_all(after.train)


def test_an_old_checkpoint_too_takes_an_emptied_file_for_an_unreadable_image():
    root = write(Path("data"))
    saved = {"classes": list(CLASSES), "count": 24, "digest": scan(root).train.digest()}
    put(root / VICTIM, b"")
    batch, skipped = read_all(resume(root, saved).train, skip_bad=True)
    assert (len(batch.labels), skipped) == (23, {f"cannot read data/{VICTIM}: empty"})


def test_a_swap_of_classes_whose_files_have_the_same_names_is_seen():
    root = number_the_files(write(Path("data")))
    saved = record(scan(root))
    assert scan(shutil.copytree(root, Path("moved"))).train.digest() == saved["digest"]
    CHANGES["classes swapped"](root / "train")
    assert scan(root).train.digest() != saved["digest"]
    with pytest.raises(DataError, match="cannot resume"):
        resume(root, saved)


def test_mending_an_image_is_no_change_to_the_data():
    root = number_the_files(write(Path("data")))
    first = root / "train/ant/0.jpg"
    whole = first.read_bytes()
    first.write_bytes(whole[:300])
    RUN.mkdir()
    before = scan(root, output=RUN)
    saved = record(before)
    read_all(before.train, skip_bad=True, run_folder=RUN)
    first.write_bytes(whole)
    assert resume(root, saved, output=RUN).train.digest() == saved["digest"]


@pytest.mark.parametrize("workers", [0, 1])
def test_removing_the_image_that_stopped_a_run_equals_skipping_it(workers):
    root = write(Path("data"), "truncated")
    put(root / "train/cat/a/nested.png", CAT)
    before = scan(root)
    saved = record(before)
    RUN.mkdir()
    with pytest.raises(UnreadableImage, match=r"cat_train_0\.jpg"):
        read_all(before.train, workers=workers, run_folder=RUN)
    expected, skipped = read_all(before.train, skip_bad=True)

    (root / VICTIM).unlink()
    after = resume(root, saved, output=RUN)
    assert after.train.digest() == saved["digest"]
    actual, still_skipped = read_all(after.train, workers=workers)
    assert_identical(actual, expected)
    assert still_skipped == skipped
    assert "cat_train_0.jpg, which was unreadable and is gone" in after.notes

    (root / "train/cat/cat_train_1.jpg").unlink()  # a healthy one
    with pytest.raises(DataError, match="cannot resume"):
        resume(root, saved, output=RUN)


@pytest.mark.parametrize("number", range(4))
def test_removing_an_unreadable_image_moves_none_across_a_hold_out(number):
    root = write(Path("data"), "no_val")
    victim = root / f"train/cat/cat_train_{number}.jpg"
    victim.write_bytes(b"<html>404</html>")
    RUN.mkdir()
    before = scan(root, output=RUN)
    for images in (before.train, before.val):
        read_all(images, skip_bad=True, run_folder=RUN)
    victim.unlink()
    after = scan(root, output=RUN)
    assert (names(after.train), names(after.val)) == (names(before.train), names(before.val))
    assert sum(len(read_all(images)[0].labels) for images in (after.train, after.val)) == 23


def test_a_mended_image_is_read_again_and_validations_are_not_recorded():
    root = write(Path("data"), "truncated")
    put(root / "val/cat/bad.jpg", b"<html>404</html>")
    RUN.mkdir()
    before = scan(root, output=RUN)
    for images in (before.train, before.val):
        read_all(images, skip_bad=True, run_folder=RUN)
    put(root / VICTIM, CAT)
    batch, skipped = read_all(scan(root, output=RUN).train)
    assert (batch.labels.tolist(), skipped) == (before.train.labels.tolist(), set())


def test_the_record_holds_plain_values_in_the_documented_form(folder):
    found = scan(folder / "train")
    saved = record(found)
    tags = [sha256(name.encode()).hexdigest()[:12] for name in names(found.val)]
    assert saved["held_out"].split() == tags
    content = found.train.path(0).read_bytes()
    fingerprint = f"{len(content)}-{sha256(content).hexdigest()[:32]}"
    assert saved["sample"][found.train.name(0)] == fingerprint
    torch.save(saved, "saved.pt")
    assert torch.load("saved.pt", weights_only=True) == saved


def test_the_stored_record_opens_and_a_newer_one_is_refused():
    root = write(Path("data"))
    run = shutil.copytree(STORED / "v1/unreadable_record", RUN)
    (root / VICTIM).unlink()
    train = scan(root, output=run).train
    assert train.digest().startswith("e6857ce5f3c7e9e7")  # checkpoints hold it
    assert read_all(train)[0].indices.tolist() == [index for index in range(24) if index != 8]
    (path,) = run.glob("unreadable/*.json")
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(DataError, match=f"{path.name} is damaged or from a newer release"):
        scan(root, output=run)

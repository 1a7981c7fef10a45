"""What is scored: all that was not trained on, and nothing that was."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import image_files
from image_files import DataError
from image_folder import ImageDataset, copies_in
from support.messy_folder import CAT, CLASSES, VICTIM, draw, put, write
from support.reading import assert_labelled_by_colour, evaluate, names, read_all, record, scan


def class_folders(root, numbers, seed=0):
    """Three classes, whose files are all named 0.png, 1.png..."""
    for label, name in enumerate(CLASSES[:3]):
        for number in numbers:
            put(Path(root, name, f"{number}.png"), draw(label, seed + number))
    return Path(root)


def without_sample(saved):
    """As the checkpoints of version 0.1 describe their data."""
    return {key: saved[key] for key in ("classes", "count", "digest")}


@pytest.fixture
def run():
    return scan(class_folders("data", range(20)))


@pytest.mark.parametrize("count", [5, 20, 40])
def test_another_folder_is_scored_whole_even_if_its_files_have_the_same_names(run, count):
    found = evaluate(class_folders("other", range(count), seed=100), record(run))
    assert (found.train, len(found.val), found.notes) == (None, 3 * count, "")
    assert_labelled_by_colour(found.val, found.classes)


def test_labels_follow_the_checkpoints_classes_and_one_class_is_enough(run):
    put(Path("other/cat/a.png"), draw(2, 100))
    found = evaluate("other", {**record(run), "classes": ["cat", "bee", "ant"]})
    assert found.val.labels.tolist() == [0]


def test_weights_without_a_run_score_everything(run):
    found = evaluate("data", None)
    assert (len(found.val), found.classes) == (60, list(CLASSES[:3]))


def test_a_stray_training_image_does_not_make_another_folder_the_runs_own(run):
    other = class_folders("other", range(100, 120))
    shutil.copy(run.train.path(0), other / run.train.name(0))
    found = evaluate(other, record(run))
    assert (len(found.val), found.val.copies) == (60, 1)


@pytest.mark.parametrize("describe", [dict, without_sample])
def test_the_runs_own_folder_gets_its_hold_out_wherever_it_is(run, describe):
    saved = describe(record(run))
    Path("moved").mkdir()
    Path("data").rename("moved/train")
    for root in ("moved", "moved/train"):
        found = evaluate(root, saved)
        assert names(found.val) == names(run.val)
        assert "only the 12 images that it held out" in found.notes


@pytest.mark.parametrize("seed", range(8))
def test_nothing_that_was_trained_on_is_scored_however_the_folder_has_changed(run, seed):
    saved, choose = record(run), random.Random(seed)
    trained_on = {run.train.path(index).read_bytes() for index in range(len(run.train))}
    class_folders("data", range(20, 20 + choose.choice([1, 10, 60])))
    paths = choose.sample(sorted(Path("data").glob("*/*")), 6)
    for path in paths[:3]:
        path.unlink()
    for path in paths[3:]:  # relabelled
        path.rename(Path("data", choose.choice(CLASSES[:3]), f"was_{path.parent.name}_{path.name}"))
    val = evaluate("data", saved, val_fraction=choose.choice([0.2, 0.5])).val
    assert names(val) == [name for name in names(run.val) if Path("data", name).exists()]
    assert not trained_on & {val.path(index).read_bytes() for index in range(len(val))}


def test_a_folder_that_may_have_been_trained_on_is_scored_only_on_request(run):
    saved = record(run)
    renamed = shutil.copytree("data", Path("renamed"))
    for path in list(renamed.glob("*/*")):
        path.rename(path.with_name(f"new_{path.name}"))
    whole = scan(write(Path("split")))
    mixed = class_folders("mixed", range(100, 130))
    for name in names(run.train)[:10]:
        shutil.copy(Path("data", name), mixed / name)
    shutil.copytree("data", "resplit/val")
    class_folders("resplit/train", [200])
    cases = [
        (mixed, saved, 100),
        ("resplit", saved, 60),
        (renamed, saved, 60),
        (class_folders("data", [20]), without_sample(saved), 63),
        ("split/train", record(whole), 24),
    ]
    for root, trained_on, count in cases:
        with pytest.raises(DataError, match=r"(?s)(may have trained on|is a copy).*--score-copies"):
            evaluate(root, trained_on)
        assert len(evaluate(root, trained_on, score_copies=True).val) == count


def test_an_old_checkpoint_scores_all_of_a_folder_too_small_to_be_its_own(run):
    other = class_folders("other", range(5), seed=100)
    assert len(evaluate(other, without_sample(record(run))).val) == 15


def test_the_runs_unreadable_images_are_not_looked_for_in_another_folder(run):
    Path("run").mkdir()
    run.train.path(0).write_bytes(b"<html>404</html>")
    read_all(run.train, skip_bad=True, run_folder=Path("run"))
    found = evaluate(class_folders("other", range(100, 105)), record(run))
    assert (len(found.val), found.val.skipped, found.notes) == (15, [], "")


def test_split_test_scores_the_test_folder_without_copies_of_training_images():
    root = write(Path("data"))
    saved = record(scan(root))
    with pytest.raises(DataError, match="--split test needs data/test"):
        evaluate(root, saved, split="test")
    class_folders(root / "test", range(100, 103))
    shutil.copy(root / VICTIM, root / "test/cat")
    found = evaluate(root, saved, split="test")
    assert (found.val.root, len(found.val), found.val.copies) == (root / "test", 9, 1)
    assert_labelled_by_colour(found.val, found.classes)
    assert len(evaluate(root, saved).val) == 12


def test_a_held_out_copy_is_not_scored_and_training_is_unchanged(run):
    for path in list(Path("data").glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    everything, found = scan("data", score_copies=True), scan("data")
    assert found.train.digest() == everything.train.digest()
    trained_on = {name.replace(" (1)", "") for name in names(found.train)}
    fresh = [name for name in names(everything.val) if name.replace(" (1)", "") not in trained_on]
    assert names(found.val) == fresh
    assert copies_in(ImageDataset(found.val, None)) == 24 - len(fresh) > 0
    assert names(evaluate("data", record(found)).val) == fresh


def test_files_of_one_size_are_told_apart_by_any_byte_and_few_are_read_whole(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 40, 3), np.uint8)
    noise[20] = noise[21] = noise[0]
    noise[21, 0, 0, 0] ^= 1
    for number, pixels in enumerate(noise):
        split = "train" if number < 20 else "val"
        put(Path("data", split, "ab"[number % 2], f"{number}.bmp"), Image.fromarray(pixels))
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.stem) or read_bytes(path))
    val = scan("data").val
    assert (len(val), val.copies) == (19, 1) and "a/20.bmp" not in names(val)
    assert sorted(read) == ["0", "20", "21"]


def test_a_validation_set_of_nothing_but_copies_is_refused():
    root = write(Path("data"), "no_val")
    shutil.copytree(root / "train", root / "val")
    with pytest.raises(DataError, match=r"every validation image.*--score-copies"):
        scan(root)
    assert len(scan(root, score_copies=True).val) == 24


def test_past_the_limit_copies_are_not_looked_for_and_the_run_says_so(monkeypatch):
    put(write(Path("data")) / "val/cat/copy.jpg", CAT)
    monkeypatch.setattr(image_files, "MAX_COMPARED", 24)
    assert len(scan("data").val) == 12
    monkeypatch.setattr(image_files, "MAX_COMPARED", 23)
    found = scan("data")
    assert len(found.val) == 13 and "vision-recipes prepare" in found.notes

import errno
import hashlib
import json
import os
import shutil
import signal
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from PIL import ImageOps

from support import (
    STORED,
    assert_identical,
    load_script,
    messy_folder,
    refusal,
    result,
    weights,
    words,
)
from support.dino import LAST, tiny_vit

script, cache, features, images = (
    load_script(f"dino_linear/{name}.py") for name in ("train", "cache", "features", "images")
)
QUICK = "--epochs 1 --lr 0.1"


def assert_as_without_a_cache(run, train, *flags, **options):
    fresh = train("fresh", *flags, "--cache_dir new", **options)
    torch.testing.assert_close(weights(run / LAST), weights(fresh / LAST))
    assert result(run)["val_loss"] == pytest.approx(result(fresh)["val_loss"], abs=1e-5)


def cache_file(name):
    (path,) = Path("cache").glob(f"*/{name}")
    return path


def test_each_image_is_hashed_once_and_passes_once(train, passes, monkeypatch):
    hashed, digests = [], cache.file_digests
    monkeypatch.setattr(cache, "file_digests", lambda paths: hashed.extend(paths) or digests(paths))
    cold = train("cold")
    assert sum(passes) == 24 + 13
    train("augmented", "--augment")
    assert sum(passes) == 24 + 13 + 4 * 24
    assert len(hashed) == len(set(hashed)) == 24 + 13
    assert_identical(weights(train("warm") / LAST), weights(cold / LAST))
    assert sum(passes) == 24 + 13 + 4 * 24
    assert len(hashed) == 24 + 13


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("stop", "status"), [(interrupt, 130), (lambda: signal.raise_signal(signal.SIGTERM), 143)]
)
def test_a_stopped_extraction_continues(stop, status, train, passes, monkeypatch):
    call = features.Extractor.__call__

    def stopping(self, images):
        if len(passes) == 3:
            stop()
        return call(self, images)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(features.Extractor, "__call__", stopping)
        train("run", QUICK)
    assert ended.value.code == status
    with cache_file("features.bin").open("ab") as file:
        file.write(b"half a row")
    run = train("run", QUICK)
    assert sum(passes) == 24 + 13
    assert_as_without_a_cache(run, train, QUICK)


def repaint_keeping_size_and_date():
    path = Path("data/train/cat/flat.bmp")
    status = path.stat()
    messy_folder.draw(0, 0).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def swap_two_classes():
    for old, new in (("cat", "spare"), ("dog", "cat"), ("spare", "dog")):
        Path("data/train", old).rename(Path("data/train", new))


EVERYTHING = 26 + 13
CHANGES = {  # and how many images must then pass the backbone
    "repainted": (repaint_keeping_size_and_date, 1),
    "added": (lambda: messy_folder.draw(1, 7).save("data/train/bee/new.png"), 1),
    "relabelled": (lambda: Path("data/train/cat/flat.bmp").rename("data/train/eel/flat.bmp"), 0),
    "moved to val": (lambda: Path("data/train/cat/flat.bmp").rename("data/val/cat/flat.bmp"), 0),
    "removed": (lambda: Path("data/train/ant/ant_train_0.jpg").unlink(), 0),
    "touched": (lambda: Path("data/train/cat/flat.bmp").touch(), 0),
    "classes swapped": (swap_two_classes, 0),
    "weights": (lambda: torch.save(tiny_vit(seed=1), "vit.pth"), EVERYTHING),
    "cut": (lambda: os.truncate(cache_file("features.bin"), 999), EVERYTHING),
    "zeroed": (lambda: cache_file("features.bin").write_bytes(bytes(39 * 512 * 4)), EVERYTHING),
    "record": (lambda: cache_file("progress.json").write_text("{"), EVERYTHING),
    "index": (lambda: os.truncate(cache_file("index.pt"), 999), EVERYTHING),
}
FLAGS = ["--image-size 24", "--precision bf16", "--n_last_blocks 3 --patch-mean", "--whole-image"]
FLAGS += ["--mean 0.5 0.5 0.5", "--interpolation bilinear", "--num-heads 4", "--norm-eps 0.01"]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_never_meets_a_stale_cache(change, train, folder, passes):
    data = shutil.copytree(folder, Path("data"))
    messy_folder.draw(2, 8).save("data/train/cat/flat.bmp")
    messy_folder.draw(3, 8).save("data/train/dog/flat.bmp")  # of the same name, size and time
    train("before", QUICK, data=data)
    action, extracted = CHANGES[change]
    action()
    passes.clear()
    run = train("run", QUICK, data=data)
    assert sum(passes) == extracted
    assert_as_without_a_cache(run, train, QUICK, data=data)


def test_each_flag_that_changes_the_features_has_its_own_cache(train, passes):
    runs = [train(f"run{number}", QUICK, flag) for number, flag in enumerate(["", *FLAGS])]
    assert sum(passes) == len(runs) * 37
    assert len({result(run)["val_loss"] for run in runs}) == len(runs)


def write_version_1(split, rows, digest, problems):
    """A split's cache, as the first release named and wrote it."""
    settings = {"image_size": 32, "n_last_blocks": 4, "patch_mean": False, "num_heads": None}
    settings |= {"precision": "fp32", "backbone": digest}
    paths = sorted(split.glob("*/*"))
    labels = np.array([messy_folder.CLASSES.index(path.parent.name) for path in paths])
    key = hashlib.sha256(json.dumps([1, settings], sort_keys=True).encode() + labels.tobytes())
    for path in paths:
        status = path.stat()
        key.update(
            f"{path.name}/{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}/".encode()
        )
    folder = Path("old", key.hexdigest()[:32])
    folder.mkdir(parents=True)
    rows.tofile(folder / "features.bin")
    record = {"format_version": 1, "rows": len(rows), "crc32": zlib.crc32(rows)}
    (folder / "progress.json").write_text(json.dumps({**record, "problems": problems}))


def test_version_1_caches_are_used_but_their_problems_are_retried(train, folder, passes):
    first = train("first", QUICK)
    digest = torch.load(first / LAST, weights_only=True)["backbone"]["digest"]
    rows = np.fromfile(cache_file("features.bin"), "<f4").reshape(37, -1)
    rows[5] = 0
    write_version_1(folder / "train", rows[:24], digest, [[5, "cannot read it: "]])
    write_version_1(folder / "val", rows[24:33], digest, [])  # its extraction was interrupted
    passes.clear()
    run = train("run", QUICK, "--cache_dir old --num-heads 2")  # one image checks each split
    assert sum(passes) == 1 + 4 + 2 and result(run)["skipped_pictures"] == 0
    torch.testing.assert_close(weights(run / LAST), weights(first / LAST))
    passes.clear()
    train("other", QUICK, "--cache_dir old --whole-image")
    assert sum(passes) == 37


def test_a_stored_version_1_cache():
    rows = cache.Rows(STORED / "v1" / "feature_cache", width=3)
    np.testing.assert_array_equal(rows.read(), np.arange(6).reshape(2, 3))
    assert rows.valid_rows() == [0]


def test_a_stored_version_2_cache_finds_files_by_their_content():
    shutil.copytree(STORED / "v2" / "feature_cache", "cache")
    for name in ("second", "new", "first"):
        Path(name).write_text(name)
    with cache.opened(Path("cache"), 3) as stored:
        places = stored.find(stored.identify([Path("second"), Path("new"), Path("first")]))
        assert places[1] == cache.MISSING
        assert stored.rows.read()[places[[2, 0]]].tolist() == [[0, 1, 2], [3, 4, 5]]


def forget_the_sample():
    """Make the cache what version 0.1 left, under the name that it gave these settings."""
    index = torch.load(cache_file("index.pt"), weights_only=True)
    del index["sample"]
    torch.save(index, cache_file("index.pt"))
    assert cache_file("index.pt").parent.name == "ff793ce306054bd62a58938b781a4768"


def remove_the_final_norm(monkeypatch):
    backbone = load_script("dino_linear/model.py").Backbone

    def without_norm(self, images, tokens=backbone.dino_tokens):
        self.network.norm = torch.nn.Identity()
        return tokens(self, images)

    monkeypatch.setattr(backbone, "dino_tokens", without_norm)


def darken_the_crop(monkeypatch):
    def darker(args, usual=script.validation_transform):
        return lambda image: usual(args)(image.point(lambda level: level * 0.9))

    monkeypatch.setattr(script, "validation_transform", darker)


@pytest.mark.parametrize(
    "step",
    [
        ImageOps.autocontrast,
        lambda image: image.crop(image.getbbox()),
        lambda image: image.rotate(90, expand=True) if image.height > image.width else image,
    ],
)
def test_an_edit_that_spares_most_images_is_noticed_too(step, train, passes, monkeypatch, capsys):
    def edited(args, usual=script.validation_transform):
        return lambda image: usual(args)(step(image))

    train("before", QUICK)
    monkeypatch.setattr(script, "validation_transform", edited)
    train("edited", QUICK)
    assert sum(passes) == 2 * 37
    assert "validation_transform" in refusal(capsys, train, "again", "--evaluate before")


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("edit", [remove_the_final_norm, darken_the_crop])
def test_edited_code_gets_its_own_cache(edit, released, train, passes, monkeypatch):
    before = train("before", QUICK)
    if released:
        forget_the_sample()
    with monkeypatch.context() as patch:
        edit(patch)
        assert_as_without_a_cache(train("edited", QUICK), train, QUICK)
    passes.clear()
    assert_identical(weights(train("undone", QUICK) / LAST), weights(before / LAST))
    assert sum(passes) == 4 * released  # an image checks each split, to hash it and to read it


def test_a_warm_cache_works_from_a_read_only_disk(train, folder, monkeypatch, capsys):
    class ReadOnly(FileLock):
        def acquire(self, *_, **__):
            raise OSError(errno.EROFS, "Read-only file system")

    first = train("first", QUICK)
    data = shutil.copytree(folder, Path("data"))
    before = {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*")}
    monkeypatch.setattr(cache, "FileLock", ReadOnly)  # root would ignore a chmod
    assert_identical(weights(train("run", QUICK, data=data) / LAST), weights(first / LAST))
    messy_folder.draw(1, 7).save("data/train/bee/new.png")
    assert "--cache_dir" in refusal(capsys, train, "more", QUICK, data=data)
    assert "--cache_dir" in refusal(capsys, train, "other", QUICK, "--whole-image")
    assert {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*")} == before


def test_a_run_after_another_program_extracts_nothing(train, folder, passes):
    paths = [folder / "gone.jpg", *sorted(folder.glob("*/*/*"))]
    given = {"pretrained_weights": "vit.pth", "image_size": 32, "precision": "fp32"}
    given |= {"data_path": folder, "cache_dir": Path("cache"), "device": "cpu", "num_workers": 0}
    rows, readable = script.cached_features(paths, **given)
    assert readable == list(range(1, 38))
    run = train("run", QUICK)
    assert sum(passes) == 37
    labels = torch.tensor([messy_folder.CLASSES.index(path.parent.name) for path in paths[25:]])
    loss = F.cross_entropy(F.linear(rows[24:], **weights(run / LAST)), labels)
    assert result(run)["val_loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_under_fp16_the_validation_images_pass_in_fp32(train):
    run = train("run", QUICK, "--precision fp16")
    scored = train("fp32", "--cache_dir new --evaluate", run / LAST)
    again = train("fp16", "--cache_dir other --precision fp16 --evaluate", run / LAST)
    assert result(run)["flags"]["precision"] == "fp16"
    assert result(run)["val_loss"] == result(scored)["val_loss"] == result(again)["val_loss"]


def test_evaluating_takes_the_precision_that_auto_chose(train, folder, monkeypatch):
    cpu = {"avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu, raising=False)
    run = train("run", QUICK, "--precision auto")
    cpu.clear()
    again = script.main(words("--device cpu --cache_dir new --data", folder, "--evaluate", run))
    assert again["flags"]["precision"] == "bf16" and again["val_loss"] == result(run)["val_loss"]


def test_a_bad_image_is_named_even_from_the_cache(train, capsys, passes):
    data = messy_folder.write(Path("data"), "truncated")
    assert "cat_train_0.jpg" in refusal(capsys, train, "run", data=data)
    assert result(train("run", "--skip-bad-images --augment", data=data))["skipped_pictures"] == 1
    assert "cat_train_0.jpg" in refusal(capsys, train, "other", data=data)
    passes.clear()
    assert result(train("other", "--skip-bad-images", data=data))["skipped_pictures"] == 1
    assert sum(passes) == 0


def test_an_image_that_failed_once_is_tried_again(train, monkeypatch):
    def failing(path, crop=None, load=images.load_image):
        if path.name == "cat_train_0.jpg":
            raise images.UnreadableImage(f"cannot read {path}: Input/output error")
        return load(path, crop)

    with monkeypatch.context() as patch:
        patch.setattr(images, "load_image", failing)
        assert result(train("first", QUICK, "--skip-bad-images"))["skipped_pictures"] == 1
    run = train("run", QUICK, "--skip-bad-images")
    assert result(run)["skipped_pictures"] == 0
    assert_as_without_a_cache(run, train, QUICK)


def test_waiting_for_another_jobs_lock_is_announced(train, monkeypatch):
    train("first", QUICK)
    locked, told = threading.Event(), threading.Event()

    def other_job():
        with FileLock(cache_file(".lock")):
            locked.set()
            told.wait(30)

    def say(text):
        if text.startswith("waiting for another job"):
            told.set()

    monkeypatch.setattr(cache, "say", say)
    thread = threading.Thread(target=other_job)
    thread.start()
    locked.wait(30)
    train("run", QUICK)
    thread.join()
    assert told.is_set()

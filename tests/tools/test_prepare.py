"""What `prepare` does with any layout, shown on class folders."""

import errno
import io
import os
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image, ImageOps

from tools.prepare import images
from tools.prepare.names import class_folders

from image_folder import JUNK, Scanner
from support import ROOT, messy_folder, refusal, run_python
from support.sources import files, image, labels, listing, places, prepare, write

UNSPLIT = {f"{name}/{n}.png": image(n + 50 * i) for i, name in enumerate("ab") for n in range(10)}


def as_the_examples_see(root):
    scanner = Scanner(Path(root), skip_bad=True, say=lambda note: None)
    train, classes = scanner.train()
    return {
        pictures.path(index).read_bytes(): (split, classes[label])
        for split, pictures in (("train", train), ("val", scanner.val(classes)))
        for index, label in enumerate(pictures.labels.tolist())
    }


def under(folder, contents):
    return {f"{folder}/{name}": content for name, content in contents.items()}


def test_the_split_is_the_one_that_the_examples_make(capsys):
    write("src", UNSPLIT)
    prepare()
    assert places() == as_the_examples_see("src") == as_the_examples_see("out")
    printed = capsys.readouterr().out
    assert "4 of 20 images are held out" in printed
    assert re.findall(r"^(\w) +(\d+) +(\d+)$", printed, re.M) == [("a", "8", "2"), ("b", "8", "2")]
    assert listing() == ["out", "src"]

    prepare("--val-fraction 0.5", destination="half")
    assert len(files("half/val/a")) == len(files("half/val/b")) == 5


def test_an_unreadable_file_moves_no_other_across_the_split(capsys):
    broken = {f"a/cut{n}.jpg": image(n, "JPEG", (64, 64))[:-30] for n in range(10)}
    write("src", {**UNSPLIT, **broken, "b/empty.jpg": b"", "b/page.jpg": "<html>"})
    prepare()
    seen = as_the_examples_see("src")
    assert places() == {content: seen[content] for content in UNSPLIT.values()}
    printed = capsys.readouterr().out
    assert "unreadable files, left out: 12" in printed
    assert "a/cut3.jpg: " in printed and "b/empty.jpg: empty" in printed


@pytest.mark.parametrize(
    "state",
    ["clean", "macosx", "class_case_differs", "flat_val_tiny", "flat_val_kaggle", "named_test"],
)
def test_an_existing_split_is_kept(state):
    messy_folder.write(Path("src"), state)
    prepare()
    assert places() == places(messy_folder.write(Path("clean")))


@pytest.mark.parametrize(
    ("train", "val"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("data/train", "data/valid")],
)
def test_splits_are_found_under_other_names(train, val):
    held = {"a/x.png": image(200), "b/x.png": image(201)}
    write("src", {**under(train, UNSPLIT), **under(val, held)})
    prepare()
    assert files("out") == {**under("train", UNSPLIT), **under("val", held)}


@pytest.mark.parametrize("heap", ["test", "test/unknown", "test/test"])
def test_unlabelled_test_images_are_counted_and_left_out(heap, capsys):
    extra = {f"{heap}/x.png": image(200), "sample_submission.csv": "file,species\nx.png,a\n"}
    write("src", {**under("train", UNSPLIT), **extra})
    prepare()
    assert places() == as_the_examples_see(write("plain", UNSPLIT))
    assert "images without a label, left out: 1" in capsys.readouterr().out


def test_a_third_split_is_left_out_aloud(capsys):
    write("src", {**under("train", UNSPLIT), "val/a/v.png": image(200), "test/a/t.png": image(201)})
    prepare()
    assert files("out") == {**under("train", UNSPLIT), "val/a/v.png": image(200)}
    assert "left out src/test" in capsys.readouterr().out


def test_images_are_linked_and_those_of_one_name_stay_apart():
    twins = {"a/x/0.png": image(200), "a/y/0.png": image(201), "a/0.PNG": image(202)}
    write("src", {**UNSPLIT, **twins})
    Path("src/b/link.png").symlink_to(write("store", {"real": image(203)}).resolve() / "real")
    before = files("src")
    prepare()
    assert files("src") == before
    assert labels() == {content: name[0] for name, content in before.items()}
    written = list(Path("out").glob("*/*/*"))
    assert all(path.stat().st_nlink == 2 and not path.is_symlink() for path in written)


def test_they_are_copied_where_links_cannot_be_made(monkeypatch, capsys):
    def across_disks(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_disks)
    prepare(source=write("src", UNSPLIT))
    assert places() == as_the_examples_see("src")
    assert "20 copied" in capsys.readouterr().out


def test_size_shrinks_upright_and_never_enlarges():
    noise = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    photo = Image.fromarray(noise).resize((300, 200), Image.Resampling.BICUBIC)
    write("src", {"train/b/small.png": image(1), "val/b/small.png": image(2)})
    messy_folder.put(Path("src/train/a/turned.jpg"), photo, exif=messy_folder.SIDEWAYS)
    messy_folder.put(Path("src/train/a/lossless.bmp"), photo)
    messy_folder.put(Path("src/train/a/lossless.png"), ImageOps.mirror(photo))
    before = files("src")
    prepare("--size 40")
    written = files("out")
    assert files("src") == before
    assert written["train/b/small.png"] == image(1)
    for name, whole, size, tolerance in (
        ("turned.jpg", ImageOps.exif_transpose(Image.open("src/train/a/turned.jpg")), (40, 60), 5),
        ("lossless.png", photo, (60, 40), 0),
        ("lossless (2).png", ImageOps.mirror(photo), (60, 40), 0),
    ):
        shrunk = ImageOps.exif_transpose(Image.open(io.BytesIO(written[f"train/a/{name}"])))
        assert shrunk.size == size
        assert np.abs(np.asarray(shrunk, float) - whole.resize(size)).mean() <= tolerance


def test_size_does_not_change_the_split():
    write("src", {name.replace("png", "bmp"): content for name, content in UNSPLIT.items()})
    prepare()
    prepare("--size 3", destination="small")
    assert {name.replace("bmp", "png") for name in files("out")} == files("small").keys()


def test_identical_files_are_reported(capsys):
    copies = {"train/b/copy.png": UNSPLIT["a/1.png"], "val/a/leak.png": UNSPLIT["a/2.png"]}
    write("src", {**under("train", UNSPLIT), **copies, "train/a/again.png": UNSPLIT["a/3.png"]})
    prepare()
    assert (
        "identical files under two labels, kept: 1\n"
        "  train/a/1.png (train, a) = train/b/copy.png (train, b)\n"
        "identical files in both splits, kept: 1\n"
        "  train/a/2.png (train, a) = val/a/leak.png (val, a)\n"
    ) in capsys.readouterr().out


def test_a_long_list_goes_into_a_file(capsys):
    write("src", {**UNSPLIT, **{f"b/bad{n}\x1b\udce9.jpg": "no" for n in range(25)}})
    prepare()
    printed = capsys.readouterr().out
    assert "and 5 more, in out/problems.txt" in printed and "\x1b" not in printed
    assert Path("out/problems.txt").read_text().count("not an image") == 25


def test_any_labels_get_distinct_folders_that_the_examples_read():
    draw = random.Random(0)
    parts = [*"aA./\\ \0\n:~_é", "e\u0301", "..", "CON", " (2)", "\ud800", "猫" * 90, "__MACOSX"]
    texts = {"".join(draw.choices(parts, k=draw.randint(1, 4))) for _ in range(2000)}
    names = class_folders([*texts, "a_b", "a/b"])
    assert (names["a_b"], names["a/b"]) == ("a_b", "a_b (2)")
    assert len({name.casefold() for name in names.values()}) == len(names)
    for name in names.values():
        assert not JUNK.fullmatch(name) and not re.match(r"CON(\.|$)|.*[. ]$", name)
        Path(name).mkdir()
    assert listing() == sorted(names.values())


@pytest.mark.parametrize(
    ("source", "destination", "cause"),
    [
        ("src", "src/out", "is inside src"),
        ("src", "link/out", "is inside src"),
        ("src", "src", "is inside src"),
        ("src", "taken", "not empty"),
        ("src", "taken/file", "not empty"),
        ("src", "taken/file/out", "cannot write to"),
        ("absent", "out", "no file or folder"),
        ("src/a", "out", "two classes or more"),
        ("taken/file", "out", "not a folder or a CSV"),
    ],
)
def test_bad_places_are_refused_and_nothing_changes(source, destination, cause, capsys):
    write(".", {**under("src", UNSPLIT), "taken/file": "mine"})
    Path("link").symlink_to("src")
    before = sorted(Path().rglob("*"))
    assert cause in refusal(capsys, prepare, source=source, destination=destination)
    assert sorted(Path().rglob("*")) == before


def fail_at_image(number, action, monkeypatch):
    store = images.store

    def failing(sample, folder, current, size):
        if current == number:
            action()
        return store(sample, folder, current, size)

    monkeypatch.setattr(images, "store", failing)


@pytest.mark.parametrize("existing", [False, True])
def test_a_full_disk_leaves_nothing(existing, monkeypatch, capsys):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    write("src", UNSPLIT)
    if existing:
        Path("out").mkdir()
    before = sorted(Path().rglob("*"))
    with monkeypatch.context() as patch:
        fail_at_image(12, full, patch)
        assert "out: No space left" in refusal(capsys, prepare)
    assert sorted(Path().rglob("*")) == before
    prepare()
    assert listing("out") == ["train", "val"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(number, monkeypatch):
    write("src", UNSPLIT)
    fail_at_image(5, lambda: os.kill(os.getpid(), number), monkeypatch)
    with pytest.raises(SystemExit) as ended:
        prepare()
    assert ended.value.code == 128 + number
    assert listing() == ["src"]


def test_a_running_job_is_respected_and_a_killed_one_cleared_up(capsys):
    write(".", {**under("src", UNSPLIT), ".out.partial/data/train/z/old.png": image(200)})
    with FileLock(".out.partial/lock"):
        assert "another job" in refusal(capsys, prepare)
    assert Path(".out.partial/data/train/z/old.png").exists()
    prepare()
    assert places() == as_the_examples_see("src")
    assert listing() == ["out", "src"]


def test_help_imports_no_heavy_library():
    code = "import sys, runpy, atexit; atexit.register(lambda: print(*sys.modules));"
    Path("help.py").write_text(code + "runpy.run_module('tools.cli', run_name='__main__')")
    printed = run_python("help.py prepare --help", env={"PYTHONPATH": str(ROOT)}).stdout.split()
    assert "--label-column" in printed
    assert not {"torch", "numpy", "PIL", "pyarrow"} & set(printed)


@pytest.mark.slow
def test_the_installed_command_finds_the_examples_reader():
    write("src", UNSPLIT)
    run_python(
        Path(shutil.which("vision-recipes", path=Path(sys.executable).parent)), "prepare src out"
    )
    assert places() == as_the_examples_see("src")

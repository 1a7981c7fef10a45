"""What `prepare` does with any layout, shown on class folders."""

import errno
import io
import os
import random
import re
import shutil
import signal
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image, ImageOps

from vision_recipes.data.prepare import store
from vision_recipes.data.prepare.destination import class_folders
from vision_recipes.images import is_junk

from support import ROOT, STORED, messy_folder, refusal, run_python
from support.sources import (
    as_the_examples_see,
    files,
    image,
    labels,
    listing,
    manifest,
    places,
    prepare,
    write,
)

UNSPLIT = {f"{name}/{n}.png": image(n + 50 * i) for i, name in enumerate("ab") for n in range(10)}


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
    assert "left out, unreadable: 12" in printed
    assert "a/cut3.jpg: " in printed and "b/empty.jpg: empty" in printed


def test_a_strip_that_the_examples_refuse_is_left_out():
    prepare(source=write("src", {**UNSPLIT, "a/strip.png": image(200, size=(1001, 1))}))
    assert "1000 to 1" in manifest()["a/strip.png"]["note"] and len(files("out")) == 20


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
    assert "left out, no label: 1" in capsys.readouterr().out


def test_a_third_split_is_kept_and_dest_can_be_prepared_again():
    held = {"val/a/v.png": image(200), "test/a/t.png": image(201)}
    write("src", {**under("train", UNSPLIT), **held})
    prepare()
    prepare(source="out", destination="again")
    assert files("out") == files("again") == files("src")


@pytest.mark.parametrize(("flags", "links"), [("", 1), ("--link", 2)])
def test_images_are_copied_unless_links_are_asked_for(flags, links):
    twins = {"a/x/0.png": image(200), "a/y/0.png": image(201), "a/0.PNG": image(202)}
    write("src", {**UNSPLIT, **twins, "b/no suffix": image(204)})
    Path("src/b/link.png").symlink_to(write("store", {"real": image(203)}).resolve() / "real")
    before = files("src")
    prepare(flags)
    assert files("src") == before
    assert labels() == {content: name[0] for name, content in before.items()}
    written = list(Path("out").glob("*/*/*.[pP]*"))
    assert len(written) == len(before)
    assert all(path.stat().st_nlink == links and not path.is_symlink() for path in written)


@pytest.mark.skipif(sys.platform != "linux", reason="reflinks are made on Linux only")
def test_a_reflink_is_used_where_the_disk_has_them(monkeypatch, capsys):
    def clone(target, request, source):
        assert request == 0x40049409  # FICLONE in linux/fs.h
        target.write(os.read(source, 1 << 20))

    monkeypatch.setattr("fcntl.ioctl", clone)
    prepare(source=write("src", UNSPLIT))
    assert places() == as_the_examples_see("src")
    assert "20 copied by reflink" in capsys.readouterr().out


def test_they_are_copied_where_links_cannot_be_made(monkeypatch, capsys):
    def across_disks(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_disks)
    prepare("--link", source=write("src", UNSPLIT))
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


def write_deep_png(path, levels):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    height, width = levels.shape[:2]
    header = struct.pack(">IIBBBBB", width, height, 16, 2 * (levels.ndim == 3), 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in levels)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
    write(".", {path: b"\x89PNG\r\n\x1a\n" + chunks})


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3)])
def test_deep_images_are_scaled_by_one_depth(shape, capsys):
    draw = np.random.default_rng(0)
    deep = {f"{'ab'[n % 2]}/{n}.png": draw.integers(0, 4096 >> n, shape) for n in range(6)}
    for name, levels in deep.items():
        write_deep_png(f"src/{name}", levels)
    write("src", {"a/plain.png": image(1)})
    assert "Pass --bit-depth 12" in refusal(capsys, prepare)
    assert "Pass --bit-depth 12" in refusal(capsys, prepare, "--bit-depth 10")
    prepare("--bit-depth 12")
    written = {name: Path("out", row["destination"]) for name, row in manifest().items()}
    assert written["a/plain.png"].read_bytes() == image(1)
    for name, levels in deep.items():
        expected = np.broadcast_to(np.atleast_3d(levels), (6, 8, 3)) * 255 / 4095
        np.testing.assert_array_equal(Image.open(written[name]), expected.round())
    assert len(as_the_examples_see("out")) == 7


def test_the_manifest_accounts_for_every_image(capsys):
    more = {
        "train/b/copy.png": UNSPLIT["a/1.png"],
        "val/a/leak.png": UNSPLIT["a/2.png"],
        "val/eel/e.png": image(200),
        "train/a/cut.png": image(201)[:40],
        "test/t.png": image(202),
        "old/a/o.png": image(203),
    }
    write("src", {**under("train", UNSPLIT), **more})
    prepare("--ignore old")
    rows = manifest()
    assert rows.keys() == files("src").keys()
    moved = {row["destination"]: files("src")[name] for name, row in rows.items() if row["split"]}
    assert moved == files("out")
    assert {name: row["note"].partition(":")[0] for name, row in rows.items() if row["note"]} == {
        "train/a/1.png": "identical files under two labels",
        "train/b/copy.png": "identical files under two labels",
        "train/a/2.png": "a copy",
        "val/eel/e.png": "of a class that training lacks",
        "train/a/cut.png": "unreadable",
        "test/t.png": "no label",
        "old/a/o.png": "passed over by --ignore",
    }
    assert "  train/a/1.png (a) = train/b/copy.png (b)\n" in capsys.readouterr().out


def test_the_manifest_is_text_to_a_spreadsheet():
    write("src", {name.replace("a/", "=1+1/"): content for name, content in UNSPLIT.items()})
    prepare()
    assert manifest()["'=1+1/0.png"]["label"] == "'=1+1"


def test_the_stored_manifest_is_still_what_is_written_and_is_no_table_of_labels():
    stored = (STORED / "v1" / "manifest" / "manifest.csv").read_bytes()
    held = {"val/a/v.png": UNSPLIT["a/0.png"], "val/b/cut.png": "no"}
    few = {name: UNSPLIT[name] for name in ("a/0.png", "a/1.png", "b/0.png")}
    prepare(source=write("src", {**under("train", few), **held}))
    assert Path("out/manifest.csv").read_bytes() == stored
    Path("out/train/b").rename("out/train/c")  # the folders count, not the manifest's labels
    prepare(source="out", destination="again")
    assert files("again") == files("out")


def test_a_mistyped_path_to_ignore_is_named(capsys):
    write("src", UNSPLIT)
    assert "--ignore src/a is not in src" in refusal(capsys, prepare, "--ignore src/a")


def test_a_long_list_is_cut_short(capsys):
    write("src", {**UNSPLIT, **{f"b/bad{n}\x1b\udce9.jpg": "no" for n in range(25)}})
    prepare()
    printed = capsys.readouterr().out
    assert "and 5 more, in out/manifest.csv" in printed and "\x1b" not in printed
    assert [row["note"] for row in manifest().values()].count("unreadable: not an image") == 25


def test_copies_move_no_other_image_across_the_split():
    copies = {f"a/{n} (1).png": UNSPLIT[f"a/{n}.png"] for n in range(5)}
    write("src", {**UNSPLIT, **copies})
    prepare()
    sides = {}
    for name, content in files("out").items():
        assert sides.setdefault(content, name.split("/")[0]) == name.split("/")[0]
    seen = as_the_examples_see("src")
    assert all(sides[content] == seen[content][0] for content in sides.keys() - copies.values())


def test_a_validation_set_that_is_a_copy_of_a_class_is_refused(capsys):
    write("src", {**under("train", UNSPLIT), **under("val", UNSPLIT)})
    advice = "--split-value val=train --split-value test=train"
    assert advice in refusal(capsys, prepare)
    prepare(advice)
    assert len(files("out/val")) == 8
    assert not {*files("out/val").values()} & {*files("out/train").values()}


def test_any_labels_get_distinct_folders_that_the_examples_read():
    draw = random.Random(0)
    parts = [*"aA./\\ \0\n:~_é", "e\u0301", "..", "CON", " (2)", "\ud800", "猫" * 90, "__MACOSX"]
    texts = {"".join(draw.choices(parts, k=draw.randint(1, 4))) for _ in range(2000)}
    names = class_folders([*texts, "a_b", "a/b"])
    assert (names["a_b"], names["a/b"]) == ("a_b", "a_b (2)")
    assert len({name.casefold() for name in names.values()}) == len(names)
    for name in names.values():
        assert not is_junk(name) and not re.match(r"CON(\.|$)|.*[. ]$", name)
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
    original = store.store

    def failing(row, content, target, options):
        if target.name == str(number):
            action()
        return original(row, content, target, options)

    monkeypatch.setattr(store, "store", failing)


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
    assert listing("out") == ["manifest.csv", "train", "val"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(number, monkeypatch):
    write("src", UNSPLIT)
    fail_at_image(5, lambda: os.kill(os.getpid(), number), monkeypatch)
    with pytest.raises(SystemExit) as ended:
        prepare()
    assert ended.value.code == 128 + number
    assert listing() == ["src"]


def test_a_lack_of_file_handles_is_not_blamed_on_the_images(monkeypatch, capsys):
    def exhausted(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    write("src", UNSPLIT)
    monkeypatch.setattr(Image, "open", exhausted)
    assert "cannot write to out: Too many open files" in refusal(capsys, prepare)
    assert listing() == ["src"]


def test_a_running_job_is_respected_and_a_killed_one_cleared_up(capsys):
    write(".", {**under("src", UNSPLIT), ".out.partial/data/train/z/old.png": image(200)})
    with FileLock(".out.partial/lock"):
        assert "another job" in refusal(capsys, prepare)
    assert Path(".out.partial/data/train/z/old.png").exists()
    prepare()
    assert places() == as_the_examples_see("src")
    assert listing() == ["out", "src"]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [("--help", {"torch", "numpy", "PIL"}), ("src out", {"torch", "pandas", "openpyxl"})],
)
def test_no_heavy_library_is_imported(arguments, unwanted):
    write("src", {**UNSPLIT, "labels.csv": "".join(f"{x},{x[0]}\n" for x in UNSPLIT)})
    code = "import sys, runpy, atexit; atexit.register(lambda: print(*sys.modules));"
    Path("run.py").write_text(code + "runpy.run_module('vision_recipes.cli', run_name='__main__')")
    printed = run_python("run.py prepare", arguments, env={"PYTHONPATH": str(ROOT)}).stdout.split()
    assert "vision_recipes.data.prepare.flags" in printed
    assert not {"pyarrow", *unwanted} & set(printed)


@pytest.mark.slow
def test_the_installed_command_finds_the_examples_reader():
    write("src", UNSPLIT)
    run_python(
        Path(shutil.which("vision-recipes", path=Path(sys.executable).parent)), "prepare src out"
    )
    assert places() == as_the_examples_see("src")

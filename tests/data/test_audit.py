"""The command with a tiny backbone, and its methods on features that the tests make."""

import csv
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from sklearn.datasets import load_digits

from vision_recipes.cli import main
from vision_recipes.data.audit import outputs
from vision_recipes.data.audit.findings import Findings
from vision_recipes.data.audit.listing import HELD_OUT, list_entries, with_hold_out
from vision_recipes.images import list_for_training

from support import STORED, refusal, words
from support.pages import read_page, table, text

COLOURS = {"red": (190, 60, 60), "green": (60, 190, 60), "=<b>blue": (60, 60, 190)}
BACKBONE = "--weights vit.pth --image-size 32 --cache-dir cache --device cpu --workers 0"


def texture(seed, colour=(128, 128, 128)):
    """Blurred noise on a colour."""
    noise = np.random.default_rng(seed).integers(-50, 50, (9, 12, 1))
    image = Image.fromarray((colour + noise).astype(np.uint8))
    return image.resize((120, 90), Image.Resampling.BICUBIC)


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def cases(page, section):
    """The title and the images' names of each case that the page's script is given."""
    data = json.loads(page.find(".//script[@id='data']").text)
    names = [image["name"] for image in data["images"]]
    return [(case["title"], [names[i] for i in case["images"]]) for case in data["cases"][section]]


def findings(features=None, val_fraction=0):
    """The findings for data/. Unless features are given, they are the pixels at 8 x 8."""
    images = with_hold_out(Path("data"), list_entries(Path("data")), val_fraction)
    if features is None:
        small = [Image.open(f"data/{each.name}").convert("RGB").resize((8, 8)) for each in images]
        features = np.reshape(small, (len(images), -1))
    return Findings(Path("data"), images, np.float32(features))


def named_pairs(found):
    pairs = [frozenset(Path(image.name).stem for image in pair[:2]) for pair in found.copies]
    assert len(set(pairs)) == len(pairs)
    return set(pairs)


@pytest.fixture(autouse=True)
def few_folds(monkeypatch):
    """Fitting a classifier for each of ten folds would take most of these tests' time."""
    monkeypatch.setattr("vision_recipes.data.audit.labels.FOLDS", 4)


@pytest.fixture
def backbone():
    import torch

    from support.dino import tiny_vit

    torch.save(tiny_vit(), "vit.pth")


def test_the_audit_finds_what_was_planted_and_changes_nothing(backbone, capsys):
    seeds = itertools.count()
    for split, count in {"train": 8, "val": 3, "test": 2}.items():
        for (name, colour), number in itertools.product(COLOURS.items(), range(count)):
            save(texture(next(seeds), colour), f"data/{split}/{name}/{number}.png")
    save(texture(100, COLOURS["red"]), "data/val/green/wrong.png")
    shutil.copy("data/train/red/0.png", "data/train/red/twin.png")
    small = Image.open("data/train/green/1.png").crop((6, 0, 116, 84)).resize((66, 50))
    save(small, "data/test/green/leak.jpg", quality=50)
    Path("data/train/red/broken.jpg").write_text("not an image")
    before, root = snapshot("data"), Path("data").resolve()

    main(words("audit data --output out", BACKBONE))
    assert snapshot("data") == before
    printed = capsys.readouterr().out
    assert "unreadable, and left out: 1, such as train/red/broken.jpg" in printed
    labels, duplicates = rows("out/labels.csv"), rows("out/duplicates.csv")
    assert labels[0] == rows(STORED / "v1" / "audit" / "labels.csv")[0]
    assert labels[1][:3] == [str(root / "val/green/wrong.png"), "green", "red"]
    assert len({row[0] for row in labels[1:]}) == len(labels) - 1 == 42
    assert {row[1] for row in labels[1:]} == {"red", "green", "'=<b>blue"}
    scores = [float(row[3]) for row in labels[1:]]
    assert scores == sorted(scores, reverse=True)
    assert duplicates[0] == rows(STORED / "v2" / "audit" / "duplicates.csv")[0]
    assert duplicates[0][:3] == rows(STORED / "v1" / "audit" / "duplicates.csv")[0]
    assert [row[3] for row in duplicates[1:]] == ["copy", "copy"]
    assert [row[:2] for row in duplicates[1:]] == [
        [str(root / "train/green/1.png"), str(root / "test/green/leak.jpg")],
        [str(root / "train/red/0.png"), str(root / "train/red/twin.png")],
    ]
    page = read_page(Path("out/audit.html"))
    assert table(page, "counts") == [
        ["=<b>blue", "8", "3", "2"],
        ["green", "8", "4", "3"],
        ["red", "9", "3", "2"],
    ]
    assert cases(page, "labels")[0][1] == ["val/green/wrong.png"]
    assert [names for _, names in cases(page, "copies")] == [
        ["train/green/1.png", "test/green/leak.jpg"],
        ["train/red/0.png", "train/red/twin.png"],
    ]
    assert len(cases(page, "odd")) == 18
    assert "Files that cannot be read: 1. train/red/broken.jpg" in text(page)
    next_command = f"vision-recipes revise {root} {root}-revised --decisions decisions.csv"
    assert next_command in printed and next_command in text(page)
    assert "Images in test with a copy in another split: 1" in text(page)

    # A second audit uses the cache and replaces its own files. One image per class stays in train.
    for split in ("val", "test"):
        shutil.rmtree(f"data/{split}")
    main(words("audit data --output out --val-fraction 1", BACKBONE))
    printed = capsys.readouterr().out
    assert "training holds out 23 images" in printed
    assert f"{next_command} --val-fraction 1.0" in printed
    counts = table(read_page(Path("out/audit.html")), "counts")
    assert counts[:2] == [["=<b>blue", "1", "7"], ["green", "1", "7"]]


def test_a_device_that_is_not_there_is_named(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for name in "ab":
        save(texture(0), f"data/{name}/0.png")
    message = refusal(capsys, main, words("audit data --device cuda"))
    assert message.startswith("error: ") and "can use only cpu" in message


def test_what_would_change_the_data_or_lose_a_file_is_refused(capsys):
    save(texture(0), "data/a/0.png")
    Path("labels.csv").write_text("id,label\n")
    for flags, cause in [
        ("data --output data/audit", "change --output"),
        ("data --cache-dir data/cache", "change --cache-dir"),
        ("data --output .", "contains labels.csv, which may be your own work"),
        ("data --val-fraction 20", "from 0 to 1"),
        ("data", "two images or more"),
        ("typo", "no folder at"),
    ]:
        assert cause in refusal(capsys, main, words("audit", flags))
    assert sorted(map(str, Path().rglob("*.*"))) == ["data/a/0.png", "labels.csv"]


def test_copies_are_found_however_they_were_trimmed_shrunk_turned_and_compressed():
    draws = np.random.default_rng(0)
    for seed in range(48):
        image = texture(seed)
        save(image, f"data/a/{seed}.png")
        if seed < 24:
            box = np.array([0, 0, 120, 90]) + draws.uniform(0, 1, 4) * [10, 7, -10, -7]
            size = (draws.uniform(0.4, 1) * np.array([120, 90])).astype(int)
            copy = image.resize(tuple(size), box=tuple(box))
            if seed % 8 < 7:
                copy = copy.transpose(Image.Transpose(seed % 8))
            save(copy, f"data/a/copy{seed}.jpg", quality=int(draws.integers(30, 90)))
    planted = {frozenset([str(seed), f"copy{seed}"]) for seed in range(24)}
    found = named_pairs(findings())
    assert found <= planted and len(found) >= 23


def test_a_folder_with_every_turn_of_its_images_gives_a_group_for_each():
    for seed in range(6):
        save(texture(seed), f"data/train/a/{seed}-upright.jpg")
        for turn in Image.Transpose:
            copy = texture(seed).transpose(turn).resize((70, 70))
            save(copy, f"data/val/a/{seed}-{turn.name}.jpg", quality=40)
    found = findings(np.random.default_rng(0).normal(size=(48, 8)))  # random features
    sources = [[Path(image.name).name[0] for image in group.images] for group in found.groups]
    assert sorted(sources) == [[str(seed)] * 8 for seed in range(6)]
    assert found.leaked() == {"val": 42}


def lid(seed):
    """A dark disc on a pale ground, both with faint marks of their own."""
    image = Image.new("L", (120, 120), 210)
    ImageDraw.Draw(image).ellipse((30, 30, 90, 90), 50)
    marks = Image.fromarray(np.random.default_rng(seed).integers(0, 24, (24, 24), np.uint8))
    pixels = np.add(image.filter(ImageFilter.GaussianBlur(1)), marks.resize(image.size))
    return Image.fromarray(pixels)


def test_different_objects_of_one_shape_are_alike_and_neither_chained_nor_counted():
    for seed in range(20):
        save(texture(seed), f"data/train/a/{seed}.png")
    for seed, split in enumerate(["train", "train", "val"]):
        save(lid(seed), f"data/{split}/a/lid{seed}.png")
    save(lid(0).resize((100, 100), box=(4, 0, 120, 114)), "data/train/a/again.jpg")
    found = findings()
    assert named_pairs(found) == {frozenset(["lid0", "again"])}
    assert [len(group.images) for group in found.groups] == [2] and not found.leaked()

    outputs.write_findings(found, [], Path("out"))
    listed = rows("out/duplicates.csv")[1:]
    assert [row[3] for row in listed] == ["copy"] + 5 * ["alike"]  # all pairs of the four
    page = read_page(Path("out/audit.html"))
    for section, pair in {"copies": found.copies[0], "alike": found.alike[0]}.items():
        assert f"similarity {pair.similarity:.3f}" in cases(page, section)[0][0]
    assert len(cases(page, "alike")) == 5
    assert "with a copy in another split" not in text(page)


@pytest.mark.parametrize(
    ("folder", "fraction", "unlabelled"),
    [("", 0.2, "loose.png"), ("train", 0.5, "train/loose.png"), ("Training", 0.3, "test/0.png")],
)
def test_without_a_val_copies_are_counted_across_the_hold_out(folder, fraction, unlabelled):
    for seed, name in itertools.product(range(12), ["first", "second"]):
        save(texture(seed), Path("data", folder, "ab"[seed % 2], f"{name}{seed}.png"))
    save(texture(99), Path("data", unlabelled))
    _, val = list_for_training(Path("data"), fraction, print)
    held = {Path(file.path).stem for file in val.files}
    leaks = sum((f"first{seed}" in held) != (f"second{seed}" in held) for seed in range(12))
    found = findings(val_fraction=fraction)
    assert {Path(each.name).stem for each in found.images if each.split == HELD_OUT} == held
    assert leaks and found.leaked() == {HELD_OUT: leaks}


@pytest.mark.parametrize("scored", ["val", "test"])
def test_nothing_is_held_out_beside_a_split_that_training_validates_on(scored):
    for name in ("train/a/0", "train/a/1", f"{scored}/a/2"):
        save(Image.new("L", (1, 1)), f"data/{name}.png")
    entries = list_entries(Path("data"))
    assert with_hold_out(Path("data"), entries, 0.5) == entries


@pytest.fixture
def later():
    """Write an audit to out/, and give the findings of a later one, whose tables both differ."""
    for name in ("a/0", "b/1"):
        save(texture(0), f"data/{name}.png")
    outputs.write_findings(findings(), [], Path("out"))
    save(texture(0), "data/b/2.png")
    return findings()


@pytest.mark.parametrize("name", ["labels.csv", "duplicates.csv", "audit.html"])
def test_an_edited_file_stops_a_second_audit_before_it_starts_or_writes(name, later, capsys):
    path = Path("out", name)
    path.write_bytes(path.read_bytes().replace(b"a/0.png", b"b/0.png"))
    before = snapshot("out")
    assert f"contains {name}" in refusal(
        capsys, main, words("audit data --output out --weights no")
    )
    with pytest.raises(FileExistsError, match=name):
        outputs.write_findings(later, [], Path("out"))
    assert snapshot("out") == before


def test_tables_that_no_page_vouches_for_are_kept():
    shutil.copytree(STORED / "v1" / "audit", "out")
    with pytest.raises(FileExistsError, match=r"labels\.csv and duplicates\.csv"):
        outputs.check_unedited(Path("out"))


@pytest.mark.parametrize("stop_at", ["audit.html", "labels.csv", "duplicates.csv"])
def test_an_interrupted_audit_loses_no_file_and_can_be_repeated(stop_at, later, monkeypatch):
    replace = Path.replace

    def interrupted(source, target):
        if target.name == stop_at:
            raise KeyboardInterrupt
        return replace(source, target)

    before = snapshot("out")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        outputs.write_findings(later, [], Path("out"))
    assert snapshot("out").keys() == before.keys()
    for folder in ("out", "fresh"):
        outputs.write_findings(later, [], Path(folder))
    for name in ("labels.csv", "duplicates.csv"):
        assert Path("out", name).read_bytes() == Path("fresh", name).read_bytes()
        assert Path("out", name).read_bytes() != before[Path("out", name)]


def test_handwritten_digits_are_alike_but_no_copies_and_their_wrong_labels_lead():
    digits, wrong = load_digits(), range(5, 250, 25)
    for index in range(250):
        image = Image.fromarray(np.uint8(digits.images[index] * 15)).resize((32, 32))
        label = (digits.target[index] + 3 * (index in wrong)) % 10
        save(image, f"data/{label}/{index}.png")
        if index % 50 == 0:
            save(image.resize((28, 28)), f"data/{label}/copy{index}.jpg", quality=70)
    found = findings()
    planted = {frozenset([str(index), f"copy{index}"]) for index in range(0, 250, 50)}
    assert planted <= named_pairs(found) and len(found.copies) < len(planted) + 4
    leading = {Path(each.image.name).stem: each.suggested for each in found.doubts[:10]}
    assert sum(leading.get(str(index)) == str(digits.target[index]) for index in wrong) >= 9


def test_one_scene_under_a_fixed_camera_is_not_all_copies():
    draws = np.random.default_rng(0)
    for number in range(60):
        image, (x, y) = texture(0), draws.integers(10, 70, 2)
        ImageDraw.Draw(image).ellipse((x, y, x + 9, y + 9), "black")
        save(image, f"data/a/{number}.png")
    shutil.copy("data/a/0.png", "data/a/twin.png")
    found = named_pairs(findings())
    assert frozenset(["0", "twin"]) in found and len(found) < 10


def test_the_same_shape_in_another_colour_is_no_copy():
    for name, colour in COLOURS.items():
        save(texture(0, colour), f"data/{name}/{name}.png")
    found = findings()
    assert found.copies == found.alike == []


def test_many_copies_give_each_pair_once_and_do_not_vouch_for_each_other():
    for seed in range(24):
        name = ["red", "green"][seed % 2]
        save(texture(seed, COLOURS[name]), f"data/{name}/{seed}.png")
    names = [f"copy{number}" for number in range(30)]
    for number, name in enumerate(names):
        save(texture(99, COLOURS["red"]), f"data/green/{name}.jpg", quality=60 + number // 10)
    found = findings()
    assert named_pairs(found) == set(map(frozenset, itertools.combinations(names, 2)))
    assert {Path(each.image.name).stem for each in found.disputed} == set(names)


def test_a_rare_class_is_not_doubted_for_being_rare_and_an_odd_image_stands_out():
    labels = np.repeat([0, 1, 2], [40, 40, 3])
    for index, label in enumerate(labels):
        save(texture(index), f"data/{label}/{index:03}.png")
    features = np.random.default_rng(0).normal(size=(83, 32)) + 6 * np.eye(32)[labels]
    features[7] = 3 * np.eye(32)[0] + 30 * np.eye(32)[20]
    found = findings(features)
    assert {each.image.name for each in found.disputed} <= {"0/007.png"}
    assert found.oddest_first[0].name == "0/007.png"


@pytest.mark.parametrize("names", [["a/0", "a/1"], ["a/0", "b/1"], ["0", "1", "2"]])
def test_blank_images_in_one_class_two_or_none(names):
    for name in names:
        save(Image.new("L", (1, 1), 255), f"data/{name}.png")
    found = findings()
    assert [pair.similarity for pair in found.copies] == [1] * (len(names) * (len(names) - 1) // 2)
    assert len(found.doubts) == len(names)


def test_every_split_is_listed_with_the_labels_that_it_has():
    names = ["train/cat/images/0.png", "valid/Cat/1.png", "valid/dog/2.png", "test/3.png"]
    for name in [*names, "val/images/4.png"]:
        save(texture(0), f"data/{name}")
    Path("data/val/val_annotations.txt").write_text("4.png\tcat\n")
    assert [(each.split, each.label) for each in list_entries(Path("data"))] == [
        *[("train", "cat"), ("val", "cat"), ("valid", "cat"), ("valid", "dog"), ("test", "")]
    ]


def test_a_label_file_that_lacks_an_image_is_named_unless_that_is_a_test_image(capsys):
    for name in ("train/cat/0.png", "val/1.png", "test/2.png"):
        save(texture(0), f"data/{name}")
    table = Path("data/LOC_val_solution.csv")
    table.write_text("ImageId,PredictionString\n1,cat 1 2 3 4\n")
    assert [each.label for each in list_entries(Path("data"))] == ["cat", "cat", ""]
    assert capsys.readouterr().out == ""
    table.write_text("ImageId,PredictionString\n")
    assert [each.label for each in list_entries(Path("data"))] == ["cat", "", ""]
    assert "has no label for 1.png" in capsys.readouterr().out

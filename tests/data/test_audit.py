"""The command with a tiny backbone, and its methods on features that the tests make."""

import csv
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

from vision_recipes.cli import main
from vision_recipes.data.audit.findings import Findings
from vision_recipes.data.audit.listing import list_entries

from support import STORED, refusal, words
from support.pages import assert_self_contained, read_page, table, text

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


def findings(features=None):
    """Of the folder data/. The features are the pixels at 8 x 8, unless they are given."""
    images = list_entries(Path("data"))
    if features is None:
        small = [Image.open(f"data/{each.name}").convert("RGB").resize((8, 8)) for each in images]
        features = np.reshape(small, (len(images), -1))
    return Findings(Path("data"), images, np.float32(features))


def named_pairs(found):
    pairs = [frozenset(Path(image.name).stem for image in pair[:2]) for pair in found.pairs]
    assert len(set(pairs)) == len(pairs)
    return set(pairs)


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
    assert "unreadable, and left out: 1, as train/red/broken.jpg" in capsys.readouterr().out
    labels, duplicates = rows("out/labels.csv"), rows("out/duplicates.csv")
    assert labels[0] == rows(STORED / "v1" / "audit" / "labels.csv")[0]
    assert labels[1][:3] == [str(root / "val/green/wrong.png"), "green", "red"]
    assert len({row[0] for row in labels[1:]}) == len(labels) - 1 == 42
    assert {row[1] for row in labels[1:]} == {"red", "green", "'=<b>blue"}
    scores = [float(row[3]) for row in labels[1:]]
    assert scores == sorted(scores, reverse=True)
    assert duplicates[0] == rows(STORED / "v1" / "audit" / "duplicates.csv")[0]
    assert [row[:2] for row in duplicates[1:]] == [
        [str(root / "train/green/1.png"), str(root / "test/green/leak.jpg")],
        [str(root / "train/red/0.png"), str(root / "train/red/twin.png")],
    ]
    page = read_page(Path("out/audit.html"))
    assert_self_contained(page)
    assert table(page, "counts") == [
        ["=<b>blue", "8", "3", "2"],
        ["green", "8", "4", "3"],
        ["red", "9", "3", "2"],
    ]
    assert page.find(".//section[@id='labels']//img").get("alt") == "val/green/wrong.png"
    assert len(page.findall(".//section[@id='duplicates']//img")) == 4
    assert "Images in test with a copy in another split: 1" in text(page)

    main(words("audit data --output out", BACKBONE))  # from the cache, and over its own files
    assert rows("out/labels.csv") == labels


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
        ("data --output .", "labels.csv is not an audit's"),
        ("data", "two images or more"),
        ("typo", "no folder at"),
    ]:
        assert cause in refusal(capsys, main, words("audit", flags))
    assert sorted(map(str, Path().rglob("*.*"))) == ["data/a/0.png", "labels.csv"]


def test_copies_are_found_however_they_were_trimmed_shrunk_and_compressed():
    draws = np.random.default_rng(0)
    for seed in range(120):
        image = texture(seed)
        save(image, f"data/{seed % 2}/{seed}.png")
        if seed < 40:
            box = np.array([0, 0, 120, 90]) + draws.uniform(0, 1, 4) * [10, 7, -10, -7]
            size = (draws.uniform(0.4, 1) * np.array([120, 90])).astype(int)
            copy = image.resize(tuple(size), box=tuple(box))
            save(copy, f"data/{seed % 2}/copy{seed}.jpg", quality=int(draws.integers(30, 90)))
    planted = {frozenset([str(seed), f"copy{seed}"]) for seed in range(40)}
    found = named_pairs(findings())
    assert found <= planted and len(found) >= 38


def test_handwritten_digits_are_alike_but_no_copies_and_their_wrong_labels_lead():
    digits, wrong = load_digits(), range(5, 400, 40)
    for index in range(400):
        image = Image.fromarray(np.uint8(digits.images[index] * 15)).resize((32, 32))
        label = (digits.target[index] + 3 * (index in wrong)) % 10
        save(image, f"data/{label}/{index}.png")
        if index % 50 == 0:
            save(image.resize((28, 28)), f"data/{label}/copy{index}.jpg", quality=70)
    found = findings()
    planted = {frozenset([str(index), f"copy{index}"]) for index in range(0, 400, 50)}
    assert planted <= named_pairs(found) and len(found.pairs) < len(planted) + 4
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
    assert findings().pairs == []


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
    labels = np.repeat([0, 1, 2], [80, 80, 4])
    for index, label in enumerate(labels):
        save(texture(index), f"data/{label}/{index:03}.png")
    features = np.random.default_rng(0).normal(size=(164, 32)) + 6 * np.eye(32)[labels]
    features[7] = 3 * np.eye(32)[0] + 30 * np.eye(32)[20]
    found = findings(features)
    assert {each.image.name for each in found.disputed} <= {"0/007.png"}
    assert found.oddest_first[0].name == "0/007.png"


@pytest.mark.parametrize("names", [["a/0", "a/1"], ["a/0", "b/1"], ["0", "1", "2"]])
def test_blank_images_in_one_class_two_or_none(names):
    for name in names:
        save(Image.new("L", (1, 1), 255), f"data/{name}.png")
    found = findings()
    assert [pair.similarity for pair in found.pairs] == [1] * (len(names) * (len(names) - 1) // 2)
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

import csv
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image

from vision_recipes import images
from vision_recipes.cli import main

from support import STORED, result

CLASSES = ["ant", "bee"]
COUNT = 96  # the digest's sample is then every third file


@pytest.fixture
def val():
    """No test here decodes a file, so a few bytes stand for an image."""
    for index in range(COUNT):
        path = Path("data/val", CLASSES[index >= COUNT / 2], f"{index:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"pixels {index}")
    return Path("data/val")


def score(name, data="data", classes=CLASSES, **more):
    """Write a run folder as the examples do. Its model always answers with the first class."""
    split = images.list_for_scoring(Path(data).absolute(), "val", print)._replace(classes=classes)
    record = {
        "example": "imagenet_elastic",
        "top1": 50,
        "val_count": len(split.files),
        "per_class_top1": dict.fromkeys(classes),
        "val_digest": images.dataset_digest(images.ImageFiles(split, None)),
        "flags": {"data": data},
    }
    Path(name).mkdir()
    Path(name, "result.json").write_text(json.dumps(record | more))
    rows = [[split.folder / path, label, classes[0], 1, 0] for path, label in split.files]
    with Path(name, "predictions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label", "prediction", "confidence", "loss"], *rows])
    time.sleep(0.012)  # a file's date moves in ticks of up to 10 ms


def compared(capsys, *runs):
    capsys.readouterr()
    main(["compare", *(runs or ("before", "after"))])
    return capsys.readouterr().out


def repaint(*paths):
    """As `cp -p` or `rsync -a` would, which leave an old date on the new content."""
    for path in paths:
        path.write_text(f"other {path.name}")
        os.utime(path, (1e9, 1e9))


def relabel(val, *names):
    for name in names:
        (val / "ant" / name).rename(val / "bee" / name)


@pytest.mark.parametrize("changed", ["*/*", "ant/00.png"])
@pytest.mark.parametrize("then", ["nothing", "deleted", "relabelled", "relabelled in the sample"])
def test_images_changed_in_place_are_not_the_same(changed, then, val, capsys):
    score("before")
    repaint(*val.glob(changed))
    if then.startswith("relabelled"):
        relabel(val, "03.png" if "sample" in then else "01.png")
    score("after")
    if then == "deleted":
        shutil.rmtree("data")
    output = compared(capsys)
    assert "the same" not in output and "image-set" in output
    if (changed, then) == ("ant/00.png", "relabelled in the sample"):  # its date singles it out
        assert f"on the {COUNT - 2} images that the runs share" in output
    else:
        assert "noise" not in output and "the files differed" in output


def test_a_change_outside_the_digests_sample_is_left_out(val, capsys):
    score("before")
    repaint(val / "ant/01.png", val / "ant/02.png")
    score("after")
    assert result(Path("before"))["val_digest"] == result(Path("after"))["val_digest"]
    assert f"on the {COUNT - 2} images that the runs share" in compared(capsys)


@pytest.mark.parametrize("place", ["data", "copied", "moved"])
@pytest.mark.parametrize("names", [("00.png", "03.png"), ("01.png", "02.png")])  # sampled, or not
def test_after_fixed_labels_the_shared_images_are_tested(place, names, val, capsys):
    score("before")
    if place != "data":
        (shutil.copytree if place == "copied" else shutil.move)("data", place)
    relabel(Path(place, "val"), *names)
    Path(place, "val/bee/94.png").unlink()
    score("after", place)
    for runs in [("before", "after"), ("after", "before")]:
        assert f"Top-1 on the {COUNT - 3} images that the runs share" in compared(capsys, *runs)


@pytest.mark.parametrize(
    "other",
    [
        {"example": "dino_linear"},
        {"val_digest": None},  # an older release
        {"classes": ["bee", "ant", "cat"]},  # other indices, and so another digest
    ],
)
def test_runs_on_one_folder_are_paired(other, val, capsys):
    score("before")
    score("after", **other)
    assert f"on the same {COUNT} images" in compared(capsys)


@pytest.mark.parametrize("digests", [{}, {"val_digest": None}])
def test_data_that_was_written_anew_needs_the_digest_to_vouch_for_it(digests, val, capsys):
    score("before", **digests)
    for path in val.glob("*/*"):
        path.write_bytes(path.read_bytes())
    score("after")
    assert (f"on the same {COUNT} images" in compared(capsys)) == (not digests)


def test_equal_digests_need_no_files(val, capsys):
    score("before")
    shutil.move("data", "elsewhere")
    score("after", "elsewhere")
    shutil.rmtree("elsewhere")
    assert f"on the same {COUNT} images" in compared(capsys)


def test_sets_that_share_few_images_are_not_tested(val, capsys):
    score("before")
    for path in sorted(val.glob("*/*"))[20:80]:
        path.unlink()
    score("after")
    output = compared(capsys)
    assert "different images" in output and "noise" not in output


def test_an_exports_evaluations_are_paired_and_reported(capsys):
    pytest.importorskip("onnxruntime")
    for index in range(6):
        path = Path("data/val", CLASSES[index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40), (40 * index, 0, 0)).save(path)
    score("trained", seconds=60, flags={"data": "data", "max_steps": None})
    for name in ("float", "int8"):
        shutil.copytree(STORED / "v1" / "export", f"{name}_model")
        main(["evaluate", f"{name}_model/model.onnx", "data", "--output", name])
    output = compared(capsys, "trained", "float", "int8")
    assert "on the same 6 images" in output and "int8_model/model.onnx" in output
    assert "its seconds are left out" in output
    assert not any(word in output for word in ("unfinished", "mean of", "image-set"))

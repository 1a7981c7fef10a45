"""The edits of EDITS.md that change the task or the input: labels, numbers and channels."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.metrics import average_precision_score, mean_absolute_error

from vision_recipes import cli
from vision_recipes.ship.exports import import_onnxruntime

from support import metrics, refusal, result, weights, words
from support.edits import edited_copy
from support.elastic import (
    CPU,
    EDITS,
    LAST,
    assert_predicts_as_it_validated,
    predict,
    predictions,
    saved,
)
from support.tiny_model import tiny_model

LEARN = "--epochs 12 -b 12 --lr-schedule cosine --resize 32"
TAGS = ["red", "=green", "blue"]


def write_tables(header, label_of):
    """Images in which each of red, green and blue is bright or dark, and a table for each split."""
    draws = np.random.default_rng(0)
    Path("data/images").mkdir(parents=True)
    for split, count in ("train", 48), ("val", 16):
        rows = []
        for number in range(count):
            bright = [number >> bit & 1 for bit in range(3)]
            pixels = draws.integers(0, 80, (32, 32, 3)) + 150 * np.array(bright)
            Image.fromarray(pixels.astype(np.uint8)).save(f"data/images/{split}{number:02}.png")
            rows.append([f"images/{split}{number:02}.png", *label_of(bright)])
        write_csv(f"data/{split}.csv", [header, *rows])
    return Path("data")


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:  # as Excel saves it
        csv.writer(file).writerows(rows)


def read_csv(path):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


def run_export(load, run, paths):
    """Export the run, and return the ONNX file's outputs for these images, by their names."""
    load("export.py")(words(run, "model.onnx"))
    session = import_onnxruntime().InferenceSession("model.onnx")
    pixels = np.stack([np.atleast_3d(Image.open(path)) for path in paths])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"pixels": pixels})))


def test_several_labels(tiny, train_resume_and_evaluate, capsys):
    data = write_tables(["path", *TAGS], lambda bright: bright)
    paths = sorted(data.glob("images/val*"))
    with edited_copy("imagenet_elastic", EDITS["Several labels for an image"]) as load:
        run = train_resume_and_evaluate(LEARN, main=load(), data=data)
        lines = predict(capsys, run, *paths, main=load("predict.py"))
        exported = run_export(load, run, paths)["probabilities"]
    by_name = [dict(zip(line["classes"], line["probabilities"])) for line in lines]
    chances = np.array([[row[name] for name in TAGS] for row in by_name])
    labels = np.array([row[1:] for row in read_csv("data/val.csv")[1:]], int)

    assert 95 < result(run)["mAP"] == pytest.approx(100 * average_precision_score(labels, chances))
    assert chances[-1].min() > 0.5  # all three at once, which a softmax cannot give
    np.testing.assert_allclose(exported, chances, atol=1e-4)
    last = predictions(run)[-1]
    assert (last["path"], last["label"]) == (str(paths[-1].absolute()), "red;=green;blue")
    assert float(last["'=green"]) == pytest.approx(chances[-1, 1], abs=1e-5)
    assert "--multilabel" in refusal(capsys, cli.main, words("predict", run, paths[0]))
    assert "train_top1" not in metrics(run)[0] and "mAP" in metrics(run)[0]


def test_several_labels_in_another_order_and_with_a_trained_image(tiny, train):
    data = write_tables(["path", *TAGS], lambda bright: bright)
    with edited_copy("imagenet_elastic", EDITS["Several labels for an image"]) as load:
        run = train("run", "--max-steps 2", main=load(), data=data)
        shutil.copy("data/images/train00.png", "data/images/copy.png")
        rows = [*read_csv("data/val.csv"), ["images/copy.png", 1, 1, 1]]
        write_csv("data/test.csv", [[path, *reversed(cells)] for path, *cells in rows])
        again = load()(words(data, CPU, "--split test --evaluate", run))
    assert (again["val_count"], again["unscored_copies"]) == (16, 1)
    assert again["val_loss"] == pytest.approx(result(run)["val_loss"])


def test_a_number(tiny, train, train_resume_and_evaluate, capsys):
    data = write_tables(["path", "year"], lambda bright: [1900.5 + 40 * sum(bright)])
    paths = sorted(data.glob("images/val*"))
    with edited_copy("imagenet_elastic", EDITS["A number in place of a class"]) as load:
        run = train_resume_and_evaluate(LEARN, "--lr 0.03", main=load(), data=data)
        values = [line["value"] for line in predict(capsys, run, *paths, main=load("predict.py"))]
        load("predict.py")(words(run, paths[0], "--format csv --device cpu"))
        header, row = csv.reader(capsys.readouterr().out.splitlines())
        exported = run_export(load, run, paths)["value"]

        write_csv("data/train.csv", read_csv("data/train.csv")[:4])  # with another mean
        child = train("child", "--weights", run, "--lr 0", main=load(), data=data)
    years = np.array([row[1] for row in read_csv("data/val.csv")[1:]], float)

    assert result(run)["mae"] == pytest.approx(mean_absolute_error(years, values), abs=1e-3)
    assert result(run)["mae"] < np.abs(years - years.mean()).mean() / 3
    assert result(child)["mae"] == pytest.approx(result(run)["mae"], abs=1e-3)
    assert header == ["path", "value"] and float(row[1]) == pytest.approx(values[0])
    np.testing.assert_allclose(exported[:, 0], values, atol=0.01)
    assert saved(run)["best_epoch"] == 1 + np.argmin([row["mae"] for row in metrics(run)])
    assert "its own predict.py" in refusal(
        capsys, cli.main, words("predict", run, paths[0], "--code project")
    )


@pytest.mark.parametrize("parent", ["a classifier", "another quantity"])
def test_a_new_quantity_gets_its_own_scale(parent, tiny, train):
    data = write_tables(["path", "year"], lambda bright: [1900 + sum(bright)])
    with edited_copy("imagenet_elastic", EDITS["A number in place of a class"]) as load:
        where = {} if parent == "a classifier" else {"main": load(), "data": data}
        first = train("first", "--max-steps 1", **where)
        for split in ("train", "val"):
            paths = [path for path, _ in read_csv(f"data/{split}.csv")[1:]]
            prices = [[path, number % 2 * 10] for number, path in enumerate(paths)]
            write_csv(f"data/{split}.csv", [["path", "price"], *prices])
        run = train("run", "--lr 0 --max-steps 1 --weights", first, main=load(), data=data)
    assert [float(row["prediction"]) for row in predictions(run)] == [5] * 16  # the mean


TABLE_EDITS = ["Several labels for an image", "A number in place of a class"]


@pytest.mark.parametrize("edit", TABLE_EDITS)
def test_tables_with_other_columns_or_too_dark_images_are_refused(edit, tiny, train, capsys):
    data = write_tables(["path", "a"], lambda bright: bright[:1])
    write_csv("data/val.csv", [["path", "b"], *read_csv("data/val.csv")[1:]])
    with edited_copy("imagenet_elastic", EDITS[edit]) as load:
        assert "the column 'a'" in refusal(capsys, train, "run", main=load(), data=data)
        for path in data.glob("images/*"):
            Image.fromarray(np.full((32, 32), 4000, np.uint16)).save(path)
        assert "12-bit" in refusal(capsys, train, "run", main=load(), data=data)


@pytest.mark.parametrize("edit", TABLE_EDITS)
@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (b"path;a\nx.png;1\n", "a header such as"),
        (b"x.png,1\ny.png,0\n", "a header such as"),
        (b"path,a\n", "a row for each image"),
        (b"path,a\nx.png,\n", "the row of x.png"),
        (b"path,a\nx.png,nan\n", "the row of x.png"),
        (b"path,a\nx.png,1,1\n", "the row of x.png"),
        (b"path,a\nx.png,yes\n", "'yes'"),
        (b"path,caf\xe9\nx.png,1\n", "utf-8"),
    ],
)
def test_a_bad_table_is_named(edit, table, cause, train, capsys):
    Path("data").mkdir()
    Path("data/val.csv").write_bytes(table)
    with edited_copy("imagenet_elastic", EDITS[edit]) as load:
        message = refusal(capsys, train, "run", main=load(), data="data")
    assert "val.csv" in message and cause in message


def write_channels(mode):
    """Two classes, which differ only in the last channel."""
    draws = np.random.default_rng(0)
    for split, count in ("train", 24), ("val", 8):
        for number in range(count):
            pixels = draws.integers(0, 256, (32, 32, len(mode)), np.uint8)
            pixels[..., -1] = pixels[..., -1] // 8 if number % 2 else pixels[..., -1] | 128
            Path(f"data/{split}/{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.squeeze()).save(f"data/{split}/{number % 2}/{number}.png")
    return Path("data")


CHANNEL_EDITS = [("One input channel", "L"), ("Four input channels", "RGBA")]


@pytest.mark.parametrize(("edit", "mode"), CHANNEL_EDITS)
def test_other_channels(edit, mode, tiny, train_resume_and_evaluate, capsys):
    data = write_channels(mode)
    paths = sorted(data.glob("val/*/*"))
    with edited_copy("imagenet_elastic", EDITS[edit]) as load:
        run = train_resume_and_evaluate(LEARN, main=load(), data=data)
        assert_predicts_as_it_validated(run, data, capsys, load("predict.py"))
        exported = run_export(load, run, paths)["probabilities"]
    assert result(run)["top1"] == 100 and weights(run / LAST)["0.weight"].shape[1] == len(mode)
    validated = [float(row["confidence"]) for row in predictions(run)]
    np.testing.assert_allclose(exported.max(1), validated, atol=1e-4)
    assert len(json.loads(Path("model.json").read_text())["mean"]) == len(mode)
    for model in (run, "--code project"), ("model.onnx", ""):
        assert "RGB" in refusal(capsys, cli.main, words("predict", model[0], paths[0], model[1]))


@pytest.mark.parametrize(("edit", "mode"), CHANNEL_EDITS)
def test_pretrained_weights_answer_as_they_would_in_rgb(edit, mode, train, monkeypatch):
    """With a resize, in which Pillow would blend a transparent channel into the others."""
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)
    data = write_channels(mode)
    shutil.copytree(data, "rgb")
    for path in Path("rgb").rglob("*.png"):
        Image.open(path).convert("RGB").save(path)
    torch.save(tiny_model("", 2).state_dict(), "start.pth")

    def loss(channels, **where):
        colours = f"--mean {'0.5 ' * channels} --std {'0.2 ' * channels}"
        run = train(f"run{channels}", "--weights start.pth --lr 0 --resize 50", colours, **where)
        return [float(row["loss"]) for row in predictions(run)]

    with edited_copy("imagenet_elastic", EDITS[edit]) as load:
        edited = loss(len(mode), main=load(), data=data)
    assert edited == pytest.approx(loss(3, data="rgb"), abs=2e-6) and len(set(edited)) > 4


def test_an_image_without_a_fourth_channel_stops_the_run(tiny, train, capsys):
    data = write_channels("RGBA")
    Image.new("RGB", (32, 32)).save("data/train/0/plain.png")
    with edited_copy("imagenet_elastic", EDITS["Four input channels"]) as load:
        assert "plain.png: its mode is RGB" in refusal(capsys, train, "run", main=load(), data=data)

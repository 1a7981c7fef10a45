import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import vision_recipes
from vision_recipes.cli import main

from support import refusal, words
from support.shipping import CLASSES, ship


class Colours(nn.Module):
    """Answers with an image's strongest channel, through a wide layer of the given kind."""

    def __init__(self, kind, outlier=0):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(3, 256, 1)
        self.wide = nn.Conv2d(256, 256, 1) if kind == "convolutional" else nn.Linear(256, 256)
        self.head = nn.Linear(256, 3)
        for layer in (self.first, self.wide, self.head):
            weight = layer.weight.data.flatten(1)
            weight.mul_(0.01).fill_diagonal_(1)
        self.first.bias.data[-1] = outlier  # beside a huge value, 8 bits lose the colours

    def forward(self, images):
        features = self.first(images).relu()
        if isinstance(self.wide, nn.Linear):
            return self.head(self.wide(features.flatten(2).mT).relu().mean(1))
        return self.head(self.wide(features).relu().mean((2, 3)))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    place, draws = tmp_path_factory.mktemp("exports"), np.random.default_rng(0)
    for label, name in enumerate(CLASSES):
        (place / "data" / name).mkdir(parents=True)
        for number in range(20):
            pixels = draws.integers(96, size=(20, 20, 3)) + 159 * np.eye(3)[label]
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"data/{name}/{number}.png")
    fragile = Colours("convolutional", outlier=1e5)
    fragile.wide.weight.data[:, -1] = 0
    models = {kind: Colours(kind) for kind in ("convolutional", "linear")} | {"fragile": fragile}
    for name, model in models.items():
        ship("export", "checkpoint", place / f"{name}.onnx", model=model)
    return place


@pytest.fixture
def here(exports):
    shutil.copytree(exports, ".", dirs_exist_ok=True)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("kind", ["convolutional", "linear"])
def test_an_int8_model_is_smaller_and_answers_alike(kind, here, capfd):
    before = files()
    main(words(f"quantize {kind}.onnx data out/int8.onnx"))
    printed = capfd.readouterr()
    assert printed.err == "" and files() == before
    assert re.findall(r"^(\w+) .* ([\d.]+)%$", printed.out, re.M) == [
        ("original", "100.00"),
        ("int8", "100.00"),
    ]
    assert "100.0% of 12 validation images" in printed.out
    assert 2.5 * Path("out/int8.onnx").stat().st_size < len(before[f"{kind}.onnx"])
    weights = onnx.load("out/int8.onnx").graph.initializer
    assert max(weights, key=lambda each: np.prod(each.dims)).data_type == onnx.TensorProto.INT8

    paths = sorted(Path("data").glob("*/*"))
    model = vision_recipes.load("out/int8.onnx")
    original = vision_recipes.load(f"{kind}.onnx").predict(paths)
    for ours, alone, theirs in zip(model.predict(paths), model.predict(paths, None, 1), original):
        assert ours.classes[0] == theirs.classes[0]
        assert ours.probabilities == pytest.approx(theirs.probabilities, abs=0.02)
        assert ours.probabilities == pytest.approx(alone.probabilities, abs=1e-5)


def test_a_copy_of_a_training_image_is_not_scored(here, capsys):
    shutil.copytree("data", "split/train")
    shutil.copytree("data/ant", "split/val/Ant")
    assert "is a copy" in refusal(capsys, main, words("quantize linear.onnx split int8.onnx"))
    Path("split/train/ant/0.png").rename("split/val/Ant/0.png")
    main(words("quantize linear.onnx split int8.onnx"))
    printed = capsys.readouterr().out
    assert "19 validation images are in the training set" in printed
    assert "of 1 validation images" in printed and printed.count("100.00%") == 2


def test_a_model_that_loses_accuracy_is_written_only_when_asked_for(here, capsys):
    before, command = files(), words("quantize fragile.onnx data int8.onnx")
    assert "loses 66.67 points" in refusal(capsys, main, command)
    assert files() == before
    main([*command, "--max-drop", "70"])
    assert files().keys() - before.keys() == {"int8.onnx", "int8.json"}
    main(words("quantize linear.onnx data int8.onnx"))  # it may replace its own
    assert "already quantized" in refusal(capsys, main, words("quantize int8.onnx data x.onnx"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data linear.onnx", "linear.onnx exists"),
        ("data fragile.onnx", "fragile.onnx exists"),
        ("data config.onnx", "config.json exists"),
        ("data result.onnx", "a run's results"),
        ("data int8.pt", "ends in .onnx"),
        ("absent int8.onnx", "no data folder"),
        ("other int8.onnx", "the model lacks: dog"),
        ("damaged int8.onnx", "--skip-bad-images"),
        ("data int8.onnx --val-fraction 0", "no validation image"),
        ("data int8.onnx --val-fraction -1", "at least 0"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_replaced(arguments, cause, here, capsys):
    Path("config.json").write_text("{}")
    shutil.copytree("data", "other")
    Path("other/cat").rename("other/dog")
    shutil.copytree("data", "damaged")
    Path("damaged/ant/0.png").write_text("no image")
    before = files()
    assert cause in refusal(capsys, main, words("quantize linear.onnx", arguments))
    assert files() == before

import json
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper
from PIL import Image
from torch import nn

import vision_recipes
from vision_recipes.cli import main
from vision_recipes.output import BLANK_CHECKSUM, with_checksum
from vision_recipes.ship.exports import import_onnxruntime, read_export
from vision_recipes.ship.quantize import graphs, samples
from vision_recipes.ship.quantize.rounding import round_weights

from support import refusal, words
from support.shipping import CLASSES, ship

WIDTH, DEPTH = 96, 6
PREPROCESSING = {"format_version": 1, "image_size": 4, "resize": None, "interpolation": "bilinear"}
DESCRIPTION = json.dumps(PREPROCESSING | {"classes": CLASSES})


class Colours(nn.Module):
    """Answers with an image's strongest channel, through a linear layer as in a transformer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(3, 256, 1)
        self.wide, self.head = nn.Linear(256, 256), nn.Linear(256, 3)
        for layer in (self.first, self.wide, self.head):
            layer.weight.data.flatten(1).mul_(0.01).fill_diagonal_(1)

    def forward(self, images):
        return self.head(self.wide(self.first(images).relu().flatten(2).mT).relu().mean(1))


def convolutions(huge_outputs=(), huge_weights=False):
    """The same with convolutions, written in ONNX, which is much quicker than an export.

    Beside a huge value in the last channel, which nothing reads, 8 bits lose the colours.
    """
    draws, arrays, lines = np.random.default_rng(0), {"full": np.array(255)}, []
    for n in range(DEPTH):
        weights = np.eye(WIDTH, WIDTH if n else 3)
        weights += draws.normal(0, 0.001, weights.shape)
        if n:
            weights[:, -1] = 1e4 if huge_weights else 0
        arrays[f"w{n}"], arrays[f"b{n}"] = weights[:, :, None, None], np.zeros(WIDTH)
        arrays[f"b{n}"][-1] = 1e5 if n in huge_outputs else -1
        lines += [f"y{n} = Conv(x{n}, w{n}, b{n})", f"x{n + 1} = Relu(y{n})"]
    arrays["head"] = np.eye(WIDTH, 3)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17]>
        colours (uint8[N, 4, 4, 3] pixels) => (float[N, 3] logits, float[N, 3] probabilities) {{
            levels = Cast<to=1>(pixels)
            scaled = Div(levels, full)
            x0 = Transpose<perm=[0, 3, 1, 2]>(scaled)
            {" ".join(lines)}
            features = ReduceMean<axes=[2, 3], keepdims=0>(x{DEPTH})
            logits = Gemm(features, head)
            probabilities = Softmax(logits)
        }}""")
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    for name, array in arrays.items():
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    return model


def write_export(path, model, training_sets=((72, 0.2),), description=DESCRIPTION):
    metadata = {"description": description, "training_sets": json.dumps(training_sets)}
    onnx.helper.set_model_props(model, metadata | {"checksum": BLANK_CHECKSUM})
    Path(path).write_bytes(with_checksum(model.SerializeToString()))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    place, draws = tmp_path_factory.mktemp("exports"), np.random.default_rng(0)
    for label, name in enumerate(CLASSES):
        (place / "data" / name).mkdir(parents=True)
        for number in range(30):
            pixels = draws.integers(96, size=(20, 20, 3)) + 159 * np.eye(3)[label]
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"data/{name}/{number}.png")
    write_export(place / "sturdy.onnx", convolutions())
    write_export(place / "sensitive.onnx", convolutions(huge_outputs=[0]))
    write_export(place / "fragile.onnx", convolutions(huge_outputs=range(DEPTH)))
    write_export(place / "hopeless.onnx", convolutions(huge_weights=True))
    return place


@pytest.fixture(autouse=True)
def here(exports, in_an_empty_folder):
    shutil.copytree(exports, ".", dirs_exist_ok=True)


@pytest.fixture
def quantize(capfd):
    def quantize(*arguments):
        capfd.readouterr()
        main(words("quantize", *arguments))
        printed = capfd.readouterr()
        assert printed.err == ""
        return printed.out

    return quantize


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def move_to_val(count):
    """Turn data/ into train/ and val/, with that many validation images of each class."""
    shutil.move("data", "split/train")
    for name in CLASSES:
        Path("split/val", name.title()).mkdir(parents=True)
        for number in range(count):
            Path(f"split/train/{name}/{number}.png").rename(
                f"split/val/{name.title()}/{number}.png"
            )


def assert_smaller_and_alike(original, quantized):
    onnx.checker.check_model(quantized, full_check=True)
    assert 2.5 * Path(quantized).stat().st_size < Path(original).stat().st_size
    paths, model = sorted(Path("data").glob("*/*")), vision_recipes.load(quantized)
    expected = vision_recipes.load(original).predict(paths)
    for ours, alone, theirs in zip(model.predict(paths), model.predict(paths, None, 1), expected):
        assert ours.classes[0] == theirs.classes[0]
        assert ours.probabilities == pytest.approx(theirs.probabilities, abs=0.02)
        assert ours.probabilities == pytest.approx(alone.probabilities, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "tried", "said"),
    [
        ("sturdy", ["full int8"], "6 of 7 layers"),
        ("sensitive", ["full int8", "mixed"], "4 of 7 layers"),
        ("fragile", ["full int8", "weights only"], "size and no speed"),
    ],
)
def test_the_first_acceptable_method_is_written(name, tried, said, quantize):
    before = files()
    printed = quantize(f"{name}.onnx data out/int8.onnx")
    assert files() == before
    rows = re.findall(r"^(\w[\w ]+?)  .* (\S+)% +(\S+)% +(\S+)%", printed, re.M)
    assert [row[0] for row in rows] == ["original", *tried]
    assert rows[-1][1:] == ("100.00", "100.00", "100.0")
    assert re.search(f"chose {tried[-1]}: .*{said}", printed)
    assert_smaller_and_alike(f"{name}.onnx", "out/int8.onnx")
    written = read_export(Path("out/int8.onnx"))
    assert written.description == Path("out/int8.json").read_text() == DESCRIPTION
    assert written.training_sets == [(72, 0.2)]


def test_a_real_export_with_linear_layers(quantize):
    ship("export", "checkpoint", "linear.onnx", model=Colours())
    assert "chose full int8: 1 of 3 layers" in quantize("linear.onnx data int8.onnx")
    assert_smaller_and_alike("linear.onnx", "int8.onnx")
    assert Path("int8.json").read_bytes() == Path("linear.json").read_bytes()


def test_an_older_export_gains_its_description_and_a_checksum(quantize):
    onnx.save(convolutions(), "old.onnx")
    Path("old.json").write_text(DESCRIPTION)
    assert "by 0 validation images" in quantize("old.onnx data int8.onnx")
    assert "by 45 validation images" in quantize("old.onnx data int8.onnx --val-fraction 0.5")
    Path("int8.json").unlink()
    assert vision_recipes.load("int8.onnx").classes == CLASSES
    content = bytearray(Path("int8.onnx").read_bytes())
    content[content.index(b"bilinear")] ^= 1
    Path("int8.onnx").write_bytes(content)
    with pytest.raises(ValueError, match="damaged, or has been changed"):
        vision_recipes.load("int8.onnx")


@pytest.mark.parametrize(
    ("training_sets", "validating"),
    [([(72, 0.2)], 18), ([(81, 0.1)], 9), ([(90, 0)], 0), ([(50, 0.2)], 0), ([(500, 0.2)], 0)],
)
def test_only_what_the_run_held_out_counts_as_validation(training_sets, validating, quantize):
    write_export("model.onnx", convolutions(), training_sets)
    assert f"by {validating} validation images" in quantize("model.onnx data int8.onnx")


def test_a_copy_of_a_training_image_is_not_scored(quantize):
    move_to_val(2)
    shutil.copytree("split/train/ant", "split/val/Ant", dirs_exist_ok=True)
    printed = quantize("sturdy.onnx split int8.onnx")
    assert "28 validation images are training images too" in printed
    assert "by 6 validation images" in printed


def test_one_lucky_validation_image_does_not_pass_a_ruined_model(quantize):
    move_to_val(1)
    shutil.rmtree("split/val/Bee")
    shutil.rmtree("split/val/Cat")
    printed = quantize("fragile.onnx split int8.onnx")
    assert re.search(r"full int8 .* 100.00% +100.00% ", printed)  # it always answers "ant"
    assert "chose weights only" in printed


def test_when_every_method_fails_the_advice_works(quantize, capfd):
    before, command = files(), "hopeless.onnx data int8.onnx"
    message = refusal(capfd, main, words("quantize", command))
    assert "no method is accurate enough" in message and files() == before
    quantize(command, re.search(r"--max-drop \d+\.?\d", message)[0])
    assert files().keys() - before.keys() == {"int8.onnx", "int8.json"}


def test_no_temporary_folder_is_needed(quantize):
    with mock.patch.object(tempfile, "tempdir", "absent"):
        assert "chose mixed" in quantize("sensitive.onnx data int8.onnx")


def test_a_sample_too_large_to_keep_gives_the_same_file(quantize, monkeypatch, capfd):
    move_to_val(3)
    Path("split/val/Ant/0.png").write_text("no image")
    main(words("quantize sturdy.onnx split kept.onnx --skip-bad-images"))
    monkeypatch.setattr(samples, "MAX_KEPT_BYTES", 0)
    main(words("quantize sturdy.onnx split decoded.onnx --skip-bad-images"))
    assert capfd.readouterr().err.count("skipped") == 2  # once in each run
    assert Path("kept.onnx").read_bytes() == Path("decoded.onnx").read_bytes()


@pytest.mark.parametrize("axis", [0, -1])
def test_a_linear_layer_is_rounded_as_by_pytorch(axis):
    weights = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    scales = weights.abs().amax(axis + 1) / 127
    zeros = torch.zeros(len(scales), dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(weights, scales, zeros, axis % 2, -127, 127)
    integers, scale = round_weights(weights.numpy(), axis, 127)
    np.testing.assert_allclose(integers * scale, expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(8, 5, 3, 3), (8, 1, 7, 7), (8, 40, 1, 1)])
def test_a_kernel_keeps_its_sum(shape):
    weights = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    weights[0] = 0  # a dead channel
    integers, scale = round_weights(weights, 0, 127)
    errors = integers - weights / scale
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3) if shape[2] > 1 else 1)).max() < 0.501


def test_onnxruntime_keeps_that_rounding(quantize):
    model = convolutions()
    quantize("sturdy.onnx data int8.onnx")
    before, after = (
        {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        for graph in (model.graph, onnx.load("int8.onnx").graph)
    )
    integers, _ = round_weights(before["w1"], 0, graphs.REDUCED_RANGE)
    assert (integers != (before["w1"] * graphs.REDUCED_RANGE).round()).any()
    np.testing.assert_array_equal(after["w1_quantized"], integers)


def test_a_float_layer_between_int8_layers_stays_in_float():
    model = graphs.parse(convolutions().SerializeToString())
    layers = ["to_y0", "to_y1", "to_y3", "to_y5"]
    ranges = graphs.measure_ranges(model, layers, [np.full((1, 4, 4, 3), 255, np.uint8)])
    mixed = graphs.with_int8_layers(model, layers, ranges)
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "as_run.onnx"
    onnxruntime.InferenceSession(mixed.SerializeToString(), options)
    operations = [node.op_type for node in onnx.load("as_run.onnx").graph.node]
    assert operations.count("QLinearConv") == len(layers)


def test_it_replaces_only_its_own_unedited_output(quantize, capfd):
    quantize("sturdy.onnx data int8.onnx")
    write_export("other.onnx", convolutions(), description=DESCRIPTION + "\n")
    quantize("other.onnx data int8.onnx")
    assert Path("int8.json").read_text() == DESCRIPTION + "\n"
    assert "already quantized" in refusal(capfd, main, words("quantize int8.onnx data x.onnx"))

    command = words("quantize sturdy.onnx data int8.onnx")
    Path("int8.json").write_text(DESCRIPTION.replace("ant", "wasp"))
    assert "int8.json exists" in refusal(capfd, main, command)
    Path("int8.json").unlink()
    edited = onnx.load("int8.onnx")
    edited.doc_string = "my notes"
    onnx.save(edited, "int8.onnx")
    assert "int8.onnx exists" in refusal(capfd, main, command)
    assert onnx.load("int8.onnx") == edited


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data sturdy.onnx", "sturdy.onnx exists"),
        ("data fragile.onnx", "fragile.onnx exists"),
        ("data notes.onnx", "notes.onnx exists"),
        ("data config.onnx", "config.json exists"),
        ("data result.onnx", "a run's results"),
        ("data int8.pt", "ends in .onnx"),
        ("absent int8.onnx", "no data folder"),
        ("other int8.onnx", "the model lacks: dog"),
        ("damaged int8.onnx", "--skip-bad-images"),
        ("few int8.onnx", "too few images"),
        ("data int8.onnx --val-fraction -1", "at least 0"),
        ("data int8.onnx --max-drop nan", "at least 0"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_replaced(arguments, cause, capsys):
    Path("config.json").write_text("{}")
    Path("notes.onnx").write_text("no model")
    shutil.copytree("data/cat", "other/dog")
    shutil.copytree("data", "few", ignore=shutil.ignore_patterns("??.png"))
    shutil.copytree("data", "damaged")
    Path("damaged/ant/0.png").write_text("no image")
    before = files()
    assert cause in refusal(capsys, main, words("quantize sturdy.onnx", arguments))
    assert files() == before

import ast
import errno
import json
import os
import random
import shutil
import signal
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import VisionTransformer
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.transforms import v2
from torchvision.transforms.functional import normalize

import vision_recipes
from vision_recipes import images
from vision_recipes.ship.exports import View, import_onnxruntime

from support import ROOT, assert_identical, load_script, refusal
from support.shipping import (
    ARGS,
    CLASSES,
    DESCRIBED_EXPORT,
    EXPORT,
    PREPROCESSING,
    manual_snippet,
    run_snippet,
    ship,
    small_model,
    stored_model,
    torchvision_logits,
    write_noise,
)


def export(output, model=None, classes=CLASSES, checkpoint="checkpoint.pt"):
    ship("export", checkpoint, output, model=model, classes=classes)


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def earlier_export():
    shutil.copytree(EXPORT, ".", dirs_exist_ok=True)


def resnet():
    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=5).to(memory_format=torch.channels_last)


def vit():
    model = VisionTransformer(16, 8, num_layers=1, num_heads=2, hidden_dim=16, mlp_dim=16)
    model.heads = nn.Linear(16, 5)  # torchvision's starts at zero
    return model


@pytest.mark.parametrize("network", [resnet, vit])
def test_onnx_gives_pytorch_s_answers_at_any_batch_size(network, capfd):
    torch.manual_seed(0)
    model = network()
    export("out/v1.2.onnx", model)
    printed = capfd.readouterr()
    assert (len(printed.out.splitlines()), printed.err) == (1, "")
    assert sorted(files()) == ["out/v1.2.json", "out/v1.2.onnx"]
    content = Path("out/v1.2.onnx").read_bytes()
    onnx.checker.check_model(content)
    assert os.fsencode(ROOT) not in content

    session = import_onnxruntime().InferenceSession(content)
    ends = [*session.get_inputs(), *session.get_outputs()]
    assert [(end.name, end.type, end.shape) for end in ends] == [
        ("pixels", "tensor(uint8)", ["batch", 16, 16, 3]),
        ("logits", "tensor(float)", ["batch", 3]),
        ("probabilities", "tensor(float)", ["batch", 3]),
    ]
    paths = [write_noise(f"{seed}.png", 16, 16, seed) for seed in range(5)]
    pixels = np.stack([images.load_image(path) for path in paths])
    expected = torchvision_logits(model, paths, PREPROCESSING._replace(resize=16))[:, :3]
    for count in (1, 5):
        logits, probabilities = session.run(None, {"pixels": pixels[:count]})
        np.testing.assert_allclose(logits, expected[:count], atol=1e-5)
        np.testing.assert_allclose(probabilities, expected[:count].softmax(1), atol=1e-5)


def test_safetensors_holds_every_weight_beside_the_same_json():
    model = small_model().to(memory_format=torch.channels_last)
    model[4].twin = model[0].weight  # one tensor under two names
    export("model.safetensors", model)
    assert_identical(load_file("model.safetensors"), dict(model.state_dict()))
    assert Path("model.json").read_bytes() == (EXPORT / "model.json").read_bytes()


def test_version_1_is_what_is_written_and_the_snippet_reads_it(earlier_export):
    assert json.loads(Path("model.json").read_text()) == {
        "format_version": 1,
        "classes": ["ant", "bee", "cat"],
        "image_size": 16,
        "resize": 19,
        "interpolation": "bicubic",
        "mean": [0.5, 0.4, 0.3],
        "std": [0.2, 0.3, 0.4],
    }
    image = write_noise("image.png")
    expected = torchvision_logits(stored_model(), [image]).softmax(1)[0]
    np.testing.assert_allclose(run_snippet(image)["probabilities"], expected, atol=1e-5)
    for name in ("model.safetensors", "model.onnx"):  # each is known as an export, and replaced
        export(name)
        assert Path("model.json").read_text() == (EXPORT / "model.json").read_text()


def validation_pixels(image, **view):
    args = Namespace(**vars(ARGS) | view)
    return load_script("imagenet_elastic/train.py").validation_transform(args)(image)


def test_the_manual_s_snippet_has_the_validation_s_pixels_and_answers(earlier_export, capsys):
    description, model = json.loads(Path("model.json").read_text()), stored_model().eval()
    kinds = [("RGB", "jpg"), ("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png")]
    draws = random.Random(0)
    for seed in range(120):
        mode, suffix = draws.choice(kinds)
        width, height = draws.randint(5, 90), draws.randint(5, 90)
        image = write_noise(f"image.{suffix}", width, height, seed, mode, orientation=1 + seed % 8)
        view = {
            "resize": draws.choice([None, 16, 17, 18, 19, 23]),
            "interpolation": draws.choice(["bilinear", "bicubic", "nearest", "lanczos"]),
        }
        Path("model.json").write_text(json.dumps({**description, **view}))
        crop = validation_pixels(images.load_image(image), **view)
        normalised = normalize(crop / 255, description["mean"], description["std"])
        expected = model(normalised[None]).softmax(1)[0].detach()

        variables = run_snippet(image)
        np.testing.assert_array_equal(variables["pixels"][0], crop.permute(1, 2, 0))
        np.testing.assert_allclose(variables["probabilities"], expected, atol=1e-5)
        assert capsys.readouterr().out.split()[0] == CLASSES[expected.argmax()]


def test_without_torch_an_image_gets_the_validation_s_pixels():
    """Also a long strip, and a resize below the crop, which is padded."""
    draws, noise = random.Random(0), np.random.default_rng(0)
    for _ in range(300):
        shape = [draws.randint(1, 40), draws.randint(1, draws.choice([40, 400]))]
        draws.shuffle(shape)
        image = Image.fromarray(noise.integers(256, size=(*shape, 3), dtype=np.uint8))
        view = View(
            image_size=draws.choice([15, 16]),
            resize=draws.choice([None, 13, 14, 16, 17, 18, 19, 23]),
            interpolation=draws.choice(["bilinear", "bicubic", "nearest-exact", "lanczos"]),
        )
        expected = validation_pixels(image, **view._asdict()).permute(1, 2, 0)
        np.testing.assert_array_equal(view.pixels(image), expected)


def test_an_onnx_file_stands_alone_and_damage_is_noticed():
    path, photo = Path(shutil.copy(DESCRIBED_EXPORT, ".")), write_noise("photo.png")
    expected = torchvision_logits(stored_model(), [photo]).softmax(1)[0].sort(descending=True)
    description = json.loads((EXPORT / "model.json").read_text())
    Path("model.json").write_text(
        json.dumps(description | {"classes": ["x", "y", "z"], "resize": 40})
    )
    (prediction,) = vision_recipes.load(path).predict(photo)
    assert prediction.classes == [CLASSES[label] for label in expected.indices]
    np.testing.assert_allclose(prediction.probabilities, expected.values, atol=1e-5)

    content, draws = path.read_bytes(), random.Random(0)
    for place in [*draws.sample(range(len(content)), 60), *range(-500, 0, 7)]:
        damaged = bytearray(content)
        damaged[place] ^= 1 << draws.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model\.onnx"):
            vision_recipes.load(path)


def test_an_edited_export_is_not_replaced(capsys):
    shutil.copy(DESCRIBED_EXPORT, ".")
    Path("model.json").write_text((EXPORT / "model.json").read_text().replace("ant", "Ant"))
    assert "not an unedited export" in refusal(capsys, export, "model.onnx")
    Path("model.json").unlink()
    Path("model.onnx").write_bytes(DESCRIBED_EXPORT.read_bytes().replace(b'"ant"', b'"Ant"'))
    assert "not an unedited export" in refusal(capsys, export, "model.onnx")
    quantized = onnx.load(EXPORT / "model.onnx")
    quantized.producer_name = "onnx.quantize"
    onnx.save(quantized, "int8.onnx")
    shutil.copy(EXPORT / "model.json", "int8.json")
    assert "not an unedited export" in refusal(capsys, export, "int8.onnx")
    shutil.copy(DESCRIBED_EXPORT, ".")
    export("model.onnx")
    metadata = {each.key: each.value for each in onnx.load("model.onnx").metadata_props}
    assert metadata["description"] == Path("model.json").read_text()


@pytest.mark.parametrize(
    "more", [v2.Grayscale(3), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32)]
)
def test_a_transform_that_the_json_file_cannot_state_is_refused(more, monkeypatch, capsys):
    train = load_script("imagenet_elastic/train.py")
    own = v2.Compose([train.validation_transform(ARGS), more])
    monkeypatch.setattr(train, "validation_transform", lambda args: own)
    assert "validation_transform does more" in refusal(capsys, export, "model.onnx")
    assert files() == {}


def test_the_manual_s_snippet_imports_only_what_it_says():
    nodes = list(ast.walk(ast.parse(manual_snippet())))
    imported = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"onnxruntime", "PIL", "numpy"}


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("model.pt", "ends in .onnx or .safetensors"),
        (".", "ends in .onnx or .safetensors"),
        ("folder.onnx", "must be a file"),
        ("link.onnx", "link.onnx exists"),
        ("other.onnx", "other.onnx exists"),
        ("beside.onnx", "beside.onnx exists"),
        ("empty.onnx", "empty.onnx exists"),
        ("result.onnx", "a run's results"),
        ("config.onnx", "config.json exists"),
        ("backbone.safetensors", "backbone.safetensors exists"),
        ("config.json/model.safetensors", "config.json"),
    ],
)
def test_nothing_but_an_export_is_replaced(output, cause, capsys):
    torch.save({"weight": torch.ones(1)}, "checkpoint.pt")
    os.link("checkpoint.pt", "link.onnx")
    Path("empty.onnx").touch()
    other = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> other (float[3] x) => (float[3] y) { y = Relu(x) }'
    )
    for name in ("other.onnx", "beside.onnx"):
        onnx.save(other, name)
    shutil.copy(EXPORT / "model.json", "beside.json")
    save_file({"weight": torch.ones(1)}, "backbone.safetensors", {"format": "pt"})
    Path("config.json").write_text('{"format_version": 1, "classes": []}')
    Path("folder.onnx").mkdir()
    before = files()
    assert cause in refusal(capsys, export, output)
    assert files() == before


def test_a_shared_json_file_stays_true_of_both_models(earlier_export, capsys):
    export("model.safetensors")
    assert "model.onnx" in refusal(capsys, export, "model.safetensors", classes=CLASSES[::-1])
    Path("model.onnx").unlink()
    export("model.safetensors", classes=CLASSES[::-1])
    assert json.loads(Path("model.json").read_text())["classes"] == CLASSES[::-1]


class Branches(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) if images.sum() > 0 else images.amax((2, 3))


class DiffersWhenExported(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) + (0.01 if torch.onnx.is_in_onnx_export() else 0)


class FixesTheBatchSize(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) + torch.tensor([[0.0]] * len(images))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Branches(), "cannot be written as ONNX"),
        (DiffersWhenExported(), "differ from PyTorch's"),
        (FixesTheBatchSize(), "cannot be written as ONNX"),
        (nn.Sequential(small_model(), nn.Threshold(1e9, torch.nan)), "not finite"),
    ],
)
def test_a_failed_export_leaves_the_earlier_one(model, cause, earlier_export, capsys):
    Path("model.safetensors").unlink()
    before = files()
    assert cause in refusal(capsys, export, "model.onnx", model, classes=CLASSES[::-1])
    assert files() == before


@pytest.mark.parametrize("whole_files", [0, 1])
def test_a_full_disk_leaves_the_earlier_export(whole_files, monkeypatch, capsys):
    export("model.safetensors")
    before, synced = files(), []

    def fsync(descriptor):
        if len(synced) == whole_files:
            raise OSError(errno.ENOSPC, "No space left on device")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space" in refusal(capsys, export, "model.safetensors", small_model(2), CLASSES[:2])
    assert files() == before


def test_ctrl_c_leaves_the_earlier_export_and_no_hidden_file(earlier_export, monkeypatch):
    Path("model.onnx").unlink()
    before = files()
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        export("model.safetensors", small_model(2), CLASSES[:2])
    assert files() == before


def test_a_missing_library_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx onnxscript onnxruntime" in refusal(capsys, export, "model.onnx")
    export("model.safetensors")
    assert sorted(files()) == ["model.json", "model.safetensors"]

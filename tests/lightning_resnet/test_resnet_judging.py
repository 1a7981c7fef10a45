"""The held-out split, the predictions, and the preprocessing that travels with the weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from cifar_files import load_cifar
from resnet_module import Classifier
from support import load_script, result, words
from support.resnet import MACHINE, predictions, script

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def evaluate(checkpoint, *flags):
    record = script.main(words(MACHINE, "--evaluate", Path(checkpoint), *flags))
    return predictions(Path(record["run_folder"]))


def predict(capsys, *flags):
    capsys.readouterr()
    load_script("lightning_resnet/predict.py").main(words(*flags, "--device cpu --workers 0"))
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@torch.no_grad()
def torchvisions_confidences(checkpoint, paths, resize, size, statistics):
    module = Classifier.load_from_checkpoint(checkpoint, map_location="cpu").eval()
    steps = [transforms.Resize(resize), transforms.CenterCrop(size), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(**statistics)])
    images = torch.stack([transform(Image.open(path)) for path in paths])
    return pytest.approx(module(images).softmax(1).amax(1).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("stored", "flags", "resize", "size"),
    [
        (None, "", 27, 24),  # version 1
        ({"resize": 30, "mean": (0.5, 0.5, 0.5), "std": (0.1, 0.2, 0.3)}, "", 30, 24),
        ({}, "--image-size 28", 32, 28),
        ({}, "--val-resize-size 36", 36, 24),
    ],
)
def test_evaluating_and_predicting_use_the_stored_preprocessing(
    stored, flags, resize, size, stopped_run, folder, capsys
):
    checkpoint = torch.load(stopped_run / "last.ckpt", weights_only=True)
    if stored is None:
        del checkpoint["preprocessing"]
    else:
        checkpoint["preprocessing"].update(stored)
    torch.save(checkpoint, "edited.ckpt")
    statistics = {name: (stored or {}).get(name, usual) for name, usual in IMAGENET.items()}

    rows = evaluate("edited.ckpt", flags, "--batch-size 4 --imagenet-data-path", folder)
    paths = [Path(row["path"]) for row in rows]
    assert paths == sorted(folder.glob("val/*/*"))
    assert [row["label"] for row in rows] == [path.parent.name for path in paths]
    expected = torchvisions_confidences("edited.ckpt", paths, resize, size, statistics)
    assert [float(row["confidence"]) for row in rows] == expected
    if not flags:
        labelled = predict(capsys, "edited.ckpt", *paths)
        assert [each["probabilities"][0] for each in labelled] == expected


def test_a_model_of_cifar_sees_the_whole_image(train, cifar, capsys):
    run = train("run", "--data cifar10 --image-size 32 --max-steps 2 --data-dir", cifar)
    (test,) = load_cifar(cifar, "test")
    paths = [Path(f"{index}.png") for index in range(3)]
    for path, pixels in zip(paths, test.images):
        transforms.functional.to_pil_image(pixels).save(path)
    scored = [float(row["confidence"]) for row in predictions(run)[:3]]
    labelled = predict(capsys, run / "last.ckpt", *paths)
    assert [each["probabilities"][0] for each in labelled] == pytest.approx(scored, abs=1e-5)

    pytest.importorskip("safetensors")
    load_script("lightning_resnet/export.py").main(["run/last.ckpt", "model.safetensors"])
    described = json.loads(Path("model.json").read_text())
    assert (described["image_size"], described["resize"]) == (32, 32)
    assert described["classes"] == test.classes


@pytest.mark.slow
def test_the_onnx_model_gives_the_validations_confidences(stopped_run):
    onnxruntime = pytest.importorskip("onnxruntime")
    load_script("lightning_resnet/export.py").main(words(stopped_run / "last.ckpt", "model.onnx"))
    described, rows = json.loads(Path("model.json").read_text()), predictions(stopped_run)
    resize, crop = transforms.Resize(described["resize"]), transforms.CenterCrop(24)
    pixels = np.stack([crop(resize(Image.open(row["path"]))) for row in rows])
    session = onnxruntime.InferenceSession("model.onnx")
    (probabilities,) = session.run(["probabilities"], {"pixels": pixels})
    expected = [float(row["confidence"]) for row in rows]
    assert probabilities.max(1).tolist() == pytest.approx(expected, abs=1e-5)


def test_class_folders_with_no_split_keep_their_held_out_part(train, folder, capsys):
    shutil.copytree(folder / "train", "data")
    run = train("run", "--imagenet-data-path data --val-fraction 0.5 --max-steps 1")
    assert "12 training and 12 validation images" in capsys.readouterr().out
    assert evaluate("run/last.ckpt", "--batch-size 6 --imagenet-data-path data") == predictions(run)
    train("run", "--imagenet-data-path data --resume")
    final = result(run)
    assert final["val_count"] == 12
    assert final["balanced_top1"] == pytest.approx(sum(final["per_class_top1"].values()) / 6)

    evaluate("run/last.ckpt", "--imagenet-data-path data --val-fraction 0.75")
    assert "may have trained on these" in capsys.readouterr().out
    train("all", "--imagenet-data-path data --validation-mode none --max-steps 1")
    assert "24 training and 0 validation images" in capsys.readouterr().out

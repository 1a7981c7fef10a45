"""The held-out split, the predictions, and the preprocessing that travels with the weights."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import transforms

from support import STORED, assert_identical, load_script, refusal, result, weights, words
from support.resnet import BASE, MACHINE, Classifier, data, predictions, resnet_module, script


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


def test_a_model_of_cifar_sees_the_whole_image(train, cifar, capsys):
    run = train("run", "--data cifar10 --image-size 32 --max-steps 2 --data-dir", cifar)
    test = load_script("lightning_resnet/builtin_data.py").Cifar(cifar, False, None)
    paths = [Path(f"{index}.png") for index in range(3)]
    for path, pixels in zip(paths, test.pixels):
        Image.fromarray(pixels).save(path)
    scored = [float(row["confidence"]) for row in predictions(run)[:3]]
    labelled = predict(capsys, run / "last.ckpt", *paths)
    assert [each["probabilities"][0] for each in labelled] == pytest.approx(scored, abs=1e-5)

    pytest.importorskip("safetensors")
    load_script("lightning_resnet/export.py").main(["run/last.ckpt", "model.safetensors"])
    described = json.loads(Path("model.json").read_text())
    assert (described["image_size"], described["resize"]) == (32, 32)
    assert described["classes"] == test.classes


def test_class_folders_with_no_split_keep_their_held_out_part(train, folder, capsys):
    shutil.copytree(folder / "train", "data")
    run = train("run", "--imagenet-data-path data --val-fraction 0.5 --max-steps 1")
    assert "12 training and 12 validation images" in capsys.readouterr().out
    assert evaluate("run/last.ckpt", "--batch-size 6 --imagenet-data-path data") == predictions(run)
    train("run", "--imagenet-data-path data --resume")
    final = result(run)
    assert final["val_count"] == 12
    assert final["balanced_top1"] == pytest.approx(sum(final["per_class_top1"].values()) / 6)

    wider = evaluate("run/last.ckpt", "--imagenet-data-path data --val-fraction 0.75")
    assert [row["path"] for row in wider] == [row["path"] for row in predictions(run)]
    train("all", "--imagenet-data-path data --validation-mode none --max-steps 1")
    assert "24 training and 0 validation images" in capsys.readouterr().out


@pytest.fixture(scope="module")
def own_view(folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("own_view")
    view = "--max-steps 1 --resize 30 --mean 0.5 0.5 0.5 --std 0.1 0.2 0.3"
    script.main(words(BASE, view, "--data", folder, "--output", run))
    return run


@pytest.mark.parametrize(
    ("flags", "resize", "size"),
    [("", 30, 24), ("--image-size 28", 35, 28), ("--resize 36", 36, 24)],
)
def test_evaluating_and_predicting_use_the_stored_preprocessing(
    flags, resize, size, own_view, folder, capsys
):
    run = own_view
    statistics = {"mean": (0.5, 0.5, 0.5), "std": (0.1, 0.2, 0.3)}
    rows = evaluate(run / "last.ckpt", flags, "--batch-size 4 --data", folder)
    paths = [Path(row["path"]) for row in rows]
    assert paths == sorted(folder.glob("val/*/*"))
    assert [row["label"] for row in rows] == [path.parent.name for path in paths]
    expected = torchvisions_confidences(run / "last.ckpt", paths, resize, size, statistics)
    assert [float(row["confidence"]) for row in rows] == expected
    labelled = predict(capsys, run / "last.ckpt", flags, *paths)
    assert [each["probabilities"][0] for each in labelled] == expected


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_load_from_checkpoint_opens_every_stored_version(version):
    packed = STORED / version / "lightning_resnet" / "last.ckpt.gz"
    Path("last.ckpt").write_bytes(gzip.decompress(packed.read_bytes()))
    module = Classifier.load_from_checkpoint("last.ckpt", map_location="cpu").eval()
    assert_identical(module.state_dict(), weights("last.ckpt"))
    assert (module.hparams.width, module.hparams.image_size) == (16, 16)
    assert module(torch.zeros(2, 3, 16, 16)).shape == (2, len(module.hparams.classes))


def test_the_test_split_is_scored_when_asked_for(stopped_run, folder):
    shutil.copytree(folder, "data")
    shutil.copytree(folder / "val", "data/test")
    rows = evaluate(stopped_run / "last.ckpt", "--data data --split test")
    assert {Path(row["path"]).parts[-3] for row in rows} == {"test"} and len(rows) == 13


def test_a_trained_image_is_never_scored_under_any_name(stopped_run, folder, train, capsys):
    shutil.copytree(folder / "val", "mixed")
    shutil.copytree(folder, "data")
    for number, path in enumerate(sorted(folder.glob("train/*/*"))[::5]):
        for place in ("mixed", "data/val"):
            shutil.copy(path, Path(place, path.parent.name, f"copy{number}.jpg"))
    for run in (
        train("scored", "--data mixed --evaluate", stopped_run),
        train("trained", "--data data --max-steps 1"),
    ):
        assert (result(run)["val_count"], result(run)["unscored_copies"]) == (13, 5)
        assert result(run)["val_loss"] == pytest.approx(result(stopped_run)["val_loss"], rel=1e-5)
    assert len(evaluate(stopped_run, "--data mixed --score-copies")) == 18
    assert "--score-copies" in refusal(capsys, evaluate, stopped_run, "--data", folder / "train")


def test_without_hashes_a_folder_that_may_have_been_trained_on_is_refused(folder, capsys):
    packed = STORED / "v3" / "lightning_resnet" / "last.ckpt.gz"
    Path("last.ckpt").write_bytes(gzip.decompress(packed.read_bytes()))
    shutil.copytree(folder / "train", "many")
    shutil.copytree(folder / "val", "few")
    assert "--score-copies" in refusal(capsys, evaluate, "last.ckpt", "--data many")
    assert len(evaluate("last.ckpt", "--data few")) == 13


def test_a_model_with_another_stride_is_noticed(stopped_run, folder, monkeypatch, capsys):
    create_model = resnet_module.create_model

    def strided(*arguments):
        model = create_model(*arguments)
        model.conv1.stride = (2, 2)
        return model

    monkeypatch.setattr(resnet_module, "create_model", strided)
    assert "outputs" in refusal(capsys, predict, capsys, stopped_run, folder / "val")
    with pytest.raises(ValueError, match="outputs"):
        Classifier.load_from_checkpoint(stopped_run / "last.ckpt")


@pytest.mark.parametrize("flags", ["", "--image-size 32"])
def test_predict_refuses_a_run_that_bypassed_validation_transform(
    flags, train, monkeypatch, capsys
):
    create_datasets = data.create_datasets

    def squashing(args):
        train_set, val_set, classes = create_datasets(args)
        val_set.transform = transforms.Resize((24, 24))
        return train_set, val_set, classes

    monkeypatch.setattr(data, "create_datasets", squashing)
    rows = predictions(train("run", "--max-steps 1"))
    assert predictions(train("again", "--evaluate run")) == rows
    message = refusal(capsys, predict, capsys, "run/last.ckpt", flags, Path(rows[0]["path"]))
    assert "validation_transform" in message

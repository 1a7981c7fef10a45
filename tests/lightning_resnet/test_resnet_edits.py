"""Each edit of the README's "Make it yours", as printed, in a fresh copy."""

import struct
from pathlib import Path

import pytest
import torch

from support import assert_identical, metrics, refusal, result, weights, words
from support.edits import edited_copy, readme_edits
from support.resnet import BASE, MACHINE, logged, predictions, script

EDITS = readme_edits("lightning_resnet")


def assert_resumes_exactly(main, *data):
    whole = main(words(BASE, *data, "--output whole"))
    main(words(BASE, *data, "--output run --max-steps 3"))
    main(words(MACHINE, *data, "--output run --resume"))
    assert_identical(weights("run/last.ckpt"), weights("whole/last.ckpt"))
    again = main(words(MACHINE, *data, "--evaluate run/last.ckpt"))
    assert again["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-5)
    return whole


def test_every_edit_has_a_test():
    assert list(EDITS) == [f"Own {x}" for x in ("model", "data", "optimizer", "loss", "metric")]


def test_own_model(folder, capsys):
    with edited_copy("lightning_resnet", EDITS["Own model"]) as main_of:
        assert_resumes_exactly(main_of(), "--imagenet-data-path", folder)  # dropout and all
        capsys.readouterr()
        main_of("predict.py")(words("run/last.ckpt", folder / "val", "--device cpu --workers 0"))
    assert len(capsys.readouterr().out.splitlines()) == 13
    assert weights("run/last.ckpt")["model.0.weight"].shape == (32, 3, 3, 3)
    unedited = words("--evaluate run/last.ckpt --imagenet-data-path", folder)
    assert "Classifier's model" in refusal(capsys, script.main, unedited)


def test_a_model_that_cannot_take_channels_last(folder):
    flat = "--- resnet_module.py\n-        return self.model(images)\n"
    flat += "+        return self.model(images.view(len(images), -1).view(images.shape))\n"
    with edited_copy("lightning_resnet", flat) as main_of:
        final = main_of()(words(BASE, "--max-steps 1 --imagenet-data-path", folder))
    assert final["val_count"] == 13


def test_own_data():
    """Fashion-MNIST's four files, with a brightness for each of two classes."""
    raw = Path("data/FashionMNIST/raw")
    raw.mkdir(parents=True)
    for split, count in (("train", 48), ("t10k", 7)):
        labels = [index % 2 for index in range(count)]
        pixels = b"".join(bytes([50 + 150 * label]) * 28 * 28 for label in labels)
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + pixels)
        header = struct.pack(">2i", 2049, count)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(header + bytes(labels))
    with edited_copy("lightning_resnet", EDITS["Own data"]) as main_of:
        final = assert_resumes_exactly(main_of(), "--data-dir data")
    assert (final["val_count"], final["per_class_top1"]["Trouser"]) == (7, 100)
    assert final["top1"] == 100


def test_own_optimizer(folder, rates, capsys):
    data = ["--imagenet-data-path", folder]
    with edited_copy("lightning_resnet", EDITS["Own optimizer"]) as main_of:
        assert_resumes_exactly(main_of(), *data)
    assert (rates[0], rates[4]) == pytest.approx((0.002, 0.001))  # the cosine, halfway down
    state = torch.load("run/last.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    assert "mu_product" in state[0]
    unedited = words(MACHINE, *data, "--output run --resume")
    assert "optimizer" in refusal(capsys, script.main, unedited)


def test_own_loss(folder, monkeypatch):
    seen, cross_entropy = [], torch.nn.functional.cross_entropy

    def watched(logits, targets, **options):
        seen.append(logits.detach().softmax(1)[range(len(targets)), targets])
        return cross_entropy(logits, targets, **options)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", watched)
    with edited_copy("lightning_resnet", EDITS["Own loss"]) as main_of:
        main_of()(words(BASE, "--output run --max-steps 1 --imagenet-data-path", folder))
    focal = -((1 - seen[0]) ** 2 * seen[0].log()).mean()
    assert metrics(Path("run"))[0]["train_loss"] == pytest.approx(focal.item(), rel=1e-5)


def test_own_metric(folder):
    with edited_copy("lightning_resnet", EDITS["Own metric"]) as main_of:
        main_of()(words(BASE, "--output run --epochs 1 --imagenet-data-path", folder))
    (value,) = filter(None, (row["overconfidence"] for row in logged(Path("run"))))
    confidence = sum(float(row["confidence"]) for row in predictions(Path("run"))) / 13
    assert float(value) == pytest.approx(100 * confidence - result(Path("run"))["top1"], abs=1e-3)

"""The edits of EDITS.md, each applied as printed to a fresh copy."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import f1_score

from support import assert_identical, load_script, metrics, refusal, result, weights, words
from support.dino import BASE, LAST, MACHINE, tiny_vit
from support.edits import documented_edits, edited_copy
from support.shipping import Preprocessing, torchvision_logits

script = load_script("dino_linear/train.py")
EDITS = documented_edits("dino_linear")


def predictions(run):
    with Path(run, "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_every_edit_has_a_test():
    assert [f"test_{title.lower().replace(' ', '_')}" in globals() for title in EDITS] == [True] * 8


def run_everywhere(load, flags, data, capsys, exports=True):
    """Train whole and in two parts, then evaluate, predict and export without `flags`."""
    common = words(MACHINE, "--data_path", data)
    whole = load()([*common, *words(flags, "--output whole")])
    load()([*common, *words(flags, "--output run --max-steps 3")])
    load()([*common, *words("--output run --resume")])
    assert_identical(weights(f"run/{LAST}"), weights(f"whole/{LAST}"))
    again = load()([*common, *words(f"--cache_dir new --evaluate run/{LAST}")])
    assert again["val_loss"] == pytest.approx(whole["val_loss"], abs=1e-5)

    rows = predictions("run")
    capsys.readouterr()
    load("predict.py")([f"run/{LAST}", *(row["path"] for row in rows), "--device", "cpu"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)
    assert [line["probabilities"][0] for line in lines] == expected
    if exports:
        load("export.py")([f"run/{LAST}", "out.safetensors"])
        exported, saved = load_file("out.safetensors"), weights(f"run/{LAST}")
        assert_identical({name: exported[f"head.{name}"] for name in saved}, saved)
    return whole


def test_own_flag(train, folder, capsys):
    plain = result(train("plain", "--lr 0.1"))  # fills the cache that the flag must not reuse
    with edited_copy("dino_linear", EDITS["Own flag"]) as load:
        mirrored = run_everywhere(load, f"{BASE} --lr 0.1 --mirror", folder, capsys)
        flags = words(MACHINE, "--output run --resume --no-mirror --data_path", folder)
        assert "--mirror True" in refusal(capsys, load(), flags)
    assert mirrored["val_loss"] != pytest.approx(plain["val_loss"], rel=1e-4)
    assert "--mirror" in refusal(capsys, train, "other", f"--evaluate run/{LAST}")


def test_a_flag_of_any_kind_is_saved_and_inherited(folder, capsys):
    diff = """--- flags.py
     add_input_flags(parser)
+    parser.add_argument("--tag", action="append")
+    parser.add_argument("--site", required=True)
+    parser.add_argument("--masks", type=path, nargs="+")
--- train.py
-    return None  # None loads the network that --pretrained_weights names
+    assert (args.tag, args.site, args.masks) == (["a", "b"], "x", [Path("m"), Path("n")])
"""
    own = "--tag a --tag b --site x --masks m n"
    torch.save(tiny_vit(), "vit.pth")
    with edited_copy("dino_linear", diff) as load:
        assert "--site" in refusal(capsys, load(), words(BASE, "--data", folder))
        run_everywhere(load, f"{BASE} {own}", folder, capsys)
        resume = words(MACHINE, "--output run --resume --data", folder)
        assert load()([*resume, *words(own, "--epochs 5")])["flags"]["tag"] == ["a", "b"]
        assert "--tag" in refusal(capsys, load(), [*resume, "--tag", "a"])


def test_own_head(train, folder, capsys):
    with edited_copy("dino_linear", EDITS["Own head"]) as load:
        assert run_everywhere(load, f"{BASE} --epochs 15", folder, capsys)["top1"] == 100
    assert "create_head" in refusal(capsys, train, "other", "--evaluate run")
    tanh = EDITS["Own head"].replace("GELU", "Tanh")  # the same weights fit it
    with edited_copy("dino_linear", tanh, project=Path("other_project")) as load:
        assert "the head does not give" in refusal(capsys, load("predict.py"), words("run", folder))


@pytest.mark.slow
def test_an_own_head_exports_to_onnx(train, folder):
    from onnxruntime import InferenceSession

    with edited_copy("dino_linear", EDITS["Own head"]) as load:
        load()(words(BASE, "--whole-image --n_last_blocks 1 --lr 0.1 --output run --data", folder))
        load("export.py")(["run", "out.onnx"])
    rows = predictions("run")
    pixels = np.stack([Image.open(row["path"]).resize((32, 32)) for row in rows])
    _, probabilities = InferenceSession("out.onnx").run(None, {"pixels": pixels})
    assert probabilities.max(1) == pytest.approx([float(r["confidence"]) for r in rows], abs=1e-4)


def test_own_transform(train, folder, capsys):
    plain = result(train("plain"))  # fills the cache that the edit must not reuse
    with edited_copy("dino_linear", EDITS["Own transform"]) as load:
        edited = run_everywhere(load, BASE, folder, capsys, exports=False)
        assert "validation_transform" in refusal(capsys, load("export.py"), ["run", "out.onnx"])
    assert edited["val_loss"] != pytest.approx(plain["val_loss"], rel=1e-3)
    predict = load_script("dino_linear/predict.py").main
    for flag in ("", "--image-size 24"):  # no flag lifts the check
        assert "validation_transform" in refusal(capsys, predict, words("run", folder, flag))


def test_crops_of_floats_beside_validation_bytes_are_refused(train, capsys, monkeypatch):
    def with_floats(args, create=script.create_datasets):
        train_set, val_set, classes = create(args)
        train_set.transform.transforms.append(script.v2.ToDtype(torch.float32, scale=True))
        return train_set, val_set, classes

    monkeypatch.setattr(script, "create_datasets", with_floats)
    assert "only uint8 is normalised" in refusal(capsys, train, "run", "--augment")


def test_own_model(folder, capsys):
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    torch.save(model.state_dict(), "resnet18.pth")
    flags = words(MACHINE, "--image-size 32 --epochs 5 --data_path", folder)
    with edited_copy("dino_linear", EDITS["Own model"]) as load:
        assert run_everywhere(load, "--image-size 32 --epochs 2", folder, capsys)["knn_top1"] > 90

        with torch.no_grad():
            model.conv1.weight.neg_()
            torch.save(model.state_dict(), "resnet18.pth")
            model.conv1.weight.neg_()
        assert "other weights" in refusal(capsys, load(), [*flags, "--evaluate", f"run/{LAST}"])

    model.fc = torch.nn.Linear(512, 6)
    model.fc.load_state_dict(weights(f"run/{LAST}"))
    paths = [row["path"] for row in predictions("run")]
    logits = torchvision_logits(model, paths, Preprocessing(32, 37, "bicubic"))
    expected = pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-4)
    assert [float(row["confidence"]) for row in predictions("run")] == expected


def test_an_edit_to_a_models_forward_never_meets_a_stale_cache(train, passes, monkeypatch):
    class Means(torch.nn.Module):
        def forward(self, images):
            return images.mean((2, 3))

    monkeypatch.setattr(script, "create_backbone", lambda _: Means())
    train("first")
    train("again")
    assert sum(passes) == 37
    Means.forward = lambda _, images: images.amax((2, 3))
    train("edited")
    assert sum(passes) == 2 * 37


def test_a_model_that_returns_a_feature_map_is_refused_by_name(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "create_backbone", lambda _: torch.nn.Conv2d(3, 4, 3))
    assert "create_backbone" in refusal(capsys, train, "run")


def test_own_data(train, folder, capsys):
    Path("table").mkdir()
    for split in ("train", "val"):
        lines = ["file,label"]
        for path in sorted((folder / split).glob("*/*")):
            Path("table", path.name).write_bytes(path.read_bytes())
            lines.append(f"{path.name},{path.parent.name}")
        Path("table", f"{split}.csv").write_text("\n".join(lines))
    with edited_copy("dino_linear", EDITS["Own data"]) as load:
        assert run_everywhere(load, BASE, "table", capsys)["val_count"] == 13
    assert_identical(weights(f"run/{LAST}"), weights(train("folders") / LAST))


def test_own_optimizer(train, folder, capsys):
    with edited_copy("dino_linear", EDITS["Own optimizer"]) as load:
        assert run_everywhere(load, f"{BASE} --lr 0.1", folder, capsys)["top1"] == 100
    saved = torch.load(f"run/{LAST}", weights_only=True)
    assert "exp_avg" in saved["optimizer"]["state"][0]
    assert "the run's AdamW" in refusal(capsys, train, "run", "--resume --epochs 5")


def test_each_group_of_weights_keeps_its_ratio_to_the_first(train, monkeypatch):
    def still_bias(head, _):
        groups = [{"params": [head.weight], "lr": 5}, {"params": [head.bias], "lr": 0}]
        return torch.optim.SGD(groups, momentum=0.9)

    usual = weights(train("usual", "--lr 0.1 --max-steps 1") / LAST)
    monkeypatch.setattr(script, "create_optimizer", still_bias)
    edited = weights(train("edited", "--lr 0.1 --max-steps 1") / LAST)
    assert_identical(edited["weight"], usual["weight"])
    assert usual["bias"].any() and not edited["bias"].any()


def test_own_loss(train, folder, capsys):
    flags = "--lr 0.3 --epochs 20"
    with edited_copy("dino_linear", EDITS["Own loss"]) as load:
        smoothed = run_everywhere(load, f"{BASE} {flags}", folder, capsys)
    target = torch.tensor([0.9 + 0.1 / 6, *[0.1 / 6] * 5])
    entropy = -(target * target.log()).sum()  # the least that the smoothed loss can be
    plain = metrics(train("plain", flags))[-1]["train_loss"]
    assert plain < entropy < metrics(Path("run"))[-1]["train_loss"] and smoothed["top1"] == 100


def test_a_mean_loss_is_refused_by_name(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "compute_losses", lambda logits, *_: logits.mean())
    assert "compute_losses" in refusal(capsys, train, "run")


def test_own_metric(train, folder):
    with edited_copy("dino_linear", EDITS["Own metric"]) as load:
        final = load()(words(BASE, "--lr 0.003 --epochs 1 --output run --data_path", folder))
    labels, answers = ([row[key] for row in predictions("run")] for key in ("label", "prediction"))
    assert 0 < final["macro_f1"] < 1
    assert final["macro_f1"] == pytest.approx(f1_score(labels, answers, average="macro"))

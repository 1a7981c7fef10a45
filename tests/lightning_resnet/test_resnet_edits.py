"""Each edit of EDITS.md, as printed, in a fresh copy."""

import json
import struct
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import assert_identical, metrics, refusal, result, weights, words
from support.edits import documented_edits, edited_copy
from support.resnet import BASE, MACHINE, Classifier, logged, predictions, script

EDITS = documented_edits("lightning_resnet")


def edited(title):
    return edited_copy("lightning_resnet", EDITS[title])


def assert_resumes_exactly(main, *data, flags=""):
    whole = main(words(BASE, flags, *data, "--output whole"))
    main(words(BASE, flags, *data, "--output run --max-steps 4"))
    main(words(MACHINE, *data, "--output run --resume"))
    assert_identical(weights("run/last.ckpt"), weights("whole/last.ckpt"))
    again = main(words(MACHINE, *data, "--evaluate run/last.ckpt"))
    assert again["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-5)
    return whole


def assert_predicts_as_it_scored(main_of, folder, capsys):
    capsys.readouterr()
    main_of("predict.py")(words("run/last.ckpt", folder / "val", "--device cpu --workers 0"))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    scored = [float(row["confidence"]) for row in predictions(Path("run"))]
    assert [line["probabilities"][0] for line in lines] == pytest.approx(scored, abs=1e-5)


def assert_works_everywhere(main_of, folder, capsys, flags=""):
    """Through a resume, --evaluate, predict.py and export.py."""
    whole = assert_resumes_exactly(main_of(), "--data", folder, flags=flags)
    assert_predicts_as_it_scored(main_of, folder, capsys)
    main_of("export.py")(["run/last.ckpt", "model.safetensors"])
    exported = {f"model.{key}": value for key, value in load_file("model.safetensors").items()}
    assert_identical(exported, weights("run/last.ckpt"))
    return whole


def test_every_edit_has_a_test():
    assert all(f"test_{title.lower().replace(' ', '_')}" in globals() for title in EDITS)


def test_own_flag(folder, stopped_run, capsys):
    with edited("Own flag") as main_of:
        assert_works_everywhere(main_of, folder, capsys, "--stem-stride 2")
        contradiction = words("--output run --resume --stem-stride 1 --data", folder)
        assert "--stem-stride 2, not 1" in refusal(capsys, main_of(), contradiction)
        older = main_of()(words(MACHINE, "--data", folder, "--evaluate", stopped_run / "last.ckpt"))
    assert older["val_loss"] == pytest.approx(result(stopped_run)["val_loss"], rel=1e-5)
    with pytest.raises(ValueError, match="--stem-stride"):  # the unedited code lacks it
        Classifier.load_from_checkpoint("run/last.ckpt")


def test_own_model(folder, capsys):
    with edited("Own model") as main_of:
        assert_works_everywhere(main_of, folder, capsys)  # dropout and all
    assert weights("run/last.ckpt")["model.0.weight"].shape == (32, 3, 3, 3)
    unedited = words("--evaluate run/last.ckpt --data", folder)
    assert "create_model's model" in refusal(capsys, script.main, unedited)


def test_own_augmentation(folder, whole_run, capsys):
    with edited("Own augmentation") as main_of:
        whole = assert_works_everywhere(main_of, folder, capsys)
    assert whole["val_loss"] != result(whole_run)["val_loss"]


def test_own_validation_transform(folder, whole_run, capsys):
    with edited("Own validation transform") as main_of:
        whole = main_of()(words(BASE, "--data", folder, "--output run"))
        assert_predicts_as_it_scored(main_of, folder, capsys)
        assert "resize and centre crop" in refusal(capsys, main_of("export.py"), ["run", "m.onnx"])
    assert whole["val_loss"] != result(whole_run)["val_loss"]
    unedited = words("--evaluate run --data", folder)
    assert "validation_transform" in refusal(capsys, script.main, unedited)


def test_own_data():
    """Fashion-MNIST's four files, with a brightness for each of two classes."""
    raw = Path("data/FashionMNIST/raw")
    raw.mkdir(parents=True)
    for split, count in (("train", 24), ("t10k", 7)):
        labels = [index % 2 for index in range(count)]
        pixels = b"".join(bytes([50 + 150 * label]) * 28 * 28 for label in labels)
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + pixels)
        header = struct.pack(">2i", 2049, count)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(header + bytes(labels))
    with edited("Own data") as main_of:
        final = assert_resumes_exactly(main_of(), "--data-dir data", flags="--epochs 4")
    assert (final["val_count"], final["per_class_top1"]["Trouser"]) == (7, 100)
    assert final["top1"] == 100


def test_own_optimizer(folder, rates, capsys):
    with edited("Own optimizer") as main_of:
        assert_works_everywhere(main_of, folder, capsys)
    assert (rates[0], rates[4]) == pytest.approx((0.002, 0.001))  # the cosine, halfway down
    unedited = words(MACHINE, "--output run --resume --epochs 3 --data", folder)
    assert "the run's NAdam" in refusal(capsys, script.main, unedited)


def test_own_loss(folder, monkeypatch, capsys):
    seen, cross_entropy = [], torch.nn.functional.cross_entropy

    def watched(logits, targets, **options):
        seen.append(logits.detach().softmax(1)[range(len(targets)), targets])
        return cross_entropy(logits, targets, **options)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", watched)
    with edited("Own loss") as main_of:
        assert_works_everywhere(main_of, folder, capsys)
    chances = torch.cat(seen[:4])  # the first epoch's
    focal = -((1 - chances) ** 2 * chances.log()).mean()
    assert metrics(Path("whole"))[0]["train_loss"] == pytest.approx(focal.item(), rel=1e-5)


def test_own_metric(folder):
    with edited("Own metric") as main_of:
        whole = main_of()(words(BASE, "--data", folder, "--output whole"))
    confidence = sum(float(row["confidence"]) for row in predictions(Path("whole"))) / 13
    expected = pytest.approx(100 * confidence - whole["top1"], abs=1e-3)
    assert (
        logged(Path("whole"), "overconfidence")[8] == expected
        and whole["overconfidence"] == expected
    )


def test_own_callback(folder):
    """With no learning and no statistics to gather, the validation loss never falls."""
    flags = "--lr 0 --norm-type none --epochs 9 --data"
    with edited("Own callback") as main_of:
        main_of()(words(BASE, flags, folder, "--output run --max-steps 8"))
        final = main_of()(words(MACHINE, "--output run --resume --data", folder))
        assert main_of()(words(MACHINE, "--output run --resume --data", folder)) == final
    assert (final["step"], len(metrics(Path("run")))) == (16, 4)
    assert torch.load("run/best.ckpt", weights_only=True)["step"] == 4


def test_own_trainer(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", words("mine.py", BASE, "--data", folder))
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that the script's values are undone
        monkeypatch.setenv(name, "0")
    with edited("Own Trainer") as main_of:
        sys.path.insert(0, "project")  # as `python project/mine.py` would
        main_of("mine.py")()
    (path,) = Path("lightning_logs").rglob("*.ckpt")
    assert script.main(words(MACHINE, "--data", folder, "--evaluate", path))["step"] == 8


def test_a_flag_of_any_kind_is_saved_and_inherited(folder, capsys):
    diff = """--- flags.py
@@ in build_parser
+    add("--tag", action="append", required=True)
+    add("--notes", type=Path, nargs="+")
     add("--num-nodes", type=count, default=1, help="number of machines")
--- resnet_module.py
@@ in create_model
+    assert (args.tag, [path.name for path in args.notes]) == (["a", "b"], ["x", "y"])
     norm = args.norm_type, args.norm_num_groups
"""
    first = words(BASE, "--output run --data", folder)
    with edited_copy("lightning_resnet", diff) as main_of:
        assert "--tag" in refusal(capsys, main_of(), first)
        main_of()(words(*first, "--tag a --tag b --notes x y --max-steps 1"))
        main_of()(words(*first, "--tag a --tag b --resume --max-steps 2"))
        assert main_of()(words(*first, "--resume --max-steps 3"))["flags"]["tag"] == ["a", "b"]
        assert "--tag" in refusal(capsys, main_of(), words(*first, "--resume --tag c"))

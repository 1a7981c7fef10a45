"""The README's edits as printed, and edits that cannot work."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torchvision.models import squeezenet1_1

from c2_checkpoint import read_checkpoint, restore_network
from c2_databases import Database
from c2_formats import Datum
from c2_input import Records, load
from c2_networks import caffe2_network
from support import assert_identical, load_script, metrics, refusal, weights, words
from support.caffe2 import RECORDED, write_minidb
from support.edits import edited_copy, readme_edits

script = load_script("caffe2_port/train.py")
EDITS = readme_edits("caffe2_port")
LAST = "resnext_model_2.pt"


def train_resume_and_evaluate(main, small):
    """Whatever the edit, a resume is exact and --evaluate gives the run's score."""
    whole = main([*small, *words("--num_epochs 1 --output whole")])
    main([*small, *words("--num_epochs 1 --output parts --max-steps 3")])
    resumed = main([*small, *words("--num_epochs 1 --output parts --resume")])
    assert_identical(weights(resumed["checkpoint"]), weights(whole["checkpoint"]))
    assert main([*small, "--evaluate", whole["checkpoint"]])["val_loss"] == whole["val_loss"]
    return Path(whole["checkpoint"])


def one_batch(args, path, keys):
    args.image_mean_per_channel = args.image_std_per_channel = [128.0] * 3
    args.workers = 0
    (batch,) = load(Records(Database(path, "lmdb"), args), [keys], torch.device("cpu"))
    return batch


def test_the_readme_has_the_five_edits():
    assert list(EDITS) == [f"Own {x}" for x in ("model", "data", "optimizer", "loss", "metric")]


def test_own_model(small, uninterrupted, capsys):
    with edited_copy("caffe2_port", EDITS["Own model"]) as script_main:
        checkpoint = train_resume_and_evaluate(script_main(), small)  # it has dropout
        older = [*small, *words("--evaluate", uninterrupted / LAST)]
        assert "create_model" in refusal(capsys, script_main(), older)
    assert weights(checkpoint).keys() == squeezenet1_1().state_dict().keys()


@pytest.mark.slow
def test_own_model_is_what_export_writes(small):
    with edited_copy("caffe2_port", EDITS["Own model"]) as script_main:
        checkpoint = script_main()([*small, "--max-steps", "1"])["checkpoint"]
        script_main("export.py")([checkpoint, "model.onnx"])
    model, data = squeezenet1_1(num_classes=6).eval(), torch.ones(1, 3, 32, 32)
    model.load_state_dict(weights(checkpoint))
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(["logits"], {"data": data.numpy()})
    np.testing.assert_allclose(logits, model(data).detach(), atol=1e-4)


def test_own_data(small, uninterrupted):
    for name, path in (("train", small[1]), ("test", small[3])):
        database = Database(Path(path), "lmdb")
        datums = [Datum.FromString(database[index]) for index in range(len(database))]
        write_minidb(Path(name), [each.label.to_bytes(4, "little") + each.data for each in datums])
    flags = words("--db_type minidb --train_data train --test_data test --num_labels 6")
    with edited_copy("caffe2_port", EDITS["Own data"]) as script_main:
        final = script_main()([*small, *flags])
    assert_identical(weights(final["checkpoint"]), weights(uninterrupted / LAST))


def test_own_optimizer(small, capsys):
    mdl = words("--max-steps 33 --load_model_path", RECORDED / "resnext18_4x2d_5.mdl")
    with edited_copy("caffe2_port", EDITS["Own optimizer"]) as script_main:
        checkpoint = train_resume_and_evaluate(script_main(), small)
        script_main()([*small, *mdl])
    assert "AdamW starts afresh" in capsys.readouterr().out
    *_, head = torch.load(checkpoint, weights_only=True)["optimizer"]["state"].values()
    assert head["step"] == 6 and head["exp_avg"].any()
    assert metrics(Path("whole"))[0]["lr"] == pytest.approx(0.001)
    unedited = [*small, *words("--output parts --resume")]
    assert "gives Caffe2SGD, not AdamW" in refusal(capsys, script.main, unedited)


def test_own_loss(small):
    with edited_copy("caffe2_port", EDITS["Own loss"]) as script_main:
        script_main()([*small, *words("--max-steps 1 --output run")])
    args = script.parse_args(small)
    images, labels = one_batch(args, args.train_data, [(index, 0) for index in range(4)])
    torch.manual_seed(0)
    logits = caffe2_network(args, 6)(images)
    smooth, plain = (F.cross_entropy(logits, labels, label_smoothing=x).item() for x in (0.1, 0))
    assert metrics(Path("run"))[0]["train_loss"] == pytest.approx(smooth, rel=1e-3) != plain


def test_own_metric(small, uninterrupted, capsys):
    with edited_copy("caffe2_port", EDITS["Own metric"]) as script_main:
        script_main()([*small, *words("--evaluate", uninterrupted / LAST)])
    printed = re.search(r"tensor\((.*?)\)", capsys.readouterr().out, re.S)[1]
    args = script.parse_args(small)
    images, labels = one_batch(args, args.test_data, [(index, None) for index in range(13)])
    logits = restore_network(read_checkpoint(uninterrupted / LAST)).eval()(images)
    expected = confusion_matrix(labels, logits.argmax(1))
    assert list(map(int, re.findall(r"\d+", printed))) == expected.ravel().tolist()


def test_frozen_layers_stay_as_they_are(train, monkeypatch):
    def frozen_stem(args, num_classes):
        network = caffe2_network(args, num_classes)
        network[0].requires_grad_(False)
        return network

    monkeypatch.setattr(script, "create_model", frozen_stem)
    first = weights(train("run", "--max-steps 1") / "resnext_model_0.pt")
    second = weights(train("run", "--max-steps 2 --resume") / "resnext_model_0.pt")
    assert torch.equal(first["0.0.weight"], second["0.0.weight"])
    assert not torch.equal(first["2.weight"], second["2.weight"])


@pytest.mark.parametrize(
    ("seam", "edit"),
    [
        ("create_model", lambda *_: torch.nn.Linear(5, 6)),
        ("create_optimizer", lambda model, _: torch.optim.SGD(model[2].parameters())),
        (
            "compute_loss",
            lambda logits, labels, args: F.cross_entropy(logits, labels) * len(labels),
        ),
    ],
)
def test_an_edit_that_cannot_work_names_its_seam(seam, edit, train, capsys, monkeypatch):
    monkeypatch.setattr(script, seam, edit)
    assert seam in refusal(capsys, train, "run")

"""The edits of EDITS.md as printed, and the other first edits that people make."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.optim import Adafactor
from torchvision.models import VisionTransformer

from support import assert_identical, load_script, metrics, refusal, words
from support.edits import documented_edits, edited_copy

script = load_script("cifar_resnet/train.py")
EDITS = documented_edits("cifar_resnet")


@pytest.fixture
def job(cifar):
    def flags(*more):
        base = "--recipe quick --epochs 2 --batch-size 12 --device cpu --precision fp32 --data-dir"
        return words(base, cifar, *more)

    return flags


def saved(result):
    return torch.load(result["checkpoint"], weights_only=True)


def model_of(result):
    model = script.build_model(saved(result)["widths"], 10)
    model.load_state_dict(saved(result)["state_dict"])
    return model


def train_resume_and_evaluate(main, job, *flags):
    """Check that a resume is exact and --evaluate repeats the score, without repeating any flag."""
    whole = main(job(*flags, "--output whole"))
    main(job(*flags, "--output parts --max-steps 3"))
    scoring = words("--device cpu --precision fp32 --data-dir", Path(whole["flags"]["data_dir"]))
    resumed = main([*scoring, *words("--output parts --resume")])
    assert_identical(saved(resumed)["state_dict"], saved(whole)["state_dict"])
    again = main([*scoring, "--evaluate", whole["checkpoint"]])
    assert again["val_loss"] == whole["val_loss"]
    return whole


def test_each_edit_has_its_test():
    assert {f"test_{title.lower().replace(' ', '_')}" for title in EDITS} <= globals().keys()


def test_own_flag(job, capsys):
    older = script.main(job("--output older --max-steps 1"))
    with edited_copy("cifar_resnet", EDITS["Own flag"]) as load:
        final = train_resume_and_evaluate(load(), job, "--logit-scale 0.25")
        message = refusal(capsys, load(), job("--output parts --resume --logit-scale 1"))
        assert "--logit-scale 0.25, not 1" in message
        assert load()(job("--evaluate", older["checkpoint"]))["val_loss"] == older["val_loss"]
    assert "--logit-scale" in refusal(capsys, script.main, job("--evaluate", final["checkpoint"]))


def test_a_flag_may_be_required_repeated_or_a_list_of_paths(job, cifar, capsys):
    diff = """--- flags.py
@@
     add("--momentum", type=amount, help="momentum of SGD")
+    add("--owner", required=True)
+    add("--tag", action="append", default=["first"])
+    add("--notes", type=Path, nargs="+")
--- train.py
@@
     model = build_model(args.widths, num_classes)
+    assert (args.owner, args.tag, args.notes) == ("me", ["first", "a"], [Path("b"), Path("c")])
"""
    with edited_copy("cifar_resnet", diff) as load:
        main, own = load(), "--owner me --tag a --notes b c"
        assert "--owner" in refusal(capsys, main, job()) and not Path("runs").exists()
        train_resume_and_evaluate(main, job, own)
        assert main(job(own, "--output parts --resume"))["step"] == 10
        assert "--tag" in refusal(capsys, main, job("--output parts --resume --tag z"))


def test_own_augmentation(job):
    with edited_copy("cifar_resnet", EDITS["Own augmentation"]) as load:
        final = train_resume_and_evaluate(load(), job)
    assert final["val_loss"] != script.main(job())["val_loss"]


def test_own_model(job, capsys):
    with edited_copy("cifar_resnet", EDITS["Own model"]) as load:
        final = train_resume_and_evaluate(load(), job, "--recipe standard --epochs 8 --lr 0.02")
    assert "8.weight" in saved(final)["state_dict"] and final["top1"] > 50
    assert "cannot take 24 px" in capsys.readouterr().out


def test_own_data(job, folder):
    with edited_copy("cifar_resnet", EDITS["Own data"]) as load:
        final = train_resume_and_evaluate(load(), job, "--batch-size 6 --data-dir", folder)
    assert saved(final)["classes"] == sorted(path.name for path in (folder / "train").iterdir())
    assert (saved(final)["train_count"], final["val_count"]) == (24, 13)


def test_own_optimizer(job, capsys):
    with edited_copy("cifar_resnet", EDITS["Own optimizer"]) as load:
        final = train_resume_and_evaluate(load(), job)
    optimizer = saved(final)["optimizer"]
    *_, head = optimizer["state"].values()
    assert head["step"] == 10 and head["exp_avg"].any()
    assert [row["lr"] for row in metrics(Path("whole"))] == pytest.approx([0.0018, 0.0003])
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.0003)
    longer = job("--output parts --resume --epochs 3")
    assert "create_optimizer" in refusal(capsys, script.main, longer)


def test_own_loss(job, cifar, capsys):
    with edited_copy("cifar_resnet", EDITS["Own loss"]) as load:
        train_resume_and_evaluate(load(), job)
        flags = job("--recipe original --batch-size 60 --epochs 1 --lr 0 --output run")
        final = load()(flags)
    assert "other code" in refusal(capsys, script.main, [*flags, "--resume"])
    data, _ = script.load_dataset("cifar10", cifar)
    logits = model_of(final)(script.normalise(data.images))  # this recipe does not augment
    right = logits.softmax(1)[torch.arange(60), data.labels]
    focal = -((1 - right) ** 2 * right.log()).mean()
    assert metrics(Path("run"))[0]["train_loss"] == pytest.approx(focal.item(), rel=1e-4)


def test_own_metric(job, cifar):
    with edited_copy("cifar_resnet", EDITS["Own metric"]) as load:
        final = load()(job("--max-steps 2"))
    _, test = script.load_dataset("cifar10", cifar)
    predictions = model_of(final).eval()(script.normalise(test.images)).argmax(1)
    expected = confusion_matrix(test.labels, predictions, labels=range(10))
    assert final["confusion"] == expected.tolist()


class Viewing(nn.Module):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 8, stride=8), activation())
        self.head = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        return self.head(self.features(images).view(len(images), -1))


def test_a_model_that_cannot_take_channels_last_trains(job, monkeypatch):
    """--recipe best also shifts the images, and validates on six views."""
    monkeypatch.setattr(script, "create_model", lambda *_: Viewing())
    flags = "--recipe best --epochs 6 --lr 0.05"
    assert train_resume_and_evaluate(script.main, job, flags)["top1"] > 50


def test_a_fused_optimizer_resumes_after_the_layout_has_changed(job, monkeypatch):
    def create_optimizer(model, _):
        return torch.optim.AdamW(model.parameters(), fused=True)

    monkeypatch.setattr(script, "create_optimizer", create_optimizer)
    whole = script.main(job("--output whole --max-steps 2"))
    script.main(job("--output parts --max-steps 1"))
    monkeypatch.setattr(script, "with_fast_layout", lambda model, _: model)
    resumed = script.main(job("--output parts --resume --max-steps 2"))
    ours, theirs = (saved(each)["optimizer"]["state"] for each in (resumed, whole))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_layer_in_eval_mode_stays_so(job, monkeypatch):
    model = script.build_model((8, 8, 8), 10)
    model.stages[0].eval()
    monkeypatch.setattr(script, "create_model", lambda *_: model)
    weights = saved(script.main(job("--lr 0.01")))["state_dict"]
    assert [weights[f"stages.{n}.0.2.num_batches_tracked"] for n in range(3)] == [0, 10, 10]


def test_the_loss_sees_only_real_batches(job, monkeypatch):
    sizes = []

    def loss(logits, labels, _):
        sizes.append(len(labels))
        return F.cross_entropy(logits, labels)

    monkeypatch.setattr(script, "compute_loss", loss)
    script.main(job("--max-steps 2"))
    assert sizes == [12, 12]


def test_a_resume_keeps_the_settings_of_the_runs_optimizer(job, monkeypatch):
    whole = script.main(job("--output whole --max-steps 2"))
    script.main(job("--output run --max-steps 1"))
    monkeypatch.setattr(load_script("cifar_resnet/optimizer.py"), "MUON_MOMENTUM", 0.9)
    resumed = script.main(job("--output run --resume --max-steps 2"))
    assert_identical(saved(resumed)["state_dict"], saved(whole)["state_dict"])


def test_an_optimizer_with_two_kinds_of_state_resumes(job, monkeypatch):
    monkeypatch.setattr(script, "create_optimizer", lambda model, _: Adafactor(model.parameters()))
    assert saved(train_resume_and_evaluate(script.main, job))["optimizer"]["class"] == "Adafactor"


def test_a_convolution_that_starts_at_zero_trains(job, monkeypatch):
    model = Viewing(nn.Identity)
    nn.init.zeros_(model.features[0].weight)
    monkeypatch.setattr(script, "create_model", lambda *_: model)
    weight = saved(script.main(job("--lr 0.02")))["state_dict"]["features.0.weight"]
    assert weight.any() and weight.isfinite().all()


def test_every_parameter_of_a_vit_trains(job, monkeypatch):
    monkeypatch.setattr(script, "create_model", lambda *_: VisionTransformer(32, 8, 1, 2, 8, 8))
    start, end = (saved(script.main(job("--lr", lr)))["state_dict"] for lr in (0, 0.02))
    assert [name for name in start if torch.equal(start[name], end[name])] == []


IMAGES, LABELS = torch.zeros(20, 3, 32, 32).byte(), torch.zeros(20).long()


def test_class_names_from_numpy_leave_the_checkpoint_loadable(job, monkeypatch):
    split = script.Split(IMAGES, LABELS, list(np.array(["one", "two"])))
    monkeypatch.setattr(script, "create_datasets", lambda _: (split, split))
    assert script.load_classifier(script.main(job("--epochs 1"))["checkpoint"])[1] == ["one", "two"]


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        (script.Split(IMAGES, LABELS.float(), ["one"]), "class indices"),
        (script.Split(IMAGES, LABELS + 1, ["one"]), "class indices"),
        (script.Split(IMAGES / 255, LABELS, ["one"]), "uint8"),
        (script.Split(IMAGES, LABELS, ["other"]), "different class names"),
        (torch.utils.data.TensorDataset(IMAGES, LABELS), "as_split"),
    ],
)
def test_data_that_cannot_work_names_its_seam(split, cause, job, monkeypatch, capsys):
    test = script.Split(IMAGES, LABELS, ["one"])
    monkeypatch.setattr(script, "create_datasets", lambda _: (split, test))
    message = refusal(capsys, script.main, job("--output run"))
    assert cause in message and "create_datasets" in message and not Path("run").exists()

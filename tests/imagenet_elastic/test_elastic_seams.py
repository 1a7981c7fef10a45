"""EDITS.md's edits as printed, and the other first edits that people make."""

import random
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import ImageOps
from sklearn.metrics import f1_score
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Dataset, TensorDataset, random_split
from torchvision.transforms import v2

from support import assert_identical, load_script, metrics, refusal, result, weights, words
from support.edits import edited_copy
from support.elastic import (
    CPU,
    EDITS,
    LAST,
    assert_predicts_as_it_validated,
    predict,
    predictions,
    saved,
    script,
)
from support.tiny_model import tiny_model

LEARN = "--epochs 12 -b 12 --lr-schedule cosine"


def test_every_edit_has_a_test():
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert len(EDITS) == 20 and all(f'"{title}"' in source for title in EDITS)


def stem_and_head(_, num_classes):
    """A tiny model with a ResNet's names."""
    stem, *rest, head = tiny_model("", num_classes)
    return nn.Sequential(OrderedDict(conv1=stem, rest=nn.Sequential(*rest), fc=head))


def test_own_flag(holds_everywhere, train, folder, capsys, monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", stem_and_head)
    older = train("older", "--max-steps 2")
    run = holds_everywhere("Own flag", "--stem-stride 7")
    assert result(run)["val_loss"] != result(train("unedited"))["val_loss"]
    assert "--stem-stride, which flags.py lacks" in refusal(
        capsys, predict, capsys, run / LAST, folder
    )
    with edited_copy("imagenet_elastic", EDITS["Own flag"], project=Path("again")) as load:
        main = load()
        assert "model flags" in refusal(capsys, train, "child", "--weights", run, main=main)
        child = train("child", "--weights", run, "--stem-stride 7 --lr 0 --resize 37", main=main)
        assert result(child)["val_loss"] == pytest.approx(result(run)["val_loss"])
        assert "--stem-stride 2, not 1" in refusal(
            capsys, train, older, "--stem-stride 1", main=main
        )
        assert_identical(weights(train(older, main=main) / LAST), weights(Path("unedited", LAST)))
        train("inherits", "--stem-stride 7 --max-steps 2", main=main)
        assert_identical(weights(train("inherits", main=main) / LAST), weights(run / LAST))


def test_own_model(holds_everywhere):
    run = holds_everywhere("Own model", LEARN)
    assert weights(run / LAST)["3.weight"].shape == (64, 32, 3, 3) and result(run)["top1"] > 60
    assert result(run)["model"] == "Sequential"


@pytest.mark.parametrize("source", ["a state dict", "our checkpoint"])
def test_own_head(source, holds_everywhere, train, monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", stem_and_head)
    parent = train("parent") / LAST
    torch.save(weights(parent), "bare.pth")
    start = parent if source == "our checkpoint" else "bare.pth"
    state = weights(holds_everywhere("Own head", "--weights", start, "--lr 1e-5") / LAST)
    torch.testing.assert_close(
        state["conv1.weight"], weights(parent)["conv1.weight"], atol=1e-3, rtol=0
    )
    assert state["fc.1.weight"].any()


def test_own_augmentation(tiny, holds_everywhere, train):
    run = holds_everywhere("Own augmentation")
    assert metrics(run)[0]["train_loss"] != metrics(train("unedited"))[0]["train_loss"]


def test_own_data(tiny, holds_everywhere, train):
    run = holds_everywhere("Own data", LEARN)
    assert result(run)["top1"] > 50
    labels = [[row["label"] for row in predictions(each)] for each in (run, train("unedited"))]
    assert labels[0] == labels[1]


def test_freezing_the_backbone(tiny, holds_everywhere, train):
    start = weights(train("start", "--lr 0 --max-steps 1") / LAST)
    run = holds_everywhere("Freeze the backbone for an epoch")
    edit = EDITS["Freeze the backbone for an epoch"]
    with edited_copy("imagenet_elastic", edit, project=Path("again")) as load:
        first, second = weights(train("one", "--epochs 1", main=load()) / LAST), weights(run / LAST)
    assert_identical(first["0.weight"], start["0.weight"])
    assert not torch.equal(first["9.weight"], start["9.weight"])
    assert not torch.equal(second["0.weight"], start["0.weight"])


def test_an_ema(tiny, holds_everywhere, train):
    heads = [weights(train("start", "--lr 0 --max-steps 1") / LAST)["9.bias"]]
    with register_optimizer_step_post_hook(
        lambda optimizer, *_: heads.append(optimizer.param_groups[0]["params"][-1].detach().clone())
    ):
        unedited = train("unedited")
    mean = heads[0]
    for step, head in enumerate(heads[1:]):
        decay = (1 + step) / (10 + step)
        mean = decay * mean + (1 - decay) * head
    state = saved(holds_everywhere("An EMA of the weights"))
    assert_identical(state["live_weights"], weights(unedited / LAST))
    torch.testing.assert_close(state["state_dict"]["9.bias"], mean)


def test_distillation(tiny, holds_everywhere, train):
    teacher = train("teacher", LEARN)
    run = holds_everywhere("Distillation from a teacher", "--teacher", teacher / LAST)
    assert metrics(run)[0]["train_loss"] != metrics(train("unedited"))[0]["train_loss"]
    assert saved(run)["settings"]["teacher"] == str(teacher / LAST)


def test_own_optimizer(tiny, train, train_resume_and_evaluate, capsys):
    with edited_copy("imagenet_elastic", EDITS["Own optimizer"]) as load:
        run = train_resume_and_evaluate("--lr-schedule cosine", main=load())
    optimizer = saved(run)["optimizer"]
    assert optimizer["state"][0]["step"] == 10 and optimizer["state"][0]["square_avg"].any()
    rates = [0.001 * (1 + np.cos(np.pi * step / 10)) / 2 for step in (4, 9)]
    assert [row["lr"] for row in metrics(run)] == pytest.approx(rates)
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(rates[1])
    assert "create_optimizer" in refusal(capsys, train, "parts", "--epochs 3")


def test_own_loss(tiny, train):
    seen = []
    with edited_copy("imagenet_elastic", EDITS["Own loss"]) as load:
        main = load()
        hook = nn.modules.module.register_module_forward_hook(
            lambda layer, _, out: (
                seen.append(out) if type(layer) is nn.Linear and layer.training else None
            )
        )
        with hook:
            run = train("run", "-b 24 --epochs 1", main=main)
    order = np.random.default_rng([0, 1]).permutation(24)
    right = seen[-1].softmax(1)[torch.arange(24), order // 4]  # each class has four images
    focal = -((1 - right) ** 2 * right.log()).mean()
    assert metrics(run)[0]["train_loss"] == pytest.approx(focal.item(), rel=1e-4)


def test_own_metric(tiny, train):
    with edited_copy("imagenet_elastic", EDITS["Own metric"]) as load:
        run = train("run", "--epochs 4", main=load())
    labels, answers = zip(*((row["label"], row["prediction"]) for row in predictions(run)))
    assert 0 < result(run)["macro_f1"] == pytest.approx(f1_score(labels, answers, average="macro"))


class Noisy(Dataset):
    """Grey images whose brightness gives the class, augmented by all three usual generators."""

    targets = (0, 1) * 11

    def __len__(self):
        return 22

    def __getitem__(self, index):
        noise = torch.randn(1, 6, 10) + np.random.normal(0, 0.1) + random.gauss(0, 0.1)
        return index % 2 + 0.3 * noise.double(), np.int64(index % 2)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 2, stride=2), nn.ReLU())
        self.head = nn.Linear(60, 2)

    def forward(self, images):
        return self.head(self.features(images).view(len(images), -1))


def test_any_dataset_and_a_model_that_cannot_take_channels_last(
    train, train_resume_and_evaluate, folder, monkeypatch, capsys
):
    monkeypatch.setattr(script, "create_datasets", lambda _: (Noisy(), Noisy(), ["dark", "light"]))
    monkeypatch.setattr(script, "create_model", lambda *_: Viewing())
    run = train_resume_and_evaluate("--epochs 4 --lr 0.03 --balance-classes")
    assert result(run)["top1"] == 100
    assert [row["path"] for row in predictions(run)] == [str(index) for index in range(22)]
    assert "validation_transform" in refusal(capsys, predict, capsys, run / LAST, folder)


def test_floats_reach_the_model_unchanged_and_new_labels_stop_a_resume(
    tiny, train, monkeypatch, capsys
):
    data = TensorDataset(torch.randn(6, 3, 8, 8), torch.tensor([0, 1] * 3))
    data.targets = data.tensors[1]
    monkeypatch.setattr(script, "create_datasets", lambda _: (data, data, "ab"))
    run = train("run", "--max-steps 1")
    model = tiny_model("", 2)
    model.load_state_dict(weights(run / LAST))
    loss = F.cross_entropy(model.eval()(data.tensors[0]), data.tensors[1])
    assert result(run)["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    data.targets = [1] * 6
    assert "other files or labels" in refusal(capsys, train, "run")


def test_a_random_part_of_the_folder_is_the_same_on_every_start(
    tiny, train_resume_and_evaluate, monkeypatch
):
    whole_folder = script.create_datasets

    def create_datasets(args):
        train, val, classes = whole_folder(args)
        return random_split(train, [0.75, 0.25])[0], val, classes

    monkeypatch.setattr(script, "create_datasets", create_datasets)
    assert saved(train_resume_and_evaluate())["train_count"] == 18


def test_a_layer_in_eval_mode_stays_so(train_resume_and_evaluate, monkeypatch):
    def create_model(_, num_classes):
        model = tiny_model("", num_classes)
        model[1].eval()
        return model

    monkeypatch.setattr(script, "create_model", create_model)
    state = weights(train_resume_and_evaluate("-b 23") / LAST)  # the second batch has one image
    assert (state["1.num_batches_tracked"], state["5.num_batches_tracked"]) == (0, 2)


def test_a_loss_may_use_features_that_a_hook_keeps(train_resume_and_evaluate, monkeypatch):
    features = {}

    def create_model(_, num_classes):
        model = tiny_model("", num_classes)
        model[7].register_forward_hook(lambda _, __, output: features.update(last=output))
        return model

    def compute_loss(logits, labels, _):
        losses = F.cross_entropy(logits, labels, reduction="none")
        return (losses + 100 + features["last"].square().mean(1)).mean()

    monkeypatch.setattr(script, "create_model", create_model)
    monkeypatch.setattr(script, "compute_loss", compute_loss)
    assert metrics(train_resume_and_evaluate())[0]["train_loss"] > 100


def test_timms_rand_augment_resumes_exactly(tiny, train, train_resume_and_evaluate, monkeypatch):
    whole_folder = script.create_datasets

    def create_datasets(args):
        train, val, classes = whole_folder(args)
        train.transform.transforms.insert(1, timm.data.rand_augment_transform("rand-m9", {}))
        return train, val, classes

    monkeypatch.setattr(script, "create_datasets", create_datasets)
    run = train_resume_and_evaluate()
    monkeypatch.setattr(script, "create_datasets", whole_folder)
    assert metrics(run)[0]["train_loss"] != metrics(train("unedited"))[0]["train_loss"]


def test_a_weight_of_five_dimensions_trains(train, monkeypatch):
    layers = [nn.Unflatten(1, (1, 3)), nn.Conv3d(1, 6, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
    monkeypatch.setattr(script, "create_model", lambda *_: nn.Sequential(*layers))
    before = layers[1].weight.detach().clone()
    assert not torch.equal(weights(train("run") / LAST)["1.weight"], before)


UNUSUAL_FLAGS = """--- flags.py
     add("-a", "--arch", default="resnet18", help="a classifier of torchvision, or timm/NAME")
+    add("--tag", action="append", default=["base"])
+    add("--owner", required=True)
+    add("--extras", type=Path, nargs="+")
--- train.py
-    return build_arch(args, num_classes)
+    assert (args.tag, args.owner) == (["base", "a", "b"], "me")
+    assert args.extras == [Path("x"), Path("y")]
+    return build_arch(args, num_classes)
"""


def test_any_kind_of_flag_is_inherited(tiny, train, folder, capsys):
    given = "--tag a --tag b --owner me --extras x y"
    with edited_copy("imagenet_elastic", UNUSUAL_FLAGS) as load:
        main = load()
        with pytest.raises(SystemExit):
            train("run", main=main)
        assert "required: --owner" in capsys.readouterr().err
        train("run", given, "--max-steps 1", main=main)
        train("run", given, "--max-steps 2", main=main)
        assert "--tag" in refusal(capsys, train, "run", "--tag a", main=main)
        run = train("run", main=main)
        assert main(words(folder, CPU, "--evaluate", run))["top1"] == result(run)["top1"]
        assert_predicts_as_it_validated(run, folder, capsys, load("predict.py"))


NOISE = [v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()]


@pytest.mark.parametrize("more", [NOISE, [v2.RandomApply(NOISE, 0.2)]])
@pytest.mark.parametrize("workers", [0, 1])
def test_floats_beside_bytes_stop_the_run(more, workers, tiny, train, monkeypatch, capsys):
    whole_folder = script.create_datasets

    def create_datasets(args):
        train, val, classes = whole_folder(args)
        train.transform.transforms += more
        return train, val, classes

    monkeypatch.setattr(script, "create_datasets", create_datasets)
    assert "only uint8 is normalised" in refusal(capsys, train, "run", "-j", workers)
    more = [*more, v2.ToDtype(torch.uint8, scale=True)]  # as the message advises
    assert result(train("run"))["val_count"] == 13


def trim_the_border(image):
    return image.crop(image.getbbox())


@pytest.mark.parametrize("more", [ImageOps.invert, ImageOps.autocontrast, trim_the_border])
def test_prediction_goes_through_an_own_validation_transform(
    more, tiny, train, folder, monkeypatch, capsys
):
    usual = script.validation_transform
    with monkeypatch.context() as patch:
        patch.setattr(
            script,
            "validation_transform",
            lambda args: v2.Compose([more, usual(args)]),
        )
        run = train("run")
        assert_predicts_as_it_validated(run, folder, capsys, None)
        export = load_script("imagenet_elastic/export.py").main
        assert "does more" in refusal(capsys, export, words(run, "model.safetensors"))
    for flags in ("", "--image-size 32", "--image-size 48"):
        assert "validation_transform" in refusal(capsys, predict, capsys, run, folder, flags)
        evaluation = words(folder, CPU, "--evaluate", run, flags)
        assert "validation_transform" in refusal(capsys, script.main, evaluation)


def test_a_transform_that_bypasses_the_seam_is_evaluated_but_not_predicted(
    tiny, train_resume_and_evaluate, folder, monkeypatch, capsys
):
    whole_folder = script.create_datasets

    def create_datasets(args):
        train, val, classes = whole_folder(args)
        val.transform = v2.Resize((32, 32))
        return train, val, classes

    monkeypatch.setattr(script, "create_datasets", create_datasets)
    run = train_resume_and_evaluate()
    assert "validation_transform" in refusal(
        capsys, predict, capsys, run, folder, "--image-size 32"
    )


def test_a_model_that_was_edited_in_mid_run_does_not_resume(train, monkeypatch, capsys):
    monkeypatch.setattr(torchvision.models, "get_model", stem_and_head)
    train("run", "--max-steps 7")
    usual = script.create_model

    def create_model(*given):
        model = usual(*given)
        model.conv1.stride = (7, 7)
        return model

    monkeypatch.setattr(script, "create_model", create_model)
    assert "checkpoint's outputs" in refusal(capsys, train, "run")

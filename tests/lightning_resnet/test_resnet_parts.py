import copy
import random
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision

from resnet_data import Data, validation_keys
from resnet_datamodule import DataModule
from resnet_flags import settle_batch
from resnet_machine import has_batch_norm
from resnet_models import MODELS, ScaledResNet
from resnet_module import Classifier
from resnet_optim import TFRMSprop
from resnet_report import Report
from resnet_run import Run
from support import refusal, words
from support.resnet import script

NEWER = ("given", "val_fraction")  # than the first release


def flags(*parts):
    return script.parse_args(words(*parts))


@pytest.mark.parametrize("name", MODELS)
def test_each_model_has_torchvisions_tensors(name):
    with torch.device("meta"):
        pair = (
            ScaledResNet(name, 7, "batch", 32, "standard", 64),
            torchvision.models.get_model(name, num_classes=7),
        )
    ours, theirs = ({key: value.shape for key, value in each.state_dict().items()} for each in pair)
    assert ours == theirs


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_loss_and_gradient_are_cross_entropys(smoothing):
    module = Classifier(list("abc"), 1, width=16, label_smoothing=smoothing)
    twin, images, labels = (
        copy.deepcopy(module),
        torch.randn(4, 3, 32, 32),
        torch.tensor([0, 1, 2, 0]),
    )
    loss = module.training_step([images, labels], 0)["loss"]
    logs = F.log_softmax(twin(images), 1)
    by_hand = -((1 - smoothing) * logs[range(4), labels] + smoothing * logs.mean(1)).mean()
    torch.testing.assert_close(loss, by_hand)
    gradients = (
        torch.autograd.grad(each, m.model.fc.weight)
        for each, m in ((loss, module), (by_hand, twin))
    )
    torch.testing.assert_close(*gradients)


def test_tf_rmsprop_is_the_numpy_form():
    draws = np.random.default_rng(0)
    w, s, b = draws.normal(size=5), np.ones(5), np.zeros(5)
    weight = torch.tensor(w, requires_grad=True)
    optimizer = TFRMSprop([weight], lr=0, alpha=0.9, eps=0.1, momentum=0.8, weight_decay=0.01)
    for rate in (0.1, 0.3, 0.05):
        weight.grad = torch.tensor(draws.normal(size=5))
        g = weight.grad.numpy() + 0.01 * w
        s = 0.9 * s + 0.1 * g**2
        b = 0.8 * b + rate * g / np.sqrt(s + 0.1)
        w = w - b
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    np.testing.assert_allclose(weight.detach(), w)


@pytest.mark.parametrize("name", ["sgd", "sgd_combined", "adamw", "rmsprop", "rmsprop_tf"])
def test_only_parameters_of_two_dimensions_or_more_decay(name):
    module = Classifier(list("ab"), 1, width=16, optimizer=name, lr=0.1, weight_decay=0.5)
    before = copy.deepcopy(module)
    for weight in module.parameters():
        weight.grad = torch.zeros_like(weight)
    module.build_optimizer().step()
    for old, new in zip(before.parameters(), module.parameters()):
        assert torch.equal(old, new) == (old.ndim == 1)


@pytest.mark.parametrize(
    ("generation", "norm", "expected"),
    [
        (9, "batch", "fp16"),
        (9, "group", "bf16"),
        (8, "none", "bf16"),
        (7, "group", "fp16"),
        (6, "batch", "fp32"),
    ],
)
def test_on_cuda_batch_norm_takes_fp16(generation, norm, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    model = ScaledResNet("resnet18", 2, norm, 4, "small", 16)
    assert script.precision_for(flags(), has_batch_norm(model)) == expected
    assert script.precision_for(flags("--precision bf16"), True) == "bf16"


def test_an_optimizer_that_leaves_a_parameter_out_is_refused(monkeypatch):
    module = Classifier(list("ab"), 1, width=16)
    head_only = torch.optim.SGD(module.model.fc.parameters())
    monkeypatch.setattr(module, "build_optimizer", lambda: head_only)
    with pytest.raises(ValueError, match=r"build_optimizer leaves out model\.conv1\.weight"):
        module.configure_optimizers()


@pytest.mark.filterwarnings("ignore")  # as `main` would
def test_a_plain_namespace_still_makes_a_run(folder):
    parsed = flags("--width 16 --image-size 16 --batch-size 6 --device cpu --precision fp32")
    released = {name: value for name, value in vars(parsed).items() if name not in NEWER}
    released.update(data="imagenet", imagenet_data_path=folder, max_steps=1, output=Path("run"))
    for more in ({}, {"resume": True, "max_steps": 2}):
        args = Namespace(**{**released, **more})
        with Run(args, script.fit_to_machine(args)) as run:
            trainer = script.build_trainer(run, Report(run))
            saved = run.checkpoint_path if args.resume else None
            trainer.fit(run.module, DataModule(run.data), ckpt_path=saved)
            assert run.finish(run.module.val_scores, 0.0, 0)["val_count"] == 13
    assert torch.load("run/last.ckpt", weights_only=True)["step"] == 2


@pytest.mark.parametrize("seed", range(20))
def test_the_samplers_give_each_image_once(seed):
    draw = random.Random(seed)
    world, micro, count = draw.randint(1, 4), draw.randint(1, 5), draw.randint(1, 30)
    shares = [list(validation_keys(count, micro, rank, world)) for rank in range(world)]
    assert len({len(share) for share in shares}) == 1
    assert sorted(index for share in shares for _, index in share if index >= 0) == list(
        range(count)
    )

    args = flags("--data generated --image-size 8 --seed", seed, "--batch-size", micro)
    settle_batch(args, world)
    data, stop = Data(args, print), draw.randrange(20)
    before = list(data.training_keys(20, 0, 1))[: stop * args.global_batch_size]
    after = [key for rank in range(world) for key in data.training_keys(20 + stop, rank, world)]
    assert sorted(before + after) == [(1, index) for index in range(len(data.train))]


def test_flags_override_a_preset_and_its_global_batch_holds_at_any_replica_count():
    for replicas in (1, 8):
        args = flags("--config resnet50 --imagenet-data-path . --epochs 3")
        settle_batch(args, replicas)
        assert (args.lr, args.weight_decay, args.epoch) == (2.0, 1e-4, 3)
        assert args.micro_batch_size * args.gradient_accumulation * replicas == 16416
    args = flags("--config torchvision-v2 --imagenet-data-path . --gradient-accumulation 2")
    settle_batch(args, 1)
    assert (args.global_batch_size, args.trivial_augment, args.cutmix_alpha) == (256, True, 1)


@pytest.mark.parametrize("seed", range(15))
def test_a_file_says_what_the_same_flags_say(seed):
    draw = random.Random(seed)
    choices = {"lr": "1e-4", "epochs": "010", "precision": "16.32", "lr-epoch-decay": "[3, 6.5]"}
    choices |= {"trivial-augment": "Yes", "norm-type": "none", "weight-decay": "'5E-4'"}
    chosen = dict(draw.sample(sorted(choices.items()), 4))
    lines = [
        f"{key.replace('-', draw.choice('-_'))}: {value}  # why" for key, value in chosen.items()
    ]
    text = draw.choice(["\n", "\r\n"]).join(lines)
    Path("mine.yaml").write_bytes(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
    plain = [f"--{key} {value}".replace("Yes", "") for key, value in chosen.items()]
    expected = flags(*(each.translate(str.maketrans("", "", "[],'")) for each in plain))
    assert flags("--config mine.yaml") == Namespace(**{**vars(expected), "config": "mine.yaml"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("label_smothing: 0.1", "the nearest is label-smoothing"),
        ("model: resnet_50", "the nearest is resnet50"),
        ("stem: POOLED", "the nearest is pooled"),
        ("epoch: 2.5", "line 1: epoch"),
        ("lr: true", "line 1: lr"),
        ("lr: [1, 2]", "single value"),
        ("lr:", "single value"),
        ("lr: -1", "from 0"),
        ("wandb: maybe", "true or false"),
        ("lr: 1\nlr: 2", "twice"),
        ("lr: [", "not YAML"),
        ("", "flag: value"),
    ],
)
def test_a_wrong_file_gets_a_short_error(text, cause, capsys):
    Path("mine.yaml").write_text(text)
    assert cause in refusal(capsys, flags, "--config mine.yaml")

import copy
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision

from support import load_script, refusal, words
from support.resnet import Classifier, resnet_module, script

models = load_script("lightning_resnet/model.py")
TFRMSprop = load_script("lightning_resnet/resnet_optim.py").TFRMSprop
parse_args = load_script("lightning_resnet/flags.py").parse_args


def flags(*parts):
    return parse_args(words(*parts))


@pytest.mark.parametrize("name", models.MODELS)
def test_each_model_has_torchvisions_tensors(name):
    with torch.device("meta"):
        pair = (
            models.ScaledResNet(name, 7, "batch", 32, "standard", 64),
            torchvision.models.get_model(name, num_classes=7),
        )
    ours, theirs = ({key: value.shape for key, value in each.state_dict().items()} for each in pair)
    assert ours == theirs


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_loss_and_gradient_are_cross_entropys(smoothing):
    module = Classifier(list("abc"), width=16, label_smoothing=smoothing)
    twin, images, labels = (
        copy.deepcopy(module),
        torch.randn(4, 3, 32, 32),
        torch.tensor([0, 1, 2, 0]),
    )
    module.log = lambda *_: None  # there is no Trainer
    loss = module.training_step([images, labels])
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
    module = Classifier(list("ab"), width=16, optimizer=name, lr=0.1, weight_decay=0.5)
    before = copy.deepcopy(module)
    for weight in module.parameters():
        weight.grad = torch.zeros_like(weight)
    resnet_module.create_optimizer(module.model, module.args).step()
    for old, new in zip(before.parameters(), module.parameters()):
        assert torch.equal(old, new) == (old.ndim == 1)


def test_flags_override_a_preset_and_its_global_batch_holds_at_any_replica_count():
    for replicas in (1, 8):
        args = flags("--config resnet50 --imagenet-data-path . --epochs 3 --replicas", replicas)
        assert (args.lr, args.weight_decay, args.epoch) == (2.0, 1e-4, 3)
        assert args.micro_batch_size * args.gradient_accumulation * replicas == 16416
    args = flags("--config torchvision-v2 --imagenet-data-path . --gradient-accumulation 2")
    assert (args.global_batch_size, args.trivial_augment, args.cutmix_alpha) == (256, True, 1)
    assert not flags("--config torchvision-v2 --data . --no-trivial-augment").trivial_augment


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
    assert vars(flags("--config mine.yaml")) == {**vars(expected), "config": "mine.yaml"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("label_smothing: 0.1", "the nearest is --label-smoothing"),
        ("model: resnet_50", "resnet50"),
        ("stem: POOLED", "pooled"),
        ("epoch: 2.5", "--epoch"),
        ("lr: true", "--lr"),
        ("lr: [1, 2]", "arguments: 2"),
        ("lr:", "--lr"),
        ("lr: -1", "0 or more"),
        ("wandb: maybe", "true or false"),
        ("lr: 1\nlr: 2", "twice"),
        ("warmup-epoch: 1\nwarmup_epoch: 2", "twice"),
        ("lr: [", "not YAML"),
        ("", "flag: value"),
    ],
)
def test_a_wrong_file_gets_a_short_error(text, cause, capsys):
    Path("mine.yaml").write_text(text)
    assert cause in refusal(capsys, script.main, words("--config mine.yaml --data generated"))

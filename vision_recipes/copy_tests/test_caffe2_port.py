"""Run `pytest` after an edit. It needs no download and no GPU."""

import pytest
import torch
from torch import nn

import make_db
import train
from optimizer import Caffe2SGD

DATA = "--test_data val_lmdb --workers 0 --device cpu --precision fp32"
NETWORK = "--num_layers 18 --resnext_width_per_group 2 --image_size 32"
RECIPE = "--num_epochs 6 --batch_size 8 --base_learning_rate 0.002"


def test_the_network_learns_and_its_checkpoint_scores_the_same(colours: None) -> None:
    make_db.main(["data/train", "train_lmdb"])
    make_db.main(["data/val", "val_lmdb"])
    result = train.main(f"--train_data train_lmdb {DATA} {NETWORK} {RECIPE}".split())
    assert result["top1"] > 60

    again = train.main([*DATA.split(), "--evaluate", str(result["checkpoint"])])
    assert again["val_loss"] == pytest.approx(result["val_loss"], abs=1e-4)


def test_weights_and_scales_decay_but_biases_do_not() -> None:
    network = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    for parameter in network.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)  # so that only the decay moves it
    optimizer = Caffe2SGD(network, weight_decay=0.5)
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    optimizer.step()

    decayed = 1 - 1.9 * 0.1 * 0.5  # Nesterov's first step is 1 + momentum times a plain one
    values = {name: parameter.item() for name, parameter in network.named_parameters()}
    expected = {"0.weight": decayed, "0.bias": 1, "1.weight": decayed, "1.bias": 1}
    assert values == pytest.approx(expected)

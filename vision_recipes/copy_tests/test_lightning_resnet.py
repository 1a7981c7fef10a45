"""Run `pytest` after an edit. It needs no download and no GPU."""

import math

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

import train

DATA = "--data data --workers 0 --device cpu --precision fp32"
RECIPE = "--width 16 --image-size 16 --batch-size 12 --lr 0.02"  # 8 steps an epoch


def test_the_model_learns_and_its_checkpoint_scores_the_same(colours: None) -> None:
    result = train.main(f"{DATA} {RECIPE} --epochs 4".split())
    assert result["top1"] > 90

    again = train.main([*DATA.split(), "--evaluate", str(result["checkpoint"])])
    assert again["val_loss"] == pytest.approx(result["val_loss"], abs=1e-4)


def test_the_learning_rate_follows_the_cosine_at_every_step(colours: None) -> None:
    used = []  # what the optimizer really holds, whatever is logged
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"])
    ):
        train.main(f"{DATA} {RECIPE} --epochs 1 --lr-schedule cosine".split())
    cosine = [0.02 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    assert used == pytest.approx(cosine)

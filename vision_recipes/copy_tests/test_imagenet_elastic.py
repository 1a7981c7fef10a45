"""Run `pytest` after an edit. It needs no download and no GPU."""

import pytest

import train

DATA = "data --workers 0 --device cpu --precision fp32"
MODEL = "--arch shufflenet_v2_x0_5 --image-size 32"
RECIPE = "--epochs 6 --batch-size 8 --lr 0.005 --lr-schedule cosine"


def test_the_model_learns_and_a_resume_changes_nothing(colours: None) -> None:
    result = train.main(f"{DATA} {MODEL} {RECIPE} --output whole".split())
    assert result["top1"] > 60

    train.main(f"{DATA} {MODEL} {RECIPE} --output stopped --max-steps 17".split())
    resumed = train.main(f"{DATA} {MODEL} {RECIPE} --output stopped".split())
    assert resumed["val_loss"] == pytest.approx(result["val_loss"], rel=1e-5)

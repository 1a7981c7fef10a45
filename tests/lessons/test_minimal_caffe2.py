"""caffe2_port/minimal.py, against the whole recording that its numbers come from."""

import numpy as np
import pytest

from support import load_script
from support.caffe2 import recorded

lesson = load_script("caffe2_port/minimal.py")


def test_its_numbers_are_those_that_caffe2_gave():
    meta, arrays = recorded("train_resnet18_1x8d")
    names, counts = zip(*meta["sampled"])
    bias = arrays["last"][np.repeat(names, counts) == "last_out_L10_b"]
    np.testing.assert_allclose(lesson.RECORDED_BIAS, bias, atol=1e-7)
    np.testing.assert_allclose(
        lesson.RECORDED_LOSSES, [step["loss"][0] for step in meta["steps"]], atol=1e-6
    )
    np.testing.assert_allclose(
        lesson.LEARNING_RATES, [step["learning_rate"] for step in meta["steps"]], rtol=1e-6
    )


def test_only_the_right_port_reproduces_them(capsys):
    errors = lesson.main()
    assert errors["Caffe2SGD"] < 0.02 and errors["torch.optim.SGD"] > 0.3
    steps = [line.split() for line in capsys.readouterr().out.splitlines() if "in Caffe2" in line]
    losses = [float(words[5]) for words in steps[5:]]
    assert losses == pytest.approx(lesson.RECORDED_LOSSES, abs=3e-4)

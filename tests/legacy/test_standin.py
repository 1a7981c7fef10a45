"""The mock refuses what PopTorch refuses. Otherwise passing over it would prove nothing."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_identical, load_script, refusal, words


@pytest.fixture
def poptorch(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("standin"))
    yield importlib.import_module("poptorch")
    for name in [name for name in sys.modules if name.startswith("poptorch")]:
        del sys.modules[name]


@pytest.fixture
def build(poptorch):
    class Model(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return y, poptorch.identity_loss(y.square(), reduction="mean")

    def build(accumulation=1, stages=1, iterations=1):
        model = Model(nn.Linear(2, 2), nn.Linear(2, 2))
        if stages == 2:
            poptorch.BeginBlock(model[1], ipu_id=1)
        options = poptorch.Options().deviceIterations(iterations)
        options.Training.gradientAccumulation(accumulation)
        optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
        return model, options, optimizer, poptorch.trainingModel(model, options, optimizer)

    return build


def test_unknown_names_and_arguments(poptorch):
    with pytest.raises(AttributeError):
        poptorch.Options().gradientAccumulation(2)
    with pytest.raises(TypeError):
        poptorch.optim.AdamW([torch.zeros(1)], lr=1, velocity_scaling=2)
    with pytest.raises(TypeError):
        poptorch.identity_loss(torch.zeros(1))


def test_frozen_options(build):
    options = build()[1]
    for change in (options.deviceIterations, options.Training.gradientAccumulation):
        with pytest.raises(AttributeError, match="frozen"):
            change(2)


def test_a_wrong_combined_batch_and_changed_shapes(poptorch, build):
    executor = build(accumulation=2, iterations=3)[3]
    with pytest.raises(poptorch.Error, match="multiple of 6"):
        executor(torch.zeros(8, 2))
    executor(torch.zeros(12, 2))
    with pytest.raises(poptorch.Error, match="compiled for"):
        executor(torch.zeros(6, 2))


def test_accumulation_in_inference_and_too_little_for_a_pipeline(poptorch, build):
    model, options, _, executor = build(accumulation=2, stages=2)
    with pytest.raises(poptorch.Error, match="cannot accumulate"):
        poptorch.inferenceModel(model, options)
    with pytest.raises(poptorch.Error, match="accumulation of 3"):
        executor(torch.zeros(2, 2))


def test_missing_operators_and_taken_ipus(poptorch, build):
    class Attends(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    executor, other = poptorch.inferenceModel(Attends()), build()[3]
    with pytest.raises(poptorch.Error, match="cannot run"):
        executor(torch.zeros(1, 2, 2))
    with pytest.raises(poptorch.Error, match="detach first"):
        other(torch.zeros(1, 2))


def test_a_convolution_casts_its_weights_but_linear_refuses_mixed_types(poptorch):
    images = torch.zeros(1, 3, 2, 2).half()
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))
    with pytest.raises(poptorch.Error, match="must have the same dtype"):
        poptorch.inferenceModel(model.eval())(images)
    model[3].register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    executor = poptorch.inferenceModel(model)
    torch.testing.assert_close(executor(images), model(images.float()))
    executor.destroy()


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_pooling_needs_its_stride(pool, poptorch):
    class Pools(nn.Module):
        def forward(self, x):
            return pool(x, 2, *self.stride)

    model, images = Pools(), torch.randn(1, 1, 4, 4)
    executor = poptorch.inferenceModel(model)
    model.stride = []
    with pytest.raises(poptorch.Error, match="needs its stride"):
        executor(images)
    model.stride = [2]
    assert_identical(executor(images), pool(images, 2))


def test_the_ipu_model_has_no_replication(poptorch, monkeypatch):
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    executor = poptorch.inferenceModel(nn.Identity(), poptorch.Options().replicationFactor(2))
    with pytest.raises(poptorch.Error, match="no replication"):
        executor(torch.zeros(2, 2))


def test_the_last_batch_is_dropped_and_only_the_final_micro_batch_returned(poptorch, build):
    _, options, _, executor = build(accumulation=3)
    (batch,) = poptorch.DataLoader(options, torch.zeros(11, 2), batch_size=2)
    assert (len(batch), len(executor(batch)[0])) == (6, 2)


def test_it_trains_as_pytorch_does_and_keeps_the_old_rate_until_told(build):
    model, _, optimizer, executor = build(accumulation=2)
    twin, rows = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(4, 2)
    twin.load_state_dict(model.state_dict())
    twin(rows).square().mean().backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    optimizer.param_groups[0]["lr"] = 0
    executor(rows)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    executor.setOptimizer(optimizer)
    before = model[0].weight.clone()
    executor(rows)
    assert_identical(model[0].weight, before)


@pytest.mark.parametrize(
    ("script", "flags", "missing"),
    [
        ("cifar_resnet/train_ipu.py", "", "Poplar SDK"),
        ("cifar_resnet/train_horovod.py", "", "Horovod"),
        ("lightning_resnet/train_ipu.py", "", "Poplar SDK"),
        ("dino_linear/train_ipu.py", "--data_path . --pretrained_weights vit.pth", "Poplar SDK"),
    ],
)
def test_without_the_back_end_help_works_and_a_run_says_what_is_missing(
    script, flags, missing, capsys
):
    main = load_script(script).main
    with pytest.raises(SystemExit) as ended:
        main(["--help"])
    assert ended.value.code == 0
    assert missing in refusal(capsys, main, words(flags))

"""A graphed step must equal the eager one. Without a GPU, a mock replays the step's operators."""

from pathlib import Path

import pytest
import torch

from support import assert_identical, load_script, refusal, untimed_metrics, weights, words
from support.cifar import narrow_recipes
from support.graphs import mock_cuda_graphs

script = load_script("cifar_resnet/train.py")
cuda_graph = load_script("cifar_resnet/cuda_graph.py")


@pytest.fixture
def train(cifar):
    """Ten steps: five at 24 px and five at 32, each with its own learning rate."""

    def run(output, *flags, device="--device cpu --precision fp32"):
        job = "--recipe standard --epochs 2 --batch-size 12 --cuda-graphs --data-dir"
        with narrow_recipes():
            script.main(words(job, cifar, device, "--output", output, *flags))
        return weights(f"{output}/checkpoint-instance-0.pt"), untimed_metrics(Path(output))

    return run


@pytest.fixture
def graphs(monkeypatch):
    return mock_cuda_graphs(monkeypatch, script)


@pytest.fixture
def never_recorded(train, graphs, monkeypatch):
    """The same steps, with the learning rate as a tensor, and each run by Python."""
    with monkeypatch.context() as patch:
        patch.setattr(cuda_graph, "WARM_UP_CALLS", 99)
        return train("eager")


def test_replays_equal_eager_steps_on_new_images_and_learning_rates(train, graphs, never_recorded):
    assert_identical(train("graphed"), never_recorded)
    assert [graph.replays for graph in graphs] == [3, 3]


def test_the_comparison_notices_a_learning_rate_that_is_a_python_float(
    train, never_recorded, monkeypatch
):
    def set_as_floats(trainer, rate):
        for group, ratio in zip(trainer.optimizer.param_groups, trainer.lr_factors):
            group["lr"] = rate * ratio

    monkeypatch.setattr(script.Trainer, "set_learning_rates", set_as_floats)
    frozen, eager = train("graphed")[0]["head.weight"], never_recorded[0]["head.weight"]
    assert (frozen - eager).abs().max() > 1e-3


def test_a_graphed_run_resumes_exactly(train, graphs, never_recorded):
    train("parts", "--max-steps 4")
    assert_identical(train("parts", "--resume"), never_recorded)


def test_a_loss_that_waits_for_the_gpu_names_the_flag(train, graphs, monkeypatch, capsys):
    plain = script.compute_loss
    monkeypatch.setattr(script, "compute_loss", lambda x, *rest: plain(x, *rest) + x.sum().item())
    assert "Leave out --cuda-graphs" in refusal(capsys, train, "run")


def test_graphs_are_opt_in(cifar, graphs):
    script.main(words("--recipe quick --batch-size 12 --device cpu --data-dir", cifar))
    assert graphs == []


def test_fp16_runs_eagerly_and_says_so(train, graphs, monkeypatch, capsys):
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))
    monkeypatch.setattr(script, "create_model", lambda *_: linear)
    train("run", "--precision fp16 --lr 0.001")
    assert graphs == [] and "no effect in fp16" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
def test_on_a_gpu_graphed_equals_eager_and_a_resume_is_exact(train, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # other tests may have set it
    graphed = train("graphed", device="--device cuda")
    assert "no effect" not in capsys.readouterr().out
    train("resumed", "--max-steps 4", device="--device cuda")
    assert_identical(train("resumed", "--resume", device="--device cuda")[0], graphed[0])
    monkeypatch.setattr(cuda_graph, "WARM_UP_CALLS", 99)
    assert_identical(train("eager", device="--device cuda"), graphed)

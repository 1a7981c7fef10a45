"""A graphed step must equal the eager one. Without a GPU, a mock replays the step's operators."""

import random
from pathlib import Path

import pytest
import torch

import cuda_graph
from cuda_graph import GraphedStep
from plumbing import UsageError
from support import assert_identical, load_script, untimed_metrics, weights, words
from support.graphs import mock_cuda_graphs

script = load_script("cifar_resnet/train.py")


@pytest.fixture
def train(cifar):
    """Ten steps: five at 24 px and five at 32, each with its own learning rate."""

    def run(output, *flags, device="--device cpu --precision fp32"):
        job = "--recipe standard --epochs 2 --batch-size 12 --num-replicas 1 --data-dir"
        script.main(words(job, cifar, device, "--output", output, *flags))
        return weights(f"{output}/checkpoint-instance-0.pt"), untimed_metrics(Path(output))

    return run


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(script, "uses_graphs", lambda args, device: not args.no_cuda_graphs)
    return mock_cuda_graphs(monkeypatch)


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
    rates = []
    schedule, apply = script.learning_rate, script.set_learning_rate
    monkeypatch.setattr(script, "learning_rate", lambda *a: rates.append(schedule(*a)) or rates[-1])
    monkeypatch.setattr(script, "set_learning_rate", lambda sgd, _: apply(sgd, rates[-1]))
    frozen, eager = train("graphed")[0]["head.weight"], never_recorded[0]["head.weight"]
    assert (frozen - eager).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        (lambda logits: 0 * logits.sum().item(), "waits for the GPU"),
        (lambda logits: 0 * logits[logits > 0].sum(), "waits for the GPU"),
        (lambda logits: 0 * random.random(), "draws random numbers"),
    ],
)
def test_a_loss_that_cannot_be_recorded_runs_eagerly_with_a_note(
    term, cause, train, graphs, monkeypatch, capsys
):
    plain = script.compute_loss
    monkeypatch.setattr(script, "compute_loss", lambda x, *rest: plain(x, *rest) + term(x))
    graphed = train("graphed", "--max-steps 4")[0]
    printed = capsys.readouterr().out
    assert printed.count(cause) == 1 and "compute_loss" in printed and graphs == []
    eager = train("eager", "--max-steps 4 --no-cuda-graphs")[0]
    torch.testing.assert_close(graphed, eager, atol=1e-3, rtol=1e-3)


def test_a_failed_recording_neither_loses_nor_repeats_its_step(graphs, capsys):
    total, calls = torch.zeros(()), []

    def step(value):
        calls.append(total.add_(value))
        if len(calls) == 3:
            total.item()
        return (total.clone(),)

    graphed = GraphedStep(step)
    assert [graphed(torch.tensor(n))[0].item() for n in range(1, 6)] == [1, 3, 6, 10, 15]
    assert capsys.readouterr().out.count("runs eagerly") == 1


def test_a_failed_recording_that_spoils_the_device_names_the_flag(graphs):
    calls = []

    def step(value):
        calls.append(value)
        if len(calls) > 2:
            raise RuntimeError("operation failed due to a previous error during capture")
        return (value,)

    graphed = GraphedStep(step)
    with pytest.raises(UsageError, match="--no-cuda-graphs"):
        for _ in range(3):
            graphed(torch.zeros(1))


def test_an_optimizer_that_counts_its_steps_on_the_host_is_not_recorded(capsys):
    assert GraphedStep(print, torch.optim.AdamW([torch.zeros(1)])).eager
    assert "capturable=True" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "device", "expected"),
    [
        ("", "cuda", True),
        ("", "cpu", False),
        ("--no-cuda-graphs", "cuda", False),
        ("--num-replicas 2", "cuda", False),
        ("--precision fp16", "cuda", False),
    ],
)
def test_graphs_are_the_default_for_one_process_on_cuda(flags, device, expected):
    args = script.parse_args(words("--num-replicas 1", flags))
    assert script.uses_graphs(args, torch.device(device)) == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
def test_on_a_gpu_graphed_equals_eager_and_a_resume_is_exact(train, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # other tests may have set it
    graphed = train("graphed", device="--device cuda")
    assert "eagerly" not in capsys.readouterr().out
    train("resumed", "--max-steps 4", device="--device cuda")
    assert_identical(train("resumed", "--resume", device="--device cuda")[0], graphed[0])
    monkeypatch.setattr(cuda_graph, "WARM_UP_CALLS", 99)
    assert_identical(train("eager", device="--device cuda"), graphed)

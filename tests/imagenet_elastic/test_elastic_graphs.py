"""A graphed step must equal the eager one. Without a GPU, a mock replays the step's operators."""

import pytest
import torch

import cuda_graph
from support import assert_identical, untimed_metrics, weights, words
from support.elastic import LAST, script
from support.graphs import mock_cuda_graphs

# Each step has its own learning rate. Eight have a full batch, and two a short one.
RECIPE = "--lr-schedule cosine --warmup-epochs 1"


@pytest.fixture
def outcome(tiny, train):
    def run(output, *flags):
        folder = train(output, RECIPE, *flags)
        return weights(folder / LAST), untimed_metrics(folder)

    return run


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(script, "uses_graphs", lambda args, *_: not args.no_cuda_graphs)
    return mock_cuda_graphs(monkeypatch)


@pytest.fixture
def never_recorded(outcome, monkeypatch):
    """The same steps, with the learning rate as a tensor, and each run by Python."""

    def run(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(cuda_graph, "WARM_UP_CALLS", 99)
            return outcome("eager", *flags)

    return run


@pytest.mark.parametrize("flags", ["", "--precision fp16", "--optimizer adamw --head-lr-factor 5"])
def test_replays_equal_eager_steps_on_new_images_and_learning_rates(
    flags, outcome, graphs, never_recorded
):
    assert_identical(outcome("graphed", flags), never_recorded(flags))
    assert [graph.replays for graph in graphs] == [6]


def test_the_comparison_notices_a_learning_rate_that_is_a_python_float(
    outcome, graphs, never_recorded, monkeypatch
):
    eager = never_recorded()[0]["9.weight"]
    rates = []
    schedule, apply = script.learning_rate, script.set_learning_rate
    monkeypatch.setattr(script, "learning_rate", lambda *a: rates.append(schedule(*a)) or rates[-1])
    monkeypatch.setattr(script, "set_learning_rate", lambda sgd, _: apply(sgd, rates[-1]))
    assert (outcome("graphed")[0]["9.weight"] - eager).abs().max() > 1e-3


def test_accumulated_steps_are_not_recorded(outcome, graphs):
    flags = "-b 3 --global-batch-size 6"
    assert_identical(outcome("graphed", flags), outcome("eager", flags, "--no-cuda-graphs"))
    assert graphs == []


def test_a_model_that_reads_a_value_back_runs_eagerly_with_a_note(
    outcome, graphs, monkeypatch, capsys
):
    def create_model(args, num_classes):
        model = script.build_arch(args, num_classes)
        model.register_forward_hook(lambda _, __, logits: logits + 0 * logits.max().item())
        return model

    expected = outcome("eager", "--no-cuda-graphs")
    monkeypatch.setattr(script, "create_model", create_model)
    torch.testing.assert_close(outcome("graphed"), expected, rtol=1e-4, atol=1e-4)
    printed = capsys.readouterr().out
    assert printed.count("runs eagerly") == 1 and "create_model" in printed and graphs == []


@pytest.mark.parametrize(
    ("flags", "device", "ranks", "expected"),
    [
        ("", "cuda", 1, True),
        ("", "cpu", 1, False),
        ("", "cuda", 2, False),
        ("--no-cuda-graphs", "cuda", 1, False),
    ],
)
def test_graphs_are_the_default_for_one_process_on_cuda(flags, device, ranks, expected):
    args = script.parse_args(words("data", flags))
    assert script.uses_graphs(args, torch.device(device), ranks) == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_on_a_gpu_graphed_equals_eager_and_a_resume_is_exact(
    optimizer, outcome, never_recorded, monkeypatch, capsys
):
    monkeypatch.setattr(script, "tune", lambda _: None)  # autotuning may choose other kernels
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    flags = f"--device cuda --precision auto --optimizer {optimizer}"
    graphed = outcome("graphed", flags)
    assert "eagerly" not in capsys.readouterr().out
    outcome("resumed", flags, "--max-steps 4")
    assert_identical(outcome("resumed", flags)[0], graphed[0])
    assert_identical(never_recorded(flags), graphed)

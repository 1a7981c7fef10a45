"""A graphed step must equal the eager one. Without a GPU, a mock replays the step's operators."""

import pytest
import torch

from support import assert_identical, load_script, refusal, untimed_metrics, weights
from support.edits import documented_edits, edited_copy
from support.elastic import LAST, script
from support.graphs import mock_cuda_graphs

cuda_graph = load_script("imagenet_elastic/cuda_graph.py")
# Each step has its own learning rate. An epoch has four full batches and a short one.
RECIPE = "--lr-schedule cosine --warmup-epochs 1 --cuda-graphs"


@pytest.fixture
def outcome(tiny, train):
    def run(output, *flags, main=script.main):
        folder = train(output, RECIPE, *flags, main=main)
        return weights(folder / LAST), untimed_metrics(folder)

    return run


@pytest.fixture
def graphs(monkeypatch):
    return mock_cuda_graphs(monkeypatch, script)


@pytest.fixture
def never_recorded(outcome, monkeypatch):
    """The same steps, with the learning rate as a tensor, and each run by Python."""

    def run(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(cuda_graph, "WARM_UP_CALLS", 99)
            return outcome("eager", *flags)

    return run


@pytest.mark.parametrize(
    "flags",
    ["", "--precision fp16 --clip-grad 1", "--optimizer adamw --head-lr-factor 5 --mixup 1"],
)
def test_replays_equal_eager_steps_on_new_images_and_learning_rates(
    flags, outcome, graphs, never_recorded
):
    assert_identical(outcome("graphed", flags), never_recorded(flags))
    assert [graph.replays for graph in graphs] == [2, 2]


def test_the_comparison_notices_a_learning_rate_that_is_a_python_float(
    outcome, graphs, never_recorded, monkeypatch
):
    def set_as_float(trainer):
        rate = script.learning_rate(trainer.args, trainer.state.step, 5)
        trainer.optimizer.param_groups[0]["lr"] = rate

    eager = never_recorded()[0]["9.weight"]
    monkeypatch.setattr(script.Trainer, "set_learning_rates", set_as_float)
    assert (outcome("graphed")[0]["9.weight"] - eager).abs().max() > 1e-3


def test_a_backbone_that_thaws_in_the_second_epoch_is_recorded_anew(outcome, graphs):
    edit = documented_edits("imagenet_elastic")["Freeze the backbone for an epoch"]
    with edited_copy("imagenet_elastic", edit, ON_ANY_DEVICE) as load:
        graphed = outcome("graphed", main=load())
        eager = outcome("eager", "--no-cuda-graphs", main=load())
    torch.testing.assert_close(graphed, eager, rtol=1e-4, atol=1e-4)
    assert len(graphs) == 2


ON_ANY_DEVICE = """--- cuda_graph.py
-    possible = device == "cuda" and world_size() == 1
+    possible = True
"""


def test_accumulated_steps_are_not_recorded(outcome, graphs, never_recorded):
    flags = "-b 3 --global-batch-size 6"
    assert_identical(outcome("graphed", flags), never_recorded(flags))
    assert graphs == []


def test_a_step_that_cannot_be_recorded_stops_with_its_cause(outcome, graphs, monkeypatch, capsys):
    loss = script.compute_loss
    monkeypatch.setattr(script, "compute_loss", lambda *given: loss(*given) * given[0].max().item())
    message = refusal(capsys, outcome, "graphed")
    assert "not permitted when stream is capturing" in message and "--cuda-graphs" in message


def test_an_optimizer_that_a_graph_could_freeze_is_refused(outcome, graphs, monkeypatch, capsys):
    from timm.optim import LaProp

    monkeypatch.setattr(script, "create_optimizer", lambda model, _: LaProp(model.parameters()))
    assert "state of LaProp" in refusal(capsys, outcome, "graphed")


@pytest.mark.parametrize(
    ("asked", "device", "ranks", "used", "note"),
    [
        (True, "cuda", 1, True, ""),
        (False, "cuda", 1, False, ""),
        (True, "cpu", 1, False, "no effect"),
        (True, "cuda", 2, False, "no effect"),
    ],
)
def test_graphs_are_opt_in(asked, device, ranks, used, note, monkeypatch, capsys):
    monkeypatch.setattr(cuda_graph, "world_size", lambda: ranks)
    assert cuda_graph.uses_graphs(asked, device) == used
    printed = capsys.readouterr().out
    assert note in printed and bool(printed) == bool(note)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_on_a_gpu_graphed_equals_eager_and_a_resume_is_exact(
    optimizer, outcome, never_recorded, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its kernels vary between runs
    flags = f"--device cuda --precision auto --optimizer {optimizer}"
    graphed = outcome("graphed", flags)
    outcome("resumed", flags, "--max-steps 4")
    assert_identical(outcome("resumed", flags)[0], graphed[0])
    assert_identical(never_recorded(flags), graphed)

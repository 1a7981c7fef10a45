import json
import time

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import top_k_accuracy_score

from common.accuracy import topk_hits
from common.meters import ScoreMeter, Throughput, log_metrics, progress, read_metrics, write_result

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(5))
def test_uneven_batches_score_as_scikit_learn_scores_the_whole(seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(101, 12), torch.randint(12, (101,))
    meter = ScoreMeter(CPU)
    for part in torch.arange(101).split([1, 60, 0, 40]):
        meter.add(logits[part], labels[part])
    top1, top5 = (100 * top_k_accuracy_score(labels, logits, k=k, labels=range(12)) for k in (1, 5))
    assert meter.scores() == pytest.approx(
        (F.cross_entropy(logits, labels).item(), top1, top5, 101)
    )


def test_top5_of_three_classes_is_always_a_hit():
    assert topk_hits(torch.eye(3), torch.tensor([0, 0, 0])).tolist() == [1, 3]


def test_ties_go_to_the_lower_class_and_nan_never_wins():
    assert topk_hits(torch.zeros(10, 10), torch.arange(10)).tolist() == [1, 5]
    assert topk_hits(torch.full((10, 10), torch.nan), torch.arange(10)).tolist() == [0, 0]
    assert topk_hits(torch.full((3, 3), torch.nan), torch.arange(3)).tolist() == [0, 0]


def test_throughput_leaves_out_warm_up_and_pauses(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    throughput, laps = Throughput(CPU), []
    for step_seconds in ([50, 50, 1, 1], [4, 4]):
        throughput.start()
        for seconds in step_seconds:
            clock[0] += seconds
            throughput.step(8)
        throughput.stop()
        laps.append(throughput.lap())
        clock[0] += 1000
    assert laps == [8, 2]
    assert throughput.overall() == 32 / 10


def test_a_log_gets_plain_lines_from_one_rank(capsys):
    for show in (True, False):
        steps = progress("abcd", "epoch 1", 5, done=1, status=lambda: "ok", show=show, every=2)
        assert list(steps) == list("abcd")
    assert capsys.readouterr() == ("epoch 1  2/5  ok\nepoch 1  4/5  ok\n", "")


def test_a_repeated_epoch_replaces_its_row_and_later_ones(tmp_path):
    for step, epoch in enumerate([1, 2, 3, 2]):
        log_metrics(tmp_path, {"epoch": epoch, "step": step})
    assert read_metrics(tmp_path) == [{"epoch": 1, "step": 0}, {"epoch": 2, "step": 3}]


def test_the_result_names_flags_and_versions(tmp_path):
    write_result(tmp_path, {"top1": 5}, {"output": tmp_path})
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["flags"] == {"output": str(tmp_path)}
    assert result["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize("cut", [1, 5, 12])
def test_a_row_that_was_cut_short_does_not_spoil_the_others(cut, tmp_path, capsys):
    for epoch in (1, 2):
        log_metrics(tmp_path, {"epoch": epoch, "step": 0})
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-cut])
    log_metrics(tmp_path, {"epoch": 3, "step": 0})
    whole = cut == 1  # only the newline is gone
    assert ("damaged row" in capsys.readouterr().out) != whole
    epochs = [json.loads(line)["epoch"] for line in path.read_text().splitlines()]
    assert epochs == ([1, 2, 3] if whole else [1, 3])


def test_later_epochs_are_appended_not_rewritten(tmp_path):
    log_metrics(tmp_path, {"epoch": 1})
    with (tmp_path / "metrics.jsonl").open() as opened_early:
        for epoch in range(2, 500):
            log_metrics(tmp_path, {"epoch": epoch})
        assert [json.loads(line)["epoch"] for line in opened_early] == list(range(1, 500))


def test_json_never_holds_a_nan(tmp_path):
    write_result(tmp_path, {"table": [[torch.nan, torch.inf, 1.5]]}, {})
    assert json.loads((tmp_path / "result.json").read_text())["table"] == [[None, None, 1.5]]

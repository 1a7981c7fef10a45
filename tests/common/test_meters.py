import json
import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import top_k_accuracy_score

from common.accuracy import ScoreMeter, Scores, place_of_label
from common.meters import Log, Throughput, code_digest, log_from_folder, progress, say

from support import metrics

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(5))
def test_uneven_batches_score_as_scikit_learn_scores_the_whole(seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(101, 12), torch.randint(12, (101,))
    meter = ScoreMeter(CPU)
    for part in torch.arange(101).split([1, 60, 0, 40]):
        loss_sum = F.cross_entropy(logits[part], labels[part], reduction="sum")
        meter.add(logits[part], labels[part], loss_sum)
    top1, top5 = (100 * top_k_accuracy_score(labels, logits, k=k, labels=range(12)) for k in (1, 5))
    assert meter.scores() == pytest.approx(
        (F.cross_entropy(logits, labels).item(), top1, top5, 101)
    )


def test_ties_go_to_the_lower_class_as_in_argmax():
    assert place_of_label(torch.zeros(10, 10), torch.arange(10)).tolist() == list(range(10))


def test_adding_reads_nothing_back():
    meter = ScoreMeter("meta")  # its tensors have no values, so any read-back raises
    labels = torch.zeros(8, dtype=torch.int64, device="meta")
    meter.add(torch.zeros(8, 1000, device="meta"), labels, torch.zeros((), device="meta"))
    assert meter.sums.shape == (4,)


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


def test_a_log_gets_plain_lines(capsys):
    steps = progress("abcd", "epoch 1", 5, done=1, status=lambda: "ok", every=2)
    assert list(steps) == list("abcd")
    assert capsys.readouterr() == ("epoch 1  2/5  ok\nepoch 1  4/5  ok\n", "")


def log_epochs(folder, epochs, saved=None, code="a", **flags):
    with Log("example", folder, flags, code, CPU, saved) as log:
        for epoch in epochs:
            log.add_epoch(epoch, 9, 10 * epoch, 0.1, Scores(len(log.rows), 0, 0, 1), None)
            log.write_metrics()
    return log


def test_a_repeated_epoch_replaces_its_row_and_later_ones(tmp_path):
    log_epochs(tmp_path, [1, 2, 3, 2])
    assert [(row["epoch"], row["train_loss"]) for row in metrics(tmp_path)] == [(1, 0), (2, 3)]


def test_the_result_is_plain_json_with_flags_versions_and_all_the_code_that_ran(tmp_path):
    log = log_epochs(tmp_path, [2], log_epochs(tmp_path, [1]).state(), code="b", output=tmp_path)
    log.finish(None, tmp_path / "last.pt", {"table": torch.tensor([torch.nan, torch.inf, 1.5])})
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["flags"] == {"output": str(tmp_path)}
    assert result["versions"]["torch"] == torch.__version__
    assert (result["table"], result["code_digest"]) == ([None, None, 1.5], "a+b")


def test_the_code_digest_follows_an_edit_but_not_line_endings(tmp_path):
    digests = []
    for source in (b"a = 1\nb = 2\n", b"a = 1\r\nb = 2\r\n", b"a = 1\nb = 3\n"):
        (tmp_path / "train.py").write_bytes(source)
        digests.append(code_digest(tmp_path))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(("cut", "epochs"), [(1, [1, 2]), (5, [1]), (12, [1])])
def test_a_row_that_was_cut_short_does_not_spoil_the_others(cut, epochs, tmp_path):
    log_epochs(tmp_path, [1, 2])
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-cut])
    assert [row["epoch"] for row in log_from_folder(tmp_path, step=20)["rows"]] == epochs
    assert len(log_from_folder(tmp_path, step=19)["rows"]) == 1


def test_a_resume_continues_tensorboards_curve_from_the_checkpoint(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    saved = log_epochs(tmp_path, [1], tensorboard=True).state()
    time.sleep(1)  # TensorBoard reads its files by name, which has the time in whole seconds
    log_epochs(tmp_path, [2, 3], saved, tensorboard=True)  # killed before it saved
    time.sleep(1)
    log_epochs(tmp_path, [2], saved, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    assert [(event.step, event.value) for event in events] == [(10, 0), (20, 1)]


@pytest.mark.slow
def test_a_resume_continues_the_same_run_of_wandb(tmp_path):
    saved = log_epochs(tmp_path, [1], wandb=True).state()
    time.sleep(1)  # it names an offline folder by the second
    log_epochs(tmp_path, [2], saved, wandb=True)
    files = list(tmp_path.glob("wandb/offline-*/*.wandb"))
    assert [path.name for path in files] == [f"run-{saved['run_id']}.wandb"] * 2
    assert all(b"train_loss" in path.read_bytes() for path in files)


def test_a_missing_logger_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ModuleNotFoundError, match="pip install wandb"):
        log_epochs(tmp_path, [1], wandb=True)


@pytest.mark.parametrize(("variable", "project"), [("", "example"), ("mine", "mine")])
def test_wandb_gets_the_users_project_and_the_exit_code(variable, project, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_PROJECT", variable)
    with mock.patch.object(wandb, "init") as init:
        init.return_value.finish.return_value = None
        log_epochs(tmp_path, [1], wandb=True)
        with pytest.raises(SystemExit), Log("example", tmp_path, {"wandb": True}, "a", CPU):
            sys.exit(2)
    assert init.call_args.kwargs["project"] == project
    assert [call.kwargs["exit_code"] for call in init().finish.call_args_list] == [0, 1]


def test_a_resume_does_not_replace_the_result_of_another_run(tmp_path):
    log = log_epochs(tmp_path, [1])
    log.finish(None, tmp_path / "last.pt", {})
    assert log_epochs(tmp_path, [2], log.state()).logged_step == 20
    with pytest.raises(FileExistsError, match="not this run's"):
        log_epochs(tmp_path, [2], {**log.state(), "run_id": "another"})


def test_a_name_in_another_encoding_is_printed_escaped(capsys):
    say(os.fsdecode(b"caf\xe9"))
    assert capsys.readouterr().out == "caf\\udce9\n"

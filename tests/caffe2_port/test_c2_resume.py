"""What a resume inherits and refuses, and what a failure may cost."""

import errno
import gzip
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from filelock import FileLock

from support import (
    STORED,
    assert_identical,
    load_script,
    metrics,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.caffe2 import Datum, records_of, script, write_minidb
from support.jobs import swap_two_classes

LAST = "resnext_model_2.pt"
UNREADABLE = Datum(label=0, data=b"?", encoded=True).SerializeToString()
MINIDB = "--db_type minidb --train_data train --test_data test"


@pytest.fixture
def values(databases):
    """The 24 training records. It also writes the minidbs `train` and `test`."""
    write_minidb(Path("test"), records_of(databases[3]))
    return records_of(write_minidb(Path("train"), records_of(databases[1])), "minidb")


def saved_steps(folder):
    return sorted(torch.load(path, weights_only=True)["step"] for path in Path(folder).glob("*.pt"))


def test_resume_alone_keeps_every_setting(small):
    own = "--save_model_name own --resize 40 --test_epoch_size 5 --eval-batch-stats --seed 3"
    whole = script.main([*small, *words(own, "--output whole")])
    script.main([*small, *words(own, "--max-steps 3")])
    resumed = script.main([*small[:4], "--use_cpu", "--resume"])
    assert Path(resumed["checkpoint"]).name == "own_2.pt"
    assert_identical(weights(resumed["checkpoint"]), weights(whole["checkpoint"]))
    changed = {name for name, value in whole["flags"].items() if resumed["flags"][name] != value}
    assert changed == {"output", "resume"}
    assert resumed["val_loss"] == whole["val_loss"]


def test_a_loaded_checkpoint_does_not_bring_its_epochs(small, uninterrupted):
    flags = words("--use_cpu --max-steps 13 --load_model_path", uninterrupted / LAST)
    assert metrics(Path(script.main([*small[:4], *flags])["run_folder"]))[0]["step"] == 13


def test_a_version_1_run_takes_its_epochs_from_its_result(databases):
    shutil.copytree(STORED / "v1" / "caffe2_port", "run")
    (packed,) = Path("run").glob("*.gz")
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    script.main([*databases, *words("--use_cpu --dtype float --output run --resume")])
    assert [row["step"] for row in metrics(Path("run"))] == [4, 8]


def test_a_run_that_saved_nothing_keeps_resume_from_an_older_one(small, capsys, monkeypatch):
    script.main([*small, "--max-steps", "1"])
    monkeypatch.setattr(script, "learning_rate", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit):
        script.main(small)
    assert "2, saved nothing" in refusal(capsys, script.main, [*small, "--resume"])


def test_a_first_save_that_fails_does_not_block_the_rerun(train, capsys, monkeypatch):
    flags = "--file_store_path store --max-steps 1"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        assert "No space left" in refusal(capsys, train, "run", flags)
    train("run", flags)
    assert saved_steps("store") == [1]


@pytest.mark.parametrize("flags", ["", "--file_store_path store"])
def test_loading_under_resume_leaves_another_runs_folder_alone(flags, train, uninterrupted, capsys):
    shutil.copytree(STORED / "v1" / "cifar_resnet", "run")
    load = [flags, "--resume --load_model_path", uninterrupted / LAST]
    assert "already holds a metrics.jsonl" in refusal(capsys, train, "run", *load)


def test_a_checkpoint_that_lacks_one_momentum(train, capsys):
    path = result(train("run", "--max-steps 1"))["checkpoint"]
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["optimizer"]["param_groups"][0]["params"].pop()
    torch.save(checkpoint, path)
    assert "optimizer" in refusal(capsys, train, "run", "--resume")


def test_a_bad_test_record_does_not_cost_the_epoch(train, values, uninterrupted, capsys):
    test = records_of("test", "minidb")
    write_minidb(Path("test"), [test[0], UNREADABLE, *test, *test])
    assert "test, record 1" in refusal(capsys, train, "run", MINIDB, "--num_labels 6")
    assert saved_steps("run") == [6] and Path("run/resnext_model_1.pt").exists()
    write_minidb(Path("test"), test)
    assert_identical(
        weights(train("run", MINIDB, "--resume") / LAST), weights(uninterrupted / LAST)
    )


def test_a_kill_costs_only_the_time_since_the_last_save(train, uninterrupted, monkeypatch):
    def copy_what_a_kill_would_leave(args, step, length, real=script.learning_rate):
        if step == 2:
            shutil.copytree("run", "killed")
            raise KeyboardInterrupt
        return real(args, step, length)

    with monkeypatch.context() as patch:
        patch.setattr(script, "learning_rate", copy_what_a_kill_would_leave)
        with pytest.raises(SystemExit):
            train("run", "--checkpoint-seconds 0")
    assert saved_steps("killed") == [2]
    assert_identical(weights(train("killed", "--resume") / LAST), weights(uninterrupted / LAST))


@pytest.mark.parametrize("epochs", [1, 2])
def test_ctrl_c_in_a_validation_costs_no_row(epochs, train, uninterrupted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(script, "validate", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(SystemExit) as ended:
            train("run", "--num_epochs", epochs)
    assert ended.value.code == 130 and saved_steps("run") == [6]
    resumed = train("run", "--resume --num_epochs", epochs)
    assert untimed_metrics(resumed) == untimed_metrics(uninterrupted)[:epochs]


def test_a_finished_run_is_never_rewritten_or_taken_for_another(
    train, uninterrupted, capsys, monkeypatch
):
    def contents():
        return {path: path.read_bytes() for path in Path("run").glob("[!.]*")}

    shutil.copytree(uninterrupted, "run")
    before = contents()
    train("run", "--resume")
    for other in ("--eval-batch-stats", "--test_epoch_size 3", "--weights other.mdl"):
        assert "finished run" in refusal(capsys, train, "run", "--resume", other)
    monkeypatch.setattr(script, "code_digest", lambda _: "edited")
    assert "other code" in refusal(capsys, train, "run", "--resume")
    assert contents() == before


@pytest.mark.parametrize("change", ["label", "order", "removal"])
def test_changed_records_are_refused_and_load_model_path_takes_them(change, train, values, capsys):
    train("run", MINIDB, "--num_labels 6 --max-steps 1")
    relabelled = Datum.FromString(values[5])
    relabelled.label = (relabelled.label + 1) % 6
    middle = {
        "label": [relabelled.SerializeToString(), values[6]],
        "order": [values[6], values[5]],
        "removal": [values[6]],
    }
    write_minidb(Path("train"), [*values[:5], *middle[change], *values[7:]])
    assert "--load-model-path" in refusal(capsys, train, "run", MINIDB, "--resume")
    train("other", MINIDB, "--max-steps 2 --load_model_path run/resnext_model_0.pt")
    assert saved_steps("other") == [2]


def test_make_dbs_digest_sees_a_change_that_the_sample_misses(train, folder, capsys, monkeypatch):
    monkeypatch.setattr("support.caffe2.databases.spread", lambda _: range(0))
    train("run", "--max-steps 1")
    shutil.copytree(folder, "data")
    swap_two_classes(Path())
    load_script("caffe2_port/make_db.py").main(words("data/train swapped"))
    assert "has changed" in refusal(capsys, train, "run", "--resume --train_data swapped")


def test_weights_whose_outputs_overflow_leave_the_last_good_checkpoint(train, capsys, monkeypatch):
    train("run", "--max-steps 7")
    monkeypatch.setattr(script, "learning_rate", lambda *_: 1e20)  # the step's own loss is finite
    assert "not finite" in refusal(capsys, train, "run", "--resume --max-steps 8")
    assert saved_steps("run") == [7]


def test_sigterm_in_a_validation_costs_no_row(train, uninterrupted, monkeypatch):
    def signalling(*batch, real=script.score_batch):
        signal.raise_signal(signal.SIGTERM)
        return real(*batch)

    with monkeypatch.context() as patch:
        patch.setattr(script, "score_batch", signalling)
        with pytest.raises(SystemExit) as ended:
            train("run")
    assert ended.value.code == 143 and metrics(Path("run")) == []
    assert untimed_metrics(train("run", "--resume")) == untimed_metrics(uninterrupted)


def test_an_older_run_resumes_without_the_record_that_it_found_unreadable(train, values, capsys):
    path = result(train("run", MINIDB, "--num_labels 6 --max-steps 1"))["checkpoint"]
    older = torch.load(path, weights_only=True) | {"format_version": 3}
    del older["fingerprint"], older["seen_digests"], older["settings"]["score_copies"]
    torch.save(older, path)
    Path("run/unreadable").mkdir()
    Path("run/unreadable/9.json").write_text('{"name": "9 of 24", "problem": "undecodable"}')
    write_minidb(Path("train"), [*values[:9], *values[11:]])
    assert "has changed" in refusal(capsys, train, "run", MINIDB, "--resume")
    write_minidb(Path("train"), [*values[:9], *values[10:]])
    assert result(train("run", MINIDB, "--resume --max-steps 3"))["step"] == 3


def test_two_jobs_share_a_store_only_under_different_names(train, capsys, monkeypatch):
    Path("store").mkdir()
    monkeypatch.setattr(script.checkpoint, "LOCK_TIMEOUT", 0)
    flags = "--file_store_path store --max-steps 1"
    with FileLock("store/.resnext_model.lock"):
        assert "in use" in refusal(capsys, train, "run", flags)
        train("run", flags, "--save_model_name other")
    assert [path.name for path in Path("store").glob("*.pt")] == ["other_0.pt"]

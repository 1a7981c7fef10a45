"""SLURM, as its variables and a mock `scontrol` present it."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from support import assert_identical, metrics, refusal, result, weights, words
from support.resnet import BASE, Classifier, script


@pytest.fixture
def slurm(monkeypatch):
    def set_variables(**more):
        usual = {"NTASKS": 1, "JOB_ID": 77, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
        for name, value in {**usual, **more}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


def test_another_runs_requeue_save_is_never_loaded(train, stopped_run, whole_run, slurm, capsys):
    Path("taken").mkdir()
    for place in ("hpc_ckpt_1.ckpt", "taken/hpc_ckpt_1.ckpt"):
        Path(place).write_bytes((whole_run / "last.ckpt").read_bytes())
    slurm()
    scored = train("scored", "--evaluate", stopped_run / "last.ckpt")
    assert result(scored)["val_loss"] == result(stopped_run)["val_loss"]
    new = train("new", "--max-steps 1")
    assert_identical(weights(new / "last.ckpt"), weights(stopped_run / "last.ckpt"))
    assert "already holds a checkpoint" in refusal(capsys, train, "taken")


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ({"NTASKS": 4}, ""),
        ({"NTASKS": 4, "NTASKS_PER_NODE": 4}, "--replicas 2"),
        ({"NTASKS": 2}, "--replicas 2"),
        ({"NTASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2}, "--replicas 2"),
        ({"NTASKS": 2, "STEP_NUM_TASKS": 2, "JOB_NAME": "interactive"}, ""),
        ({}, "--num-nodes 2"),
    ],
)
def test_tasks_that_are_not_the_replicas_are_refused(variables, flags, train, slurm, capsys):
    slurm(**variables)
    assert "--ntasks-per-node" in refusal(capsys, train, "run", flags)
    assert not Path("run").exists()


def test_a_job_says_that_it_waits_for_sruns_tasks(train, slurm, monkeypatch, capsys):
    """As in an sbatch file that forgot srun."""
    slurm(NTASKS=2, NTASKS_PER_NODE=2)
    monkeypatch.setattr(script, "build_trainer", lambda *_: sys.exit(9))
    with pytest.raises(SystemExit, match="9"):
        train("run", "--replicas 2")
    assert "2 tasks, which only srun starts" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")
@pytest.mark.parametrize(
    ("hook", "step"), [("on_train_batch_end", 2), ("on_validation_batch_end", 8)]
)
def test_a_requeued_job_continues_from_the_signal(hook, step, train, slurm, rates, monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    whole = train("whole", "--ema-decay 0.9")
    slurm()

    def run_out_of_time(module, *_):
        if module.global_step == step:
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Classifier, hook, run_out_of_time)
        train("run", "--ema-decay 0.9")
    assert Path("asked").read_text() == "requeue 77\n"

    slurm(RESTART_COUNT=1)
    final = result(train("run", "--ema-decay 0.9"))
    assert rates[8:] == rates[:8] and final["step"] == 8
    if step == 8:  # the signal came while the EMA was swapped into the model
        assert_identical(weights(final["checkpoint"]), weights(whole / "last.ckpt"))
        assert final["val_loss"] == result(whole)["val_loss"]
    else:
        assert [path.name for path in Path("run").glob("*.ckpt")] == ["last.ckpt"]
        assert [row["step"] for row in metrics(Path("run"))] == [4, 8]
        assert torch.load(final["checkpoint"], weights_only=True)["step"] == 8


def test_a_requeued_job_does_not_start_a_second_run(folder, slurm, capsys):
    slurm(RESTART_COUNT=1)
    assert "--output" in refusal(capsys, script.main, words(BASE, "--data", folder))

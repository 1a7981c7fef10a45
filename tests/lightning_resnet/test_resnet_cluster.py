"""SLURM, as its variables and a mock `scontrol` present it."""

import signal
import sys
from pathlib import Path

import pytest
import torch

from support import (
    assert_identical,
    refusal,
    result,
    weights,
    words,
)
from support.resnet import BASE, Classifier, script


@pytest.fixture
def slurm(monkeypatch):
    def set_variables(**more):
        usual = {"NTASKS": 1, "JOB_ID": 77, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
        for name, value in {**usual, **more}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


def test_only_the_named_checkpoint_is_loaded(train, stopped_run, slurm):
    other = torch.load(stopped_run / "last.ckpt", weights_only=True)
    other["state_dict"]["model.fc.bias"][0] = 100
    Path("new").mkdir()
    for place in ("hpc_ckpt_1.ckpt", "new/hpc_ckpt_1.ckpt"):
        torch.save(other, place)
    slurm()
    scored = train("scored", "--evaluate", stopped_run / "last.ckpt")
    assert result(scored)["val_loss"] == result(stopped_run)["val_loss"]
    new = train("new", "--max-steps 1")
    assert_identical(weights(new / "last.ckpt"), weights(stopped_run / "last.ckpt"))


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ({"NTASKS": 4}, ""),
        ({"NTASKS": 4, "NTASKS_PER_NODE": 4}, "--replicas 2"),
        ({"NTASKS": 2}, "--replicas 2"),
        ({"NTASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2}, "--replicas 2"),
        ({}, "--num-nodes 2"),
    ],
)
def test_tasks_that_are_not_the_replicas_are_refused(variables, flags, train, slurm, capsys):
    slurm(**variables)
    assert "--ntasks-per-node" in refusal(capsys, train, "run", flags)
    assert not Path("run").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")
@pytest.mark.parametrize("output", ["", "--output runs/lightning_resnet/1"])
def test_a_requeued_job_resumes_from_its_run_folder(output, train, folder, slurm, monkeypatch):
    whole = train("whole", "--epochs 1")
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    slurm()
    command = words(BASE, output, "--epochs 1 --imagenet-data-path", folder)

    def warn(_, batch, batch_idx):
        if batch_idx == 1:
            signal.raise_signal(signal.SIGUSR1)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Classifier, "on_train_batch_start", warn)
        script.main(command)
    assert Path("asked").read_text() == "requeue 77\n"

    slurm(RESTART_COUNT=1)
    another = script.main(words(BASE, "--max-steps 1 --imagenet-data-path", folder))
    resumed = script.main(command)
    assert [each["flags"]["resume"] for each in (another, resumed)] == [False, True]
    assert resumed["run_folder"] == str(Path("runs/lightning_resnet/1"))
    assert_identical(weights(resumed["checkpoint"]), weights(whole / "last.ckpt"))

"""Real processes: self-started replicas, torchrun, signals and a copied folder."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from support import (
    ROOT,
    assert_identical,
    environment,
    load_script,
    refusal,
    result,
    run_python,
    torchrun,
    weights,
    words,
)
from support.cifar import without_batch_norm, write_cifar

SCRIPT = ROOT / "cifar_resnet" / "train.py"
script = load_script("cifar_resnet/train.py")
main = script.main


def instance(folder, index=0):
    return weights(Path(folder, f"checkpoint-instance-{index}.pt"))


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", environment()["GLOO_SOCKET_IFNAME"])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.slow
def test_three_replicas_agree_and_resume_exactly(cifar, monkeypatch, capfd):
    """The replicas find each other through a file in TMPDIR, which may have an awkward name."""
    Path("a b%é").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("a b%é").resolve()))
    monkeypatch.setattr(tempfile, "tempdir", None)
    flags = [
        "--recipe quick --epochs 2 --batch-size 4 --num-replicas 3",
        "--device cpu --precision fp32 --data-dir",
        cifar,
    ]
    assert main(words(*flags, "--output unbroken"))["step"] == 10
    assert capfd.readouterr().out.count("global batch 12") == 1
    # The same processes run both parts in turn, since starting them costs more than the job.
    parts = map(script.run, [words(*flags, "--max-steps 3"), words(*flags, "--resume")])
    stopped, resumed = script.replicas.spawn(partial(list, parts), "cpu", 3)
    assert (stopped["step"], resumed["run_folder"]) == (3, "runs/cifar_resnet/1")
    for index in range(3):
        assert_identical(instance("runs/cifar_resnet/1", index), instance("unbroken"))


@pytest.mark.slow
def test_three_ranks_take_the_step_and_give_the_score_of_one_process(monkeypatch):
    """After one step the velocity is the gradient. The ranks take uneven shares of the 128."""
    data = write_cifar(Path("data"), train=130, test=157)  # rank 2 gets no validation image
    flags = ["--device cpu --precision fp32 --data-dir", data]
    job = [SCRIPT, *flags, "--recipe quick --max-steps 1 --output"]
    run_here = without_batch_norm(monkeypatch)
    torchrun(3, "wrapper.py", *job, "many")
    run_here(*job, "one")
    one, many = (
        torch.load(f"{name}/checkpoint-instance-0.pt", weights_only=True)["optimizer"]["state"]
        for name in ("one", "many")
    )
    assert len(one) == 19
    torch.testing.assert_close(many, one, atol=1e-5, rtol=1e-4)

    again = main(words(*flags, "--evaluate many/checkpoint-instance-0.pt --output again"))
    assert again["val_count"] == result(Path("many"))["val_count"] == 157
    assert again["val_loss"] == pytest.approx(result(Path("many"))["val_loss"], rel=1e-5)
    assert Path("again/predictions.csv").read_text() == Path("many/predictions.csv").read_text()


@pytest.mark.slow
def test_a_mistake_that_every_replica_makes_is_told_once(cifar, capfd):
    flags = words("--batch-size 31 --num-replicas 2 --device cpu --output run --data-dir", cifar)
    assert refusal(capfd, main, flags).count("step of 62 images") == 1
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["ctrl-c", "killed replica", "sigterm"])
def test_one_ending_ends_all(fault, cifar):
    flags = "--recipe quick --epochs 9999 --batch-size 4 --num-replicas 2 --device cpu --data-dir"
    command = [sys.executable, *words(SCRIPT, flags, cifar)]
    options = {"env": environment(), "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, text=True, **options) as job:
        while not Path("runs/cifar_resnet/1/metrics.jsonl").exists():
            assert job.poll() is None
            time.sleep(0.1)
        children = psutil.Process(job.pid).children()
        if fault == "ctrl-c":
            os.killpg(job.pid, signal.SIGINT)
        elif fault == "sigterm":
            job.terminate()
        else:
            max(children, key=lambda child: child.memory_info().rss).kill()
        errors = job.communicate(timeout=60)[1]
    assert job.returncode == {"ctrl-c": 130, "killed replica": 2, "sigterm": 143}[fault]
    assert "Traceback" not in errors and ("replica" in errors) == (fault == "killed replica")
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.slow
def test_a_renamed_copy_trains_without_fcntl_or_any_back_end(cifar):
    shutil.copytree(ROOT / "cifar_resnet", "my_project")
    flags = [
        "--recipe quick --epochs 3 --batch-size 12 --device cpu --output run --data-dir",
        cifar,
    ]
    assert "copy common/" in run_python("my_project/train.py", *flags, status=1).stderr
    shutil.copytree(ROOT / "common", "common")
    blocked = "sys.modules.update(dict.fromkeys(['fcntl', 'poptorch', 'popdist', 'horovod']))"
    Path("start.py").write_text(f"import sys\n{blocked}\nfrom my_project.train import main\nmain()")
    run_python("start.py", *flags)
    assert result(Path("run"))["top1"] > 30

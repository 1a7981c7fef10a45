"""Real processes: self-started replicas, torchrun, signals and a copied folder."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch

from support import (
    ROOT,
    assert_identical,
    environment,
    load_script,
    result,
    run_python,
    torchrun,
    weights,
    words,
)
from support.cifar import WITHOUT_BATCH_NORM, write_cifar

SCRIPT = ROOT / "cifar_resnet" / "train.py"
main = load_script("cifar_resnet/train.py").main


def instance(folder, index=0):
    return weights(Path(folder, f"checkpoint-instance-{index}.pt"))


@pytest.mark.slow
def test_three_replicas_agree_and_resume_exactly(cifar, monkeypatch):
    """They meet through a file in TMPDIR, whatever its name."""
    Path("a b%é").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("a b%é").resolve()))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", environment()["GLOO_SOCKET_IFNAME"])
    flags = [
        "--recipe quick --epochs 2 --batch-size 4 --num-replicas 3",
        "--device cpu --precision fp32 --data-dir",
        cifar,
    ]
    printed = run_python(SCRIPT, *flags, "--output unbroken").stdout
    assert printed.count("global batch 12") == 1
    assert main(words(*flags, "--max-steps 3"))["step"] == 3
    assert main(words(*flags, "--resume"))["run_folder"] == "runs/cifar_resnet/1"
    for index in range(3):
        assert_identical(instance("runs/cifar_resnet/1", index), instance("unbroken"))


@pytest.mark.slow
def test_one_two_and_three_ranks_give_one_score():
    data = write_cifar(Path("data"), test=157)  # rank 2 gets none
    flags = ["--device cpu --precision fp32 --data-dir", data]
    main(words(*flags, "--recipe quick --batch-size 12 --max-steps 2 --output 1"))
    flags += ["--evaluate 1/checkpoint-instance-0.pt --output"]
    torchrun(2, SCRIPT, *flags, 2)
    main(words(*flags, 3, "--num-replicas 3"))
    one, *others = (result(Path(name)) for name in "123")
    assert one["val_count"] == 157 and 0 < one["top1"] < 100
    for other in others:
        assert (other["val_count"], other["top1"]) == (157, one["top1"])
        assert other["val_loss"] == pytest.approx(one["val_loss"], rel=1e-5)
    assert len({Path(name, "predictions.csv").read_text() for name in "123"}) == 1


@pytest.mark.slow
def test_the_ranks_gradient_is_that_of_one_process_on_the_joined_batch():
    """After one step the velocity is the gradient. Three ranks take uneven shares of the 128."""
    Path("wrapper.py").write_text(WITHOUT_BATCH_NORM)
    flags = ["wrapper.py", SCRIPT, "--recipe quick --max-steps 1 --device cpu --precision fp32"]
    flags += ["--data-dir", write_cifar(Path("data"), train=130)]
    run_python(*flags, "--output one")
    torchrun(3, *flags, "--output many")
    one, many = (
        torch.load(f"{name}/checkpoint-instance-0.pt", weights_only=True)["optimizer"]["state"]
        for name in ("one", "many")
    )
    assert len(one) == 19
    torch.testing.assert_close(many, one, atol=1e-5, rtol=1e-4)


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
    assert job.returncode != 0
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    if fault == "ctrl-c":
        assert errors.count("interrupted") == 1 and "Traceback" not in errors
    if fault == "sigterm":
        assert job.returncode == 143
        assert_identical(instance("runs/cifar_resnet/1", 1), instance("runs/cifar_resnet/1"))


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

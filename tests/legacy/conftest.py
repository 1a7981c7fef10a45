"""The scripts run in the environments that `make test-legacy` builds; the checks run here."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import ROOT, cifar, environment, words

STANDIN = Path(__file__).with_name("standin")
IN_TURN = Path(__file__).with_name("in_turn.py")
HOROVOD = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    # A waiting rank must not spin on the core that the other needs. For Open MPI, and for MPICH.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    # A deadlock must fail its test soon.
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "20",
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "40",
}


def run_in(name, launcher, parts, each=(), status=0, **variables):
    """Run a script. With `each`, run it once for each of those last flags: see in_turn.py."""
    programs = ROOT / name / "bin"
    if not programs.is_dir():
        pytest.skip(f"needs {name}, which `make test-legacy` builds")
    if each:
        Path("endings.json").write_text(json.dumps([words(ending) for ending in each]))
        parts = [IN_TURN, "endings.json", *parts]
    command = words(launcher, *parts)
    variables.update(PATH=f"{programs}:{os.environ['PATH']}", PYTHONPATH=str(STANDIN))
    variables.update(HOROVOD, STANDIN_LOG="calls.jsonl")
    variables.update(HOME=str(Path.cwd()))  # the scripts cache their executables there
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def sdk():
    """One instance, on the SDK's own versions: Python 3.8 and torch 2.0.1."""
    return lambda *parts, **options: run_in(".venv-sdk", "python", parts, **options)


@pytest.fixture
def horovodrun():
    """Two processes under real Horovod."""
    launch = "horovodrun -np 2 -H 127.0.0.1:2 python"
    return lambda *parts, **options: run_in(".venv-legacy", launch, parts, **options)


@pytest.fixture
def poprun(horovodrun):
    """Two instances with one replica each."""
    return lambda *parts, **options: horovodrun(*parts, POPDIST_NUM_TOTAL_REPLICAS="2", **options)


@pytest.fixture
def without_batch_norm(monkeypatch):
    return cifar.without_batch_norm(monkeypatch)

"""The scripts run in the environments that `make test-legacy` builds; the checks run here."""

import os
import subprocess
from pathlib import Path

import pytest

from support import ROOT, environment, words

STANDIN = Path(__file__).with_name("standin")


def run_in(name, command, status=0, **variables):
    programs = ROOT / name / "bin"
    if not programs.is_dir():
        pytest.skip(f"needs {name}, which `make test-legacy` builds")
    variables.update(PATH=f"{programs}:{os.environ['PATH']}", PYTHONPATH=str(STANDIN))
    variables.update(STANDIN_LOG="calls.jsonl", OMPI_MCA_rmaps_base_oversubscribe="1")
    variables.update(HOME=str(Path.cwd()))  # the scripts cache their executables there
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def sdk():
    """One instance, on the SDK's own versions: Python 3.8 and torch 2.0.1."""
    return lambda *parts, **options: run_in(".venv-sdk", words("python", *parts), **options)


@pytest.fixture
def horovodrun():
    """Two processes under real Horovod."""
    launch = "horovodrun -np 2 -H 127.0.0.1:2 python"
    return lambda *parts, **options: run_in(".venv-legacy", words(launch, *parts), **options)


@pytest.fixture
def poprun(horovodrun):
    """Two instances with one replica each."""
    return lambda *parts: horovodrun(*parts, POPDIST_NUM_TOTAL_REPLICAS="2")

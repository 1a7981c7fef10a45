import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from common.locking import atomic_write, directory_lock, run_folder

from support import ROOT

HOLDER = """
import pathlib, sys
from common.locking import directory_lock
with directory_lock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_processes_exclude_each_other_and_a_killed_holder_releases(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(BlockingIOError, match="in use"), directory_lock(tmp_path, wait=False):
            pass
        holder.kill()
    with directory_lock(tmp_path, wait=False):
        assert holder.returncode < 0


def test_a_full_disk_leaves_the_old_file_and_is_named(tmp_path):
    path = tmp_path / "checkpoint.pt"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with (
            pytest.raises(OSError, match=r"too large.*checkpoint\.pt'"),
            atomic_write(path) as file,
        ):
            torch.save(torch.zeros(1_000_000), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_two_writers_never_mix_their_bytes(tmp_path):
    path = tmp_path / "shared"
    with atomic_write(path) as slow:
        slow.write(b"slow ")
        with atomic_write(path) as fast:
            fast.write(b"fast writer")
        assert path.read_text() == "fast writer"
        slow.write(b"writer")
    assert path.read_text() == "slow writer"


def test_runs_are_numbered_and_resume_takes_the_newest_with_a_checkpoint():
    runs = Path("runs")
    for number in range(1, 12):
        with run_folder(None, runs, "*.pt", False, "example") as folder:
            assert folder == runs / str(number)
            if number in (9, 10):
                (folder / "last.pt").touch()
    with pytest.raises(FileNotFoundError, match=r"runs/11, saved nothing.*--output runs/10"):
        run_folder(None, runs, "*.pt", True, "example").__enter__()
    (runs / "11" / "result.json").touch()  # an evaluation
    with run_folder(None, runs, "*.pt", True, "example") as folder:
        assert folder == runs / "10"


def test_a_mistake_leaves_no_empty_folder_and_removes_no_file():
    Path("mine").mkdir()
    Path("mine/.notes").touch()
    for output in (None, Path("new"), Path("mine")):
        with pytest.raises(ValueError), run_folder(output, Path("runs"), "*.pt", False, "example"):
            raise ValueError
    assert Path("mine/.notes").exists()
    assert not Path("new").exists() and not Path("runs/1").exists()

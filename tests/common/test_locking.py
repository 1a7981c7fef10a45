import hashlib
import io
import random
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from common import locking
from common.locking import DamagedFile, atomic_write, checked_load, folder_lock, run_folder

from support import ROOT, assert_identical

HOLDER = """
import pathlib, sys
from common.locking import folder_lock
with folder_lock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_processes_exclude_each_other_and_a_killed_holder_releases(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LOCK_TIMEOUT", 0)
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(OSError, match="in use"), folder_lock(tmp_path):
            pass
        holder.kill()
    with folder_lock(tmp_path):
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
        with run_folder(None, runs, "*.pt", False) as folder:
            assert folder == runs / str(number)
            if number in (9, 10):
                (folder / "last.pt").touch()
    with pytest.raises(FileNotFoundError, match=r"runs/11, saved nothing.*--output"):
        run_folder(None, runs, "*.pt", True).__enter__()
    (runs / "11" / "result.json").touch()  # an evaluation
    with run_folder(None, runs, "*.pt", True) as folder:
        assert folder == runs / "10"


def test_a_mistake_leaves_no_empty_folder_and_removes_no_file():
    Path("mine").mkdir()
    Path("mine/.notes").touch()
    for output in (None, Path("new"), Path("mine")):
        with pytest.raises(ValueError), run_folder(output, Path("runs"), "*.pt", False):
            raise ValueError
    assert Path("mine/.notes").exists()
    assert not Path("new").exists() and not Path("runs/1").exists()


CONTENT = {"weights": {"a": torch.arange(300.0), "b": torch.ones(2, 3)}, "step": 7}


def is_refused_or_the_same(damaged):
    Path("damaged.pt").write_bytes(damaged)
    try:
        content = checked_load(Path("damaged.pt"))
    except DamagedFile:
        return "refused"
    assert_identical(content, CONTENT)
    return "same"


@pytest.fixture(scope="module")
def whole():
    file = io.BytesIO()
    torch.save(CONTENT, file)
    return file.getvalue()


@pytest.mark.parametrize("seed", range(3))
def test_damage_at_random_offsets_is_refused_or_harmless(seed, whole):
    draw, outcomes = random.Random(seed), set()
    for _ in range(200):
        damaged, start = bytearray(whole), draw.randrange(len(whole))
        length = draw.choice([1, 4, 512])
        flipped = bytes([whole[start] ^ 1 << draw.randrange(8)])
        kinds = [(1, flipped), (length, bytes(length)), (length, draw.randbytes(length))]
        span, replacement = draw.choice([*kinds, (length, b""), (len(whole), b"")])
        damaged[start : start + span] = replacement
        outcomes.add(is_refused_or_the_same(damaged))
    assert outcomes == {"refused", "same"}  # padding and time stamps do not matter


def test_every_bit_of_a_tensors_directory_entry(whole):
    """No checksum covers the archive's directory."""
    start = whole.rindex(b"PK\1\2", 0, whole.rindex(b"data/0"))
    outcomes = set()
    for bit in range(8 * 46):
        damaged = bytearray(whole)
        damaged[start + bit // 8] ^= 1 << bit % 8
        outcomes.add(is_refused_or_the_same(damaged))
    assert outcomes == {"refused", "same"}


def test_a_checksum_is_the_sha256_with_itself_blank_and_notices_any_change():
    blank = f"before {locking.BLANK_CHECKSUM} after".encode()
    content = locking.with_checksum(blank)
    assert content == f"before sha256:{hashlib.sha256(blank).hexdigest()} after".encode()
    assert locking.matches_checksum(content) and not locking.matches_checksum(blank)
    for place in range(len(content)):
        changed = bytearray(content)
        changed[place] ^= 1
        assert not locking.matches_checksum(bytes(changed))

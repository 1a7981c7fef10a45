import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

import image_folder
from support import ROOT, assert_identical, run_python
from support.reading import loader as open_loader

STUCK = 999


class Echo:
    """Its label is its index, and its one pixel says who fetched it. STUCK never returns."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == STUCK:
            time.sleep(600)
        return torch.tensor([[[float(os.getpid())]]]), index


def fetch(loader, keys):
    batches = list(loader.batches(keys))
    return [batch.labels.tolist() for batch in batches], {int(each.images[0]) for each in batches}


def assert_ended(pids):
    for pid in pids:
        for _ in range(200):
            if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.05)
        else:
            pytest.fail(f"worker {pid} lives on")


@pytest.mark.parametrize("workers", [0, 2])
def test_passes_get_their_own_keys_from_the_same_workers(workers):
    state = torch.get_rng_state()
    with open_loader(Echo(), 1000, workers=workers) as loader:
        first, pids = fetch(loader, [[3, 1], [2]])
        abandoned = loader.batches([number] for number in range(100, 200))
        assert next(abandoned).labels.tolist() == [100]
        assert fetch(loader, []) == ([], set())
        assert fetch(loader, iter([[7], [8, 9], [5]])) == ([[7], [8, 9], [5]], pids)
    assert first == [[3, 1], [2]]
    assert len(pids - {os.getpid()}) == workers
    assert_ended(pids - {os.getpid()})
    assert_identical(torch.get_rng_state(), state)


def test_workers_outlast_sigterm_but_not_close_even_when_stuck(monkeypatch):
    with open_loader(Echo(), 1000, workers=1) as loader:
        _, (pid,) = fetch(loader, [[0]])
        os.kill(pid, signal.SIGTERM)
        assert fetch(loader, [[1], [2]]) == ([[1], [2]], {pid})
        next(loader.batches([[0], [STUCK]]))
        monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
    assert_ended([pid])


@pytest.mark.slow
def test_a_loader_that_is_never_closed_ends_its_workers_before_python_waits_for_them():
    Path("forgetful.py").write_text(
        "import atexit, multiprocessing, image_folder, torch\n"
        "atexit.register(lambda: print(len(multiprocessing.active_children()), 'left'))\n"
        "if __name__ == '__main__':\n"
        "    data, cpu = [(torch.zeros(1, 1, 1), n) for n in range(9)], torch.device('cpu')\n"
        "    loader = image_folder.Loader(data, 9, seed=0, workers=1, device=cpu, skip_bad=False)\n"
        "    print(next(loader.batches([[4], [5]])).labels.item())\n"
    )
    done = run_python("forgetful.py", env={"PYTHONPATH": str(ROOT / "imagenet_elastic")})
    assert (done.stdout, done.stderr) == ("4\n0 left\n", "")


@pytest.mark.parametrize(("waiting", "advised"), [(0.3, False), (0.4, True)])
def test_advice_comes_once_when_a_third_of_the_time_is_waiting(
    waiting, advised, monkeypatch, capsys
):
    clock = [0.0]
    monkeypatch.setattr(image_folder, "perf_counter", lambda: clock[0])

    def slow_keys():
        clock[0] += 100  # start-up
        for number in range(20):
            clock[0] += waiting
            yield [number]

    with open_loader(Echo(), 1000) as loader:
        for _ in range(2):
            for _ in loader.batches(slow_keys()):
                clock[0] += 1 - waiting
            clock[0] += 100  # validation
    assert loader.waited == pytest.approx(2 * 18 * waiting)
    notes = capsys.readouterr().out.splitlines()
    assert len(notes) == advised
    for note in notes:
        assert "40%" in note and "--workers" in note and "--size 256" in note

"""Two shards, by each kind of rendezvous, against each other."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support import (
    ROOT,
    assert_identical,
    environment,
    free_port,
    metrics,
    result,
    run_python,
    torchrun,
    weights,
    words,
)
from support.caffe2 import config, script

SCRIPT = ROOT / "caffe2_port" / "train.py"
LAST = "resnext_model_2.pt"
# Only shard 0 saves, so this wrapper keeps what each process ends with. With TERMINATE set,
# rank 1 sends SIGTERM in step 4, to itself or to its parent.
KEEP_WEIGHTS = f"""
import os, signal, sys, time, torch
sys.path.insert(0, {str(SCRIPT.parent)!r})
import train
def keep(model, *more, real=train.validate):
    torch.save({{"state_dict": model.state_dict()}}, f"rank{{train.rank()}}.weights")
    return real(model, *more)
def rate(args, step, steps, real=train.learning_rate):
    if "TERMINATE" in os.environ and step == 3 and torch.distributed.get_rank() == 1:
        pid = os.getppid() if os.environ["TERMINATE"] == "parent" else os.getpid()
        os.kill(pid, signal.SIGTERM)
        time.sleep(1)
    return real(args, step, steps)
train.validate, train.learning_rate = keep, rate
if __name__ == "__main__":
    train.main()
"""


@pytest.fixture
def redis():
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    port = free_port()
    pytest.importorskip("redis")
    with subprocess.Popen(words("redis-server --bind 127.0.0.1 --port", port)) as server:
        while subprocess.run(words("redis-cli -p", port, "ping")).returncode:
            time.sleep(0.1)
        yield f"--redis_host 127.0.0.1 --redis_port {port}"
        server.kill()


@pytest.fixture(scope="module")
def by_torchrun(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    torchrun(2, SCRIPT, *small, "--output", folder)
    return folder


def both_shards(*flags, **options):
    def run(shard):
        return run_python(*flags, "--num_shards 2 --shard_id", shard, **options)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, "01"))


@pytest.mark.parametrize("place", ["files", "redis"])
def test_keys_left_by_a_crash_never_mislead(place, request):
    flags = request.getfixturevalue("redis") if place == "redis" else "--file_store_path ."

    def shard(index, delay=0.0):
        time.sleep(delay)
        return script.shards.meet(config(flags, "--timeout 2 --num_shards 3 --shard_id", index))

    with ThreadPoolExecutor(3) as pool:
        first, second = (
            set(pool.map(shard, range(3), late)) for late in ([0, 0.2, 0], [0.2, 0, 0])
        )
        assert len(first) == len(second) == 1 and first != second
        with pytest.raises(TimeoutError, match="shard 2 did not connect"):
            list(pool.map(shard, range(2)))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["files", "mpi"])
def test_two_shards_end_with_equal_weights_and_score_each_record_once(way, small, by_torchrun):
    Path("keep.py").write_text(KEEP_WEIGHTS)
    flags = ["keep.py", *small, "--output run --file_store_path run"]
    if way == "mpi":
        if not shutil.which("mpirun"):
            pytest.skip("needs mpirun (Debian: openmpi-bin)")
        launch = words("mpirun --allow-run-as-root --oversubscribe --bind-to none -np 2")
        subprocess.run([*launch, sys.executable, *words(*flags)], env=environment(), check=True)
    else:  # stopped by SIGTERM to one shard, and resumed over the first rendezvous's keys
        first, _ = both_shards(*flags, env={"TERMINATE": "self"}, status=143)
        assert "SIGTERM: saved at step 4\n" in first.stdout
        both_shards("keep.py", *small[:4], "--use_cpu --output run --file_store_path run --resume")
    for name in ("rank0.weights", "rank1.weights", f"run/{LAST}"):
        assert_identical(weights(name), weights(by_torchrun / LAST))
    assert result(Path("run"))["val_count"] == 13
    assert result(Path("run"))["val_loss"] == result(by_torchrun)["val_loss"]


@pytest.mark.slow
def test_two_shards_of_two_devices_meet_in_redis_and_save_on_sigterm_to_a_parent(small, redis):
    Path("keep.py").write_text(KEEP_WEIGHTS)
    flags = ["keep.py", *small, "--num_gpus 2 --output run", redis]
    shards = both_shards(*flags, env={"TERMINATE": "parent"}, status=143)
    assert "SIGTERM: saved at step 4\n" in shards[0].stdout
    assert not any("Traceback" in shard.stderr for shard in shards)
    assert torch.load("run/resnext_model_1.pt", weights_only=True)["step"] == 4
    assert [(row["step"], row["val_count"]) for row in metrics(Path("run"))] == [(3, 13)]
    for rank in (1, 2, 3):
        assert_identical(weights(f"rank{rank}.weights"), weights("rank0.weights"))

"""Faults under real torchrun on loopback, launched by the commands of docs/clusters.md."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import (
    ROOT,
    assert_identical,
    environment,
    free_port,
    metrics,
    torchrun,
    weights,
    words,
)

pytestmark = pytest.mark.slow

WORKER = ROOT / "tests" / "support" / "elastic_worker.py"
# 24 images in batches of 5 make five steps an epoch, the last one short.
FLAGS = "--image-size 16 --epochs 3 -b 2 --global-batch-size 5 --checkpoint-steps 3 --device cpu"


def documented_command(marker):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)
    (block,) = [block for block in blocks if marker in block][:1]
    return re.sub(r"^#.*\n", "", block, flags=re.M).strip()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        logs = "\n".join(f"{path}:\n{path.read_text()[-3000:]}" for path in Path().glob("*.log"))
        assert time.monotonic() < deadline and "]: Traceback" not in logs, logs
        time.sleep(0.2)


class Job:
    """Nodes with a run folder each, as if they had no storage in common."""

    def __init__(self, data):
        self.data, self.processes, self.nodes = data, [], {}
        self.variables = {"HOST": "127.0.0.1", "PORT": str(free_port()), "JOB": uuid.uuid4().hex}
        self.variables.update(
            NODES="2:2", PER_NODE="1", FAULT_WORLD="2", PET_LOCAL_ADDR="127.0.0.1"
        )
        self.variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.backend, self.flags = "--rdzv-backend c10d", FLAGS

    def shell(self, command, name):
        with Path(f"{name}.log").open("a") as log:
            command = ["bash", "-c", f"exec env {command}"]
            env = environment(no_proxy="127.0.0.1", **self.variables)
            self.processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        return self.processes[-1]

    def serve(self, marker="TCPStore"):
        self.shell(documented_command(marker), "store")
        server, port = psutil.Process(self.processes[-1].pid), int(self.variables["PORT"])
        wait_until(lambda: any(each.laddr.port == port for each in server.net_connections()))

    def start(self, *names, output=None):
        for name in names:
            script = " ".join(words(WORKER, self.data, self.flags, "--output", output or name))
            command = documented_command(self.backend).replace(
                "imagenet_elastic/train.py $DATA", script
            )
            self.nodes[name] = self.shell(command, name)

    def reach_step_7(self):
        wait_until(
            lambda: len(list(Path().glob("waiting-*"))) == int(self.variables["FAULT_WORLD"])
        )
        self.fault_time = time.time()
        self.first_workers = {int(path.name[8:]) for path in Path().glob("waiting-*")}

    def worker(self, name):
        children = psutil.Process(self.nodes[name].pid).children()
        return next(child for child in children if child.pid in self.first_workers)

    def finish(self, *names):
        """Let the nodes end. Check the steps that stand, and return all that were taken."""
        Path("go").touch()
        wait_until(lambda: all(self.nodes[name].poll() is not None for name in names))
        for name in names:
            assert self.nodes[name].returncode == 0, Path(f"{name}.log").read_text()
        records = [json.loads(line) for line in Path("steps.jsonl").read_text().splitlines()]
        world = {record["step"]: record["world"] for record in records}
        standing = {(r["step"], r["rank"]): r for r in records if r["rank"] < world[r["step"]]}
        everything = sorted(path.name for path in self.data.glob("train/*/*"))
        for epoch in range(3):
            used = [r["images"] for (step, _), r in standing.items() if step // 5 == epoch]
            assert sorted(name for names in used for name in names) == everything
        again = [r["time"] for r in records if r["pid"] not in self.first_workers]
        recovered = min(each for each in again if each > self.fault_time)
        print(f"recovery seconds: {recovered - self.fault_time:.0f}")
        return records

    def end(self):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()
            process.wait()


@pytest.fixture
def job(folder):
    job = Job(folder)
    yield job
    job.end()


@pytest.fixture(scope="module")
def uninterrupted(folder, tmp_path_factory):
    place = tmp_path_factory.mktemp("uninterrupted")
    torchrun(2, WORKER, folder, FLAGS, "--output .", cwd=place)
    return weights(place / "checkpoint.pth.tar")


def assert_ends_as(uninterrupted, *outputs):
    for output in outputs:
        assert_identical(weights(f"{output}/checkpoint.pth.tar"), uninterrupted)
        assert [row["step"] for row in metrics(Path(output))] == [5, 10, 15]


def test_a_killed_agent(job):
    job.variables["NODES"] = "1:2"
    job.serve()
    job.start("a", "b")
    job.reach_step_7()
    orphan = job.worker("a")
    job.nodes["a"].kill()
    wait_until(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)
    assert job.finish("b")[-1]["world"] == 1


def test_sigterm_loses_no_step(uninterrupted, job):
    job.backend, job.variables["PER_NODE"] = "--standalone", "2"
    job.start("a")
    job.reach_step_7()
    job.nodes["a"].send_signal(signal.SIGTERM)
    job.nodes["a"].wait(30)  # torchrun's grace time
    assert "SIGTERM: saved at step 8" in Path("a.log").read_text()
    Path("go").touch()
    job.start("a")
    assert len(job.finish("a")) == 2 * 15
    assert_ends_as(uninterrupted, "a")


def test_a_node_that_joins_gets_the_checkpoint_from_its_peer(job):
    job.variables.update(NODES="1:2", FAULT_WORLD="1")
    job.serve()
    job.start("a")
    job.reach_step_7()
    job.start("b")
    wait_until(lambda: "SIGTERM: saved" in Path("a.log").read_text())
    assert [record["world"] for record in job.finish("a", "b")] == [1] * 8 + [2] * 2 * 7
    assert_ends_as(weights("a/checkpoint.pth.tar"), "b")


def test_a_node_that_leaves(job):
    job.variables["NODES"] = "1:2"
    job.serve()
    job.start("a", "b")
    job.reach_step_7()
    job.nodes["a"].send_signal(signal.SIGTERM)
    assert job.finish("b")[-1]["world"] == 1


def test_a_kill_during_a_save(uninterrupted, job):
    job.serve()
    job.start("a", "b", output="shared")
    job.reach_step_7()
    for pid in job.first_workers:
        Path(f"die-while-saving-{pid}").touch()
    assert [record["step"] for record in job.finish("a", "b")].count(6) == 4
    assert_ends_as(uninterrupted, "shared")
    assert not list(Path().glob("*/.*.tmp"))


def test_a_truncated_checkpoint_on_one_node(uninterrupted, job):
    job.serve()
    job.start("a", "b")
    job.reach_step_7()
    os.truncate("a/checkpoint.pth.tar", 1000)
    job.worker("a").kill()
    job.finish("a", "b")
    printed = Path("a.log").read_text() + Path("b.log").read_text()
    assert "warning: a/checkpoint.pth.tar is cut short" in printed and "at step 6" in printed
    assert_ends_as(uninterrupted, "a", "b")


@pytest.mark.skipif(not shutil.which("etcd"), reason="needs etcd (Debian: etcd-server)")
def test_a_killed_worker_with_shared_storage_over_etcd(uninterrupted, job):
    job.backend = "--rdzv-backend etcd-v2"
    peers = f"http://127.0.0.1:{free_port()}"
    job.variables.update(ETCD_LISTEN_PEER_URLS=peers, ETCD_INITIAL_ADVERTISE_PEER_URLS=peers)
    job.variables["ETCD_INITIAL_CLUSTER"] = f"default={peers}"
    job.serve("--enable-v2")
    job.start("a", "b", output="shared")
    job.reach_step_7()
    job.worker("b").kill()
    job.finish("a", "b")
    assert_ends_as(uninterrupted, "shared")


def test_a_frozen_peer_ends_the_wait_at_the_timeout(job):
    job.flags += " --dist-timeout 15"
    job.backend, job.variables["PER_NODE"] = "--standalone", "2"
    job.variables["PET_SHUTDOWN_TIMEOUT"] = "1"
    job.start("a")
    job.reach_step_7()
    job.worker("a").suspend()
    job.finish("a")
    assert "lost a peer" in Path("a.log").read_text()

"""Several ranks, against one process and against an uninterrupted run."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import (
    ROOT,
    assert_identical,
    assert_same_update,
    result,
    run_python,
    untimed_metrics,
    weights,
    words,
)
from support.resnet import BASE, SCRIPT, logged, predictions

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks")]
THREE = "--batch-size 2 --ema-decay 0.5 --mixup-alpha 1"
GROUP_NORM = "--norm-type group --norm-num-groups 4 --max-steps 2"
TWO = f"--replicas 2 --batch-size 3 {GROUP_NORM}"


@pytest.fixture(scope="module")
def job(folder, tmp_path_factory):
    """Runs all the jobs. Gives a function from a job's name to its results."""
    place = tmp_path_factory.mktemp("ranks")
    victim = sorted(shutil.copytree(folder, place / "bad").glob("val/*/*"))[3]  # rank 1's
    victim.write_bytes(victim.read_bytes()[:-200])

    def flags(output, more):
        return words(BASE, "--imagenet-data-path", folder, "--output", output, more)

    jobs = {
        "three": ("torchrun", 3, flags("three", THREE), None),
        "stopped": ("torchrun", 3, flags("resumed", THREE), 6),
        "resumed": ("torchrun", 3, flags("resumed", f"{THREE} --resume"), None),
        "scored": ("sbatch", 2, flags("scored", "--replicas 2 --evaluate three"), None),
        "two": ("salloc", 2, flags("two", TWO), None),
        "refused": (
            "torchrun",
            2,
            flags("refused", "--evaluate three --imagenet-data-path bad"),
            None,
        ),
    }
    (place / "jobs.json").write_text(json.dumps(jobs))
    run_python(ROOT / "tests/support/resnet_worker.py", "jobs.json", cwd=place)
    return lambda name: SimpleNamespace(
        folder=place / name,
        checkpoint=place / name / "last.ckpt",
        statuses=json.loads((place / f"{name}.json").read_text()),
        out=(place / f"{name}.out").read_text(),
        err=(place / f"{name}.err").read_text(),
        victim=victim,
    )


def judged(folder):
    return [(row["path"], row["label"], row["prediction"]) for row in predictions(folder)]


def test_three_ranks_speak_and_log_as_one(job):
    three = job("three")
    assert (three.statuses, three.err) == ([0, 0, 0], "")
    assert three.out.count("global batch 6") == three.out.count("result:") == 1
    assert logged(three.folder, "val_count") == pytest.approx({4: 13, 8: 13})


def test_two_ranks_take_the_steps_of_one_process(job, train):
    one, start = train("one", GROUP_NORM), train("start", GROUP_NORM, "--lr 0")
    paths = (job("two").checkpoint, one / "last.ckpt", start / "last.ckpt")
    assert_same_update(*map(weights, paths))


def test_sigterm_ends_all_ranks_and_the_resume_is_exact(job):
    stopped, resumed, whole = job("stopped"), job("resumed"), job("three")
    assert (stopped.statuses, stopped.err) == ([143] * 3, "")
    assert "at step 4" in resumed.out
    assert_identical(weights(resumed.checkpoint), weights(whole.checkpoint))
    rows = untimed_metrics(whole.folder)
    assert untimed_metrics(resumed.folder) == [pytest.approx(row) for row in rows]
    assert [row["step"] for row in rows] == [4, 8]


@pytest.mark.parametrize("name", ["three", "scored"])
def test_any_number_of_ranks_scores_each_image_once(name, job, train):
    one = train("one", "--evaluate", job("three").checkpoint)
    several = result(job(name).folder)
    assert (several["val_count"], several["top1"]) == (13, result(one)["top1"])
    assert several["val_loss"] == pytest.approx(result(one)["val_loss"], rel=1e-4)
    assert judged(job(name).folder) == judged(one)


def test_a_bad_image_on_the_second_rank_is_named(job):
    refused = job("refused")
    message, consequence = refused.err.splitlines()
    assert "lost a peer" in consequence
    assert refused.victim.name in message and "--skip-bad-images" in message
    assert refused.statuses == [2, 2]


def test_with_one_slurm_task_lightning_starts_the_replicas(job, folder):
    slurm = {"NTASKS": "1", "JOB_ID": "77", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    done = run_python(SCRIPT, BASE, TWO, "--imagenet-data-path", folder, env=variables)
    assert done.stdout.count("processes 2") == 1 and done.stderr == ""
    (run,) = Path("runs/lightning_resnet").iterdir()
    assert_identical(weights(run / "last.ckpt"), weights(job("two").checkpoint))

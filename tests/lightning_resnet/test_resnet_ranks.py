"""Several ranks, against one process and against an uninterrupted run."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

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
THREE = "--batch-size 2 --ema-decay 0.5 --mixup-alpha 1 --dataloader-worker 1"
GROUP_NORM = "--norm-type group --norm-num-groups 4 --max-steps 2"
# Calls `main` twice, and each time it starts the second replica.
STOP_AND_RESUME = """
import runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook

main, flags = runpy.run_path(sys.argv[1])["main"], sys.argv[2:]
with register_optimizer_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM)):
    try:
        main(flags)
    except SystemExit as ended:
        print("status", ended.code)
main([*flags, "--resume"])
"""


@pytest.fixture(scope="module")
def job(folder, tmp_path_factory):
    """Runs all the jobs. Gives a function from a job's name to what it left."""
    place = tmp_path_factory.mktemp("ranks")
    victim = sorted(shutil.copytree(folder, place / "bad").glob("val/*/*"))[4]  # rank 1's
    victim.write_bytes(victim.read_bytes()[:-200])

    def flags(output, more):
        return words(BASE, "--imagenet-data-path", folder, "--output", output, more)

    jobs = {
        "three": ("torchrun", 3, flags("three", THREE), None),
        "stopped": ("torchrun", 3, flags("resumed", THREE), 3),
        "resumed": ("torchrun", 3, flags("resumed", f"{THREE} --resume"), None),
        "scored": (
            "torchrun",
            2,
            flags("scored", "--batch-size 16 --evaluate three/last.ckpt"),
            None,
        ),
        "two": ("srun", 2, flags("two", f"--replicas 2 --batch-size 3 {GROUP_NORM}"), None),
        "refused": (
            "torchrun",
            2,
            flags("refused", "--batch-size 3 --imagenet-data-path bad"),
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


def test_three_ranks_speak_and_log_as_one(job, train):
    three = job("three")
    assert (three.statuses, three.err) == ([0, 0, 0], "")
    assert three.out.count("global batch 6") == three.out.count("result:") == 1
    assert logged(three.folder)[0].keys() == logged(train("one", "--mixup-alpha 1"))[0].keys()


def test_two_ranks_take_the_steps_of_one_process(job, train):
    one, start = train("one", GROUP_NORM), train("start", GROUP_NORM, "--lr 0")
    paths = (job("two").checkpoint, one / "last.ckpt", start / "last.ckpt")
    assert_same_update(*map(weights, paths))


def test_sigterm_on_one_rank_stops_all_and_the_resume_is_exact(job):
    stopped, resumed, whole = job("stopped"), job("resumed"), job("three")
    assert (stopped.statuses, stopped.err) == ([143] * 3, "")
    assert stopped.out.count("SIGTERM: saved at step 3") == 1
    assert_identical(weights(resumed.checkpoint), weights(whole.checkpoint))
    rows = untimed_metrics(whole.folder)
    assert untimed_metrics(resumed.folder) == [pytest.approx(row) for row in rows]
    assert [row["step"] for row in rows] == [4, 8]


@pytest.mark.parametrize("name", ["three", "scored"])  # in the second, one rank has no image
def test_any_number_of_ranks_scores_each_image_once(name, job, train):
    one = train("one", "--evaluate", job("three").checkpoint)
    several = result(job(name).folder)
    assert (several["val_count"], several["top1"]) == (13, result(one)["top1"])
    assert several["val_loss"] == pytest.approx(result(one)["val_loss"], rel=1e-4)
    assert judged(job(name).folder) == judged(one)


def test_a_bad_image_on_the_second_rank_is_named_and_costs_no_training(job):
    refused = job("refused")
    message, consequence = refused.err.splitlines()
    assert "rank 0 lost a peer" in consequence
    assert refused.victim.name in message and "--skip-bad-images" in message
    assert refused.statuses == [2, 2]
    assert torch.load(refused.checkpoint, weights_only=True)["step"] == 4


def test_with_one_slurm_task_the_script_starts_the_replicas(job, folder):
    slurm = {"NTASKS": "1", "JOB_ID": "77", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    Path("twice.py").write_text(STOP_AND_RESUME)
    flags = [BASE, GROUP_NORM, "--replicas 2 --batch-size 3 --imagenet-data-path", folder]
    done = run_python("twice.py", SCRIPT, *flags, env=variables)
    assert "SIGTERM: saved at step 1" in done.stdout and "status 143" in done.stdout
    assert done.stderr == ""
    assert_identical(weights("runs/lightning_resnet/1/last.ckpt"), weights(job("two").checkpoint))

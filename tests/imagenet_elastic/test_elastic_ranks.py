"""Several ranks against one, and against themselves."""

import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch.utils.data import TensorDataset

from support import (
    ROOT,
    assert_identical,
    environment,
    load_script,
    result,
    torchrun,
    weights,
    words,
)
from support.elastic import predictions
from support.tiny_model import tiny_model

data = load_script("imagenet_elastic/data.py")
SCRIPT = ROOT / "imagenet_elastic" / "train.py"
WORKER = ROOT / "tests" / "support" / "elastic_worker.py"


@pytest.fixture
def keys_of(monkeypatch):
    """What one rank would load for some steps of an epoch, and for a validation."""
    monkeypatch.setattr(data.Data, "load", lambda _, __, keys: list(keys))

    def keys(labels, epoch, steps, rank, world, **flags):
        monkeypatch.setattr(data, "rank", lambda: rank)
        monkeypatch.setattr(data, "world_size", lambda: world)
        dataset = TensorDataset(torch.zeros(len(labels), 1), torch.tensor(labels))
        dataset.targets = labels
        args = Namespace(**{"epochs": 3, "max_steps": None, "balance_classes": False, **flags})
        opened = data.Data(dataset, dataset, [], args)
        return opened.train_batches(epoch, steps), opened.val_shards()

    return keys


@pytest.mark.parametrize("seed", range(50))
def test_each_image_comes_once_an_epoch_whatever_the_ranks_and_the_stops(seed, keys_of):
    draw = random.Random(seed)
    count, size, epoch = draw.randint(1, 90), draw.randint(1, 20), draw.randint(1, 3)
    per_epoch = math.ceil(count / size)
    step, end, trained = (epoch - 1) * per_epoch, epoch * per_epoch, []
    while step < end:
        stop, world, most = draw.randint(step + 1, end), draw.randint(1, 7), draw.randint(1, 6)
        flags, validated = {"seed": seed, "global_batch_size": size, "batch_size": most}, []
        for rank in range(world):
            train, val = keys_of([0] * count, epoch, range(step, stop), rank, world, **flags)
            assert max(map(len, train)) <= most
            trained += [index for keys in train for _, _, index in keys]
            validated += [index for keys in val for _, _, index in keys]
        assert sorted(validated) == list(range(count))
        step = stop
    assert sorted(trained) == list(range(count))


@pytest.mark.parametrize("seed", range(20))
def test_a_balanced_epoch_is_even_and_the_same_at_any_rank_count(seed, keys_of):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 40) for _ in range(draw.randint(2, 6))]
    labels = np.repeat(range(len(sizes)), sizes)
    steps = range(math.ceil(len(labels) / 7))
    flags = {"seed": seed, "global_batch_size": 7, "batch_size": 3, "balance_classes": True}

    def keys(world):
        ranks = [keys_of(labels, 1, steps, rank, world, **flags)[0] for rank in range(world)]
        return sorted(key for batches in ranks for batch in batches for key in batch)

    assert keys(1) == keys(draw.randint(2, 9))
    assert len(set(keys(1))) == len(labels)  # so a repeated image is augmented anew
    uses = np.bincount([index for _, _, index in keys(1)], minlength=len(labels))
    assert np.ptp(np.bincount(labels, uses)) <= 1
    assert all(np.ptp(uses[labels == label]) <= 1 for label in range(len(sizes)))


def test_the_order_changes_with_epoch_and_seed(keys_of):
    def order(seed, epoch):
        flags = {"seed": seed, "global_batch_size": 50, "batch_size": 50}
        (keys,), _ = keys_of([0] * 50, epoch, range(epoch - 1, epoch), 0, 1, **flags)
        return tuple(index for _, _, index in keys)

    assert len({order(0, 1), order(0, 2), order(1, 1)}) == 3


@pytest.mark.slow
def test_two_ranks_then_three_match_one_process(folder, monkeypatch):
    """Batches of 11, 11 and 2 give uneven shards, accumulation, and shards of one and of none."""
    flags = [WORKER, folder, "--image-size 16 --epochs 2 --device cpu --precision fp32 -b 3"]
    env = {"NO_NORM": "1"}
    monkeypatch.setattr(torchvision.models, "get_model", partial(tiny_model, norm=False))
    load_script("imagenet_elastic/train.py").main(words(*flags[1:], "--output one -b 11"))
    torchrun(2, *flags, "--output many --global-batch-size 11 --max-steps 2", env=env)
    Path("validated").unlink()
    assert "global batch 11" in torchrun(3, *flags, "--output many -b 7", env=env).stdout
    torch.testing.assert_close(
        weights("many/checkpoint.pth.tar"), weights("one/checkpoint.pth.tar")
    )
    assert len(Path("validated").read_text().split()) == 2 * 13  # though rank 2 had no batch
    one, many = result(Path("one")), result(Path("many"))
    assert (many["val_count"], many["top1"]) == (13, one["top1"])
    rows, expected = predictions("many"), predictions("one")
    assert [row["path"] for row in rows] == [row["path"] for row in expected]
    losses = [float(row["loss"]) for row in expected]
    assert [float(row["loss"]) for row in rows] == pytest.approx(losses, abs=1e-4)


@pytest.mark.slow
def test_resume_is_exact_at_three_ranks_with_workers_and_dropout(folder):
    flags = [SCRIPT, folder, "-a mobilenet_v3_small --image-size 32 -b 2 -j 1 --epochs 1"]
    flags.append("--global-batch-size 7 --lr 0.01 --max-steps 3 --device cpu --output")
    torchrun(3, *flags, "whole")
    torchrun(3, *flags, "resumed --max-steps 2")
    assert "at step 2" in torchrun(3, *flags, "resumed").stdout
    assert_identical(weights("resumed/checkpoint.pth.tar"), weights("whole/checkpoint.pth.tar"))


@pytest.mark.slow
def test_ranks_stay_in_step_while_skipping(folder):
    shutil.copytree(folder, "data")
    for path in [*Path("data/train/cat").iterdir(), Path("data/val/ant/extra.jpg")]:
        path.write_text(f"<html>{path.name}")
    flags = "--image-size 16 --epochs 1 -b 1 --device cpu --skip-bad-images --output run"
    torchrun(2, WORKER, "data", flags)
    assert (result(Path("run"))["skipped_pictures"], result(Path("run"))["val_count"]) == (5, 12)


@pytest.mark.slow
def test_sigterm_to_the_whole_process_group_saves_first(folder):
    flags = "--image-size 16 -b 1 -j 2 -p 1 --epochs 999 --device cpu --output run"
    command = [sys.executable, *words(WORKER, folder, flags)]
    options = {"env": environment(), "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, text=True, **options) as job:
        next(line for line in job.stdout if " 3/24" in line)
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate(timeout=25)
    taken = json.loads(Path("steps.jsonl").read_text().splitlines()[-1])["step"] + 1
    assert job.returncode == 128 + signal.SIGTERM
    assert torch.load("run/checkpoint.pth.tar", weights_only=True)["step"] == taken

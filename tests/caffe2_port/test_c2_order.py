"""The reading order: Caffe2's for a shuffled database, and a shuffle for a sorted one."""

from pathlib import Path

import numpy as np
import pytest
import torch

from support import assert_identical, refusal, result, weights
from support.caffe2 import Datum, config, data, records_of, script, write_minidb

LAST = "resnext_model_2.pt"
SORTED = "--db_type minidb --train_data sorted --test_data sorted --num_labels 6 --score-copies"


class Labelled:
    """A database that has only labels."""

    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return Datum(label=self.labels[index], data=b"?").SerializeToString()


def is_sorted(labels, shards=1):
    return data.is_sorted_by_class(Labelled(labels), shards)


@pytest.fixture
def sorted_database(databases):
    by_label = sorted(records_of(databases[1]), key=lambda record: data.parse(record).label)
    write_minidb(Path("sorted"), by_label)


@pytest.mark.parametrize(
    ("count", "classes"),
    [(20, 2), (24, 6), (100, 10), (1500, 3), (30_000, 1000), (1_300_000, 1000)],
)
def test_a_database_sorted_by_class_is_told_from_a_shuffled_one(count, classes):
    labels = np.arange(count) * classes // count
    assert is_sorted(labels)
    for seed in range(50 if count <= 100 else 3):
        assert not is_sorted(np.random.default_rng(seed).permutation(labels))


def test_a_shuffled_database_with_one_large_class_keeps_its_order():
    for seed in range(10):
        assert not is_sorted(np.random.default_rng(seed).choice(3, 600, p=[0.98, 0.01, 0.01]))


def test_other_orders_that_starve_a_batch_of_classes():
    shuffled = np.random.default_rng(0).integers(10, size=6000)
    for run in (4, 50, 500):
        assert is_sorted(np.arange(6000) // run % 10)
    assert is_sorted(np.concatenate([shuffled % 5, 5 + shuffled % 5]))  # two databases, joined
    assert is_sorted(np.concatenate([shuffled, np.full(600, 10)]))  # a class that came later
    in_turn = np.arange(600) % 2
    assert is_sorted(in_turn, shards=2) and not is_sorted(in_turn)


@pytest.mark.parametrize("seed", range(10))
def test_a_shuffled_pass_gives_the_shards_every_record_once(seed):
    random = np.random.default_rng(seed)
    count, (shards, devices, size) = random.integers(20, 60), random.integers(1, 4, 3)
    flags = f"--shuffle --num_shards {shards} --num_gpus {devices} --batch_size {devices * size}"
    keys = []
    for shard, device in np.ndindex(shards, devices):
        args = config(flags, "--shard_id", shard)
        for batch in data.training_keys(count, args, device, range(120)):
            keys += batch
    first, second = ([index for draw, index in keys if draw == each] for each in (0, 1))
    assert sorted(first) == sorted(second) == list(range(count)) and first != second


def test_a_sorted_database_is_shuffled_and_resumes_exactly(train, sorted_database, capsys):
    whole = train("whole", SORTED)
    assert "sorted is sorted by class, so it is shuffled" in capsys.readouterr().out
    train("parts", SORTED, "--max-steps 7")
    assert "--shuffle True" in refusal(capsys, train, "parts", SORTED, "--resume --no-shuffle")
    assert_identical(weights(train("parts", SORTED, "--resume") / LAST), weights(whole / LAST))


def labels_seen(train, monkeypatch, *command):
    seen = []

    def noting(logits, labels, _args):
        seen.extend(labels.tolist())
        return torch.nn.functional.cross_entropy(logits, labels)

    monkeypatch.setattr(script, "compute_loss", noting)
    train(*command)
    return seen


def test_each_database_is_read_in_the_right_order(train, sorted_database, databases, monkeypatch):
    def one_pass(*command):
        return labels_seen(train, monkeypatch, *command, "--num_epochs 1")

    stored = [data.parse(record).label for record in records_of(databases[1])]
    assert one_pass("shuffled") == stored
    assert one_pass("caffe2", SORTED, "--no-shuffle") == sorted(stored)
    mixed = one_pass("default", SORTED)
    assert mixed != sorted(mixed) == sorted(stored)


def test_a_version_2_run_resumes_in_the_order_that_it_began_with(
    train, sorted_database, monkeypatch
):
    path = Path(result(train("run", SORTED, "--no-shuffle --max-steps 2"))["checkpoint"])
    new = torch.load(path, weights_only=True)
    names = [key for key in new["state_dict"] if key.endswith(("weight", "bias"))]
    since = {"optimizer", "trained_on", "epochs_done", "log", "fingerprint", "seen_digests"}
    old = {key: new[key] for key in new.keys() - since}
    old |= {"format_version": 2, "train_count": 24}
    old["momentum"] = {key: torch.zeros_like(new["state_dict"][key]) for key in names}
    del old["settings"]["shuffle"]
    torch.save(old, path)
    Path("run/result.json").unlink()  # it has a run's id, which version 2 did not know
    seen = labels_seen(train, monkeypatch, "run", SORTED, "--resume --max-steps 6")
    assert seen == [label for label in range(2, 6) for _ in range(4)]

import csv
import json
import multiprocessing
import os
import shutil
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook

from support import (
    ROOT,
    assert_identical,
    metrics,
    refusal,
    result,
    run_python,
    untimed_metrics,
    weights,
    words,
)
from support.caffe2 import RECORDED, Datum, data, records_of, restored, script, write_minidb

LAST = "resnext_model_2.pt"


def evaluate(databases, checkpoint, *flags):
    return script.main([*databases[2:], *words("--use_cpu --evaluate", checkpoint, *flags)])


def test_sizes_and_classes_come_from_the_database(uninterrupted):
    rows, final = metrics(uninterrupted), result(uninterrupted)
    assert [(row["step"], row["val_count"]) for row in rows] == [(6, 13), (12, 13)]
    assert (final["flags"]["num_labels"], final["checkpoint"]) == (6, str(uninterrupted / LAST))
    assert [path.name for path in uninterrupted.glob("*.pt")] == [LAST]


def test_it_learns(train):
    assert result(train("run", "--batch_size 24 --num_epochs 20 --eval-batch-stats"))["top1"] > 45


def test_stopping_and_resuming_equals_the_uninterrupted_run(train, uninterrupted):
    train("run", "--max-steps 2")
    for flags in ("--max-steps 6", "--max-steps 7 --workers 1", "", ""):
        resumed = train("run", "--resume", flags)
    assert_identical(weights(resumed / LAST), weights(uninterrupted / LAST))
    assert untimed_metrics(resumed) == untimed_metrics(uninterrupted)


def test_a_renamed_checkpoint_continues_from_its_own_step(train, uninterrupted):
    shutil.move(train("first", "--max-steps 8") / "resnext_model_1.pt", "model_77.mdl")
    train("second", "--load_model_path model_77.mdl")
    assert_identical(weights(Path("second", LAST)), weights(uninterrupted / LAST))


def test_another_batch_size_keeps_a_loaded_checkpoints_epoch(train):
    source = train("first", "--num_epochs 1") / "resnext_model_1.pt"
    rows = metrics(train("second", "--batch_size 12 --load_model_path", source))
    assert [(row["epoch"], row["step"]) for row in rows] == [(2, 4)]


def test_the_file_that_a_run_started_from_is_never_touched(train, capsys):
    train("first", "--num_epochs 1 --file_store_path store")
    source = Path("store/resnext_model_1.pt")
    before = source.read_bytes()
    assert "use --resume" in refusal(capsys, train, "other", "--file_store_path store")
    flags = ["--file_store_path store --num_epochs 3 --load_model_path", source]
    train("second", *flags, "--max-steps 7")
    train("second", "--file_store_path store --num_epochs 3 --resume --max-steps 8")
    train("second", *flags, "--resume")
    assert source.read_bytes() == before
    assert [row["step"] for row in metrics(Path("second"))] == [12, 18]
    assert not Path("store", LAST).exists() and Path("store/resnext_model_3.pt").exists()


def test_a_score_needs_no_model_flags_and_ignores_the_batch_size(uninterrupted, databases):
    for batch in (1, 5, 64):
        again = evaluate(databases, uninterrupted / LAST, "--batch_size", batch)
        assert again["val_count"] == 13
        assert again["val_loss"] == pytest.approx(result(uninterrupted)["val_loss"], rel=1e-5)
    assert evaluate(databases, uninterrupted / LAST, "--test_epoch_size 3")["val_count"] == 3


def test_batch_statistics_change_the_score_but_never_the_checkpoint(
    train, uninterrupted, databases
):
    run = train("run", "--eval-batch-stats")
    assert evaluate(databases, run)["val_loss"] == result(run)["val_loss"]
    assert result(run)["val_loss"] != result(uninterrupted)["val_loss"]
    assert_identical(weights(run / LAST), weights(uninterrupted / LAST))


def test_a_mdl_evaluates_and_brings_caffe2s_epoch_size(databases, capsys):
    mdl = RECORDED / "resnext18_4x2d_5.mdl"
    assert evaluate(databases, mdl, "--image_size 64")["val_count"] == 13
    flags = "--image_size 32 --batch_size 2 --lr 0.001 --max-steps 33 --use_cpu --output run"
    script.main([*databases, *words(flags, "--load_model_path", mdl)])
    assert "--epoch-size is Caffe2's 1,500,000" in capsys.readouterr().out
    assert metrics(Path("run"))[0]["step"] == 33


@pytest.mark.parametrize(
    "flags",
    [
        "--num_channels 1",
        "--image_mean_per_channel 1 2 3",
        "--image_size 260 --test_epoch_size 1",
        "--lr 0 --gpus 1",
        "--dtype float16 --float16_compute --test_epoch_size 1",
        "--model shufflenet --image_size 64",
    ],
)
def test_what_crashed_caffe2_scores_as_its_checkpoint_does_by_hand(flags, train, databases):
    final = result(train("run", "--max-steps 1 --batch_size 2", flags))
    settings = Namespace(**final["flags"])
    network = restored(final["checkpoint"])
    database, size = records_of(databases[3]), settings.image_size
    losses = []
    for index in range(final["val_count"]):
        datum = Datum.FromString(database[index])
        image = data.scale(data.decode(datum), max(256, size))
        top, left = ((side - size) // 2 for side in image.shape[:2])
        image = image[top : top + size, left : left + size]
        if settings.num_channels == 1:
            image = (image @ [0.114, 0.587, 0.299])[:, :, None]
        image = (image - settings.image_mean_per_channel) / 128
        logits = network(torch.tensor(image).float().permute(2, 0, 1)[None])
        losses.append(F.cross_entropy(logits, torch.tensor([datum.label])).item())
    assert final["val_loss"] == pytest.approx(np.mean(losses), rel=0.005)


def test_the_channels_of_an_explicit_mean_may_come_from_the_checkpoint(train, databases):
    run = train("run", "--max-steps 1 --num_channels 1 --image_mean_per_channel 100")
    scored = evaluate(databases, run, "--image_mean_per_channel 100")
    assert scored["val_loss"] == result(run)["val_loss"]


def test_null_input_one_mpi_process_and_notices(small, capsys, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setitem(sys.modules, "redis", None)
    flags = "--train_data null --num_channels 5 --num_shards 4 --epoch_size 12 --output run"
    script.main([*small[4:], *words(flags, "--use_nccl --use_ideep False")])
    assert capsys.readouterr().out.count("has no effect") == 2
    assert [row["step"] for row in metrics(Path("run"))] == [3, 6]
    final = result(Path("run"))
    assert (final["top1"], final["val_count"]) == (None, 0)


def test_divergence_leaves_the_last_good_checkpoint(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "learning_rate", lambda _, step, __: 0.001 if step < 11 else 3e38)
    assert "not finite" in refusal(capsys, train, "run")
    assert [torch.load(path, weights_only=True)["step"] for path in Path("run").glob("*.pt")] == [6]


def test_caffe2s_limit_on_the_loss(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "compute_loss", lambda logits, *_: 41 + 0 * logits.sum())
    assert "over Caffe2's limit of 40, at step 6" in refusal(capsys, train, "run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--num_layers 20", "invalid choice"),
        ("--dtype float --precision bf16", "--dtype contradicts"),
        pytest.param("--num_gpus 2 --batch_size 3", "cannot split", marks=pytest.mark.slow),
        ("--batch_size 25", "larger than an epoch"),
        ("--image_std_per_channel 1 2", "needs 3 values"),
        ("--db_type minidb", "not of --db-type minidb"),
        ("--test_data null", "no database at null"),
        ("--timeout 1000000000000", "--timeout: 1000000000000 is too large"),
        ("--timeout 0", "--timeout: must be 1 or more, not 0"),
        ("--image_size 100000", "from 7 to 8192"),
        ("--shard_id 1", "--shard-id"),
        ("--resume", "no checkpoint"),
        ("--output done", "--resume"),
        ("--output done --resume --lr 1", "--base-learning-rate 0.002, not 1"),
        (f"--load_model_path done/{LAST} --num_layers 34", "--num-layers 18, not 34"),
        (
            "--num_shards 2 --timeout 1 --file_store_path . --output alone",
            "shard 1 did not connect",
        ),
        ("--num_shards 2 --shard_id 1 --timeout 1 --file_store_path .", "shard 0 did not connect"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, train, uninterrupted, capsys):
    shutil.copytree(uninterrupted, "done")
    assert cause in refusal(capsys, train, "run", flags)
    assert not Path("run").exists()


def test_a_network_too_large_for_memory_gets_a_short_error(train, uninterrupted, capsys):
    assert "out of memory" in refusal(capsys, train, "run", "--num_labels 1000000000000")
    checkpoint = torch.load(uninterrupted / LAST, weights_only=True)
    checkpoint["network"]["num_labels"] = 10**12
    torch.save(checkpoint, "huge.pt")
    assert "out of memory" in refusal(capsys, train, "other", "--evaluate huge.pt")


def test_workers_end_with_the_run(train, monkeypatch):
    def noting(records, key, read=data.Records.__getitem__):
        Path(f"{os.getpid()}.reader").touch()
        return read(records, key)

    monkeypatch.setattr(data.Records, "__getitem__", noting)
    train("run", "--workers 1")
    workers = {int(path.stem) for path in Path().glob("*.reader")} - {os.getpid()}
    assert len(workers) == 3  # one for both epochs of training, and one for each validation
    assert not multiprocessing.active_children()


def test_predictions_are_the_checkpoints_answers(uninterrupted, databases):
    with (uninterrupted / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    classes = torch.load(uninterrupted / LAST, weights_only=True)["classes"]
    labels = [classes[Datum.FromString(record).label] for record in records_of(databases[3])]
    assert [(int(row["path"]), row["label"]) for row in rows] == list(enumerate(labels))
    hits = [row["label"] == row["prediction"] for row in rows]
    assert result(uninterrupted)["top1"] == pytest.approx(100 * np.mean(hits))


def test_the_spellings_that_all_examples_share():
    ours = script.flags.explicit_flags(words("--data=a_b --weights c_d.mdl --epochs 2 --lr 1"))
    caffe2 = "--train_data=a_b --load_model_path c_d.mdl --num_epochs 2 --base_learning_rate 1"
    assert ours == script.flags.explicit_flags(words(caffe2)) and ours["train_data"] == Path("a_b")


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_underscores_and_hyphens_changes_no_value(seed):
    random = np.random.default_rng(seed)
    values = {"save_model_name": "a_b-c", "run_id": "x=--y_z", "distributed_interfaces": "e_0"}
    argv = []
    for name, value in values.items():
        flag = "--" + "".join(random.choice(["-", "_"]) if c == "_" else c for c in name)
        argv += [f"{flag}={value}"] if random.random() < 0.5 else [flag, value]
    assert script.flags.explicit_flags(argv) == values


def test_no_record_that_a_run_or_its_ancestors_trained_on_is_scored(
    train, uninterrupted, databases, capsys
):
    trained, unseen = records_of(databases[1]), records_of(databases[3])
    write_minidb(Path("pooled"), [*trained[:5], *unseen, *trained[5:]])
    pooled = ["", "", *words("--test_data pooled --db_type minidb")]
    scored = evaluate(pooled, uninterrupted, "--output scored")
    assert (scored["val_count"], scored["unscored_copies"]) == (13, 24)
    assert scored["val_loss"] == result(uninterrupted)["val_loss"]
    with Path("scored/predictions.csv").open() as file:
        assert [int(row["path"]) for row in csv.DictReader(file)] == list(range(5, 18))
    everything = evaluate(pooled, uninterrupted, "--score-copies")
    assert everything["val_count"] == 37 and everything["val_digest"] != scored["val_digest"]

    write_minidb(Path("other"), unseen[:4])
    flags = [*pooled, "--train_data other --num_epochs 3 --max-steps"]
    child = train("child", *flags, "13 --load_model_path", uninterrupted)
    write_minidb(Path("other"), unseen[4:8])
    assert result(train("grandchild", *flags, "14 --weights", child))["val_count"] == 5
    assert "--score-copies" in refusal(capsys, train, "run", "--test_data", Path(databases[1]))


def test_validation_is_never_in_half_precision(train):
    kinds = set()

    def note(layer, _inputs, output):
        if isinstance(layer, torch.nn.Conv2d):
            kinds.add((layer.training, output.dtype))

    with register_module_forward_hook(note):
        train("run", "--dtype float16 --max-steps 1")
    assert kinds == {(True, torch.float16), (False, torch.float32)}


def test_load_classifier_gives_the_runs_own_answers(uninterrupted, databases):
    model, classes, args = script.load_classifier(uninterrupted)
    images = [data.decode(data.parse(record)) for record in records_of(databases[3])]
    crops = [data.transformed(each, script.validation_transform(args), None) for each in images]
    confidences, outputs = (
        model(data.to_input(torch.tensor(np.stack(crops)), args)).softmax(1).max(1)
    )
    with (uninterrupted / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["prediction"] for row in rows] == [classes[output] for output in outputs]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        confidences.tolist(), abs=1e-5
    )
    assert script.load_classifier(RECORDED / "resnext18_4x2d_5.mdl")[1] == list("0123456789")


@pytest.mark.slow
def test_compile_traces_the_network_and_changes_no_weight(train, uninterrupted, monkeypatch):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    compiled = train("run", "--compile")
    assert graphs
    assert_identical(weights(compiled / LAST), weights(uninterrupted / LAST))


@pytest.mark.slow
def test_the_watchdog_shows_where_a_step_is_stuck(small):
    Path("stuck.py").write_text(
        f"import runpy, sys, time, torch\n"
        f"def stuck_here(*_, calls=[]): calls.append(time.sleep(99 if calls else 1.5))\n"
        f"torch.optim.Optimizer.zero_grad = stuck_here\n"
        f"runpy.run_path({json.dumps(str(ROOT / 'caffe2_port/train.py'))}, run_name='__main__')"
    )
    errors = run_python("stuck.py", *small, "--timeout 1", status=1).stderr
    assert "Timeout (0:00:01)" in errors and "stuck_here" in errors

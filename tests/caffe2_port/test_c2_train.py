import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from support import (
    ROOT,
    assert_identical,
    load_script,
    metrics,
    refusal,
    result,
    run_python,
    untimed_metrics,
    weights,
    words,
)
from support.caffe2 import RECORDED

script = load_script("caffe2_port/train.py")
LAST = "resnext_model_2.pt"


@pytest.fixture(scope="module")
def train(small):
    def run(output, *flags):
        script.main([*small, *words("--output", output, *flags)])
        return Path(output)

    return run


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def evaluate(databases, checkpoint, *flags):
    script.main([*databases[2:], *words("--use_cpu --evaluate", checkpoint, *flags)])
    return result(max(Path("runs/caffe2_port").iterdir()))


def test_sizes_and_classes_come_from_the_database(unbroken):
    rows, final = metrics(unbroken), result(unbroken)
    assert [(row["step"], row["val_count"]) for row in rows] == [(6, 13), (12, 13)]
    assert (final["flags"]["num_labels"], final["checkpoint"]) == (6, str(unbroken / LAST))
    assert [path.name for path in unbroken.glob("*.pt")] == [LAST]


def test_it_learns(train):
    assert result(train("run", "--batch_size 24 --num_epochs 20 --eval-batch-stats"))["top1"] > 45


def test_stopping_and_resuming_equals_the_unbroken_run(train, unbroken):
    train("run", "--max-steps 2")
    for flags in ("--max-steps 6", "--max-steps 7 --workers 1", "", ""):
        resumed = train("run", "--resume", flags)
    assert_identical(weights(resumed / LAST), weights(unbroken / LAST))
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)


def test_a_renamed_checkpoint_goes_on_from_its_own_step(train, unbroken):
    shutil.move(train("first", "--max-steps 8") / "resnext_model_1.pt", "model_77.mdl")
    train("second", "--load_model_path model_77.mdl")
    assert_identical(weights(Path("second", LAST)), weights(unbroken / LAST))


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


def test_a_score_needs_no_model_flags_and_ignores_the_batch_size(unbroken, databases):
    for batch in (1, 5, 64):
        again = evaluate(databases, unbroken / LAST, "--dtype float --batch_size", batch)
        assert again["val_count"] == 13
        assert again["val_loss"] == pytest.approx(result(unbroken)["val_loss"], rel=0.03)
    assert evaluate(databases, unbroken / LAST, "--test_epoch_size 3")["val_count"] == 3


def test_batch_statistics_change_the_score_but_never_the_checkpoint(train, unbroken):
    run = train("run", "--eval-batch-stats")
    assert result(run)["val_loss"] != result(unbroken)["val_loss"]
    assert_identical(weights(run / LAST), weights(unbroken / LAST))


def test_a_mdl_evaluates_and_brings_caffe2s_epoch_size(databases, capsys):
    mdl = RECORDED / "resnext18_4x2d_5.mdl"
    assert evaluate(databases, mdl, "--image_size 64")["val_count"] == 13
    flags = (
        "--image_size 32 --batch_size 2 --lr 0.001 --max-steps 33 --output run --load_model_path"
    )
    script.main([*databases, *words(flags, mdl)])
    assert "--epoch_size is Caffe2's 1,500,000" in capsys.readouterr().out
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
def test_what_crashed_caffe2_works(flags, train):
    assert result(train("run", "--max-steps 1 --batch_size 2", flags))["val_loss"] > 0


def test_null_input_one_mpi_process_and_notices(small, capsys, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setitem(sys.modules, "redis", None)
    flags = "--train_data null --num_channels 5 --num_shards 4 --epoch_size 12 --output run"
    script.main([*small[4:], *words(flags, "--use_nccl --use_ideep False")])
    assert capsys.readouterr().out.count("has no effect") == 2
    assert [row["step"] for row in metrics(Path("run"))] == [3, 6]
    final = result(Path("run"))
    assert (final["top1"], final["val_count"], final["flags"]["use_ideep"]) == (None, 0, False)


def test_divergence_leaves_the_last_good_checkpoint(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "learning_rate", lambda _, step, __: 0.001 if step < 11 else 3e38)
    assert "diverged" in refusal(capsys, train, "run")
    assert [torch.load(path, weights_only=True)["step"] for path in Path("run").glob("*.pt")] == [6]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--num_layers 20", "invalid choice"),
        ("--dtype float --precision bf16", "--dtype contradicts"),
        ("--device cuda", "--use_cpu contradicts"),
        ("--num_gpus 3", "cannot split --batch_size 4"),
        ("--batch_size 25", "larger than an epoch"),
        ("--image_std_per_channel 1 2", "each of 3 channels"),
        ("--db_type minidb", "not of --db_type minidb"),
        ("--test_data null", "no database at null"),
        ("--shard_id 1", "--shard_id"),
        ("--resume", "no checkpoint"),
        ("--output done", "--resume"),
        ("--output done --resume --lr 1", "--base_learning_rate 0.002, not 1"),
        (f"--load_model_path done/{LAST} --num_layers 34", "--num_layers 18, not 34"),
        ("--num_shards 2 --timeout 1 --file_store_path . --output alone", "shard 1 did not come"),
        ("--num_shards 2 --shard_id 1 --timeout 1 --file_store_path .", "shard 0 did not come"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, train, unbroken, capsys):
    shutil.copytree(unbroken, "done")
    assert cause in refusal(capsys, train, "run", flags)
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_watchdog_shows_where_a_step_is_stuck(small):
    Path("stuck.py").write_text(
        f"import runpy, sys, time, torch\n"
        f"def stuck_here(*_, calls=[]): calls.append(time.sleep(99 if calls else 1.5))\n"
        f"torch.optim.Optimizer.zero_grad = stuck_here\n"
        f"runpy.run_path({json.dumps(str(ROOT / 'caffe2_port/train.py'))}, run_name='__main__')"
    )
    errors = run_python("stuck.py", *small, "--timeout 1", status=1).stderr
    assert "outlasted --timeout 1" in errors and "stuck_here" in errors

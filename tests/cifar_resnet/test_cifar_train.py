import shutil
from pathlib import Path

import pytest
import torch

from common.locking import directory_lock

from support import (
    assert_identical,
    load_script,
    metrics,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.cifar import write_cifar

script = load_script("cifar_resnet/train.py")
CHECKPOINT = "checkpoint-instance-0.pt"


@pytest.fixture(scope="module")
def train(cifar):
    def run(output, *flags):
        base = "--recipe quick --epochs 4 --batch-size 12 --device cpu --precision fp32 --data-dir"
        script.main(words(base, cifar, *(["--output", output] if output else []), *flags))
        return Path(output)

    return run


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def test_a_run_learns_and_writes_its_files(unbroken):
    rows, final = metrics(unbroken), result(unbroken)
    assert [(row["epoch"], row["step"]) for row in rows] == [(1, 5), (2, 10), (3, 15), (4, 20)]
    assert final["top1"] == rows[-1]["top1"] > 50
    assert (final["val_count"], final["checkpoint"]) == (23, str(unbroken / CHECKPOINT))
    assert min(final["images_per_second"], rows[0]["images_per_second"]) > 0


def test_plain_sgd_learns_too(train):
    assert result(train("run", "--optimizer sgd --epochs 8"))["top1"] > 50


def test_the_seed_decides_the_weights(train, unbroken):
    expected = weights(unbroken / CHECKPOINT)
    assert_identical(weights(train("same") / CHECKPOINT), expected)
    other = weights(train("other", "--seed 1") / CHECKPOINT)
    assert not torch.equal(other["head.weight"], expected["head.weight"])


def test_stopping_and_resuming_equals_the_unbroken_run(train, unbroken):
    train("", "--max-steps 3")
    for flags in ("--max-steps 10", "--max-steps 12", "", ""):  # the last finds nothing left to do
        train("", "--resume", flags)
    resumed = Path("runs/cifar_resnet/1")
    assert_identical(weights(resumed / CHECKPOINT), weights(unbroken / CHECKPOINT))
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)
    assert result(resumed)["val_loss"] == result(unbroken)["val_loss"]


@pytest.mark.parametrize("recipe", ["standard", "best", "original"])
def test_evaluating_needs_no_model_flags(recipe, train, cifar):
    trained = train("run", "--max-steps 1 --recipe", recipe)
    script.main(
        words(
            "--device cpu --precision fp32 --output again --data-dir",
            cifar,
            "--evaluate",
            trained / CHECKPOINT,
        )
    )
    for key in ("val_loss", "top1", "val_count", "top1_tta"):
        assert result(Path("again")).get(key) == result(trained).get(key)
    assert ("top1_tta" in result(trained)) == (recipe == "best")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(precision, train):
    flags = "--max-steps 1 --batch-size 2 --precision"
    full, half = (metrics(train(name, flags, name))[0] for name in ("fp32", precision))
    assert half["train_loss"] != full["train_loss"]
    assert half["train_loss"] == pytest.approx(full["train_loss"], rel=0.02)


def test_help_and_the_first_lines_say_what_the_batch_is(train, capsys):
    with pytest.raises(SystemExit) as ended:
        script.main(["--help"])
    assert ended.value.code == 0
    assert "per replica" in capsys.readouterr().out
    train("run", "--max-steps 1 --lr 0.25 --dataloader-workers 5")
    printed = capsys.readouterr().out
    assert "global batch 12, learning rate 0.25" in printed
    assert "only on IPUs" in printed


def test_divergence_stops_the_run_and_leaves_the_last_good_checkpoint(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "learning_rate", lambda _, step, total: 0.1 if step < 7 else 1e30)
    assert "not finite in epoch 2" in refusal(capsys, train, "run")
    assert torch.load(Path("run", CHECKPOINT), weights_only=True)["step"] == 5


def test_an_interrupted_save_leaves_the_previous_checkpoint(train, capsys, monkeypatch):
    before = (train("run", "--max-steps 1") / CHECKPOINT).read_bytes()

    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "No space left" in refusal(capsys, train, "run", "--resume")
    assert Path("run", CHECKPOINT).read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch-size 61", "lower --batch-size"),
        ("--batch-size 1", "raise --batch-size"),
        ("--batch-size 31 --num-replicas 2", "step of 62 images"),
        ("--epochs 0", "--epochs"),
        ("--lr nan", "--lr"),
        ("--epoch 3", "unrecognized"),
        ("--device cuda", "--device cuda"),
        ("--resume", "no checkpoint"),
        ("--output file/run", "--output"),
        ("--evaluate absent.pt", "absent.pt"),
        ("--evaluate cut.pt", "cut.pt is cut short"),
        ("--evaluate foreign.pt", "not a checkpoint of cifar_resnet"),
        ("--output done", "--resume"),
        ("--output done --resume --lr 0.5 --seed 1", "--seed 0, not 1"),
        ("--output done --resume --recipe best", "--recipe quick, not best"),
        ("--output done --resume --batch-size 6", "12, not 6"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, train, unbroken, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shutil.copytree(unbroken, "done")
    Path("file").touch()
    Path("cut.pt").write_bytes((unbroken / CHECKPOINT).read_bytes()[:9999])
    torch.save({"state_dict": {}}, "foreign.pt")
    assert cause in refusal(capsys, train, "run", flags)
    assert not Path("run").exists()
    assert Path("done", CHECKPOINT).read_bytes() == (unbroken / CHECKPOINT).read_bytes()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda data: data[:-1], "truncated"), (lambda data: b"\x0a" + data[1:], "label 10")],
)
def test_bad_data_gets_a_short_error(damage, cause, train, capsys):
    batch = write_cifar(Path("data")) / "cifar-10-batches-bin" / "data_batch_3.bin"
    batch.write_bytes(damage(batch.read_bytes()))
    message = refusal(capsys, train, "run", "--data-dir data")
    assert cause in message and "data_batch_3.bin" in message


def test_a_busy_run_folder_is_refused(train, capsys):
    with directory_lock(Path("run")):
        assert "in use by another job" in refusal(capsys, train, "run")


def test_the_speedrun_validates_only_at_its_end(train):
    run = train("run", "--recipe speedrun --epochs 2 --batch-size 60")
    assert ["top1" in row for row in metrics(run)] == [False, True]
    assert "top1_tta" in result(run)


def test_compile_reaches_the_model_and_leaves_the_checkpoint_plain(train, unbroken, monkeypatch):
    """Through Dynamo, but without the minutes that Inductor's code generation takes."""
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model, **kw: compile(model, backend=backend, **kw))
    compiled = weights(train("run", "--compile") / CHECKPOINT)
    assert len(graphs) == 1
    assert_identical(compiled, weights(unbroken / CHECKPOINT))

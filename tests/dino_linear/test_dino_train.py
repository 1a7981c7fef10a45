import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import dino_backbone
import dino_extract
from support import (
    ROOT,
    assert_identical,
    load_script,
    messy_folder,
    metrics,
    refusal,
    result,
    torchrun,
    untimed_metrics,
    weights,
    words,
)
from support.dino import tiny_vit

script = load_script("dino_linear/train.py")
LAST = "checkpoint.pth"
BASE = "--pretrained_weights vit.pth --cache_dir cache --image-size 32 --epochs 4 --batch_size 5"
BASE += " --device cpu --precision fp32 --num_workers 0"


@pytest.fixture
def train(folder):
    torch.save(tiny_vit(), "vit.pth")

    def run(output, *flags, data=folder):
        script.main(words(BASE, "--data_path", data, "--output", output, *flags))
        return Path(output)

    return run


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that goes through the backbone."""
    sizes, forward = [], dino_backbone.Backbone.forward
    monkeypatch.setattr(
        dino_backbone.Backbone, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x)
    )
    return sizes


def test_one_command_scores_and_its_checkpoint_evaluates_and_predicts(train, folder, capsys):
    run = train("run", "--epochs 20")
    printed = capsys.readouterr().out
    final = result(run)
    assert (final["top1"], final["knn_top1"], final["val_count"]) == (100, 100, 13)
    assert final["per_class_top1"] == dict.fromkeys(messy_folder.CLASSES, 100)
    assert printed.count("<- chosen") == 1 and "<- chosen" in (run / "linear.log").read_text()
    assert ("edge of the table" in printed) == (final["chosen_lr"] == 0.1)
    assert sorted(path.name for path in run.glob("*.pth")) == [
        LAST,
        "linear_10.pth",
        "linear_20.pth",
    ]
    assert weights(run / LAST).keys() == {"weight", "bias"}

    flags = "--cache_dir other --precision fp32 --output again --data_path"
    script.main(words(flags, folder, "--evaluate", run / "linear_20.pth"))
    assert result(Path("again"))["val_loss"] == pytest.approx(
        metrics(run)[-1]["val_loss"], abs=1e-5
    )
    capsys.readouterr()
    load_script("dino_linear/predict.py").main(words(run / LAST, folder / "val"))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["classes"][0] for line in lines] == [
        Path(line["path"]).parent.name for line in lines
    ]
    assert len(lines) == 13


def test_validation_has_no_say_in_the_rate_or_the_head(train, folder):
    shutil.copytree(folder, "data")
    for old, new in (("ant", "spare"), ("bee", "ant"), ("spare", "bee")):
        Path("data/val", old).rename(Path("data/val", new))
    straight, swapped = train("straight"), train("swapped", data=Path("data"))
    assert_identical(weights(swapped / LAST), weights(straight / LAST))
    assert result(swapped)["per_class_top1"]["ant"] == 0
    assert result(swapped)["top1"] == pytest.approx(100 * 8 / 13)


def test_the_scaled_rate_is_logged_and_follows_a_cosine(train, capsys):
    rows = metrics(train("run", "--lr 0.5 --batch_size 4 --ga 8"))
    assert "global batch 32, learning rate 0.0625" in capsys.readouterr().out
    assert [row["lr"] / 0.0625 for row in rows] == pytest.approx(
        [1, 0.853553, 0.5, 0.146447], abs=1e-6
    )


@pytest.mark.parametrize("protocol", ["", "--augment"])
def test_stopping_and_resuming_equals_the_unbroken_run(protocol, train):
    unbroken = train("unbroken", protocol)
    train("run", protocol, "--max-steps 3")
    for flags in ("--max-steps 10", "", ""):
        resumed = train("run", protocol, "--resume", flags)
    assert_identical(weights(resumed / LAST), weights(unbroken / LAST))
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)
    assert result(resumed)["val_loss"] == result(unbroken)["val_loss"]


def test_each_picture_passes_once_and_a_warm_cache_loads_no_backbone(train, passes, monkeypatch):
    cold = train("cold")
    assert sum(passes) == 24 + 13
    train("augmented", "--augment")
    assert sum(passes) == 24 + 13 + 4 * 24
    monkeypatch.setattr(dino_extract, "read_backbone", None)
    assert_identical(weights(train("warm") / LAST), weights(cold / LAST))


def test_an_interrupted_extraction_goes_on(train, passes, monkeypatch):
    expected = weights(train("whole", "--cache_dir other") / LAST)
    passes.clear()
    call = dino_extract.Extractor.__call__

    def interrupted(self, images):
        if len(passes) == 3:
            raise KeyboardInterrupt
        return call(self, images)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(dino_extract.Extractor, "__call__", interrupted)
        train("run")
    with next(Path("cache").glob("*/features.bin")).open("ab") as file:
        file.write(b"half a row")
    assert_identical(weights(train("run") / LAST), expected)
    assert sum(passes) == 24 + 13


def repaint_keeping_size_and_date():
    path = Path("data/train/cat/flat.bmp")
    status = path.stat()
    messy_folder.draw(0, 0).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def largest_cache_file():
    return max(Path("cache").glob("*/features.bin"), key=lambda path: path.stat().st_size)


CHANGES = {
    "weights": lambda: torch.save(tiny_vit(seed=1), "vit.pth"),
    "picture": repaint_keeping_size_and_date,
    "added": lambda: messy_folder.draw(1, 7).save("data/train/bee/new.png"),
    "relabelled": lambda: Path("data/train/cat/flat.bmp").rename("data/train/dog/flat.bmp"),
    "cut": lambda: os.truncate(largest_cache_file(), 999),
    "zeroed": lambda: largest_cache_file().write_bytes(bytes(25 * 512 * 4)),
    "record": lambda: largest_cache_file().with_name("progress.json").write_text("{"),
    "--image-size 24": lambda: None,
    "--precision bf16": lambda: None,
    "--n_last_blocks 3 --patch-mean": lambda: None,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_never_meets_a_stale_cache(change, train, folder):
    data = shutil.copytree(folder, Path("data"))
    messy_folder.CAT.save("data/train/cat/flat.bmp")
    train("before", "--epochs 1", data=data)
    CHANGES[change]()
    flags = f"--epochs 1 {change * change.startswith('--')}"
    again, fresh = (
        train("again", flags, data=data),
        train("fresh", flags, "--cache_dir new", data=data),
    )
    assert_identical(weights(again / LAST), weights(fresh / LAST))
    assert result(again)["extraction_images_per_second"]


def test_a_bad_picture_is_named_even_from_the_cache(train, capsys):
    data = messy_folder.write(Path("data"), "truncated")
    assert "cat_train_0.jpg" in refusal(capsys, train, "run", data=data)
    assert result(train("run", "--skip-bad-pictures --augment", data=data))["skipped_pictures"] == 1
    assert "cat_train_0.jpg" in refusal(capsys, train, "other", data=data)


@pytest.mark.parametrize("state", ["three_classes", "named_validation"])
def test_other_folders(state, train):
    assert result(train("run", data=messy_folder.write(Path("data"), state)))["top5"] == 100


@pytest.mark.parametrize("features", ["--n_last_blocks 4", "--n_last_blocks 1 --patch-mean"])
def test_graphcores_and_dinos_heads_evaluate(features, train, folder, capsys):
    run = train("run", features)
    head, backbone = weights(run / LAST), {f"backbone.{k}": v for k, v in tiny_vit().items()}
    ipu = {f"linear_classifier.linear.{name}": value for name, value in head.items()}
    torch.save({"model": backbone | ipu, "epoch": 99}, "graphcore.pth")
    torch.save({"state_dict": {f"module.linear.{k}": v for k, v in head.items()}}, "dino.pth")
    flags = words(
        "--cache_dir cache --image-size 32 --precision fp32 --data_path", folder, "--evaluate"
    )
    assert "--pretrained_weights" in refusal(capsys, script.main, [*flags, "dino.pth"])
    script.main([*flags, *words("graphcore.pth --output one")])
    script.main([*flags, *words("dino.pth --pretrained_weights vit.pth --output two")])
    assert {result(Path(name))["val_loss"] for name in ("one", "two")} == {result(run)["val_loss"]}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--resume"),
        ("--resume --lr 1", "--lr None, not 1"),
        ("--resume --pretrained_weights other.pth", "other weights"),
        (f"--output new --evaluate run/{LAST} --pretrained_weights other.pth", "other weights"),
        ("--output new --evaluate other.pth", "no linear head"),
        ("--output new --num_labels 5", "--num_labels"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, train, capsys):
    torch.save(tiny_vit(seed=1), "other.pth")
    before = (train("run", "--max-steps 1") / LAST).read_bytes()
    assert cause in refusal(capsys, train, "run", flags)
    assert Path("run", LAST).read_bytes() == before


def test_divergence_leaves_the_last_good_head(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "rate_factor", lambda step, *_: 0.1 if step < 7 else 3e38)
    assert "not finite in epoch 2" in refusal(capsys, train, "run", "--lr 1")
    assert torch.load(Path("run", LAST), weights_only=True)["step"] == 5


def test_a_failed_save_leaves_the_old_head(train, capsys, monkeypatch):
    before = (train("run", "--max-steps 1") / LAST).read_bytes()
    monkeypatch.setattr(torch, "save", lambda _, file: file.write(b"half") and os.close(-1))
    assert LAST in refusal(capsys, train, "run", "--resume")
    assert Path("run", LAST).read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["--batch_size 22", "--augment --batch_size 11"])
def test_two_ranks_share_the_work_and_match_one(protocol, train, folder):
    one = train("one", protocol, "--batch_size 22 --cache_dir own")
    torchrun(
        2, ROOT / "dino_linear/train.py", BASE, "--data_path", folder, "--output two", protocol
    )
    torch.testing.assert_close(weights(Path("two", LAST)), weights(one / LAST))
    assert result(Path("two"))["val_count"] == 13

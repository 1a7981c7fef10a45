"""Stopping, for whatever reason, loses nothing; and what a resume inherits."""

import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from image_folder import transforms
from resnet_checkpoint import SafeCheckpointIO
from resnet_module import Classifier
from resnet_resume import resumed_values
from support import (
    assert_identical,
    messy_folder,
    metrics,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.resnet import BASE, EVERYTHING, MACHINE, script


def saved(run):
    return torch.load(Path(run, "last.ckpt"), weights_only=True)


def resume(*flags):
    return script.main(words("--resume --output run --device cpu", *flags))


def on_call(monkeypatch, hook, number, action):
    """Do `action` once, at that call of one of Classifier's hooks."""
    original, calls = getattr(Classifier, hook), []

    def counted(self, *args, **kwargs):
        calls.append(hook)
        if len(calls) == number:
            action()
        return original(self, *args, **kwargs)

    monkeypatch.setattr(Classifier, hook, counted)


def test_sigterm_within_an_accumulation_or_a_validation_is_exact(
    train, folder, monkeypatch, capsys
):
    flags = f"{EVERYTHING} --batch-size 3 --gradient-accumulation 2"
    whole = train("whole", flags)
    data = ["--imagenet-data-path", folder]
    parts = [
        ("on_train_batch_start", 3, 2, lambda: train("run", flags)),  # halfway through step 2
        ("on_validation_batch_start", 2, 4, lambda: resume(*data)),
        ("on_train_batch_start", 2, 5, lambda: resume(*data)),
    ]
    for hook, call, step, start in parts:
        on_call(monkeypatch, hook, call, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit, match="143"):
            start()
        assert f"SIGTERM: saved at step {step};" in capsys.readouterr().out
    resume(*data)
    for key in ("state_dict", "current_model_state"):
        assert_identical(saved("run")[key], saved(whole)[key])
    assert untimed_metrics(Path("run")) == untimed_metrics(whole)
    assert list(Path("run").glob(".last*")) == []


def test_a_bad_validation_image_costs_no_training(train, folder, rates, capsys):
    whole = train("whole")
    shutil.copytree(folder, "data")
    Path("data/val/ant/broken.jpg").write_text("<html>")
    rates.clear()
    assert "broken.jpg" in refusal(capsys, train, "run", "--imagenet-data-path data")
    Path("data/val/ant/broken.jpg").unlink()
    resume("--imagenet-data-path data")
    assert len(rates) == 8
    assert untimed_metrics(Path("run")) == untimed_metrics(whole)


def test_the_unreadable_image_that_stopped_a_run_may_be_removed(train, folder, capsys):
    shutil.copytree(folder, "data")
    train("run", "--imagenet-data-path data --max-steps 4")
    victim = Path("data", messy_folder.VICTIM)
    victim.write_bytes(victim.read_bytes()[:-200])
    assert victim.name in refusal(capsys, resume, "--imagenet-data-path data")
    victim.unlink()
    assert resume("--imagenet-data-path data")["skipped_pictures"] == 1
    assert saved("run")["step"] == 8


def test_without_skipping_no_substitute_is_searched_for(train, folder, monkeypatch, capsys):
    shutil.copytree(folder, "data")
    for path in Path("data").glob("train/*/*"):
        path.write_bytes(path.read_bytes()[:-200])
    load_crop = Mock(wraps=transforms.load_crop)
    monkeypatch.setattr(transforms, "load_crop", load_crop)
    assert "--skip-bad-images" in refusal(capsys, train, "run", "--imagenet-data-path data")
    assert load_crop.call_count == 6  # one batch


def test_a_resume_counts_the_images_that_were_skipped_before_it(train, folder):
    shutil.copytree(folder, "data")
    for path in Path("data").glob("train/*/*_0.jpg"):
        path.write_bytes(path.read_bytes()[:-200])
    train("run", "--imagenet-data-path data --skip-bad-images --epochs 1 --max-steps 3")
    Path("data").rename("moved")
    assert resume("--imagenet-data-path moved")["skipped_pictures"] == 6


@pytest.mark.parametrize("epoch", [1, 2])
def test_weights_that_fail_their_validation_are_not_kept(epoch, train, monkeypatch, capsys):
    def spoilt(self, batch, batch_idx):
        return self(batch[0]) * (torch.nan if self.current_epoch + 1 == epoch else 1)

    monkeypatch.setattr(Classifier, "validation_step", spoilt)
    assert f"not finite in epoch {epoch}" in refusal(capsys, train, "run")
    steps = [saved(path.parent)["step"] for path in Path("run").glob("*last.ckpt*")]
    assert steps == [4] * (epoch - 1)


def test_a_diverged_run_stops_before_its_epoch_ends(train, rates, monkeypatch, capsys):
    monkeypatch.setattr("resnet_saving.CHECK_EVERY", 3)
    assert "not finite" in refusal(capsys, train, "run", "--batch-size 2 --lr 1e18")
    assert len(rates) == 3


def test_a_failed_first_save_blocks_nothing(train, monkeypatch, capsys):
    def full_disk(*_, **__):
        raise OSError("no space left")

    flags = "--max-steps 1 --checkpoint-output-dir kept"
    with monkeypatch.context() as patch:
        patch.setattr(SafeCheckpointIO, "save_checkpoint", full_disk)
        assert "no space" in refusal(capsys, train, "run", flags)
    train("run", flags)
    train("run", flags, "--resume --max-steps 2")
    assert saved("kept")["step"] == 2


def test_a_checkpoint_kept_elsewhere_resumes_into_its_own_run_folder(folder):
    def run(flags):
        return script.main(words(BASE, "--imagenet-data-path", folder, flags))["run_folder"]

    first, other = run("--max-steps 1 --checkpoint-output-dir kept"), run("--max-steps 1")
    before = result(Path(other))
    assert run("--max-steps 2 --checkpoint-output-dir kept --resume") == first != other
    assert result(Path(other)) == before


def test_a_preset_named_again_does_not_undo_the_flags_that_overrode_it(cifar, capsys):
    Path("mine.yaml").write_text("epochs: 5\nlr: 0.1\nwidth: 16\nstem: pooled\nbatch-size: 8")
    data = ["--data-dir", cifar]
    script.main(
        words("--config mine.yaml --epochs 2 --lr 0.02 --output run --max-steps 1", MACHINE, *data)
    )
    for step, again in ((2, ""), (3, "--config mine.yaml")):
        flags = resume(again, "--max-steps", step, *data)["flags"]
        assert (flags["epoch"], flags["lr"], flags["precision"]) == (2, 0.02, "fp32")
    assert resume("--config mine.yaml --epochs 5 --max-steps 4", *data)["flags"]["epoch"] == 5

    Path("mine.yaml").write_text("epochs: 7")
    assert resume("--config mine.yaml --max-steps 4", *data)["flags"]["epoch"] == 7
    assert "--width 16, not 32" in refusal(capsys, resume, "--config cifar10", *data)


@pytest.mark.parametrize(
    ("flags", "replicas", "expected"),
    [
        ("", 1, (6, 2)),
        ("", 2, (6, 1)),
        ("", 3, (4, 1)),
        ("--batch-size 6", 1, (6, 2)),
        ("--batch-size 12", 1, (12, 1)),
        ("--batch-size 2 --global-batch-size 12", 2, (2, 3)),
        ("--batch-size 3 --gradient-accumulation 4", 1, (3, 4)),
        ("--batch-size 3", 1, None),
        ("--gradient-accumulation 1", 1, None),
        ("--global-batch-size 24", 1, None),
        ("", 5, None),
    ],
)
def test_a_resume_keeps_the_global_batch(flags, replicas, expected, stopped_run):
    checkpoint, args = saved(stopped_run), script.parse_args(words("--resume", flags))
    checkpoint["settings"].update(global_batch_size=12, gradient_accumulation=2)
    if expected is None:
        with pytest.raises(ValueError, match="a global batch of 12"):
            resumed_values(checkpoint, args, replicas, Path())
        return
    values = resumed_values(checkpoint, args, replicas, Path())
    assert (values["micro_batch_size"], values["gradient_accumulation"]) == expected


def test_a_version_1_checkpoint_with_no_result_beside_it_keeps_its_micro_batch(train, folder):
    flags = "--batch-size 3 --gradient-accumulation 2 --epochs 1"
    whole, checkpoint = train("whole", flags), saved(train("run", flags, "--max-steps 2"))
    for name in ("micro_batch_size", "gradient_accumulation", "val_fraction"):
        del checkpoint["settings"][name]
    torch.save({**checkpoint, "format_version": 1}, "run/last.ckpt")
    Path("run/result.json").unlink()
    resume("--imagenet-data-path", folder)
    assert_identical(weights("run/last.ckpt"), weights(whole / "last.ckpt"))


def test_what_cannot_be_resumed_is_named(stopped_run, folder, capsys):
    shutil.copytree(stopped_run, "run")
    assert "--imagenet-data-path" in refusal(capsys, resume)
    checkpoint = saved("run")
    del checkpoint["optimizer_states"][0]["state"][3]
    torch.save(checkpoint, "run/last.ckpt")
    assert "optimizer" in refusal(capsys, resume, "--imagenet-data-path", folder)
    assert (metrics(Path("run")), result(Path("run"))) == (
        metrics(stopped_run),
        result(stopped_run),
    )

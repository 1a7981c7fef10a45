"""Stopping, for whatever reason, loses nothing; and what a resume inherits."""

import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support import (
    assert_identical,
    load_script,
    messy_folder,
    metrics,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.resnet import BASE, EVERYTHING, MACHINE, Classifier, resnet_module, script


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
        assert f"SIGTERM: saved at step {step}\n" in capsys.readouterr().out
    resume(*data)
    for key in ("state_dict", "current_model_state"):
        assert_identical(saved("run")[key], saved(whole)[key])
    assert untimed_metrics(Path("run")) == untimed_metrics(whole)
    assert list(Path("run").glob("*last.ckpt?*")) == []


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_kill_in_a_validation_costs_no_training(epoch, train, folder, rates, monkeypatch):
    def keep_the_folder_as_it_is(module, *_):
        if module.current_epoch + 1 == epoch and not Path("run").exists():
            shutil.copytree("whole", "run")

    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "on_validation_batch_start", keep_the_folder_as_it_is)
        whole = train("whole")
    rates.clear()
    resume("--imagenet-data-path", folder)
    assert len(rates) == 8 - 4 * epoch
    assert untimed_metrics(Path("run")) == untimed_metrics(whole)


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


def test_a_resume_counts_the_images_that_were_skipped_before_it(train, folder):
    shutil.copytree(folder, "data")
    for path in Path("data").glob("train/*/*_0.jpg"):
        path.write_bytes(path.read_bytes()[:-200])
    train("run", "--imagenet-data-path data --skip-bad-images --epochs 1 --max-steps 3")
    Path("data").rename("moved")
    assert resume("--imagenet-data-path moved")["skipped_pictures"] == 6


@pytest.mark.parametrize("epoch", [1, 2])
def test_weights_that_fail_their_validation_are_not_kept(epoch, train, monkeypatch, capsys):
    def spoilt(self, images):
        fails = self.trainer.validating and self.current_epoch + 1 == epoch
        return self.model(images) * (torch.nan if fails else 1)

    monkeypatch.setattr(Classifier, "forward", spoilt)
    assert "validation loss is not finite" in refusal(capsys, train, "run")
    steps = [saved(path.parent)["step"] for path in Path("run").glob("*last.ckpt*")]
    assert steps == [4] * (epoch - 1)


def test_a_diverged_run_stops_before_its_epoch_ends(train, rates, monkeypatch, capsys):
    monkeypatch.setattr(load_script("lightning_resnet/plumbing.py"), "CHECK_EVERY", 3)
    assert "not finite" in refusal(capsys, train, "run", "--batch-size 2 --lr 1e18")
    assert len(rates) == 3


def test_a_failed_first_save_blocks_nothing(train, monkeypatch, capsys):
    def full_disk(*_, **__):
        raise OSError("no space left")

    flags = "--max-steps 1 --checkpoint-output-dir kept"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full_disk)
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
    assert resume("--config mine.yaml --max-steps 5", *data)["flags"]["epoch"] == 7
    assert "--width 16, not 32" in refusal(capsys, resume, "--config cifar10", *data)


@pytest.fixture(scope="module")
def accumulating(folder, tmp_path_factory):
    """A run folder after step 1 of 2, with a global batch of 6 x 2."""
    place = tmp_path_factory.mktemp("accumulating")
    flags = "--gradient-accumulation 2 --max-steps 1 --norm-type group --norm-num-groups 4"
    script.main(words(BASE, flags, "--data", folder, "--output", place))
    return place


def test_a_resume_may_split_the_global_batch_in_another_way(accumulating, folder):
    ends = []
    for flags, expected in [
        ("", (6, 2)),
        ("--batch-size 12", (12, 1)),
        ("--batch-size 4 --global-batch-size 12", (4, 3)),
        ("--batch-size 3 --gradient-accumulation 4", (3, 4)),
    ]:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(accumulating, "run")
        used = resume(flags, "--max-steps 3 --data", folder)["flags"]
        assert (used["micro_batch_size"], used["gradient_accumulation"]) == expected
        ends.append(weights("run/last.ckpt"))
        torch.testing.assert_close(ends[-1], ends[0], atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "flags", ["--batch-size 3", "--gradient-accumulation 1", "--global-batch-size 24"]
)
def test_a_resume_keeps_the_global_batch(flags, accumulating, folder, capsys):
    shutil.copytree(accumulating, "run")
    assert re.search("global.batch.* 12, not", refusal(capsys, resume, flags, "--data", folder))


def test_lightnings_counters_are_right_after_a_resume(stopped_run, folder, monkeypatch):
    shutil.copytree(stopped_run, "run")
    starts = []

    def note(module):
        starts.append((module.current_epoch, module.global_step))

    monkeypatch.setattr(Classifier, "on_train_epoch_start", note)
    resume("--data", folder)
    assert starts == [(0, 1), (1, 4)]


def as_version_2(path):
    """Rewrite a checkpoint with the keys that version 2 had in place of today's."""
    content = torch.load(path, weights_only=True)
    settings = content["settings"]
    for name in ("ema_warmup", "scale", "hflip", "clip_grad", "skip_bad_images"):
        del settings[name]
    content["hyper_parameters"] = {"classes": content["classes"], "steps_per_epoch": 4}
    settings["train_count"] = content.pop("trained_on")["count"]
    for name in ("log", "optimizer_class", "own_transform", "rate", "skipped"):
        del content[name]
    return {**content, "format_version": 2}


def test_a_released_run_keeps_its_ema_and_gets_the_row_that_it_lacks(train, folder):
    flags = "--ema-decay 0.9 --no-ema-warmup"
    whole, run = train("whole", flags), train("run", flags, "--max-steps 4")
    (row,) = metrics(run)
    torch.save({**as_version_2("run/last.ckpt"), "row": row}, "run/last.ckpt")
    Path("run/metrics.jsonl").write_text("")
    Path("run/result.json").unlink()
    resume("--data", folder)
    assert_identical(weights("run/last.ckpt"), weights(whole / "last.ckpt"))
    assert untimed_metrics(run) == [pytest.approx(row) for row in untimed_metrics(whole)]


def test_a_version_1_checkpoint_with_no_result_beside_it_keeps_its_micro_batch(train, folder):
    flags = "--batch-size 3 --gradient-accumulation 2 --epochs 1"
    whole, run = train("whole", flags), train("run", flags, "--max-steps 2")
    checkpoint = as_version_2(run / "last.ckpt")
    for name in ("micro_batch_size", "gradient_accumulation", "val_fraction"):
        del checkpoint["settings"][name]
    torch.save({**checkpoint, "format_version": 1}, "run/last.ckpt")
    Path("run/result.json").unlink()
    resume("--data", folder)
    assert_identical(weights("run/last.ckpt"), weights(whole / "last.ckpt"))


def test_what_cannot_be_resumed_is_named(stopped_run, folder, capsys, monkeypatch):
    shutil.copytree(stopped_run, "run")
    assert "--imagenet-data-path" in refusal(capsys, resume)
    create_optimizer = resnet_module.create_optimizer

    def edited(model, args):
        return create_optimizer(model, replace(args, momentum=0.5))

    monkeypatch.setattr(resnet_module, "create_optimizer", edited)
    assert "momentum has changed" in refusal(capsys, resume, "--data", folder)
    assert (metrics(Path("run")), result(Path("run"))) == (
        metrics(stopped_run),
        result(stopped_run),
    )

"""Where a resume continues, and what it inherits."""

import gzip
import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from support import (
    STORED,
    assert_identical,
    metrics,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.resnet import BASE, EVERYTHING, MACHINE, Classifier, logged, resnet_module, script


def saved(run):
    return torch.load(Path(run, "last.ckpt"), weights_only=True)


def resume(*flags):
    return script.main(words("--resume --output run --device cpu --workers 0", *flags))


@pytest.mark.parametrize(
    "flags", [f"{EVERYTHING} --optimizer rmsprop_tf", "--optimizer adamw --precision bf16"]
)
def test_a_resume_from_an_epochs_end_is_exact(flags, train, folder):
    flags += " --gradient-accumulation 2"
    whole, run = train("whole", flags), train("run", flags, "--max-steps 2")
    resume("--data", folder)
    for key in ("state_dict", "current_model_state")[: 1 + ("ema" in flags)]:
        assert_identical(saved(run)[key], saved(whole)[key])
    assert untimed_metrics(run) == untimed_metrics(whole)
    assert logged(run, "batch_loss") == logged(whole, "batch_loss")
    assert ("train_top1" in metrics(run)[0]) == ("mixup" not in flags)


@pytest.mark.parametrize("mode", ["during", "none"])
def test_a_resume_from_mid_epoch_takes_the_remaining_steps(mode, train, whole_run, rates):
    for stop in (1, 3, 5, 99):
        run = train("run", "--validation-mode", mode, "--max-steps", stop, "--resume" * (stop > 1))
    assert (rates[3], rates[7]) == tuple(row["lr"] for row in metrics(whole_run))
    assert [(row["epoch"], row["step"]) for row in metrics(run)] == [(1, 4), (2, 8)]
    assert len(rates) == result(run)["step"] == saved(run)["step"] == 8


def test_sigterm_in_a_validation_goes_back_to_the_last_epoch(train, whole_run, monkeypatch):
    def terminate(module, *_):
        if module.current_epoch == 1:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Classifier, "on_validation_batch_start", terminate)
        train("run")
    assert untimed_metrics(train("run", "--resume")) == untimed_metrics(whole_run)


def test_a_resume_counts_the_images_that_were_skipped_before_it(train, folder):
    shutil.copytree(folder, "data")
    for path in Path("data").glob("train/*/*_0.jpg"):
        path.write_bytes(path.read_bytes()[:-200])
    train("run", "--imagenet-data-path data --skip-bad-images --max-steps 4")
    assert resume("--imagenet-data-path data --max-steps 5")["skipped_pictures"] == 6


def test_weights_that_fail_their_validation_are_not_kept(train, monkeypatch, capsys):
    def spoilt(self, images):
        fails = self.trainer.validating and self.current_epoch == 1
        return self.model(images) * (torch.nan if fails else 1)

    monkeypatch.setattr(Classifier, "forward", spoilt)
    assert "validation loss is not finite" in refusal(capsys, train, "run")
    assert saved("run")["step"] == 4


def test_a_diverged_run_stops_before_its_epoch_ends(cifar, train, rates, monkeypatch, capsys):
    def linear(args, classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 24 * 24, classes))

    monkeypatch.setattr(resnet_module, "create_model", linear)
    flags = "--data cifar10 --batch-size 1 --lr 1e29 --data-dir"  # 60 steps an epoch
    assert "not finite by step 50" in refusal(capsys, train, "run", flags, cifar)
    assert len(rates) == 50


def test_a_failed_first_save_blocks_nothing(train, monkeypatch, capsys):
    def full_disk(*_, **__):
        raise OSError("no space left")

    flags = "--max-steps 1 --checkpoint-output-dir kept"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full_disk)
        assert "no space" in refusal(capsys, train, "run", flags)
    train("run", flags)
    assert saved("kept")["step"] == 1
    assert "--resume" in refusal(capsys, train, "other", flags)


def test_a_checkpoint_kept_elsewhere_resumes_into_its_own_run_folder(folder):
    def run(flags):
        return script.main(words(BASE, "--imagenet-data-path", folder, flags))["run_folder"]

    first, other = run("--max-steps 1 --checkpoint-output-dir kept"), run("--max-steps 1")
    before = result(Path(other))
    assert run("--max-steps 2 --checkpoint-output-dir kept --resume") == first != other
    assert result(Path(other)) == before


def test_a_resume_inherits_a_preset_and_refuses_one_that_contradicts_it(cifar, capsys):
    Path("mine.yaml").write_text("epochs: 5\nlr: 0.1\nwidth: 16\nstem: pooled\nbatch-size: 8")
    first = words("--config mine.yaml --lr 0.02 --data-dir", cifar)
    script.main(words(*first, MACHINE, "--output run --max-steps 1"))
    for step, again in ((2, first), (3, first[-2:])):
        flags = resume(*again, "--max-steps", step)["flags"]
        assert (flags["epoch"], flags["lr"], flags["precision"]) == (5, 0.02, "fp32")
    assert "--lr 0.02, not 0.1" in refusal(capsys, resume, "--config mine.yaml --data-dir", cifar)


@pytest.fixture(scope="module")
def accumulating(folder, tmp_path_factory):
    """A run folder after the first epoch's two steps, with a global batch of 6 x 2."""
    place = tmp_path_factory.mktemp("accumulating")
    flags = "--gradient-accumulation 2 --max-steps 2 --norm-type group --norm-num-groups 4"
    script.main(words(BASE, flags, "--data", folder, "--output", place))
    return place


def test_a_resume_may_split_the_global_batch_in_another_way(accumulating, folder):
    ends = []
    for flags, expected in [("", (6, 2)), ("--batch-size 4", (4, 3))]:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(accumulating, "run")
        used = resume(flags, "--max-steps 3 --data", folder)["flags"]
        assert (used["micro_batch_size"], used["gradient_accumulation"]) == expected
        ends.append(weights("run/last.ckpt"))
    torch.testing.assert_close(*ends, atol=5e-4, rtol=0)
    assert resume("--batch-size 12 --data", folder)["step"] == 4  # from mid-epoch, too


@pytest.mark.parametrize(
    "flags", ["--batch-size 5", "--gradient-accumulation 1", "--global-batch-size 24"]
)
def test_a_resume_keeps_the_global_batch(flags, accumulating, folder, capsys):
    shutil.copytree(accumulating, "run")
    message = refusal(capsys, resume, flags, "--data", folder)
    assert re.search("--global-batch-size 12(,| is) not", message)


def stored_run(version):
    shutil.copytree(STORED / version / "lightning_resnet", "run")
    Path("run/last.ckpt").write_bytes(gzip.decompress(Path("run/last.ckpt.gz").read_bytes()))
    return saved("run")


def test_a_version_1_checkpoint_with_no_result_beside_it_keeps_its_micro_batch(folder):
    content = stored_run("v1")
    content["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"] *= 2
    torch.save(content, "run/last.ckpt")
    Path("run/result.json").unlink()
    final = resume("--data", folder)
    assert (final["flags"]["micro_batch_size"], final["step"]) == (3, 8)
    assert not final["flags"]["ema_warmup"]  # which that release did not have


def test_an_older_run_of_an_ipu_is_scored_but_not_resumed(folder, capsys):
    content = stored_run("v2")
    content["optimizer_states"][0].update(state={}, ipu_state={})
    torch.save(content, "run/last.ckpt")
    assert "optimizer_states" in refusal(capsys, resume, "--data", folder)
    scored = script.main(words(MACHINE, "--evaluate run --data", folder))
    assert scored["val_loss"] == pytest.approx(result(Path("run"))["val_loss"], rel=0.01)


def test_an_older_run_that_has_lost_a_recorded_bad_image_resumes(folder, capsys):
    stored_run("v3")
    next(shutil.copytree(folder, Path("data")).glob("train/ant/*")).unlink()
    assert "23 training images, not 24" in refusal(capsys, resume, "--data data")
    Path("run/unreadable").mkdir()
    Path("run/unreadable/0.json").write_text(json.dumps({"name": "ant/ant_train_0.jpg"}))
    assert resume("--data data")["step"] == 4 + 3
    assert len(saved("run")["seen_digests"].split()) == 23


def test_a_resume_asks_for_the_data(stopped_run, capsys):
    shutil.copytree(stopped_run, "run")
    assert "--imagenet-data-path" in refusal(capsys, resume)
    assert result(Path("run")) == result(stopped_run)

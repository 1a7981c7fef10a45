"""Every example meets the same faults in the same way. A further example needs a row in JOBS."""

import csv
import os
import random
import shutil
import signal
import sys
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from support import (
    STORED,
    assert_identical,
    load_script,
    metrics,
    refusal,
    untimed_metrics,
    weights,
    words,
)
from support.edits import edited_copy
from support.jobs import JOBS, MACHINE, make_databases


class Example:
    """One example with its own copy of the data, and a finished run to compare with."""

    def __init__(self, name, place, sources):
        self.name, self.job = name, JOBS[name]
        self.main = load_script(f"{name}/train.py").main
        self.data = self.job.write_data(place, sources)
        self.whole = self.start("--output", place / "whole")
        self.checkpoint = Path(self.whole["checkpoint"])

    def run(self, *flags, data=None):
        """With no flag for the model or the recipe."""
        return self.main(words(*(data or self.data), MACHINE, *flags))

    def start(self, *flags, data=None):
        return self.run(self.job.flags, "--epochs 3", *flags, data=data)

    def stopped(self):
        """A run that --max-steps has stopped after its first epoch. Returns its checkpoint."""
        steps = metrics(Path(self.whole["run_folder"]))[0]["step"]
        checkpoint = Path(self.start("--output run --max-steps", steps)["checkpoint"])
        for spare in checkpoint.parent.glob("*.previous"):  # a fallback would hide the refusal
            spare.unlink()
        return checkpoint

    def assert_ends_as_the_whole_run(self, result):
        assert_identical(weights(result["checkpoint"]), weights(self.checkpoint))
        ours, theirs = (untimed_metrics(Path(each["run_folder"])) for each in (result, self.whole))
        assert ours == [pytest.approx(row) for row in theirs]


@pytest.fixture(scope="module", params=JOBS)
def example(request, tmp_path_factory, cifar, folder):
    return Example(request.param, tmp_path_factory.mktemp(request.param), (cifar, folder))


@contextmanager
def after_each_step(action):
    """Call `action(optimizer, steps taken)`. Returns the list of the optimizers that stepped."""
    steps = []

    def hook(optimizer, *_):
        steps.append(optimizer)
        action(optimizer, len(steps))

    with register_optimizer_step_post_hook(hook):
        yield steps


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def assert_refused_both_ways(example, checkpoint, capsys, cause):
    before = contents("run")
    assert cause in refusal(capsys, example.run, "--evaluate", checkpoint)
    assert cause in refusal(capsys, example.run, "--output run --resume")
    assert contents("run").items() >= {(k, v) for k, v in before.items() if k.suffix != ".log"}


def test_a_flipped_bit(example, capsys):
    checkpoint = example.stopped()
    with zipfile.ZipFile(checkpoint) as archive:
        tensors = [each for each in archive.infolist() if "/data/" in each.filename]
    largest, content = max(tensors, key=lambda each: each.file_size), checkpoint.read_bytes()
    offset = largest.header_offset + random.Random(0).randrange(200, largest.file_size)
    checkpoint.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
    assert_refused_both_ways(example, checkpoint, capsys, "damaged")


def test_a_missing_key(example, capsys):
    checkpoint = example.stopped()
    whole = torch.load(checkpoint, weights_only=True)
    for key in ("format_version", "state_dict"):
        torch.save({name: value for name, value in whole.items() if name != key}, checkpoint)
        assert_refused_both_ways(example, checkpoint, capsys, key)
    *kept, (lost, _) = whole["state_dict"].items()
    torch.save({**whole, "state_dict": dict(kept)}, checkpoint)
    assert_refused_both_ways(example, checkpoint, capsys, lost.rpartition(".")[2])
    for key in whole.keys() & {"optimizer", "optimizer_states", "step", "settings"}:
        torch.save({name: value for name, value in whole.items() if name != key}, checkpoint)
        assert key in refusal(capsys, example.run, "--output run --resume")


def test_changed_training_data(example, capsys, cifar, folder):
    data = example.job.write_data(Path("own").resolve(), (cifar, folder))
    example.start("--output run --max-steps 1", data=data)
    example.job.relabel(Path("own"))
    assert "resume" in refusal(capsys, example.run, "--output run --resume", data=data)


def test_the_same_data_in_another_place_resumes_with_no_other_flag(example, cifar, folder):
    example.stopped()
    moved = example.job.write_data(Path("moved").resolve(), (cifar, folder))
    example.assert_ends_as_the_whole_run(example.run("--output run --resume", data=moved))


def test_a_flag_that_contradicts_the_run(example, capsys):
    example.start("--output run --max-steps 1 --seed 1")
    assert "--seed 1, not 0" in refusal(capsys, example.run, "--output run --resume --seed 0")


def test_nan_in_training_leaves_the_last_good_checkpoint(example, capsys):
    def spoil(optimizer, _):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.data.fill_(torch.nan)

    checkpoint = example.stopped()
    before = checkpoint.read_bytes()
    with after_each_step(spoil):
        assert "not finite" in refusal(capsys, example.run, "--output run --resume")
    assert checkpoint.read_bytes() == before
    assert not any(b"NaN" in path.read_bytes() for path in Path("run").glob("*.json*"))


def test_nan_weights_get_no_score(example, capsys):
    content = torch.load(example.checkpoint, weights_only=True)
    for tensor in filter(torch.is_floating_point, content["state_dict"].values()):
        tensor.fill_(torch.nan)
    torch.save(content, "nan.pt")
    assert "not finite" in refusal(capsys, example.run, "--evaluate nan.pt --output run")
    assert not Path("run/result.json").exists()


@pytest.mark.parametrize("beyond_an_epoch", [0, 1])
def test_sigterm_gives_status_143_and_the_resume_is_exact(beyond_an_epoch, example):
    """Some examples save at the signal, and the others go back to the end of the first epoch."""
    last = metrics(Path(example.whole["run_folder"]))[0]["step"] + 1 + beyond_an_epoch

    def terminate(_, step):
        if step == last and callable(signal.getsignal(signal.SIGTERM)):
            signal.raise_signal(signal.SIGTERM)
        elif step == last:
            sys.exit(143)  # as a shell reports the default handler, which would end the tests

    handler = signal.getsignal(signal.SIGTERM)
    with after_each_step(terminate), pytest.raises(SystemExit) as ended:
        example.start("--output run")
    assert ended.value.code == 143 and signal.getsignal(signal.SIGTERM) == handler
    example.assert_ends_as_the_whole_run(example.run("--output run --resume"))


@pytest.mark.parametrize("name", ["predictions.csv", "result.json"])
def test_a_file_of_the_user_is_never_replaced(name, example, capsys):
    Path("mine").mkdir()
    Path("mine", name).write_text("path,prediction\n")
    assert name in refusal(capsys, example.start, "--output mine")
    assert name in refusal(capsys, example.run, "--output mine --evaluate", example.checkpoint)
    assert contents("mine") == {Path("mine", name): b"path,prediction\n"}

    example.stopped()
    Path("run/result.json").unlink()
    shutil.copy(Path("mine", name), "run")
    assert name in refusal(capsys, example.run, "--output run --resume")
    assert Path("run", name).read_text() == "path,prediction\n"


def test_an_evaluation_is_never_replaced(example, capsys):
    example.run("--output scored --evaluate", example.checkpoint)
    before = contents("scored")
    assert "--output" in refusal(
        capsys, example.run, "--output scored --evaluate", example.stopped()
    )
    assert contents("scored") == before


def test_a_result_never_outlives_its_weights(example):
    def interrupt(_, step):
        if step > metrics(Path(example.whole["run_folder"]))[0]["step"]:
            raise KeyboardInterrupt

    shutil.copytree(example.whole["run_folder"], "run")
    with after_each_step(interrupt), pytest.raises(SystemExit):
        example.run("--output run --resume --epochs 5")
    assert len(metrics(Path("run"))) == 4
    assert not Path("run/result.json").exists() and not Path("run/predictions.csv").exists()


def test_evaluating_repeats_the_score_whatever_precision_the_machine_has(example, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)
    again = example.main(words(*example.data, "--device cpu --evaluate", example.checkpoint))
    assert again["val_loss"] == pytest.approx(example.whole["val_loss"], rel=1e-5)


def test_code_that_computes_something_else_does_not_score_a_checkpoint(example, capsys):
    def shift(layer, _inputs, output):
        if isinstance(layer, torch.nn.Conv2d):
            return 1 - 3 * output.flip(1)

    with register_module_forward_hook(shift):
        assert "outputs" in refusal(capsys, example.run, "--evaluate", example.checkpoint)


def test_a_gpu_that_pytorch_cannot_use_is_passed_over(example, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    example.main(words(*example.data, example.job.flags, "--max-steps 1"))
    printed = capsys.readouterr().out
    assert "PyTorch cannot use it" in printed and "device cpu" in printed


@pytest.mark.parametrize(
    "words_of_pytorch",
    [
        "MPS backend out of memory",
        "DefaultCPUAllocator: not enough memory",
        "can't allocate memory",
    ],
)
def test_a_shortage_of_memory_is_named(words_of_pytorch, example, capsys):
    def fail(*_):
        raise RuntimeError(words_of_pytorch)

    with after_each_step(fail):
        assert "out of memory" in refusal(capsys, example.start, "--output run")


def test_a_bug_keeps_its_traceback(example):
    def fail(*_):
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")

    with after_each_step(fail), pytest.raises(RuntimeError, match="shapes"):
        example.start("--output run")


def test_a_foreign_run_folder(example, capsys):
    other = "dino_linear" if example.name == "cifar_resnet" else "cifar_resnet"
    shutil.copytree(STORED / "v1" / other, "run")
    before = contents("run")
    assert "--output" in refusal(capsys, example.start, "--output run")
    assert "--output" in refusal(capsys, example.run, "--output run --evaluate", example.checkpoint)
    assert "--output" in refusal(capsys, example.start, "--output run --resume")
    assert contents("run") == before


@pytest.mark.parametrize("split", ["train", "val"])
def test_nothing_readable(split, example, capsys, cifar, folder):
    data = example.job.write_data(Path("own").resolve(), (cifar, folder))
    skipping = example.job.spoil(Path("own"), split)
    refusal(capsys, example.start, "--output run", skipping, data=data)
    assert not Path("run/result.json").exists()


def test_a_damaged_row_of_metrics(example):
    example.stopped()
    os.truncate("run/metrics.jsonl", Path("run/metrics.jsonl").stat().st_size - 20)
    example.assert_ends_as_the_whole_run(example.run("--output run --resume"))


def test_a_finished_run_says_that_it_took_no_step_and_is_never_rewritten(example, capsys):
    shutil.copytree(example.whole["run_folder"], "run")
    before = contents("run")
    with after_each_step(lambda *_: None) as steps:
        again = example.run("--output run --resume")
    assert "no step was taken" in capsys.readouterr().out and steps == []
    assert again == {**example.whole, "run_folder": "run"}
    assert "--seed 0, not 1" in refusal(capsys, example.run, "--output run --resume --seed 1")
    assert contents("run") == before
    assert len(metrics(Path(example.run("--output run --resume --epochs 4")["run_folder"]))) == 4


def test_a_finished_run_is_not_passed_off_for_other_validation_images(
    example, capsys, cifar, folder
):
    shutil.copytree(example.whole["run_folder"], "run")
    data = example.job.write_data(Path("own").resolve(), (cifar, folder))
    Path("own/data/val/ant/extra.jpg").unlink(missing_ok=True)
    for path in Path("own").glob("data/*/test_batch.bin"):
        path.write_bytes(path.read_bytes()[3073:])
    if example.name == "caffe2_port":
        make_databases(Path("own"), ["val"])
    assert "--evaluate" in refusal(capsys, example.run, "--output run --resume", data=data)


def test_fewer_epochs_than_were_trained_are_refused(example, capsys):
    shutil.copytree(example.whole["run_folder"], "run")
    assert "epochs" in refusal(capsys, example.run, "--output run --resume --epochs 1")


def test_a_finished_run_of_other_code_is_refused(example, capsys):
    shutil.copytree(example.whole["run_folder"], "run")
    before = contents("run")
    with edited_copy(example.name) as load:
        command = words(*example.data, MACHINE, "--output run --resume")
        assert load()(command)["code_digest"] == example.whole["code_digest"]
        with Path("project/train.py").open("a") as script:
            script.write("SMOOTHING = 0.3\n")
        assert "other code" in refusal(capsys, load(), command)
    assert contents("run") == before


def test_other_pixels_under_the_same_names_stop_a_resume(example, capsys, cifar, folder):
    data = example.job.write_data(Path("own").resolve(), (cifar, folder))
    example.start("--output run --max-steps 1", data=data)
    for path in Path("own").glob("data/train/*/*"):
        ImageOps.invert(Image.open(path).convert("RGB")).save(path)
    for path in Path("own").glob("data/*/data_batch_1.bin"):
        records = np.fromfile(path, np.uint8).reshape(-1, 3073)
        records[:, 1:] = 255 - records[:, 1:]
        records.tofile(path)
    if example.name == "caffe2_port":
        make_databases(Path("own"), ["train"])
    assert "resume" in refusal(capsys, example.run, "--output run --resume", data=data)


def test_predictions_agree_with_the_score(example):
    with Path(example.whole["run_folder"], "predictions.csv").open(newline="") as file:
        hits = [row["label"] == row["prediction"] for row in csv.DictReader(file)]
    assert len(hits) == example.whole["val_count"]
    assert 100 * sum(hits) / len(hits) == pytest.approx(example.whole["top1"])


def test_a_resume_continues_tensorboards_curves(example):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = metrics(Path(example.whole["run_folder"]))
    example.start("--output run --tensorboard --max-steps", rows[0]["step"])
    time.sleep(1)  # TensorBoard reads its files by name, which has the time in whole seconds
    example.run("--output run --resume")
    events = EventAccumulator("run/tensorboard").Reload().Scalars("val_loss")
    assert [event.step for event in events] == [row["step"] for row in rows]
    assert [event.value for event in events] == pytest.approx([row["val_loss"] for row in rows])

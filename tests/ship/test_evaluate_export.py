"""`evaluate MODEL.onnx DIR`: its scores, and which images it leaves out."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score

from vision_recipes import images
from vision_recipes.cli import main

from support import refusal, result, words
from support.shipping import (
    CLASSES,
    DESCRIBED_EXPORT,
    EXPORT,
    stored_model,
    torchvision_logits,
    write_noise,
)


def write_classes(folder, counts, seed=0):
    return [
        write_noise(f"{folder}/{name}/{n}.png", seed=[seed, label, n])
        for label, (name, count) in enumerate(zip(CLASSES, counts))
        for n in range(count)
    ]


def evaluate(*flags, model=DESCRIBED_EXPORT):
    """The paths that were scored."""
    shutil.rmtree("run", ignore_errors=True)
    main(words("evaluate", model, *flags, "--output run"))
    with Path("run/predictions.csv").open(newline="") as file:
        return {Path(row["path"]).relative_to(Path.cwd()) for row in csv.DictReader(file)}


@pytest.mark.parametrize("model", [DESCRIBED_EXPORT, EXPORT / "model.onnx"])
def test_the_scores_are_pytorch_s_and_report_takes_the_folder(model):
    write_classes("data/val", [2, 2, 2])
    paths = write_classes("data/test", [9, 0, 4], seed=1)  # a class may be absent
    assert evaluate("data --split test --batch-size 5", model=model) == set(paths)
    logits = torchvision_logits(stored_model(), paths)
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    scores = result(Path("run"))
    assert scores["val_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-5)
    assert scores["top1"] == pytest.approx(100 * (logits.argmax(1) == labels).float().mean().item())
    answers = logits.argmax(1).where(logits.argmax(1) != 1, 2 - labels)  # "bee" is wrong either way
    assert scores["balanced_top1"] == pytest.approx(100 * balanced_accuracy_score(labels, answers))
    main(["report", "run"])
    assert f"{scores['top1']:.2f}%" in Path("run/report.html").read_text()


def test_a_copy_of_a_training_image_is_not_scored():
    trained, paths = write_classes("data/train", [2, 2, 2]), write_classes("data/val", [3] * 3, 1)
    copy = Path(shutil.copy(trained[0], "data/val/bee/copy.png"))
    assert evaluate("data") == set(paths) and result(Path("run"))["unscored_copies"] == 1
    assert evaluate("data --score-copies") == {*paths, copy}


def test_class_folders_are_scored_by_the_run_s_training_count(capsys):
    write_classes("own", [10, 10, 10])
    _, held_out = images.list_for_training(Path("own"), 0.2, print)
    assert evaluate("own") == set(held_out.paths())
    fewer, more = write_classes("fewer", [5, 5, 5]), write_classes("more", [11, 10, 10])
    assert evaluate("fewer") == set(fewer)
    assert "--score-copies" in refusal(capsys, evaluate, "more")
    assert evaluate("more --score-copies") == set(more)
    # An export without metadata has no count.
    assert "--score-copies" in refusal(capsys, evaluate, "fewer", model=EXPORT / "model.onnx")


def test_mistakes_are_named_and_results_are_not_replaced(capsys):
    paths = write_classes("data/val", [2, 2, 2])
    paths[0].write_text("no image")
    assert "--skip-bad-images" in refusal(capsys, evaluate, "data")
    assert not Path("run").exists()
    assert evaluate("data --skip-bad-images") == set(paths[1:])
    assert result(Path("run"))["skipped_pictures"] == 1
    again = words("evaluate", DESCRIBED_EXPORT, "data --skip-bad-images --output run")
    assert "already holds" in refusal(capsys, main, again)
    write_noise("data/val/dog/0.png")
    assert "'dog', which is not a training class" in refusal(capsys, evaluate, "data")

"""A folder without a split, uneven classes, and what the last validation writes."""

import shutil
from pathlib import Path

import pytest
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score, recall_score
from torchvision.datasets import ImageFolder

from image_files import Preprocessing
from support import messy_folder, refusal, result, weights, words
from support.elastic import CPU, LAST, predictions, script
from support.shipping import torchvision_logits
from support.tiny_model import tiny_model


def write_ants_and_bees(root, ants, bees):
    for label, (name, count) in enumerate({"ant": ants, "bee": bees}.items()):
        for seed in range(count):
            messy_folder.put(root / name / f"{name}{seed}.png", messy_folder.draw(label, seed))
    return root


def test_predictions_and_scores_are_torchvisions_and_scikit_learns(tiny, train):
    data = messy_folder.write(Path("data").resolve())
    messy_folder.put(data / "val/ant/extra.jpg", messy_folder.draw(0, 9))
    preprocessing = Preprocessing(32, 40, "bicubic", (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
    flags = "--resize 40 --interpolation bicubic --mean 0.5 0.4 0.3 --std 0.2 0.3 0.4"
    run = train("run", flags, data=data)
    model, val = tiny_model("", 6), ImageFolder(data / "val")
    model.load_state_dict(weights(run / LAST))
    paths = [path for path, _ in val.samples]
    logits = torchvision_logits(model, paths, preprocessing)
    answers = logits.argmax(1)

    rows = predictions(run)
    assert [row["path"] for row in rows] == paths
    assert [row["prediction"] for row in rows] == [val.classes[each] for each in answers]
    losses = F.cross_entropy(logits, logits.new_tensor(val.targets).long(), reduction="none")
    assert [float(row["loss"]) for row in rows] == pytest.approx(losses.tolist(), abs=1e-4)
    balanced = 100 * balanced_accuracy_score(val.targets, answers)
    recalls = 100 * recall_score(val.targets, answers, average=None)
    assert result(run)["balanced_top1"] == pytest.approx(balanced)
    assert result(run)["per_class_top1"] == pytest.approx(dict(zip(val.classes, recalls)))

    script.main(words(data, CPU, "-b 5 --output again --evaluate", run / LAST))
    assert predictions("again") == rows


def test_a_skipped_image_does_not_shift_the_paths_of_the_rest(tiny, train):
    data = messy_folder.write(Path("data"))
    (data / "val/ant/ant_0.jpg").write_bytes((data / messy_folder.VICTIM).read_bytes()[:-60])
    rows = predictions(train("run", "--skip-bad-images --max-steps 1", data=data))
    assert len(rows) == 12 and all(Path(row["path"]).parent.name == row["label"] for row in rows)


def test_the_held_out_images_stay_the_same_for_any_seed_and_for_evaluate(tiny, train, capsys):
    data = write_ants_and_bees(Path("data"), 20, 10)
    first = train("first", "--max-steps 1 --val-fraction 0.3", data=data)
    assert "9 of 30 images are held out" in capsys.readouterr().out
    train("second", "--max-steps 1 --val-fraction 0.3 --seed 1", data=data)
    script.main(words(data, CPU, "--output again --evaluate", first / LAST))
    paths = [[row["path"] for row in predictions(run)] for run in ("first", "second", "again")]
    assert paths[0] == paths[1] == paths[2] and len(paths[0]) == 9
    assert result(train("default", "--max-steps 1", data=data))["val_count"] == 6

    script.main(words(data, CPU, "--val-fraction 0.5 --output more --evaluate", first / LAST))
    assert {row["path"] for row in predictions("more")} == set(paths[0])  # none that it trained on


def test_a_test_folder_is_scored_whole_and_by_split(tiny, train, capsys):
    data = Path("data")
    write_ants_and_bees(data / "train", 6, 6)
    for split, count in ("val", 2), ("test", 5):
        for label, name in enumerate(["ant", "bee"]):
            for seed in range(10 * count, 11 * count):
                messy_folder.put(
                    data / split / name / f"{seed}.png", messy_folder.draw(label, seed)
                )
    shutil.copy(data / "train/ant/ant0.png", data / "val/ant/copy.png")
    run = train("run", "--max-steps 1", data=data)
    assert (result(run)["val_count"], result(run)["unscored_copies"]) == (4, 1)
    by_split = script.main(words(data, CPU, "--split test --evaluate", run / LAST))
    by_folder = script.main(words(data / "test", CPU, "--evaluate", run / LAST))
    assert by_split["val_count"] == by_folder["val_count"] == 10
    assert by_split["val_loss"] == by_folder["val_loss"]
    assert script.main(words(data, CPU, "--score-copies --evaluate", run / LAST))["val_count"] == 5
    assert "--evaluate" in refusal(capsys, train, "other", "--split test", data=data)


def test_a_constant_answer_is_pointed_out_and_balancing_the_classes_ends_it(tiny, train, capsys):
    """All images are alike, so a model can learn only how often each class comes."""
    data = write_ants_and_bees(Path("data"), 1, 1)
    for name, count in {"ant": 75, "bee": 5}.items():
        for number in range(count):
            shutil.copy(data / "ant/ant0.png", data / name / f"copy{number}.png")
    (data / "bee/bee0.png").unlink()
    flags = "--score-copies --image-size 8 -b 16 --epochs 8 --lr-schedule cosine"

    plain = train("plain", flags, data=data)
    printed = capsys.readouterr().out
    assert "warning: top-1 is no better" in printed and "balanced accuracy 50.00%" in printed
    assert float(predictions(plain)[0]["confidence"]) > 0.85
    balanced = train("balanced", flags, "--balance-classes", data=data)
    assert float(predictions(balanced)[0]["confidence"]) < 0.65

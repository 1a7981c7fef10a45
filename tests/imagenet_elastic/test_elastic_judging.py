"""A folder without a split, uneven classes, and what the last validation writes."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score, recall_score
from torchvision import transforms
from torchvision.datasets import ImageFolder

from support import STORED, load_script, messy_folder, metrics, refusal, result, weights, words
from support.elastic import CPU, LAST, predictions, saved, script
from support.tiny_model import tiny_model


def write_ants_and_bees(root, ants, bees):
    for label, (name, count) in enumerate({"ant": ants, "bee": bees}.items()):
        for seed in range(count):
            messy_folder.put(root / name / f"{name}{seed}.png", messy_folder.draw(label, seed))
    return root


def test_predictions_and_scores_are_torchvisions_and_scikit_learns(tiny, train):
    data = messy_folder.write(Path("data").resolve())
    messy_folder.put(data / "val/ant/extra.jpg", messy_folder.draw(0, 9))
    steps = [transforms.Resize(40, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(32)]
    steps += [transforms.ToTensor(), transforms.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))]
    flags = "--resize 40 --interpolation bicubic --mean 0.5 0.4 0.3 --std 0.2 0.3 0.4"
    run = train("run", flags, data=data)
    model, val = tiny_model("", 6), ImageFolder(data / "val", transforms.Compose(steps))
    model.load_state_dict(weights(run / LAST))
    paths = [path for path, _ in val.samples]
    logits = model.eval()(torch.stack([image for image, _ in val])).detach()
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
    assert "9 images are held out" in capsys.readouterr().out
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
    assert (
        "warning: balanced accuracy is no better" in printed
        and "balanced accuracy 50.00%" in printed
    )
    assert float(predictions(plain)[0]["confidence"]) > 0.85
    balanced = train("balanced", flags, "--balance-classes", data=data)
    assert float(predictions(balanced)[0]["confidence"]) < 0.65


def scored(result):
    return {Path(row["path"]).read_bytes() for row in predictions(result["run_folder"])}


def contents(*folders):
    return {path.read_bytes() for folder in folders for path in Path(folder).rglob("*.png")}


def pool(target, *folders):
    """All their images, under new names."""
    for number, path in enumerate(path for each in folders for path in Path(each).glob("*/*.png")):
        messy_folder.put(Path(target, path.parent.name, f"{number}.png"), path.read_bytes())
    return Path(target)


@pytest.fixture
def three_sets():
    """Class folders with 80 images each, none of which is in another."""
    for place, name in enumerate("abc"):
        for label, animal in enumerate(["ant", "bee"]):
            for seed in range(40 * place, 40 * place + 40):
                messy_folder.put(Path(name, animal, f"{seed}.png"), messy_folder.draw(label, seed))


def test_no_trained_image_is_scored_under_any_name(tiny, train, three_sets):
    run = train("run", "--max-steps 1", data=Path("a"))
    held_out = scored({"run_folder": run})
    again = script.main(words(pool("pooled", "a", "b"), CPU, "--evaluate", run))
    assert scored(again) == held_out | contents("b") and again["unscored_copies"] == 64


def test_nor_is_one_that_a_parent_or_a_grandparent_trained_on(tiny, train, three_sets):
    def unseen(run):
        return scored({"run_folder": run})

    first = train("first", "--max-steps 1", data=Path("a"))
    second = train("second", "--max-steps 1 --weights first", data=Path("b"))
    pooled = pool("pooled", "a", "b", "c")
    third = train("third", "--max-steps 1 --weights second --val-fraction 0.5", data=pooled)
    assert unseen(third) <= unseen(first) | unseen(second) | contents("c")
    assert result(third)["val_count"] + result(third)["unscored_copies"] == 120
    train("third", "--max-steps 2", data=pooled)  # a resume leaves out the same
    assert result(third)["val_count"] == len(unseen(third)) < 70


def test_a_run_too_large_to_hash_is_scored_on_its_hold_out(
    tiny, train, three_sets, monkeypatch, capsys
):
    for file in ("data", "images"):
        monkeypatch.setattr(load_script(f"imagenet_elastic/{file}.py"), "MAX_HASHED", 10)
    train("run", "--max-steps 1", data=Path("a"))
    run = train("run", "--max-steps 2", data=Path("a"))
    assert (saved(run)["seen_digests"], result(run)["val_count"]) == ("", 16)
    assert scored(script.main(words("a", CPU, "--evaluate", run))) == scored({"run_folder": run})
    pooled = pool("pooled", "a", "b")
    assert "--score-copies" in refusal(capsys, script.main, words(pooled, CPU, "--evaluate", run))
    assert "--score-copies" in refusal(capsys, train, "child", "--weights run", data=pooled)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_checkpoint_without_hashes_scores_only_what_is_safe(version, tiny, folder, capsys):
    def evaluate(data, *flags):
        old = STORED / version / "imagenet_elastic"  # it trained on 24 images
        return script.main(words(data, CPU, "--evaluate", old, *flags))["val_count"]

    data = shutil.copytree(folder, Path("data"))
    shutil.copy(data / messy_folder.VICTIM, data / "val/cat/copy.jpg")
    assert evaluate(data) == evaluate(data / "val") == 13
    assert evaluate(shutil.copytree(folder / "val", Path("few"))) == 13
    assert "--score-copies" in refusal(capsys, evaluate, data / "train")
    assert evaluate(data / "train", "--score-copies") == 24


def test_fine_tuning_balances_classes_from_threefold(tiny, train):
    torch.save(tiny_model("", 2).state_dict(), "start.pth")

    def is_balanced(name, ants, *flags):
        data = write_ants_and_bees(Path(f"data{ants}"), ants, 5)
        run = train(name, "--weights start.pth --max-steps 1", *flags, data=data)
        return result(run)["flags"]["balance_classes"]

    assert is_balanced("uneven", 20) and not is_balanced("even", 12)
    assert not is_balanced("declined", 20, "--no-balance-classes")


def test_on_uneven_classes_the_best_epoch_is_by_balanced_accuracy(tiny, train, monkeypatch):
    """The first epoch always answers "ant". The second finds the bee, and misses three ants."""
    accuracy, answers = load_script("common/accuracy.py"), [[0] * 10, [1] * 3 + [0] * 6 + [1]]

    def validate(*_):
        labels, logits = torch.tensor([0] * 9 + [1]), torch.eye(2)[answers.pop(0)]
        return accuracy.Scorecard("ab", accuracy.score_batch(range(10), logits, labels))

    monkeypatch.setattr(script, "validate", validate)
    run = train("run")
    assert [row["top1"] for row in metrics(run)] == [90, 70]
    assert torch.load(run / "model_best.pth.tar", weights_only=True)["epochs_done"] == 2

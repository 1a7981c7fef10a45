import csv
import gzip
import json
import os
import shutil
import signal
from itertools import product
from pathlib import Path

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from support import (
    ROOT,
    STORED,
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
from support.dino import BASE, LAST, MACHINE, tiny_vit

script = load_script("dino_linear/train.py")


def predictions(run):
    with (run / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def resume(data, *flags):
    """With no flag for the backbone or the recipe."""
    script.main(words(MACHINE, "--output run --resume --data_path", data, *flags))
    return Path("run")


def assert_same_run(actual, expected):
    assert_identical(weights(actual / LAST), weights(expected / LAST))
    assert untimed_metrics(actual) == untimed_metrics(expected)
    assert result(actual)["val_loss"] == result(expected)["val_loss"]


def test_one_command_scores_and_its_checkpoint_evaluates_and_predicts(train, folder, capsys):
    run = train("run", "--epochs 20")
    printed = capsys.readouterr().out
    final = result(run)
    assert (final["top1"], final["knn_top1"], final["val_count"]) == (100, 100, 13)
    assert final["per_class_top1"] == dict.fromkeys(messy_folder.CLASSES, 100)
    assert "on standardised features" in printed and printed.count("\nepoch ") == 2
    assert (run / "linear.log").read_text() == printed
    assert sorted(path.name for path in run.glob("*.pth")) == [
        LAST,
        "linear_10.pth",
        "linear_20.pth",
    ]
    assert weights(run / LAST).keys() == {"weight", "bias"}

    flags = f"{MACHINE} --cache_dir other --output again --data_path"
    script.main(words(flags, folder, "--evaluate", run / "linear_20.pth"))
    assert result(Path("again"))["val_loss"] == pytest.approx(
        metrics(run)[-1]["val_loss"], abs=1e-5
    )
    capsys.readouterr()
    load_script("dino_linear/predict.py").main(words(run / LAST, folder / "val", "--device cpu"))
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


def test_no_trained_image_is_scored_under_any_name_or_in_any_folder(train, folder, capsys):
    data = shutil.copytree(folder, Path("data"))
    shutil.copy(data / "train/ant/ant_train_0.jpg", data / "val/bee/copy.jpg")
    run = train("run", data=data)
    assert (result(run)["val_count"], result(run)["unscored_copies"]) == (13, 1)

    for number, path in enumerate(sorted(folder.glob("*/*/*"))):
        messy_folder.put(Path("pool", path.parent.name, f"{number}.jpg"), path.read_bytes())
    pooled = result(train("pooled", "--evaluate run", data=Path("pool")))
    assert (pooled["val_count"], pooled["unscored_copies"]) == (13, 24)
    assert pooled["val_loss"] == pytest.approx(result(run)["val_loss"], abs=1e-6)
    assert (
        result(train("all", "--evaluate run --score-copies", data=Path("pool")))["val_count"] == 37
    )
    assert "--score-copies" in refusal(capsys, train, "no", "--evaluate run", data=data / "train")


def test_a_checkpoint_without_hashes_is_scored_on_its_hold_out(train, folder, monkeypatch, capsys):
    monkeypatch.setattr(load_script("dino_linear/data.py"), "MAX_HASHED", 0)
    data = shutil.copytree(folder / "train", Path("data"))
    run = train("run", "--val-fraction 0.5", data=data)
    assert torch.load(run / LAST, weights_only=True)["seen_digests"] == ""
    assert predictions(train("again", "--evaluate run", data=data)) == predictions(run)
    shutil.copytree(folder / "val", data, dirs_exist_ok=True)
    assert "--score-copies" in refusal(capsys, train, "grown", "--evaluate run", data=data)


def test_a_folder_that_lacks_a_class_is_labelled_by_the_checkpoint(train, folder):
    run = train("run", "--epochs 20")
    data = shutil.copytree(folder / "val", Path("data"), ignore=shutil.ignore_patterns("ant"))
    scored = predictions(train("scored", "--evaluate run", data=data))
    expected = [row["loss"] for row in predictions(run) if row["label"] != "ant"]
    assert [float(row["loss"]) for row in scored] == pytest.approx(
        [*map(float, expected)], abs=1e-5
    )


def test_the_scaled_rate_is_logged_and_follows_a_cosine(train, capsys):
    rows = metrics(train("run", "--lr 0.5 --batch_size 4 --ga 8"))
    assert "global batch 32, learning rate 0.0625" in capsys.readouterr().out
    assert [row["lr"] / 0.0625 for row in rows] == pytest.approx(
        [1, 0.853553, 0.5, 0.146447], abs=1e-6
    )


@pytest.mark.parametrize(
    "protocol",
    ["--balance-classes", "--lr 0.1", "--augment --whole-image --ga 2 --hflip 0.2 --scale 0.5 1"],
)
def test_resume_alone_equals_the_uninterrupted_run(protocol, train, folder):
    whole = train("whole", protocol, "--seed 3")
    train("run", protocol, "--seed 3 --max-steps 2")
    for flags in ("--max-steps 10", "", ""):
        resume(folder, flags)
    assert_same_run(Path("run"), whole)
    ours, theirs = (result(each)["flags"] for each in (Path("run"), whole))
    assert {name for name in ours if ours[name] != theirs[name]} == {"output", "resume"}
    assert result(Path("run"))["model"] == result(whole)["model"] == "linear head on vit.pth"


def test_a_crop_of_everything_and_no_flip_is_no_augmentation(train):
    flags = "--lr 0.1 --whole-image --interpolation bilinear --epochs 1"
    cached = weights(train("cached", flags) / LAST)["weight"]

    def gap(name, more):
        augmented = weights(train(name, flags, "--augment", more) / LAST)["weight"]
        return (augmented - cached).norm()

    still = gap("still", "--scale 1 1 --hflip 0")
    assert 3 * still < min(gap("flip", "--scale 1 1 --hflip 1"), gap("crop", "--hflip 0"))


@pytest.mark.parametrize("protocol", ["", "--augment --num_workers 1"])
def test_sigterm_in_mid_epoch_costs_that_epoch_and_the_resume_is_exact(protocol, train, folder):
    if "workers" in protocol and torch.cuda.is_initialized():
        protocol = "--augment"  # a worker is a fork
    protocol += " --lr 0.1"
    whole, steps = train("whole", protocol, "--epochs 2"), []

    def terminate(optimizer, *_):
        steps.append(optimizer)
        if len(steps) == 7:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(terminate), pytest.raises(SystemExit) as ended:
        train("run", protocol, "--epochs 2")
    assert ended.value.code == 143
    assert [row["step"] for row in metrics(Path("run"))] == [5]
    assert_same_run(resume(folder), whole)


TINY_JOB = "--image-size 24 --n_last_blocks 1 --batch_size 6 --epochs 2"


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_released_run_resumes_with_no_other_flag(version, train, folder):
    shutil.copytree(STORED / version / "dino_linear", "run")
    resumed = resume(folder, "--pretrained_weights vit.pth")
    whole = train("whole", TINY_JOB, "--lr 0.1")
    torch.testing.assert_close(weights(resumed / LAST), weights(whole / LAST), atol=1e-4, rtol=0)


def test_a_stored_run_on_standardised_features_scores_the_same_and_resumes(train, folder):
    run = shutil.copytree(STORED / "v4" / "dino_linear" / "standardised", Path("run"))
    stored, saved = result(run), torch.load(run / LAST, weights_only=True)
    scored = script.main(words(MACHINE, "--evaluate run --data", folder))
    assert scored["val_loss"] == pytest.approx(stored["val_loss"], abs=1e-4)
    final = result(resume(folder))
    assert final["val_loss"] < stored["val_loss"] and final["chosen_lr"] == stored["chosen_lr"]
    now = torch.load(run / LAST, weights_only=True)["standardised"]
    assert_identical(now["feature_std"], saved["standardised"]["feature_std"])


def test_a_released_run_of_many_heads_resumes_with_its_best(train, folder):
    shutil.copytree(STORED / "v2" / "dino_linear_heads", "run")
    Path("run", LAST).write_bytes(gzip.decompress(Path(f"run/{LAST}.gz").read_bytes()))
    progress = torch.load(Path("run", LAST), weights_only=True)["progress"]
    assert len(progress["heads"]["bias"]) == 48
    resumed = resume(folder, "--pretrained_weights vit.pth")
    whole = train("whole", TINY_JOB, "--lr", progress["choice"]["chosen_lr"])
    torch.testing.assert_close(weights(resumed / LAST), weights(whole / LAST), atol=1e-5, rtol=0)
    for ours, theirs in zip(untimed_metrics(resumed), untimed_metrics(whole), strict=True):
        assert ours == pytest.approx({name: theirs[name] for name in ours}, abs=1e-4)
    assert result(resumed)["flags"]["balance_classes"] is False


def test_a_released_run_resumes_after_losing_an_image_that_it_recorded(train, folder, capsys):
    data = shutil.copytree(folder, Path("data"))
    shutil.copytree(STORED / "v3" / "dino_linear", "run")
    (data / messy_folder.VICTIM).unlink()
    assert "23 images, not 24" in refusal(capsys, resume, data)
    messy_folder.put(Path("run/unreadable/0123456789abcdef.json"), b"{}")
    assert result(resume(data))["step"] == 8


def test_features_too_large_for_the_device_give_the_same_run(train, monkeypatch):
    held = train("held")
    monkeypatch.setattr(load_script("dino_linear/features.py"), "HOST_BYTES", 0)
    assert_same_run(train("mapped"), held)


def test_a_step_takes_few_operators_and_never_reads_back(train):
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.__name__)
            return operator(*args, **(kwargs or {}))

    train("warm", "--max-steps 1")
    counts = []
    for steps in (2, 12):
        names = []
        with Count():
            train(f"run{steps}", "--lr 0.1 --batch_size 2 --max-steps", steps)
        counts.append((len(names), sum("local_scalar" in name for name in names)))
    (few, few_reads), (many, many_reads) = counts
    assert (many - few) / 10 < 60 and many_reads == few_reads


def test_class_folders_alone_are_split_and_evaluate_keeps_that_split(train, folder):
    data = shutil.copytree(folder / "train", Path("data"))
    run = train("run", "--val-fraction 0.5", data=data)
    script.main(words(MACHINE, "--output again --data_path data --evaluate", run / LAST))
    rows = predictions(run)
    assert len({row["path"] for row in rows}) == len(rows) == 12
    assert predictions(Path("again")) == rows


def test_predictions_name_each_readable_image_and_give_the_result(train, folder):
    data = shutil.copytree(folder, Path("data"))
    Path("data/val/bee/bee_val_4.jpg").write_bytes(messy_folder.SIDECAR)
    run = train("run", "--skip-bad-images --lr 0.003 --epochs 1", data=data)
    rows, final = predictions(run), result(run)
    labels, answers = ([row[key] for row in rows] for key in ("label", "prediction"))
    assert [Path(row["path"]).parent.name for row in rows] == labels and len(rows) == 12
    assert 0 < final["balanced_top1"] < 100
    assert final["balanced_top1"] == pytest.approx(100 * balanced_accuracy_score(labels, answers))
    assert final["val_loss"] == pytest.approx(sum(float(r["loss"]) for r in rows) / 12, abs=1e-5)


def test_balancing_finds_the_rare_class(train, capsys):
    for split, counts in (("train", (30, 2)), ("val", (15, 1))):
        for name, count in zip(("common", "rare"), counts):
            for seed in range(count):
                image = messy_folder.draw(0, seed + 100 * (split == "val"))
                image = image.point(lambda level: level + 25) if name == "rare" else image
                messy_folder.put(Path("data", split, name, f"{seed}.png"), image)
    flags = "--lr 0.01 --batch_size 32 --epochs 30"
    plain = train("plain", flags, "--no-balance-classes", data=Path("data"))
    assert result(plain)["balanced_top1"] == 50
    printed = capsys.readouterr().out
    assert "always answering" in printed and "top-5" not in printed
    balanced = train("balanced", flags, data=Path("data"))
    assert result(balanced)["balanced_top1"] == 100
    assert "count equally" in capsys.readouterr().out
    for path in sorted(Path("data/train/common").iterdir())[6:]:
        path.unlink()
    even_enough = train("even", flags, "--epochs 1", data=Path("data"))
    assert result(even_enough)["flags"]["balance_classes"] is False


def test_tall_images_are_taken_whole(train):
    """Only their top tells the classes apart."""
    for split, name, seed in product(("train", "val"), ("dark", "light"), range(4)):
        image = messy_folder.draw(0, seed + 9 * (split == "val")).resize((30, 100))
        image.paste("black" if name == "dark" else "white", (0, 0, 30, 25))
        messy_folder.put(Path("data", split, name, f"{seed}.png"), image)
    flags = {"default": "", "centre": "--no-whole-image", "resized": "--resize 32"}
    scores = {
        name: result(train(name, flag, "--lr 0.3 --epochs 20", data=Path("data")))["top1"]
        for name, flag in flags.items()
    }
    assert scores == {"default": 100, "centre": 50, "resized": 50}


def test_the_usual_spellings_and_the_test_split(train, folder):
    data = shutil.copytree(folder, Path("data"))
    for label, name in enumerate(messy_folder.CLASSES):
        messy_folder.put(data / "test" / name / "new.jpg", messy_folder.draw(label, 77))
    flags = "--data data --weights vit.pth --workers 0 --cache-dir cache --device cpu"
    flags += " --precision fp32"
    run = script.main(words(flags, "--image-size 32 --resize 40 --lr 0.1 --epochs 1"))
    scored = script.main(words(flags, "--split test --evaluate", Path(run["checkpoint"])))
    assert (run["val_count"], scored["val_count"], scored["flags"]["resize"]) == (13, 6, 40)


def test_evaluate_honours_the_image_size(train, folder, capsys):
    run = train("run", "--lr 0.1")
    flags = words(MACHINE, "--image-size 24 --data_path", folder, "--evaluate", run / LAST)
    smaller = script.main(flags)
    assert "image_size 24, resize 27" in capsys.readouterr().out
    assert smaller["val_loss"] != pytest.approx(result(run)["val_loss"], rel=0.01)


HEADS = {
    "dino": lambda head: {"state_dict": {f"module.linear.{k}": v for k, v in head.items()}},
    "bare": dict,
    "bare with a prefix": lambda head: {f"linear.{k}": v for k, v in head.items()},
    "bare in a state_dict": lambda head: {"state_dict": head},
}


@pytest.mark.parametrize(
    ("version", "features"),
    [(1, "--n_last_blocks 4"), (1, "--n_last_blocks 1 --patch-mean"), (2, "--patch-mean")],
)
def test_other_scripts_heads_evaluate(version, features, train, folder, capsys):
    backbone = tiny_vit(version)
    torch.save(backbone, "vit.pth")
    run = train("run", features, "--lr 0.1")
    head, expected = weights(run / LAST), result(run)["val_loss"]
    flags = words(MACHINE, "--image-size 32 --data_path", folder, "--evaluate head.pth")

    model = {f"backbone.{name}": value for name, value in backbone.items()}
    model |= {f"linear_classifier.linear.{name}": value for name, value in head.items()}
    torch.save({"model": model, "epoch": 99}, "head.pth")  # Graphcore's
    assert script.main(flags)["val_loss"] == expected
    for wrap in HEADS.values():
        torch.save(wrap(head), "head.pth")
        assert "--evaluate takes" in refusal(capsys, train, "no", "--pretrained_weights head.pth")
        assert "--pretrained_weights" in refusal(capsys, script.main, flags)
        assert script.main([*flags, "--pretrained_weights", "vit.pth"])["val_loss"] == expected


def test_a_mistake_gets_a_short_error(train, capsys):
    torch.save(tiny_vit(seed=1), "other.pth")
    before = (train("run", "--max-steps 1") / LAST).read_bytes()
    for flags, cause in [
        ("", "--resume"),
        ("--resume --lr 1", "--lr None, not 1"),
        ("--resume --batch_size 6", "a global batch of 5, not 6"),
        ("--resume --whole-image", "--whole-image False, not True"),
        ("--resume --balance-classes", "--balance-classes False"),
        ("--resume --pretrained_weights other.pth", "other weights"),
        (f"--output new --evaluate run/{LAST} --pretrained_weights other.pth", "other weights"),
        (f"--output new --evaluate run/{LAST} --n_last_blocks 2", "on 256 features"),
        ("--output new --evaluate other.pth", "no linear head"),
        ("--output new --num_labels 5", "--num_labels"),
        ("--output new --resize 20", "--resize 20"),
        ("--output new --hflip 0", "--augment"),
        ("--resume --evaluate other.pth", "exclude each other"),
    ]:
        assert cause in refusal(capsys, train, "run", flags)
    assert Path("run", LAST).read_bytes() == before and not Path("new").exists()


def test_a_kept_head_of_another_run_is_not_replaced(train, capsys):
    messy_folder.put(Path("run/linear_1.pth"), b"mine")
    assert "linear_1.pth" in refusal(capsys, train, "run", "--save_freq 1")
    assert Path("run/linear_1.pth").read_bytes() == b"mine"


def test_a_head_that_was_kept_for_good_does_not_resume(train, folder, capsys):
    train("run", "--lr 0.1 --max-steps 5 --save_freq 1")
    Path("run/linear_1.pth").replace(Path("run", LAST))
    assert "optimizer" in refusal(capsys, resume, folder)


@pytest.mark.slow
def test_compile_receives_the_backbone(train, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model: compile(model, backend=backend))
    flags = "--epochs 1 --lr 0.1 --n_last_blocks 1"
    compiled, eager = (
        train("compiled", flags, "--compile"),
        train("eager", flags, "--cache_dir new"),
    )
    assert graphs
    torch.testing.assert_close(weights(compiled / LAST), weights(eager / LAST))


def test_divergence_leaves_the_last_good_head(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "learning_rate", lambda _, step, __: 0.1 if step < 7 else 3e38)
    assert "not finite by step 10" in refusal(capsys, train, "run", "--lr 1")
    assert torch.load(Path("run", LAST), weights_only=True)["step"] == 5


def test_a_failed_save_leaves_the_old_head(train, capsys, monkeypatch):
    before = (train("run", "--max-steps 1") / LAST).read_bytes()
    monkeypatch.setattr(torch, "save", lambda _, file: file.write(b"half") and os.close(-1))
    assert LAST in refusal(capsys, train, "run", "--resume")
    assert Path("run", LAST).read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["--batch_size 22", "--augment --batch_size 11"])
def test_two_ranks_share_the_work_and_match_one(protocol, train, folder):
    one = train("one", protocol, "--global_batch_size 22 --cache_dir own")
    launch = [2, ROOT / "dino_linear/train.py", "--output two --data_path", folder]
    if "--augment" in protocol:  # one process starts it, and two resume it
        train("two", protocol, "--global_batch_size 22 --max-steps 3 --cache_dir own")
        torchrun(*launch, MACHINE, "--resume --log-name other.log")
    else:
        torchrun(*launch, BASE, protocol, "--log-name other.log")
    torch.testing.assert_close(weights(Path("two", LAST)), weights(one / LAST))
    assert untimed_metrics(Path("two")) == [
        pytest.approx(r, abs=1e-4) for r in untimed_metrics(one)
    ]
    assert [row["path"] for row in predictions(Path("two"))] == [
        r["path"] for r in predictions(one)
    ]
    assert "result:" in Path("two/other.log").read_text()

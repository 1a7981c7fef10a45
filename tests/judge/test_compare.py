import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from vision_recipes.cli import main
from vision_recipes.examples import EXAMPLES

from support import STORED, refusal, result


def write_run(name, top1, example="cifar_resnet", more=None, **flags):
    flags = {"lr": 0.1, "epochs": 3, "seed": 0, "output": name, "given": list(flags), **flags}
    record = {"example": example, "top1": top1, "val_loss": 1.0, "seconds": 10, "flags": flags}
    Path(name).mkdir()
    Path(name, "result.json").write_text(json.dumps(record | (more or {})))


def write_scored(name, is_right, folder="/data/val", labels=None, more=None, **flags):
    """A run with predictions.csv. With no folder, its images have indices."""
    write_run(
        name, 100 * np.mean(is_right), more={"val_count": len(is_right)} | (more or {}), **flags
    )
    labels = labels or [i % 2 for i in range(len(is_right))]
    rows = [
        [f"{folder}/{'ab'[label]}/{i}.png" if folder else i, "ab"[label], "ab"[label == hit], 1, 0]
        for i, (label, hit) in enumerate(zip(labels, map(int, is_right)))
    ]
    np.random.default_rng(len(name)).shuffle(rows)  # as ranks may leave them
    with Path(name, "predictions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label", "prediction", "confidence", "loss"], *rows])


def printed(capsys, *runs):
    main(["compare", *map(str, runs)])
    return capsys.readouterr().out


def compare(capsys, *runs):
    """The printed rows, each cut into cells at the columns where the headings begin."""
    header, *lines = printed(capsys, *runs).split("\n\n")[0].splitlines()
    starts = {match[0]: match.start() for match in re.finditer(r"\S+", header)}
    return [
        {name: line[start:].split("  ")[0] for name, start in starts.items()} | {"line": line}
        for line in lines
    ]


def test_only_differing_flags_show_and_seeds_are_averaged(capsys):
    scores = [91.0, 92.5, 95.25]
    write_run("fast", 80.0, lr=0.4, resume=True)
    for seed, top1 in enumerate(scores):
        write_run(f"s{seed}", top1, seed=seed, resume=False)
    rows = compare(capsys, "s0", "fast", "s1", "s2")
    assert list(rows[0]) == ["run", "lr", "seed", "top-1", "loss", "seconds", "line"]
    assert [(row["run"], row["lr"], row["seed"], row["top-1"]) for row in rows] == [
        ("s0", "0.1", "0", "91.00"),
        ("s1", "0.1", "1", "92.50"),
        ("s2", "0.1", "2", "95.25"),
        ("mean of 3", "0.1", "", f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}"),
        ("fast", "0.4", "0", "80.00"),
    ]


def test_a_mean_counts_no_run_twice_and_no_other_examples(capsys):
    write_run("a", 50, seed=0, warmup=0)
    write_run("b", 70, seed=1, warmup=0.0)
    write_run("c", 0, "dino_linear", seed=2, warmup=0)
    rows = compare(capsys, "a", "b", "c", "b/../a")
    assert [row["top-1"] for row in rows] == ["50.00", "70.00", "60.00 ± 14.14", "0.00"]
    assert rows[3]["example"] == "dino_linear"


def test_a_folder_named_as_dir_or_by_data_is_one_experiment(capsys):
    write_run("a", 50, "imagenet_elastic", seed=0, data="photos", dir="photos")
    write_run("b", 70, "imagenet_elastic", seed=1, data="photos", dir=None)
    rows = compare(capsys, "a", "b")
    assert list(rows[0])[:3] == ["run", "seed", "top-1"] and rows[2]["run"] == "mean of 2"


def test_unfinished_runs_show_their_last_epoch_and_stay_out_of_the_mean(capsys):
    write_run("done", 50, seed=0)
    write_run("resumed", 20, seed=1)  # it has since trained on past this result
    Path("killed").mkdir()
    Path("new").mkdir()
    for name in ("resumed", "killed"):
        row = {"epoch": 2, "top1": 40, "val_loss": 0.7, "seconds": 15}
        Path(name, "metrics.jsonl").write_text(json.dumps(row))
    rows = compare(capsys, "done", "resumed", "killed", "new")
    assert [row["top-1"] for row in rows] == ["50.00", "40.00", "40.00", "-"]
    assert [row["line"].endswith("unfinished") for row in rows] == [0, 1, 1, 0]
    assert "killed is unfinished: it was killed or is still going, after epoch 2" in printed(
        capsys, "killed"
    )


def test_version_1_runs_of_every_example(capsys):
    runs = [STORED / "v1" / example for example in EXAMPLES]
    rows = compare(capsys, *runs)
    assert [row["example"] for row in rows] == list(EXAMPLES)
    assert [row["top-1"].split()[0] for row in rows] == [f"{result(r)['top1']:.2f}" for r in runs]
    assert list(rows[0])[:6] == ["run", "example", "model", "data", "image_size", "image-set"]
    assert [row["image_size"] for row in rows] == ["32", "32", "16", "24", "32"]
    assert [row["model"] for row in rows] == [
        *("ResNet of widths 4,4,4", "squeezenet1_1", "resnet18"),
        *("linear head on vit.pth", "resnext18"),
    ]
    assert [row["data"] for row in rows] == ["data1", "data0", "data1", "data5", "data3"]
    assert all(row["line"].endswith("unfinished") for row in rows)  # by --max-steps


def test_what_is_no_run_is_named(capsys):
    write_run("run", 50)
    assert "no run folder at typo" in refusal(capsys, main, ["compare", "run", "typo"])
    assert "no result.json" in refusal(capsys, main, ["compare", "."])
    for text, cause in [
        ('{"top1": 5', "is damaged"),
        ("[]", "is not the result"),
        ('{"format_version": 2, "flags": {}}', "is from a newer release"),
    ]:
        Path("run/result.json").write_text(text)
        assert f"run/result.json {cause}" in refusal(capsys, main, ["compare", "run"])


@pytest.mark.parametrize("digest", ["code_digest", "data_digest"])
def test_only_runs_of_the_same_code_and_data_are_averaged(digest, capsys):
    same = {"code_digest": "c" * 64, "data_digest": "d" * 64}
    write_run("a", 40, more=same, seed=0)
    write_run("b", 50, more=same, seed=1)
    write_run("edited", 10, more=same | {digest: "e" * 64}, seed=2)
    write_run("older", 20, seed=3)
    rows = compare(capsys, "a", "b", "edited", "older")
    assert [row["top-1"] for row in rows] == ["40.00", "50.00", "45.00 ± 7.07", "10.00", "20.00"]
    assert [row[digest] for row in rows[3:]] == ["e" * 8, "-"]


@pytest.mark.parametrize("wins, losses", [(12, 9), (9, 0), (0, 0)])
def test_intervals_and_the_paired_test_are_scipys(wins, losses, capsys):
    first = np.repeat([1, 0, 1, 0], [wins, losses, 250, 50])
    second = np.repeat([0, 1, 1, 0], [wins, losses, 250, 50])
    write_scored("a", first)
    write_scored("other", second, lr=0.2)
    low, high = stats.binomtest(first.sum(), len(first)).proportion_ci(method="wilson")
    p_value = min(1, 2 * stats.binom.cdf(losses, wins + losses, 0.5))
    output = printed(capsys, "a", "other")
    assert f"{100 * first.mean():.2f} ({100 * low:.1f} to {100 * high:.1f})" in output
    # Nine images won and none lost are more than noise, though the two intervals overlap.
    verdict = "more than noise" if wins == 9 else "within noise"
    assert f"{verdict} (p = {p_value:.2g}; {wins} images won, {losses} lost)" in output
    assert "different images" not in output


def test_the_best_of_many_runs_must_lead_by_more(capsys):
    write_scored("best", [1] * 20)
    for name in ("a", "b", "c"):
        write_scored(name, [0] * 7 + [1] * 13, lr=name)  # p = 0.016
    assert "best against a: +35.00 points, more than noise" in printed(capsys, "a", "best")
    assert printed(capsys, "a", "b", "c", "best").count("within noise") == 3


def test_scores_on_different_images_are_marked_and_never_averaged_or_paired(capsys):
    write_scored("val", [1, 1, 0, 1], seed=0)
    write_scored("test", [1, 1, 1, 1], "/data/test", seed=1)  # whose files have the same names
    write_scored("fewer", [1, 1, 0], seed=2)
    write_scored("moved", [1, 0, 0, 1], "/elsewhere/val", lr=0.5)
    rows = compare(capsys, "val", "test", "fewer", "moved")
    sets = {row["run"]: row["image-set"] for row in rows}
    assert sets == {"val": "1", "moved": "1", "test": "2", "fewer": "3"}
    output = printed(capsys, "val", "test")
    assert "scored on different images" in output and "noise" not in output


def test_two_folders_with_the_same_names_are_told_apart_by_their_bytes(capsys):
    for name in ("a/0.png", "b/1.png"):
        Path("clean/val", name).parent.mkdir(parents=True)
        Path("clean/val", name).write_text(name)
    for folder in ("copied", "blurred"):
        shutil.copytree("clean", folder)
    Path("blurred/val/b/1.png").write_text("other pixels")
    for folder in ("clean", "copied", "blurred"):
        write_scored(f"on_{folder}", [1, 0], Path(folder, "val").absolute())
    rows = compare(capsys, "on_clean", "on_copied", "on_blurred")
    assert [row["image-set"] for row in rows] == ["1", "1", "2"]


def test_images_that_have_only_indices(capsys):
    for name, database in [("a", "val_lmdb"), ("bb", "val_lmdb"), ("c", "test_lmdb")]:
        write_scored(name, [1, 0, 1], None, test_data=database)
    assert "on the same 3 images" in printed(capsys, "a", "bb")
    assert "different images" in printed(capsys, "a", "c")


def test_a_cut_off_predictions_file_is_not_tested(capsys):
    for name in ("a", "b"):
        write_scored(name, [1, 0, 1])
    lines = Path("b/predictions.csv").read_text().splitlines()
    Path("b/predictions.csv").write_text("\n".join(lines[:-1]))
    main(["compare", "a", "b"])
    output, notes = capsys.readouterr()
    assert "No paired test for b" in output and "b/predictions.csv has 2 rows" in notes


def test_without_files_a_digest_counts_only_within_its_example(capsys):
    for name, example, digest in [
        ("a", "cifar_resnet", "1"),
        ("edited", "cifar_resnet", "2"),
        ("other", "lightning_resnet", "3"),
    ]:
        write_scored(name, [1, 0, 1, 1], None, more={"val_digest": digest}, example=example)
    assert "noise" not in printed(capsys, "a", "edited")
    assert "on the same 4 images" in printed(capsys, "a", "other")


def test_on_uneven_classes_a_useful_model_beats_a_constant_answer(capsys):
    labels = [0] * 285 + [1] * 15
    useful = np.repeat([1, 0, 1, 0], [250, 35, 13, 2])
    write_scored("constant", [1] * 285 + [0] * 15, labels=labels)
    write_scored("useful", useful, labels=labels, lr=0.2)
    gap = 100 * balanced_accuracy_score(labels, labels == useful) - 50
    output = printed(capsys, "constant", "useful")
    assert "Balanced accuracy on the same 300 images" in output
    assert f"useful against constant: {gap:+.2f} points, more than noise" in output


def test_a_seed_counts_once(capsys):
    for name, top1, seed in [("a", 50, 0), ("again", 50, 0), ("b", 70, 1)]:
        write_run(name, top1, seed=seed)
    rows = compare(capsys, "a", "again", "b")
    assert (rows[3]["run"], rows[3]["top-1"]) == ("mean of 2", "60.00 ± 14.14")
    assert ["repeats a seed" in row["line"] for row in rows] == [False, True, False, False]
    assert "mean" not in printed(capsys, "a", "again")


def test_a_probes_speed_stands_only_beside_other_probes(capsys):
    for seed in (0, 1):
        write_run(f"probe{seed}", 90, "dino_linear", {"images_per_second": 21072}, seed=seed)
    write_run("augmented", 90, "dino_linear", {"images_per_second": 9}, augment=True)
    write_run("tuned", 80, "imagenet_elastic", {"images_per_second": 15})
    Path("going").mkdir()  # only its checkpoint's name says that it is a probe
    Path("going/checkpoint.pth").touch()
    Path("going/metrics.jsonl").write_text('{"epoch": 1, "images_per_second": 20000}')
    rows = compare(capsys, "probe0", "probe1", "augmented", "tuned", "going")
    assert [row["images/s"] for row in rows] == ["-", "-", "-", "9.0", "15.0", "-"]
    assert compare(capsys, "probe0", "probe1")[0]["images/s"] == "21,072.0"

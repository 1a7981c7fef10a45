import json
import re
from pathlib import Path

import numpy as np

from tools.cli import main
from tools.examples import EXAMPLES

from support import STORED, refusal, result


def write_run(name, top1, example="cifar_resnet", **flags):
    flags = {"lr": 0.1, "epochs": 3, "seed": 0, "output": name, "given": list(flags), **flags}
    record = {"example": example, "top1": top1, "val_loss": 1.0, "seconds": 10, "flags": flags}
    Path(name).mkdir()
    Path(name, "result.json").write_text(json.dumps(record))


def compare(capsys, *runs):
    """The printed rows, each cut into cells at the columns where the headings begin."""
    main(["compare", *map(str, runs)])
    header, *lines = capsys.readouterr().out.splitlines()
    starts = {match[0]: match.start() for match in re.finditer(r"\S+", header)}
    return [
        {name: line[start:].split("  ")[0] for name, start in starts.items()} | {"line": line}
        for line in lines
        if not line.startswith("±")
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
    assert [row["line"].endswith("unfinished: epoch 2") for row in rows] == [0, 1, 1, 0]


def test_version_1_runs_of_every_example(capsys):
    runs = [STORED / "v1" / example for example in EXAMPLES]
    rows = compare(capsys, *runs)
    assert [row["example"] for row in rows] == list(EXAMPLES)
    assert [row["top-1"] for row in rows] == [f"{result(run)['top1']:.2f}" for run in runs]
    assert not any("unfinished" in row["line"] for row in rows)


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

"""Runs of an example that was edited for regression or several labels, and so has no top-1."""

import json
from pathlib import Path

import pytest

from vision_recipes.cli import main
from vision_recipes.judge.plot import draw

from support.pages import read_page, text

# In both, a label equals its prediction, which must not be reported as an accuracy.
TABLES = [
    "path,label,prediction,error\n/val/1.png,3.0,3.0,0\n/val/2.png,1.0,2.5,1.5\n",
    "path,label,prediction,confidence,loss\n/val/1.png,a;b,a;b,1,0\n/val/2.png,a,b,1,2\n",
]


def write_run(name, scores, metric="mae", table=TABLES[0], finished=True, seed=0):
    """`scores` has the metric's value for each epoch."""
    run = Path(name)
    run.mkdir()
    validations = [{"val_loss": 0.5, "val_count": 2, metric: score} for score in scores]
    rows = [
        {"epoch": epoch, "step": 5 * epoch, "lr": 0.1, "train_loss": 1.0, **validation}
        for epoch, validation in enumerate(validations, 1)
    ]
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if finished:
        record = {"example": "imagenet_elastic", "step": 10, "flags": {"seed": seed}}
        (run / "result.json").write_text(json.dumps(record | validations[-1]))
        (run / "predictions.csv").write_text(table)
    return run


def curves(*runs):
    return {
        axes.get_title(): [line.get_ydata().tolist() for line in axes.lines]
        for axes in draw(runs).axes
    }


def test_plot_draws_the_custom_metric_in_place_of_top_1():
    custom = write_run("custom", [-0.5, 0.75], "r2")
    drawn = curves(custom)
    assert drawn["r2"] == [[-0.5, 0.75]] and drawn["Loss"] == [[0.5, 0.5], [1, 1]]
    assert "Top-1 accuracy (%)" not in drawn
    assert draw([custom]).axes[1].get_ylim()[0] < -0.5

    drawn = curves(custom, write_run("classifier", [40, 60], "top1"))
    assert drawn["r2"] == [[-0.5, 0.75]] and drawn["Top-1 accuracy (%)"] == [[40, 60]]
    main(["plot", "custom", "classifier"])
    assert Path("curves.png").exists()


@pytest.mark.parametrize(("table", "finished"), [(TABLES[0], True), (TABLES[1], True), ("", False)])
def test_report_shows_the_custom_metric_and_no_accuracy(table, finished, capsys):
    run = write_run("run", [2.0, 0.75], table=table, finished=finished)
    main(["report", "run"])
    page = read_page(run / "report.html")
    headlines = [text(each) for each in page.find(".//dl[@class='scores']")]
    assert headlines == ["mae0.7500", "validation loss0.5000", "images2"]
    assert "mae" in [text(each) for each in page.findall(".//section[@id='curves']//figcaption")]
    assert {each.get("id") for each in page.iter("section")} <= {"curves", "settings"}
    assert "The run has no top-1 accuracy" in capsys.readouterr().out


@pytest.mark.parametrize("table", TABLES)
def test_compare_averages_the_custom_metric_and_says_why_it_makes_no_test(table, capsys):
    write_run("a", [10, 60], "mAP", table, seed=0)
    write_run("b", [10, 80], "mAP", table, seed=1)
    main(["compare", "a", "b"])
    output, errors = capsys.readouterr()
    header, first, _, mean = (line.split() for line in output.splitlines()[:4])
    assert header == ["run", "seed", "mAP", "loss", "of"]
    assert first == ["a", "0", "60.0000", "0.5000", "2"]
    assert mean[3:6] == ["70.0000", "±", "14.1421"]
    assert "No paired test for a, b: the test needs top-1 accuracy" in output
    assert "noise" not in output and "interval" not in output and errors == ""


def test_compare_leaves_empty_what_a_run_did_not_measure(capsys):
    write_run("custom", [0.75])
    write_run("classifier", [50], "top1", TABLES[1], finished=False)
    main(["compare", "custom", "classifier"])
    header, custom, classifier = map(str.split, capsys.readouterr().out.splitlines()[:3])
    assert header[1:3] == ["mae", "top-1"]
    assert custom[1:3] == ["0.7500", "-"] and classifier[1:3] == ["-", "50.00"]

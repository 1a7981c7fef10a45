import base64
import csv
import io
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from vision_recipes.cli import main
from vision_recipes.judge.intervals import balanced_interval
from vision_recipes.judge.run_files import read_predictions
from vision_recipes.output import write_signed
from vision_recipes.text import original_text, spreadsheet_text

from support import ROOT, STORED, refusal, result, run_python
from support.pages import assert_self_contained, read_page, table, text


def report(*flags):
    main(["report", "run", *flags])
    return read_page(Path("run/report.html"))


def wilson(hits, images):
    low, high = stats.binomtest(int(hits), int(images)).proportion_ci(method="wilson")
    return f"{100 * low:.1f} to {100 * high:.1f}"


def thumbnails(page):
    sources = [image.get("src") for image in page.findall(".//section[@id='mistakes']//img")]
    return [Image.open(io.BytesIO(base64.b64decode(each.partition(",")[2]))) for each in sources]


def write_evaluation(classes, labels, answers, paths=None):
    """A run folder as --evaluate leaves it. The later an image, the surer the model."""
    count = len(labels)
    paths = [Path(path).absolute() for path in paths] if paths else range(count)
    rows = [
        [*(spreadsheet_text(str(x)) for x in (path, classes[label], classes[answer])), i / count, 1]
        for i, (path, label, answer) in enumerate(zip(paths, labels, answers))
    ]
    Path("run").mkdir()
    with Path("run/predictions.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["path", "label", "prediction", "confidence", "loss"], *rows])
    recalls = metrics.recall_score(labels, answers, labels=np.unique(labels), average=None)
    record = {
        "model": "resnet18 from a file",
        "top1": 100 * metrics.accuracy_score(labels, answers),
        "balanced_top1": 100 * recalls.mean(),
        "top5": 100,
        "val_count": count,
        "per_class_top1": dict.fromkeys(classes),
        "flags": {"evaluate": "model.pt"},
    }
    Path("run/result.json").write_text(json.dumps(record))


def random_evaluation(classes, images):
    draws = np.random.default_rng(0)
    labels = draws.integers(classes - 1, size=images)  # the last class has no image
    answers = np.where(draws.random(images) < 0.5, labels, draws.integers(1, classes, images))
    write_evaluation([f"c{index}" for index in range(classes)], labels.tolist(), answers.tolist())
    return labels, answers


@pytest.mark.parametrize("classes", [6, 40])
def test_the_tables_are_scikit_learns(classes):
    labels, answers = random_evaluation(classes, 600)
    page, every = report(), range(classes)
    matrix = metrics.confusion_matrix(labels, answers, labels=every)
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(
        labels, answers, labels=every, zero_division=np.nan
    )
    rows = table(page, "classes")
    assert {row[0]: [row[1], row[2], row[4]] for row in rows} == {
        f"c{i}": [str(counts[i]), *(f"{x:.1%}".replace("nan%", "n/a") for x in fractions)]
        for i, fractions in enumerate(zip(recalls, precisions))
    }
    assert rows[0][0] == f"c{np.nanargmin(recalls)}"
    assert {row[0]: row[3] for row in rows if row[3]} == {
        f"c{i}": wilson(matrix[i, i], counts[i]) for i in every[:-1]
    }
    assert f"95% CI {wilson(matrix.trace(), 600)}" in text(page)
    assert "resnet18 from a file" in text(page)
    assert ("top-5" in text(page)) == (classes >= 20)
    if classes <= 20:
        assert [list(map(int, row[1:])) for row in table(page, "matrix")] == matrix[:-1].tolist()
    else:
        pairs = table(page, "pairs")
        np.fill_diagonal(matrix, 0)
        assert [int(row[2]) for row in pairs] == sorted(matrix.flat, reverse=True)[:20]
        assert all(matrix[int(row[0][1:]), int(row[1][1:])] == int(row[2]) for row in pairs)

    shown = [text(name) for name in page.findall(".//figcaption/div/bdi")]
    assert shown == [f"image {index}" for index in np.flatnonzero(labels != answers)[::-1][:48]]


def test_a_constant_answer_is_called_out():
    write_evaluation(["ants", "bees"], [0] * 28 + [1] * 4, [0] * 32)
    page = text(report())
    assert "balanced accuracy50.00%" in page
    assert "always answering the largest class, ants, which scores 87.50%" in page


def test_a_useful_model_on_uneven_classes_is_not_called_out():
    write_evaluation(["ants", "bees"], [0] * 28 + [1] * 4, [0] * 22 + [1] * 10)
    page = text(report())
    assert "no better" not in page and "a top-1 of 87.50% and a balanced accuracy of 50.00%" in page


def test_only_an_unedited_report_is_replaced(capsys):
    write_evaluation(["a", "b"], [0, 1], [0, 0])
    report()
    assert "unfinished" not in text(report())
    page = Path("run/report.html")
    Path("edited.html").write_bytes(page.read_bytes().replace(b"<h1>", b"<h1>My "))
    shutil.copy(STORED / "v4" / "imagenet_elastic" / "checkpoint.pth.tar", "run")
    write_signed(Path("curves.svg"), b"<svg/>", "vision-recipes plot")
    for name in ("edited.html", "run/checkpoint.pth.tar", "run/result.json", "curves.svg"):
        before = Path(name).read_bytes()
        assert f"{name} exists" in refusal(capsys, main, ["report", "run", "--output", name])
        assert Path(name).read_bytes() == before


def test_names_stay_text_and_the_page_needs_nothing_else():
    names = ["<script>alert(1)<", '" onload="x', "=1+1", "{{ 7 * 7 }}", "\u202ecaf\udce9"]
    paths = [f"{name}.png" for name in names]
    for path in paths:
        Image.new("RGB", (8, 8)).save(path)
    write_evaluation(names, [0, 1, 2, 3, 4], [1, 2, 3, 4, 0], paths)
    page = report()
    assert [row[0] for row in table(page, "matrix")] == [*names[:4], r"\u202ecaf\udce9"]
    assert len(thumbnails(page)) == 5
    assert_self_contained(page)


def test_any_name_comes_back_from_its_cell():
    draws, letters = random.Random(0), [*"'=+-@ \t\\ua", "\udce9", "é"]
    for _ in range(2000):
        name = "".join(draws.choices(letters, k=draws.randrange(5)))
        cell = spreadsheet_text(name)
        assert original_text(cell.encode().decode()) == name
        assert not cell.lstrip().startswith(tuple("=+-@"))


def test_thumbnails_are_small_upright_and_the_right_grey():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    Image.new("L", (2000, 1000), 50).save("turned.jpg", exif=exif)
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save("deep.png")
    Image.new("RGBA", (8, 8)).save("clear.png")
    Path("broken.png").write_text("not an image")
    paths = ["broken.png", "clear.png", "deep.png", "turned.jpg"]
    write_evaluation(["a", "b"], [0] * 4, [1] * 4, paths)
    page = report()
    found = [(image.size, image.getpixel((0, 0))[0]) for image in thumbnails(page)]
    assert found == [((112, 224), 50), ((8, 8), 100), ((8, 8), 255)]
    assert "unreadable" in text(page)


def test_images_that_have_moved(capsys):
    paths = ["data/val/a/1.png", "data/val/b/1.png"]
    for path, grey in zip(paths, (0, 255)):
        Path(path).parent.mkdir(parents=True)
        Image.new("L", (8, 8), grey).save(path)
    write_evaluation(["a", "b"], [0, 1], [1, 0], paths)
    Path("data").rename("moved")
    assert thumbnails(report()) == [] and "--images" in capsys.readouterr().out
    for path in paths:  # other files come to lie at the old place
        Path(path).parent.mkdir(parents=True)
        Image.new("L", (8, 8), 99).save(path)
    found = thumbnails(report("--images", "moved"))
    assert [image.getpixel((0, 0))[0] for image in found] == [255, 0]


def test_a_version_1_run_without_predictions_gets_its_curves_and_a_note():
    run = shutil.copytree(STORED / "v1" / "cifar_resnet", Path("run"))
    page = report()
    assert len(page.findall(".//section[@id='curves']//img")) == 4
    assert f"{result(run)['top1']:.2f}%" in text(page) and "no predictions.csv" in text(page)
    assert "unfinished: --max-steps stopped it at step 10, in epoch 1 of 2" in text(page)
    assert "top-5" not in text(page)


def test_version_1_predictions():
    shutil.copytree(STORED / "v1" / "predictions", "run")
    rows = list(read_predictions(Path("run/predictions.csv")))
    assert Counter(row.label for row in rows) == {"ant": 2, "=bee": 1, "caf\udce9, noir": 1}
    assert rows[2].path == "/data/val/=bee/3.png" and rows[3].prediction == "output 3"
    assert "top-1 accuracy50.00%" in text(report())


def test_damaged_predictions_are_never_counted_in_silence(capsys):
    random_evaluation(3, 10)
    path = Path("run/predictions.csv")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("\ufeff" + "".join(lines[:8]), encoding="utf-8")  # as Excel saves it
    assert "has 7 of the 10 images" in text(report())
    for content, cause in [
        ("".join(lines)[:-3], "line 11: 4 cells"),
        (lines[0] + "0,a,b,sure,1\n", "line 2"),
        (lines[0] + "x" * 200_000, "line 2"),
        ("path;label\n", "header"),
        (lines[0], "no predictions"),
    ]:
        path.write_text(content)
        assert cause in refusal(capsys, main, ["report", "run"])
    assert "no result.json" in refusal(capsys, main, ["report", "."])


def test_the_reliability_diagram_and_the_thresholds():
    labels, answers = random_evaluation(3, 601)
    is_right, confidences = labels == answers, np.arange(601) / 601
    page = report()
    accuracies, means = calibration_curve(is_right, confidences, n_bins=10)
    dots = [[float(dot.get("cx")), 100 - float(dot.get("cy"))] for dot in page.iter("circle")]
    np.testing.assert_allclose(dots, 100 * np.column_stack([means, accuracies]), atol=0.01)
    gap = np.average(abs(accuracies - means), weights=np.histogram(confidences, 10, (0, 1))[0])
    assert f"is {100 * gap:.1f} points" in text(page)
    rows = table(page, "confidence")
    assert len(rows) == 8
    for threshold, *cells in rows:
        kept = is_right[confidences >= float(threshold)]
        shares = [f"{len(kept) / 601:.1%}", f"{kept.mean():.1%}"]
        assert cells == [str(len(kept)), *shares, wilson(kept.sum(), len(kept))]


@pytest.mark.parametrize(
    "sizes, recalls",
    [([120, 8], [0.98, 0.6]), ([30] * 10, [0.9] * 10), ([5] * 50 + [500], [0.7] * 51)],
)
def test_the_balanced_interval_holds_the_truth_about_95_times_in_100(sizes, recalls):
    samples = np.random.default_rng(0).binomial(sizes, recalls, (400, len(sizes))) / sizes
    intervals = [balanced_interval(list(zip(sample.tolist(), sizes))) for sample in samples]
    assert 0.92 < np.mean([low < 100 * np.mean(recalls) < high for low, high in intervals]) < 0.995


@pytest.mark.parametrize("command, name", [("report", "report.html"), ("plot", "curves.png")])
def test_a_full_disk_leaves_the_earlier_file_whole(command, name, capsys):
    resource = pytest.importorskip("resource")
    run = Path("run")
    write_signed(run / name, b"earlier", f"vision-recipes {command}")
    (run / "metrics.jsonl").write_text('{"epoch": 1}')
    before = {path: path.read_bytes() for path in run.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        message = refusal(capsys, main, [command, "run"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert name in message and "too large" in message
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_report_with_thumbnails_imports_no_slow_library():
    Image.new("RGB", (8, 8)).save("image.png")
    write_evaluation(["a", "b"], [0], [1], ["image.png"])
    done = run_python(
        "-X importtime -m vision_recipes.cli report", Path("run").absolute(), cwd=ROOT
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "PIL" in imported and imported.isdisjoint({"torch", "scipy", "sklearn"})
    assert len(thumbnails(read_page(Path("run/report.html")))) == 1

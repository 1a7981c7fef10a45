import base64
import io
import random
import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from common.meters import Scores, write_result
from tools.cli import main
from tools.run_files import original_text, read_predictions

from scorecard import Row, Scorecard, spreadsheet_text
from support import STORED, refusal, result


class Page(HTMLParser):
    """Builds an ElementTree, which also checks that the tags nest."""

    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_data = self.tree.data

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag


def report(*flags):
    main(["report", "run", *flags])
    page = Page()
    page.feed(Path("run/report.html").read_text(encoding="utf-8"))
    return page.tree.close()


def text(element):
    return " ".join("".join(element.itertext()).split())


def table(page, name):
    rows = page.findall(f".//section[@id='{name}']//tr[td]")
    return [[text(cell) for cell in row] for row in rows]


def thumbnails(page):
    sources = [image.get("src") for image in page.findall(".//section[@id='mistakes']//img")]
    return [Image.open(io.BytesIO(base64.b64decode(each.partition(",")[2]))) for each in sources]


def write_evaluation(classes, labels, answers, paths=None):
    """A run folder as --evaluate leaves it. The later an image, the surer the model."""
    rows = [Row(i, *pair, i / len(labels), 1) for i, pair in enumerate(zip(labels, answers))]
    top1 = 100 * metrics.accuracy_score(labels, answers)
    card = Scorecard(classes, Scores(1, top1, 100, len(rows)), rows)
    Path("run").mkdir()
    card.write_predictions(Path("run"), paths and paths.__getitem__)
    record = {**card.as_result(), "checkpoint": "model.pt", "images_per_second": None}
    write_result(Path("run"), record, {"evaluate": "model.pt"})


def random_evaluation(classes, images):
    draws = np.random.default_rng(0)
    labels = draws.integers(classes - 1, size=images)  # the last class has no image
    answers = np.where(draws.random(images) < 0.5, labels, draws.integers(1, classes, images))
    write_evaluation([f"c{index}" for index in range(classes)], labels.tolist(), answers.tolist())
    return labels, answers


@pytest.mark.parametrize("classes", [3, 12, 40])
def test_the_tables_are_scikit_learns(classes):
    labels, answers = random_evaluation(classes, 600)
    page, every = report(), range(classes)
    matrix = metrics.confusion_matrix(labels, answers, labels=every)
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(
        labels, answers, labels=every, zero_division=np.nan
    )
    rows = table(page, "classes")
    assert {row[0]: row[1:4] for row in rows} == {
        f"c{i}": [str(counts[i]), *(f"{x:.1%}".replace("nan%", "n/a") for x in fractions)]
        for i, fractions in enumerate(zip(recalls, precisions))
    }
    assert rows[0][0] == f"c{np.nanargmin(recalls)}"
    assert ("top-5" in text(page)) == (classes > 5)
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


def test_names_stay_text_and_the_page_needs_nothing_else():
    names = ["<script>alert(1)<", '" onload="x', "=1+1", "{{ 7 * 7 }}", "\u202ecaf\udce9"]
    paths = [f"{name}.png" for name in names]
    for path in paths:
        Image.new("RGB", (8, 8)).save(path)
    write_evaluation(names, [0, 1, 2, 3, 4], [1, 2, 3, 4, 0], paths)
    page = report()
    assert [row[0] for row in table(page, "matrix")] == [*names[:4], r"\u202ecaf\udce9"]
    assert len(thumbnails(page)) == 5
    attributes = [item for element in page.iter() for item in element.items()]
    assert page.find(".//script") is None
    assert not any(name.startswith("on") or name == "href" for name, _ in attributes)
    assert all(value.startswith("data:") for name, value in attributes if name == "src")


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
    found = thumbnails(report("--images", "moved"))
    assert [image.getpixel((0, 0))[0] for image in found] == [255, 0]


def test_a_version_1_run_without_predictions_gets_its_curves_and_a_note():
    run = shutil.copytree(STORED / "v1" / "cifar_resnet", Path("run"))
    page = report()
    assert len(page.findall(".//section[@id='curves']//img")) == 4
    assert f"{result(run)['top1']:.2f}%" in text(page) and "no predictions.csv" in text(page)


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
        ("".join(lines)[:-12], "line 11: 4 cells"),
        (lines[0] + "0,a,b,sure,1\n", "line 2"),
        (lines[0] + "x" * 200_000, "line 2"),
        ("path;label\n", "header"),
        (lines[0], "no predictions"),
    ]:
        path.write_text(content)
        assert cause in refusal(capsys, main, ["report", "run"])
    assert "no result.json" in refusal(capsys, main, ["report", "."])

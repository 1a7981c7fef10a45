"""The page of `vision-recipes explain`."""

import base64
import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vision_recipes
from vision_recipes.cli import main
from vision_recipes.ship.explain.cases import overlay
from vision_recipes.ship.explain.flags import MAX_IMAGES

from support import words
from support.pages import assert_self_contained, read_page, text
from support.shipping import write_noise


@pytest.fixture
def run(run_of):
    return shutil.copytree(run_of("dino_linear"), Path("run"))


def explain(*arguments):
    main(words("explain", *arguments))
    page = read_page(Path("run/explain.html"))
    assert_self_contained(page)
    return page, page.findall(".//section")


def refused(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(words("explain", *arguments))
    return capsys.readouterr().err


def figures(case, kind):
    return case.findall(f".//figure[@class='{kind}']")


def write_predictions(run, *rows):
    with (run / "predictions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label", "prediction", "confidence", "loss"], *rows])


def test_images_and_folders_get_their_answers_and_names_stay_text(run):
    paths = [write_noise("<img src=x onerror=y>&.png"), write_noise("more/deep/b.jpg", seed=1)]
    page, cases = explain(run, "--device cpu", paths[0], "more")
    for case, path, answer in zip(
        cases, paths, vision_recipes.load(run).predict(paths), strict=True
    ):
        assert text(case.find("h2")) == f"{answer.classes[0]} {answer.probabilities[0]:.1%}"
        assert text(case.find("p")) == str(path)
        assert [text(each) for each in figures(case, "heat")] == [
            f"evidence for {answer.classes[0]}"
        ]
    assert "vision-recipes index run" in text(page)


def test_an_index_adds_the_nearest_images_also_after_they_have_moved(run, folder):
    data = shutil.copytree(folder, Path("data"))
    main(words("index", run, data))
    image = write_noise("photo.png")
    answer = vision_recipes.load(run).predict(image)[0]
    page, [case] = explain(run, image)
    assert [each.get("title") for each in figures(case, "nearest")] == [
        neighbour.path for neighbour in answer.nearest
    ]
    assert text(case.find("h2")[-1]) == ("familiar" if answer.familiar else "not familiar")
    assert "vision-recipes index" not in text(page) and "missing" not in text(page)

    data.rename("moved")
    _, [case] = explain(run, image)
    assert [text(each[0]) for each in figures(case, "nearest")] == ["missing"] * 3
    _, [case] = explain(run, image, "--data moved")
    assert [each[0].tag for each in figures(case, "nearest")] == ["img"] * 3


def test_without_images_it_shows_the_most_confident_mistakes_with_their_labels(run):
    model, image = vision_recipes.load(run), write_noise("a.png")
    answer, label, *_ = model.predict(image)[0].classes
    Path("broken.png").write_text("no image")
    write_predictions(
        run,
        ["gone.png", label, answer, 0.5, 1],
        ["right.png", label, label, 0.99, 0],
        [image, label, answer, 0.9, 2],
        ["broken.png", label, answer, 0.4, 1],
    )
    _, cases = explain(run)
    assert [text(case.find("p")) for case in cases] == ["a.png", "gone.png", "broken.png"]
    assert text(cases[0].find("h2")).startswith(f"{label} taken for {answer}")
    assert [each.find("img").get("src") for each in figures(cases[0], "heat")] == [
        overlay(Image.open(image), model.heat_map(image, name)) for name in (answer, label)
    ]
    assert [text(figures(case, "image")[0]) for case in cases[1:]] == ["missing", "unreadable"]

    write_predictions(run, [image, answer, label, 0.9, 2])
    assert "now gets 1 of these mistakes right" in text(explain(run)[0])
    write_predictions(run, [image, answer, answer, 0.9, 0])
    assert "made no mistake" in text(explain(run)[0])


def test_the_overlay_is_brightest_where_the_heat_is():
    heat = np.zeros((300, 600), np.float32)
    heat[60:120, 450:510] = 1
    uri = overlay(Image.new("RGB", (600, 300), "red"), heat)
    shown = Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("L")
    bright = shown.point(lambda level: level > 110).getbbox()
    assert bright == pytest.approx(np.array([450, 60, 510, 120]) * shown.width / 600, abs=1)


def test_only_its_own_unedited_page_is_replaced(run, capsys):
    image, page = write_noise("a.png"), run / "explain.html"
    explain(run, image)
    page.write_bytes(edited := page.read_bytes().replace(b"evidence", b"my note"))
    assert "not an unedited output" in refused(capsys, run, image)
    assert "not an unedited output" in refused(capsys, run, image, "--output", image)
    assert page.read_bytes() == edited


def test_an_unfinished_run_is_called_so(run, capsys):
    (run / "result.json").unlink()
    page, _ = explain(run, write_noise("a.png"))
    assert "is unfinished" in text(page) and "is unfinished" in capsys.readouterr().err


def test_what_cannot_be_explained_is_refused(run, capsys):
    Path("many").mkdir()
    for number in range(MAX_IMAGES + 1):
        Path(f"many/{number}.jpg").write_text("no image")
    assert f"at most {MAX_IMAGES} images" in refused(capsys, run, "many")
    assert "no image could be read" in refused(capsys, run, "many/0.jpg")
    assert "no image at absent.jpg" in refused(capsys, run, "absent.jpg")
    write_predictions(run, [7, "ant", "bee", 0.9, 2])
    assert "names no files" in refused(capsys, run)
    (run / "predictions.csv").unlink()
    assert "has no predictions.csv" in refused(capsys, run)
    assert not (run / "explain.html").exists()

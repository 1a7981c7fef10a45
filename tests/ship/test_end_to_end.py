"""Validation, predict, Python, the export and the manual's snippet must all give one answer."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import vision_recipes
from vision_recipes.cli import main
from vision_recipes.examples import EXAMPLES

from support import ROOT, load_script, messy_folder, result, words
from support.dino import tiny_vit
from support.shipping import run_snippet, write_noise


def by_class(classes, probabilities):
    return dict(zip(classes, map(float, probabilities), strict=True))


def assert_export_scores_as_the_run(run, folder):
    main(words("evaluate model.onnx", folder, "--output shipped"))
    ours, theirs = result(Path("shipped")), result(run)
    for key in ("val_loss", "top1", "top5", "balanced_top1", "per_class_top1", "val_digest"):
        assert ours[key] == pytest.approx(theirs[key], abs=1e-4), key
    with pytest.raises(SystemExit, match="2"):  # as these could be the images that it trained on
        main(words("evaluate model.onnx", folder / "train"))


@pytest.mark.parametrize("example", ["imagenet_elastic", "lightning_resnet", "dino_linear"])
def test_validation_predict_and_the_exported_model_agree(example, run_of, folder, capsys):
    run = run_of(example)
    with (run / "predictions.csv").open(newline="", encoding="utf-8-sig") as file:
        validated = {row["path"]: float(row["confidence"]) for row in csv.DictReader(file)}

    sideways = write_noise("sideways.jpg", 61, 37, orientation=6)
    capsys.readouterr()
    main(words("predict", run, folder / "val", sideways, "--top 6 --device cpu"))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    predicted = {line["path"]: line["probabilities"][0] for line in lines[:-1]}
    assert len(predicted) == 13 and predicted == pytest.approx(validated, abs=1e-4)

    main(words("export", run, "model.onnx"))
    assert_export_scores_as_the_run(run, folder)
    main(words("export", run, "model.safetensors"))  # refused if its JSON file differed
    models = [vision_recipes.load(each, "cpu") for each in (run, "model.onnx")]
    for line in lines:
        expected = pytest.approx(by_class(line["classes"], line["probabilities"]), abs=1e-4)
        variables = run_snippet(line["path"])
        assert by_class(variables["details"]["classes"], variables["probabilities"]) == expected
        for model in models:
            (prediction,) = model.predict([line["path"]])
            assert by_class(prediction.classes, prediction.probabilities) == expected


def test_the_manual_leads_from_a_folder_to_a_shipped_model(folder, capsys):
    """As printed, but with tiny models in place of the downloaded ones."""
    backbone = "--weights vit.pth --cache-dir cache --image-size 24 --device cpu"
    small = {
        "audit": backbone,
        "dino_linear": f"{backbone} --epochs 2",
        "imagenet_elastic": "--arch squeezenet1_1 --image-size 32 --lr 0.001 --max-steps 1",
        "quantize": "--max-drop 100",
        "revise": "--min-confidence 0.01",
    }
    torch.save(tiny_vit(), "vit.pth")
    shutil.copytree(folder, "photos")
    for number, name in enumerate(["ant", "ant", "bee"]):
        write_noise(f"photos/test/{name}/{number}.png", seed=number)
    shutil.copytree(folder / "val", "new_photos")
    shutil.copy(folder / "val/ant/extra.jpg", "photo.jpg")

    Path("unlabelled").mkdir()
    for number in range(6):
        messy_folder.put(Path(f"unlabelled/{number}.jpg"), messy_folder.draw(number, 20))
    relabelled = min(Path("photos/train/ant").iterdir())
    Path("decisions.csv").write_text(f"path,label\n{relabelled.absolute()},bee\n")

    page = (ROOT / "docs/own-images.md").read_text()
    for line in re.findall(r"^vision-recipes (.+)", page, re.M):
        command, _, output = re.sub(r"--weights \S+", "", line).partition(" > ")
        name, *flags = words(command, small.get(command.split()[0], ""))
        capsys.readouterr()
        if name in EXAMPLES:  # the command would replace this process
            load_script(f"{name}/train.py").main(flags)
        else:
            main([name, *flags])
        if output:
            Path(output).write_text(capsys.readouterr().out)

    assert Path("audit/audit.html").exists() and result(Path("runs/probe"))["val_count"] == 13
    assert "Confusion matrix" in Path("runs/tuned/report.html").read_text(encoding="utf-8")
    assert [result(Path("runs", name))["val_count"] for name in ("tuned-test", "shipped")] == [3, 3]
    assert Path("model-int8.onnx").stat().st_size < Path("model.onnx").stat().st_size / 2
    with Path("labels.csv").open() as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    assert len(rows) == 13

    assert "runs/probe" in Path("mistakes.html").read_text(encoding="utf-8")
    assert "familiar" in Path("guesses.csv").read_text()
    assert Path("photos-2/manifest.csv").read_text().count("unlabelled") >= 6
    assert len(list(Path("photos-2/train/ant").glob(relabelled.name))) == 0
    assert result(Path("runs/tuned-2"))["val_digest"] == result(Path("runs/tuned"))["val_digest"]

    def assert_printed(row):
        name, probability = capsys.readouterr().out.splitlines()[-1].split()
        assert name == row["prediction"]
        assert float(probability) == pytest.approx(float(row["confidence"]), abs=1e-4)

    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert_printed(rows["new_photos/ant/extra.jpg"])
    for path, row in rows.items():
        run_snippet(path)
        assert_printed(row)


@pytest.mark.parametrize("example", ["imagenet_elastic", "lightning_resnet", "dino_linear"])
def test_evaluate_gives_the_run_s_score_and_never_one_on_its_training_images(
    example, run_of, folder, capsys
):
    run, machine = run_of(example), "--device cpu --precision fp32"
    main(words("evaluate", run, folder, machine, "--output again"))
    assert result(Path("again"))["val_loss"] == pytest.approx(result(run)["val_loss"], abs=1e-5)
    with pytest.raises(SystemExit, match="2"):
        main(words("evaluate", run, folder / "train", machine, "--output trained_on"))
    assert "--score-copies" in capsys.readouterr().err

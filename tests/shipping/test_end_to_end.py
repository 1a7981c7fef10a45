"""Train, predict, export, and run the manual's snippet: all four must give one answer."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from tools.cli import main

from support import ROOT, load_script, result, words
from support.shipping import run_snippet, write_noise

tiny_job = load_script("tests/project/conftest.py").tiny_job


@pytest.mark.parametrize("example", ["imagenet_elastic", "lightning_resnet", "dino_linear"])
def test_validation_predict_and_the_exported_model_agree(example, tiny_job, folder, capsys):
    def run(script, *flags):
        capsys.readouterr()
        load_script(f"{example}/{script}.py").main(words(*flags))
        return capsys.readouterr().out

    data, job = tiny_job(example)
    run("train", *data, *job, "--device cpu --precision fp32 --output run")
    checkpoint = Path(result(Path("run"))["checkpoint"])
    with Path("run/predictions.csv").open(newline="") as file:
        validated = {row["path"]: float(row["confidence"]) for row in csv.DictReader(file)}

    sideways = write_noise("sideways.jpg", 61, 37, orientation=6)
    printed = run("predict", checkpoint, folder / "val", sideways, "--top 6 --device cpu")
    lines = [json.loads(line) for line in printed.splitlines()]
    predicted = {line["path"]: line["probabilities"][0] for line in lines[:-1]}
    assert len(predicted) == 13 and predicted == pytest.approx(validated, abs=1e-4)

    run("export", checkpoint, "model.onnx")
    run("export", checkpoint, "model.safetensors")  # refused if its JSON file differed
    for line in lines:
        variables = run_snippet(line["path"])
        answers = dict(zip(variables["about"]["classes"], variables["probabilities"].tolist()))
        assert answers == pytest.approx(dict(zip(line["classes"], line["probabilities"])), abs=1e-4)


def test_the_manual_s_commands_lead_from_a_folder_to_a_prediction(tiny_job, folder, capsys):
    """As printed, but with tiny models in place of the downloaded ones."""
    small = {
        "dino_linear/train.py": "--pretrained_weights vit.pth --cache_dir cache --image-size 24 "
        "--n_last_blocks 1 --device cpu",
        "imagenet_elastic/train.py": "--image-size 32 --max-steps 1 --workers 0 --device cpu",
        "dino_linear/predict.py": "--device cpu",
    }
    shutil.copytree(folder / "train", "photos")
    shutil.copytree(folder / "val", "new_photos")
    page = (ROOT / "docs/own-images.md").read_text()
    for line in re.findall(r"^(?:python|vision-recipes) [^#\n]+", page, re.M):
        command, _, output = re.sub(r"--weights \S+", "", line).partition(" > ")
        program, script, *flags = command.split()
        capsys.readouterr()
        if program == "python":
            load_script(script).main([*flags, *small.get(script, "").split()])
        else:
            main([script, *flags])
        if output:
            Path(output).write_text(capsys.readouterr().out)

    assert Path("runs/tuned/checkpoint.pth.tar").exists()
    assert "Confusion matrix" in Path("runs/mine/report.html").read_text(encoding="utf-8")
    with Path("labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 13
    for row in rows:
        run_snippet(row["path"])
        name, probability = capsys.readouterr().out.splitlines()[-1].split()
        assert name == row["prediction"]
        assert float(probability) == pytest.approx(float(row["confidence"]), abs=1e-4)


@pytest.mark.parametrize("example", ["imagenet_elastic", "lightning_resnet", "dino_linear"])
def test_scoring_images_that_were_trained_on_gets_a_warning(example, tiny_job, folder, capsys):
    train = load_script(f"{example}/train.py").main
    (*flags, _), job = tiny_job(example)
    flags = ["--device", "cpu", "--precision", "fp32", *flags]
    for trained_on, warned in ((folder, True), (folder / "train", False)):
        run = train(words(*flags, trained_on, *job, "--max-steps 1 --output", trained_on.name))
        capsys.readouterr()
        train(words(*flags, folder / "train", "--evaluate", Path(run["checkpoint"])))
        assert ("may have trained on" in capsys.readouterr().out) == warned

"""Train, predict, export, and run the manual's snippet: all four must give one answer."""

import csv
import json
from pathlib import Path

import pytest

from support import load_script, result, words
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

"""What a release wrote must open in every later one. Never rewrite these files: add new ones."""

import gzip
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
import torchvision
from torch.optim.optimizer import register_optimizer_step_pre_hook

from vision_recipes.cli import main as command
from vision_recipes.examples import EXAMPLES
from vision_recipes.judge.plot import draw

from support import STORED, load_script, metrics, result, words
from support.shipping import write_noise
from support.tiny_model import tiny_model


def tensors(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [tensor for each in value for tensor in tensors(each)]
    return [value] if torch.is_tensor(value) else []


def is_among(tensor, stored):
    return any(each.shape == tensor.shape and torch.equal(each, tensor) for each in stored)


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_stored_run_evaluates_resumes_and_plots(example, version, tiny_job, monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)  # imagenet_elastic's network
    run = shutil.copytree(STORED / version / example, Path("run"))
    for packed in run.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    stored, first_row = result(run), metrics(run)[0]
    in_the_file = tensors(torch.load(stored["checkpoint"], weights_only=True))
    main, (data, job) = load_script(f"{example}/train.py").main, tiny_job(example)
    flags = [*data, *words("--device cpu --precision fp32")]

    main([*flags, "--output", "again", "--evaluate", stored["checkpoint"]])
    assert result(Path("again"))["val_loss"] == pytest.approx(stored["val_loss"], rel=0.01)

    restored = []

    def before_each_step(optimizer, *_):
        if not restored:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = tensors(list(optimizer.state.values()))
            assert state
            if example == "dino_linear" and version in ("v1", "v2"):
                state = []  # upgrade() rescales it; test_dino_train.py checks the outcome
            restored.extend(is_among(each, in_the_file) for each in weights + state)

    with register_optimizer_step_pre_hook(before_each_step):
        main([*flags, *job, *words("--output run --resume")])
    assert restored and all(restored)  # the first step started from the file's weights and momentum
    assert metrics(run)[0] == first_row
    assert metrics(run)[1]["step"] == 2 * first_row["step"]
    assert draw([run]).axes[1].lines[0].get_ydata()[0] == first_row["top1"]


def test_stored_decisions_are_applied():
    for seed, (split, name, number) in enumerate(product(["train", "val"], ["ant", "bee"], "01")):
        write_noise(f"data/{split}/{name}/{number}.png", seed=seed)
    stored = (STORED / "v1/audit/decisions.csv").read_bytes()
    Path("decisions.csv").write_bytes(stored.replace(b"/data", bytes(Path("data").resolve())))
    command(words("revise data new --decisions decisions.csv"))
    counts = [len(list(folder.iterdir())) for folder in sorted(Path("new").glob("*/*"))]
    assert counts == [2, 1, 1, 3]

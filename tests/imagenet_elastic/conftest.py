from pathlib import Path

import pytest
import safetensors.torch
import torchvision

from support import assert_identical, result, weights, words
from support.edits import edited_copy
from support.elastic import CPU, EDITS, LAST, assert_predicts_as_it_validated, script
from support.tiny_model import tiny_model


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)


@pytest.fixture
def train(folder):
    """Two epochs of five steps, the last one short. Returns the run folder."""

    def run(output, *flags, data=folder, main=script.main):
        main(words(data, CPU, "--image-size 32 -b 5 --epochs 2 --output", output, *flags))
        return Path(output)

    return run


@pytest.fixture
def train_resume_and_evaluate(train, folder):
    """Whatever the edit, a resume is exact and --evaluate gives the run's score."""

    def run(*flags, main=script.main, data=folder, stop=3):
        whole = train("whole", *flags, main=main, data=data)
        train("parts", *flags, "-j 1 --max-steps", stop, main=main, data=data)
        parts = train("parts", *flags, main=main, data=data)
        assert_identical(weights(parts / LAST), weights(whole / LAST))
        again = main(words(data, CPU, "--evaluate", whole / LAST))
        assert again["val_loss"] == pytest.approx(result(whole)["val_loss"], rel=1e-5)
        return whole

    return run


@pytest.fixture
def holds_everywhere(train_resume_and_evaluate, folder, capsys):
    """Apply an edit, and take it through a resume, --evaluate, predict.py and export.py."""

    def run(title, *flags, stop=3):
        with edited_copy("imagenet_elastic", EDITS[title]) as load:
            run = train_resume_and_evaluate(*flags, main=load(), stop=stop)
            assert_predicts_as_it_validated(run, folder, capsys, load("predict.py"))
            load("export.py")(words(run / LAST, "model.safetensors"))
        exported = safetensors.torch.load_file("model.safetensors")
        assert_identical(exported, dict(weights(run / LAST)))
        return run

    return run

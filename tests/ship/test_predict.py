import csv
import io
import json
import os
import random
import signal
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

from vision_recipes.cli import main

from support import ROOT, environment, load_script, refusal, words
from support.shipping import (
    CLASSES,
    EXPORT,
    Preprocessing,
    ship,
    small_model,
    torchvision_logits,
    write_noise,
)
from support.tiny_model import tiny_model

# A train.py that prints as it is imported, as it loads, and as its model runs.
NOISY_TRAIN = """
import logging, sys
from support.shipping import ARGS, CLASSES, small_model
from torchvision.transforms import v2
print("by an import")
logging.basicConfig(stream=sys.stdout)
def validation_transform(args):
    return v2.Resize((16, 16))
def to_probabilities(logits):
    return logits.softmax(1)
def load_classifier(checkpoint, device):
    print("by print")
    logging.warning("by a logger")
    model = small_model()
    model.register_forward_hook(lambda *_: print("by the model"))
    return model, ["\\u8702", *CLASSES[1:]], ARGS
"""


@pytest.fixture
def photos():
    return [write_noise(f"photos/{n}.png", 20 + 3 * n, 35 - 2 * n, seed=n) for n in range(7)]


def label(*flags, checkpoint="checkpoint", **loaded):
    ship("predict", checkpoint, "--device cpu", *flags, **loaded)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def csv_rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def start_noisy_script(*flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    main(["copy", "imagenet_elastic", "project"])
    Path("project/train.py").write_text(NOISY_TRAIN)
    command = [sys.executable, *words("project/predict.py checkpoint --device cpu", *flags)]
    places = os.pathsep.join(map(str, [ROOT / "tests", ROOT]))
    env = environment(PYTHONPATH=places, PYTHONIOENCODING="ascii")
    return subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env)


@pytest.mark.parametrize("flags", ["", "--batch-size 1", "--batch-size 3 --workers 2"])
def test_json_lines_hold_what_torchvision_s_transform_gives(flags, photos, capsys):
    label("photos", flags)
    lines = json_lines(capsys.readouterr().out)
    expected = torchvision_logits(small_model(), photos).softmax(1).sort(descending=True)
    assert [list(line) for line in lines] == [["path", "classes", "probabilities"]] * 7
    assert [line["path"] for line in lines] == list(map(str, photos))
    assert [list(map(CLASSES.index, line["classes"])) for line in lines] == expected[1].tolist()
    torch.testing.assert_close(torch.tensor([line["probabilities"] for line in lines]), expected[0])


def test_csv_has_one_header_and_the_json_lines_answers(photos, capsys):
    label("photos --top 2")
    lines = json_lines(capsys.readouterr().out)
    label("photos --top 2 --format csv --batch-size 2")
    header, *rows = csv_rows(capsys.readouterr().out)
    assert header == ["path", "prediction", "confidence", "prediction_2", "confidence_2"]
    for row, line in zip(rows, lines, strict=True):
        assert (row[0], row[1::2]) == (line["path"], line["classes"])
        assert list(map(float, row[2::2])) == pytest.approx(line["probabilities"], abs=2e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close_to_the_default_and_not_equal(precision, photos, capsys):
    label("photos")
    label("photos --precision", precision)
    lines = json_lines(capsys.readouterr().out)
    full, half = torch.tensor([line["probabilities"] for line in lines]).split(7)
    assert 1e-6 < (full - half).abs().max() < 0.02
    torch.testing.assert_close(half.sum(1), torch.ones(7))  # the softmax is in float32


def test_spare_outputs_are_dropped(photos, capsys):
    label(photos[0], model=small_model(5))
    (line,) = json_lines(capsys.readouterr().out)
    expected = torchvision_logits(small_model(5), photos[:1])[0, :3].softmax(0)
    answers = dict(zip(line["classes"], line["probabilities"]))
    assert answers == pytest.approx(dict(zip(CLASSES, expected.tolist())), abs=1e-5)


def test_nameless_outputs_are_numbered(photos, monkeypatch, capsys):
    """The original example's checkpoints name no classes, and always have 1,000 outputs."""
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)
    model = tiny_model("resnet18", 1000)
    content = {"arch": "resnet18", "state_dict": model.state_dict(), "epoch": 0, "best_acc1": 0}
    torch.save(content, "original.pth.tar")
    load_script("imagenet_elastic/predict.py").main(words("original.pth.tar", photos[0]))
    (line,) = json_lines(capsys.readouterr().out)
    expected = torchvision_logits(model, photos[:1], Preprocessing(224, 256))[0].topk(5)
    assert line["classes"] == [str(output) for output in expected.indices.tolist()]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_any_name_comes_back_and_is_no_formula(capsys):
    draws = random.Random(0)
    letters = [*"=+@\"', \t\r\n;\\aé蜂", os.fsdecode(b"\xe9")]
    names = [f"{''.join(draws.choices(letters, k=4))}{number}.png" for number in range(40)]
    paths = [write_noise(name) for name in names]
    label(*paths)
    assert [line["path"] for line in json_lines(capsys.readouterr().out)] == names

    label(*paths, "--format csv", classes=["=1+1", "@a", "-b"])
    rows = csv_rows(capsys.readouterr().out)[1:]
    for row, name in zip(rows, names, strict=True):
        text = name.replace("\udce9", "\\udce9")
        assert row[0] in (text, f"'{text}") and not row[0].lstrip().startswith(tuple("=+@"))
        assert sorted(row[1::2]) == ["'-b", "'=1+1", "'@a"]


def test_a_class_that_is_a_number_stays_one(photos, capsys):
    label(photos[0], "--format csv", classes=["-1", "0", "1"])
    assert sorted(csv_rows(capsys.readouterr().out)[1][1::2]) == ["-1", "0", "1"]


def test_files_that_are_left_out_are_counted_aloud(photos, capsys):
    flag = "--skip-bad-images"
    label("photos")
    whole = json_lines(capsys.readouterr().out)
    for number in (0, 1, 4):  # all of the first batch, and half of the third
        photos[number].write_text("no image")
    Path("photos/a.mov").write_text("a film")
    message = refusal(capsys, label, *photos)
    assert "0.png" in message and "--skip-bad-images" in message

    label("photos --batch-size 2", flag)
    printed = capsys.readouterr()
    for line, number in zip(json_lines(printed.out), (2, 3, 5, 6), strict=True):
        assert line["path"] == whole[number]["path"]
        assert line["probabilities"] == pytest.approx(whole[number]["probabilities"], abs=1e-5)
    assert all(told in printed.err for told in ("4.png", "labelled 4 of 7 images", "1 .mov"))
    assert "no image could be read" in refusal(capsys, label, photos[0], flag)


class FailsOnRealImages(nn.Module):
    def forward(self, images):
        return images[:, :, 0, 0].abs() * 1e38 * 1e38


def test_answers_that_mean_nothing_are_refused(photos, capsys):
    diverged = small_model()
    diverged[0].weight.data[0] = torch.nan
    assert "diverged" in refusal(capsys, label, "photos", model=diverged)
    assert "not finite" in refusal(capsys, label, "photos", model=FailsOnRealImages())
    overflowing = small_model()
    overflowing[0].weight.data *= 1e6
    message = refusal(capsys, label, "photos --precision fp16", model=overflowing)
    assert "--precision fp32" in message
    assert "no image at absent" in refusal(capsys, label, "absent")


@pytest.mark.parametrize(("outputs", "classes"), [(1, ["0"]), (3, ["bee"])])
def test_a_lone_class_is_never_given_a_probability_of_1(outputs, classes, photos, capsys):
    assert "one class" in refusal(
        capsys, label, "photos", model=small_model(outputs), classes=classes
    )


@pytest.mark.parametrize("suffix", [".onnx", ".safetensors"])
def test_an_export_is_named_as_what_it_is(suffix, photos, capsys):
    message = refusal(capsys, label, "photos", checkpoint=EXPORT / f"model{suffix}")
    assert "export" in message and "give the run's checkpoint" in message


def test_12_bit_levels_are_not_labelled_as_black(capsys):
    for number in range(3):
        levels = np.random.default_rng(number).integers(4096, size=(20, 20), dtype=np.uint16)
        Image.fromarray(levels).save(f"{number}.png")
    assert "--bit-depth 12" in refusal(capsys, label, "0.png 1.png 2.png")


def test_ctrl_c_does_not_advise_a_resume(photos, capsys):
    model = small_model()
    model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        label("photos", model=model)
    assert "resume" not in capsys.readouterr().err


@pytest.mark.slow
def test_only_predictions_reach_standard_output_and_a_terminal_gets_a_bar(photos):
    fcntl, termios = map(pytest.importorskip, ["fcntl", "termios"])
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    script = start_noisy_script("photos --format csv --batch-size 3 --workers 1", stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:  # Linux's end of file
        while part := file.read(4096):
            shown += part
    printed = script.communicate(timeout=300)[0].decode("utf-8")
    assert script.returncode == 0, shown
    assert [row[0] for row in csv_rows(printed)] == ["path", *map(str, photos)]
    assert printed.count("蜂") == 7 and "by " not in printed
    for way in ("an import", "print", "a logger", "the model"):
        assert f"by {way}".encode() in shown
    assert b"0/3" in shown


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly_and_early(photos):
    reader, writer = os.pipe()
    os.close(reader)
    script = start_noisy_script("photos --batch-size 1 --workers 1", stdout=writer)
    os.close(writer)
    told = script.communicate(timeout=300)[1].decode()
    assert script.returncode == 0 and "error" not in told.lower(), told
    assert told.count("by the model") == 1  # for the first batch

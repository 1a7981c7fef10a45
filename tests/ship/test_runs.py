"""`evaluate`, `predict` and `export` on any run, and `vision_recipes` from a program."""

import csv
import gzip
import io
import json
import os
import pickle
import random
import shutil
import struct
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import vision_recipes
from vision_recipes import examples
from vision_recipes.cli import main
from vision_recipes.data.sample import write_cifar_layout
from vision_recipes.ship.runs import find_checkpoint

from support import ROOT, STORED, refusal, result, run_python, words
from support.dino import tiny_vit
from support.shipping import CLASSES, EXPORT, ship, stored_model, torchvision_logits, write_noise
from support.tiny_model import tiny_model

ONNX = EXPORT / "model.onnx"
PREDICTING = ["imagenet_elastic", "lightning_resnet", "dino_linear"]


def stored_run(version, example):
    """A released run, under another name than it had."""
    run = shutil.copytree(STORED / version / example, Path("moved"))
    for packed in run.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return run


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("example", examples.EXAMPLES)
def test_a_released_run_evaluates_and_predicts(
    example, version, cifar, folder, databases, monkeypatch
):
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)  # imagenet_elastic's network
    torch.save(tiny_vit(), "vit.pth")  # dino_linear's
    run = stored_run(version, example)
    data = {"cifar_resnet": cifar, "caffe2_port": Path(databases[-1])}.get(example, folder)
    moved = {"pretrained_weights": "vit.pth"} if example == "dino_linear" else {}
    flags = "--cache_dir cache --pretrained_weights vit.pth" if moved else ""
    main(words("evaluate", run, data, flags, "--device cpu --precision fp32 --output again"))
    assert result(Path("again"))["val_loss"] == pytest.approx(result(run)["val_loss"], rel=0.01)
    assert find_checkpoint(Path("again")).samefile(find_checkpoint(run))

    if data != folder:
        (prediction,) = vision_recipes.load(run, "cpu").predict(folder / "val/ant/extra.jpg")
        assert set(prediction.classes) >= set(result(run).get("per_class_top1", ()))
        assert sum(prediction.probabilities) == pytest.approx(1, abs=1e-4)
        return
    paths = sorted(folder.glob("val/*/*"))
    predictions = vision_recipes.load(run, "cpu", **moved).predict(paths)
    losses = [
        -np.log(prediction.probabilities[prediction.classes.index(path.parent.name)])
        for path, prediction in zip(paths, predictions)
    ]
    assert np.mean(losses) == pytest.approx(result(run)["val_loss"], rel=0.01)


def test_a_folder_stands_for_its_latest_checkpoint():
    Path("run").mkdir()
    for name, step in (("net_9.pt", 90), ("net_10.pt", 100), ("net_10_step105.pt", 105)):
        torch.save({"step": step}, f"run/{name}")
    assert find_checkpoint(Path("run")) == Path("run/net_10_step105.pt")
    for name in ("model_best.pth.tar", "checkpoint.pth.tar.previous", "checkpoint.pth.tar"):
        torch.save({"step": 1}, f"run/{name}")
    assert find_checkpoint(Path("run")) == Path("run/checkpoint.pth.tar")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict absent x.png", "no run folder, checkpoint or model at absent"),
        ("predict . x.png", "contains no checkpoint"),
        ("predict orphan x.png", "no longer at gone.pth"),
        ("predict cut.pth x.png", "incomplete, damaged"),
        ("export weights.pth x.onnx", "not written by any of the examples"),
        ("export moved x.onnx", "cifar_resnet, which cannot export"),
        ("export model.onnx again.onnx", "is an export"),
        ("predict model.onnx x.png --code moved", "leave out --code"),
        ("predict moved x.png --code absent", "name the copy of cifar_resnet"),
        ("predict model.safetensors x.png", "only weights"),
        ("predict absent.onnx x.png", "model at absent.onnx"),
        ("predict cut.onnx cut.pth", "cannot load cut.onnx"),
        ("predict alone.onnx cut.pth", "alone.json is missing"),
        ("predict model.onnx x.png", "no image at x.png"),
        ("predict model.onnx cut.pth", "--skip-bad-images"),
        ("predict model.onnx cut.pth --top 0", "--top"),
    ],
)
def test_what_a_command_cannot_take_is_named(command, cause, capsys):
    checkpoint = stored_run("v2", "cifar_resnet") / "checkpoint-instance-0.pt"
    shutil.copytree(ONNX.parent, ".", dirs_exist_ok=True)
    shutil.copy(ONNX, "alone.onnx")
    Path("cut.onnx").write_bytes(ONNX.read_bytes()[:900])
    Path("cut.pth").write_bytes(checkpoint.read_bytes()[:900])
    torch.save({"weight": torch.ones(1)}, "weights.pth")
    Path("orphan").mkdir()
    Path("orphan/result.json").write_text('{"checkpoint": "gone.pth", "flags": {}}')
    assert cause in refusal(capsys, main, command.split())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "newer release"),
        ({"classes": ["ant", "bee"]}, "another model"),
        ({"image_size": 17}, "another model"),
        ({"classes": None}, "damaged"),
        ({"classes": [0, 1, 2]}, '"classes" must be a list of names'),
        ({"resize": "34"}, '"resize" must be'),
        ({"resize": 10**9}, '"resize" must be'),
        ({"image_size": 16.0}, '"image_size" must be'),
        ({"interpolation": ["bicubic"]}, '"interpolation" must be'),
        ({"format_version": "1"}, '"format_version" must be'),
    ],
)
def test_a_json_file_that_is_not_the_model_s_is_refused(change, cause):
    shutil.copy(ONNX, ".")
    description = json.loads(ONNX.with_suffix(".json").read_text())
    Path("model.json").write_text(json.dumps(description | change))
    with pytest.raises(ValueError, match=cause):
        vision_recipes.load("model.onnx")


def test_paths_and_pil_images_get_torchvision_s_answers():
    paths = [write_noise(f"{n}.jpg", 20 + n, 31, seed=n, orientation=n) for n in range(1, 9)]
    expected = torchvision_logits(stored_model(), paths).softmax(1).sort(descending=True)
    model = vision_recipes.load(ONNX)
    for images in (paths, map(str, paths), map(Image.open, paths)):
        predictions = model.predict(images, batch_size=3)
        assert [list(map(CLASSES.index, p.classes)) for p in predictions] == expected[1].tolist()
        np.testing.assert_allclose([p.probabilities for p in predictions], expected[0], atol=1e-5)
    assert json.loads(json.dumps(vars(predictions[0]))) == vars(predictions[0])  # plain lists

    assert [len(each.classes) for each in model.predict("1.jpg", top=2)] == [2]
    assert model.predict([]) == []


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_arrays_bytes_and_open_files_get_the_file_s_answer(mode):
    path, model = write_noise("photo.png", mode=mode), vision_recipes.load(ONNX)
    expected, array = model.predict(path), np.asarray(Image.open(path))
    content = path.read_bytes()
    with path.open("rb") as file:
        for image in (array, np.atleast_3d(array), content, bytearray(content), file):
            assert model.predict(image) == expected
    assert model.predict([array, content, io.BytesIO(content)], batch_size=1) == 3 * expected
    assert model.predict(np.stack([np.atleast_3d(array)] * 2), batch_size=1) == 2 * expected
    assert model.predict(np.array([str(path)])) == expected


def test_a_missing_file_is_an_os_error_and_any_other_mistake_a_value_error():
    model, content = vision_recipes.load(ONNX), write_noise("photo.png").read_bytes()
    for call in (model.predict, vision_recipes.load):
        with pytest.raises(FileNotFoundError, match=r"absent\.png"):
            call("absent.png")
    Path("cut.png").write_bytes(content[:300])
    mistakes = [
        ("cut.png", "cannot read cut.png"),
        (content[:300], "cannot read the image's bytes"),
        (b"no image", "not an image"),
        (Image.open("cut.png"), "cannot read the PIL image"),
        (Image.new("RGB", (20_000, 1)), "1000 to 1"),
        (np.zeros((0, 0, 3), np.uint8), "empty"),
        (np.zeros((16, 16, 3)), "float64"),
        (np.zeros((3, 16, 16), np.uint8), r"shape \(3, 16, 16\)"),
        (io.StringIO("text"), "binary mode"),
        (None, "not NoneType"),
    ]
    for image, cause in mistakes:
        with pytest.raises(ValueError, match=cause):
            model.predict(image)


def confidences(run):
    with (run / "predictions.csv").open(newline="") as file:
        return [float(row["confidence"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("dataset", ["cifar10", "mnist"])
def test_cifar_resnet_predicts_as_it_validated(dataset, capsys):
    noise = np.random.default_rng(0)
    labels = np.arange(24, dtype=np.uint8) % 10
    if dataset == "cifar10":
        pixels = noise.integers(256, size=(24, 32, 32, 3), dtype=np.uint8)
        write_cifar_layout(Path("data"), (pixels, labels), (pixels, labels), list("abcdefghij"))
    else:
        pixels = noise.integers(256, size=(24, 28, 28), dtype=np.uint8)
        Path("data").mkdir()
        for split in ("train", "t10k"):
            header = struct.pack(">4I", 2051, 24, 28, 28)
            Path(f"data/{split}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
            header = struct.pack(">2I", 2049, 24)
            Path(f"data/{split}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    flags = f"--dataset {dataset} --data-dir data --recipe quick --batch-size 6 --max-steps 2"
    vision_recipes.example("cifar_resnet").main(words(flags, "--device cpu --output run"))
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"{index:02}.png")
    capsys.readouterr()
    main(words("predict run", *sorted(Path().glob("*.png")), "--device cpu"))
    printed = capsys.readouterr()
    answers = [json.loads(line)["probabilities"][0] for line in printed.out.splitlines()]
    assert answers == pytest.approx(confidences(Path("run")), abs=1e-5)
    assert "unfinished" in printed.err


@pytest.mark.parametrize("channels", [3, 1])
def test_caffe2_port_predicts_as_it_validated(channels):
    paths = [write_noise(f"photos/{n % 2}/{n}.png", 20 + 90 * n, 300, seed=n) for n in range(6)]
    vision_recipes.example("caffe2_port/make_db").main(words("photos db --raw"))
    network = f"--num_layers 18 --resnext_width_per_group 1 --num_channels {channels}"
    job = "--image_size 32 --resize 40 --batch_size 6 --epochs 1 --lr 1e-9 --score-copies"
    flags = words("--train_data db --test_data db", network, job, "--device cpu --output run")
    vision_recipes.example("caffe2_port").main(flags)
    answers = [each.probabilities[0] for each in vision_recipes.load("run", "cpu").predict(paths)]
    assert len(set(answers)) == 6
    assert sorted(answers) == pytest.approx(sorted(confidences(Path("run"))), abs=1e-5)
    smaller = vision_recipes.load("run", "cpu", image_size=24)
    assert smaller.pixels(paths[0]).shape == (24, 24, channels)


def test_a_caller_s_image_is_not_turned(run_of):
    path = write_noise("sideways.jpg", 30, 20, orientation=6)
    for model in (vision_recipes.load(ONNX), vision_recipes.load(run_of("imagenet_elastic"))):
        image = Image.open(path)
        assert model.predict(image) == model.predict(image) == model.predict(path)
        assert (image.size, image.getexif()[0x0112]) == ((30, 20), 6)


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_an_export_is_predicted_as_predict_py_would(form, capsys):
    for number, name in enumerate(["=1.png", "a/b, c.png", "a/蜂.png", "z.png"]):
        write_noise(f"photos/{name}", seed=number)
    Path("photos/bad.png").write_text("no image")
    Path("photos/a.mov").write_text("a film")
    flags = f"photos --format {form} --top 2 --batch-size 2 --skip-bad-images --device cpu"
    ship("predict", "checkpoint", flags, model=stored_model())
    theirs = capsys.readouterr()
    main(words("predict", ONNX, flags))
    ours = capsys.readouterr()
    assert ours.err == theirs.err

    def cells(text):
        if form == "csv":
            rows = csv.reader(io.StringIO(text, newline=""))
            return [float(cell) if cell[:2] == "0." else cell for row in rows for cell in row]
        lines = map(json.loads, text.splitlines())
        return [cell for x in lines for cell in (*x, x["path"], *x["classes"], *x["probabilities"])]

    assert len(cells(ours.out)) > 20
    assert cells(ours.out) == pytest.approx(cells(theirs.out), abs=1e-5)


def test_an_export_needs_no_torch_and_sends_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    write_noise("photo.png")
    write_noise("data/val/ant/photo.png")
    Path("program.py").write_text(
        "import os, sys, vision_recipes\n"
        "from vision_recipes.cli import main\n"
        "print(vision_recipes.load(sys.argv[1]).predict(['photo.png'])[0].classes[0])\n"
        "main(['predict', sys.argv[1], 'photo.png'])\n"
        "main(['evaluate', sys.argv[1], 'data'])\n"
        "assert 'torch' not in sys.modules and os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
    )
    home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    first, line, *_ = run_python("program.py", ONNX, env=home).stdout.splitlines()
    assert json.loads(line)["classes"][0] == first and not Path("home").exists()


def random_state():
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()


def test_three_examples_models_live_beside_a_program_s_own_modules(
    run_of, folder, monkeypatch, capsys
):
    names = ["flags", "model", "data", "checkpoint", "train", "predict", "images", "common"]
    runs = [run_of(example) for example in PREDICTING]
    own = {name: ModuleType(name) for name in names}
    for name in names:
        monkeypatch.setitem(sys.modules, name, own[name])
    for name in list(sys.modules):
        if name.startswith("vision_recipes.examples."):
            monkeypatch.delitem(sys.modules, name)  # so that it is imported beside those
    path, generators = sys.path.copy(), random_state()
    capsys.readouterr()

    models = [vision_recipes.load(run, "cpu") for run in runs]
    for run, model in zip(runs, models):
        with (run / "predictions.csv").open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        answers = [each.probabilities[0] for each in model.predict(row["path"] for row in rows)]
        assert answers == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)
    assert {name: sys.modules[name] for name in names} == own
    assert sys.path == path and random_state() == generators
    assert capsys.readouterr().out == ""

    for run in runs:
        flags = words("--data", folder, "--evaluate", find_checkpoint(run), "--device cpu")
        assert vision_recipes.example(run.name).main(flags)["example"] == run.name


def test_load_takes_the_flags_of_predict_py(run_of, capsys):
    run, photo = run_of("imagenet_elastic"), write_noise("photo.png", 90, 60)
    flags = {"image_size": 48, "whole_image": True, "mean": (0.1, 0.2, 0.3), "std": None}
    (ours,) = vision_recipes.load(run, "cpu", **flags).predict(photo, top=5)
    capsys.readouterr()
    explicit = "--image-size 48 --whole-image --mean 0.1 0.2 0.3 --device cpu"
    main(words("predict", run, photo, explicit))
    assert ours.probabilities == pytest.approx(json.loads(capsys.readouterr().out)["probabilities"])
    assert [ours] != vision_recipes.load(run, "cpu").predict(photo, top=5)


def test_load_takes_a_probe_s_moved_backbone(run_of):
    probe = run_of("dino_linear")
    moved = Path(shutil.copy(probe.parent / "vit.pth", "moved.pth"))
    assert len(vision_recipes.load(probe, "cpu", pretrained_weights=moved).classes) == 6


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"lr": 0.1}, "takes no lr"),
        ({"device": "tpu"}, "--device"),
        ({"image_size": 0}, "1 or more"),
        ({"image_size": "large"}, "--image-size"),
        ({"resize": 8}, "resize"),
        ({"interpolation": "sharp"}, "invalid choice"),
        ({"mean": 0.5}, "--mean"),
        ({"std": [0, 1, 1]}, "above 0"),
    ],
)
@pytest.mark.parametrize("example", PREDICTING)
def test_a_mistake_in_python_raises_and_ends_no_program(example, given, cause, run_of):
    with pytest.raises(ValueError, match=cause):
        vision_recipes.load(run_of(example), **given)


def test_load_notices_a_changed_byte(run_of):
    content = bytearray(find_checkpoint(run_of("imagenet_elastic")).read_bytes())
    content[len(content) // 2] ^= 1
    Path("changed.pth").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        vision_recipes.load("changed.pth")


def test_an_unknown_example_is_named():
    with pytest.raises(ValueError, match="no example resnet"):
        vision_recipes.example("resnet")


def test_a_new_process_can_unpickle_an_example_s_objects():
    """As a spawned loader worker must."""
    main(["copy", "dino_linear", "my project.v2"])
    copied = examples.import_script("dino_linear/images", Path("my project.v2"))
    own = vision_recipes.example("imagenet_elastic/images")
    file = [images.File("ant/1.jpg", "ant") for images in (own, copied)]
    Path("object.pickle").write_bytes(pickle.dumps(file))
    Path("program.py").write_text("import pickle; print(pickle.load(open('object.pickle', 'rb')))")
    assert run_python("program.py").stdout.strip() == str(file)


def test_on_windows_the_command_waits_for_the_script():
    """Its os.execv would return to the prompt at once. Only the platform's name is mocked."""
    Path("script.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    Path("program.py").write_text(
        "import os, sys\n"
        "from vision_recipes import examples\n"
        "examples.find_script, os.execv, sys.platform = str, None, 'win32'\n"
        "examples.run('script.py', ['a b'])\n"
    )
    done = run_python("program.py", status=7, env={"PYTHONPATH": os.fspath(ROOT)})
    assert done.stdout == "['a b']\n"


def test_a_model_loaded_in_inference_mode_gives_the_same_heat_map(run_of):
    run, photo = run_of("lightning_resnet"), write_noise("photo.png")
    expected = vision_recipes.load(run, "cpu").heat_map(photo)
    with torch.inference_mode():
        np.testing.assert_allclose(vision_recipes.load(run, "cpu").heat_map(photo), expected)

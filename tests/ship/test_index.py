"""`index`, and what a run says with one: in Python, in `predict`, and after export and quantize."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

import vision_recipes
from vision_recipes.cli import main
from vision_recipes.ship import indexing
from vision_recipes.ship.index import read_index

from support import STORED, refusal, words
from support.shipping import write_noise

EXAMPLES = ["imagenet_elastic", "lightning_resnet", "dino_linear"]


@pytest.fixture
def indexed(run_of):
    def indexed(example, *flags):
        run = shutil.copytree(run_of(example), Path(example))
        main(words("index", run, *flags, "--device cpu"))
        return run

    return indexed


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_nearest_images_are_scikit_learn_s_and_validation_is_kept(example, indexed, folder):
    model = vision_recipes.load(indexed(example), "cpu")
    train, val = sorted(folder.glob("train/*/*")), sorted(folder.glob("val/*/*"))
    similarities = cosine_similarity(model.embed(val), model.embed(train))
    for prediction, row in zip(model.predict(val), similarities):
        assert prediction.familiar is True  # 95% of 13 images are all of them
        found = [each.similarity for each in prediction.nearest]
        assert found == pytest.approx(sorted(row)[:-4:-1], abs=2e-3)
        for path, label, similarity in prediction.nearest:
            assert row[train.index(Path(path))] == pytest.approx(similarity, abs=2e-3)
            assert label == Path(path).parent.name


def test_a_probe_s_features_are_its_backbone_s_at_length_1(run_of, place, folder):
    paths, model = sorted(folder.glob("val/*/*")), vision_recipes.load(run_of("dino_linear"), "cpu")
    backbone = {"pretrained_weights": str(place / "vit.pth"), "image_size": 24, "n_last_blocks": 1}
    machine = {"cache_dir": Path("cache"), "device": "cpu", "precision": "fp32"}
    features, _ = vision_recipes.example("dino_linear").cached_features(
        paths, data_path=folder, **backbone, **machine
    )
    np.testing.assert_allclose(model.embed(paths, 5), F.normalize(features), atol=1e-4)
    assert model.predict(paths[0])[0].familiar is None  # it has no index


@pytest.mark.parametrize("count", [1, 19, 20, 39, 40, 341, 1000])
def test_the_threshold_keeps_the_fewest_that_make_95_percent(count):
    similarities = np.random.default_rng(count).random(count)
    kept = np.sum(similarities >= indexing.choose_threshold(similarities))
    assert (kept - 1) / count < 0.95 <= kept / count


def test_at_the_limit_every_class_is_indexed(indexed, monkeypatch):
    monkeypatch.setattr(indexing, "MAX_IMAGES", 7)
    labels = read_index(indexed("dino_linear") / "checkpoint.pth").labels
    assert (len(labels), len(set(labels))) == (7, 6)


def test_predict_the_export_and_its_int8_twin_tell_the_same_strays(indexed, folder, capsys):
    run = indexed("lightning_resnet")
    shutil.copytree(folder / "val/ant", "photos")
    for number, colour in enumerate(["white", "black", "magenta", "cyan"]):
        write_noise(f"photos/noise{number}.png", seed=number)
        Image.new("RGB", (20, 20), colour).save(f"photos/{colour}.png")

    def predict(model, *flags):
        capsys.readouterr()
        main(words("predict", model, "photos --device cpu", *flags))
        return capsys.readouterr().out

    lines = [json.loads(line) for line in predict(run).splitlines()]
    verdicts = [line["familiar"] for line in lines]
    assert set(verdicts) == {True, False}
    rows = list(csv.DictReader(io.StringIO(predict(run, "--format csv"), newline="")))
    for row, line in zip(rows, lines, strict=True):
        nearest = line["nearest"][0]
        assert json.loads(row["familiar"]) == line["familiar"]
        assert (row["nearest"], row["nearest_label"]) == (nearest["path"], nearest["label"])
    assert "familiar" not in predict(run, "--image-size 24")

    main(words("export", run, "model.onnx"))
    main(words("quantize model.onnx", folder, "int8.onnx --max-drop 20"))
    for export in ("model.onnx", "int8.onnx"):
        lines = [json.loads(line) for line in predict(export).splitlines()]
        assert [line["familiar"] for line in lines] == verdicts and "nearest" not in lines[0]
        content = Path(export).read_bytes()
        assert folder.name.encode() + b"/" not in content and b".jpg" not in content


def test_an_index_of_other_weights_is_refused_until_it_is_made_again(indexed, flags_of, capsys):
    run, photo = indexed("dino_linear"), write_noise("photo.png")
    flags = words(*flags_of("dino_linear"), "--resume --epochs 2 --output", run)
    vision_recipes.example("dino_linear").main(flags)
    for command in (f"predict {run} {photo}", f"export {run} model.onnx"):
        assert "built from other weights" in refusal(capsys, main, command.split())
    assert not Path("model.onnx").exists()
    main(words("index", run, "--device cpu"))
    assert vision_recipes.load(run, "cpu").predict(photo)[0].nearest

    file = run / "checkpoint.index.npz"
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(ValueError, match="damaged"):
        vision_recipes.load(run)


def test_only_the_run_s_own_images_are_indexed(indexed, folder, capsys):
    moved = shutil.copytree(folder, Path("moved"))
    write_noise(moved / "train/ant/new.png")
    run = indexed("dino_linear", moved)
    expected = [moved.absolute() / path.relative_to(folder) for path in folder.glob("train/*/*")]
    assert {*map(Path, read_index(run / "checkpoint.pth").paths)} == {*expected}
    for number in range(6):
        write_noise(f"other/{('ant', 'bee')[number % 2]}/{number}.png", seed=number)
    assert "not trained on other" in refusal(capsys, main, words("index", run, "other"))
    assert "no image folder" in refusal(capsys, main, words("index", STORED / "v4/cifar_resnet"))


def test_version_1_opens():
    checkpoint = Path(shutil.copy(STORED / "v4/dino_linear/checkpoint.pth", "."))
    shutil.copy(STORED / "v1/index/checkpoint.index.npz", ".")
    index = read_index(checkpoint)
    nearest = index.nearest(np.array([[0.0, 2.0, 0.0]]))[0]
    assert [each.label for each in nearest] == ["bee", "cat", "ant"] and index.threshold == 0.5
    assert [each.similarity for each in nearest] == pytest.approx([1, 0.5**0.5, 0])

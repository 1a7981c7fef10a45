"""The edits of EDITS.md that change the loop, or bring in another library."""

import random
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.metrics import recall_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import TensorDataset

from support import metrics, needs_hub, refusal, result, untimed_metrics, words
from support.edits import edited_copy
from support.elastic import (
    CPU,
    EDITS,
    LAST,
    assert_predicts_as_it_validated,
    predictions,
    saved,
    script,
)


def scoring(*scores):
    """A diff that gives the epochs these scores, so that a test does not depend on the learning."""
    return f"""--- train.py
-            score = float(epoch_score(scorecard, args))
+            score = {scores}[epoch - 1]
"""


def test_a_metric_for_each_epoch(tiny, holds_everywhere):
    run = holds_everywhere("A metric for each epoch", "--tensorboard --epochs 12 -b 12")
    labels, answers = zip(*((row["label"], row["prediction"]) for row in predictions(run)))
    rows = [row["worst_class_top1"] for row in metrics(run)]
    worst = 100 * recall_score(labels, answers, average=None).min()
    assert rows[-1] == result(run)["worst_class_top1"] == pytest.approx(worst)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("worst_class_top1")
    assert [event.value for event in events] == pytest.approx(rows)


def test_numpy_s_numbers_leave_the_checkpoint_loadable(tiny, train_resume_and_evaluate):
    diff = """--- train.py
+import numpy as np
 import torch
@@
     scorecard = Scorecard(data.classes, rows)
+    scorecard.metrics["top1"] = np.float64(scorecard.metrics["top1"])
+    scorecard.metrics["balanced_top1"] = np.float32(0.5)
"""
    with edited_copy("imagenet_elastic", diff) as load:
        assert metrics(train_resume_and_evaluate(main=load()))[0]["balanced_top1"] == 0.5


def test_a_label_that_is_no_index_is_not_rounded(tiny, train, monkeypatch, capsys):
    data = TensorDataset(torch.randn(6, 3, 8, 8), torch.tensor([0, 1, 0, 1, 0, 1.5]))
    monkeypatch.setattr(script, "create_datasets", lambda _: (data, data, "ab"))
    assert "the label 1.5" in refusal(capsys, train, "run")


def test_early_stopping(tiny, train, train_resume_and_evaluate, folder, capsys):
    scores = scoring(1, 3, 2, 3, 2, 4, 1, 1, 1, 1)
    with edited_copy("imagenet_elastic", EDITS["Early stopping"], scores) as load:
        main, flags = load(), "--epochs 10 --patience 2"
        run = train_resume_and_evaluate(flags, main=main, stop=17)
        assert_predicts_as_it_validated(run, folder, capsys, load("predict.py"))
        assert len(metrics(run)) == 4 and saved(run)["best_epoch"] == 2
        assert result(run)["step"] == result(run)["total_steps"] == 20  # so it counts as finished

        before = (run / "result.json").read_bytes()
        assert (train(run, flags, main=main) / "result.json").read_bytes() == before
        assert len(metrics(train(run, "--epochs 10 --patience 4", main=main))) == 10


def test_a_plateau(tiny, train_resume_and_evaluate, folder, capsys):
    scores = (1, 3, 2, 3, 2, 4, 1, 1, 1, 1)
    edit = EDITS["Lower the learning rate on a plateau"]
    with edited_copy("imagenet_elastic", edit, scoring(*scores)) as load:
        run = train_resume_and_evaluate("--epochs 10 --plateau-patience 1", main=load(), stop=22)
        assert_predicts_as_it_validated(run, folder, capsys, load("predict.py"))

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler, expected = ReduceLROnPlateau(optimizer, "max", patience=1, threshold=0), []
    for score in scores:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(score)
    assert len(set(expected)) == 3
    assert [row["lr"] for row in metrics(run)] == pytest.approx(expected)
    assert saved(run)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(expected[-1])
    assert untimed_metrics(Path("parts")) == untimed_metrics(run)


def test_albumentations(tiny, holds_everywhere, train):
    run = holds_everywhere("albumentations")
    assert metrics(run)[0]["train_loss"] != metrics(train("unedited"))[0]["train_loss"]


def test_albumentations_transforms_apply_independently():
    with edited_copy("imagenet_elastic", EDITS["albumentations"]):
        augment = runpy.run_path("project/augmentation.py")["with_albumentations"]
    random.seed(0)
    image = Image.linear_gradient("L").resize((32, 32)).convert("RGB")
    unchanged = sum(augment(image) == image for _ in range(200))
    assert unchanged == pytest.approx(200 / 2**3, abs=15)  # each of the three has an even chance


def transformers_loss(name, run):
    """Each validation image's loss, by transformers' own model and preprocessing."""
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    classes, rows = saved(run)["classes"], predictions(run)
    model = AutoModelForImageClassification.from_pretrained(
        name, num_labels=len(classes), ignore_mismatched_sizes=True
    )
    model.load_state_dict(saved(run)["state_dict"])
    images = [Image.open(row["path"]) for row in rows]
    pixels = AutoImageProcessor.from_pretrained(name, backend="pil")(images, return_tensors="pt")
    labels = torch.tensor([classes.index(row["label"]) for row in rows])
    return model(**pixels, labels=labels).loss.item()


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_a_classifier_of_transformers(family, train, train_resume_and_evaluate, folder, capsys):
    import transformers

    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    else:
        layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.ViTConfig(hidden_size=16, image_size=32, **layers)
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained("pretrained")
    processor.save_pretrained("pretrained")

    with edited_copy("imagenet_elastic", EDITS["A model from the transformers library"]) as load:
        run = train_resume_and_evaluate("--weights pretrained", main=load())
        assert result(run)["val_loss"] == pytest.approx(transformers_loss("pretrained", run), 1e-4)
        Path("pretrained").rename("gone")  # the checkpoint is enough from here on
        assert_predicts_as_it_validated(run, folder, capsys, load("predict.py"))
        load("export.py")(words(run, "model.onnx"))  # which compares it with PyTorch
        child = train("child", "--weights", run / LAST, "--lr 0", main=load())
    assert result(child)["val_loss"] == pytest.approx(result(run)["val_loss"])


def test_preprocessing_that_is_not_reproduced_stops_the_run(train, capsys):
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("pretrained")
    transformers.ViTImageProcessor(do_normalize=False).save_pretrained("pretrained")
    transformers.logging.disable_progress_bar()
    with edited_copy("imagenet_elastic", EDITS["A model from the transformers library"]) as load:
        message = refusal(capsys, train, "run", "--weights pretrained", main=load())
    assert "needs other preprocessing" in message


@pytest.mark.slow
def test_microsoft_s_resnet_50(folder):
    name = "microsoft/resnet-50"
    needs_hub(name)
    with edited_copy("imagenet_elastic", EDITS["A model from the transformers library"]) as load:
        ours = load()(words(folder, CPU, "-b 2 --max-steps 1 --output run --weights", name))
    assert ours["flags"]["image_size"] == 224 and ours["flags"]["freeze_bn"]
    # transformers rounds the centre crop's position down, and torchvision to the nearest pixel.
    assert ours["val_loss"] == pytest.approx(transformers_loss(name, Path("run")), rel=2e-3)

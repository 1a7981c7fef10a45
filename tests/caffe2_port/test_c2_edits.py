"""The edits of EDITS.md as printed, and others that users make."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix

from support import assert_identical, metrics, refusal, result, weights, words
from support.caffe2 import (
    RECORDED,
    Datum,
    config,
    data,
    network,
    records_of,
    script,
    write_minidb,
)
from support.edits import documented_edits, edited_copy

EDITS = documented_edits("caffe2_port")
LAST = "resnext_model_2.pt"


def train_resume_and_evaluate(main, small, own=""):
    """Check that a resume is exact and --evaluate repeats the score, without repeating any flag."""
    whole = main([*small, *words(own, "--num_epochs 1 --output whole")])
    main([*small, *words(own, "--num_epochs 1 --output parts --max-steps 3")])
    resumed = main([*small[:4], *words("--use_cpu --output parts --resume")])
    assert_identical(weights(resumed["checkpoint"]), weights(whole["checkpoint"]))
    scored = main([*small[2:4], *words("--use_cpu --dtype float --evaluate"), whole["checkpoint"]])
    assert scored["val_loss"] == whole["val_loss"]
    return Path(whole["checkpoint"])


def test_every_edit_has_a_test():
    assert [f"test_{title.lower().replace(' ', '_')}" in globals() for title in EDITS] == [True] * 7


def test_own_flag(small, uninterrupted, capsys):
    with edited_copy("caffe2_port", EDITS["Own flag"]) as main:
        checkpoint = train_resume_and_evaluate(main(), small, "--stem_stride 1")
        contradicting = [*small, *words("--output parts --resume --stem-stride 2")]
        assert "--stem-stride 1, not 2" in refusal(capsys, main(), contradicting)
        older = main()([*small, *words("--evaluate", uninterrupted / LAST)])
        other_stride = [*small, *words("--stem-stride 2 --load_model_path", checkpoint)]
        assert "checkpoint's outputs" in refusal(capsys, main(), other_stride)
    assert older["val_loss"] == result(uninterrupted)["val_loss"]
    assert metrics(Path("whole"))[0]["train_loss"] != metrics(uninterrupted)[0]["train_loss"]
    assert "--stem-stride" in refusal(
        capsys, script.main, [*small, *words("--evaluate", checkpoint)]
    )


def test_own_model(small, uninterrupted, capsys):
    with edited_copy("caffe2_port", EDITS["Own model"]) as main:
        checkpoint = train_resume_and_evaluate(main(), small)  # it has dropout
        older = [*small, *words("--evaluate", uninterrupted / LAST)]
        assert "create_model" in refusal(capsys, main(), older)
    assert weights(checkpoint)["0.weight"].shape == (32, 3, 3, 3)


@pytest.mark.slow
def test_an_own_flag_reaches_the_export(small):
    with edited_copy("caffe2_port", EDITS["Own flag"]) as main:
        checkpoint = main()([*small, *words("--max-steps 1 --stem-stride 1")])["checkpoint"]
        main("export.py")([checkpoint, "model.onnx"])
    saved = torch.load(checkpoint, weights_only=True)
    model, images = network(**saved["network"]).eval(), torch.rand(1, 3, 32, 32)
    model.load_state_dict(saved["state_dict"])
    model[0][0].stride = (saved["settings"]["stem_stride"],) * 2
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(["logits"], {"data": images.numpy()})
    np.testing.assert_allclose(logits, model(images).detach(), atol=1e-4)


def test_own_augmentation(small, uninterrupted):
    with edited_copy("caffe2_port", EDITS["Own augmentation"]) as main:
        train_resume_and_evaluate(main(), small)
    assert metrics(Path("whole"))[0]["train_loss"] != metrics(uninterrupted)[0]["train_loss"]


def test_a_transform_that_draws_from_a_global_generator_resumes_exactly(small, monkeypatch):
    monkeypatch.setattr(script, "mirror", lambda image, _: np.roll(image, np.random.randint(9), 0))
    train_resume_and_evaluate(script.main, small, "--workers 1")


def test_own_data(small, uninterrupted):
    for name, path in (("train", small[1]), ("test", small[3])):
        datums = map(Datum.FromString, records_of(path))
        write_minidb(Path(name), [each.label.to_bytes(4, "little") + each.data for each in datums])
    flags = words("--db_type minidb --train_data train --test_data test --num_labels 6")
    with edited_copy("caffe2_port", EDITS["Own data"]) as main:
        final = main()([*small, *flags])
    assert_identical(weights(final["checkpoint"]), weights(uninterrupted / LAST))


def test_own_optimizer(small, capsys):
    mdl = words("--max-steps 33 --load_model_path", RECORDED / "resnext18_4x2d_5.mdl")
    with edited_copy("caffe2_port", EDITS["Own optimizer"]) as main:
        checkpoint = train_resume_and_evaluate(main(), small)
        main()([*small, *mdl])
    assert "AdamW starts afresh" in capsys.readouterr().out
    *_, head = torch.load(checkpoint, weights_only=True)["optimizer"]["state"].values()
    assert head["step"] == 6 and head["exp_avg"].any()
    assert metrics(Path("whole"))[0]["lr"] == pytest.approx(0.001)
    unedited = [*small, *words("--output parts --resume")]
    assert "the run's AdamW" in refusal(capsys, script.main, unedited)


def test_own_loss(small):
    with edited_copy("caffe2_port", EDITS["Own loss"]) as main:
        main()([*small, *words("--max-steps 1 --output run")])
    args = config(*small)
    images, labels = next(data.Data(*script.create_datasets(args), args).training_batches(range(1)))
    data.seed_everything(0)
    logits = network(num_layers=18, resnext_width_per_group=2, num_labels=6)(images)
    smooth, plain = (F.cross_entropy(logits, labels, label_smoothing=x).item() for x in (0.1, 0))
    assert metrics(Path("run"))[0]["train_loss"] == pytest.approx(smooth, rel=1e-3) != plain


def test_own_metric(small, uninterrupted):
    with edited_copy("caffe2_port", EDITS["Own metric"]) as main:
        final = main()([*small, *words("--output run --evaluate", uninterrupted / LAST)])
    with Path("run/predictions.csv").open() as file:
        answers = [(row["label"], row["prediction"]) for row in csv.DictReader(file)]
    assert final["confusion"] == confusion_matrix(*zip(*answers)).tolist()


def test_frozen_layers_stay_as_they_are(train, monkeypatch):
    def frozen_stem(args, num_classes, create=script.create_model):
        model = create(args, num_classes)
        model[0].requires_grad_(False).eval()
        return model

    monkeypatch.setattr(script, "create_model", frozen_stem)
    first = weights(train("run", "--max-steps 1") / "resnext_model_0.pt")
    second = weights(train("run", "--max-steps 7 --resume") / "resnext_model_1.pt")
    assert torch.equal(first["0.0.weight"], second["0.0.weight"])
    assert not second["0.1.running_mean"].any()
    assert not torch.equal(first["2.weight"], second["2.weight"])


def test_flags_of_any_kind_are_saved_and_inherited(small, capsys, monkeypatch):
    def with_more(*description, build=script.flags.build_parser):
        parser = build(*description)
        parser.add_argument("--tag", action="append")
        parser.add_argument("--owner_name", required=True)
        parser.add_argument("--extra", type=Path, nargs="+")
        return parser

    def noting(args, num_classes, create=script.create_model):
        seen.append((args.tag, args.owner_name, args.extra))
        return create(args, num_classes)

    seen = []
    monkeypatch.setattr(script.flags, "build_parser", with_more)
    monkeypatch.setattr(script, "create_model", noting)
    run = [*small, "--output", "run"]
    assert "--owner_name" in refusal(capsys, script.main, run)
    script.main([*run, *words("--max-steps 1 --tag a --tag b --owner-name me --extra x y")])
    script.main([*run, *words("--max-steps 2 --resume --tag a --tag b")])
    script.main([*small, *words("--evaluate run")])
    script.load_classifier(Path("run"))
    assert seen == [(["a", "b"], "me", [Path("x"), Path("y")])] * 4
    assert "--tag" in refusal(capsys, script.main, [*run, *words("--resume --tag a")])


@pytest.mark.parametrize("seam", ["validation_transform", "create_datasets"])
def test_other_preprocessing_does_not_score_a_checkpoint(seam, small, capsys, monkeypatch):
    def inverted(args, real=script.validation_transform):
        return [*real(args), lambda image, _: 255 - image]

    def inverted_records(args, real=script.create_datasets):
        train_set, val_set = real(args)
        return train_set, data.Records(val_set.database, inverted(args), args.seed)

    evaluate = [*small, *words("--evaluate run")]
    with monkeypatch.context() as patch:
        patch.setattr(script, seam, inverted_records if seam == "create_datasets" else inverted)
        trained = script.main([*small, *words("--max-steps 1 --output run")])
        assert script.main(evaluate)["val_loss"] == trained["val_loss"]
    assert "validation_transform" in refusal(capsys, script.main, evaluate)
    with pytest.raises(ValueError, match="validation_transform"):
        script.load_classifier(Path("run"))


def test_a_transform_that_gives_floats_is_refused(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "mirror", lambda image, _: image / 255)
    assert "float64; the last must return uint8" in refusal(capsys, train, "run")

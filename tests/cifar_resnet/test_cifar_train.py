import csv
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common.locking import folder_lock

from support import (
    STORED,
    assert_identical,
    load_script,
    metrics,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.cifar import narrow_recipes, records, write_cifar
from support.edits import edited_copy

script = load_script("cifar_resnet/train.py")
CHECKPOINT = "checkpoint-instance-0.pt"


@pytest.fixture(scope="module")
def train(cifar):
    def run(output, *flags):
        base = "--recipe quick --epochs 4 --batch-size 12 --device cpu --precision fp32 --data-dir"
        with narrow_recipes():
            script.main(words(base, cifar, *(["--output", output] if output else []), *flags))
        return Path(output)

    return run


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def test_a_run_learns_and_writes_its_files(unbroken):
    rows, final = metrics(unbroken), result(unbroken)
    assert [(row["epoch"], row["step"]) for row in rows] == [(1, 5), (2, 10), (3, 15), (4, 20)]
    assert final["top1"] == rows[-1]["top1"] > 50
    assert (final["val_count"], final["checkpoint"]) == (23, str(unbroken / CHECKPOINT))
    assert min(final["images_per_second"], rows[0]["images_per_second"]) > 0


def test_predictions_csv_has_each_test_image_with_its_label(unbroken):
    with (unbroken / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    classes = list(result(unbroken)["per_class_top1"])
    assert [row["path"] for row in rows] == [str(index) for index in range(23)]
    assert [classes.index(row["label"]) for row in rows] == records(23, 1)[:, 0].tolist()
    hits = sum(row["label"] == row["prediction"] for row in rows)
    assert result(unbroken)["top1"] == pytest.approx(100 * hits / 23)


def test_one_replica_runs_however_many_gpus_there_are(cifar, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    flags = "--recipe quick --batch-size 12 --max-steps 1 --device cpu --precision fp32 --data-dir"
    assert script.main(words(flags, cifar))["flags"]["num_replicas"] == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_in_a_validation_costs_only_that_epoch(stop, train, unbroken, monkeypatch, capsys):
    create_model, validations = script.create_model, []

    def stop_in_the_second(model, inputs):
        if not model.training and len(inputs[0]) == 23:
            validations.append(1)
            if len(validations) == 2:
                signal.raise_signal(stop)

    def hooked(*args):
        model = create_model(*args)
        model.register_forward_pre_hook(stop_in_the_second)
        return model

    monkeypatch.setattr(script, "create_model", hooked)
    with pytest.raises(SystemExit) as ended:
        train("run")
    assert ended.value.code == 128 + stop and len(metrics(Path("run"))) == 1
    run = train("run", "--resume")
    assert "resuming run at step 5" in capsys.readouterr().out
    assert untimed_metrics(run) == untimed_metrics(unbroken)
    assert_identical(weights(run / CHECKPOINT), weights(unbroken / CHECKPOINT))


def test_a_finished_run_stays_as_it_is_until_its_epochs_are_raised(train, unbroken):
    run = shutil.copytree(unbroken, Path("run"))
    before = {path: path.read_bytes() for path in run.glob("[!.]*")}
    train(run, "--resume")
    assert {path: path.read_bytes() for path in run.glob("[!.]*")} == before
    assert result(train(run, "--resume --epochs 5"))["step"] == 25
    assert metrics(run)[:4] == metrics(unbroken)


def test_a_resume_notices_one_other_pixel(train, capsys):
    batch = write_cifar(Path("data")) / "cifar-10-batches-bin" / "data_batch_3.bin"
    train("run", "--data-dir data --max-steps 1")
    content = batch.read_bytes()
    batch.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "has changed" in refusal(capsys, train, "run", "--data-dir data --resume")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_acts_on_the_gradients_true_size(precision, train, monkeypatch):
    def note_the_norm(optimizer, *_):
        trained = [weight for group in optimizer.param_groups for weight in group["params"]]
        norms.append(torch.cat([weight.grad.flatten() for weight in trained]).norm().item())

    norms = []
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))
    monkeypatch.setattr(script, "create_model", lambda *_: linear)
    with register_optimizer_step_pre_hook(note_the_norm):
        train("run", "--epochs 1 --clip-grad 0.01 --precision", precision)
    assert norms and norms == pytest.approx([0.01] * len(norms), rel=1e-3)


def test_plain_sgd_learns_too(train):
    assert result(train("run", "--optimizer sgd --epochs 8"))["top1"] > 50


def test_the_seed_decides_the_weights(train, unbroken):
    expected = weights(unbroken / CHECKPOINT)
    assert_identical(weights(train("same") / CHECKPOINT), expected)
    other = weights(train("other", "--seed 1") / CHECKPOINT)
    assert not torch.equal(other["head.weight"], expected["head.weight"])


def test_stopping_and_resuming_equals_the_unbroken_run(train, unbroken):
    train("", "--max-steps 3")
    for flags in ("--max-steps 10", "--max-steps 12", "", ""):  # the last finds nothing left to do
        train("", "--resume", flags)
    resumed = Path("runs/cifar_resnet/1")
    assert_identical(weights(resumed / CHECKPOINT), weights(unbroken / CHECKPOINT))
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)
    assert result(resumed)["val_loss"] == result(unbroken)["val_loss"]


@pytest.mark.parametrize("recipe", ["standard", "best", "original"])
def test_evaluating_needs_no_model_flags(recipe, train, cifar):
    trained = train("run", "--max-steps 1 --recipe", recipe)
    flags = ["--device cpu --precision fp32 --output again --data", cifar]
    script.main(words(*flags, "--evaluate", trained / CHECKPOINT))
    for key in ("val_loss", "top1", "val_count", "top1_tta"):
        assert result(Path("again")).get(key) == result(trained).get(key)
    assert ("top1_tta" in result(trained)) == (recipe == "best")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(precision, train):
    flags = "--max-steps 1 --batch-size 2 --precision"
    full, half = (metrics(train(name, flags, name))[0] for name in ("fp32", precision))
    assert half["train_loss"] != full["train_loss"]
    assert half["train_loss"] == pytest.approx(full["train_loss"], rel=0.02)


def test_validation_is_in_fp32_whatever_training_was_in(train, cifar):
    run = train("run", "--max-steps 1 --batch-size 2 --precision fp16")
    model, classes, args = script.load_classifier(run / CHECKPOINT)
    _, test = script.load_dataset("cifar10", cifar)
    loss = torch.nn.functional.cross_entropy(model(test.images / 127.5 - 1), test.labels)
    assert result(run)["val_loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert (classes, args.recipe, args.device) == (test.classes, "quick", "cpu")


def test_the_result_names_the_precision_that_auto_chose(train, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)
    run = train("run", "--max-steps 1 --batch-size 2 --precision auto")
    assert result(run)["flags"]["precision"] == "bf16"
    assert torch.load(run / CHECKPOINT, weights_only=True)["settings"]["precision"] == "auto"


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("data.py", "images / 127.5 - 1", "images / 255"),
        ("data.py", "images / 127.5 - 1", "images.flip(1) / 127.5 - 1"),
        ("model.py", "F.max_pool2d", "F.avg_pool2d"),
        ("model.py", "nn.SiLU", "nn.ReLU"),
        ("model.py", "kernel_size=2", "kernel_size=2, padding=1"),
    ],
)
def test_code_that_computes_something_else_does_not_load_a_checkpoint(
    file, old, new, unbroken, cifar, capsys
):
    with edited_copy("cifar_resnet") as load:
        source = Path("project", file)
        source.write_text(source.read_text().replace(old, new))
        flags = words("--data-dir", cifar, "--evaluate", unbroken / CHECKPOINT)
        assert "the checkpoint's outputs" in refusal(capsys, load(), flags)


def test_load_classifier_checks_the_outputs_too(unbroken, monkeypatch):
    monkeypatch.setattr(load_script("cifar_resnet/model.py").SmallResNet, "LOGIT_SCALE", 1 / 8)
    with pytest.raises(ValueError, match="the checkpoint's outputs"):
        script.load_classifier(unbroken / CHECKPOINT)


@pytest.mark.parametrize("step", [7, 10])
def test_an_older_checkpoint_from_before_its_epochs_row_resumes(step, cifar):
    """Format 3 saved on SIGTERM, in mid-epoch or before the validation."""
    content = torch.load(STORED / "v3/cifar_resnet" / CHECKPOINT, weights_only=True)
    Path("run").mkdir()
    torch.save({**content, "step": step, "log": {}}, Path("run", CHECKPOINT))
    steps = []
    with register_optimizer_step_pre_hook(lambda *_: steps.append(1)):
        script.main(words("--output run --resume --device cpu --data-dir", cifar))
    assert [row["step"] for row in metrics(Path("run"))] == [10, 20] and len(steps) == 20 - step


def test_help_and_the_first_lines_say_what_the_batch_is(train, capsys):
    with pytest.raises(SystemExit) as ended:
        script.main(["--help"])
    assert ended.value.code == 0
    assert "per replica" in " ".join(capsys.readouterr().out.split())
    train("run", "--max-steps 1 --lr 0.25 --dataloader-workers 5")
    assert "global batch 12, learning rate 0.25" in capsys.readouterr().out


def test_divergence_stops_the_run_and_leaves_the_last_good_checkpoint(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "learning_rate", lambda _, step, total: 0.1 if step < 7 else 1e30)
    assert "not finite by step 10" in refusal(capsys, train, "run")
    assert torch.load(Path("run", CHECKPOINT), weights_only=True)["step"] == 5


def test_an_interrupted_save_leaves_the_previous_checkpoint(train, capsys, monkeypatch):
    before = (train("run", "--max-steps 1") / CHECKPOINT).read_bytes()

    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "No space left" in refusal(capsys, train, "run", "--resume")
    assert Path("run", CHECKPOINT).read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch-size 61", "lower --batch-size"),
        ("--batch-size 1", "raise --batch-size"),
        ("--global-batch-size 20", "either"),
        ("--recipe original --optimizer muon", "only --optimizer sgd"),
        ("--evaluate cut.pt --resume", "exclude"),
        ("--epochs 0", "--epochs"),
        ("--lr nan", "--lr"),
        ("--epoch 3", "unrecognized"),
        ("--device cuda", "--device: PyTorch can use only"),
        ("--resume", "no checkpoint"),
        ("--output file/run", "--output"),
        ("--evaluate absent.pt", "absent.pt"),
        ("--evaluate cut.pt", "cut.pt is cut short"),
        ("--evaluate foreign.pt", "not a checkpoint of cifar_resnet"),
        ("--output done", "--resume"),
        ("--output done --resume --lr 0.5 --seed 1", "--seed 0, not 1"),
        ("--output done --resume --recipe best", "--recipe quick, not best"),
        ("--output done --resume --smoothing 0", "--smoothing 0.2, not 0"),
        ("--output done --resume --batch-size 6", "12, not 6"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, train, unbroken, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shutil.copytree(unbroken, "done")
    Path("file").touch()
    Path("cut.pt").write_bytes((unbroken / CHECKPOINT).read_bytes()[:9999])
    torch.save({"state_dict": {}}, "foreign.pt")
    assert cause in refusal(capsys, train, "run", flags)
    assert not Path("run").exists()
    assert Path("done", CHECKPOINT).read_bytes() == (unbroken / CHECKPOINT).read_bytes()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda data: data[:-1], "truncated"), (lambda data: b"\x0a" + data[1:], "label 10")],
)
def test_bad_data_gets_a_short_error(damage, cause, train, capsys):
    batch = write_cifar(Path("data")) / "cifar-10-batches-bin" / "data_batch_3.bin"
    batch.write_bytes(damage(batch.read_bytes()))
    message = refusal(capsys, train, "run", "--data-dir data")
    assert cause in message and "data_batch_3.bin" in message


def test_a_busy_run_folder_is_refused(train, capsys, monkeypatch):
    monkeypatch.setattr(load_script("common/locking.py"), "LOCK_TIMEOUT", 0.1)
    with folder_lock(Path("run")):
        assert "in use by another job" in refusal(capsys, train, "run")


def test_the_speedrun_validates_only_at_its_end(train):
    run = train("run", "--recipe speedrun --epochs 2 --batch-size 60")
    assert ["top1" in row for row in metrics(run)] == [False, True]
    assert "top1_tta" in result(run)


def test_compile_reaches_the_model_and_leaves_the_checkpoint_plain(train, unbroken, monkeypatch):
    """Through Dynamo, but without the minutes that Inductor's code generation takes."""
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model, **kw: compile(model, backend=backend, **kw))
    compiled = weights(train("run", "--compile") / CHECKPOINT)
    assert len(graphs) == 1
    assert_identical(compiled, weights(unbroken / CHECKPOINT))

"""Lightning's own options, callbacks and loggers work here as in any other project."""

import math
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from support import assert_identical, metrics, refusal, result, weights, words
from support.resnet import BASE, Classifier, data, flags, logged, resnet_module, script

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


@pytest.fixture
def add_to_trainer(monkeypatch):
    """As if these callbacks and options were written into build_trainer."""
    stock = pl.Trainer

    def add(*callbacks, **options):
        def trainer(**own):
            return stock(**{**own, **options, "callbacks": [*own["callbacks"], *callbacks]})

        monkeypatch.setattr(pl, "Trainer", trainer)

    return add


def cosine(steps):
    return pytest.approx([0.01 * (1 + math.cos(math.pi * n / steps)) / 2 for n in range(steps)])


def test_fast_dev_run_takes_one_batch_of_each_and_saves_nothing(add_to_trainer, train, rates):
    add_to_trainer(fast_dev_run=True)
    final = result(train("run"))
    assert (len(rates), final["step"], final["val_count"]) == (1, 1, 6)
    assert not list(Path("run").rglob("*.ckpt"))


@pytest.mark.parametrize("limit", [2, 0.5])
def test_limit_train_batches_shortens_the_epochs_and_the_schedule(
    limit, add_to_trainer, train, rates
):
    add_to_trainer(limit_train_batches=limit)
    train("run", "--max-steps 2")
    assert [row["step"] for row in metrics(train("run", "--resume"))] == [2, 4]
    assert rates == cosine(4)


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({"val_check_interval": 0.5, "num_sanity_val_steps": 2}, [2, 4, 6, 8]),
        ({"val_check_interval": 3}, [3, 7, 8]),  # the last one is for the result
        ({"check_val_every_n_epoch": 2}, [8]),
    ],
)
def test_when_to_validate_changes_no_weight(options, validated, add_to_trainer, train, whole_run):
    add_to_trainer(**options)
    run = train("run")
    assert list(logged(run, "val_loss")) == validated
    assert [row["step"] for row in metrics(run)] == [4, 8]
    assert_identical(weights(run / "last.ckpt"), weights(whole_run / "last.ckpt"))
    assert result(run)["val_loss"] == result(whole_run)["val_loss"]


def test_a_users_model_checkpoints_save_beside_the_runs_own(add_to_trainer, train):
    best = ModelCheckpoint("best", monitor="val_loss", save_weights_only=True)
    each_epoch = ModelCheckpoint("epochs", save_top_k=-1)
    add_to_trainer(best, each_epoch, ModelCheckpoint("steps", every_n_train_steps=3, save_top_k=-1))
    run = train("run")
    assert sorted(path.stem for path in Path().glob("[es]*/*.ckpt")) == [
        *("epoch=0-step=3", "epoch=0-step=4", "epoch=1-step=6", "epoch=1-step=8")
    ]
    assert_identical(weights(run / "last.ckpt"), weights(each_epoch.best_model_path))
    scored = train("scored", "--evaluate", Path(best.best_model_path))
    assert result(scored)["val_loss"] == min(row["val_loss"] for row in metrics(run))


@pytest.mark.parametrize("at_the_epochs_end", [False, True])
def test_an_early_stop_is_an_end(at_the_epochs_end, add_to_trainer, train, rates, capsys):
    stop = EarlyStopping("top1", 101, 1, mode="max", check_on_train_epoch_end=at_the_epochs_end)
    add_to_trainer(stop)
    before = (train("run", "--epochs 5") / "result.json").read_bytes()
    assert result(Path("run"))["step"] == len(rates) == 8
    assert (train("run", "--epochs 5 --resume") / "result.json").read_bytes() == before
    assert "no step was taken" in capsys.readouterr().out

    Path("run/result.json").unlink()  # as if it had been killed just before
    assert result(train("run", "--epochs 5 --resume"))["step"] == len(rates) == 8


def test_the_trainers_own_max_steps_is_an_end(add_to_trainer, train, rates, capsys):
    add_to_trainer(max_steps=5)
    assert result(train("run"))["val_count"] == 13 and rates == cosine(5)
    train("run", "--resume")
    assert "no step was taken" in capsys.readouterr().out and len(rates) == 5


def test_self_log_reaches_tensorboard(train, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def log_the_step(module, *_):
        module.log("mine", float(module.global_step))

    monkeypatch.setattr(Classifier, "on_train_batch_end", log_the_step)
    run = train("run", "--tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("mine")] == [4, 8]
    for name in ("train_loss", "val_loss", "top1", "lr"):
        expected = {row["step"]: pytest.approx(row[name]) for row in metrics(run)}
        assert {event.step: event.value for event in events.Scalars(name)} == expected


def test_wandb_gets_the_project_the_run_and_the_exit_code(train, monkeypatch, capsys):
    import wandb

    monkeypatch.setattr(wandb, "init", MagicMock())
    run = wandb.init.return_value
    run.finish.return_value = None
    train("run", "--wandb --max-steps 1")
    assert any("val_loss" in call.args[0] for call in run.log.call_args_list)
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setattr(resnet_module, "compute_loss", lambda logits, *_: logits.sum() * math.nan)
    assert "not finite" in refusal(capsys, train, "run", "--resume")

    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (first["project"], second["project"]) == ("lightning_resnet", "mine")
    assert first["id"] == second["id"] == result(Path("run"))["run_id"]
    assert [call.kwargs["exit_code"] for call in run.finish.call_args_list] == [0, 1]


def own_parts(folder, more=""):
    args = flags.parse_args(words(BASE, more, "--data", folder))
    datamodule = data.DataModule(args)
    return Classifier(datamodule.classes, **vars(args)), datamodule


def test_under_a_stock_trainer_the_data_moves_and_the_checkpoint_stands_alone(folder, train, rates):
    orders, crops = [[], [], []], [{}, {}, {}]

    def note(trainer, module, batch, batch_idx):
        images, _, indices = batch
        orders[trainer.current_epoch] += indices.tolist()
        crops[trainer.current_epoch].update(zip(indices.tolist(), images))

    module, datamodule = own_parts(folder)
    options = {"max_epochs": 3, "gradient_clip_val": 1, "precision": "bf16-mixed", **QUIET}
    trainer = pl.Trainer(callbacks=LambdaCallback(on_train_batch_start=note), **options)
    trainer.fit(module, datamodule)
    assert [sorted(order) for order in orders] == [list(range(24))] * 3
    assert len({*map(tuple, orders)}) == 3
    assert not any(torch.equal(crops[0][index], crops[1][index]) for index in range(24))
    assert rates == cosine(12)  # over the Trainer's three epochs, not the flags' two

    (scores,) = trainer.validate(module, datamodule, verbose=False)
    scored = train("scored", "--evaluate", Path(trainer.checkpoint_callback.best_model_path))
    assert scores["val_count"] == 13
    assert scores["val_loss"] == pytest.approx(result(scored)["val_loss"])


def test_a_stock_trainer_resumes_exactly_with_workers(folder):
    def fit(more, ckpt_path=None):
        torch.manual_seed(0)
        module, datamodule = own_parts(folder, more)
        saver = ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
        trainer = pl.Trainer(max_epochs=2, callbacks=saver, **QUIET)
        trainer.fit(module, datamodule, ckpt_path=ckpt_path)
        return module.state_dict()

    whole = fit("")
    assert_identical(fit("--workers 1", "saved/epoch=0.ckpt"), whole)


def test_a_seed_of_your_own_decides_the_first_weights(folder):
    heads = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        heads.append(own_parts(folder)[0].model.fc.weight)
    assert torch.equal(*heads[:2]) and not torch.equal(*heads[1:])


def test_the_module_takes_loaders_of_your_own(folder, capsys):
    images, labels = torch.randn(10, 3, 16, 16), torch.arange(10) % 6
    loader = DataLoader(list(zip(images, labels)), batch_size=4)
    classes = sorted(path.name for path in folder.glob("train/*"))
    module = Classifier(classes, width=16, image_size=16, val_resize_size=16)
    trainer = pl.Trainer(max_epochs=1, **QUIET)
    trainer.fit(module, loader, loader)
    expected = torch.nn.functional.cross_entropy(module.eval()(images), labels)
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(expected.item(), rel=1e-5)

    shutil.copytree(folder / "train", "pooled")  # nobody knows whether it has seen these
    command = ["--data", "pooled", "--evaluate", trainer.checkpoint_callback.best_model_path]
    assert "--score-copies" in refusal(capsys, script.main, command)
    with pytest.raises(ValueError, match="--widht"):
        Classifier(classes, widht=16)

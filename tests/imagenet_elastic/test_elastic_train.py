"""Training, saving and resuming in one process."""

import copy
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from support import (
    STORED,
    assert_identical,
    load_script,
    messy_folder,
    metrics,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.elastic import CPU, LAST, predict, saved, script
from support.tiny_model import tiny_model


def test_a_run_learns_and_its_checkpoint_evaluates_and_predicts(tiny, train, folder, capsys):
    run = train("run", "--epochs 25 -b 12 --lr-schedule cosine -p 1")
    assert "epoch 1/25  1/2  loss" in capsys.readouterr().out
    assert result(run)["top1"] == metrics(run)[-1]["top1"] > 60
    best = torch.load(run / "model_best.pth.tar", weights_only=True)
    assert best["best_score"] == max(row["top1"] for row in metrics(run))

    again = script.main(words(folder, CPU, "--output again --evaluate", run / LAST))
    assert again == {**result(Path("again")), "run_folder": "again"}
    assert again["val_loss"] == pytest.approx(result(run)["val_loss"], rel=1e-5)
    lines = predict(capsys, run / LAST, folder / "val", "--top 6")
    hits = sum(line["classes"][0] == Path(line["path"]).parent.name for line in lines)
    assert (len(lines), 100 * hits / 13) == (13, pytest.approx(result(run)["top1"]))


def textbook_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)


def textbook_adamw(model):
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    biases = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.05}, {"params": biases, "weight_decay": 0}]
    return torch.optim.AdamW(groups, 1e-3)


@pytest.mark.parametrize(
    ("flags", "textbook", "smoothing", "clip"),
    [
        ("", textbook_sgd, 0, None),
        ("--clip-grad 0.01", textbook_sgd, 0, 0.01),
        ("--optimizer adamw --label-smoothing 0.2", textbook_adamw, 0.2, None),
    ],
)
def test_accumulated_steps_equal_a_textbook_loop(
    flags, textbook, smoothing, clip, train, folder, monkeypatch
):
    monkeypatch.setattr(torchvision.models, "get_model", partial(tiny_model, norm=False))
    run = train("run", "--global-batch-size 12 --epochs 1", flags)
    script.seed_everything(0)
    model = tiny_model("", 6, norm=False)
    optimizer = textbook(model)
    for places in (range(12), range(12, 24)):
        images, labels = first_epoch_batch(folder, places)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels, label_smoothing=smoothing).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    torch.testing.assert_close(weights(run / LAST), model.state_dict())


def first_epoch_batch(folder, places):
    """The images at these places of the first epoch's order, by torchvision's own steps."""
    dataset, order = ImageFolder(folder / "train"), np.random.default_rng([0, 1]).permutation(24)
    steps = [script.RandomCrop(32, (0.08, 1.0)), v2.PILToTensor(), v2.Resize((32, 32))]
    steps += [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    images = []
    for place in places:
        script.seed_everything(0, 1, place)
        images.append(transform(dataset[order[place]][0]))
    return torch.stack(images), torch.tensor(dataset.targets)[order[places]]


def test_clipping_under_fp16_sees_the_true_gradient(train, monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", partial(tiny_model, norm=False))
    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=256))
    start = weights(train("start", "--lr 0 --max-steps 1") / LAST)
    flags = "--clip-grad 0.01 --max-steps 1 --wd 0 --precision fp16"
    after = weights(train("run", flags) / LAST)
    change = torch.cat([(after[key] - start[key]).flatten() for key in start])
    assert change.norm().item() == pytest.approx(0.1 * 0.01, rel=0.01)


@pytest.mark.parametrize("flags", ["--mixup 1", "--cutmix 1"])
def test_mixing_is_torchvisions(flags, train, folder, monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", partial(tiny_model, norm=False))
    seen, loss = [], script.compute_loss
    monkeypatch.setattr(script, "compute_loss", lambda *given: seen.append(given) or loss(*given))
    run = train("run", "-b 24 --epochs 1", flags)
    script.seed_everything(0)
    model = tiny_model("", 6, norm=False)
    batch = first_epoch_batch(folder, range(24))
    script.seed_everything(0, 0, 0, 1)
    kind = v2.MixUp if "mixup" in flags else v2.CutMix
    images, labels = v2.RandomChoice([kind(num_classes=6)])(*batch)
    assert (labels.amax(1) < 1).any() and "train_top1" not in metrics(run)[0]
    torch.testing.assert_close(seen[0][:2], (model(images), labels))


def test_the_augmentation_follows_its_flags(tiny, train):
    def first_batch(output, flags):
        seen = []
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda layer, inputs: (
                seen.append(inputs[0])
                if type(layer) is torch.nn.Conv2d and layer.training
                else None
            )
        ):
            train(output, "--max-steps 1 --scale 0.5 0.6", flags)
        return seen[0]

    plain = first_batch("plain", "--hflip 0")
    assert_identical(first_batch("across", "--hflip 1"), plain.flip(3))
    assert_identical(first_batch("down", "--hflip 0 --vflip 1"), plain.flip(2))
    assert not torch.equal(first_batch("auto", "--hflip 0 --auto-augment ra"), plain)


def test_the_schedules_are_torchs():
    schedulers = torch.optim.lr_scheduler
    for name, make in (
        ("step", lambda optimizer: schedulers.StepLR(optimizer, 30 * 2)),
        ("cosine", lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 90 * 2)),
    ):
        args = script.flags.build_parser().parse_args(
            words("--warmup-epochs 2 --lr-schedule", name)
        )
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        scheduler = make(optimizer)
        for step in range(180):
            expected = scheduler.get_last_lr()[0] * min(1, (step + 1) / 4)
            assert script.learning_rate(args, step, 2) == pytest.approx(expected)
            optimizer.step()
            scheduler.step()


@pytest.mark.parametrize(
    "recipe",
    [
        "",
        "--precision fp16",
        "--optimizer adamw --balance-classes",
        "--auto-augment --mixup 0.2 --cutmix 1 --vflip 0.5 --freeze-bn",
    ],
)
def test_resuming_anywhere_equals_the_uninterrupted_run(recipe, tiny, train):
    whole = train("whole", recipe)
    for flags in ("--max-steps 2", "--max-steps 5", "--max-steps 5", "--max-steps 6 -j 2", "", ""):
        resumed = train("resumed", flags, recipe)
    assert_identical(weights(resumed / LAST), weights(whole / LAST))
    assert untimed_metrics(resumed) == untimed_metrics(whole)
    assert result(resumed)["top1"] == result(whole)["top1"]
    assert result(resumed)["images_per_second"] > 0
    assert len(metrics(train("resumed", recipe, "--epochs 3"))) == 3


def test_a_resume_inherits_every_flag_of_the_recipe(tiny, train):
    data = messy_folder.write(Path("data"), "truncated")
    shutil.rmtree(data / "val")
    recipe = """--optimizer adamw --lr 0.01 --wd 0.2 --label-smoothing 0.1 --head-lr-factor 3
        --lr-schedule cosine --warmup-epochs 1 --seed 4 --balance-classes --val-fraction 0.5 -b 2
        --global-batch-size 5 --resize 0 --mean 0.1 0.2 0.3 --precision bf16 --skip-bad-images"""
    whole = train("whole", recipe, data=data)
    train("run", recipe, "--max-steps 2", data=data)
    resumed = script.main(words(data, "--device cpu --output run --resume"))
    assert_identical(weights(resumed["checkpoint"]), weights(whole / LAST))
    assert resumed["skipped_pictures"] == result(whole)["skipped_pictures"] == 1


def test_a_shard_of_one_learns_with_the_running_statistics(tiny, train):
    before = weights(train("run", "-b 23 --max-steps 1") / LAST)
    after = weights(train("run", "-b 23 --max-steps 2") / LAST)
    assert_identical(after["5.running_var"], before["5.running_var"])
    assert not torch.equal(after["0.weight"], before["0.weight"])


def test_compiling_changes_neither_the_weights_nor_their_names(tiny, train, monkeypatch):
    traced = []

    def backend(graph, _inputs):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    compiled, eager = train("compiled", "-b 12 --compile"), train("eager", "-b 12")
    assert len(traced) == 1
    assert_identical(weights(compiled / LAST), weights(eager / LAST))


@pytest.mark.parametrize("damage", ["cut", "one byte"])
def test_damage_falls_back_to_the_previous_checkpoint_but_never_to_step_0(
    damage, tiny, train, capsys
):
    def spoil(path):
        data = path.read_bytes()
        at = data.index(weights(path)["9.weight"].numpy().tobytes())
        path.write_bytes(data[:at] if damage == "cut" else data[:at] + b"????" + data[at + 4 :])

    expected = weights(train("run") / LAST)
    spoil(Path("run", LAST))
    assert_identical(weights(train("run") / LAST), expected)
    printed = capsys.readouterr().out
    assert "warning" in printed and "at step 10" in printed
    spoil(Path("run", LAST))
    spoil(Path("run", f"{LAST}.previous"))
    assert "no node has another" in refusal(capsys, train, "run")


@pytest.mark.parametrize("failing", [1, 2, 3, 4])
def test_a_full_disk_costs_no_earlier_save_and_the_rerun_works(
    failing, tiny, train, capsys, monkeypatch
):
    """An epoch saves before its validation, and then the best model and the latest."""
    calls, real_save = [], torch.save

    def save(state, file):
        calls.append(file.write(b"half") if len(calls) + 1 == failing else real_save(state, file))
        if len(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    assert "No space left" in refusal(capsys, train, "run")
    steps = [torch.load(path, weights_only=True)["step"] for path in Path("run").glob("*.tar")]
    assert steps == [[], [5], [5, 5], [5, 5]][failing - 1]
    assert_identical(weights(train("run") / LAST), weights(train("whole") / LAST))


def test_it_saves_by_elapsed_time(tiny, train):
    steps = []
    with mock.patch.object(script.checkpoint, "write", lambda state, _: steps.append(state.step)):
        train("run", "--checkpoint-seconds 0 --max-steps 3")
    assert steps == [1, 2, 3, 3]


def test_divergence_leaves_the_last_good_checkpoint(tiny, train, capsys, monkeypatch):
    monkeypatch.setattr(script, "learning_rate", lambda _, step, __: 0.1 if step < 6 else 1e38)
    assert "not finite" in refusal(capsys, train, "run")
    assert saved("run")["step"] == 5


def test_a_last_step_that_diverges_gives_no_best_model_and_no_result(tiny, train, capsys):
    assert "not finite" in refusal(capsys, train, "run", "-b 24 --epochs 1 --lr 1e18")
    assert list(Path("run").glob("[!.]*")) == []


def test_nan_stops_a_long_epoch_early(tiny, train, capsys, monkeypatch):
    monkeypatch.setattr(script, "compute_loss", lambda logits, *_: logits.mean() * torch.nan)
    assert "not finite by step 1;" in refusal(capsys, train, "run", "-b 2")


def test_a_bad_validation_image_does_not_cost_the_epoch(tiny, train, capsys):
    data = messy_folder.write(Path("data"))
    whole = train("whole", data=data)
    bad = data / "val/cat/bad.jpg"
    bad.write_bytes((data / messy_folder.VICTIM).read_bytes()[:-60])
    assert "bad.jpg" in refusal(capsys, train, "run", data=data)
    assert saved("run")["step"] == 5
    bad.unlink()
    assert untimed_metrics(train("run", data=data)) == untimed_metrics(whole)


def test_a_bad_image_in_a_worker_is_named_and_the_flag_mends_the_run(tiny, train, capsys):
    data = messy_folder.write(Path("data"), "truncated")
    skipping = train("skipping", "--skip-bad-images", data=data)
    flags = "-j 1 --checkpoint-steps 1"
    assert "cat_train_0.jpg" in refusal(capsys, train, "run", flags, data=data)
    assert saved("run")["step"] > 0
    mended = train("run", "--skip-bad-images", data=data)
    assert_identical(weights(mended / LAST), weights(skipping / LAST))
    assert result(Path("run"))["skipped_pictures"] == result(skipping)["skipped_pictures"] == 1


def test_a_bare_checkpoint_file_name_works_and_keeps_its_best_model(tiny, folder, capsys):
    script.main(words(folder, CPU, "--image-size 16 --epochs 1 --checkpoint-file mine.tar"))
    other = words(folder, CPU, "--checkpoint-file other.tar")
    assert "--output" in refusal(capsys, script.main, other)
    for name in ("metrics.jsonl", "result.json", "predictions.csv"):
        Path(name).unlink()
    assert "belongs to another run" in refusal(capsys, script.main, other)
    assert_identical(weights("mine.tar"), weights("model_best.pth.tar"))


MISTAKES = {
    "-a resnet34": "--arch resnet18, not resnet34",
    "--wd 0": "--weight-decay 0.0001, not 0",
    "--global-batch-size 6": "--global-batch-size 5, not 6",
    "--image-size 48": "--image-size 32, not 48",
    "--interpolation bicubic": "--interpolation bilinear, not bicubic",
    "--optimizer adamw": "--optimizer sgd, not adamw",
    "--epochs 1": "--epochs may only rise, from 2",
    "--output new -a get_model": "not a known classifier",
    "--output new --weights absent.pth": "no file at absent.pth",
    "--output new --weights IMAGENET9": "IMAGENET1K_V1",
    "--output new --resize 20": "--resize 20 is below the image size",
    "--output new --scale 0.9 0.1": "--scale needs",
    "--output new --whole-image --resize 40": "leave out --resize",
    "--hflip 0": "--hflip 0.5, not 0",
    "--output new --evaluate run/result.json": "not a checkpoint",
    "--dist-backend nccl": "needs GPUs",
    "--output run/result.json/below": "--output",
}


def test_a_mistake_gets_a_short_error_and_changes_nothing(tiny, train, capsys):
    before = (train("run", "--max-steps 1") / LAST).read_bytes()
    for flags, cause in MISTAKES.items():
        assert cause in refusal(capsys, train, "run", flags), flags
    assert Path("run", LAST).read_bytes() == before and not Path("new").exists()


@pytest.mark.parametrize(
    ("state", "cause"),
    [("three_classes", "other classes"), ("clean", "25 images, not 24")],
)
def test_changed_data_is_refused_by_name(state, cause, tiny, train, capsys):
    train("run", "--max-steps 1")
    data = messy_folder.write(Path("data"), state)
    messy_folder.put(data / "train/cat/new.jpg", messy_folder.CAT)
    assert cause in refusal(capsys, train, "run", data=data)


def test_a_folder_is_shared_within_a_job_and_closed_to_others(tiny, train, capsys, monkeypatch):
    locking = load_script("common/locking.py")
    monkeypatch.setattr(locking, "LOCK_TIMEOUT", 0)
    with locking.folder_lock(Path("run"), "job"), locking.folder_lock(Path("run"), "job"):
        assert "in use by another job" in refusal(capsys, train, "run")


def test_three_classes_on_a_network_whose_head_is_a_convolution(train, capsys):
    data = messy_folder.write(Path("data"), "three_classes")
    run = train("run", "--max-steps 1 --lr 0.001 -a squeezenet1_1", data=data)
    torchvision.models.squeezenet1_1(num_classes=3).load_state_dict(weights(run / LAST))
    assert "top-5" not in capsys.readouterr().out


def test_a_size_that_the_network_cannot_take_is_refused(train, capsys):
    assert "image size of 8" in refusal(capsys, train, "run", "-a squeezenet1_0 --image-size 8")


def test_the_originals_checkpoint_evaluates_and_resumes(tiny, train, capsys, monkeypatch):
    model = tiny_model("", 1000)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model(torch.randn(2, 3, 32, 32)).square().mean().backward()
    optimizer.step()
    old = {"epoch": 0, "best_acc1": torch.tensor([12.5]), "arch": "resnet18"}
    old.update(state_dict=model.state_dict(prefix="module."), optimizer=optimizer.state_dict())
    Path("run").mkdir()
    torch.save(old, Path("run", LAST))
    assert result(train("scored", "--evaluate", Path("run", LAST)))["val_count"] == 13

    loaded = []

    def before_the_step(resumed, *_):
        loaded.append(copy.deepcopy((resumed.param_groups[0]["params"], resumed.state_dict())))

    with register_optimizer_step_pre_hook(before_the_step):
        state = saved(train("run", "--max-steps 6"))
    assert (state["step"], state["epochs_done"], len(state["classes"])) == (6, 1, 6)
    ((parameters, optimizer_state),) = loaded
    assert_identical(parameters, list(model.parameters()))
    assert_identical(optimizer_state["state"], optimizer.state_dict()["state"])
    assert metrics(train("run"))[-1]["step"] == 10


def test_a_version_1_run_resumes_with_its_own_recipe_and_transform(tiny, folder, capsys):
    shutil.copytree(STORED / "v1" / "imagenet_elastic", "run")
    flags = script.main(words(folder, CPU, "--output run"))["flags"]
    assert (flags["optimizer"], flags["lr"], flags["epochs"]) == ("sgd", 0.001, 2)
    assert (
        "image_size 32, resize 37, interpolation bilinear, mean [0.485" in capsys.readouterr().out
    )
    assert (saved("run")["format_version"], saved("run")["step"]) == (4, 8)


def test_a_finished_run_is_not_passed_off_for_a_command_without_its_flags(tiny, train, capsys):
    torch.save(tiny_model("", 6).state_dict(), "start.pth")
    before = result(train("run", "--weights start.pth"))
    assert "another --weights" in refusal(capsys, train, "run")
    assert result(train("run", "--resume")) == before
    assert "--batch-size" in refusal(capsys, train, "run", "--weights start.pth -b 6")
    train("flipped", "--weights start.pth --hflip 0.5")  # the default only without --weights
    assert "another --hflip" in refusal(capsys, train, "flipped", "--weights start.pth")


def test_an_earlier_epoch_that_scored_better_is_named(tiny, train, capsys, monkeypatch):
    flags = "--epochs 13 -b 12"
    monkeypatch.setattr(script, "learning_rate", lambda _, step, __: 0.1 if step < 24 else 30)
    best = max(metrics(train("run", flags)), key=lambda row: row["top1"])
    note = f"epoch {best['epoch']} scored better, {best['top1']:.2f}: see run/model_best"
    assert note in capsys.readouterr().out
    assert result(train("best", "--evaluate run/model_best.pth.tar"))["top1"] == best["top1"]


def test_the_loaders_workers_end_with_the_run_and_change_nothing(tiny, train):
    before = set(psutil.Process().children())
    with_workers = train("run", "-j 1 --global-batch-size 10")
    assert set(psutil.Process().children()) <= before
    assert untimed_metrics(with_workers) == untimed_metrics(
        train("alone", "--global-batch-size 10")
    )


def test_validation_never_overflows_fp16(train, monkeypatch):
    def early_statistics(_, num_classes):
        """In eval mode its activations pass 65,504, as a ResNet's do in its first steps."""
        model = tiny_model("", num_classes)
        model[1].momentum, model[1].eps, model[1].running_var[:] = 0.0, 1e-12, 0
        return model

    monkeypatch.setattr(torchvision.models, "get_model", early_statistics)
    run = train("run", "--precision fp16 --max-steps 1")
    assert 1e4 < result(run)["val_loss"] < float("inf")


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_an_older_run_that_recorded_and_lost_a_bad_image_resumes(version, tiny, folder):
    shutil.copytree(STORED / version / "imagenet_elastic", "run")
    (shutil.copytree(folder, Path("data")) / messy_folder.VICTIM).unlink()
    with pytest.raises(SystemExit):
        script.main(words("data", CPU, "--output run"))
    shutil.copytree(STORED / "v1/unreadable_record/unreadable", "run/unreadable")
    assert script.main(words("data", CPU, "--output run"))["step"] == 8


@pytest.mark.parametrize(
    ("arch", "device", "version", "takes_it"),
    [
        ("resnet18", "cpu", "2.6.0", True),
        ("resnet18", "mps", "2.14.1", False),
        ("resnet18", "cuda", "2.6.0", True),
        ("inception_v3", "cuda", "2.13.0", False),
        ("inception_v3", "cuda", "2.14.1", True),
    ],
)
def test_channels_last_is_avoided_where_its_gradients_are_wrong(
    arch, device, version, takes_it, monkeypatch
):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    args = Namespace(arch=arch, device=device, timm_options=None)
    assert load_script("imagenet_elastic/model.py").takes_channels_last(args) == takes_it


def test_auto_precision_looks_at_the_model_and_at_the_other_ranks(monkeypatch):
    module = load_script("imagenet_elastic/model.py")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)

    def chosen(model, device):
        return module.choose_precision(model, Namespace(precision="auto", device=device))

    plain, depthwise = tiny_model("", 2, norm=False), torch.nn.Conv2d(8, 8, 3, groups=8)
    assert (chosen(plain, "cpu"), chosen(depthwise, "cpu")) == ("bf16", "fp32")
    assert (chosen(plain, "cuda"), chosen(tiny_model("", 2), "cuda")) == ("bf16", "fp16")
    monkeypatch.setattr(module, "gather", lambda own: [own, "fp16"])
    assert chosen(plain, "cuda") == "fp32"


def test_gpus_use_gloo_where_there_is_no_nccl(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    with (
        mock.patch.multiple(
            torch.distributed,
            is_nccl_available=lambda: False,
            init_process_group=mock.DEFAULT,
            destroy_process_group=mock.DEFAULT,
        ) as calls,
        mock.patch("threading.Thread"),
        script.cluster.process_group("cuda", None, 1),
    ):
        assert calls["init_process_group"].call_args.args == ("gloo",)

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchvision

import elastic_lock
import elastic_model
from elastic_data import EpochPlan
from elastic_lock import JobLock
from elastic_machine import choose_precision
from image_folder import PictureDataset, Scanner, normalise, train_transform
from support import (
    assert_identical,
    load_script,
    messy_folder,
    metrics,
    needs_hub,
    refusal,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.tiny_model import tiny_model

script = load_script("imagenet_elastic/train.py")
predict = load_script("imagenet_elastic/predict.py")
LAST = "checkpoint.pth.tar"


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)


@pytest.fixture
def train(folder):
    def run(output, *flags, data=folder):
        base = "--image-size 32 -b 5 --epochs 2 --device cpu --precision fp32 -j 0"
        script.main(words(data, base, "--output", output, *flags))
        return Path(output)

    return run


def test_a_run_learns_and_its_checkpoint_evaluates_and_predicts(tiny, train, folder, capsys):
    run = train("run", "--epochs 25 -b 12 --lr-schedule cosine -p 1")
    assert "data wait" in capsys.readouterr().out
    assert result(run)["top1"] == metrics(run)[-1]["top1"] > 60
    best = torch.load(run / "model_best.pth.tar", weights_only=True)
    assert best["best_acc1"] == max(row["top1"] for row in metrics(run))

    script.main(
        words(folder, "--device cpu --precision fp32 --output again --evaluate", run / LAST)
    )
    assert result(Path("again"))["val_loss"] == pytest.approx(result(run)["val_loss"], rel=0.02)
    capsys.readouterr()
    predict.main(words(run / LAST, folder / "val", "--top 6"))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    hits = sum(line["classes"][0] == Path(line["path"]).parent.name for line in lines)
    assert (len(lines), 100 * hits / 13) == (13, pytest.approx(result(run)["top1"]))
    assert sum(lines[0]["probabilities"]) == pytest.approx(1)


def test_accumulated_steps_equal_a_textbook_loop(train, folder, monkeypatch):
    monkeypatch.setattr(
        torchvision.models, "get_model", lambda *a, **k: tiny_model(*a, **k, norm=False)
    )
    run = train("run", "--global-batch-size 12 --epochs 1 --precision fp32")
    torch.manual_seed(0)
    model = tiny_model("", 6, norm=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)
    dataset = PictureDataset(Scanner(folder, False).train()[0], train_transform(32))
    for indices in EpochPlan(24, 0, 1, 12, 12, 0, 1).order.reshape(2, 12).tolist():
        images, labels, _ = torch.utils.data.default_collate([dataset[1, i] for i in indices])
        optimizer.zero_grad()
        F.cross_entropy(model(normalise(images)), labels).backward()
        optimizer.step()
    torch.testing.assert_close(weights(run / LAST), model.state_dict())


def test_the_schedules_are_torchs():
    schedulers = torch.optim.lr_scheduler
    for name, make in (
        ("step", lambda optimizer: schedulers.StepLR(optimizer, 30 * 2)),
        ("cosine", lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 90 * 2)),
    ):
        args = script.parse_args(words("data --warmup-epochs 2 --lr-schedule", name))
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        scheduler = make(optimizer)
        for step in range(180):
            expected = scheduler.get_last_lr()[0] * min(1, (step + 1) / 4)
            assert script.learning_rate(args, step, 2) == pytest.approx(expected)
            optimizer.step()
            scheduler.step()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resuming_anywhere_equals_the_unbroken_run(precision, tiny, train):
    unbroken = train("unbroken", "--precision", precision)
    for flags in ("--max-steps 2", "--max-steps 5", "--max-steps 5", "--max-steps 6 -j 2", "", ""):
        resumed = train("resumed", flags, "--precision", precision)
        assert all(row["train_loss"] > 0 for row in metrics(resumed))
    assert_identical(weights(resumed / LAST), weights(unbroken / LAST))
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)
    assert result(resumed)["top1"] == result(unbroken)["top1"]
    assert result(resumed)["images_per_second"] > 0
    assert len(metrics(train("resumed", "--epochs 3"))) == 3


def test_a_share_of_one_learns_with_the_running_statistics(tiny, train):
    before = weights(train("run", "--global-batch-size 23 --max-steps 1") / LAST)
    after = weights(train("run", "--max-steps 2") / LAST)
    assert_identical(after["5.running_var"], before["5.running_var"])
    assert not torch.equal(after["0.weight"], before["0.weight"])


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
    assert "warning" in printed and "at step 5" in printed
    spoil(Path("run", LAST))
    spoil(Path("run", f"{LAST}.previous"))
    assert "no node has another" in refusal(capsys, train, "run")


@pytest.mark.parametrize("failing", [1, 2])
def test_a_failed_save_leaves_latest_and_best_whole(failing, tiny, train, capsys, monkeypatch):
    train("run", "--max-steps 5")
    calls, real_save = [], torch.save

    def save(state, file):
        calls.append(real_save(state, file) if len(calls) + 1 < failing else file.write(b"half"))
        if len(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    assert "No space left" in refusal(capsys, train, "run", "--checkpoint-steps 1")
    steps = [
        torch.load(f"run/{name}", weights_only=True)["step"]
        for name in (LAST, "model_best.pth.tar")
    ]
    assert steps == [4 + failing, 5]


def test_it_saves_by_elapsed_time(tiny, train):
    run = train("run", "--checkpoint-seconds 0 --max-steps 1 --epochs 1")
    assert torch.load(run / f"{LAST}.previous", weights_only=True)["history"] == []


def test_divergence_leaves_the_last_good_checkpoint(tiny, train, capsys, monkeypatch):
    monkeypatch.setattr(script, "learning_rate", lambda _, step, __: 0.1 if step < 6 else 1e38)
    assert "not finite" in refusal(capsys, train, "run")
    assert torch.load(Path("run", LAST), weights_only=True)["step"] == 5


def test_a_bare_checkpoint_file_name_works_and_keeps_its_best_model(tiny, folder, capsys):
    script.main(words(folder, "--image-size 16 --epochs 1 --checkpoint-file mine.tar"))
    assert "another run's" in refusal(
        capsys, script.main, words(folder, "--checkpoint-file other.tar")
    )
    assert_identical(weights("mine.tar"), weights("model_best.pth.tar"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-a resnet34", "--arch resnet18, not resnet34"),
        ("--lr 0.5 --wd 0", "--lr 0.1, not 0.5; --weight-decay 0.0001, not 0"),
        ("--global-batch-size 6", "--global-batch-size 5, not 6"),
        ("--image-size 48", "--image-size 32, not 48"),
        ("--epochs 1", "--epochs 2, not 1"),
        ("--output new -a get_model", "not a torchvision classifier"),
        ("--output new --weights absent.pth", "no file at absent.pth"),
        ("--output new --weights IMAGENET9", "IMAGENET1K_V1"),
        ("--output new --evaluate run/result.json", "not a checkpoint"),
        ("--dist-backend nccl", "needs GPUs"),
        ("--output run/result.json/below", "--output"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, tiny, train, capsys):
    before = (train("run", "--max-steps 1") / LAST).read_bytes()
    assert cause in refusal(capsys, train, "run", flags)
    assert Path("run", LAST).read_bytes() == before


@pytest.mark.parametrize(
    ("state", "cause"),
    [("three_classes", "other classes (dog, eel, fox)"), ("more", "24 training pictures, not 25")],
)
def test_changed_data_is_refused_by_name(state, cause, tiny, train, capsys):
    train("run", "--max-steps 1")
    data = messy_folder.write(Path("data"), state if state != "more" else "clean")
    messy_folder.put(data / "train/cat/new.jpg", messy_folder.CAT)
    assert cause in refusal(capsys, train, "run", data=data)


def test_a_bad_picture_in_a_worker_is_named_without_a_traceback(tiny, train, capsys):
    data = messy_folder.write(Path("data"), "truncated")
    assert "cat_train_0.jpg" in refusal(capsys, train, "run", "-j 1", data=data)
    assert result(train("run", "--skip-bad-pictures", data=data))["skipped_pictures"] == 1


def test_a_folder_is_shared_within_a_job_and_closed_to_others(tiny, train, capsys, monkeypatch):
    monkeypatch.setattr(elastic_lock, "PATIENCE", 0)
    with JobLock(Path("run"), "job") as frozen, JobLock(Path("run"), "job") as restarted:
        assert "in use by another job" in refusal(capsys, train, "run")
        frozen.close()
        restarted.claim()
        assert "in use by another job" in refusal(capsys, train, "run")


@pytest.mark.parametrize(("arch", "size"), [("googlenet", 32), ("squeezenet1_1", 32)])
def test_three_classes_on_networks_with_odd_heads(arch, size, train):
    data = messy_folder.write(Path("data"), "three_classes")
    run = train("run", "--max-steps 1 --lr 0.001 -a", arch, "--image-size", size, data=data)
    options = {"aux_logits": False, "init_weights": False} if arch == "googlenet" else {}
    torchvision.models.get_model(arch, num_classes=3, **options).load_state_dict(
        weights(run / LAST)
    )
    assert result(run)["top5"] == 100


def test_a_size_that_the_network_cannot_take_is_refused(train, capsys):
    assert "--image-size 8" in refusal(capsys, train, "run", "-a squeezenet1_0 --image-size 8")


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
    assert "1,000 outputs" in capsys.readouterr().out

    with monkeypatch.context() as patch:  # a step that changes nothing shows what was loaded
        patch.setattr(script.Trainer, "step", lambda *_: None)
        state = torch.load(train("run", "--max-steps 6") / LAST, weights_only=True)
    assert (state["step"], state["epochs_done"], len(state["classes"])) == (6, 1, 6)
    assert_identical(state["state_dict"], model.state_dict())
    assert_identical(state["optimizer"]["state"], optimizer.state_dict()["state"])
    assert metrics(train("run"))[-1]["step"] == 10


@pytest.mark.parametrize("outputs", [6, 1000])
@pytest.mark.parametrize("name", ["start.pth", "start.safetensors"])
def test_weights_come_from_a_file_and_keep_a_head_that_fits(name, outputs, tiny, train, capsys):
    source = tiny_model("", outputs).state_dict()
    (torch.save if name.endswith("pth") else safetensors.torch.save_file)(source, name)
    run = train("run", "--lr 0 --max-steps 1 --weights", name)
    assert result(run)["flags"]["lr_schedule"] == "cosine"
    assert_identical(weights(run / LAST)["4.weight"], source["4.weight"])
    assert torch.equal(weights(run / LAST)["9.weight"], source["9.weight"]) == (outputs == 6)
    assert ("a new one replaces it" in capsys.readouterr().out) == (outputs != 6)
    Path(name).unlink()  # a resume does not need the file again
    assert metrics(train("run", "--lr 0 --weights", name))[-1]["step"] == 10


def test_weights_for_another_network_are_refused(tiny, train, capsys):
    torch.save({"conv1.weight": torch.zeros(1)}, "other.pth")
    assert "does not fit --arch" in refusal(capsys, train, "run", "--weights other.pth")


def test_weights_come_by_torchvisions_name(monkeypatch, tmp_path):
    source = torchvision.models.squeezenet1_1().state_dict()
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # already in the cache, so nothing is fetched
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(source, f"hub/checkpoints/{url.rpartition('/')[2]}")
    spec = {"arch": "squeezenet1_1", "outputs": 2, "image_size": 64}
    model = elastic_model.start_from("DEFAULT", spec, ["a", "b"], print)
    assert_identical(model.features[0].weight.data, source["features.0.weight"])
    assert model.classifier[1].out_channels == 2


def test_weights_come_from_hugging_face(train):
    source = safetensors.torch.load_file(needs_hub("timm/resnet18.a1_in1k"))
    run = train("run", "--weights timm/resnet18.a1_in1k --lr 0 --max-steps 1")
    assert_identical(weights(run / LAST)["layer4.1.conv2.weight"], source["layer4.1.conv2.weight"])


def test_auto_precision_looks_at_the_model(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    with torch.device("meta"):
        models = [torchvision.models.resnet18(), torchvision.models.shufflenet_v2_x0_5()]
    assert [choose_precision("auto", torch.device("cpu"), m) for m in models] == ["bf16", "fp32"]

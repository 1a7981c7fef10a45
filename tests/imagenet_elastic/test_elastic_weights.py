"""Starting from other people's weights, with the preprocessing that they were trained with."""

import json
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torchvision import models

import elastic_model
from elastic_architectures import build_model
from elastic_settings import new_run_values
from elastic_weight_sources import fetch_weights
from support import (
    ROOT,
    assert_identical,
    load_script,
    metrics,
    needs_hub,
    refusal,
    result,
    weights,
    words,
)
from support.elastic import CPU, LAST, predict, predictions, probabilities, saved, script
from support.shipping import write_noise
from support.tiny_model import tiny_model

FROZEN = "--lr 0 --max-steps 1"
IMAGENET = models.ResNet18_Weights.DEFAULT.meta["categories"]


def renamed(state, rename):
    return {rename(key): value for key, value in state.items()}


def prefixed(prefix):
    return lambda state: renamed(state, lambda key: prefix + key)


def beside_an_optimizer(state):
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(2, 2)}}, "param_groups": [{}]}
    return {"epoch": 3, "classifier_weights": state, "optimizer": optimizer}


KINDS = {
    "bare": dict,
    "state_dict": lambda state: {"state_dict": state, "epoch": 3},
    "model_state_dict": lambda state: {"model_state_dict": state, "loss": torch.tensor(0.1)},
    "beside its EMA": lambda state: {"model": state, "model_ema": {"w": torch.ones(2, 2)}},
    "any only key": beside_an_optimizer,
    "flags": lambda state: {"model": state, "args": Namespace(lr=0.1, data=Path("data"))},
    "numpy": lambda state: {"net": state, "best": np.float64(0.9), "losses": np.ones(3)},
    "DataParallel": prefixed("module."),
    "compiled": prefixed("_orig_mod."),
    "stacked": lambda state: {"state_dict": prefixed("model._orig_mod.module.")(state)},
    "inner wrapper": lambda state: renamed(state, lambda key: key.replace("4.", "4.module.")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_file_of_any_kind_loads(kind, tiny, train):
    source = tiny_model("", 6)
    torch.save(KINDS[kind](source.state_dict()), "start.pth")
    loaded = weights(train("run", FROZEN, "--weights start.pth") / LAST)
    for name, weight in source.named_parameters():
        assert_identical(loaded[name], weight.data)


@pytest.mark.parametrize("outputs", [6, 1000])
@pytest.mark.parametrize("name", ["start.safetensors", "pytorch_model.bin"])
def test_a_head_that_fits_is_kept(name, outputs, tiny, train, capsys):
    source = tiny_model("", outputs).state_dict()
    (torch.save if name.endswith("bin") else safetensors.torch.save_file)(source, name)
    run = train("run", FROZEN, "--weights", name)
    assert result(run)["flags"]["lr_schedule"] == "cosine"
    assert_identical(weights(run / LAST)["4.weight"], source["4.weight"])
    assert torch.equal(weights(run / LAST)["9.weight"], source["9.weight"]) == (outputs == 6)
    assert ("a new one replaces it" in capsys.readouterr().out) == (outputs != 6)
    Path(name).unlink()  # a resume does not need the file again
    assert metrics(train("run", "--lr 0 --weights", name))[-1]["step"] == 10


@pytest.mark.parametrize(
    ("outputs", "flags", "peaks"),
    [
        (1000, "", [0.02]),
        (1000, "--optimizer adamw", [1e-4, 1e-3]),
        (1000, "--optimizer adamw --lr 0.05", [0.05]),
        (1000, "--lr 0.05 --head-lr-factor 2", [0.05, 0.1]),
        (6, "--optimizer adamw", [1e-4]),
    ],
)
def test_only_a_new_head_learns_faster_and_a_given_rate_is_kept(outputs, flags, peaks, tiny, train):
    torch.save(tiny_model("", outputs).state_dict(), "start.pth")
    run = train("run", "--weights start.pth --warmup-epochs 0 --max-steps 1", flags)
    groups = saved(run)["optimizer"]["param_groups"]
    assert sorted({group["lr"] for group in groups}) == pytest.approx(peaks)
    assert groups[-1]["lr"] == pytest.approx(peaks[-1])
    assert metrics(run)[0]["lr"] == pytest.approx(peaks[0])


class Payload:
    def __reduce__(self):
        return open, ("opened", "w")


def test_files_that_are_refused_say_what_they_are(tiny, train, capsys):
    state = tiny_model("", 6).state_dict()
    *kept, _ = renamed(state, str).items()
    for content, cause in [
        (tiny_model("", 6), "pickled whole model"),
        ({"model": state, "extra": Payload()}, "could run code"),
        ({"student": state, "teacher": state}, "several state dicts (student, teacher)"),
        ({"epoch": 3}, "no state dict"),
        (dict(kept), "9.bias"),
        ({**state, "10.weight": torch.ones(1)}, "10.weight"),
    ]:
        torch.save(content, "file.pth")
        assert cause in refusal(capsys, train, "run", "--weights file.pth")
    assert not Path("opened").exists() and not Path("run").exists()


def test_a_file_of_another_architecture_names_the_arch(train, capsys):
    torch.save(models.shufflenet_v2_x0_5().state_dict(), "other.pth")
    message = refusal(capsys, train, "run", "-a squeezenet1_1 --weights other.pth")
    assert "does not fit --arch" in message and "fit --arch shufflenet_v2_x0_5" in message
    torch.save(models.googlenet(init_weights=False).state_dict(), "sides.pth")
    assert "--arch googlenet" in refusal(capsys, train, "run", "--weights sides.pth")


def test_a_checkpoint_and_its_export_bring_their_classes_and_preprocessing(tiny, train, folder):
    first = train("first", "--max-steps 1 --resize 50 --std 0.5 0.5 0.5")
    load_script("imagenet_elastic/export.py").main(words(first / LAST, "model.safetensors"))
    for output, source in {"a": first / LAST, "b": "model.safetensors"}.items():
        script.main(words(folder, CPU, FROZEN, "--output", output, "--weights", source))
        assert saved(output)["preprocessing"] == saved(first)["preprocessing"]
        assert_identical(saved(output)["state_dict"]["9.weight"], weights(first / LAST)["9.weight"])


def test_lightning_resnets_checkpoint_scores_here_as_it_did_there(folder):
    flags = "--image-size 32 --stem standard --batch-size 12 --max-steps 1"
    flags += " --device cpu --precision fp32"
    lightning = load_script("lightning_resnet/train.py").main
    theirs = lightning(words(flags, "--output theirs --imagenet-data-path", folder))
    with pytest.MonkeyPatch.context() as patch:  # or BatchNorm's statistics would move
        patch.setattr(script.Trainer, "step", lambda *_: None)
        ours = script.main(words(folder, CPU, FROZEN, "--weights", Path(theirs["checkpoint"])))
    assert ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=1e-4)


# torchvision


def test_every_torchvision_entry_keeps_its_validation_transform(monkeypatch):
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
    image = Image.open(write_noise("noise.png", 61, 37))
    for arch in models.list_models(module=models):
        for entry in models.get_model_weights(arch):
            args = script.parse_args(words("data -a", arch, "--weights", entry.name))
            ours = new_run_values(args, fetch_weights(entry.name, arch))["preprocessing"]
            pixels = ours.normalise(ours.val_transform()(image)[None])[0]
            torch.testing.assert_close(pixels, entry.transforms()(image), msg=str(entry))


def as_densenet_was_published(state):
    old = {f"{kind}{n}.": f"{kind}.{n}." for kind in ("norm", "conv") for n in (1, 2)}

    def rename(key):
        for now, then in old.items():
            key = key.replace(now, then) if "denselayer" in key else key
        return key

    return {key: value for key, value in renamed(state, rename).items() if "tracked" not in key}


@pytest.mark.parametrize("arch", ["googlenet", "densenet121", "mnasnet0_5"])
def test_a_name_and_its_file_give_torchvisions_model(arch, monkeypatch, tmp_path):
    options = {"init_weights": False} if arch == "googlenet" else {}
    state = models.get_model(arch, **options).state_dict()
    state = as_densenet_was_published(state) if arch == "densenet121" else state
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # already in the cache, so nothing is fetched
    path = Path("hub/checkpoints", Path(models.get_model_weights(arch).DEFAULT.url).name)
    path.parent.mkdir(parents=True)
    torch.save(state, path)

    def first_block(model):
        """Deep in a network with random weights, all inputs look alike."""
        outputs = []
        first = next(each for each in model.modules() if isinstance(each, torch.nn.Conv2d))
        first.register_forward_hook(lambda _, __, output: outputs.append(output))
        with torch.no_grad():
            return model.eval()(torch.linspace(-2, 2, 3072).view(1, 3, 32, 32)), outputs

    expected = first_block(models.get_model(arch, weights="DEFAULT"))
    for name in ("DEFAULT", str(path)):
        spec = {"arch": arch, "outputs": 1000, "image_size": 32}
        model = elastic_model.start_from(name, spec, IMAGENET, print)
        torch.testing.assert_close(first_block(model), expected, rtol=1e-4, atol=1e-4)
    assert fetch_weights(str(path), arch).preprocessing == fetch_weights("DEFAULT", arch)[2]


def test_training_by_path_keeps_googlenets_rescaled_input(train):
    torch.save(models.googlenet(init_weights=False).state_dict(), "renamed.pth")
    run = train("run", FROZEN, "-a googlenet --weights renamed.pth")
    assert elastic_model.restore_model(saved(run)).transform_input


def test_a_torchvision_vit_gets_resized_position_embeddings(train, folder, monkeypatch):
    def small_vit(_name, num_classes, image_size):
        return models.VisionTransformer(image_size, 8, 1, 2, 8, 8, num_classes=num_classes)

    monkeypatch.setattr(models, "get_model", small_vit)
    source = small_vit("", 6, 16).state_dict()
    torch.save(source, "vit.pth")
    run = train("run", FROZEN, "-a vit_b_16 --weights vit.pth")
    before, after = (each["encoder.pos_embedding"][0] for each in (source, weights(run / LAST)))
    assert len(after) == 1 + 4 * 4
    torch.testing.assert_close(after[[0, 1, 4, 13, 16]], before)  # the class token, the corners
    larger = script.main(words(folder, CPU, "--image-size 48 --evaluate", run / LAST))
    assert (larger["flags"]["image_size"], larger["val_count"]) == (48, 13)


# timm


def write_timm_folder(arch, file="model.safetensors", **options):
    """A folder in the hub's layout, with a tiny model and a preprocessing of its own."""
    torch.manual_seed(0)
    model = timm.create_model(arch, num_classes=7, **options).eval()
    for weight in model.parameters():  # some start at zero, and would hide the rest
        weight.data += 0.1 * torch.randn_like(weight)
    preprocessing = {"input_size": [3, 32, 32], "test_input_size": [3, 64, 64], "crop_pct": 0.9}
    preprocessing.update(interpolation="bicubic", mean=[0.5, 0.4, 0.3], std=[0.2, 0.3, 0.4])
    config = {"architecture": arch, "num_classes": 7, "model_args": options}
    Path("hub").mkdir()
    Path("hub/config.json").write_text(json.dumps({**config, "pretrained_cfg": preprocessing}))
    save = torch.save if file.endswith(".bin") else safetensors.torch.save_file
    save(model.state_dict(), f"hub/{file}")
    return model, timm.data.create_transform(**timm.data.resolve_data_config({}, preprocessing))


@torch.no_grad()
def timm_probabilities(model, transform, paths):
    images = [transform(Image.open(path).convert("RGB")) for path in paths]
    return model.eval()(torch.stack(images)).softmax(1)


FAMILIES = {
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 12, "depth": 1},
    "deit_tiny_distilled_patch16_224": {"img_size": 32, "embed_dim": 12, "depth": 1},
    "convnext_tiny": {"depths": [1, 1, 1, 1], "dims": [4, 4, 4, 8]},
    "test_efficientnet": {"file": "pytorch_model.bin"},
}


@pytest.mark.parametrize("arch", FAMILIES)
def test_a_timm_folder_predicts_as_timm_does_and_fine_tunes(arch, folder, capsys):
    model, transform = write_timm_folder(arch, **FAMILIES[arch])
    paths = [write_noise(f"{seed}.png", 61, 47, seed) for seed in range(3)]
    found = probabilities(predict(capsys, "hub", *paths, "--top 7"), "0123456")
    torch.testing.assert_close(found, timm_probabilities(model, transform, paths))

    job = words(folder, CPU, "--weights hub -b 12 --epochs 2 --output")
    whole = script.main([*job, "whole"])
    printed = capsys.readouterr().out
    assert "resize to 35, centre crop 32, bicubic, mean 0.5 0.4 0.3" in printed
    assert "optimizer: AdamW" in printed
    script.main([*job, "parts", "--max-steps", "1"])
    Path("hub").rename("gone")
    resumed = script.main(words(folder, CPU, "--output parts"))
    assert_identical(weights(resumed["checkpoint"]), weights(whole["checkpoint"]))
    lines = predict(capsys, Path(whole["checkpoint"]), folder / "val")
    validated = [float(row["confidence"]) for row in predictions("whole")]
    assert [line["probabilities"][0] for line in lines] == pytest.approx(validated, abs=1e-5)


def test_a_timm_vit_gets_timms_resized_position_embeddings(train):
    model, _ = write_timm_folder("vit_tiny_patch16_224", **FAMILIES["vit_tiny_patch16_224"])
    run = train("run", FROZEN, "--weights hub --image-size 64")
    model.set_input_size(64)
    assert_identical(weights(run / LAST)["pos_embed"], model.pos_embed.data)
    assert saved(run)["preprocessing"]["resize"] == 70


def test_a_timm_architecture_trains_from_scratch_with_its_own_preprocessing(folder):
    run = script.main(words(folder, CPU, "-a timm/test_vit --max-steps 1"))
    config = timm.get_pretrained_cfg("test_vit")
    flags = run["flags"]
    assert (flags["image_size"], flags["mean"]) == (config.input_size[1], list(config.mean))
    assert (flags["optimizer"], flags["lr"]) == ("adamw", 1e-3)
    timm.create_model("test_vit", num_classes=6).load_state_dict(weights(run["checkpoint"]))


def test_mistakes_with_timm_name_their_cause(train, capsys, monkeypatch):
    write_timm_folder("test_efficientnet")
    assert "leave --arch out" in refusal(capsys, train, "run", "--weights hub -a squeezenet1_1")
    assert "nearest are test_vit" in refusal(capsys, train, "run", "-a timm/test_vitt")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "timm", None)
        assert "pip install timm" in refusal(capsys, train, "run", "--weights hub")
    Path("hub/config.json").write_text('{"architecture": ')
    assert "config.json" in refusal(capsys, train, "run", "--weights hub")


def test_a_config_cannot_make_timm_open_another_file():
    options = {"pretrained": True, "checkpoint_path": "absent.pth"}
    assert build_model("test_efficientnet", 2, 32, False, options).num_classes == 2


def test_published_weights_predict_as_timm_does_and_need_no_timm(train, capsys, monkeypatch):
    source = safetensors.torch.load_file(needs_hub("timm/resnet18.a1_in1k"))
    model = timm.create_model("resnet18.a1_in1k")
    model.load_state_dict(source)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = [write_noise("noise.png", 333, 250), ROOT / "docs" / "cifar.png"]

    monkeypatch.setitem(sys.modules, "timm", None)
    lines = predict(capsys, "timm/resnet18.a1_in1k", *paths, "--top 1000")
    expected = timm_probabilities(model, transform, paths)
    torch.testing.assert_close(probabilities(lines, IMAGENET), expected, rtol=0, atol=1e-5)
    monkeypatch.delitem(sys.modules, "timm")
    run = train("run", FROZEN, "--weights timm/resnet18.a1_in1k")
    assert_identical(weights(run / LAST)["layer4.1.conv2.weight"], source["layer4.1.conv2.weight"])
    assert result(run)["flags"]["optimizer"] == "sgd" and "timm" not in sys.modules

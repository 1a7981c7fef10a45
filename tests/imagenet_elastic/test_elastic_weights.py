"""Starting from other people's weights, with the preprocessing that they were trained with."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import models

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
from support.elastic import (
    CPU,
    LAST,
    predict,
    predictions,
    probabilities,
    saved,
    script,
    write_noise,
)
from support.tiny_model import tiny_model

FROZEN = "--lr 0 --max-steps 1"
DEFAULT_LR, HEAD_FACTOR = 2e-4, 25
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
    for name, weight in source[:9].state_dict().items():
        assert_identical(loaded[name], weight)


@pytest.mark.parametrize("name", ["start.safetensors", "pytorch_model.bin"])
def test_a_head_of_unknown_classes_is_replaced_even_if_it_fits(name, tiny, train, capsys):
    source = tiny_model("", 6).state_dict()
    (torch.save if name.endswith("bin") else safetensors.torch.save_file)(source, name)
    run = train("run", FROZEN, "--weights", name)
    assert_identical(weights(run / LAST)["4.weight"], source["4.weight"])
    assert not weights(run / LAST)["9.weight"].any()
    assert "already know 0 of the classes" in capsys.readouterr().out
    Path(name).unlink()  # a resume does not need the file again
    assert metrics(train("run", "--lr 0 --weights", name))[-1]["step"] == 10


def write_classes(root, names):
    for name in names:
        for seed in range(2):
            write_noise(Path(root, name, f"{seed}.png"), 8, 8, seed + 2 * names.index(name))
    return Path(root)


@pytest.mark.parametrize(
    ("outputs", "rows"),
    [
        (12, {str(number): number for number in range(12)}),  # sorted, 10 comes before 2
        (12, {f"{number:03}": number for number in range(12)}),
        (1000, {"0": None, "1": None}),  # digits, and not ImageNet's first two classes
        (1000, {"n01440764": 0, "n03888257": 701, "other": None}),
        (1000, {"parachute": 701, "tench": 0}),
    ],
)
def test_a_row_is_kept_for_the_class_that_it_is_known_to_be(outputs, rows, tiny, train):
    source = tiny_model("", outputs).state_dict()
    torch.save(source, "start.pth")
    state = saved(train("run", FROZEN, "--weights start.pth", data=write_classes("data", [*rows])))
    for name, kept in zip(state["classes"], state["state_dict"]["9.weight"]):
        expected = torch.zeros(16) if rows[name] is None else source["9.weight"][rows[name]]
        assert_identical(kept, expected)


def test_our_checkpoint_keeps_its_rows_and_names_the_lost_classes(tiny, train, capsys):
    first = train("first", "--max-steps 2")  # ant, bee, cat, dog, eel, fox
    data = write_classes("data", ["aardvark", "cat", "fox"])
    second = weights(train("second", FROZEN, "--weights", first / LAST, data=data) / LAST)
    for key in ("9.weight", "9.bias"):
        assert_identical(second[key][1:], weights(first / LAST)[key][[2, 5]])
    assert "the data lacks ant, bee, dog, eel, which" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "kind", "peaks"),
    [
        ("", "AdamW", [DEFAULT_LR, HEAD_FACTOR * DEFAULT_LR]),
        ("--lr 0.001", "AdamW", [0.001]),
        ("--optimizer adamw --lr 0.05", "AdamW", [0.05]),
        ("--optimizer sgd", "SGD", [0.02]),
        ("--optimizer sgd --lr 0.05 --head-lr-factor 2", "SGD", [0.05, 0.1]),
    ],
)
def test_a_new_head_learns_faster_and_a_given_rate_is_kept(flags, kind, peaks, tiny, train):
    torch.save(tiny_model("", 1000).state_dict(), "start.pth")
    run = train("run", "--weights start.pth --warmup-epochs 0 --max-steps 1", flags)
    groups = saved(run)["optimizer"]["param_groups"]
    assert saved(run)["optimizer"]["class"] == kind
    assert sorted({group["lr"] for group in groups}) == pytest.approx(peaks)
    assert groups[-1]["lr"] == pytest.approx(peaks[-1])
    assert metrics(run)[0]["lr"] == pytest.approx(peaks[0])


def test_a_rate_that_was_meant_for_sgd_stops_and_asks(tiny, train, capsys):
    torch.save(tiny_model("", 6).state_dict(), "start.pth")
    assert "--optimizer sgd" in refusal(capsys, train, "run", "--weights start.pth --lr 0.002")


@pytest.mark.parametrize(("flags", "batches"), [("", 0), ("--no-freeze-bn", 10)])
def test_fine_tuning_freezes_batch_norm_and_does_not_flip(flags, batches, tiny, train):
    torch.save(tiny_model("", 6).state_dict(), "start.pth")
    run = train("run", "--weights start.pth", flags)
    assert weights(run / LAST)["1.num_batches_tracked"] == batches
    assert (result(run)["flags"]["scale"], result(run)["flags"]["hflip"]) == ([0.5, 1], 0)


def test_fine_tuning_sees_the_ends_of_tall_images(train, monkeypatch):
    """The classes differ only in the colour of the top, which a centre crop would cut off."""
    for label, name in enumerate(["red", "green"]):
        for seed in range(10):
            pixels = np.random.default_rng(seed).integers(100, 110, (160, 32, 3), np.uint8)
            pixels[:55, :, label] = 255
            Path("data", name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"data/{name}/{name}{seed}.png")
    monkeypatch.setattr(models, "get_model", partial(tiny_model, norm=False))
    torch.manual_seed(0)
    torch.save(tiny_model("", 6, norm=False).state_dict(), "start.pth")
    flags = "--weights start.pth --optimizer adamw --lr 0.02 --epochs 10"
    whole = train("whole", flags, data=Path("data"))
    assert (saved(whole)["preprocessing"]["resize"], result(whole)["top1"]) == (None, 100)
    cropped = train("cropped", flags, "--no-whole-image", data=Path("data"))
    assert saved(cropped)["preprocessing"]["resize"] and result(cropped)["top1"] < 100


class Payload:
    def __reduce__(self):
        return open, ("opened", "w")


def test_files_that_are_refused_say_what_they_are(tiny, train, capsys):
    state = tiny_model("", 6).state_dict()
    _, *kept = state.items()
    for content, cause in [
        (tiny_model("", 6), "pickled whole model"),
        ({"model": state, "extra": Payload()}, "could run code"),
        ({"student": state, "teacher": state}, "several state dicts (student, teacher)"),
        ({"epoch": 3}, "no state dict"),
        (dict(kept), "0.weight"),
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
    ours = script.main(words(folder, CPU, FROZEN, "--weights", Path(theirs["checkpoint"])))
    assert ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=1e-4)


# torchvision


def test_every_torchvision_entry_keeps_its_validation_transform(monkeypatch):
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
    image = Image.open(write_noise("noise.png", 61, 37))
    for arch in models.list_models(module=models):
        for entry in models.get_model_weights(arch):
            stated = script.sources.from_torchvision(entry.name, arch).settings
            args = script.Command(["--device", "cpu"]).for_model(stated)
            pixels = script.to_input(script.validation_transform(args)(image)[None], args)[0]
            torch.testing.assert_close(pixels, entry.transforms()(image), msg=str(entry))


def as_densenet_was_published(state):
    old = {f"{kind}{n}.": f"{kind}.{n}." for kind in ("norm", "conv") for n in (1, 2)}

    def rename(key):
        for now, then in old.items():
            key = key.replace(now, then) if "denselayer" in key else key
        return key

    return {key: value for key, value in renamed(state, rename).items() if "tracked" not in key}


@pytest.mark.parametrize("arch", ["googlenet", "densenet121", "mnasnet0_5"])
def test_a_name_and_its_file_give_torchvisions_model(arch, train, monkeypatch, tmp_path):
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
    data = write_classes("data", IMAGENET[:2])
    for output, name in {"by name": "DEFAULT", "by file": path}.items():
        run = train(Path(output), FROZEN, "-a", arch, "--weights", name, data=data)
        model, classes, _ = script.load_classifier(run / LAST)
        logits, outputs = first_block(model)
        rows = [IMAGENET.index(each) for each in classes]
        torch.testing.assert_close(logits, expected[0][:, rows], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(outputs, expected[1], rtol=1e-4, atol=1e-4)
    assert saved("by name")["preprocessing"] == saved("by file")["preprocessing"]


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
    assert "image_size 32, resize 35, interpolation bicubic, mean [0.5, 0.4, 0.3]" in printed
    assert "AdamW at learning rate" in printed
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


def test_mistakes_with_timm_name_their_cause(train, capsys):
    write_timm_folder("test_efficientnet")
    assert "leave --arch out" in refusal(capsys, train, "run", "--weights hub -a squeezenet1_1")
    assert "nearest are test_vit" in refusal(capsys, train, "run", "-a timm/test_vitt")
    Path("hub/config.json").write_text('{"architecture": ')
    assert "config.json" in refusal(capsys, train, "run", "--weights hub")


def edit_config(**changes):
    config = json.loads(Path("hub/config.json").read_text())
    Path("hub/config.json").write_text(json.dumps(config | changes))


def test_a_config_cannot_make_timm_open_another_file(train):
    model, _ = write_timm_folder("test_efficientnet")
    edit_config(model_args={"pretrained": True, "checkpoint_path": "absent.pth"})
    run = train("run", FROZEN, "--weights hub")
    assert_identical(weights(run / LAST)["conv_stem.weight"], model.conv_stem.weight.data)


@pytest.mark.parametrize(
    "view", [{"crop_mode": "squash"}, {"crop_mode": "border"}, {"input_size": [3, 32, 48]}]
)
def test_a_view_of_timm_that_we_cannot_match_is_refused_until_one_is_chosen(view, train, capsys):
    write_timm_folder("test_efficientnet")
    edit_config(**view)
    assert "--resize" in refusal(capsys, train, "run", "--weights hub")
    assert "--resize" in refusal(capsys, predict, capsys, "hub", write_noise("noise.png"))
    assert (
        saved(train("run", FROZEN, "--weights hub --resize 0"))["preprocessing"]["resize"] is None
    )


def test_a_model_that_caches_in_eval_mode_predicts_as_it_validated(train, folder, capsys):
    """TinyViT keeps its attention biases from the first pass, until it trains again."""
    write_timm_folder("tiny_vit_5m_224", embed_dims=[8] * 4, depths=[1] * 4, num_heads=[1] * 4)
    run = train("run", "--weights hub --optimizer adamw --lr 0.05 -b 12")
    validated = [float(row["confidence"]) for row in predictions(run)]
    lines = predict(capsys, run / LAST, folder / "val")
    assert [line["probabilities"][0] for line in lines] == pytest.approx(validated, abs=1e-5)


def test_published_weights_predict_as_timm_does(train, capsys):
    source = safetensors.torch.load_file(needs_hub("timm/resnet18.a1_in1k"))
    model = timm.create_model("resnet18.a1_in1k")
    model.load_state_dict(source)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = [write_noise("noise.png", 333, 250), ROOT / "docs" / "cifar.png"]

    lines = predict(capsys, "timm/resnet18.a1_in1k", *paths, "--top 1000")
    expected = timm_probabilities(model, transform, paths)
    torch.testing.assert_close(probabilities(lines, IMAGENET), expected, rtol=0, atol=1e-5)
    run = train("run", FROZEN, "--weights timm/resnet18.a1_in1k")
    assert_identical(weights(run / LAST)["layer4.1.conv2.weight"], source["layer4.1.conv2.weight"])
    assert result(run)["flags"]["optimizer"] == "adamw"


def test_timms_weights_keep_their_preprocessing_offline(train, monkeypatch):
    torch.save(timm.create_model("test_vit").state_dict(), "cached.bin")

    def only_the_weights(_repository, file):
        if file != "pytorch_model.bin":
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return "cached.bin"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", only_the_weights)
    flags = result(train("run", FROZEN, "--weights timm/test_vit.r160_in1k --image-size 160"))[
        "flags"
    ]
    config = timm.get_pretrained_cfg("test_vit.r160_in1k")
    assert (flags["resize"], flags["interpolation"]) == (160 // config.crop_pct, "bicubic")


def test_a_failed_download_gives_its_real_cause(train, monkeypatch, capsys):
    def unwritable(*_):
        raise PermissionError(13, "Permission denied", "cache")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unwritable)
    for name in ("timm/resnet18.a1_in1k", "somebody/model"):
        assert "Permission denied: 'cache'" in refusal(capsys, train, "run", "--weights", name)


def test_a_model_of_transformers_is_sent_to_timm(train, capsys):
    Path("resnet-50").mkdir()
    Path("resnet-50/config.json").write_text('{"architectures": ["ResNetForImageClassification"]}')
    safetensors.torch.save_file({"resnet.weight": torch.ones(2, 2)}, "resnet-50/model.safetensors")
    assert "--weights timm/resnet50.a1_in1k" in refusal(capsys, train, "run", "--weights resnet-50")


@pytest.mark.parametrize(
    "names",
    [[*"gfedcba"], dict(zip("6543210", "abcdefg")), dict(zip("abcdefg", range(6, -1, -1)))],
)
def test_a_configs_class_names_are_read_in_any_form(names):
    write_timm_folder("test_efficientnet")
    edit_config(label_names=names)
    assert script.load_classifier(Path("hub"))[1] == [*"gfedcba"]


def test_a_head_of_several_layers_starts_anew_and_all_else_is_loaded(train, monkeypatch):
    source = models.mobilenet_v3_small().state_dict()
    torch.save(source, "start.pth")

    def create_model(args, num_classes):
        model = script.build_arch(args, num_classes)
        model.classifier[0], model.classifier[3] = nn.Linear(576, 8), nn.Linear(8, num_classes)
        return model

    monkeypatch.setattr(script, "create_model", create_model)
    state = weights(train("run", FROZEN, "-a mobilenet_v3_small --weights start.pth") / LAST)
    assert_identical(state["features.12.0.weight"], source["features.12.0.weight"])
    assert state["classifier.0.weight"].any() and not state["classifier.3.weight"].any()

"""One tiny network, written in each layout, and the published DINOv2-small."""

import argparse
import datetime
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torchvision.transforms import Normalize

from support import assert_identical, load_script, messy_folder, needs_hub, refusal, result, words
from support.dino import LAST, MACHINE, as_transformers, reference_features, tiny_vit
from support.shipping import Preprocessing, torchvision_logits

script = load_script("dino_linear/train.py")
OTHER = tiny_vit(seed=1)
HEAD = {"mlp.0.weight": torch.zeros(4, 4)}


def backbone(source, flags="--image-size 32", **stated):
    """As a published or a stored head gets it."""
    command = script.Command(script.flags.build_parser(), words("--weights", source, flags))
    args = command.for_backbone(script.backbone_defaults(command, own=None) | stated)
    return script.Backbone(*script.load_network(None, args), args)


def normalise(pixels):
    return Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(pixels / 255)


class OfficialProbe(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, images):
        tokens, _ = reference_features(tiny_vit(version=2), images)
        return torch.nn.functional.linear(torch.cat(tokens, 1), **self.head)


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def dino_full(weights):
    return {
        "teacher": under("backbone.", weights) | under("head.", HEAD),
        "student": under("module.backbone.", OTHER) | under("module.head.", HEAD),
        "optimizer": {
            "state": {0: {"exp_avg": torch.ones(1)}},
            "param_groups": [{"lr": np.float64(1)}],
        },
        "args": argparse.Namespace(arch="vit_small"),
        "epoch": 100,
    }


def graphcore_full(weights):
    model = under("student.", OTHER) | under("teacher_head.", HEAD) | under("teacher.", weights)
    return {"model": {name: value.half() for name, value in model.items()}, "center": torch.ones(1)}


def dinov2_training(weights):
    def chunked(name):
        return re.sub(
            r"blocks\.(\d)", lambda found: f"blocks.{int(found[1]) // 2}.{found[1]}", name
        )

    tensors = {f"backbone.{chunked(name)}": value for name, value in weights.items()}
    return {"teacher": tensors | under("dino_head.", HEAD) | under("ibot_head.", HEAD)}


def as_timm(weights):
    names = {"register_tokens": "reg_token"}
    weights = {
        names.get(name, name).replace("w12", "fc1").replace("w3", "fc2"): value
        for name, value in weights.items()
        if name != "mask_token"
    }
    if "reg_token" in weights:
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    return weights


def as_transformers_in_memory(weights):
    """What `state_dict()` gives in transformers 5, which saves the older names."""
    parts = {f"attention.{name}": f"{name[0]}_proj" for name in ("query", "key", "value")}
    parts |= {"attention.output.dense": "attention.o_proj", "weights_out": "down_proj"}
    parts |= {"intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}
    if "mask_token" not in weights:
        parts["encoder.layer"] = "layers"
    renamed = {}
    for name, value in as_transformers(weights).items():
        for old, new in parts.items():
            name = name.replace(old, new)
        if "weights_in" in name:
            for part, half in zip(("gate_proj", "up_proj"), value.chunk(2)):
                renamed[name.replace("weights_in", part)] = half
        else:
            renamed[name] = value
    return renamed


LAYOUTS = {
    "flat": dict,
    "dino full": dino_full,
    "dino full with BatchNorm": lambda w: {"teacher": under("module.backbone.", w)},
    "graphcore full": graphcore_full,
    "graphcore linear": lambda w: {
        "model": under("backbone.", w) | under("linear_classifier.", HEAD)
    },
    "dinov2 training": dinov2_training,
    "timm": as_timm,
    "timm training": lambda w: {"state_dict": as_timm(OTHER), "state_dict_ema": as_timm(w)},
    "transformers": as_transformers,
    "transformers in memory": as_transformers_in_memory,
    "transformers task": lambda w: (
        under("dinov2.", as_transformers(w)) | under("classifier.", HEAD)
    ),
}
KINDS = {
    "dino": {},
    "dinov2": {"version": 2},
    "registers": {"version": 2, "registers": True},
    "giant": {"version": 2, "gated": True},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_reference_features(layout, kind):
    weights, images = tiny_vit(**KINDS[kind]), torch.randn(2, 3, 32, 32)
    torch.save(LAYOUTS[layout](weights), "weights.pth")
    tokens, patch_mean = reference_features(weights, images)
    features = backbone("weights.pth", "--image-size 32 --patch-mean")(images)
    torch.testing.assert_close(features, torch.cat([*tokens, patch_mean], 1), atol=1e-4, rtol=0)


def test_a_model_folder_the_student_and_the_native_size():
    Path("model").mkdir()
    safetensors.torch.save_file(as_transformers(OTHER), "model/model.safetensors")
    torch.save(dino_full(tiny_vit()), "full.pth")
    images = torch.randn(2, 3, 24, 24)
    expected = torch.cat(reference_features(OTHER, images)[0][-2:], 1)
    for source in ("model", "full.pth"):
        network = backbone(source, "--image-size 24 --n_last_blocks 2 --checkpoint_key student")
        torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=0)
    assert not any(layer.training for layer in network.train().modules())


def test_dino_interleaves_one_class_token_with_the_patch_mean():
    torch.save(OTHER, "weights.pth")
    images = torch.randn(2, 3, 32, 32)
    tokens, patch_mean = reference_features(OTHER, images)
    features = backbone("weights.pth", "--image-size 32 --n_last_blocks 1 --patch-mean")(images)
    torch.testing.assert_close(
        (features[:, ::2], features[:, 1::2]), (tokens[-1], patch_mean), atol=1e-4, rtol=0
    )


def test_a_file_from_numpy_1_opens_and_exports_as_plain_tensors():
    torch.save(dino_full(OTHER), "new.pth")
    with zipfile.ZipFile("new.pth") as new, zipfile.ZipFile("old.pth", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    load_script("dino_linear/export_backbone.py").main(["old.pth", "plain.pth"])
    assert_identical(torch.load("plain.pth", weights_only=True), OTHER)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (
            {"state_dict": {"module.linear.weight": torch.ones(1)}},
            "",
            "seems to contain a linear head",
        ),
        ({"bn1.running_mean": torch.ones(1)}, "", "a convolutional network"),
        ({"made": datetime.date.today()}, "", "datetime.date, which is not safe"),
        (
            {k: v for k, v in OTHER.items() if k != "blocks.2.norm1.bias"},
            "",
            "lacks blocks.2.norm1.bias",
        ),
        ({**OTHER, "dist_token": torch.ones(1)}, "", "unexpected dist_token"),
        ({"teacher": OTHER}, "--checkpoint_key student", "--checkpoint_key student"),
        (OTHER, "--arch vit_small", "384 wide"),
        (OTHER, "--patch_size 16", "--patch_size"),
        (OTHER, "--image-size 30", "multiple of the patch"),
        (OTHER, "--n_last_blocks 5", "--n_last_blocks"),
        (OTHER, "--pretrained_weights weights/typo.pth", "weights/typo.pth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_or_a_contradiction_stops_the_run(content, flags, cause, folder, capsys):
    torch.save(content, "weights.pth")
    base = f"{MACHINE} --pretrained_weights weights.pth --image-size 32 --data_path"
    assert cause in refusal(capsys, script.main, words(base, folder, flags))


@pytest.mark.parametrize("size", [224, 112])
def test_the_published_weights_give_the_official_codes_features(size):
    needs_hub("facebook/dinov2-small")
    recorded = np.load(Path(__file__).with_name("dinov2_small.npz"))
    images = normalise(torch.tensor(recorded[f"pixels_{size}"]))
    tokens = recorded[f"class_tokens_{size}"].reshape(2, -1)
    for flag, expected in (("", tokens), ("--patch-mean", recorded[f"patch_mean_{size}"])):
        features = backbone("facebook/dinov2-small", f"--image-size {size} {flag}")(images).numpy()
        error = features[:, -expected.shape[1] :] - expected
        assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(expected)


def test_a_new_run_antialiases_as_timm_does_but_only_below_224_pixels():
    path = needs_hub("facebook/dinov2-small")
    recorded = np.load(Path(__file__).with_name("dinov2_small.npz"))
    images = normalise(torch.tensor(recorded["pixels_224"]))
    usual = backbone(path, "", antialias=True)(images).numpy()
    expected = recorded["class_tokens_224"].reshape(2, -1)
    assert np.linalg.norm(usual - expected) < 1e-4 * np.linalg.norm(expected)

    weights = as_timm(load_script("dino_linear/weights.py").read_vit(Path(path), "teacher"))
    theirs = timm.create_model(
        "vit_small_patch14_dinov2",
        True,
        pretrained_cfg_overlay={"state_dict": weights},
        img_size=56,
    )
    ours = backbone(path, "--image-size 56 --n_last_blocks 1", antialias=True)
    small = images[:, :, ::4, ::4]
    torch.testing.assert_close(ours(small), theirs.eval()(small), atol=1e-3, rtol=0)


def test_only_a_new_run_antialiases_and_its_cache_is_its_own(train, folder):
    torch.save(tiny_vit(version=2), "vit.pth")
    new = train("new", "--image-size 16 --lr 0.1")
    saved = torch.load(new / LAST, weights_only=True)
    torch.save(saved["state_dict"], "bare.pth")
    del saved["fingerprint"], saved["settings"]["antialias"], saved["features"]["antialias"]
    torch.save({**saved, "format_version": 3, "trained_on": {"count": 24}}, "released.pth")

    paths = sorted(folder.glob("val/*/*"))
    labels = torch.tensor([messy_folder.CLASSES.index(path.parent.name) for path in paths])
    logits = torchvision_logits(
        OfficialProbe(saved["state_dict"]), paths, Preprocessing(16, 18, "bicubic")
    )
    official = pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=3e-6)
    for name in ("bare", "released"):
        scored = train(name, f"--image-size 16 --evaluate {name}.pth")
        assert result(scored)["val_loss"] == official
    again = train("again", "--image-size 16 --evaluate new")
    assert result(again)["val_loss"] == result(new)["val_loss"] != official


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("bf16", 0.03)])
@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tuning_for_speed_keeps_the_official_features(name, precision, tolerance):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs cuda")
    needs_hub("facebook/dinov2-small")
    recorded = np.load(Path(__file__).with_name("dinov2_small.npz"))
    flags = f"--image-size 112 --precision {precision} --device {name}"
    network = backbone("facebook/dinov2-small", flags)
    script.job.set_up_device(name)
    extractor = script.Extractor(network, script.validation_transform(network.args))
    features = extractor(torch.tensor(recorded["pixels_112"])).cpu().numpy()
    expected = recorded["class_tokens_112"].reshape(2, -1)
    assert np.linalg.norm(features - expected) < tolerance * np.linalg.norm(expected)

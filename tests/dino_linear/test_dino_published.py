"""Model folders and Hugging Face names, with the preprocessing and settings that come with them."""

import csv
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms

from support import load_script, needs_hub, refusal, weights, words
from support.dino import LAST, MACHINE, as_transformers, reference_features, tiny_vit
from support.shipping import write_noise

main = load_script("dino_linear/train.py").main
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
VIT = {"model_type": "vit", "num_attention_heads": 8, "layer_norm_eps": 0.01}
COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
BICUBIC = transforms.InterpolationMode.BICUBIC


@pytest.fixture
def images():
    """Four images in data/, none of them square, in the order in which they are extracted."""
    names = [f"data/{split}/{name}/x.png" for split in ("train", "val") for name in "ab"]
    return [Image.open(write_noise(name, 90, 70, seed)) for seed, name in enumerate(names)]


def probe(source, *flags):
    flags = [MACHINE, "--data_path data --lr 0.01 --epochs 1 --output run", *flags]
    return main(words("--pretrained_weights", source, *flags))


def features(source, *flags):
    for earlier in ("cache", "run"):
        shutil.rmtree(earlier, ignore_errors=True)
    probe(source, *flags)
    (path,) = Path("cache").glob("*/features.bin")
    return torch.from_numpy(np.fromfile(path, "<f4")).view(4, -1)


def assert_near(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def pixels(images, colours, *steps):
    normalise = transforms.Normalize(colours["image_mean"], colours["image_std"])
    transform = transforms.Compose([*steps, transforms.ToTensor(), normalise])
    return torch.stack([transform(image) for image in images])


def write_folder(name, config, processor=None, version=1):
    folder = Path(name)
    folder.mkdir(parents=True)
    save_file(as_transformers(tiny_vit(version)), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {
        name: f"model-0000{1 + number % 2}.safetensors" for number, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("processor", "flags", "steps"),
    [
        ({"size": 24}, "", [transforms.Resize((24, 24))]),
        ({"size": {"height": 24, "width": 24}}, "--image-size 32", [transforms.Resize((32, 32))]),
        (
            {"size": {"height": 24, "width": 24}, "do_center_crop": True, "crop_size": 24},
            "",
            [transforms.Resize((24, 24))],
        ),
        ({"size": 24}, "--resize 30", [transforms.Resize(30), transforms.CenterCrop(24)]),
        (
            {"size": {"shortest_edge": 29}, "do_center_crop": True, "crop_size": 24, "resample": 3},
            "",
            [transforms.Resize(29, BICUBIC), transforms.CenterCrop(24)],
        ),
    ],
)
def test_a_vit_takes_its_heads_epsilon_and_preprocessing(processor, flags, steps, images):
    folder = write_folder("model", VIT, processor | COLOURS)
    tokens, _ = reference_features(tiny_vit(), pixels(images, COLOURS, *steps), heads=8, eps=0.01)
    for source in (folder, folder / "model.safetensors"):
        assert_near(features(source, flags), torch.cat(tokens, 1))


@pytest.mark.parametrize(
    ("name", "config", "processor"),
    [
        ("model", {"model_type": "dinov2"}, COLOURS),
        ("dino-vits8", {}, COLOURS),
        ("model", {"architectures": ["ViTModel"]}, IMAGENET | {"size": 224}),
    ],
)
def test_dino_keeps_its_own_crop_but_takes_the_configs_colours(name, config, processor, images):
    version = 2 if config.get("model_type") else 1
    folder = write_folder(name, VIT | config, {"size": 24} | processor, version)
    for flag, resize in (("", 37), ("--whole-image", (32, 32))):
        steps = transforms.Resize(resize, BICUBIC), transforms.CenterCrop(32)
        tokens, _ = reference_features(
            tiny_vit(version), pixels(images, processor, *steps), heads=8
        )
        assert_near(features(folder, "--image-size 32", flag), torch.cat(tokens, 1))


def test_the_checkpoint_keeps_the_preprocessing_for_every_script(images, capsys):
    folder = write_folder("model", VIT, {"size": 24} | COLOURS)
    rows = features(folder)
    assert "resize None, interpolation bilinear, mean [0.5, 0.4, 0.3]" in capsys.readouterr().out
    expected = torch.nn.functional.linear(rows[2:], **weights(f"run/{LAST}"))
    load_script("dino_linear/export_backbone.py").main(["model", "plain.pth"])
    advised = capsys.readouterr().out.partition("use it with")[2]
    for config in folder.glob("*.json"):
        config.unlink()

    again = main(words(MACHINE, f"--cache_dir new --data_path data --evaluate run/{LAST}"))
    loss = torch.nn.functional.cross_entropy(expected, torch.tensor([0, 1]))
    assert again["val_loss"] == pytest.approx(loss.item(), abs=1e-5)
    capsys.readouterr()
    load_script("dino_linear/predict.py").main(words(f"run/{LAST} data/val --device cpu"))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    confidences = expected.softmax(1).amax(1).tolist()
    assert [line["probabilities"][0] for line in lines] == pytest.approx(confidences, abs=1e-5)
    load_script("dino_linear/export.py").main([f"run/{LAST}", "out.safetensors"])
    about = json.loads(Path("out.json").read_text())
    assert (about["image_size"], about["resize"], about["std"]) == (24, None, [0.2, 0.3, 0.4])
    assert_near(features("plain.pth", advised), rows)


def test_shards_load_and_a_missing_one_is_named(images, capsys):
    folder = write_folder("model", VIT, {"size": 24})
    whole = features(folder)
    assert_near(features(shard(folder)), whole)
    (folder / "model-00002.safetensors").unlink()
    assert "model-00002.safetensors, which is missing" in refusal(
        capsys, probe, folder, "--output b"
    )


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("config.json", "{", "config.json is damaged"),
        ("config.json", '{"model_type": "vit", "hidden_act": "relu"}', "hidden_act"),
        ("config.json", '{"architecture": "no_such_net"}', "has no no_such_net"),
        ("preprocessor_config.json", '{"size": {"height": 24, "width": 32}}', "only squares"),
        ("preprocessor_config.json", '{"image_mean": [0.5, 0.5]}', "damaged"),
        ("model.safetensors", "cut", "damaged"),
    ],
)
def test_a_folder_that_cannot_be_followed_is_refused(file, text, cause, images, capsys):
    (write_folder("model", VIT) / file).write_text(text)
    assert cause in refusal(capsys, probe, "model")


TINY_VIT = {"img_size": 32, "embed_dim": 64, "depth": 2, "num_heads": 2}
TIMM_MODELS = {
    "vit_small_patch16_dinov3": TINY_VIT,
    "vit_base_patch16_clip_224": TINY_VIT,
    "vit_base_patch16_siglip_224": TINY_VIT,
    "convnext_atto": {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16]},
    "test_resnet": {},
    "tiny_vit_5m_224": {"depths": [1] * 4, "embed_dims": [8, 8, 16, 16], "num_heads": [1] * 4},
}


def write_timm(architecture):
    """A tiny model in the layout of timm's own repositories."""
    torch.manual_seed(0)
    options = TIMM_MODELS[architecture]
    overlay = {"input_size": (3, 32, 32), "test_input_size": (3, 64, 64), "crop_pct": 0.9}
    model = timm.create_model(architecture, pretrained_cfg_overlay=overlay, **options)
    for weight in model.parameters():  # some start at zero, which would hide their layers
        weight.data += 0.05 * torch.randn_like(weight)
    timm.models.save_for_hf(model, "model", model_args=options, safe_serialization=True)
    return model.eval()


def timm_pixels(model, images):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return torch.stack([transform(image) for image in images])


@pytest.mark.parametrize("architecture", TIMM_MODELS)
@torch.no_grad()
def test_a_timm_backbone_gives_timms_pooled_features(architecture, images, capsys):
    model = write_timm(architecture)
    tokens = model.forward_features(timm_pixels(model, images))
    with torch.enable_grad():
        assert_near(features("model"), model.forward_head(tokens, pre_logits=True))
    again = main(words(MACHINE, f"--cache_dir new --data_path data --evaluate run/{LAST}"))
    assert again["val_loss"] == json.loads(Path("run/result.json").read_text())["val_loss"]

    tensors = load_file("model/model.safetensors")
    del tensors[max(name for name in tensors if name.endswith("bias"))]
    save_file(tensors, "short.safetensors")
    Path("short.safetensors").replace("model/model.safetensors")
    assert "Missing key" in refusal(capsys, probe, "model", "--output other")


@pytest.mark.parametrize("architecture", ["vit_small_patch16_dinov3", "vit_base_patch16_clip_224"])
def test_a_timm_vit_also_gives_class_tokens_and_takes_another_size(architecture, images):
    model = write_timm(architecture)
    tokens = model.forward_features(timm_pixels(model, images)).detach()
    expected = torch.cat([tokens[:, 0], tokens[:, model.num_prefix_tokens :].mean(1)], 1)
    assert_near(features("model", "--n_last_blocks 2 --patch-mean")[:, 64:], expected)
    assert features("model", "--image-size 48").shape == (4, 64)


@pytest.mark.parametrize(
    ("crop_mode", "crop_pct"), [("center", 0.9), ("squash", 1), ("squash", 0.9), ("border", 1)]
)
def test_the_pixels_are_timms_or_the_weights_are_refused(crop_mode, crop_pct, images, capsys):
    config = {"input_size": (3, 32, 32), "crop_mode": crop_mode, "crop_pct": crop_pct}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=config, num_classes=0).eval()
    timm.models.save_for_hf(model, "model", safe_serialization=True)
    if crop_mode == "center" or (crop_mode, crop_pct) == ("squash", 1):
        assert_near(features("model"), model(timm_pixels(model, images)).detach())
    else:
        assert "--resize" in refusal(capsys, probe, "model")
        assert probe("model", "--resize 36")["flags"]["resize"] == 36


def test_a_processor_that_squashes_and_then_crops_is_refused(images, capsys):
    processor = {"size": {"height": 32, "width": 32}, "do_center_crop": True, "crop_size": 24}
    assert "--resize" in refusal(capsys, probe, write_folder("model", VIT, processor))
    assert probe("model", "--whole-image")["flags"]["image_size"] == 24


def test_predict_gives_the_answers_of_a_model_that_caches_on_its_first_pass(images, capsys):
    """TinyViT keeps its attention biases from the first pass in eval mode."""
    write_timm("tiny_vit_5m_224")
    probe("model", "--lr 1")
    with Path("run/predictions.csv").open(newline="") as file:
        expected = [float(row["confidence"]) for row in csv.DictReader(file)]
    capsys.readouterr()
    load_script("dino_linear/predict.py").main(words(f"run/{LAST} data/val --device cpu"))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["probabilities"][0] for line in lines] == pytest.approx(expected, abs=1e-5)


def test_a_family_that_timm_loads_loosely_is_still_strict(images, capsys):
    timm.models.save_for_hf(timm.create_model("dla46_c"), "model", safe_serialization=True)
    tensors = load_file("model/model.safetensors")
    del tensors["base_layer.0.weight"]
    save_file(tensors, "short.safetensors")
    Path("short.safetensors").replace("model/model.safetensors")
    assert "lack base_layer.0.weight" in refusal(capsys, probe, "model")


def test_a_convolutional_network_has_no_class_tokens(images, capsys):
    write_timm("test_resnet")
    assert "no class token" in refusal(capsys, probe, "model", "--n_last_blocks 4")


class Hub(BaseHTTPRequestHandler):
    """Serves hub/<owner>/<name>/ as Hugging Face serves a repository."""

    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        file = Path("hub", repository, rest.partition("/")[2])
        status, headers, body = 404, {"X-Repo-Commit": "a" * 40}, b""
        if repository == "someone/gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif not Path("hub", repository).is_dir():
            headers = {"X-Error-Code": "RepoNotFound"}
        elif file.is_file():
            status, body = 200, file.read_bytes()
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        else:
            headers["X-Error-Code"] = "EntryNotFound"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    """huggingface_hub's constants, pointed at a server on this machine and at an empty cache."""
    server, constants = HTTPServer(("127.0.0.1", 0), Hub), huggingface_hub.constants
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub_cache").resolve()))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield constants
    server.shutdown()
    server.server_close()


def test_a_name_gives_its_folders_features_and_then_needs_no_network(hub, images):
    expected = features(shard(write_folder("hub/someone/vit", VIT, {"size": 24} | COLOURS)))
    assert_near(features("someone/vit"), expected)
    hub.HF_HUB_OFFLINE = True
    assert_near(features("someone/vit"), expected)


def test_gated_missing_empty_and_offline_repositories_each_get_their_cause(hub, images, capsys):
    Path("hub/someone/empty").mkdir(parents=True)
    assert "is gated" in refusal(capsys, probe, "someone/gated")
    assert "not found" in refusal(capsys, probe, "someone/typo")
    assert "contains no model.safetensors" in refusal(capsys, probe, "someone/empty")
    hub.HF_HUB_OFFLINE = True
    assert "offline" in refusal(capsys, probe, "someone/vit")


def test_offline_only_dino_does_without_its_config(hub, images, capsys):
    for name in ("someone/vit", "someone/rad-dino", "facebook/dino-vits8"):
        write_folder(f"hub/{name}", VIT, COLOURS)
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    hub.HF_HUB_OFFLINE = True
    assert "config.json" in refusal(capsys, probe, "someone/vit")
    assert "config.json" in refusal(capsys, probe, "someone/rad-dino")
    assert (
        probe("facebook/dino-vits8", "--image-size 24")["flags"]["mean"] == IMAGENET["image_mean"]
    )


def test_offline_timms_registry_stands_in_for_its_config(hub, images):
    name = "test_resnet.r160_in1k"
    model = timm.create_model(name).eval()
    timm.models.save_for_hf(model, f"hub/timm/{name}", safe_serialization=True)
    huggingface_hub.hf_hub_download(f"timm/{name}", "model.safetensors")
    hub.HF_HUB_OFFLINE = True
    tokens = model.forward_features(timm_pixels(model, images))
    assert_near(features(f"timm/{name}"), model.forward_head(tokens, pre_logits=True).detach())


def test_a_cache_that_cannot_be_written_is_named(hub, images, capsys):
    write_folder("hub/someone/vit", VIT)
    Path("hub_cache").write_text("a file")
    message = refusal(capsys, probe, "someone/vit")
    assert "hub_cache" in message and "offline" not in message


def test_a_convolutional_network_of_transformers_is_pointed_to_timm(images, capsys):
    folder = write_folder("model", {"model_type": "resnet"}, {"size": 224})
    tensors = {"resnet.embedder.embedder.normalization.running_mean": torch.ones(1)}
    save_file(tensors, folder / "model.safetensors")
    assert "timm/resnet50" in refusal(capsys, probe, folder)


@pytest.mark.slow
def test_googles_vit_gives_the_features_that_transformers_gave(images):
    """Recorded from transformers 5.27.1: ViTImageProcessorPil, then ViTModel's last class token."""
    needs_hub("google/vit-base-patch16-224")
    recorded = torch.from_numpy(np.load(Path(__file__).with_name("google_vit_base.npy")))
    assert_near(features("google/vit-base-patch16-224", "--n_last_blocks 1"), recorded)


def test_a_published_timm_backbone_gives_timms_features(images):
    needs_hub("timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    assert_near(features("timm/resnet18.a1_in1k"), model(timm_pixels(model, images)).detach())

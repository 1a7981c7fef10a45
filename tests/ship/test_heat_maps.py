"""Heat maps: of networks whose evidence is known, through transforms whose geometry is known."""

import gzip
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision import models
from torchvision.transforms import v2

import vision_recipes
from vision_recipes.ship.classifier import Classifier
from vision_recipes.ship.heat_maps import find_view, heat_map

from support import STORED
from support.shipping import write_noise

RED, GREEN = 0, 1
CROP = v2.Compose([v2.Resize(72), v2.CenterCrop(64)])
GEOMETRIES = {
    "centre crop": CROP,
    "squashed": v2.Resize((64, 64)),
    "wide": v2.Resize((48, 96)),
    "padded": lambda image: ImageOps.pad(image, (96, 96), color="white"),
    "corner": lambda image: image.crop((60, 10, 220, 130)),
    "flipped": lambda image: CROP(ImageOps.mirror(image)),
    "turned": lambda image: CROP(image.transpose(Image.Transpose.ROTATE_90)),
}


def classifier_of(network, geometry=CROP):
    def answer(pixels):
        logits = network(pixels / 255)
        return logits, logits.softmax(1)

    transform = v2.Compose([geometry, v2.PILToTensor()])
    return Classifier(["red", "green", "blue"], network.eval(), transform, answer)


def colour_counter():
    """Each class's logit is the amount of its colour."""
    layers = [nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 3, 1, bias=False)]
    for layer in layers:
        nn.init.dirac_(layer.weight)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def marked(red=(100, 40), green=(150, 100)):
    """A grey image of 240 by 150, with squares of side 16 at these centres."""
    image = Image.new("RGB", (240, 150), "grey")
    for colour, (x, y) in {"red": red, "lime": green}.items():
        image.paste(colour, (x - 8, y - 8, x + 8, y + 8))
    return image


def centre(heat):
    rows, columns = np.indices(heat.shape) + 0.5
    return [np.average(each, weights=heat * (heat > 0.5)) for each in (columns, rows)]


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_each_class_is_found_at_its_place_in_the_original(geometry):
    classifier = classifier_of(colour_counter(), GEOMETRIES[geometry])
    for label, place in {RED: (100, 40), GREEN: (150, 100)}.items():
        heat = heat_map(classifier, marked(), label)
        assert (heat.shape, heat.dtype, heat.min(), heat.max()) == ((150, 240), np.float32, 0, 1)
        assert centre(heat) == pytest.approx(place, abs=1)


def test_what_the_crop_cut_off_is_zero():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(144, 288, 3), dtype="u1"))
    seen = heat_map(classifier_of(colour_counter()), image, RED) > 0
    assert Image.fromarray(seen).getbbox() == (80, 8, 208, 136)


@pytest.mark.parametrize(
    "finish",
    [
        v2.PILToTensor(),
        lambda image: torch.from_numpy(np.array(image)),  # channels last
        v2.Compose([v2.Grayscale(), v2.PILToTensor()]),
        lambda image: v2.Normalize([99, 120, 140], [50, 60, 70])(v2.PILToTensor()(image).float()),
    ],
)
def test_the_view_of_any_size_is_the_centre_crop(finish):
    sizes = np.random.default_rng(0).integers(20, 500, size=(5, 2)).tolist()
    for width, height in [*sizes, (1, 1), (3, 2), (2000, 40)]:
        view = find_view(lambda image: finish(CROP(image)), (width, height))
        assert view.shape == (64, 64)
        if min(width, height) >= 20:
            half = min(width, height) * 32 / 72
            corners = [[width / 2 + step, height / 2 + step, 1] for step in (-half, half)]
            assert corners @ view.matrix == pytest.approx(np.array([[0, 0], [64, 64]]), abs=1.5)


@pytest.mark.parametrize("after", [ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert])
def test_a_transform_that_hides_its_geometry_is_refused(after):
    classifier = classifier_of(colour_counter(), lambda image: after(CROP(image)))
    with pytest.raises(ValueError, match="cannot be placed"):
        heat_map(classifier, marked(), RED)


NETWORKS = {
    "convnext": lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), ls_init_value=1),
    "mobilenet": lambda: timm.create_model("test_efficientnet"),
    "vit with registers": lambda: VisionTransformer(
        64, 8, embed_dim=16, depth=2, num_heads=2, reg_tokens=4
    ),
    "torchvision's vit": lambda: models.VisionTransformer(64, 8, 2, 2, 16, 16),
    "swin": lambda: models.SwinTransformer([4, 4], 8, [1, 1], [1, 1], [4, 4]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_frozen_network_of_any_layout_shows_the_only_thing_in_an_image(name):
    torch.manual_seed(0)
    network = NETWORKS[name]().requires_grad_(False)
    for key, weight in network.named_parameters():
        if "pos_embed" in key:  # or empty patches would differ too
            weight.zero_()
        elif "head" in key and weight.ndim == 2:  # torchvision's starts at zero
            weight.normal_()
    image = Image.new("RGB", (240, 150))
    image.paste("red", (154, 42, 170, 58))
    classifier = classifier_of(network)
    label = int(classifier.answer(classifier.transform(image)[None])[0].argmax())
    assert centre(heat_map(classifier, image, label)) == pytest.approx((162, 50), abs=16)


def test_the_callers_mode_and_threads_change_nothing_and_nothing_is_left_behind():
    classifier = classifier_of(colour_counter())
    expected = heat_map(classifier, marked(), RED)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert np.array_equal(heat_map(classifier, marked(), RED), expected)
            assert not torch.is_grad_enabled()
    with ThreadPoolExecutor(4) as pool:
        maps = pool.map(lambda _: heat_map(classifier, marked(), RED), range(8))
    assert all(np.array_equal(each, expected) for each in maps)
    assert all(each.grad is None and each.requires_grad for each in classifier.network.parameters())
    assert not any(each.training or each._forward_hooks for each in classifier.network.modules())


def test_a_blank_image_has_no_evidence():
    assert not heat_map(classifier_of(colour_counter()), Image.new("RGB", (90, 70)), RED).any()


def test_a_network_without_a_grid_is_refused():
    classifier = classifier_of(nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 3)))
    with pytest.raises(ValueError, match="needs gradients through convolutions"):
        heat_map(classifier, marked(), RED)


@pytest.mark.parametrize("example", ["imagenet_elastic", "lightning_resnet", "dino_linear"])
def test_a_run_gives_a_map_of_the_upright_image(example, run_of):
    model = vision_recipes.load(run_of(example))
    path = write_noise("turned.png", width=90, height=40, orientation=6)
    heat = model.heat_map(path)
    assert (heat.shape, heat.max()) == ((90, 40), 1)
    assert not heat[:24].any() and not heat[-24:].any()  # outside the central square
    assert np.array_equal(heat, model.heat_map(ImageOps.exif_transpose(Image.open(path))))


@pytest.mark.parametrize("example", ["cifar_resnet", "caffe2_port"])
def test_the_examples_without_folders_give_a_map_of_their_centre(example):
    run = shutil.copytree(STORED / "v4" / example, Path("run"))
    for packed in run.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    model = vision_recipes.load(run)
    torch.manual_seed(0)
    for weight in model.evidence.args[0].network.parameters():
        if weight.ndim > 1:  # a stored run's are mostly zero, so that its file is small
            nn.init.kaiming_normal_(weight)
    heat = model.heat_map(write_noise("long.png", width=900, height=30))
    assert (heat.shape, heat.max()) == ((30, 900), 1)
    assert not heat[:, :435].any() and not heat[:, 465:].any()

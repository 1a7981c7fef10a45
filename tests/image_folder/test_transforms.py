import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision import models, transforms
from torchvision.transforms._presets import ImageClassification

from image_folder import (
    PictureDataset,
    Pictures,
    Preprocessing,
    load_picture,
    normalise,
    train_transform,
    val_transform,
)
from image_folder.transforms import random_box
from support import assert_identical

SHAPES = [(500, 375), (333, 500), (61, 47), (224, 224), (640, 33)]
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.5)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def landscape(width, height):
    """Smooth, so that resampling matters little, but different everywhere and in each direction."""
    return noise(6, 5).resize((width, height), Image.Resampling.BICUBIC)


def distance(actual, expected):
    return (actual.float() - expected.float()).abs().mean().item()


@pytest.mark.parametrize("shape", [(500, 375), (90, 400), (2000, 30), (7, 5)])
def test_crops_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    image, stock = Image.new("1", shape), transforms.RandomResizedCrop(8)
    draws = np.array([stock.get_params(image, stock.scale, stock.ratio) for _ in range(1500)])
    top, left, rows, columns = draws.T
    expected = [left, top, columns, rows, columns * rows, columns / rows]
    left, top, right, bottom = np.array([random_box(*shape) for _ in range(1500)]).T
    columns, rows = right - left, bottom - top
    assert (right <= shape[0]).all() and (bottom <= shape[1]).all()
    for ours, theirs in zip([left, top, columns, rows, columns * rows, columns / rows], expected):
        assert ks_2samp(ours, theirs).statistic < 0.07  # chance exceeds this once in 800


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_training_image_is_its_box_resized_as_by_pillow_and_flipped_half_the_time(interpolation):
    image, flips = noise(90, 70), 0
    method = Image.Resampling[interpolation.upper()]
    transform = Preprocessing.default(32, interpolation).train_transform()
    for seed in range(100):
        torch.manual_seed(seed)
        crop = image.crop(random_box(90, 70))
        crop = crop.resize((32, crop.height), method)  # across first: overshoot is clipped per pass
        expected = transforms.PILToTensor()(crop.resize((32, 32), method))
        torch.manual_seed(seed)
        actual = transform(image)
        flipped = distance(actual, expected) > 1
        flips += flipped
        torch.testing.assert_close(
            actual, expected.flip(2) if flipped else expected, rtol=0, atol=2
        )
    assert 35 < flips < 65


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_crop_from_a_reduced_decode_shows_the_upright_images_crop(orientation, suffix):
    path, exif = Path("a").with_suffix(suffix), Image.Exif()
    exif[0x0112] = orientation
    landscape(403, 261).save(path, exif=exif, quality=95)
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file)
    transform = train_transform(32)
    for seed in range(6):
        torch.manual_seed(seed)
        expected = transform(upright)
        torch.manual_seed(seed)
        assert distance(transform.finish(transform.load_crop(path)), expected) < 5  # another: 50


def test_the_dataset_decodes_at_the_smallest_sufficient_scale(monkeypatch):
    landscape(640, 480).save("a.jpg")
    transform, sides = train_transform(40), []
    monkeypatch.setattr(transform, "finish", lambda crop: sides.append(min(crop.size)))
    dataset = PictureDataset(Pictures(Path(), [("a.jpg", 0)]), transform)
    for epoch in range(50):
        dataset[epoch, 0]
    assert len(sides) == 50
    assert 40 <= min(sides) <= max(sides) <= 80


def test_more_transforms_get_the_cropped_pil_image():
    results = []
    for more in ([], [ImageOps.invert, ImageOps.flip]):
        torch.manual_seed(0)
        results.append(train_transform(16, *more)(noise(40, 30)))
    assert_identical(results[1], 255 - results[0].flip(1))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_default_validation_pixels_are_the_usual_ones(shape):
    noise(*shape).save("a.jpg")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    expected = transforms.Compose(steps)(Image.open("a.jpg"))
    for transform in (val_transform(224), Preprocessing.default(224).val_transform()):
        actual = PictureDataset(Pictures(Path(), [("a.jpg", 0)]), transform)[0][0]
        assert_identical(actual, expected)
    usual = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(normalise(expected[None])[0], usual(expected / 255))


def test_validation_gives_the_pixels_of_every_torchvision_preset():
    entries = [
        entry for name in models.list_models(models) for entry in models.get_model_weights(name)
    ]
    presets = {repr(entry.transforms()): entry.transforms() for entry in entries}.values()
    assert len(presets) > 10
    for preset, shape in zip(presets, SHAPES * 20):
        assert isinstance(preset, ImageClassification)
        sizes = preset.crop_size[0], preset.resize_size[0]
        ours = Preprocessing(*sizes, preset.interpolation.value, preset.mean, preset.std)
        actual = ours.normalise(ours.val_transform()(noise(*shape))[None])[0]
        torch.testing.assert_close(actual, preset(noise(*shape)))


@pytest.mark.parametrize(
    ("ours", "crop_pct", "crop_mode"),
    [
        (Preprocessing(224, 235, "bicubic", MEAN, STD), 0.95, "center"),
        (Preprocessing(64, 64, "bilinear", MEAN, STD), 1.0, "center"),
        (Preprocessing(64, 55, "lanczos", MEAN, STD), 1.15, "center"),
        (Preprocessing(96, None, "bicubic", MEAN, STD), 1.0, "squash"),
    ],
)
def test_validation_gives_timms_pixels(ours, crop_pct, crop_mode):
    data = pytest.importorskip("timm.data")
    theirs = data.create_transform(
        ours.image_size,
        interpolation=ours.interpolation,
        mean=MEAN,
        std=STD,
        crop_pct=crop_pct,
        crop_mode=crop_mode,
    )
    for shape in SHAPES:
        actual = ours.normalise(ours.val_transform()(noise(*shape))[None])[0]
        torch.testing.assert_close(actual, theirs(noise(*shape)))


@pytest.mark.parametrize("shape", [(701, 9), (20, 999), (300, 1)])
@pytest.mark.parametrize("resize", [37, 28])
def test_a_strip_gives_the_usual_pixels_without_being_resized_whole(shape, resize, monkeypatch):
    image, sizes, real_resize = noise(*shape), [], Image.Image.resize
    steps = [transforms.Resize(resize), transforms.CenterCrop(32), transforms.PILToTensor()]
    expected = transforms.Compose(steps)(image)

    def noting_resize(self, size, *rest, **options):
        sizes.extend(size)
        return real_resize(self, size, *rest, **options)

    monkeypatch.setattr(Image.Image, "resize", noting_resize)
    torch.testing.assert_close(val_transform(32, resize)(image), expected, rtol=0, atol=1)
    assert max(sizes) <= 32


def test_a_strip_can_be_trained_on():
    Image.new("RGB", (20_000, 1), (9, 99, 199)).save("strip.png")
    image = train_transform(224)(load_picture(Path("strip.png")))
    assert image.flatten(1).unique(dim=1).tolist() == [[9], [99], [199]]


def test_another_size_keeps_the_crops_fraction():
    assert Preprocessing(224, 232).with_size(448).resize == 464
    assert Preprocessing(224, None).with_size(448)[:2] == (448, None)
    assert Preprocessing.default(32, "bicubic").with_size(224) == Preprocessing(224, 256, "bicubic")


def test_preprocessing_survives_a_checkpoint_and_a_spawned_worker():
    saved = Preprocessing(32, 40, "bicubic", MEAN, STD)
    torch.save(saved._asdict(), "saved.pt")
    loaded = Preprocessing(**torch.load("saved.pt", weights_only=True))
    assert str(loaded) == "resize to 40, centre crop 32, bicubic, mean 0.5 0.4 0.3, std 0.2 0.3 0.5"
    copy = pickle.loads(pickle.dumps(loaded.val_transform()))
    assert_identical(copy(noise(50, 60)), saved.val_transform()(noise(50, 60)))

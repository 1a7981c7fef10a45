import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision import models, transforms
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification

from image_files import DataError, ImageList, Preprocessing, load_image
from image_folder import CropAndFlip, ImageDataset, to_input
from support import assert_identical
from support.reading import CPU

SHAPES = [(500, 375), (333, 500), (61, 47), (224, 224), (640, 33)]
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.5)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def landscape(width, height):
    """Smooth, so that resampling matters little, but different everywhere and in each direction."""
    return noise(6, 5).resize((width, height), Image.Resampling.BICUBIC)


def distance(actual, expected):
    return (actual.float() - expected.float()).abs().mean().item()


def pixels(image):
    return transforms.functional.pil_to_tensor(image)


def model_input(preprocessing, image):
    return to_input(pixels(preprocessing.crop(image))[None], CPU, preprocessing)[0]


def from_file(path, transform):
    return ImageDataset(ImageList(Path(), [(str(path), 0)]), transform)[0][0]


@pytest.mark.parametrize("scale", [(0.08, 1.0), (0.5, 0.9)])
@pytest.mark.parametrize("shape", [(500, 375), (90, 400), (2000, 30), (7, 5)])
def test_crops_are_distributed_as_torchvisions(shape, scale):
    torch.manual_seed(0)
    image, stock = Image.new("1", shape), transforms.RandomResizedCrop(8, scale)
    draws = np.array([stock.get_params(image, stock.scale, stock.ratio) for _ in range(1500)])
    top, left, rows, columns = draws.T
    expected = [left, top, columns, rows, columns * rows, columns / rows]
    left, top, right, bottom = np.array([CropAndFlip(8, scale).box(*shape) for _ in range(1500)]).T
    columns, rows = right - left, bottom - top
    assert (right <= shape[0]).all() and (bottom <= shape[1]).all()
    for ours, theirs in zip([left, top, columns, rows, columns * rows, columns / rows], expected):
        assert ks_2samp(ours, theirs).statistic < 0.07  # chance exceeds this once in 800


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_training_image_is_its_box_resized_as_by_pillow_and_flipped_half_the_time(interpolation):
    image, flips = noise(90, 70), 0
    method = Image.Resampling[interpolation.upper()]
    transform = CropAndFlip(32, interpolation=interpolation)
    for seed in range(100):
        torch.manual_seed(seed)
        crop = image.crop(transform.box(90, 70))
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
    transform = CropAndFlip(32)
    for seed in range(6):
        torch.manual_seed(seed)
        expected = transform(upright)
        torch.manual_seed(seed)
        assert distance(from_file(path, transform), expected) < 5  # another: 50


@pytest.mark.parametrize("compose", [lambda steps: steps[0], transforms.Compose, v2.Compose])
def test_the_dataset_decodes_at_the_smallest_sufficient_scale(compose):
    landscape(640, 480).save("a.jpg")
    transform = CropAndFlip(40)
    transform.resize_and_flip = lambda image, box: min(image.crop(box).size)
    sides = [from_file("a.jpg", compose([transform])) for _ in range(50)]
    assert 40 <= min(sides) <= max(sides) <= 80


@pytest.mark.parametrize("library", [transforms, v2])
def test_later_transforms_get_the_crop_in_three_channels(library):
    noise(40, 30).save("a.png")
    results = []
    for more in ([], [library.RandomInvert(1), library.ToPILImage(), ImageOps.flip, pixels]):
        torch.manual_seed(0)
        results.append(from_file("a.png", library.Compose([CropAndFlip(16), *more])))
    assert results[0].shape == (3, 16, 16)
    assert_identical(results[1], 255 - results[0].flip(1))


@pytest.mark.parametrize(("hflip", "vflip"), [(0, 0), (1, 0), (0, 1), (0.2, 0.7)])
def test_flips_come_as_often_as_asked(hflip, vflip):
    corner = Image.new("RGB", (8, 8))
    corner.putpixel((0, 0), (255, 255, 255))
    transform = CropAndFlip(8, (1, 1), hflip, vflip)
    torch.manual_seed(0)
    places = np.array([divmod(int(transform(corner)[0].argmax()), 8) for _ in range(400)]) > 3
    assert places.mean(0).tolist() == pytest.approx(
        [vflip, hflip], abs=0.07 if 0 < hflip < 1 else 0
    )


def test_the_default_draws_are_one_for_the_box_and_one_for_the_flip():
    torch.manual_seed(0)
    assert CropAndFlip(8).box(500, 375) == (
        23,
        81,
        236,
        324,
    )  # a change would make a resume inexact
    torch.rand(1)
    expected = torch.get_rng_state()
    torch.manual_seed(0)
    CropAndFlip(8)(noise(50, 40))
    assert_identical(torch.get_rng_state(), expected)


@pytest.mark.parametrize("shape", [(600, 60), (60, 600)])
def test_crops_of_the_whole_image_reach_the_ends_of_a_strip(shape):
    torch.manual_seed(0)
    transform = CropAndFlip(8, (0.5, 1), whole_image=True)
    boxes = np.array([transform.box(*shape) for _ in range(200)]) / np.tile(shape, 2)
    assert (boxes[:, 2:] - boxes[:, :2]).min() > 0.55
    assert boxes.min(0)[:2].tolist() == [0, 0] and boxes.max(0)[2:].tolist() == [1, 1]


@pytest.mark.parametrize(
    "options", [{"scale": (0.9, 0.5)}, {"scale": (8, 100)}, {"hflip": 50}, {"vflip": -1}]
)
def test_an_impossible_augmentation_names_its_flag(options):
    with pytest.raises(DataError, match=f"--{next(iter(options))}"):
        CropAndFlip(8, **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_default_validation_pixels_are_the_usual_ones(shape):
    noise(*shape).save("a.jpg")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    expected = transforms.Compose(steps)(Image.open("a.jpg"))
    default = Preprocessing.default(224)
    assert_identical(pixels(from_file("a.jpg", default.crop)), expected)
    usual = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(to_input(expected[None], CPU, default)[0], usual(expected / 255))


def test_any_sizes_give_torchvisions_pixels():
    draw = np.random.default_rng(0)
    for _ in range(200):
        width, height, size, resize = draw.integers(3, 50, 4).tolist()
        mode = transforms.InterpolationMode(draw.choice(["nearest", "bilinear", "bicubic"]))
        image = noise(width, height)
        expected = transforms.CenterCrop(size)(transforms.Resize(resize, mode)(image))
        np.testing.assert_array_equal(Preprocessing(size, resize, mode.value).crop(image), expected)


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
        actual = model_input(ours, noise(*shape))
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
    config = {"input_size": (3, ours.image_size, ours.image_size), "mean": MEAN, "std": STD}
    config.update(interpolation=ours.interpolation, crop_pct=crop_pct, crop_mode=crop_mode)
    assert Preprocessing.from_timm(config) == ours
    for shape in SHAPES:
        actual = model_input(ours, noise(*shape))
        torch.testing.assert_close(actual, theirs(noise(*shape)))


@pytest.mark.parametrize(
    "config",
    [
        {"crop_mode": "squash", "crop_pct": 0.95},
        {"crop_mode": "border", "crop_pct": 1.0},
        {"input_size": (3, 256, 224)},
    ],
)
def test_a_view_of_timms_that_is_not_reproduced_is_refused(config):
    with pytest.raises(DataError, match="--image-size and --resize"):
        Preprocessing.from_timm(config)
    assert Preprocessing.from_timm(config, exact=False).image_size == 224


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
    torch.testing.assert_close(
        pixels(Preprocessing(32, resize).crop(image)), expected, rtol=0, atol=1
    )
    assert max(sizes) <= 32


def test_a_strip_can_be_trained_on():
    Image.new("RGB", (20_000, 1), (9, 99, 199)).save("strip.png")
    image = CropAndFlip(224)(load_image(Path("strip.png")))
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
    copy = pickle.loads(pickle.dumps(loaded.crop))
    assert copy(noise(50, 60)) == saved.crop(noise(50, 60))

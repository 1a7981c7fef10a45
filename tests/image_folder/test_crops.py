"""RandomCrop, against torchvision's RandomResizedCrop and against a full decode."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import v2

from images import File, ImageFiles, RandomCrop, Split, load_image

USUAL = (0.08, 1.0)


def landscape(width, height):
    """Smooth, so that resampling matters little, but different everywhere and in each direction."""
    noise = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def from_file(name, transform):
    return ImageFiles(Split(Path(), [File(name, "a")], ["a"]), transform)[0][0]


@pytest.mark.parametrize("scale", [USUAL, (0.5, 0.9)])
@pytest.mark.parametrize("shape", [(500, 375), (90, 400), (2000, 30), (7, 5)])
def test_crops_are_distributed_as_torchvisions(shape, scale):
    torch.manual_seed(0)
    random.seed(0)
    image, stock = Image.new("1", shape), transforms.RandomResizedCrop(8, scale)
    draws = np.array([stock.get_params(image, stock.scale, stock.ratio) for _ in range(1500)])
    top, left, rows, columns = draws.T
    expected = [left, top, columns, rows, columns * rows, columns / rows]
    boxes = [RandomCrop(8, scale).draw_box(*shape) for _ in range(1500)]
    left, top, right, bottom = np.array(boxes).T
    columns, rows = right - left, bottom - top
    assert (right <= shape[0]).all() and (bottom <= shape[1]).all()
    for ours, theirs in zip([left, top, columns, rows, columns * rows, columns / rows], expected):
        assert ks_2samp(ours, theirs).statistic < 0.07  # chance exceeds this once in 800


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_a_crop_from_a_reduced_decode_is_the_full_images_and_upright(orientation, suffix):
    path, exif = Path("a").with_suffix(suffix), Image.Exif()
    exif[0x0112] = orientation
    landscape(403, 261).save(path, exif=exif, quality=95)
    crop = RandomCrop(32, USUAL)
    for seed in range(6):
        random.seed(seed)
        with Image.open(path) as file:
            expected = ImageOps.exif_transpose(crop(file)).resize((32, 32))
        random.seed(seed)
        actual = load_image(path, crop).resize((32, 32))
        assert np.abs(np.asarray(actual, float) - expected).mean() < 5  # another crop: 50


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_the_largest_crop_is_the_image_that_validation_sees(orientation, suffix):
    path, exif = Path("a").with_suffix(suffix), Image.Exif()
    exif[0x0112] = orientation
    landscape(40, 30).save(path, exif=exif)
    crop = RandomCrop(99, USUAL)
    crop.draw_box = lambda width, height: (0, 0, width, height)
    np.testing.assert_array_equal(load_image(path, crop), load_image(path))


@pytest.mark.parametrize("compose", [lambda steps: steps[0], transforms.Compose, v2.Compose])
def test_the_dataset_decodes_at_the_smallest_sufficient_scale(compose):
    random.seed(0)
    landscape(640, 480).save("a.jpg")
    sides = [min(from_file("a.jpg", compose([RandomCrop(40, USUAL)])).size) for _ in range(50)]
    assert 40 <= min(sides) <= max(sides) <= 80


@pytest.mark.parametrize("shape", [(600, 60), (60, 600)])
def test_crops_of_the_whole_image_reach_the_ends_of_a_strip(shape):
    random.seed(0)
    crop = RandomCrop(8, (0.5, 1), whole_image=True)
    boxes = np.array([crop.draw_box(*shape) for _ in range(200)]) / np.tile(shape, 2)
    assert (boxes[:, 2:] - boxes[:, :2]).min() > 0.55
    assert boxes.min(0)[:2].tolist() == [0, 0] and boxes.max(0)[2:].tolist() == [1, 1]

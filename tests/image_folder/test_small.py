import numpy as np
import pytest
from PIL import Image, ImageOps

from vision_recipes.images import load_small


@pytest.mark.parametrize(
    ("suffix", "short_side", "size"),
    [
        ("jpg", 1, (100, 200)),
        ("jpg", 200, (200, 400)),
        ("jpg", 201, (400, 800)),
        ("jpg", 900, (800, 1600)),
        ("png", 1, (800, 1600)),
    ],
)
def test_a_jpeg_is_decoded_whole_and_upright_at_the_least_scale(suffix, short_side, size):
    patches = np.random.default_rng(0).integers(256, size=(2, 4, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    Image.fromarray(patches).resize((1600, 800)).save(f"photo.{suffix}", exif=exif)
    small = load_small(f"photo.{suffix}", short_side)
    expected = ImageOps.exif_transpose(Image.open(f"photo.{suffix}")).resize(size)
    assert small.size == size and np.abs(np.asarray(small, float) - expected).mean() < 2

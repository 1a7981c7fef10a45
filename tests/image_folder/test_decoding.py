import os
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from images import MAX_PIXELS, DataError, UnreadableImage, load_image, to_rgb
from support import ROOT, environment
from support.messy_folder import CAT, put, write
from support.reading import assert_labelled_by_colour, scan

pytestmark = pytest.mark.filterwarnings("error")


def run_fresh(code):
    env = environment(PYTHONPATH=str(ROOT / "imagenet_elastic"))
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)


def test_listing_and_decoding_need_no_torch():
    assert run_fresh("import sys, images; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize(
    "state",
    ["greyscale", "grey_16_bit", "alpha", "palette", "exif_rotated", "cmyk", "png_named_jpeg"],
)
def test_pixels_are_what_a_viewer_shows(state, capsys):
    (path,) = write(Path("data"), state).glob("train/cat/cat_train_0.*")
    expected = np.array(CAT.convert("L").convert("RGB") if "grey" in state else CAT, dtype=float)
    if state == "alpha":
        expected[:, :24] = 255
    if state == "palette":
        rgba = np.asarray(Image.open(path).convert("RGBA"), dtype=float)
        expected = 255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255
    error = np.abs(np.asarray(load_image(path)) - expected)
    assert error.mean() < 8 if state in ("greyscale", "exif_rotated", "cmyk") else error.max() <= 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(10))  # 0 and 9 mean nothing
def test_every_orientation_is_turned_upright_once(suffix, orientation):
    path, exif = Path("a").with_suffix(suffix), Image.Exif()
    exif[0x0112] = orientation
    CAT.save(path, exif=exif)
    with Image.open(path) as file:
        expected = ImageOps.exif_transpose(file)
    with Image.open(path) as file:
        np.testing.assert_array_equal(to_rgb(file), expected)
    image = load_image(path)
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(ImageOps.exif_transpose(image), expected)


def deep_colour_png(levels):
    """Pillow reads 16-bit colour, but cannot write it."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("name", "bits"),
    [("grey.png", 10), ("grey.tif", 12), ("grey.png", 14), ("int32.tif", 8), ("colour.png", 12)],
)
def test_few_bits_in_deep_files_stop_the_run(name, bits):
    def deep(shift):
        levels = np.asarray(CAT).astype(np.int32 if "int32" in name else np.uint16) << shift
        return deep_colour_png(levels) if "colour" in name else Image.fromarray(levels[..., 0])

    paths = [Path("data", label, f"{label}{number}{name}") for label in "ab" for number in range(5)]
    for path in paths:
        put(path, deep(8))
    put(paths[0], deep(bits - 8))  # one dark image
    assert len(scan("data").train) == 8
    for path in paths:
        put(path, deep(bits - 8))
    advice = f"vision-recipes prepare SRC DEST --bit-depth {bits}$"
    with pytest.raises(DataError, match=advice):
        scan("data")


def test_a_png_with_a_large_colour_profile_is_read():
    CAT.save("a.png", icc_profile=bytes(3 * 2**20))
    np.testing.assert_array_equal(load_image(Path("a.png")), CAT)


def test_over_the_limit_a_jpeg_is_halved_and_others_are_refused_by_name():
    Image.new("L", (12_000, 9_000), 77).save("phone.jpg")
    image = load_image(Path("phone.jpg"))
    assert (image.size, image.getpixel((9, 9))) == ((6_000, 4_500), (77, 77, 77))
    Image.new("1", (10_000, MAX_PIXELS // 10_000 + 1)).save("huge.png")
    with pytest.raises(UnreadableImage, match=r"huge\.png: over the limit"):
        load_image(Path("huge.png"))
    Image.new("RGB", (20_000, 1)).save("strip.png")
    with pytest.raises(UnreadableImage, match="1000 to 1"):
        load_image(Path("strip.png"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("spare_mb", [10, 45])  # too little for the pixels; for libjpeg's tables
def test_running_out_of_memory_is_not_a_bad_image(spare_mb):
    Image.new("RGB", (3000, 3000)).save("a.jpg", progressive=True, subsampling=0)
    done = run_fresh(
        "import resource, psutil\n"
        "from images import load_image\n"
        f"limit = psutil.Process().memory_info().vms + {spare_mb} * 2**20\n"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit))\n"
        "load_image('a.jpg')"
    )
    assert "MemoryError" in done.stderr.splitlines()[-1]


def test_a_latin_1_name_is_read():
    root = write(Path("data"))
    put(root / "train/cat" / os.fsdecode(b"caf\xe9.jpg"), CAT)
    shutil.rmtree(root / "val")
    found = scan(root)
    assert len(found.train) + len(found.val) == 25
    assert_labelled_by_colour(found.train, found.classes)


def test_heic_is_read_with_its_library_and_names_it_without():
    pytest.importorskip("pillow_heif")
    root = write(Path("data"))
    exif = Image.Exif()
    exif[0x0112] = 6
    put(root / "train/cat/a.HEIC", CAT.rotate(90, expand=True), exif=exif.tobytes(), quality=95)
    path = scan(root).train.split.paths()[8]
    assert path.name == "a.HEIC"
    assert np.abs(np.asarray(load_image(path), dtype=float) - CAT).mean() < 8

    done = run_fresh(
        "import sys\n"
        "sys.modules['pillow_heif'] = None\n"
        "from pathlib import Path\n"
        "from images import find_images, load_image\n"
        "print(len(find_images(Path('data/train'), print)))\n"
        "load_image(Path('data/train/cat/a.HEIC'))"
    )
    assert done.stdout.endswith("\n24\n")
    assert "1 .heic; HEIC images need `pip install pillow-heif`" in done.stdout
    assert "pillow-heif" in done.stderr.splitlines()[-1]

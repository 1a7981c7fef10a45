"""Helpers for testing predict.py and export.py: images, reference logits, the manual's code."""

import re
import shutil
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torchvision import transforms

from support import ROOT, STORED, load_script, words


class Preprocessing(NamedTuple):
    image_size: int
    resize: int  # 0 squashes the whole image
    interpolation: str = "bilinear"
    mean: tuple = (0.485, 0.456, 0.406)
    std: tuple = (0.229, 0.224, 0.225)


EXPORT = STORED / "v1/export"  # of small_model, as .onnx and as .safetensors
# The same with its metadata, as if trained on 24 images that were left after holding out a fifth.
DESCRIBED_EXPORT = STORED / "v1/export_metadata/model.onnx"
CLASSES = ["ant", "bee", "cat"]
PREPROCESSING = Preprocessing(16, 19, "bicubic", (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
ARGS = Namespace(device="cpu", **PREPROCESSING._asdict())  # as load_classifier would give them


def small_model(outputs=3):
    """Every pixel affects its output. It is left in training mode, to catch a missing eval()."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 4, stride=4), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(64, outputs))


def stored_model():
    model = small_model()
    model.load_state_dict(load_file(EXPORT / "model.safetensors"))
    return model


def ship(script, *arguments, model=None, classes=CLASSES):
    """Run predict.py or export.py on `model`, by mocking the example's `load_classifier`."""
    loaded = (model or small_model(), classes, ARGS)
    with mock.patch.object(
        load_script("imagenet_elastic/train.py"), "load_classifier", return_value=loaded
    ):
        load_script(f"imagenet_elastic/{script}.py").main(words(*arguments))


def write_noise(path, width=30, height=23, seed=0, mode="RGB", orientation=1):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).convert(mode).save(path, exif=exif)
    return path


@torch.no_grad()
def torchvision_logits(model, paths, preprocessing=PREPROCESSING):
    size, resize, interpolation, mean, std = preprocessing
    transform = transforms.Compose(
        [
            transforms.Resize(resize or (size, size), transforms.InterpolationMode(interpolation)),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            transforms.Normalize(mean, std),
        ]
    )
    images = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
    return model.eval()(torch.stack([transform(image) for image in images]))


def manual_snippet():
    section = (ROOT / "docs/tools.md").read_text().partition("## Without PyTorch")[2]
    return re.search(r"```python\n(.*?)```", section, re.S)[1]


def run_snippet(image):
    """Run the manual's code as printed, beside model.onnx and model.json. Return its variables."""
    shutil.copy(image, "photo.jpg")
    variables = {}
    exec(manual_snippet(), variables)
    return variables

"""Read an exported .onnx file and run it in onnxruntime, without PyTorch."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vision_recipes.output import matches_checksum

from .model import Model, Outputs

FORMAT_VERSION = 1  # the newest description that this reads
UNKNOWN_TRAINING_SET = [(0, 0.0)]  # for images.without_seen: no class folders are safe to score
FILTERS = ("nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos")
# Each key that is read from a description, what it must be, and the test of that.
KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "format_version": ("a whole number", lambda value: type(value) is int),
    "classes": (
        "a list of names in quotes",
        lambda value: type(value) is list and all(type(name) is str for name in value),
    ),
    "image_size": ("a whole number", lambda value: type(value) is int),
    "resize": (
        "null or a whole number from 1 to 10,000",
        lambda value: value is None or (type(value) is int and 0 < value <= 10_000),
    ),
    "interpolation": (f"one of {', '.join(FILTERS)}", lambda value: value in FILTERS),
}


class View(NamedTuple):
    """The resize and the centre crop that an export asks for."""

    image_size: int
    resize: int | None  # the short side before the centre crop; None squashes the whole image
    interpolation: str

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Uint8 (height, width, 3), equal to those of torchvision's Resize and CenterCrop."""
        size = self.image_size
        method = Image.Resampling[self.interpolation.replace("-exact", "").upper()]
        if self.resize is None:
            return np.asarray(image.resize((size, size), method))
        width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        left, top = self.margin(width), self.margin(height)
        resized = image.resize((width, height), method)
        return np.asarray(resized.crop((left, top, left + size, top + size)))

    def margin(self, side: int) -> int:
        """Where the crop starts, rounded as by torchvision. Below 0 it pads with black."""
        spare = side - self.image_size
        return round(spare / 2) if spare >= 0 else -(-spare // 2)


@dataclass(frozen=True)
class Export:
    session: Any  # onnxruntime's InferenceSession
    description: str  # the text of its JSON file
    classes: list[str]
    view: View
    training_sets: list[tuple[int, float]]  # the number of images in each, and its --val-fraction

    def run(self, output: str, pixels: np.ndarray) -> np.ndarray:
        """The "logits" or the "probabilities", (N, classes)."""
        return self.session.run([output], {"pixels": pixels})[0]

    def as_model(self) -> Model:
        names = [output.name for output in self.session.get_outputs()][1:]  # all but the logits

        def forward(pixels: np.ndarray, with_features: bool = False) -> Outputs:
            if with_features:
                raise ValueError("an export gives no features; load the run that it came from")
            return Outputs(**dict(zip(names, self.session.run(names, {"pixels": pixels}))))

        return Model(self.classes, self.view.pixels, forward)


def read_export(path: Path) -> Export:
    """A file of export.py or of `quantize`."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no model at {path}")
    content = path.read_bytes()
    # Either of two marks will do, since damage may have hit one of them.
    has_metadata = b"training_sets" in content or b'"format_version"' in content
    if has_metadata and not matches_checksum(content):
        raise ValueError(f"{path} is damaged, or has been changed; export it again")
    session = open_session(content, path)
    shapes = {end.name: end.shape[1:] for end in [*session.get_inputs(), *session.get_outputs()]}
    if [name for name in shapes if name != "familiar"] != ["pixels", "logits", "probabilities"]:
        raise ValueError(
            f"{path} does not map `pixels` to `probabilities`; "
            "name an exported classifier of imagenet_elastic, lightning_resnet or dino_linear"
        )
    if shapes["pixels"][-1] != 3:
        raise ValueError(f"{path} does not take RGB images, so run it in onnxruntime yourself")
    if has_metadata:
        metadata = session.get_modelmeta().custom_metadata_map
        source, description = path, metadata["description"]
        training_sets = list(map(tuple, json.loads(metadata["training_sets"])))
    else:  # from before version 0.3
        source, training_sets = path.with_suffix(".json"), UNKNOWN_TRAINING_SET
        if not source.is_file():
            raise FileNotFoundError(f"{source} is missing; keep it beside the model")
        description = source.read_text("utf-8-sig", errors="replace")
    classes, view = parse_description(description, source)
    size = view.image_size
    if shapes["pixels"] != [size, size, 3] or shapes["probabilities"] != [len(classes)]:
        raise ValueError(f"{source} describes another model than {path}; export it again")
    return Export(session, description, classes, view, training_sets)


def parse_description(text: str, source: Path) -> tuple[list[str], View]:
    try:
        fields = dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} is damaged, or not from an export; export again") from error
    for key, (expected, is_valid) in KEYS.items():
        if key not in fields or not is_valid(fields[key]):
            raise ValueError(f'{source} is damaged: its "{key}" must be {expected}')
        if key == "format_version" and fields[key] > FORMAT_VERSION:
            raise ValueError(f"{source} has format {fields[key]}, from a newer release")
    return fields["classes"], View(*(fields[name] for name in View._fields))


def open_session(content: bytes, path: Path) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    threads = os.environ.get("OMP_NUM_THREADS", "")  # PyTorch obeys it, and onnxruntime would not
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0  # 0 takes every core
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no narrower base
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"onnxruntime cannot load {path}, so it may be damaged: {cause}"
        ) from error


def import_onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reads this when imported
    try:
        import onnxruntime
    except ImportError as error:
        raise ValueError(f"an .onnx file needs `pip install onnxruntime` ({error})") from error
    return onnxruntime

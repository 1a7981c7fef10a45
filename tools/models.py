"""`vision_recipes.load`: a trained model behind one `predict`, in PyTorch or in onnxruntime."""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np
from PIL import Image

from . import reader
from .door import find_run
from .isolation import example_module

FORMAT_VERSION = 1  # the newest JSON file of an export that this reads
ImageOrPath = Image.Image | str | os.PathLike


@dataclass
class Prediction:
    classes: list[str]  # the likeliest first
    probabilities: list[float]


@dataclass(frozen=True)
class Model:
    classes: list[str] = field(repr=False)
    # From an upright RGB image to the model's input, as in validation.
    transform: Callable[[Image.Image], np.ndarray] = field(repr=False)
    # From a stack of N such inputs to probabilities (N, classes).
    forward: Callable[[np.ndarray], np.ndarray] = field(repr=False)

    def predict(
        self,
        images: Iterable[ImageOrPath] | ImageOrPath,
        top: int | None = None,
        batch_size: int = 32,
    ) -> list[Prediction]:
        """A prediction for each path or PIL image, with all classes or the `top` likeliest."""
        if batch_size < 1 or (top is not None and top < 1):
            raise ValueError("top and batch_size must be at least 1")
        waiting = iter([images] if isinstance(images, ImageOrPath) else images)
        predictions = []
        while batch := list(islice(waiting, batch_size)):
            paths = [Path(each) for each in batch if isinstance(each, str | os.PathLike)]
            reader.images.check_bit_depth(paths)
            predictions += self.predict_pixels(np.stack([self.pixels(each) for each in batch]), top)
        return predictions

    def pixels(self, image: ImageOrPath) -> np.ndarray:
        """What validation would show the model of this image."""
        if isinstance(image, str | os.PathLike):
            return self.transform(reader.images.load_image(Path(image)))
        if not isinstance(image, Image.Image):
            raise TypeError(f"an image must be a path or a PIL image, not {type(image).__name__}")
        if max(image.size) > (limit := reader.images.MAX_ASPECT) * min(image.size):
            raise ValueError(f"an image of size {image.size} is over the limit of {limit} to 1")
        return self.transform(reader.images.to_rgb(image.copy()))  # it turns its image in place

    def predict_pixels(self, pixels: np.ndarray, top: int | None) -> list[Prediction]:
        predictions = []
        for probabilities in self.forward(pixels):
            if not np.isfinite(probabilities).all():
                raise ValueError("the model's probabilities are not finite: its weights diverged")
            order = np.argsort(-probabilities, kind="stable")[:top]
            names = [self.classes[label] for label in order]
            predictions.append(Prediction(names, probabilities[order].tolist()))
        return predictions


def load(run: str | os.PathLike[str], device: str = "auto", **flags: Any) -> Model:
    path = Path(run)
    if path.suffix != ".onnx":
        return load_checkpoint(path, device, flags)
    if flags or device not in ("auto", "cpu"):
        raise ValueError(f"{path} runs on the CPU, as it was exported; give no device and no flag")
    return load_onnx(path)


# A checkpoint, in PyTorch


def load_checkpoint(run: Path, device: str, flags: dict[str, Any]) -> Model:
    import torch

    example, predict, checkpoint = find_run(run, "predict")
    known = predict.flags.INPUT_FLAGS
    if unknown := flags.keys() - known:
        raise ValueError(f"{example} takes no {min(unknown)} here; it takes {list(known)}")
    given = as_if_typed(predict.flags, {"device": device, **flags})
    # Building a model prints notes, and seeds the generators. Neither is the caller's business.
    try:
        with redirect_stdout(sys.stderr), keeping_random_state():
            classifier = predict.Classifier(checkpoint, **given)
    except example_module("common", "locking").DamagedFile as error:  # it is there, so no OSError
        raise ValueError(str(error)) from error

    def transform(image: Image.Image) -> np.ndarray:
        return predict.to_tensor(classifier.transform(image)).numpy()

    @torch.no_grad()
    def forward(pixels: np.ndarray) -> np.ndarray:
        _, probabilities = classifier(torch.from_numpy(pixels))
        return probabilities.cpu().numpy()

    return Model(classifier.classes, transform, forward)


class RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def as_if_typed(flags: ModuleType, values: dict[str, Any]) -> dict[str, Any]:
    """The values, checked and converted as on predict.py's command line. None is left out."""
    parser = RaisingParser()
    parser.add_argument("--device", type=flags.device)
    flags.add_input_flags(parser)
    actions = {action.dest: action for action in parser._actions}  # there is no public list
    typed = {}
    for name, value in values.items():
        if value is None:
            continue
        flag = actions[name].option_strings[0]
        if actions[name].nargs == 0:  # a switch
            typed[name] = bool(value)
        elif isinstance(value, list | tuple | np.ndarray):
            typed[name] = getattr(parser.parse_args([flag, *map(str, value)]), name)
        else:
            typed[name] = getattr(parser.parse_args([f"{flag}={value}"]), name)
    return typed


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Afterwards the generators of Python, NumPy and PyTorch are as before, on every device."""
    import torch

    kind, gpus = "cuda", torch.cuda.device_count() if torch.cuda.is_available() else 0
    if torch.backends.mps.is_available():
        kind, gpus = "mps", 1
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(gpus), device_type=kind):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


# An export, in onnxruntime


class View(NamedTuple):
    """The resize and the centre crop that an export's JSON file asks for."""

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


def import_onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reads this when imported
    try:
        import onnxruntime
    except ImportError as error:
        raise ValueError(f"an .onnx file needs `pip install onnxruntime` ({error})") from error
    return onnxruntime


def load_onnx(path: Path) -> Model:
    """An export of export.py, with the JSON file beside it. This needs no PyTorch."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no model at {path}")
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    threads = os.environ.get("OMP_NUM_THREADS", "")  # PyTorch obeys it, and onnxruntime would not
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0  # 0 takes every core
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no narrower base
        raise ValueError(f"onnxruntime cannot load {path}: {str(error).splitlines()[0]}") from error
    shapes = {end.name: end.shape[1:] for end in [*session.get_inputs(), *session.get_outputs()]}
    if list(shapes) != ["pixels", "logits", "probabilities"]:
        raise ValueError(
            f"{path} does not map `pixels` to `probabilities`; "
            "name an export of imagenet_elastic, lightning_resnet or dino_linear"
        )
    json_path = path.with_suffix(".json")
    classes, view = read_description(json_path)
    size = view.image_size
    if shapes["pixels"] != [size, size, 3] or shapes["probabilities"] != [len(classes)]:
        raise ValueError(f"{json_path} describes another model than {path}; export it again")

    def forward(pixels: np.ndarray) -> np.ndarray:
        return session.run(["probabilities"], {"pixels": pixels})[0]

    return Model(classes, view.pixels, forward)


def read_description(path: Path) -> tuple[list[str], View]:
    """The classes and the view in an export's JSON file."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; keep it beside the model, as export wrote it")
    try:
        about = json.loads(path.read_bytes())
        if about["format_version"] <= FORMAT_VERSION:
            return list(about["classes"]), View(*(about[name] for name in View._fields))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or not from an export; export again") from error
    raise ValueError(f"{path} has format {about['format_version']}, from a newer release")

"""`vision_recipes.load`: a trained model behind one `predict`, in PyTorch or in onnxruntime."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from .door import find_run
from .isolation import example_module

image_files = example_module("imagenet_elastic", "image_files")

FORMAT_VERSION = 1  # the newest JSON file of an export that this reads
ImageOrPath = Image.Image | str | os.PathLike


@dataclass
class Prediction:
    classes: list[str]  # the likeliest first
    probabilities: list[float]


@dataclass(frozen=True)
class Model:
    classes: list[str] = field(repr=False)
    preprocessing: Any  # an image_files.Preprocessing
    # From uint8 pixels (N, height, width, 3) to probabilities (N, classes).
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
            check_bit_depth([Path(each) for each in batch if isinstance(each, str | os.PathLike)])
            predictions += self.predict_pixels(np.stack([self.pixels(each) for each in batch]), top)
        return predictions

    def pixels(self, image: ImageOrPath) -> np.ndarray:
        """What validation would show the model of this image."""
        if isinstance(image, Image.Image):
            upright = image_files.to_rgb(image)
        elif isinstance(image, str | os.PathLike):
            upright = image_files.load_image(Path(image))
        else:
            raise TypeError(f"an image must be a path or a PIL image, not {type(image).__name__}")
        return np.asarray(self.preprocessing.crop(upright))

    def predict_pixels(self, pixels: np.ndarray, top: int | None) -> list[Prediction]:
        predictions = []
        for probabilities in self.forward(pixels):
            if not np.isfinite(probabilities).all():
                raise ValueError("the model's probabilities are not finite: its weights diverged")
            order = np.argsort(-probabilities, kind="stable")[:top]
            names = [self.classes[label] for label in order]
            predictions.append(Prediction(names, probabilities[order].tolist()))
        return predictions


def check_bit_depth(paths: list[Path]) -> None:
    """Refuse 16-bit files that hold fewer bits, as training does."""
    if paths:
        samples = [(str(path.absolute()), 0) for path in paths]
        image_files.check_bit_depth(image_files.ImageList(paths[0].parent, samples))


def load(run: str | os.PathLike[str], device: str = "auto", **flags: Any) -> Model:
    path = Path(run)
    if path.suffix != ".onnx":
        return load_checkpoint(path, device, flags)
    if flags or device not in ("auto", "cpu"):
        raise ValueError(f"{path} runs on the CPU, as it was exported; give no device and no flag")
    return load_onnx(path)


def load_checkpoint(run: Path, device_name: str, flags: dict[str, Any]) -> Model:
    import torch

    example, predict, checkpoint = find_run(run, "predict")
    known = predict.flags.PREDICT_FLAGS
    if unknown := flags.keys() - known:
        raise ValueError(f"{example} takes no {min(unknown)} here; it takes {list(known)}")
    if device_name not in ("auto", "cpu", "cuda", "mps"):
        raise ValueError(f"the device must be auto, cpu, cuda or mps, not {device_name}")
    flags = {name: str(v) if isinstance(v, Path) else v for name, v in flags.items()}
    device = predict.plumbing.choose_device(device_name)
    # Building a model prints notes and draws random weights. Neither is the caller's business.
    with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
        classifier = predict.load(checkpoint, flags).to(device)

    @torch.no_grad()
    def forward(pixels: np.ndarray) -> np.ndarray:
        _, probabilities = classifier(torch.from_numpy(pixels).to(device))
        return probabilities.cpu().numpy()

    return Model(classifier.classes, classifier.preprocessing, forward)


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
    classes, preprocessing = read_description(json_path)
    size = preprocessing.image_size
    if shapes["pixels"] != [size, size, 3] or shapes["probabilities"] != [len(classes)]:
        raise ValueError(f"{json_path} describes another model than {path}; export it again")

    def forward(pixels: np.ndarray) -> np.ndarray:
        return session.run(["probabilities"], {"pixels": pixels})[0]

    return Model(classes, preprocessing, forward)


def read_description(path: Path) -> tuple[list[str], Any]:
    """The classes and the preprocessing in an export's JSON file."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; keep it beside the model, as export wrote it")
    try:
        about = json.loads(path.read_bytes())
        if about["format_version"] <= FORMAT_VERSION:
            values = [about[name] for name in image_files.Preprocessing._fields]
            return list(about["classes"]), image_files.Preprocessing(*values)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or not from an export; export again") from error
    raise ValueError(f"{path} has format {about['format_version']}, from a newer release")

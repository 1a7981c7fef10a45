"""Make a Model of a checkpoint, through its example's `load_classifier`."""

from __future__ import annotations

import random
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vision_recipes.examples import find_script, import_script
from vision_recipes.output import locking

from .model import Model

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Classifier(NamedTuple):
    classes: list[str]
    transform: Callable[[Image.Image], Tensor]  # from an upright RGB image, as in validation
    probabilities: Callable[[Tensor], Tensor]  # (N, classes), from a stack of those


class Scripts:
    """An example's scripts, or those of the copy of it in the folder `code`."""

    def __init__(self, example: str, code: Path | None) -> None:
        self.example, self.code = example, code
        find_script(f"{example}/train", code)
        self.flags = self.module("flags")
        if not hasattr(self.flags, "build_parser"):
            raise ValueError(f"{code} was copied before version 0.3; use its own predict.py")
        self.input_flags: tuple[str, ...] = getattr(self.flags, "INPUT_FLAGS", ())

    def module(self, name: str) -> ModuleType:
        with redirect_stdout(sys.stderr):  # a copy's files may print
            return import_script(f"{self.example}/{name}", self.code)

    def add_flags(self, parser: ArgumentParser) -> None:
        """The flags that `load` reads. Those of the input are the checkpoint's unless given."""
        add = parser.add_argument
        add("--device", type=self.flags.device, default="auto", help="auto, cpu, cuda or mps")
        add("--precision", choices=["fp32", *HALF], default="fp32", help="default: %(default)s")
        if self.input_flags:
            self.flags.add_input_flags(parser)
            parser.set_defaults(**dict.fromkeys(self.input_flags))

    def load(self, checkpoint: Path, options: Namespace) -> Model:
        values = {name: getattr(options, name) for name in self.input_flags}
        given = {name: value for name, value in values.items() if value is not None}
        loaders = {"cifar_resnet": load_cifar, "caffe2_port": load_caffe2}
        loader = loaders.get(self.example, load_folder_example)
        # Building a model prints notes, and seeds the generators. Neither is the caller's business.
        try:
            with redirect_stdout(sys.stderr), keeping_random_state():
                classifier = loader(self, checkpoint, options.device, given)
        except OSError as error:
            if type(error).__name__ == "DamagedFile":  # by name, as each copy has its own class
                raise ValueError(str(error)) from error
            raise
        return as_model(classifier, options.device, options.precision)


def load_folder_example(
    scripts: Scripts, checkpoint: Path, device: str, given: dict[str, Any]
) -> Classifier:
    """For the three examples that read image folders, whose predict.py wraps `load_classifier`."""
    predict = scripts.module("predict")
    wrapped = predict.Classifier(checkpoint, device, **given)
    return Classifier(
        wrapped.classes,
        transform=lambda image: predict.to_tensor(wrapped.transform(image)),
        probabilities=lambda images: wrapped(images)[1],
    )


def load_cifar(scripts: Scripts, checkpoint: Path, device: str, _: dict[str, Any]) -> Classifier:
    """An image is cut to its centre square and resized, to look like the data set's."""
    train, readers = scripts.module("train"), scripts.module("readers")
    model, classes, args = train.load_classifier(checkpoint, device)

    def transform(image: Image.Image) -> Tensor:
        if "mnist" in args.dataset:  # grey, and 28 px inside a black border
            image = ImageOps.expand(ImageOps.fit(image.convert("L"), (28, 28)), border=2)
        return readers.as_split([(image, 0)], classes).images[0]

    def probabilities(images: Tensor) -> Tensor:
        return model(train.normalise(images.to(device))).float().softmax(1)

    return Classifier(classes, transform, probabilities)


def load_caffe2(
    scripts: Scripts, checkpoint: Path, device: str, given: dict[str, Any]
) -> Classifier:
    """An image is shrunk as by make_db.py, and then prepared as a test record is."""
    train, data = scripts.module("train"), scripts.module("data")
    model, classes, args = train.load_classifier(checkpoint, device, **given)
    steps, short_side = train.validation_transform(args), scripts.flags.SHORT_SIDE

    def transform(image: Image.Image) -> Tensor:
        pixels = np.ascontiguousarray(np.asarray(image)[:, :, ::-1])  # blue, green, red
        if min(image.size) > short_side:
            pixels = data.scale(pixels, short_side)
        return data.to_tensor(data.transformed(pixels, steps, None), args)

    def probabilities(images: Tensor) -> Tensor:
        logits = model(data.to_input(images, args))
        return logits[:, : len(classes)].float().softmax(1)  # --num-labels may exceed the classes

    return Classifier(classes, transform, probabilities)


def as_model(classifier: Classifier, device: str, precision: str) -> Model:
    @torch.no_grad()
    def forward(pixels: np.ndarray) -> np.ndarray:
        try:
            with torch.autocast(device, HALF.get(precision), enabled=precision in HALF):
                probabilities = classifier.probabilities(torch.from_numpy(pixels))
        except RuntimeError as error:
            if locking.OUT_OF_MEMORY.search(str(error)):
                raise MemoryError from error
            raise
        if precision in HALF and not probabilities.isfinite().all():
            raise ValueError("the model's probabilities are not finite: try --precision fp32")
        return probabilities.cpu().numpy()

    return Model(classifier.classes, lambda image: classifier.transform(image).numpy(), forward)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Afterwards the generators of Python, NumPy and PyTorch are as before, on every device."""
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

"""Make a Model of a checkpoint, through its example's `load_classifier`."""

from __future__ import annotations

import random
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vision_recipes.examples import find_script, import_script
from vision_recipes.images import drawn_image
from vision_recipes.output import locking

from .classifier import Classifier, FeatureTap, as_features
from .heat_maps import heat_map
from .index import read_index
from .model import Model, Outputs

FOLDER_EXAMPLES = ("imagenet_elastic", "lightning_resnet", "dino_linear")
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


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

    def default_options(self, device: str) -> Namespace:
        device = self.flags.device(device)
        return Namespace(device=device, precision="fp32", **dict.fromkeys(self.input_flags))

    @torch.inference_mode(False)  # or the weights could give no heat map
    def load(self, checkpoint: Path, options: Namespace, with_index: bool = True) -> Model:
        index = read_index(checkpoint) if with_index else None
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
        model = as_model(classifier, options.device, options.precision)
        if index and given:  # then in float32, as the index was made
            exact = as_model(classifier, options.device, "fp32")
            if not index.fits(exact.embed(drawn_image())[0]):
                print("note: the index is not used, as the preprocessing differs", file=sys.stderr)
                return model
        return replace(model, index=index)


def load_folder_example(
    scripts: Scripts, checkpoint: Path, device: str, given: dict[str, Any]
) -> Classifier:
    """For the three examples that read image folders, whose predict.py wraps `load_classifier`."""
    predict = scripts.module("predict")
    wrapped = predict.Classifier(checkpoint, device, **given)
    if len(wrapped.classes) == 1 or len(wrapped.args.mean) != 3:
        raise ValueError(
            f"{checkpoint} does not classify RGB images, so use its own predict.py and export.py"
        )

    def transform(image: Image.Image) -> Tensor:
        return predict.to_tensor(wrapped.transform(image))

    return Classifier(wrapped.classes, wrapped.model, transform, wrapped)


def load_cifar(scripts: Scripts, checkpoint: Path, device: str, _: dict[str, Any]) -> Classifier:
    """An image is cut to its centre square and resized, to look like the data set's."""
    train, readers = scripts.module("train"), scripts.module("readers")
    model, classes, args = train.load_classifier(checkpoint, device)

    def transform(image: Image.Image) -> Tensor:
        if "mnist" in args.dataset:  # grey, and 28 px inside a black border
            image = ImageOps.expand(ImageOps.fit(image.convert("L"), (28, 28)), border=2)
        return readers.as_split([(image, 0)], classes).images[0]

    def answer(images: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(train.normalise(images.to(device))).float()
        return logits, logits.softmax(1)

    return Classifier(classes, model, transform, answer)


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

    def answer(images: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(data.to_input(images, args))
        logits = logits[:, : len(classes)].float()  # --num-labels may exceed the classes
        return logits, logits.softmax(1)

    return Classifier(classes, model, transform, answer)


def as_model(classifier: Classifier, device: str, precision: str) -> Model:
    tap = FeatureTap(classifier.network)

    def transform(image: Image.Image) -> np.ndarray:
        return classifier.transform(image).numpy()

    @torch.no_grad()
    def forward(pixels: np.ndarray, with_features: bool = False) -> Outputs:
        autocast = torch.autocast(device, HALF.get(precision), enabled=precision in HALF)
        try:
            with autocast, tap.recording(with_features) as inputs:
                _, probabilities = classifier.answer(torch.from_numpy(pixels))
        except RuntimeError as error:
            if locking.OUT_OF_MEMORY.search(str(error)):
                raise MemoryError from error
            raise
        if precision in HALF and not probabilities.isfinite().all():
            raise ValueError("the model's probabilities are not finite: try --precision fp32")
        return Outputs(probabilities.cpu().numpy(), as_features(inputs) if with_features else None)

    return Model(classifier.classes, transform, forward, evidence=partial(heat_map, classifier))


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

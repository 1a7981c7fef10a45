"""`vision-recipes quantize`: an export in 8-bit integers, kept only if it scores nearly as well."""

from __future__ import annotations

import argparse
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from vision_recipes import images
from vision_recipes.images import some
from vision_recipes.output import atomic_write

from .batches import read_batches
from .exports import import_onnxruntime, read_export
from .model import Model

CALIBRATION_IMAGES = 256  # from the training set: they fix the range of each layer's values
SCORED_IMAGES = 5000  # from the validation set, at most
BATCH_SIZE = 8  # calibration holds every layer's output for a batch
PRODUCER = "onnx.quantize"  # how onnxruntime signs the files that it quantizes


def quantize(args: argparse.Namespace) -> None:
    original = read_export(args.model).as_model()
    check_files(args.model, args.output)
    train, val = read_splits(args, original.classes)
    calibration = list(sample(train, CALIBRATION_IMAGES))
    batches = read_batches(original.transform, calibration, BATCH_SIZE, args.skip_bad_images)
    with tempfile.TemporaryDirectory() as folder:
        candidate = Path(folder, "int8.onnx")
        shutil.copyfile(args.model, Path(folder, "float.onnx"))  # onnxruntime writes beside it
        write_int8(Path(folder, "float.onnx"), candidate, (pixels for _, pixels in batches))
        shutil.copyfile(args.model.with_suffix(".json"), candidate.with_suffix(".json"))
        models, files = [original, read_export(candidate).as_model()], [args.model, candidate]
        drop = compare(models, files, sample(val, SCORED_IMAGES), args.skip_bad_images)
        if not drop <= args.max_drop:
            raise ValueError(
                f"int8 loses {drop:.2f} points of top-1, so nothing is written; "
                f"to accept that, give a higher --max-drop than {args.max_drop:g}"
            )
        save(candidate, args.output)
    print(f"wrote {args.output} and {args.output.with_suffix('.json')}")


def check_files(model: Path, output: Path) -> None:
    """Only an earlier int8 model may be replaced, and its JSON file if no other model needs it."""
    if is_quantized(model):
        raise ValueError(f"{model} is already quantized; name the export that it was made from")
    if output.suffix != ".onnx" or output.is_dir():
        raise ValueError(f"{output} must be a file whose name ends in .onnx")
    if output.exists() and not is_quantized(output):
        raise ValueError(f"{output} exists, and is not from quantize; choose another name")
    json_path = output.with_suffix(".json")
    if json_path.name.lower() == "result.json":
        raise ValueError(f"{json_path} is the name of a run's results; choose another name")
    replaceable = output.exists() and not output.with_suffix(".safetensors").exists()
    description = model.with_suffix(".json").read_bytes()
    if json_path.exists() and json_path.read_bytes() != description and not replaceable:
        raise ValueError(f"{json_path} exists, and is not this model's; choose another name")


def is_quantized(path: Path) -> bool:
    """Whether this is an export that has been through `quantize`."""
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise ValueError(f"quantize needs `pip install onnx` ({error})") from error
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError:
        return False
    names = [end.name for end in (*model.graph.input, *model.graph.output)]
    return model.producer_name == PRODUCER and names == ["pixels", "logits", "probabilities"]


def read_splits(args: argparse.Namespace, classes: list[str]) -> list[list[tuple[Path, str]]]:
    """The training and validation images as training lists them, each with its class's name."""
    if not 0 <= args.val_fraction < 1:
        raise ValueError(f"--val-fraction must be at least 0 and below 1, not {args.val_fraction}")
    train, val = images.list_for_training(args.data.expanduser(), args.val_fraction, print)
    if unknown := sorted(set(train.classes) - set(classes)):
        raise ValueError(
            f"{args.data} has classes that the model lacks: {some(unknown)}; "
            "name the folder that it was trained on"
        )
    if not val.files:
        raise ValueError(f"{args.data} has no validation image; see --val-fraction")
    if len(train.files) <= images.MAX_HASHED:
        val = without_copies(val, train)
    return [with_classes(train), with_classes(val)]


def without_copies(val: Any, train: Any) -> Any:
    """Of two images.Splits, the first, less the files whose bytes are in the second."""
    unseen = images.without_seen(val, " ".join(images.file_digests(train.paths())), [])
    if not unseen.files:
        raise ValueError(f"every validation image in {val.folder} is a copy of a training image")
    if copies := len(val.files) - len(unseen.files):
        print(f"note: {copies:,} validation images are in the training set too, and are not scored")
    return unseen


def with_classes(split: Any) -> list[tuple[Path, str]]:
    """Each path of an images.Split, with its class as the training folder spells it."""
    labels = images.ImageFiles(split, transform=None).targets
    return [(path, split.classes[label]) for path, label in zip(split.paths(), labels)]


def sample(files: list[tuple[Path, str]], count: int) -> dict[Path, str]:
    """Evenly spaced images. They are sorted by class, so each class gets its share."""
    places = np.linspace(0, len(files) - 1, min(count, len(files))).round().astype(int)
    return dict(files[place] for place in places)


def write_int8(source: Path, target: Path, batches: Iterator[np.ndarray]) -> None:
    """Static quantization: unlike dynamic, it gives an image the same answer in any batch."""
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    inputs = ({"pixels": pixels} for pixels in batches)
    logging.disable(logging.WARNING)  # its advice to optimize the graph, which export has done
    try:
        quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights, or sums overflow on x86 processors without VNNI
            **choose_layers(onnx.load(source).graph),
        )
    finally:
        logging.disable(logging.NOTSET)


def choose_layers(graph: Any) -> dict[str, Any]:
    """What to quantize, as options of quantize_static. The normalisation and the head never are."""
    weights = {tensor.name for tensor in graph.initializer}
    layers = [
        place
        for place, node in enumerate(graph.node)
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights
    ]
    if len(layers) < 2:
        raise ValueError("this model has no layer with weights before its head, to quantize")
    body = graph.node[layers[0] : layers[-1]]
    linear = [node.name for node in body if node.op_type == "MatMul" and node.input[1] in weights]
    if not linear:  # a convolutional network runs in integers from end to end
        return {"nodes_to_quantize": [node.name for node in body]}
    # A transformer's sums have a few huge values, beside which 8 bits would lose the rest.
    return {
        "nodes_to_quantize": linear,
        "op_types_to_quantize": ["MatMul"],
        "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    }


def compare(models: list[Model], files: list[Path], val: dict[Path, str], skip_bad: bool) -> float:
    """Print the original beside the int8 model. Returns the points of top-1 that int8 loses."""
    rows: list[tuple[str, ...]] = []  # an image's class, the original's answer, and int8's
    for paths, pixels in read_batches(models[0].transform, list(val), BATCH_SIZE, skip_bad):
        answers = [
            [each.classes[0] for each in model.predict_pixels(pixels, 1)] for model in models
        ]
        rows += zip([val[path] for path in paths], *answers)
    if not rows:
        raise ValueError("no validation image could be read, so there is no score")
    labels, before, after = np.array(rows).T
    hits = [int((before == labels).sum()), int((after == labels).sum())]
    megabytes = [file.stat().st_size / 1e6 for file in files]
    milliseconds = [1000 * seconds_per_image(model) for model in models]

    print(f"{'':10}{'MB':>8}{'ms an image':>14}{'top-1':>10}")
    for name, size, duration, right in zip(["original", "int8"], megabytes, milliseconds, hits):
        print(f"{name:10}{size:8.1f}{duration:14.2f}{right / len(rows):10.2%}")
    print(
        f"int8 is {megabytes[0] / megabytes[1]:.1f}x smaller and "
        f"{milliseconds[0] / milliseconds[1]:.1f}x as fast here, and gives the original's answer "
        f"for {(before == after).mean():.1%} of {len(rows):,} validation images"
    )
    return 100 * (hits[0] - hits[1]) / len(rows)


def seconds_per_image(model: Model) -> float:
    """The best of a few passes, which leaves out the warm-up and most of other programs' load."""
    pixels = np.stack([model.pixels(images.drawn_image())] * BATCH_SIZE)
    passes = []
    for _ in range(10):
        start = time.perf_counter()
        model.forward(pixels)
        passes.append(time.perf_counter() - start)
    return min(passes) / BATCH_SIZE


def save(candidate: Path, output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        file.write(candidate.read_bytes())
        file.flush()
        os.fsync(file.fileno())  # a full disk must show before the JSON file is replaced
        with atomic_write(output.with_suffix(".json")) as json_file:
            json_file.write(candidate.with_suffix(".json").read_bytes())

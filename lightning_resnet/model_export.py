"""What every export.py shares: a model as ONNX or safetensors, with a JSON file of how to use it.

This file is identical in every example that has it.
"""

from __future__ import annotations

import argparse
import importlib
import io
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter

import torch
from torch import Tensor, nn

from common.locking import atomic_write

import plumbing
from inference import Classifier, Load, short_errors
from plumbing import UsageError

FORMAT_VERSION = 1  # of OUT.json
LIBRARIES = {".onnx": ["onnx", "onnxscript", "onnxruntime"], ".safetensors": ["safetensors"]}
OUTPUTS = ["logits", "probabilities"]
TOLERANCE = 1e-3  # between onnxruntime and PyTorch; a fraction of the largest output if over 1
MAX_ONNX_BYTES = 2_000_000_000  # of weights: a protocol buffer ends at 2 GiB
METADATA = {"format": "pt", "written_by": "vision-recipes export"}  # in OUT.safetensors


class OnnxModel(nn.Module):
    """uint8 pixels (N, height, width, 3), as image libraries give them, to the two outputs."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        # Two plain operators. Preprocessing.normalise works in place, which ONNX does by scatters.
        self.mean = 255 * torch.tensor(classifier.preprocessing.mean)
        self.std = 255 * torch.tensor(classifier.preprocessing.std)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        normalised = (pixels.float() - self.mean) / self.std
        logits = self.classifier.logits(normalised.permute(0, 3, 1, 2).contiguous())
        return logits, logits.softmax(1)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = plumbing.new_parser(description, "CHECKPOINT OUT [flags]")
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="the trained model")
    add("output", type=Path, metavar="OUT", help="the .onnx or .safetensors file to write")
    return parser


def export(args: argparse.Namespace, load: Load) -> None:
    """Write `args.output` and its JSON file. Neither is touched until both are ready."""
    with short_errors(), plumbing.safe_printing():
        output = args.output
        check_output(output, args.checkpoint)
        import_libraries(output.suffix)
        classifier = Classifier(*load(args))
        description = describe(classifier)
        check_shared_json(output, description)
        output.parent.mkdir(parents=True, exist_ok=True)
        content = to_onnx(classifier) if output.suffix == ".onnx" else to_safetensors(classifier)
        with atomic_write(output) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # a full disk must show before the JSON file is replaced
            with atomic_write(output.with_suffix(".json")) as json_file:
                json_file.write(f"{json.dumps(description, indent=2)}\n".encode())
        print(f"wrote {output} and {output.with_suffix('.json')}")


def describe(classifier: Classifier) -> dict[str, Any]:
    """The content of OUT.json."""
    preprocessing = classifier.preprocessing
    return {
        "format_version": FORMAT_VERSION,
        "classes": classifier.classes,
        "image_size": preprocessing.image_size,
        "resize": preprocessing.resize,
        "interpolation": preprocessing.interpolation,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
    }


# What may be written


def check_output(output: Path, checkpoint: Path) -> None:
    """An export may replace an earlier one, but no input, published weights or other JSON file."""
    if output.suffix not in LIBRARIES or output.is_dir():
        raise UsageError(f"{output} must be a file whose name ends in .onnx or .safetensors")
    if output.exists() and checkpoint.exists() and output.samefile(checkpoint):
        raise UsageError(f"{output} is the checkpoint itself; choose another name")
    json_path = output.with_suffix(".json")
    if json_path.name.lower() == "result.json":
        raise UsageError(f"{json_path} is the name of a run's results; choose another name")
    replaced = [output, json_path] if output.suffix == ".safetensors" else [json_path]
    for path in replaced:
        if path.exists() and not is_exported(path):
            raise UsageError(f"{path} exists, and is not from an export; choose another name")


def is_exported(path: Path) -> bool:
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            return METADATA["written_by"].encode() in file.read(200)  # the header opens with it
    return {"format_version", "classes", "resize"} <= read_json(path).keys()


def check_shared_json(output: Path, description: dict[str, Any]) -> None:
    """OUT.onnx and OUT.safetensors share OUT.json, which must stay true of both."""
    json_path = output.with_suffix(".json")
    other = output.with_suffix(".safetensors" if output.suffix == ".onnx" else ".onnx")
    if other.exists() and json_path.exists() and read_json(json_path) != description:
        raise UsageError(
            f"{json_path} describes {other}, which has other classes or preprocessing; "
            "remove that file, or choose another name"
        )


def read_json(path: Path) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


def import_libraries(suffix: str) -> None:
    try:
        for name in LIBRARIES[suffix]:
            importlib.import_module(name)
    except ImportError as error:
        command = f"pip install {' '.join(LIBRARIES[suffix])}"
        raise UsageError(f"a {suffix} file needs `{command}` ({error})") from error


# The two formats


def to_safetensors(classifier: Classifier) -> bytes:
    from safetensors.torch import save

    # The format takes neither channels-last tensors nor two names for one storage.
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in classifier.model.state_dict().items()
    }
    return save(weights, METADATA)


@torch.no_grad()
def to_onnx(classifier: Classifier) -> bytes:
    if sum(tensor.nbytes for tensor in classifier.state_dict().values()) > MAX_ONNX_BYTES:
        raise UsageError("one ONNX file holds 2 GB of weights at most; write a .safetensors file")
    size = classifier.preprocessing.image_size
    draws = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=draws)
    with converting():
        content = trace(OnnxModel(classifier).eval(), pixels[:2])
        # Other batch sizes than the traced one show that it is free.
        error = largest_error(content, classifier, [pixels[:1], pixels])
    if not error < TOLERANCE:
        raise UsageError(f"onnxruntime's outputs are {error:.1e} off PyTorch's; nothing is written")
    print(f"onnxruntime's outputs are within {error:.1e} of PyTorch's")
    return content


def trace(model: OnnxModel, pixels: Tensor) -> bytes:
    program = torch.onnx.export(
        model,
        (pixels,),
        input_names=["pixels"],
        output_names=OUTPUTS,
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this computer
    return proto.SerializeToString()


def largest_error(content: bytes, classifier: Classifier, batches: list[Tensor]) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come as exceptions too
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    errors = []
    for pixels in batches:
        logits = classifier(pixels.permute(0, 3, 1, 2).contiguous())
        outputs = session.run(OUTPUTS, {"pixels": pixels.numpy()})
        for theirs, ours in zip(outputs, [logits, logits.softmax(1)]):
            difference = (torch.from_numpy(theirs) - ours).abs().max()
            errors.append(difference / ours.abs().max().clamp(min=1))
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


@contextmanager
def converting() -> Iterator[None]:
    """Keep the exporter's logs off the screen, and give a failure's cause in one line."""
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), catch_warnings():
            simplefilter("ignore")
            yield
    except Exception as error:  # onnxruntime's errors have no narrower base
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0][:300]
        raise UsageError(
            f"this model cannot be written as ONNX; a .safetensors file takes any model\n{reason}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)

"""Write a trained model as ONNX or safetensors, with its classes and preprocessing.

python export.py CHECKPOINT model.onnx           # needs onnx, onnxscript and onnxruntime
python export.py CHECKPOINT model.safetensors    # needs safetensors

The ONNX model takes `pixels`, uint8 RGB (N, height, width, 3), and gives `logits` and
`probabilities`. Whoever deploys it need only resize and crop, as the JSON file beside it says.
The ONNX file holds that JSON too, in its metadata, with a checksum.
"""

from __future__ import annotations

import io
import json
import logging
import os
import sys
from contextlib import redirect_stderr, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when imported

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from common.accuracy import same_outputs
from common.locking import BLANK_CHECKSUM, atomic_write, matches_checksum, with_checksum

import flags
import train
from data import to_tensor
from flags import Argv, UsageError
from images import drawn_image
from predict import Classifier, checkpoint_parser, input_flags

FORMAT_VERSION = 1  # of the JSON file
WRITTEN_BY = "vision-recipes export"  # stands in the header of a .safetensors file


class FromPixels(Classifier):
    """The classifier, for images in the layout of Pillow and NumPy."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(pixels.permute(0, 3, 1, 2))


def describe(classifier: Classifier) -> dict[str, Any]:
    """The JSON file's content. Stop if following it would not give validation's input."""
    details = flags.preprocessing(classifier.args)
    size, interpolation = details["image_size"], InterpolationMode(details["interpolation"])
    resized = v2.Resize(details["resize"] or (size, size), interpolation)(drawn_image())
    theirs = v2.PILToTensor()(v2.CenterCrop(size)(resized))
    ours = to_tensor(classifier.transform(drawn_image()))
    if ours.dtype != theirs.dtype or not same_outputs(theirs.float(), ours.float()):
        raise UsageError("validation_transform does more than an export's resize and centre crop")
    return flags.plain({"format_version": FORMAT_VERSION, "classes": classifier.classes, **details})


def to_safetensors(classifier: Classifier) -> bytes:
    from safetensors.torch import save

    # The format takes neither channels-last tensors nor two names for one storage.
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in classifier.model.state_dict().items()
    }
    return save(weights, {"format": "pt", "written_by": WRITTEN_BY})


@torch.no_grad()
def to_onnx(model: FromPixels, shape: tuple[int, ...], metadata: dict[str, str]) -> bytes:
    """Convert the model, and check the result in onnxruntime at other batch sizes."""
    if not all(map(find_spec, ["onnx", "onnxscript", "onnxruntime"])):
        raise UsageError("a .onnx file needs `pip install onnx onnxscript onnxruntime`")
    from onnxruntime import InferenceSession

    draws = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (3, *shape), dtype=torch.uint8, generator=draws)
    logging.disable(logging.CRITICAL)  # the exporter is talkative, even when all goes well
    try:
        with redirect_stderr(io.StringIO()):
            program: Any = torch.onnx.export(
                model,
                (pixels[:2],),
                input_names=["pixels"],
                output_names=["logits", "probabilities" if len(model.classes) > 1 else "value"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
        for node in program.model.graph:
            node.metadata_props.clear()  # stack traces, with the paths of this computer
        program.model.metadata_props.update(metadata, checksum=BLANK_CHECKSUM)
        content = with_checksum(program.model_proto.SerializeToString())
        session = InferenceSession(content, providers=["CPUExecutionProvider"])
        answers = {n: session.run(None, {"pixels": pixels[:n].numpy()}) for n in (1, 3)}
    except Exception as error:  # onnxruntime's errors have no narrower base
        cause = f"{error.__cause__ or error}".strip().partition("\n")[0][:300]
        advice = "a .safetensors file takes any model"
        raise UsageError(f"this model cannot be written as ONNX; {advice}\n{cause}") from error
    finally:
        logging.disable(logging.NOTSET)
    for count, outputs in answers.items():
        for theirs, ours in zip(outputs, model(pixels[:count])):
            if not same_outputs(torch.from_numpy(theirs), ours, tolerance=1e-3):
                raise UsageError("onnxruntime's outputs differ from PyTorch's; nothing is written")
    return content


def check_output(output: Path, details: dict[str, Any]) -> None:
    """An export may replace an earlier, unedited export, and no other file."""
    json_path, earlier = output.with_suffix(".json"), {}
    if json_path.name.lower() == "result.json":
        raise UsageError(f"{json_path} is the name of a run's results; choose another name")
    with suppress(OSError, TypeError, ValueError):
        earlier = dict(json.loads(json_path.read_bytes()))
    is_ours = earlier.keys() >= details.keys()
    if json_path.exists() and not is_ours:
        raise UsageError(f"{json_path} exists, and is not from an export; choose another name")
    if output.exists() and not is_unedited_export(output, json_path):
        raise UsageError(
            f"{output} exists, and is not an unedited export with its JSON file; "
            "delete it, or choose another name"
        )
    twin = output.with_suffix(".safetensors" if output.suffix == ".onnx" else ".onnx")
    if twin.exists() and is_ours and earlier != details:
        raise UsageError(f"{json_path} describes {twin}, which differs; choose another name")


def is_unedited_export(output: Path, json_path: Path) -> bool:
    content = output.read_bytes()
    description = json_path.read_bytes() if json_path.exists() else b""
    if b"onnx.quantize" in content[:100]:  # the name of its producer
        return False
    if b"training_sets" in content:
        return matches_checksum(content) and description in content
    # The others have no checksum: safetensors, and ONNX from before version 0.3.
    marks = [b"pixels", b"probabilities"] if output.suffix == ".onnx" else [WRITTEN_BY.encode()]
    return bool(description) and all(mark in content for mark in marks)


@flags.short_errors()
def main(argv: Argv = None) -> None:
    parser = checkpoint_parser(__doc__)
    parser.add_argument("output", type=Path, metavar="OUT", help="a .onnx or .safetensors file")
    options = parser.parse_args(argv)
    output = options.output
    if output.suffix not in (".onnx", ".safetensors") or output.is_dir():
        raise UsageError(f"{output} must be a file whose name ends in .onnx or .safetensors")

    classifier = FromPixels(options.checkpoint, "cpu", **input_flags(options))
    details, json_path = describe(classifier), output.with_suffix(".json")
    check_output(output, details)
    size, channels = details["image_size"], len(details["mean"])
    shape = (size, size, channels)
    logits, _ = classifier(torch.zeros(1, *shape, dtype=torch.uint8))
    if not logits.isfinite().all():
        raise UsageError("the model's outputs are not finite: its weights have diverged")
    text = f"{json.dumps(details, indent=2)}\n"
    if output.suffix == ".onnx":
        sizes = json.dumps(train.training_sets(options.checkpoint))
        content = to_onnx(classifier, shape, {"description": text, "training_sets": sizes})
    else:
        content = to_safetensors(classifier)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # a full disk must show before the JSON file is replaced
        with atomic_write(json_path) as json_file:
            json_file.write(text.encode())
    print(f"wrote {output} and {json_path}")


if __name__ == "__main__":
    main()

"""Write a trained model as ONNX or safetensors, with its classes and preprocessing in JSON.

python export.py CHECKPOINT model.onnx           # needs onnx, onnxscript and onnxruntime
python export.py CHECKPOINT model.safetensors    # needs safetensors
"""

from __future__ import annotations

import argparse
import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when imported

import torch

from common.locking import atomic_write

import plumbing
from plumbing import UsageError
from predict import WRITTEN_BY, Classifier, is_exported_safetensors, load, new_parser
from ranks import SIGTERM_STATUS, Sigterm

FORMAT_VERSION = 1  # of OUT.json
LIBRARIES = {".onnx": ["onnx", "onnxscript", "onnxruntime"], ".safetensors": ["safetensors"]}
INPUTS, OUTPUTS = ["pixels"], ["logits", "probabilities"]
TOLERANCE = 1e-3  # between onnxruntime and PyTorch; a fraction of the largest output if over 1
MAX_ONNX_BYTES = 2_000_000_000  # of weights: a protocol buffer ends at 2 GiB


def to_safetensors(classifier: Classifier) -> bytes:
    from safetensors.torch import save

    # The format takes neither channels-last tensors nor two names for one storage.
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in classifier.model.state_dict().items()
    }
    return save(weights, {"format": "pt", "written_by": WRITTEN_BY})


@torch.no_grad()
def to_onnx(classifier: Classifier) -> bytes:
    from onnxruntime import InferenceSession

    if sum(tensor.nbytes for tensor in classifier.state_dict().values()) > MAX_ONNX_BYTES:
        raise UsageError("one ONNX file holds 2 GB of weights at most; write a .safetensors file")
    size = classifier.preprocessing.image_size
    draws = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=draws)
    with converting():
        program = torch.onnx.export(
            classifier,
            (pixels[:2],),
            input_names=INPUTS,
            output_names=OUTPUTS,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        on_cpu = partial(InferenceSession, providers=["CPUExecutionProvider"])  # a GPU rounds more
        program.initialize_inference_session(on_cpu)
        for batch in (pixels[:1], pixels):  # other sizes than the traced one show that it is free
            for theirs, ours in zip(program(batch), classifier(batch)):
                limit = TOLERANCE * max(1, ours.abs().max().item())
                message = f"onnxruntime's outputs are over {limit:.1e} off PyTorch's"
                torch.testing.assert_close(theirs.cpu(), ours, rtol=0, atol=limit, msg=message)
    print("onnxruntime's outputs agree with PyTorch's")
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this computer
    return program.model_proto.SerializeToString()


@contextmanager
def converting() -> Iterator[None]:
    """Keep the exporter's logs off the screen, and give a failure's cause in one line."""
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # onnxruntime's errors have no narrower base
        cause = error.__cause__ or error
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0][:300]
        raise UsageError(
            f"this model cannot be written as ONNX; a .safetensors file takes any model\n{reason}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def check_output(output: Path) -> None:
    """An export may replace an earlier export, and no other file."""
    if output.suffix not in LIBRARIES or output.is_dir():
        raise UsageError(f"{output} must be a file whose name ends in .onnx or .safetensors")
    if not all(map(find_spec, LIBRARIES[output.suffix])):
        libraries = " ".join(LIBRARIES[output.suffix])
        raise UsageError(f"a {output.suffix} file needs `pip install {libraries}`")
    json_path = output.with_suffix(".json")
    if json_path.name.lower() == "result.json":
        raise UsageError(f"{json_path} is the name of a run's results; choose another name")
    for path in (output, json_path):
        if path.exists() and not is_exported(path):
            raise UsageError(f"{path} exists, and is not from an export; choose another name")


def is_exported(path: Path) -> bool:
    if path.suffix == ".safetensors":
        return is_exported_safetensors(path)
    if path.suffix == ".json":
        return {"format_version", "classes", "resize"} <= read_json(path).keys()
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, load_external_data=False).graph
    except DecodeError:
        return False
    names = [end.name for end in (*graph.input, *graph.output)]
    return names == INPUTS + OUTPUTS and is_exported(path.with_suffix(".json"))


def read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


def export(classifier: Classifier, output: Path) -> None:
    """Write `output` and its JSON file. Neither is touched until both are ready."""
    about = {"format_version": FORMAT_VERSION, "classes": classifier.classes}
    text = json.dumps(about | classifier.preprocessing._asdict(), indent=2) + "\n"
    json_path = output.with_suffix(".json")
    twin = output.with_suffix(".safetensors" if output.suffix == ".onnx" else ".onnx")
    if twin.exists() and json_path.exists() and read_json(json_path) != json.loads(text):
        raise UsageError(
            f"{json_path} describes {twin}, which has other classes or preprocessing; "
            "remove that file, or choose another name"
        )
    content = to_onnx(classifier) if output.suffix == ".onnx" else to_safetensors(classifier)
    output.parent.mkdir(parents=True, exist_ok=True)
    with Sigterm() as sigterm, atomic_write(output) as file:  # SIGTERM waits for both
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # a full disk must show before the JSON file is replaced
        with atomic_write(json_path) as json_file:
            json_file.write(text.encode())
    print(f"wrote {output} and {json_path}")
    if sigterm.received:
        raise SystemExit(SIGTERM_STATUS)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("output", type=Path, metavar="OUT", help="a .onnx or .safetensors file")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with plumbing.short_errors():
        check_output(args.output)
        export(load(args.checkpoint, plumbing.typed_values(args)), args.output)


if __name__ == "__main__":
    main()

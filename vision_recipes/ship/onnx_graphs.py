"""Helpers to inspect an export's ONNX graph, and to write a modified one."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from vision_recipes.output import BLANK_CHECKSUM, with_checksum

from .exports import open_session

try:
    import onnx
    from onnx.helper import make_node, set_model_props
    from onnx.numpy_helper import from_array, to_array
except ImportError as error:
    raise ValueError(f"this command needs `pip install onnx` ({error})") from error

__all__ = ["from_array", "make_node", "onnx", "to_array"]  # re-exported after the check above

LAYERS = ("Conv", "Gemm", "MatMul")


def serialize(model: onnx.ModelProto, metadata: dict[str, str]) -> bytes:
    """The content of the model's file, with this metadata and a new checksum."""
    set_model_props(model, metadata | {"checksum": BLANK_CHECKSUM})
    return with_checksum(model.SerializeToString())


def create_session(model: onnx.ModelProto) -> Any:
    """Load the model into an onnxruntime InferenceSession."""
    return open_session(model.SerializeToString(), Path("the changed model"))


def weight_counts(model: onnx.ModelProto) -> dict[str, int]:
    """The number of weights in each convolution and linear layer, by name, from first to last."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    return {
        node.name: sizes[node.input[1]]
        for node in model.graph.node
        if node.op_type in LAYERS and node.input[1] in sizes
    }

"""Rewrite an ONNX model with 8-bit integers. It all happens in memory."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

import numpy as np

from vision_recipes.ship.exports import import_onnxruntime
from vision_recipes.ship.onnx_graphs import (
    LAYERS,
    create_session,
    from_array,
    make_node,
    onnx,
    to_array,
    weight_counts,
)

from .rounding import round_weights

import_onnxruntime()  # first, so that its telemetry is off
try:
    from google.protobuf.message import DecodeError
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorsData
    from onnxruntime.quantization.quant_utils import add_infer_metadata
except ImportError as error:
    raise ValueError(f"quantize needs `pip install onnx` ({error})") from error

# After int8 convolutions these run in integers too, which avoids converting to float and back.
BETWEEN_LAYERS = ("Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool")
REDUCED_RANGE = 64  # 7-bit weights: with 8 bits, sums overflow on x86 processors without VNNI
PRODUCER = "onnx.quantize"  # how onnxruntime signs the files that it quantizes

Ranges = dict[str, tuple[np.ndarray, np.ndarray]]  # a tensor's lowest and highest value, by name


def parse(content: bytes) -> onnx.ModelProto:
    model = onnx.shape_inference.infer_shapes(content)
    add_infer_metadata(model)  # stops onnxruntime from inferring shapes again via a temporary file
    return model


def quantized_metadata(content: bytes) -> dict[str, str] | None:
    """A quantized model's metadata, or None for any other content."""
    try:
        model = onnx.load_from_string(content)
    except DecodeError:
        return None
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return metadata if model.producer_name == PRODUCER else None


def body_layers(model: onnx.ModelProto) -> list[str]:
    """The layers that may compute in int8. The head is excluded: logits need more than 8 bits."""
    body = list(weight_counts(model))[:-1]
    if not body:
        raise ValueError(
            "nothing to quantize: this model has no layer with weights before its head"
        )
    products = {node.name for node in model.graph.node if node.op_type == "MatMul"}
    # In a transformer, take only the linear layers. Its one convolution, the patch embedding,
    # takes little time and would add a third of the error.
    return [layer for layer in body if layer in products] or body


def integer_nodes(model: onnx.ModelProto, layers: Sequence[str]) -> list[onnx.NodeProto]:
    """These layers, and the simple operations whose inputs would all be integers already."""
    nodes = []
    in_integers: set[str] = set()  # the names of tensors
    for node in model.graph.node:
        inputs = node.input[:1] if node.op_type == "Clip" else node.input  # skip Clip's bounds
        if node.name in layers or (node.op_type in BETWEEN_LAYERS and in_integers >= {*inputs}):
            nodes.append(node)
            if node.op_type != "MatMul":
                in_integers.update(node.output)
    return nodes


def measure_ranges(
    model: onnx.ModelProto, layers: Sequence[str], batches: Iterable[np.ndarray]
) -> Ranges:
    """Calibration: the range of each value that goes into these layers or comes out of them."""
    nodes = integer_nodes(model, layers)
    # onnxruntime 1.18 wants a range for each Softmax, though none is quantized.
    nodes += [node for node in model.graph.node if node.op_type == "Softmax"]
    names = sorted({name for node in nodes for name in (node.input[0], node.output[0])})
    probed = copy.deepcopy(model)
    del probed.graph.output[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_session(probed)
    lows, highs = [], []
    for batch in batches:
        for pixels in batch:  # one at a time, since every layer's output is kept in memory
            values = session.run(names, {"pixels": pixels[None]})
            lows.append([each.min() for each in values])
            highs.append([each.max() for each in values])
    return dict(zip(names, zip(np.min(lows, axis=0), np.max(highs, axis=0))))


def with_int8_layers(
    model: onnx.ModelProto, layers: Sequence[str], ranges: Ranges
) -> onnx.ModelProto:
    """A copy of the model in which these layers compute in int8.

    This is static quantization: the ranges are fixed by calibration. Unlike dynamic quantization,
    it gives an image the same answer in any batch.
    """
    model = copy.deepcopy(model)
    nodes = integer_nodes(model, layers)
    kernels = {node.input[1] for node in nodes if node.op_type == "Conv"}
    for tensor in model.graph.initializer:
        if tensor.name in kernels:  # round them our way first; onnxruntime then keeps these values
            integers, scale = round_weights(to_array(tensor), 0, REDUCED_RANGE)
            tensor.CopyFrom(from_array(integers * scale, tensor.name))
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=[*LAYERS, *BETWEEN_LAYERS],
        # A transformer's MatMul outputs have a few huge outliers, so 8 bits would be too coarse.
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )
    quantized = quantizer.quantize_model()
    quantizer.model.topological_sort()  # as the ONNX standard requires
    shield_float_layers(quantized.graph, layers)
    return quantized


def shield_float_layers(graph: onnx.GraphProto, int8_layers: Sequence[str]) -> None:
    """Stop onnxruntime from quantizing the convolutions that should stay in float32.

    On loading, it would coarsely quantize a float convolution that lies between two int8 ones.
    Putting a Sum with a single input in front changes no value, and hides that pattern from it.
    """
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Conv" and node.name not in int8_layers and node.input[0] in dequantized:
            shield = make_node("Sum", node.input[:1], [f"{node.name}.input"])
            node.input[0] = shield.output[0]
            graph.node.insert(place, shield)


def with_int8_weights(model: onnx.ModelProto, float_budget: float) -> onnx.ModelProto:
    """A copy in which the layers that compute in float32 store their weights as int8.

    The smallest layers keep float32 weights, up to a total of `float_budget` weights, because they
    suffer most from rounding and add least to the file.
    """
    model = copy.deepcopy(model)
    graph, counts = model.graph, weight_counts(model)
    nodes = {node.name: node for node in graph.node}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for layer in sorted(counts, key=counts.__getitem__):
        float_budget -= counts[layer]
        tensor = tensors.pop(nodes[layer].input[1], None)  # layers may share their weights
        if float_budget < 0 and tensor is not None:
            store_as_int8(graph, tensor, output_axis(nodes[layer]))
    return model


def output_axis(layer: onnx.NodeProto) -> int:
    """The axis of a layer's weights that has an entry for each output channel."""
    is_transposed = any(each.name == "transB" and each.i for each in layer.attribute)
    return 0 if layer.op_type == "Conv" or is_transposed else -1


def store_as_int8(graph: onnx.GraphProto, tensor: onnx.TensorProto, axis: int) -> None:
    """Replace the weights by integers times a scale for each output channel.

    onnxruntime computes a Cast and a Mul of constants once, on loading. A DequantizeLinear node
    would do the same job, but would run in every forward pass.
    """
    name = tensor.name
    integers, scale = round_weights(to_array(tensor), axis, 127)
    tensor.CopyFrom(from_array(integers, f"{name}.int8"))
    graph.initializer.append(from_array(scale, f"{name}.scale"))
    cast = make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=onnx.TensorProto.FLOAT)
    graph.node.insert(0, cast)
    graph.node.insert(1, make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]))

"""Add a run's index (see index.py) to an ONNX export, as the boolean output `familiar`.

A few extra nodes compute an image's features, their cosine similarity to each training image, and
whether the largest similarity reaches the threshold. Only the index's features and threshold go
into the file. No image, path or label does.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vision_recipes.images import drawn_image
from vision_recipes.output import write_whole

from .exports import read_export
from .index import Index, feature_layers, unit_length
from .onnx_graphs import (
    create_session,
    from_array,
    make_node,
    onnx,
    serialize,
    to_array,
    weight_counts,
)

PREFIX = "familiar"  # starts the name of every tensor that is added


class FamiliarOutput(NamedTuple):
    layers: list[str]  # the names of the nodes whose inputs make up the features
    rows: np.ndarray  # the training images' features, as in Index.rows
    threshold: float

    def added_to(self, model: onnx.ModelProto) -> onnx.ModelProto:
        model = with_features(model, self.layers)
        graph = model.graph
        constants = {
            "familiar.rows": self.rows.T,
            "familiar.threshold": np.array(self.threshold, np.float32),
            "familiar.axes": np.array([1], np.int64),
        }
        graph.initializer.extend(from_array(array, name) for name, array in constants.items())
        steps: list[tuple[str, list[str], str, dict]] = [
            # The first two depend only on constants, so onnxruntime computes them once, on loading.
            ("Cast", ["rows"], "floats", {"to": onnx.TensorProto.FLOAT}),
            ("LpNormalization", ["floats"], "directions", {"axis": 0}),
            ("LpNormalization", ["features"], "direction", {"axis": 1}),
            ("MatMul", ["direction", "directions"], "similarities", {}),
            ("ReduceMax", ["similarities", "axes"], "similarity", {"keepdims": 0}),
        ]
        for kind, inputs, output, options in steps:
            names = [f"{PREFIX}.{name}" for name in inputs]
            graph.node.append(make_node(kind, names, [f"{PREFIX}.{output}"], **options))
        compared = ["familiar.similarity", "familiar.threshold"]
        graph.node.append(make_node("GreaterOrEqual", compared, ["familiar"]))
        verdict = onnx.helper.make_tensor_value_info("familiar", onnx.TensorProto.BOOL, ["batch"])
        graph.output.append(verdict)
        return model

    def features(self, model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> np.ndarray:
        """The images' features (N, width). `model` must not have the `familiar` output yet."""
        probed = with_features(model, self.layers)
        probed.graph.output.append(onnx.ValueInfoProto(name="familiar.features"))
        session = create_session(probed)
        parts = [session.run(["familiar.features"], {"pixels": each})[0] for each in batches]
        return np.concatenate(parts)

    def similarities(self, model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> np.ndarray:
        """Each image's cosine similarity to its nearest training image."""
        directions = unit_length(self.rows)
        rows = unit_length(self.features(model, batches))
        return np.array([(directions @ row).max() for row in rows])


def with_features(model: onnx.ModelProto, layers: list[str]) -> onnx.ModelProto:
    """A copy of the model that also computes familiar.features, as classifier.as_features does."""
    model = copy.deepcopy(model)
    nodes, parts = model.graph.node, []
    by_name = {node.name: node for node in nodes}
    for number, layer in enumerate(layers):
        source, part = by_name[layer].input[0], f"{PREFIX}.part{number}"
        if by_name[layer].op_type == "Conv":
            nodes.append(make_node("GlobalAveragePool", [source], [f"{part}.pooled"]))
            source = f"{part}.pooled"
        nodes.append(make_node("Flatten", [source], [f"{part}.flat"]))
        nodes.append(make_node("LpNormalization", [f"{part}.flat"], [part], axis=1))
        parts.append(part)
    nodes.append(make_node("Concat", parts, ["familiar.features"], axis=1))
    return model


def find_layers(model: onnx.ModelProto) -> list[str]:
    head = list(weight_counts(model))[-1]
    convolutions = [node.name for node in model.graph.node if node.op_type == "Conv"]
    return feature_layers([*(name for name in convolutions if name != head), head])


def remove_familiar_output(model: onnx.ModelProto) -> FamiliarOutput | None:
    """Remove the `familiar` output from `model` in place and return it, or None if it has none."""
    graph = model.graph
    if "familiar" not in (output.name for output in graph.output):
        return None
    constants = {tensor.name: tensor for tensor in graph.initializer}
    rows, threshold = (to_array(constants[f"{PREFIX}.{name}"]) for name in ("rows", "threshold"))
    for node in [node for node in graph.node if node.output[0].startswith(PREFIX)]:
        graph.node.remove(node)
    lists: list[Any] = [graph.initializer, graph.output, graph.value_info]
    for entries in lists:
        for entry in [entry for entry in entries if entry.name.startswith(PREFIX)]:
            entries.remove(entry)
    return FamiliarOutput(find_layers(model), rows.T, float(threshold))


def add_to_export(path: Path, index: Index) -> None:
    model = onnx.load_from_string(path.read_bytes())
    output = FamiliarOutput(find_layers(model), index.rows, index.threshold)
    test_pixels = read_export(path).view.pixels(drawn_image())[None]
    if not index.fits(output.features(model, [test_pixels])[0]):
        print(
            f"note: {path} gets no output `familiar`, because its features differ from the "
            "index's. To keep that output, export with the run's own preprocessing flags.",
            file=sys.stderr,
        )
        return
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    write_whole(path, serialize(output.added_to(model), metadata))
    print(f"added the output `familiar`, from {len(index.rows):,} training images")

"""Read a checkpoint that Caffe2 wrote (.mdl), and infer the network from its tensors.

A .mdl is a minidb of named tensors, which Caffe2 calls blobs. It has no checksum, so damage inside
a tensor cannot be detected. It stores the step, but not the epoch size, the batch size or the
preprocessing, so those flags must be given again.
"""

from __future__ import annotations

import math
import re
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from flags import UsageError
from formats import Blob, minidb_spans, read_span
from model import BLOCKS, blob_names, caffe2_network

FLOAT16 = 12  # Caffe2 stores each float16's bits in an int32
DATA_TYPES = {
    1: ("float_data", np.float32),
    2: ("int32_data", np.int32),
    10: ("int64_data", np.int64),
    FLOAT16: ("int32_data", np.int32),
    13: ("double_data", np.float64),
}


class Mdl(NamedTuple):
    network: dict[str, Any]  # the flags that define the architecture
    state_dict: dict[str, Tensor]
    momentum: dict[str, Tensor]  # by parameter name; a model that Caffe2 exported has none
    step: int


def read_blobs(path: Path) -> dict[str, np.ndarray]:
    """Every tensor, by its full name. Large ones are stored in chunks, in any order."""
    chunks, shapes = defaultdict(list), {}
    for span in minidb_spans(path):
        try:
            blob = Blob.FromString(read_span(path, *span))
        except (DecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is damaged or not a Caffe2 checkpoint") from error
        tensor, kind = blob.tensor, blob.tensor.data_type or 1
        if blob.type == "Tensor" and kind in DATA_TYPES:
            field, dtype = DATA_TYPES[kind]
            values: np.ndarray = np.array(getattr(tensor, field), dtype)
            values = values.astype(np.uint16).view(np.float16) if kind == FLOAT16 else values
            chunks[str(blob.name)].append((tensor.segment.begin, values))
            shapes[str(blob.name)] = tuple(tensor.dims)

    blobs = {}
    for name, shape in shapes.items():
        begins, parts = zip(*sorted(chunks.pop(name), key=lambda chunk: chunk[0]))
        edges = np.cumsum([0, *map(len, parts)]).tolist()
        if edges != [*begins, math.prod(shape)] or min(shape, default=0) < 0:
            raise UsageError(f"{path} is cut short or damaged: part of {name!r} is missing")
        blobs[name] = np.concatenate(parts).reshape(shape)
    return blobs


def read_mdl(path: Path) -> Mdl:
    # A name begins with its device, as in gpu_0/conv1_w.
    blobs = {name.rpartition("/")[2]: torch.from_numpy(v) for name, v in read_blobs(path).items()}
    if not any(name.endswith("_w") for name in blobs):
        if any(name.endswith("_riv") for name in blobs):
            raise UsageError(
                f"{path} contains no weights: Caffe2 did not save them under --use_cpu"
            )
        raise UsageError(f"{path} is not a checkpoint of Caffe2's ImageNet trainer")
    try:
        return _translate(blobs)
    except LookupError as error:
        raise UsageError(
            f"{path} is cut short, or from another trainer: it lacks {error}"
        ) from error


def _translate(blobs: dict[str, Tensor]) -> Mdl:
    """Rename each blob to its key in the PyTorch model's state dict."""
    network = _infer_network(blobs)
    with torch.device("meta"):  # only its names and shapes are wanted
        model = caffe2_network(Namespace(**network, device="meta"), network["num_labels"])
    names, expected = blob_names(model), model.state_dict()
    weights = {key: _full_precision(blobs, name) for key, name in names.items()}
    momentum, step = {}, int(blobs.get("optimizer_iteration", 0))
    if any(name.endswith("_momentum") for name in blobs):
        step = int(blobs["optimizer_iteration"])
        for key, _ in model.named_parameters():
            master = blobs.get(f"{names[key]}_fp32_momentum")
            momentum[key] = blobs[f"{names[key]}_momentum"] if master is None else master
    for key, tensor in (*weights.items(), *momentum.items()):
        if tensor.shape != expected[key].shape:
            raise KeyError(f"{names[key]} of shape {list(expected[key].shape)}")
    counters = {key: torch.tensor(0) for key in expected.keys() - weights.keys()}  # BatchNorm's
    return Mdl(network, weights | counters, momentum, step)


def _full_precision(blobs: dict[str, Tensor], name: str) -> Tensor:
    """A blob in float32. Prefer its float32 master copy, unless --float16_compute left it stale."""
    blob, master = blobs[name], blobs.get(f"{name}_fp32")
    return master if master is not None and torch.equal(master.half(), blob) else blob.float()


def _infer_network(blobs: dict[str, Tensor]) -> dict[str, Any]:
    heads = [name for name in blobs if re.fullmatch(r"last_out_L\d+_w", name)]
    labels, features = blobs[heads[0] if heads else "last_out_L<labels>_w"].shape
    if "stage1_conv_w" in blobs:
        channels = blobs["stage1_conv_w"].shape[1]
        return {"model": "shufflenet", "num_channels": channels, "num_labels": labels}
    count = sum(bool(re.fullmatch(r"comp_\d+_conv_1_w", name)) for name in blobs)
    depths = [
        d for d, blocks in BLOCKS.items() if sum(blocks) == count and (d < 50) == (features == 512)
    ]
    if not depths:
        raise KeyError("the blocks of a known depth")
    inner, width = blobs["comp_0_conv_2_w"].shape[:2]
    return {
        "model": "resnext",
        "num_layers": depths[0],
        "resnext_num_groups": inner // width,
        "resnext_width_per_group": width,
        "num_channels": blobs["conv1_w"].shape[1],
        "num_labels": labels,
    }

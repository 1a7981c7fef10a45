"""Open a file of weights safely, and give a ViT's tensors DINO's official names.

Old training checkpoints open safely only on current PyTorch. export_backbone.py rewrites them
as plain tensors for train_ipu.py, which cannot import this file.
"""

from __future__ import annotations

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from dino_backbone import TIMM_HINT
from dino_checkpoint import find_head
from dino_hub import (
    FILE_NAMES,  # noqa: F401 (also importable from here)
    INDEX_SUFFIX,
    SUFFIXES,  # noqa: F401
    locate,  # noqa: F401
    shard_files,
)
from plumbing import DamagedFileError, read_tensors

CLASS_TOKEN = re.compile(r"(|.*?\.)(embeddings\.)?cls_token")  # behind its network's prefix
NOT_BACKBONE = re.compile(r"(head|dino_head|ibot_head|classifier|pooler)\..*|mask_token")
# From transformers', timm's and DINOv2's chunked names to the official ones. Order matters.
RENAMES = [
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.|^layers\.|^blocks\.\d+\.(?=\d)", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.q_proj", "attn.query"),
    (r"attention\.k_proj", "attn.key"),
    (r"attention\.v_proj", "attn.value"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"intermediate\.dense|mlp\.(w12|weights_in)", "mlp.fc1"),
    (r"output\.dense|mlp\.(w3|weights_out|down_proj)", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"^layernorm", "norm"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^reg_token$", "register_tokens"),
]
# The layers that transformers keeps in parts, which are joined in this order.
JOINED = {
    "attn.qkv": ("attn.query", "attn.key", "attn.value"),
    "mlp.fc1": ("mlp.gate_proj", "mlp.up_proj"),
}


def open_safely(path: Path) -> dict[str, Any]:
    """A file's tensors and plain values, or those of all the shards that an index lists."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    if path.name.endswith(INDEX_SUFFIX):
        shards = [_open_file(shard) for shard in shard_files(path)]
        return {name: tensor for shard in shards for name, tensor in shard.items()}
    return _open_file(path)


def _open_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise DamagedFileError(f"{path} is cut short, damaged or not a checkpoint") from error
    try:
        with torch.serialization.safe_globals(_harmless_globals()):
            return read_tensors(path)
    except DamagedFileError as error:
        if wanted := re.search(r"GLOBAL (\S+)", str(error.__cause__)):
            raise ValueError(f"{path} holds a {wanted[1]}, which is not safe to load") from error
        raise


def _harmless_globals() -> list[Any]:
    """DINO's trainer also saves its flags, and a learning rate that is a NumPy scalar."""
    scalar = np.float64(0).__reduce__()[0]
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    dtypes = [type(np.dtype(kind)) for kind in ("f4", "f8", "i8")]
    return [Namespace, np.dtype, *dtypes, *scalars]


def read_backbone(path: Path, checkpoint_key: str) -> dict[str, Tensor]:
    """The backbone's tensors alone, in float32 and under the official names."""
    content = open_safely(path)
    tensors = _flatten(content)
    if not any(map(CLASS_TOKEN.fullmatch, tensors)):
        raise ValueError(f"{path} holds no ViT backbone; it seems to hold {_guess(content)}")
    prefix = _choose_prefix(path, list(tensors), checkpoint_key)
    weights = {}
    for key, tensor in tensors.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            for pattern, replacement in RENAMES:
                name = re.sub(pattern, replacement, name)
            if not NOT_BACKBONE.fullmatch(name):
                weights[name] = tensor.float()

    _join_parts(weights)
    if f"{prefix}reg_token" in tensors and "pos_embed" in weights:
        # timm has already added the class token's position to the token itself.
        weights["pos_embed"] = torch.nn.functional.pad(weights["pos_embed"], (0, 0, 1, 0))
    return weights


def _join_parts(weights: dict[str, Tensor]) -> None:
    for whole, parts in JOINED.items():
        for first in [name for name in weights if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in weights for name in names):  # otherwise the strict load names the gap
                tensors = [weights.pop(name) for name in names]
                weights[first.replace(parts[0], whole)] = torch.cat(tensors)


def _flatten(content: dict[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            tensors |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
    return tensors


def _choose_prefix(path: Path, keys: list[str], checkpoint_key: str) -> str:
    """Each ViT in a file has one class token, and its other tensors share that one's prefix."""
    matches = [CLASS_TOKEN.fullmatch(key) for key in keys]
    networks = [match[1] for match in matches if match]
    named = [prefix for prefix in networks if checkpoint_key in prefix.split(".")]
    averaged = [prefix for prefix in networks if prefix.startswith("state_dict_ema.")]
    has_roles = any({"teacher", "student"} & set(prefix.split(".")) for prefix in networks)
    chosen = named if named or has_roles else averaged or networks
    if len(chosen) != 1:
        raise ValueError(
            f"--checkpoint_key {checkpoint_key} picks none of {', '.join(networks)} in {path}"
        )
    return chosen[0]


def _guess(content: dict[str, Any]) -> str:
    keys = list(_flatten(content))
    if content.get("example") == "dino_linear" or find_head(content):
        return "a linear head, which --evaluate takes"
    if any(key.endswith("linear.weight") for key in keys) and len(keys) == 1:
        return "a linear head without its bias"
    if any("running_mean" in key for key in keys):
        return f"a convolutional network;\n{TIMM_HINT}"
    return f"{len(keys)} other tensors, such as {keys[0]};\n{TIMM_HINT}" if keys else "no tensors"

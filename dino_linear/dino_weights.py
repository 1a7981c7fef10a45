"""Find a backbone's weights, open them safely, and give them DINO's official names.

Old training checkpoints open safely only on current PyTorch. export_backbone.py rewrites them
as plain tensors for train_ipu.py, which cannot import this file.
"""

from __future__ import annotations

import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
SUFFIXES = (".pth", ".pt", ".tar", ".bin", ".ckpt", ".safetensors")
NOT_BACKBONE = re.compile(r"(head|dino_head|ibot_head|classifier|pooler)\..*|mask_token")
# From transformers', timm's and DINOv2's chunked names to the official ones. Order matters.
RENAMES = [
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.|^blocks\.\d+\.(?=\d)", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense|mlp\.(w12|weights_in)", "mlp.fc1"),
    (r"output\.dense|mlp\.(w3|weights_out)", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"^layernorm", "norm"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^reg_token$", "register_tokens"),
]


def locate(name: str) -> Path:
    """The weights' file, for a file, a downloaded model folder or a Hugging Face name."""
    path = Path(name).expanduser()
    for candidate in (path, *map(path.joinpath, FILE_NAMES)):
        if candidate.is_file():
            return candidate
    if path.is_dir():
        raise FileNotFoundError(f"--pretrained_weights: {path} holds no {' or '.join(FILE_NAMES)}")
    if path.suffix in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise FileNotFoundError(f"--pretrained_weights: there is no file at {path}")

    from huggingface_hub import hf_hub_download  # a slow import that local files do without

    for local_only in (True, False):
        for file_name in FILE_NAMES:
            with suppress(Exception):  # the client raises its own errors and its HTTP library's
                return Path(hf_hub_download(name, file_name, local_files_only=local_only))
    raise OSError(
        f"--pretrained_weights {name} is no file, and Hugging Face gave no weights for it"
    )


def open_safely(path: Path) -> dict[str, Any]:
    """Tensors and plain values, with the flags and the NumPy rate that DINO's trainer saves."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    scalar: Any = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [
        Namespace,
        np.dtype,
        *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8")),
    ]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([*allowed, *names]):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged file can raise nearly anything
        if wanted := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(f"{path} holds a {wanted[1]}, which is not safe to load") from error
        raise ValueError(f"{path} is cut short, damaged or not a checkpoint") from error


def read_backbone(path: Path, checkpoint_key: str) -> dict[str, Tensor]:
    """The backbone's tensors alone, in float32 and under the official names."""
    tensors = _flatten(open_safely(path))
    prefix = _choose_prefix(path, list(tensors), checkpoint_key)
    weights = {}
    for key, tensor in tensors.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            for pattern, replacement in RENAMES:
                name = re.sub(pattern, replacement, name)
            if not NOT_BACKBONE.fullmatch(name):
                weights[name] = tensor.float()

    for query in [name for name in weights if ".attn.query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in weights for part in parts):  # otherwise the strict load names the gap
            weights[query.replace("query", "qkv")] = torch.cat([weights.pop(p) for p in parts])
    if f"{prefix}reg_token" in tensors and "pos_embed" in weights:
        # timm has already added the class token's position to the token itself.
        weights["pos_embed"] = torch.nn.functional.pad(weights["pos_embed"], (0, 0, 1, 0))
    return weights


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
    matches = [re.fullmatch(r"(|.*?\.)(embeddings\.)?cls_token", key) for key in keys]
    networks = [match[1] for match in matches if match]
    if not networks:
        raise ValueError(f"{path} holds no ViT backbone; it seems to hold {_guess(keys)}")
    named = [prefix for prefix in networks if checkpoint_key in prefix.split(".")]
    averaged = [prefix for prefix in networks if prefix.startswith("state_dict_ema.")]
    has_roles = any({"teacher", "student"} & set(prefix.split(".")) for prefix in networks)
    chosen = named if named or has_roles else averaged or networks
    if len(chosen) != 1:
        raise ValueError(
            f"--checkpoint_key {checkpoint_key} picks none of {', '.join(networks)} in {path}"
        )
    return chosen[0]


def _guess(keys: list[str]) -> str:
    if any(re.search(r"(^|\.)linear\.weight$|^(state_dict\.)?weight$", key) for key in keys):
        return "a linear head, which --evaluate takes"
    if any("running_mean" in key for key in keys):
        return "a convolutional network"
    return f"{len(keys)} other tensors, such as {keys[0]}" if keys else "no tensors"

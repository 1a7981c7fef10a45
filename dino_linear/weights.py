"""Find the weights that --weights names, open them safely, and rename a ViT's tensors to DINO's."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from common.locking import DamagedFile, checked_load

from flags import UsageError

INDEX = ".index.json"  # such a file lists the shards of a large model
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
MODEL_FILES = [name + ending for name in HUB_FILES for ending in ("", INDEX)]
TIMM_HINT = "other networks load from timm's model folders and names, such as timm/resnet50.a1_in1k"

CLASS_TOKEN = re.compile(r"(|.*?\.)(embeddings\.)?cls_token")  # group 1 is its network's prefix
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

# Finding them


def is_on_hub(name: str) -> bool:
    return not Path(name).is_absolute()  # see weights_name in flags.py


def locate(name: str) -> Path:
    """The weights' file or index, for a file, a model folder or a Hugging Face name."""
    path = Path(name)
    if path.is_file():
        return path
    if not (path.is_dir() or is_on_hub(name)):
        raise FileNotFoundError(f"--weights: there is no file at {path}")
    file = next(filter(None, (model_file(name, each) for each in MODEL_FILES)), None)
    if file is None:
        raise FileNotFoundError(f"--weights {name} contains no {' or '.join(HUB_FILES)}")
    for shard in _shard_names(file) if file.name.endswith(INDEX) else []:
        if not model_file(name, shard, beside=file):
            raise FileNotFoundError(f"{file} lists the shard {shard}, which is missing")
    return file


def model_file(name: str, file: str, beside: Path | None = None) -> Path | None:
    """A file of a model's folder or repository, if it has one. A cached one needs no network."""
    if not is_on_hub(name):
        path = beside.with_name(file) if beside else Path(name) / file
        return path if path.is_file() else None
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import

    revision = beside.parent.name if beside else None  # all files must be of one commit
    if cached := try_to_load_from_cache(name, file, revision=revision):
        return Path(cached) if isinstance(cached, str) else None  # or it is known to be absent
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the client raises its own errors and its HTTP library's
        causes = {
            errors.GatedRepoError: "it is gated; accept its terms, then run `hf auth login`",
            errors.RepositoryNotFoundError: "it was not found; if private, run `hf auth login`",
            errors.LocalEntryNotFoundError: "no answer; is this machine offline?",
        }
        if isinstance(error, errors.EntryNotFoundError) and type(error) not in causes:
            return None
        cause = causes.get(type(error), str(error).strip().partition("\n")[0])
        raise OSError(f"{name} is not a file, and Hugging Face gave no {file}: {cause}") from error


# Opening them


def read_json(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def read_file(path: Path) -> dict[str, Any]:
    """A file's tensors and plain values, or those of its shards. No code in a file is ever run."""
    if path.name.endswith(INDEX):
        shards = [read_file(path.with_name(name)) for name in _shard_names(path)]
        return {key: value for shard in shards for key, value in shard.items()}
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with allowing_harmless_objects():
            return checked_load(path)
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{path} is cut short, damaged or not a checkpoint") from error
    except DamagedFile as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error.__cause__)):
            raise UsageError(
                f"{path} contains a {refused[1]}, which is not safe to load"
            ) from error
        raise


def allowing_harmless_objects() -> AbstractContextManager[Any]:
    """Allow the other objects in DINO's checkpoints: its flags, and a NumPy learning rate."""
    scalar = np.float64(0).__reduce__()[0]
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    dtypes = [type(np.dtype(kind)) for kind in ("f4", "f8", "i8")]
    allow: Any = getattr(torch.serialization, "safe_globals", nullcontext)  # torch 2.0 lacks it
    return allow([Namespace, np.dtype, *dtypes, *scalars])


def _shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name or name.endswith(INDEX) for name in names):
        raise UsageError(f"{index} is damaged: its weight_map must name files in its own folder")
    return names


# Naming a ViT's tensors


def read_vit(path: Path, checkpoint_key: str) -> dict[str, Tensor]:
    """The backbone's tensors alone, in float32 and under the official names."""
    tensors = _flatten(read_file(path))
    prefix = _choose_prefix(path, list(tensors), checkpoint_key)
    weights = {}
    for key, tensor in tensors.items():
        if key.startswith(prefix):
            name = key[len(prefix) :]
            for pattern, replacement in RENAMES:
                name = re.sub(pattern, replacement, name)
            if not NOT_BACKBONE.fullmatch(name):
                weights[name] = tensor.float()

    _join_parts(weights)
    for name in ("pos_embed", "patch_embed.proj.weight", "blocks.0.mlp.fc2.weight"):
        if name not in weights:
            raise UsageError(f"{path} seems to be part of a ViT: it lacks {name};\n{TIMM_HINT}")
    if f"{prefix}reg_token" in tensors:  # timm has added the class token's position to the token
        weights["pos_embed"] = torch.nn.functional.pad(weights["pos_embed"], (0, 0, 1, 0))
    return weights


def _flatten(content: dict[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            tensors.update(_flatten(value, f"{prefix}{key}."))
        elif isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
    return tensors


def _choose_prefix(path: Path, keys: list[str], checkpoint_key: str) -> str:
    """Each ViT in a file has one class token, and its other tensors share that one's prefix."""
    networks = [match[1] for match in map(CLASS_TOKEN.fullmatch, keys) if match]
    if not networks:
        raise UsageError(f"{path} contains no ViT backbone; it seems to contain {_guess(keys)}")
    named = [prefix for prefix in networks if checkpoint_key in prefix.split(".")]
    averaged = [prefix for prefix in networks if prefix.startswith("state_dict_ema.")]
    has_roles = any({"teacher", "student"} & set(prefix.split(".")) for prefix in networks)
    chosen = named if named or has_roles else averaged or networks
    if len(chosen) != 1:
        raise UsageError(
            f"--checkpoint_key {checkpoint_key} must select one of the networks in {path}: "
            f"{', '.join(networks)}"
        )
    return chosen[0]


def _guess(keys: list[str]) -> str:
    if any("running_mean" in key for key in keys):
        return f"a convolutional network;\n{TIMM_HINT}"
    if any(re.fullmatch(r"(state_dict\.|.*linear\.)?weight", key) for key in keys):
        return "a linear head, which --evaluate takes"
    return f"{len(keys)} other tensors, such as {keys[0]};\n{TIMM_HINT}" if keys else "no tensors"


def _join_parts(weights: dict[str, Tensor]) -> None:
    for whole, parts in JOINED.items():
        for first in [name for name in weights if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in weights for name in names):  # otherwise the strict load reports it
                tensors = [weights.pop(name) for name in names]
                weights[first.replace(parts[0], whole)] = torch.cat(tensors)

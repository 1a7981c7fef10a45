"""Backbones other than DINO's ViT: any of timm's, or a module of your own."""

from __future__ import annotations

import hashlib
import inspect
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from dino_backbone import tensor_digest
from plumbing import UsageError, shortage


class OtherBackbone(nn.Module):
    """Normalised images to the model's pooled output (N, width), or to a ViT's class tokens."""

    def __init__(self, model: nn.Module, taps: int = 1, patch_mean: bool = False) -> None:
        super().__init__()
        self.model: Any = model
        self.taps, self.patch_mean = taps, patch_mean
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> OtherBackbone:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if self.taps == 1 and not self.patch_mean:
            return self.model(images)
        blocks = self.model.forward_intermediates(
            images,
            indices=self.taps,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        features = [prefix[:, 0] for _, prefix in blocks]
        if self.patch_mean:
            patches, _ = blocks[-1]
            features.append(patches.mean(1))
        return torch.cat(features, dim=1)


def build_timm(weights: dict[str, Tensor], args: Namespace) -> nn.Module:
    """timm's model, less its classifier. timm renames old keys, and resizes position embeddings."""
    import timm  # a slow import that a warm cache does without

    architecture, options = args.timm_model["architecture"], dict(args.timm_model["options"])
    if ":" in architecture or not timm.is_model(architecture):
        raise UsageError(f"timm {timm.__version__} has no {architecture}; try a newer timm")
    if args.norm_eps:
        raise UsageError("--norm-eps does not apply to a backbone that timm builds")
    if args.num_heads:
        options["num_heads"] = args.num_heads
    registered = timm.get_pretrained_cfg(architecture)
    if "img_size" in options or (registered and registered.fixed_input_size):
        options["img_size"] = args.image_size
    source = {"state_dict": weights, "label_offset": 0}
    if "num_classes" in options:  # if the two differed, timm would stop being strict
        source["num_classes"] = options["num_classes"]
    try:
        with _noting_missing_keys() as missing:
            model: Any = timm.create_model(
                architecture, True, pretrained_cfg_overlay=source, checkpoint_path=None, **options
            )
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if shortage(error):
            raise
        cause = str(error).strip().rpartition("\n")[2].strip()[:160]
        raise UsageError(
            f"--pretrained_weights do not fit timm's {architecture}: {cause}"
        ) from error
    model.reset_classifier(0)
    if missing := missing & model.state_dict().keys():
        raise UsageError(f"--pretrained_weights lack {min(missing)} of timm's {architecture}")
    for weight in model.parameters():
        if weight.ndim == 4:  # convolutions are fastest in this layout
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return model


@contextmanager
def _noting_missing_keys() -> Iterator[set[str]]:
    """timm loads a few families, such as DLA, with strict=False, and has no switch for that."""
    missing: set[str] = set()
    load = nn.Module.load_state_dict

    def load_and_note(*arguments: Any, **options: Any) -> Any:
        result = load(*arguments, **options)
        missing.update(result.missing_keys)
        return result

    with patch.object(nn.Module, "load_state_dict", load_and_note):
        yield missing


def describe_other(model: Any, identity: str, image_size: int) -> dict[str, Any]:
    """What `dino_backbone.describe` tells of DINO. `identity` stands for the model and weights."""
    features = probe(model, image_size)
    tokens = _gives_class_tokens(model)
    return {
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "width": features.shape[1],
        "depth": len(model.blocks) if tokens else 1,
        "patch_size": model.patch_embed.patch_size[0] if tokens else None,
        "version": 0,
    }


def describe_own(model: nn.Module, image_size: int) -> dict[str, Any]:
    """An edit to `forward` changes neither weights nor layers, so the cache also keys on output."""
    layers = [type(layer).__name__ for layer in model.modules()]
    about = describe_other(model, f"{layers} {tensor_digest(model.state_dict())}", image_size)
    about["sample_output"] = tensor_digest({"": probe(model, image_size)})
    return {**about, "label": f"create_backbone's {type(model).__name__}"}


@torch.no_grad()
def probe(model: nn.Module, image_size: int) -> Tensor:
    """The features of one image of noise, or an error that names what to change."""
    noise = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    try:
        features = model.eval()(noise)
    except (AssertionError, RuntimeError, ValueError) as error:
        if shortage(error):
            raise
        cause = str(error).partition("\n")[0]
        raise UsageError(f"the backbone fails at --image-size {image_size}: {cause}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise UsageError("create_backbone's model must return one tensor, of shape (N, width)")
    return features


def _gives_class_tokens(model: Any) -> bool:
    if getattr(model, "cls_token", None) is None or not hasattr(model, "forward_intermediates"):
        return False
    return "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters

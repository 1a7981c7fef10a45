"""timm's VisionTransformer, set up to give the features that DINO's and DINOv2's own code gives."""

from __future__ import annotations

import hashlib
import math
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_flags import WIDTHS

DINO_EPS = 1e-6  # of LayerNorm
TIMM_HINT = "other networks load from timm's model folders and names, such as timm/resnet50.a1_in1k"


def tensor_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].float().contiguous().numpy().data)
    return digest.hexdigest()


def describe(weights: dict[str, Tensor]) -> dict[str, Any]:
    """What the tensors tell of their network, with a digest that identifies it in any file."""
    for name in ("cls_token", "pos_embed", "patch_embed.proj.weight", "blocks.0.mlp.fc2.weight"):
        if name not in weights:
            raise ValueError(
                f"--pretrained_weights seems to hold part of a ViT: it lacks {name};\n{TIMM_HINT}"
            )
    return {
        "digest": tensor_digest(weights),
        "width": weights["cls_token"].shape[-1],
        "depth": 1 + max(int(name.split(".")[1]) for name in weights if name.startswith("blocks.")),
        "patch_size": weights["patch_embed.proj.weight"].shape[-1],
        "version": 2 if "blocks.0.ls1.gamma" in weights else 1,  # of DINO; other backbones have 0
    }


def check_flags(args: Namespace, about: dict[str, Any]) -> None:
    width, patch = about["width"], about["patch_size"]
    if args.arch and WIDTHS[args.arch] != width:
        raise ValueError(f"--arch {args.arch} is {WIDTHS[args.arch]} wide, and the weights {width}")
    if args.patch_size and args.patch_size != patch:
        raise ValueError(f"--patch_size is {args.patch_size}, and that of the weights {patch}")
    if not patch:
        if args.n_last_blocks > 1 or args.patch_mean:
            raise ValueError("this backbone has no class token for --n_last_blocks or --patch-mean")
        return
    if args.image_size % patch:
        raise ValueError(f"--image-size {args.image_size} is not a multiple of the patch, {patch}")
    if args.n_last_blocks > about["depth"]:
        raise ValueError(f"--n_last_blocks is more than the backbone's {about['depth']}")
    if about["version"] and width % (args.num_heads or 64):
        raise ValueError(f"give a --num-heads that divides the backbone's width, {width}")


def interleaves(args: Namespace, about: dict[str, Any]) -> bool:
    """DINO alternates one class token's values with the patch mean's. DINOv2 appends the mean."""
    return args.patch_mean and about["version"] == 1 and args.n_last_blocks == 1


def feature_width(args: Namespace, about: dict[str, Any]) -> int:
    return about["width"] * (args.n_last_blocks + args.patch_mean)


def last_class_token(args: Namespace, about: dict[str, Any]) -> slice:
    """The columns of the features that k-NN uses."""
    end = args.n_last_blocks * about["width"]
    return slice(0, None, 2) if interleaves(args, about) else slice(end - about["width"], end)


class Backbone(nn.Module):
    """Normalised images (N, 3, size, size) to the head's input (N, features). Always frozen."""

    def __init__(self, weights: dict[str, Tensor], args: Namespace) -> None:
        super().__init__()
        self.about = describe(weights)
        check_flags(args, self.about)
        self.taps, self.patch_mean = args.n_last_blocks, args.patch_mean
        self.interleaved = interleaves(args, self.about)
        self.vit: Any = _build_vit(weights, self.about, args)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Backbone:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        vit = self.vit
        tokens, features = vit._pos_embed(vit.patch_embed(images)), []
        for remaining, block in zip(range(len(vit.blocks), 0, -1), vit.blocks):
            if remaining == 1 and not self.patch_mean:
                # Only the class token is wanted from here on, which spares the patches an MLP.
                tokens = (tokens + block.ls1(block.attn(block.norm1(tokens))))[:, :1]
                tokens = tokens + block.ls2(block.mlp(block.norm2(tokens)))
            else:
                tokens = block(tokens)
            if remaining <= self.taps:
                features.append(vit.norm(tokens[:, 0]))
        if self.patch_mean:
            features.append(vit.norm(tokens[:, vit.num_prefix_tokens :]).mean(1))  # no registers
        return torch.stack(features, dim=2 if self.interleaved else 1).flatten(1)


def _build_vit(weights: dict[str, Tensor], about: dict[str, Any], args: Namespace) -> nn.Module:
    from timm.layers import Mlp, SwiGLUPacked  # a slow import that a warm cache does without
    from timm.models.vision_transformer import VisionTransformer

    weights, width = dict(weights), about["width"]
    if "register_tokens" in weights:
        weights["reg_token"] = weights.pop("register_tokens")
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    positions, grid = weights["pos_embed"], args.image_size // about["patch_size"]
    weights["cls_token"] = weights["cls_token"] + positions[:, :1]
    weights["pos_embed"] = resize_positions(positions[:, 1:], grid, bool(registers))

    hidden = weights["blocks.0.mlp.fc2.weight"].shape[1]
    gated = len(weights.get("blocks.0.mlp.fc1.weight", [])) == 2 * hidden  # DINOv2's giant
    vit = VisionTransformer(
        img_size=args.image_size,
        patch_size=about["patch_size"],
        num_classes=0,
        embed_dim=width,
        depth=about["depth"],
        num_heads=args.num_heads or width // 64,
        mlp_ratio=((1 + gated) * hidden + 0.5) / width,  # timm rounds the product down
        mlp_layer=SwiGLUPacked if gated else Mlp,  # type: ignore[arg-type]
        act_layer=nn.SiLU if gated else nn.GELU,
        init_values=1.0 if about["version"] == 2 else None,
        norm_layer=partial(nn.LayerNorm, eps=getattr(args, "norm_eps", None) or DINO_EPS),
        reg_tokens=registers,
        no_embed_class=True,
        weight_init="skip",
    )
    shapes = {name: tensor.shape for name, tensor in vit.state_dict().items()}
    faults = [f"lacks {name}" for name in shapes if name not in weights]
    faults += [
        f"has an unexpected {name} {list(weight.shape)}"
        for name, weight in weights.items()
        if weight.shape != shapes.get(name)
    ]
    if faults:
        raise ValueError(
            f"--pretrained_weights seems to hold another ViT, or part of one: it {faults[0]}"
            + (f", with {len(faults) - 1} more such faults" if faults[1:] else "")
        )
    vit.load_state_dict(weights)
    return vit


def resize_positions(positions: Tensor, grid: int, registers: bool) -> Tensor:
    """Resize (1, side * side, width) as the official code does. timm's own way is 6.5% off."""
    side = math.isqrt(positions.shape[1])
    if side * side != positions.shape[1]:
        raise ValueError("--pretrained_weights seems to hold another kind of ViT: see pos_embed")
    if side == grid:
        return positions
    table = positions.reshape(1, side, side, -1).permute(0, 3, 1, 2)
    if registers:
        table = F.interpolate(table, size=grid, mode="bicubic", antialias=True)
    else:  # the 0.1 was meant against rounding down, but it moves every sample a little too
        table = F.interpolate(table, scale_factor=(grid + 0.1) / side, mode="bicubic")
    return table.flatten(2).transpose(1, 2)

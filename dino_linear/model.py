"""The frozen backbone: a ViT that gives DINO's own features, any of timm's models, or yours."""

from __future__ import annotations

import hashlib
import inspect
import math
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.layers import Mlp, SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from common.locking import OUT_OF_MEMORY

from flags import FEATURE_FLAGS, WEIGHTS_FLAGS, WIDTHS, UsageError
from weights import locate, read_file, read_vit

DINO_EPS = 1e-6  # of LayerNorm
HEAD_WIDTH = 64  # of one attention head, in all of DINO's ViTs


class NetworkInfo(NamedTuple):
    """What we know about a network from its weights. A checkpoint stores these fields."""

    digest: str  # the same for the same weights, in whichever file
    width: int  # of a token, or of the pooled output
    depth: int  # blocks that have a class token
    patch_size: int | None
    version: int  # of DINO; other networks have 0
    sample_output: str | None = None  # for create_backbone's network: a digest of some features
    is_antialiased: bool = False  # see resize_positions


class Backbone(nn.Module):
    """From normalised images (N, 3, size, size) to the head's input (N, width). Always frozen."""

    def __init__(self, network: nn.Module, info: NetworkInfo, args: Namespace) -> None:
        super().__init__()
        _check_flags(args, info)
        self.network: Any = network
        self.info, self.args = info, args
        self.width = info.width * (args.n_last_blocks + args.patch_mean)
        # DINO alternates one class token's values with the patch mean's. DINOv2 appends the mean.
        self.interleaved = args.patch_mean and info.version == 1 and args.n_last_blocks == 1
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Backbone:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if self.info.version:
            parts = self.dino_tokens(images)
        elif self.args.n_last_blocks > 1 or self.args.patch_mean:
            parts = self.timm_tokens(images)
        else:
            parts = [self.network(images)]
        features = torch.stack(parts, dim=2 if self.interleaved else 1)
        return features.flatten(1)

    def dino_tokens(self, images: Tensor) -> list[Tensor]:
        """The class tokens of the last blocks, each through the final norm; then the patch mean."""
        vit, parts = self.network, []
        tokens = vit._pos_embed(vit.patch_embed(images))
        for remaining, block in zip(range(len(vit.blocks), 0, -1), vit.blocks):
            if remaining == 1 and not self.args.patch_mean:
                # Only the class token is wanted from here on, so skip the MLP for the patches.
                tokens = (tokens + block.ls1(block.attn(block.norm1(tokens))))[:, :1]
                tokens = tokens + block.ls2(block.mlp(block.norm2(tokens)))
            else:
                tokens = block(tokens)
            if remaining <= self.args.n_last_blocks:
                parts.append(vit.norm(tokens[:, 0]))
        if self.args.patch_mean:
            parts.append(vit.norm(tokens[:, vit.num_prefix_tokens :]).mean(1))  # no registers
        return parts

    def timm_tokens(self, images: Tensor) -> list[Tensor]:
        blocks = self.network.forward_intermediates(
            images,
            indices=self.args.n_last_blocks,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        parts = [prefix[:, 0] for _, prefix in blocks]
        patches, _ = blocks[-1]
        return [*parts, patches.mean(1)] if self.args.patch_mean else parts

    def last_class_token(self) -> slice:
        """The columns of the features that k-NN uses. A pooled output counts as a class token."""
        end = self.args.n_last_blocks * self.info.width
        return slice(0, None, 2) if self.interleaved else slice(end - self.info.width, end)

    def feature_flags(self) -> dict[str, Any]:
        """With the weights, these decide an image's features."""
        values = {name: getattr(self.args, name) for name in (*FEATURE_FLAGS, "timm_model")}
        return {**values, "antialias": True} if self.info.is_antialiased else values

    def record(self) -> dict[str, Any]:
        """What a checkpoint says of its backbone."""
        return {
            **self.info._asdict(),
            **{name: getattr(self.args, name) for name in WEIGHTS_FLAGS},
        }

    def name(self) -> str:
        if self.info.sample_output:
            return f"create_backbone's {type(self.network).__name__}"
        path = Path(self.args.pretrained_weights)
        return path.name if path.is_absolute() else self.args.pretrained_weights

    def describe(self) -> str:
        args, output = self.args, "pooled output"
        if self.info.version or args.n_last_blocks > 1 or args.patch_mean:
            output = f"patch {self.info.patch_size}, class tokens {args.n_last_blocks}"
            output += ", and the patch mean" if args.patch_mean else ""
        return f"{self.name()}: width {self.info.width}, {output}"


def load_network(own: nn.Module | None, args: Namespace) -> tuple[nn.Module, NetworkInfo]:
    """The network of --pretrained_weights, unless create_backbone gave its `own`."""
    if own is not None:
        layers = [type(layer).__name__ for layer in own.modules()]
        return own, _describe(own, f"{layers} {tensor_digest(own.state_dict())}", args.image_size)
    file = locate(args.pretrained_weights)
    if args.timm_model:
        network, info = timm_network(read_file(file), args)
    else:
        network, info = dino_network(read_vit(file, args.checkpoint_key), args)
    return network.to(memory_format=torch.channels_last), info  # faster for convolutions


def tokens_for(inputs: int, info: NetworkInfo, args: Namespace) -> dict[str, Any]:
    """Infer which tokens another script's head takes, from the number of its inputs."""
    parts = inputs // info.width
    # The published heads: DINO's of ViT-B has two parts, and DINOv2's have two or five.
    patch_mean = args.patch_mean or parts == 2 or (parts == 5 and info.version == 2)
    return {"n_last_blocks": max(1, parts - patch_mean), "patch_mean": patch_mean}


def _check_flags(args: Namespace, info: NetworkInfo) -> None:
    width, patch = info.width, info.patch_size
    if args.arch and WIDTHS[args.arch] != width:
        raise UsageError(
            f"--arch {args.arch} is {WIDTHS[args.arch]} wide, but the weights are {width} wide; "
            "leave out --arch"
        )
    if args.patch_size and args.patch_size != patch:
        raise UsageError(
            f"--patch_size is {args.patch_size}, but the weights have {patch}; leave it out"
        )
    if not patch and (args.n_last_blocks > 1 or args.patch_mean):
        raise UsageError("this backbone has no class token for --n_last_blocks or --patch-mean")
    if patch and args.image_size % patch:
        raise UsageError(
            f"--image-size {args.image_size} is not a multiple of the patch size, {patch}"
        )
    if args.n_last_blocks > info.depth:
        raise UsageError(f"--n_last_blocks must be at most {info.depth} for this backbone")


def tensor_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].float().contiguous().numpy().data)
    return digest.hexdigest()


# DINO's kind of ViT


def describe_vit(weights: dict[str, Tensor]) -> NetworkInfo:
    blocks = {name.split(".")[1] for name in weights if name.startswith("blocks.")}
    return NetworkInfo(
        digest=tensor_digest(weights),
        width=weights["cls_token"].shape[-1],
        depth=1 + max(map(int, blocks)),
        patch_size=weights["patch_embed.proj.weight"].shape[-1],
        version=2 if "blocks.0.ls1.gamma" in weights else 1,
    )


def dino_network(weights: dict[str, Tensor], args: Namespace) -> tuple[nn.Module, NetworkInfo]:
    """timm's VisionTransformer, set up to compute what DINO's and DINOv2's own code does."""
    info, weights = describe_vit(weights), dict(weights)
    width, patch = info.width, weights["patch_embed.proj.weight"].shape[-1]
    if width % (args.num_heads or HEAD_WIDTH):
        raise UsageError(f"give a --num-heads that divides the backbone's width, {width}")
    if "register_tokens" in weights:
        weights["reg_token"] = weights.pop("register_tokens")
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    positions, grid = weights["pos_embed"], max(1, args.image_size // patch)
    weights["cls_token"] = weights["cls_token"] + positions[:, :1]
    is_small = args.image_size < 224 and grid**2 < positions.shape[1] - 1
    if args.antialias and is_small and info.version == 2 and not registers:
        info = info._replace(is_antialiased=True)
    antialias = info.is_antialiased or bool(registers)
    weights["pos_embed"] = resize_positions(positions[:, 1:], grid, antialias)

    hidden = weights["blocks.0.mlp.fc2.weight"].shape[1]
    gated = len(weights.get("blocks.0.mlp.fc1.weight", [])) == 2 * hidden  # DINOv2's giant
    vit = VisionTransformer(
        img_size=grid * patch,
        patch_size=patch,
        num_classes=0,
        embed_dim=width,
        depth=info.depth,
        num_heads=args.num_heads or width // HEAD_WIDTH,
        mlp_ratio=((1 + gated) * hidden + 0.5) / width,  # timm rounds the product down
        mlp_layer=SwiGLUPacked if gated else Mlp,  # type: ignore[arg-type]
        act_layer=nn.SiLU if gated else nn.GELU,
        init_values=1.0 if info.version == 2 else None,
        norm_layer=partial(nn.LayerNorm, eps=args.norm_eps or DINO_EPS),
        reg_tokens=registers,
        no_embed_class=True,
        weight_init="skip",
    )
    shapes = {name: tensor.shape for name, tensor in vit.state_dict().items()}
    faults = [f"lacks {name}" for name in shapes if name not in weights]
    for name, weight in weights.items():
        if weight.shape != shapes.get(name):
            faults.append(f"has an unexpected {name} {list(weight.shape)}")
    if faults:
        raise UsageError(f"--weights seems to be another ViT, or part of one: it {faults[0]}")
    vit.load_state_dict(weights)
    return vit, info


def resize_positions(positions: Tensor, grid: int, antialias: bool) -> Tensor:
    """Resize the position embeddings (1, side * side, width) to a grid of patches.

    The official code antialiases only for models with registers, and published heads expect its
    features: at 224 px, antialiasing moves DINOv2's by 6.5%. But without it, a smaller grid samples
    the embeddings too sparsely, which costs 7 points of accuracy at 56 px. So below 224 px, a new
    run antialiases DINOv2's.
    """
    side = math.isqrt(positions.shape[1])
    if side * side != positions.shape[1]:
        raise UsageError("--weights is an unsupported kind of ViT: its pos_embed is not square")
    if side == grid:
        return positions
    table = positions.reshape(1, side, side, -1).permute(0, 3, 1, 2)
    if antialias:
        table = F.interpolate(table, size=grid, mode="bicubic", antialias=True)
    else:  # the official code adds 0.1 to avoid rounding down, which also shifts every sample
        table = F.interpolate(table, scale_factor=(grid + 0.1) / side, mode="bicubic")
    return table.flatten(2).transpose(1, 2)


# Other networks


def timm_network(weights: dict[str, Tensor], args: Namespace) -> tuple[nn.Module, NetworkInfo]:
    """timm's model, without its classifier. timm renames old keys and resizes the pos_embed."""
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

    def create(pretrained: bool) -> Any:
        torch.manual_seed(0)
        model: Any = timm.create_model(
            architecture, pretrained, pretrained_cfg_overlay=source, checkpoint_path=None, **options
        )
        model.reset_classifier(0)
        return model

    try:
        model = create(pretrained=True)
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        cause = str(error).strip().rpartition("\n")[2].strip()[:160]
        raise UsageError(f"--weights do not fit timm's {architecture}: {cause}") from error
    # timm loads a few families non-strictly. A tensor whose name is not in the file may have been
    # renamed, but if it still has its initial value, it was never loaded.
    loaded = {name: each for name, each in model.state_dict().items() if each.is_floating_point()}
    if absent := sorted(loaded.keys() - weights.keys()):
        initial = create(pretrained=False).state_dict()
        for name in absent:
            if torch.equal(loaded[name], initial[name]):
                raise UsageError(f"--weights lack {name} of timm's {architecture}")
    info = _describe(model, f"{args.timm_model} {tensor_digest(weights)}", args.image_size)
    return model, info._replace(sample_output=None)


@torch.no_grad()
def _describe(model: Any, identity: str, image_size: int) -> NetworkInfo:
    """Run the loaded model on noise, which is the only way to learn the width of its features."""
    noise = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    try:
        features = model.eval()(noise)
    except (AssertionError, RuntimeError, ValueError) as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"the backbone fails at --image-size {image_size}: {cause}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise UsageError("create_backbone's model must return one tensor, of shape (N, width)")
    tokens = _gives_class_tokens(model)
    return NetworkInfo(
        digest=hashlib.sha256(identity.encode()).hexdigest(),
        width=features.shape[1],
        depth=len(model.blocks) if tokens else 1,
        patch_size=model.patch_embed.patch_size[0] if tokens else None,
        version=0,
        sample_output=tensor_digest({"": features}),
    )


def _gives_class_tokens(model: Any) -> bool:
    if getattr(model, "cls_token", None) is None or not hasattr(model, "forward_intermediates"):
        return False
    return "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters

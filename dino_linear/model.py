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


class About(NamedTuple):
    """What a network's tensors tell of it."""

    digest: str  # the same for the same weights, in whichever file
    width: int  # of a token, or of the pooled output
    depth: int  # blocks that have a class token
    patch_size: int | None
    version: int  # of DINO; other networks have 0
    sample_output: str | None = None  # for create_backbone's network: a digest of some features
    is_antialiased: bool = False  # see resize_positions


class Backbone(nn.Module):
    """From normalised images (N, 3, size, size) to the head's input (N, width). Always frozen."""

    def __init__(self, network: nn.Module, about: About, args: Namespace) -> None:
        super().__init__()
        _check_flags(args, about)
        self.network: Any = network
        self.about, self.args = about, args
        self.width = about.width * (args.n_last_blocks + args.patch_mean)
        # DINO alternates one class token's values with the patch mean's. DINOv2 appends the mean.
        self.interleaved = args.patch_mean and about.version == 1 and args.n_last_blocks == 1
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Backbone:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if self.about.version:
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
                # Only the class token is wanted from here on, which spares the patches an MLP.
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
        end = self.args.n_last_blocks * self.about.width
        return slice(0, None, 2) if self.interleaved else slice(end - self.about.width, end)

    def feature_flags(self) -> dict[str, Any]:
        """With the weights, these decide an image's features."""
        values = {name: getattr(self.args, name) for name in (*FEATURE_FLAGS, "timm_model")}
        return {**values, "antialias": True} if self.about.is_antialiased else values

    def record(self) -> dict[str, Any]:
        """What a checkpoint says of its backbone."""
        return {
            **self.about._asdict(),
            **{name: getattr(self.args, name) for name in WEIGHTS_FLAGS},
        }

    def name(self) -> str:
        if self.about.sample_output:
            return f"create_backbone's {type(self.network).__name__}"
        path = Path(self.args.pretrained_weights)
        return path.name if path.is_absolute() else self.args.pretrained_weights

    def describe(self) -> str:
        args, output = self.args, "pooled output"
        if self.about.version or args.n_last_blocks > 1 or args.patch_mean:
            output = f"patch {self.about.patch_size}, class tokens {args.n_last_blocks}"
            output += ", and the patch mean" if args.patch_mean else ""
        return f"{self.name()}: width {self.about.width}, {output}"


def load_network(own: nn.Module | None, args: Namespace) -> tuple[nn.Module, About]:
    """The network of --pretrained_weights, unless create_backbone gave its `own`."""
    if own is not None:
        layers = [type(layer).__name__ for layer in own.modules()]
        return own, _describe(own, f"{layers} {tensor_digest(own.state_dict())}", args.image_size)
    file = locate(args.pretrained_weights)
    if args.timm_model:
        network, about = timm_network(read_file(file), args)
    else:
        network, about = dino_network(read_vit(file, args.checkpoint_key), args)
    return network.to(memory_format=torch.channels_last), about  # faster for convolutions


def tokens_for(inputs: int, about: About, args: Namespace) -> dict[str, Any]:
    """Which tokens another script's head takes, by the number of its inputs."""
    parts = inputs // about.width
    # The published heads: DINO's of ViT-B has two parts, and DINOv2's have two or five.
    patch_mean = args.patch_mean or parts == 2 or (parts == 5 and about.version == 2)
    return {"n_last_blocks": max(1, parts - patch_mean), "patch_mean": patch_mean}


def _check_flags(args: Namespace, about: About) -> None:
    width, patch = about.width, about.patch_size
    if args.arch and WIDTHS[args.arch] != width:
        raise UsageError(f"--arch {args.arch} is {WIDTHS[args.arch]} wide, and the weights {width}")
    if args.patch_size and args.patch_size != patch:
        raise UsageError(f"--patch_size is {args.patch_size}, and that of the weights {patch}")
    if not patch and (args.n_last_blocks > 1 or args.patch_mean):
        raise UsageError("this backbone has no class token for --n_last_blocks or --patch-mean")
    if patch and args.image_size % patch:
        raise UsageError(f"--image-size {args.image_size} is not a multiple of the patch, {patch}")
    if args.n_last_blocks > about.depth:
        raise UsageError(f"--n_last_blocks is more than the backbone's {about.depth}")


def tensor_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].float().contiguous().numpy().data)
    return digest.hexdigest()


# DINO's kind of ViT


def describe_vit(weights: dict[str, Tensor]) -> About:
    blocks = {name.split(".")[1] for name in weights if name.startswith("blocks.")}
    return About(
        digest=tensor_digest(weights),
        width=weights["cls_token"].shape[-1],
        depth=1 + max(map(int, blocks)),
        patch_size=weights["patch_embed.proj.weight"].shape[-1],
        version=2 if "blocks.0.ls1.gamma" in weights else 1,
    )


def dino_network(weights: dict[str, Tensor], args: Namespace) -> tuple[nn.Module, About]:
    """timm's VisionTransformer, set up to compute what DINO's and DINOv2's own code does."""
    about, weights = describe_vit(weights), dict(weights)
    width, patch = about.width, weights["patch_embed.proj.weight"].shape[-1]
    if width % (args.num_heads or HEAD_WIDTH):
        raise UsageError(f"give a --num-heads that divides the backbone's width, {width}")
    if "register_tokens" in weights:
        weights["reg_token"] = weights.pop("register_tokens")
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    positions, grid = weights["pos_embed"], max(1, args.image_size // patch)
    weights["cls_token"] = weights["cls_token"] + positions[:, :1]
    is_small = args.image_size < 224 and grid**2 < positions.shape[1] - 1
    if args.antialias and is_small and about.version == 2 and not registers:
        about = about._replace(is_antialiased=True)
    antialias = about.is_antialiased or bool(registers)
    weights["pos_embed"] = resize_positions(positions[:, 1:], grid, antialias)

    hidden = weights["blocks.0.mlp.fc2.weight"].shape[1]
    gated = len(weights.get("blocks.0.mlp.fc1.weight", [])) == 2 * hidden  # DINOv2's giant
    vit = VisionTransformer(
        img_size=grid * patch,
        patch_size=patch,
        num_classes=0,
        embed_dim=width,
        depth=about.depth,
        num_heads=args.num_heads or width // HEAD_WIDTH,
        mlp_ratio=((1 + gated) * hidden + 0.5) / width,  # timm rounds the product down
        mlp_layer=SwiGLUPacked if gated else Mlp,  # type: ignore[arg-type]
        act_layer=nn.SiLU if gated else nn.GELU,
        init_values=1.0 if about.version == 2 else None,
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
        raise UsageError(f"--weights seems to hold another ViT, or part of one: it {faults[0]}")
    vit.load_state_dict(weights)
    return vit, about


def resize_positions(positions: Tensor, grid: int, antialias: bool) -> Tensor:
    """Resize the position embeddings (1, side * side, width) to a grid of patches.

    The official code antialiases only for models with registers, and published heads expect its
    features: at 224 px, antialiasing moves DINOv2's by 6.5%. But a smaller grid would sample the
    table too sparsely without it, which costs 7 points at 56 px. So there a new run antialiases.
    """
    side = math.isqrt(positions.shape[1])
    if side * side != positions.shape[1]:
        raise UsageError("--weights seems to hold another kind of ViT: see its pos_embed")
    if side == grid:
        return positions
    table = positions.reshape(1, side, side, -1).permute(0, 3, 1, 2)
    if antialias:
        table = F.interpolate(table, size=grid, mode="bicubic", antialias=True)
    else:  # the 0.1 was meant against rounding down, but it moves every sample a little too
        table = F.interpolate(table, scale_factor=(grid + 0.1) / side, mode="bicubic")
    return table.flatten(2).transpose(1, 2)


# Other networks


def timm_network(weights: dict[str, Tensor], args: Namespace) -> tuple[nn.Module, About]:
    """timm's model, less its classifier. timm renames old keys, and resizes position embeddings."""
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
    # timm loads a few families loosely. A tensor that it found under no name is still as it began.
    loaded = {name: each for name, each in model.state_dict().items() if each.is_floating_point()}
    if absent := sorted(loaded.keys() - weights.keys()):
        initial = create(pretrained=False).state_dict()
        for name in absent:
            if torch.equal(loaded[name], initial[name]):
                raise UsageError(f"--weights lack {name} of timm's {architecture}")
    about = _describe(model, f"{args.timm_model} {tensor_digest(weights)}", args.image_size)
    return model, about._replace(sample_output=None)


@torch.no_grad()
def _describe(model: Any, identity: str, image_size: int) -> About:
    """Try the loaded model on noise, since only that tells the width of its features."""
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
    return About(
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

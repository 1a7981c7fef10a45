"""A tiny ViT under DINO's official names, and its features from the papers' formulas."""

import torch
import torch.nn.functional as F

WIDTH, DEPTH, PATCH, SIDE = 128, 4, 8, 3
LAST = "checkpoint.pth"
MACHINE = "--cache_dir cache --device cpu --precision fp32 --num_workers 0"
BASE = f"--pretrained_weights vit.pth --image-size 32 --epochs 4 --batch_size 5 {MACHINE}"


def tiny_vit(version=1, registers=False, gated=False, seed=0):
    """Its values are exact in float16, so that a half-precision file holds the same network."""
    draws = torch.Generator().manual_seed(seed)
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 1 + SIDE**2, WIDTH)}
    layers = {"patch_embed.proj": (WIDTH, 3, PATCH, PATCH), "norm": (WIDTH,)}
    for block in (f"blocks.{index}" for index in range(DEPTH)):
        layers.update({f"{block}.norm1": (WIDTH,), f"{block}.norm2": (WIDTH,)})
        layers.update(
            {f"{block}.attn.qkv": (3 * WIDTH, WIDTH), f"{block}.attn.proj": (WIDTH, WIDTH)}
        )
        layers[f"{block}.mlp.{'w12' if gated else 'fc1'}"] = (44 * (1 + gated), WIDTH)
        layers[f"{block}.mlp.{'w3' if gated else 'fc2'}"] = (WIDTH, 44)
        if version == 2:
            shapes.update({f"{block}.ls1.gamma": (WIDTH,), f"{block}.ls2.gamma": (WIDTH,)})
    for name, shape in layers.items():
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})
    if version == 2:
        shapes["mask_token"] = (1, WIDTH)
    if registers:
        shapes["register_tokens"] = (1, 4, WIDTH)
    weights = {name: 0.1 * torch.randn(shape, generator=draws) for name, shape in shapes.items()}
    scales = [name for name in weights if name.endswith("weight") and weights[name].ndim == 1]
    return {name: (value + (name in scales)).half().float() for name, value in weights.items()}


def as_transformers(weights):
    parts = {"blocks": "encoder.layer", "attn.proj": "attention.output.dense"}
    parts.update(
        {"pos_embed": "position_embeddings", "patch_embed.proj": "patch_embeddings.projection"}
    )
    parts.update(
        {"w12": "weights_in", "w3": "weights_out", "gamma": "lambda1", ".ls": ".layer_scale"}
    )
    if "mask_token" not in weights:
        parts.update({"norm1": "layernorm_before", "norm2": "layernorm_after"})
        parts.update({"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"})
    renamed = {"pooler.dense.weight": torch.zeros(1)}
    for name, value in weights.items():
        front = (
            ""
            if name.startswith("blocks")
            else "layer"
            if name.startswith("norm")
            else "embeddings."
        )
        for old, new in parts.items():
            name = name.replace(old, new)
        if "qkv" in name:
            for part, third in zip(("query", "key", "value"), value.chunk(3)):
                renamed[name.replace("attn.qkv", f"attention.attention.{part}")] = third.clone()
        else:
            renamed[front + name] = value
    return renamed


def reference_features(weights, images, heads=WIDTH // 64, eps=1e-6):
    """The normed class token of each block, and the last block's patch mean."""

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(tokens, name):
        return F.layer_norm(tokens, [WIDTH], *layer(name), eps=eps)

    count, grid = len(images), images.shape[-1] // PATCH
    registers = weights.get("register_tokens", torch.zeros(1, 0, WIDTH))
    table = weights["pos_embed"][0, 1:].T.reshape(1, WIDTH, SIDE, SIDE)
    if grid != SIDE:
        how = (
            {"size": grid, "antialias": True}
            if registers.numel()
            else {"scale_factor": (grid + 0.1) / SIDE}
        )
        table = F.interpolate(table, mode="bicubic", **how)
    patches = (F.conv2d(images, *layer("patch_embed.proj"), PATCH) + table).flatten(2).mT
    front = torch.cat([weights["cls_token"] + weights["pos_embed"][:, :1], registers], 1)
    tokens, class_tokens = torch.cat([front.expand(count, -1, -1), patches], 1), []
    for block in (f"blocks.{index}" for index in range(DEPTH)):
        qkv = F.linear(norm(tokens, f"{block}.norm1"), *layer(f"{block}.attn.qkv"))
        query, key, value = qkv.view(count, -1, 3, heads, WIDTH // heads).permute(2, 0, 3, 1, 4)
        attention = (query @ key.mT / (WIDTH / heads) ** 0.5).softmax(-1)
        mixed = (attention @ value).transpose(1, 2).flatten(2)
        tokens = tokens + F.linear(mixed, *layer(f"{block}.attn.proj")) * weights.get(
            f"{block}.ls1.gamma", 1
        )
        inner = norm(tokens, f"{block}.norm2")
        if f"{block}.mlp.w12.weight" in weights:
            gate, inner = F.linear(inner, *layer(f"{block}.mlp.w12")).chunk(2, -1)
            inner = F.linear(F.silu(gate) * inner, *layer(f"{block}.mlp.w3"))
        else:
            inner = F.gelu(F.linear(inner, *layer(f"{block}.mlp.fc1")))
            inner = F.linear(inner, *layer(f"{block}.mlp.fc2"))
        tokens = tokens + inner * weights.get(f"{block}.ls2.gamma", 1)
        class_tokens.append(norm(tokens, "norm")[:, 0])
    return class_tokens, norm(tokens, "norm")[:, front.shape[1] :].mean(1)

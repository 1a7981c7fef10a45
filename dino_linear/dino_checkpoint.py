"""Checkpoints of a linear head: this example's, Graphcore's and DINO's."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
NAME = "checkpoint.pth"
FEATURES = ("image_size", "n_last_blocks", "patch_mean", "num_heads")  # with the weights, its input
RECIPE = ("augment", "lr", "global_batch_size", "num_labels", "seed")  # a resume must keep these


def recognise(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """This example's checkpoint as it is, or another script's head in the same form."""
    if content.get("example") == "dino_linear":
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format {content['format_version']}, from a newer release")
        return content
    for container, prefix in (
        ("model", "linear_classifier.linear."),  # Graphcore's, which holds its backbone too
        ("state_dict", "module.linear."),  # DINO's
        ("state_dict", "linear."),
    ):
        tensors = content.get(container)
        if isinstance(tensors, dict) and {f"{prefix}weight", f"{prefix}bias"} <= tensors.keys():
            head = {name: tensors[prefix + name].float() for name in ("weight", "bias")}
            source = {"pretrained_weights": str(path)} if container == "model" else {}
            return {"state_dict": head, "classes": None, "backbone": source, "features": {}}
    raise ValueError(f"{path} holds no linear head of dino_linear, Graphcore or DINO")


def adopt_features(args: Namespace, checkpoint: dict[str, Any]) -> None:
    """Set the flags that say which features the head expects. The weights may have moved."""
    vars(args).update(checkpoint["features"])
    if args.pretrained_weights is None:
        if not checkpoint["backbone"]:
            raise ValueError("DINO's heads do not name their backbone; give --pretrained_weights")
        args.pretrained_weights = checkpoint["backbone"]["pretrained_weights"]
        args.checkpoint_key = checkpoint["backbone"].get("checkpoint_key", args.checkpoint_key)


def check_backbone(args: Namespace, checkpoint: dict[str, Any], about: dict[str, Any]) -> None:
    """Refuse another backbone than the head's. A foreign head tells its input by its width."""
    if checkpoint["backbone"].get("digest", about["digest"]) != about["digest"]:
        raise ValueError(
            f"the head was trained on other weights than --pretrained_weights "
            f"{args.pretrained_weights} now holds"
        )
    inputs = checkpoint["state_dict"]["weight"].shape[1]
    if args.n_last_blocks is None:
        parts = inputs // about["width"]
        args.patch_mean = args.patch_mean or parts == 2  # as DINO's own probe of ViT-B
        args.n_last_blocks = max(1, parts - args.patch_mean)
    if inputs != about["width"] * (args.n_last_blocks + args.patch_mean):
        raise ValueError(
            f"the head takes {inputs} features; check --pretrained_weights, --n_last_blocks "
            "and --patch-mean"
        )


def check_resumable(checkpoint: dict[str, Any], args: Namespace, train_count: int) -> None:
    changes = [
        f"--{name} {saved}, not {getattr(args, name)}"
        for name, saved in {**checkpoint["features"], **checkpoint["settings"]}.items()
        if saved != getattr(args, name)
    ]
    if checkpoint["train_count"] != train_count:
        changes.append(f"{checkpoint['train_count']:,} training pictures, not {train_count:,}")
    if changes:
        told = "; ".join(changes).replace("--global_batch_size", "--batch_size x --ga x ranks =")
        raise ValueError(f"cannot --resume: the run was started with {told}")

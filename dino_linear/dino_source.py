"""From the flags to a frozen backbone: DINO's ViT, one of timm's, or your own."""

from __future__ import annotations

import hashlib
import json
from argparse import Namespace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dino_backbone import Backbone, describe, tensor_digest
from dino_cache import file_digest
from dino_flags import fill_in
from dino_hub import locate, shard_files
from dino_published import Published, read_published
from dino_timm import OtherBackbone, build_timm, describe_other, describe_own, probe
from dino_weights import open_safely, read_backbone
from plumbing import given_flags


def create_backbone() -> nn.Module | None:
    """A seam: any module from normalised images (N, 3, size, size) to features (N, width)."""
    return None  # take --pretrained_weights


class Source:
    """Reads the weights and builds the network only when asked: a warm cache needs neither."""

    def __init__(self, args: Namespace) -> None:
        fill_in(args)
        self.args = args
        with torch.random.fork_rng(devices=[]):  # a random backbone is then the same in every run
            torch.default_generator.manual_seed(0)
            self.own = create_backbone()

    @cached_property
    def file(self) -> Path:
        return locate(self.args.pretrained_weights)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        if self.args.timm_model:
            return open_safely(self.file)
        return read_backbone(self.file, self.args.checkpoint_key)

    @cached_property
    def _timm(self) -> nn.Module:
        return build_timm(self.weights, self.args)

    def published_flags(self) -> dict[str, Any]:
        """The values that the backbone's flags take when no checkpoint has fixed them."""
        given, published = given_flags(self.args), Published()
        if self.own is None:
            published = read_published(self.args.pretrained_weights, self.file)
        flags = published.flags(given)
        if self.own is not None or published.timm_model:
            flags["n_last_blocks"] = given.get("n_last_blocks", 1)
        return flags

    def file_key(self) -> str:
        """Changes with anything that `describe` depends on, and is quick."""
        digests = [file_digest(shard) for shard in shard_files(self.file)]
        facts = json.dumps([digests, self.args.checkpoint_key, self.args.timm_model])
        return hashlib.sha256(facts.encode()).hexdigest()[:32]

    def describe(self) -> dict[str, Any]:
        """The network's digest, width, depth, patch_size and version."""
        args = self.args
        if self.own is not None:
            return describe_own(self.own, args.image_size)
        if args.timm_model:
            model = self._timm  # first, since it checks that the weights are what they should be
            identity = f"{args.timm_model} {tensor_digest(self.weights)}"
            return describe_other(model, identity, args.image_size)
        return describe(self.weights)

    def build(self) -> nn.Module:
        """Normalised images (N, 3, size, size) to the head's input (N, features), on the CPU."""
        args = self.args
        if self.own is None and not args.timm_model:
            backbone: nn.Module = Backbone(self.weights, args)
        else:
            model = self._timm if self.own is None else self.own
            probe(model, args.image_size)
            backbone = OtherBackbone(model, args.n_last_blocks, args.patch_mean)
        vars(self).pop("weights", None)  # frees them: the network has its own copy
        return backbone

"""Turn pictures into features, once: the ranks share the work, and rank 0 keeps the cache."""

from __future__ import annotations

import json
import math
import re
import zlib
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from common.locking import atomic_write, directory_lock
from common.meters import Throughput, progress

from dino_backbone import Backbone, describe, feature_width
from dino_cache import FORMAT_VERSION, FeatureCache, cache_key, file_digest
from dino_checkpoint import FEATURES
from dino_head import FeatureSet
from dino_machine import autocast, lay_out
from dino_run import Run
from dino_weights import locate, read_backbone
from image_folder import BAD, SKIP_HINT, PictureDataset, Pictures, normalise, val_transform

PEER_ERRORS = re.compile("gloo|pair closure", re.I)  # gloo raises plain RuntimeErrors


@contextmanager
def naming_lost_peers(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not PEER_ERRORS.search(str(error)):
            raise
        raise OSError(f"rank {rank} lost a peer: {str(error).splitlines()[0]}") from error


def gather(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Extractor:
    """The backbone, loaded only if something is not in the cache."""

    def __init__(self, args: Namespace, device: torch.device) -> None:
        self.args, self.device = args, device
        self.file = locate(args.pretrained_weights)
        # A CPU is fastest when a batch's activations stay in its cache.
        self.chunk = min(4 if device.type == "cpu" else 128, args.batch_size or 128)
        self.throughput = Throughput(device)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return read_backbone(self.file, self.args.checkpoint_key)

    @cached_property
    def backbone(self) -> Any:
        backbone = Backbone(self.weights, self.args).to(self.device)
        del self.weights
        lay_out(backbone, self.args.precision)
        return torch.compile(backbone) if self.args.compile else backbone

    def describe(self) -> dict[str, Any]:
        """What `describe` says of the weights, remembered by the content of their file."""
        name = f"v{FORMAT_VERSION}-{file_digest(self.file)[:32]}-{self.args.checkpoint_key}.json"
        path: Path = self.args.cache_dir / "backbones" / name
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        about = describe(self.weights)
        with directory_lock(path.parent), atomic_write(path) as file:
            file.write(json.dumps(about).encode())
        return about

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """uint8 pictures to float32 features on the device."""
        # On MPS, a copy that does not block may read freed memory.
        images = images.to(self.device, non_blocking=self.device.type == "cuda")
        with autocast(self.device, self.args.precision):
            return self.backbone(normalise(images)).float()

    def load(self, dataset: PictureDataset, keys: Iterable[Any]) -> Iterator[Any]:
        workers, pinned = self.args.num_workers, self.device.type == "cuda"
        return iter(DataLoader(dataset, batch_sampler=keys, num_workers=workers, pin_memory=pinned))

    def features(self, run: Run, pictures: Pictures) -> FeatureSet | None:
        """A split's features, on rank 0. All ranks call this together."""
        args = self.args
        settings = {name: getattr(args, name) for name in (*FEATURES, "precision")}
        settings["backbone"] = run.backbone["digest"]
        if len(set(gather((*settings.values(), zlib.crc32(pictures.labels.numpy().data))))) > 1:
            raise ValueError("the ranks differ in their pictures, weights or --precision")
        with ExitStack() as held:
            cache = None
            if run.rank == 0:
                key = cache_key(settings, pictures)
                held.enter_context(directory_lock(args.cache_dir / key))
                cache = FeatureCache(args.cache_dir / key, feature_width(args, run.backbone))
                run.say(f"{pictures.root}: {cache.rows:,} of {len(pictures):,} are in the cache")
            start = gather(cache and cache.rows)[0]
            batches = self._extract(run, pictures, start) if start < len(pictures) else None
            if cache is None:
                for _ in batches or ():  # rank 0 writes what this rank computes
                    pass
                return None
            if batches:
                cache.extend(batches)
        labels = pictures.labels.clone()
        for row, problem in cache.problems:
            run.skip(problem)
            labels[row] = BAD
        return FeatureSet(cache.read(), labels, self.device)

    def _extract(
        self, run: Run, pictures: Pictures, start: int
    ) -> Iterator[tuple[np.ndarray, list]]:
        """Features from row `start` on, in order. In each round every rank adds one chunk."""
        rows = range(len(pictures))
        chunks = [rows[first : first + self.chunk] for first in rows[start :: self.chunk]]
        dataset = PictureDataset(pictures, val_transform(self.args.image_size, bicubic=True))
        batches = self.load(dataset, chunks[run.rank :: run.world_size])
        rounds = range(math.ceil(len(chunks) / run.world_size))
        self.backbone.eval()  # loads it, so that the clock leaves that out
        self.throughput.start()
        for _ in progress(rounds, "extracting batch", len(rounds), show=run.rank == 0):
            batch = next(batches, None)
            parts = [p for p in gather(batch and (self(batch[0]).cpu().numpy(), batch[2])) if p]
            for features, problems in parts:
                if any(problems) and not self.args.skip_bad_pictures:
                    raise OSError(f"{next(filter(None, problems))}; {SKIP_HINT}")
                if not np.isfinite(features).all():
                    raise FloatingPointError("the features are not finite; try --precision fp32")
                yield features, problems
            self.throughput.step(sum(len(features) for features, _ in parts))
        self.throughput.stop()

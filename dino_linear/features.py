"""Turn images into features, once: the ranks share the work, and rank 0 keeps the cache."""

from __future__ import annotations

import copy
import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.meters import Throughput, gather, progress, rank, say, world_size

import cache
import fingerprint
from cache import MISSING, Cache
from data import Loader, plain_transform, to_input, to_tensor, upload
from flags import UsageError, changed
from images import ImageFiles, dataset_digest
from job import broadcast
from model import DINO_EPS, HEAD_WIDTH, Backbone, tensor_digest

CHUNK = 512  # cached images that are scored or copied at once
HOST_BYTES = 2**30  # the largest split that is read into the host's memory
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How far rounding may move an image's features between machines, relative to their length.
ROUNDING = {"fp32": 0.001, "fp16": 0.02, "bf16": 0.05}

Batch = tuple[Tensor, Tensor, Tensor]  # features and labels on the device, indices on the host


@dataclass
class FeatureSet:
    """The features of a split's images."""

    rows: np.ndarray | Tensor  # (rows, width): memory-mapped from the cache, or on the device
    places: Tensor  # (N,): each image's row, or MISSING if it is unreadable
    labels: Tensor  # (N,)
    device: str

    def readable(self) -> Tensor:
        return (self.places != MISSING).nonzero().flatten()

    def take(self, indices: Tensor) -> Batch:
        """The batch of these images, without the unreadable ones."""
        indices = indices[self.places[indices] != MISSING]
        places = self.places[indices]
        if isinstance(self.rows, Tensor):
            features = self.rows.index_select(0, upload(places, self.device))
        else:
            features = upload(torch.as_tensor(self.rows[places.numpy()]), self.device)
        return features, upload(self.labels[indices], self.device), indices

    def chunks(self) -> Iterator[Batch]:
        return map(self.take, self.readable().split(CHUNK))

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each feature, on the CPU."""
        count = len(self.readable())
        mean = sum(features.sum(0) for features, _, _ in self.chunks()) / count
        squares = sum((features - mean).square().sum(0) for features, _, _ in self.chunks())
        return torch.as_tensor(mean).cpu(), torch.as_tensor(squares / count).cpu()

    def loaded(self) -> FeatureSet:
        """The same features, copied to the device if they fit. Otherwise they stay on the disk.

        On CUDA they may take half of the free memory, and elsewhere HOST_BYTES.
        """
        readable, width = self.readable(), self.rows.shape[1]
        room = torch.cuda.mem_get_info()[0] // 2 if self.device == "cuda" else HOST_BYTES
        if 4 * len(readable) * width > room:
            return self
        rows = torch.empty(len(readable), width, device=self.device)
        for part, (features, _, _) in zip(rows.split(CHUNK), self.chunks()):
            part.copy_(features)
        places = self.places.index_put((readable,), torch.arange(len(readable)))
        return replace(self, rows=rows, places=places)


class Extractor:
    """The backbone on its device, with the cache in front of it.

    `transform` prepares an image for extraction, and must not be random.
    """

    def __init__(
        self, backbone: Backbone, transform: Callable, precision: str | None = None
    ) -> None:
        self.backbone, self.transform = backbone, transform
        self.precision = precision or choose_precision(backbone.args)
        self.args = args = changed(backbone.args, precision=self.precision)  # never "auto"
        # Images in a pass. A CPU is fastest when a batch's activations stay in its cache.
        self.chunk = min(4 if args.device == "cpu" else 128, args.batch_size or 128)
        self.loader, self.throughput = Loader(args), Throughput(args.device)
        self.sample = fingerprint.sample(backbone, transform)
        pixels, plain = self.sample["pixels"], fingerprint.pixels(plain_transform(args))
        self.takes_floats = pixels.is_floating_point()
        # An edited transform gets a cache of its own, named by what it does to a test image.
        self.edit = {} if torch.equal(pixels, plain) else {"transform": tensor_digest({"": pixels})}

    def for_validation(self) -> Extractor:
        """Validation avoids fp16, whose range is too small for some networks."""
        if self.precision == "fp16":
            return Extractor(self.backbone, self.transform, "fp32")
        return self

    @cached_property
    def fast_backbone(self) -> Callable:
        backbone = copy.deepcopy(self.backbone).to(self.args.device)
        for layer in backbone.modules():  # autocast would cast the matrices anew in every pass
            if isinstance(layer, nn.Linear):
                layer.weight.data = layer.weight.to(DTYPES[self.precision])
        return torch.compile(backbone) if self.args.compile else backbone

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """From a batch of images to float32 features on the device."""
        if len(images) == 0:  # all were unreadable
            return torch.zeros(0, self.backbone.width, device=self.args.device)
        if images.is_floating_point() != self.takes_floats:
            raise UsageError(
                "create_datasets gives both uint8 and float images, but only uint8 is normalised "
                "for you.\nEnd a transform that makes floats from 0 to 1 with "
                "v2.ToDtype(torch.uint8, scale=True), or normalise all images yourself."
            )
        half = torch.bfloat16 if self.precision == "bf16" else torch.float16
        with torch.autocast(self.args.device, half, enabled=self.precision != "fp32"):
            return self.fast_backbone(to_input(images, self.args)).float()

    def digests(self, dataset: ImageFiles) -> list[str]:
        """A digest of each image's file. All ranks call this together."""
        if rank() > 0:
            return broadcast([])
        with self.matching_cache(dataset) as (_, digests):
            return broadcast(digests)

    def features(self, dataset: ImageFiles) -> FeatureSet | None:
        """A split's features, on rank 0. All ranks call this together."""
        dataset, folder = ImageFiles(dataset.split, self.transform), dataset.split.folder
        if world_size() > 1:
            identities = gather((cache.folder_name(self.settings()), dataset_digest(dataset)))
            if len(set(identities)) > 1:
                raise UsageError("the ranks differ in their images, their weights or their flags")
        if rank() > 0:
            for _ in self.extract(dataset, broadcast([])):
                pass  # rank 0 stores what this rank computes
            return None
        with self.matching_cache(dataset) as (stored, digests):
            self.adopt_version_1(stored, dataset, digests)
            missing = broadcast(np.flatnonzero(stored.find(digests) == MISSING).tolist())
            say(f"{folder}: {len(dataset) - len(missing):,} of {len(dataset):,} are in the cache")
            batches = self.extract(dataset, missing)
            stored.extend(([digests[i] for i in indices], rows) for indices, rows in batches)
            rows, places = stored.rows.read(), torch.tensor(stored.find(digests))
        if (places == MISSING).all():
            raise UsageError(f"none of the {len(dataset):,} images in {folder} can be read")
        return FeatureSet(rows, places, torch.tensor(dataset.targets), self.args.device).loaded()

    def extract(self, dataset: ImageFiles, wanted: list[int]) -> Iterator[tuple[list[int], Any]]:
        """Yield batches of (indices, features). In each round, every rank computes one batch."""
        chunks = [wanted[first : first + self.chunk] for first in range(0, len(wanted), self.chunk)]
        rounds = math.ceil(len(chunks) / world_size())
        batches = self.loader.batches(dataset, chunks[rank() :: world_size()])
        self.throughput.start()
        with closing(batches):
            for _ in progress(range(rounds), "extracting batch", rounds):
                images, own_indices = next(batches, (torch.empty(0), []))
                for indices, features in gather((own_indices, self(images).cpu().numpy())):
                    if not np.isfinite(features).all():
                        raise UsageError("the features are not finite; try --precision fp32")
                    self.throughput.step(len(indices))
                    if indices:
                        yield indices, features
        self.throughput.stop()

    # Finding the cache that has these features

    def settings(self) -> dict[str, Any]:
        """Everything that decides the features. A digest of this names the cache's folder.

        Defaults are written out, so that giving a flag its default value finds the same cache.
        """
        args, info = self.args, self.backbone.info
        return {
            **self.backbone.feature_flags(),
            **self.edit,
            "num_heads": args.num_heads or info.width // HEAD_WIDTH,
            "norm_eps": args.norm_eps or DINO_EPS,
            "precision": self.precision,
            "backbone": info.digest,
            "sample_output": info.sample_output,
        }

    @contextmanager
    def matching_cache(self, dataset: ImageFiles) -> Iterator[tuple[Cache, list[str]]]:
        """The cache of these settings and of this code, with the images' digests.

        An edit to the backbone's code changes no setting, but it changes the test image's features.
        If they differ from a folder's by over 0.1%, we try the next folder: NAME-1, NAME-2...
        """
        name, sample = cache.folder_name(self.settings()), self.sample["features"]
        for number in itertools.count():
            folder = self.args.cache_dir / (f"{name}-{number}" if number else name)
            with cache.opened(folder, self.backbone.width) as stored:
                if stored.sample is None and not stored.rows.count:
                    stored.sample = sample
                if stored.sample is not None and not is_near(stored.sample, sample, "fp32"):
                    continue
                digests = stored.identify(dataset.split.paths())
                # An older cache lacks the test image's features, so recompute one of its rows.
                if stored.sample is not None or self.reproduces_a_row(
                    stored.rows.read(), stored.find(digests), dataset
                ):
                    yield stored, digests
                    return

    def reproduces_a_row(self, rows: np.ndarray, places: np.ndarray, dataset: ImageFiles) -> bool:
        """Recompute the features of one cached image, and return whether they match its row."""
        index = int(places.argmax())
        if places[index] == MISSING:
            return False
        image, _ = ImageFiles(dataset.split, self.transform)[index]
        features = self(to_tensor(image)[None])[0].cpu()
        return is_near(torch.tensor(rows[places[index]]), features, self.precision)

    def adopt_version_1(self, stored: Cache, dataset: ImageFiles, digests: list[str]) -> None:
        """Copy missing rows from this split's version 1 cache, whose name covers fewer flags."""
        missing, settings = np.flatnonzero(stored.find(digests) == MISSING), self.settings()
        if not len(missing) or not is_as_in_version_1(settings):
            return
        names = ("image_size", "n_last_blocks", "patch_mean", "precision", "backbone")
        is_usual = settings["num_heads"] == self.backbone.info.width // HEAD_WIDTH
        for heads in {self.args.num_heads, None} if is_usual else {self.args.num_heads}:
            old_settings = {**{name: settings[name] for name in names}, "num_heads": heads}
            folder = self.args.cache_dir / cache.version_1_name(old_settings, dataset)
            old = cache.Rows(folder, self.backbone.width)
            found, places = (
                missing[np.isin(missing, old.valid_rows())],
                np.full(len(dataset), MISSING),
            )
            places[found] = found
            if self.reproduces_a_row(old.read(), places, dataset):
                parts = np.array_split(found, math.ceil(len(found) / CHUNK))
                stored.extend(([digests[i] for i in part], old.read()[part]) for part in parts)


def is_as_in_version_1(settings: dict[str, Any]) -> bool:
    """Whether the settings that version 1 had no flags for have the values that it used."""
    fixed = {
        "resize": round(settings["image_size"] * 256 / 224),
        "interpolation": "bicubic",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "norm_eps": DINO_EPS,
    }
    is_plain = not settings.keys() & {"antialias", "transform"}
    return is_plain and all(settings[name] == fixed[name] for name in fixed)


def is_near(first: Tensor, second: Tensor, precision: str) -> bool:
    if first.shape != second.shape:
        return False
    return bool((first - second).norm() <= ROUNDING[precision] * second.norm())


def choose_precision(args: Namespace) -> str:
    """Resolve --precision auto: use half precision only in hardware, since emulation is slower.

    All ranks call this together. If their choices differ, they all use fp32.
    """
    precision = args.precision
    if precision == "auto" and args.device == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "auto":
        cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # old PyTorch lacks it
        has_bf16 = args.device == "cpu" and any(map(cpu.get, ["avx512_bf16", "amx_bf16"]))
        precision = "bf16" if has_bf16 else "fp32"
    return precision if set(gather(precision)) == {precision} else "fp32"

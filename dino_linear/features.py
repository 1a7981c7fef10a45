"""Turn images into features, once: the ranks share the work, and rank 0 keeps the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common.meters import Throughput, progress, say

import cache
import plumbing
import ranks
import start
from cache import MISSING, Cache
from data import open_loader
from flags import DINO_PREPROCESSING, Config, spelt_out
from harness import choose_memory_format
from image_files import ImageList
from image_folder import ImageDataset, Loader, to_input
from model import DINO_EPS, HEAD_WIDTH, Backbone
from plumbing import UsageError

CHUNK = 512  # cached images that are scored or copied at once
HOST_BYTES = 2**30  # the largest split that is read into the host's memory
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How far rounding may move an image's features between machines, relative to their length.
ROUNDING = {"fp32": 0.001, "fp16": 0.02, "bf16": 0.05}

Batch = tuple[Tensor, Tensor, Tensor]  # features and labels on the device, indices on the host


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to CUDA does not make the host wait."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass
class FeatureSet:
    """The features of a split's images."""

    rows: np.ndarray | Tensor  # (rows, width): mapped from the cache, or a tensor on the device
    places: Tensor  # (N,): each image's row, or MISSING if it is unreadable
    labels: Tensor  # (N,)
    digests: Tensor  # (N,): 64 bits that follow from the image's bytes
    device: torch.device

    def readable(self) -> Tensor:
        return (self.places != MISSING).nonzero().flatten()

    def take(self, indices: Tensor) -> Batch:
        """These images, less the unreadable ones."""
        indices = indices[self.places[indices] != MISSING]
        places = self.places[indices]
        if isinstance(self.rows, Tensor):
            features = self.rows.index_select(0, upload(places, self.device))
        else:
            features = upload(torch.as_tensor(self.rows[places.numpy()]), self.device)
        return features, upload(self.labels[indices], self.device), indices

    def chunks(self) -> Iterator[Batch]:
        return map(self.take, self.readable().split(CHUNK))

    def loaded(self) -> FeatureSet:
        """The same features, held on the device if they fit. Otherwise they stay on the disk."""
        readable, width = self.readable(), self.rows.shape[1]
        on_cuda = self.device.type == "cuda"
        room = torch.cuda.mem_get_info(self.device)[0] // 2 if on_cuda else HOST_BYTES
        if 4 * len(readable) * width > room:
            return self
        rows = torch.empty(len(readable), width, device=self.device)
        for part, (features, _, _) in zip(rows.split(CHUNK), self.chunks()):
            part.copy_(features)
        places = self.places.index_put((readable,), torch.arange(len(readable)))
        return replace(self, rows=rows, places=places)


class Extractor:
    """The backbone on its device, with the cache in front of it.

    `transform` prepares an image for extraction, and draws nothing at random.
    """

    def __init__(
        self, backbone: Backbone, transform: Any, args: Config, device: torch.device
    ) -> None:
        self.backbone, self.transform = backbone.to(device), transform
        self.args, self.device = args, device
        # Images per pass. A CPU is fastest when a batch's activations stay in its cache.
        self.chunk = min(4 if device.type == "cpu" else 128, args.batch_size or 128)
        self.throughput = Throughput(device)
        self.skipped: set[str] = set()  # why each bad image that this rank met was left out
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            torch.backends.cudnn.allow_tf32 = False  # it would move fp32 features by 1e-4

        noise = np.random.RandomState(0).randint(0, 256, (30, 40, 3), np.uint8)
        pair = transform(Image.fromarray(noise).resize((400, 300))), 0
        pixels = Loader([pair], 1, seed=0, workers=0, device=device, skip_bad=False).sample()
        inputs = to_input(pixels, device, args.preprocessing)
        choose_memory_format(backbone, inputs, num_classes=1)
        self.sample = backbone(inputs)[0].float().cpu()  # in fp32, so that small edits show
        if not self.sample.isfinite().all():
            raise UsageError("the backbone's features are not finite: its weights have diverged")

        for layer in backbone.modules():  # autocast would cast the matrices anew in every pass
            if isinstance(layer, nn.Linear):
                weight = layer.weight.to(DTYPES[args.precision])
                by_column = weight.is_cpu and args.precision == "fp32"  # a few percent faster
                layer.weight.data = weight.T.contiguous().T if by_column else weight
        self.forward = torch.compile(backbone) if args.compile else backbone

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """From a loader's images to float32 features on the device."""
        if len(images) == 0:  # all were unreadable
            return torch.zeros(0, len(self.sample), device=self.device)
        with plumbing.autocast(self.device, self.args.precision):
            return self.forward(to_input(images, self.device, self.args.preprocessing)).float()

    def features(self, images: ImageList) -> FeatureSet | None:
        """A split's features, on rank 0. All ranks call this together."""
        if len(set(ranks.gather((cache.folder_name(self.settings()), images.digest())))) > 1:
            raise UsageError("the ranks differ in their images, their weights or their flags")
        with open_loader(ImageDataset(images, self.transform), self.args, self.device) as loader:
            if ranks.rank() > 0:
                for _ in self.extract(loader, ranks.broadcast([])):
                    pass  # rank 0 stores what this rank computes
                return None
            with self.matching_cache(images) as (stored, digests):
                self.adopt_version_1(stored, images, digests)
                missing = ranks.broadcast(np.flatnonzero(stored.find(digests) == MISSING).tolist())
                cached = len(images) - len(missing)
                say(f"{images.root}: {cached:,} of {len(images):,} are in the cache")
                with closing(self.extract(loader, missing)) as batches:
                    stored.extend((digests[indices], rows) for indices, rows in batches)
                rows, places = stored.rows.read(), torch.tensor(stored.find(digests))
        labels = torch.tensor(images.labels)
        return FeatureSet(rows, places, labels, torch.tensor(digests), self.device).loaded()

    def extract(
        self, loader: Loader, wanted: list[int]
    ) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
        """Batches of (indices, features). In each round, every rank adds one."""
        chunks = [wanted[first : first + self.chunk] for first in range(0, len(wanted), self.chunk)]
        rounds = math.ceil(len(chunks) / ranks.world_size())
        batches = loader.batches(chunks[ranks.rank() :: ranks.world_size()])
        self.throughput.start()
        with ranks.Sigterm() as sigterm:
            for _ in progress(range(rounds), "extracting batch", rounds):
                own, batch = None, next(batches, None)
                if batch and len(batch.labels):
                    own = batch.indices.numpy(), self(batch.images).cpu().numpy()
                parts, signals = zip(*ranks.gather((own, sigterm.received)))
                for indices, features in filter(None, parts):
                    if not np.isfinite(features).all():
                        raise UsageError("the features are not finite; try --precision fp32")
                    self.throughput.step(len(indices))
                    yield indices, features
                if any(signals):
                    say("SIGTERM: the features so far are saved; the same command continues")
                    raise SystemExit(ranks.SIGTERM_STATUS)
        self.throughput.stop()
        self.skipped |= loader.skipped

    # Which cache holds these features

    def settings(self) -> dict[str, Any]:
        """All that the features depend on, code aside. A default and its value are spelt alike."""
        args, about = self.args, self.backbone.about
        return {
            **args.features,
            "num_heads": args.num_heads or about.width // HEAD_WIDTH,
            "norm_eps": args.norm_eps or DINO_EPS,
            "precision": args.precision,
            "backbone": about.digest,
        }

    @contextmanager
    def matching_cache(self, images: ImageList) -> Iterator[tuple[Cache, np.ndarray]]:
        """The cache of these settings and of this code, with the images' digests.

        An edit to the code changes no setting, but it changes the sample's features. So the same
        settings may have several folders, which are tried in turn.
        """
        settings = {**self.settings(), "sample_output": self.backbone.about.sample_output}
        name = cache.folder_name(settings)
        for number in itertools.count():
            folder = self.args.cache_dir.expanduser() / (f"{name}-{number}" if number else name)
            with cache.opened(folder, len(self.sample)) as stored:
                if stored.sample is None and not stored.rows.count:
                    stored.sample = self.sample
                if stored.sample is not None and not is_near(stored.sample, self.sample, "fp32"):
                    continue
                digests = stored.identify(images)
                if stored.sample is not None or self.agrees_with(stored, images, digests):
                    yield stored, digests
                    return

    def agrees_with(self, stored: Cache, images: ImageList, digests: np.ndarray) -> bool:
        """An older cache has no sample. It serves if one of these images still gives its row."""
        places = stored.find(digests)
        index = int(places.argmax())
        if places[index] == MISSING:
            return False
        return self.still_gives(stored.rows.read()[places[index]], images, index)

    def still_gives(self, row: np.ndarray, images: ImageList, index: int) -> bool:
        args = replace(self.args, num_workers=0)
        with open_loader(ImageDataset(images, self.transform), args, self.device) as loader:
            features = self(next(loader.batches([[index]])).images)
        return is_near(torch.tensor(row), features.cpu().flatten(), args.precision)

    def adopt_version_1(self, stored: Cache, images: ImageList, digests: np.ndarray) -> None:
        """Copy in what is missing from a cache of version 1, which knew fewer flags."""
        args, settings = self.args, self.settings()
        missing = np.flatnonzero(stored.find(digests) == MISSING)
        as_dino = args.preprocessing == DINO_PREPROCESSING.with_size(args.image_size)
        if not (len(missing) and as_dino and settings["norm_eps"] == DINO_EPS):
            return
        names = ("image_size", "n_last_blocks", "patch_mean", "precision", "backbone")
        usual = settings["num_heads"] == self.backbone.about.width // HEAD_WIDTH
        for heads in {args.num_heads, None} if usual else {args.num_heads}:
            old_settings = {**{name: settings[name] for name in names}, "num_heads": heads}
            folder = args.cache_dir.expanduser() / cache.version_1_name(old_settings, images)
            old = cache.Rows(folder, len(self.sample))
            found = missing[np.isin(missing, old.sound())]
            if len(found) and self.still_gives(old.read()[found[0]], images, found[0]):
                parts = np.array_split(found, math.ceil(len(found) / CHUNK))
                stored.extend((digests[part], old.read()[part]) for part in parts)


def is_near(first: Tensor, second: Tensor, precision: str) -> bool:
    if first.shape != second.shape:
        return False
    return bool((first - second).norm() <= ROUNDING[precision] * second.norm())


def cached_features(images: ImageList, typed: dict[str, Any]) -> tuple[Tensor, list[int]]:
    """For other programs: the features (N, width) of the readable images, and their indices.

    `typed` holds fields of Config, with "data_path". A run with those flags shares this cache.
    """
    args = start.new_config({**spelt_out(typed), "skip_bad_images": True}, own=None)
    device = plumbing.choose_device(args.device)
    args, backbone = start.load_backbone(start.fit_to_machine(args, device), own=None, saved=None)
    found = Extractor(backbone, args.preprocessing.crop, args, device).features(images)
    assert found
    features = torch.empty(len(found.readable()), found.rows.shape[1])
    for part, (rows, _, _) in zip(features.split(CHUNK), found.chunks()):
        part.copy_(rows)
    return features, found.readable().tolist()

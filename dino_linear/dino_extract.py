"""Turn images into features, once: the ranks share the work, and rank 0 keeps the cache."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from common.locking import atomic_write, directory_lock, remove_leftovers
from common.meters import Throughput, progress

from dino_backbone import DINO_EPS, feature_width
from dino_cache import (
    FORMAT_VERSION,
    MISSING,
    Extracted,
    FeatureCache,
    SplitCache,
    cache_key,
    settings_key,
)
from dino_checkpoint import FEATURES, feature_flags
from dino_features import FeatureSet
from dino_flags import preprocessing_from
from dino_machine import lay_out
from dino_run import Run
from dino_source import Source
from dino_weights import read_backbone  # noqa: F401 (also importable from here)
from image_folder import BAD, DataWait, Loader, PictureDataset, Pictures
from plumbing import (
    PEER_ERRORS,  # noqa: F401
    SIGTERM_STATUS,
    Sigterm,
    autocast,
    naming_lost_peers,  # noqa: F401
)


def gather(value: Any) -> list[Any]:
    """Every rank's value. They must all call this together."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: Any) -> Any:
    """Rank 0's value."""
    return gather(value)[0]


class Extractor(Source):
    """The backbone on its device, loaded only if something is not in the cache."""

    def __init__(self, args: Namespace, device: torch.device) -> None:
        super().__init__(args)
        self.device = device
        # Images per pass. A CPU is fastest when a batch's activations stay in its cache.
        self.chunk = min(4 if device.type == "cpu" else 128, args.batch_size or 128)
        self.throughput = Throughput(device)
        self._data_wait = DataWait("--num_workers")
        self._dataset: PictureDataset | None = None
        self._loader: Loader | None = None

    @cached_property
    def backbone(self) -> Any:
        backbone = self.build().to(self.device)
        lay_out(backbone, self.args.precision)
        return torch.compile(backbone) if self.args.compile else backbone

    def describe(self) -> dict[str, Any]:
        """What `Source.describe` says of the weights, remembered by the content of their file."""
        if self.own is not None:
            return super().describe()
        path = self.args.cache_dir / "backbones" / f"v{FORMAT_VERSION}-{self.file_key()}.json"
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        about = super().describe()
        with _cache_lock(path.parent, print), atomic_write(path) as file:
            file.write(json.dumps(about).encode())
        return about

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """uint8 images to float32 features on the device."""
        # On MPS, a copy that does not block may read freed memory.
        images = images.to(self.device, non_blocking=self.device.type == "cuda")
        images = preprocessing_from(vars(self.args)).normalise(images)
        with autocast(self.device, self.args.precision):
            return self.backbone(images).float()

    def load(self, dataset: PictureDataset, keys: Iterable[Any]) -> Iterator[Any]:
        """A batch for each list of keys. The workers last until another dataset is loaded."""
        if self._loader is None or dataset is not self._dataset:
            self.close()
            self._dataset = dataset
            self._loader = Loader(dataset, self.args.num_workers, self.device)
        return self._data_wait.watch(self._loader.batches(keys))

    def close(self) -> None:
        """End the loader's workers."""
        if self._loader:
            self._loader.close()

    def features(self, run: Run, pictures: Pictures) -> FeatureSet | None:
        """A split's features, on rank 0. All ranks call this together."""
        settings = _cache_settings(vars(self.args), run.backbone)
        if len(set(gather((settings_key(settings), pictures.digest())))) > 1:
            raise ValueError("the ranks differ in their images, their weights or their flags")
        dataset = PictureDataset(pictures, preprocessing_from(vars(self.args)).val_transform())
        if run.rank > 0:
            for _ in self._extract(run, dataset, broadcast(None)):
                pass  # rank 0 stores what this rank computes
            return None

        settings["sample_output"] = run.backbone.get("sample_output")
        folder = self.args.cache_dir / settings_key(settings)
        with _cache_lock(folder, run.say):
            cache = SplitCache(folder, feature_width(self.args, run.backbone), pictures)
            if cache.missing():
                self._adopt_version_1(run, cache, pictures)
            still_bad = _retry(run, dataset, cache.suspects)
            missing = broadcast([index for index in cache.missing() if index not in still_bad])
            cached = len(pictures) - len(cache.missing())
            run.say(f"{pictures.root}: {cached:,} of {len(pictures):,} are in the cache")
            if missing:
                cache.extend(missing, self._extract(run, dataset, missing))
            rows, places = cache.features.read(), torch.from_numpy(cache.rows)
        labels = pictures.labels.masked_fill(places == MISSING, BAD)
        return FeatureSet(rows, labels, self.device, places).on_device()

    def _adopt_version_1(self, run: Run, cache: SplitCache, pictures: Pictures) -> None:
        """Version 1 knew fewer flags. Its features serve if the others have their defaults."""
        flags, about = vars(self.args), run.backbone
        for heads in dict.fromkeys([flags["num_heads"], None]):
            old = {name: flags[name] for name in (*FEATURES, "precision")} | {"num_heads": heads}
            if _cache_settings(old, about) == _cache_settings(flags, about):
                with suppress(FileNotFoundError):  # an image is gone, so the old name is too
                    key = cache_key({**old, "backbone": about["digest"]}, pictures)
                    cache.adopt(FeatureCache(flags["cache_dir"] / key, cache.features.width))

    def _extract(self, run: Run, dataset: PictureDataset, wanted: list[int]) -> Iterator[Extracted]:
        """The features of these images, in order. In each round every rank adds one chunk."""
        if not wanted:
            return
        chunks = [wanted[first : first + self.chunk] for first in range(0, len(wanted), self.chunk)]
        rounds = range(math.ceil(len(chunks) / run.world_size))
        self.backbone.eval()  # loads it, so that the clock leaves that out
        batches = self.load(dataset, chunks[run.rank :: run.world_size])
        self.throughput.start()
        with Sigterm() as sigterm:
            for _ in progress(rounds, "extracting batch", len(rounds), show=run.rank == 0):
                own = None
                if batch := next(batches, None):
                    images, _, problems = batch
                    own = self(images).cpu().numpy(), list(problems)
                parts, signals = zip(*gather((own, sigterm.received)))
                for features, problems in filter(None, parts):
                    for problem in filter(None, problems):
                        run.skip(problem)
                    if not np.isfinite(features).all():
                        raise FloatingPointError(
                            "the features are not finite; try --precision fp32"
                        )
                    yield features, problems
                self.throughput.step(sum(len(features) for features, _ in filter(None, parts)))
                if any(signals):
                    run.say("SIGTERM: the features so far are saved; the same command continues")
                    raise SystemExit(SIGTERM_STATUS)
        self.throughput.stop()
        self.close()


def _cache_settings(flags: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """All that an image's features depend on, with a default and its value spelt alike."""
    settings = feature_flags(flags)
    settings["num_heads"] = settings["num_heads"] or about["width"] // 64
    settings["norm_eps"] = settings["norm_eps"] or DINO_EPS
    return {**settings, "precision": flags["precision"], "backbone": about["digest"]}


def _retry(run: Run, dataset: PictureDataset, suspects: list[int]) -> set[int]:
    """Those of the images that still cannot be read. A passing fault must not be kept for good."""
    still_bad = set()
    for index in suspects:
        _, label, problem = dataset[index]
        if problem:
            run.skip(problem)
        if label == BAD:
            still_bad.add(index)
    return still_bad


@contextmanager
def _cache_lock(folder: Path, say: Callable[[str], object]) -> Iterator[None]:
    with ExitStack() as lock:
        try:
            lock.enter_context(directory_lock(folder, wait=False))
        except BlockingIOError:
            say(f"waiting for another job's lock on the cache {folder}; --cache_dir names another")
            lock.enter_context(directory_lock(folder))
        remove_leftovers(folder)
        yield

"""The learning-rate sweep's bookkeeping: its heads, its choice, its checkpoints and its curves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from common.meters import Scores, log_metrics, read_metrics, write_metrics

from dino_checkpoint import require
from dino_features import FeatureSet
from dino_head import (
    FOLDS,
    OTHER_RATES,
    RATES,
    SMALL_DATA,
    HeadMeter,
    Heads,
    best_rate,
    deal_folds,
)
from dino_run import Run
from plumbing import UsageError, load_optimizer, load_weights


def rates_to_try(run: Run) -> list[float]:
    if run.args.lr is not None:
        return [run.args.lr]
    return list(RATES if run.backbone["version"] else OTHER_RATES)


class Sweep:
    """The heads of all learning rates, new or resumed. With --lr there is only one."""

    heads: Heads
    optimizer: Optimizer
    held: Tensor  # (N, folds): the training images that each fold holds out
    head: dict[str, Tensor]  # the best so far
    choice: dict[str, Any]  # its `chosen_lr`, and each rate's scores on the `held_out` images
    _saved_rate: float | None = None  # the chosen one in the newest checkpoint

    def __init__(
        self, run: Run, device: torch.device, create_optimizer: Callable[[Heads], Optimizer]
    ) -> None:
        self.run, self.device = run, device
        saved = run.checkpoint.get("progress", {})
        if run.checkpoint:
            folds = saved.get("folds", 1)  # version 1 always had one
        else:
            folds = FOLDS if len(run.train) < SMALL_DATA else 1
        self.held = deal_folds(run.train.labels, run.args.seed, folds)
        self.head, self.choice = run.first_head(), {}
        self.heads = Heads(rates_to_try(run), self.head, folds).to(device)
        self.optimizer = create_optimizer(self.heads)
        self.heads.adopt(self.optimizer)
        if run.checkpoint:
            self._restore(saved)

    def _restore(self, saved: dict[str, Any]) -> None:
        require(saved, ("heads", "optimizer", "choice", "train_sums"))
        kind, saved_kind = type(self.optimizer).__name__, saved.get("optimizer_class", "SGD")
        if kind != saved_kind:
            raise UsageError(f"cannot resume: create_optimizer gives {kind}, not {saved_kind}")
        load_weights(self.heads, saved["heads"], "cannot resume: the checkpoint's heads do not fit")
        load_optimizer(self.optimizer, saved["optimizer"])
        stateless = kind == "SGD" and not self.optimizer.defaults["momentum"]
        if not stateless and not all(map(self.optimizer.state.get, self.heads.parameters())):
            raise UsageError("cannot resume: the checkpoint's optimizer state is not whole")
        self.choice = saved["choice"]
        self._saved_rate = self.choice["chosen_lr"]

    def loss_weights(self) -> Tensor:
        """(N, heads): the weight of each training image's loss in each head's step."""
        run = self.run
        # An image has the same weight whatever the shards, and also in a short last batch.
        per_image = run.image_weights() / min(run.args.global_batch_size, len(run.train))
        per_head = self.heads.loss_weights(self.held.to(self.device))
        return per_head * per_image.to(self.device)[:, None]

    def new_meter(self, step: int) -> HeadMeter:
        """For the training scores of the epoch that `step` starts or resumes."""
        return HeadMeter(len(self.heads.bias), self.device, self.run.sums_before(step))

    def choose(self, train: FeatureSet) -> int:
        """Take the best head so far, and return its index. Validation has no say."""
        heads, table = self.heads, []
        if len(heads.rates) > 1:
            table = heads.judge(train, self.held, self.run.args.balance_classes)
        best = best_rate(table) if table else 0
        self.head = heads.head(best)
        self.choice = {"chosen_lr": heads.rates[best], "held_out": [list(row) for row in table]}
        return best

    def save(self, step: int, meter: HeadMeter) -> None:
        progress = {
            "heads": self.heads.state_dict(),
            "folds": self.held.shape[1],
            "optimizer_class": type(self.optimizer).__name__,
            "optimizer": self.optimizer.state_dict(),
            "choice": self.choice,
            "train_sums": meter.sums.tolist(),
        }
        self.run.save(step, self.head, progress)
        self._saved_rate = self.choice["chosen_lr"]

    def log_epoch(self, step: int, speed: float, train: list[Scores], val: list[Scores]) -> None:
        """Log the best head so far in the run folder, and every rate's in a folder of its own."""
        rates, factor = self.heads.rates, self.optimizer.param_groups[0]["lr"]
        if len(rates) > 1:
            for rate, *scores in zip(rates, train, val):
                folder = self._folder_of(rate)
                folder.mkdir(parents=True, exist_ok=True)
                log_metrics(folder, self.run.row(step, factor * rate, speed, *scores))
        best = rates.index(self.choice["chosen_lr"])
        self.run.log_epoch(step, factor * rates[best], speed, train[best], val[best])

    @contextmanager
    def keeping_chosen_curves(self) -> Iterator[None]:
        """However training ends, make every row of metrics.jsonl the chosen head's."""
        try:
            yield
        finally:
            folder = self.run.folder
            if folder and self._saved_rate and len(self.heads.rates) > 1:
                # A run from version 1 has its early epochs only in the first of these files.
                rows = [*read_metrics(folder), *read_metrics(self._folder_of(self._saved_rate))]
                by_epoch = {row["epoch"]: row for row in rows}
                write_metrics(folder, [by_epoch[epoch] for epoch in sorted(by_epoch)])

    def _folder_of(self, rate: float) -> Path:
        assert self.run.folder
        return self.run.folder / "rates" / f"{rate:g}"

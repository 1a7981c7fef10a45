"""The exercises of docs/lessons.md.

Replace each `raise NotImplementedError` with a few lines, and grade your answer:

    pytest lab -k test_1
"""

from __future__ import annotations

import math  # noqa: F401 (you will need math, torch and F)
from collections.abc import Callable

import pytorch_lightning as pl
import torch  # noqa: F401
import torch.nn.functional as F  # noqa: F401
from torch import Tensor, nn


def average_over_ranks(
    gradient: Tensor,
    shard_size: int,
    batch_size: int,
    ranks: int,
    send: Callable[[Tensor], None],
    receive: Callable[[], Tensor],
) -> Tensor:
    """Lesson 1. Combine the ranks' gradients into the gradient of the whole batch's mean loss.

    `ranks` processes share a batch of `batch_size` images, and each of them calls this function.
    `gradient` is that of the mean loss over this rank's `shard_size` images. Shards may differ in
    size: 64 images over 3 ranks are 22, 21 and 21.

    The ranks form a ring. `send(tensor)` hands a copy to the next rank, and does not wait.
    `receive()` waits for a tensor from the previous rank. You may send whole tensors;
    minimal_parallel.py cuts them up only to send less data.
    """
    raise NotImplementedError("your code goes here")


def shard_for_step(step: int, count: int, batch_size: int, rank: int, ranks: int) -> list[int]:
    """Lesson 2. Return the indices of the images that this rank takes at `step`.

    Steps count from 0, and do not restart at a new epoch. Each epoch takes all `count` images once,
    in a new random order, in batches of `batch_size`. Unlike in minimal.py, no image is dropped, so
    an epoch's last batch may be short. The shards of a batch differ in size by at most one.

    A resumed run is a new process. It may start at any step, with any number of ranks, and must get
    the batches that the first run would have got.
    """
    raise NotImplementedError("your code goes here")


def learning_rate(step: int, peak: float, warmup_steps: int, total_steps: int) -> float:
    """Lesson 3. A schedule: return the learning rate of step 0, 1, 2...

    It rises linearly, from peak / warmup_steps at step 0 to `peak` at the warm-up's last step.
    Then half a cosine wave falls from `peak` at step `warmup_steps` to 0 at step `total_steps`.
    """
    raise NotImplementedError("your code goes here")


class Validator(pl.LightningModule):
    """Lesson 3. Log the balanced accuracy of each validation as "balanced_accuracy".

    That is the mean, over the classes, of the share of a class's images that the model gets right.
    It runs from 0 to 1. Leave out any class that has no validation images.

    The Trainer calls the three hooks below in order, and `validation_step` once for each batch. It
    does so again for every later validation. Log with `self.log(name, value)`.
    """

    def __init__(self, model: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.model, self.num_classes = model, num_classes

    def on_validation_epoch_start(self) -> None:
        raise NotImplementedError("your code goes here")

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        """`batch` is (images, labels), and `self.model(images)` gives logits (N, num_classes)."""
        raise NotImplementedError("your code goes here")

    def on_validation_epoch_end(self) -> None:
        raise NotImplementedError("your code goes here")


def nearest_neighbours(queries: Tensor, features: Tensor, labels: Tensor, k: int) -> Tensor:
    """Lesson 4. k-NN: return a class for each of the queries (Q, width), as a tensor (Q,).

    Find the `k` of the training features (N, width) with the highest cosine similarity to a query.
    Each has one vote for its label. If classes tie, return the one with the lowest number.
    """
    raise NotImplementedError("your code goes here")


def caffe2_step(
    weight: Tensor, gradient: Tensor, velocity: Tensor, lr: float, momentum: float
) -> tuple[Tensor, Tensor]:
    """Lesson 5. Take Caffe2's step: return the new weight and velocity. The velocity starts at 0.

    PyTorch's SGD with Nesterov momentum does this:

        velocity = momentum * velocity + gradient
        weight = weight - lr * (gradient + momentum * velocity)

    Caffe2 differs in one way. It multiplies the gradient by `lr` first, and uses that product in
    both lines, with no further `lr`. So a new learning rate does not rescale the earlier gradients.
    """
    raise NotImplementedError("your code goes here")

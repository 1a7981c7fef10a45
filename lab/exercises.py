"""Five functions for you to write, one for each lesson of docs/lessons.md.

Replace each `raise NotImplementedError` with a few lines, and grade it:

    pytest lab -k test_1
"""

from __future__ import annotations

import math  # noqa: F401 (you will want these three)
from collections.abc import Callable

import torch  # noqa: F401
import torch.nn.functional as F  # noqa: F401
from torch import Tensor


def average_over_ranks(
    gradient: Tensor, ranks: int, send: Callable[[Tensor], None], receive: Callable[[], Tensor]
) -> Tensor:
    """1. An all-reduce: sum all ranks' gradients, and divide to return their mean.

    `ranks` processes stand in a ring, and each calls this with its own gradient. `send(tensor)`
    hands a copy to the next one, and does not wait. `receive()` waits for one from the rank before.
    Passing whole tensors on is enough; minimal_parallel.py cuts them up only to send less.
    """
    raise NotImplementedError("your code goes here")


def shard_for_step(step: int, count: int, batch_size: int, rank: int, ranks: int) -> list[int]:
    """2. A sampler that resumes: return the indices of the images that this rank takes at `step`.

    Steps count from 0, on through the epochs. Each epoch takes all `count` images once, in a new
    random order, in batches of `batch_size`; its last batch may be short. The ranks share each
    batch evenly. Keep no state: a resumed run calls this with any step, and any number of ranks.
    Unlike minimal.py's, this sampler drops no image, so round the steps of an epoch up.
    """
    raise NotImplementedError("your code goes here")


def learning_rate(step: int, peak: float, warmup_steps: int, total_steps: int) -> float:
    """3. A schedule: return the learning rate of step 0, 1, 2...

    It rises in equal parts, from peak / warmup_steps at step 0 to `peak` at the warm-up's last
    step. The next step is at `peak` too, and from there half a cosine falls to 0 at `total_steps`.
    """
    raise NotImplementedError("your code goes here")


def nearest_neighbours(queries: Tensor, features: Tensor, labels: Tensor, k: int) -> Tensor:
    """4. k-NN: return a class for each of the queries (Q, width), as a tensor (Q,).

    Find the `k` of the training features (N, width) with the highest cosine similarity to a query.
    Each votes for its label, and a tie goes to the lower class.
    """
    raise NotImplementedError("your code goes here")


def caffe2_step(
    weight: Tensor, gradient: Tensor, velocity: Tensor, lr: float, momentum: float
) -> tuple[Tensor, Tensor]:
    """5. Caffe2's momentum: return the new weight and the new velocity, which starts at zero.

    PyTorch's SGD with Nesterov momentum does this:

        velocity = momentum * velocity + gradient
        weight = weight - lr * (gradient + momentum * velocity)

    Caffe2's takes the same steps while `lr` is constant. But its velocity remembers past changes of
    the weight, not past gradients, so each gradient keeps the learning rate of its own step.
    """
    raise NotImplementedError("your code goes here")

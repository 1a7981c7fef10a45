"""Top-k accuracy as hit counts, which add up over batches and ranks where percentages do not."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def topk_hits(logits: Tensor, labels: Tensor, ks: Sequence[int] = (1, 5)) -> Tensor:
    """For each k, count the rows of `logits` (N, classes) whose label is among the k largest.

    A tie goes to the lower class, as in argmax and on every device. A row that holds a NaN
    is never a hit.
    """
    own = logits.gather(1, labels[:, None])
    earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    ahead = ~torch.where(earlier, logits < own, logits <= own)  # (N, classes)
    places = ahead.sum(1)
    sound = ~logits.isnan().any(1)
    return torch.stack([(sound & (places < k)).sum() for k in ks])

"""The three ways to quantize a model, from the fastest to the most accurate.

1. Full int8: every convolution and linear layer except the head computes in integers. In a
   transformer, only the linear layers do.
2. Mixed: the layers that are most sensitive to rounding stay in float32 (`robust_layers`). This is
   skipped if over half of the layers are sensitive, as in MobileNetV3.
3. Weights only: the weights are stored as int8, and converted back to float32 when the model is
   loaded. The file is smaller, but the model is no faster.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from vision_recipes.ship.onnx_graphs import create_session, weight_counts

from . import graphs
from .samples import Sample

# This fraction of the weights may stay in float32. The file is then still 3 times smaller.
FLOAT_SHARE = 0.1
# The most noise in a mixed model's logits. At this level, about 2% of the answers change.
MAX_NOISE = 0.002
# To save time, neighbouring layers are tested together, in at most this many groups.
MAX_GROUPS = 32


class Candidate(NamedTuple):
    method: str
    explanation: str
    model: Any  # an onnx.ModelProto


def candidates(model: Any, calibration: Sample) -> Iterator[Candidate]:
    """Yield each method's model. It is built only if the caller rejects the earlier ones."""
    counts, layers = weight_counts(model), graphs.body_layers(model)
    float_budget = FLOAT_SHARE * sum(counts.values())
    ranges = graphs.measure_ranges(model, layers, calibration)

    def with_int8(method: str, chosen: list[str]) -> Candidate:
        partly = graphs.with_int8_layers(model, chosen, ranges)
        explanation = f"{len(chosen)} of {len(counts)} layers compute in int8"
        return Candidate(method, explanation, graphs.with_int8_weights(partly, float_budget))

    yield with_int8("full int8", layers)

    robust = robust_layers(model, layers, ranges, next(iter(calibration)))
    if len(robust) >= len(layers) / 2:  # with fewer, conversions would cancel the speed-up
        yield with_int8("mixed", robust)

    explanation = "it stores int8 and computes in float32, so it gains size and no speed"
    yield Candidate("weights only", explanation, graphs.with_int8_weights(model, float_budget))


def robust_layers(
    model: Any, layers: list[str], ranges: graphs.Ranges, pixels: np.ndarray
) -> list[str]:
    """The layers that can compute in int8 while adding little noise to the logits.

    Each group of layers is quantized alone, and run on one batch. Its noise is the variance of the
    error in the logits, relative to the variance of the logits themselves. The noise of several
    groups roughly adds up, so groups are taken, least noisy first, until the limit is reached.
    """

    def logits(model: Any) -> np.ndarray:
        return create_session(model).run(["logits"], {"pixels": pixels})[0]

    exact = logits(model)
    groups = [each.tolist() for each in np.array_split(layers, min(len(layers), MAX_GROUPS))]
    errors = [
        logits(graphs.with_int8_layers(model, group, ranges)) - exact
        for group in tqdm(groups, "finding sensitive layers", leave=False, disable=None)
    ]
    variances = np.var(errors, axis=2).mean(axis=1)
    # Full int8 has already failed, so remove at least half of its noise.
    allowed = min(MAX_NOISE * exact.var(axis=1).mean(), variances.sum() / 2)
    order = np.argsort(variances)
    kept = order[np.cumsum(variances[order]) < allowed]
    return [layer for index in kept for layer in groups[index]]

"""The ways to quantize a model, from the fastest to the most faithful."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from vision_recipes.ship.onnx_graphs import start, weight_counts

from . import graphs
from .samples import Sample

FLOAT_SHARE = 0.1  # of the weights may stay in float32, and the file is still 3 times smaller
MAX_NOISE = 0.002  # in the logits of a mixed model; about 2% of answers change at this level
MAX_GROUPS = 32  # of neighbouring layers, whose noise is measured together


class Candidate(NamedTuple):
    method: str
    explanation: str
    model: Any  # an onnx.ModelProto


def candidates(model: Any, calibration: Sample) -> Iterator[Candidate]:
    """Each is made only when it is asked for."""
    counts, layers = weight_counts(model), graphs.body_layers(model)
    float_budget = FLOAT_SHARE * sum(counts.values())
    ranges = graphs.measure_ranges(model, layers, calibration)

    def with_int8(method: str, chosen: list[str]) -> Candidate:
        partly = graphs.with_int8_layers(model, chosen, ranges)
        explanation = f"{len(chosen)} of {len(counts)} layers compute in int8"
        return Candidate(method, explanation, graphs.with_int8_weights(partly, float_budget))

    yield with_int8("full int8", layers)

    robust = robust_layers(model, layers, ranges, next(iter(calibration)))
    if len(robust) >= len(layers) / 2:  # with fewer, converting takes the time that they save
        yield with_int8("mixed", robust)

    explanation = "it stores int8 and computes in float32, so it gains size and no speed"
    yield Candidate("weights only", explanation, graphs.with_int8_weights(model, float_budget))


def robust_layers(
    model: Any, layers: list[str], ranges: graphs.Ranges, pixels: np.ndarray
) -> list[str]:
    """The layers that add least noise to the logits, when each alone is quantized.

    Noise is the variance of the error, as a share of the logits' own. That of several layers
    roughly adds up, and one batch is enough to measure it.
    """

    def logits(model: Any) -> np.ndarray:
        return start(model).run(["logits"], {"pixels": pixels})[0]

    exact = logits(model)
    groups = [each.tolist() for each in np.array_split(layers, min(len(layers), MAX_GROUPS))]
    errors = [
        logits(graphs.with_int8_layers(model, group, ranges)) - exact
        for group in tqdm(groups, "finding sensitive layers", leave=False, disable=None)
    ]
    variances = np.var(errors, axis=2).mean(axis=1)
    # To differ from full int8, which has failed, at least half of the noise must go.
    allowed = min(MAX_NOISE * exact.var(axis=1).mean(), variances.sum() / 2)
    order = np.argsort(variances)
    kept = order[np.cumsum(variances[order]) < allowed]
    return [layer for index in kept for layer in groups[index]]

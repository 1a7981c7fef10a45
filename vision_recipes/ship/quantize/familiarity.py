"""Keep the `familiar` output accurate in a quantized model.

Rounding shifts the features, and so the similarities. The threshold is therefore shifted too, by
the median shift of the images that were closest to it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from vision_recipes.ship.familiar_output import FamiliarOutput

from .samples import Sample
from .verdict import Drop

CHANGED_VERDICTS = 2  # `familiar` may change for this many times --max-drop percent of the images
NEAR = 0.2  # the fraction of the images that counts as close to the threshold


class Familiarity:
    """The original model's similarities, against which each quantized model is compared."""

    def __init__(self, output: FamiliarOutput, original: Any, evaluation: Sample) -> None:
        self.output, self.evaluation = output, evaluation
        # Prefer validation images: a training image is in the index, so it is always familiar.
        is_validation = np.array([entry.is_validation for entry in evaluation.entries])
        self.is_counted = is_validation if is_validation.any() else ~is_validation
        self.before = self.similarities(original)

    def similarities(self, model: Any) -> np.ndarray:
        return self.output.similarities(model, self.evaluation)[self.is_counted]

    def carry_over(self, model: Any) -> tuple[Any, Drop]:
        """Add `familiar` to a quantized model. Also return how many of its answers changed."""
        before, after = self.before, self.similarities(model)
        distances = np.abs(before - self.output.threshold)
        is_near = distances <= np.quantile(distances, NEAR)
        threshold = self.output.threshold + float(np.median((after - before)[is_near]))
        changed = np.sum((before >= self.output.threshold) != (after >= threshold))
        description = f"`familiar` changes for {changed:,} of {len(before):,} images"
        drop = Drop(description, 100 * changed / len(before) / CHANGED_VERDICTS, changed <= 1)
        return self.output._replace(threshold=threshold).added_to(model), drop

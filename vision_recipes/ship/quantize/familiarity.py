"""Keep the output `familiar` true: rounding moves the features, and so the similarities."""

from __future__ import annotations

from typing import Any

import numpy as np

from vision_recipes.ship.familiar_output import FamiliarOutput

from .samples import Sample
from .verdict import Loss

CHANGED_VERDICTS = 2  # the share that may change, as a multiple of --max-drop
NEAR = 0.2  # the share of the images, nearest to the threshold, by which it is moved


class Familiarity:
    """What the original model says of the judged images."""

    def __init__(self, output: FamiliarOutput, original: Any, judges: Sample) -> None:
        self.output, self.judges = output, judges
        # A training image is in the index, and so says little.
        is_validation = np.array([entry.is_validation for entry in judges.entries])
        self.counts = is_validation if is_validation.any() else ~is_validation
        self.before = self.similarities(original)

    def similarities(self, model: Any) -> np.ndarray:
        return self.output.similarities(model, self.judges)[self.counts]

    def carry_over(self, model: Any) -> tuple[Any, Loss]:
        """The model with the output, its threshold moved as the similarities around it were."""
        before, after = self.before, self.similarities(model)
        distances = np.abs(before - self.output.threshold)
        is_near = distances <= np.quantile(distances, NEAR)
        threshold = self.output.threshold + float(np.median((after - before)[is_near]))
        changed = np.sum((before >= self.output.threshold) != (after >= threshold))
        description = f"`familiar` changes for {changed:,} of {len(before):,} images"
        loss = Loss(description, 100 * changed / len(before) / CHANGED_VERDICTS, changed <= 1)
        return self.output._replace(threshold=threshold).added_to(model), loss

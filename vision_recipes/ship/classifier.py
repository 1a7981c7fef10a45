"""One interface to a checkpoint's PyTorch model, for all five examples."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn

from .index import feature_layers, unit_length


class Classifier(NamedTuple):
    classes: list[str]
    network: nn.Module  # in eval mode, on its device
    transform: Callable[[Image.Image], Tensor]  # from an upright RGB image, as in validation
    # Takes a batch of transformed images on the CPU. Returns logits and probabilities (N, classes).
    answer: Callable[[Tensor], tuple[Tensor, Tensor]]


class FeatureTap:
    """Records the inputs of layers during a forward pass. index.py builds features from them."""

    def __init__(self, network: nn.Module) -> None:
        self.per_thread = threading.local()  # a server may predict from several threads
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                layer.register_forward_pre_hook(self.keep)

    def keep(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen = getattr(self.per_thread, "seen", None)
        if seen is None:
            return
        if seen and not seen[-1].is_convolution:  # that linear layer was not the last: free it
            seen.pop()
        if isinstance(layer, nn.Linear):
            seen.append(Input(inputs[0], is_convolution=False))
        else:
            seen.append(Input(inputs[0].float().flatten(2).mean(2), is_convolution=True))

    @contextmanager
    def recording(self, enabled: bool) -> Iterator[list[Input]]:
        """Yield a list. After the block it has each convolution's input, and then the head's."""
        seen: list[Input] = []
        self.per_thread.seen = seen if enabled else None
        try:
            yield seen
        finally:
            del self.per_thread.seen


class Input(NamedTuple):
    values: Tensor  # for a convolution, averaged over height and width
    is_convolution: bool


def as_features(inputs: list[Input]) -> np.ndarray:
    """(N, width): the inputs of the chosen layers, each scaled to length 1, concatenated."""
    if not inputs:
        raise ValueError("the model has no linear or convolutional layer to take features from")
    parts = [each.values.float().flatten(1).cpu().numpy() for each in feature_layers(inputs)]
    return np.hstack([unit_length(part) for part in parts])

"""A checkpoint's model in PyTorch, in the one form that all five examples are brought to."""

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
    # From a stack of those, on the CPU, to the logits and the probabilities (N, classes).
    answer: Callable[[Tensor], tuple[Tensor, Tensor]]


class FeatureTap:
    """Takes an image's features from a pass of the network, as index.feature_layers describes."""

    def __init__(self, network: nn.Module) -> None:
        self.own = threading.local()  # a server may predict from several threads
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                layer.register_forward_pre_hook(self.keep)

    def keep(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen = getattr(self.own, "seen", None)
        if seen is None:
            return
        if seen and not seen[-1].is_convolution:  # it was not the head, so free its memory
            seen.pop()
        if isinstance(layer, nn.Linear):
            seen.append(Input(inputs[0], is_convolution=False))
        else:
            seen.append(Input(inputs[0].float().flatten(2).mean(2), is_convolution=True))

    @contextmanager
    def recording(self, enabled: bool) -> Iterator[list[Input]]:
        """After the block, the list has each convolution's input, and last the head's."""
        seen: list[Input] = []
        self.own.seen = seen if enabled else None
        try:
            yield seen
        finally:
            del self.own.seen


class Input(NamedTuple):
    values: Tensor  # a convolution's are averaged over the image
    is_convolution: bool


def as_features(inputs: list[Input]) -> np.ndarray:
    if not inputs:
        raise ValueError("the model has no linear or convolutional layer to take features from")
    parts = [each.values.float().flatten(1).cpu().numpy() for each in feature_layers(inputs)]
    return np.hstack([unit_length(part) for part in parts])

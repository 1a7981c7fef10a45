"""A checkpoint's model in PyTorch, in the one form that all five examples are brought to."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn


class Classifier(NamedTuple):
    classes: list[str]
    network: nn.Module  # in eval mode, on its device
    transform: Callable[[Image.Image], Tensor]  # from an upright RGB image, as in validation
    # From a stack of those, on the CPU, to the logits and the probabilities (N, classes).
    answer: Callable[[Tensor], tuple[Tensor, Tensor]]


class FeatureTap:
    """Keeps the input of the last linear or convolutional layer that ran: the head's."""

    def __init__(self, network: nn.Module) -> None:
        self.latest = threading.local()  # a server may predict from several threads
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_pre_hook(self.keep)

    def keep(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.latest.input = inputs[0].detach()

    def take(self) -> np.ndarray | None:
        """The features (N, width) of this thread's last pass, if the network has such a layer."""
        features = vars(self.latest).pop("input", None)
        if features is None:
            return None
        features = features.mean((2, 3)) if features.ndim == 4 else features.flatten(1)
        return features.float().cpu().numpy()

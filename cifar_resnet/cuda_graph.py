"""Replay a training step as a CUDA graph: one launch in place of hundreds."""

from __future__ import annotations

import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plumbing import UsageError, shortage

WARM_UP_CALLS = 2  # they allocate the optimizer's state, and let cuDNN choose its kernels


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # a replay reads these...
    outputs: tuple[Tensor, ...]  # ...and overwrites these


class GraphedStep:
    """Calls `step` as it is at first, then records its kernels for each shape and replays them.

    A replay runs no Python. So whatever changes between calls, such as the learning rate, must be
    an argument: numbers reach `step` as tensors. Its outputs must be detached, and are overwritten
    by the next call. A step that cannot be recorded runs eagerly, after a note.
    """

    def __init__(
        self,
        step: Callable[..., tuple[Tensor, ...]],
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self.step = step
        self.calls: Counter[tuple] = Counter()
        self.graphs: dict[tuple, Recording] = {}
        self.eager = False
        if optimizer and not all(each.get("capturable", True) for each in optimizer.param_groups):
            self._give_up("create_optimizer's optimizer needs capturable=True")

    def __call__(self, images: Tensor, *more: Tensor | float) -> tuple[Tensor, ...]:
        if self.eager:
            return self.step(images, *more)
        inputs = [images, *(_as_tensor(value, images.device) for value in more)]
        shapes = tuple(tensor.shape for tensor in inputs)
        self.calls[shapes] += 1
        if self.calls[shapes] == WARM_UP_CALLS:
            return self._rehearse(inputs)
        if self.calls[shapes] == WARM_UP_CALLS + 1:
            if not _has_room(images.device):
                self._give_up("it fills over a quarter of the GPU's memory")
                return self.step(*inputs)
            try:
                self.graphs[shapes] = self._record(inputs)
            except RuntimeError as error:
                return self._recover(error, inputs)
        if shapes not in self.graphs:
            return self.step(*inputs)
        recording = self.graphs[shapes]
        for recorded, tensor in zip(recording.inputs, inputs):
            recorded.copy_(tensor)
        recording.graph.replay()
        return recording.outputs

    def _rehearse(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Take a step eagerly, and watch for what a recording would break on or freeze."""
        draws = _host_random_state()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self.step(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        seams = "create_model, compute_loss or create_optimizer"
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up(f"the code of {seams} waits for the GPU, as .item() does")
        elif _host_random_state() != draws:
            self._give_up(f"the code of {seams} draws random numbers on the host")
        return outputs

    def _record(self, inputs: Sequence[Tensor]) -> Recording:
        graph, recorded_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        # By default, a DataLoader thread that pins memory meanwhile would spoil the recording.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = self.step(*recorded_inputs)
        return Recording(graph, recorded_inputs, outputs)

    def _recover(self, failure: RuntimeError, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Recording runs no kernel, so the step is still to take. CUDA may refuse it by now."""
        cause = str(failure).partition("\n")[0]
        self._give_up(f"recording create_model's model failed ({cause})")
        try:
            return self.step(*inputs)
        except RuntimeError as error:
            if shortage(error):
                raise
            raise UsageError(
                f"this step cannot be recorded as a CUDA graph ({cause}); pass --no-cuda-graphs"
            ) from error

    def _give_up(self, reason: str) -> None:
        self.eager = True
        print(f"note: the step runs eagerly, as with --no-cuda-graphs: {reason}", flush=True)


def _as_tensor(value: Tensor | float, device: torch.device) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full((), value, device=device)


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _has_room(device: torch.device) -> bool:
    """A graph keeps its activations for good. A step too large for that is not launch-bound."""
    total = torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.max_memory_allocated(device) < total / 4

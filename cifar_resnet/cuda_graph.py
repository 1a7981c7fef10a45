"""Replay a training step as a CUDA graph: one launch in place of hundreds.

A replay runs no Python. Whatever the step reads from Python, such as a loss weight, a host's
random number or which layers are frozen, keeps the value that it had when it was recorded. That
is why graphs are opt-in, and are recorded anew for each epoch.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from common.locking import OUT_OF_MEMORY
from common.meters import say, world_size

from flags import UsageError

WARM_UP_CALLS = 2  # they allocate the optimizer's state, and let cuDNN choose its kernels


def uses_graphs(asked: bool, device: str) -> bool:
    possible = device == "cuda" and world_size() == 1
    if asked and not possible:
        say("note: --cuda-graphs has no effect, as it needs one process on an NVIDIA GPU")
    return asked and possible


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # a replay reads these...
    outputs: Any  # ...and overwrites these


class GraphedStep:
    """Calls `step` as it is at first, then records its kernels for each shape and replays them.

    The optimizer must keep all that changes in tensors. PyTorch's fused SGD, Adam and AdamW do;
    another says so with the attribute `graph_safe`.
    """

    def __init__(self, step: Callable[..., Any], optimizer: Optimizer) -> None:
        fused = all(group.get("fused") for group in optimizer.param_groups)
        known = fused and type(optimizer) in (SGD, Adam, AdamW)
        if not getattr(optimizer, "graph_safe", known):
            raise UsageError(
                f"a CUDA graph could freeze the state of {type(optimizer).__name__}; leave out "
                "--cuda-graphs, or let create_optimizer return a fused SGD, Adam or AdamW"
            )
        # Adam gives this warning at every step that is not recorded, such as the first.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        for group in optimizer.param_groups:
            group["lr"] = torch.as_tensor(group["lr"], device=group["params"][0].device)
            if "capturable" in group:
                group["capturable"] = True
        self.step = step
        self.calls: Counter[tuple] = Counter()
        self.graphs: dict[tuple, Recording] = {}

    def __call__(self, *inputs: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in inputs)
        self.calls[shapes] += 1
        if self.calls[shapes] <= WARM_UP_CALLS:
            return self.step(*inputs)
        if shapes not in self.graphs:
            self.graphs[shapes] = self._record(inputs)
        recording = self.graphs[shapes]
        for recorded, tensor in zip(recording.inputs, inputs):
            recorded.copy_(tensor)
        recording.graph.replay()
        return recording.outputs

    def _record(self, inputs: tuple[Tensor, ...]) -> Recording:
        graph, recorded_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        try:
            # By default, a DataLoader thread that pins memory meanwhile would spoil the recording.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                outputs = self.step(*recorded_inputs)
        except RuntimeError as error:
            cause = error.__context__ or error  # ending a failed recording raises a second error
            if OUT_OF_MEMORY.search(str(cause)):
                raise cause from None
            reason = str(cause).partition("\n")[0]
            raise UsageError(
                f"the step cannot be recorded as a CUDA graph: {reason}\n"
                "Leave out --cuda-graphs, or remove what waits for the GPU, as .item() does."
            ) from error
        return Recording(graph, recorded_inputs, outputs)

"""A mock of CUDA graphs for a CPU. Like the real ones, it replays operators and no Python."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


def reads_back(operator, args):
    """Whether, on a GPU, the host would have to wait for a value."""
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


class Graph(TorchDispatchMode):
    """Holds each operator with the very tensors and numbers that it was given."""

    def __init__(self):
        super().__init__()
        self.calls, self.before, self.replays = [], {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if reads_back(operator, args):
            raise RuntimeError(f"operation not permitted when stream is capturing: {operator}")
        for tensor in tensors((args, kwargs)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        outputs = operator(*args, **(kwargs or {}))
        if tensors((args, kwargs, outputs)) and operator.namespace == "aten":
            # Aliases, or autograd would see that a gradient is shared, and copy it.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, outputs))
            self.calls.append((operator, *call))
        return outputs

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, outputs in self.calls:
            for recorded, fresh in zip(tensors(outputs), tensors(operator(*args, **kwargs))):
                if recorded.data_ptr() != fresh.data_ptr():
                    recorded.data.copy_(fresh)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@contextmanager
def recording(graph, capture_error_mode):
    """A real recording runs no kernel, so undo all that this one changed."""
    random_state = torch.default_generator.get_state()
    try:
        with graph:
            yield
    finally:
        torch.set_rng_state(random_state)
        for storage, content in graph.before.values():
            storage.copy_(content)


def mock_cuda_graphs(monkeypatch, script):
    """Let --cuda-graphs work on a CPU in `script`, the module that imports `uses_graphs`.

    Return the list of the graphs that it will make. The CPU's random generator stands for the
    GPU's, which a replay does advance.
    """
    graphs = []

    def new_graph():
        graphs.append(Graph())
        return graphs[-1]

    monkeypatch.setattr(torch.cuda, "CUDAGraph", new_graph)
    monkeypatch.setattr(torch.cuda, "graph", recording)
    monkeypatch.setattr(script, "uses_graphs", lambda asked, *_, **__: bool(asked))
    return graphs

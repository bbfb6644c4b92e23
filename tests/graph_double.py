"""A CPU test double of CUDA graph capture: it records ATen calls, and replays them on the same tensors."""

import contextlib

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tfm.engine.graph_pool import GraphPool

aten = torch.ops.aten
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
BYTES_PER_GRAPH = 2**20


class RecordedGraph(TorchDispatchMode):
    is_capturing = False

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if SYNCHRONIZING_TAGS & set(operator.tags) or operator is aten.lift_fresh.default:
            raise RuntimeError(f"a capture cannot run {operator.name()}")
        result = operator(*arguments, **keywords or {})
        if not operator.is_view and "empty" not in operator.name():
            self.calls.append((operator, arguments, keywords or {}, result))
        return result

    def replay(self):
        for operator, arguments, keywords, recorded in self.calls:
            result = operator(*arguments, **keywords)
            for target, source in zip(pytree.tree_leaves(recorded), pytree.tree_leaves(result), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
                    target.copy_(source)


class RecordingPool(GraphPool):
    def capture(self, function):
        RecordedGraph.is_capturing = True
        try:
            with RecordedGraph() as graph:
                result = function()
        finally:
            RecordedGraph.is_capturing = False
        self.captured_bytes = self.reserved_bytes + BYTES_PER_GRAPH
        return graph, result

    def order_after_last_replay(self):
        return contextlib.nullcontext()

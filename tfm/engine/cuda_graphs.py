"""Replays a repeated, launch-bound call from a CUDA graph.

A graph reads weights and KV caches at their addresses, so the next replay sees an in-place update. Reallocating a
weight invalidates the spec, which owns the runner and its graphs. Reallocating a KV cache changes the call's key.
"""

import functools
import os
import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tfm.engine import modes, settings
from tfm.engine.graph_pool import POOL_CLASSES, Graph, pools
from tfm.engine.lru_cache import LruCache
from tfm.engine.torch_backend import WORKSPACE_DIVISOR, TorchBackend
from tfm_kernels import recorder
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.specs import find_tensors, flatten_spec

CAPTURE_CALL_COUNT = 3  # calls before a capture, which costs about as much as three calls
MAX_GRAPH_COUNT = 64  # for one spec
MAX_TOKEN_ELEMENTS = 2**22  # tokens * width; bounds a graph's workspace. Larger calls hide launch overhead
MAX_BUCKET_STEP = 64  # rows
TRACE_NAME = "cuda_graph"
_TENSOR_FIELDS: tuple[Callable[[Tensor], Hashable], ...] = (
    Tensor.data_ptr,
    Tensor.stride,
    attrgetter("shape", "dtype"),
)

# Called as `function(backend, spec, *arguments)`. It must not synchronize, copy from the host or write an argument.
Function = Callable[..., Tensor]


def get_bucket(row_count: int) -> int:
    """Round `row_count` up to a power of two or, above `MAX_BUCKET_STEP`, to a multiple of that."""
    step = min(MAX_BUCKET_STEP, 1 << (row_count - 1).bit_length())
    return -(-row_count // step) * step


def _may_use_cuda(thread: threading.Thread) -> bool:
    """Return False for daemon threads outside code that imports torch, such as Jupyter's and tqdm's."""
    frame = sys._current_frames().get(thread.ident or 0)
    frames = traceback.walk_stack(frame) if frame else ()
    return not thread.daemon or any("torch" in frame.f_globals for frame, _ in frames)


def _is_only_cuda_thread() -> bool:
    """During a capture, another thread's device synchronization or random numbers would raise in that thread."""
    return not any(
        _may_use_cuda(thread) for thread in threading.enumerate() if thread is not threading.current_thread()
    )


def _get_constant_key(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return tuple([read(argument) for read in _TENSOR_FIELDS])
    if not isinstance(argument, tuple):
        return argument
    if (flat := flatten_spec(argument)).is_registered:
        return flat
    types = set(map(type, argument))
    if types == {Tensor}:  # a context has dozens, so loop in C
        return type(argument), *(tuple(map(read, argument)) for read in _TENSOR_FIELDS)
    return type(argument), *(argument if types == {str} else map(_get_constant_key, argument))


def _copy_padded(target: Tensor, source: Tensor) -> Tensor:
    if target.shape == source.shape:
        return target.copy_(source)
    target.zero_()[:, : source.shape[1]] = source
    return target


class _Call:
    """Tensor arguments are inputs, which are copied. Tensors inside tuples are read in place."""

    def __init__(self, function: Function, backend: Any, spec: Any, arguments: tuple[Any, ...], padding: int) -> None:
        self.function, self.backend, self.spec, self.arguments = function, backend, spec, arguments
        self.padding = padding  # rows to append to dimension 1 of the first input, and to drop from the output's
        self.inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
        self.layouts = [(x.shape, x.dtype) for x in self.inputs]
        if padding:
            (table_count, row_count, *other_dims), dtype = self.layouts[0]
            self.layouts[0] = torch.Size([table_count, row_count + padding, *other_dims]), dtype

    def get_key(self) -> Hashable:
        backend, matmul = self.backend, torch.backends.cuda.matmul
        reductions = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
        constants = [Tensor if isinstance(x, Tensor) else _get_constant_key(x) for x in self.arguments]
        options = backend.name, backend.dtype, backend.strict, backend.memory_limit, matmul.fp32_precision, reductions
        return self.function, options, backend.attention_precision, *self.layouts, *constants

    def allocate_inputs(self) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype, device=self.backend.device) for shape, dtype in self.layouts]

    def call_function(self, inputs: list[Tensor]) -> Tensor:
        remaining = iter(inputs)
        arguments = [next(remaining) if isinstance(x, Tensor) else x for x in self.arguments]
        return self.function(self.backend, self.spec, *arguments)

    def drop_padding(self, output: Tensor) -> Tensor:
        return output[:, : -self.padding] if self.padding else output

    def run_eagerly(self) -> Tensor:
        """Run on inputs with the graph's layouts, so that the result is bitwise equal to a replay's."""
        pairs = zip(self.inputs, self.layouts, strict=True)
        inputs = [
            x.contiguous() if x.shape == shape else _copy_padded(x.new_empty(shape), x) for x, (shape, _) in pairs
        ]
        return self.drop_padding(self.call_function(inputs)).contiguous()


@dataclass
class _Entry:
    call_count: int = 0
    graph: Graph | None = None
    has_failed: bool = False


class CUDAGraphRunner:
    """The graphs of one spec."""

    def __init__(self, device: torch.device) -> None:
        self.pool = pools.get(device) or pools.setdefault(device, POOL_CLASSES[device.type](device))
        self._entries = LruCache(MAX_GRAPH_COUNT)
        runners.add(self)

    def clear(self) -> None:
        self._entries.clear()

    @modes.without_gradients_or_autocast
    def run(self, function: Function, backend: TorchBackend, spec: Any, *arguments: Any, query_rows: int) -> Tensor:
        """Dimension 1 of the first argument and of the result ends with `query_rows` independent rows."""
        call = _Call(function, backend, spec, arguments, padding=query_rows and get_bucket(query_rows) - query_rows)
        result = self._replay_or_capture(call)
        return call.run_eagerly() if result is None else result

    @modes.without_gradients_or_autocast
    def run_if_captured(self, function: Function, backend: TorchBackend, spec: Any, *arguments: Any) -> Tensor | None:
        """Replay or capture a call that is profitable only as a graph. Until then, run nothing and return None."""
        return self._replay_or_capture(_Call(function, backend, spec, arguments, padding=0))

    def _replay_or_capture(self, call: _Call) -> Tensor | None:
        entries = self._entries.get_entry(call.get_key())
        if not entries:
            entries.append(_Entry())
        entry = entries[0]
        if entry.graph is not None:
            for step, count in entry.graph.steps.items():
                settings.count_step(step, count)
            return self._replay(entry.graph, call)
        entry.call_count += 1
        if entry.has_failed or entry.call_count < CAPTURE_CALL_COUNT:
            return None
        if (reason := self._check_support(call)) is not None:
            self.pool.fallbacks[reason] += 1
            return None
        expected = call.run_eagerly()  # it also compiles, self-tests and plans, none of which a capture can do
        outcome = self._capture(call, expected)
        if isinstance(outcome, Graph):
            entry.graph = outcome
        else:
            entry.has_failed = True
            self.pool.fallbacks[outcome] += 1
        return expected

    def _check_support(self, call: _Call) -> FallbackReason | None:
        max_bytes = call.backend.memory_limit // WORKSPACE_DIVISOR
        is_on_device = all(tensor.device == self.pool.device for tensor in find_tensors(call.arguments))
        return (
            check_condition(is_on_device, Cause.GRAPH_HOST_TENSOR)
            or check_condition(self.pool.reserved_bytes < max_bytes, Cause.GRAPH_MEMORY, max_bytes)
            or check_condition(_is_only_cuda_thread(), Cause.GRAPH_THREADS)
        )

    def _capture(self, call: _Call, expected: Tensor) -> Graph | FallbackReason:
        def run() -> tuple[list[Tensor], Tensor]:
            inputs = call.allocate_inputs()  # in the pool, where no other stream can be given their memory
            return inputs, call.call_function(inputs)

        try:
            with self.pool.lock, settings.trace() as steps:
                cuda_graph, (inputs, output) = modes.create_writable(functools.partial(self.pool.capture, run))
        except RuntimeError as error:  # nothing has run, so nothing is written
            return FallbackReason(Cause.GRAPH_CAPTURE_FAILED, (str(error).partition(".")[0],))
        graph = Graph(cuda_graph, inputs, output, steps + Counter([TRACE_NAME]))
        if not torch.allclose(self._replay(graph, call), expected, rtol=0, atol=0, equal_nan=True):
            return FallbackReason(Cause.GRAPH_MISMATCH)
        self.pool.graphs.add(graph)
        return graph

    def _replay(self, graph: Graph, call: _Call) -> Tensor:
        with self.pool.lock, self.pool.order_after_last_replay():
            for target, source in zip(graph.inputs, call.inputs, strict=True):
                _copy_padded(target, source)
            graph.cuda_graph.replay()
            return call.drop_padding(graph.output).clone(memory_format=torch.contiguous_format)


runners: weakref.WeakSet[CUDAGraphRunner] = weakref.WeakSet()


def find_runner(backend: TorchBackend, spec: Any, token_elements: int) -> CUDAGraphRunner | None:
    """Return the runner of `spec`, or None if this call, on `token_elements` elements, cannot be captured."""
    if backend.device.type not in POOL_CLASSES or not 0 < token_elements <= MAX_TOKEN_ELEMENTS:
        return None
    is_observed = settings.current.progress is not None or recorder.state.offline_launches is not None
    if is_observed or os.environ.get("TFM_CUDA_GRAPHS") == "0" or modes.is_capturing(backend.device):
        return None
    flat = flatten_spec(spec)
    if flat.is_registered and CUDAGraphRunner not in flat.buffers:
        flat.buffers[CUDAGraphRunner] = CUDAGraphRunner(backend.device)
    return flat.buffers.get(CUDAGraphRunner)

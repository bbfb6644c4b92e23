"""Execution plans: a step's dispatch decisions, made from layouts and settings before any tensor is written.

A plan holds no tensor. Weights are slots that each run binds, so all layers of one shape share a plan.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from tfm.engine.lru_cache import LruCache
from tfm.engine.settings import count_step
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.kernel import Context, Kernel
from tfm_kernels.layers import DenseKV, EightBitKV, Linear, Norm, QuantizedKV, Rope
from tfm_kernels.recorder import Recording, override_state
from tfm_kernels.specs import ALIGNMENT, find_tensors, flatten_spec

MAX_PLAN_COUNT = 2048  # each new table shape adds about ten
FELL_BACK = "fell back"  # trace key of steps whose kernel failed or could not be self-tested
SECOND_DERIVATIVE = "second derivative"  # trace key of backward passes that run on PyTorch, for `create_graph`

_TENSOR_TYPES = (Tensor, nn.Parameter)
_FLAT_TYPES = (
    DenseKV,
    QuantizedKV,
    EightBitKV,
    Linear,
    Norm,
    Rope,
)  # reading their fields is faster than `flatten_spec`


class StepCall:
    """One call of a step. Calls with equal keys can share a plan."""

    def __init__(self, settings_key: Hashable, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.specs = []
        tensors: list[Tensor] = []
        fields: list[Any] = []
        for argument in arguments.values():
            for value in argument if type(argument) in _FLAT_TYPES else (argument,):
                if type(value) in _TENSOR_TYPES or isinstance(value, Tensor):
                    tensors.append(value)
                    fields.append((value.shape, value.stride(), value.dtype, value.get_device()))
                elif isinstance(value, tuple):
                    self.specs.append(flat := flatten_spec(value))
                    fields.append(flat.layout)
                else:
                    fields.append(value)
        addresses = [tensor.data_ptr() for tensor in tensors]
        # -1 marks a tensor without storage, which the launcher rejects.
        alignments = tuple([address % ALIGNMENT if address else -1 for address in addresses])
        self.key = settings_key, tuple(fields), alignments, tuple(map(addresses.index, addresses))
        for flat in self.specs:
            tensors += flat.tensors
            addresses += flat.addresses
        self.tensors, self.addresses = tensors, addresses

    def has_unkeyed_alias(self) -> bool:
        """Return whether a spec shares an address with another argument. The key does not record that."""
        input_count = len(self.addresses) - sum(len(flat.addresses) for flat in self.specs)
        groups = [set(self.addresses[:input_count]), *(set(flat.addresses) for flat in self.specs)]
        return sum(map(len, groups)) > len(set(self.addresses))


class ExecutionPlan:
    """Runs a step by calling `function(backend, **arguments)`."""

    def __init__(
        self, function: Callable[..., Any], trace_name: str | None = None, fallback: FallbackReason | None = None
    ) -> None:
        self.function = function
        self.trace_name = trace_name
        self.fallback = fallback  # why no kernel runs

    def run(self, backend: Any, call: StepCall) -> Any:
        if self.trace_name is not None:
            count_step(self.trace_name)
        return self.function(backend, **call.arguments)


class LaunchPlan(ExecutionPlan):
    """Runs a kernel's recorded launches. Its slots are the call's tensors, then conversions, then results."""

    def __init__(self, kernel: Kernel, trace_name: str, call: StepCall, recording: Recording, result: Any) -> None:
        """Raise `LookupError` if a launch uses a tensor that has no slot, such as a copy made by PyTorch."""
        self.trace_name, self.fallback, self.combine = trace_name, None, kernel.combine
        results, input_slots = find_tensors(result), {id(tensor): slot for slot, tensor in enumerate(call.tensors)}
        self.conversions = [(input_slots[id(source)], copy.dtype) for source, copy in recording.conversions]
        self.results = [(tensor.shape, tensor.dtype) for tensor in results]
        self.result_class: Any = type(result) if isinstance(result, tuple) else None
        tensors = [*call.tensors, *(copy for _, copy in recording.conversions), *results]
        slots = {tensor.data_ptr(): slot for slot, tensor in enumerate(tensors)}
        self.executor = kernel.executor_class(recording, slots, len(tensors))

    def run(self, backend: Context, call: StepCall) -> Any:
        count_step(self.trace_name)  # type: ignore[arg-type]
        tensors, addresses = call.tensors, call.addresses
        if not (self.conversions or self.results):
            return self.executor.run(tensors, addresses)
        results = [backend.empty(*shape, dtype=dtype) for shape, dtype in self.results]
        created = [tensors[slot].to(dtype).contiguous() for slot, dtype in self.conversions] + results
        self.executor.run(tensors + created, addresses + [tensor.data_ptr() for tensor in created])
        return self.combine(self.result_class(*results) if self.result_class else results[0]) if results else None


def launch_eagerly(kernel: Kernel, context: Context, /, **arguments: Any) -> Any:
    return kernel.combine(kernel.launch(context, **arguments))


def record_plan(kernel: Kernel, context: Context, trace_name: str, call: StepCall) -> ExecutionPlan:
    """Compile and pack the kernel's launches, without running them."""
    recording = Recording([], [], [])
    with override_state(recording=recording):
        result = kernel.launch(context, **call.arguments)
    try:
        return LaunchPlan(kernel, trace_name, call, recording, result)
    except LookupError:
        return ExecutionPlan(functools.partial(launch_eagerly, kernel), trace_name)


class PlanCache(LruCache):
    """Keyed by `StepCall.key`. Plans hold no tensors, so all models on a device share one cache."""

    def __init__(self) -> None:
        super().__init__(MAX_PLAN_COUNT)

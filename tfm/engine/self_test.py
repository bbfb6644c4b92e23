"""Tests one specialization of a kernel on this machine, with the tolerance of `tfm.tolerance`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm.engine.memory import DEFAULT_LIMIT
from tfm.engine.sample_inputs import InputGenerator
from tfm.engine.torch_backend import TorchBackend
from tfm.tolerance import Parity, compute_relative_error, parity
from tfm_kernels.kernel import Kernel
from tfm_kernels.specs import find_tensors

Implementation = Callable[..., Any]  # of a step; it takes the step's arguments

# The largest error of a correct kernel can exceed the tolerance by chance, but not on every sample.
SEEDS = (0, 1)


class SelfTestResult(NamedTuple):
    passed: bool
    reason: str

    def __bool__(self) -> bool:
        return self.passed


def _compute_outputs(
    implementation: Implementation, sample: dict[str, Any], dtype: torch.dtype | None = None
) -> list[Tensor]:
    """Return the tensors that the step returns or writes. If `dtype` is set, cast its inputs to it first."""
    arguments = dict(sample)
    if dtype is not None:
        arguments |= {
            name: x.to(dtype) for name, x in sample.items() if isinstance(x, Tensor) and x.is_floating_point()
        }
        if "kv" in sample:
            arguments["kv"] = sample["kv"].to_dense(dtype)
        if "dtype" in sample:
            arguments["dtype"] = dtype
    if "lse" in arguments:  # a backward step may rely on its saved tensors being the forward step's results
        q = arguments["q"]
        forward = TorchBackend(q.device, q.dtype, DEFAULT_LIMIT).attend_partial
        output, lse = forward(q, arguments["kv"], arguments["scale"], arguments["key_counts"])
        arguments["attention_output"].copy_(output)
        arguments["lse"].copy_(lse)
    if "out" in arguments:
        arguments["out"].fill_(torch.nan)
    result = implementation(**arguments)
    if list(arguments) == ["kv"]:  # the same keys in another format, which may center them
        key, value = result.to_dense(torch.float64)
        result = key - key.mean(-3, keepdim=True), value
    returned = [tensor for tensor in find_tensors(result) if tensor.numel()]
    return [*returned, arguments["out"].clone()] if "out" in arguments else returned


def _compute_worst_parity(
    backend: TorchBackend, step: str, kernel: Kernel, implementation: Implementation, sample: dict[str, Any]
) -> Parity:
    def get_reference(dtype: torch.dtype) -> Implementation:
        return getattr(TorchBackend(backend.device, dtype, backend.memory_limit), step)

    exact = _compute_outputs(get_reference(torch.float64), sample, torch.float64)
    if kernel.max_relative_error is not None:
        error = max(map(compute_relative_error, _compute_outputs(implementation, sample), exact))
        return Parity(error, 0.0, kernel.max_relative_error)
    pytorch = _compute_outputs(get_reference(backend.dtype), sample)
    results = zip(_compute_outputs(implementation, sample), pytorch, exact, strict=True)
    parities = [
        parity(actual.to(backend.dtype), baseline.to(backend.dtype), fp64) for actual, baseline, fp64 in results
    ]
    return min(parities, key=lambda result: result.passed)


def validate_kernel(
    backend: TorchBackend,
    step: str,
    kernel: Kernel,
    arguments: dict[str, Any],  # of a real call
    implementations: list[Implementation],  # one for each launch path of this specialization
) -> SelfTestResult:
    for implementation in implementations:
        for seed in SEEDS:
            result = _compute_worst_parity(
                backend,
                step,
                kernel,
                implementation,
                InputGenerator(backend.device, seed).create_arguments(arguments, kernel),
            )
            if result.passed:
                break
        else:
            reason = f"its self-test error {result.error:.2g} exceeds the tolerance {result.allowed:.2g}"
            return SelfTestResult(False, reason)
    return SelfTestResult(True, "it passed its self-test")

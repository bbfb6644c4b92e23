"""Counts launches and bytes moved per cell in the column and row stages, from recorded calls.

Everything runs on meta tensors. Each launch counts every element of its tensors once, which is a lower bound.
PyTorch's attention counts as one fused launch.
"""

import math
from contextlib import nullcontext
from typing import Annotated, Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tfm
from bench import training
from bench.launches import CPU, META, LibraryCase, simulate_cuda_autocast
from tfm import engine
from tfm.benchmark import libraries, records
from tfm.benchmark.checking import get_dtype_name
from tfm.benchmark.networks import Size
from tfm.cli.common import Json, print_output
from tfm.engine import modes
from tfm.runtime.encoder import encode_rows
from tfm_kernels.gpu.launch import Launch, record_launches
from tfm_kernels.gpu.offline import TARGETS

SIZES = [Size(10_000, 2000, 100), Size(20_000, 5000, 500), Size(100_000, 20_000, 10)]
LIBRARIES, LIBRARY_SIZE = (*libraries.LIBRARY_MODELS, "kumo-small"), Size(8000, 2000, 50)
_MAX_COMPUTED = 2**20  # elements
FP32_LIBRARIES = (*libraries.SDM_MODELS, "kumo-small")  # the others default to autocast on a GPU
_ZERO_COST_OPS = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense")
_GEMM_OPS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def _count_bytes(arguments: Any) -> int:
    tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    return sum(
        x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
    )


def _allocate_large_result(operation: Any, args: Any, kwargs: Any) -> Any:
    """Return zeros as outputs if they are large. Libraries read only small tensors, and counts need no values."""
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if operation.is_view or not any(x.is_cpu and x.is_floating_point() and x.numel() > _MAX_COMPUTED for x in inputs):
        return None
    if operation._schema.is_mutable:
        return kwargs.get("out", args[0])
    meta_args, meta_kwargs = pytree.tree_map_only(Tensor, lambda x: _allocate_like(x, META), (args, kwargs))
    result = operation(*meta_args, **meta_kwargs | ({"device": META} if "device" in kwargs else {}))
    first = pytree.tree_leaves(result)[0]
    if not (isinstance(first, Tensor) and first.numel() > _MAX_COMPUTED):
        return None
    return pytree.tree_map_only(Tensor, lambda x: _allocate_like(x, CPU), result)


def _allocate_like(x: Tensor, device: torch.device) -> Tensor:
    """On the CPU it holds NumPy's zeros, which cost nothing until they are read."""
    meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META)
    if device == META:
        return meta
    memory = torch.from_numpy(np.zeros(meta.untyped_storage().nbytes(), np.uint8))
    return torch.empty(0, dtype=x.dtype).set_(memory.untyped_storage(), 0, x.shape, x.stride())


class _Counter(TorchDispatchMode):
    launches = byte_count = 0

    def add(self, kernels: list[Launch]) -> None:
        self.launches += len(kernels)
        self.byte_count += sum(_count_bytes(launch.arguments) for launch in kernels)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (result := _allocate_large_result(operation, args, kwargs or {})) is not None:
            pass
        elif operation in _GEMM_OPS:  # most processors multiply fp16 very slowly
            result = operation(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)
        else:
            result = operation(*args, **kwargs or {})
        if not operation.is_view and not operation.__name__.startswith(_ZERO_COST_OPS):
            self.launches += 1
            self.byte_count += _count_bytes((args[1:] if operation is torch.ops.aten.copy_.default else args, result))
        return result


class _FusedAttention(TorchFunctionMode):
    """On meta tensors PyTorch would use the math backend, which materializes the scores, unlike any GPU run."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args[:3])[0]
        return function(*args, **kwargs or {})


@torch.no_grad()
def count_traffic(size: Size) -> list[records.Row]:
    with META:
        model = tfm.models.NanoTabICL().half()
        x, y = torch.empty(1, size.rows, size.columns).half(), torch.empty(1, size.context_rows).long()
    with _FusedAttention(), _Counter() as reference:
        model.row_transformer(model.column_transformer(model.cell_emb(x[..., None]), y))
    backend = engine.create_backend(engine.Route("triton", strict=True), META, torch.float16)
    with record_launches(TARGETS["sm_90"]) as launches, _Counter() as ours:
        encode_rows(backend, model.describe().encoder, x, y[None])
    ours.add(launches)
    return [
        {
            "table": str(size),
            "run": name,
            "launches": counter.launches,
            "bytes_per_cell": counter.byte_count // x.numel(),
        }
        for name, counter in (("reference", reference), ("tfm", ours))
    ]


def _simulate_rms_norm(module: Any, x: Tensor, rope: Any = None) -> Tensor:
    """Simulate sdm's GPU kernel, which fuses RoPE, norm and cast."""
    return x.to(torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype, copy=True)


def get_default_dtype(library: str) -> torch.dtype:
    return torch.float32 if library in FP32_LIBRARIES else torch.float16


def record_library_launches(case: LibraryCase, network: nn.Module) -> tuple[list[Launch], _Counter]:
    """Accelerate `network`. Return its launches at the library's default precision, and a count of PyTorch's."""
    tfm.accelerate(network)
    with (
        simulate_cuda_autocast(get_default_dtype(case.library)),
        tfm.memory_limit(2**33),
        tfm.backend("triton"),
        record_launches(TARGETS["sm_90"]) as launches,
        mock.patch.object(modes, "is_traced", lambda: False),  # tfm would mistake the counter for a tracer
        _Counter() as counter,
    ):
        case.call(network)
    return launches, counter


def _compare_counters(baseline: _Counter, ours: _Counter) -> records.Row:
    row: records.Row = {"launches_without": baseline.launches, "launches_with": ours.launches}
    return row | {"without_bytes": baseline.byte_count, "with_bytes": ours.byte_count}


def count_library_traffic(library: str, size: Size = LIBRARY_SIZE, is_shallow: bool = False) -> records.Row:
    """Count the traffic of a library's whole network at its default precision, without and with tfm.

    Only the tfm run includes the casts around CUDA's fp32 norms, so the comparison favors the library.
    """
    case, network = LibraryCase(library, size), libraries.create_network(library, is_shallow)
    dtype = get_default_dtype(library)
    norm_patch = mock.patch("sdm.nn.RMSNorm.forward", _simulate_rms_norm)
    with (
        torch.no_grad(),
        torch.autocast("cpu", torch.float16, dtype != torch.float32),
        norm_patch,
        _Counter() as baseline,
    ):
        case.call(network)
    launches, ours = record_library_launches(case, network)
    ours.add(launches)
    return {"library": library, "dtype": get_dtype_name(dtype)} | _compare_counters(baseline, ours)


def _count_training_step(backend: str, batch: training.Batch) -> _Counter:
    with META:
        model = tfm.models.NanoTabICL().bfloat16()
        x, y = torch.empty(batch).bfloat16(), torch.empty(batch.tables, batch.context_rows)
    with (
        mock.patch.object(modes, "is_traced", lambda: False),
        tfm.backend(backend),
        record_launches(TARGETS["sm_90"]) as launches,
        _FusedAttention() if backend == "reference" else nullcontext(),
        _Counter() as counter,
    ):
        model(x, y).sum().backward()
    counter.add(launches)
    return counter


def count_training_traffic(batch: training.Batch) -> records.Row:
    baseline, ours = (_count_training_step(backend, batch) for backend in ("reference", "triton"))
    return {"tables": str(batch)} | _compare_counters(baseline, ours)


def main(
    per_library: Annotated[bool, typer.Option("--hosts", help="Instead, each library's whole network.")] = False,
    is_training: Annotated[bool, typer.Option("--training", help="Instead, a training step.")] = False,
    json: Json = None,
) -> None:
    if is_training:
        rows = list(map(count_training_traffic, training.BATCHES))
        subject = "NanoTabICL's forward and backward pass in bf16"
    elif per_library:
        rows = list(map(count_library_traffic, LIBRARIES))
        subject = f"{LIBRARY_SIZE} at each library's default precision, with a memory limit of 8 GiB"
    else:
        rows, subject = [row for size in SIZES for row in count_traffic(size)], "fp16, a memory limit of 2 GiB"
    print_output(records.format_table(rows))
    if json is not None:
        records.save(json, torch.device("cpu"), f"{subject}; counted from the launches, not timed", rows)


if __name__ == "__main__":
    typer.run(main)

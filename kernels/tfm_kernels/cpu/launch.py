"""Packs a kernel's jobs into a launch."""

import array
import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import recorder
from tfm_kernels.batches import split_batch_dims_by_name
from tfm_kernels.cpu import sizes
from tfm_kernels.cpu.arguments import Packer, Pointer, get_cpu_address, pad_to_lanes
from tfm_kernels.cpu.executor import Launch, NativeExecutor, run_launches
from tfm_kernels.cpu.lanes import Panel
from tfm_kernels.cpu.sizes import get_layer_tokens, is_weight_bound
from tfm_kernels.kernel import KERNEL, PYTORCH, Config, Context, Kernel

FLOPS_PER_CALL = 10**10  # per thread; Python then checks for Ctrl-C about ten times a second
FLOPS_PER_CLAIM = 10**6  # limits contention on the job counter
MAX_SERIAL_FLOPS = 10**6
FLOPS_PER_BYTE = 8  # a core's ratio of compute to memory bandwidth
MIN_TIMED_ELEMENTS = 2**17  # below this, PyTorch's per-operation overhead outweighs a faster GEMM


class CpuKernel(Kernel):
    executor_class = NativeExecutor
    takes_any_width = True
    is_fused = True  # if False, PyTorch's GEMM may be faster on any CPU

    def get_configs(self, context: Context, **arguments: Any) -> list[Config]:
        pytorch_may_be_faster = not self.is_fused or (context.dtype == torch.bfloat16 and sizes.has_amx())
        is_large = any(x.numel() >= MIN_TIMED_ELEMENTS for x in arguments.values() if isinstance(x, Tensor))
        return [KERNEL, PYTORCH] if pytorch_may_be_faster and is_large else []


@functools.cache
def _get_format(annotation: Any) -> str:
    """Return the `struct` format of a field, with 8 bytes per word."""
    if hasattr(annotation, "_fields"):
        return "".join(map(_get_format, annotation.__annotations__.values()))
    return {Panel: "qq", float: "f4x"}.get(annotation, "q")


@functools.cache
def _get_fields(layout: Any) -> list[tuple[Any, list[int]]]:
    """Return each field's nested layout (or None), and the zero words that encode `ABSENT`."""
    return [
        (annotation if hasattr(annotation, "_fields") else None, [0] * len(_get_format(annotation).replace("4x", "")))
        for annotation in layout.__annotations__.values()
    ]


def _flatten(layout: Any, values: tuple[Any, ...], words: list[Any]) -> list[Any]:
    for (inner_layout, zeros), value in zip(_get_fields(layout), values, strict=True):
        if value is None:
            words += zeros
        elif inner_layout is not None:
            _flatten(inner_layout, value, words)
        elif type(value) is tuple:
            words += value
        else:
            words.append(value)
    return words


def get_job_tokens(tokens: int, max_tokens: int, batch_size: int = 1) -> int:
    """Return the tokens per job, a multiple of `LANES`, for `batch_size` groups of `tokens` each."""
    threads = torch.get_num_threads()
    chunk_count = math.ceil(tokens / max_tokens)
    if chunk_count * batch_size < 8 * threads:  # with few jobs, round up to a multiple of the thread count
        jobs = math.ceil(chunk_count * batch_size / threads) * threads
        chunk_count = math.ceil(jobs / batch_size)
    return pad_to_lanes(math.ceil(tokens / chunk_count))


def get_layer_job_tokens(tokens: int, width: int) -> int:
    """Return the tokens per job for a kernel with linear layers of `width`."""
    return tokens if is_weight_bound(tokens, width) else get_job_tokens(tokens, get_layer_tokens(tokens, width))


class Jobs(NamedTuple):
    """The calls `kernel(arguments, job)` for `job` in `range(job_count)`."""

    kernel: Any
    arguments: Any
    job_count: int
    flops: int  # estimated total


def pack_launch(jobs: Jobs, packer: Packer) -> Launch:
    layout: Any = type(jobs.arguments)
    words = _flatten(layout, jobs.arguments, [])
    values = [word.address if type(word) is Pointer else word for word in words]
    threads = min(torch.get_num_threads(), jobs.job_count) if jobs.flops > MAX_SERIAL_FLOPS else 1
    job_flops = jobs.flops // jobs.job_count + 1
    return Launch(
        words=array.array("q", struct.pack(_get_format(layout), *values)),
        pointers=[(index, word.tensor) for index, word in enumerate(words) if type(word) is Pointer],
        constants=packer.constants,
        kernel_address=jobs.kernel.address,
        job_count=jobs.job_count,
        threads=threads,
        scratch_bytes=packer.scratch_bytes,
        jobs_per_claim=min(FLOPS_PER_CLAIM // job_flops + 1, -(-jobs.job_count // threads)),
        jobs_per_call=threads * (FLOPS_PER_CALL // job_flops + 1),
    )


def launch(
    plan_jobs: Callable[[Packer], Jobs],  # called for each slice with two batch dimensions
    tensors: Mapping[str, Tensor | None],
    batch_dims: int,
    dtype: torch.dtype,
) -> None:
    for tensor in tensors.values():  # validate first: creating a view fails with a less clear error
        if tensor is not None:
            get_cpu_address(tensor)
    packers = [Packer(dtype, tensors, views) for views in split_batch_dims_by_name(tensors, batch_dims)]
    launches = [pack_launch(plan_jobs(packer), packer) for packer in packers]
    if recorder.state.recording is None:
        run_launches(launches)
    else:
        recorder.state.recording.launches.extend(launches)

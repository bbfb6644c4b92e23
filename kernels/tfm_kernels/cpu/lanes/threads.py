"""Parallel loops on PyTorch's thread pool, from compiled code.

A second pool would compete with PyTorch's threads, which spin-wait after each operation.
"""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir
from numba.core import cgutils

from tfm_kernels.cpu.lanes.language import INT8, INT32, INT64, WORD_PAIR, call, emit_word_pair, primitive, to_pointer

_ADDRESS = INT8.as_pointer()

_torch = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/*torch_cpu.[sd][oyl]*"))))  # .so, .dylib or .dll
# Part of PyTorch's stable C ABI. It splits a range among the threads; a nested call runs serially.
binding.add_symbol("torch_parallel_for", ctypes.cast(_torch.torch_parallel_for, ctypes.c_void_p).value)

if hasattr(os, "register_at_fork") and hasattr(_torch, "omp_pause_resource_all"):  # a build may have no OpenMP
    # A forked child would wait for GNU OpenMP's missing threads. Release them first; they restart on demand.
    _SOFT_PAUSE = 1
    os.register_at_fork(before=functools.partial(_torch.omp_pause_resource_all, _SOFT_PAUSE))


def parallelize(target: Any) -> Any:
    """Wrap the routine `target(start, end, ...)` so that the range is split among the threads."""

    @functools.wraps(target)
    def emit(builder: Any, start: Any, end: Any, *captured: Any) -> None:
        closure = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, captured))
        function_type = ir.FunctionType(ir.VoidType(), [INT64, INT64, closure.type])
        callback = ir.Function(builder.module, function_type, builder.module.get_unique_name("callback"))
        callback.linkage = "internal"
        body = ir.IRBuilder(callback.append_basic_block())
        chunk_start, chunk_end, context = callback.args
        call(body, target.symbol, _ADDRESS, chunk_start, chunk_end, *cgutils.unpack_tuple(body, body.load(context)))
        body.ret_void()
        addresses = builder.bitcast(callback, _ADDRESS), builder.bitcast(closure, _ADDRESS)
        call(builder, "torch_parallel_for", INT32, start, end, INT64(1), *addresses)

    return primitive(emit)


@primitive
def fetch_add(builder: Any, counter: int, count: int) -> int:
    """Atomically add `count` to the int64 at `counter`, and return its previous value."""
    return builder.atomic_rmw("add", to_pointer(builder, counter, INT64), count, "monotonic")


@primitive
def run_job(builder: Any, kernel: int, arguments: int, scratch: int, job: int) -> None:
    """Call the routine at the address `kernel` with its packed `arguments` and the index `job`."""
    function_type = ir.FunctionType(_ADDRESS, [WORD_PAIR, INT64])
    builder.call(to_pointer(builder, kernel, function_type), [emit_word_pair(builder, arguments, scratch), job])

"""Estimates a network's time from its FLOPs, and from the rate at which this machine runs a sample of each block."""

import functools
import math
from collections.abc import Hashable

import torch

from tfm.engine import Backend, settings
from tfm.engine.timing import time_call
from tfm.runtime import library_calls
from tfm.runtime.flop_model import BlockCall, FlopModel
from tfm.runtime.shapes import Shape
from tfm_kernels.layers import DenseKV
from tfm_kernels.specs import flatten_spec

# By device type. A sample is large enough to reach a large call's rate, and takes about 0.1 s on two CPU cores.
MAX_SAMPLE_LENGTH = {"cpu": 2048, "cuda": 16_384}
SAMPLE_FLOPS = {"cpu": 2**33, "cuda": 2**38}
REPEAT_COUNT = 2  # after one call that compiles and self-tests


def _shrink(call: BlockCall, device_type: str) -> BlockCall:
    lengths = call.queries, call.keys, call.cached_keys
    scale = min(1, MAX_SAMPLE_LENGTH[device_type] / max(lengths))
    # Inducing points and CLS tokens keep their count, which selects the kernel.
    queries, keys, cached_keys = (max(min(length, 128), round(length * scale)) for length in lengths)
    one = BlockCall(call.block, 1, queries, keys, cached_keys)
    return one._replace(sequences=min(call.sequences, math.ceil(SAMPLE_FLOPS[device_type] / one.flops)))


def _measure_flop_rate(backend: Backend, call: BlockCall) -> float:
    block, generator = call.block, torch.Generator(backend.device).manual_seed(0)
    create = functools.partial(torch.randn, dtype=backend.dtype, device=backend.device, generator=generator)
    source = create(call.sequences, max(call.keys, call.queries), block.width)
    if call.cached_keys:
        kv = DenseKV(*create(2, call.sequences, call.cached_keys, block.key_heads, block.head_dim))
        run = functools.partial(library_calls.run_cross_block, backend, block, source, kv)
    elif call.queries == call.keys or block.rope is not None:
        run = functools.partial(library_calls.run_row_block, backend, block, source, call.queries)
    else:
        is_inducing = call.queries < call.keys and call.sequences > 1
        x = source[0, : call.queries] if is_inducing else source[:, : call.queries]
        run = functools.partial(library_calls.run_block, backend, block, x, source[:, : call.keys])
    run()
    return call.flops / min(time_call(run, backend.device)[0] for _ in range(REPEAT_COUNT))


def estimate_seconds(backend: Backend, flop_model: FlopModel, shape: Shape, rates: dict[Hashable, float]) -> float:
    """`rates` holds the measurements so far, which calls of one job share."""
    seconds = 0.0
    for call in flop_model.list_block_calls(shape):
        if call.flops == 0:
            continue
        sample = _shrink(call._replace(queries=max(call.queries, 1)), backend.device.type)
        key = flatten_spec(call.block).layout, backend.dtype, *sample[1:]
        if key not in rates:
            with settings.override("progress", None):
                rates[key] = _measure_flop_rate(backend, sample)
        seconds += call.flops / rates[key]
    return seconds

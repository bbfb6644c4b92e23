"""Counts the FLOPs of a backend's completed steps. Attached only under `tfm.progress`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tfm.engine import settings
from tfm.engine.tiling import count_tokens
from tfm_kernels.layers import Block, KVCache


def _count_attention_flops(q: Tensor, kv: KVCache, *_: Any, **__: Any) -> int:
    return 4 * q.numel() * kv.length


def _count_cross_block_flops(block: Block, x: Tensor, kv: KVCache, *_: Any, **__: Any) -> int:
    return block.count_query_flops(count_tokens(x), kv.length)


def _count_self_block_flops(block: Block, x: Tensor, out: Tensor) -> int:
    return block.count_key_flops(count_tokens(x)) + block.count_query_flops(count_tokens(out), x.shape[-2])


_FLOP_COUNTERS: dict[str, Callable[..., int]] = {
    "attend": _count_attention_flops,
    "attend_partial": _count_attention_flops,
    "attend_rows": _count_attention_flops,
    "project_keys": lambda block, source: block.count_key_flops(count_tokens(source)),
    "post_attention_tile": lambda block, x, attention_output, out: count_tokens(out) * block.post_attention_flops,
    "cross_block": _count_cross_block_flops,
    "self_block": _count_self_block_flops,
    "attend_inducing": lambda block, q, cells: (
        block.count_key_flops(count_tokens(cells)) + 4 * count_tokens(cells) * q.numel()
    ),
}


def _run_and_count(step: Callable[..., Any], count_flops: Callable[..., int], *arguments: Any, **keywords: Any) -> Any:
    meter = settings.current.progress
    if meter is None:  # during a self-test or autotuning
        return step(*arguments, **keywords)
    start_flops = meter.flops
    result = step(*arguments, **keywords)
    meter.set_flops(start_flops + count_flops(*arguments, **keywords))  # overwrites the counts of nested steps
    return result


def attach_meter(backend: object) -> None:
    for name, count_flops in _FLOP_COUNTERS.items():
        setattr(backend, name, functools.partial(_run_and_count, getattr(backend, name), count_flops))

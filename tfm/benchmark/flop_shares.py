"""Measures which share of a call's matrix products runs on the kernels, from two profiles of PyTorch's operations."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tfm.benchmark.measure import Call, create_profiler
from tfm.engine.diagnostics import LABEL_PREFIX

UNLABELED = "no kernel covers them, or PyTorch is as fast"

# By operation, the index of its first matrix.
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "_addmm_activation": 1, "baddbmm": 1, "baddbmm_": 1}
_ATTENTIONS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


def _count_flops(event: Any) -> int:
    name, shapes = event.name.removeprefix("aten::"), event.input_shapes
    if name in _MATMULS:
        first, second = shapes[_MATMULS[name] :][:2]
        return 2 * math.prod(first) * math.prod(second[-1:])
    if name.removeprefix("_scaled_dot_product_") in _ATTENTIONS:
        return 4 * math.prod(shapes[0]) * shapes[1][-2]
    return 0


def _attribute_flops(event: Any, reason: str) -> Iterator[tuple[str, int]]:
    if flops := _count_flops(event):  # its children would count the same products again
        yield reason, flops
        return
    if event.name.startswith(LABEL_PREFIX):
        reason = event.name.removeprefix(LABEL_PREFIX)
    for child in event.cpu_children:
        yield from _attribute_flops(child, reason)


def _count_pytorch_flops(call: Call) -> Counter[str]:
    """Return the FLOPs by their innermost fallback reason."""
    with create_profiler(record_shapes=True) as profile:
        call()
    counts: Counter[str] = Counter()
    for root in (event for event in profile.function_events if event.cpu_parent is None):
        for reason, flops in _attribute_flops(root, UNLABELED):
            counts[reason] += flops
    return counts


def measure_shares(original: Call, accelerated: Call) -> tuple[float, dict[str, float]]:
    """Return the fused share of the FLOPs of `original`, and by reason the shares that remain PyTorch's."""
    remaining = _count_pytorch_flops(accelerated)
    total = max(_count_pytorch_flops(original).total(), remaining.total())
    shares = {reason: flops / total for reason, flops in remaining.most_common()}
    return (total - remaining.total()) / max(total, 1), shares

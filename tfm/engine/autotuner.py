"""Benchmarks a step's configs on this machine, and selects the fastest."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from tfm.engine.self_test import Implementation
from tfm.engine.timing import time_call

FIRST_USE_MARGIN = 1.1  # the speedup that another config needs to replace the default
ROUND_COUNT = 3
# cuDNN builds a plan for each new shape. That cost is amortized over one call per ICL layer.
CALLS_PER_SHAPE = {"cuda": 12, "cpu": 1}


def choose_fastest[Config](seconds: Mapping[Config, float], default: Config, margin: float) -> Config:
    return min(seconds, key=lambda config: seconds[config] / (margin if config == default else 1))


def _shorten_queries(sample: dict[str, Any], removed_count: int) -> dict[str, Any]:
    if "kv" not in sample or "q" not in sample:
        return sample
    return sample | {"q": sample["q"][..., removed_count:, :, :]}


def time_configs[Config](
    implementations: Mapping[Config, Implementation], sample: dict[str, Any], device: torch.device
) -> dict[Config, float]:
    """Return the minimum seconds per call of each config, which must be compiled already.

    The configs are interleaved, so that system noise affects all equally. Each round uses a new query length.
    """
    seconds = dict.fromkeys(implementations, math.inf)
    for round_index in range(ROUND_COUNT):
        arguments = _shorten_queries(sample, round_index + 1)
        for config, implementation in implementations.items():
            mean_seconds, _ = time_call(
                functools.partial(implementation, **arguments), device, CALLS_PER_SHAPE[device.type]
            )
            seconds[config] = min(seconds[config], mean_seconds)
    return seconds

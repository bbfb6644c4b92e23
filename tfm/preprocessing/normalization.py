"""TabICL's normalization of columns: standardize and clip; optionally Yeo-Johnson and standardize; compress outliers.

Tables are `[rows, columns]` of finite values on the CPU. A few columns at a time go to the device, in float64.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tfm.engine.memory import get_memory_limit
from tfm.engine.tiling import split_range
from tfm.preprocessing.yeo_johnson import apply_yeo_johnson, fit_exponents
from tfm_kernels.specs import map_spec

CPU_CHUNK_ELEMENTS = 2**17  # the temporaries then stay in the cache
TEMPORARY_COUNT = 12  # of a chunk's size, at the peak of the exponent search
MIN_DEVIATION = 1e-6
CLIP = 100


class Scaling(NamedTuple):
    """Like all statistics here, each tensor is `[columns]`."""

    mean: Tensor
    scale: Tensor


class PowerStatistics(NamedTuple):
    exponents: Tensor
    mean: Tensor
    scale: Tensor


class OutlierBounds(NamedTuple):
    lower: Tensor
    upper: Tensor


class Normalization(NamedTuple):
    scaling: Scaling
    power: PowerStatistics | None
    bounds: OutlierBounds


def _load_chunks(x: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor]]:  # [columns, rows]
    max_elements = get_memory_limit(device, torch.float64, x.numel()) // (8 * TEMPORARY_COUNT)
    if device.type == "cpu":
        max_elements = min(max_elements, CPU_CHUNK_ELEMENTS)
    for columns in split_range(x.shape[1], max_elements // len(x)):
        yield columns, x[:, columns].T.to(device, torch.float64, copy=True, memory_format=torch.contiguous_format)


def _compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the population variance. `torch.var_mean` takes several times as long on a CPU."""
    mean = x.mean(1)
    centered = x - mean[:, None]
    return mean, torch.linalg.vecdot(centered, centered) / x.shape[1]


def _is_constant(mean: Tensor, variance: Tensor, row_count: int) -> Tensor:
    """scikit-learn's rule: the variance is within the rounding error of its own computation."""
    error = row_count * torch.finfo(torch.float64).eps
    return variance <= error * variance + (error * mean) ** 2


def _standardize(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return x.sub_(mean[:, None]).div_(scale[:, None])


def _compress_outliers(x: Tensor, bounds: OutlierBounds) -> Tensor:
    x = torch.maximum(x.abs().log1p_().neg_().add_(bounds.lower[:, None]), x)
    return torch.minimum(x.abs().log1p_().add_(bounds.upper[:, None]), x)


def _fit_inlier_moments(x: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the mean and sample deviation of the values within `threshold` deviations of the mean."""
    mean, variance = _compute_moments(x)
    deviation = (variance * x.shape[1] / (x.shape[1] - 1)).sqrt().clamp(min=MIN_DEVIATION)
    weights = (x - mean[:, None]).abs_().le_(threshold * deviation[:, None])
    count = weights.sum(1)
    mean = torch.linalg.vecdot(x, weights) / count
    centered = weights.mul_(x - mean[:, None])
    return mean, (torch.linalg.vecdot(centered, centered) / (count - 1)).sqrt().clamp(min=MIN_DEVIATION)


def _fit_chunk(x: Tensor, dtype: torch.dtype, uses_power: bool, threshold: float) -> tuple[Tensor, dict[str, Tensor]]:
    statistics: dict[str, Tensor] = {}

    def store(name: str, value: Tensor) -> Tensor:
        """Round as the library stores it, so that query rows later get the transform of the context rows."""
        statistics[name] = value.to(dtype)
        return statistics[name].double()

    mean, variance = _compute_moments(x)
    x = _standardize(x, store("mean", mean), store("scale", variance.sqrt() + MIN_DEVIATION)).clamp_(-CLIP, CLIP)
    if uses_power:
        statistics |= {"minimum": x.amin(1).to(dtype), "maximum": x.amax(1).to(dtype)}
        exponents, is_variable = torch.ones_like(mean), ~_is_constant(*_compute_moments(x), x.shape[1])
        exponents[is_variable] = fit_exponents(x[is_variable], dtype)
        x = apply_yeo_johnson(x, store("exponents", exponents))
        mean, variance = _compute_moments(x)
        scale = variance.sqrt().masked_fill(_is_constant(mean, variance, x.shape[1]), 1)
        statistics |= {"power_mean": mean, "power_variance": variance, "power_scale": scale}
        x = _standardize(x, mean, scale)
    mean, deviation = _fit_inlier_moments(x, threshold)
    mean, deviation = store("inlier_mean", mean), store("inlier_deviation", deviation)
    bounds = OutlierBounds(store("lower", mean - threshold * deviation), store("upper", mean + threshold * deviation))
    return _compress_outliers(x, bounds), statistics


def fit_normalization(
    x: Tensor, device: torch.device, uses_power: bool, outlier_threshold: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the normalized table, and its statistics by name, on the CPU. `x` has at least two rows."""
    out, chunk_statistics = x.new_empty(x.shape[::-1]), []
    for columns, chunk in _load_chunks(x, device):
        out[columns], statistics = _fit_chunk(chunk, x.dtype, uses_power, outlier_threshold)
        chunk_statistics.append(statistics)
    return out.T, {name: torch.cat([chunk[name] for chunk in chunk_statistics]).cpu() for name in statistics}


def _select(columns: slice, device: torch.device, statistic: Tensor | None) -> Tensor | None:
    return None if statistic is None else statistic[columns].to(device, torch.float64)


def apply_normalization(x: Tensor, device: torch.device, normalization: Normalization) -> Tensor | None:
    """Return None if the Yeo-Johnson transform of a cell overflows the dtype of `x`."""
    out = x.new_empty(x.shape[::-1])
    for columns, chunk in _load_chunks(x, device):
        scaling, power, bounds = map_spec(functools.partial(_select, columns, device), normalization)
        chunk = _standardize(chunk, *scaling).clamp_(-CLIP, CLIP)
        if power is not None:
            chunk = apply_yeo_johnson(chunk, power.exponents)
            if chunk.abs().max() > torch.finfo(x.dtype).max ** 0.5:  # with room for the division by the scale
                return None
            chunk = _standardize(chunk, power.mean, power.scale)
        out[columns] = _compress_outliers(chunk, bounds)
    return out.T

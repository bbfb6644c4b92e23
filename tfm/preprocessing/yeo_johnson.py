"""The Yeo-Johnson transform, and its maximum-likelihood exponents, for many columns at once.

With `s = sign(x)`, `L = log1p(|x|)` and `p = 1 + s * (exponent - 1)`, the transform is `y = s * expm1(p * L) / p`.
Columns are `[columns, rows]` of finite float64 values.
"""

import math

import torch
from torch import Tensor

MAX_ITERATIONS = 60  # enough for bisection alone
TOLERANCE = 1e-7  # of the last step, relative to the exponent
NEWTON_TOLERANCE = 1e-5  # a Newton step leaves an error of about its square
MIN_POWER = 1e-7  # the derivatives divide by `p`, and lose their digits below this


def _get_powers(exponents: Tensor, min_power: float) -> Tensor:  # -> [2, columns, 1], of positive and negative values
    pair = torch.stack([exponents, 2 - exponents])[..., None]
    return pair.where(pair.abs() >= min_power, min_power)


def apply_yeo_johnson(x: Tensor, exponents: Tensor) -> Tensor:  # exponents [columns]
    positive, negative = _get_powers(exponents, min_power=1e-100)
    powers = torch.where(x < 0, negative, positive)
    return x.abs().log1p_().mul_(powers).expm1_().div_(powers).copysign_(x)


def _get_bounds(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return SciPy's range of exponents, in which the variance of 20 times the data is finite in `dtype`."""
    info, (minimum, maximum) = torch.finfo(dtype), (x.amin(1), x.amax(1))
    max_log = (20 * torch.maximum(-minimum, maximum)).log1p()
    lower = (math.log(info.tiny) - math.log(info.eps)) / 2 / max_log
    upper = (math.log(info.max) + math.log(info.eps)) / 2 / max_log
    # A negative value has the power `2 - exponent`.
    has_negative, has_other = minimum < 0, maximum >= 0
    return (
        torch.maximum(lower.where(has_other, -math.inf), (2 - upper).where(has_negative, -math.inf)),
        torch.minimum(upper.where(has_other, math.inf), (2 - lower).where(has_negative, math.inf)),
    )


def _differentiate_log_deviation(signs: Tensor, logs: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first two derivatives of `log(std(y))` by the exponent."""
    positive, negative = _get_powers(exponents, MIN_POWER)
    powers = torch.addcmul((positive + negative) / 2, (positive - negative) / 2, signs)  # faster than `where`
    growth = (powers * logs).expm1_()
    y = growth / powers
    first = growth.add_(1).mul_(logs)
    second = first * logs
    first.sub_(y).div_(powers)
    second.sub_(first, alpha=2).div_(powers).mul_(signs)
    y.mul_(signs)
    y -= y.mean(1, keepdim=True)
    first -= first.mean(1, keepdim=True)
    square_sum = torch.linalg.vecdot(y, y)
    slope = torch.linalg.vecdot(y, first) / square_sum
    return slope, (torch.linalg.vecdot(first, first) + torch.linalg.vecdot(y, second)) / square_sum - 2 * slope**2


def fit_exponents(x: Tensor, dtype: torch.dtype) -> Tensor:  # -> [columns]
    """Maximize the log-likelihood, which is concave, by Newton steps inside a bracket. No column may be constant.

    Args:
        x: The columns.
        dtype: That in which the transform must not overflow.
    """
    signs, logs = torch.ones_like(x).copysign_(x), x.abs().log1p_()
    log_jacobian = torch.linalg.vecdot(signs, logs) / x.shape[1]
    lower, upper = _get_bounds(x, dtype)
    exponents = torch.ones_like(lower).clamp(lower, upper)
    left, right = torch.full_like(lower, -math.inf), torch.full_like(lower, math.inf)  # the bracket of the maximum
    result, indices = torch.empty_like(lower), torch.arange(len(x), device=x.device)
    for _ in range(MAX_ITERATIONS):
        slope, curvature = _differentiate_log_deviation(signs, logs, exponents)
        gradient = log_jacobian - slope
        left, right = exponents.where(gradient > 0, left), right.where(gradient > 0, exponents)
        newton = (exponents + gradient / curvature).clamp(lower, upper)
        midpoint = (torch.maximum(left, lower) + torch.minimum(right, upper)) / 2
        is_inside = (left < newton) & (newton < right) | (newton == exponents)
        updated = newton.where(is_inside, midpoint)
        tolerance = torch.where(is_inside, NEWTON_TOLERANCE, TOLERANCE) * (1 + exponents.abs())
        active = ((updated - exponents).abs() > tolerance).nonzero()[:, 0]
        result[indices] = exponents = updated
        if len(active) == 0:
            break
        if len(active) < len(indices):  # drop the columns that have converged
            indices, signs, logs, log_jacobian = (t[active] for t in (indices, signs, logs, log_jacobian))
            exponents, lower, upper, left, right = (t[active] for t in (exponents, lower, upper, left, right))
    return result

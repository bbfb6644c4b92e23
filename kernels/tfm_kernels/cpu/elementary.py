"""Elementwise functions. `low_precision` selects lower-degree polynomials, for results that are rounded to bf16."""

from typing import Any

from tfm_kernels.cpu.lanes import (
    Lanes,
    absolute,
    floor,
    fma,
    fract,
    inline,
    maximum,
    minimum,
    scalef,
    select_positive,
    splat,
)

LOG2_E = 1.4426950408889634
# 2 ** -100 is negligible, yet its products avoid denormals, which are slow on some CPUs.
MIN_EXPONENT = -100.0

# Minimax fits, highest degree first. 2 ** x on [0, 1) has a relative error of 8e-8 (fast: 9e-5).
_EXP2 = (1.86714203e-3, 9.01700499e-3, 5.57999312e-2, 0.240164445, 0.693151312, 1.0)
_FAST_EXP2 = (7.7068134e-2, 0.227643803, 0.695117054, 1.0)
# log2(Phi(-x)) on [0, 6], weighted so that GELU is within 1.1e-7 (fast: 1e-5).
_LOG_TAIL = (2.79811464e-5, -7.2288696e-4, 7.92235904e-3, -5.31561371e-2, -0.458971019, -1.1511338, -1.0)
_FAST_LOG_TAIL = (4.22279571e-3, -4.60409634e-2, -0.464464134, -1.14978127, -1.0)
_TANH_LINEAR, _TANH_CUBIC = 1.5957691216057308, 0.07135481627260025  # twice the argument of GELU's tanh
# Taylor series in the angle's square, which suffice on [-pi / 2, pi / 2].
_COS = (1 / 479001600, -1 / 3628800, 1 / 40320, -1 / 720, 1 / 24, -1 / 2, 1.0)
_SIN = (1 / 6227020800, -1 / 39916800, 1 / 362880, -1 / 5040, 1 / 120, -1 / 6, 1.0)


@inline
def _polyval(x: Lanes, coefficients: Any) -> Lanes:
    value = splat(coefficients[0])
    for index in range(1, len(coefficients)):
        value = fma(value, x, coefficients[index])
    return value


@inline
def _unclamped_exp2(x: Lanes, low_precision: bool) -> Lanes:
    reduced = fract(x)
    return scalef(_polyval(reduced, _FAST_EXP2) if low_precision else _polyval(reduced, _EXP2), x)


@inline
def exp2(x: Lanes, low_precision: bool) -> Lanes:
    """Requires `x <= 127`."""
    return _unclamped_exp2(maximum(MIN_EXPONENT, x), low_precision)


@inline
def compute_probability(logit: Lanes) -> Lanes:
    """Return `2 ** logit`, or zero below `2 ** -60`, so that products with small gradients are not denormal."""
    return _unclamped_exp2(maximum(-60.0, logit), False) - 2.0**-60


@inline
def _compute_tail(magnitude: Lanes, low_precision: bool) -> Lanes:
    log_tail = _polyval(magnitude, _FAST_LOG_TAIL) if low_precision else _polyval(magnitude, _LOG_TAIL)
    return _unclamped_exp2(log_tail, low_precision)


@inline
def gelu(x: Lanes, low_precision: bool) -> Lanes:
    """Return the exact GELU: `x * Phi(x) = relu(x) - |x| * Phi(-|x|)`."""
    magnitude = minimum(6.0, absolute(x))
    return maximum(0.0, x) - magnitude * _compute_tail(magnitude, low_precision)


@inline
def gelu_with_slope(x: Lanes) -> tuple[Lanes, Lanes]:
    """The slope is `Phi(x) + x * phi(x)`, and one minus that at `-x`."""
    magnitude = minimum(6.0, absolute(x))
    tail, density = _compute_tail(magnitude, False), _unclamped_exp2(magnitude * magnitude * (-0.5 * LOG2_E), False)
    negative_slope = tail - magnitude * density * 0.3989422804014327
    return maximum(0.0, x) - magnitude * tail, select_positive(x, 1.0 - negative_slope, negative_slope)


@inline
def sigmoid(x: Lanes) -> Lanes:
    return 1.0 / (1.0 + exp2(minimum(126.0, x * -LOG2_E), False))


@inline
def gelu_tanh(x: Lanes) -> Lanes:
    return x * sigmoid(x * fma(x * x, _TANH_CUBIC, _TANH_LINEAR))


@inline
def gelu_tanh_with_slope(x: Lanes) -> tuple[Lanes, Lanes]:
    probability = sigmoid(x * fma(x * x, _TANH_CUBIC, _TANH_LINEAR))
    value, logit_slope = x * probability, fma(x * x, 3.0 * _TANH_CUBIC, _TANH_LINEAR)
    return value, fma(value * (1.0 - probability), logit_slope, probability)


@inline
def cos_sin(angle: Lanes) -> tuple[Lanes, Lanes]:
    half_turns = floor(fma(angle, 0.3183098861837907, 0.5))
    # Cody-Waite reduction: pi in three terms, the first two short enough that their products are exact.
    reduced = fma(half_turns, -3.140625, angle)
    reduced = fma(half_turns, -9.675025939941406e-4, reduced)
    reduced = fma(half_turns, -1.509957990978376e-7, reduced)
    sign = fma(fract(half_turns * 0.5), -4.0, 1.0)
    square = reduced * reduced
    return sign * _polyval(square, _COS), sign * reduced * _polyval(square, _SIN)

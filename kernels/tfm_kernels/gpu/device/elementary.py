"""Elementwise fp32 functions, built from operations that both the compiler and the interpreter support."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_TANH_LINEAR, _TANH_CUBIC = tl.constexpr(0.7978845608028654), tl.constexpr(0.035677408136300125)  # of GELU's tanh form


@triton.jit
def _compute_normal_tail(abs_x):  # in [0, 6]
    """Return Phi(-abs_x). Its logarithm is nearly a polynomial, and this minimax fit keeps GELU within 5e-7."""
    log_tail = -4.73306967e-4 * abs_x + 7.08452511e-3
    log_tail = log_tail * abs_x - 5.18272579e-2
    log_tail = log_tail * abs_x - 0.459992632
    log_tail = log_tail * abs_x - 1.15078773
    log_tail = log_tail * abs_x - 1.00003765
    return tl.exp2(log_tail)


@triton.jit
def gelu(x, DTYPE: tl.constexpr):
    """Return the erf-based GELU, accurate enough for a result in `DTYPE`."""
    if DTYPE.primitive_bitwidth == 32:
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        # x * Phi(x) = relu(x) - |x| * Phi(-|x|), at a third of erf's instructions.
        abs_x = tl.minimum(tl.abs(x), 6.0)
        tail = _compute_normal_tail(abs_x)
        return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - abs_x * tail


@triton.jit
def one_plus_tanh(x):
    return 2.0 / (1.0 + tl.exp2(tl.minimum(x * (-2.0 * LOG2_E), 126.0)))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr):
    if ACTIVATION == "gelu":
        return gelu(x, DTYPE)
    elif ACTIVATION == "gelu_tanh":
        return 0.5 * x * one_plus_tanh(x * (_TANH_LINEAR + _TANH_CUBIC * x * x))
    elif ACTIVATION == "silu":
        return 0.5 * x * one_plus_tanh(0.5 * x)
    else:
        return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def compute_slope(x, ACTIVATION: tl.constexpr):
    """Return the derivative of `activate`, accurate enough for 16 bits."""
    if ACTIVATION == "gelu":
        tail = _compute_normal_tail(tl.minimum(tl.abs(x), 6.0))
        return tl.where(x > 0.0, 1.0 - tail, tail) + 0.3989422804014327 * x * tl.exp2(x * x * (-0.5 * LOG2_E))
    elif ACTIVATION == "gelu_tanh":
        gate = one_plus_tanh(x * (_TANH_LINEAR + _TANH_CUBIC * x * x))
        return 0.5 * gate * (1.0 + x * (2.0 - gate) * (_TANH_LINEAR + 3.0 * _TANH_CUBIC * x * x))
    elif ACTIVATION == "silu":
        sigmoid = 0.5 * one_plus_tanh(0.5 * x)
        return sigmoid * (1.0 + x * (1.0 - sigmoid))
    else:
        return tl.where(x <= 0.0, 0.0, 1.0)


@triton.jit
def cos_and_sin(angle):
    """Return cos and sin within 2e-7. `tl.sin` has a slow path that needs local memory."""
    quotient = tl.floor(angle * 0.3183098861837907 + 0.5)
    # Cody-Waite reduction: pi in three terms, the first two short enough for exact products.
    reduced = angle - quotient * 3.140625 - quotient * 9.675025939941406e-4 - quotient * 1.509957990978376e-7
    sign = 1.0 - 2.0 * (quotient.to(tl.int32) & 1).to(tl.float32)
    square = reduced * reduced
    cos = 1.0 - square * (1.0 / 132.0)
    sin = 1.0 - square * (1.0 / 156.0)
    for order in tl.static_range(10, 0, -2):  # Taylor series, which suffice on [-pi/2, pi/2]
        cos = 1.0 - square * (1.0 / (order * (order - 1))) * cos
        sin = 1.0 - square * (1.0 / (order * (order + 1))) * sin
    return sign * cos, sign * reduced * sin

"""The project's tolerance rule for numerical parity."""

from typing import NamedTuple

import torch
from torch import Tensor


class Parity(NamedTuple):
    error: float
    pytorch_error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed < float("inf")  # false for NaN

    def __bool__(self) -> bool:
        return self.passed


def parity(ours: Tensor, pytorch: Tensor, exact: Tensor) -> Parity:
    """Check that the maximum error of `ours` against `exact` is at most twice PyTorch's, plus a floor.

    The floor covers cases where PyTorch is exact by chance. It is `eps * max(abs(exact))` in 16 bits, and 16 times that
    in fp32, where summation order matters. The result is truthy if the rule holds.

    Args:
        ours: Result under test.
        pytorch: PyTorch's result in the same dtype.
        exact: Result in float64.
    """
    if ours.shape != exact.shape or ours.dtype != pytorch.dtype:
        raise ValueError(f"expected {pytorch.dtype} {tuple(exact.shape)}, got {ours.dtype} {tuple(ours.shape)}")
    error, pytorch_error = (float((x.double() - exact).abs().max()) for x in (ours, pytorch))
    floor = torch.finfo(ours.dtype).eps * (1 if ours.dtype.itemsize == 2 else 16) * float(exact.abs().max())
    return Parity(error, pytorch_error, 2 * pytorch_error + floor)


def compute_relative_error(ours: Tensor, exact: Tensor) -> float:
    """Return the RMS error of `ours` divided by the RMS of `exact`, which is how 8-bit attention states its bound."""
    return float((ours.double() - exact).norm() / exact.norm())

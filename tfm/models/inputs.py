"""Input validation for tfm's own models."""

from typing import NamedTuple

import torch
from torch import Tensor

from tfm.engine.modes import can_read_values, get_compute_dtype
from tfm.ops.validation import require_device, require_tensor


class ValueRules(NamedTuple):
    name: str  # of the table's argument
    max_value: float  # of a cell's magnitude
    classes: int  # 0 for regression targets


def check_table(name: str, x: Tensor, weight: Tensor) -> None:
    require_tensor(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} must be [..., rows, columns], got shape {tuple(x.shape)}")
    if x.shape[-1] == 0:
        raise ValueError(f"{name} has no columns: its shape is {tuple(x.shape)}")
    require_device(name, x, weight.device, "the model")
    if not x.is_floating_point() or get_compute_dtype(x) != get_compute_dtype(weight):
        raise TypeError(f"{name} is {x.dtype}, but the model is {weight.dtype}; convert one of them with .to(dtype)")


def check_labels(y: Tensor, name: str, x: Tensor, every_row: bool, allow_none: bool = False) -> None:
    require_tensor("y", y)
    if y.ndim != x.ndim - 1 or y.shape[:-1] != x.shape[:-2]:
        raise ValueError(f"y must be [..., context_rows] for {name} of shape {tuple(x.shape)}, got {tuple(y.shape)}")
    if y.shape[-1] == 0 and not allow_none:
        raise ValueError(f"y has no context rows: its shape is {tuple(y.shape)}")
    if y.shape[-1] > x.shape[-2] or (every_row and y.shape[-1] < x.shape[-2]):
        raise ValueError(f"y has {y.shape[-1]} labels, but {name} has {x.shape[-2]} rows")
    require_device("y", y, x.device, name)
    if y.is_complex():
        raise TypeError(f"y must be real, got {y.dtype}")


def get_max_cell_value(dtype: torch.dtype) -> float:
    """Return the magnitude above which a cell's embedding, or the next norm's sum of squares, overflows."""
    return {torch.float16: 2.0**14, torch.float64: 1e150}.get(dtype, 1e17)


def _format_first(name: str, tensor: Tensor, invalid: Tensor) -> str:
    indices = tuple(int(index) for index in torch.unravel_index(invalid.flatten().byte().argmax(), invalid.shape))
    return f"{name}{list(indices)} is {tensor[indices].item()}"


def find_invalid_labels(y: Tensor, classes: int) -> Tensor:
    """`classes` is 0 for regression targets."""
    y = y.detach().double() if y.is_cpu or y.is_cuda else y.detach().float()
    return (y < 0) | (y >= classes) | (y != y.floor()) if classes else ~y.isfinite()


def are_valid(rules: ValueRules, x: Tensor, y: Tensor | None = None) -> Tensor:
    """Return a boolean scalar on the device, without a temporary of the size of `x`."""
    if x.numel() == 0:
        return torch.ones((), dtype=torch.bool, device=x.device)
    x = x.detach()
    is_valid = torch.maximum(x.amax(), -x.amin()) <= min(rules.max_value, torch.finfo(x.dtype).max)
    return is_valid if y is None else is_valid & ~find_invalid_labels(y, rules.classes).any()


def fill_nan_unless(is_valid: Tensor | None, logits: Tensor) -> Tensor:
    return logits if is_valid is None else logits.where(is_valid, torch.nan)


def check_values(rules: ValueRules, x: Tensor, y: Tensor | None = None) -> Tensor | None:
    """Raise for invalid values, with one synchronization. In a graph, return a flag for `fill_nan_unless`."""
    is_valid = are_valid(rules, x, y)
    if not can_read_values(x):
        return is_valid
    if is_valid:
        return None
    (name, max_value, classes), x = rules, x.detach()
    if (invalid := ~x.isfinite()).any():
        raise ValueError(f"{_format_first(name, x, invalid)}; impute missing and infinite cells first")
    if (invalid := x.abs() > max_value).any():
        raise ValueError(
            f"{_format_first(name, x, invalid)}, which would overflow (the limit is {max_value:g}); rescale that column"
        )
    assert y is not None
    expected = f"labels must be integers from 0 to {classes - 1}" if classes else "targets must be finite"
    raise ValueError(f"{_format_first('y', y, find_invalid_labels(y, classes))}, but {expected}")

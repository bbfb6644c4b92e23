"""Input validation for the public operations."""

import math

import numpy as np
import torch
from torch import Tensor

from tfm.engine.modes import can_read_values, get_compute_dtype
from tfm.engine.torch_layers import as_dtype
from tfm_kernels.layers import Linear, Mlp, QueryScaling
from tfm_kernels.specs import find_tensors


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def require_device(name: str, tensor: Tensor, device: torch.device, reference_name: str) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but {reference_name} is on {device}")


def _are_ready(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Fast path for valid inputs that need no cast or broadcast, in a third of the time of the full validation."""
    if not (type(q) is type(k) is type(v) is Tensor and q.is_floating_point() and q.ndim >= 3):
        return False
    same_type = get_compute_dtype(q) == q.dtype == k.dtype == v.dtype and q.device == k.device == v.device
    q_shape, k_shape = q.shape, k.shape
    same_sizes = (
        k_shape == v.shape
        and len(q_shape) == len(k_shape)
        and q_shape[:-3] == k_shape[:-3]
        and q_shape[-2:] == k_shape[-2:]
    )
    return same_type and same_sizes and 0 not in q_shape[-2:]


def broadcast_inputs(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Check the three tensors, apply autocast, and expand them to their common batch dimensions."""
    if _are_ready(q, k, v):
        return [q, k, v]
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, x)
        if x.ndim < 3 or 0 in x.shape[-2:]:
            raise ValueError(f"{name} must be [..., sequence, heads, head_dim], got shape {tuple(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"{name} must be floating point, got {x.dtype}")
        require_device(name, x, q.device, "q")
        if x.dtype != q.dtype and get_compute_dtype(x) != get_compute_dtype(q):
            raise TypeError(f"{name} is {x.dtype}, but q is {q.dtype}")
    if k.shape[-3:] != v.shape[-3:]:
        raise ValueError(f"k and v must have the same shape, got {tuple(k.shape)} and {tuple(v.shape)}")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q has head_dim {q.shape[-1]}, but k has {k.shape[-1]}")
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's {q.shape[-2]} heads are not a multiple of k's {k.shape[-2]}")
    dtype = get_compute_dtype(q)
    inputs = [as_dtype(x, dtype) for x in (q, k, v)]
    if q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
        return inputs
    batch = [1] * (max(x.ndim for x in inputs) - 3)
    for x in inputs:
        for dim, size in enumerate(x.shape[:-3], len(batch) - x.ndim + 3):
            if size != 1 and batch[dim] not in (1, size):
                shapes = [tuple(x.shape[:-3]) for x in inputs]
                raise ValueError(f"the batch dimensions of q, k and v do not broadcast: {shapes}")
            batch[dim] = batch[dim] if size == 1 else size
    return [x.expand(*batch, -1, -1, -1) for x in inputs]


def get_softmax_scale(scale: float | None, head_dim: int) -> float:
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, got {scale}")
    return head_dim**-0.5 if scale is None else float(scale)


def _check_mlp(name: str, mlp: Mlp, inputs: int, outputs: int) -> None:
    if (
        not isinstance(mlp, Mlp)
        or mlp.gate is not None
        or mlp.activation != "gelu"
        or not all(isinstance(x, Linear) for x in mlp[:2])
    ):
        raise TypeError(f"{name} must be Mlp(Linear, Linear), got {type(mlp).__name__}")
    hidden = mlp.up.weight.shape[0]
    for layer, shape in ((mlp.up, (hidden, inputs)), (mlp.down, (outputs, hidden))):
        if layer.weight.shape != shape or (layer.bias is not None and layer.bias.shape != shape[:1]):
            shapes = [tuple(tensor.shape) for tensor in find_tensors(layer)]
            raise ValueError(f"{name} must map {inputs} to {outputs} channels, but has a layer of shapes {shapes}")


def check_scaling(scaling: QueryScaling | None, q: Tensor) -> None:
    if scaling is None:
        return
    if not isinstance(scaling, QueryScaling):
        raise TypeError(f"scaling must be a QueryScaling, as QASSMax.describe() gives, got {type(scaling).__name__}")
    heads, head_dim = q.shape[-2:]
    if not isinstance(scaling.scale, Tensor):
        _check_mlp("scaling.scale", scaling.scale, 1, heads * head_dim)
    elif scaling.scale.shape != (heads,):
        raise ValueError(f"scaling.scale must have one slope for each of {heads} heads, got {scaling.scale.shape}")
    if scaling.gate is not None:
        _check_mlp("scaling.gate", scaling.gate, head_dim, head_dim)
    for tensor in find_tensors(scaling):
        require_device("scaling", tensor, q.device, "q")


def validate_row_count(context_rows: int, key_count: int) -> int:
    if isinstance(context_rows, bool) or not isinstance(context_rows, int | torch.SymInt | np.integer):
        raise TypeError(f"context_rows must be an integer or an integer tensor, got {context_rows!r}")
    if not 0 <= context_rows <= key_count:
        raise ValueError(f"context_rows must be between 0 and the {key_count} keys, got {context_rows}")
    return context_rows


def validate_row_counts(context_rows: Tensor, k: Tensor) -> Tensor:
    """Validate `context_rows`, and return it expanded to one count per sequence."""
    batch, key_count = k.shape[:-3], k.shape[-3]
    if context_rows.is_floating_point() or context_rows.dtype == torch.bool:
        raise TypeError(f"context_rows must be an integer tensor, got {context_rows.dtype}")
    require_device("context_rows", context_rows, k.device, "k")
    # Fewer dimensions are rejected, not broadcast: [tables] against [tables, columns] would count by column.
    sizes = zip(context_rows.shape, batch, strict=False)
    if context_rows.ndim not in (0, len(batch)) or any(size not in (1, batch_size) for size, batch_size in sizes):
        raise ValueError(
            f"context_rows must have the batch shape {tuple(batch)}, with 1 where a count is shared, "
            f"got {tuple(context_rows.shape)}"
        )
    if context_rows.numel() and can_read_values(context_rows):
        for count in torch.stack(context_rows.aminmax()).tolist():
            validate_row_count(count, key_count)
    return context_rows.expand(batch)

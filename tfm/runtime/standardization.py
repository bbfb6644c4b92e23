"""Standardizes columns with the statistics of their context rows."""

import torch
from torch import Tensor


def compute_column_moments(context: Tensor) -> Tensor:  # [tables, context_rows, columns] -> [tables, 2, columns]
    """Return the mean and sample standard deviation, in at least fp32."""
    upcast = context.to(torch.promote_types(context.dtype, torch.float32))
    if len(context) == 0:  # PyTorch would warn
        return upcast.new_empty(0, 2, context.shape[2])
    deviation, mean = torch.std_mean(upcast, dim=1, correction=1 if context.shape[1] > 1 else 0)
    return torch.stack([mean, deviation], dim=1)


def standardize(x: Tensor, moments: Tensor) -> Tensor:  # [tables, rows, columns]
    """The epsilon keeps a constant column finite, and the clamp bounds outliers."""
    return ((x - moments[:, :1]) / (moments[:, 1:] + 1e-20)).clamp(-100, 100).to(x.dtype)

"""Gives a user's own module the interface that `NanoClassifier` needs from a model."""

import copy

import torch
from torch import Tensor, nn

from tfm.models.calls import flatten_batch
from tfm.runtime.extraction import get_first_weight


class UserModel(nn.Module):
    """Wraps a copy of `module(x, y) -> logits`, in eval mode. Its context is the rows themselves."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).eval()

    @property
    def device(self) -> torch.device:
        return get_first_weight(self).device

    @property
    def dtype(self) -> torch.dtype:
        return get_first_weight(self).dtype

    def count_classes(self, column_count: int) -> int:
        """Return the logits of a row, from a call on a tiny table."""
        x = torch.eye(3, column_count, device=self.device, dtype=self.dtype)
        context = self.encode_context(x[:2], torch.zeros(2, dtype=torch.long, device=self.device))
        return self.predict(context, x[2:]).shape[-1]

    def encode_context(self, x_context: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return x_context, y

    @torch.no_grad()
    def predict(self, context: tuple[Tensor, Tensor], x_query: Tensor) -> Tensor:  # [..., query_rows, classes]
        x_context, y = context
        logits = self.module(flatten_batch(torch.cat([x_context, x_query], dim=-2), 2), flatten_batch(y, 1))
        return logits.reshape(*x_query.shape[:-1], -1)

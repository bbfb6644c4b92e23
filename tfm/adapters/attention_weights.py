"""The attention weights that `nn.MultiheadAttention` returns by default, and that most callers discard."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def _compute_weights(q: Tensor, k: Tensor, averaged: bool) -> Tensor:  # -> [..., (heads,) queries, keys]
    weights = torch.einsum("...qhd,...khd->...hqk", q * q.shape[-1] ** -0.5, k).softmax(-1)
    return weights.mean(-3) if averaged else weights


class LazyWeights(Tensor):
    """Computed on first use, from the projected queries and keys `[..., tokens, heads, head_dim]`."""

    _inputs: tuple[Tensor, Tensor, bool]
    _value: Tensor | None

    @staticmethod
    def __new__(cls: type["LazyWeights"], q: Tensor, k: Tensor, averaged: bool) -> "LazyWeights":
        heads = () if averaged else q.shape[-2:-1]
        shape = (*q.shape[:-3], *heads, q.shape[-3], k.shape[-3])
        weights = Tensor._make_wrapper_subclass(cls, shape, dtype=q.dtype, device=q.device)
        # Native code such as `to_dlpack` bypasses both hooks below, and would read through a null pointer.
        torch._C._set_storage_access_error_msg(
            weights, "these attention weights are computed lazily; clone() them first"
        )
        weights._inputs, weights._value = (q, k, averaged), None
        return weights

    def _materialize(self) -> Tensor:
        # The first use may be under other modes than the call, such as to log the weights.
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.is_inference()), torch.enable_grad():
            if self._value is None or self.requires_grad > self._value.requires_grad:
                self._value = _Materialize.apply(self)
            return self._value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, cls._materialize, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


class _Materialize(torch.autograd.Function):
    """Gradients pass through the lazy tensor itself, since a user's `Function` sees only that one."""

    @staticmethod
    def forward(ctx: Any, weights: LazyWeights) -> Tensor:
        return _compute_weights(*weights._inputs).detach()  # not a view, which could not be modified in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class DifferentiableWeights(torch.autograd.Function):
    """`apply(q, k, averaged)` returns `LazyWeights` with a gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, averaged: bool) -> Tensor:
        ctx.save_for_backward(q, k)
        ctx.averaged = averaged
        return LazyWeights(q.detach(), k.detach(), averaged)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            q, k = (x if x.requires_grad else x.detach().requires_grad_() for x in ctx.saved_tensors)
            weights = _compute_weights(q, k, ctx.averaged)
        return *torch.autograd.grad(weights, (q, k), grad, create_graph=create_graph), None

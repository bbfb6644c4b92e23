"""Attention with gradients, as custom ops. Autograd differentiates RoPE and QASSMax, which are applied before."""

from typing import Any

import torch
from torch import Tensor

from tfm import engine
from tfm.engine import Route, modes, profitability, settings, torch_attention
from tfm.engine.plans import SECOND_DERIVATIVE
from tfm.engine.torch_layers import get_accumulator_dtype
from tfm_kernels.layers import DenseKV


@torch.library.custom_op("tfm::attention_forward", mutates_args=())
def _forward_op(
    q: Tensor, k: Tensor, v: Tensor, key_counts: Tensor | None, scale: float, backend_name: str, strict: bool
) -> tuple[Tensor, Tensor]:  # the output and the log-sum-exp
    backend = engine.create_backend(Route(backend_name, strict=strict), q.device, q.dtype)
    with modes.without_autocast(q.device):
        output, lse = backend.attend_partial(q, DenseKV(k, v), scale, key_counts)
    return output.to(q.dtype).contiguous(), lse.contiguous()


@torch.library.custom_op("tfm::attention_backward", mutates_args=())
def _backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_counts: Tensor | None,
    output: Tensor,
    lse: Tensor,
    output_grad: Tensor,
    scale: float,
    backend_name: str,
    strict: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    backend = engine.create_backend(Route(backend_name, strict=strict), q.device, q.dtype)
    with modes.without_autocast(q.device):
        grads = backend.attend_backward(q, DenseKV(k, v), output, lse, output_grad, scale, key_counts)
    return grads.query.contiguous(), grads.key.contiguous(), grads.value.contiguous()


@_forward_op.register_fake
def _create_fake_state(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=get_accumulator_dtype(q.dtype))


@_backward_op.register_fake
def _create_fake_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_state(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options, ctx.trace = inputs[4:], settings.current.trace  # on a GPU, the backward pass runs in another thread


def _backpropagate(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    with settings.override("trace", ctx.trace):
        if not torch.is_grad_enabled():
            return *_backward_op(*saved, output_grad, *ctx.options), None, None, None, None
        settings.count_step(SECOND_DERIVATIVE)
    # Each gets its own alias, since they may be one tensor.
    q, k, v = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in saved[:3])
    with modes.without_autocast(q.device):
        output = torch_attention.pytorch_attention(q, k, v, ctx.options[0], saved[3], torch_attention.MATH)
        return *torch.autograd.grad(output, (q, k, v), output_grad, create_graph=True), None, None, None, None


_forward_op.register_autograd(_backpropagate, setup_context=_save_state)


def attend(route: Route, q: Tensor, k: Tensor, v: Tensor, scale: float, key_counts: Tensor | None = None) -> Tensor:
    """The tensors must be validated, and have equal batch dimensions."""
    is_too_small = profitability.is_attention_gradient_too_small(
        q.numel(), k.shape[-3], k.shape[:-3].numel() * k.shape[-2]
    )
    if is_too_small or q.numel() == 0 or k.numel() == 0:
        return torch_attention.pytorch_attention(q, k, v, scale, key_counts)
    return _forward_op(q, k, v, key_counts, scale, route.backend, route.strict)[0]

"""The three public operations, and the custom ops through which they reach the kernels.

Batch dimensions broadcast. `k` and `v` may have fewer heads than `q`. `scale` defaults to `1 / sqrt(head_dim)`.
A query with no keys gives zeros.
"""

from typing import get_args

import torch
from torch import Tensor

from tfm import engine
from tfm.engine import Route, modes, routes
from tfm.engine.routes import KERNEL_BACKENDS
from tfm.engine.torch_layers import as_dtype, rotate, scale_queries
from tfm.ops import gradients, validation
from tfm.ops.flattening import flatten, unflatten
from tfm_kernels.layers import DenseKV, Layout, QueryScaling, Rope
from tfm_kernels.specs import find_tensors


def route(q: Tensor, *others: Tensor) -> Route:
    """Return the backend that an attention operation on these tensors would use, and any fallback reason.

    Args:
        q: The queries.
        others: The other tensors, any of which may need gradients.
    """
    find_route = routes.find_training_route if modes.needs_gradients(q, *others) else routes.find_route
    return routes.enforce_route(find_route(q.device, modes.get_compute_dtype(q), q.shape[-1], inputs=(q, *others)))


@torch.library.custom_op("tfm::attention", mutates_args=())
def _attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_counts: Tensor | None,
    scaling_tensors: list[Tensor],
    scaling_structure: str,
    scale: float,
    backend_name: str,
    strict: bool,
) -> Tensor:
    backend = engine.create_backend(Route(backend_name, strict=strict), q.device, q.dtype)
    scaling = unflatten(scaling_structure, scaling_tensors)
    return backend.attend(q, DenseKV(k, v), scale, scaling, key_counts).contiguous()


@torch.library.custom_op("tfm::rope_attention", mutates_args=())
def _rope_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    inv_freq: Tensor | None,
    interleaved: bool,
    scale: float,
    backend_name: str,
    strict: bool,
) -> Tensor:
    backend = engine.create_backend(Route(backend_name, strict=strict), q.device, q.dtype)
    rope = None if inv_freq is None else Rope(inv_freq, "interleaved" if interleaved else "split_half")
    return backend.attend_rows(q, DenseKV(k, v), scale, rope).contiguous()


def _create_fake_output(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


_attention_op.register_fake(_create_fake_output)
_rope_op.register_fake(_create_fake_output)


def _needs_custom_op(selected: Route, q: Tensor) -> bool:
    """Return whether a tracer needs the custom op to see the kernel. Bypassing the op saves 30 microseconds."""
    is_observed = torch.compiler.is_compiling() or modes.is_traced() or type(q) is not Tensor
    return selected.backend in KERNEL_BACKENDS and is_observed


def _trains_on_kernels(selected: Route, *tensors: Tensor) -> bool:
    return selected.backend in KERNEL_BACKENDS and modes.needs_gradients(*tensors)


def context_attention(
    q: Tensor,  # [..., rows, heads, head_dim]
    k: Tensor,  # [..., keys, key_heads, head_dim]
    v: Tensor,  # [..., keys, key_heads, head_dim]
    context_rows: int | Tensor | None = None,
    *,
    scaling: QueryScaling | None = None,
    scale: float | None = None,
) -> Tensor:  # [..., rows, heads, head_dim]
    """Attend from every row to the first `context_rows` keys. Later keys and values never affect the result.

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        context_rows: Number of leading keys to attend to: an integer, a tensor `[...]`, or None for all keys.
        scaling: QASSMax, with `context_rows` as its `n`.
        scale: Softmax scale. The default is `1 / sqrt(head_dim)`.
    """
    q, k, v = validation.broadcast_inputs(q, k, v)
    validation.check_scaling(scaling, q)
    scale = validation.get_softmax_scale(scale, q.shape[-1])
    counts = None
    if isinstance(context_rows, Tensor):
        counts = validation.validate_row_counts(context_rows, k)
    elif context_rows is not None:
        count = validation.validate_row_count(context_rows, k.shape[-3])
        k, v = k[..., :count, :, :], v[..., :count, :, :]
    selected = route(q, k, v, *find_tensors(scaling))
    with modes.without_autocast(q.device):
        if _trains_on_kernels(selected, q, k, v, *find_tensors(scaling)):
            q = q if scaling is None else scale_queries(q, scaling, k.shape[-3] if counts is None else counts)
            return gradients.attend(selected, q, k, v, scale, counts)
        if not _needs_custom_op(selected, q):
            return engine.create_backend(selected, q.device, q.dtype).attend(q, DenseKV(k, v), scale, scaling, counts)
        tensors: list[Tensor] = []
        structure = flatten(scaling, tensors)
        return _attention_op(q, k, v, counts, tensors, structure, scale, selected.backend, selected.strict)


def induced_attention(
    q: Tensor,  # [points, heads, head_dim], shared by the whole batch; or [..., points, heads, head_dim]
    k: Tensor,  # [..., keys, key_heads, head_dim]
    v: Tensor,  # [..., keys, key_heads, head_dim]
    *,
    scaling: QueryScaling | None = None,
    scale: float | None = None,
) -> Tensor:  # [..., points, heads, head_dim]
    """Attend from a few queries to very many keys.

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        scaling: QASSMax, with the number of keys as its `n`.
        scale: Softmax scale. The default is `1 / sqrt(head_dim)`.
    """
    return context_attention(q, k, v, scaling=scaling, scale=scale)


def rope_attention(
    q: Tensor,  # [..., queries, heads, head_dim]
    k: Tensor,  # [..., keys, key_heads, head_dim]
    v: Tensor,  # [..., keys, key_heads, head_dim]
    inv_freq: Tensor,  # [head_dim / 2]
    *,
    layout: Layout = "split_half",
    scale: float | None = None,
) -> Tensor:  # [..., queries, heads, head_dim]
    """Attend after rotating channel pair `i` of queries and keys by `position * inv_freq[i]`.

    Args:
        q: The queries. Positions count from 0, so they may be just the leading (CLS) tokens.
        k: The keys.
        v: The values.
        inv_freq: Rotation angle per position of each channel pair.
        layout: Channel pairing: `split_half` or `interleaved`.
        scale: Softmax scale. The default is `1 / sqrt(head_dim)`.
    """
    q, k, v = validation.broadcast_inputs(q, k, v)
    if layout not in ("split_half", "interleaved"):
        raise ValueError(f"layout must be one of {get_args(Layout)}, got {layout!r}")
    validation.require_tensor("inv_freq", inv_freq)
    validation.require_device("inv_freq", inv_freq, q.device, "q")
    if inv_freq.ndim != 1 or 2 * len(inv_freq) != q.shape[-1]:
        raise ValueError(f"inv_freq must be [head_dim / 2] for head_dim {q.shape[-1]}, got {tuple(inv_freq.shape)}")
    return attend_rows(q, k, v, Rope(inv_freq, layout), scale)


def attend_rows(q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, scale: float | None) -> Tensor:
    """Attend with optional RoPE. The tensors must be validated, and have equal batch dimensions."""
    q, k, v = (as_dtype(x, modes.get_compute_dtype(x)) for x in (q, k, v))
    scale = validation.get_softmax_scale(scale, q.shape[-1])
    selected = route(q, k, v, *find_tensors(rope))
    with modes.without_autocast(q.device):
        if _trains_on_kernels(selected, q, k, v, *find_tensors(rope)):
            q, k = (q, k) if rope is None else (rotate(q, rope), rotate(k, rope))
            return gradients.attend(selected, q, k, v, scale)
        if not _needs_custom_op(selected, q):
            return engine.create_backend(selected, q.device, q.dtype).attend_rows(q, DenseKV(k, v), scale, rope)
        inv_freq, layout = rope or (None, None)
        return _rope_op(q, k, v, inv_freq, layout == "interleaved", scale, selected.backend, selected.strict)

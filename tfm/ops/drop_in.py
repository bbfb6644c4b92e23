"""Functions with PyTorch's signatures and layouts. Unsupported or unprofitable calls fall back to PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from tfm import engine
from tfm.engine import modes, profitability, settings
from tfm.engine.routes import KERNEL_BACKENDS
from tfm.engine.torch_layers import as_dtype
from tfm.ops.attention import attend_rows, route
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.layers import Linear


def _check_tensors(*tensors: Tensor) -> FallbackReason | None:
    if not all(map(modes.is_plain, tensors)):
        return FallbackReason(Cause.TENSOR_TYPE)
    device, dtype = tensors[0].device, modes.get_compute_dtype(tensors[0])
    are_compatible = all(
        x.device == device and x.is_floating_point() and modes.get_compute_dtype(x) == dtype for x in tensors
    )
    return check_condition(are_compatible, Cause.UNSUPPORTED_ARGUMENT, "the tensors differ in device or dtype")


def check_attention_support(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> FallbackReason | None:
    """Return why this `scaled_dot_product_attention` call falls back to PyTorch, or None."""
    if attn_mask is not None or is_causal:
        return FallbackReason(Cause.MASK)
    if dropout_p:
        return FallbackReason(Cause.DROPOUT)
    if query.is_nested or key.is_nested:
        return FallbackReason(Cause.TENSOR_TYPE)
    batch_dims = query.ndim - (3 if enable_gqa else 2)
    if query.ndim != key.ndim or batch_dims < 0:
        return FallbackReason(Cause.UNSUPPORTED_SHAPE, (f"query and key of one rank, got {query.ndim} and {key.ndim}",))
    if profitability.is_call_too_small(4 * query.numel() * key.shape[-2], query.device):
        return FallbackReason(Cause.BELOW_THRESHOLD)
    sizes = query.numel(), key.shape[-2], key.shape[:-2].numel()
    if modes.needs_gradients(query, key, value) and profitability.is_attention_gradient_too_small(*sizes):
        return FallbackReason(Cause.BELOW_THRESHOLD)
    has_same_batch = query.shape[:batch_dims] == key.shape[:batch_dims]
    has_same_head_dim = key.shape == value.shape and query.shape[-1] == key.shape[-1]
    return (
        check_condition(query.numel() and key.numel(), Cause.UNSUPPORTED_SHAPE, "non-empty query and key")
        or check_condition(has_same_batch, Cause.UNSUPPORTED_SHAPE, "query and key with the same batch dimensions")
        or check_condition(
            has_same_head_dim, Cause.UNSUPPORTED_SHAPE, "key and value of one shape, with query's head_dim"
        )
        or check_condition(
            not enable_gqa or query.shape[-3] % key.shape[-3] == 0,
            Cause.UNSUPPORTED_SHAPE,
            "query heads divisible by key heads",
        )
        or check_condition(scale is None or 0 < scale < torch.inf, Cause.UNSUPPORTED_ARGUMENT, "scale is not positive")
        or _check_tensors(query, key, value)
        or route(query, key, value).fallback
    )


def _get_memory_order(query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    """Return the dimensions of PyTorch's result, from the outermost in memory to the innermost."""
    dims = list(range(query.ndim))
    if query.ndim == 2:
        return dims
    sequence_major = [*dims[:-3], dims[-2], dims[-3], dims[-1]]
    if torch.compiler.is_compiling():  # the choice below cannot be traced
        return sequence_major if query.stride(-3) < query.stride(-2) else dims
    choice = torch._fused_sdp_choice(query, key, value, enable_gqa=query.shape[-3] != key.shape[-3])
    if choice == SDPBackend.MATH.value:
        return dims
    if choice == SDPBackend.EFFICIENT_ATTENTION.value:
        return sequence_major
    like_query = torch.empty_like(query, device="meta")
    return sorted(dims, key=like_query.stride, reverse=True)


def run_attention_kernel(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Return the attention output in PyTorch's memory order, because models call `view` on it."""
    scale = None if scale is None else float(scale)  # PyTorch also takes a tensor of one element
    query, key, value = (as_dtype(x, modes.get_compute_dtype(x)) for x in (query, key, value))
    order = _get_memory_order(query, key, value)
    if order == sorted(order) and query.shape[:-2] == key.shape[:-2]:  # heads become a batch dimension
        attention_output = attend_rows(
            query.unsqueeze(-2), key.unsqueeze(-2), value.unsqueeze(-2), None, scale
        ).squeeze(-2)
    else:
        q, k, v = (x.transpose(-3, -2) for x in (query, key, value))  # [..., sequence, heads, head_dim]
        attention_output = attend_rows(q, k, v, None, scale).transpose(-3, -2)
    inverse = [order.index(dim) for dim in range(query.ndim)]
    return modes.drop_view_base(attention_output.permute(order).contiguous().permute(inverse))


def scaled_dot_product_attention(
    query: Tensor,  # [..., heads, queries, head_dim]
    key: Tensor,  # [..., key_heads, keys, head_dim]
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on tfm's kernels where they are equivalent and faster.

    A call with a mask or dropout, or a small one, is passed to PyTorch. Under the `triton` and `numba`
    backends such a call raises instead, and a small one runs on the kernels.

    Args:
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa: As in PyTorch.
    """
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    reason = check_attention_support(*arguments, scale=scale, enable_gqa=enable_gqa)
    if reason is None:
        return run_attention_kernel(query, key, value, scale)
    if (requested := settings.get_requested_backend()) in KERNEL_BACKENDS:
        raise RuntimeError(f"the {requested} backend cannot run this call: {reason}")
    return F.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


def check_linear_support(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> FallbackReason | None:
    """Return why this `F.linear` call falls back to PyTorch, or None."""
    if input.is_nested:
        return FallbackReason(Cause.TENSOR_TYPE)
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        return FallbackReason(Cause.UNSUPPORTED_SHAPE, ("a weight of [outputs, input.shape[-1]]",))
    if profitability.is_linear_too_small(input, weight):
        return FallbackReason(Cause.BELOW_THRESHOLD)
    dtype = modes.get_compute_dtype(input)
    is_strided = input.ndim > 2 and not input.is_contiguous()  # in bf16, PyTorch then copies the weight for every row
    if not input.is_cpu or not (dtype == torch.float32 or is_strided):
        return FallbackReason(Cause.PYTORCH_IS_FAST, ("a matmul on a GPU, or of contiguous 16-bit inputs",))
    if bias is not None and bias.shape != weight.shape[:1]:
        return FallbackReason(Cause.UNSUPPORTED_SHAPE, ("a bias of [outputs]",))
    tensors = [tensor for tensor in (input, weight, bias) if tensor is not None]
    gradients = modes.needs_gradients(*tensors)
    return _check_tensors(*tensors) or engine.choose_route(input.device, dtype, 0, gradients).fallback


def run_linear_kernel(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = modes.get_compute_dtype(input)
    backend = engine.create_backend(engine.choose_route(input.device, dtype), input.device, dtype)
    with modes.without_autocast(input.device):
        result = backend.linear(as_dtype(input.reshape(-1, input.shape[-1]), dtype), Linear(weight, bias))
    return modes.drop_view_base(result.view(*input.shape[:-1], len(weight)))

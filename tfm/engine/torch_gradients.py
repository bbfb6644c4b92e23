"""A block and its parts as differentiable PyTorch functions, from which autograd derives the backward steps."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tfm.engine import torch_layers
from tfm.engine.torch_attention import pytorch_attention
from tfm.engine.torch_layers import as_dtype, get_accumulator_dtype, linear, normalize
from tfm_kernels.gradients import locate_weights
from tfm_kernels.layers import Block, Linear, Norm, Norms, Rope
from tfm_kernels.specs import map_spec

MIN_CHECKPOINTED_ELEMENTS = 2**21  # QASSMax saves four tensors like the queries, and is cheap to recompute


def _project_heads(block: Block, normed: Tensor, layer: Linear, rope: Rope | None, norm: Norm | None) -> Tensor:
    heads = linear(normed, layer).unflatten(-1, (-1, block.head_dim))
    return normalize(heads if rope is None else torch_layers.rotate(heads, rope), norm)


def project_queries(dtype: torch.dtype, block: Block, x: Tensor) -> tuple[Tensor]:
    normed = as_dtype(normalize(x, block.attention_norms.before), dtype)
    return (_project_heads(block, normed, block.query, block.rope, block.query_norm),)


def project_keys(dtype: torch.dtype, block: Block, source: Tensor) -> tuple[Tensor, Tensor]:
    normed = as_dtype(normalize(source, block.source_norm), dtype)
    key = _project_heads(block, normed, block.key, block.rope, block.key_norm)
    return key, _project_heads(block, normed, block.value, None, None)


def _add_branch(x: Tensor, branch: Tensor, norms: Norms) -> Tensor:
    return normalize(x + normalize(as_dtype(branch, x.dtype), norms.on_branch), norms.after)


def post_attention(residual_dtype: torch.dtype, block: Block, x: Tensor, attention_output: Tensor) -> tuple[Tensor]:
    branch = linear(attention_output.flatten(-2), block.output)
    residual, mlp = _add_branch(as_dtype(x, residual_dtype), branch, block.attention_norms), block.mlp
    if mlp is None:
        return (residual,)
    normed = as_dtype(normalize(residual, block.mlp_norms.before), attention_output.dtype)
    up = linear(normed, mlp.up)
    hidden = torch_layers.activate(up, mlp.activation) if mlp.gate is None else F.silu(linear(normed, mlp.gate)) * up
    return (_add_branch(residual, linear(hidden, mlp.down), block.mlp_norms),)


def scale_queries(key_count: int | Tensor, block: Block, q: Tensor) -> tuple[Tensor]:
    return (q if block.scaling is None else torch_layers.scale_queries(q, block.scaling, key_count),)


def apply_block(
    dtype: torch.dtype,
    residual_dtype: torch.dtype,
    block: Block,
    x: Tensor,
    source: Tensor,
    key_counts: Tensor | None,
    attend: Callable[..., Tensor] = pytorch_attention,  # called as `attend(q, key, value, scale, key_counts)`
) -> tuple[Tensor]:
    key_count = source.shape[-2] if key_counts is None else key_counts
    scale = functools.partial(scale_queries, key_count, block)
    if block.scaling is not None and x.is_cpu and x.numel() >= MIN_CHECKPOINTED_ELEMENTS:
        scale = functools.partial(checkpoint, scale, use_reentrant=False, preserve_rng_state=False)
    (q,) = scale(*project_queries(dtype, block, x))
    attention_output = attend(q, *project_keys(dtype, block, source), block.scale, key_counts)
    return post_attention(residual_dtype, block, x, attention_output)


def _create_leaf(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to(dtype, copy=x.is_inference()).requires_grad_()


def record_graph(
    function: Callable[..., Sequence[Tensor]],  # called as `function(block, *inputs)`
    block: Block,
    inputs: Sequence[Tensor],
    weights: list[Tensor],  # those of `block` that need gradients
) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
    """Return the outputs, and a function from their gradients to those of `inputs` and the vector of `weights`."""
    dtype = get_accumulator_dtype(inputs[0].dtype)
    # A backward pass may run in inference mode.
    with torch._C._InferenceMode(False), torch.enable_grad():
        leaves = [_create_leaf(x, x.dtype) for x in inputs]
        copies = {id(weight): _create_leaf(weight, dtype) for weight in weights}
        detached = map_spec(lambda x: copies.get(id(x), x.detach()) if isinstance(x, Tensor) else x, block)
        outputs = function(detached, *leaves)

    def backpropagate(*output_grads: Tensor) -> list[Tensor]:
        grads = torch.autograd.grad(outputs, [*leaves, *copies.values()], output_grads)
        offsets, length = locate_weights(weights)
        vector = inputs[0].new_zeros(length, dtype=dtype)
        for weight_id, grad in zip(copies, grads[len(leaves) :], strict=True):
            vector[offsets[weight_id] :][: grad.numel()].view_as(grad).copy_(grad)
        return [*grads[: len(leaves)], vector]

    return [output.detach() for output in outputs], backpropagate

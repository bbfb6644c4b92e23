"""Blocks with gradients.

The forward pass saves a block's inputs. Unless the backend has one kernel for the whole backward pass, it also saves
the attention output and the log-sum-exp. The backward pass recomputes the rest, a few sequences at a time.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm.engine import Backend, Route, modes, profitability, settings, torch_attention, torch_gradients, torch_layers
from tfm.engine.plans import SECOND_DERIVATIVE
from tfm.engine.tiling import TileIndex, count_tokens, split_into_tiles
from tfm.ops import gradients
from tfm.runtime.library_calls import allocate_like_input, allocate_result, is_permuted
from tfm_kernels.gradients import get_post_attention_weights, get_projection_weights
from tfm_kernels.layers import Block
from tfm_kernels.specs import find_tensors, map_spec, register_spec


class _Inputs(NamedTuple):
    x: Tensor  # [..., tokens, width]
    source: Tensor | int  # [..., keys, width], or the number of leading tokens of `x`
    key_counts: Tensor | None  # [...]

    @property
    def keys(self) -> Tensor:
        return self.source if isinstance(self.source, Tensor) else self.x[..., : self.source, :]

    @property
    def key_count(self) -> int | Tensor:
        return self.keys.shape[-2] if self.key_counts is None else self.key_counts

    def split(self, backend: Backend, block: Block) -> Iterator[tuple[TileIndex, "_Inputs"]]:
        """Yield groups of whole sequences that fit the cache or the workspace."""
        length = max(self.x.shape[-2], self.keys.shape[-2])
        for tile in split_into_tiles(self.x.shape[:-2], backend.get_tile_tokens(block) // length):
            yield tile, _Inputs._make(x[tile] if isinstance(x, Tensor) else x for x in self)


def _backpropagate_tile(
    backend: Backend,
    block: Block,
    inputs: _Inputs,
    attention_output: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    with_weights: bool,
    x_grad: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """Write `x_grad`. Return the gradients of `inputs.keys`, and of each group of `_group_weights`."""
    residual_grad, attention_grad, post_attention_vector = backend.post_attention_backward(
        block, inputs.x, attention_output, out_grad, with_weights
    )
    q, kv = backend.project_queries(block, inputs.x), backend.project_keys(block, inputs.keys)
    if block.scaling is not None:
        scale = functools.partial(torch_gradients.scale_queries, inputs.key_count)
        weights = find_tensors(block.scaling) * with_weights
        (q,), backpropagate_scaling = torch_gradients.record_graph(scale, block, [q], weights)
    q_grad, key_grad, value_grad = backend.attend_backward(
        q, kv, attention_output, lse, attention_grad, block.scale, inputs.key_counts
    )
    del q, kv, attention_grad
    q_grad, *scaling_vector = [q_grad] if block.scaling is None else backpropagate_scaling(q_grad)
    queries = backend.project_backward(block, inputs.x, q_grad, None, with_weights)
    keys = backend.project_backward(block, inputs.keys, key_grad, value_grad, with_weights)
    torch.add(residual_grad, queries.x, out=x_grad)
    return keys.x, [post_attention_vector, queries.weights, keys.weights, *scaling_vector]


def _group_weights(block: Block) -> list[list[Tensor]]:
    projections = get_projection_weights(block, is_key=False), get_projection_weights(block, is_key=True)
    return [get_post_attention_weights(block), *projections, find_tensors(block.scaling)]


def _split_vectors(block: Block, groups: list[list[Tensor]], vectors: list[Tensor]) -> list[Tensor | None]:
    """Return a gradient for each of `find_tensors(block)`. A tensor that occurs twice gets it once."""
    grads: dict[int, Tensor] = {}
    for weights, vector in zip(groups, vectors, strict=False):
        for weight, piece in zip(weights, vector.split([weight.numel() for weight in weights]), strict=True):
            grads[id(weight)] = (
                piece.view(weight.shape) + grads[id(weight)] if id(weight) in grads else piece.view(weight.shape)
            )
    return [grads.pop(id(weight), None) for weight in find_tensors(block)]


def _run_with_autograd(backend: Backend, block: Block, inputs: _Inputs, attend: Callable[..., Tensor]) -> Tensor:
    """Run the block on PyTorch operations, which save their activations, and `attend(q, k, v, scale, key_counts)`."""
    dtypes = backend.dtype, backend.get_residual_dtype(block, inputs.x.dtype)
    with modes.without_autocast(backend.device):
        return torch_gradients.apply_block(*dtypes, block, inputs.x, inputs.keys, inputs.key_counts, attend)[0]


def _run_in_parts(backend: Backend, block: Block, inputs: _Inputs, out: Tensor) -> tuple[Tensor, Tensor]:
    """Return the attention output and the log-sum-exp."""
    attention_output = backend.empty(*out.shape[:-1], block.heads, block.head_dim)
    lse = backend.empty(*attention_output.shape[:-1], dtype=torch_layers.get_accumulator_dtype(backend.dtype))
    for tile, part in inputs.split(backend, block):
        (q,) = torch_gradients.scale_queries(part.key_count, block, backend.project_queries(block, part.x))
        kv = backend.project_keys(block, part.keys)
        attention_output[tile], lse[tile] = backend.attend_partial(q, kv, block.scale, part.key_counts)
        backend.post_attention(block, part.x, attention_output[tile], out[tile])
    return attention_output, lse


def _run_whole(backend: Backend, block: Block, inputs: _Inputs, out: Tensor) -> None:
    if inputs.key_counts is None and not isinstance(inputs.source, Tensor) and inputs.source == out.shape[-2]:
        backend.self_block(block, inputs.x, out)
        return
    for tile, part in inputs.split(backend, block):
        backend.cross_block(block, part.x, backend.project_keys(block, part.keys), out[tile], None, part.key_counts)


def _backpropagate_in_parts(
    backend: Backend,
    block: Block,
    inputs: _Inputs,
    attention_output: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    with_weights: bool,
    x_grad: Tensor,
) -> tuple[Tensor | None, list[Tensor]]:
    """Write `x_grad`. Return the gradient of a separate source, and that of each group of `_group_weights`."""
    has_source = isinstance(inputs.source, Tensor)
    source_grad = backend.empty(*inputs.keys.shape, dtype=inputs.keys.dtype) if has_source else None
    totals: list[Tensor] = []
    for tile, part in inputs.split(backend, block):
        keys_grad, vectors = _backpropagate_tile(
            backend, block, part, attention_output[tile], lse[tile], out_grad[tile], with_weights, x_grad[tile]
        )
        if source_grad is None:
            x_grad[tile][..., : inputs.source, :].add_(keys_grad)
        else:
            source_grad[tile] = keys_grad
        totals = list(map(Tensor.add_, totals, vectors)) or vectors
    return source_grad, totals


class _BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, block: Block, *arguments: Any) -> Tensor:
        """`arguments` are the fields of `_Inputs`, and then the block's tensors."""
        inputs = _Inputs(*arguments[:3])
        out = (allocate_like_input if is_permuted(inputs.x) else allocate_result)(backend, block, inputs.x)
        flat = register_spec(backend.prepare(block, count_tokens(inputs.x)))
        run = _run_in_parts if backend.check_block_backward(block, inputs.x, inputs.keys) else _run_whole
        with modes.without_autocast(backend.device):
            state = run(backend, flat.spec, inputs, out) or ()
        ctx.backend, ctx.trace = backend, settings.current.trace  # on a GPU, `backward` runs in another thread
        ctx.template = map_spec(lambda x: Tensor if isinstance(x, Tensor) else x, (state, arguments[:3], block))
        ctx.save_for_backward(*state, *find_tensors(arguments))
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Any, ...]:
        backend, saved = ctx.backend, iter(ctx.saved_tensors)
        state, fields, block = map_spec(lambda x: next(saved) if x is Tensor else x, ctx.template)
        inputs, is_needed = _Inputs(*fields), ctx.needs_input_grad[2:]
        with modes.without_autocast(backend.device), settings.override("trace", ctx.trace):
            if torch.is_grad_enabled():
                return None, None, *_backpropagate_differentiably(backend, block, inputs, out_grad, is_needed)
            flat, with_weights = register_spec(block), any(is_needed[3:])
            x_grad, is_prefix = backend.empty(*inputs.x.shape, dtype=inputs.x.dtype), isinstance(inputs.source, int)
            if state:
                groups = _group_weights(block)
                source_grad, vectors = _backpropagate_in_parts(
                    backend, block, inputs, state[0], state[1], out_grad, with_weights, x_grad
                )
            else:
                groups = [flat.tensors]
                source_grad, *vectors = backend.block_backward(
                    block, inputs.x, inputs.keys, out_grad, inputs.key_counts, is_prefix, with_weights, x_grad
                )
        weight_grads = _split_vectors(block, groups, vectors) if with_weights else [None] * len(flat.tensors)
        return None, None, x_grad, None if is_prefix else source_grad, None, *weight_grads


def _backpropagate_differentiably(
    backend: Backend, block: Block, inputs: _Inputs, out_grad: Tensor, is_needed: tuple[bool, ...]
) -> list[Tensor | None]:
    settings.count_step(SECOND_DERIVATIVE)
    # Each argument gets its own alias, since one of them may be computed from another, or occur twice.
    inputs, block = map_spec(lambda x: x.view_as(x) if isinstance(x, Tensor) else x, (inputs, block))
    arguments = [x for x, needed in zip((*inputs, *find_tensors(block)), is_needed, strict=True) if needed]
    attend = functools.partial(torch_attention.pytorch_attention, preferred_kernel=torch_attention.MATH)
    out = _run_with_autograd(backend, block, inputs, attend)
    grads = iter(torch.autograd.grad(out, arguments, out_grad, create_graph=True, allow_unused=True))
    return [next(grads) if needed else None for needed in is_needed]


def run_block(
    backend: Backend,
    block: Block,  # its tensors are the parameters, or differentiable functions of them
    x: Tensor,  # [..., tokens, width], not empty
    source: Tensor | int,  # [..., keys, width] with the batch dimensions of `x`, or the count of its leading tokens
    key_counts: Tensor | None = None,  # [...]
) -> Tensor:
    """Attend from `x` to `source` and apply the rest of `block`. After a residual sum, the result's dimensions
    have the memory order of those of `x`.
    """
    settings.count_step("runtime")
    inputs = _Inputs(x, x.shape[-2] if source is x else source, key_counts)
    if profitability.should_recompute(backend, block, max(count_tokens(x), count_tokens(inputs.keys))):
        return _BlockFunction.apply(backend, block, *inputs, *find_tensors(block))
    attend = functools.partial(gradients.attend, Route(backend.name, strict=backend.strict))
    return _run_with_autograd(backend, block, inputs, attend)


def run_context_block(backend: Backend, block: Block, x: Tensor, context_rows: int, key_heads: int | None) -> Tensor:
    """Attend to the first `context_rows` tokens. The later tokens use only the first `key_heads` key heads."""
    if key_heads is None or context_rows == x.shape[-2]:
        return run_block(backend, block, x, context_rows)
    key, value = (
        map_spec(lambda x: x if x is None else x[: key_heads * block.head_dim], layer)
        for layer in (block.key, block.value)
    )
    context, queries = x.tensor_split([context_rows], dim=-2)
    trailing = run_block(backend, block._replace(key=key, value=value), queries, context)
    return torch.cat([run_block(backend, block, context, context_rows), trailing], dim=-2)

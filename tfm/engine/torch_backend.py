"""Every step of a backend, as separate PyTorch operations on tiles of tokens.

Tokens are `[..., tokens, width]`, and heads `[..., tokens, heads, head_dim]`. Results go to `out`, which may be the
input itself. Larger steps call smaller ones, so a subclass can override at any level. Each step that allocates is
followed by a `get_*_bytes` method for its workspace.
"""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tfm.engine import torch_attention, torch_gradients, torch_layers
from tfm.engine.memory import DEFAULT_LIMIT
from tfm.engine.settings import count_step
from tfm.engine.tiling import TileIndex, count_tokens, get_slice_length, group_by_bytes, split_into_tiles, split_range
from tfm.engine.torch_layers import as_dtype, linear
from tfm_kernels.attention_state import AttentionState, combine_states
from tfm_kernels.fallback import Cause, FallbackReason
from tfm_kernels.gradients import (
    BlockGradients,
    PostAttentionGradients,
    ProjectionGradients,
    get_post_attention_weights,
    get_projection_weights,
)
from tfm_kernels.layers import (
    Block,
    DenseKV,
    EightBitKV,
    Head,
    KVCache,
    Linear,
    Mlp,
    Norm,
    Norms,
    Projections,
    QueryScaling,
    Rope,
    select_first_heads,
)
from tfm_kernels.specs import cast, find_tensors, flatten_spec

UNLIMITED = sys.maxsize
WORKSPACE_DIVISOR = 4  # a tile's temporaries get a quarter of the memory limit, capped at `DEFAULT_LIMIT`
TENSORS_PER_TOKEN = 9  # at most: the tokens, and q, k, v and the result in two layouts
# 2 MiB of fp32 per tensor. Tiles sized for L2 instead of L3 were slower, because of PyTorch's per-call overhead.
CPU_ELEMENTS_PER_THREAD = 2**19
CPU_STREAMED_ROWS = 1024  # enough to amortize reading a column's summaries
CPU_CHECKSUM_BYTES = 2**19  # fits in the cache


class FewerKeyHeads(NamedTuple):
    """Tokens from `first_token` on (TabPFN's query rows) attend only to the first `key_heads` key heads."""

    first_token: int
    key_heads: int


def _pad_to_checksum_blocks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Flatten the tensors, and append zeros up to whole blocks, for elements of 16 bits or more."""
    element_count = sum(tensor.numel() for tensor in tensors)
    padding = tensors[0].new_zeros(-element_count % (2 * torch_layers.CHECKSUM_BLOCK_WORDS))
    return [*(tensor.detach().reshape(-1) for tensor in tensors), padding]


class TorchBackend:
    name = "torch"
    attention_precision = "exact"
    strict = False  # raise instead of falling back
    needs_graph = False  # the call is profitable only if a CUDA graph replays it
    max_uncast_tokens = -1  # up to this many tokens, reading weights of another dtype is faster than casting them

    def __init__(self, device: torch.device, dtype: torch.dtype, memory_limit: int) -> None:
        self.device = device
        self.dtype = dtype  # of the matrix products
        self.memory_limit = memory_limit

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def prepare[Spec](self, spec: Spec, token_count: int) -> Spec:
        """Return `spec`, cast to `self.dtype` if `token_count` justifies it. Copies last one call, so none is stale."""
        return spec if token_count <= self.max_uncast_tokens else cast(spec, self.dtype)

    def get_prepared_bytes(self, weights: Sequence[Tensor], token_count: int) -> int:
        if token_count <= self.max_uncast_tokens:
            return 0
        return sum(weight.numel() for weight in weights if weight.dtype != self.dtype) * self.dtype.itemsize

    def checksum(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return checksums that depend on every bit of `tensors` and on their order, without synchronizing."""
        buffers = flatten_spec(tensors).buffers
        if (groups := buffers.get(self.name)) is None:
            groups = [_pad_to_checksum_blocks(group) for group in self._group_for_checksum(tensors)]
            if all(tensor.is_contiguous() for tensor in tensors):  # else they are copies
                buffers[self.name] = groups
        return torch.cat([torch_layers.compute_checksum(group) for group in groups])

    def _group_for_checksum(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Tensor]]:
        return group_by_bytes(tensors, CPU_CHECKSUM_BYTES) if self.streamed_rows != UNLIMITED else [tensors]

    def get_checksum_bytes(self, tensors: Sequence[Tensor]) -> int:
        return 3 * max(sum(tensor.nbytes for tensor in group) for group in self._group_for_checksum(tensors))

    def get_residual_dtype(self, block: Block, input_dtype: torch.dtype) -> torch.dtype:
        """Return the block's output dtype. Under autocast a library's residual may be wider than `self.dtype`."""
        return torch.promote_types(input_dtype, torch.float32 if block.upcasts_residual else self.dtype)

    def check_block_support(self, block: Block) -> FallbackReason | None:
        """Return why `block` has no fused kernel, or None if it has one."""
        return FallbackReason(Cause.BACKEND_REQUESTED, (self.name,))

    def check_fusion(self, block: Block) -> FallbackReason | None:
        """Return why `block` runs as separate operations, or None if it runs in one kernel or around attention."""
        return self.check_block_support(block)

    def check_block_backward(self, block: Block, x: Tensor, source: Tensor) -> FallbackReason | None:
        """Return why `block_backward` has no kernel for these tokens, or None if it has one."""
        return FallbackReason(Cause.BLOCK_STRUCTURE, ("the Numba backend for a whole backward pass",))

    def check_int8_attention(self, head_dim: int) -> FallbackReason | None:
        """Return why long attention is exact, or None if it has 8-bit products."""
        return FallbackReason(Cause.INT8_ATTENTION, ("the Triton kernels",))

    # Tile sizes.

    @property
    def streamed_rows(self) -> int:
        """The maximum rows per chunk when a table's cells are streamed."""
        return CPU_STREAMED_ROWS if self.device.type == "cpu" else UNLIMITED

    def get_cache_tokens(self, block: Block) -> int:
        """Return how many tokens stay in the CPU cache from one operation to the next."""
        if self.device.type != "cpu":
            return UNLIMITED
        return max(1, CPU_ELEMENTS_PER_THREAD // block.width) * torch.get_num_threads()

    def get_tile_tokens(self, block: Block) -> int:
        """Return the tokens per tile of the unfused operations."""
        token_bytes = max(TENSORS_PER_TOKEN * block.width * self.dtype.itemsize, self._get_mlp_token_bytes(block))
        max_tokens = max(1, min(self.memory_limit, DEFAULT_LIMIT) // WORKSPACE_DIVISOR // token_bytes)
        return min(max_tokens, self.get_cache_tokens(block))

    def get_step_tokens(self, block: Block) -> int:
        """Return the maximum tokens per step of `block`. A fused kernel has no temporaries to bound."""
        return self.get_tile_tokens(block) if self.check_block_support(block) else UNLIMITED

    def get_max_tile_tokens(self, block: Block, sequences: int, length: int, whole_sequences: bool = False) -> int:
        max_tokens = self.get_tile_tokens(block)
        if length <= max_tokens or whole_sequences:
            return length * get_slice_length(sequences, max_tokens // max(length, 1))
        return get_slice_length(length, max_tokens)

    def _get_token_tiles(self, block: Block, x: Tensor) -> list[TileIndex]:
        """RoPE counts positions from a tile's start, so with RoPE no sequence is split."""
        min_tokens = 1 if block.rope is None else x.shape[-2]
        return list(split_into_tiles(x.shape[:-1], max(self.get_tile_tokens(block), min_tokens)))

    # Attention, norms and linear layers.

    def attend(
        self,
        q: Tensor,  # [..., queries, heads, head_dim]
        kv: KVCache,
        scale: float,
        scaling: QueryScaling | None = None,
        key_counts: Tensor | None = None,  # [...]
    ) -> Tensor:
        return self.attend_with_pytorch(None, q, kv, scale, scaling, key_counts)

    def attend_with_pytorch(
        self,
        preferred_kernel: str | None,  # a key of `torch_attention.CUDA_KERNELS`
        q: Tensor,
        kv: KVCache,
        scale: float,
        scaling: QueryScaling | None = None,
        key_counts: Tensor | None = None,
    ) -> Tensor:
        if q.numel() == 0 or kv.length == 0:
            return q * 0
        count_step("torch.attention")
        if scaling is not None:
            q = torch_layers.scale_queries(q, scaling, kv.length if key_counts is None else key_counts)
        key, value = kv.to_dense(q.dtype)
        return torch_attention.pytorch_attention(q, key, value, scale, key_counts, preferred_kernel)

    def create_empty_state(self, shape: Sequence[int]) -> AttentionState:
        """Return the attention state of an empty key set."""
        attention_output = torch.zeros(*shape, dtype=torch_layers.get_accumulator_dtype(self.dtype), device=self.device)
        return AttentionState(attention_output, attention_output.new_full(shape[:-1], -math.inf))

    @property
    def _max_scores(self) -> int:
        return min(self.memory_limit, DEFAULT_LIMIT) // 64

    def attend_partial(self, q: Tensor, kv: DenseKV, scale: float, key_counts: Tensor | None = None) -> AttentionState:
        """Attend, and also return the log-sum-exp: for a subset of the keys, or for a backward pass."""
        if q.numel() == 0 or kv.length == 0:
            return self.create_empty_state(q.shape)
        count_step("torch.attention")
        return torch_attention.compute_partial_attention(q, kv.key, kv.value, scale, self._max_scores, key_counts)

    def attend_shards(self, q: Tensor, shards: Iterable[DenseKV], scale: float) -> AttentionState:
        """Attend to the keys of all `shards`, of which there must be at least one."""
        return functools.reduce(combine_states, (self.attend_partial(q, shard, scale) for shard in shards))

    def attend_rows(self, q: Tensor, kv: DenseKV, scale: float, rope: Rope | None) -> Tensor:
        """Attend within very many, mostly short sequences, with optional RoPE."""
        if rope is not None:
            q = torch_layers.rotate(q, rope)
            kv = DenseKV(torch_layers.rotate(kv.key, rope), kv.value)
        return self.attend(q, kv, scale)

    def normalize(self, x: Tensor, norm: Norm | None, dtype: torch.dtype | None = None) -> Tensor:
        """Return `norm(x)` in `dtype` (default `self.dtype`), computed in the wider of that and `x.dtype`."""
        dtype = dtype or self.dtype
        if norm is not None:
            x = torch_layers.normalize(as_dtype(x, torch.promote_types(x.dtype, dtype)), norm)
        return as_dtype(x, dtype)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if not x.is_cpu or x.ndim != 2:
            return linear(x, layer)
        out = self.empty(len(x), len(layer.weight), dtype=x.dtype)  # a backend's own memory has fewer page faults
        weight, bias = as_dtype(layer.weight, x.dtype).T, as_dtype(layer.bias, x.dtype)
        return torch.mm(x, weight, out=out) if bias is None else torch.addmm(bias, x, weight, out=out)

    def swiglu(self, up: Tensor, gate: Tensor) -> Tensor:
        return F.silu(gate).mul_(up)

    def compute_mlp_hidden(self, x: Tensor, mlp: Mlp) -> Tensor:
        if mlp.gate is None:
            return torch_layers.activate(self.linear(x, mlp.up), mlp.activation)
        return self.swiglu(self.linear(x, mlp.up), self.linear(x, mlp.gate))

    def head(self, head: Head, x: Tensor, out: Tensor) -> None:
        out.copy_(self.linear(self.compute_mlp_hidden(self.normalize(x, head.norm), head.mlp), head.mlp.down))

    # Pre-attention steps.

    def _project_heads(
        self, block: Block, normed: Tensor, layer: Linear, rope: Rope | None, norm: Norm | None
    ) -> Tensor:
        heads = torch.unflatten(self.linear(normed, layer), -1, (-1, block.head_dim))
        return self.transform_heads(heads, rope, norm)

    def transform_heads(self, heads: Tensor, rope: Rope | None, norm: Norm | None) -> Tensor:
        return self.normalize(heads if rope is None else torch_layers.rotate(heads, rope), norm)

    def project_queries(self, block: Block, x: Tensor) -> Tensor:
        """Return the queries before QASSMax."""
        normed = self.normalize(x, block.attention_norms.before)
        return self._project_heads(block, normed, block.query, block.rope, block.query_norm)

    def project_scaled_queries(self, block: Block, x: Tensor, key_count: int) -> Tensor:
        """Return the queries after QASSMax, for attention over `key_count` keys in several shards."""
        q = self.project_queries(block, x)
        return q if block.scaling is None else torch_layers.scale_queries(q, block.scaling, key_count)

    def _project_tile_keys(self, block: Block, source: Tensor) -> DenseKV:
        normed = self.normalize(source, block.source_norm).contiguous()  # else each matmul would copy it
        return self._project_normed_keys(block, normed)

    def _project_normed_keys(self, block: Block, normed: Tensor) -> DenseKV:
        key = self._project_heads(block, normed, block.key, block.rope, block.key_norm)
        value = self._project_heads(block, normed, block.value, None, None)
        return DenseKV(key, value)

    def allocate_kv(self, block: Block, *tokens_shape: int) -> DenseKV:
        shape = (*tokens_shape, block.key_heads, block.head_dim)
        return DenseKV(self.empty(*shape), self.empty(*shape))

    def quantize_kv(self, kv: DenseKV) -> KVCache:
        """Return `kv` as attention reads it, for a cache: in 8 bits where attention has 8-bit products."""
        return kv

    def load_kv(self, kv: KVCache) -> KVCache:
        """Return a cached `kv` in a format that this backend's kernels read."""
        return kv.to_dense(self.dtype) if isinstance(kv, EightBitKV) else kv

    def get_kv_bytes(self, block: Block, tokens: int) -> int:
        return 2 * tokens * block.key_heads * block.head_dim * self.dtype.itemsize

    def project_queries_and_keys(self, block: Block, x: Tensor) -> Projections:
        normed = self.normalize(x, block.source_norm).contiguous()
        kv = self._project_normed_keys(block, normed)
        if not block.shares_norm:
            normed = self.normalize(x, block.attention_norms.before)
        return Projections(self._project_heads(block, normed, block.query, block.rope, block.query_norm), *kv)

    def project_keys(self, block: Block, source: Tensor) -> DenseKV:
        tiles = self._get_token_tiles(block, source)
        if len(tiles) == 1:
            return self._project_tile_keys(block, source)
        kv = self.allocate_kv(block, *source.shape[:-1])
        for tile in tiles:
            kv.key[tile], kv.value[tile] = self._project_tile_keys(block, source[tile])
        return kv

    # Post-attention steps.

    def add_branch(self, x: Tensor, branch: Tensor, norm: Norm | None, out: Tensor) -> None:
        """Write `norm(x + branch)` to `out`, computed in the wider of their dtypes."""
        if norm is None:
            torch.add(x, branch, out=out)
        else:
            out.copy_(torch_layers.normalize(x + branch, norm))

    def pre_mlp(self, x: Tensor, branch: Tensor, norm: Norm | None, down: Linear, out: Tensor) -> Tensor:
        """Return `norm(x + branch)`. Write `x + branch + down.bias` to `out`, where the last matmul accumulates."""
        summed = as_dtype(x, out.dtype) + branch
        out.copy_(summed if down.bias is None else summed + down.bias)
        return self.normalize(summed, norm)

    def _project_branch(self, hidden: Tensor, layer: Linear, norms: Norms, residual_dtype: torch.dtype) -> Tensor:
        branch = self.linear(hidden, layer)
        return branch if norms.on_branch is None else self.normalize(branch, norms.on_branch, residual_dtype)

    def post_attention_tile(self, block: Block, x: Tensor, attention_output: Tensor, out: Tensor) -> None:
        x = as_dtype(x, self.get_residual_dtype(block, x.dtype))
        branch = self._project_branch(
            as_dtype(attention_output.flatten(-2), self.dtype), block.output, block.attention_norms, x.dtype
        )
        if block.mlp is None:
            self.add_branch(x, branch, block.attention_norms.after, out)
        else:
            self.add_branch_and_mlp(block, block.mlp, x, branch, out)

    def add_branch_and_mlp(self, block: Block, mlp: Mlp, x: Tensor, branch: Tensor, out: Tensor) -> None:
        """Add attention's `branch`, which may be overwritten, and then the MLP's. `x` has the residual's dtype."""
        residual = branch if branch.dtype == x.dtype else self.empty(*x.shape, dtype=x.dtype)
        self.add_branch(x, branch, block.attention_norms.after, residual)
        hidden = self.compute_mlp_hidden(self.normalize(residual, block.mlp_norms.before), mlp)
        branch = self._project_branch(hidden, mlp.down, block.mlp_norms, x.dtype)
        self.add_branch(residual, branch, block.mlp_norms.after, out)

    def post_attention(self, block: Block, x: Tensor, attention_output: Tensor, out: Tensor) -> None:
        """Run the output projection, the residual additions and the MLP."""
        for tile in split_into_tiles(out.shape[:-1], self.get_tile_tokens(block)):
            self.post_attention_tile(block, x[tile], attention_output[tile], out[tile])

    def _get_mlp_token_bytes(self, block: Block) -> int:
        """Return the MLP's peak bytes per token: four tensors of `block.width`, and the hidden activations."""
        hidden = 0
        if block.mlp is not None:
            hidden_tensors = 2 if block.mlp.gate is None else 3
            hidden = hidden_tensors * block.mlp.hidden
        return (4 * block.width + hidden) * self.dtype.itemsize

    def get_post_attention_bytes(self, block: Block, sequences: int, length: int) -> int:
        return self.get_max_tile_tokens(block, sequences, length) * self._get_mlp_token_bytes(block)

    # Whole blocks.

    def cross_block(
        self,
        block: Block,
        x: Tensor,
        kv: KVCache,
        out: Tensor,
        embedding: Linear | None = None,  # if set, it projects the features in `x` to tokens
        key_counts: Tensor | None = None,  # [...]
        fewer_heads: FewerKeyHeads | None = None,
    ) -> None:
        """Run `block` on `x`, attending to the already projected `kv`."""
        if out.numel() == 0:
            return
        if embedding is None and fewer_heads is None and count_tokens(x) <= self.get_tile_tokens(block):
            # One tile. Slicing its tensors would take as long as a small call's kernels.
            attention_output = self.attend(self.project_queries(block, x), kv, block.scale, block.scaling, key_counts)
            self.post_attention_tile(block, x, attention_output, out)
            return
        for tile in self._get_token_tiles(block, x):
            sequences, positions = tile[:-1], tile[-1]
            tokens = x[tile] if embedding is None else linear(x[tile], embedding)
            tile_kv = kv.select(sequences)
            counts = None if key_counts is None else key_counts[sequences]
            q, tile_out = self.project_queries(block, tokens), out[tile]
            segments = [(slice(None), tile_kv)]
            if fewer_heads is not None and positions.stop > fewer_heads.first_token:
                split = max(0, fewer_heads.first_token - positions.start)
                trailing = slice(split, None), select_first_heads(tile_kv, fewer_heads.key_heads)
                segments = [(slice(split), tile_kv), trailing] if split else [trailing]
            results = [
                self.attend(q[..., rows, :, :], keys, block.scale, block.scaling, counts) for rows, keys in segments
            ]
            del q
            for rows, _ in segments:
                self.post_attention_tile(block, tokens[..., rows, :], results.pop(0), tile_out[..., rows, :])

    def get_cross_block_bytes(self, block: Block, sequences: int, length: int, key_count: int) -> int:
        tokens = self.get_max_tile_tokens(block, sequences, length)
        return tokens * self._get_mlp_token_bytes(block)  # attention needs less

    def _attend_self(self, block: Block, x: Tensor, query_count: int) -> Tensor:
        if query_count == x.shape[-2]:
            q, key, value = self.project_queries_and_keys(block, x)
        else:
            q, (key, value) = self.project_queries(block, x[..., :query_count, :]), self.project_keys(block, x)
        if block.scaling is not None:
            return self.attend(q, DenseKV(key, value), block.scale, block.scaling)
        return self.attend_rows(q, DenseKV(key, value), block.scale, None)

    def self_block(self, block: Block, x: Tensor, out: Tensor) -> None:
        """Run `block` with self-attention. If `out` is shorter than `x`, only that many leading tokens are queries."""
        if out.numel() == 0:
            return
        query_count, length = out.shape[-2], x.shape[-2]
        tile_tokens = self.get_tile_tokens(block)
        must_split = length > tile_tokens and block.rope is None
        uses_kv_cache = must_split or self.check_block_support(block) is None
        for tile in split_into_tiles(x.shape[:-2], tile_tokens // length):
            if uses_kv_cache:
                self.cross_block(block, x[tile][..., :query_count, :], self.project_keys(block, x[tile]), out[tile])
            else:
                sequences = x[tile].contiguous() if self.check_fusion(block) else x[tile]
                attention_output = self._attend_self(block, sequences, query_count)
                self.post_attention_tile(block, sequences[..., :query_count, :], attention_output, out[tile])

    def get_self_block_bytes(self, block: Block, sequences: int, length: int) -> int:
        tokens = self.get_max_tile_tokens(block, sequences, length, whole_sequences=True)
        if self.check_block_support(block) is None:
            return self.get_kv_bytes(block, tokens)
        attention_bytes = 6 * block.width * self.dtype.itemsize
        return tokens * max(attention_bytes, self._get_mlp_token_bytes(block))

    def self_blocks(self, blocks: Sequence[Block], x: Tensor, out: Tensor) -> None:
        """Run `self_block` for each of `blocks`. `x` may be overwritten, and only the last block writes `out`."""
        *inner, last = blocks
        if any(self.check_fusion(block) for block in blocks):
            x = x.contiguous()  # once, instead of in every block
        for block in inner:
            self.self_block(block, x, x)
        self.self_block(last, x, out)

    def attend_inducing(self, block: Block, q: Tensor, cells: Tensor) -> AttentionState:
        """Attend from shared, scaled queries `[points, heads, head_dim]` to each column of `cells`."""
        shape = (*cells.shape[:-2], *q.shape)
        if cells.numel() == 0:
            return self.create_empty_state(shape)
        tile_tokens, row_count, point_count = self.get_tile_tokens(block), cells.shape[-2], len(q)

        def attend_columns(columns: Tensor) -> AttentionState:
            row_slices = split_range(row_count, max(tile_tokens, point_count))
            shards = (self.project_keys(block, columns[..., rows, :]) for rows in row_slices)
            return self.attend_shards(q.expand(*columns.shape[:-2], *q.shape), shards, block.scale)

        groups = list(split_into_tiles(cells.shape[:-2], tile_tokens // max(row_count, point_count)))
        if len(groups) == 1:
            return attend_columns(cells)
        result = self.create_empty_state(shape)
        for tile in groups:
            result.output[tile], result.lse[tile] = attend_columns(cells[tile])
        return result

    def get_inducing_attention_bytes(self, block: Block, sequences: int, points: int) -> int:
        """Return the result's bytes. A tile's keys need less memory than the cell step that follows."""
        return sequences * points * block.width * torch_layers.get_accumulator_dtype(self.dtype).itemsize

    # Backward steps, on inputs that are not empty.

    def attend_backward(
        self,
        q: Tensor,
        kv: DenseKV,
        attention_output: Tensor,
        lse: Tensor,
        attention_grad: Tensor,
        scale: float,
        key_counts: Tensor | None,
    ) -> Projections:
        """Return the gradients of `q` and `kv`, from the results of `attend_partial`."""
        count_step("torch.attention")
        state = AttentionState(attention_output, lse)
        return torch_attention.compute_attention_gradients(
            q, *kv, state, attention_grad, scale, self._max_scores, key_counts
        )

    def project_backward(
        self, block: Block, x: Tensor, heads_grad: Tensor, value_grad: Tensor | None, with_weights: bool
    ) -> ProjectionGradients:
        """Backpropagate through `project_keys`, or without `value_grad` through `project_queries`."""
        project = torch_gradients.project_queries if value_grad is None else torch_gradients.project_keys
        grads = [heads_grad] if value_grad is None else [heads_grad, value_grad]
        weights = get_projection_weights(block, value_grad is not None) * with_weights
        _, backpropagate = torch_gradients.record_graph(functools.partial(project, self.dtype), block, [x], weights)
        return ProjectionGradients._make(backpropagate(*grads))

    def post_attention_backward(
        self, block: Block, x: Tensor, attention_output: Tensor, out_grad: Tensor, with_weights: bool
    ) -> PostAttentionGradients:
        function = functools.partial(torch_gradients.post_attention, out_grad.dtype)
        weights = get_post_attention_weights(block) * with_weights
        _, backpropagate = torch_gradients.record_graph(function, block, [x, attention_output], weights)
        return PostAttentionGradients._make(backpropagate(out_grad))

    def block_backward(
        self,
        block: Block,
        x: Tensor,
        source: Tensor,  # [..., keys, width]
        out_grad: Tensor,
        key_counts: Tensor | None,  # [...]
        is_prefix: bool,  # `source` is the leading tokens of `x`, so add its gradient to theirs
        with_weights: bool,
        out: Tensor,  # receives the gradient of `x`
    ) -> BlockGradients:
        """Recompute a whole block, and backpropagate through it."""
        source_grad = self.empty(*(0,) if is_prefix else source.shape, dtype=source.dtype)
        weights, total = find_tensors(block) * with_weights, None
        for tile in split_into_tiles(x.shape[:-2], self.get_tile_tokens(block) // max(x.shape[-2], source.shape[-2])):
            counts = None if key_counts is None else key_counts[tile]
            function = functools.partial(torch_gradients.apply_block, self.dtype, out_grad.dtype, key_counts=counts)
            _, backpropagate = torch_gradients.record_graph(function, block, [x[tile], source[tile]], weights)
            out[tile], tile_grad, vector = backpropagate(out_grad[tile])
            if is_prefix:
                out[tile][..., : source.shape[-2], :] += tile_grad
            else:
                source_grad[tile] = tile_grad
            total = vector if total is None else total.add_(vector)
        assert total is not None
        return BlockGradients(source_grad, total)

"""Kernel arguments: tensors and layers as named tuples of addresses, sizes and flags.

An `ABSENT` field is packed as zeros, so an absent layer has `outputs == 0` and an absent tensor `address == 0`.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import UnsupportedInputError, layers
from tfm_kernels.cpu.lanes import CACHE_LINE, GEMM_TOKENS, HAS_BF16_DOT, LANES, Panel
from tfm_kernels.cpu.sizes import (
    BLOCK_N,
    FEW_TOKENS,
    MAX_BLOCK_K,
    MAX_GEMV_TOKENS,
    MAX_ROUNDED_INPUTS,
    MIN_GEMV_INPUTS_PER_TOKEN,
    get_hidden_chunk,
)
from tfm_kernels.recorder import make_contiguous

ABSENT: Any = None
FLOATS = (torch.float32, torch.bfloat16)


class Pointer(NamedTuple):
    """An address within a tensor, which a plan relocates for each run."""

    tensor: Tensor
    address: int


class TensorView(NamedTuple):
    """A tensor `[outer, inner, tokens, heads, channels]` of fp32, bf16 or int8, with strides in bytes."""

    address: int
    element_bytes: int
    inner_count: int
    length: int
    outer_stride: int
    inner_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int


class Linear(NamedTuple):
    weight: int  # contiguous fp32 or bf16
    element_bytes: int
    bias: int
    outputs: int
    inputs: int
    block_k: int  # inputs per accumulation
    use_bf16: bool  # multiply in bf16; rows of an fp32 weight are rounded on the fly
    use_gemv: bool  # use dot products, with channels in the lanes


class Norm(NamedTuple):
    present: bool
    centered: bool
    weight: int
    bias: int
    eps: float


class Norms(NamedTuple):
    before: Norm
    on_branch: Norm
    after: Norm


class Mlp(NamedTuple):
    up: Linear
    down: Linear
    gate: Linear
    relu: bool
    gelu_tanh: bool


class Rope(NamedTuple):
    inv_freq: int
    interleaved: bool


class QueryScaling(NamedTuple):
    present: bool
    slopes: int
    scale: Mlp
    gate: Mlp
    factors: Panel  # [head_dim + 1, LANES]
    gates: Panel


class Workspace(NamedTuple):
    """The layers' scratch for one job."""

    addresses: Panel  # of one vector's tokens
    ones: Panel
    pairs: Panel  # a GEMM's input as bf16 pairs
    transposed: Panel  # a GEMV's input, [tokens, inputs]
    hidden_chunk: int  # MLP hidden channels materialized at a time
    hidden: Panel
    gates: Panel


class Softmax(NamedTuple):
    """Attention parameters and scratch."""

    heads: int
    key_heads: int
    head_dim: int
    scale: float  # in base 2
    use_bf16: bool
    scores: Panel  # [BLOCK_N, GEMM_TOKENS]
    row_scale: Panel  # [1, GEMM_TOKENS]
    new_row_max: Panel  # [1, GEMM_TOKENS]
    query_pairs: Panel
    key_pairs: Panel
    value_pairs: Panel


def get_cpu_address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not tensor.is_cpu or (address == 0 and tensor.numel() > 0):
        raise UnsupportedInputError(f"the CPU kernels cannot read a {type(tensor).__name__} on {tensor.device}")
    return address


def pad_to_lanes(tokens: int) -> int:
    return -(-tokens // LANES) * LANES


def get_panel_stride(tokens: int) -> int:
    """Return the channel stride in bytes, padded so that a vector can start at any token."""
    lines = math.ceil(4 * (pad_to_lanes(tokens) + LANES) / CACHE_LINE)
    return (lines | 1) * CACHE_LINE  # an odd line count spreads the channels over all cache sets


class Packer:
    """Packs the arguments of one launch, and lays out each thread's scratch."""

    def __init__(self, dtype: torch.dtype, tensors: Mapping[str, Any], views: dict[str, Tensor]) -> None:
        """`views` are this launch's slices of `tensors`, with two batch dimensions."""
        self.use_bf16 = HAS_BF16_DOT and dtype == torch.bfloat16  # else bf16 is upcast and multiplied in fp32
        self.tensors = tensors
        self.views = views
        self.constants: list[Tensor] = []
        self.gemv_inputs = 0  # of the widest GEMV layer
        self.scratch_bytes = 0

    def pack_weight(self, tensor: Tensor, dtype: torch.dtype) -> Any:  # a `Pointer`, for an address field
        tensor = make_contiguous(tensor, dtype)
        return Pointer(tensor, get_cpu_address(tensor))

    def pack_constant(self, tensor: Tensor) -> int:
        """Return the address of a table that depends only on layouts, and keep it alive."""
        self.constants.append(tensor)
        return tensor.data_ptr()

    def pack_floats(self, tensor: Tensor | None, count: int) -> int:
        if tensor is None:
            return 0
        if tensor.numel() != count:
            raise UnsupportedInputError(
                f"expected a weight of {count} elements, got one of shape {tuple(tensor.shape)}"
            )
        return self.pack_weight(tensor, torch.float32)

    def pack_tensor(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> TensorView:
        """Check the view `name` against `shape`, which may omit the head dimension, and pack it."""
        view = self.views.get(name)
        if view is None:
            return ABSENT
        if view.shape != shape or view.dtype not in dtypes:
            raise UnsupportedInputError(
                f"expected {name} to be {shape} of {dtypes}, got {tuple(view.shape)} of {view.dtype}"
            )
        size = view.element_size()
        strides = [size * stride for stride in view.stride()]
        if len(shape) == 4:
            strides.insert(3, 0)
        address: Any = Pointer(self.tensors[name], get_cpu_address(view))
        return TensorView(address, size, shape[1], shape[2], *strides)

    def pack_linear(
        self, layer: layers.Linear | None, outputs: int, inputs: int, tokens: int, may_round: bool = True
    ) -> Linear:
        """`tokens` counts the whole launch, so that the chosen algorithm is independent of the thread count."""
        if layer is None:
            return ABSENT
        weight = layer.weight
        if weight.shape != (outputs, inputs) or inputs == 0:
            raise UnsupportedInputError(f"expected a weight of shape {(outputs, inputs)}, got {tuple(weight.shape)}")
        is_bf16 = weight.dtype == torch.bfloat16
        use_gemv = tokens <= min(MAX_GEMV_TOKENS, inputs // MIN_GEMV_INPUTS_PER_TOKEN) and inputs % LANES == 0
        # A single vector of tokens is memory-bound, so rounding to bf16 gains nothing.
        should_round = may_round and tokens > LANES and inputs % (2 * LANES) == 0 and inputs <= MAX_ROUNDED_INPUTS
        use_bf16 = self.use_bf16 and not use_gemv and (inputs % 2 == 0 if is_bf16 else should_round)
        dtype = torch.bfloat16 if is_bf16 and (use_bf16 or use_gemv) else torch.float32
        if use_gemv:
            self.gemv_inputs = max(self.gemv_inputs, inputs)
        bias = self.pack_floats(layer.bias, outputs)
        block_k = inputs if use_bf16 or tokens <= FEW_TOKENS else min(inputs, MAX_BLOCK_K)
        return Linear(
            self.pack_weight(weight, dtype), dtype.itemsize, bias, outputs, inputs, block_k, use_bf16, use_gemv
        )

    def pack_norm(self, layer: layers.Norm | None, channels: int) -> Norm:
        if layer is None:
            return ABSENT
        weight, bias = self.pack_floats(layer.weight, channels), self.pack_floats(layer.bias, channels)
        return Norm(True, layer.centered, weight, bias, layer.eps)

    def pack_norms(self, norms: layers.Norms, channels: int) -> Norms:
        return Norms._make(self.pack_norm(norm, channels) for norm in norms)

    def pack_mlp(self, layer: layers.Mlp | None, outputs: int, inputs: int, tokens: int, may_round: bool = True) -> Mlp:
        if layer is None:
            return ABSENT
        return Mlp(
            up=self.pack_linear(layer.up, layer.hidden, inputs, tokens, may_round),
            down=self.pack_linear(layer.down, outputs, layer.hidden, tokens, may_round),
            gate=self.pack_linear(layer.gate, layer.hidden, inputs, tokens, may_round),
            relu=layer.activation == "relu",
            gelu_tanh=layer.activation == "gelu_tanh",
        )

    def pack_rope(self, layer: layers.Rope | None, head_dim: int) -> Rope:
        if layer is None:
            return ABSENT
        return Rope(self.pack_floats(layer.inv_freq, head_dim // 2), layer.layout == "interleaved")

    def pack_scaling(
        self, layer: layers.QueryScaling | None, heads: int, head_dim: int, queries: int, job_queries: int
    ) -> QueryScaling:
        if layer is None:
            return ABSENT
        slopes = self.pack_floats(layer.scale, heads) if isinstance(layer.scale, Tensor) else 0
        scale = ABSENT if isinstance(layer.scale, Tensor) else self.pack_mlp(layer.scale, heads * head_dim, 1, tokens=1)
        gate = self.pack_mlp(layer.gate, head_dim, head_dim, queries, may_round=False)
        factors, gates = self.allocate_panel(head_dim + 1, LANES), self.allocate_panel(head_dim, job_queries)
        return QueryScaling(True, slopes, scale, gate, factors, gates)

    def allocate_panel(self, channels: int, tokens: int) -> Panel:
        offset, panel_stride = self.scratch_bytes, get_panel_stride(tokens)
        self.scratch_bytes += channels * panel_stride
        return offset, panel_stride

    def allocate_dense_panel(self, rows: int, columns: int) -> Panel:
        """Allocate without padding, for a panel whose vectors start only at multiples of `LANES`."""
        return self.allocate_panel(1, rows * columns)[0], 4 * columns

    def allocate_workspace(self, tokens: int, job_tokens: int, max_inputs: int, *mlps: layers.Mlp | None) -> Workspace:
        """Call after packing all layers of the launch, which sets `gemv_inputs`."""
        present_mlps = [mlp for mlp in mlps if mlp is not None]
        hidden = get_hidden_chunk(max((mlp.hidden for mlp in present_mlps), default=0), tokens)
        is_gated = any(mlp.gate is not None for mlp in present_mlps)
        return Workspace(
            addresses=self.allocate_panel(1, 2 * LANES),
            ones=self.allocate_panel(1, job_tokens),
            pairs=self.allocate_panel(max(max_inputs, hidden) // 2 if self.use_bf16 else 0, job_tokens),
            transposed=self.allocate_panel(MAX_GEMV_TOKENS if self.gemv_inputs else 0, self.gemv_inputs),
            hidden_chunk=hidden,
            hidden=self.allocate_panel(hidden, job_tokens),
            gates=self.allocate_panel(hidden if is_gated else 0, job_tokens),
        )

    def pack_softmax(self, heads: int, key_heads: int, head_dim: int, scale: float) -> Softmax:
        if heads % key_heads:
            raise UnsupportedInputError(f"expected heads to be a multiple of key_heads={key_heads}, got {heads}")
        use_bf16 = self.use_bf16 and head_dim % 2 == 0
        pairs = head_dim // 2 if use_bf16 else 0
        return Softmax(
            heads=heads,
            key_heads=key_heads,
            head_dim=head_dim,
            scale=scale / math.log(2),
            use_bf16=use_bf16,
            scores=self.allocate_panel(BLOCK_N, GEMM_TOKENS),
            row_scale=self.allocate_panel(1, GEMM_TOKENS),
            new_row_max=self.allocate_panel(1, GEMM_TOKENS),
            query_pairs=self.allocate_panel(pairs, GEMM_TOKENS),
            key_pairs=self.allocate_panel(pairs, BLOCK_N),
            value_pairs=self.allocate_panel(2 * pairs, BLOCK_N // 2),
        )


def get_scaling_mlps(scaling: layers.QueryScaling | None) -> list[layers.Mlp]:
    return [layer for layer in scaling or () if isinstance(layer, layers.Mlp)]

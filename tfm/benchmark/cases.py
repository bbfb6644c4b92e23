"""Benchmark cases: one operation or block at one shape, with its inputs and its tfm and PyTorch implementations."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tfm.nn
from tfm import engine, ops
from tfm.benchmark.weights import build_seeded
from tfm.engine.tiling import count_tokens
from tfm.models.specs import extract_transformer_block
from tfm.runtime import library_calls, spec_cache, training
from tfm.tolerance import Parity, compute_relative_error, parity
from tfm_kernels.cpu.sizes import MAX_SPLIT_BLOCK_TOKENS
from tfm_kernels.gpu.limits import BLOCK_WIDTH, MAX_SPLIT_WIDTH
from tfm_kernels.kernel import INT8_MAX_RELATIVE_ERROR
from tfm_kernels.layers import Layout, QuantizedKV

TILE_QUERIES, WARP_QUERIES = 128, 16
INT8_SCALE = 1 / 32  # a power of two, so that int8 keys are exact in every dtype


def queries_of_every_warp(query_count: int) -> list[int]:
    """Return one query index per warp, each at a different offset, in the first, middle and last tiles."""
    offsets = range(0, TILE_QUERIES, WARP_QUERIES + 1)
    starts = (0, query_count // 2 // TILE_QUERIES * TILE_QUERIES, max(0, query_count - TILE_QUERIES))
    return sorted({min(start + offset, query_count - 1) for start in starts for offset in offsets} | {query_count - 1})


class Problem(NamedTuple):
    reference: nn.Module
    inputs: tuple[Tensor, ...]  # the first dimension is the batch
    run: Callable[..., Tensor]  # tfm's implementation, called as run(reference, *inputs)
    has_rope: bool  # with RoPE, dropping a query would shift the positions of the others
    attention_precision: str = "exact"

    @torch.no_grad()
    def run_tfm(self) -> Tensor:
        with tfm.attention_precision(self.attention_precision):
            return self.run(self.reference, *self.inputs)

    @torch.no_grad()
    def pytorch(self) -> Tensor:
        return self.reference(*self.inputs)

    @torch.no_grad()
    def parity(self, last: int | None = None) -> Parity:
        """Compare with float64. To bound its memory, `last` limits that to some queries of the last sequences."""
        actual, inputs = self.run_tfm(), self.inputs
        if last is not None:
            queries = actual.shape[1]
            sequences = max(last, 2 * TILE_QUERIES // queries)  # short ones share a tile
            actual, inputs = actual[-sequences:], tuple(x[-sequences:] for x in inputs)
            if not self.has_rope:
                indices = queries_of_every_warp(queries)
                actual, inputs = actual[:, indices], (inputs[0][:, indices], *inputs[1:])
        exact = copy.deepcopy(self.reference).double()(*(x.double() if x.is_floating_point() else x for x in inputs))
        if self.attention_precision == "int8":
            return Parity(compute_relative_error(actual, exact), 0.0, INT8_MAX_RELATIVE_ERROR)
        return parity(actual, self.reference(*inputs), exact)


def _sample_normal(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device, dtype=dtype) for shape in shapes]


class PlainAttention(nn.Module):
    """The PyTorch baseline: RoPE or query scaling, then `scaled_dot_product_attention`."""

    def __init__(self, rope: tfm.nn.RotaryEmbedding | None, scaling: tfm.nn.QASSMax | None) -> None:
        super().__init__()
        self.rope, self.scaling = rope, scaling

    def forward(self, q: Tensor, k: Tensor, v: Tensor, counts: Tensor | None = None) -> Tensor:
        if counts is not None:
            tables = zip(q.split(1), k.split(1), v.split(1), counts.tolist(), strict=True)
            return torch.cat([self.forward(q, k[:, :n], v[:, :n]) for q, k, v, n in tables])
        if self.rope is not None:
            q, k = self.rope(q), self.rope(k)
        if self.scaling is not None:
            q = self.scaling(q, k.shape[1])
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


@dataclass(frozen=True)
class AttentionCase:
    operation: str  # "induced", "rope" or "context"
    batch: int
    queries: int
    keys: int
    heads: int = 8
    head_dim: int = 16
    key_heads: int | None = None
    layout: Layout = "split_half"
    qassmax: bool = True
    per_table: bool = False  # each table has its own number of context rows
    int8: bool = False  # the keys and values are quantized
    attention_precision: str = "exact"
    sharpness: float = 1.0  # roughly the scores' standard deviation

    def __str__(self) -> str:
        tags = [self.layout] * (self.operation == "rope") + ["per table"] * self.per_table
        tags += ["sharp"] * (self.sharpness > 4) + ["shared keys"] * (self.key_heads is not None)
        tags += ["int8"] * self.int8 + ["8-bit products"] * (self.attention_precision == "int8")
        size = f"{self.batch}x{self.queries}x{self.keys}, {self.heads} heads of {self.head_dim}"
        return ", ".join([f"{self.operation} {size}", *tags])

    def get_kernel_name(self, backend: str) -> str:
        if self.attention_precision == "int8":
            return "int8_attention"
        return "rope" if self.operation == "rope" else "attention"

    def has_kernel(self, backend: str, dtype: torch.dtype) -> bool:
        if self.attention_precision == "exact":
            return True
        return backend == "triton" and (not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9))

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.queries * self.keys * self.heads * self.head_dim

    @property
    def elements_moved(self) -> int:
        return 2 * self.batch * (self.queries * self.heads + self.keys * (self.key_heads or self.heads)) * self.head_dim

    def _create_reference(self) -> PlainAttention:
        if self.operation == "rope":
            return PlainAttention(tfm.nn.RotaryEmbedding(self.head_dim, self.layout), None)
        return PlainAttention(None, tfm.nn.QASSMax(self.head_dim, self.heads) if self.qassmax else None)

    def _run(self, reference: Any, q: Tensor, k: Tensor, v: Tensor, counts: Tensor | None = None) -> Tensor:
        if self.operation == "rope":
            return ops.rope_attention(q, k, v, reference.rope.inv_freq, layout=self.layout)
        scaling = None if reference.scaling is None else reference.scaling.describe()
        if self.int8:
            scales = k.new_full((len(k), 1, *k.shape[2:]), INT8_SCALE)
            key, value = ((x / INT8_SCALE).to(torch.int8) for x in (k, v))
            kv = QuantizedKV(key, value, scales, scales)
            backend = engine.create_backend(engine.choose_route(q.device, q.dtype), q.device, q.dtype)
            return backend.attend(q, kv, self.head_dim**-0.5, scaling)
        if self.operation == "induced":
            return ops.induced_attention(q[0], k, v, scaling=scaling)
        return ops.context_attention(q, k, v, counts, scaling=scaling)

    def build(self, device: torch.device, dtype: torch.dtype) -> Problem:
        keys = (self.batch, self.keys, self.key_heads or self.heads, self.head_dim)
        queries = (1 if self.operation == "induced" else self.batch, self.queries, self.heads, self.head_dim)
        q, k, v = _sample_normal(device, dtype, queries, keys, keys)
        if self.int8:
            k, v = (x.div_(INT8_SCALE).round_().clamp_(-127, 127).mul_(INT8_SCALE) for x in (k, v))
        inputs = [q.mul_(self.sharpness).expand(self.batch, -1, -1, -1), k, v]
        if self.per_table:
            inputs.append(torch.linspace(self.keys, 1, self.batch, device=device).long())
        return Problem(
            build_seeded(self._create_reference).to(device, dtype),
            tuple(inputs),
            self._run,
            self.operation == "rope",
            self.attention_precision,
        )


@dataclass(frozen=True)
class BlockCase:
    step: str  # "summary", "cell", "row" or "icl"
    batch: int
    queries: int
    keys: int
    width: int = 128
    heads: int = 8
    sharpness: float = 2.0

    def __str__(self) -> str:
        sharp = ", sharp" * (self.sharpness > 4)
        width = f", width {self.width}" * self._is_split_on_gpu
        return f"{self.step} block {self.batch}x{self.queries}x{self.keys}, {self.heads} heads{width}{sharp}"

    @property
    def _has_few_tokens(self) -> bool:
        return self.batch * self.queries <= 16

    @property
    def _is_split_on_gpu(self) -> bool:
        return self.step == "row" and BLOCK_WIDTH != self.width <= MAX_SPLIT_WIDTH

    def get_kernel_name(self, backend: str) -> str:
        if self._is_split_on_gpu and backend == "triton":
            return "finish"
        if self.step == "icl" and backend == "triton":
            return "linear" if self._has_few_tokens else "norm"
        if self.step == "icl" and self.batch * self.queries > MAX_SPLIT_BLOCK_TOKENS:
            return "finish"
        return "summary" if self.step == "summary" else "block"

    def has_kernel(self, backend: str, dtype: torch.dtype) -> bool:
        """Return whether `backend` has the kernel in `dtype`. Triton's whole-block kernels are 16-bit only."""
        has_fp32_kernel = self._is_split_on_gpu or (self.step == "icl" and not self._has_few_tokens)
        return backend != "triton" or has_fp32_kernel or dtype != torch.float32

    @property
    def flops(self) -> int:
        projections = (6 * self.queries + 2 * self.keys) * self.width**2
        return 2 * self.batch * (projections + 2 * self.queries * self.keys * self.width)

    @property
    def elements_moved(self) -> int:
        return self.batch * (max(self.queries, self.keys) + self.queries) * self.width

    def _create_reference(self) -> nn.Module:
        rope = tfm.nn.RotaryEmbedding(self.width // self.heads) if self.step == "row" else None
        return tfm.nn.TransformerBlock(self.width, self.heads, rope, qassmax=self.step in ("summary", "icl"))

    def _run(self, reference: nn.Module, x: Tensor, source: Tensor) -> Tensor:
        backend = engine.create_backend(engine.choose_route(x.device, x.dtype), x.device, x.dtype, count_tokens(source))
        block = extract_transformer_block(reference)
        if self.step == "row":
            return library_calls.run_row_block(backend, block, source, self.queries)
        if self.step == "summary":
            return library_calls.run_inducing_block(backend, block, x[0], source)
        return library_calls.run_cross_block(backend, block, x, source)

    def build(self, device: torch.device, dtype: torch.dtype) -> Problem:
        queries = (1 if self.step in ("summary", "row") else self.batch, self.queries, self.width)
        x, source = _sample_normal(device, dtype, queries, (self.batch, self.keys, self.width))
        x = source[:, : self.queries] if self.step == "row" else x.expand(self.batch, -1, -1)
        reference = build_seeded(self._create_reference, sharpness=self.sharpness).to(device, dtype)
        return Problem(reference, (x, source), self._run, self.step == "row")


class BlockGradients(nn.Module):
    """Returns the gradients of a block's inputs and weights, as one row."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    @torch.enable_grad()
    def forward(self, x: Tensor, source: Tensor, run: Callable[..., Tensor] | None = None) -> Tensor:
        inputs = [tokens.detach().requires_grad_() for tokens in (x, source)]
        out = self.block(*inputs) if run is None else run(self.block, *inputs)
        grads = torch.autograd.grad(out, [*inputs, *self.parameters()], x.flip(-1))
        return torch.cat([grad.flatten() for grad in grads])[None]


@dataclass(frozen=True)
class GradientCase(BlockCase):
    def __str__(self) -> str:
        return f"gradients of a {super().__str__()}"

    def get_kernel_name(self, backend: str) -> str:
        return "attention_backward"

    def has_kernel(self, backend: str, dtype: torch.dtype) -> bool:
        return True

    def _run(self, reference: nn.Module, x: Tensor, source: Tensor) -> Tensor:
        backend = engine.create_backend(engine.choose_route(x.device, x.dtype), x.device, x.dtype, count_tokens(source))
        block = spec_cache.call_differentiably(extract_transformer_block, reference)
        return training.run_block(backend, block, x, source)

    def build(self, device: torch.device, dtype: torch.dtype) -> Problem:
        block, (x, source), *_ = super().build(device, dtype)
        return Problem(
            BlockGradients(block), (x[None], source[None]), functools.partial(nn.Module.__call__, run=self._run), True
        )


@dataclass(frozen=True)
class WholeGradientCase(GradientCase):
    """Has enough sequences for the CPU's whole-block backward kernel at any thread count."""

    def get_kernel_name(self, backend: str) -> str:
        return "block_backward"

    def has_kernel(self, backend: str, dtype: torch.dtype) -> bool:
        return backend == "numba"


Case = AttentionCase | BlockCase

# Small enough for the interpreter, and covers every kernel and route with flat and sharp softmax. Sharp cases
# need hundreds of queries for a stable error, which comes from the few whose top scores nearly tie.
QUICK: list[Case] = [
    AttentionCase("induced", 2, 40, 1100, heads=2),
    AttentionCase("induced", 8, 16, 300, heads=4, head_dim=24, sharpness=30),
    AttentionCase("rope", 11, 12, 12, heads=2),
    AttentionCase("rope", 33, 4, 45, heads=2, head_dim=24, sharpness=10),
    AttentionCase("rope", 1, 150, 150, heads=1, layout="interleaved"),
    AttentionCase("context", 3, 70, 90, heads=2, head_dim=64, key_heads=1, per_table=True),
    AttentionCase("context", 2, 2, 300, heads=4, head_dim=32, key_heads=2),
    AttentionCase("context", 1, 380, 2200, heads=1, head_dim=64, sharpness=30),
    AttentionCase("context", 3, 8, 200, heads=4, head_dim=64, key_heads=1, int8=True),
    AttentionCase("context", 1, 20, 2100, heads=1, head_dim=64, qassmax=False, attention_precision="int8"),
    BlockCase("row", 3, 20, 20, width=192, heads=3),
    BlockCase("icl", 2, 3, 150, width=256, heads=4),
    BlockCase("summary", 2, 128, 150),
    BlockCase("cell", 1, 140, 128, sharpness=5),
    BlockCase("row", 9, 17, 17),
    BlockCase("row", 9, 4, 17, heads=4),
    BlockCase("row", 3, 4, 50),
    BlockCase("row", 1, 135, 135),
    BlockCase("icl", 1, 40, 30, width=288, heads=6),
    GradientCase("row", 3, 20, 20, heads=2),
    GradientCase("summary", 1, 70, 150, heads=4),
    WholeGradientCase("row", 2048, 3, 3, width=32, heads=2),
]

# What TabICLv2 launches on a table of 20,000 rows by 100 columns, and on narrower, wider and cached ones.
MODEL_SIZES: list[Case] = [
    AttentionCase("context", 1, 20_000, 16_384, head_dim=64),
    AttentionCase("context", 8, 1200, 1000, head_dim=64),
    AttentionCase("context", 1, 4, 100_000, head_dim=64),
    AttentionCase("induced", 100, 128, 16_384),
    AttentionCase("rope", 20_000, 104, 104),
    AttentionCase("rope", 60_000, 14, 14),
    AttentionCase("rope", 20_000, 4, 104),
    BlockCase("summary", 100, 128, 16_384),
    BlockCase("cell", 100, 20_000, 128),
    BlockCase("row", 20_000, 104, 104),
    BlockCase("row", 20_000, 4, 104),
    BlockCase("row", 60_000, 4, 14),
    BlockCase("row", 4000, 504, 504),
    BlockCase("row", 4000, 4, 504),
    BlockCase("icl", 1, 20_000, 16_384, width=512),
]

# What the other libraries launch, and the same attention in the other precisions. These also have fp32 kernels.
OTHER_MODEL_SIZES: list[Case] = [
    BlockCase("row", 10_000, 54, 54, width=256, heads=4),
    BlockCase("row", 20_000, 18, 18, width=192, heads=3),
    AttentionCase("context", 1, 20_000, 16_384, head_dim=64, attention_precision="int8"),
]

# Beyond the limits that only a GPU reaches: 65,535 programs, 2 ** 31 elements, a million keys.
LARGE: list[Case] = [
    AttentionCase("rope", 170_000, 104, 104),
    AttentionCase("rope", 100, 2000, 2000),
    AttentionCase("induced", 20, 128, 1_000_000),
    AttentionCase("context", 70_000, 20, 30, heads=2, head_dim=24),
    AttentionCase("context", 1, 1, 1_000_000, head_dim=64),
    AttentionCase("context", 1, 1000, 1_000_000, head_dim=64, sharpness=30),
    AttentionCase("context", 1, 20_000, 1_000_000, head_dim=64),
    AttentionCase("context", 2, 3000, 3000, heads=4, head_dim=256),
    BlockCase("summary", 20, 128, 1_000_000),
    BlockCase("cell", 100, 170_000, 128),
    BlockCase("row", 170_000, 104, 104),
]

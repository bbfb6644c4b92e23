"""Packs the arguments of a block's backward steps, and launches their kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.device.memory import ABSENT
from tfm_kernels.gpu.launch import GpuKernel, get_target, launch, to_argument, to_strided, to_triton_dtype
from tfm_kernels.gpu.weight_gradients import Product, get_split_tokens, launch_weight_gradients, select_vectors
from tfm_kernels.gradients import locate_weights
from tfm_kernels.kernel import Context
from tfm_kernels.recorder import allocate_temporary


class Trained(NamedTuple):
    """A layer's kernel argument, and the offsets of its vectors in a row of `partials`."""

    layer: Any
    weight_offset: tl.constexpr
    bias_offset: tl.constexpr


def _view_tokens(x: Tensor) -> Tensor:  # -> [outer, inner, tokens, channels]
    ((view,),) = split_batch_dims([x], x.ndim - 2)
    return view


class BackwardLauncher:
    """Launches a backward step's kernel on the tokens `x`, and then the sums of the gradients of `weights`."""

    def __init__(self, context: Context, x: Tensor, weights: list[Tensor]) -> None:
        self.dtype, self.x, self.weights = context.dtype, _view_tokens(x), weights
        self.token_count = self.x.shape[:3].numel()
        self.config = config_tables.get_block_backward_config(x.shape[-1], get_target(x.device).architecture)
        self.programs = triton.cdiv(self.token_count, self.config.block_m)
        self.partial_offsets, self.partial_count = locate_weights(select_vectors(weights))
        shape = triton.cdiv(self.token_count, get_split_tokens(self.token_count)), locate_weights(weights)[1]
        self.sums = context.empty(*shape, dtype=torch.float32)

    def pack_tokens(self, x: Tensor) -> Any:
        return to_strided(_view_tokens(x))

    def allocate_operand(self, channels: int) -> Any:
        """Return a 16-bit temporary that only the weights' gradients read, if those are needed."""
        if not self.weights:
            return ABSENT
        return to_strided(allocate_temporary(self.x, (*self.x.shape[:3], channels), self.dtype))

    def pack_layer(self, layer: Any, argument: Any = None) -> Trained:
        """`layer` is a `Linear` with its converted `argument`, a `Norm`, a `Rope` or None."""
        offsets = [self.partial_offsets.get(id(field), -1) for field in (layer or (None, None))[:2]]
        return Trained(to_argument(layer) if argument is None else argument, *map(tl.constexpr, offsets))

    def launch(self, kernel: Any, products: Sequence[Product], min_block_n: int = 0, **arguments: Any) -> None:
        _, inner, length, width = self.x.shape
        shared: dict[str, Any] = {"inner_batches": inner, "length": length, "token_count": self.token_count}
        shared |= {"PARTIAL_COUNT": self.partial_count, "partials": ABSENT}
        if self.partial_count:
            shared["partials"] = allocate_temporary(self.x, (self.programs, self.partial_count), torch.float32)
        arguments |= {"DTYPE": to_triton_dtype(self.dtype), "CHUNK": config_tables.get_chunk_width(width)}
        arguments |= {"BLOCK_M": self.config.block_m, "BLOCK_N": max(self.config.block_n, min_block_n)}
        launch(kernel, self.programs, self.x.device, self.config.options, **shared, **arguments)
        if self.weights:
            launch_weight_gradients(self.weights, products, self.sums, **shared, PARTIAL_TOKENS=self.config.block_m)


class BackwardKernel(GpuKernel):
    """A backward step on the tokens `x`. Its result ends with each split's `weights` vector."""

    def check_inputs(self, context: Context, x: Tensor, weights: list[Tensor]) -> FallbackReason | None:
        has_distinct_weights = len(set(map(id, weights))) == len(weights)
        return (
            limits.check_backward(x.shape[-1], context.dtype)
            or check_condition(x.ndim <= 4, Cause.UNSUPPORTED_SHAPE, "at most two batch dimensions")
            or check_condition(has_distinct_weights, Cause.BLOCK_STRUCTURE, "layers that share no weight")
        )

    def combine(self, result: Any) -> Any:
        return result._replace(weights=result.weights.sum(0))

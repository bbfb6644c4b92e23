"""Decides whether a call is too small to amortize tfm's Python overhead. A requested backend runs every call."""

from typing import Any

import torch
from torch import Tensor, nn

from tfm.engine import modes, settings
from tfm.engine.routes import KERNEL_BACKENDS
from tfm.engine.tiling import count_tokens
from tfm.engine.torch_backend import TorchBackend
from tfm.engine.triton_backend import TritonBackend
from tfm_kernels.cpu import sizes
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.layers import Block

MIN_CALL_FLOPS = {"cpu": 2**25, "cuda": 2**34}
# PyTorch's fp32 GEMM leaves AVX-512 unused on AMD's processors, which are those with its bf16 instructions and no AMX.
_HAS_FASTER_GEMM = torch.cpu._is_avx512_bf16_supported() and not sizes.has_amx()
MIN_CPU_GEMM_FLOPS = 0 if _HAS_FASTER_GEMM else 2**28  # of a call that is mostly unfused fp32 GEMMs
MIN_UNFUSED_BLOCK_FLOPS = {2: 2**35, 4: 2**33}  # by itemsize; GPU time then equals Python time on an H100
MIN_RECOMPUTED_ELEMENTS = 2**17  # of the input of a block of width up to 128
MIN_UNFUSED_RECOMPUTED_ELEMENTS = 2**23  # the block's activations then take about 300 MB in 16 bits
MIN_WIDE_WIDTH = 512  # from this width, recomputing takes a fifth longer than saving
SAVED_TENSOR_COUNT = 14  # of the size of the input, in a block that does not recompute
# Of one wide block. A constant, because activation checkpointing must see the same choice when it repeats a call.
MAX_SAVED_BYTES = 2**28
MIN_ATTENTION_GRADIENT_FLOPS = 2**28  # of the forward pass
MEMORY_BOUND_ROWS = 8  # a matmul with fewer rows is no faster: it is bound by reading the weight
MIN_LINEAR_SIZE = 16
# Intercepting a PyTorch call costs a few microseconds, which a model with smaller inputs would not recover.
MIN_INPUT_ELEMENTS = 2**13
MIN_WEIGHT_ELEMENTS = 2**22  # a matmul with such a weight is profitable even for one row


def _is_forced() -> bool:
    return settings.get_requested_backend() in KERNEL_BACKENDS


def is_call_too_small(flops: int, device: torch.device) -> bool:
    return flops < MIN_CALL_FLOPS.get(device.type, 0) and not _is_forced()


def is_gemm_too_small(flops: int, x: Tensor) -> bool:
    is_fp32_on_cpu = x.is_cpu and modes.get_compute_dtype(x) == torch.float32
    return is_fp32_on_cpu and flops < MIN_CPU_GEMM_FLOPS and not _is_forced()


def is_linear_too_small(x: Tensor, weight: Tensor) -> bool:
    flops = 2 * len(weight) * max(x.numel(), MEMORY_BOUND_ROWS * weight.shape[1])
    if x.numel() > MEMORY_BOUND_ROWS * weight.shape[1] and is_gemm_too_small(flops, x):
        return True
    return is_call_too_small(flops, x.device) or min(*weight.shape, x.numel()) < MIN_LINEAR_SIZE


def is_block_too_small(backend: TorchBackend, block: Block, x: Tensor, key_count: int) -> bool:
    """Return whether launch overhead dominates an unfused GPU block, which saves few of the library's launches."""
    if not isinstance(backend, TritonBackend) or backend.strict or key_count >= config_tables.LONG_KEYS:
        return False
    if backend.check_block_support(block) is None or limits.is_few_token_block(block, x, backend.dtype):
        return False
    return block.count_query_flops(count_tokens(x), key_count) < MIN_UNFUSED_BLOCK_FLOPS[backend.dtype.itemsize]


def should_recompute(backend: TorchBackend, block: Block, token_count: int) -> bool:
    """Return whether a block with gradients runs fused, and recomputes its activations instead of saving them.

    Fusion pays for the recomputation once the activations exceed the cache, and the more so the narrower the block.
    A wide fp32 block, and on a GPU a block without backward kernels, recomputes only to save memory.
    """
    if isinstance(backend, TritonBackend) and limits.check_backward(block.width, backend.dtype) is not None:
        return token_count * block.width >= MIN_UNFUSED_RECOMPUTED_ELEMENTS
    has_kernels = block.width % 16 == 0
    width_factor = min(max(block.width / 128, 1), 4) ** 2 if has_kernels else 16
    saved_bytes = SAVED_TENSOR_COUNT * token_count * block.width * backend.dtype.itemsize
    has_fast_pytorch_gemm = backend.dtype == torch.float32 and not _HAS_FASTER_GEMM
    if block.width >= MIN_WIDE_WIDTH and has_fast_pytorch_gemm and saved_bytes <= MAX_SAVED_BYTES:
        return _is_forced()
    return token_count * block.width >= MIN_RECOMPUTED_ELEMENTS * width_factor or _is_forced()


def is_attention_gradient_too_small(query_elements: int, key_count: int, key_heads: int) -> bool:
    """`key_heads` is summed over the batch. The threads of a backward pass share no key head."""
    return (4 * query_elements * key_count < MIN_ATTENTION_GRADIENT_FLOPS or key_heads == 1) and not _is_forced()


def _count_elements(value: Any) -> int:
    if isinstance(value, tuple | list):
        return sum(map(_count_elements, value[:16]))
    if isinstance(value, Tensor):
        return value.numel()
    return _count_elements(list(value.values())) if isinstance(value, dict) else 0


def is_module_call_too_small(inputs: Any, first_weight: Tensor | None) -> bool:
    """Return whether a call of unknown code is too small to search for attention and linear calls."""
    has_large_weight = type(first_weight) is nn.Parameter and first_weight.numel() >= MIN_WEIGHT_ELEMENTS
    return not has_large_weight and _count_elements(inputs) < MIN_INPUT_ELEMENTS and not _is_forced()

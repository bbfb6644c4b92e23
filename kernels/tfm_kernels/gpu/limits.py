"""The blocks that the fused GPU kernels support. The scheduler uses it too, so it imports without Triton."""

import torch
from torch import Tensor

from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables
from tfm_kernels.kernel import MAX_HEAD_DIM, Context
from tfm_kernels.layers import Block, KVCache, Mlp

BLOCK_WIDTH = 128
MAX_SPLIT_WIDTH = 256  # a tile of 128 tokens then fills half the registers with its accumulator
MAX_BACKWARD_WIDTH = 192  # a wider tile would hold too few tokens to amortize reading the weights
MANY_ELEMENTS = 2**21  # tokens * width, from which a linear layer takes longer than its launch
INT8_HEAD_DIM = 64
FEW_TOKENS = 64  # limit of `linear.py`; cuBLAS is faster for more
LINEAR_WIDTHS = range(128, 1025, 128)  # the few-token kernel holds a whole token for its norm
UNCAST_TOKENS = 2048  # up to this count a call is launch-bound, and a cast adds a launch


def _has_gelu(mlp: Mlp | None) -> bool:
    return mlp is not None and mlp.gate is None and mlp.activation == "gelu"


def check_whole_block(block: Block, dtype: torch.dtype) -> FallbackReason | None:
    if dtype.itemsize != 2:
        return FallbackReason(Cause.BLOCK_DTYPE)
    if block.width != BLOCK_WIDTH or block.query_width != BLOCK_WIDTH or block.head_dim not in (16, 32):
        return FallbackReason(Cause.BLOCK_STRUCTURE, (f"width {BLOCK_WIDTH} with heads of 16 or 32 channels",))
    is_pre_norm = block.attention_norms.only_before and block.mlp_norms.only_before and block.source_norm is not None
    return (
        check_condition(block.key_width == BLOCK_WIDTH, Cause.BLOCK_STRUCTURE, "as many key heads as query heads")
        or check_condition(_has_gelu(block.mlp), Cause.BLOCK_STRUCTURE, "a GELU MLP")
        or check_condition(is_pre_norm, Cause.BLOCK_STRUCTURE, "one norm before each branch, and none after")
    )


def has_many_tokens(x: Tensor) -> bool:
    return x.numel() >= MANY_ELEMENTS


def check_no_tf32(dtype: torch.dtype) -> FallbackReason | None:
    uses_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return check_condition(not uses_tf32, Cause.PYTORCH_IS_FAST, "matmuls that may use TF32")


def check_split_block(block: Block, dtype: torch.dtype, *tensors: Tensor) -> FallbackReason | None:
    """Return why `post_attention.py` cannot run `block` on `tensors`, or None."""
    fits = block.key.weight.shape[1] == block.width <= MAX_SPLIT_WIDTH
    return (
        check_condition(all(x.numel() for x in tensors), Cause.UNSUPPORTED_SHAPE, "at least one token")
        or check_condition(fits, Cause.BLOCK_STRUCTURE, f"one width of at most {MAX_SPLIT_WIDTH}")
        or check_no_tf32(dtype)
    )


def check_projection(block: Block, dtype: torch.dtype, *tensors: Tensor) -> FallbackReason | None:
    has_whole_heads = block.head_dim in (16, 32, 64) or not block.transforms_heads
    return check_split_block(block, dtype, *tensors) or check_condition(
        has_whole_heads, Cause.BLOCK_STRUCTURE, "heads of 16, 32 or 64 channels for RoPE or QK-norm"
    )


def check_backward(width: int, dtype: torch.dtype) -> FallbackReason | None:
    return check_condition(dtype.itemsize == 2, Cause.DTYPE, "float16, bfloat16", dtype) or check_condition(
        width <= MAX_BACKWARD_WIDTH, Cause.BLOCK_STRUCTURE, f"a width of at most {MAX_BACKWARD_WIDTH}"
    )


def check_int8_kv(context: Context, kv: KVCache) -> FallbackReason | None:
    """Return why attention to `kv` stays exact. The queries have no say, so that all rows are quantized alike."""
    reason = context.check_int8_attention(kv.key.shape[-1])
    return reason or check_condition(kv.length >= config_tables.LONG_KEYS, Cause.BELOW_THRESHOLD)


def fits_one_tile(queries: int, keys: int) -> bool:
    return keys <= config_tables.BLOCK_TOKENS and (queries == keys or queries <= 64)


def is_few_token_mlp(mlp: Mlp | None, x: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `gpu/linear.py` can run this MLP on `x`."""
    has_few_tokens = 0 < x.shape[:-1].numel() <= FEW_TOKENS and dtype.itemsize == 2 and x.shape[-1] in LINEAR_WIDTHS
    return has_few_tokens and mlp is not None and _has_gelu(mlp) and mlp.hidden % LINEAR_WIDTHS.step == 0


def is_few_token_block(block: Block, x: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `gpu/linear.py` can run this block on `x`."""
    if not is_few_token_mlp(block.mlp, x, dtype) or block.rope is not None:
        return False
    is_pre_norm = block.attention_norms.only_before and block.mlp_norms.only_before
    return is_pre_norm and block.query_width in LINEAR_WIDTHS and block.head_dim <= MAX_HEAD_DIM

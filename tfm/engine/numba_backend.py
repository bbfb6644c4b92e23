"""The Numba backend: its kernels by step, tile sizes and workspace sizes."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

from tfm.engine.autotune_cache import AutotuneCache
from tfm.engine.errors import KernelUnavailableError, probe_kernel
from tfm.engine.kernel_backend import KernelBackend
from tfm.engine.memory import request_huge_pages
from tfm_kernels.cpu import sizes
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import MAX_HEAD_DIM
from tfm_kernels.layers import Block

INSTALLED = importlib.util.find_spec("numba") is not None
STEP_ELEMENTS_PER_THREAD = 2**21  # token elements per step, sized to stay in L3 for the next step

_KERNELS = {
    "attend": ("cpu.attention.AttentionKernel",),
    "attend_partial": ("cpu.short_attention.ShortAttentionKernel", "cpu.attention.PartialAttentionKernel"),
    "attend_rows": ("cpu.attention.RopeAttentionKernel",),
    "linear": ("cpu.tall_linear.TallLinearKernel", "cpu.projection.LinearKernel"),
    "head": ("cpu.head.HeadKernel",),
    "project_queries": ("cpu.projection.QueriesKernel",),
    "project_keys": ("cpu.projection.KeysKernel",),
    "post_attention_tile": ("cpu.post_attention.PostAttentionKernel",),
    "cross_block": ("cpu.block.CrossBlockKernel", "cpu.split_block.SmallCrossBlockKernel"),
    "self_block": ("cpu.block.SelfBlockKernel", "cpu.split_block.SmallSelfBlockKernel"),
    "attend_inducing": ("cpu.inducing_attention.InducingAttentionKernel",),
    "attend_backward": (
        "cpu.short_attention.ShortAttentionBackwardKernel",
        "cpu.attention_backward.AttentionBackwardKernel",
    ),
    "project_backward": ("cpu.projection_backward.ProjectionBackwardKernel",),
    "post_attention_backward": ("cpu.post_attention_backward.PostAttentionBackwardKernel",),
    "block_backward": ("cpu.block_backward.BlockBackwardKernel",),
}


@functools.cache
def _can_import(module_name: str) -> bool:
    """Importing a module of `tfm_kernels.cpu` compiles it. If that fails, the first step with a kernel reports it."""
    try:
        probe_kernel(functools.partial(importlib.import_module, f"tfm_kernels.cpu.{module_name}"))
    except KernelUnavailableError:
        return False
    return True


class NumbaBackend(KernelBackend):
    name = "numba"
    dtypes = (torch.bfloat16, torch.float32)
    kernels = _KERNELS
    specializes_on_alignment = False
    trains_by_default = True
    max_uncast_tokens = sizes.MAX_UNCAST_TOKENS

    @classmethod
    def open_autotune_cache(cls, device: torch.device) -> AutotuneCache:
        identity = {"device": "cpu", "numba": importlib.metadata.version("numba"), "torch": str(torch.__version__)}
        return AutotuneCache(identity, architecture=0)

    def get_kernel_version(self) -> str:
        from tfm_kernels.cpu.lanes.language import VERSION  # covers the source and the instruction set

        return VERSION

    @classmethod
    def check_device_support(
        cls, device: torch.device, dtype: torch.dtype, head_dim: int, requested: bool
    ) -> FallbackReason | None:
        if device.type != "cpu":
            return FallbackReason(Cause.WRONG_DEVICE, (device.type, "the CPU"))
        if not INSTALLED:
            return FallbackReason(Cause.NOT_INSTALLED, ("Numba", "the `cpu` extra"))
        return super().check_device_support(device, dtype, head_dim, requested)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return request_huge_pages(super().empty(*shape, dtype=dtype))

    def checksum(self, tensors: Sequence[Tensor]) -> Tensor:
        if not _can_import("checksum"):
            return super().checksum(tensors)
        from tfm_kernels.cpu.checksum import compute_checksums

        return compute_checksums(tensors)

    def get_checksum_bytes(self, tensors: Sequence[Tensor]) -> int:
        return 0

    def check_block_support(self, block: Block) -> FallbackReason | None:
        if block.head_dim > MAX_HEAD_DIM:
            return FallbackReason(Cause.HEAD_DIM, (MAX_HEAD_DIM, block.head_dim))
        has_same_width = block.key.weight.shape[1] == block.width
        return check_condition(has_same_width, Cause.BLOCK_STRUCTURE, "keys from tokens of the same width")

    def check_block_backward(self, block: Block, x: Tensor, source: Tensor) -> FallbackReason | None:
        is_fused = sizes.is_fused_block_backward(block.width, x.shape[:-2].numel(), source.shape[-2])
        return (
            check_condition(is_fused, Cause.UNSUPPORTED_SHAPE, "a narrow block and many sequences of few keys")
            or check_condition(block.scaling is None, Cause.BLOCK_STRUCTURE, "no query scaling")
            or sizes.check_gradient_support(block, x)
            or self.check_block_support(block)
        )

    def get_step_tokens(self, block: Block) -> int:
        cache_tokens = max(1, STEP_ELEMENTS_PER_THREAD // block.width) * torch.get_num_threads()
        return min(cache_tokens, super().get_step_tokens(block))

    def _uses_torch_workspace(self, block: Block, tokens: int) -> bool:
        return tokens == 0 or self.check_block_support(block) is not None or not _can_import("scratch")

    def get_post_attention_bytes(self, block: Block, sequences: int, length: int) -> int:
        if self._uses_torch_workspace(block, sequences * length):
            return super().get_post_attention_bytes(block, sequences, length)
        from tfm_kernels.cpu.scratch import get_post_attention_scratch_bytes

        return get_post_attention_scratch_bytes(block, sequences * length)

    def get_cross_block_bytes(self, block: Block, sequences: int, length: int, key_count: int) -> int:
        if self._uses_torch_workspace(block, sequences * length):
            return super().get_cross_block_bytes(block, sequences, length, key_count)
        from tfm_kernels.cpu.scratch import get_attention_scratch_bytes, get_block_scratch_bytes

        if sizes.is_fused_cross_block(block.width, sequences, length, key_count):
            return get_block_scratch_bytes(block, sequences, length, reads_kv_cache=True)
        scratch_bytes = max(
            get_attention_scratch_bytes(block, length), self.get_post_attention_bytes(block, sequences, length)
        )
        query_bytes = self.get_max_tile_tokens(block, sequences, length) * block.query_width * self.dtype.itemsize
        return 2 * query_bytes + scratch_bytes  # queries and attention output

    def get_self_block_bytes(self, block: Block, sequences: int, length: int) -> int:
        if self._uses_torch_workspace(block, sequences * length):
            return super().get_self_block_bytes(block, sequences, length)
        from tfm_kernels.cpu.scratch import get_block_scratch_bytes

        if sizes.is_fused_self_block(block.width, sequences, length):
            return get_block_scratch_bytes(block, sequences, length, reads_kv_cache=False)
        tokens = self.get_max_tile_tokens(block, sequences, length, whole_sequences=True)
        return self.get_kv_bytes(block, tokens) + self.get_cross_block_bytes(block, tokens // length, length, length)

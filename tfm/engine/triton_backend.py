"""The Triton backend: its kernels by step, tile sizes and workspace sizes."""

import functools
import importlib.metadata
import importlib.util
import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tfm.engine import modes, torch_layers
from tfm.engine.autotune_cache import AutotuneCache
from tfm.engine.kernel_backend import KernelBackend
from tfm.engine.torch_backend import UNLIMITED
from tfm_kernels import get_source_version
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.layers import Block, KVCache, Linear, Mlp
from tfm_kernels.specs import cast, flatten_spec, register_spec

INSTALLED = importlib.util.find_spec("triton") is not None

CHECKSUM_TABLE = "checksum_table"  # its key in the buffers of the weights' spec

_KERNELS = {
    "attend": ("gpu.attention.Int8AttentionKernel", "gpu.attention.AttentionKernel"),
    "quantize_kv": ("gpu.attention.QuantizeKernel",),
    "attend_partial": ("gpu.attention.PartialAttentionKernel",),
    "attend_rows": ("gpu.rope.RopeAttentionKernel",),
    "normalize": ("gpu.norm.NormKernel",),
    "add_branch": ("gpu.norm.AddNormKernel",),
    "pre_mlp": ("gpu.norm.PreMlpKernel",),
    "transform_heads": ("gpu.norm.RopeNormKernel",),
    "head": ("gpu.linear.FewTokenHeadKernel",),
    "linear": ("gpu.split_linear.SplitLinearKernel",),
    "swiglu": ("gpu.swiglu.SwigluKernel",),
    "project_queries": ("gpu.projection.QueriesKernel",),
    "project_keys": ("gpu.projection.KeysKernel",),
    "project_queries_and_keys": ("gpu.projection.QueriesAndKeysKernel",),
    "post_attention_tile": ("gpu.post_attention.PostAttentionKernel",),
    "cross_block": ("gpu.block.CrossBlockKernel", "gpu.linear.FewTokenBlockKernel"),
    "self_block": ("gpu.block.SelfBlockKernel",),
    "attend_inducing": ("gpu.inducing_attention.InducingAttentionKernel",),
    "attend_backward": ("gpu.attention_backward.AttentionBackwardKernel",),
    "project_backward": ("gpu.projection_backward.ProjectionBackwardKernel",),
    "post_attention_backward": ("gpu.post_attention_backward.PostAttentionBackwardKernel",),
}


def _has_plain_residuals(block: Block) -> bool:
    return block.attention_norms.after is None and block.mlp_norms.only_before


def _create_chunk_table(tensors: Sequence[Tensor]) -> Any:
    from tfm_kernels.gpu.checksum import create_chunk_table

    extents = tuple((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    return create_chunk_table(extents, torch_layers.CHECKSUM_BLOCK_WORDS, tensors[0].device)


def _test_checksum_kernel(device: torch.device) -> bool:
    from tfm_kernels.gpu.checksum import BLOCKS_PER_PROGRAM, compute_checksums

    word_count = (BLOCKS_PER_PROGRAM + 2) * torch_layers.CHECKSUM_BLOCK_WORDS
    words = torch.arange(word_count, device=device, dtype=torch.float32).sin()
    actual = compute_checksums(_create_chunk_table([words[:-5]]), torch_layers.get_checksum_keys(device))
    return torch.equal(actual, torch_layers.compute_checksum([words[:-5], words.new_zeros(5)]))


class TritonBackend(KernelBackend):
    name = "triton"
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    kernels = _KERNELS
    specializes_on_alignment = True
    trains_by_default = False  # the backward kernels have not been timed beside PyTorch's
    max_uncast_tokens = limits.UNCAST_TOKENS

    @classmethod
    def open_autotune_cache(cls, device: torch.device) -> AutotuneCache:
        is_gpu = device.type == "cuda" and torch.cuda.is_available()
        name = torch.cuda.get_device_name(device) if is_gpu else "interpreter"
        major, minor = torch.cuda.get_device_capability(device) if is_gpu else (9, 0)
        identity = {"device": name, "triton": importlib.metadata.version("triton"), "torch": str(torch.__version__)}
        return AutotuneCache(identity, architecture=10 * major + minor)

    def get_kernel_version(self) -> str:
        return get_source_version("gpu")

    @classmethod
    def check_device_support(
        cls, device: torch.device, dtype: torch.dtype, head_dim: int, requested: bool
    ) -> FallbackReason | None:
        if not INSTALLED:
            return FallbackReason(Cause.NOT_INSTALLED, ("Triton", "PyTorch's CUDA build for Linux"))
        if (reason := super().check_device_support(device, dtype, head_dim, requested)) is not None:
            return reason
        if device.type == "cuda":
            if torch.version.hip is not None:
                return FallbackReason(Cause.UNSUPPORTED_GPU, ("an NVIDIA GPU",))
            is_too_old = torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)
            return check_condition(not is_too_old, Cause.UNSUPPORTED_GPU, "compute capability 8.0 or later")
        is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        can_run = requested and (is_interpreted or device.type == "meta")
        return check_condition(can_run, Cause.WRONG_DEVICE, device.type, "a GPU, or CPU tensors and TRITON_INTERPRET=1")

    def prepare[Spec](self, spec: Spec, token_count: int) -> Spec:
        """Return `spec` unchanged, so that it stays registered. GPU steps are large, so each casts its own weights."""
        return spec

    def get_prepared_bytes(self, weights: Sequence[Tensor], token_count: int) -> int:
        return 0

    def checksum(self, tensors: Sequence[Tensor]) -> Tensor:
        """Checksum in one kernel launch. Tensors that are not whole aligned words use PyTorch."""
        test = functools.partial(_test_checksum_kernel, self.device)
        if not (tensors[0].is_cuda and self.selector.passes_test("triton.checksum", test)):
            return super().checksum(tensors)
        return self.compute_checksum_in_one_pass(tensors)

    def compute_checksum_in_one_pass(self, tensors: Sequence[Tensor]) -> Tensor:
        from tfm_kernels.gpu.checksum import compute_checksums, is_word_aligned

        buffers = flatten_spec(tensors).buffers
        if CHECKSUM_TABLE not in buffers:
            is_readable = [x.device == tensors[0].device and is_word_aligned(x) for x in tensors]
            if not any(is_readable):
                return super().checksum(tensors)
            buffers["unreadable"] = [x for x, readable in zip(tensors, is_readable, strict=True) if not readable]
            buffers[CHECKSUM_TABLE] = _create_chunk_table(list(itertools.compress(tensors, is_readable)))
        sums = compute_checksums(buffers[CHECKSUM_TABLE], torch_layers.get_checksum_keys(tensors[0].device))
        return torch.cat([sums, super().checksum(tuple(buffers["unreadable"]))]) if buffers["unreadable"] else sums

    def check_block_support(self, block: Block) -> FallbackReason | None:
        return limits.check_whole_block(block, self.dtype)

    def check_fusion(self, block: Block) -> FallbackReason | None:
        return limits.check_split_block(block, self.dtype)

    def check_int8_attention(self, head_dim: int) -> FallbackReason | None:
        has_fp8 = self.selector.cache.architecture >= 89
        return (
            check_condition(self.attention_precision == "int8", Cause.INT8_ATTENTION, "tfm.attention_precision('int8')")
            or check_condition(has_fp8, Cause.INT8_ATTENTION, "compute capability 8.9 or later")
            or check_condition(
                head_dim == limits.INT8_HEAD_DIM, Cause.INT8_ATTENTION, f"head dim {limits.INT8_HEAD_DIM}"
            )
        )

    def load_kv(self, kv: KVCache) -> KVCache:
        return kv

    @property
    def streamed_rows(self) -> int:
        return UNLIMITED

    def get_cache_tokens(self, block: Block) -> int:
        """Use the GPU's tile sizes on the CPU too, under Triton's interpreter."""
        return UNLIMITED

    def cast_weights(self, spec: Any) -> Any:
        """Cast `spec` in one launch, into buffers that a registered spec owns. Their values are valid for one step."""
        flat = flatten_spec(spec)
        if flat.linear_dtypes <= {self.dtype}:
            return spec
        if not flat.is_registered or modes.is_capturing(self.device):  # a graph would outlive the buffers
            return cast(spec, self.dtype)
        # Only one stream may use a buffer: the allocator orders its reuse with that stream alone.
        key = self.dtype, torch._C._cuda_getCurrentRawStream(self.device.index) if self.device.type == "cuda" else None
        if key not in flat.buffers:
            converted = register_spec(modes.create_writable(functools.partial(cast, spec, self.dtype)))
            pairs = [pair for pair in zip(converted.tensors, flat.tensors, strict=True) if pair[0] is not pair[1]]
            flat.buffers[key] = converted, [target for target, _ in pairs], [source for _, source in pairs]
            return converted.spec
        converted, targets, sources = flat.buffers[key]
        torch._foreach_copy_(targets, sources)
        return converted.spec

    def add_branch_and_mlp(self, block: Block, mlp: Mlp, x: Tensor, branch: Tensor, out: Tensor) -> None:
        """Fuse the first residual addition with the norm and, in 16 bits, the second with the last matmul."""
        if not _has_plain_residuals(block):
            super().add_branch_and_mlp(block, mlp, x, branch, out)
            return
        reuses_out = out.is_contiguous() and out.dtype == x.dtype
        residual = out if reuses_out else self.empty(*out.shape, dtype=x.dtype)
        hidden = self.compute_mlp_hidden(self.pre_mlp(x, branch, block.mlp_norms.before, mlp.down, residual), mlp)
        if x.dtype == self.dtype != torch.float32:
            residual.view(-1, block.width).addmm_(
                hidden.view(-1, mlp.hidden), torch_layers.as_dtype(mlp.down.weight, self.dtype).T
            )
        else:
            residual += self.linear(hidden, Linear(mlp.down.weight))
        if not reuses_out:
            out.copy_(residual)

    def get_cross_block_bytes(self, block: Block, sequences: int, length: int, key_count: int) -> int:
        if self.check_block_support(block) is None:
            return 0
        operand_bytes = 0  # long attention's copy of the keys and values, for the sequences of one tile
        if key_count >= config_tables.LONG_KEYS and length:
            tile_sequences = max(1, self.get_max_tile_tokens(block, sequences, length) // length)
            itemsize = 4 * (self.dtype == torch.float32) if self.check_int8_attention(block.head_dim) else 1
            operand_bytes = 2 * tile_sequences * key_count * block.key_width * itemsize
        return super().get_cross_block_bytes(block, sequences, length, key_count) + operand_bytes

    def get_self_block_bytes(self, block: Block, sequences: int, length: int) -> int:
        is_fused = limits.fits_one_tile(length, length) and self.check_block_support(block) is None
        return 0 if is_fused else super().get_self_block_bytes(block, sequences, length)

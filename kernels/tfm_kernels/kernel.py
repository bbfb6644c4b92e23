"""The interface between the engine and one kernel. Each subclass is in its kernel's module."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu.config_tables import ConfigTable, KernelConfig
from tfm_kernels.layers import Block, DenseKV, KVCache
from tfm_kernels.recorder import Recording

MAX_HEAD_DIM = 256
INT8_MAX_RELATIVE_ERROR = 0.06  # RMS against float64, on Gaussian inputs

# Selects a step's implementation: a GPU `KernelConfig`, or one of the names below.
Config = KernelConfig | str
KERNEL = "kernel"  # a kernel without a `KernelConfig`
PYTORCH = "PyTorch"
PYTORCH_ATTENTION = ("cudnn", "flash")  # PyTorch, preferring this attention kernel


class Context(Protocol):
    """What a kernel needs from its backend."""

    device: torch.device
    dtype: torch.dtype  # of the matrix products

    @property
    def tuned_configs(self) -> ConfigTable: ...

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor: ...

    def allocate_kv(self, block: Block, *tokens_shape: int) -> DenseKV: ...

    def get_tile_tokens(self, block: Block) -> int: ...

    def check_block_support(self, block: Block) -> FallbackReason | None: ...

    def check_block_backward(self, block: Block, x: Tensor, source: Tensor) -> FallbackReason | None: ...

    def check_int8_attention(self, head_dim: int) -> FallbackReason | None: ...


class Executor(Protocol):
    """Runs recorded launches. A slot is an index into the tensors of a run."""

    def __init__(self, recording: Recording, slots: Mapping[int, int], slot_count: int) -> None:
        """`slots` maps addresses to slots. Raise `LookupError` if a launch uses an address that it lacks."""

    def run(self, tensors: list[Tensor], addresses: list[int]) -> None: ...


class Kernel:
    """Replaces one step of `TorchBackend`. Each method takes the context, then that step's arguments by name."""

    name: ClassVar[str]  # in traces
    executor_class: ClassVar[type[Executor]]

    # These flags determine the self-test's inputs.
    packs_sequences: ClassVar[bool] = False  # short lengths select the code path, so the test keeps them
    takes_any_width: ClassVar[bool] = False  # all widths share one code path, so the test may narrow the block
    max_relative_error: ClassVar[float | None] = None  # an RMS bound that replaces the tolerance rule
    is_tokenwise: ClassVar[bool] = False  # its time is linear in the tokens, so timing it takes many
    splits_keys: ClassVar[bool] = False  # small inputs take a split-KV path, so the test runs both paths

    check_support: Callable[..., FallbackReason | None]
    # It may only allocate and launch, so that it can be recorded. Its result is None, a tensor or a named tuple.
    launch: Callable[..., Any]

    def combine(self, result: Any) -> Any:
        """Post-process the result of `launch` with PyTorch operations."""
        return result

    def needs_cast_weights(self, *_: Any, **__: Any) -> bool:
        """Return whether linear weights must be in `context.dtype`."""
        return False

    def get_config_key(self, *_: Any, **__: Any) -> object:
        """Return the key of the launch's config in the `ConfigTable`, or None."""
        return None

    def get_configs(self, *_: Any, **__: Any) -> list[Config]:
        """Return the configs to autotune at first use, the default first. Empty disables autotuning."""
        return []


def check_attention(q: Tensor, kv: KVCache) -> FallbackReason | None:
    is_empty = q.numel() == 0 or kv.length == 0
    return check_condition(not is_empty, Cause.UNSUPPORTED_SHAPE, "at least one query and one key") or check_condition(
        q.shape[-1] <= MAX_HEAD_DIM, Cause.HEAD_DIM, MAX_HEAD_DIM, q.shape[-1]
    )


def check_block(context: Context, block: Block, *tensors: Tensor) -> FallbackReason | None:
    has_tokens = all(tensor.numel() for tensor in tensors)
    return check_condition(has_tokens, Cause.UNSUPPORTED_SHAPE, "at least one token") or context.check_block_support(
        block
    )

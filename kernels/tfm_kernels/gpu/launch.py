"""Launch utilities: the target device, and conversion of tensors and layers to kernel arguments."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.config_tables import pad_channels
from tfm_kernels.gpu.device.memory import ABSENT
from tfm_kernels.gpu.executor import CompiledLaunch, LoopExecutor, bind_context
from tfm_kernels.gpu.register_check import check_registers
from tfm_kernels.kernel import PYTORCH, Config, Context, Kernel
from tfm_kernels.recorder import make_contiguous, override_state, state

LOG2_E = 1.4426950408889634

INTERPRETED = triton.knobs.runtime.interpret
if INTERPRETED:
    from tfm_kernels.gpu import interpreter

    interpreter.apply_patches()


class Target(NamedTuple):
    architecture: int
    multiprocessors: int


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, Any]  # compiler options


class GpuKernel(Kernel):
    executor_class = LoopExecutor


def _get_tokens(arguments: dict[str, Any]) -> Tensor:
    return next(value for value in arguments.values() if isinstance(value, Tensor))


class TokenKernel(GpuKernel):
    """A kernel of linear layers, which treats each token alone. Its first tensor argument holds the tokens."""

    config_name: ClassVar[str]
    is_tokenwise = True

    def get_config_key(self, context: Context, **arguments: Any) -> config_tables.ConfigKey:
        return config_tables.get_token_key(self.config_name, _get_tokens(arguments), context.dtype)

    def get_configs(self, context: Context, **arguments: Any) -> list[Config]:
        """cuBLAS is a candidate for many tokens. For fewer, launches bound the call, and this kernel saves some."""
        key = self.get_config_key(context, **arguments)
        default = config_tables.get_config(key, get_target(context.device).architecture, config_tables.NO_CONFIGS)
        return [default, PYTORCH] if limits.has_many_tokens(_get_tokens(arguments)) else []


_INTERPRETER_TARGET = Target(90, 8)  # Hopper's configs, with few multiprocessors for speed


@contextmanager
def record_launches(target: Target) -> Iterator[list[Launch]]:
    """Collect the launches for `target` instead of running them. Meta tensors suffice."""
    launches: list[Launch] = []
    with override_state(offline_launches=launches, offline_target=target):
        yield launches


@functools.cache
def _query_target(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    return Target(10 * properties.major + properties.minor, properties.multi_processor_count)


def get_target(device: torch.device) -> Target:
    """Unless `state.splits_keys`, report 0 multiprocessors, so that a small call runs the unsplit kernel."""
    target = _query_target(device) if device.type == "cuda" else state.offline_target or _INTERPRETER_TARGET
    return target if state.splits_keys else target._replace(multiprocessors=0)


def launch(kernel: Any, programs: int, device: torch.device, options: Mapping[str, Any], /, **arguments: Any) -> None:
    """Run on the current stream of `device`. The grid is 1-D, since the other axes are limited to 65,535."""
    if programs >= 2**31:
        raise ValueError(f"expected programs < 2**31, got {programs}; split the batch")
    options = {**options, "enable_fp_fusion": True}  # the softmax needs FMA; Triton's default is due to change
    if state.offline_launches is not None:
        state.offline_launches.append(Launch(kernel, programs, arguments, options))
    elif programs and device.type != "meta":
        positional = tuple([arguments[name] for name in kernel.arg_names])
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            bind_context(device)
            compiled = None
            if state.checks_machine_code or state.recording is not None:
                compiled = kernel.warmup(*positional, grid=(programs,), **options)  # None in the interpreter
            if state.checks_machine_code and compiled is not None:  # running miscompiled code could fault
                check_registers(compiled)
            if state.recording is None:
                kernel[(programs,)](*positional, **options)
            else:
                launcher = None if compiled is None else compiled[programs, 1, 1]  # builds Triton's launcher
                state.recording.launches.append(CompiledLaunch(launcher, positional, device))


def to_triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def get_dot_precision(dtype: torch.dtype) -> str | None:
    """Use three TF32 passes for fp32, as PyTorch's attention does even when a single pass is allowed."""
    return "tf32x3" if dtype == torch.float32 else None


class Strided(NamedTuple):
    """A tensor `[outer, inner, token, head, channel]` and its strides."""

    data: Tensor
    outer: int
    inner: int
    token: int
    head: int
    channel: int


def to_strided(tensor: Tensor | None) -> Strided | None:
    """Wrap `[outer, inner, tokens, heads, channels]`, or the same without heads."""
    if tensor is None:
        return None
    # A size-1 dimension's stride is arbitrary. Zero avoids a recompilation.
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    if tensor.ndim == 4:
        strides.insert(3, 0)
    return Strided(tensor, *strides)


class TensorDescriptorArgs(NamedTuple):
    """The arguments of a TMA `TensorDescriptor`."""

    base: Tensor
    shape: list[int]  # [outer, inner, heads, tokens, channels]
    strides: list[int]
    block_shape: list[int]


def get_descriptor_args(
    tensor: Tensor,  # [outer, inner, tokens, heads, channels]
    block_n: int,
) -> TensorDescriptorArgs | None:
    """Describe loads of `block_n` tokens of one head, or return None if TMA cannot address `tensor`."""
    view, channels = tensor.transpose(2, 3), tensor.shape[-1]
    # TMA needs strides that are multiples of 16 bytes below 2 ** 40, even for size-1 dimensions.
    strides = [view.stride(dim) if view.shape[dim] > 1 else 16 for dim in range(4)]
    has_valid_strides = view.stride(-1) == 1 and all(x * view.itemsize % 16 == 0 < x < 2**38 for x in strides)
    is_aligned = has_valid_strides and view.data_ptr() % 16 == 0
    if not (is_aligned and 0 < tensor.shape[2] < 2**31 and channels == pad_channels(channels)):
        return None
    return TensorDescriptorArgs(view, list(view.shape), [*strides, 1], [1, 1, 1, block_n, channels])


class LinearArgument(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None  # [outputs]; if present, `weight` is split: [2, outputs, inputs] of fp16
    outputs: tl.constexpr
    inputs: tl.constexpr


class RopeArgument(NamedTuple):
    inv_freq: Tensor
    interleaved: tl.constexpr


class ScalingArgument(NamedTuple):
    scale: Any
    gate: Any
    has_slopes: tl.constexpr


def to_argument(layer: Any) -> Any:
    """Convert `layer` to a kernel argument: contiguous tensors, with constexpr sizes and flags.

    A tuple that holds tuples must end in a constexpr. Otherwise Triton 3.6 drops the inner constexprs.
    """
    match layer:
        case None:
            return ABSENT
        case Tensor():
            return make_contiguous(layer)
        case layers.Linear(weight, bias):
            return LinearArgument(make_contiguous(weight), to_argument(bias), ABSENT, *map(tl.constexpr, weight.shape))
        case layers.Norm(weight, bias, eps, centered):
            return layers.Norm(to_argument(weight), to_argument(bias), tl.constexpr(eps), tl.constexpr(centered))
        case layers.Mlp(up, down, None, "gelu"):
            return layers.Mlp(to_argument(up), to_argument(down), ABSENT, ABSENT)
        case layers.Rope(inv_freq, layout):
            return RopeArgument(make_contiguous(inv_freq), tl.constexpr(layout == "interleaved"))
        case layers.QueryScaling(scale, gate):
            return ScalingArgument(to_argument(scale), to_argument(gate), tl.constexpr(isinstance(scale, Tensor)))
    raise TypeError(f"cannot convert this {type(layer).__name__} to a kernel argument")

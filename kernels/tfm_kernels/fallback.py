"""Why a call does not run on a kernel. Code compares causes; messages are only for users."""

import enum
from typing import NamedTuple


class Cause(enum.Enum):
    """Each value is a message template for the values of a `FallbackReason`."""

    # Settings and modes of the call.
    BACKEND_REQUESTED = "the {} backend was requested"
    GRADIENTS = "gradients are needed"
    FORWARD_AD = "forward-mode derivatives are needed"
    FUNC_TRANSFORM = "a torch.func transform is active"
    FUNCTION_MODE = "the function mode {} is active"
    TRACED = "the call is being traced"
    CAPTURING = "{} would synchronize a captured graph"

    # The device and the installation.
    DEVICE_TYPE = "tfm runs on the CPU and CUDA, not on {}"
    WRONG_DEVICE = "the tensors are on {}, and the kernels need {}"
    UNSUPPORTED_GPU = "the kernels need {}"
    NOT_INSTALLED = "{} is not installed; {} brings it"
    OUT_OF_MEMORY = "the whole stage does not fit in GPU memory"

    # The model's code.
    SOURCE_CHANGED = "{} differs from the {} releases that tfm knows"
    PATCHED = "{} is patched"
    OVERRIDDEN = "a {} has its own {}"
    UNKNOWN_MODULE = "a {} runs other code than {}"
    FORWARD_HOOK = "a forward hook is registered for {}"
    BACKWARD_HOOK = "a backward hook is registered for {}"
    COMPUTED_WEIGHT = "a {} has a parametrized or computed weight"
    DROPOUT = "dropout is active"
    UNSUPPORTED_LAYER = "unsupported layer: {}"

    # The arguments.
    TENSOR_TYPE = "a tensor is of a subclass, sparse, nested or lazily negated"
    MASK = "attention has a mask"
    QUANTIZED_CACHE = "the cache is quantized in an unsupported format"
    UNSUPPORTED_ARGUMENT = "unsupported argument: {}"
    UNSUPPORTED_SHAPE = "expected {}"

    # The kernels.
    DTYPE = "the kernels take {}, not {}"
    HEAD_DIM = "the kernels take head dims up to {}, not {}"
    BLOCK_DTYPE = "whole-block kernels are for float16 and bfloat16"
    BLOCK_STRUCTURE = "the block kernels need {}"
    INT8_ATTENTION = "8-bit attention needs {}"
    KERNEL_FAILED = "{} is not used: {}"
    BELOW_THRESHOLD = "it is too small to gain"
    PYTORCH_IS_FAST = "PyTorch is as fast for {}"

    # CUDA graphs.
    GRAPH_HOST_TENSOR = "the KV cache is on another device"
    GRAPH_MEMORY = "the graphs have reached their limit of {:,} bytes"
    GRAPH_THREADS = "another thread may be using CUDA"
    GRAPH_CAPTURE_FAILED = "the capture failed: {}"
    GRAPH_MISMATCH = "the first replay differed from the eager result"


class FallbackReason(NamedTuple):
    """Counted per distinct value for a model's lifetime, so `values` must never hold a row count."""

    cause: Cause
    values: tuple[object, ...] = ()

    def __str__(self) -> str:
        return self.cause.value.format(*self.values)


def check_condition(condition: object, cause: Cause, *values: object) -> FallbackReason | None:
    """Return None if `condition` holds, and otherwise the reason. Chain checks with `or`."""
    return None if condition else FallbackReason(cause, values)

"""Queries and guards for PyTorch's active modes: autocast, autograd, compilation and graph capture."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from tfm.engine import patch_detection
from tfm_kernels.fallback import Cause, FallbackReason

# Whether CUDA's autocast runs `rms_norm` in fp32. It does in PyTorch 2.16, but not in 2.11.
RMS_NORM_UPCASTS = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")

_PLAIN_TYPES = (Tensor, nn.Parameter, torch._subclasses.FakeTensor)


class RoutingMode(TorchFunctionMode):
    """Base class of tfm's own function mode, which changes no result."""


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the matmul dtype for `tensor`: the autocast dtype if enabled, except for float64."""
    if not torch._C._is_any_autocast_enabled():
        return tensor.dtype
    device = tensor.device.type
    if tensor.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def norms_upcast(weight: Tensor, centered: bool = True) -> bool:
    """Return whether autocast makes this norm's output fp32. CUDA autocast does so, and CPU autocast does not."""
    return weight.is_cuda and torch.is_autocast_enabled("cuda") and (centered or RMS_NORM_UPCASTS)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Disable autocast, which would upcast norms and downcast statistics whose dtypes are already chosen."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        # The native guard cannot be interrupted halfway, but torch.compile cannot trace it.
        is_compiling = torch.compiler.is_compiling()
        return torch.autocast(device.type, enabled=False) if is_compiling else torch._C._DisableAutocast()
    return nullcontext()


def without_gradients_or_autocast[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """A decorator, because Ctrl-C inside `__enter__` or `__exit__` of `torch.no_grad` leaves gradients off."""

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        had_gradients = torch.is_grad_enabled()
        if not (had_gradients or torch._C._is_any_autocast_enabled()):
            return function(*arguments, **keywords)
        try:
            torch._C._set_grad_enabled(False)
            with torch._C._DisableAutocast():
                return function(*arguments, **keywords)
        finally:
            torch._C._set_grad_enabled(had_gradients)

    return wrapper


def create_writable[Result](create: Callable[[], Result]) -> Result:
    """Call `create` outside inference mode and without gradients, so that any later call may overwrite its tensors."""
    with torch._C._InferenceMode(False):
        return without_gradients_or_autocast(create)()


def needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_traced() -> bool:
    """Return whether a tracer or transform intercepts each PyTorch operation, and so would miss a kernel."""
    if torch.compiler.is_compiling():
        # PyTorch 2.11's Dynamo evaluates `is_exporting()` as always true, but reads the flag behind it correctly.
        return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    has_dispatch_mode = torch._C._len_torch_dispatch_stack() > 0
    return torch.jit.is_tracing() or has_dispatch_mode or torch._C._are_functorch_transforms_active()


def is_forward_ad_enabled() -> bool:
    """Return whether any tensor can carry a tangent. `torch.func.jvp` opens a dual level too."""
    return forward_ad._current_level >= 0


def find_interception() -> FallbackReason | None:
    """Return the mode or patch that alters PyTorch's functions in this thread, or None. A kernel would bypass it."""
    if is_forward_ad_enabled():
        return FallbackReason(Cause.FORWARD_AD)
    if torch._C._are_functorch_transforms_active():
        return FallbackReason(Cause.FUNC_TRANSFORM)
    if torch._C._is_torch_function_mode_enabled() and not is_traced():  # tracers push function modes of their own
        for mode in torch.overrides._get_current_function_mode_stack():
            if type(mode) is not DeviceContext and not isinstance(mode, RoutingMode):
                return FallbackReason(Cause.FUNCTION_MODE, (type(mode).__name__,))
    patched = patch_detection.FUNCTIONS.find_patched()
    return FallbackReason(Cause.PATCHED, (str(patched[0]),)) if patched else None


def is_plain(tensor: Tensor) -> bool:
    """Return whether the memory at the tensor's strides holds its values, and PyTorch's own operations apply to it."""
    if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return torch.compiler.is_compiling() or not tensor.is_neg()  # the dispatcher resolves that bit for a custom op


def drop_view_base(result: Tensor) -> Tensor:
    """Return a non-view alias of `result`. Autograd forbids in-place updates of a view created under `no_grad`."""
    if torch.compiler.is_compiling() or not result._is_view() or result.requires_grad or is_forward_ad_enabled():
        return result
    return result.detach()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))


def can_read_values(tensor: Tensor) -> bool:
    """Return False during compilation, tracing or graph capture, and for meta and fake tensors."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return has_values(tensor) and not is_capturing(tensor.device)

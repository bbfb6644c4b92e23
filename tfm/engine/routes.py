"""Selects the backend of a call, and records the fallback reason."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm.engine import diagnostics, memory, modes, settings
from tfm.engine.kernel_backend import KernelBackend
from tfm.engine.metering import attach_meter
from tfm.engine.numba_backend import NumbaBackend
from tfm.engine.torch_backend import TorchBackend
from tfm.engine.triton_backend import TritonBackend
from tfm_kernels.fallback import Cause, FallbackReason, check_condition

KERNEL_BACKENDS: dict[str, type[KernelBackend]] = {"triton": TritonBackend, "numba": NumbaBackend}
DEVICE_KERNELS = {"cuda": "triton", "cpu": "numba"}  # the backend that `auto` selects


class Route(NamedTuple):
    backend: str  # "reference", "torch", or one of KERNEL_BACKENDS
    fallback: FallbackReason | None = None  # why no kernels run
    strict: bool = False  # raise instead of falling back

    @property
    def reason(self) -> str | None:
        return None if self.fallback is None else str(self.fallback)

    def __str__(self) -> str:
        return self.backend if self.fallback is None else f"{self.backend} ({self.fallback})"


def check_device_type(device: torch.device) -> FallbackReason | None:
    """Return why `auto` skips `device`, or None. Libraries work around PyTorch's wrong results on some devices."""
    return check_condition(device.type in DEVICE_KERNELS, Cause.DEVICE_TYPE, device.type)


def find_route(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int = 0,
    gradients: bool = False,
    traced: bool = False,
    inputs: Iterable[Tensor] = (),
) -> Route:
    """Return the route of a call. If the requested backend cannot run it, `fallback` is set."""
    reference_reason = (
        check_condition(not gradients, Cause.GRADIENTS)
        or check_condition(not traced, Cause.TRACED)
        or check_condition(all(map(modes.is_plain, inputs)), Cause.TENSOR_TYPE)
        or modes.find_interception()
    )
    return find_device_route(device, dtype, head_dim, reference_reason)


def find_device_route(
    device: torch.device, dtype: torch.dtype, head_dim: int = 0, reference_reason: FallbackReason | None = None
) -> Route:
    """Like `find_route`, after the checks of inputs and modes, whose result is `reference_reason`."""
    requested = settings.get_requested_backend()
    name = DEVICE_KERNELS.get(device.type) if requested == "auto" else requested
    if name is None:
        return Route("reference", reference_reason or check_device_type(device))
    if requested in ("reference", "torch"):
        reason = FallbackReason(Cause.BACKEND_REQUESTED, (requested,))
        return Route("reference" if reference_reason else requested, reason)
    if requested == "auto" and reference_reason:
        return Route("reference", reference_reason)
    strict = requested != "auto"
    fallback = reference_reason or KERNEL_BACKENDS[name].check_device_support(device, dtype, head_dim, strict)
    if fallback is None:
        return Route(name, None, strict)
    return Route("reference" if strict else "torch", fallback, strict)


def find_training_route(
    device: torch.device, dtype: torch.dtype, head_dim: int = 0, inputs: Iterable[Tensor] = ()
) -> Route:
    """Return the route of a call that needs gradients and has a backward pass: kernels, or else the reference."""
    route = find_route(device, dtype, head_dim, inputs=inputs)
    if route.backend in KERNEL_BACKENDS and (route.strict or KERNEL_BACKENDS[route.backend].trains_by_default):
        return route
    return route if route.backend == "reference" else find_route(device, dtype, gradients=True)


def enforce_route(route: Route) -> Route:
    """Raise instead of falling back from a requested backend."""
    if route.strict and route.fallback is not None:
        raise RuntimeError(f"the {settings.get_requested_backend()} backend cannot run: {route.fallback}")
    return route


def choose_route(*arguments: Any, **keywords: Any) -> Route:
    return enforce_route(find_route(*arguments, **keywords))


def create_backend(route: Route, device: torch.device, dtype: torch.dtype, token_count: int = 0) -> TorchBackend:
    """Create the backend for one call of about `token_count` tokens, under the thread's memory limit."""
    arguments = device, dtype, memory.get_memory_limit(device, dtype, token_count)
    cls = KERNEL_BACKENDS.get(route.backend)
    backend = TorchBackend(*arguments) if cls is None else cls(*arguments, route.strict)
    if torch.compiler.is_compiling():
        return backend
    if route.fallback is not None:
        diagnostics.log_fallback(f"a call in {dtype} on {device}", route.fallback)
    if settings.current.progress is not None:
        attach_meter(backend)
    return backend

"""Routes single attention and linear calls of unknown code to tfm, with a torch function mode."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tfm.engine import diagnostics, modes, settings
from tfm.ops import drop_in
from tfm_kernels.fallback import Cause, FallbackReason, check_condition


def _run_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, scale: float | None = None, **__: Any) -> Tensor:
    return drop_in.run_attention_kernel(query, key, value, scale)


_ROUTED_OPS: dict[Any, tuple[str, Any, Any]] = {
    F.scaled_dot_product_attention: ("attention", drop_in.check_attention_support, _run_attention),
    F.linear: ("linear", drop_in.check_linear_support, drop_in.run_linear_kernel),
}


class _Router(modes.RoutingMode):
    def __init__(self, on_call: Callable[[str, FallbackReason | None], None]) -> None:
        super().__init__()
        self.on_call = on_call  # takes the op's name and its fallback reason, or None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ROUTED_OPS and not (torch.compiler.is_compiling() or modes.is_traced()):
            op_name, check_support, run = _ROUTED_OPS[function]
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            reason = (
                check_condition("out" not in kwargs, Cause.UNSUPPORTED_ARGUMENT, "out")
                # Activation checkpointing repeats a call outside this mode, and expects the same saved tensors.
                or check_condition(not modes.needs_gradients(*tensors), Cause.GRADIENTS)
                or check_support(*args, **kwargs)
            )
            self.on_call(op_name, reason)
            if reason is None:
                settings.count_step("runtime")
                return run(*args, **kwargs)
            with diagnostics.label_fallback(reason):
                return function(*args, **kwargs)
        return function(*args, **kwargs)


def is_routing() -> bool:
    return settings.current.router is not None


def _call_with_router(router: _Router | None, function: Callable[..., Any], *args: Any) -> Any:
    """Push `router`, or with None pop the current one, on this thread's mode stack for one call."""
    previous, depth = settings.current.router, torch._C._len_torch_function_stack()
    try:
        settings.current.router = router
        if router is None:
            torch._C._pop_torch_function_stack()
        else:
            torch._C._push_on_torch_function_stack(router)
        return function(*args)
    finally:
        settings.current.router = previous
        try:
            _restore_mode_stack(depth, previous)
        except BaseException:  # Ctrl-C can interrupt the cleanup too
            _restore_mode_stack(depth, previous)
            raise


def _restore_mode_stack(depth: int, router: _Router | None) -> None:
    if torch._C._len_torch_function_stack() > depth:
        torch._C._pop_torch_function_stack()
    elif torch._C._len_torch_function_stack() < depth:
        torch._C._push_on_torch_function_stack(router)


def call_routed(on_call: Callable[[str, FallbackReason | None], None], function: Callable[[], Any]) -> Any:
    """Call `function` with this thread's attention and linear calls routed to tfm."""
    return _call_with_router(_Router(on_call), function)


def call_unrouted(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with routing paused: for handlers, and for modules whose fast path any mode disables."""
    router = settings.current.router
    if router is None or torch.overrides._get_current_function_mode() is not router:
        return function(*args)
    return _call_with_router(None, function, *args)

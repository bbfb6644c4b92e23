"""Distinguishes a kernel that cannot be built or run from an unrelated exception raised during its call."""

import errno
from collections.abc import Callable

import torch

from tfm_kernels import UnsupportedInputError


class KernelUnavailableError(Exception):
    """Building or self-testing a kernel fails reproducibly in this process."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # PyTorch's CPU allocator and the CUDA driver report it only in the message of a more general error.
    has_message = any(text in str(error) for text in ("can't allocate memory", "out of memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or has_message


def _is_external(error: BaseException) -> bool:
    return isinstance(error, TimeoutError | torch.AcceleratorError | UnsupportedInputError) or is_out_of_memory(error)


def _get_root_cause(error: BaseException) -> BaseException:
    """Triton wraps any exception that interrupts its code generator."""
    return error if error.__cause__ is None else _get_root_cause(error.__cause__)


def _require_no_recurrence(function: Callable[[], object], first_error: BaseException) -> None:
    try:
        function()
    except Exception as error:
        if type(_get_root_cause(error)) is type(first_error):
            raise KernelUnavailableError(f"{type(first_error).__name__}: {first_error}") from first_error
        if _is_external(error):
            raise


def probe_kernel[Result](function: Callable[[], Result]) -> Result:
    """Call `function`, which must not write to the user's tensors.

    A signal handler or another thread can raise an exception of any type inside `function`. Such an exception does not
    recur on a second attempt, and is re-raised.

    Raises:
        KernelUnavailableError: If both attempts raise the same type of exception.
    """
    try:
        return function()
    except Exception as error:
        if not _is_external(_get_root_cause(error)):
            _require_no_recurrence(function, _get_root_cause(error))
        raise _get_root_cause(error) from None

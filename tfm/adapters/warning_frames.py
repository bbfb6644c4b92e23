"""Keeps tfm's wrappers out of the count of `warnings.warn(stacklevel=...)`, so a library's warnings point at the user.

Python has no public way for a caller to do that, and catching and repeating the warnings is not thread-safe. But
`warnings` skips the frames of the import system, which it recognizes by their file name.
"""

from collections.abc import Callable
from typing import Any

_SKIPPED_SUFFIX = " (as importlib._bootstrap)"


def hide_wrappers(method: Callable[..., Any]) -> None:
    """Hide `method` and the wrappers of tfm that it wraps. Tracebacks still show them."""
    function: Any = method
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("tfm."):
        code = function.__code__
        function.__code__ = code.replace(co_filename=code.co_filename + _SKIPPED_SUFFIX)
        function = getattr(function, "__wrapped__", None)

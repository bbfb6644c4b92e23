"""Numba's disk cache, verified by a digest. Numba itself raises on a truncated file, and executes a corrupted one."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache


def _compute_digest(paths: list[Path]) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).digest()


def compile_cached(function: Callable[..., Any], compile_function: Callable[..., Any]) -> Any:
    """Return `compile_function(cache=True)`, after deleting the cache files of `function` if they are damaged.

    The files are found by `function.__qualname__`, which must be unique.
    """
    try:
        directory = Path(FunctionCache(function).cache_path)
    except RuntimeError:  # Numba found no writable directory
        return compile_function(cache=False)
    pattern, digest_path = f"*.{function.__qualname__}-*.nb[ic]", directory / f"{function.__qualname__}.sha256"
    try:
        paths, is_intact = list(directory.glob(pattern)), False
        with contextlib.suppress(FileNotFoundError):
            is_intact = _compute_digest(paths) == digest_path.read_bytes()
        for path in () if is_intact else paths:
            path.unlink(missing_ok=True)
        compiled = compile_function(cache=True)
        if not compiled.cache_hits:
            digest_path.write_bytes(_compute_digest(list(directory.glob(pattern))))
    except TimeoutError:  # from a signal handler
        raise
    except OSError:  # the disk is full, or another process has deleted the files
        return compile_function(cache=False)
    return compiled

"""Layer specs, and the kernels that run them: `gpu` on Triton and `cpu` on Numba."""

import functools
import hashlib
from pathlib import Path


class UnsupportedInputError(ValueError):
    """A launcher rejected its inputs before writing anything. The kernel itself has not failed."""


@functools.cache
def get_source_version(subpackage: str) -> str:
    """Return a digest of the sources in `subpackage` (`gpu` or `cpu`) and of the shared modules."""
    package = Path(__file__).parent
    paths = sorted([*package.glob("*.py"), *(package / subpackage).rglob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]

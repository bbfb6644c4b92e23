"""Parity of the kernels on a device."""

from collections.abc import Iterable, Iterator

import torch

import tfm
from tfm.benchmark.cases import Case
from tfm.benchmark.records import Row
from tfm.engine.routes import KERNEL_BACKENDS


def get_combinations(
    cases: Iterable[Case], dtypes: Iterable[torch.dtype] | None = None, backend: str = "triton"
) -> list[tuple[Case, torch.dtype]]:
    """Return the (case, dtype) pairs that `backend` has a kernel for. `dtypes` defaults to all."""
    supported = KERNEL_BACKENDS[backend].dtypes
    return [
        (case, dtype)
        for dtype in dtypes or supported
        for case in cases
        if dtype in supported and case.has_kernel(backend, dtype)
    ]


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_cases(
    pairs: Iterable[tuple[Case, torch.dtype]], device: torch.device, last: int | None = None, backend: str = "triton"
) -> Iterator[Row]:
    """Yield a row per pair. It passes only if its kernel ran and was within tolerance."""
    for case, dtype in pairs:
        kernel = case.get_kernel_name(backend)
        row: Row = {"kernel": f"{backend}.{kernel}", "case": str(case), "dtype": get_dtype_name(dtype)}
        try:
            with tfm.backend(backend), tfm.ops.trace() as steps:
                result = case.build(device, dtype).parity(last)
        except Exception as error:
            yield row | {"passed": False, "failure": f"{type(error).__name__}: {error}"[-300:]}
        else:
            ran = steps[row["kernel"]] > 0
            yield row | {"error": result.error, "allowed_error": result.allowed, "passed": result.passed and ran}

"""Times the compilation of what each library's first GPU call launches: `python -m bench.compile_times`."""

import importlib.metadata
import multiprocessing
import os
import tempfile
import time

import torch

from bench import traffic
from bench.cpu_records import save_record
from bench.launches import LibraryCase
from tfm.benchmark import libraries
from tfm.benchmark.checking import get_dtype_name
from tfm.benchmark.records import Row
from tfm_kernels.gpu.offline import TARGETS, compile_launch


@torch.no_grad()
def measure_library(library: str) -> Row:
    case = LibraryCase(library, traffic.LIBRARY_SIZE)
    launches, _ = traffic.record_library_launches(case, libraries.create_network(library, is_shallow=True))
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TRITON_CACHE_DIR"] = cache_directory
        start = time.perf_counter()
        kernels = {compile_launch(launch, TARGETS["sm_90"]).hash for launch in launches}
        seconds = time.perf_counter() - start
    dtype = get_dtype_name(traffic.get_default_dtype(library))
    return {"library": library, "dtype": dtype, "kernels": len(kernels), "compile_seconds": seconds}


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # Triton also caches in memory
        rows = pool.map(measure_library, libraries.LIBRARY_MODELS, chunksize=1)
    version = importlib.metadata.version("triton")
    save_record("compile", f"{traffic.LIBRARY_SIZE}, compiled for sm_90 by Triton {version} on one core", rows)

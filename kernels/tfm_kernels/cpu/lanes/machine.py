"""SIMD features of Numba's target CPU. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override the target."""

import os

from numba.core import codegen, config

FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURE_SET = set(FEATURES.split(","))
_AVX512 = {"+avx512f", "+avx512dq", "+avx512bw"} <= _FEATURE_SET

# LLVM legalizes vectors to the available registers, so tests can select either width on any CPU.
LANES = int(os.environ.get("TFM_CPU_LANES") or (16 if _AVX512 else 8))
if LANES not in (8, 16):
    raise ValueError(f"TFM_CPU_LANES must be 8 or 16, got {LANES}")

HAS_AVX512 = _AVX512 and LANES == 16
HAS_BF16_DOT = HAS_AVX512 and "+avx512bf16" in _FEATURE_SET  # dot products of bf16 pairs in 32-bit words

# Six rows of this many accumulators use 3/4 of the registers: 32 with AVX-512, 16 with AVX2.
GEMM_VECTORS = 4 if LANES == 16 else 2
GEMM_TOKENS = GEMM_VECTORS * LANES  # the width of the microkernel's register tile

"""Fused CPU kernels in Numba. Importing a kernel's module compiles it, or loads it from Numba's cache.

A panel is an fp32 `[channels, tokens]` buffer with tokens in the SIMD lanes. Norms, RoPE and softmax therefore need no
horizontal reduction, and one GEMM routine reads its other operand in place. Sizes and block specs are run-time values,
so one compilation serves every model and both precisions.
"""

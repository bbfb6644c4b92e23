"""Triton kernels and their launchers. This file, `config_tables` and `limits` import without Triton."""

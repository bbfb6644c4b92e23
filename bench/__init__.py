"""Benchmarks and reports that need the checkout."""

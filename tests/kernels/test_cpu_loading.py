"""A corrupted compiler cache is rebuilt, and a missing Numba or PyTorch feature is not an error."""

import importlib.util
import sys

import numba
import pytest

from tests.helpers import run_python
from tfm_kernels.cpu.lanes.disk_cache import compile_cached

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-20],
    "zeroed": lambda content: content[: len(content) // 4] + bytes(16) + content[len(content) // 4 + 16 :],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
def test_corrupted_cache_file_is_rebuilt(suffix, corruption, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (source := tmp_path / "routines.py").write_text("def add_one(x):\n    return x + 1\n")
    spec = importlib.util.spec_from_file_location("routines", source)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "routines", module)

    def count_cache_hits():
        compiled = compile_cached(
            module.add_one, lambda cache: numba.cfunc("int64(int64)", cache=cache)(module.add_one)
        )
        assert compiled.ctypes(41) == 42
        return compiled.cache_hits

    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (path,) = (tmp_path / "cache").rglob(f"*.{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


PREDICT_SCRIPT = """
import torch, tfm
model, x, y = tfm.models.NanoTabPFN().eval().requires_grad_(False), torch.randn(900, 3), torch.arange(800) % 2
with tfm.ops.trace() as steps:
    actual = model.predict(model.encode_context(x[:800], y), x[800:])
with tfm.backend("reference"):
    torch.testing.assert_close(actual, model(x, y))
print(steps["numba.block"] > 0, steps["fell back"] > 0)
"""


def test_disabled_jit_falls_back_to_pytorch(tmp_path):
    result = run_python(
        "-c", PREDICT_SCRIPT, NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path), TFM_TUNING_DIR=str(tmp_path)
    )
    assert result.stdout.strip() == "False True"


def test_kernels_run_on_a_pytorch_without_openmp():
    hide_symbol = """
import ctypes
find_symbol = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: find_symbol(library, name.replace("omp_pause", "missing"))
"""
    assert run_python("-c", hide_symbol + PREDICT_SCRIPT).stdout.strip() == "True False"

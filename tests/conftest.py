import os
import tempfile

import tests.startup.sitecustomize  # noqa: F401

# isort: split
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
os.environ["TFM_TUNING_DIR"] = tempfile.mkdtemp(prefix="tfm-tests-")  # never the user's own autotune cache
os.environ.pop("TFM_BACKEND", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import pytest
from hypothesis import HealthCheck, settings

import tfm
from tests import bounds
from tests.helpers import KERNELS
from tfm.engine import kernel_backend, profitability

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    bounds.install()


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def clear_plans():
    """A plan would bypass what one test patches in a launcher, and carry it into later tests."""
    for selector in kernel_backend.selectors.values():
        selector.plans.clear()


@pytest.fixture
def empty_autotune_cache(monkeypatch, tmp_path):
    """Simulate a machine without saved self-test results or configs."""
    monkeypatch.setenv("TFM_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_backend, "selectors", {})


@pytest.fixture(params=["triton", "numba"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(KERNELS, "name", request.param)
    # Deterministic mode fills new memory with NaN, which exposes reads of uninitialized scratch memory.
    torch.use_deterministic_algorithms(request.param == "numba")
    yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["torch", "numba"])
def cpu_backend(request):
    with tfm.backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def zero_gemm_threshold(monkeypatch):
    """The default of `MIN_CPU_GEMM_FLOPS` depends on the processor."""
    monkeypatch.setattr(profitability, "MIN_CPU_GEMM_FLOPS", 0)

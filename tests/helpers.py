import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import datasets
from torch.fx.experimental.proxy_tensor import make_fx

import tfm
from tfm.benchmark.weights import build_seeded
from tfm.tolerance import parity

ROOT = Path(__file__).parent.parent
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
HALVES = [torch.float16, torch.bfloat16]
DTYPES = [*HALVES, torch.float32]
SMALL_TABICL_SIZES = dict(
    width=32, heads=2, inducing_points=8, column_blocks=2, row_blocks=2, cls_tokens=2, icl_blocks=2, icl_heads=2
)


def assert_parity(actual, pytorch, exact):
    result = parity(actual, pytorch, exact)
    assert result.passed, result


def assert_rows_vary(outputs):
    """Assert that the outputs differ between rows. Constant outputs would pass with any attention."""
    outputs = torch.as_tensor(outputs).double()
    assert outputs.std(dim=-2 if outputs.ndim > 1 else 0).max() > 1e-3 * outputs.abs().max()


def get_device(backend):
    """Numba's kernels take only CPU tensors, even on a machine with a GPU."""
    return torch.device("cpu") if backend == "numba" else DEVICE


class Kernels:
    """The kernel backend under test. The `kernels` fixture sets it; otherwise it is Triton."""

    name = "triton"

    @property
    def device(self):
        return get_device(self.name)

    def get_dtype(self, dtype):
        """Return `dtype`, but fp32 in place of fp16 for Numba, whose kernels do not support it."""
        return torch.float32 if self.name == "numba" and dtype == torch.float16 else dtype

    def to_device(self, value, dtype):
        return value.to(self.device, self.get_dtype(dtype))


KERNELS = Kernels()
triton_only = pytest.mark.parametrize("kernels", ["triton"], indirect=True)


@contextmanager
def on_kernels(*kernels):
    """Select the backend under test, and assert that `kernels` ran and that PyTorch's attention did not."""
    with tfm.backend(KERNELS.name), tfm.ops.trace() as steps:
        yield steps
    assert steps["torch.attention"] == 0
    assert all(steps[f"{KERNELS.name}.{kernel}"] for kernel in kernels), steps


def assert_model_parity(model, x, y, actual=None):
    actual = model(x, y) if actual is None else actual
    with tfm.backend("reference"):
        pytorch, exact = model(x, y), copy.deepcopy(model).double()(x.double(), y)
    assert_parity(actual, pytorch, exact)


def trace_model(model, *inputs):
    """Return `model` traced with TorchScript, if this PyTorch has it, and with `make_fx`."""
    jit_traces = [torch.jit.trace(model, inputs, check_trace=False)] if hasattr(torch.jit, "trace") else []
    return [*jit_traces, make_fx(lambda *arguments: model(*arguments), _error_on_data_dependent_ops=False)(*inputs)]


def create_small_tabicl(seed=0, **sizes):
    return build_seeded(lambda: tfm.models.NanoTabICL(**SMALL_TABICL_SIZES | sizes), seed)


def create_small_tabpfn(seed=0, **sizes):
    return build_seeded(
        lambda: tfm.models.NanoTabPFN(**dict(width=48, heads=2, hidden=64, layers=2, classes=3) | sizes), seed
    )


def create_table(*batch, rows=30, context_rows=20, columns=4, classes=3):
    return torch.randn(*batch, rows, columns), torch.randint(classes, (*batch, context_rows))


def load_real_table(name, rows, columns=None):
    """Return shuffled, standardized rows of one of scikit-learn's bundled datasets."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))[:rows]
    x = x[order, :columns]
    return ((x - x.mean(0)) / (x.std(0) + 1e-6)).astype(np.float32), y[order]


def run_python(*arguments, cwd=ROOT, check=True, **environment_overrides):
    """Run a Python subprocess with the checkout on `PYTHONPATH` and Triton's interpreter off."""
    directories = os.environ.get("PYTHONPATH", ""), ROOT, ROOT / "kernels", ROOT / "tests" / "startup"
    path = os.pathsep.join(map(str, directories)).lstrip(os.pathsep)
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} | environment_overrides
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result


def get_torchrun_arguments(rank_count):
    """Return the arguments that start `rank_count` processes on loopback, at an ephemeral port."""
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={rank_count}", *address]

"""On a GPU, a small block without a fused kernel would only add launch overhead, so it falls back to the library."""

import copy

import pytest
import torch
from sdm.cache import Cache

import tfm
from tests.helpers import DEVICE, create_table
from tfm.adapters import routing
from tfm.benchmark import libraries
from tfm.engine import profitability, routes
from tfm.engine.selector import KernelSelector
from tfm.engine.self_test import SelfTestResult
from tfm.engine.triton_backend import TritonBackend

pytestmark = pytest.mark.usefixtures("real_thresholds")


@pytest.fixture(autouse=True)
def auto_selects_triton(monkeypatch):
    monkeypatch.setitem(routes.DEVICE_KERNELS, DEVICE.type, "triton")
    monkeypatch.setattr(TritonBackend, "check_device_support", lambda *args: None)
    monkeypatch.setattr(KernelSelector, "_get_self_test", lambda *_, **__: SelfTestResult(True, "other tests check it"))


def create_small_table():
    return (tensor.to(DEVICE) for tensor in create_table(rows=8, context_rows=6, columns=1))


@pytest.mark.parametrize("library", ["tabpfn-v2_5", "tabpfn-v3", "kumo-small"])
def test_small_blocks_match_the_library_bitwise_and_skip_later_checks(library, monkeypatch):
    monkeypatch.setenv("TFM_CONTEXT_CACHE", "0")  # else the second call is one that fills a cache
    original, (x, y) = libraries.create_network(library, is_shallow=True).to(DEVICE), create_small_table()
    accelerated, name = tfm.accelerate(copy.deepcopy(original)), library.removesuffix("-small")
    expected = libraries.call_network(name, original, x, y)
    with tfm.ops.trace() as steps:
        assert torch.equal(libraries.call_network(name, accelerated, x, y), expected)
    assert not steps and "too small to gain" in str(tfm.explain(accelerated))
    monkeypatch.setattr(routing, "require_patchable", None)
    assert torch.equal(libraries.call_network(name, accelerated, x, y), expected)


def test_same_query_row_runs_on_tfm_with_a_longer_context(monkeypatch):
    network = tfm.accelerate(libraries.create_network("kumo-small", is_shallow=True).to(DEVICE))
    x, y = (tensor.to(DEVICE) for tensor in create_table(rows=21, context_rows=20, columns=1))
    categorical = torch.zeros(1, dtype=torch.bool, device=DEVICE)

    def runs_on_tfm(context_rows):
        cache = Cache()
        with tfm.backend("reference"):
            network(x[:context_rows], y[:context_rows], categorical, cache=cache)
        cache.freeze()
        with tfm.ops.trace() as steps:
            network(x[20:], y[:0], categorical, cache=cache)
        return steps["runtime"] > 0

    monkeypatch.setattr(profitability, "is_block_too_small", lambda backend, block, x, key_count: key_count != 20)
    assert [runs_on_tfm(6), runs_on_tfm(20)] == [False, True]

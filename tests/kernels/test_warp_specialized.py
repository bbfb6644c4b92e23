"""Warp-specialized attention. Without a Hopper GPU, PyTorch replaces the loop, and the other kernels are tested."""

import sys
from types import SimpleNamespace

import pytest
import torch

import tfm
from tests.helpers import DEVICE, HALVES
from tests.kernels.test_attention import SCORES, check_context, inputs, qassmax_for, with_scores
from tfm.engine import settings
from tfm.engine.torch_attention import pytorch_attention
from tfm_kernels.gpu import attention, config_tables, launch
from tfm_kernels.recorder import override_state

pytestmark = pytest.mark.skipif(launch.get_target(DEVICE).architecture != 90, reason="the kernel is for Hopper")


def attend_with_pytorch(view, tma_args, row_terms, scale, config):
    out = view["out"]
    key, value = (args.base.transpose(2, 3).float() for args in tma_args)
    out.copy_(pytorch_attention(out.float(), key, value, scale))
    out[0, 0, -1, 0] = torch.nan  # as if this query's softmax were invalid


@pytest.fixture(autouse=True)
def force_warp_specialized(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(attention, "INTERPRETED", False)
        monkeypatch.setitem(
            sys.modules,
            "tfm_kernels.gpu.warp_specialized",
            SimpleNamespace(attend_warp_specialized=attend_with_pytorch),
        )
        monkeypatch.setattr(config_tables, "LONG_KEYS", 128)
    calls, original = [], attention._launch_warp_specialized
    monkeypatch.setattr(
        attention, "_launch_warp_specialized", lambda *arguments: calls.append(1) or original(*arguments)
    )
    keys = [config_tables.ConfigKey("attention", "long", dtype, 64) for dtype in HALVES]
    table = {str(key): config_tables.get_config(key, 90, {})._replace(warp_specialized=True) for key in keys}
    with override_state(splits_keys=False), settings.override("config_table", table):
        yield
    assert calls


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("queries", "extra_keys"), [(17, 0), (65, 1), (192, 127), (193, 128), (330, 300)])
def test_lengths_around_tile_boundaries(queries, extra_keys, dtype):
    q, k, v = inputs(queries, config_tables.LONG_KEYS + extra_keys, head_dim=64, dtype=dtype, sharpness=3)
    check_context(q, k, v, qassmax_for(q))


@pytest.mark.parametrize("dtype", HALVES)
def test_grouped_query_attention_ignores_keys_past_the_end(dtype):
    q, k, v = inputs(20, config_tables.LONG_KEYS + 150, 2, 2, heads=4, key_heads=2, head_dim=64, dtype=dtype)
    k[..., -100:, :, :] = v[..., -100:, :, :] = torch.nan
    check_context(q, k[..., :-100, :, :], v[..., :-100, :, :])


@pytest.mark.skipif(DEVICE.type == "cpu", reason="it tests the loop itself")
@pytest.mark.parametrize("dtype", HALVES)
def test_every_variant_of_the_loop(dtype):
    key = config_tables.ConfigKey("attention", "long", dtype, 64)
    for config in config_tables.get_candidates(key, 90):
        if config.warp_specialized:
            with settings.override("config_table", {str(key): config}):
                check_context(*inputs(200, config_tables.LONG_KEYS + 77, head_dim=64, dtype=dtype, sharpness=3))


@pytest.mark.skipif(DEVICE.type == "cpu", reason="it tests the loop itself")
@pytest.mark.parametrize("extra_keys", [0, 77])
def test_int8_loop_equals_the_plain_kernel(extra_keys):
    q, k, v = inputs(200, config_tables.LONG_KEYS + extra_keys, 2, heads=4, key_heads=2, head_dim=64, sharpness=3)
    q[0, 5] *= 500  # out of range
    key, results = config_tables.ConfigKey("int8_attention", "long", q.dtype, 64), []
    for config in config_tables.get_first_use_candidates(key, 90):
        with (
            tfm.backend("triton"),
            tfm.attention_precision("int8"),
            settings.override("config_table", {str(key): config}),
        ):
            results.append(tfm.ops.context_attention(q, k, v))
    torch.testing.assert_close(*results, rtol=0, atol=2**-8)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="it tests the loop itself")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", SCORES)
def test_extreme_scores(name, dtype):
    padded = (torch.nn.functional.pad(x, (0, 48)) for x in with_scores(SCORES[name], dtype, queries=200))
    check_context(*padded, scale=0.25)

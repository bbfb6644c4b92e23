"""A step with a cached execution plan repeats its launches on new tensors and weights."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tfm
from tests.helpers import DEVICE
from tfm import engine
from tfm.benchmark.weights import build_seeded
from tfm.engine import selector
from tfm.engine.plans import ExecutionPlan, launch_eagerly
from tfm.models.specs import extract_transformer_block
from tfm.runtime import library_calls
from tfm_kernels.gpu import config_tables, launch, linear
from tfm_kernels.layers import DenseKV, Norm


class FakeCompiledKernel:
    """Gives an interpreted kernel the launch interface of a compiled one."""

    def __init__(self, kernel):
        self.kernel, self.asm = kernel, {"ptx": ""}

    def __getitem__(self, grid):
        return self.kernel[grid[:1]]


@pytest.fixture(autouse=True)
def built_launches(monkeypatch):
    """The launches whose arguments were built instead of taken from a cached plan."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(type(linear.linear_kernel), "warmup", lambda kernel, *_, **__: FakeCompiledKernel(kernel))
    launches, create = [], launch.CompiledLaunch
    monkeypatch.setattr(launch, "CompiledLaunch", lambda *fields: launches.append(create(*fields)) or launches[-1])
    return launches


def create_backend():
    return engine.create_backend(engine.Route("triton", strict=True), DEVICE, torch.float16)


def create_randn(*shape):
    return torch.randn(shape, device=DEVICE).half()


def assert_matches_direct_launch(result, call):
    with mock.patch.object(selector, "record_plan", lambda kernel, *_: ExecutionPlan(partial(launch_eagerly, kernel))):
        create_backend().selector.plans.clear()
        assert torch.equal(result, call())


@pytest.mark.parametrize(("width", "heads", "tokens"), [(256, 4, 3), (128, 8, 20), (64, 2, 20)])
def test_layers_of_one_shape_share_a_plan_but_not_weights(built_launches, width, heads, tokens):
    def create_call(seed):
        module = build_seeded(lambda: tfm.nn.TransformerBlock(width, heads, qassmax=True), seed).to(DEVICE)
        x, source = create_randn(1, tokens, width), create_randn(1, 70, width)
        return lambda: library_calls.run_cross_block(create_backend(), extract_transformer_block(module), x, source)

    first, second = create_call(0), create_call(1)
    first()
    built_launches.clear()
    result = second()
    assert not built_launches
    assert_matches_direct_launch(result, second)


def test_requested_backend_refuses_miscompiled_code(monkeypatch):
    monkeypatch.setattr(launch, "check_registers", mock.Mock(side_effect=RuntimeError("miscompiled")))
    create_backend().selector.plans.clear()
    with pytest.raises(RuntimeError, match="miscompiled"):
        create_backend().normalize(create_randn(3, 32), Norm(None, None, 1e-5))


def test_plan_rebinds_tma_descriptors_to_new_keys(built_launches):
    def create_call():
        q, kv = create_randn(1, 20, 1, 64), DenseKV(*create_randn(2, 1, config_tables.LONG_KEYS, 1, 64))
        return lambda: create_backend().attend(q, kv, 0.125)

    first, second = create_call(), create_call()
    first()
    assert any(hasattr(argument, "block_shape") for argument in built_launches[0].arguments)
    built_launches.clear()
    result = second()
    assert not built_launches
    assert_matches_direct_launch(result, second)


@settings(max_examples=40)
@example(offset=0, step=1, weight_step=1, eps=1e-5, in_place=True)  # runs before the same call with in_place=False
@given(
    offset=st.sampled_from([0, 1]),
    step=st.sampled_from([1, 2]),
    weight_step=st.sampled_from([1, 2]),
    eps=st.sampled_from([1e-5, 0.5]),
    in_place=st.booleans(),
)
def test_different_calls_never_share_a_plan(offset, step, weight_step, eps, in_place):
    """The plans of earlier examples stay cached. A strided weight is copied before the launch."""
    x, branch = create_randn(6, 64)[:, offset : offset + 16 * step : step], create_randn(6, 16)
    x = x.contiguous() if step == 1 and not offset else x
    norm = Norm(create_randn(16 * weight_step)[::weight_step], None, eps)
    expected = torch.layer_norm(x.float() + branch, [16], norm.weight.float(), None, eps)
    out = x if in_place else torch.empty_like(branch)
    create_backend().add_branch(x, branch, norm, out)
    torch.testing.assert_close(out, expected.half())

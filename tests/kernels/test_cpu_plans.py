"""A cached CPU plan matches a new one bitwise, whatever has changed since it was recorded."""

import copy
import weakref

import pytest
import torch

import tfm
from tfm import engine
from tfm.benchmark.weights import build_seeded
from tfm.engine.lru_cache import LruCache
from tfm.models.specs import extract_transformer_block
from tfm_kernels import UnsupportedInputError
from tfm_kernels.cpu import executor, launch
from tfm_kernels.layers import DenseKV, Linear
from tfm_kernels.recorder import override_state

CPU = torch.device("cpu")


def create_backend(dtype=torch.float32):
    return engine.create_backend(engine.Route("numba", strict=True), CPU, dtype)


def create_wide_block(dtype=torch.float32):
    return build_seeded(lambda: tfm.nn.TransformerBlock(256, 4, qassmax=True)).to(dtype)


def run_block(module, x, kv, out):
    if kv is None:
        create_backend(x.dtype).self_block(extract_transformer_block(module), x, out)
    else:
        create_backend(x.dtype).cross_block(extract_transformer_block(module), x, kv, out)
    return out


def create_inputs(keys, dtype=torch.float32):
    kv = DenseKV(*torch.randn(2, 2, keys, 4, 64).to(dtype)) if keys else None
    return torch.randn(2, 3, 256).to(dtype), kv


@pytest.mark.parametrize("keys", [0, 150])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replayed_block_uses_new_inputs_and_current_weights(monkeypatch, keys, dtype):
    """bf16 norms and biases are converted in each run."""
    module, (x, kv) = create_wide_block(dtype), create_inputs(keys, dtype)
    run_block(module, x, kv, torch.empty_like(x))
    for weight in module.parameters():
        weight.data.neg_()
    x, kv = create_inputs(keys, dtype)
    with override_state(splits_keys=False):  # disables the plan cache
        expected = run_block(copy.deepcopy(module), x, kv, torch.empty_like(x))
    monkeypatch.setattr(launch, "Packer", None)
    assert torch.equal(run_block(module, x, kv, torch.empty_like(x)), expected)


def test_long_launch_is_split_into_native_calls_with_identical_output(monkeypatch):
    module, x, calls = create_wide_block(), torch.randn(1, 400, 256), []
    expected = run_block(module, x, None, torch.empty_like(x))
    create_backend().selector.plans.clear()
    monkeypatch.setattr(launch, "FLOPS_PER_CALL", 1)
    run_native = executor._run_native
    monkeypatch.setattr(executor, "_run_native", lambda *arguments: calls.append(arguments) or run_native(*arguments))
    assert torch.equal(run_block(module, x, None, torch.empty_like(x)), expected)
    assert len(calls) > 1 + 4  # the relocation, and more than one call for some of the four launches


def test_blocks_with_equal_layout_share_plan_without_retaining_weights(monkeypatch):
    first, second, (x, kv) = create_wide_block(), create_wide_block(), create_inputs(150)
    second.mlp[1].weight.data.neg_()
    expected = run_block(second, x, kv, torch.empty_like(x))
    create_backend().selector.plans.clear()
    run_block(first, x, kv, torch.empty_like(x))
    storage = weakref.ref(first.mlp[1].weight.untyped_storage())
    del first
    assert storage() is None
    monkeypatch.setattr(launch, "Packer", None)
    assert torch.equal(run_block(second, x, kv, torch.empty_like(x)), expected)


def test_plan_for_input_aliasing_a_weight_is_not_reused_without_aliasing():
    module = create_wide_block()
    aliased = module.attn.out_lin.weight.data[None, :3]
    run_block(module, aliased, None, torch.empty_like(aliased))
    x = torch.randn(1, 256, 256)[:, :3]
    torch.testing.assert_close(run_block(module, x, None, torch.empty_like(aliased)), module(x, x))


def test_plan_cache_evicts_the_least_recently_used_entry():
    cache = LruCache(max_size=2)
    for key in "abac":
        cache.get_entry(key).append(key)
    assert [cache.get_entry(key) for key in "acb"] == [["a", "a"], ["c"], []]


def test_in_place_plan_is_not_reused_out_of_place():
    module, (x, kv) = create_wide_block(), create_inputs(150)
    in_place = x.clone()
    run_block(module, in_place, kv, in_place)
    assert torch.equal(run_block(module, x, kv, torch.zeros_like(x)), in_place)


def test_replayed_attention_uses_current_scale_strides_and_key_counts():
    q, (k, v) = torch.randn(2, 5, 5, 16), torch.randn(2, 2, 40, 5, 16)
    calls = [
        (q, 0.25, None),
        (q, 0.5, None),
        (q.transpose(1, 2), 0.5, None),
        *((q, 0.5, torch.tensor([count, 9], dtype=dtype)) for dtype in (torch.int64, torch.int32) for count in (3, 30)),
    ]
    torch_backend = engine.create_backend(engine.Route("torch"), CPU, q.dtype)
    for queries, scale, counts in calls:
        arguments = queries, DenseKV(k, v), scale, None, counts
        torch.testing.assert_close(create_backend().attend(*arguments), torch_backend.attend(*arguments))


@pytest.mark.parametrize("tokens", [9, 300])
def test_linear_layers_with_equal_shape_share_plan_but_not_weights(monkeypatch, tokens):
    x, layers = torch.randn(tokens, 32), [Linear(torch.randn(48, 32) / 6, torch.randn(48)) for _ in range(2)]
    for layer in layers:
        torch.testing.assert_close(create_backend().linear(x, layer), torch.nn.functional.linear(x, *layer))
        monkeypatch.setattr(launch, "Packer", None)


def test_tensor_with_freed_storage_is_rejected():
    q = torch.randn(5, 2, 16)
    create_backend().attend(q, DenseKV(torch.randn(5, 2, 16), torch.randn(5, 2, 16)), 0.25)
    kv = DenseKV(q.clone(), q.clone())
    kv.key.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedInputError, match="cannot read"):
        create_backend().attend(q, kv, 0.25)

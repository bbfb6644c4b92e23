"""A cached spec and its execution plans never give a stale result."""

import copy
import gc
import weakref

import pytest
import sdm.nn
import torch
from torch import nn

import tfm
from tests.helpers import assert_model_parity, assert_parity, create_small_tabicl, create_table
from tfm.benchmark import libraries
from tfm.benchmark.weights import build_seeded
from tfm.engine import profitability
from tfm.runtime import extraction
from tfm_kernels import specs


def create_encoder_layer():
    return build_seeded(lambda: nn.TransformerEncoderLayer(64, 4, 96, dropout=0.5, batch_first=True))


def transpose_in_place(weight):
    weight.data = weight.data.T


def replace_storage(weight):
    weight.data = weight.data + 0.1


def share_memory_and_edit(layer):
    layer.linear1.weight.share_memory_()  # the storage stays the same object, at another address
    layer.linear1.weight.data.neg_()


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "through .data": lambda layer: layer.self_attn.in_proj_weight.data.neg_(),
    "a bias through .data": lambda layer: layer.linear2.bias.data[::2].add_(1),
    "new storage": lambda layer: replace_storage(layer.self_attn.in_proj_weight),
    "new strides": lambda layer: transpose_in_place(layer.self_attn.out_proj.weight),
    "shared memory": share_memory_and_edit,
    "a new parameter": lambda layer: setattr(layer.norm1, "weight", nn.Parameter(torch.rand(64))),
    "a new module": lambda layer: setattr(layer, "linear2", build_seeded(lambda: nn.Linear(96, 64), seed=1)),
    "a submodule attribute": lambda layer: setattr(layer.norm2, "eps", 3.0),
    "a root attribute": lambda layer: setattr(layer, "norm_first", True),
    "a hook": lambda layer: layer.linear1.register_forward_hook(lambda module, inputs, output: -output),
    "another class": lambda layer: setattr(layer.linear1, "__class__", DoublingLinear),
    "an instance forward": lambda layer: setattr(layer.norm1, "forward", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("autocast", [False, True])
def test_next_call_reflects_module_change(change, autocast, monkeypatch):
    monkeypatch.setitem(profitability.MIN_CALL_FLOPS, "cpu", 0)
    original, patched, x = create_encoder_layer(), tfm.accelerate(create_encoder_layer()), torch.randn(3, 40, 64)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False), tfm.ops.trace() as steps:
        before = patched(x)
        assert torch.equal(patched(x), before) and steps["numba.block"] == 2
        for layer in (original, patched):
            torch.manual_seed(1)
            CHANGES[change](layer)
        after = patched(x)
        with torch.enable_grad():  # disables PyTorch's fast path, which ignores hooks and subclasses
            pytorch = original(x).detach()
    with torch.enable_grad():
        exact = original.double()(x.double()).detach()
    assert (exact - before).abs().max() > 0.1
    if change in ("another class", "an instance forward"):  # falls back to PyTorch, including its fast path
        assert "runs other code" in str(tfm.explain(patched).calls)
    else:
        assert_parity(after.float(), pytorch.float(), exact)


def test_spec_cache_detects_reordered_layers():
    model, (x, y) = create_small_tabicl(), create_table()
    before, blocks = model(x, y), model.icl_transformer.blocks
    blocks._modules["0"] = blocks._modules.pop("0")
    assert not torch.allclose(model(x, y), before, atol=1e-3)
    assert_model_parity(model, x, y)


def test_training_between_calls_with_gradients_enabled():
    model, (x, y) = create_small_tabicl(), create_table()
    with torch.enable_grad():
        for _ in range(2):
            actual = model.predict(model.encode_context(x[:20], y), x[20:])
            reference = model.train()(x, y)
            torch.testing.assert_close(actual, reference.detach())
            reference.square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_spec_and_launch_plan_are_cached(monkeypatch):
    from tfm_kernels.cpu import launch

    layer, x = tfm.accelerate(create_encoder_layer()), torch.randn(3, 40, 64)
    with tfm.backend("numba"):
        expected = layer(x)
        monkeypatch.setattr(extraction, "extract_encoder_layer", None)
        monkeypatch.setattr(launch, "Packer", None)
        assert torch.equal(layer(x.clone()), expected)


def test_derived_weight_is_recomputed():
    def create_block():
        norms = [nn.Sequential(nn.RMSNorm(16), sdm.nn.SoftplusScale(16)), nn.RMSNorm(16)]
        return sdm.nn.TransformerBlock(64, 4, None, query_transform=norms[0], key_transform=norms[1])

    original, x = build_seeded(create_block), torch.randn(9, 21, 64)
    patched = tfm.accelerate(copy.deepcopy(original))
    with tfm.backend("numba"):
        with torch.inference_mode():
            before = patched(x)
        for block in (original, patched):
            block.attn.query_transform[1].weight.data.add_(2)
        after = patched(x)
    assert not torch.allclose(after, before, atol=1e-2)
    assert_parity(after, original(x), original.double()(x.double()))


def test_specs_are_freed_when_module_is_deleted_or_converted():
    gc.collect()
    registered_count, network = (
        len(specs._registered),
        tfm.accelerate(libraries.create_tabicl_network(icl_num_blocks=1)),
    )
    libraries.call_network("tabicl", network, torch.randn(30, 3), torch.arange(20) % 2)
    assert len(specs._registered) > registered_count
    old_storages = [weakref.ref(weight.untyped_storage()) for weight in network.parameters()]
    network.double()
    assert len(specs._registered) == registered_count and not any(storage() for storage in old_storages)

    layer = tfm.accelerate(create_encoder_layer())
    layer(torch.randn(3, 40, 64))
    weight = weakref.ref(layer.linear1.weight)
    del layer
    assert len(specs._registered) == registered_count and weight() is None

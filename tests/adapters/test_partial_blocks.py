"""Blocks with an MLP or a norm that tfm does not know keep their fused attention."""

import copy
import functools

import pytest
import sdm.nn
import torch
import torch.nn.functional as F
from torch import nn

import tfm
from bench.partial_blocks import DynamicTanh, HandWrittenSwiglu, create_mlp
from tests.helpers import KERNELS, assert_parity, on_kernels
from tfm.benchmark.weights import build_seeded

pytestmark = pytest.mark.usefixtures("kernels")
WIDTH = 32


def check_call(original, call, *inputs):
    original, inputs = original.to(KERNELS.device), [x.to(KERNELS.device) for x in inputs]
    accelerated, copies = tfm.accelerate(copy.deepcopy(original)), [x.clone() for x in inputs]
    with on_kernels():
        actual = call(accelerated, *inputs)
        explanation = str(tfm.explain(accelerated))
    assert all(map(torch.equal, inputs, copies))
    exact = call(copy.deepcopy(original).double(), *(x.double() for x in inputs))
    assert_parity(actual, call(original, *inputs), exact)
    return explanation


def create_sdm_block(mlp=create_mlp, **norms):
    norms = {"query_norm": nn.LayerNorm, "key_value_norm": nn.LayerNorm} | norms
    return build_seeded(
        lambda: sdm.nn.TransformerBlock(
            WIDTH, 2, mlp(WIDTH), **{name: cls and cls(WIDTH) for name, cls in norms.items()}
        )
    )


def call_through_cache(block, x, source):
    first, cache = block(x, source, return_key_value=True)
    return first + block(x * 2, cache)


SDM_CALLS = {
    "self": lambda block, x, source: block(x),
    "cross in place": lambda block, x, source: block(y := x.clone(), source, out=y),
    "cached": call_through_cache,
    "key counts": lambda block, x, source: block(x, source, torch.tensor([7, 2, 5]).to(x.device, torch.int32)),
}
UNKNOWN_LAYERS = {
    "mlp": dict(mlp=HandWrittenSwiglu),
    "query norm": dict(query_norm=DynamicTanh, key_value_norm=None),
    "all": dict(mlp=HandWrittenSwiglu, key_value_norm=DynamicTanh, post_attn_norm=DynamicTanh),
}


@pytest.mark.parametrize("call", SDM_CALLS)
@pytest.mark.parametrize("layers", UNKNOWN_LAYERS)
def test_sdm_block_calls_the_users_layers(layers, call):
    inputs = torch.randn(3, 5, WIDTH), torch.randn(3, 7, WIDTH)
    explanation = check_call(create_sdm_block(**UNKNOWN_LAYERS[layers]), SDM_CALLS[call], *inputs)
    assert "attention on tfm, then its own modules, because" in explanation


def test_unknown_mlp_gets_bounded_batches_if_the_caller_limits_them():
    block, batch_sizes = create_sdm_block(HandWrittenSwiglu), []
    block.mlp.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    with tfm.memory_limit(50_000):
        check_call(block, lambda block, x: block(x, batch_size_limit=4), torch.randn(6, 5, WIDTH))
    assert batch_sizes[:3] == [2, 2, 2]


@pytest.mark.parametrize("activation", [nn.ReLU, functools.partial(nn.GELU, "tanh")])
def test_relu_and_tanh_gelu_run_in_the_kernels(activation):
    block = create_sdm_block(functools.partial(create_mlp, activation=activation))
    assert "block, in fused kernels" in check_call(block, lambda block, x: block(x), torch.randn(3, 5, WIDTH))


@pytest.mark.parametrize("has_unknown_norm", [False, True])
@pytest.mark.parametrize(("norm_first", "batch_first"), [(False, False), (True, True), (True, False)])
def test_encoder_layer_calls_the_users_layers(norm_first, batch_first, has_unknown_norm):
    def create_layer():
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 48, 0.1, F.silu, batch_first=batch_first, norm_first=norm_first)
        if has_unknown_norm:
            layer.norm1 = DynamicTanh(WIDTH)
        return layer

    check_call(build_seeded(create_layer), lambda layer, x: layer(x), torch.randn(3, 5, WIDTH))

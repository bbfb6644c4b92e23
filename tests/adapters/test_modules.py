"""Networks and blocks without an estimator: precision, gradients, and fallbacks to the library's code."""

import copy
import io
from unittest import mock

import pytest
import sdm.nn
import torch
from sdm.cache import Cache, Float8PerHead, Float8Tensor
from torch import nn

import tfm
import tfm.adapters.sdm
from tests.helpers import DEVICE, KERNELS, assert_parity, create_table, get_device, on_kernels, trace_model
from tfm.adapters import routing
from tfm.benchmark import libraries
from tfm.benchmark.weights import build_seeded
from tfm.engine import modes
from tfm.runtime import library_calls

BUILDERS = {
    "sdm": lambda: libraries.create_sdm_network(num_embedding_layers=2, num_inducing_points=16, num_icl_layers=1),
    "tabicl": lambda: libraries.create_tabicl_network(
        col_num_blocks=1, col_num_inds=16, row_num_blocks=2, icl_num_blocks=1
    ),
    "tabpfn-v3": lambda: libraries.create_tabpfn_network(
        "v3", nlayers=1, dist_embed_num_blocks=1, feat_agg_num_blocks=2
    )[0],
    "tabpfn-v3_5": lambda: libraries.create_tabpfn_network(
        "v3_5", nlayers=1, dist_embed_num_blocks=1, feat_agg_num_blocks=2
    )[0],
}


def create_block(**options):
    mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
    defaults = dict(mlp=mlp, query_norm=nn.LayerNorm(32), key_value_norm=nn.LayerNorm(32))
    return build_seeded(lambda: sdm.nn.TransformerBlock(32, 4, **defaults | options))


@pytest.mark.parametrize("library", BUILDERS)
def test_networks_under_autocast_on_the_whole_block_kernels(kernels, library):
    original, (x, y) = (
        BUILDERS[library]().to(KERNELS.device),
        (tensor.to(KERNELS.device) for tensor in create_table(rows=18, context_rows=12, columns=2)),
    )
    reference = libraries.call_network(library, original, x, y).double()  # tabicl has no float64 mode; fp32 suffices
    accelerated = tfm.accelerate(copy.deepcopy(original))
    assert list(accelerated.state_dict()) == list(original.state_dict())
    with torch.autocast(KERNELS.device.type, torch.bfloat16):
        expected = libraries.call_network(library, original, x, y)
        with on_kernels("summary", "block"):
            assert_parity(libraries.call_network(library, accelerated, x, y), expected, reference)


@pytest.mark.parametrize(
    ("backend", "classes"), [("torch", 10), ("torch", 25), ("numba", 10), ("numba", 25), ("triton", 10)]
)
def test_sdm_caches_batches_and_many_classes(classes, backend):
    original = BUILDERS["sdm"]().to(device := get_device(backend))
    accelerated, x = tfm.accelerate(copy.deepcopy(original)), torch.randn(2, 35, 2, device=device)
    y, cache = torch.arange(60, device=device).view(2, 30) % classes, Cache()
    expected = original(x, y, num_classes=classes)
    with tfm.backend(backend):
        accelerated(x[:, :30], y, cache=cache, num_classes=classes)
        cache.freeze()
        torch.testing.assert_close(accelerated(x[:, 30:], y[:, :0], cache=cache, num_classes=classes), expected)
    torch.testing.assert_close(original(x[:, 30:], y[:, :0], cache=cache, num_classes=classes), expected)
    assert list(tfm.explain(accelerated).calls) == ["ran on the runtime"]


@pytest.mark.parametrize("library", ["sdm", "tabicl", "tabpfn-v3"])
def test_fine_tuning_matches_library_gradients_and_uses_updated_weights(library):
    original, (x, y) = BUILDERS[library](), create_table()
    accelerated, results = tfm.accelerate(copy.deepcopy(original)), []
    libraries.call_network(library, accelerated, x, y)
    for network in (accelerated, original):
        with torch.enable_grad():
            libraries.call_network(library, network.train(), x, y).square().mean().backward()
        torch.optim.SGD(network.parameters(), lr=0.1, fused=True).step()
        results.append(
            ([weight.grad for weight in network.parameters()], libraries.call_network(library, network.eval(), x, y))
        )
    torch.testing.assert_close(*results)


def test_patch_survives_to_and_torch_save():
    accelerated, buffer, x = tfm.accelerate(create_block()), io.BytesIO(), torch.randn(3, 5, 32).double()
    torch.save(accelerated.to(torch.float64), buffer)
    with tfm.ops.trace() as steps:
        result = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)(x)
    assert steps["runtime"] == 1
    torch.testing.assert_close(result, tfm.restore(accelerated)(x))


CALLS = {
    "unbatched": lambda m, x: m(x[0]),
    "empty": lambda m, x: m(x[:, :0], x),
    "no keys": lambda m, x: m(x, x[:, :0]),
    "shared keys": lambda m, x: m(x, x[0]),
    "shared queries": lambda m, x: m(x[0], x),
    "not contiguous": lambda m, x: m(x.transpose(0, 1)),
    "padded": lambda m, x: m(x, seqused_key_value=torch.tensor([9, 2, 5], dtype=torch.int32)),
    "in place": lambda m, x: m(x, x[:, :4], out=x),
    "cached": lambda m, x: m(x, m(x[:, :2], x, return_key_value="temporary")[1]),
}
OPTIONS = {
    "grouped heads": lambda: dict(num_key_value_heads=2, query_scaling=sdm.nn.QASSMax(8, 4)),
    "one norm": lambda: dict(key_value_norm=None, mlp=None, scale=0.7, post_attn_norm=nn.RMSNorm(32)),
    "rope": lambda: dict.fromkeys(["query_transform", "key_transform"], sdm.nn.RotaryEmbedding(8, "split_half")),
}


@pytest.mark.parametrize("limit", [5000, 2**31])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("call", CALLS)
def test_sdm_block_call_variants(cpu_backend, call, options, limit):
    original, x = create_block(**OPTIONS[options]()), torch.randn(3, 9, 32)
    accelerated = tfm.accelerate(copy.deepcopy(original))
    with tfm.memory_limit(limit):
        torch.testing.assert_close(CALLS[call](accelerated, x.clone()), CALLS[call](original, x.clone()))
    assert list(tfm.explain(accelerated).calls) == ["ran on the runtime"]


def test_output_partly_overlaps_input():
    original, x = create_block(), torch.randn(3, 9, 32)
    expected = original(x[:, :8], x)
    with tfm.memory_limit(5000):
        torch.testing.assert_close(tfm.accelerate(original)(x[:, :8], x, out=x[:, 1:]), expected)


class DoubledResidualBlock(sdm.nn.TransformerBlock):
    def _residual(self, query, attn_out, out=None):
        return super()._residual(query, 2 * attn_out, out)


def create_hooked_block():
    module = create_block()
    module.attn.out_lin.register_forward_hook(lambda module, inputs, output: output + 1)
    return module


def create_block_with_backend_options(**options):
    module = create_block()
    vars(module.attn.sdpa.backend).update(options)
    return module


class HalvedQueries(nn.Module):
    def forward(self, query, **_):
        return query / 2


UNSUPPORTED_BLOCKS = {
    "its own _residual": (lambda: build_seeded(lambda: DoubledResidualBlock(32, 4, None)), {}),
    "forward hook": (create_hooked_block, {}),
    "dropout": (lambda: create_block(dropout=0.5).train(), {}),
    "other code than": (lambda: create_block(query_scaling=HalvedQueries()), {}),
    "the cache is quantized": (lambda: create_block_with_backend_options(kv_cache_format=Float8PerHead()), {}),
    "query scale": (lambda: create_block_with_backend_options(use_query_scale=True), {}),
    "mask": (create_block, {"is_causal": True}),
    "RoPEs differ": (lambda: create_block(query_transform=sdm.nn.RotaryEmbedding(8, "split_half")), {}),
}


@pytest.mark.parametrize("reason", UNSUPPORTED_BLOCKS)
def test_unsupported_block_falls_back_and_is_reported(reason):
    build, kwargs = UNSUPPORTED_BLOCKS[reason]
    module, x, results = build(), torch.randn(3, 9, 32), []
    for change in (tfm.restore, tfm.accelerate):
        torch.manual_seed(0)
        results.append(change(module)(x, **kwargs))
    assert torch.equal(*results)
    assert reason in str(tfm.explain(module))
    with tfm.backend("triton"), pytest.raises(RuntimeError, match=reason):
        module(x, **kwargs)


def test_sdm_cache_format_is_preserved():
    module, x = (
        tfm.accelerate(create_block_with_backend_options(kv_cache_format=Float8PerHead())),
        torch.randn(3, 9, 32),
    )
    assert isinstance(module(x, return_key_value=True)[1].key, Float8Tensor)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracer_sees_library_code():
    accelerated, (x, y) = tfm.accelerate(BUILDERS["tabpfn-v3"]()), create_table()
    with tfm.ops.trace() as steps:
        graphs = trace_model(accelerated, x[:, None], y.float())
    assert not steps
    for graph in graphs:
        torch.testing.assert_close(graph(-x[:, None], y.float()), accelerated(-x[:, None], y.float()))


def test_unsupported_device_falls_back():
    module = tfm.accelerate(create_block()).to("meta")  # simulates MPS and other unsupported devices
    with tfm.ops.trace() as steps:
        module(torch.empty(3, 9, 32, device="meta"))
    assert steps == {"fell back": 1}
    for report in (
        tfm.explain(module),
        tfm.explain(tfm.accelerate(libraries.create_tabicl_estimator(released=True, device="mps"))),
    ):
        assert not report.accelerated
        assert "tfm runs on the CPU and CUDA" in str(report)


def test_forward_hook_inside_a_stage_is_called():
    network, observed = tfm.accelerate(BUILDERS["sdm"]()), []
    network.row_embedding.row_layers[0].register_forward_hook(
        lambda module, inputs, output: observed.append(output.shape)
    )
    libraries.call_network("sdm", network, *create_table())
    assert observed == [(30, 8, 128)]


@pytest.mark.parametrize("library", ["sdm", "tabicl"])
def test_special_and_invalid_inputs_behave_as_in_the_library(library):
    original, (x, y) = BUILDERS[library](), create_table()
    accelerated = tfm.accelerate(copy.deepcopy(original))
    x[22], x[25, 1] = -100, torch.nan  # tabicl's padding value, and a NaN that must stay in its row
    torch.testing.assert_close(
        *(libraries.call_network(library, network, x, y) for network in (accelerated, original)), equal_nan=True
    )
    for invalid_inputs in ((x.double(), y), (x, y - 1)):
        with pytest.raises(Exception) as expected:
            libraries.call_network(library, original, *invalid_inputs)
        with pytest.raises(expected.type):
            libraries.call_network(library, accelerated, *invalid_inputs)


def test_changed_library_code_falls_back(monkeypatch):
    from tabicl._model import attention

    accelerated, (x, y) = tfm.accelerate(BUILDERS["tabicl"]()), create_table()
    before, original_sdpa = libraries.call_network("tabicl", accelerated, x, y), attention.sdpa_with_flattened_batch
    monkeypatch.setattr(
        attention, "sdpa_with_flattened_batch", lambda q, *args, **kwargs: original_sdpa(2 * q, *args, **kwargs)
    )
    after = libraries.call_network("tabicl", accelerated, x, y)
    assert "differs from the tabicl releases" in str(tfm.explain(accelerated))
    assert tfm.explain(accelerated).depth == "single calls"
    assert not torch.allclose(before, after)
    torch.testing.assert_close(after, libraries.call_network("tabicl", tfm.restore(accelerated), x, y))


def test_unsupported_target_error_lists_supported_types():
    for target in (None, "model"):
        with pytest.raises(TypeError, match=r"any torch.nn.Module.*tabicl and tabpfn"):
            tfm.accelerate(target)


def test_sdm_attention_backend_and_standalone_attention_layer():
    def build(backend):
        return build_seeded(lambda: sdm.nn.Attention(32, 4, 2, attention_backend=backend)).to(DEVICE)

    original, x = build("torch"), torch.randn(3, 9, 32, device=DEVICE)
    counts = torch.tensor([9, 2, 5], dtype=torch.int32, device=DEVICE)
    for accelerated in (build("tfm"), tfm.accelerate(build("torch"))):
        with on_kernels("attention"):
            torch.testing.assert_close(accelerated(x, seqused_key_value=counts), original(x, seqused_key_value=counts))
        assert torch.equal(accelerated(x, is_causal=True), original(x, is_causal=True))


@pytest.mark.parametrize("step", ["encode_rows", "predict_rows"])
@pytest.mark.parametrize("library", ["sdm", "tabicl"])
def test_stage_falls_back_on_gpu_out_of_memory(library, step, monkeypatch):
    def run_then_fail(*args, run=getattr(library_calls, step)):  # noqa: B008
        run(*args)
        raise torch.OutOfMemoryError

    original, (x, y) = BUILDERS[library](), create_table()
    accelerated = tfm.accelerate(copy.deepcopy(original))
    monkeypatch.setattr(library_calls, step, run_then_fail)
    with pytest.raises(torch.OutOfMemoryError):  # on a CPU the library has no way to recover
        libraries.call_network(library, accelerated, x, y)
    monkeypatch.setattr(routing, "get_first_weight", lambda module: mock.Mock(is_cuda=True, requires_grad=False))
    torch.testing.assert_close(*(libraries.call_network(library, network, x, y) for network in (accelerated, original)))
    assert "does not fit in GPU memory" in str(tfm.explain(accelerated))


def test_sdm_network_does_not_synchronize_during_graph_capture(monkeypatch):
    network, (x, y) = tfm.accelerate(BUILDERS["sdm"]()), create_table()
    expected = network(x, y, num_classes=10)
    monkeypatch.setattr(modes, "is_capturing", lambda device: True)
    with mock.patch.multiple(torch.Tensor, __bool__=None, item=None, tolist=None, equal=None):
        actual = network(x, y, num_classes=10)
    assert torch.equal(actual, expected)
    with pytest.raises(RuntimeError, match="a label is invalid"):
        network(x, y - 1, num_classes=10)

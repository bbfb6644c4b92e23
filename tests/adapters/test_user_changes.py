"""A change to PyTorch, a class or a tensor applies to an accelerated model as it does to the original."""

import copy
import functools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import wrapt
from tabicl._model import layers as tabicl_layers
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import TorchFunctionMode

import tfm
from tests.adapters.test_any_model import CustomAttention
from tests.adapters.test_modules import BUILDERS, create_block
from tests.formulas import compute_attention
from tests.helpers import create_small_tabicl, create_small_tabpfn, create_table, run_python
from tfm.benchmark import libraries
from tfm.benchmark.weights import build_seeded


def build_encoder_layer():
    return build_seeded(lambda: nn.TransformerEncoderLayer(64, 4, 96, activation="gelu"))


def call_with_labels(library, network, x):
    y = torch.arange(20) % 3
    return network(x, y) if library is None else libraries.call_network(library, network, x, y)


def call_module(module, x):
    return module(x)


# For each depth and kind of adapter: the builder, the shape of the input, and the call.
MODELS = {
    "single calls": (lambda: build_seeded(CustomAttention), (14, 600, 64), call_module),
    "encoder layer": (build_encoder_layer, (40, 3, 64), call_module),
    "sdm block": (create_block, (3, 9, 32), call_module),
    **{name: (BUILDERS[name], (30, 4), functools.partial(call_with_labels, name)) for name in ("tabicl", "tabpfn-v3")},
    "nano": (create_small_tabicl, (30, 4), functools.partial(call_with_labels, None)),
}


class ModelPair:
    """An original and an accelerated model. The accelerated one has run, so its caches are filled."""

    def __init__(self, name):
        build, shape, self.call = MODELS[name]
        self.original, self.x = build().requires_grad_(False), torch.randn(shape)
        self.accelerated = tfm.accelerate(copy.deepcopy(self.original))
        with tfm.ops.trace() as steps:
            self.baseline = self.call(self.accelerated, self.x)
        assert steps["runtime"] > 0

    def run_both(self, function=None):
        function = function or (lambda model: self.call(model, self.x))
        with tfm.backend("reference"):
            expected = function(self.original)
        return function(self.accelerated), expected

    def assert_change_applies(self, function=None):
        actual, expected = self.run_both(function)
        assert (expected - self.baseline).abs().max() > 1e-3
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)

    def find_block_linears(self):
        """Return from each model a linear layer whose `forward` a fused block would bypass."""
        pattern = ("linear1", "blocks.0.mlp.0", "mlp.1", "out")
        named = [model.named_modules() for model in (self.original, self.accelerated)]
        return [
            next(x for name, x in modules if name.endswith(pattern) and isinstance(x, nn.Linear)) for modules in named
        ]


@pytest.fixture(params=MODELS)
def pair(request):
    return ModelPair(request.param)


def halve_result(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) / 2

    return wrapper


@contextmanager
def patch_halving(owner, name, wrap=halve_result):
    with mock.patch.object(owner, name, wrap(getattr(owner, name))):
        yield


class HalvingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is F.linear else result


class HalvingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result / 2 if function in (F.linear, F.layer_norm) else result


GLOBAL_CHANGES = {
    "function mode": HalvingMode,
    "F.linear": functools.partial(patch_halving, F, "linear"),
    "Linear.forward": functools.partial(patch_halving, nn.Linear, "forward"),
    "Linear.__call__": functools.partial(patch_halving, nn.Linear, "__call__"),
}


@pytest.mark.parametrize("change", GLOBAL_CHANGES)
def test_global_change_applies_until_it_is_undone(pair, change):
    with GLOBAL_CHANGES[change]():
        pair.assert_change_applies()
    with tfm.ops.trace() as steps:
        assert torch.equal(pair.call(pair.accelerated, pair.x), pair.baseline)
    assert steps["runtime"] > 0 == steps["fell back"]


def test_explain_and_a_named_backend_report_a_function_mode():
    pair = ModelPair("encoder layer")
    with HalvingMode():
        assert "the function mode HalvingMode is active" in str(tfm.explain(pair.accelerated))
        with tfm.backend("numba"), pytest.raises(RuntimeError, match="HalvingMode"):
            pair.accelerated(pair.x)


def test_default_device_mode_does_not_disable_the_kernels(pair):
    with torch.device("cpu"), tfm.ops.trace() as steps:
        pair.call(pair.accelerated, pair.x)
    assert steps["runtime"] > 0 == steps["fell back"]


def wrap_in_proxy(function):
    return wrapt.FunctionWrapper(function, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs) / 2)


@pytest.mark.parametrize("wrap", [halve_result, wrap_in_proxy])
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("model", "owner", "name"),
    [
        ("single calls", CustomAttention, "forward"),
        ("encoder layer", nn.TransformerEncoderLayer, "forward"),
        ("encoder layer", nn.TransformerEncoderLayer, "_ff_block"),
        ("tabicl", tabicl_layers.MultiheadAttentionBlock, "_ff_block"),
        ("nano", tfm.nn.Attention, "forward"),
        ("nano", tfm.models.NanoTabICL, "reference"),
    ],
)
def test_method_patched_after_accelerate_applies(model, owner, name, backend, wrap):
    pair = ModelPair(model)
    with patch_halving(owner, name, wrap), tfm.backend(backend):
        pair.assert_change_applies()


@pytest.mark.parametrize("name", ["forward", "_ff_block"])
def test_patch_of_an_accelerated_block_class_applies_inside_a_stage(name):
    pair = ModelPair("tabicl")

    def call_patched(model):
        with patch_halving(type(model.row_interactor.tf_row.blocks[0]), name):
            return pair.call(model, pair.x)

    pair.assert_change_applies(call_patched)


def test_patch_from_before_tfm_was_imported_applies():
    script = """
import copy, functools, torch
original = torch.nn.LayerNorm.forward
torch.nn.LayerNorm.forward = functools.wraps(original)(lambda self, x: original(self, x) / 2)
import tfm
stock, x = torch.nn.TransformerEncoderLayer(64, 4).eval().requires_grad_(False), torch.randn(40, 3, 64)
ours = tfm.accelerate(copy.deepcopy(stock))
print(torch.equal(ours(x), stock(x)), "LayerNorm.forward is patched" in str(tfm.explain(ours)))
"""
    assert run_python("-c", script).stdout.strip() == "True True"


def test_subclass_that_overrides_only_the_reference_runs_it():
    class Halved(tfm.models.NanoTabPFN):
        def reference(self, x, y):
            return super().reference(x, y) / 2

    model, (x, y) = create_small_tabpfn(), create_table()
    expected, model.__class__ = model(x, y) / 2, Halved
    with pytest.warns(UserWarning, match="its own reference method"):
        torch.testing.assert_close(model(x, y), expected)
    with pytest.raises(RuntimeError, match="its own reference method"):
        model.encode_context(x[:20], y)


def replace_weight(layer, weight):
    del layer.weight
    layer.weight = weight


@pytest.mark.parametrize("convert", [lambda weight: weight.as_subclass(HalvingTensor), torch._neg_view])
def test_subclass_or_negated_view_weight_applies(pair, convert):
    for layer in pair.find_block_linears():
        replace_weight(layer, convert(layer.weight.data))
    pair.assert_change_applies()


def test_norm_weight_of_a_subclass_applies():
    pair = ModelPair("encoder layer")
    for model in (pair.original, pair.accelerated):
        replace_weight(model.norm1, model.norm1.weight.data.as_subclass(HalvingTensor))
    pair.assert_change_applies()


def test_lazily_negated_input_applies(pair):
    pair.assert_change_applies(lambda model: pair.call(model, torch._neg_view(pair.x)))


@pytest.mark.parametrize("index", range(3))
def test_operations_read_lazily_negated_tensors(index):
    inputs = list(torch.randn(3, 20, 2, 16))
    inputs[index] = torch._neg_view(inputs[index])
    torch.testing.assert_close(tfm.ops.context_attention(*inputs), compute_attention(*inputs, torch.float32))


class OptionalScale(nn.Module):
    """A parametrization whose state is a list, so the spec cache's snapshot cannot detect its changes."""

    def __init__(self):
        super().__init__()
        self.factors = []

    def forward(self, weight):
        return weight * self.factors[0] if self.factors else weight


def test_parametrization_that_returned_its_input_is_evaluated_again(pair):
    scale = OptionalScale()
    for layer in pair.find_block_linears():
        parametrize.register_parametrization(layer, "weight", scale)
    pair.run_both()
    scale.factors.append(-1)
    pair.assert_change_applies()


def test_contexts_evaluate_a_parametrization_in_every_call():
    model, (x, y), scale = create_small_tabicl(), create_table(), OptionalScale()
    parametrize.register_parametrization(model.head[1], "weight", scale)
    context = model.encode_context(x[:20], y)
    scale.factors.append(-1)
    with tfm.backend("reference"):
        expected = model(x, y)
    torch.testing.assert_close(model.predict(context, x[20:]), expected)


def test_parametrization_with_state_is_evaluated_as_often_as_in_the_original():
    original, x = build_encoder_layer(), torch.randn(40, 3, 64)
    parametrizations.spectral_norm(original.linear1.train())
    accelerated = tfm.accelerate(copy.deepcopy(original))
    assert torch.equal(accelerated(x), original(x))


# Derivatives.


@pytest.mark.parametrize("name", ["linear", "encoder layer", "sdm block", "nano"])
def test_forward_mode_tangent_matches_the_original(name, monkeypatch):
    monkeypatch.setitem(MODELS, "linear", (lambda: nn.Sequential(nn.Linear(256, 256)), (600, 256), call_module))
    pair = ModelPair(name)

    def compute_tangent(model):
        # PyTorch's fused attention has no forward-mode derivative.
        with forward_ad.dual_level(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), torch.enable_grad():
            return forward_ad.unpack_dual(pair.call(model, forward_ad.make_dual(pair.x, pair.x.flip(0)))).tangent

    actual, expected = pair.run_both(compute_tangent)
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(actual, expected)


INV_FREQ = torch.linspace(0.1, 1, 8).double()
OPERATIONS = {
    "context": (
        lambda q, k, v: tfm.ops.context_attention(q, k, v, torch.tensor(15)),
        lambda q, k, v: compute_attention(q, k[:15], v[:15], torch.float64),
    ),
    "induced": (tfm.ops.induced_attention, functools.partial(compute_attention, dtype=torch.float64)),
    "rope": (
        functools.partial(tfm.ops.rope_attention, inv_freq=INV_FREQ),
        functools.partial(compute_attention, dtype=torch.float64, rope=(INV_FREQ, "split_half")),
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_under_torch_func(name):
    inputs, tangents = (tuple(x) for x in torch.randn(2, 3, 20, 2, 16))

    def differentiate(operation):
        batched = torch.func.vmap(operation, in_dims=(0, None, None))
        gradient = torch.func.grad(lambda q: batched(q[None], *inputs[1:]).square().sum())(inputs[0])
        return torch.func.jvp(operation, inputs, tangents)[1].float(), gradient

    torch.testing.assert_close(*map(differentiate, OPERATIONS[name]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["single calls", "encoder layer", "sdm block", "tabpfn-v3", "nano"])
@pytest.mark.parametrize("is_buffer", [False, True])
def test_non_parameter_weight_gets_its_gradient(name, is_buffer):
    pair = ModelPair(name)
    layers = dict(zip((pair.original, pair.accelerated), pair.find_block_linears(), strict=True))

    @torch.enable_grad()
    def compute_gradient(model):
        layer = layers[model]
        weight = layer.weight.data.clone().requires_grad_()
        del layer.weight
        layer.register_buffer("weight", weight) if is_buffer else setattr(layer, "weight", weight)
        return torch.autograd.grad(pair.call(model, pair.x).square().mean(), weight)

    torch.testing.assert_close(*pair.run_both(compute_gradient))


@torch.enable_grad()
def test_compiled_model_keeps_the_gradient_of_a_plain_attribute():
    model, (x, y) = create_small_tabpfn(layers=1).requires_grad_(False), create_table()
    weight = model.decoder.linear1.weight.data.clone().requires_grad_()
    replace_weight(model.decoder.linear1, weight)
    torch.compiler.reset()
    outputs = [candidate(x, y).sum() for candidate in (torch.compile(model, backend="aot_eager"), model)]
    torch.testing.assert_close(*(torch.autograd.grad(output, weight) for output in outputs))

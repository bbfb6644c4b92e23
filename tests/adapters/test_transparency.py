"""Code that works on the original model works on the accelerated one, and no state leaks from a call or a model."""

import copy
import gc
import itertools
import pickle
import sys
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sdm.cache import Float8PerHead
from sklearn.base import clone
from tabicl import TabICLClassifier
from torch import nn
from torch.nn.utils import parametrize

import tfm
from tests.adapters.test_estimators import create_tabicl, load_split, run_on_tfm
from tests.adapters.test_modules import BUILDERS, create_block, create_block_with_backend_options
from tests.adapters.test_user_changes import MODELS, ModelPair
from tests.helpers import KERNELS, create_small_tabicl, create_table, on_kernels, run_python
from tfm.adapters import routing
from tfm.benchmark.weights import build_seeded


def assert_same_layout(actual, expected):
    """Assert equal shapes, values and strides, ignoring the strides of size-1 dimensions."""
    assert actual.shape == expected.shape
    sizes = zip(actual.shape, actual.stride(), expected.stride(), strict=True)
    assert all(size == 1 or actual_stride == expected_stride for size, actual_stride, expected_stride in sizes), (
        actual.stride(),
        expected.stride(),
    )
    assert expected._is_view() or not actual._is_view()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def create_permuted(shape, order):
    """Return a tensor of `shape` whose leading dimensions have the memory order `order`."""
    order = [*order, *range(len(order), len(shape))]
    memory = torch.randn([shape[dim] for dim in order], device=KERNELS.device)
    return memory.permute([order.index(dim) for dim in range(len(shape))])


@settings(max_examples=40)
@given(
    order=st.permutations([0, 1]),
    heads=st.sampled_from([1, 2]),
    options=st.fixed_dictionaries(dict.fromkeys(["batch_first", "norm_first", "bias"], st.booleans())),
    is_training=st.booleans(),
    is_cross=st.booleans(),
)
def test_torch_nn_layers_keep_their_strides(order, heads, options, is_training, is_cross):
    original = build_seeded(lambda: nn.TransformerEncoderLayer(32, heads, 48, dropout=0, **options)).train(is_training)
    x = create_permuted((5, 5, 32), order).cpu()
    source = x + 1 if is_cross else x
    with tfm.backend("numba"):
        assert_same_layout(tfm.accelerate(copy.deepcopy(original))(x), original(x))
        attention = tfm.accelerate(copy.deepcopy(original.self_attn))
        assert_same_layout(attention(x, source, source)[0], original.self_attn(x, source, source)[0])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_blocks_keep_their_strides(order):
    x = create_permuted((2, 5, 3, 32), order).cpu()
    tabicl_block = build_seeded(
        lambda: type(BUILDERS["tabicl"]().row_interactor.tf_row.blocks[0])(32, 2, 48, norm_first=True)
    )
    for original, args in (
        (build_seeded(lambda: tfm.nn.TransformerBlock(32, 2)), (x, x)),
        (build_seeded(lambda: tfm.nn.TwoWayBlock(32, 2, 48)), (x, 4)),
        (tabicl_block, (x,)),
        (create_block(), (x,)),
    ):
        with tfm.backend("numba"):
            assert_same_layout(tfm.accelerate(copy.deepcopy(original))(*args), original(*args))


@given(
    order=st.integers(3, 5).flatmap(lambda ndim: st.permutations(range(ndim - 1))),
    key_heads=st.sampled_from([2, 4]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention_matches_pytorch_strides(kernels, order, key_heads, dtype):
    batch = (2, 3)[: len(order) - 2]
    shapes = (*batch, 4, 9, 16), *[(*batch, key_heads, 20, 16)] * 2
    inputs = [create_permuted(shape, order).to(dtype) for shape in shapes]
    with on_kernels():
        actual = tfm.ops.scaled_dot_product_attention(*inputs, enable_gqa=key_heads == 2)
    expected = F.scaled_dot_product_attention(*inputs, enable_gqa=key_heads == 2)
    assert actual.stride() == expected.stride() and not actual._is_view()
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=0)


@pytest.mark.parametrize("name", ["single calls", "encoder layer", "sdm block", "nano"])
def test_result_can_be_modified_in_place_with_gradients(name):
    pair = ModelPair(name)
    result = pair.baseline
    with torch.enable_grad():
        result += torch.ones((), requires_grad=True)
    assert result.requires_grad


@pytest.mark.parametrize("accelerates_first", [False, True])
def test_parametrization_can_be_added_and_removed(accelerates_first):
    original, x = build_seeded(lambda: nn.MultiheadAttention(64, 4)), torch.randn(300, 3, 64)
    accelerated = tfm.accelerate(copy.deepcopy(original)) if accelerates_first else copy.deepcopy(original)
    for module in (original, accelerated):
        parametrize.register_parametrization(module, "in_proj_weight", nn.Tanh())
    for module in (original, accelerated if accelerates_first else tfm.accelerate(accelerated)):
        parametrize.remove_parametrizations(module, "in_proj_weight")
    torch.testing.assert_close(run_on_tfm(lambda: accelerated(x, x, x)[0]), original(x, x, x)[0])
    assert type(tfm.restore(accelerated)) is nn.MultiheadAttention


class SuperOfClass(nn.Sequential):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class SuperOfType(nn.Sequential):
    def forward(self, x):
        return super(type(self), self).forward(x)


@pytest.mark.parametrize("cls", [SuperOfClass, SuperOfType])
def test_super_of_the_instance_class_does_not_recurse(cls):
    original, x = cls(create_block()), torch.randn(3, 9, 32)
    torch.testing.assert_close(run_on_tfm(lambda: tfm.accelerate(copy.deepcopy(original))(x)), original(x))


def test_estimator_with_super_of_its_own_class_is_cloned_and_accelerated():
    class Classifier(TabICLClassifier):
        def fit(self, X, y):
            return super(self.__class__, self).fit(X, y)

    x, y, queries = load_split()
    estimator = clone(tfm.accelerate(Classifier(**create_tabicl().get_params())))
    run_on_tfm(lambda: estimator.fit(x, y).predict_proba(queries))


def test_exporting_lazy_attention_weights_raises_instead_of_crashing():
    script = """
import torch, tfm
attention, x = tfm.accelerate(torch.nn.MultiheadAttention(96, 4).eval()), torch.randn(600, 2, 96)
with torch.no_grad():
    weights = attention(x, x, x)[1]
for exported in (weights, torch.utils.dlpack.to_dlpack(weights.clone())):
    print(round(torch.from_dlpack(exported).sum().item()))
torch.utils.dlpack.to_dlpack(weights)
"""
    result = run_python("-c", script, check=False)
    assert (result.returncode, result.stdout.split()) == (1, ["1200", "1200"])
    assert "clone() them first" in result.stderr


def test_sdm_fp8_cache_entry_falls_back():
    x = torch.randn(3, 9, 32)
    entry = create_block_with_backend_options(kv_cache_format=Float8PerHead())(x, return_key_value=True)[1]
    accelerated = tfm.accelerate(copy.deepcopy(original := create_block()))
    assert torch.equal(accelerated(x, entry), original(x, entry))
    assert "the cache is quantized" in str(tfm.explain(accelerated))


class ContextReader(nn.Module):
    def forward(self, x):
        context = self.context if isinstance(self.context, torch.Tensor) else self.context["keys"]
        return F.scaled_dot_product_attention(x, context, context)


@pytest.mark.parametrize(("wrap", "call_count"), [(torch.clone, 1), (lambda x: {"keys": x}, routing.RECHECK_INTERVAL)])
def test_larger_state_is_accelerated_after_a_small_call_with_the_same_arguments(wrap, call_count):
    model, x = tfm.accelerate(ContextReader()), torch.randn(1, 1, 256, 64)
    model.context = wrap(torch.randn(1, 1, 8, 64))
    model(x)
    model.context = wrap(torch.randn(1, 1, 4000, 64))
    run_on_tfm(lambda: [model(x) for _ in range(call_count)])


# Cached and thread-local state.


def add_backward_hook(model):
    model.hook = lambda *_: model
    next(x for x in model.modules() if isinstance(x, nn.LayerNorm)).register_full_backward_hook(model.hook)


def add_tensor_attribute(model):
    next(x for x in model.modules() if isinstance(x, nn.LayerNorm)).weight.owner = model


def add_parametrization(model):
    model.register_buffer("gain", torch.ones(1))
    parametrize.register_parametrization(model, "gain", nn.Tanh())


@pytest.mark.parametrize("name", ["encoder layer", "tabicl", "nano"])
@pytest.mark.parametrize("add_cycle", [add_backward_hook, add_tensor_attribute, add_parametrization])
def test_model_in_a_reference_cycle_is_freed(name, add_cycle):
    build, shape, call = MODELS[name]
    model = build()
    add_cycle(model)
    call(tfm.accelerate(model), torch.randn(shape))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_cached_specs_are_not_pickled_and_restore_removes_them():
    pair = ModelPair("tabicl")
    assert b"tfm.runtime.spec_cache" not in pickle.dumps(pair.accelerated)
    pair.call(pair.original, pair.x)
    attributes = [
        [set(vars(module)) for module in model.modules()] for model in (tfm.restore(pair.accelerated), pair.original)
    ]
    assert attributes[0] == attributes[1]


def get_thread_state():
    modes = torch.overrides._get_current_function_mode_stack()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"), modes


def call_with_interrupt(function, event_index):
    """Raise KeyboardInterrupt at one of the points where CPython checks for signals. Return whether it was reached."""
    counter = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(counter) == event_index:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(counter) > event_index


def create_interruptible_call(name):
    if name == "operation":
        q = torch.randn(9, 2, 16)
        return lambda: tfm.ops.context_attention(q, q, q)
    if name == "predict":
        model, (x, y) = create_small_tabicl(column_blocks=1, row_blocks=1, icl_blocks=1), create_table()
        context = model.encode_context(x[:20], y)
        return lambda: model.predict(context, x[20:21])
    model = tfm.accelerate(nn.Sequential(nn.TransformerEncoderLayer(64, 4, 96)).eval().requires_grad_(False))
    x = torch.randn(40, 4, 64)  # enough elements for the outer module to route single calls
    return lambda: model(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("name", "autocast"), [("operation", True), ("module", True), ("predict", False)])
def test_keyboard_interrupt_at_any_point_restores_thread_state(name, autocast):
    with torch.enable_grad(), torch.autocast("cpu") if autocast else nullcontext():
        function = create_interruptible_call(name)
        expected, state = function(), get_thread_state()
        for event_index in itertools.count():
            if not call_with_interrupt(function, event_index):
                break
            assert get_thread_state() == state, event_index
        assert event_index > 30
        with tfm.ops.trace() as steps:
            assert torch.equal(function(), expected)
    assert any(step.startswith("numba.") for step in steps)


def test_enable_does_not_stop_a_joblib_job_in_another_thread():
    import joblib

    results, has_started = [], threading.Event()

    def run_job():
        for result in joblib.Parallel(2, return_as="generator", batch_size=1)(
            joblib.delayed(abs)(-x) for x in range(300)
        ):
            results.append(result)
            has_started.set()

    job = threading.Thread(target=run_job, daemon=True)
    job.start()
    assert has_started.wait(120)
    tfm.enable()
    tfm.disable()
    job.join(120)
    assert results == list(range(300))

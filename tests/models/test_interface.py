"""The interface that NanoTabICL and NanoTabPFN share."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tfm
from tests.helpers import (
    assert_model_parity,
    assert_parity,
    assert_rows_vary,
    create_small_tabicl,
    create_small_tabpfn,
    create_table,
    trace_model,
)

MODELS = {"tabicl": create_small_tabicl, "tabpfn": create_small_tabpfn}
ONE_BLOCK_EACH = {"tabicl": dict(column_blocks=1, row_blocks=1, icl_blocks=1), "tabpfn": dict(layers=1)}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


@pytest.mark.parametrize("name", MODELS)
@given(
    batch=st.lists(st.integers(1, 3), max_size=2),
    context_rows=st.integers(1, 40),
    query_rows=st.integers(1, 20),
    columns=st.integers(1, 7),
    limit=st.sampled_from([20_000, 150_000, 2**31]),
    transposed=st.booleans(),
)
def test_results_do_not_depend_on_chunks_caching_or_strides(
    cpu_backend, name, batch, context_rows, query_rows, columns, limit, transposed
):
    torch.manual_seed(0)
    model, (x, y) = (
        MODELS[name](),
        create_table(*batch, rows=context_rows + query_rows, context_rows=context_rows, columns=columns),
    )
    x = x.mT.contiguous().mT if transposed else x
    before = x.clone()
    with tfm.memory_limit(limit):
        uncached = model(x, y)
        cached = model.predict(model.encode_context(x[..., :context_rows, :], y), x[..., context_rows:, :])
    assert_model_parity(model, x, y, uncached)
    assert_model_parity(model, x, y, cached)
    assert torch.equal(x, before)


@pytest.mark.parametrize(("rows", "columns"), [(1500, 9), (400, 20)])
def test_tables_of_several_tiles(cpu_backend, model, rows, columns):
    x, y = create_table(rows=rows, context_rows=rows * 4 // 5, columns=columns)
    with tfm.ops.trace() as steps:
        actual = model(x, y)
    assert steps["runtime"] > 0
    assert_rows_vary(actual)
    assert_model_parity(model, x, y, actual)
    assert torch.equal(model(x, y), actual)


def test_query_row_is_independent_of_other_queries_and_memory_limit(model):
    x, y = create_table()
    expected = model(x, y)
    assert_rows_vary(expected)
    x[-1] = 1e15
    torch.testing.assert_close(model(x, y)[:-1], expected[:-1])
    assert model(x, y).isfinite().all()
    with tfm.memory_limit(1):
        torch.testing.assert_close(model(x[:21], y), expected[:1])


@pytest.mark.parametrize("backend", ["reference", "torch", "numba"])
def test_no_query_rows_or_no_tables_give_an_empty_result(model, backend):
    x, y = create_table(2)
    with tfm.backend(backend):
        assert model(x[:, :20], y).shape == (2, 0, model.classes)
        assert model(x[:0], y[:0]).shape == (0, 10, model.classes)
        assert model.predict(model.encode_context(x[:, :20], y), x[:, :0]).shape == (2, 0, model.classes)
        assert model.predict(model.encode_context(x[:0, :20], y[:0]), x[:0]).shape == (0, 30, model.classes)


def test_float64_and_autocast(model):
    x, y = create_table()
    double = copy.deepcopy(model).double()
    with tfm.backend("reference"):
        exact = double(x.double(), y)
    torch.testing.assert_close(double(x.double(), y.double()), exact)
    with torch.autocast("cpu", torch.bfloat16):
        actual = model(x, y)
        with tfm.backend("reference"):
            assert_parity(actual, model(x, y), exact)


@torch.enable_grad()
def test_gradients_reach_every_weight_and_warn_once_in_eval_mode(model):
    x, y = create_table()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.train()(x, y).sum().backward()
        assert not caught
        model.eval()(x, y), model(x, y)
    assert ["inference_mode" in str(warning.message) for warning in caught] == [True]
    assert all(weight.grad.abs().max() > 0 for weight in model.parameters())
    assert not model.predict(model.encode_context(x[:20], y), x[20:]).requires_grad
    with tfm.backend("torch"), tfm.ops.trace() as steps:
        assert model(x, y).requires_grad and not steps["runtime"]


def test_weights_edited_after_a_call_are_used(model):
    x, y = create_table()
    before = model(x, y)
    for weight in model.parameters():
        weight.data *= 1.1
    assert not torch.allclose(model(x, y), before)
    assert_model_parity(model, x, y)


def test_forward_hook_is_called(model):
    x, y = create_table()
    [*model.modules()][-1].register_forward_hook(lambda module, inputs, output: output * 0 + 7)
    with pytest.warns(UserWarning, match="hook"):
        assert (model(x, y) == 7).all()
    with pytest.raises(RuntimeError, match="hook"):
        model.encode_context(x[:20], y)


def test_threads_share_a_model(model):
    tables = [create_table(rows=25 + index) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.inference_mode()(lambda pair: model(*pair)), tables))
    torch.testing.assert_close(results, [model(*pair) for pair in tables])


@pytest.mark.parametrize("name", MODELS)
def test_forward_and_predict_compile_into_one_graph(name):
    torch.compiler.reset()
    model = MODELS[name](**ONE_BLOCK_EACH[name])
    forward, predict = (
        torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=True) for call in (model, model.predict)
    )
    for rows in (30, 33):
        x, y = create_table(rows=rows)
        with tfm.ops.trace() as steps:
            torch.testing.assert_close(forward(x, y), model(x, y))
        assert steps["runtime"] == 2
        torch.testing.assert_close(predict(model.encode_context(x[:20], y), x[20:]), model(x, y))
    with pytest.raises(ValueError, match="labels must be"):
        forward(x, y + 1000)
    with pytest.raises(ValueError, match="impute"):
        forward(x / 0, y)


@torch.enable_grad()
def test_compiled_reference_returns_nan_for_invalid_input(model):
    torch.compiler.reset()
    forward, (x, y) = torch.compile(model.train(), fullgraph=True, backend="eager"), create_table()
    torch.testing.assert_close(forward(x, y), model(x, y))
    assert forward(x, y + 1000).isnan().all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_record_the_reference(model):
    first, second = create_table(), create_table()
    for graph in (*trace_model(model, *first), torch.export.export(model, first).module()):
        with tfm.ops.trace() as steps:
            result = graph(*second)
        assert not steps
        assert_model_parity(model, *second, result)


def test_other_devices_run_the_reference(model):
    x, y = (tensor.to("meta") for tensor in create_table())  # represents MPS and other devices
    with tfm.ops.trace() as steps:
        assert model.to("meta")(x, y).shape == (10, model.classes)
    assert not steps
    assert not tfm.explain(model).accelerated
    assert "not on meta" in str(tfm.explain(model))


def replace_element(tensor, index, value):
    tensor = tensor.float().clone()
    tensor[index] = value
    return tensor


INVALID_INPUTS = [
    (TypeError, "x must be a torch.Tensor, got ndarray", lambda x, y: (x.numpy(), y)),
    (TypeError, "y must be a torch.Tensor, got list", lambda x, y: (x, y.tolist())),
    (ValueError, r"x must be .* \(4,\)", lambda x, y: (x[0], y)),
    (ValueError, r"y must be .* \(20, 1\)", lambda x, y: (x, y[:, None])),
    (ValueError, "no columns", lambda x, y: (x[:, :0], y)),
    (ValueError, "no context rows", lambda x, y: (x, y[:0])),
    (ValueError, "20 labels, but x has 5 rows", lambda x, y: (x[:5], y)),
    (ValueError, "y is on meta", lambda x, y: (x, y.to("meta"))),
    (TypeError, "x is torch.float64, but the model is torch.float32", lambda x, y: (x.double(), y)),
    (ValueError, r"y\[3\] is 0.5", lambda x, y: (x, replace_element(y, 3, 0.5))),
    (ValueError, r"y\[3\] is 10", lambda x, y: (x, replace_element(y, 3, 10))),
    (ValueError, r"y\[0\] is -1", lambda x, y: (x, replace_element(y, 0, -1).long())),
    (ValueError, r"y\[1\] is nan", lambda x, y: (x, replace_element(y, 1, torch.nan))),
    (ValueError, r"x\[25, 2\] is nan; impute", lambda x, y: (replace_element(x, (25, 2), torch.nan), y)),
    (ValueError, r"x\[0, 1\] is -inf; impute", lambda x, y: (replace_element(x, (0, 1), -torch.inf), y)),
    (ValueError, r"x\[0, 1\] .* overflow", lambda x, y: (replace_element(x, (0, 1), 1e30), y)),
]


@pytest.mark.parametrize(("error", "message", "corrupt"), INVALID_INPUTS)
def test_error_identifies_invalid_input(model, error, message, corrupt):
    with pytest.raises(error, match=message):
        model(*corrupt(*create_table()))

"""`CUDAGraphRunner`: on real graphs if a GPU is available, otherwise on a test double."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sdm.cache import Cache
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tfm
from tests.adapters.test_estimators import assert_same, create_tabicl, load_split
from tests.adapters.test_modules import BUILDERS
from tests.graph_double import RecordedGraph, RecordingPool
from tests.helpers import (
    DEVICE,
    assert_model_parity,
    assert_rows_vary,
    create_small_tabicl,
    create_small_tabpfn,
    create_table,
)
from tfm import engine
from tfm.benchmark import libraries
from tfm.engine import cuda_graphs, modes, profitability
from tfm.engine.cuda_graphs import CAPTURE_CALL_COUNT
from tfm.models import calls, inputs
from tfm.runtime import inference
from tfm_kernels.fallback import Cause
from tfm_kernels.gpu.launch import Target, record_launches

MODELS = [create_small_tabicl, create_small_tabpfn]


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    old_threads, enumerate_threads = set(threading.enumerate()), threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: list(set(enumerate_threads()) - old_threads))
    if DEVICE.type == "cpu":
        monkeypatch.setitem(cuda_graphs.POOL_CLASSES, "cpu", RecordingPool)
        monkeypatch.setattr(modes, "is_capturing", lambda device: RecordedGraph.is_capturing)
        monkeypatch.setenv("TFM_BACKEND", "torch")
    monkeypatch.setitem(cuda_graphs.pools, DEVICE, cuda_graphs.POOL_CLASSES[DEVICE.type](DEVICE))
    return cuda_graphs.pools[DEVICE]


def create_device_table(*batch, **sizes):
    return [tensor.to(DEVICE) for tensor in create_table(*batch, **sizes)]


def count_replays(call):
    with tfm.ops.trace() as steps:
        result = call()
    return steps["cuda_graph"], result


def capture_prediction(build=create_small_tabicl):
    """Return a model with a graph for 5 to 8 query rows, its context, and the table."""
    model, (x, y) = build().to(DEVICE), create_device_table()
    context = model.encode_context(x[:20], y)
    for _ in range(CAPTURE_CALL_COUNT):
        model.predict(context, x[20:25])
    return model, context, x, y


def get_causes(pool):
    return [reason.cause for reason in pool.fallbacks]


@given(st.integers(1, 10_000))
def test_bucket_wastes_less_than_half_and_less_than_one_step(row_count):
    bucket = cuda_graphs.get_bucket(row_count)
    assert row_count <= bucket < min(2 * row_count, row_count + cuda_graphs.MAX_BUCKET_STEP)
    assert cuda_graphs.get_bucket(bucket) == bucket


@pytest.mark.parametrize("build", MODELS)
def test_one_graph_predicts_new_rows_for_every_count_in_its_bucket(build, pool, monkeypatch):
    model, context, x, y = capture_prediction(build)
    with monkeypatch.context() as patch:
        patch.setattr(inference, "predict", None)
        queries = [torch.randn(row_count, 4, device=DEVICE) for row_count in (8, 5, 7)]
        results = [model.predict(context, query) for query in queries]  # a later replay must not overwrite one
    for query, result in zip(queries, results, strict=True):
        assert_model_parity(model, torch.cat([x[:20], query]), y, result)
        assert_rows_vary(result)
    assert len(pool.graphs) == 1 and "1 CUDA graphs on" in str(tfm.explain(model))


@pytest.mark.parametrize("build", MODELS)
def test_forward_is_bitwise_equal_before_and_after_capture(build):
    model, (x, y) = build().to(DEVICE), create_device_table(2, rows=23)
    with torch.inference_mode():
        runs = [count_replays(lambda: model(x, y)) for _ in range(CAPTURE_CALL_COUNT)]
    runs.append(count_replays(lambda: model(x, y)))
    assert [count for count, _ in runs] == [0] * CAPTURE_CALL_COUNT + [1]
    assert all(torch.equal(result, runs[0][1]) for _, result in runs)
    x, y = create_device_table(2, rows=24)
    count, result = count_replays(lambda: model(x, y))
    assert count == 1
    assert_model_parity(model, x, y, result)


def test_replay_reads_weights_that_were_edited_or_replaced():
    model, (x, y) = create_small_tabpfn().to(DEVICE), create_device_table()
    layer = model.transformer_blocks[0].linear1
    for _ in range(CAPTURE_CALL_COUNT):
        model(x, y)
    layer.weight.data.neg_()
    count, result = count_replays(lambda: model(x, y))
    assert count == 1
    assert_model_parity(model, x, y, result)
    layer.weight.data = layer.weight.flip(0)
    assert_model_parity(model, x, y)


def test_another_context_of_the_same_shape_gets_its_own_result():
    model, _, _, _ = capture_prediction()
    x, y = create_device_table(rows=25)
    assert_model_parity(model, x, y, model.predict(model.encode_context(x[:20], y), x[20:]))


def test_invalid_cells_and_stale_contexts_raise_after_capture():
    model, context, x, _ = capture_prediction()
    expected, invalid = model.predict(context, x[20:25]), x[20:27].clone()
    invalid[6, 1] = 1e30
    with pytest.raises(ValueError, match=r"x_query\[6, 1\]"):
        model.predict(context, invalid)
    assert torch.equal(model.predict(context, x[20:25]), expected)
    next(model.parameters()).data.view(-1)[0] += 1
    with pytest.raises(ValueError, match="other weights"):
        model.predict(context, x[20:25])


def test_failed_capture_falls_back_permanently(pool, monkeypatch):
    predict = inference.predict

    def predict_unless_capturing(*arguments):
        result = predict(*arguments)
        if modes.is_capturing(DEVICE):
            raise torch.OutOfMemoryError("out of memory")
        return result

    monkeypatch.setattr(inference, "predict", predict_unless_capturing)
    model, context, x, y = capture_prediction()
    assert_model_parity(model, x[:25], y, model.predict(context, x[20:25]))
    assert not pool.graphs and "1 calls were not captured: the capture failed: out of memory" in str(tfm.explain(model))


def test_replay_that_differs_from_the_eager_result_is_discarded(pool, monkeypatch):
    predict = inference.predict
    monkeypatch.setattr(inference, "predict", lambda *x: predict(*x) + 1e-3 * modes.is_capturing(DEVICE))
    model, context, x, y = capture_prediction()
    assert_model_parity(model, x[:25], y, model.predict(context, x[20:25]))
    assert not pool.graphs and get_causes(pool) == [Cause.GRAPH_MISMATCH]


@pytest.mark.parametrize("is_daemon", [False, True])
def test_capture_waits_until_other_threads_have_ended(pool, is_daemon):
    finished = threading.Event()
    thread = threading.Thread(target=lambda: finished.wait(), daemon=is_daemon)
    thread.start()
    try:
        model, context, x, _ = capture_prediction()
    finally:
        finished.set()
        thread.join()
    assert not pool.graphs and get_causes(pool) == [Cause.GRAPH_THREADS]
    monitor = threading.Timer(600, print)  # like tqdm's monitor, it runs no code that has imported torch
    monitor.daemon = True
    monitor.start()
    model.predict(context, x[20:25])
    monitor.cancel()
    assert len(pool.graphs) == 1


def test_threads_on_separate_streams_share_a_graph():
    model, context, _, _ = capture_prediction()
    queries = torch.randn(24, 6, 4, device=DEVICE)
    expected = [model.predict(context, query).cpu() for query in queries]

    def predict(query):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
            return count_replays(lambda: model.predict(context, query).cpu())

    with ThreadPoolExecutor(4) as threads:
        counts, actual = zip(*threads.map(predict, queries), strict=True)
    assert set(counts) == {1} and all(map(torch.equal, actual, expected))


def test_graph_memory_is_bounded_and_freed_with_the_model(pool):
    gc.disable()
    try:
        model, context, x, _ = capture_prediction()
        assert pool.reserved_bytes > 0
        with tfm.memory_limit(4 * pool.reserved_bytes):
            for _ in range(CAPTURE_CALL_COUNT):
                model.predict(context, x[20:])
        assert len(pool.graphs) == 1 and get_causes(pool) == [Cause.GRAPH_MEMORY]
        del model
        assert not pool.graphs and pool.reserved_bytes == 0
    finally:
        gc.enable()


def test_environment_variable_disables_graphs(pool, monkeypatch):
    monkeypatch.setenv("TFM_CUDA_GRAPHS", "0")
    capture_prediction()
    assert not pool.graphs


@pytest.mark.parametrize("kv_cache", [False, True])
def test_tabicl_estimator_replays_both_stages(kv_cache, pool):
    x, y, queries = load_split()
    original, patched = (
        create_tabicl(kv_cache=kv_cache).set_params(device=DEVICE.type, use_amp=False) for _ in range(2)
    )
    tfm.accelerate(patched).fit(x, y)
    for _ in range(CAPTURE_CALL_COUNT + 2):  # without `kv_cache`, two calls precede the cached context
        patched.predict_proba(queries[:3])
    count, result = count_replays(lambda: patched.predict_proba(queries[3:7]))
    assert count >= 2 and not pool.fallbacks
    assert_same(result, original.fit(x, y).predict_proba(queries[3:7]))
    tfm.restore(patched)
    gc.collect()
    assert not pool.graphs


def test_sdm_network_replays_both_stages_on_a_cache():
    original, (x, y), cache = BUILDERS["sdm"]().to(DEVICE), create_device_table(), Cache()
    patched = tfm.accelerate(copy.deepcopy(original))
    patched(x[:20], y, cache=cache, num_classes=10)
    cache.freeze()
    for _ in range(CAPTURE_CALL_COUNT):
        patched(x[20:23], y[:0], cache=cache, num_classes=10)
    count, result = count_replays(lambda: patched(x[26:], y[:0], cache=cache, num_classes=10))
    assert count == 2
    torch.testing.assert_close(result, original(x, y, num_classes=10)[6:])


@pytest.mark.parametrize("library", ["tabpfn-v2_5", "tabpfn-v3", "kumo-small"])
def test_small_blocks_fall_back_until_captured(library, pool, monkeypatch):
    monkeypatch.setenv("TFM_CONTEXT_CACHE", "0")
    monkeypatch.setattr(profitability, "is_block_too_small", lambda *arguments: True)
    monkeypatch.setattr(tfm.adapters.routing, "RECHECK_INTERVAL", 1)
    original, name = libraries.create_network(library, is_shallow=True).to(DEVICE), library.removesuffix("-small")
    patched, (x, y) = tfm.accelerate(copy.deepcopy(original)), create_device_table(rows=8, context_rows=6, columns=2)
    expected = libraries.call_network(name, original, x, y)
    assert torch.equal(libraries.call_network(name, patched, x, y), expected)
    for _ in range(2 * CAPTURE_CALL_COUNT):
        torch.testing.assert_close(libraries.call_network(name, patched, x, y), expected)
    count, result = count_replays(lambda: libraries.call_network(name, patched, -x, y))
    assert count == len(pool.graphs) >= 4 and not pool.fallbacks
    torch.testing.assert_close(result, libraries.call_network(name, original, -x, y))


class HostTensorDetector(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        tensors = [x for x in pytree.tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), operator
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("query_rows", [1, 200])
@pytest.mark.parametrize("model_class", [tfm.models.NanoTabICL, tfm.models.NanoTabPFN])
def test_triton_path_neither_synchronizes_nor_copies_from_the_host(model_class, query_rows, dtype):
    """Meta tensors have no values, so reading one raises."""
    with torch.device("meta"):
        model, x, y = model_class(), torch.empty(1, 3000 + query_rows, 5), torch.empty(1, 3000, dtype=torch.long)
    backend = engine.create_backend(engine.Route("triton", strict=True), x.device, dtype)
    network, labels, rules = model.describe(), model.encode_labels(y), inputs.ValueRules("x", 1e4, 2)
    with record_launches(Target(90, 132)) as launches, HostTensorDetector():
        calls._forward_or_nan(backend, network, x, y, labels, rules)
        inference.predict(backend, network, x[:, 3000:], inference.encode(backend, network, x[:, :3000], labels))
    assert launches

"""Threads, streams, graph capture, TF32 and memory limits on a GPU."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tfm
from tests.adapters.test_modules import BUILDERS
from tests.formulas import compute_references
from tests.helpers import DEVICE, HALVES, assert_parity, create_small_tabicl, create_table, run_python
from tfm import engine
from tfm.benchmark import libraries
from tfm.benchmark.weights import build_seeded
from tfm.engine import cuda_graphs, memory, timing
from tfm.engine.torch_attention import CUDA_KERNELS, pytorch_attention
from tfm.models.specs import extract_transformer_block
from tfm_kernels.gpu import config_tables, launch


def create_attention_inputs(query_count, key_count, dtype, heads=2):
    return [torch.randn(count, heads, 64, device=DEVICE).to(dtype) for count in (query_count, key_count, key_count)]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_preferred_pytorch_kernel_runs_without_changing_global_flags(name, dtype, monkeypatch):
    q, k, v = create_attention_inputs(300, 2100, dtype)
    pytorch, exact = compute_references(q, k, v)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    for setter in ("_set_sdp_use_flash", "_set_sdp_use_cudnn", "_set_sdp_priority_order"):
        monkeypatch.setattr(torch._C, setter, None)
    assert_parity(pytorch_attention(q, k, v, 0.125, preferred_kernel=name), pytorch, exact)


def test_float32_attention_passes_its_self_test_when_tf32_is_allowed(empty_autotune_cache, monkeypatch):
    q, k, v = create_attention_inputs(300, 500, torch.float32)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with tfm.ops.trace() as steps:
        ours = tfm.ops.context_attention(q, k, v)
    assert steps == {"triton.attention": 1}
    exact = pytorch_attention(q.double(), k.double(), v.double(), 0.125)
    assert_parity(ours, pytorch_attention(q, k, v, 0.125), exact)


@pytest.mark.parametrize("dtype", HALVES)
def test_first_use_times_the_warp_specialized_kernel(empty_autotune_cache, monkeypatch, dtype):
    if launch.get_target(DEVICE).architecture != 90:
        pytest.skip("the kernel is for Hopper")
    from tfm_kernels.gpu import warp_specialized

    query_counts, attend = set(), warp_specialized.attend_warp_specialized
    monkeypatch.setattr(
        warp_specialized, "attend_warp_specialized", lambda out, *x: query_counts.add(out.shape[2]) or attend(out, *x)
    )
    q, k, v = create_attention_inputs(4000, 2500, dtype, heads=8)
    assert_parity(tfm.ops.context_attention(q, k, v), *compute_references(q, k, v))
    assert {300, 24_576} <= query_counts  # the self-test's sample and the timed one
    print(tfm.explain(tfm.models.NanoTabPFN()).verdicts)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_first_cuda_call_of_a_thread_may_encode_a_tma_descriptor(is_replayed):
    q, k, v = create_attention_inputs(20, config_tables.LONG_KEYS + 8, torch.float16)

    def attend(query_count):
        with tfm.backend("triton"):
            return tfm.ops.context_attention(q[:query_count], k, v)

    expected = attend(20).cpu()  # this also leaves free blocks, so that the thread's allocations call no CUDA function
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(attend, 20 if is_replayed else 19).result()
    torch.testing.assert_close(actual.cpu(), expected[: len(actual)])


def test_each_stream_has_its_own_cast_weights():
    block = extract_transformer_block(module := build_seeded(lambda: tfm.nn.TransformerBlock(128, 8)).to(DEVICE))
    backend = engine.create_backend(engine.Route("triton", strict=True), DEVICE, torch.float16)
    addresses = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        with torch.cuda.stream(stream):
            addresses.append(backend.cast_weights(block).query.weight.data_ptr())
    assert addresses[0] == addresses[2] != addresses[1] == addresses[3]
    del module


def test_user_can_capture_the_sdm_network():
    original, (x, y) = BUILDERS["sdm"]().to(DEVICE), (tensor.to(DEVICE) for tensor in create_table())
    ours, graph = tfm.accelerate(copy.deepcopy(original)), torch.cuda.CUDAGraph()
    ours(x, y, num_classes=10)
    with torch.cuda.graph(graph), tfm.ops.trace() as steps:
        captured = ours(x, y, num_classes=10)
    assert steps["triton.attention"] > 0 == steps["fell back"]
    x.neg_()
    y.copy_(y.flip(0))
    graph.replay()
    torch.testing.assert_close(captured, original(x, y, num_classes=10))


def test_timing_waits_for_the_tensors_device_from_any_thread():
    matrix, finished = torch.randn(8192, 8192, device=DEVICE), torch.cuda.Event()
    thread = threading.Thread(target=timing.time_call, args=(lambda: (matrix @ matrix, finished.record()), DEVICE))
    thread.start()
    thread.join()
    assert finished.query()


@pytest.fixture
def limit_gpu_memory():
    def set_limit(byte_count):
        torch.cuda.empty_cache()
        total_bytes = torch.cuda.mem_get_info(DEVICE)[1]
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved(DEVICE) + byte_count) / total_bytes, DEVICE
        )

    yield set_limit
    torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


def test_tabicl_runs_within_the_process_memory_fraction(limit_gpu_memory):
    network = tfm.accelerate(BUILDERS["tabicl"]().to(DEVICE))
    # The cell embeddings take 2 GB.
    x, y = (tensor.to(DEVICE) for tensor in create_table(rows=20_000, context_rows=2000, columns=200))
    expected = libraries.call_network("tabicl", network, x, y)
    limit_gpu_memory(2**30)
    assert memory.get_free_bytes(DEVICE) <= 2**30 + torch.cuda.memory_reserved(DEVICE) - torch.cuda.memory_allocated(
        DEVICE
    )
    torch.testing.assert_close(libraries.call_network("tabicl", network, x, y), expected, atol=1e-4, rtol=0)
    assert list(tfm.explain(network).calls) == ["ran on the runtime"]


def test_tabicl_retries_in_smaller_batches_when_a_stage_runs_out_of_memory(limit_gpu_memory):
    network = tfm.accelerate(BUILDERS["tabicl"]().to(DEVICE))
    x, y = (tensor.to(DEVICE) for tensor in create_table(rows=20_000, context_rows=2000, columns=200))
    expected, config = libraries.call_network("tabicl", network, x, y), libraries.create_tabicl_config(DEVICE)
    config.update_from_dict({"COL_CONFIG": {"offload": "cpu"}})
    limit_gpu_memory(2**30)
    with tfm.memory_limit(2**34):  # so the stage plans for more memory than is available
        actual = network(x[None], y[None].float(), inference_config=config)[0]
    torch.testing.assert_close(actual.to(DEVICE), expected, atol=1e-4, rtol=0)
    assert "does not fit in GPU memory" in str(tfm.explain(network))


def test_users_own_cuda_error_is_not_saved_as_a_kernel_fault(tmp_path):
    script = """
import torch, tfm
q, index = torch.randn(50, 1, 64, device="cuda"), torch.tensor([99], device="cuda")
tfm.ops.context_attention(q[:4], q, q)
torch.cuda._sleep(2 * 10**9)
q[index]
tfm.ops.context_attention(q, q, q)
"""
    result = run_python("-c", script, check=False, TFM_TUNING_DIR=str(tmp_path))
    assert "device-side assert" in result.stderr
    (path,) = tmp_path.glob("*.json")
    assert "faulted" not in path.read_text()


def test_user_can_capture_a_prediction_that_tfm_replays():
    model, (x, y) = create_small_tabicl().to(DEVICE), (tensor.to(DEVICE) for tensor in create_table())
    context, graph = model.encode_context(x[:20], y), torch.cuda.CUDAGraph()
    for _ in range(cuda_graphs.CAPTURE_CALL_COUNT):
        model.predict(context, x[20:])
    with torch.cuda.graph(graph), tfm.ops.trace() as steps:
        captured = model.predict(context, x[20:])
    x[20:].neg_()
    graph.replay()
    assert steps["cuda_graph"] == 0 and "triton.checksum on cuda:0: it matches PyTorch" in tfm.explain(model).verdicts
    torch.testing.assert_close(captured, model.predict(context, x[20:]))

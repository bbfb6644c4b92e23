import copy
import os
import pickle
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tfm
from bench.launches import META
from tests.helpers import (
    DEVICE,
    assert_model_parity,
    create_small_tabicl,
    create_small_tabpfn,
    create_table,
    on_kernels,
)
from tfm import storage
from tfm.benchmark.measure import measure_peak_memory
from tfm.engine import modes
from tfm.models import Checkpoint
from tfm.runtime import weight_identity
from tfm_kernels.gpu.launch import Target, record_launches

SAVED_DIRECTORY = Path(__file__).parent / "saved"


@pytest.fixture(params=[create_small_tabicl, create_small_tabpfn])
def encoded(request):
    model, (x, y) = request.param(), create_table(2)
    return model, model.encode_context(x[:, :20], y), x[:, 20:]


def test_saved_or_pickled_context_is_bitwise_equal(encoded, tmp_path):
    model, context, queries = encoded
    context.save(tmp_path / "a")
    for restored in (tfm.Context.load(tmp_path / "a"), pickle.loads(pickle.dumps(context)), context.to("cpu")):
        assert torch.equal(copy.deepcopy(model).predict(restored, queries), model.predict(context, queries))
    assert 0.9 < context.nbytes / (tmp_path / "a").stat().st_size <= 1


@pytest.mark.parametrize("name", ["NanoTabICL", "NanoTabPFN"])
def test_format_version_1_files_load(name):
    model = Checkpoint.load(SAVED_DIRECTORY / f"{name}.checkpoint").model
    x, y = torch.linspace(-2, 2, 18).view(6, 3).sin(), torch.tensor([0, 1, 1, 0])
    torch.testing.assert_close(model.predict(tfm.Context.load(SAVED_DIRECTORY / f"{name}.context"), x[4:]), model(x, y))


@pytest.mark.parametrize("name", ["NanoTabICL", "NanoTabPFN"])
def test_format_version_2_int8_contexts_load(name):
    model, x = Checkpoint.load(SAVED_DIRECTORY / f"{name}.checkpoint").model, torch.linspace(-2, 2, 6).view(2, 3)
    saved, exact = (tfm.Context.load(SAVED_DIRECTORY / f"{name}{suffix}.context") for suffix in ("-int8", ""))
    assert saved.dtype == torch.int8
    torch.testing.assert_close(model.predict(saved, x), model.predict(exact.to(torch.int8), x))


def test_int8_context(cpu_backend, encoded, tmp_path):
    model, context, queries = encoded
    quantized = context.to(torch.int8)
    assert (context.dtype, quantized.dtype) == (torch.float32, torch.int8)
    assert sum(x.nbytes for name, x in quantized.tensors.items() if name[-2:] in (".k", ".v")) <= context.nbytes / 4
    actual = model.predict(quantized, queries)
    assert 0 < (actual - model.predict(context, queries)).abs().max() < 0.02 * actual.abs().max()
    torch.testing.assert_close(actual, model.predict(quantized.to(torch.float32), queries))

    for name, saved in {"1": context, "2": quantized}.items():
        saved.save(tmp_path / name)
        with safe_open(tmp_path / name, "pt") as file:
            assert file.metadata()["version"] == name
    for restored in (tfm.Context.load(tmp_path / "2"), quantized.to("cpu"), quantized.to(torch.int8)):
        assert torch.equal(model.predict(restored, queries), actual)
    with torch.autocast("cpu"):
        assert model.predict(quantized, queries).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="int16"):
        context.to(torch.int16)


@pytest.mark.parametrize("query_rows", [1, 700])
def test_no_weight_is_cast_after_synchronization(query_rows, monkeypatch):
    model, (x, y) = create_small_tabicl(), create_table(rows=20 + query_rows)
    events, to, original_bool = [], torch.Tensor.to, torch.Tensor.__bool__
    with torch.autocast("cpu"), tfm.backend("numba"):
        context = model.encode_context(x[:20], y)
        weights = {weight.data_ptr() for weight in model.parameters()}
        monkeypatch.setattr(torch.Tensor, "__bool__", lambda x: events.append("read") or original_bool(x))
        monkeypatch.setattr(torch.Tensor, "to", lambda x, *a, **k: events.append(x.data_ptr()) or to(x, *a, **k))
        model.predict(context, x[20:])
    assert events.count("read") == 1
    events_after_sync = set(events[events.index("read") :])
    matrices = {weight.data_ptr() for weight in model.parameters() if weight.ndim == 2}
    assert not events_after_sync & matrices and weights & set(events)


def test_fingerprint_is_computed_once(encoded, monkeypatch):
    model, context, queries = encoded
    hashes, fingerprint = [], weight_identity.Weights.compute_fingerprint
    monkeypatch.setattr(
        weight_identity.Weights, "compute_fingerprint", lambda weights: hashes.append(1) or fingerprint(weights)
    )
    weight_identity._checksums.clear()  # as in a new process
    for _ in range(3):
        copy.deepcopy(model).predict(context, queries)
    assert len(hashes) == 1


def run_fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), fused=True).step()


def get_largest_weight(model):
    return max(model.parameters(), key=torch.Tensor.numel).data


EDITS = {
    "in-place add": lambda model: next(model.parameters()).add_(1e-3),
    "fused optimizer": run_fused_step,
    "one element through .data": lambda model: get_largest_weight(model)[7, 3].mul_(1 + 2e-7),
    "the last element": lambda model: [*model.parameters()][-1].data[-1].add_(1),
    "all signs flipped": lambda model: get_largest_weight(model).neg_(),
    "rows reordered": lambda model: get_largest_weight(model).copy_(get_largest_weight(model).flip(0)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_stale_context_is_rejected(cpu_backend, encoded, edit):
    model, context, queries = encoded
    expected, before = model.predict(context, queries), copy.deepcopy(model.state_dict())
    EDITS[edit](model)
    with pytest.raises(ValueError, match="other weights"):
        model.predict(context, queries)
    model.load_state_dict(before)
    assert torch.equal(model.predict(context, queries), expected)


def test_stale_context_is_rejected_in_inference_mode():
    with torch.inference_mode():
        model, (x, y) = create_small_tabicl(), create_table()
        context = model.encode_context(x[:20], y)
        model.load_state_dict(create_small_tabicl(seed=1).state_dict())
        with pytest.raises(ValueError, match="other weights"):
            model.predict(context, x[20:])


def test_context_from_different_config_is_rejected():
    x, y = create_table(classes=2)
    context = create_small_tabpfn(classes=2).encode_context(x[:20], y)
    with pytest.raises(ValueError, match="other weights"):
        create_small_tabpfn(classes=2, label_encoding="signed").predict(context, x[20:])


def test_compiled_predict_checks_weights_and_cells():
    torch.compiler.reset()
    model, (x, y) = create_small_tabicl(), create_table()
    matching, mismatched = (encoder.encode_context(x[:20], y) for encoder in (model, create_small_tabicl(seed=1)))
    predict = torch.compile(model.predict, fullgraph=True, backend="aot_eager")
    assert torch.equal(predict(matching, x[20:]), model.predict(matching, x[20:]))
    with pytest.raises(ValueError, match="other weights"):
        predict(mismatched, x[20:])
    with pytest.raises(ValueError, match="impute"):
        predict(matching, x[20:] / 0)
    get_largest_weight(model).neg_()
    with pytest.raises(ValueError, match="other weights"):
        predict(matching, x[20:])


def test_invalid_input_returns_nan_during_graph_capture(encoded, monkeypatch):
    model, context, queries = encoded
    expected, (x, y) = model.predict(context, queries), create_table()
    monkeypatch.setattr(modes, "is_capturing", lambda device: True)
    assert torch.equal(model.predict(context, queries), expected)
    assert model.predict(context, queries / 0).isnan().all()
    assert model(x, y + 1000).isnan().all()
    get_largest_weight(model).neg_()
    assert model.predict(context, queries).isnan().all()


def test_queries_must_match_context(encoded):
    model, context, queries = encoded
    for invalid in (queries[0], queries[..., :2]):
        with pytest.raises(ValueError, match=r"x_query must be \[2, rows, 4\]"):
            model.predict(context, invalid)
    with pytest.raises(ValueError, match="context is on meta"):
        model.predict(context.to("meta"), queries)
    with pytest.raises(TypeError, match=r"context is torch\.bfloat16"):
        model.predict(context.to(torch.bfloat16), queries)
    with pytest.raises(ValueError, match="10 rows"):
        model.encode_context(queries, torch.zeros(2, 9))


def test_corrupt_newer_and_wrong_format_files_are_rejected(encoded, tmp_path):
    model, context, _ = encoded
    path = tmp_path / "context"
    context.save(path)
    contents, tensors = path.read_bytes(), {name: x.clone() for name, x in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    metadata_without_checksum = {key: value for key, value in metadata.items() if key != "checksum"}
    corruptions = {
        "truncated": lambda: path.write_bytes(contents[:-10]),
        "checksum": lambda: path.write_bytes(contents[:-1024] + bytes(1024)),
        "match its checksum": lambda: path.write_bytes(contents.replace(b'rows\\": 20', b'rows\\": 21')),
        "corrupt": lambda: torch.save(tensors, path),
        "newer": lambda: save_file(tensors, path, metadata | {"version": "4"}),
        "incomplete context": lambda: save_file(dict(list(tensors.items())[1:]), path, metadata_without_checksum),
        "tfm-checkpoint": lambda: Checkpoint(model).save(path),
    }
    for message, corrupt in corruptions.items():
        corrupt()
        with pytest.raises(ValueError, match=message):
            tfm.Context.load(path)


def test_saving_never_replaces_a_pipe_or_a_device(encoded, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        encoded[1].save(tmp_path / "pipe")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("overrides", [{"width": 2048}, {"icl_blocks": 10**9}])
def test_invalid_checkpoint_header_allocates_bounded_memory(overrides, tmp_path):
    model = create_small_tabicl()
    model.config |= overrides
    Checkpoint(model).save(tmp_path / "model")

    def load_checkpoint():
        with pytest.raises(ValueError, match="invalid checkpoint"):
            Checkpoint.load(tmp_path / "model")

    assert measure_peak_memory(load_checkpoint, torch.device("cpu")) < 3 * (tmp_path / "model").stat().st_size


def test_model_with_numpy_sizes_can_be_saved(tmp_path):
    model, (x, y) = create_small_tabicl(classes=np.int64(3), width=np.int32(32)), create_table()
    Checkpoint(model).save(tmp_path / "model")
    loaded = Checkpoint.load(tmp_path / "model").model
    torch.testing.assert_close(loaded.predict(model.encode_context(x[:20], y), x[20:]), model(x, y))


def test_failed_or_interrupted_save_preserves_existing_file(encoded, tmp_path, monkeypatch):
    context, path = encoded[1], tmp_path / "context"
    path.write_text("old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write"):
            context.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

    def raise_interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(storage.os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        context.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_streaming_and_contexts_on_fused_block_kernels():
    model = create_small_tabicl(width=128, heads=8, icl_blocks=1).to(DEVICE, torch.float16)
    x, y = create_table(rows=70, context_rows=50, columns=3)
    x, y = x.to(DEVICE, torch.float16), y.to(DEVICE)
    with on_kernels("summary", "block"), tfm.memory_limit(100_000):
        streamed, context = model(x, y), model.encode_context(x[:50], y)
        cached = torch.cat([model.predict(context, x[50:51]), model.predict(context, x[51:])])
    assert_model_parity(model, x, y, streamed)
    assert_model_parity(model, x, y, cached)


def test_predict_has_bounded_launch_count_and_no_synchronization():
    # Meta tensors have no values, so any synchronization would raise here, as it would in a CUDA graph.
    with META:
        model, x = tfm.models.NanoTabICL().half(), torch.empty(100_001, 100).half()
    with tfm.backend("triton"), record_launches(Target(90, 132)) as launches:
        state = tfm.runtime.inference.encode(
            tfm.engine.create_backend(tfm.ops.route(x), META, x.dtype), model.describe(), x[None, 1:], x[None, 1:, 0]
        )
        launches.clear()
        model.predict(tfm.Context(state, (), 100_000, 100, ""), x[:1])
    assert len(launches) <= 6 + 6 * 12 + 2
    if DEVICE.type == "cuda":
        model, (x, y) = create_small_tabicl().to(DEVICE), (tensor.to(DEVICE) for tensor in create_table())
        context, graph = model.encode_context(x[:20], y), torch.cuda.CUDAGraph()
        expected = model.predict(context, x[20:])
        with torch.cuda.graph(graph):
            captured = model.predict(context, x[20:])
        graph.replay()
        assert torch.equal(captured, expected)

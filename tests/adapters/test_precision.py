"""Under autocast, every residual has the same dtype as in the library."""

import copy

import pytest
import torch
import torch.nn.functional as F

import tfm
from tests.adapters.test_estimators import create_tabicl, create_tabpfn, load_split, run_on_tfm
from tests.adapters.test_modules import BUILDERS
from tests.helpers import assert_parity, create_small_tabpfn, create_table
from tfm.benchmark import libraries
from tfm.engine import Backend, modes, patch_detection
from tfm.engine.torch_attention import CUDA_KERNELS
from tfm.runtime import library_calls


@pytest.fixture(params=["cpu_autocast", "cuda_autocast"])
def norms_upcast(request, monkeypatch):
    """Return whether norms run in fp32. For `cuda_autocast`, patch the CPU's norms to upcast as CUDA's do."""
    if request.param == "cpu_autocast":
        return False
    for name in ("layer_norm", "rms_norm"):

        def upcasting_norm(x, *args, norm=getattr(F, name)):  # noqa: B008
            return norm(x.float() if torch.is_autocast_enabled("cpu") else x, *args)

        monkeypatch.setattr(F, name, upcasting_norm)
    # These patches simulate PyTorch's behavior, so hide them from patch detection.
    monkeypatch.setattr(patch_detection.FUNCTIONS, "find_patched", list)
    monkeypatch.setattr(modes, "norms_upcast", lambda *norm: torch.is_autocast_enabled("cpu"))
    return True


def test_upcast_rule_for_cuda_matches_pytorch():
    with torch._subclasses.FakeTensorMode():
        x = torch.ones(2, 8, device="cuda", dtype=torch.float16)
        assert not modes.norms_upcast(x)
        torch.set_autocast_enabled("cuda", True)
        try:
            assert modes.norms_upcast(x)
            assert F.layer_norm(x, [8]).dtype == torch.float32
            assert modes.norms_upcast(x, centered=False) == (F.rms_norm(x, [8]).dtype == torch.float32)
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("version", ["v2", "v2_5", "v2_6", "v3_5"])
def test_tabpfn_at_its_default_precision(cpu_backend, version, monkeypatch):
    monkeypatch.setattr("tabpfn.utils._cpu_supports_fast_bf16", lambda: True)  # otherwise tabpfn rejects autocast
    x, y, queries = load_split(rows=65, columns=4)
    reference = create_tabpfn(version, inference_precision=torch.float64, device="cpu").fit(x, y)
    original = create_tabpfn(version, inference_precision="autocast", device="cpu").fit(x, y)
    accelerated = tfm.accelerate(copy.deepcopy(original))
    # In the other versions, `get_embeddings` raises on bf16.
    for method in ("predict_logits", "get_embeddings")[: 2 if version.startswith("v2_") else 1]:
        results = [torch.tensor(getattr(estimator, method)(queries)) for estimator in (original, reference)]
        actual = torch.tensor(run_on_tfm(lambda: getattr(accelerated, method)(queries), cpu_backend))  # noqa: B023
        assert_parity(actual, results[0], results[1].double())


@pytest.mark.parametrize("input_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("version", ["v2", "v2_5", "v2_6"])
def test_post_norm_blocks(cpu_backend, norms_upcast, version, input_dtype, monkeypatch):
    original = libraries.create_tabpfn_network(version, nlayers=1)[0].blocks[0]
    accelerated, cells = tfm.accelerate(copy.deepcopy(original)), torch.randn(1, 50, 4, 192).to(input_dtype)
    reference = copy.deepcopy(original).double()(cells.double(), 40, None)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_parity(accelerated(cells, 40, None)[0], original(cells, 40, None)[0], reference)


@pytest.mark.parametrize("library", ["sdm", "tabicl"])
def test_icl_residual_dtype(cpu_backend, norms_upcast, library, monkeypatch):
    network, (x, y), observed = BUILDERS[library](), create_table(), []
    first_block = network.icl_block.layers[0] if library == "sdm" else network.icl_predictor.tf_icl.blocks[0]
    hook = first_block.register_forward_hook(lambda module, inputs, output: observed.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        libraries.call_network(library, network, x, y)
        hook.remove()
        predict_rows = library_calls.predict_rows
        monkeypatch.setattr(
            library_calls, "predict_rows", lambda *args: observed.append(args[2].dtype) or predict_rows(*args)
        )
        libraries.call_network(library, tfm.accelerate(network), x, y)
    assert observed == [torch.float32 if norms_upcast else torch.bfloat16] * 2


def test_nano_tabpfn_cell_dtype(norms_upcast, monkeypatch):
    model, observed, self_block = create_small_tabpfn(), set(), Backend.self_block
    hook = model.transformer_blocks[0].register_forward_hook(lambda module, inputs, output: observed.add(output.dtype))
    monkeypatch.setattr(Backend, "self_block", lambda *args: observed.add(args[2].dtype) or self_block(*args))
    with torch.autocast("cpu", torch.bfloat16):
        with tfm.backend("reference"):
            model(*create_table())
        hook.remove()
        with tfm.backend("torch"):
            model(*create_table())
    assert observed == {torch.float32 if norms_upcast else torch.bfloat16}


@pytest.mark.parametrize("use_amp", [False, True])
def test_tabicl_use_amp_sets_the_precision(use_amp, monkeypatch):
    (x, y, queries), observed, prepare = load_split(), set(), Backend.prepare
    monkeypatch.setattr(
        Backend, "prepare", lambda backend, *args: observed.add(backend.dtype) or prepare(backend, *args)
    )
    tfm.accelerate(create_tabicl(use_amp=use_amp).set_params(device="cpu")).fit(x, y).predict_proba(queries)
    assert observed == {torch.bfloat16 if use_amp else torch.float32}


@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_direct_cuda_attention_calls_match_the_pytorch_schema(name):
    with torch._subclasses.FakeTensorMode():
        q, k = (torch.ones(1, 2, count, 64, device="cuda", dtype=torch.float16) for count in (9, 20))
        assert CUDA_KERNELS[name][1](q, k, k, scale=0.125)[0].shape == q.shape

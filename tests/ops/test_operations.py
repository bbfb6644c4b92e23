"""The PyTorch implementations, custom ops, compilation, autocast, gradients and input validation."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tfm
from tests import formulas
from tests.helpers import DEVICE, DTYPES, assert_parity, get_device
from tfm.benchmark.weights import build_seeded
from tfm.engine import torch_attention
from tfm.ops import QueryScaling, context_attention, induced_attention, rope_attention
from tfm.ops.flattening import flatten
from tfm_kernels.attention_state import combine_states


def create_inputs(queries=6, keys=9, heads=2, key_heads=2, head_dim=8, batch=(2,), dtype=torch.float32, device=DEVICE):
    sizes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [torch.randn(*batch, *size, head_dim).to(device, dtype) for size in sizes]


def create_qassmax(head_dim=8, heads=2, device=DEVICE):
    return build_seeded(lambda: tfm.nn.QASSMax(head_dim, heads)).to(device)


@settings(max_examples=60)
@given(
    batch=st.lists(st.integers(1, 4), max_size=2),
    queries=st.integers(1, 400),
    keys=st.integers(1, 700),
    heads=st.sampled_from([(1, 1), (6, 2), (8, 8)]),
    head_dim=st.sampled_from([16, 24, 64]),
    dtype=st.sampled_from([*DTYPES, torch.float32, torch.float32]),
    layout=st.sampled_from([None, "split_half", "interleaved"]),
    query_scale=st.sampled_from([0.1, 20]),
)
def test_torch_backend_is_within_tolerance(batch, queries, keys, heads, head_dim, dtype, layout, query_scale):
    torch.manual_seed(0)
    q, k, v = create_inputs(queries, keys, *heads, head_dim, batch, dtype)
    q *= query_scale
    with tfm.backend("torch"):
        if layout is None:
            options = {"qassmax": create_qassmax(head_dim, heads[0]).to(dtype)}
            actual = context_attention(q, k, v, scaling=options["qassmax"].describe())
        else:
            options = {"rope": (torch.rand(head_dim // 2, device=DEVICE) / 30, layout)}
            actual = rope_attention(q, k, v, options["rope"][0], layout=layout)
    assert_parity(actual, *formulas.compute_references(q, k, v, **options))


@given(queries=st.integers(1, 300), split_index=st.integers(1, 2999), group_size=st.sampled_from([1, 3]))
def test_combined_partial_states_match_full_attention(queries, split_index, group_size):
    q, k, v = create_inputs(queries, 3000, 2 * group_size, 2, dtype=torch.float64)
    first = torch_attention.compute_partial_attention(q, k[:, :split_index], v[:, :split_index], 2.0, 2**16)
    with mock.patch.object(torch.Tensor, "is_cpu", False):  # the path of non-CPU devices
        second = torch_attention.compute_partial_attention(q, k[:, split_index:], v[:, split_index:], 2.0, 2**16)
    combined, _ = combine_states(first, second)
    torch.testing.assert_close(combined, formulas.compute_attention(q, k, v, torch.float64, scale=2.0))


def test_custom_ops_pass_opcheck():
    q, k, v = create_inputs()
    tensors = []
    structure = flatten(create_qassmax().requires_grad_(False).describe(), tensors)
    counts = torch.tensor([3, 9], device=DEVICE)
    torch.library.opcheck(torch.ops.tfm.attention, (q, k, v, counts, tensors, structure, 0.3, "triton", True))
    torch.library.opcheck(
        torch.ops.tfm.rope_attention, (q, k, v, torch.rand(4, device=DEVICE), False, 0.3, "triton", True)
    )


@pytest.mark.parametrize("backend", ["triton", "numba", "torch"])
def test_operations_compile_into_one_graph(backend):
    device = get_device(backend)
    scaling, inv_freq = create_qassmax(device=device), torch.rand(4, device=device)

    def run_all_operations(q, k, v, counts):
        q = induced_attention(q[0], k, v, scaling=scaling.describe())
        q = context_attention(q, k, v, counts, scaling=scaling.describe()) + context_attention(q, k, v, k.shape[1] - 2)
        return rope_attention(q, k, v, inv_freq, layout="interleaved")

    torch.compiler.reset()
    compiled = torch.compile(
        run_all_operations, fullgraph=True, backend="inductor" if backend == "triton" else "aot_eager"
    )
    with tfm.backend(backend):
        for keys in (9, 12):
            arguments = (*create_inputs(keys=keys, device=device), torch.tensor([3, 9], device=device))
            torch.testing.assert_close(compiled(*arguments), run_all_operations(*arguments))


@pytest.mark.parametrize("backend", ["triton", "numba", "torch"])
def test_autocast_sets_compute_dtype(backend):
    device = get_device(backend)
    (q, k, v), scaling = create_inputs(device=device), create_qassmax(device=device)
    with tfm.backend(backend), torch.autocast(device.type, torch.bfloat16):
        actual = context_attention(q, k.bfloat16(), v, scaling=scaling.describe())
    assert_parity(actual, *formulas.compute_references(q.bfloat16(), k.bfloat16(), v.bfloat16(), qassmax=scaling))


@torch.enable_grad()
def test_gradients_reach_inputs_frequencies_and_qassmax():
    q, k, v = (x.requires_grad_() for x in create_inputs(3, 4, 2, 1, 4, dtype=torch.float64, device="cpu"))
    scaling, inv_freq = create_qassmax(4, device="cpu").double(), torch.rand(2, dtype=torch.float64, requires_grad=True)
    counts = torch.tensor([2, 4])
    assert torch.autograd.gradcheck(lambda *x: context_attention(*x, counts, scaling=scaling.describe()), (q, k, v))
    assert torch.autograd.gradcheck(rope_attention, (q, k, v, inv_freq))
    actual, expected = (
        context_attention(q, k, v, scaling=scaling.describe()),
        formulas.compute_attention(q, k, v, q.dtype, scaling),
    )
    weights = list(scaling.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), weights) for x in (actual, expected)))


@torch.enable_grad()
def test_large_float32_calls_keep_their_gradients():
    q, k, v = create_inputs(600, 100, 8, 8, 16)
    with tfm.backend("torch"):
        context_attention(q.requires_grad_(), k, v).square().sum().backward()
    assert q.grad.abs().min() > 0


@pytest.mark.parametrize("backend", ["triton", "numba", "torch"])
@pytest.mark.parametrize("sizes", [dict(queries=0), dict(keys=0), dict(batch=(0,))])
def test_empty_inputs_give_empty_or_zero_results(backend, sizes):
    q, k, v = create_inputs(**sizes, device=get_device(backend))
    with tfm.backend(backend):
        for result in (context_attention(q, k, v), rope_attention(q, k, v, q.new_ones(4))):
            assert torch.equal(result, torch.zeros_like(q))


@pytest.mark.parametrize("backend", ["triton", "numba", "torch", "reference"])
@pytest.mark.parametrize("keys", [1, 9, 15, 16, 40, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_query_propagates_to_its_output(backend, keys, dtype):
    q, k, v = create_inputs(keys=keys, dtype=dtype, device=get_device(backend))
    q[1, 2, 0, 3] = torch.nan
    with tfm.backend(backend):
        for result in (context_attention(q, k, v), rope_attention(q, k, v, q.new_ones(4))):
            assert result.isnan().nonzero()[:, :3].unique(dim=0).tolist() == [[1, 2, 0]]
            assert result[1, 2, 0].isnan().all()


INVALID_CALLS = [
    (TypeError, "q must be a torch.Tensor, got ndarray", lambda q, k, v: context_attention(q.numpy(), k, v)),
    (ValueError, r"k must be .* \(2, 8\)", lambda q, k, v: context_attention(q, k[0, 0], v)),
    (TypeError, "v is torch.float16", lambda q, k, v: context_attention(q, k, v.half())),
    (TypeError, "floating point", lambda q, k, v: context_attention(q.long(), k, v)),
    (ValueError, "v is on meta", lambda q, k, v: context_attention(q, k, v.to("meta"))),
    (ValueError, "same shape", lambda q, k, v: context_attention(q, k, v[:, 1:])),
    (ValueError, "head_dim 4", lambda q, k, v: context_attention(q[..., :4], k, v)),
    (ValueError, "not a multiple", lambda q, k, v: context_attention(q[:, :, :1], k, v)),
    (ValueError, "do not broadcast", lambda q, k, v: context_attention(q.repeat(2, 1, 1, 1), k, v)),
    (ValueError, "context_rows .* got 10", lambda q, k, v: context_attention(q, k, v, 10)),
    (ValueError, "context_rows .* got -1", lambda q, k, v: context_attention(q, k, v, torch.tensor([2, -1]))),
    (ValueError, "batch shape", lambda q, k, v: context_attention(q, k, v, torch.tensor([1, 2, 3]))),
    (TypeError, "context_rows", lambda q, k, v: context_attention(q, k, v, 2.5)),
    (ValueError, "scale must be positive", lambda q, k, v: context_attention(q, k, v, scale=-1)),
    (
        ValueError,
        "scaling.scale",
        lambda q, k, v: context_attention(q, k, v, scaling=create_qassmax(4, 2, "cpu").describe()),
    ),
    (ValueError, "one slope", lambda q, k, v: context_attention(q, k, v, scaling=QueryScaling(torch.ones(1)))),
    (ValueError, "inv_freq", lambda q, k, v: rope_attention(q, k, v, torch.ones(8))),
    (ValueError, "layout", lambda q, k, v: rope_attention(q, k, v, torch.ones(4), layout="half")),
]


@pytest.mark.parametrize(("error", "message", "call"), INVALID_CALLS)
def test_invalid_input_raises_descriptive_error(error, message, call):
    with pytest.raises(error, match=message):
        call(*create_inputs(device="cpu"))

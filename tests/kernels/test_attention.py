"""The three attention kernels of each backend against the formula. Without a GPU, Triton's are interpreted."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tfm
from tests.formulas import compute_references
from tests.helpers import DTYPES, HALVES, KERNELS, assert_parity, on_kernels, triton_only
from tfm.benchmark.weights import build_seeded
from tfm.engine import settings
from tfm.ops import context_attention, induced_attention, rope_attention
from tfm.tolerance import parity
from tfm_kernels.gpu import config_tables
from tfm_kernels.layers import DenseKV

pytestmark = pytest.mark.usefixtures("kernels")


def create_normal(*shape, dtype=torch.float16, scale=1.0):
    return KERNELS.to_device(torch.randn(shape) * scale, dtype)


def inputs(queries, keys, *batch, heads=1, key_heads=None, head_dim=16, dtype=torch.float16, sharpness=1.0):
    q = create_normal(*batch, queries, heads, head_dim, dtype=dtype, scale=sharpness)
    return q, *(create_normal(*batch, keys, key_heads or heads, head_dim, dtype=dtype) for _ in "kv")


def qassmax_for(q, hidden=64):
    return build_seeded(lambda: tfm.nn.QASSMax(q.shape[-1], q.shape[-2], hidden)).to(KERNELS.device, q.dtype)


def create_inv_freq(head_dim):
    return tfm.nn.RotaryEmbedding(head_dim, base=100.0).inv_freq.to(KERNELS.device)


def check_context(q, k, v, qassmax=None, scale=None):
    with on_kernels("attention"):
        actual = context_attention(q, k, v, scaling=qassmax and qassmax.describe(), scale=scale)
    assert_parity(actual, *compute_references(q, k, v, qassmax=qassmax, scale=scale))
    return actual


def check_rope(q, k, v, layout="split_half"):
    rope = create_inv_freq(q.shape[-1]), layout
    with on_kernels("rope"):
        actual = rope_attention(q, k, v, rope[0], layout=layout)
    assert_parity(actual, *compute_references(q, k, v, rope=rope))
    return actual


def pad_with_nan(x, order):
    """Return a copy of `x` with dimension order `order` in memory, and NaN padding around every dimension."""
    order = [dim for dim in order if dim < x.ndim]
    padded = x.new_full([x.shape[dim] + 3 for dim in order], torch.nan)
    view = padded[(slice(1, -2),) * x.ndim].permute([order.index(dim) for dim in range(x.ndim)])
    return view.copy_(x)


@pytest.mark.parametrize("keys", [1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 2047, 2048, 2049, 2175])
@pytest.mark.parametrize("queries", [3, 20])
def test_key_counts_at_tile_boundaries(queries, keys):
    q, k, v = inputs(queries, keys, dtype=DTYPES[keys % 3], sharpness=3)
    check_context(q, k, v, qassmax_for(q))


@pytest.mark.parametrize(
    ("queries", "keys"), [(n, 40) for n in (1, 15, 16, 17, 63, 64, 65)] + [(n, 2048) for n in (127, 128, 129)]
)
def test_query_counts_at_tile_boundaries(queries, keys):
    check_context(*inputs(queries, keys, head_dim=64))


@pytest.mark.parametrize("length", [1, 2, 21, 22, 32, 33, 63, 64, 65, 127, 128, 129, 257])
@pytest.mark.parametrize("cls_only", [False, True])
def test_rope_lengths_at_tile_boundaries(length, cls_only):
    q, k, v = inputs(min(4, length) if cls_only else length, length, 4, dtype=DTYPES[length % 3], sharpness=2)
    check_rope(q, k, v, ["split_half", "interleaved"][length % 2])


def test_rope_on_a_row_of_2000_cells():
    check_rope(*inputs(4, 2004, dtype=torch.float32))
    check_rope(*inputs(2004, 2004))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_dim", [2, 24, 80, 256])
def test_head_dims(head_dim, dtype):
    q, k, v = inputs(18, 40, heads=2, key_heads=1, head_dim=head_dim, dtype=dtype)
    check_context(q, k, v, qassmax_for(q, hidden=70))
    check_rope(q, k, v, "split_half")
    check_rope(q, k, v, "interleaved")


@given(
    batch=st.lists(st.integers(1, 2), max_size=3),
    queries=st.integers(1, 70),
    keys=st.integers(1, 140),
    heads=st.sampled_from([(1, 1), (2, 1), (4, 2), (3, 3)]),
    head_dim=st.sampled_from([8, 16, 24, 32]),
    dtype=st.sampled_from(DTYPES),
    order=st.permutations(range(6)),
    rope=st.booleans(),
)
def test_arbitrary_shapes_and_strides_with_nan_padding(batch, queries, keys, heads, head_dim, dtype, order, rope):
    torch.manual_seed(0)
    originals = inputs(queries, keys, *batch, heads=heads[0], key_heads=heads[1], head_dim=head_dim, dtype=dtype)
    q, k, v = (pad_with_nan(x, order) for x in originals)
    check_rope(q, k, v) if rope else check_context(q, k, v, qassmax_for(q))
    assert all(torch.equal(x, original) for x, original in zip((q, k, v), originals, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_induced_attention_broadcasts_queries_and_combines_key_splits(dtype):
    _, k, v = inputs(1, 3000, 2, dtype=dtype)
    q = create_normal(128, 1, 16, dtype=dtype, scale=4)
    qassmax = qassmax_for(q)
    with on_kernels("attention"):
        actual, repeated = (induced_attention(q, k, v, scaling=qassmax.describe()) for _ in range(2))
    assert_parity(actual, *compute_references(q, k, v, qassmax=qassmax))
    assert torch.equal(actual, repeated)


@pytest.mark.parametrize("dtype", DTYPES)
def test_combined_shards_match_full_attention(dtype):
    q, k, v = inputs(20, 300, 2, heads=2, dtype=dtype, sharpness=4)
    shards = DenseKV(k[:, :40], v[:, :40]), DenseKV(k[:, 40:], v[:, 40:])
    with on_kernels("attention"):
        actual = tfm.engine.create_backend(tfm.ops.route(q), q.device, q.dtype).attend_shards(q, shards, 0.25)
    assert_parity(actual.output.to(q.dtype), *compute_references(q, k, v))


@pytest.mark.parametrize("use_torch", [False, True])
@pytest.mark.parametrize(("queries", "keys", "dtype"), [(5, 1500, torch.float32), (20, 2300, torch.bfloat16)])
def test_per_table_key_counts_ignore_padding(use_torch, queries, keys, dtype):
    counts = [keys, 130, 1, 0]
    q, k, v = inputs(queries, keys, len(counts), dtype=dtype)
    for index, count in enumerate(counts):
        k[index, count:] = v[index, count:] = torch.nan
    qassmax = qassmax_for(q)
    with tfm.backend("torch" if use_torch else KERNELS.name):
        actual = context_attention(q, k, v, torch.tensor(counts, device=KERNELS.device), scaling=qassmax.describe())
        unbatched = context_attention(q[1], k[1], v[1], 130, scaling=qassmax.describe())
    for index, count in enumerate(counts[:-1]):
        assert_parity(actual[index], *compute_references(q[index], k[index, :count], v[index, :count], qassmax=qassmax))
    assert_parity(unbatched, *compute_references(q[1], k[1, :130], v[1, :130], qassmax=qassmax))
    assert (actual[-1] == 0).all()


def test_unvalidated_key_counts_are_clamped():
    q, k, v = inputs(3, 20, 2)
    actual = torch.ops.tfm.attention(
        q, k, v, torch.tensor([2**40, -5], device=KERNELS.device), [], "null", 0.25, KERNELS.name, True
    )
    assert_parity(actual[0], *compute_references(q[0], k[0], v[0]))
    assert (actual[1] == 0).all()


def with_scores(scores, dtype, queries=20):
    """Return inputs whose scores along the keys are `scores`, times a factor near 1 for each query."""
    q, k, v = inputs(queries, len(scores), dtype=dtype, sharpness=0.1)
    q[..., 0], k[..., 0] = torch.linspace(3.9, 4.1, queries)[:, None], scores[:, None]
    return q, k, v


KEY_COUNT = 2500
SCORES = {
    "rising tile by tile": torch.linspace(0, 300, KEY_COUNT),
    "falling": torch.linspace(300, 0, KEY_COUNT),
    "far below zero": torch.linspace(-3, 3, KEY_COUNT) - 500,
    "one late dominant key": torch.zeros(KEY_COUNT).index_fill(0, torch.tensor(KEY_COUNT - 77), 200.0),
    "one key just within a fixed shift": torch.zeros(KEY_COUNT).index_fill(0, torch.tensor([5, 1300]), 90.0),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", SCORES)
def test_extreme_score_patterns(pattern, dtype):
    check_context(*with_scores(SCORES[pattern], dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_highly_peaked_softmax(dtype):
    check_context(*inputs(40, KEY_COUNT, head_dim=64, dtype=dtype, sharpness=100))


@pytest.mark.parametrize("keys", [100, KEY_COUNT])
def test_values_near_the_limit_of_float16(keys):
    q, k, v = (x.clamp(-3, 3) * 20_000 for x in inputs(20, keys))
    assert check_context(q, k, v).abs().max() > 50_000
    check_context(q * 0, k, v.abs())  # uniform scores, so the accumulator far exceeds the fp16 range


@triton_only
def test_tiny_probabilities_do_not_underflow_in_float16():
    keys = 1_000_000 if KERNELS.device.type == "cuda" else 30_000
    q, k, v = with_scores(torch.full((keys,), -18.0).index_fill(0, torch.tensor(0), 0.0), torch.float16)
    v[0], v[1:] = 0, 1  # the output is the sum of the tiny probabilities
    with on_kernels("attention"):
        actual = context_attention(q, k, v)
    exact = compute_references(q, k, v)[1]
    assert_parity(actual, exact.half(), exact)


@pytest.mark.parametrize("dtype", HALVES)
def test_accuracy_at_a_million_keys(dtype):
    q, k, v = inputs(17, 1_000_000, dtype=dtype, sharpness=2)
    # The interpreter's cost per loop iteration is independent of the tile size, so use larger tiles.
    key = config_tables.get_attention_key(17, len(k), 16, dtype)
    table = (
        {}
        if KERNELS.device.type == "cuda"
        else {str(key): config_tables.get_config(key, 90, {})._replace(block_m=32, block_n=4096)}
    )
    with settings.override("config_table", table):
        check_context(q, k, v + 1)


@triton_only
@pytest.mark.parametrize("dtype", HALVES)
def test_every_candidate_config_of_long_attention(dtype):
    q, k, v = inputs(20, 2100, 2, head_dim=64, dtype=dtype, sharpness=3)
    key = config_tables.get_attention_key(20, 2100, 64, dtype)
    for config in {config._replace(num_stages=2) for config in config_tables.get_candidates(key, 90)}:
        with settings.override("config_table", {str(key): config}):
            check_context(q, k, v)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_beyond_int32_range(dim):
    torch.use_deterministic_algorithms(False)
    # Untouched pages are not committed. Starting in the middle keeps an overflowed offset inside the allocation.
    memory = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device=KERNELS.device)
    strides = [512, 128, 16, 1]
    strides[dim] = 2**30
    q, k, v = (
        memory.as_strided((3, 3, 3, 16), strides, 2**31 + 4096 * i).copy_(x)
        for i, x in enumerate(inputs(3, 3, 3, heads=3, dtype=torch.bfloat16))
    )
    check_context(q, k, v)
    check_rope(q, k, v)


@pytest.mark.parametrize("nan_input_index", range(3))
def test_nan_does_not_propagate_across_packed_sequences(nan_input_index):
    tensors = inputs(6, 6, 5)
    expected = check_rope(*tensors)
    tensors[nan_input_index][2, 3, 0, 1] = torch.nan
    with on_kernels("rope"):
        actual = rope_attention(*tensors, create_inv_freq(16))
    assert actual[2, 3].isnan().any()
    assert torch.equal(actual[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


def test_per_head_slopes_with_explicit_scale():
    q, k, v = inputs(9, 50, heads=2, dtype=torch.float32)
    slopes = torch.tensor([0.3, -0.7], device=KERNELS.device)
    with on_kernels("attention"):
        actual = context_attention(q, k, v, scaling=tfm.ops.QueryScaling(slopes), scale=0.5)
    assert_parity(actual, *compute_references(q * slopes[:, None] * torch.tensor(50.0).log(), k, v, scale=0.5))


@pytest.mark.parametrize("dtype", DTYPES)
def test_tolerance_detects_wrong_layout_gate_and_key_count(dtype):
    q, k, v = inputs(20, 21, 2, dtype=dtype, sharpness=3)
    qassmax, inv_freq = qassmax_for(q), create_inv_freq(16)
    scaled, rotated = (
        compute_references(q, k, v, qassmax=qassmax),
        compute_references(q, k, v, rope=(inv_freq, "split_half")),
    )
    with on_kernels("attention", "rope"):
        assert not parity(rope_attention(q, k, v, inv_freq, layout="interleaved"), *rotated).passed
        assert not parity(context_attention(q, k, v, scaling=qassmax.describe()._replace(gate=None)), *scaled).passed
        assert not parity(context_attention(q, k, v, 20, scaling=qassmax.describe()), *scaled).passed

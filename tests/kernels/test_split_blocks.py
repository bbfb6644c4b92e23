"""The GPU kernels before and after attention, for blocks of any width, and fp32 as two fp16 terms."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tfm
from tests.formulas import compute_references
from tests.helpers import DEVICE, DTYPES, assert_parity, assert_rows_vary, on_kernels
from tests.kernels.test_attention import SCORES, check_context, inputs, qassmax_for, with_scores
from tfm.engine import Backend, Route, create_backend
from tfm.engine.torch_backend import FewerKeyHeads
from tfm.ops import context_attention
from tfm.runtime import library_calls
from tfm_kernels.gpu import attention, config_tables, limits
from tfm_kernels.layers import Block, Linear, Mlp, Norm, Norms, QueryScaling, Rope
from tfm_kernels.specs import map_spec


def create_linear(outputs, inputs, bias=True):
    weight = torch.randn(outputs, inputs, device=DEVICE) * inputs**-0.5
    return Linear(weight, torch.randn(outputs, device=DEVICE) if bias else None)


def create_norm(width, centered=True):
    weight, bias = torch.randn(2, width, device=DEVICE) * 0.3
    return Norm(weight + 1, bias if centered else None, 1e-5, centered)


def create_block(
    width=192,
    head_dim=64,
    norms="before",
    activation="gelu",
    rope=None,
    qk_norm=False,
    key_heads=None,
    bias=True,
    hidden=None,
):
    heads, hidden = width // head_dim, hidden or 2 * width + 8
    key_width = (key_heads or heads) * head_dim

    def create_norms():
        return Norms(**{name: create_norm(width, bias) for name in norms.split()})

    gate = create_linear(hidden, width, bias) if activation == "swiglu" else None
    mlp = Mlp(create_linear(hidden, width, bias), create_linear(width, hidden, bias), gate, activation)
    return Block(
        heads,
        *(create_linear(outputs, width, bias) for outputs in (width, key_width, key_width, width)),
        mlp=activation and mlp,
        attention_norms=create_norms(),
        source_norm=create_norms().before,
        mlp_norms=create_norms() if activation else Norms(),
        rope=rope and Rope(torch.rand(head_dim // 2, device=DEVICE), rope),
        query_norm=create_norm(head_dim, centered=False) if qk_norm else None,
        key_norm=create_norm(head_dim) if qk_norm else None,
        scaling=QueryScaling(torch.rand(heads, device=DEVICE)) if qk_norm else None,
    )


def check_step(run, dtype, spec, *tensors, kernels):
    """Compare `run(backend, spec, *tensors)` on the kernels with PyTorch. The weights are fp32, as under autocast."""

    def run_on(backend):
        return run(backend, spec, *(x.to(dtype).to(backend.dtype) for x in tensors))

    with on_kernels(*kernels):
        actual = run_on(create_backend(Route("triton", strict=True), DEVICE, dtype))
    pytorch = run_on(Backend(DEVICE, dtype, 2**30))
    spec = map_spec(lambda leaf: leaf.double() if isinstance(leaf, torch.Tensor) else leaf, spec)
    assert_parity(actual, pytorch, run_on(Backend(DEVICE, torch.float64, 2**30)))
    assert_rows_vary(actual)


BLOCKS = {
    "kumo": dict(width=256, rope="split_half", qk_norm=True),
    "tabfm": dict(width=256, head_dim=32, norms="before on_branch", activation="swiglu", rope="interleaved"),
    "tabpfn features": dict(norms="after", activation=None, head_dim=32, bias=False),
    "tabpfn samples": dict(norms="after", bias=False),
    "relu with grouped heads": dict(width=96, head_dim=24, activation="relu", key_heads=2),
    "tanh gelu": dict(width=48, head_dim=16, activation="gelu_tanh", norms="before after", qk_norm=True),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BLOCKS)
def test_self_attention_block_runs_in_two_kernels_around_attention(name, dtype):
    block = create_block(**BLOCKS[name])
    x = torch.randn(2, 35, block.width, device=DEVICE)
    check_step(library_calls.run_row_block, dtype, block, x, kernels=("projection", "finish"))


@settings(max_examples=8)
@given(
    heads=st.integers(1, 4),
    head_dim=st.sampled_from([16, 40, 64]),
    rows=st.integers(2, 70),
    context_share=st.floats(0, 1),
    dtype=st.sampled_from(DTYPES),
)
def test_in_place_block_on_strided_cells_with_fewer_key_heads(heads, head_dim, rows, context_share, dtype):
    torch.manual_seed(0)
    block, context_rows = create_block(heads * head_dim, head_dim, "after"), max(1, int(rows * context_share))

    def run(backend, block, cells):
        memory = cells.new_full((rows + 2, 4, block.width + 2), torch.nan)
        columns = memory[1:-1, 1:3, 1:-1].copy_(cells).transpose(0, 1)
        arguments = columns, columns[:, :context_rows], None, FewerKeyHeads(context_rows, 1)
        library_calls.run_cross_block(backend, block, *arguments, out=columns)
        assert memory.isnan().sum() == memory.numel() - cells.numel()
        return columns

    cells = torch.randn(rows, 2, block.width, device=DEVICE)
    check_step(run, dtype, block, cells, kernels=("queries", "keys", "finish"))


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.float16, "norm"), (torch.float32, "linear")])
def test_wide_block_fuses_its_activation_and_splits_fp32_matmuls(monkeypatch, dtype, kernel):
    monkeypatch.setattr(limits, "MANY_ELEMENTS", 1)
    block, x = create_block(320, activation="swiglu"), torch.randn(2, 70, 320, device=DEVICE)
    check_step(library_calls.run_row_block, dtype, block, x, kernels=("activation", kernel))


def test_tf32_keeps_linear_layers_on_pytorch(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    block, x = create_block(64), torch.randn(2, 5, 64, device=DEVICE)
    for precision, expected_count in (("ieee", 1), ("tf32", 0)):
        matmul.fp32_precision = precision
        with on_kernels() as steps:
            library_calls.run_row_block(create_backend(Route("triton", strict=True), DEVICE, x.dtype), block, x)
        assert steps["triton.finish"] == expected_count


MAGNITUDES = [(1e-30, 1.0), (1e30, 1.0), (1.0, 1e-30), (1.0, 1e30), (1e30, 1e-30), (1e-30, 1e30), (1e15, 1e15)]


@pytest.mark.parametrize(("token_magnitude", "weight_magnitude"), MAGNITUDES)
def test_split_linear_layers_keep_fp32_accuracy_at_any_magnitude(monkeypatch, token_magnitude, weight_magnitude):
    monkeypatch.setattr(limits, "MANY_ELEMENTS", 1)
    block = create_block(72, 24, norms="", activation="relu", bias=False)
    layer = Linear(block.query.weight * weight_magnitude)
    x = torch.randn(20, 72, device=DEVICE) * token_magnitude
    check_step(lambda backend, layer, x: backend.linear(x, layer), torch.float32, layer, x, kernels=["linear"])

    def run_post_attention(backend, block, x):
        out = torch.empty_like(x)
        backend.post_attention(block, torch.zeros_like(x), x.view(20, 3, 24), out)
        return out

    check_step(run_post_attention, torch.float32, block._replace(output=layer), x, kernels=["finish"])


@pytest.fixture
def recomputed_counts(monkeypatch):
    """Make short attention use the split loop, and collect how many outputs it leaves to the recomputation."""
    monkeypatch.setattr(config_tables, "LONG_KEYS", 100)
    counts, original = [], attention._launch_tiled

    def launch_and_count(view, scale, scaling, config, recompute=False):
        if recompute:
            counts.append(int(view["out"][..., 0].isnan().sum()))
        original(view, scale, scaling, config, recompute)

    monkeypatch.setattr(attention, "_launch_tiled", launch_and_count)
    monkeypatch.setattr("tfm.engine.selector.KernelSelector._plan_launches", plan_without_recording)
    return counts


def plan_without_recording(selector, backend, kernel, call):
    from tfm.engine.plans import ExecutionPlan, launch_eagerly

    return ExecutionPlan(
        lambda backend, **arguments: launch_eagerly(kernel, backend, **arguments), f"triton.{kernel.name}"
    )


@pytest.mark.parametrize(("keys", "head_dim", "sharpness"), [(128, 64, 1), (191, 24, 30), (1100, 16, 0.01)])
def test_split_attention_needs_no_recomputation(recomputed_counts, keys, head_dim, sharpness):
    q, k, v = inputs(140, keys, heads=2, key_heads=1, head_dim=head_dim, dtype=torch.float32, sharpness=sharpness)
    check_context(q, k, v, qassmax_for(q))
    assert recomputed_counts == [0]


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_split_attention_keeps_fp32_accuracy_at_any_magnitude(recomputed_counts, magnitude):
    q, k, v = inputs(20, 200, dtype=torch.float32, sharpness=3)
    check_context(q / magnitude, k * magnitude, v * magnitude)
    assert recomputed_counts == [0]


@pytest.mark.parametrize("imbalance", ["channels", "one key", "one value"])
def test_split_attention_recomputes_what_its_shared_scales_would_round(recomputed_counts, imbalance):
    q, k, v = inputs(20, 200, dtype=torch.float32, sharpness=3)
    if imbalance == "channels":
        q[..., :8], k[..., :8] = q[..., :8] * 1e9, k[..., :8] / 1e9
    else:  # no query attends to key 5
        q[..., 0], k[5, :, 0] = 1.0, -1e10 if imbalance == "one key" else -500.0
        v[5] = 1e12 if imbalance == "one value" else 1.0
    check_context(q, k, v)
    assert recomputed_counts == [20]


@pytest.mark.parametrize("pattern", SCORES)
def test_split_attention_on_extreme_score_patterns(pattern):
    check_context(*with_scores(SCORES[pattern], torch.float32))


def test_split_attention_ignores_padding_beyond_each_tables_count(recomputed_counts):
    q, k, v = inputs(20, 200, 3, dtype=torch.float32)
    counts = torch.tensor([200, 70, 1], device=DEVICE)
    for table, count in enumerate(counts):
        k[table, count:] = v[table, count:] = torch.nan
    with tfm.backend("triton"):
        actual = context_attention(q, k, v, counts)
    for table, count in enumerate(counts):
        assert_parity(actual[table], *compute_references(q[table], k[table, :count], v[table, :count]))
    assert recomputed_counts == [0]

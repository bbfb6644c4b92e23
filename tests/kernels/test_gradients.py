"""The backward passes of blocks and of attention, against autograd in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tfm
from tests.helpers import KERNELS, assert_parity, on_kernels, triton_only
from tests.kernels.test_split_blocks import create_block
from tfm.engine import Backend, Route, create_backend, profitability, selector, self_test
from tfm.engine.torch_attention import pytorch_attention
from tfm.runtime import training
from tfm_kernels.cpu import sizes
from tfm_kernels.kernel import Kernel
from tfm_kernels.layers import DenseKV, Linear, Mlp, QueryScaling
from tfm_kernels.specs import find_tensors, map_spec

pytestmark = pytest.mark.usefixtures("kernels")
numba_only = pytest.mark.parametrize("kernels", ["numba"], indirect=True)


@pytest.fixture(autouse=True)
def enable_gradients(seed_and_disable_gradients, monkeypatch):
    monkeypatch.setattr(profitability, "MIN_UNFUSED_RECOMPUTED_ELEMENTS", 0)
    with torch.enable_grad():
        yield


def compute_gradients(function, inputs, dtype):
    """Return the output and all gradients. Weights are at least fp32, as under autocast."""
    weight_dtype = torch.promote_types(dtype, torch.float32)
    spec = map_spec(lambda x: x.to(KERNELS.device, weight_dtype, copy=True) if torch.is_tensor(x) else x, inputs[0])
    tokens = [x.to(KERNELS.device, dtype, copy=True) for x in inputs[1:]]
    leaves = [x.requires_grad_() for x in (*tokens, *find_tensors(spec))]
    out = function(spec, *tokens)
    out_grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [x.to(dtype) for x in (out, *torch.autograd.grad(out, leaves, out_grad))]


def assert_gradient_parity(actual, pytorch, exact):
    """A key's bias has no gradient in exact arithmetic, so each gradient is compared beside the first input's."""
    for results in zip(actual, pytorch, exact, strict=True):
        anchor = exact[1].abs().max().reshape(1)
        assert_parity(*(torch.cat([x.detach().flatten(), anchor.to(x.dtype)]) for x in results))


def compute_block_results(block, x, source, dtype, key_counts=None):
    """Return the results of `compute_gradients` on the kernels, on PyTorch, and in float64."""
    dtype = KERNELS.get_dtype(dtype)
    tokens = [tensor.to(dtype) for tensor in (x, source) if torch.is_tensor(tensor)]
    counts = key_counts if key_counts is None else key_counts.to(KERNELS.device)

    backend = create_backend(Route(KERNELS.name, strict=True), KERNELS.device, dtype)

    def run(block, x, source=source):
        return training.run_block(backend, block, x, source, counts)

    def run_pytorch(block, x, source=source):
        return training._run_with_autograd(
            Backend(x.device, x.dtype, 2**30), block, training._Inputs(x, source, counts), pytorch_attention
        )

    is_fused = KERNELS.name == "numba" or dtype.itemsize == 2
    names = ["attention_backward", *["finish_backward", "projection_backward"] * is_fused]
    is_whole = backend.check_block_backward(block, x, training._Inputs(x, source, counts).keys) is None
    with on_kernels(*["block_backward"] if is_whole else names):
        actual = compute_gradients(run, [block, *tokens], dtype)
    return actual, *(compute_gradients(run_pytorch, [block, *tokens], x) for x in (dtype, torch.float64))


def check_block(*arguments):
    assert_gradient_parity(*(results := compute_block_results(*arguments)))
    return results[0]


BLOCKS = {
    "pre-norm": dict(rope="split_half"),
    "post-norm": dict(norms="after", head_dim=12, width=48),
    "no mlp": dict(norms="after", activation=None, bias=False),
    "sandwich": dict(norms="before on_branch", activation="swiglu", rope="interleaved", qk_norm=True),
    "relu": dict(activation="relu", key_heads=1),
    "tanh": dict(activation="gelu_tanh", norms=""),
}


def create_small_block(name):
    return create_block(**dict(width=32, head_dim=16, hidden=48) | BLOCKS[name])


def check_samples(block, samples, *arguments):
    """RoPE and the slopes have eight and two gradients, whose largest error is stable only over several samples."""
    results = [compute_block_results(block, x, *arguments) for x in samples[: None if block.rope else 1]]
    assert_gradient_parity(*(list(map(torch.stack, zip(*runs, strict=True))) for runs in zip(*results, strict=True)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BLOCKS)
def test_block_gradients(name, dtype):
    block = create_small_block(name)
    check_samples(block, torch.randn(8, 2, 37, block.width), 21, dtype)


@pytest.fixture
def whole_block_backward(kernels, monkeypatch):
    """Use that kernel for any sequence count, and give it several jobs."""
    monkeypatch.setattr(sizes, "MIN_SEQUENCES_PER_THREAD", 0)
    monkeypatch.setattr("tfm_kernels.cpu.block_backward.FLOPS_PER_CALL", 10**7)


@numba_only
@pytest.mark.parametrize("name", BLOCKS)
@settings(max_examples=10)
@given(
    sequences=st.sampled_from([1, 5, 23]),
    queries=st.sampled_from([3, 7, 16, 37, 150]),
    keys=st.sampled_from([2, 7, 21, 128]),
    source=st.sampled_from(["self", "prefix", "other"]),
    has_counts=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_whole_block_gradients(whole_block_backward, name, sequences, queries, keys, source, has_counts, dtype):
    torch.manual_seed(0)
    block = create_small_block(name)
    keys = {"self": min(queries, 128), "prefix": min(queries, keys), "other": keys}[source]
    counts = torch.linspace(keys, 1, sequences).int().expand(2, -1) if has_counts else None
    samples = torch.randn(8, 2, queries, sequences, block.width).transpose(2, 3)
    tokens = torch.randn(2, sequences, keys, block.width) if source == "other" else keys
    assert sizes.is_fused_block_backward(block.width, 2 * sequences, keys) and not sizes.check_gradient_support(
        block, samples[0]
    )
    check_samples(block, samples, tokens, dtype, counts)


@numba_only
def test_nan_in_one_sequence_does_not_reach_the_input_gradients_of_others(whole_block_backward):
    backend = create_backend(Route("numba", strict=True), torch.device("cpu"), torch.float32)
    block, clean = create_small_block("sandwich"), torch.randn(9, 5, 32)
    inputs = [x.requires_grad_() for x in (clean, clean.index_fill(0, torch.tensor([4]), torch.nan))]
    expected, actual = (torch.autograd.grad(training.run_block(backend, block, x, x).sum(), x)[0] for x in inputs)
    others = torch.arange(9) != 4
    assert actual[4].isnan().all() and torch.equal(actual[others], expected[others])


@numba_only
@pytest.mark.parametrize("is_prefix", [False, True])
def test_whole_block_backward_matches_its_pytorch_form(whole_block_backward, is_prefix):
    backend = create_backend(Route("numba", strict=True), torch.device("cpu"), torch.float32)
    backend.memory_limit = 300_000  # several tiles
    x = torch.empty(6, 20, 32)
    tensors = dict(x=x, source=x[:, :9], out_grad=x, key_counts=torch.ones(6).long(), out=x)
    arguments = dict(block=create_small_block("relu"), **tensors, is_prefix=is_prefix, with_weights=True)
    kernel = selector._load_kernel(backend.kernels["block_backward"][0])
    assert self_test.validate_kernel(backend, "block_backward", kernel, arguments, [backend.block_backward])


@triton_only
@pytest.mark.parametrize(("width", "head_dim", "norms"), [(128, 16, "before"), (192, 64, "after")])
def test_gradients_over_several_chunks_tiles_and_splits(width, head_dim, norms):
    block = create_block(width, head_dim, norms, rope="split_half", hidden=136)
    check_block(block, torch.randn(30, 2, 5, width).permute(1, 2, 0, 3), 20, torch.float16)


@pytest.mark.parametrize("name", ["pre-norm", "sandwich"])
def test_frozen_weights_give_the_same_input_gradient(name):
    dtype = KERNELS.get_dtype(torch.float16)
    backend = create_backend(Route(KERNELS.name, strict=True), KERNELS.device, dtype)
    x = KERNELS.to_device(torch.randn(2, 9, 32), dtype).requires_grad_()
    frozen = map_spec(lambda x: x.to(KERNELS.device) if torch.is_tensor(x) else x, create_small_block(name))
    trained = map_spec(lambda x: x.clone().requires_grad_() if torch.is_tensor(x) else x, frozen)
    with on_kernels("finish_backward", "projection_backward"):
        grads = [
            torch.autograd.grad(training.run_block(backend, block, x, 5).sum(), x)[0] for block in (frozen, trained)
        ]
    assert torch.equal(*grads) and grads[0].std() > 0.1


@numba_only
def test_score_gradients_of_few_keys_sum_to_zero_despite_a_rounded_log_sum_exp():
    backend = create_backend(Route("numba", strict=True), torch.device("cpu"), torch.float32)
    q, grad, kv = torch.randn(5, 2, 16), torch.randn(5, 2, 16), DenseKV(*torch.randn(2, 20, 2, 16))
    output, lse = backend.attend_partial(q, kv, 0.25, None)
    key_grad = backend.attend_backward(q, kv, output * 1.01, lse + 0.01, grad, 0.25, None).key
    assert key_grad.sum(0).abs().max() < 1e-5 < key_grad.abs().max()


@settings(max_examples=8)
@given(
    sequences=st.sampled_from([1, 3, 17]),
    queries=st.sampled_from([1, 5, 16, 70]),
    keys=st.sampled_from([1, 3, 16, 100]),
    has_counts=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_cross_block_gradients_with_qassmax_at_any_size(sequences, queries, keys, has_counts, dtype):
    torch.manual_seed(0)
    scale = Mlp(Linear(torch.randn(8, 1) / 4, torch.randn(8)), Linear(torch.randn(32, 8) / 3, torch.randn(32)))
    gate = Mlp(Linear(torch.randn(8, 16) / 4, torch.randn(8)), Linear(torch.randn(16, 8) / 3))
    block = create_small_block("pre-norm")._replace(scaling=QueryScaling(scale, gate))
    counts = torch.linspace(keys, 1, sequences).long() if has_counts else None
    x = torch.randn(queries, sequences, 32).transpose(0, 1)
    check_block(block, x, torch.randn(sequences, keys, 32), dtype, counts)


@pytest.mark.parametrize("sequences_per_thread", [0, 100], ids=["whole", "in parts"])
def test_gradients_are_deterministic_over_several_tiles(monkeypatch, sequences_per_thread):
    if KERNELS.name == "triton" and not sequences_per_thread:
        pytest.skip("only the CPU has a kernel for the whole block")
    monkeypatch.setattr(sizes, "MIN_SEQUENCES_PER_THREAD", sequences_per_thread)
    block, x = create_small_block("pre-norm"), torch.randn(5, 30, 32)
    with tfm.memory_limit(300_000):
        first, second = (check_block(block, x, 30, torch.float32) for _ in range(2))
    assert all(map(torch.equal, first, second))


@triton_only
@pytest.mark.parametrize("step", ["post_attention_backward", "project_backward"])
def test_fp32_residual_with_16_bit_products(step):
    backend = create_backend(Route("triton", strict=True), KERNELS.device, torch.float16)
    block, x = create_small_block("pre-norm"), torch.empty(2, 40, 32, device=KERNELS.device)
    heads = x.half().unflatten(-1, (2, 16))
    tensors = (
        dict(heads_grad=heads, value_grad=heads) if "project" in step else dict(attention_output=heads, out_grad=x)
    )
    arguments = dict(block=block, x=x, **tensors, with_weights=True)
    with tfm.ops.trace() as steps:
        assert self_test.validate_kernel(backend, step, Kernel(), arguments, [getattr(backend, step)])
    assert steps["triton.finish_backward"] or steps["triton.projection_backward"]

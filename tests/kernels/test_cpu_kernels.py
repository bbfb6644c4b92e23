"""CPU-specific guarantees: arbitrary blocks, other instruction sets, in-bounds accesses and thread safety."""

import copy
import ctypes
import mmap
import os
import shutil

import pytest
import sdm.nn
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tfm
from tests.formulas import compute_references
from tests.helpers import ROOT, assert_parity, create_small_tabicl, create_table, on_kernels, run_python
from tfm import engine
from tfm.benchmark.weights import build_seeded
from tfm.engine.torch_backend import FewerKeyHeads
from tfm_kernels import UnsupportedInputError
from tfm_kernels.layers import Block, DenseKV, Head, Linear, Mlp, Norm, Norms, QueryScaling, Rope
from tfm_kernels.specs import cast, map_spec

pytestmark = pytest.mark.parametrize("kernels", ["numba"], indirect=True)

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


def create_backend(name, dtype):
    return engine.create_backend(engine.Route(name, strict=True), CPU, dtype)


def copy_between_guard_pages(x, at_end):
    """Return a copy of `x` that ends (`at_end`) or starts at a guard page, so an out-of-bounds access segfaults."""
    pages = -(-x.nbytes // mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.data_ptr() + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - x.nbytes if at_end else mmap.PAGESIZE
    return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)


def map_tensors(function, spec):
    return map_spec(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, spec)


@st.composite
def blocks(draw):
    torch.manual_seed(0)
    width = draw(st.sampled_from([7, 24, 96, 130, 288]))
    heads, key_heads = draw(st.sampled_from([(1, 1), (3, 3), (4, 2), (6, 1)]))
    head_dim = draw(st.sampled_from([5, 8, 16, 24, 64]))
    has_bias, centered = draw(st.booleans()), draw(st.booleans())

    def create_linear(outputs, inputs):
        return Linear(1.5 * torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) / 4 if has_bias else None)

    def create_mlp(outputs, inputs, hidden, gated=False):
        return Mlp(
            create_linear(hidden, inputs),
            create_linear(outputs, hidden),
            create_linear(hidden, inputs) if gated else None,
        )

    def create_norm(channels=width):
        bias = torch.randn(channels) / 4 if has_bias and centered else None
        return Norm(1 + torch.randn(channels) / 4, bias, 1e-5, centered)

    def draw_optional(build):
        return build() if draw(st.booleans()) else None

    def create_scaling():
        # The MLP's input is log(keys), about 6. Unscaled, the scores are so large that one near tie sets the maximum
        # error, and PyTorch then fails parity against the kernels as often as the reverse.
        slopes, network = torch.rand(heads) / 2, create_mlp(heads * head_dim, 1, 20)
        network.up.weight.div_(4)
        scale = draw(st.sampled_from([slopes, network]))
        return QueryScaling(scale, draw_optional(lambda: create_mlp(head_dim, head_dim, 20)))

    attention_norms = Norms(draw_optional(create_norm), draw_optional(create_norm), draw_optional(create_norm))
    layout = draw(st.sampled_from(["split_half", "interleaved"]))
    return Block(
        heads=heads,
        query=create_linear(heads * head_dim, width),
        key=create_linear(key_heads * head_dim, width),
        value=create_linear(key_heads * head_dim, width),
        output=create_linear(width, heads * head_dim),
        mlp=draw_optional(lambda: create_mlp(width, width, draw(st.sampled_from([33, 320])), draw(st.booleans()))),
        attention_norms=attention_norms,
        source_norm=attention_norms.before if draw(st.booleans()) else draw_optional(create_norm),
        mlp_norms=Norms(draw_optional(create_norm), draw_optional(create_norm), draw_optional(create_norm)),
        rope=draw_optional(lambda: Rope(torch.rand(head_dim // 2), layout)) if head_dim % 2 == 0 else None,
        query_norm=draw_optional(lambda: create_norm(head_dim)),
        key_norm=draw_optional(lambda: create_norm(head_dim)),
        scaling=draw_optional(create_scaling),
    )


def run_step(step, backend, block, x, source, transform=lambda x: x):
    block = map_tensors(transform, cast(block, backend.dtype))
    x, source, out = (transform(tensor.to(backend.dtype, copy=True)) for tensor in (x, source, x))
    if step == "self":
        out = out[:, : source.shape[1]]
        backend.self_block(block, source, out)
    elif step == "inducing":
        block = block._replace(rope=None)
        q = backend.project_scaled_queries(block, x[0], source.shape[1])
        backend.post_attention(block, x, backend.attend_inducing(block, q, source).output, out)
    else:
        kv = backend.project_keys(block, source).map(transform)
        counts = torch.linspace(kv.length, 1, len(x)).int() if step == "counts" else None
        fewer_heads = FewerKeyHeads(x.shape[1] // 2, 1) if step == "fewer heads" else None
        backend.cross_block(block, x, kv, out, key_counts=counts, fewer_heads=fewer_heads)
    return out


@settings(max_examples=150)
@given(
    block=blocks(),
    step=st.sampled_from(["self", "inducing", "cross", "counts", "fewer heads"]),
    sequences=st.sampled_from([1, 3, 9]),
    queries=st.sampled_from([1, 2, 4, 17, 70, 200]),
    keys=st.sampled_from([1, 13, 64, 257, 1100]),
    dtype=DTYPES,
    at_end=st.booleans(),
)
def test_arbitrary_block_stays_in_bounds(kernels, block, step, sequences, queries, keys, dtype, at_end):
    block = map_tensors(lambda weight: weight.to(dtype).float(), block)
    x, source = (torch.randn(sequences, count, block.width).to(dtype) for count in (queries, keys))
    baseline = run_step(step, create_backend("torch", dtype), block, x, source)
    exact = run_step(step, create_backend("torch", torch.float64), map_tensors(torch.Tensor.double, block), x, source)
    with on_kernels():
        actual = run_step(
            step, create_backend("numba", dtype), block, x, source, lambda x: copy_between_guard_pages(x, at_end)
        )
    assert_parity(actual, baseline, exact)


@settings(max_examples=40)
@given(
    tokens=st.sampled_from([1, 70, 256, 301, 1100]),
    inputs=st.sampled_from([1, 17, 96, 1024, 1100]),
    outputs=st.sampled_from([7, 16, 80, 272]),
    has_bias=st.booleans(),
    layout=st.sampled_from(["dense", "strided rows", "transposed x", "transposed weight"]),
    dtype=DTYPES,
    at_end=st.booleans(),
)
def test_linear_stays_in_bounds(kernels, tokens, inputs, outputs, has_bias, layout, dtype, at_end):
    def create_normal(*shape):
        return copy_between_guard_pages(torch.randn(shape).to(dtype), at_end)

    x = create_normal(inputs, tokens).T if layout == "transposed x" else create_normal(tokens, inputs)
    x = create_normal(tokens, inputs + 3)[:, 3:] if layout == "strided rows" else x
    weight = create_normal(inputs, outputs).T if layout == "transposed weight" else create_normal(outputs, inputs)
    layer = Linear(weight, create_normal(outputs) if has_bias else None)
    exact = nn.functional.linear(x.double(), *map_tensors(torch.Tensor.double, layer))
    for _ in ("planned", "replayed"):
        assert_parity(create_backend("numba", dtype).linear(x, layer), nn.functional.linear(x, *layer), exact)


@given(
    width=st.sampled_from([7, 96, 288]),
    hidden=st.sampled_from([33, 1100, 2100]),
    tokens=st.sampled_from([1, 5, 70, 600]),
    dtype=DTYPES,
    at_end=st.booleans(),
)
def test_head_stays_in_bounds(kernels, width, hidden, tokens, dtype, at_end):
    up, down = (Linear(*nn.Linear(*sizes).parameters()) for sizes in ((width, hidden), (hidden, 11)))
    head = map_tensors(lambda weight: weight.to(dtype), Head(Norm(*torch.randn(2, width), 1e-5), Mlp(up, down)))
    x = torch.randn(2, tokens, width).to(dtype)

    def run_head(name, dtype, transform):
        out = transform(torch.empty(2, tokens, 11, dtype=dtype))
        create_backend(name, dtype).head(map_tensors(transform, head), transform(x), out)
        return out

    with on_kernels("head"):
        actual = run_head("numba", dtype, lambda x: copy_between_guard_pages(x, at_end))
    assert_parity(actual, run_head("torch", dtype, torch.clone), run_head("torch", torch.float64, torch.Tensor.double))


def test_plan_for_tied_weights_is_not_reused_for_distinct_weights(kernels):
    first, second = (Linear(torch.randn(16, 16) / 4) for _ in range(2))
    x, attention_output = torch.randn(2, 30, 16), torch.randn(2, 30, 1, 16)
    for down in (first, second):
        block, results = Block(1, first, first, first, first, Mlp(first, down)), torch.empty(2, *x.shape)
        for name, out in zip(("numba", "torch"), results, strict=True):
            create_backend(name, x.dtype).post_attention(block, x, attention_output, out)
        torch.testing.assert_close(*results)


def test_tabfm_block_matches_sdm(kernels):
    def build_block():
        mlp = nn.Sequential(nn.RMSNorm(64), sdm.nn.SwiGLU(64, 300), nn.RMSNorm(64))
        norms = {name: nn.RMSNorm(64) for name in ("query_norm", "key_value_norm", "post_attn_norm")}
        return sdm.nn.TransformerBlock(64, 2, mlp, **norms)

    module, x = build_seeded(build_block), torch.randn(9, 21, 64)
    with on_kernels("block"):
        actual = tfm.accelerate(copy.deepcopy(module))(x)
    assert_parity(actual, module(x), module.double()(x.double()))


@given(queries=st.sampled_from([1, 3, 40]), key_heads=st.sampled_from([1, 4]), offset=st.sampled_from([0, -200, 200]))
def test_lse_matches_reference(kernels, queries, key_heads, offset):
    q, (k, v) = 2 * torch.randn(3, queries, 4, 16), torch.randn(2, 3, 300, key_heads, 16)
    q, k = ((32 * x).round() / 32 for x in (q, k))  # the scores are then exact, in any order of summation
    q[..., 0], k[..., 0] = 4.0, offset  # adds the offset to every score
    with on_kernels("attention"):
        attention_output, lse = create_backend("numba", q.dtype).attend_partial(q, DenseKV(k, v), 0.25)
    assert_parity(attention_output, *compute_references(q, k, v))
    scores = torch.einsum("bqhd,bkhd->bqhk", q.double(), k.double().repeat_interleave(4 // key_heads, 2)) / 4
    torch.testing.assert_close(lse, scores.logsumexp(-1).float())


def test_gelu_has_float32_accuracy_and_propagates_nan(kernels):
    x = torch.cat([torch.linspace(-12, 12, 4093), torch.tensor([torch.nan, 1e30, -1e30])])[:, None]
    one, out = Linear(torch.ones(1, 1)), torch.empty_like(x)
    block = Block(1, one, one, one, one, Mlp(one, one))
    create_backend("numba", x.dtype).post_attention(block, x, torch.zeros(len(x), 1, 1), out)
    exact = x.double() + nn.functional.gelu(x.double())
    torch.testing.assert_close(out.double(), exact, atol=2e-7, rtol=1.2e-7, equal_nan=True)


def test_bfloat16_output_rounds_to_nearest_even(kernels):
    x = torch.arange(2**16, dtype=torch.int32)[:, None] * 2**16 + torch.tensor([0x7FFF, 0x8000, 0x8001] * 6).int()
    x = x.view(torch.float32)[:, :, None].mT  # every bf16, plus half an ulp and its two fp32 neighbors
    zero, out = Linear(torch.zeros(18, 18)), torch.empty(x.shape, dtype=torch.bfloat16)
    create_backend("numba", x.dtype).post_attention(
        Block(1, zero, zero, zero, zero), x, torch.zeros(len(x), 1, 1, 18), out
    )
    torch.testing.assert_close(out, x.bfloat16(), atol=0, rtol=0, equal_nan=True)


def test_launcher_rejects_mismatched_shapes(kernels):
    layer = Linear(torch.ones(16, 16))
    block, x = Block(1, layer, layer, layer, layer), torch.ones(9, 12, 16)
    for invalid_block in (
        block._replace(output=Linear(torch.ones(16, 8))),
        block._replace(source_norm=Norm(x[0, 0, :3], None, 1)),
    ):
        with pytest.raises(UnsupportedInputError, match="expected"):
            create_backend("numba", x.dtype).self_block(invalid_block, x, x)
    with pytest.raises(UnsupportedInputError, match="expected"):
        create_backend("numba", x.dtype).self_block(block, x[..., :8], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_is_bitwise_independent_of_thread_count(kernels, dtype):
    model, (x, y) = (
        create_small_tabicl(width=128, heads=8).to(dtype),
        create_table(rows=1100, context_rows=1000, columns=5),
    )
    thread_count, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            with on_kernels("summary", "block", "attention"):
                results.append(model(x.to(dtype), y))
    finally:
        torch.set_num_threads(thread_count)
    assert all(torch.equal(result, results[0]) for result in results)


SCRIPT_PREFIX = """
import torch, tfm
torch.set_num_threads(2)
q = torch.randn(600, 4, 16, generator=torch.Generator().manual_seed(0))
def attend(q=q):
    with tfm.backend("numba"):
        return tfm.ops.context_attention(q, q, q)
expected = attend()
"""


def test_kernels_run_in_forked_and_joblib_workers(kernels):
    script = """
import multiprocessing, joblib
with multiprocessing.get_context("fork").Pool(2) as pool:
    results = pool.map_async(attend, [q, q]).get(timeout=60)
for backend in ("threading", "loky"):
    results += joblib.Parallel(2, backend=backend)(joblib.delayed(attend)(q) for _ in range(2))
print(sum(torch.equal(result, expected) for result in [*results, attend()]))
"""
    assert run_python("-c", SCRIPT_PREFIX + script).stdout.strip() == "7"


def test_ctrl_c_interrupts_long_call(kernels):
    script = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits SIG_IGN
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    attend(q[:1, :1].expand(5_000_000, 1, 16))
except KeyboardInterrupt:
    print("stopped", torch.equal(attend(), expected))
"""
    assert run_python("-c", SCRIPT_PREFIX + script).stdout.strip() == "stopped True"


def test_compiling_is_logged_cached_and_invalidated_by_source_change(kernels, tmp_path):
    shutil.copytree(
        ROOT / "kernels/tfm_kernels", tmp_path / "tfm_kernels", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file at each cache directory's path simulates a read-only install: root ignores directory permissions.
    (tmp_path / "tfm_kernels/cpu/__pycache__").touch()

    def is_compiled(home):
        script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import tfm_kernels.cpu.gemm"
        return "compiling" in run_python("-c", script, XDG_CACHE_HOME=str(home), NUMBA_CACHE_DIR="").stderr

    assert is_compiled(os.devnull)
    assert [is_compiled(tmp_path / "home") for _ in range(2)] == [True, False]
    with (tmp_path / "tfm_kernels/cpu/lanes/values.py").open("a") as source_file:
        source_file.write("# changed\n")
    assert is_compiled(tmp_path / "home")


OTHER_PROCESSORS = {
    "AVX2": dict(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma"),
    "16 generic lanes": dict(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", TFM_CPU_LANES="16"),
}


@pytest.mark.compilation
@pytest.mark.parametrize("processor", OTHER_PROCESSORS)
def test_the_kernel_tests_pass_on_other_processors(kernels, processor):
    if processor == "AVX2" and not torch.cpu._is_avx512_supported():
        pytest.skip("without AVX-512 the other tests already run as AVX2, if they can")
    slow_tests = "other_processors or compiling or ctrl_c or forked or million"
    run_python(
        "-m", "pytest", "-q", "tests/kernels", "-k", f"numba and not ({slow_tests})", **OTHER_PROCESSORS[processor]
    )

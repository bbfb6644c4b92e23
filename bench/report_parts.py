"""The parts of the GPU report. Each yields labeled jobs in priority order; a job returns rows."""

import functools
from collections.abc import Callable, Iterable, Iterator
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tfm
from bench import launches, training
from tfm.benchmark import cases, checking, libraries, networks, tuner
from tfm.benchmark.cases import AttentionCase, Case
from tfm.benchmark.isolation import Job
from tfm.benchmark.measure import Call, benchmark_interleaved, measure_kernel_seconds
from tfm.benchmark.networks import TFM, Size
from tfm.benchmark.records import Row
from tfm.benchmark.weights import build_seeded
from tfm.engine.errors import is_out_of_memory
from tfm.engine.plans import FELL_BACK
from tfm.engine.routes import DEVICE_KERNELS
from tfm_kernels.gpu import config_tables

HALF_DTYPES = (torch.float16, torch.bfloat16)
SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Scale(NamedTuple):
    """The problem sizes of a report. `TOY` lets a CPU run every code path."""

    parity: list[Case]
    large: list[Case]
    kernels: list[Case]
    tables: list[Size]
    largest_table: Size
    cached_rows: int
    model: dict[str, int]
    roofline_size: int
    dtype: torch.dtype
    library_models: tuple[str, ...]
    library_tables: list[Size]  # the first is also the cached context
    training_steps: list[tuple[str, training.Batch]]


_LONG = [AttentionCase("context", 1, queries, keys, head_dim=64) for queries, keys in ((60_000, 50_000), (1000, 10**6))]
FULL = Scale(
    cases.QUICK,
    cases.LARGE,
    [*cases.MODEL_SIZES, *cases.OTHER_MODEL_SIZES, *_LONG],
    [
        Size(10_000, 2000, 100),
        Size(20_000, 5000, 500),
        Size(50_000, 10_000, 100),
        Size(2400, 600, 20),
        Size(240, 60, 10),
    ],
    Size(800_000, 200_000, 500),
    100_000,
    {},
    8192,
    torch.float16,
    ("tabicl", "sdm", "kumo", "tabpfn-v2_5", "tabpfn-v3_5"),
    [Size(800, 200, 20), Size(16_000, 4000, 50)],
    [(name, batch) for batch in training.BATCHES for name in training.MODELS],
)
_TOY_CASES: list[Case] = [AttentionCase("context", 1, 20, 40, heads=1), cases.BlockCase("row", 2, 9, 9)]
_TOY_MODEL = {"width": 32, "heads": 2, "inducing_points": 4, "icl_blocks": 1}
TOY = Scale(
    _TOY_CASES,
    _TOY_CASES[:1],
    _TOY_CASES,
    [Size(12, 4, 2)],
    Size(20, 4, 3),
    12,
    _TOY_MODEL,
    64,
    torch.float32,
    ("sdm",),
    [Size(12, 4, 2)],
    [("NanoTabPFN", training.Batch(1, 10, 2))],
)


def _compile_case(case: launches.AnyCase, dtype: torch.dtype, target: Any, table: config_tables.ConfigTable) -> int:
    from tfm_kernels.gpu.offline import compile_launch

    try:
        return len([compile_launch(launch, target) for launch in launches.record_case(case, dtype, target, table)])
    except Exception:  # the part that runs this launch reports the failure
        return 0


def _create_compile_job(
    work: list[tuple[Any, torch.dtype, config_tables.ConfigTable]], device: torch.device
) -> Iterator[Job]:
    """Yield a job that warms Triton's cache on all cores, so that the other parts do not wait for compilation."""
    from tfm_kernels.gpu.launch import get_target

    def run() -> Iterator[Row]:
        jobs = [(case, dtype, get_target(device), table) for case, dtype, table in work]
        compiled = list(launches.map_in_parallel(_compile_case, jobs))
        yield {"cases": len(compiled), "launches": sum(compiled), "failed_cases": compiled.count(0)}

    yield "compile", run


def network_cases(scale: Scale) -> list[Any]:
    """Return cases that cover the kernel launches of the report's networks under autocast."""
    if scale is not FULL:
        return []
    sizes = [*scale.tables, Size(scale.cached_rows, 16, 100)]
    nano = [launches.ModelCase(size, limit, autocast=True) for size in sizes for limit in (2**28, 2**35)]
    # A library case allocates real tensors, so it uses the smallest tables that select the same kernels.
    return [
        *(launches.LibraryCase("sdm", size) for size in (Size(2100, 500, 100), Size(140, 20, 500), Size(240, 60, 10))),
        *nano,
    ]


def compile_shipped(scale: Scale, device: torch.device) -> Iterator[Job]:
    work: list[Any] = [(case, dtype) for case in network_cases(scale) for dtype in HALF_DTYPES]
    work += checking.get_combinations(scale.parity) + checking.get_combinations(
        [*scale.large, *scale.kernels], HALF_DTYPES
    )
    return _create_compile_job([(case, dtype, {}) for case, dtype in work], device)


def _get_tuning_cases(scale: Scale) -> list[tuple[Case, torch.dtype]]:
    return tuner.get_tuning_pairs() if scale is FULL else [(scale.kernels[0], torch.float16)]


def compile_candidates(scale: Scale, device: torch.device) -> Iterator[Job]:
    from tfm_kernels.gpu.launch import get_target

    trials = tuner.create_trials(_get_tuning_cases(scale), get_target(device).architecture)
    tables = [
        (x.case, x.dtype, {str(x.key): x.candidate})
        for x in trials
        if isinstance(x.candidate, config_tables.KernelConfig)
    ]
    return _create_compile_job(list(tables), device)


def create_parity_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    work: list[tuple[Any, int | None]] = [(job, None) for job in checking.get_combinations(scale.parity)]
    work += [
        (job, tuner.CHECKED_SEQUENCE_COUNT)
        for job in checking.get_combinations([*scale.large, *scale.kernels], HALF_DTYPES)
    ]
    for (case, dtype), last in dict(work).items():
        yield (
            f"{case}, {checking.get_dtype_name(dtype)}",
            functools.partial(checking.check_cases, [(case, dtype)], device, last),
        )


def _measure_roofline(size: int, device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Return the roofline: FLOP/s of a large GEMM, and bytes per second of a large copy."""
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    source = matrix.repeat(8, 1)
    copy = torch.empty_like(source)
    gemm, memcpy = benchmark_interleaved(
        {"gemm": lambda: matrix @ matrix, "copy": lambda: copy.copy_(source)}, device, 5
    ).values()
    assert gemm is not None and memcpy is not None
    return 2 * size**3 / gemm.seconds, 2 * source.nbytes / memcpy.seconds


def _prefer_backend(call: Call, backend: SDPBackend) -> Call:
    def run() -> Any:
        # Prioritized, not exclusive, so that a whole network still runs where this backend cannot.
        with sdpa_kernel([backend, *(x for x in SDPA_BACKENDS.values() if x != backend)], set_priority=True):
            return call()

    return run


def _time_pytorch(problem: cases.Problem, backend: SDPBackend, device: torch.device) -> float | str:
    try:
        with sdpa_kernel(backend):
            return measure_kernel_seconds(problem.pytorch, device)
    except torch.AcceleratorError:
        raise
    except RuntimeError as error:
        return "out of memory" if is_out_of_memory(error) else "cannot run"


def _create_timing_jobs(kernel_cases: list[Case], scale: Scale, device: torch.device) -> Iterator[Job]:
    get_roofline = functools.cache(functools.partial(_measure_roofline, scale.roofline_size, device))

    def measure_limits(dtype: torch.dtype) -> Iterator[Row]:
        flops, bandwidth = get_roofline(dtype)
        yield {"TFLOP/s": flops / 1e12, "GB/s": bandwidth / 1e9}

    def measure_kernel(case: Case, dtype: torch.dtype) -> Iterator[Row]:
        problem, (flops, bandwidth) = case.build(device, dtype), get_roofline(dtype)
        with tfm.backend("triton"):
            seconds = measure_kernel_seconds(problem.run_tfm, device)
        moved_bytes = case.elements_moved * dtype.itemsize
        row: Row = {"TFLOP/s": case.flops / seconds / 1e12, "GB/s": moved_bytes / seconds / 1e9, "tfm_seconds": seconds}
        row["ceiling_share"] = max(case.flops / flops, moved_bytes / bandwidth) / seconds
        yield row | {f"{name}_seconds": _time_pytorch(problem, x, device) for name, x in SDPA_BACKENDS.items()}

    for dtype in HALF_DTYPES:
        yield f"ceilings, {checking.get_dtype_name(dtype)}", functools.partial(measure_limits, dtype)
    for case in kernel_cases:
        has_split_fp32 = (case, torch.float32) in tuner.get_tuning_pairs()
        for dtype in [*HALF_DTYPES, *[torch.float32] * has_split_fp32]:
            yield f"{case}, {checking.get_dtype_name(dtype)}", functools.partial(measure_kernel, case, dtype)


def create_attention_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    return _create_timing_jobs(scale.kernels[:1], scale, device)


def create_kernel_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    return _create_timing_jobs(scale.kernels[1:], scale, device)


def create_tuning_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    return tuner.create_jobs(_get_tuning_cases(scale), device)


def flag_fallbacks(measure: Callable[..., Iterable[Row]], device: torch.device, *arguments: Any) -> Iterator[Row]:
    """Yield the rows of `measure`. tfm's rows fail if a step fell back or no kernel ran: they would time PyTorch."""
    with tfm.ops.trace() as steps:
        rows = list(measure(device, *arguments))
    ran = any(name.startswith(DEVICE_KERNELS[device.type]) for name in steps)
    for row in rows:
        if row["run"].startswith(TFM) and (steps[FELL_BACK] or not ran):
            row["failure"] = f"{steps[FELL_BACK]} steps fell back" if ran else "no kernel ran"
        yield row


def _run_encoder(name: str, network: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if name != "tabicl":
        return network.row_embedding(x, y, num_classes=10)
    config = libraries.create_tabicl_config(x.device)
    cells = network.col_embedder(x[None], y[None].float(), mgr_config=config.COL_CONFIG)
    return network.row_interactor(cells, mgr_config=config.ROW_CONFIG)[0]


def _measure_peers(
    device: torch.device, build: Callable[[], dict[str, Any]], size: Size, dtype: torch.dtype
) -> Iterator[Row]:
    """Time the column and row stages, then the whole network; the difference is the ICL stage."""
    peers, (x, y) = build(), networks.create_random_table(size, device, classes=10)
    stages = {
        name: networks.wrap_autocast(functools.partial(_run_encoder, name, network, x, y), device, dtype)
        for name, network in peers.items()
    }
    whole = networks.create_peer_calls(peers, size, device, dtype)
    for stage, calls in (("column + row", stages), ("whole", whole)):
        calls = {
            f"{name}, {attention}": _prefer_backend(call, SDPA_BACKENDS[attention])
            for name, call in calls.items()
            for attention in ("cuDNN", "flash")
            if name != TFM
        } | {TFM: calls[TFM]}
        for row in networks.compare_calls(calls, size, device, 2, stage=stage, dtype=checking.get_dtype_name(dtype)):
            per_cell = row["seconds"] * 1e9 / x.numel() if isinstance(row["seconds"], float) else None
            yield row | {"ns_per_cell": per_cell}


def _create_nano(scale: Scale, device: torch.device) -> Any:
    return build_seeded(lambda: tfm.models.NanoTabICL(**scale.model)).to(device)


def _measure_cached(device: torch.device, scale: Scale) -> Iterator[Row]:
    model, rows, dtype = _create_nano(scale, device), scale.cached_rows, scale.dtype
    x, y = networks.create_random_table(Size(rows, 16, 100 if device.type == "cuda" else 2), device)
    model, x = model.to(dtype), x.to(dtype)
    context = model.encode_context(x[:rows], y)
    for queries in (1, 16):
        calls: dict[str, Call] = {TFM: functools.partial(model.predict, context, x[rows : rows + queries])}
        yield from networks.compare_calls(calls, Size(rows, queries, x.shape[1]), device, 5, stage="cached predict")


def _measure_nano(device: torch.device, scale: Scale, size: Size) -> list[Row]:
    calls = networks.create_nano_calls(_create_nano(scale, device), size, device, scale.dtype)
    return networks.compare_calls(calls, size, device, 2, stage="NanoTabICL")


def _get_fastest_dtype(scale: Scale) -> torch.dtype:
    return torch.bfloat16 if scale is FULL else scale.dtype


def _measure_largest(device: torch.device, scale: Scale) -> list[Row]:
    """Measure time and memory in one call, which takes about a minute. A small streamed table warms up first."""
    model, size, dtype = _create_nano(scale, device), scale.largest_table, _get_fastest_dtype(scale)
    with tfm.memory_limit(2**28):
        networks.create_nano_calls(model, Size.from_rows(size.rows // 100 + 5, size.columns), device, dtype)[TFM]()
    calls = {TFM: networks.create_nano_calls(model, size, device, dtype)[TFM]}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    (row,) = networks.compare_calls(
        calls, size, device, 0, device.type != "cuda", stage="NanoTabICL", dtype=checking.get_dtype_name(dtype)
    )
    return [row | ({"peak_bytes": torch.cuda.max_memory_allocated(device)} if device.type == "cuda" else {})]


def _create_peer_jobs(
    sizes: list[Size], device: torch.device, dtype: torch.dtype, build: Callable[[], Any]
) -> Iterator[Job]:
    peers = functools.cache(build)
    for size in sizes:
        yield f"peers {size}", functools.partial(flag_fallbacks, _measure_peers, device, peers, size, dtype)


def create_network_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    yield from _create_peer_jobs(scale.tables, device, scale.dtype, lambda: networks.create_peer_networks(device))
    yield "cached predict", functools.partial(flag_fallbacks, _measure_cached, device, scale)
    yield "largest table", functools.partial(flag_fallbacks, _measure_largest, device, scale)


def _measure_library(library: str, size: Size, device: torch.device, cached: bool) -> Iterator[Row]:
    pair, repeats = networks.EstimatorPair.create(library, size, device, cached), 5 if size.rows < 2000 else 1
    run = methodcaller("predict_proba", pair.fit().queries) if cached else pair.fit_and_predict
    row: Row = {"library": library, "call": "cached predict" if cached else "fit + predict", "table": str(size)}
    with tfm.ops.trace() as steps:
        row |= pair.measure(run, 2 * repeats - 1 if cached else repeats, with_error=True)
    best = libraries.create_estimator(library, device, cached=cached, is_tuned=True)
    dtype = torch.float16 if library in libraries.SDM_MODELS and device.type == "cuda" else torch.float32
    if cached:
        networks.wrap_autocast(functools.partial(best.fit, pair.context, pair.labels), device, dtype)()
    call = networks.wrap_autocast(functools.partial(run, best), device, dtype)
    timing = benchmark_interleaved({"best": call}, device, repeats)["best"]
    row["its_best_seconds"] = "out of memory" if timing is None else timing.seconds
    yield row | ({"failure": f"{steps[FELL_BACK]} steps fell back"} if steps[FELL_BACK] else {})


def create_library_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    """Yield jobs at each library's default settings and precision."""
    one_row = scale.library_tables[0]._replace(query_rows=1)
    for library in scale.library_models:
        for size in (*scale.library_tables, one_row):
            yield f"{library} {size}", functools.partial(_measure_library, library, size, device, size is one_row)


def create_tuned_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    yield from _create_peer_jobs(
        scale.tables[:3], device, _get_fastest_dtype(scale), lambda: networks.create_peer_networks(device)
    )
    for size in scale.tables:
        yield f"reference {size}", functools.partial(flag_fallbacks, _measure_nano, device, scale, size)


def create_compiled_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    """Yield jobs with each transformer block compiled for dynamic shapes. Whole networks compile too slowly."""
    options: dict[str, Any] = {"dynamic": True} | ({} if scale is FULL else {"backend": "eager"})

    def compile_blocks(network: Any) -> Any:
        torch._dynamo.config.recompile_limit = 64  # one forward method serves every block type
        for module in network.modules():
            if any(cls.__name__ == "TransformerBlock" for cls in type(module).__mro__):
                # sdm's forward only splits the batch to fit memory, and calls _forward.
                name = "_forward" if hasattr(module, "_forward") else "forward"
                setattr(module, name, torch.compile(getattr(module, name), **options))
        return network

    def create_peers() -> dict[str, Any]:
        stock = compile_blocks(libraries.create_sdm_network().to(device))
        return {"sdm, compiled": stock, TFM: tfm.accelerate(libraries.create_sdm_network().to(device))}

    @functools.cache
    def get_nano(compiled: bool) -> Any:
        model = _create_nano(scale, device)
        return compile_blocks(model) if compiled else model

    def measure_nano(device: torch.device, size: Size) -> list[Row]:
        calls = {
            "reference, compiled": networks.create_nano_calls(get_nano(True), size, device, scale.dtype)["reference"],
            TFM: networks.create_nano_calls(get_nano(False), size, device, scale.dtype)[TFM],
        }
        return networks.compare_calls(calls, size, device, 2, stage="NanoTabICL")

    yield from _create_peer_jobs(scale.tables, device, scale.dtype, create_peers)
    for size in scale.tables:
        yield f"reference {size}", functools.partial(flag_fallbacks, measure_nano, device, size)


def create_training_jobs(scale: Scale, device: torch.device) -> Iterator[Job]:
    def measure(name: str, batch: training.Batch) -> list[Row]:
        compiles = device.type == "cuda" and batch == training.BATCHES[1]
        return [training.measure_step(name, batch, device, torch.bfloat16, compiles)]

    for name, batch in scale.training_steps:
        yield f"{name} {batch}", functools.partial(measure, name, batch)


class Part(NamedTuple):
    create_jobs: Callable[[Scale, torch.device], Iterator[Job]]
    timeout: int  # seconds, plus the time that earlier parts left unused


FIRST_PARTS = {
    "compile-shipped": Part(compile_shipped, 90),
    "parity": Part(create_parity_jobs, 110),
    "attention": Part(create_attention_jobs, 30),
    "networks": Part(create_network_jobs, 250),
}
PARTS = FIRST_PARTS | {
    "hosts": Part(create_library_jobs, 180),
    "kernels": Part(create_kernel_jobs, 90),
    "compile-candidates": Part(compile_candidates, 60),
    "tuning": Part(create_tuning_jobs, 180),
    "tuned": Part(create_tuned_jobs, 120),
    "compiled": Part(create_compiled_jobs, 230),
    "training": Part(create_training_jobs, 300),
}

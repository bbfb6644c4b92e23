"""Measures the CPU figures of the docs: `python -m bench.cpu_records [RECORD]...`. All of them take about an hour.

Each processor model has its own records.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
import typer

import tfm
from bench import cached, partial_blocks, serving, training, whole_jobs
from bench.pages import IMAGES, RESULTS
from tfm import engine
from tfm.benchmark import checking, networks, rates, records
from tfm.benchmark.cases import AttentionCase
from tfm.benchmark.measure import Call, measure_peak_memory
from tfm.benchmark.networks import TFM, Size
from tfm.benchmark.records import Row
from tfm.cli.common import print_output
from tfm.pretrain import PRESETS, evaluation, plots, train
from tfm.runtime import shapes
from tfm.runtime.encoder import estimate_summaries_bytes

CPU, FP32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16


def _get_repeats(size: Size) -> int:
    """Return more repeats for short calls, which are noisier. With 0, the first call is the timed one."""
    return min(15, 150_000 // (size.rows * (size.columns + 20)))


def measure_utilization() -> Iterator[Row]:
    for dtype in (FP32, BF16) if torch.cpu._is_avx512_bf16_supported() else (FP32,):
        for name in networks.NANO_MODELS:
            model = networks.create_nano_model(name, CPU)
            for size in (Size.from_rows(2000, 10), Size.from_rows(2000, 100), Size.from_rows(6000, 25)):
                calls = {TFM: networks.create_nano_calls(model, size, CPU, dtype)[TFM]}
                rates.measure_peak_flops.cache_clear()  # remeasure for each timing, since the machine's speed drifts
                rows = networks.compare_calls(calls, size, CPU, repeats=2, memory=False)
                (row,) = networks.add_utilization(rows, networks.get_network_spec(model), size, CPU, dtype)
                labels = {
                    "model": name,
                    "dtype": checking.get_dtype_name(dtype),
                    "table": str(size),
                    "seconds": row["seconds"],
                }
                yield labels | {"best_GFLOP/s": rates.measure_peak_flops(CPU, dtype) / 1e9, "share": row["share"]}


def measure_operations() -> Iterator[Row]:
    for case in (
        AttentionCase("induced", 1, 128, 30),
        AttentionCase("induced", 20, 128, 3000),
        AttentionCase("induced", 2, 128, 50_000),
        AttentionCase("rope", 30, 5, 5),
        AttentionCase("rope", 5000, 14, 14),
        AttentionCase("rope", 2000, 4, 60),
        AttentionCase("rope", 4, 2004, 2004),
        AttentionCase("context", 1, 30, 24, head_dim=64),
        AttentionCase("context", 1, 31, 24, head_dim=64, qassmax=False),
        AttentionCase("context", 1, 1, 20_000, head_dim=64),
        AttentionCase("context", 100, 50, 40, head_dim=64, per_table=True),
        AttentionCase("context", 1, 3000, 2400, head_dim=64),
    ):
        row: Row = {"call": str(case)}
        for name, dtype in (("fp32", FP32), ("bf16", BF16)):
            problem = case.build(CPU, dtype)
            ratio = networks.measure_speed_up(problem.pytorch, problem.run_tfm, CPU, 7)
            row |= {f"{name}_seconds": ratio["tfm_seconds"], f"{name}_speed_up": ratio["speed_up"]}
        yield row


def _measure_nano_model(name: str) -> Iterator[Row]:
    model: Any = networks.create_nano_model(name, CPU)

    def measure_call(x: torch.Tensor, y: torch.Tensor, call: Call, repeats: int, label: str) -> Row:
        reference = networks.wrap_autocast(lambda: model(x, y), CPU, FP32, "reference")
        row = networks.measure_speed_up(reference, networks.wrap_autocast(call, CPU, FP32), CPU, repeats)
        return {"model": name, "call": label} | row

    for size in (
        Size.from_rows(30, 4),
        Size.from_rows(700, 1),
        Size.from_rows(30, 500),
        Size(300, 1, 12),
        Size.from_rows(1500, 25),
    ):
        x, y = networks.create_random_table(size, CPU)
        yield measure_call(x, y, lambda: model(x, y), max(1, _get_repeats(size)), str(size))  # noqa: B023
    x, y = torch.randn(100, 30, 4), torch.randint(2, (100, 24))
    yield measure_call(x, y, lambda: model(x, y), 3, "100 tables of 24+6 × 4")
    x, y = networks.create_random_table(Size(300, 1, 12), CPU)
    context = model.encode_context(x[:300], y)
    yield measure_call(x, y, lambda: model.predict(context, x[300:]), 9, "predict, 1 row on 300 × 12")


def measure_nano_models() -> Iterator[Row]:
    for name in networks.NANO_MODELS:
        yield from _measure_nano_model(name)


def measure_memory() -> Iterator[Row]:
    model: Any = networks.create_nano_model("nano-tabicl", CPU)
    backend, encoder = engine.create_backend(engine.Route("torch"), CPU, FP32), model.describe().encoder
    with torch.inference_mode(), tfm.memory_limit(64 * 2**20):
        for size in (Size.from_rows(1000, 100), Size.from_rows(1000, 1000)):
            x, y = networks.create_random_table(size, CPU)
            shape = shapes.Shape(1, size.rows, size.context_rows, size.columns)
            yield {
                "table": str(size),
                "all_cells_bytes": x.nbytes * model.config["width"],
                "summaries_bytes": estimate_summaries_bytes(backend, encoder, shape),
                "peak_bytes": measure_peak_memory(functools.partial(model, x, y), CPU),
                "estimate_bytes": model.estimate_memory(*size),
            }


def measure_presets() -> Iterator[Row]:
    train(dataclasses.replace(PRESETS["lines"], steps=2))  # it compiles and self-tests
    for name, backend in (("lines", "reference"), ("lines", "auto"), ("wavy", "auto"), ("wavy-large", "auto")):
        with tfm.backend(backend):
            checkpoint = train(PRESETS[name])
        for prior in ("lines", "wavy"):
            seconds = checkpoint.training["history"][-1].seconds
            row: Row = {"preset": name, "backend": backend, "training_seconds": seconds, "tables": prior}
            yield row | evaluation.score_synthetic(checkpoint.model, prior)
        if name == "wavy":
            plots.save_plots(checkpoint, IMAGES)


PORTABLE_RECORDS = ("presets", "int8", "int8-attention")  # records that barely depend on timing
METHOD = "seeded weights, calls made in turn"
RECORDS: dict[str, tuple[Callable[[], Iterator[Row]], str]] = {
    "shares": (measure_utilization, "seeded weights, medians"),
    "hosts": (whole_jobs.measure_libraries, f"fit and predict_proba at each library's default settings, {METHOD}"),
    "cached": (
        cached.measure_predictions,
        f"predict_proba on a cached context of 800 × 20 at default settings, {METHOD}",
    ),
    "outside": (whole_jobs.measure_outside_network, f"tabicl's fit and predict_proba with no network, {METHOD}"),
    "repeated": (
        whole_jobs.measure_repeated_predictions,
        "fit on 10 columns, then 20 predictions of 9 rows, calls made in turn",
    ),
    "explainers": (whole_jobs.measure_explainers, "tabicl's fit on 500 × 6, then the explainer, timed once"),
    "estimates": (whole_jobs.measure_time_estimates, "fit and predict_proba at default settings, timed once"),
    "int8": (cached.measure_int8, "class probabilities from an int8 context against an fp32 one"),
    "operations": (measure_operations, METHOD),
    "models": (measure_nano_models, f"fp32, {METHOD}"),
    "partial-blocks": (partial_blocks.measure_partial_blocks, f"a forward pass in fp32, {METHOD}"),
    "training": (training.measure_steps, f"forward and backward in fp32, {METHOD}"),
    "latency": (
        serving.measure_latency,
        "tabicl with one member and a context of 500 × 10, 200 requests of 1 to 32 rows",
    ),
    "service-memory": (serving.measure_memory, "the same with one block in each stage, under four threads"),
    "memory": (measure_memory, "NanoTabICL in fp32 under a limit of 64 MiB"),
    "presets": (measure_presets, "accuracy on 200 unseen tables"),
}


def save_record(name: str, method: str, rows: list[Row]) -> None:
    print_output(records.format_table(rows))
    file_name = name if name in PORTABLE_RECORDS else f"cpu-{records.get_machine_name(CPU)}-{name}"
    records.save(RESULTS / f"{file_name}.json", CPU, method, rows)


def main(names: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(RECORDS)}.")] = None) -> None:
    for name in names or RECORDS:
        measure, method = RECORDS[name]
        save_record(name, method, list(measure()))


if __name__ == "__main__":
    typer.run(main)

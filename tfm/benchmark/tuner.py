"""Times each kernel's candidate configs, and saves the fastest that pass parity."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

import tfm
from tfm.benchmark import cases
from tfm.benchmark.cases import Case
from tfm.benchmark.checking import get_combinations
from tfm.benchmark.isolation import Job
from tfm.benchmark.measure import measure_kernel_seconds
from tfm.benchmark.records import Row
from tfm.engine import autotuner, settings
from tfm.engine.timing import time_call
from tfm.engine.triton_backend import TritonBackend
from tfm_kernels.gpu import config_tables
from tfm_kernels.kernel import PYTORCH, PYTORCH_ATTENTION
from tfm_kernels.recorder import override_state

MARGIN = 1.02  # a candidate must beat the default config by more than the noise
CHECKED_SEQUENCE_COUNT = 8  # sequences compared with float64


def get_tuning_pairs(dtypes: Iterable[torch.dtype] | None = None) -> list[tuple[Case, torch.dtype]]:
    """Return what `tfm tune` times. In fp32, its default has only the kernels with split operands."""
    all_cases = [*cases.MODEL_SIZES, *cases.OTHER_MODEL_SIZES]
    if dtypes is not None:
        return get_combinations(all_cases, dtypes)
    split_cases = [cases.MODEL_SIZES[0], cases.MODEL_SIZES[-1], *cases.OTHER_MODEL_SIZES[:-1]]
    return get_combinations(all_cases, [torch.float16, torch.bfloat16]) + get_combinations(split_cases, [torch.float32])


def find_config_keys(case: Case, dtype: torch.dtype) -> list[config_tables.ConfigKey]:
    """Return the config keys of the case's kernel and of its linear layers, by running it on meta tensors."""
    from tfm_kernels.gpu.launch import Target, record_launches

    lookups: list[str] = []

    class Spy(dict[str, Any]):
        def get(self, key: str, default: Any = None) -> None:
            lookups.append(key)

    with tfm.backend("triton"), settings.override("config_table", Spy()), record_launches(Target(90, 132)):
        case.build(torch.device("meta"), dtype).run_tfm()
    keys = map(config_tables.ConfigKey.parse, dict.fromkeys(lookups))
    return [key for key in keys if key.kernel in (case.get_kernel_name("triton"), *config_tables.TOKEN_KERNELS)]


class Trial(NamedTuple):
    case: Case
    dtype: torch.dtype
    key: config_tables.ConfigKey
    candidate: config_tables.KernelConfig | str


def _get_candidates(key: config_tables.ConfigKey, architecture: int) -> list[config_tables.KernelConfig | str]:
    backends = (
        PYTORCH_ATTENTION if key[:2] == ("attention", "long") and key.head_dim >= 64 and key.dtype.itemsize == 2 else ()
    )
    is_linear_or_split = key.kernel in config_tables.TOKEN_KERNELS or key[:3] == ("attention", "long", torch.float32)
    return [*config_tables.get_candidates(key, architecture), *backends, *[PYTORCH] * is_linear_or_split]


def create_trials(work: Iterable[tuple[Case, torch.dtype]], architecture: int) -> Iterator[Trial]:
    """Yield every candidate of each config key, on the first case that uses the key."""
    seen = set()
    for case, dtype in work:
        for key in [key for key in find_config_keys(case, dtype) if key not in seen]:
            seen.add(key)
            yield from (Trial(case, dtype, key, candidate) for candidate in _get_candidates(key, architecture))


def _measure_planning_seconds(trial: Trial, device: torch.device, call_seconds: float) -> float:
    """Return PyTorch's planning time for a new shape, amortized per call."""
    if trial.candidate not in PYTORCH_ATTENTION:
        return 0.0
    problem = dataclasses.replace(trial.case, queries=trial.case.queries - 1).build(device, trial.dtype)
    return max(0.0, time_call(problem.run_tfm, device)[0] - call_seconds) / autotuner.CALLS_PER_SHAPE[device.type]


def _run_trial(trial: Trial, device: torch.device) -> Iterator[Row]:
    row = {"key": str(trial.key), "candidate": describe(trial.candidate)}
    backend = "auto" if isinstance(trial.candidate, str) else "triton"
    try:
        with tfm.backend(backend), settings.override("config_table", {str(trial.key): trial.candidate}):
            problem = trial.case.build(device, trial.dtype)
            with override_state(checks_machine_code=True):
                passed = problem.parity(CHECKED_SEQUENCE_COUNT).passed
            if passed:
                seconds = measure_kernel_seconds(problem.run_tfm, device)
                yield row | {"seconds": seconds + _measure_planning_seconds(trial, device, seconds)}
            else:
                yield row | {"rejected": "failed parity"}
    except Exception as error:  # usually a config too large for this GPU
        yield row | {"rejected": f"{type(error).__name__}: {error}"[:120]}


def describe(candidate: config_tables.KernelConfig | str) -> str:
    if isinstance(candidate, str):
        return candidate if candidate == PYTORCH else f"PyTorch {candidate}"
    options = (
        ["dot sums"] * candidate.sum_by_dot + ["TMA"] * candidate.use_tma + ["split"] * (candidate.softmax == "split")
    )
    options += ["warp-specialized"] * candidate.warp_specialized + ["prefetch"] * candidate.prefetches_scores
    options += [f"{candidate.polynomial_count}/8 polynomial"] * (candidate.polynomial_count > 0)
    options += [f"{candidate.max_registers} registers"] * (candidate.max_registers is not None)
    shape = f"{candidate.block_m}x{candidate.block_n}, {candidate.num_warps} warps, {candidate.num_stages} stages"
    return ", ".join([shape, *options])


def _get_architecture(device: torch.device) -> int:
    return TritonBackend.get_selector(device).cache.architecture


def create_jobs(work: list[tuple[Case, torch.dtype]], device: torch.device) -> Iterator[Job]:
    """Yield one job per candidate, so that a fault affects no other candidate."""
    for trial in create_trials(work, _get_architecture(device)):
        yield f"{trial.key}: {describe(trial.candidate)}", functools.partial(_run_trial, trial, device)


def save_best_configs(rows: list[Row], device: torch.device) -> config_tables.ConfigTable:
    """Save and return the fastest candidate of each key in `rows`."""
    architecture, best_configs = _get_architecture(device), {}
    for name in dict.fromkeys(row["key"] for row in rows if "seconds" in row):
        candidates = {describe(x): x for x in _get_candidates(config_tables.ConfigKey.parse(name), architecture)}
        seconds = {row["candidate"]: row["seconds"] for row in rows if row.get("key") == name and "seconds" in row}
        best_configs[name] = candidates[autotuner.choose_fastest(seconds, next(iter(candidates)), MARGIN)]
    if best_configs:
        selector = TritonBackend.get_selector(device)
        selector.cache.save_configs(best_configs)
        selector.plans.clear()
    return best_configs

"""Time and peak memory of a call, on any device."""

import itertools
import os
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tfm.engine.errors import is_out_of_memory
from tfm.engine.timing import time_call

Call = Callable[[], Any]

SHORT_SECONDS = 0.005


class Timing(NamedTuple):
    seconds: float  # the median
    first_seconds: float  # the first call, which also compiles
    result: Any
    peak_bytes: int | None = None  # of the first call


# Takes a call's name, its first call's seconds and its later samples. Returns whether to take another sample.
RepeatPolicy = Callable[[str, float, list[float]], bool]


def _time_first_call(call: Call, device: torch.device, measures_memory: bool) -> Timing:
    timed: list[Any] = [] if measures_memory else [*time_call(call, device)]
    peak_bytes = None if timed else measure_peak_memory(lambda: timed.extend(time_call(call, device)), device)
    seconds, result = timed
    return Timing(seconds, seconds, result, peak_bytes)


def benchmark_interleaved(
    calls: Mapping[str, Call],
    device: torch.device,
    repeats: int = 3,
    should_repeat: RepeatPolicy = lambda *_: True,
    measures_memory: bool = False,
) -> dict[str, Timing | None]:
    """Time `calls` round-robin, so that drift in machine speed affects all equally. None means out of memory."""
    timings: dict[str, Timing | None] = {}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, name in itertools.product(range(repeats + 1), calls):
        try:
            if name not in timings:
                timings[name] = _time_first_call(calls[name], device, measures_memory)
            elif (timing := timings[name]) is not None and should_repeat(name, timing.first_seconds, samples[name]):
                # Repeat a short call, so that synchronization does not dominate its time.
                call_count = min(200, int(0.02 / min([timing.first_seconds, *samples[name]])) + 1)
                samples[name].append(time_call(calls[name], device, call_count)[0])
                timings[name] = timing._replace(seconds=statistics.median(samples[name]))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            timings[name] = None
    return timings


def measure_kernel_seconds(call: Call, device: torch.device) -> float:
    """Return the median device time. A short call is replayed from a CUDA graph, to exclude launch overhead."""
    timing = benchmark_interleaved({"call": call}, device)["call"]
    if timing is None:
        raise torch.OutOfMemoryError("the call ran out of memory")
    if device.type != "cuda" or timing.seconds > SHORT_SECONDS:
        return timing.seconds
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(call, rep=5, return_mode="median") / 1000


def create_profiler(**options: bool) -> torch.autograd.profiler.profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler logs every start and stop
    return torch.autograd.profiler.profile(**options)  # type: ignore[arg-type]


def measure_peak_memory(call: Call, device: torch.device) -> int:
    """Return the peak bytes of tensors that `call` allocates, excluding those that existed before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with create_profiler(profile_memory=True, use_kineto=False, use_cpu=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate((change for _, change in changes), initial=0))

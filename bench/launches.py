"""The launches that real calls make, recorded on meta tensors, and their compilation in parallel."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn

import tfm
from tfm import engine
from tfm.benchmark import libraries
from tfm.benchmark.cases import Case
from tfm.benchmark.networks import Size, create_random_table
from tfm.engine import modes, settings
from tfm.engine.triton_backend import TritonBackend
from tfm.runtime import inference
from tfm.runtime.state import convert_state
from tfm_kernels.gpu.config_tables import ConfigTable
from tfm_kernels.gpu.launch import Launch, Target, record_launches

CPU, META = torch.device("cpu"), torch.device("meta")


@contextmanager
def simulate_cuda_autocast(dtype: torch.dtype) -> Iterator[None]:
    """Give CPU tensors the dtypes of CUDA's autocast. Libraries read values, so meta tensors do not work."""
    with (
        torch.no_grad(),
        torch.autocast("cpu", dtype, enabled=dtype != torch.float32),
        mock.patch.object(modes, "norms_upcast", lambda *norm: dtype != torch.float32),
        mock.patch.object(TritonBackend, "check_device_support", lambda *arguments: None),
    ):
        yield


@dataclass(frozen=True)
class ModelCase:
    """NanoTabICL. The default `memory_limit` forces streaming, which launches the kernels with a fused embedding."""

    size: Size
    memory_limit: int = 2**28
    autocast: bool = False  # or else the model itself is 16-bit

    def __str__(self) -> str:
        return f"NanoTabICL {self.size}"

    def run(self, dtype: torch.dtype) -> None:
        weight_dtype = torch.float32 if self.autocast else dtype
        with META:
            model = tfm.models.NanoTabICL().to(weight_dtype)
            x, y = (
                torch.empty(self.size.rows, self.size.columns, dtype=weight_dtype),
                torch.empty(self.size.context_rows),
            )
        # Meta tensors have no autocast, and tfm queries it only through this function.
        with (
            torch.no_grad(),
            tfm.memory_limit(self.memory_limit),
            mock.patch.object(modes, "get_compute_dtype", lambda x: dtype),
        ):
            model(x, y)


@dataclass(frozen=True)
class CachedCase:
    """NanoTabICL's `predict` under autocast, where a few rows use the fp32 weights without a cast."""

    size: Size
    int8: bool = False

    def __str__(self) -> str:
        return f"NanoTabICL {self.size}, cached{' in int8' * self.int8}"

    def run(self, dtype: torch.dtype) -> None:
        with META:
            model = tfm.models.NanoTabICL(icl_blocks=1)
            x, y = torch.empty(1, self.size.rows, self.size.columns), torch.empty(1, self.size.context_rows)
        context, queries = x.split(self.size[:2], dim=1)
        backend = engine.create_backend(engine.Route("triton", strict=True), META, dtype)
        with record_launches(Target(90, 132)):  # discard these: `ModelCase` covers them
            state = inference.encode(backend, model.describe(), context, y)
        inference.predict(backend, model.describe(), queries, convert_state(state, torch.int8) if self.int8 else state)


@dataclass(frozen=True)
class LibraryCase:
    """A library's network, reduced to one layer of each type, under autocast."""

    library: str
    size: Size

    def __str__(self) -> str:
        return f"{self.library} {self.size}"

    def call(self, network: nn.Module) -> None:
        libraries.call_network(
            self.library.removesuffix("-small"), network, *create_random_table(self.size, CPU, classes=10)
        )

    def run(self, dtype: torch.dtype) -> None:
        network = tfm.accelerate(libraries.create_network(self.library, is_shallow=True))
        with simulate_cuda_autocast(dtype):
            self.call(network)


AnyCase = Case | ModelCase | CachedCase | LibraryCase


def record_case(
    case: AnyCase, dtype: torch.dtype, target: Target, config_table: ConfigTable | None = None
) -> list[Launch]:
    with (
        tfm.backend("triton"),
        settings.override("config_table", config_table or {}),
        record_launches(target) as launches,
    ):
        if isinstance(case, ModelCase | CachedCase | LibraryCase):
            case.run(dtype)
        else:
            case.build(META, dtype).run_tfm()
    assert launches, f"{case} launched no kernel"
    return launches


def map_in_parallel[Result](function: Callable[..., Result], jobs: list[tuple[Any, ...]]) -> Iterator[Result]:
    """Compiling is single-threaded, and results reach other processes through Triton's disk cache."""
    workers = min(len(jobs), len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(function, *zip(*jobs, strict=True))

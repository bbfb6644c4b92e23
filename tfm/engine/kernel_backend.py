"""Base class of the Triton and Numba backends: a step with kernels looks up its plan and runs it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from tfm.engine import settings
from tfm.engine.autotune_cache import AutotuneCache
from tfm.engine.plans import StepCall
from tfm.engine.selector import KernelSelector
from tfm.engine.torch_backend import TorchBackend
from tfm_kernels import recorder
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu.config_tables import ConfigTable
from tfm_kernels.kernel import MAX_HEAD_DIM

selectors: dict[tuple[str, torch.device], KernelSelector] = {}  # by backend and device


def _create_step_method(step: str) -> Callable[..., Any]:
    parameters = list(inspect.signature(getattr(TorchBackend, step)).parameters.values())[1:]
    defaults = {parameter.name: parameter.default for parameter in parameters}

    @functools.wraps(getattr(TorchBackend, step))
    def method(backend: "KernelBackend", *positional: Any, **keywords: Any) -> Any:
        arguments = defaults.copy()
        arguments.update(zip(defaults, positional, strict=False), **keywords)
        return backend.run_step(step, arguments)

    return method


class KernelBackend(TorchBackend):
    dtypes: ClassVar[tuple[torch.dtype, ...]]  # that the kernels compute in
    # By step, its kernels in the order of preference: classes under `tfm_kernels`, imported at first use. If none
    # supports a call, the step runs as `TorchBackend` defines it, from smaller steps that may have kernels.
    kernels: ClassVar[Mapping[str, tuple[str, ...]]]
    specializes_on_alignment: ClassVar[bool]
    trains_by_default: ClassVar[bool]  # whether `auto` takes calls that need gradients

    def __init_subclass__(cls) -> None:
        for step in vars(cls).get("kernels", ()):
            setattr(cls, step, _create_step_method(step))

    def __init__(self, device: torch.device, dtype: torch.dtype, memory_limit: int, strict: bool) -> None:
        super().__init__(device, dtype, memory_limit)
        self.strict = strict
        self.selector = self.get_selector(device)
        self.attention_precision = settings.get_attention_precision()
        self._precisions = dtype, self.attention_precision, torch.backends.cuda.matmul.fp32_precision

    @classmethod
    def get_selector(cls, device: torch.device) -> KernelSelector:
        key = cls.name, device
        return selectors.get(key) or selectors.setdefault(key, KernelSelector(cls.open_autotune_cache(device)))

    @classmethod
    def open_autotune_cache(cls, device: torch.device) -> AutotuneCache:
        raise NotImplementedError

    def get_kernel_version(self) -> str:
        """Return a version string that covers the kernels' source and all else that affects the compiled code."""
        raise NotImplementedError

    @classmethod
    def check_device_support(
        cls, device: torch.device, dtype: torch.dtype, head_dim: int, requested: bool
    ) -> FallbackReason | None:
        """Return why no kernel can run, or None. `requested` means that the user selected this backend."""
        if dtype not in cls.dtypes:
            names = ", ".join(str(supported).removeprefix("torch.") for supported in cls.dtypes)
            return FallbackReason(Cause.DTYPE, (names, dtype))
        return check_condition(head_dim <= MAX_HEAD_DIM, Cause.HEAD_DIM, MAX_HEAD_DIM, head_dim)

    @property
    def tuned_configs(self) -> ConfigTable:
        override = settings.current.config_table
        return self.selector.cache.configs if override is None else override

    def run_step(self, step: str, arguments: dict[str, Any]) -> Any:
        call = StepCall((step, self._precisions, self.strict, self.memory_limit, torch.get_num_threads()), arguments)
        state = recorder.state
        is_cacheable = state.offline_launches is None and state.splits_keys and not state.checks_machine_code
        entry = (
            self.selector.plans.get_entry(call.key) if is_cacheable and settings.current.config_table is None else []
        )
        if entry:
            return entry[0].run(self, call)
        plan = self.selector.create_plan(self, step, call)
        is_provisional = plan.fallback is not None and plan.fallback.cause is Cause.CAPTURING
        if not (is_provisional or call.has_unkeyed_alias()):
            entry.append(plan)
        return plan.run(self, call)

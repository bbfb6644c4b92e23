"""Selects a kernel and a config for a step, or else the step's PyTorch implementation.

Under `auto` a kernel runs only if it has passed a self-test on this machine and PyTorch is not clearly faster. A failed
self-test or build emits one warning. A requested backend skips the self-test, and raises instead of falling back.

All of that happens while planning. A step may write in place, so an exception from a real launch reaches the caller.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tfm.engine import autotuner, modes, sample_inputs, self_test, settings
from tfm.engine.autotune_cache import AutotuneCache, compute_digest
from tfm.engine.errors import KernelUnavailableError, is_out_of_memory, probe_kernel
from tfm.engine.plans import FELL_BACK, ExecutionPlan, PlanCache, StepCall, launch_eagerly, record_plan
from tfm.engine.self_test import Implementation, SelfTestResult
from tfm.engine.timing import synchronize
from tfm.engine.torch_backend import TorchBackend
from tfm.storage import suppress_file_errors
from tfm_kernels import UnsupportedInputError, recorder
from tfm_kernels.fallback import Cause, FallbackReason
from tfm_kernels.kernel import KERNEL, PYTORCH, Config, Kernel
from tfm_kernels.specs import flatten_spec


@functools.cache
def _load_kernel(path: str) -> Kernel:
    """Importing a kernel's module imports its compiler, and on the CPU compiles it."""
    module_name, _, class_name = path.rpartition(".")
    return getattr(importlib.import_module(f"tfm_kernels.{module_name}"), class_name)()


def _get_pytorch_function(step: str, config: Config = PYTORCH) -> Callable[..., Any]:
    if config == PYTORCH:
        return getattr(TorchBackend, step)
    return lambda backend, **arguments: backend.attend_with_pytorch(config, **arguments)


def _is_pytorch(config: Config) -> bool:
    return isinstance(config, str) and config != KERNEL


def _run_with_cast_weights(step: str, backend: Any, /, **arguments: Any) -> Any:
    casts = {name: backend.cast_weights(arguments[name]) for name in ("block", "embedding") if arguments.get(name)}
    return backend.run_step(step, arguments | casts)


@modes.without_gradients_or_autocast
def _call_isolated[Result](
    function: Callable[..., Result], *arguments: Any, checks_machine_code: bool = True
) -> Result:
    """Call `function` with the user's trace, progress meter and function modes disabled."""
    with (
        settings.override("trace", None),
        settings.override("progress", None),
        torch._C.DisableTorchFunction(),
        recorder.override_state(checks_machine_code=checks_machine_code),
    ):
        return function(*arguments)


class _Candidate(NamedTuple):
    """A kernel that supports a call."""

    backend: Any
    step: str
    kernel: Kernel
    arguments: dict[str, Any]
    specialization_key: str  # equal for calls that run the same code
    config_key: str

    @classmethod
    def create(cls, backend: Any, step: str, kernel: Kernel, arguments: dict[str, Any]) -> "_Candidate":
        config_key = kernel.get_config_key(backend, **arguments)
        # TF32 makes PyTorch's linear layers less exact, and so the self-test less strict.
        precision = backend.dtype, torch.backends.cuda.matmul.fp32_precision
        layouts = sample_inputs.describe_specialization(arguments, backend.specializes_on_alignment)
        specialization_key = compute_digest(
            (backend.get_kernel_version(), type(kernel), step, precision, config_key, layouts)
        )
        return cls(backend, step, kernel, arguments, specialization_key, str(config_key or specialization_key))

    @property
    def trace_name(self) -> str:
        return f"{self.backend.name}.{self.kernel.name}"

    def get_implementation(self, config: Config, splits_keys: bool = True) -> Implementation:
        if _is_pytorch(config):
            return functools.partial(_get_pytorch_function(self.step, config), self.backend)

        def launch(**arguments: Any) -> Any:
            settings.count_step(self.trace_name)
            table = {self.config_key: config}
            with settings.override("config_table", table), recorder.override_state(splits_keys=splits_keys):
                return launch_eagerly(self.kernel, self.backend, **arguments)

        return launch


class KernelSelector:
    """The plans, self-test results and configs of one backend on one device."""

    def __init__(self, cache: AutotuneCache) -> None:
        self.cache = cache
        self.plans = PlanCache()
        self.results: dict[object, tuple[str, SelfTestResult]] = {}  # by specialization key
        self._timed_keys: set[str] = set()

    def create_plan(self, backend: Any, step: str, call: StepCall) -> ExecutionPlan:
        """Plan the first of the step's kernels that supports the call."""
        reason = None
        for path in backend.kernels[step]:
            load = functools.partial(_load_kernel, path)
            kernel = load() if backend.strict else self._probe(path, f"tfm_kernels.{path}", load)
            if kernel is None:
                return self._plan_failure(step, path)
            if (reason := kernel.check_support(backend, **call.arguments)) is None:
                return self._plan_kernel(backend, step, kernel, call)
        return ExecutionPlan(_get_pytorch_function(step), fallback=reason)

    def _plan_kernel(self, backend: Any, step: str, kernel: Kernel, call: StepCall) -> ExecutionPlan:
        if kernel.needs_cast_weights(backend, **call.arguments):
            specs = call.arguments["block"], call.arguments.get("embedding")
            if any(flatten_spec(spec).linear_dtypes - {backend.dtype} for spec in specs):
                return ExecutionPlan(functools.partial(_run_with_cast_weights, step))
        if backend.strict:
            with recorder.override_state(checks_machine_code=True):  # otherwise part of the self-test
                return self._plan_launches(backend, kernel, call)
        candidate = _Candidate.create(backend, step, kernel, call.arguments)
        label = f"{candidate.trace_name} in {backend.dtype}"
        try:
            plan = self._probe(
                candidate.specialization_key, label, functools.partial(self._plan_if_validated, candidate, label, call)
            )
        except UnsupportedInputError as error:
            return ExecutionPlan(
                _get_pytorch_function(step), fallback=FallbackReason(Cause.UNSUPPORTED_ARGUMENT, (str(error),))
            )
        return plan or self._plan_failure(step, candidate.specialization_key)

    def _plan_launches(self, backend: Any, kernel: Kernel, call: StepCall) -> ExecutionPlan:
        trace_name = f"{backend.name}.{kernel.name}"
        if recorder.state.offline_launches is not None or backend.device.type == "meta":  # nothing is compiled
            return ExecutionPlan(functools.partial(launch_eagerly, kernel), trace_name)
        return record_plan(kernel, backend, trace_name, call)

    def _plan_if_validated(self, candidate: _Candidate, label: str, call: StepCall) -> ExecutionPlan | None:
        backend, pytorch_function = candidate.backend, _get_pytorch_function(candidate.step)
        is_capturing = modes.is_capturing(backend.device)
        configs = candidate.kernel.get_configs(backend, **call.arguments)
        if configs and not is_capturing and settings.current.config_table is None:
            self._autotune(candidate, configs)
        config = backend.tuned_configs.get(candidate.config_key, KERNEL)
        if _is_pytorch(config) and config in configs:
            self._record(candidate.specialization_key, label, SelfTestResult(True, f"{config} is faster here"))
            reason = FallbackReason(Cause.PYTORCH_IS_FAST, (label,))
            return ExecutionPlan(_get_pytorch_function(candidate.step, config), fallback=reason)
        result = self._get_self_test(candidate, KERNEL if _is_pytorch(config) else config, may_run=not is_capturing)
        if result is None:
            return ExecutionPlan(pytorch_function, FELL_BACK, FallbackReason(Cause.CAPTURING, ("the self-test",)))
        self._record(candidate.specialization_key, label, result)
        return self._plan_launches(backend, candidate.kernel, call) if result.passed else None

    def passes_test(self, label: str, test: Callable[[], bool]) -> bool:
        """Run `test` once in this process, for a kernel that is not a backend step."""
        if label not in self.results and (passed := self._probe(label, label, test)) is not None:
            self._record(label, label, SelfTestResult(passed, f"it {'matches' if passed else 'differs from'} PyTorch"))
        return self.results[label][1].passed

    def _plan_failure(self, step: str, key: object) -> ExecutionPlan:
        label, result = self.results[key]
        reason = FallbackReason(Cause.KERNEL_FAILED, (label, result.reason))
        return ExecutionPlan(_get_pytorch_function(step), FELL_BACK, reason)

    def _record(self, key: object, label: str, result: SelfTestResult) -> None:
        if not result.passed and all(earlier.passed for _, earlier in self.results.copy().values()):
            warnings.warn(f"tfm uses PyTorch in place of its kernel {label}: {result.reason}", stacklevel=2)
        self.results[key] = label, result

    def _probe[Result](self, key: object, label: str, function: Callable[[], Result]) -> Result | None:
        """Return None if `key` has failed, now or earlier."""
        if key in self.results and not self.results[key][1].passed:
            return None
        try:
            return probe_kernel(function)
        except KernelUnavailableError as error:  # not saved: a missing C compiler, for example, may be installed later
            self._record(key, label, SelfTestResult(False, str(error)))
            return None

    def _get_self_test(self, candidate: _Candidate, config: Config, may_run: bool = True) -> SelfTestResult | None:
        key = compute_digest((candidate.specialization_key, config))
        if key in self.cache.self_tests or not may_run:
            return self.cache.self_tests.get(key)
        with self.cache.lock():  # parallel workers test each specialization once
            if key not in self.cache.self_tests:
                self._run_self_test(candidate, config, key)
            return self.cache.self_tests[key]

    def _run_self_test(self, candidate: _Candidate, config: Config, key: str) -> None:
        backend, step, kernel, arguments, *_ = candidate
        splits = (True, False) if kernel.splits_keys and not _is_pytorch(config) else (True,)
        implementations = [candidate.get_implementation(config, splits_keys) for splits_keys in splits]
        synchronize(backend.device)  # raises earlier asynchronous errors here, so they do not fail the self-test
        try:
            result = _call_isolated(self_test.validate_kernel, backend, step, kernel, arguments, implementations)
        except torch.AcceleratorError as error:  # the CUDA context is lost; the saved result protects later processes
            if not is_out_of_memory(error):
                self.cache.save_self_test(key, SelfTestResult(False, f"device error in its self-test: {error}"))
            raise
        self.cache.save_self_test(key, result)

    def _autotune(self, candidate: _Candidate, configs: list[Config]) -> None:
        """Time the configs once in each process, until two processes in a row have chosen the same one."""
        key, cache = candidate.config_key, self.cache

        def is_tuned() -> bool:
            return key in self._timed_keys or (key in cache.configs and key not in cache.unconfirmed_keys)

        if is_tuned():
            return
        with cache.lock():  # parallel workers would disturb each other's timings
            if not is_tuned() and (best := self._find_best_config(candidate, configs)) is not None:
                with suppress_file_errors():
                    cache.save_configs({key: best}, is_confirmed=cache.configs.get(key) == best)
                self._timed_keys.add(key)
                self.plans.clear()

    def _find_best_config(self, candidate: _Candidate, configs: list[Config]) -> Config | None:
        """Return None if the default config, which is the first, fails its self-test."""
        if not self._get_self_test(candidate, configs[0]):
            return None
        device, implementations = candidate.backend.device, {}
        sample = sample_inputs.InputGenerator(device, 0, for_timing=True).create_arguments(
            candidate.arguments, candidate.kernel
        )

        def prepare(config: Config) -> None:
            if self._get_self_test(candidate, config):
                _call_isolated(functools.partial(candidate.get_implementation(config), **sample))
                implementations[config] = candidate.get_implementation(config)

        prepare(configs[0])
        for config in configs[1:]:
            with contextlib.suppress(KernelUnavailableError):  # skip a config that cannot run here
                probe_kernel(functools.partial(prepare, config))
        seconds = _call_isolated(autotuner.time_configs, implementations, sample, device, checks_machine_code=False)
        return autotuner.choose_fastest(seconds, configs[0], autotuner.FIRST_USE_MARGIN)

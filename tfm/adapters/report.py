"""The report of `tfm.explain`."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tfm import engine
from tfm.adapters import context_cache, patching, registry, routing, source_guard
from tfm.adapters.patch_types import EstimatorPatch, ModulePatch, ScopePatch
from tfm.engine import Route, diagnostics, graph_pool, kernel_backend, modes, routes, settings
from tfm.models import TabularModel
from tfm.runtime.extraction import UnsupportedModuleError, get_original_class, require_no_fallback
from tfm_kernels.fallback import Cause, FallbackReason
from tfm_kernels.gpu.config_tables import LONG_KEYS
from tfm_kernels.layers import Block
from tfm_kernels.specs import find_parts

STAGES, BLOCKS, SINGLE_CALLS, NOTHING = DEPTHS = "whole stages", "blocks", "single calls", "nothing"

ADVICE = {
    Cause.GRADIENTS: "for inference, call the model under torch.inference_mode()",
    Cause.DROPOUT: "for inference, call model.eval(); for training, set the dropout to 0",
    Cause.MASK: "slice the keys or use tfm.ops.context_attention, if the mask only hides the last keys",
    Cause.NOT_INSTALLED: "install the missing package",
    Cause.BACKWARD_HOOK: "register the hook on a whole block, or on a tensor",
    Cause.FORWARD_HOOK: "remove the hook while you predict",
    Cause.SOURCE_CHANGED: "a later tfm release may support this code",
    Cause.DTYPE: "use float32, or bfloat16",
    Cause.DEVICE_TYPE: "choose the device cpu to use tfm",
}


def _get_advice(reasons: Iterable[FallbackReason | None]) -> list[str]:
    causes = {reason.cause for reason in reasons if reason is not None}
    return [advice for cause, advice in ADVICE.items() if cause in causes]


def _count_self_tests(only_failed: bool = False) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for (_, device), selector in kernel_backend.selectors.items():
        for name, result in selector.results.values():
            if not (only_failed and result.passed):
                counts[f"{name} on {device}{'' if result.passed else ' is not used'}: {result.reason}"] += 1
    return counts


def _format_counts(counts: Any, indent: str = "") -> list[str]:
    return [f"{indent}{line}{f' (x{count})' if count > 1 else ''}" for line, count in counts.items()]


@dataclass(frozen=True)
class Explanation:
    accelerated: bool  # whether anything would run on tfm
    backend: str  # for the weights' device and dtype, under the current settings
    parts: dict[str, str]  # how each module runs, by its qualified name
    calls: dict[str, int]  # stage and block calls since patching, by outcome
    notes: list[str]
    depth: str = NOTHING  # the largest units that run on tfm: one of DEPTHS
    libraries: dict[str, str] = field(default_factory=dict)  # the installed version of each
    single_calls: dict[str, int] = field(default_factory=dict)  # attention and linear calls, by outcome
    verdicts: dict[str, int] = field(default_factory=_count_self_tests)  # the process's self-test results
    advice: list[str] = field(default_factory=list)  # what would let more of it run on tfm
    cuda_graphs: list[str] = field(default_factory=graph_pool.describe_pools)  # of all models in the process
    cached_contexts: dict[str, int] = field(default_factory=dict)  # their `count` and `bytes` now, and `hits` so far

    fused_share: float | None = None  # of the FLOPs of a call, if `explain` got its inputs
    unfused_shares: dict[str, float] = field(default_factory=dict)  # the rest of them, by reason
    failed_self_tests: dict[str, int] = field(default_factory=lambda: _count_self_tests(only_failed=True))

    def _summarize(self) -> list[str]:
        if self.fused_share is not None:
            answer = f"yes, as {self.depth}" if self.accelerated else "no"
            rest = [f"  {share:.1%} on PyTorch: {reason}" for reason, share in self.unfused_shares.items()]
            return [f"accelerated: {answer}", f"{self.fused_share:.1%} of this call's FLOPs ran fused", *rest]
        if not self.accelerated:
            return ["accelerated: no"]
        is_undetermined = self.depth == SINGLE_CALLS and not self.single_calls
        answer = "only if it makes large attention or linear calls" if is_undetermined else f"yes, as {self.depth}"
        return [f"accelerated: {answer}", "for the share of the FLOPs that runs fused, pass a call's inputs to explain"]

    def __str__(self) -> str:
        lines = self._summarize()
        lines += [f"library: {library} {version}" for library, version in self.libraries.items()]
        lines.append(f"backend: {self.backend}")
        grouped = Counter(
            f"{diagnostics.mask_layer_indices(name) or '(itself)'}: {summary}" for name, summary in self.parts.items()
        )
        lines += _format_counts(grouped, indent="  ")
        lines += [f"{count} calls {outcome}" for outcome, count in self.calls.items()]
        lines += [f"{count} {outcome}" for outcome, count in self.single_calls.items()]
        if any(self.cached_contexts.values()):
            lines.append("{count} cached contexts in {bytes:,} bytes, {hits} hits".format(**self.cached_contexts))
        lines += [*_format_counts(self.failed_self_tests), *self.cuda_graphs, *self.notes]
        return "\n".join([*lines, *(f"what you can do: {advice}" for advice in self.advice)])

    __repr__ = __str__


class _ModuleReport(NamedTuple):
    depth: str
    summary: str
    reason: FallbackReason | None = None


def _find_route(weight: Tensor | None) -> Route:
    if weight is None:
        return Route("reference", FallbackReason(Cause.UNSUPPORTED_LAYER, ("there are no weights",)))
    return routes.find_route(weight.device, modes.get_compute_dtype(weight))


def _create_backend(block: Block, route: Route) -> engine.Backend:
    return engine.create_backend(route, block.query.weight.device, modes.get_compute_dtype(block.query.weight))


def _describe_precision(spec: Any, route: Route) -> str:
    """Return a clause on 8-bit attention, if the user has asked for it."""
    reasons = [_create_backend(x, route).check_int8_attention(x.head_dim) for x in find_parts(spec, Block)]
    if settings.get_attention_precision() == "exact" or not reasons:
        return ""
    return (
        f"; attention is 8-bit from {LONG_KEYS:,} keys" if None in reasons else f"; attention is exact ({reasons[0]})"
    )


def _can_fuse_attention(patch: ModulePatch, module: nn.Module) -> bool:
    if patch.extract_attention_spec is None:
        return False
    try:
        routing.require_patchable(patch, module)
        patch.extract_attention_spec(module)
    except UnsupportedModuleError:
        return False
    return True


def _describe_fusion(spec: Any, route: Route) -> tuple[str, FallbackReason | None]:
    """Return how the blocks of `spec` run, and why any is not fused."""
    if route.backend not in routes.KERNEL_BACKENDS:
        return f"on PyTorch operations in tiles ({route.reason})", route.fallback
    reasons = [_create_backend(block, route).check_fusion(block) for block in find_parts(spec, Block)]
    reason = next(filter(None, reasons), None)
    if reason is None:
        return "in fused kernels", None
    prefix = "partly " * (None in reasons)
    return f"{prefix}as separate operations around our attention ({reason})", reason


def _report_single_calls(route: Route) -> _ModuleReport:
    if route.backend in routes.KERNEL_BACKENDS:
        return _ModuleReport(SINGLE_CALLS, "its own code, with large attention and linear calls on tfm")
    return _ModuleReport(NOTHING, f"library code ({route.reason})", route.fallback)


def _report_module(site: patching.PatchSite, route: Route) -> _ModuleReport:
    module, patch = site.instance, site.patch
    if not patching.is_patched(module):
        return _ModuleReport(NOTHING, "library code (not patched)")
    if not isinstance(patch, ModulePatch) or patch.extract_spec is None or route.backend == "reference":
        return _report_single_calls(route)
    if patch.source_guard is None and route.backend == "torch":  # torch.nn is faster only with kernels
        return _report_single_calls(route)
    try:
        routing.require_patchable(patch, module)
        with torch.no_grad():
            spec = patch.extract_spec(module)
    except UnsupportedModuleError as error:
        if patch.is_stage:
            return _ModuleReport(NOTHING, f"block by block ({error})", error.reason)
        if _can_fuse_attention(patch, module):
            return _ModuleReport(BLOCKS, f"attention on tfm, then its own modules, because {error}", error.reason)
        fallback = _ModuleReport(NOTHING, "library code") if patch.has_fast_path else _report_single_calls(route)
        return _ModuleReport(fallback.depth, f"{fallback.summary}, because {error}", error.reason)
    summary, reason = _describe_fusion(spec, route)
    summary += _describe_precision(spec, route)
    if patch.is_stage:
        return _ModuleReport(STAGES, f"whole stage, {summary}", reason)
    return _ModuleReport(BLOCKS, f"block, {summary}", reason)


def get_own_model(target: Any) -> TabularModel | None:
    model = getattr(target, "__dict__", {}).get("model_", target)  # a NanoClassifier's
    return model if isinstance(model, TabularModel) else None


def _explain_tfm_model(model: TabularModel) -> Explanation:
    route = _find_route(next(model.parameters()))
    try:
        require_no_fallback(route.fallback if route.backend == "reference" else None)
        summary, reason = _describe_fusion(model.describe(), route)
        summary += _describe_precision(model.describe(), route)
    except UnsupportedModuleError as error:
        return Explanation(False, "reference", {"": f"reference ({error})"}, {}, [], advice=_get_advice([error.reason]))
    return Explanation(
        True, str(route), {"": f"whole network, {summary}"}, {}, [], STAGES, advice=_get_advice([reason])
    )


def _explain_estimators(
    estimators: list[patching.PatchSite], fields: dict[str, Any], all_fell_back: bool
) -> Explanation:
    """Explain estimators whose networks are not built yet, or are in unknown attributes."""
    devices = [getattr(site.instance, "device", None) for site in estimators]
    requested = [
        torch.device(device) for device in devices if isinstance(device, str | torch.device) and device != "auto"
    ]
    reasons = [reason for device in requested if (reason := routes.check_device_type(device))]
    if settings.get_requested_backend() == "reference":
        reasons.append(FallbackReason(Cause.BACKEND_REQUESTED, ("reference",)))
    accelerated = any(patching.is_patched(site.instance) for site in estimators) and not (reasons or all_fell_back)
    if any(isinstance(site.patch, EstimatorPatch) for site in estimators):
        depth, note = BLOCKS, "the estimator has not built its network yet, so the patch depth is not final"
    else:
        depth, note = SINGLE_CALLS, "it runs its own code, with large attention and linear calls on tfm"
    notes = ([str(reason) for reason in reasons] or [note]) + fields.pop("notes")
    fields["advice"] += _get_advice(reasons)
    backend = "chosen by the network's device"
    return Explanation(accelerated, backend, {}, {}, notes, depth if accelerated else NOTHING, **fields)


def _sum_counts(counters: Any, sites: list[patching.PatchSite]) -> Counter[Any]:
    instances = [site.instance for site in sites if isinstance(site.instance, Hashable)]
    return sum((counters.get(instance, Counter()) for instance in instances), Counter())


def create_explanation(model_or_estimator: Any) -> Explanation:
    """Report from the modules and the calls so far, without running anything."""
    if (model := get_own_model(model_or_estimator)) is not None:
        return _explain_tfm_model(model)
    sites = list(patching.find_patch_sites(model_or_estimator))
    adapters = {x.package: x for site in sites for x in registry.find_adapters(get_original_class(site.instance))}
    single_counts = _sum_counts(routing.single_outcomes, sites)
    fields: dict[str, Any] = {
        "notes": [error for package, error in registry.import_errors.items() if package in adapters],
        "libraries": {package: registry.get_installed_version(adapter) for package, adapter in adapters.items()},
        "single_calls": {
            f"{op_name} calls {'ran on tfm' if reason is None else f'stayed on PyTorch: {reason}'}": count
            for (op_name, reason), count in single_counts.items()
        },
        "advice": _get_advice(reason for _, reason in single_counts),
    }
    modules = [site for site in sites if isinstance(site.instance, nn.Module)]
    fields["cached_contexts"] = context_cache.get_statistics([site.instance for site in modules])
    failed = [x for x in source_guard.guards if x.feature and x.reason and x.path.parent.name in adapters]
    fields["notes"] += sorted({f"{guard.feature}: {guard.reason}" for guard in failed})
    if not sites:
        return Explanation(False, "none", {}, {}, ["found nothing that tfm can patch"])
    outcomes = _sum_counts(routing.outcomes, modules)
    any_ran = outcomes[None] > 0 or any(reason is None for _, reason in single_counts)
    all_fell_back = bool(outcomes or single_counts) and not any_ran
    if not modules:
        return _explain_estimators(sites, fields, all_fell_back)

    route = _find_route(next((weight for site in modules for weight in site.instance.parameters()), None))
    # Of the modules with a `ScopePatch`, list only the outermost.
    shown = [site for site in modules if not isinstance(site.patch, ScopePatch) or site is modules[0]]
    reports = {site.name: _report_module(site, route) for site in shown}
    depth = NOTHING if all_fell_back else min((report.depth for report in reports.values()), key=DEPTHS.index)
    calls = {
        "ran on the runtime" if reason is None else f"ran library code: {reason}": count
        for reason, count in outcomes.items()
    }
    fields["advice"] = _get_advice(
        [route.fallback, *outcomes, *(reason for _, reason in single_counts), *(x.reason for x in reports.values())]
    )
    parts = {name: report.summary for name, report in reports.items()}
    return Explanation(depth != NOTHING, str(route), parts, calls, fields.pop("notes"), depth, **fields)

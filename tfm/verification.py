"""`tfm.verify` and `tfm.explain`, which compare an accelerated model with the original, on the user's data."""

import copy
import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import tfm
from tfm.adapters import Explanation, patching
from tfm.adapters.report import create_explanation, get_own_model
from tfm.benchmark import flop_shares, records
from tfm.benchmark.measure import Call, benchmark_interleaved, measure_peak_memory
from tfm.engine import settings
from tfm.storage import PathLike, write_atomically

MIN_FUSED_SHARE = 0.01


@dataclass(frozen=True)
class Verification:
    max_difference: float
    agreement: float | None  # the fraction of rows with the same argmax; None for regression
    original_seconds: float
    accelerated_seconds: float
    original_peak_bytes: int
    accelerated_peak_bytes: int
    runtime_calls: int  # zero means that nothing ran on tfm, so both runs used the same code
    explanation: Explanation
    environment: dict[str, Any]  # the hardware, and the versions of the libraries
    int8_attention_calls: int = 0  # if not zero, the difference includes the error of 8-bit attention

    def save(self, path: PathLike) -> None:
        """Write JSON to `path`. NaN and infinity are stored as strings."""
        fields = json.loads(json.dumps(vars(self) | {"explanation": vars(self.explanation)}), parse_constant=str)
        with write_atomically(path) as temporary:
            temporary.write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        lines = [
            f"largest difference: {self.max_difference:.2e}",
            *([] if self.agreement is None else [f"predictions agree: {self.agreement:.2%}"]),
            *[f"8-bit attention ran {self.int8_attention_calls} times"] * (self.int8_attention_calls > 0),
            f"time: {self.original_seconds:.3g} s original, {self.accelerated_seconds:.3g} s accelerated "
            f"({self.original_seconds / self.accelerated_seconds:.2f}x)",
            f"peak memory: {self.original_peak_bytes / 2**20:,.1f} MiB original, "
            f"{self.accelerated_peak_bytes / 2**20:,.1f} MiB accelerated",
            f"on {self.environment['hardware']}, {self.environment['threads']} threads",
            ", ".join(f"{name} {version}" for name, version in self.environment["versions"].items()),
        ]
        return "\n".join(lines if self.runtime_calls else [*lines, f"nothing ran on tfm:\n{self.explanation}"])

    __repr__ = __str__


def _call_target(target: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    # Some libraries modify their inputs in place.
    inputs = tuple(x.clone() if type(x) is Tensor else x for x in inputs)
    if isinstance(target, nn.Module):
        fitted = len(inputs) == 1 and hasattr(target, "fit") and hasattr(target, "predict")
        return target.predict(*inputs, **keywords) if fitted else target(*inputs, **keywords)  # type: ignore[operator]
    if len(inputs) == 3:
        from sklearn.base import clone

        target = clone(target).fit(*inputs[:2])
    elif len(inputs) != 1:
        raise TypeError(f"an estimator takes X_test, or X_train, y_train, X_test; got {len(inputs)} inputs")
    return (target.predict_proba if hasattr(target, "predict_proba") else target.predict)(inputs[-1], **keywords)


def _flatten_output(output: Any) -> list[Tensor]:
    leaves = [getattr(leaf, "numerical", leaf) for leaf in pytree.tree_leaves(output)]
    return [torch.as_tensor(leaf).double().cpu() for leaf in leaves if hasattr(leaf, "shape")]


def _get_device(target: Any) -> torch.device:
    modules = [target, get_own_model(target), *(site.instance for site in patching.find_patch_sites(target))]
    weights = (weight for module in modules if isinstance(module, nn.Module) for weight in module.parameters())
    weight = next(weights, None)
    if weight is not None:
        return weight.device
    on_cpu = str(getattr(target, "device", None)) == "cpu" or not torch.cuda.is_available()
    return torch.device("cpu" if on_cpu else "cuda")


@contextmanager
def _create_calls(target: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[dict[str, Call]]:
    """Yield the original call and the accelerated one. `target` is patched within `with`."""
    device, requested = _get_device(target), settings.get_requested_backend()

    def run(backend: str) -> Any:
        # Libraries permute columns and classes, so both runs need the same RNG state.
        generators = {key: copy.copy(x) for key, x in keywords.items() if isinstance(x, torch.Generator)}
        with (
            torch.random.fork_rng([device] * (device.type == "cuda")),
            torch.no_grad(),
            tfm.backend(backend),
            settings.override("reuses_contexts", False),  # each repeat must cost what a single call does
        ):
            return _call_target(target, inputs, keywords | generators)

    was_patched = any(patching.is_patched(site.instance) for site in patching.find_patch_sites(target))
    if not was_patched:
        tfm.accelerate(target)
    try:
        backends = {"original": "reference", "accelerated": "auto" if requested == "reference" else requested}
        yield {name: functools.partial(run, backend) for name, backend in backends.items()}
    finally:
        if not was_patched:
            tfm.restore(target)


def explain(model_or_estimator: Any, *inputs: Any, **keywords: Any) -> Explanation:
    """Report what runs fused for this device and dtype, what falls back and why, and how to avoid that.

    Print the result. Its `accelerated` is false if nothing would run on tfm, or if every call so far has fallen back.

    Args:
        model_or_estimator: Anything that `accelerate` takes, before or after it.
        inputs: As for `verify`. If given, the call runs twice with tfm and once without, and the result has the
            `fused_share` of its FLOPs, and the `unfused_shares` by reason. Under 1%, `accelerated` is false.
        keywords: Forwarded to the call.
    """
    if not (inputs or keywords):
        return create_explanation(model_or_estimator)
    with _create_calls(model_or_estimator, inputs, keywords) as calls:
        calls["accelerated"]()  # its self-tests would count as PyTorch's work
        explanation = create_explanation(model_or_estimator)
        fused_share, unfused_shares = flop_shares.measure_shares(*calls.values())
    accelerated = explanation.accelerated and fused_share >= MIN_FUSED_SHARE
    return replace(explanation, accelerated=accelerated, fused_share=fused_share, unfused_shares=unfused_shares)


def verify(model_or_estimator: Any, *inputs: Any, **keywords: Any) -> Verification:
    """Run a model with and without acceleration, and report the differences. The object is left unchanged.

    Args:
        model_or_estimator: Anything that `accelerate` accepts, already accelerated or not.
        inputs: For a module, its arguments. For a fitted estimator or sdm model, the rows to predict. With
            `X_train, y_train, X_test` a clone of an estimator is fitted in each run, which also covers its cache.
        keywords: Forwarded to the call.
    """
    device = _get_device(model_or_estimator)
    with _create_calls(model_or_estimator, inputs, keywords) as calls:
        original, accelerated = benchmark_interleaved(calls, device, repeats=1).values()
        if original is None or accelerated is None:
            raise torch.OutOfMemoryError("the original or the accelerated call ran out of memory; verify on fewer rows")
        with tfm.ops.trace() as steps:
            peaks = [measure_peak_memory(call, device) for call in calls.values()]
        explanation = create_explanation(model_or_estimator)

    pairs = [
        (a, b)
        for a, b in zip(_flatten_output(original.result), _flatten_output(accelerated.result), strict=True)
        if a.numel()
    ]
    if not pairs:
        raise ValueError("the model returned no non-empty tensor or array to compare")
    differences = [(a - b).abs().masked_fill((a == b) | (a.isnan() & b.isnan()), 0).max() for a, b in pairs]
    first, second = pairs[0]
    agreement = float((first.argmax(-1) == second.argmax(-1)).double().mean()) if first.ndim > 1 else None
    timings = original.seconds, accelerated.seconds
    return Verification(
        float(torch.stack(differences).max()),
        agreement,
        *timings,
        peaks[0],
        peaks[1],
        steps["runtime"],
        explanation,
        records.get_environment(device),
        steps["triton.int8_attention"],
    )

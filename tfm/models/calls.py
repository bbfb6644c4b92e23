"""One model call on the runtime, with the data-dependent checks.

It is one custom op to torch.compile, so tile loops are not unrolled, the memory plan holds, and the checks run.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm import engine
from tfm.engine import Backend, Route, cuda_graphs, modes, settings
from tfm.engine.memory import TYPICAL_WIDTH
from tfm.engine.triton_backend import CHECKSUM_TABLE
from tfm.models import inputs
from tfm.ops import flattening
from tfm.runtime import inference, weight_identity
from tfm.runtime.networks import Network
from tfm.runtime.weight_identity import Weights
from tfm_kernels.specs import flatten_spec


class Labels(NamedTuple):
    """The context of `forward`."""

    y: Tensor  # as passed by the caller
    encoded: Tensor  # from `encode_labels`


class EncodedContext(NamedTuple):
    """The context of `predict`."""

    names: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    fingerprint: str
    weights: Weights  # expected to match `fingerprint`


class Call(NamedTuple):
    route: Route
    memory_limit: int | None
    network: Network
    rules: inputs.ValueRules
    context: Labels | EncodedContext


flattening.register(Call, EncodedContext, Labels, Route, inputs.ValueRules)

Check = Callable[[], Tensor | None]  # raises; in a graph, returns a validity flag instead

_captured_constants: dict[int, Any] = {}  # by id; kept alive for the user's own CUDA graphs


def flatten_batch(x: Tensor, trailing: int) -> Tensor:
    """Flatten all but the last `trailing` dimensions into one."""
    return x if x.ndim == trailing + 1 else x.reshape(math.prod(x.shape[:-trailing]), *x.shape[-trailing:])


def _get_checksums(backend: Backend, x: Tensor, context: EncodedContext) -> tuple[Tensor, Tensor]:
    """Return the weights' actual and expected checksums. A new context requires a SHA-256 hash."""
    is_capturing = modes.is_capturing(x.device)
    expected = weight_identity.get_known_checksum(context.fingerprint, context.weights, x.device)
    if is_capturing and expected is None:
        raise RuntimeError("call predict with this context once before capturing it, to check its weights")
    checksum = backend.checksum(context.weights.tensors)
    if expected is None or expected.shape != checksum.shape:  # each backend has its own checksum format
        weight_identity.require_fingerprint(context.fingerprint, context.weights, checksum)
        return checksum, checksum
    if is_capturing:
        table = flatten_spec(context.weights.tensors).buffers.get(CHECKSUM_TABLE)
        _captured_constants.update({id(constant): constant for constant in (expected, table)})
    return checksum, expected


def _create_check(backend: Backend, rules: inputs.ValueRules, x: Tensor, context: EncodedContext) -> Check:
    """Return a check of the values of `x` and of the context's weights, with one synchronization."""
    if not modes.has_values(x):
        return lambda: None
    checksum, expected = _get_checksums(backend, x, context)
    is_valid = inputs.are_valid(rules, x) & (checksum == expected).all()

    def check() -> Tensor | None:
        if modes.is_capturing(x.device):
            return is_valid
        if not is_valid:
            inputs.check_values(rules, x)
            weight_identity.require_fingerprint(context.fingerprint, context.weights, checksum)
        return None

    return check


def _forward_or_nan(
    backend: Backend, network: Network, x: Tensor, y: Tensor, encoded: Tensor, rules: inputs.ValueRules
) -> Tensor:
    return inputs.fill_nan_unless(inputs.are_valid(rules, x, y), inference.forward(backend, network, x, encoded))


def _predict_or_nan(
    backend: Backend,
    network: Network,
    x: Tensor,
    names: tuple[str, ...],
    tensors: tuple[Tensor, ...],  # the context's, then the checksum of the weights that encoded it
    weights: tuple[Tensor, ...],
    rules: inputs.ValueRules,
) -> Tensor:
    checksum, expected = backend.checksum(weights), tensors[-1]
    is_same = (checksum == expected).all() if checksum.shape == expected.shape else x.new_zeros((), dtype=torch.bool)
    logits = inference.predict(backend, network, x, dict(zip(names, tensors, strict=False)))
    return inputs.fill_nan_unless(is_same & inputs.are_valid(rules, x), logits)


def _run_with_graph(backend: Backend, call: Call, x: Tensor) -> Tensor | None:
    """Return None if the call needs its eager checks. A graph cannot raise, so it marks bad input with NaN."""
    network, context, tables = call.network, call.context, flatten_batch(x, 2)
    if (runner := cuda_graphs.find_runner(backend, network, x.numel() * TYPICAL_WIDTH)) is None:
        return None
    if isinstance(context, Labels):
        query_rows = x.shape[-2] - context.y.shape[-1]
        logits = runner.run(_forward_or_nan, backend, network, tables, *context, call.rules, query_rows=query_rows)
    elif (expected := weight_identity.get_known_checksum(context.fingerprint, context.weights, x.device)) is not None:
        arguments = tables, context.names, (*context.tensors, expected), context.weights.tensors, call.rules
        logits = runner.run(_predict_or_nan, backend, network, *arguments, query_rows=x.shape[-2])
    else:
        return None
    return logits if logits.numel() and not math.isnan(logits.max()) else None  # `max` propagates NaN


def _run_call(call: Call, x: Tensor, dtype: torch.dtype) -> Tensor:
    with settings.override("memory_limit", call.memory_limit):
        backend = engine.create_backend(call.route, x.device, dtype, x.numel())
    if (logits := _run_with_graph(backend, call, x)) is not None:
        return logits
    context = call.context
    function: Any
    argument: Any
    if isinstance(context, Labels):
        check: Check = functools.partial(inputs.check_values, call.rules, x, context.y)
        function, argument = inference.forward, context.encoded
    else:
        check = _create_check(backend, call.rules, x, context)
        function, argument = inference.predict, dict(zip(context.names, context.tensors, strict=True))
    # The GPU idles from a synchronization until the next launch. So a small call checks last (safe, as in a graph),
    # and a large call, which should fail early, enqueues its casts before the check.
    if x.numel() <= backend.max_uncast_tokens:
        logits = function(backend, call.network, flatten_batch(x, 2), argument)
        return inputs.fill_nan_unless(check(), logits)
    network = modes.without_gradients_or_autocast(backend.prepare)(call.network, x.numel())
    is_valid = check()
    return inputs.fill_nan_unless(is_valid, function(backend, network, flatten_batch(x, 2), argument))


@torch.library.custom_op("tfm::network", mutates_args=())
def _network_op(
    x: Tensor, tensors: list[Tensor], structure: str, dtype: torch.dtype, query_rows: int, outputs: int
) -> Tensor:
    return _run_call(flattening.unflatten(structure, tensors), x, dtype).contiguous()


@_network_op.register_fake
def _(x: Tensor, tensors: list[Tensor], structure: str, dtype: torch.dtype, query_rows: int, outputs: int) -> Tensor:
    return x.new_empty(math.prod(x.shape[:-2]), query_rows, outputs, dtype=dtype)


def run_network(
    route: Route,
    dtype: torch.dtype,
    network: Network,
    rules: inputs.ValueRules,
    x: Tensor,
    context: Labels | EncodedContext,
) -> Tensor:  # [tables, query rows, outputs]
    call = Call(Route(route.backend, strict=route.strict), settings.current.memory_limit, network, rules, context)
    if not torch.compiler.is_compiling():
        return _run_call(call, x, dtype)
    tensors: list[Tensor] = []
    structure = flattening.flatten(call, tensors)
    context_rows = context.y.shape[-1] if isinstance(context, Labels) else 0
    with torch.no_grad():
        return _network_op(x, tensors, structure, dtype, x.shape[-2] - context_rows, network.outputs)

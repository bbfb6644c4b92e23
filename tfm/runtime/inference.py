"""Runs a whole network: checks memory, prepares the weights, and dispatches on the architecture.

`x` is `[tables, rows, columns]`. `y` holds the labels, in the layout of the architecture's module.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from tfm.engine import Backend, modes, settings
from tfm.engine.memory import require_memory
from tfm.runtime import in_context, progress, two_way
from tfm.runtime.flop_model import FlopModel
from tfm.runtime.networks import InContextNetwork, Network
from tfm.runtime.ranks import Ranks
from tfm.runtime.shapes import Shape
from tfm.runtime.state import State, count_context_rows
from tfm_kernels.specs import find_linear_weights


def runtime_call[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a runtime entry point. Dtypes are already fixed: autocast would upcast norms and downcast statistics."""

    @modes.without_gradients_or_autocast
    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        settings.count_step("runtime")
        return function(*arguments, **keywords)

    return wrapper


def _get_architecture(network: Network) -> Any:
    """Return the module that implements `network`."""
    return in_context if isinstance(network, InContextNetwork) else two_way


def estimate_peak_bytes(backend: Backend, network: Network, shape: Shape, return_kv: bool = False) -> int:
    """Return a call's peak allocation, excluding the input, the weights and an existing context."""
    result = shape.tables * shape.query_rows * network.outputs * backend.dtype.itemsize
    weights = backend.get_prepared_bytes(find_linear_weights(network), shape.cells)
    return result + weights + _get_architecture(network).estimate_peak_bytes(backend, network, shape, return_kv)


def _track_progress(network: Network, shape: Shape) -> AbstractContextManager[None]:
    return (
        progress.track_network_call(FlopModel.from_network(network), shape) if progress.is_enabled() else nullcontext()
    )


def _prepare_network(backend: Backend, network: Network, shape: Shape, return_kv: bool = False) -> Network:
    if not shape.is_small:
        require_memory(backend.device, estimate_peak_bytes(backend, network, shape, return_kv))
    return backend.prepare(network, shape.cells)


@runtime_call
def forward(backend: Backend, network: Network, x: Tensor, y: Tensor) -> Tensor:
    """Return the query rows' outputs."""
    architecture = _get_architecture(network)
    shape = Shape.from_table(x, architecture.get_context_length(y))
    if shape.tables == 0 or shape.query_rows == 0:
        return backend.empty(shape.tables, shape.query_rows, network.outputs)
    with _track_progress(network, shape):
        return architecture.forward(backend, _prepare_network(backend, network, shape), x, y)


@runtime_call
def forward_over_ranks(backend: Backend, network: InContextNetwork, x: Tensor, y: Tensor, ranks: Ranks) -> Tensor:
    """The caller checks memory first, while a failure can still be sent to all ranks."""
    shape = Shape.from_table(x, y.shape[1])
    with _track_progress(network, shape._replace(cached_rows=ranks.context_rows - shape.context_rows)):
        return in_context.forward(backend, backend.prepare(network, x.numel()), x, y, ranks)


@runtime_call
def encode(backend: Backend, network: Network, x: Tensor, y: Tensor) -> State:
    shape = Shape.from_table(x, context_rows=x.shape[1])
    with _track_progress(network, shape):
        prepared = _prepare_network(backend, network, shape, return_kv=True)
        return _get_architecture(network).encode(backend, prepared, x, y)


@runtime_call
def predict(backend: Backend, network: Network, x: Tensor, state: State) -> Tensor:
    shape = Shape.from_table(x, context_rows=0)._replace(cached_rows=count_context_rows(state))
    with _track_progress(network, shape):
        prepared = _prepare_network(backend, network, shape)
        return _get_architecture(network).predict(backend, prepared, x, state)

"""The models' base class: input validation, dispatch to the reference or the runtime, and contexts."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tfm import engine
from tfm.engine import Route, diagnostics, modes, routes, settings
from tfm.models import calls, inputs
from tfm.models.calls import flatten_batch
from tfm.runtime import Context, extraction, inference, shapes, spec_cache, training_networks, weight_identity
from tfm.runtime.networks import Network
from tfm.runtime.weight_identity import Weights
from tfm_kernels.fallback import Cause
from tfm_kernels.specs import find_tensors


def _validate_size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


class _ModelSpec(NamedTuple):
    network: Network
    weights: Weights


def _describe(model: "TabularModel") -> Network:
    owner = next(cls for cls in type(model).__mro__ if "describe" in cls.__dict__ or "reference" in cls.__dict__)
    has_spec = "describe" in owner.__dict__ and "reference" not in model.__dict__
    extraction.require(has_spec, Cause.OVERRIDDEN, type(model).__name__, "reference method but no describe method")
    return model.describe()


def _extract_spec(model: "TabularModel") -> _ModelSpec:
    return _ModelSpec(_describe(model), Weights.from_module(model, model.config))


@spec_cache.cache_spec
def _extract_network(model: "TabularModel") -> Network:
    """Extract the spec for a call that needs gradients."""
    network = _describe(model)
    for child in model.modules():
        if isinstance(child, nn.Embedding):
            is_plain = child.padding_idx is None and not (child.sparse or child.scale_grad_by_freq)
            extraction.require_layer(is_plain, "an Embedding has padding_idx, sparse or scale_grad_by_freq")
    return network


_extract_cached_spec = spec_cache.cache_spec(_extract_spec)


class TabularModel(nn.Module):
    """Predicts a table's unlabeled rows from its labeled ones, which come first.

    Args:
        config: The subclass's arguments, recorded in checkpoints and contexts.
    """

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config: dict[str, Any] = {
            name: value if isinstance(value, str) else _validate_size(name, value) for name, value in config.items()
        }
        self.classes: int = self.config["classes"]
        self._warned = False

    def reference(self, x: Tensor, y: Tensor) -> Tensor:
        """Run the PyTorch modules on `x` `[tables, rows, columns]` and integer `y` `[tables, context_rows]`."""
        raise NotImplementedError

    def describe(self) -> Network:
        """Return the network's spec for the runtime."""
        raise NotImplementedError

    def encode_labels(self, y: Tensor) -> Tensor:
        """Convert `y` to the runtime's label layout for this network."""
        return y

    def get_max_cell_value(self, dtype: torch.dtype) -> float:
        """Return the largest cell magnitude that does not overflow in `dtype`."""
        return inputs.get_max_cell_value(dtype)

    @property
    def device(self) -> torch.device:
        return extraction.get_first_weight(self).device

    @property
    def dtype(self) -> torch.dtype:
        return extraction.get_first_weight(self).dtype

    def _validate_inputs(self, name: str, x: Tensor, y: Tensor | None, every_row: bool = False) -> inputs.ValueRules:
        """Validate shapes, dtypes and devices, and return the rules for the values."""
        inputs.check_table(name, x, extraction.get_first_weight(self))
        if y is not None:
            inputs.check_labels(y, name, x, every_row)
        return inputs.ValueRules(name, self.get_max_cell_value(modes.get_compute_dtype(x)), self.classes)

    def _choose_route(self, dtype: torch.dtype, *tensors: Tensor) -> Route:
        """Choose a route for a call that has no reference implementation."""
        route = engine.choose_route(self.device, dtype, traced=modes.is_traced(), inputs=tensors)
        return Route("torch") if route.backend == "reference" else route

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        for module in self.modules():
            spec_cache.invalidate(module)
        return super()._apply(*arguments, **keywords)

    def _get_spec(self) -> _ModelSpec:
        try:
            extraction.require_original_methods(self)
            return _extract_cached_spec(self)
        except extraction.UnsupportedModuleError as error:
            if error.reason.cause is Cause.COMPUTED_WEIGHT:  # these calls have no reference fallback
                return spec_cache.extract_uncached(_extract_spec, self)[0]
            raise RuntimeError(f"the runtime cannot run this model: {error}") from None

    def forward(
        self,
        x: Tensor,  # [..., rows, columns]
        y: Tensor,  # [..., context_rows]
    ) -> Tensor:  # [..., rows - context_rows, classes]
        """Return the logits of the unlabeled rows.

        Args:
            x: Table, with its context rows first.
            y: Class labels of the context rows.
        """
        rules, dtype = self._validate_inputs("x", x, y), modes.get_compute_dtype(x)
        gradients = torch.is_grad_enabled() and modes.needs_gradients(x, *extraction.find_module_tensors(self))
        route = self._choose_forward_route(x, y, dtype, gradients)
        network = None if route.backend == "reference" else self._find_network(route, gradients)
        labels = flatten_batch(y, 1).long()
        if network is not None and not gradients:
            logits = calls.run_network(route, dtype, network, rules, x, calls.Labels(y, self.encode_labels(labels)))
        else:
            is_valid = inputs.check_values(rules, x, y)
            tables, labels = flatten_batch(x, 2), labels.clamp(0, self.classes - 1)
            if network is None:
                logits = self.reference(tables, labels)
            else:
                backend = engine.create_backend(route, x.device, dtype, x.numel())
                logits = training_networks.run_network(backend, network, tables, self.encode_labels(labels))
            logits = inputs.fill_nan_unless(is_valid, logits)
        logits = logits.reshape(*x.shape[:-2], *logits.shape[1:])
        return logits if network is None else modes.drop_view_base(logits)

    def _choose_forward_route(self, x: Tensor, y: Tensor, dtype: torch.dtype, gradients: bool) -> Route:
        if gradients and not self.training and settings.get_requested_backend() != "reference":
            self._warn_once("records gradients, which is slower. For inference, call it under torch.inference_mode()")
        is_eager = not (torch.compiler.is_compiling() or modes.is_traced())
        if gradients and is_eager and x.numel() and x.shape[-2] > y.shape[-1]:
            return routes.enforce_route(routes.find_training_route(x.device, dtype, inputs=(x, y)))
        return engine.choose_route(x.device, dtype, gradients=gradients, traced=modes.is_traced(), inputs=(x, y))

    def _find_network(self, route: Route, gradients: bool) -> Network | None:
        """Return the spec, or None if only `reference` does what the modules say."""
        try:
            extraction.require_no_global_hooks()
            extraction.require_original_methods(self)
            if gradients:
                return spec_cache.call_differentiably(_extract_network, self)
            network = _extract_cached_spec(self).network
            if torch.compiler.is_compiling():  # `find_module_tensors` has left out plain attributes
                extraction.require(not modes.needs_gradients(*find_tensors(network)), Cause.GRADIENTS)
        except extraction.UnsupportedModuleError as error:
            if route.strict:
                raise RuntimeError(f"the {route.backend} backend cannot run: {error}") from None
            self._warn_once(f"runs its slower reference, because {error}")
            if not torch.compiler.is_compiling():
                diagnostics.log_fallback(type(self).__name__, error.reason)
            return None
        return network

    def _warn_once(self, message: str) -> None:
        if not torch.compiler.is_compiling() and not self._warned:
            self._warned = True
            diagnostics.warn_at_user_line(f"{type(self).__name__} {message}")

    def encode_context(
        self,
        x_context: Tensor,  # [..., context_rows, columns]
        y: Tensor,  # [..., context_rows]
    ) -> Context:
        """Encode the context rows once, for any number of `predict` calls. Records no gradients.

        Args:
            x_context: Labeled rows.
            y: Their class labels.
        """
        if torch.compiler.is_compiling():  # hashing the weights cannot be traced
            return torch.compiler.disable(self.encode_context)(x_context, y)
        inputs.check_values(self._validate_inputs("x_context", x_context, y, every_row=True), x_context, y)
        dtype, tables = modes.get_compute_dtype(x_context), flatten_batch(x_context, 2)
        backend = engine.create_backend(self._choose_route(dtype, x_context, y), tables.device, dtype, tables.numel())
        network, weights = self._get_spec()
        fingerprint = weights.compute_fingerprint()
        weight_identity.store_checksum(fingerprint, weights, backend.checksum(weights.tensors))
        state = inference.encode(backend, network, tables, self.encode_labels(flatten_batch(y, 1).long()))
        *batch_shape, rows, columns = x_context.shape
        return Context(state, tuple(batch_shape), rows, columns, fingerprint)

    def predict(
        self,
        context: Context,
        x_query: Tensor,  # [..., query_rows, columns]
    ) -> Tensor:  # [..., query_rows, classes]
        """Return the logits that `forward` gives for `x_query` after the context rows. Records no gradients.

        Args:
            context: Result of `encode_context` with the same weights, in this call's dtype or int8.
            x_query: Rows to predict.
        """
        if not isinstance(context, Context):
            raise TypeError(f"context must be a tfm.Context, got {type(context).__name__}")
        rules, dtype = self._validate_inputs("x_query", x_query, None), modes.get_compute_dtype(x_query)
        if tuple(x_query.shape[:-2]) != context.batch_shape or x_query.shape[-1] != context.columns:
            expected = ", ".join([*map(str, context.batch_shape), "rows", str(context.columns)])
            raise ValueError(f"x_query must be [{expected}] for this context, got {tuple(x_query.shape)}")
        if context.device != x_query.device:
            raise ValueError(f"context is on {context.device}, but x_query is on {x_query.device}; use context.to")
        if context.dtype not in (dtype, torch.int8):
            raise TypeError(f"context is {context.dtype}, but this call runs in {dtype}; use context.to, or autocast")
        network, weights = self._get_spec()
        encoded = calls.EncodedContext(
            tuple(context.tensors), tuple(context.tensors.values()), context.fingerprint, weights
        )
        logits = calls.run_network(self._choose_route(dtype, x_query), dtype, network, rules, x_query, encoded)
        return modes.drop_view_base(logits.reshape(*x_query.shape[:-1], self.classes))

    def estimate_memory(self, context_rows: int, query_rows: int, columns: int, tables: int = 1) -> int:
        """Return a call's peak allocation in bytes, under the current backend, autocast and memory limit.

        The call is `encode_context` if `query_rows` is 0, `predict` if `context_rows` is 0, else `forward`.

        Args:
            context_rows: Context rows per table.
            query_rows: Query rows per table.
            columns: Columns per table.
            tables: Batch size.
        """
        shapes.check_sizes(context_rows, query_rows, columns, tables)
        dtype = modes.get_compute_dtype(extraction.get_first_weight(self))
        shape = shapes.Shape(tables, context_rows + query_rows, context_rows, columns)
        backend = engine.create_backend(self._choose_route(dtype), self.device, dtype, shape.cells)
        network, weights = self._get_spec()
        peak = inference.estimate_peak_bytes(backend, network, shape, return_kv=query_rows == 0)
        if context_rows and query_rows:
            return peak
        return max(peak, backend.get_checksum_bytes(weights.tensors))  # the checksum runs first

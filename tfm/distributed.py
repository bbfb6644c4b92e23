"""Shards one table's context rows and query rows across the ranks of a `torch.distributed` group."""

import builtins
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tfm import engine
from tfm.adapters import registry
from tfm.engine import Backend, modes, settings
from tfm.engine.memory import require_memory
from tfm.models import NanoTabICL, inputs
from tfm.runtime import InContextNetwork, inference, shapes
from tfm.runtime.extraction import UnsupportedModuleError, require_no_fallback
from tfm.runtime.weight_identity import Weights
from tfm_kernels.attention_state import AttentionState, combine_states
from tfm_kernels.layers import DenseKV

BYTES_SENT = "distributed.bytes_sent"  # counter key in `tfm.ops.trace`


class _Ring:
    """Implements `runtime.ranks.Ranks` on a process group."""

    def __init__(self, group: Any, device: torch.device, shard_sizes: list[int]) -> None:
        self.group, self.device, self.shard_sizes = group, device, shard_sizes
        self.rank, self.size, self.context_rows = dist.get_rank(group), len(shard_sizes), sum(shard_sizes)

    def reduce_min(self, size: int) -> int:
        minimum = torch.tensor(size, device=self.device)
        dist.all_reduce(minimum, dist.ReduceOp.MIN, self.group)
        return int(minimum)

    def combine_states(self, partial: AttentionState) -> Tensor:
        local = torch.cat([partial.output.to(partial.lse.dtype), partial.lse[..., None]], dim=-1)
        gathered = [torch.empty_like(local) for _ in range(self.size)]
        dist.all_gather(gathered, local, self.group)
        settings.count_step(BYTES_SENT, local.nbytes * (self.size - 1))
        # In rank order, so that results are bitwise equal on all ranks.
        return functools.reduce(
            combine_states, (AttentionState(state[..., :-1], state[..., -1]) for state in gathered)
        ).output

    def iterate_shards(self, local: DenseKV) -> Iterator[DenseKV]:
        current = local.map(Tensor.contiguous)
        next_rank, previous_rank = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        for step in range(1, self.size):
            shape = (len(local.key), self.shard_sizes[(self.rank - step) % self.size], *local.key.shape[2:])
            received = DenseKV(local.key.new_empty(shape), local.value.new_empty(shape))
            transfers = [
                dist.P2POp(dist.isend, x, group=self.group, group_peer=next_rank) for x in current if x.numel()
            ]
            transfers += [
                dist.P2POp(dist.irecv, x, group=self.group, group_peer=previous_rank) for x in received if x.numel()
            ]
            requests = dist.batch_isend_irecv(transfers) if transfers else []
            settings.count_step(BYTES_SENT, 2 * current.key.nbytes)
            yield current
            for request in requests:
                request.wait()
            current = received
        yield current


def _extract_network(model: nn.Module, regression: bool) -> InContextNetwork:
    if isinstance(model, NanoTabICL):
        return model.describe()
    networks = dict(model.models.named_children()) if isinstance(getattr(model, "models", None), nn.ModuleDict) else {}  # type: ignore[union-attr]
    network = networks.get("regression" if regression else "classification") or next(iter(networks.values()), model)
    adapter = registry.find_entry(type(network), "networks")
    if adapter is not None and adapter.extract_spec is not None:
        for library in registry.find_adapters(type(network)):
            for patch in library.load_patches():
                require_no_fallback(patch.source_guard.check_source() if patch.source_guard else None)
        return adapter.extract_spec(network)
    raise TypeError(f"model must be NanoTabICL, tabicl's TabICL or sdm's TabICLv2, got {type(model).__name__}")


class _Job(NamedTuple):
    backend: Backend
    network: InContextNetwork
    x: Tensor  # [tables, rows, columns]
    y: Tensor  # [tables, context_rows]
    shared: dict[str, Any]  # must be equal on all ranks


def _prepare_job(model: nn.Module, x_context: Tensor, y_context: Tensor, x_query: Tensor) -> _Job:
    try:
        network = _extract_network(model, regression=isinstance(y_context, Tensor) and y_context.is_floating_point())
    except UnsupportedModuleError as error:
        raise RuntimeError(f"the runtime cannot run this model: {error}") from None
    weight, classes = network.encoder.values.weight, network.encoder.classes
    inputs.check_table("x_context", x_context, weight)
    inputs.check_table("x_query", x_query, weight)
    inputs.check_labels(y_context, "x_context", x_context, every_row=True, allow_none=True)
    batch, columns, dtype = tuple(x_context.shape[:-2]), x_context.shape[-1], modes.get_compute_dtype(x_context)
    if x_query.shape[:-2] != batch or x_query.shape[-1] != columns:
        raise ValueError(f"x_query has shape {tuple(x_query.shape)}, but x_context has {tuple(x_context.shape)}")
    inputs.check_values(inputs.ValueRules("x_context", inputs.get_max_cell_value(dtype), classes), x_context, y_context)
    inputs.check_values(inputs.ValueRules("x_query", inputs.get_max_cell_value(dtype), classes), x_query)

    x = torch.cat([x_context, x_query], dim=-2)
    x, y = x.reshape(math.prod(batch), *x.shape[-2:]), y_context.reshape(math.prod(batch), y_context.shape[-1])
    backend = engine.create_backend(engine.choose_route(x.device, dtype), x.device, dtype, x.numel())
    shape = shapes.Shape(len(x), x.shape[1], y.shape[1], columns)
    # The queries, two partial results and their combination in fp32, and two more KV shards.
    ring_bytes = x.shape[1] * network.row_width * (5 * dtype.itemsize + 12)
    require_memory(x.device, inference.estimate_peak_bytes(backend, network, shape) + ring_bytes)
    shared = {"batch shape": batch, "columns": columns, "dtype": str(dtype), "device type": x.device.type}
    return _Job(
        backend,
        network,
        x,
        y,
        shared | {"classes": classes, "weights": Weights.from_module(model, {}).compute_fingerprint()},
    )


def predict(model: nn.Module, x_context: Tensor, y_context: Tensor, x_query: Tensor, group: Any = None) -> Tensor:
    """Return the outputs `[..., query_rows, outputs]` of this rank's queries, given all ranks' context rows.

    Args:
        model: NanoTabICL, tabicl's `TabICL` or sdm's `TabICLv2`, with the same weights on every rank.
        x_context: This rank's shard `[..., context_rows, columns]`. Shards may be uneven or empty.
        y_context: Its labels `[..., context_rows]`.
        x_query: This rank's `[..., query_rows, columns]`.
        group: Process group. All its ranks must make this call.
    """
    if not dist.is_initialized():
        raise RuntimeError("start with torchrun, and call torch.distributed.init_process_group first")
    job, failure = None, None
    try:
        job = _prepare_job(model, x_context, y_context, x_query)
    except Exception as error:  # any error must be sent to the other ranks, or they would deadlock
        failure = error
    reports: list[Any] = [None] * dist.get_world_size(group)
    report = (type(failure).__name__, str(failure)) if job is None else (job.shared, job.y.shape[1])
    dist.all_gather_object(reports, report, group)
    if job is None:
        assert failure is not None
        raise failure
    for rank, (error_name, message) in enumerate(reports):
        if isinstance(error_name, str):
            is_builtin = error_name in ("ValueError", "TypeError")
            raise (getattr(builtins, error_name) if is_builtin else RuntimeError)(f"rank {rank} failed: {message}")
    for name in job.shared:
        if len(set(values := [shared[name] for shared, _ in reports])) > 1:
            raise ValueError(f"the ranks disagree on the {name}: {values}")
    shard_sizes = [rows for _, rows in reports]
    if sum(shard_sizes) == 0:
        raise ValueError("y_context has no context rows on any rank")
    if len(job.x) == 0:
        outputs = inference.forward(job.backend, job.network, job.x, job.y)
    else:
        ring = _Ring(group, job.x.device, shard_sizes)
        outputs = inference.forward_over_ranks(job.backend, job.network, job.x, job.y, ring)
    return outputs.reshape(*x_query.shape[:-1], outputs.shape[-1])

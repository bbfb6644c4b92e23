"""One rank of tests/test_distributed.py. Every rank builds the same table and compares its shard of the result."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

import tfm
from tests.helpers import assert_parity, create_small_tabicl, create_table
from tfm.benchmark import libraries

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
torch.set_grad_enabled(False)


def get_shard(rows, splits, dim):
    return rows.tensor_split(splits[: world_size - 1], dim)[rank]


def predict_sharded(model, x, y, context_splits, query_splits):
    context, queries = x.tensor_split([y.shape[-1]], -2)
    return tfm.distributed.predict(
        model,
        get_shard(context, context_splits, -2),
        get_shard(y, context_splits, -1),
        get_shard(queries, query_splits, -2),
    )


def check_prediction(model, x, y, expected, context_splits=(7, 15), query_splits=(2, 9)):
    torch.testing.assert_close(
        predict_sharded(model, x, y, context_splits, query_splits), get_shard(expected, query_splits, -2)
    )


model, (x, y) = create_small_tabicl(), create_table(2, columns=5)
check_prediction(model, x, y, model(x, y))
check_prediction(model, x, y, model(x, y), (0, 0), (10, 10))  # no context on one rank, no queries on another
check_prediction(model, x, y, model(x, y), (0, 11), (0, 4))  # a rank with no rows at all
with tfm.memory_limit(15_000 if rank == 0 else 2**31), tfm.ops.trace() as steps:  # ranks that plan differently
    check_prediction(model, x, y, model(x, y))
assert steps[tfm.distributed.BYTES_SENT] > 0

network = libraries.create_sdm_network(num_icl_layers=2)
check_prediction(network, x, y, network(x, y, num_classes=10))
network, targets = libraries.create_sdm_network(False, num_icl_layers=1), torch.randn(2, 20)
check_prediction(network, x, targets, network(x, targets))
network = libraries.create_tabicl_network(icl_num_blocks=2)
expected = get_shard(libraries.call_network("tabicl", network, x[0], y[0]), (2, 9), 0)
torch.testing.assert_close(predict_sharded(network, x[0], y[0], (7, 15), (2, 9))[:, :3], expected)

if os.environ["TRITON_INTERPRET"] == "1":
    wide_model = create_small_tabicl(width=128, heads=8, column_blocks=1, row_blocks=1, icl_heads=4).half()
    with tfm.backend("triton"):
        actual = predict_sharded(wide_model, x[0, :, :2].half(), y[0], (0, 15), (2, 9))
    with tfm.backend("reference"):
        references = wide_model(x[0, :, :2].half(), y[0]), wide_model.double()(x[0, :, :2].half().double(), y[0])
    assert_parity(actual, *(get_shard(result, (2, 9), 0) for result in references))

is_last_rank = rank == world_size - 1
invalid_calls = {
    "impute": (model, x * (torch.nan if is_last_rank else 1), y, x),
    "disagree on the columns": (model, x[:, :20, is_last_rank:], y, x[..., is_last_rank:]),
    "disagree on the weights": (create_small_tabicl(seed=int(is_last_rank)), x[:, :20], y, x),
    "no context rows on any rank": (model, x[:, :0], y[:, :0], x),
}
for message, (case_model, context, labels, queries) in invalid_calls.items():
    with pytest.raises(ValueError, match=message):
        tfm.distributed.predict(case_model, context[:, :20], labels, queries)
check_prediction(model, x, y, model(x, y))  # the group is still synchronized
dist.destroy_process_group()
print(f"rank {rank} passed", flush=True)

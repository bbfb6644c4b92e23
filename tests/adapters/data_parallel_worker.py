"""One rank of `test_distributed_data_parallel`. The averaged gradients must be those of the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import tfm
from tests.helpers import create_small_tabicl, create_table

dist.init_process_group("gloo")
torch.manual_seed(0)
x, y = create_table(2)
layer = nn.TransformerEncoderLayer(32, 2, 48, dropout=0.0, batch_first=True, norm_first=True)
for model, inputs in ((create_small_tabicl().train(), (x, y)), (layer, (torch.randn(2, 9, 32),))):
    replica = nn.parallel.DistributedDataParallel(tfm.accelerate(copy.deepcopy(model)))
    for _ in range(2):  # the second step fails if a weight got no gradient in the first
        with tfm.backend("numba"):
            replica(*(tensor[dist.get_rank()][None] for tensor in inputs)).square().mean().backward()
        with tfm.backend("reference"):
            model(*inputs).square().mean().backward()
    torch.testing.assert_close(*([weight.grad for weight in module.parameters()] for module in (replica, model)))
dist.destroy_process_group()

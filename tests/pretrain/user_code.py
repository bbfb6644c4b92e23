"""A user's own model, priors and recipes."""

import torch
from torch import nn

from tfm.pretrain import Recipe, Tables


class NeighborModel(nn.Module):
    def __init__(self, outputs=2, width=8, dropout=0.0):
        super().__init__()
        self.key, self.unused = nn.Linear(2, width), nn.Linear(1, 1)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(1, outputs))
        self.register_buffer("temperature", torch.tensor(4.0), persistent=False)

    def forward(self, x, y):
        keys = self.key(x)
        distances = (keys[:, y.shape[1] :, None] - keys[:, None, : y.shape[1]]).square().sum(-1)
        return self.head((-self.temperature * distances).softmax(-1) @ (2 * y[..., None].to(x.dtype) - 1))


def sample_planes(table_count, generator):
    x = torch.randn(table_count, 40, 2, generator=generator)
    return Tables(x, (x * torch.randn(table_count, 1, 2, generator=generator)).sum(-1), 30, 0)


def sample_sides(table_count, generator):
    tables = sample_planes(table_count, generator)
    return tables._replace(y=tables.y > 0, classes=2)


RECIPE = Recipe(sample_sides, NeighborModel, {"dropout": 0.0}, steps=4, batch_size=4, learning_rate=0.1)

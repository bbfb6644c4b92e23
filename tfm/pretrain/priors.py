"""Generators of synthetic classification tables. All randomness comes from the generator passed in."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor


class Tables(NamedTuple):
    """A batch of tables of one shape.

    Args:
        x: Cells, `[tables, rows, columns]`.
        y: Labels or regression targets of all rows, `[tables, rows]`.
        context_rows: Number of leading rows whose `y` the model sees.
        classes: Number of classes, as one integer or one for each table. It is 0 for regression.
    """

    x: Tensor
    y: Tensor
    context_rows: int
    classes: int | Tensor

    @property
    def is_regression(self) -> bool:
        return not torch.as_tensor(self.classes).any()

    def select(self, tables: slice) -> "Tables":
        classes = torch.as_tensor(self.classes).expand(len(self.x))
        return Tables(self.x[tables], self.y[tables], self.context_rows, classes[tables])


Prior = Callable[[int, Generator], Tables]


class Distributions:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self.generator)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def bernoulli(self, probability: float | Tensor, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def integer(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self.generator)


def sample_boundary_tables(count: int, generator: Generator, amplitude: float) -> Tables:
    """Sample points in a square, labeled by their side of a line plus a sine of at most `amplitude`."""
    rng, rows = Distributions(generator), 50
    x = rng.uniform(-2, 2, count, rows, 2)
    x0, x1 = x.unbind(-1)
    line = rng.uniform(-1, 1, count, 1) * x0 + rng.uniform(-0.5, 0.5, count, 1)
    wave = torch.sin(rng.uniform(1, 3, count, 1) * x0 + rng.uniform(0, 2 * math.pi, count, 1))
    above = x1 + 0.05 * rng.normal(count, rows) > line + rng.uniform(0, amplitude, count, 1) * wave
    return Tables(x, above.long(), int(rng.integer(20, 45)), torch.full((count,), 2))


def _standardize(values: Tensor) -> Tensor:  # [tables, rows, ...]
    return (values - values.mean(1, keepdim=True)) / (values.std(1, keepdim=True) + 1e-6)


def _sample_causal_graph(rng: Distributions, count: int, rows: int, nodes: int) -> Tensor:  # [tables, rows, nodes]
    """Sample each node as a noisy function of earlier ones. Tables differ in density, curvature and noise."""
    density, curvature = rng.log_uniform(0.15, 0.9, count, 1), rng.uniform(-0.2, 1, count, 1)
    noise = rng.log_uniform(0.08, 1.0, count, 1) * rng.log_uniform(0.5, 2, count, nodes)
    roots = rng.integer(1, nodes // 2, count, 1)
    values = rng.normal(count, rows, nodes)
    values = torch.where(rng.bernoulli(0.25, count, 1, nodes), _standardize(values.erf()), values)  # nearly uniform
    for node in range(1, nodes):
        edges = rng.normal(count, 2, node) * rng.bernoulli(density[..., None], count, 2, node)
        first, second = _standardize(values[..., :node] @ edges.mT).unbind(-1)  # [tables, rows] each
        shifted = first * rng.log_uniform(0.7, 3, count, 1) + rng.normal(count, 1) * 0.7
        mechanisms = torch.stack(
            [shifted.tanh(), shifted.relu(), shifted.abs(), shifted.sign(), shifted.sin(), shifted * second,
             torch.maximum(first, second), first.clamp(max=3).exp()]
        )  # fmt: skip
        nonlinear = mechanisms[rng.integer(0, len(mechanisms) - 1, count), torch.arange(count)]
        effect = _standardize(torch.where(rng.bernoulli(curvature, count, 1), nonlinear, first))
        exogenous = values[..., node]
        values[..., node] = torch.where(
            node < roots, exogenous, _standardize(effect + noise[:, node, None] * exogenous)
        )
    return values


def _distort_columns(rng: Distributions, values: Tensor) -> Tensor:  # [tables, rows, columns]
    """Make the marginals resemble real data: skewed, rounded to a few levels, or binary."""
    count, _, columns = values.shape
    shape = (count, 1, columns)
    skew = rng.uniform(0.2, 1.2, *shape) * torch.where(rng.bernoulli(0.8, *shape), 1, -1)
    skewed = torch.where(rng.bernoulli(0.3, *shape), _standardize((values.clamp(-4, 4) * skew).exp()), values)
    levels = (skewed * rng.log_uniform(0.5, 2.5, *shape) + rng.uniform(0, 1, *shape)).floor()
    binary = (values > 0.7 * rng.normal(*shape)).float()
    discrete = rng.bernoulli(rng.uniform(-0.3, 0.9, count, 1, 1), *shape)
    return _standardize(torch.where(discrete, torch.where(rng.bernoulli(0.45, *shape), binary, levels), skewed))


def sample_causal_tables(count: int, generator: Generator, max_classes: int = 10) -> Tables:
    """Sample features and label as nodes of a random causal graph. Row and column counts vary between calls."""
    rng = Distributions(generator)
    rows, columns = int(rng.log_uniform(40, 180)), int(rng.integer(1, 10))
    nodes = columns + 1 + int(rng.integer(1, 5))
    values = _sample_causal_graph(rng, count, rows, nodes)
    # The label is biased toward late nodes, which have parents; the features are any of the others.
    label_scores = torch.arange(nodes) / nodes + rng.uniform(0, 0.8, count, nodes)
    order = rng.uniform(0, 1, count, nodes).scatter(1, label_scores.argmax(1, keepdim=True), -1.0).argsort(1)
    values = values.take_along_dim(order[:, None], dim=2)
    target, features = values[..., 0], values[..., 1 : columns + 1]

    classes = torch.where(rng.bernoulli(0.55, count), 2, rng.log_uniform(3, max_classes + 1, count).long())
    unused = torch.arange(max_classes) >= classes[:, None]  # [tables, max_classes]
    class_weights = rng.log_uniform(1, 5, count, max_classes).masked_fill(unused, 0)
    ranks = (target.argsort(1).argsort(1) + 0.5) / rows
    ordered = torch.searchsorted(class_weights.cumsum(1) / class_weights.sum(1, keepdim=True), ranks)
    # Some tables are clusters instead: the class is a cause, and shifts the features.
    clustered = rng.bernoulli(0.3, count, 1)
    y = torch.where(clustered, ordered[:, rng.uniform(0, 1, rows).argsort()], ordered)
    centers = rng.normal(count, max_classes, columns) * rng.log_uniform(0.15, 2.5, count, 1, 1)
    centers = centers * rng.uniform(-0.3, 1.5, count, 1, columns).relu()
    features = _standardize(features + clustered[..., None] * centers.take_along_dim(y[..., None], dim=1))
    permutation = rng.uniform(0, 1, count, max_classes).masked_fill(unused, 2).argsort(1)
    context_rows = int(rows * rng.uniform(0.45, 0.8))
    return Tables(_distort_columns(rng, features), permutation.gather(1, y), context_rows, classes)


PRIORS: dict[str, Prior] = {
    "lines": partial(sample_boundary_tables, amplitude=0.0),
    "wavy": partial(sample_boundary_tables, amplitude=1.5),
    "causal": sample_causal_tables,
}

"""Runs network specs on the kernels or on PyTorch, in bounded memory."""

from tfm.runtime.context import Context
from tfm.runtime.networks import Encoder, InContextNetwork, InducedLayer, Predictor, TwoWayLayer, TwoWayNetwork
from tfm.runtime.standardization import compute_column_moments, standardize
from tfm_kernels.layers import Block, Head, Linear, Mlp, Norm, Norms, QueryScaling, Rope

__all__ = [
    "Block",
    "Context",
    "Encoder",
    "Head",
    "InContextNetwork",
    "InducedLayer",
    "Linear",
    "Mlp",
    "Norm",
    "Norms",
    "Predictor",
    "QueryScaling",
    "Rope",
    "TwoWayLayer",
    "TwoWayNetwork",
    "compute_column_moments",
    "standardize",
]

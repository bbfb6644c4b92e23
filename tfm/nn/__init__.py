"""Readable, trainable modules: the reference that the runtime is checked against."""

from tfm.nn.attention import Attention, QASSMax, RotaryEmbedding
from tfm.nn.blocks import InducedBlock, TransformerBlock, TwoWayBlock, learned_tokens, mlp

__all__ = [
    "Attention",
    "InducedBlock",
    "QASSMax",
    "RotaryEmbedding",
    "TransformerBlock",
    "TwoWayBlock",
    "learned_tokens",
    "mlp",
]

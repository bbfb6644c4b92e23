"""Network specs: plain data, built from the blocks of `tfm_kernels.layers`."""

from typing import NamedTuple

from torch import Tensor

from tfm.ops import flattening
from tfm_kernels.gpu.config_tables import pad_channels
from tfm_kernels.layers import Block, Head, Linear, Mlp, Norm


class InducedLayer(NamedTuple):
    points: Tensor  # [points, width]
    summary: Block  # the points attend to a column's context cells
    cell: Block  # every cell attends to the result


class Encoder(NamedTuple):
    """The column and row stages: from a table to one vector for each row."""

    values: Linear  # embeds the values of column c + offset, for each offset
    offsets: tuple[int, ...]
    labels: Linear  # embeds a context row's one-hot class, or its target if `classes` is 0
    classes: int
    column_layers: tuple[InducedLayer, ...]
    cls_tokens: Tensor  # [cls_tokens, width]
    row_blocks: tuple[Block, ...]
    row_norm: Norm | None = None
    upcasts_rows: bool = False  # `row_norm` outputs fp32

    @property
    def feature_count(self) -> int:
        """Input channels per cell: its values, its row's label, and a has-label flag."""
        return pad_channels(len(self.offsets) + self.labels.weight.shape[1] + 1)


class Predictor(NamedTuple):
    """The ICL stage: from row vectors to the query rows' outputs."""

    labels: Linear
    classes: int
    blocks: tuple[Block, ...]
    head: Head


class InContextNetwork(NamedTuple):
    """TabICL's architecture."""

    encoder: Encoder
    predictor: Predictor

    @property
    def row_width(self) -> int:
        return self.encoder.cls_tokens.numel()

    @property
    def outputs(self) -> int:
        return self.predictor.head.outputs


class TwoWayLayer(NamedTuple):
    feature_attention: Block  # within a row
    sample_attention: Block  # within a column, over the context rows


class TwoWayNetwork(NamedTuple):
    """TabPFN's first architecture."""

    features: Linear
    labels: Linear
    layers: tuple[TwoWayLayer, ...]
    decoder: Mlp

    @property
    def width(self) -> int:
        return self.features.weight.shape[0]

    @property
    def outputs(self) -> int:
        return self.decoder.down.weight.shape[0]


Network = InContextNetwork | TwoWayNetwork

flattening.register(Encoder, InContextNetwork, InducedLayer, Predictor, TwoWayLayer, TwoWayNetwork)

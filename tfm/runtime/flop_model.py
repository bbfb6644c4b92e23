"""A network's blocks by role: enough to count its FLOPs, but not to run it."""

from collections.abc import Iterator
from typing import NamedTuple

from tfm.runtime.networks import InContextNetwork, InducedLayer, Network, TwoWayLayer
from tfm.runtime.shapes import Shape
from tfm_kernels.layers import Block


class BlockCall(NamedTuple):
    block: Block
    sequences: int
    queries: int  # like the keys, of each sequence
    keys: int  # that are projected in this call
    cached_keys: int = 0

    @property
    def flops(self) -> int:
        """Of the GEMMs, without padding, softmax and QASSMax."""
        query_flops = self.block.count_query_flops(self.queries, self.keys + self.cached_keys)
        return self.sequences * (self.block.count_key_flops(self.keys) + query_flops)


class FlopModel(NamedTuple):
    column_layers: tuple[InducedLayer, ...] = ()
    cls_tokens: int = 0
    row_blocks: tuple[Block, ...] = ()
    icl_blocks: tuple[Block, ...] = ()
    two_way_layers: tuple[TwoWayLayer, ...] = ()
    trims_last_layer: bool = True  # the last layer skips unused outputs, as in tfm's runtime

    @classmethod
    def from_network(cls, network: Network) -> "FlopModel":
        if not isinstance(network, InContextNetwork):
            return cls(two_way_layers=network.layers)
        encoder = network.encoder
        return cls(encoder.column_layers, len(encoder.cls_tokens), encoder.row_blocks, network.predictor.blocks)

    def _create_sample_call(self, block: Block, sequences: int, shape: Shape, is_last: bool) -> BlockCall:
        queries = shape.query_rows if is_last and self.trims_last_layer else shape.rows
        return BlockCall(block, sequences, queries, shape.context_rows, shape.cached_rows)

    def list_block_calls(self, shape: Shape) -> Iterator[BlockCall]:
        columns, rows = shape.tables * shape.labelings * shape.columns, shape.tables * shape.rows
        for points, summary, cell in self.column_layers:
            if shape.context_rows:
                yield BlockCall(summary, columns, len(points), shape.context_rows)
                yield BlockCall(cell, columns, shape.rows, len(points))
            else:
                yield BlockCall(cell, columns, shape.rows, 0, cached_keys=len(points))
        length = self.cls_tokens + shape.columns
        for index, block in enumerate(self.row_blocks, start=1):
            yield BlockCall(block, rows, self.cls_tokens if index == len(self.row_blocks) else length, length)
        for index, block in enumerate(self.icl_blocks, start=1):
            yield self._create_sample_call(block, shape.tables, shape, is_last=index == len(self.icl_blocks))
        for index, (feature_attention, sample_attention) in enumerate(self.two_way_layers, start=1):
            is_last = index == len(self.two_way_layers)
            column_count = 1 if is_last and self.trims_last_layer else shape.columns + 1  # only the labels are read
            yield BlockCall(feature_attention, rows, column_count, shape.columns + 1)
            yield self._create_sample_call(sample_attention, shape.tables * column_count, shape, is_last)

    def count_flops(self, shape: Shape) -> int:
        return sum(call.flops for call in self.list_block_calls(shape))

"""Checksums of many tensors in one launch, which reads each byte once.

One program owns a chunk of one tensor, read from a table of addresses. The keys stay in registers. Each block of
32-bit words gives one sum, `sum(word[i] * key[i]) mod 2 ** 64`.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.gpu.launch import launch

BLOCKS_PER_PROGRAM = 8


class ChunkTable(NamedTuple):
    chunks: Tensor  # [chunks, 3] of int64: the address, the word count, and the index of the first sum
    block_count: int


@triton.jit
def checksum_kernel(chunks, keys, sums, BLOCK_WORDS: tl.constexpr):
    chunk = chunks + 3 * tl.program_id(0)
    words = tl.load(chunk).to(tl.pointer_type(tl.int32))
    word_count = tl.load(chunk + 1).to(tl.int32)
    first_sum = tl.load(chunk + 2)
    offsets = tl.arange(0, BLOCK_WORDS)
    multipliers = tl.load(keys + offsets)
    for block in range(tl.cdiv(word_count, BLOCK_WORDS)):
        indices = block * BLOCK_WORDS + offsets
        values = tl.load(words + indices, indices < word_count, 0).to(tl.int64)
        tl.store(sums + first_sum + block, tl.sum(values * multipliers))


def is_word_aligned(tensor: Tensor) -> bool:
    """Return whether the kernel can read `tensor`."""
    return tensor.is_contiguous() and tensor.data_ptr() != 0 and tensor.data_ptr() % 4 == tensor.nbytes % 4 == 0


@functools.lru_cache(16)  # a graph capture cannot upload a table, so it reuses an earlier call's
def create_chunk_table(extents: tuple[tuple[int, int], ...], block_words: int, device: torch.device) -> ChunkTable:
    """`extents` holds each tensor's address and byte count."""
    chunks, block_count, max_words = [], 0, BLOCKS_PER_PROGRAM * block_words
    for address, byte_count in extents:
        for first_word in range(0, byte_count // 4, max_words):
            word_count = min(max_words, byte_count // 4 - first_word)
            chunks.append((address + 4 * first_word, word_count, block_count))
            block_count += triton.cdiv(word_count, block_words)
    return ChunkTable(torch.tensor(chunks, dtype=torch.int64, device=device), block_count)


def compute_checksums(table: ChunkTable, keys: Tensor) -> Tensor:  # keys [block_words] -> [blocks], both of int64
    sums = keys.new_empty(table.block_count)
    arguments = {"chunks": table.chunks, "keys": keys, "sums": sums, "BLOCK_WORDS": len(keys)}
    launch(checksum_kernel, len(table.chunks), keys.device, {"num_warps": 8}, **arguments)
    return sums

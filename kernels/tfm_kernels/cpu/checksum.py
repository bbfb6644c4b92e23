"""A checksum of tensors' bits, at memory bandwidth. One job owns one tensor.

Within a block, each word is offset by a random key and its two halves are multiplied, as in UMAC's NH hash. A change
that is independent of the keys is missed with a probability of about 2 ** -32. A checksum that is linear in 64-bit
words is insufficient: any two flips of their top bits cancel.
"""

import array
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels.cpu.arguments import Packer, get_cpu_address
from tfm_kernels.cpu.executor import run_launches
from tfm_kernels.cpu.lanes import read_byte, read_integer, routine, write_integer
from tfm_kernels.cpu.launch import FLOPS_PER_BYTE, Jobs, pack_launch
from tfm_kernels.specs import flatten_spec

BLOCK_WORDS = 1024  # the keys of a block stay in L1
LOW_HALF = 2**32 - 1
ODD_MULTIPLIER = 0x2545F4914F6CDD1D

_KEYS = array.array("q", random.Random(0).randbytes(8 * BLOCK_WORDS))


class ChecksumArguments(NamedTuple):
    extents: int  # each tensor's address and byte count
    keys: int
    checksums: int


@routine
def checksum_kernel(arguments: ChecksumArguments, job: int) -> None:
    address, n_bytes = read_integer(arguments.extents, 2 * job), read_integer(arguments.extents, 2 * job + 1)
    keys, word_count = arguments.keys, n_bytes // 8
    checksum = 0  # all arithmetic wraps
    for start in range(0, word_count, BLOCK_WORDS):
        # Mix nonlinearly between blocks, so that their order matters and their changes cannot cancel.
        checksum = (checksum ^ ((checksum >> 32) & LOW_HALF)) * ODD_MULTIPLIER
        for index in range(min(BLOCK_WORDS, word_count - start)):
            word = read_integer(address, start + index) + read_integer(keys, index)
            checksum += (word & LOW_HALF) * ((word >> 32) & LOW_HALF) + word
    for index in range(8 * word_count, n_bytes):
        checksum = checksum * 257 + read_byte(address, index)
    write_integer(arguments.checksums, job, checksum)


def compute_checksums(tensors: Sequence[Tensor]) -> Tensor:  # [tensors] of int64
    flat = flatten_spec(tensors)
    if (extents := flat.buffers.get(checksum_kernel)) is None:
        if not all(tensor.is_contiguous() for tensor in tensors):  # a temporary copy's address must not be cached
            return compute_checksums([tensor.contiguous() for tensor in tensors])
        extents = array.array("q", [word for tensor in tensors for word in (get_cpu_address(tensor), tensor.nbytes)])
        flat.buffers[checksum_kernel] = extents
    checksums = torch.empty(len(tensors), dtype=torch.int64, device="cpu")
    arguments = ChecksumArguments(extents.buffer_info()[0], _KEYS.buffer_info()[0], checksums.data_ptr())
    jobs = Jobs(checksum_kernel, arguments, len(tensors), FLOPS_PER_BYTE * sum(extents[1::2]))
    run_launches([pack_launch(jobs, Packer(torch.float32, {}, {}))])
    return checksums

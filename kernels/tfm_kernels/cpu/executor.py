"""Runs a step's launches on PyTorch's threads, in one native call unless they are long.

Each thread claims jobs from an atomic counter; results do not depend on which thread runs a job. Kernels evict Python's
objects from the CPU cache, so returning to Python between small launches would cost as much as a launch.
"""

import array
import ctypes
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels.cpu.lanes import CACHE_LINE, fetch_add, parallelize, read_integer, routine, run_job, write_integer
from tfm_kernels.recorder import Recording

_CPU = torch.device("cpu")
# The words that precede each launch's arguments.
_THREADS, _KERNEL, _SCRATCH_BYTES, _JOBS_PER_CLAIM, _END_JOB, _NEXT_JOB, _ARGUMENT_WORDS, _HEADER_WORDS = range(8)


class Launch(NamedTuple):
    words: array.array  # the kernel's arguments
    pointers: list[tuple[int, Tensor]]  # the index of each word that is an address, and the tensor that it points into
    constants: list[Tensor]  # other words point into these
    kernel_address: int
    job_count: int
    threads: int
    scratch_bytes: int  # of each thread
    jobs_per_claim: int
    jobs_per_call: int  # per native call; Python checks for Ctrl-C only between calls


@routine
def _run_jobs(thread: int, end_thread: int, header: int, scratch: int) -> None:
    kernel, arguments = read_integer(header, _KERNEL), header + 8 * _HEADER_WORDS
    jobs_per_claim, end = read_integer(header, _JOBS_PER_CLAIM), read_integer(header, _END_JOB)
    thread_scratch = scratch + thread * read_integer(header, _SCRATCH_BYTES)
    start = fetch_add(header + 8 * _NEXT_JOB, jobs_per_claim)
    while start < end:
        for job in range(start, min(start + jobs_per_claim, end)):
            run_job(kernel, arguments, thread_scratch, job)
        start = fetch_add(header + 8 * _NEXT_JOB, jobs_per_claim)


_run_jobs_parallel = parallelize(_run_jobs)


@routine
def _execute_launches(
    header: int, launch_count: int, scratch: int, relocations: int, relocation_count: int, addresses: int
) -> None:
    """Add `addresses[slot]` to `header[index]` for each (index, slot) in `relocations`, then run the launches."""
    for pair in range(relocation_count):
        index, slot = read_integer(relocations, 2 * pair), read_integer(relocations, 2 * pair + 1)
        write_integer(header, index, read_integer(header, index) + read_integer(addresses, slot))
    for _ in range(launch_count):
        _run_jobs_parallel(0, read_integer(header, _THREADS), header, scratch)
        header += 8 * (_HEADER_WORDS + read_integer(header, _ARGUMENT_WORDS))


_run_native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(_execute_launches.address)  # this releases the GIL


class NativeExecutor:
    """Replays launches. One workspace holds the threads' scratch, followed by the temporaries."""

    def __init__(self, recording: Recording, slots: Mapping[int, int], slot_count: int) -> None:
        launches: list[Launch] = recording.launches
        self.constants = [launch.constants for launch in launches]
        self.workspace_bytes = max((launch.threads * launch.scratch_bytes for launch in launches), default=0)
        targets = {address: (slot, 0) for address, slot in slots.items()}  # address -> (slot, offset)
        for tensor in recording.temporaries:
            targets[tensor.data_ptr()] = slot_count, self.workspace_bytes
            self.workspace_bytes += -(-tensor.nbytes // CACHE_LINE) * CACHE_LINE

        self.words, self.relocations = array.array("q"), array.array("q")
        self.headers: list[tuple[int, range]] = []  # (word index, first job of each native call)
        for launch in launches:
            self.headers.append((len(self.words), range(0, launch.job_count, launch.jobs_per_call)))
            self.words.extend([launch.threads, launch.kernel_address, launch.scratch_bytes, launch.jobs_per_claim])
            self.words.extend([launch.job_count, 0, len(launch.words)])
            base = len(self.words)
            self.words.extend(launch.words)
            for index, tensor in launch.pointers:
                slot, offset = targets[tensor.data_ptr()]
                self.words[base + index] += offset - tensor.data_ptr()
                self.relocations.extend([base + index, slot])
        self.is_single_call = sum(launch.job_count / launch.jobs_per_call for launch in launches) <= 1

    def run(self, tensors: list[Tensor], addresses: list[int]) -> None:
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=_CPU)
        words, scratch = self.words[:], workspace.data_ptr()
        slot_addresses, words_address = array.array("q", [*addresses, scratch]), words.buffer_info()[0]
        relocations, launch_count = self.relocations, len(self.headers) if self.is_single_call else 0
        _run_native(
            words_address, launch_count, scratch, relocations.buffer_info()[0], len(relocations) // 2,
            slot_addresses.buffer_info()[0],
        )  # fmt: skip
        for header, first_jobs in () if self.is_single_call else self.headers:
            for first_job in first_jobs:
                words[header + _NEXT_JOB] = first_job
                words[header + _END_JOB] = min(first_job + first_jobs.step, first_jobs.stop)
                _run_native(words_address + 8 * header, 1, scratch, 0, 0, 0)


def run_launches(launches: list[Launch]) -> None:
    """Run the launches on the tensors that they were packed for."""
    addresses = list({tensor.data_ptr() for launch in launches for _, tensor in launch.pointers})
    slots = {address: slot for slot, address in enumerate(addresses)}
    NativeExecutor(Recording(launches, [], []), slots, len(slots)).run([], addresses)

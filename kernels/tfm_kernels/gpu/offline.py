"""Compiles recorded launches for a target GPU that need not be present, and analyzes the machine code."""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime import driver

from tfm_kernels.gpu.launch import Launch, Target
from tfm_kernels.gpu.register_check import disassemble, find_uninitialized_reads

TARGETS = {
    "sm_80": Target(80, 108),
    "sm_89": Target(89, 128),
    "sm_90": Target(90, 132),
    "sm_100": Target(100, 148),
    "sm_120": Target(120, 170),
}


class KernelStatistics(NamedTuple):
    registers: int
    spills: int  # instructions that touch local memory
    shared_bytes: int
    matrix_instructions: dict[str, int]
    is_serialized: bool  # ptxas could not overlap the wgmma instructions
    loops: list[Counter[str]]  # opcodes of each innermost loop that multiplies matrices, in program order
    uninitialized_reads: list[str]  # instructions that read an uninitialized register


class _StubDriver:
    """The subset of Triton's driver interface that compilation needs."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> str:
        return f"sm_{self.architecture}"  # Triton caches compiled kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0


def compile_launch(launch: Launch, target: Target) -> Any:
    """Compile the kernel that `launch` would run, specialized on the same strides and alignment."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1")
    previous = driver._active
    driver.set_active(_StubDriver(target.architecture))
    try:
        return launch.kernel.run(**launch.arguments, grid=(launch.programs,), warmup=True, **launch.options)
    finally:
        driver.set_active(previous)


def _run_command(*command: str | Path) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def _parse_listing(listing: str) -> tuple[list[str], list[Counter[str]]]:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    spans: list[tuple[int, int]] = []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z0-9_]+)(.*);", line):
            opcodes.append(instruction[1])
            jump = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1] == "BRA" and jump and jump[0] in labels:
                body = opcodes[labels[jump[0]] :]
                if "EXIT" not in body and any(opcode.endswith("MMA") for opcode in body):
                    spans.append((labels[jump[0]], len(opcodes)))
    innermost = [a for a in spans if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in spans)]
    return opcodes, [Counter(opcodes[start:end]) for start, end in innermost]


@functools.cache  # many cases launch the same kernel
def compute_statistics(kernel: Any) -> KernelStatistics:
    tools = triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as directory:
        cubin, ptx = Path(directory, "kernel.cubin"), Path(directory, "kernel.ptx")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = _run_command(tools.cuobjdump.path, "-res-usage", cubin)
        listing = disassemble(kernel)
        opcodes, loops = _parse_listing(listing)
        counts = Counter(opcodes)
        ptxas_log = ""
        has_wgmma = any(opcode.endswith("GMMA") for opcode in counts)
        if has_wgmma:
            ptx.write_text(kernel.asm["ptx"])
            ptxas_log = _run_command(get_ptxas(90).path, "-v", "--gpu-name=sm_90a", ptx, "-o", cubin)
    return KernelStatistics(
        registers=int(re.findall(r"REG:(\d+)", usage)[0]),
        spills=counts["LDL"] + counts["STL"],
        shared_bytes=kernel.metadata.shared,
        matrix_instructions={opcode: count for opcode, count in counts.items() if opcode.endswith("MMA")},
        is_serialized="serialized" in ptxas_log,
        loops=loops,
        uninitialized_reads=find_uninitialized_reads(listing) if has_wgmma else [],
    )

"""Finds reads of uninitialized uniform registers in machine code.

Triton 3.6's assembler (ptxas 12.8) builds some wgmma descriptors from such registers. The PTX is correct, so no
interpreter or emulator detects it; the GPU reads an invalid address, or returns wrong results.
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

_LINE = re.compile(r"\s+/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@\S+\s+)?(?P<name>[\w.]+)\s*(?P<operands>.*?)\s*;")
_LABEL = re.compile(r"\.L_x_\d+")


class _Instruction(NamedTuple):
    text: str
    reads: int  # bit mask of uniform registers
    writes: int
    target: str | None  # branch target label
    falls_through: bool


def _make_mask(first: int, count: int) -> int:
    return (2**count - 1) << first


def _parse_instruction(line: re.Match[str]) -> _Instruction:
    name, operands = line["name"], line["operands"]
    opcode = name.partition(".")[0]
    # The destination comes first, or after a predicate. Stores and copies start with a bracketed address instead.
    destination = (
        re.match(r"(?:U?P\w+, )?UR(\d+)\b(?!\])", operands) if opcode not in ("BAR", "BRA", "NANOSLEEP") else None
    )
    if destination and destination[0][0] != "U" and opcode not in ("ELECT", "R2UR"):
        destination = None
    if destination and destination[0].startswith("UP") and opcode != "ULOP3":
        destination = None
    width = 4 if ".128" in name else 2 if re.search(r"\.64|\.WIDE", name) else 1
    sources = operands[destination.end() :] if destination else operands
    reads = sum({_make_mask(int(number), 1) for number in re.findall(r"\bUR(\d+)", sources)})
    if descriptors := re.search(r"gdesc\[UR(\d+)\]", sources):
        # Two registers for each operand in shared memory. The left one may be in ordinary registers instead.
        left_is_shared = operands.split(", ")[1].startswith("gdesc")
        reads = _make_mask(int(descriptors[1]), 4) if left_is_shared else _make_mask(int(descriptors[1]) + 2, 2)
    label = _LABEL.search(operands) if opcode in ("BRA", "CALL") else None
    is_unconditional = not line["guard"] and "," not in operands and ".DIV" not in name
    is_terminator = is_unconditional and opcode in ("BRA", "EXIT", "RET")
    writes = _make_mask(int(destination[1]), width) if destination else 0
    return _Instruction(f"{line['address']} {name} {operands}", reads, writes, label and label[0], not is_terminator)


def find_uninitialized_reads(listing: str) -> list[str]:
    """Return the instructions of an `nvdisasm` listing that read a register which no path from the entry writes."""
    instructions: list[_Instruction] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[0]] = len(instructions)
        elif parsed := _LINE.match(line):
            instructions.append(_parse_instruction(parsed))

    written = {0: 0}  # per reachable instruction, the registers written before it on any path
    pending = [0]
    while pending:
        index = pending.pop()
        instruction, written_after = instructions[index], written[index] | instructions[index].writes
        successors = [index + 1] if instruction.falls_through else []
        if instruction.target in labels:
            successors.append(labels[instruction.target])
        for successor in successors:
            if successor < len(instructions) and (successor not in written or written_after & ~written[successor]):
                written[successor] = written.get(successor, 0) | written_after
                pending.append(successor)
    return [instructions[index].text for index in sorted(written) if instructions[index].reads & ~written[index]]


def disassemble(compiled: Any) -> str:
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)


@functools.cache
def check_registers(compiled: Any) -> None:
    if "wgmma" in compiled.asm["ptx"] and (reads := find_uninitialized_reads(disassemble(compiled))):
        raise RuntimeError(f"this Triton miscompiles it: {reads[0]} reads an uninitialized register")

"""The machine code of a library's kernels, from cuobjdump."""

import functools
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

LINE = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/ +(?:@\S+ +)?(?P<text>[A-Z][^;]*);")


@dataclass(frozen=True)
class Kernel:
    symbol: str
    name: str
    registers: int
    stack_bytes: int


@dataclass
class Code:
    instructions: dict[int, str]  # by address

    def __len__(self) -> int:
        return len(self.instructions)

    def count(self, opcode: str) -> int:
        return sum(bool(re.match(opcode, text)) for text in self.instructions.values())

    def innermost_loops_with(self, opcode: str) -> list["Code"]:
        """The stretches that a backward branch closes, that hold the opcode but no such loop."""
        loops = {}
        for end, text in self.instructions.items():
            if (branch := re.match(r"BRA.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < end:
                start = int(branch[1], 16)
                loop = Code({at: t for at, t in self.instructions.items() if start <= at <= end})
                if loop.count(opcode):
                    loops[start, end] = loop
        return [
            loop
            for (start, end), loop in loops.items()
            if sum(start <= first and last <= end for first, last in loops) == 1
        ]


def _dump(library: Path, sm: int, *options: str) -> str:
    command = ["cuobjdump", *options, "-arch", f"sm_{sm}", str(library)]
    # It warns of each wanted function in each file that lacks it.
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def kernels(library: Path, sm: int) -> list[Kernel]:
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", _dump(library, sm, "-res-usage"))
    names = subprocess.check_output(["c++filt", *(symbol for symbol, _, _ in found)], text=True)
    return [
        Kernel(symbol, name, int(registers), int(stack))
        for (symbol, registers, stack), name in zip(found, names.splitlines(), strict=True)
    ]


def disassemble(library: Path, sm: int, wanted: Iterable[Kernel]) -> dict[Kernel, Code]:
    by_symbol = {kernel.symbol: kernel for kernel in wanted}
    parts = _dump(library, sm, "-sass", "-fun", ",".join(by_symbol)).split("Function : ")[1:]
    return {
        by_symbol[part.split(maxsplit=1)[0]]: Code(
            {int(line["address"], 16): line["text"] for line in LINE.finditer(part)}
        )
        for part in parts
    }

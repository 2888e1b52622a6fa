"""The machine code of a library's kernels, from cuobjdump."""

import functools
import re
import subprocess
from dataclasses import dataclass

LINE = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/ +(?:@\S+ +)?(?P<text>[A-Z][^;]*);")


@dataclass
class Code:
    name: str
    code: dict[int, str]

    def count(self, opcode):
        return sum(bool(re.match(opcode, text)) for text in self.code.values())

    def innermost_loop_with(self, opcode):
        """The shortest stretch that a backward branch closes and that holds the opcode."""
        loops = []
        for end, text in self.code.items():
            if branch := re.match(r"BRA.*0x([0-9a-f]+)", text):
                start = int(branch[1], 16)
                loops.append(
                    Code(self.name, {a: t for a, t in self.code.items() if start <= a <= end})
                )
        return min((loop for loop in loops if loop.count(opcode)), key=lambda loop: len(loop.code))


def _dump(library, sm, *options):
    return subprocess.check_output(["cuobjdump", *options, "-arch", f"sm_{sm}", library], text=True)


@functools.cache
def _listing(library, sm):
    """Each kernel's symbol, readable name and bytes of stack."""
    found = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", _dump(library, sm, "-res-usage"))
    names = subprocess.check_output(["c++filt", *(symbol for symbol, _ in found)], text=True)
    return [
        (symbol, name, int(stack))
        for (symbol, stack), name in zip(found, names.splitlines(), strict=True)
    ]


def stack_bytes(library, sm):
    return {name: stack for _, name, stack in _listing(library, sm)}


def kernels_of(library, sm, pattern):
    """Disassembling is slow, so this takes only those whose names match."""
    names = {symbol: name for symbol, name, _ in _listing(library, sm) if re.search(pattern, name)}
    parts = _dump(library, sm, "-sass", "-fun", ",".join(names)).split("Function : ")[1:]
    return [
        Code(
            names[part.split(maxsplit=1)[0]],
            {int(m["address"], 16): m["text"] for m in LINE.finditer(part)},
        )
        for part in parts
    ]

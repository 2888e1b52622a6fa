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


@functools.cache
def kernels_of(library, sm):
    listing = subprocess.check_output(
        ["cuobjdump", "-sass", "-arch", f"sm_{sm}", library], text=True
    )
    kernels = []
    for part in listing.split("Function : ")[1:]:
        name = subprocess.check_output(["c++filt", part.split(maxsplit=1)[0]], text=True).strip()
        kernels.append(Code(name, {int(m["address"], 16): m["text"] for m in LINE.finditer(part)}))
    return kernels

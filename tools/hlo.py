"""Reads the optimised HLO of a program that was compiled for a GPU."""

import re
from typing import NamedTuple

from jax.stages import Compiled

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?: .*\n)+)\}", re.MULTILINE)
_LINE = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.MULTILINE)


class Instruction(NamedTuple):
    kind: str  # such as f16[8,32]{1,0}
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def target(self) -> str:
        found = re.search(r'custom_call_target="([^"]*)"', self.attributes)
        return found[1] if found else ""

    def callee(self, role: str = "calls") -> str:
        return str(re.findall(rf"\b{role}=%([^\s,]+)", self.attributes)[0])


Computation = dict[str, Instruction]


def computations(compiled: Compiled) -> dict[str, Computation]:
    """By name, each with its instructions by name. The entry comes last."""
    return {
        computation: {
            name: Instruction(kind, opcode, re.findall(r"%([^\s,]+)", operands), attributes)
            for name, kind, opcode, operands, attributes in _LINE.findall(text)
        }
        for computation, text in _COMPUTATION.findall(compiled.as_text() or "")
    }


def handlers(compiled: Compiled) -> set[str]:
    """The targets of the calls to voltur."""
    targets = (x.target for body in computations(compiled).values() for x in body.values())
    return {target for target in targets if target.startswith("voltur_")}


def matmuls(compiled: Compiled) -> list[tuple[str, ...]]:
    """For each cuBLAS call and each dot: which of the two it is, and its two operands' types."""
    return [
        ("dot" if x.opcode == "dot" else "cuBLAS", *(body[name].kind for name in x.operands[:2]))
        for body in computations(compiled).values()
        for x in body.values()
        if x.opcode == "dot" or x.target.startswith("__cublas")
    ]


def fused_with(compiled: Compiled, start: str = "voltur_") -> set[str]:
    """The opcodes in the fusions that hold a call whose target starts so."""
    bodies = computations(compiled)
    fusions = [x for body in bodies.values() for x in body.values() if x.opcode == "fusion"]
    called = {x.callee() for x in fusions}
    return {
        x.opcode
        for name, body in bodies.items()
        if name in called and any(x.target.startswith(start) for x in body.values())
        for x in body.values()
    }

"""What each hot kernel would ask of a V100 and a T4, from their machine code and a host build.

usage: python -m tools.cards [WORD...]. With no words, it rewrites the tables of docs/cards.md.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import voltur
from voltur._ops.matmul import routes
from voltur._runtime import dispatch, loader, terminal

from tools import hot_calls, sass

PAGE = Path(__file__).parent.parent / "docs/cards.md"


@dataclass(frozen=True)
class Card:
    name: str
    sm: int
    multiprocessors: int
    clock: float
    shared_bytes: int
    most_warps: int
    most_blocks: int
    dram_rate: float  # this and the clock are the data sheet's, which XLA's compiler is given
    l1_bytes: int  # for each SM and clock, and so is the next
    l2_bytes: int
    hmma_cycles: int  # in each of which one of a multiprocessor's four cores does 256 operations

    @property
    def rates(self) -> routes.Rates:
        return routes.RATES[self.sm]

    @property
    def cycles_a_second(self) -> float:
        """Of all SMs, at the clock that the sustained float32 rate implies."""
        return self.rates.float32_flops / 128


CARDS = (
    Card("T4", 75, 40, 1.59e9, 64 << 10, 32, 16, 320e9, 64, 23, 8),
    Card("V100", 70, 80, 1.53e9, 96 << 10, 64, 32, 900e9, 124, 23, 2),
)
# The opcodes of each unit, and the cycles for which one of them occupies it.
UNITS = {
    "float": (r"F(FMA|ADD|MUL)|IMAD|H(ADD|MUL|FMA)2", 2),
    "integer": (
        r"I(ADD|SETP|MNMX|ABS)|F(MNMX|SETP|SEL)|LOP|PRMT|SEL|SHF\.|LEA|MOV|PLOP|[PR]2[RP]",
        2,
    ),
    "special": (r"MUFU|F2[FI]|I2F|POPC|FLO", 8),
}


@dataclass(frozen=True)
class Launch:
    """The counts are the whole grid's; ffi/host/meter.h makes them."""

    card: Card
    call: str
    kernel: sass.Kernel
    loop: sass.Code  # the innermost with the most products, if there is one
    threads: int
    shared_bytes: int
    operations: float
    shared_passes: float
    conflict_passes: float
    global_passes: float
    l2_bytes: float
    dram_bytes: float

    @property
    def resident_warps(self) -> int:
        """Each core has 16,384 registers. They, and shared memory, are dealt in units of 256."""
        card, warps = self.card, self.threads // 32
        by_registers = 4 * (64 // -(-self.kernel.registers // 8))
        by_memory = card.shared_bytes // 256 // max(-(-self.shared_bytes // 256), 1)
        return warps * min(min(by_registers, card.most_warps) // warps, by_memory, card.most_blocks)

    @property
    def conflict_share(self) -> float:
        return self.conflict_passes / max(self.shared_passes, 1)

    def bounds(self) -> dict[str, float]:
        """The seconds that each limit would take if it were the only one."""
        card, cycles_a_second = self.card, self.card.cycles_a_second
        passes = self.shared_passes + self.global_passes
        bounds = {
            "DRAM": self.dram_bytes / card.rates.bytes,
            "L2": self.l2_bytes / card.l2_bytes / cycles_a_second,
            "L1": passes * 128 / card.l1_bytes / cycles_a_second,
            "tensor": self.operations / card.rates.tensor_flops,
        }
        if tensor_cycles := self.loop.count("HMMA") * card.hmma_cycles:
            cycles = {unit: self.loop.count(ops) * cost for unit, (ops, cost) in UNITS.items()}
            for unit, count in (cycles | {"issue": len(self.loop)}).items():
                bounds[unit] = self.operations / 1024 / cycles_a_second * count / tensor_cycles
        return bounds


def _metered(
    card: Card, calls: Mapping[str, hot_calls.Call], dram: bool
) -> Iterator[tuple[str, str, dict[str, float]]]:
    """For each launch: its call, its kernel's symbol and its counts."""
    name = f"sm{card.sm}-host"
    path = loader.find(dispatch.LIBRARIES[name])
    table = (line.split() for line in subprocess.check_output(["nm", path], text=True).splitlines())
    symbols = {int(row[0], 16): row[2] for row in table if len(row) == 3}
    meter = ctypes.CDLL(str(path)).voltur_meter
    for call, (function, args) in calls.items():
        with tempfile.NamedTemporaryFile() as log, jax.default_device(jax.devices("cpu")[0]):
            meter(log.name.encode(), dram)
            try:
                jax.block_until_ready(jax.jit(partial(function, implementation=name))(*args))
            finally:
                meter(b"", False)
            for counts in map(json.loads, log):
                yield call, symbols[counts.pop("address")], counts


def launches(card: Card, words: Sequence[str] = (), dram: bool = True) -> list[Launch]:
    """Of the hot calls. Without `dram` this is quick, and counts each block as if it were alone."""
    calls = hot_calls.calls().items()
    chosen = {name: x for name, x in calls if not words or any(word in name for word in words)}
    return launches_of(card, chosen, dram)


def launches_of(card: Card, calls: Mapping[str, hot_calls.Call], dram: bool = True) -> list[Launch]:
    library, metered = voltur.library_path(card.sm), list(_metered(card, calls, dram))
    kernels = {kernel.symbol: kernel for kernel in sass.kernels(library, card.sm)}
    code = sass.disassemble(library, card.sm, {kernels[symbol] for _, symbol, _ in metered})

    def main_loop(symbol: str) -> sass.Code:
        loops = code[kernels[symbol]].innermost_loops_with("HMMA")
        return max(loops, key=lambda loop: loop.count("HMMA"), default=sass.Code({}))

    return [
        Launch(card, call, kernels[symbol], main_loop(symbol), **counts)  # type: ignore[arg-type]
        for call, symbol, counts in metered
    ]


def short_name(kernel: sass.Kernel) -> str:
    return str(re.findall(r"(\w+)_kernel", kernel.name)[0]).removeprefix("attention_")


def render(found: Sequence[Launch]) -> str:
    header = ["Call", "Kernel", "Registers", "Shared KB", "Warps", "Main loop", "Conflicts"]
    header += ["L2 MB", "DRAM MB", "Estimated ms", "Next"]
    rows = []
    for launch in found:
        first, second = sorted(launch.bounds().items(), key=lambda bound: -bound[1])[:2]
        opcodes = ["", "HMMA", *(ops for ops, _ in UNITS.values()), "LD[SG]|ST[SG]|SHFL"]
        rows.append(
            [
                *(launch.call, short_name(launch.kernel), str(launch.kernel.registers)),
                *(f"{launch.shared_bytes / 1024:.0f}", str(launch.resident_warps)),
                " ".join(str(launch.loop.count(op)) for op in opcodes) if launch.loop else "-",
                f"{launch.conflict_share:.0%}",
                *(f"{size / 1e6:.0f}" for size in (launch.l2_bytes, launch.dram_bytes)),
                *(f"{1e3 * seconds:.2f} {limit}" for limit, seconds in (first, second)),
            ]
        )
    return terminal.table(header, rows) + "\n"


if __name__ == "__main__":
    for each in CARDS:
        text = render(launches(each, sys.argv[1:]))
        print(f"{each.name}: estimates, not measurements\n\n{text}")
        if not sys.argv[1:]:
            PAGE.write_text(
                re.sub(rf"(<!-- {each.name} -->\n)(\|.*\n)*", rf"\g<1>{text}", PAGE.read_text())
            )

"""Each op's time and temporary memory at a usual size, and how they grow at ten times that size.

usage: python -m tools.growth [IMPLEMENTATION...]. It needs a GPU with 16 GB.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
from voltur._bench import (
    alphafold_workloads,
    framework_workloads,
    matmul_workloads,
    mhc_workloads,
    paged_workloads,
    program_workloads,
    workloads,
)
from voltur._bench.problem import Problem
from voltur._bench.timing import cost
from voltur._runtime import dispatch, terminal
from voltur._testing.transformer import Transformer


@dataclass(frozen=True)
class Series:
    name: str
    make: Callable[[int], Problem]
    usual: int
    work: int = 10  # times as much at ten times the size


SERIES = [
    Series("attention Nx4x384x32", lambda n: workloads.attention(n, 4, 384, 32), 384),
    Series(
        "causal attention 1x16xNx64, f+b",
        lambda n: workloads.causal_attention(1, 16, n, 64, backward=True),
        4096,
        work=100,
    ),
    Series("layer norm Nx128", lambda n: workloads.layer_norm(n, 128), 768**2),
    Series(
        "gated projection Nx128 to 256", lambda n: workloads.gated_dual_proj(n, 128, 256), 384**2
    ),
    Series(
        "transition Nx128 to 512",
        lambda n: alphafold_workloads.module("transition", n, 128, 512),
        384**2,
    ),
    Series("morpho attention 16xNx256", lambda n: mhc_workloads.morpho(16, n, 256), 1024, work=100),
    Series("mHC pre Nx4x4096", lambda n: mhc_workloads.pre(n, 4, 4096), 4096),
    Series("mHC post Nx4x4096", lambda n: mhc_workloads.post(n, 4, 4096), 4096),
    Series("paged attention, decoding 1xN", lambda n: paged_workloads.paged(1, n), 65536),
    Series("latent attention, decoding Nx4096", lambda n: paged_workloads.latent(n, 4096), 32),
    Series(
        "attention 1x16xNx64, 8 segments, f+b",
        lambda n: framework_workloads.causal("8 segments", 64, backward=True, shape=(1, n, 16)),
        2048,
        work=100,
    ),
    Series("attention, decoding Nx4096", framework_workloads.decoding, 8),
    Series(
        "matmul Nx2048x2048, bfloat16",
        lambda n: matmul_workloads.matmul("rd,dc->rc", "bfloat16", r=n, d=2048, c=2048),
        8192,
    ),
    Series("quantised Nx4096x14336, int4", lambda n: matmul_workloads.quantized(n, 4, 128), 8),
    Series(
        "accelerated encoder Nx197x768, float32",
        lambda n: program_workloads.program(
            Transformer(n, 197, 768, 12, 12, 2048, 2, "encoder"), "float32"
        ),
        32,
    ),
]


def measure(series: Series, implementation: str) -> list[tuple[float, float]]:
    """Seconds and megabytes, at the usual size and at ten times it."""
    problems = (series.make(times * series.usual) for times in (1, 10))
    return [cost(partial(p.function, implementation=implementation), p.args)[:2] for p in problems]


def render(all_series: list[Series], implementation: str) -> str:
    rows = []
    for series in all_series:
        (seconds, megabytes), (longer, more) = measure(series, implementation)
        times = f"{1e3 * seconds:.3f}", f"{series.work}x", f"{longer / seconds:.1f}x"
        rows.append([series.name, str(series.usual), *times, f"{megabytes:.1f}", f"{more:.1f}"])
    header = ["Workload", "N", "ms", "Work at 10 N", "Time at 10 N", "MB", "MB at 10 N"]
    return terminal.table(header, rows)


if __name__ == "__main__":
    for library in dispatch.prepare_each(sys.argv[1:]):
        print(
            f"{library.name} on {jax.devices()[0].device_kind}\n\n{render(SERIES, library.name)}\n"
        )

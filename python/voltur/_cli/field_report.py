"""The lines that end `voltur bench`, for a bug report. They hold no path and no host's name."""

import math
import platform
import statistics
from collections.abc import Mapping
from typing import Any

from voltur._bench.problem import LEGACY
from voltur._cli import machine

# The first workload that ran with each of these starts gets a line.
HEADLINES = (
    *("program with attention, decoder", "program with attention, decoding", "Evoformer block"),
    *("attention ", "causal attention", "matmul ", "paged attention, decoding", "quantised"),
)


def _speedup(figures: Mapping[str, Any]) -> float | None:
    found: float | None = figures["speedup"].get("XLA", figures["speedup"].get(LEGACY))
    return found


def _line(workload: str, figures: Mapping[str, Any]) -> str:
    against = f", {speedup:.2f}x XLA" if (speedup := _speedup(figures)) else ""
    return f"  {workload}: {figures['ms']:.3f} ms{against}, error {figures['error']:.0e}"


def _library(name: str, rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    speedups = {workload: x for workload, figures in rows.items() if (x := _speedup(figures))}
    mean = (
        f", {statistics.geometric_mean(speedups.values()):.2f}x XLA on average" if speedups else ""
    )
    firsts = (next((x for x in rows if x.startswith(start)), None) for start in HEADLINES)
    slowest = sorted(speedups, key=speedups.__getitem__)[:2]
    worst = max(rows, key=lambda x: math.inf if math.isnan(rows[x]["error"]) else rows[x]["error"])
    shown = dict.fromkeys(filter(None, [*firsts, *slowest, worst]))
    return [f"{name}: {len(rows)} workloads{mean}", *(_line(x, rows[x]) for x in shown)]


def render(report: Mapping[str, Any], failures: Mapping[str, str]) -> str:
    """Besides the headlines, it shows the two least speedups and the largest error."""
    here, ceilings = machine.inspect(), report["ceilings"]
    plugins = ", ".join(f"CUDA {cuda} plugin {version}" for cuda, version in here.plugins.items())
    libraries: dict[str, dict[str, Any]] = {}
    for workload, row in report["results"].items():
        for name, figures in row["voltur"].items():
            libraries.setdefault(name, {})[workload] = figures
    return "\n".join(
        [
            "To report these figures, paste the lines below. A V100's and a T4's are most welcome.",
            "```",
            f"{report['device']}, driver {here.driver or 'none'}, {report['date']}",
            f"voltur {report['voltur']}, jax {report['jax']}, {plugins or 'no CUDA plugin'}, "
            f"cuDNN {here.cudnn.version if here.cudnn else 'none'}, "
            f"Python {platform.python_version()}",
            f"Copy {ceilings['copy_bytes_per_second'] / 1e9:.0f} GB/s, "
            f"float16 matmul {ceilings['matrix_flops'] / 1e12:.1f} TFLOP/s",
            *(line for name, rows in libraries.items() for line in _library(name, rows)),
            *(f"Failed: {workload}: {cause[:120]}" for workload, cause in failures.items()),
            "```",
        ]
    )

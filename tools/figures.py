"""Rewrites the tables of docs/performance.md and the README's chart from docs/bench.json."""

import json
import re
from pathlib import Path
from typing import Any

from voltur._bench.problem import LEGACY
from voltur._runtime import terminal

DOCS = Path(__file__).parent.parent / "docs"
# A table follows a comment with the start of its workloads' names, and optionally ", copy" for
# shares of the bandwidth beside the times, or ", memory" for megabytes in their place.
TABLE = re.compile(r"(<!-- bench: (?P<start>.*?)(?:, (?P<kind>copy|memory))? -->\n)(?:\|.*\n)*")
CHARTED = {
    "program with attention, decoder 4x2048x2048, gradient, bfloat16": "Decoder, with gradients",
    "program with attention, encoder 32x197x768, float32": "Encoder",
    "program with attention, decoding 1B on 2048 keys, bfloat16": "Decoding, batch 1",
    "Evoformer block 384x512": "Evoformer block",
    "attention 384x4x384x32": "Pair attention",
    "triangle attention 384x128": "Triangle attention",
    "triangle multiplication 384x128": "Triangle multiplication",
    "transition 147456x128 to 512": "Pair transition",
    "causal attention 4x16x4096x64": "Causal attention",
    "causal attention 4x16x4096x64, f+b": "Causal attention, with gradients",
    "paged attention, decoding 32x4096": "Paged decoding",
    "morpho attention 16x1024x256": "Morpho attention",
    "gated projection 589824x128 to 256": "Gated projection",
    "mHC pre 8192x4x4096": "mHC pre",
    "layer norm 589824x128": "Layer norm",
}


def measured() -> dict[str, Any]:
    report: dict[str, Any] = json.loads((DOCS / "bench.json").read_text())
    return report


def _card(report: dict[str, Any]) -> str:
    return str(report["device"].split()[1])


def _table(report: dict[str, Any], start: str, kind: str | None) -> str:
    chosen = {name: row for name, row in report["results"].items() if re.match(start, name)}
    if not chosen:
        raise ValueError(f"no measured workload starts with {start!r}")
    libraries = list(dict.fromkeys(name for row in chosen.values() for name in row["voltur"]))
    peers = sorted({name for row in chosen.values() for name in row["peer_ms"]}, key=str.lower)

    unit, digits = ("temporary_mb", 0) if kind == "memory" else ("ms", 3)

    def ours(figures: dict[str, float] | None) -> str:
        if figures is None:
            return "-"
        share = f" ({figures['share_of_copy_bandwidth']:.0%})" if kind == "copy" else ""
        return f"{figures[unit]:.{digits}f}{share}"

    rows = [
        [
            name,
            *(ours(row["voltur"].get(library)) for library in libraries),
            *(f"{x:.{digits}f}" if (x := row[f"peer_{unit}"].get(peer)) else "-" for peer in peers),
        ]
        for name, row in chosen.items()
    ]
    return terminal.table([f"On an {_card(report)}", *libraries, *peers], rows) + "\n"


def with_tables(page: str, report: dict[str, Any]) -> str:
    return TABLE.sub(lambda m: m[1] + _table(report, m["start"], m["kind"]), page)


def draw_chart(report: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    speedups = {}
    for name, label in CHARTED.items():
        over = report["results"][name]["voltur"]["sm75"]["speedup"]
        speedups[label] = over.get(LEGACY) or over["XLA"]
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(speedups), list(speedups.values())), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Times as fast as XLA, with the sm75 library on an {_card(report)}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "voltur"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    figures, manual = measured(), DOCS / "performance.md"
    manual.write_text(with_tables(manual.read_text(), figures))
    draw_chart(figures, DOCS / "speed.svg")

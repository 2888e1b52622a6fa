"""`voltur bench`: our kernels beside XLA and the installed peers, in one run."""

import datetime
import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import voltur
from voltur._bench import timing
from voltur._bench.matmul_workloads import SURVEY
from voltur._bench.problem import COMPILER_OPTIONS, Call, Problem
from voltur._bench.workloads import WORKLOADS
from voltur._cli import demo, field_report
from voltur._runtime import dispatch, terminal

COPY_BYTES = 2**30
MATRIX_SIZE = 8192


def _fastest(peer: str, calls: Sequence[Call]) -> tuple[float, float] | None:
    costs = []
    for function, args in calls:
        try:
            costs.append(timing.cost(function, args, **COMPILER_OPTIONS.get(peer, {}))[:2])
        except Exception as error:  # XLA's logits outgrow a 16 GB card, and peers fail in many ways
            print(f"\n{peer} failed: {str(error).partition(chr(10))[0]}", file=sys.stderr)
    return min(costs, default=None)


def _measure(problem: Problem, names: Sequence[str], ceilings: dict[str, float]) -> dict[str, Any]:
    peers = {peer: _fastest(peer, calls) for peer, calls in problem.peers.items()}
    ours = {}
    for name in names:
        peers |= {
            f"{name}, {label}": _fastest(label, [(functools.partial(f, implementation=name), args)])
            for label, (f, args) in problem.own_peers.items()
        }
        function = functools.partial(problem.function, implementation=name)
        seconds, megabytes, compiled = timing.cost(function, problem.args)
        output = compiled(*problem.args)
        moved = sum(x.nbytes for x in jax.tree.leaves((problem.args, output)))
        ours[name] = {
            "ms": 1e3 * seconds,
            "temporary_mb": megabytes,
            "speedup": {peer: cost[0] / seconds for peer, cost in peers.items() if cost},
            "share_of_copy_bandwidth": moved / seconds / ceilings["copy_bytes_per_second"],
            "share_of_matrix_rate": problem.operations / seconds / ceilings["matrix_flops"],
            "error": problem.error(output),
        }
    return {
        "peer_ms": {peer: cost and 1e3 * cost[0] for peer, cost in peers.items()},
        "peer_temporary_mb": {peer: cost and cost[1] for peer, cost in peers.items()},
        "voltur": ours,
    }


def _worth_timing(workload: str, names: Sequence[str]) -> list[str]:
    """Ampere and newer only emulate the instruction that sm70's attention is made of."""
    attends = "attention" in workload or "Evoformer" in workload
    emulated = attends and (voltur.compute_capability() or 0) >= 80
    return [name for name in names if not (emulated and name == "sm70")]


def render(report: dict[str, Any]) -> str:
    peers = list(dict.fromkeys(p for row in report["results"].values() for p in row["peer_ms"]))
    rows = []
    for workload, row in report["results"].items():
        for name, ours in row["voltur"].items():
            against = [
                f"{ours['speedup'][p]:.2f}x ({row['peer_ms'][p]:.3f})"
                if p in ours["speedup"]
                else "-"
                for p in peers
            ]
            copy, matrix = ours["share_of_copy_bandwidth"], ours["share_of_matrix_rate"]
            shares = [f"{copy:.0%}", f"{matrix:.0%}" if matrix else "-"]
            rows.append(
                [workload, name, f"{ours['ms']:.3f}", *against, *shares, f"{ours['error']:.1e}"]
            )
    header = [
        "Workload",
        "Library",
        "ms",
        *(f"vs {p} (ms)" for p in peers),
        "Copy",
        "Matrix",
        "Error",
    ]
    ceilings = report["ceilings"]
    return (
        f"{report['device']}, jax {report['jax']}, voltur {report['voltur']}. "
        f"Copy: {ceilings['copy_bytes_per_second'] / 1e9:.0f} GB/s. "
        f"Matrix: {ceilings['matrix_flops'] / 1e12:.0f} TFLOP/s.\n\n{terminal.table(header, rows)}"
    )


def select(words: Sequence[str]) -> list[str]:
    for word in words:
        if not any(word in name for name in WORKLOADS):
            raise ValueError(f"no workload's name holds {word!r}; see `voltur bench --list`")
    if not words:
        return [name for name in WORKLOADS if not name.startswith(SURVEY)]
    return [name for name in WORKLOADS if any(word in name for word in words)]


def main(words: Sequence[str], implementations: Sequence[str], json_path: str | None) -> int:
    workloads = select(words)
    names = [library.name for library in dispatch.prepare_each(implementations)]
    if json_path not in (None, "-"):
        Path(json_path).open("a").close()  # fail now rather than after the run
    ceilings = {
        "copy_bytes_per_second": timing.copy_bandwidth(COPY_BYTES),
        "matrix_flops": timing.matrix_rate(MATRIX_SIZE),
    }
    report: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "voltur": voltur.__version__,
        "ceilings": ceilings,
        "results": {},
    }
    failures: dict[str, str] = {}
    for workload in terminal.progress(workloads):
        try:
            timed = _worth_timing(workload, names)
            report["results"][workload] = _measure(WORKLOADS[workload](), timed, ceilings)
        except ImportError as cause:
            print(f"\nSkipped {workload} ({cause}). Run:\n  {demo.INSTALL}", file=sys.stderr)
            continue
        except jax.errors.JaxRuntimeError as error:  # most likely the card's memory
            failures[workload] = str(error).partition("\n")[0]
            continue
        if json_path not in (None, "-"):  # each time, so that a run cut short loses nothing
            Path(json_path).write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1) if json_path == "-" else render(report))
    summary = field_report.render(report, failures)
    print(f"\n{summary}", file=sys.stderr if json_path == "-" else sys.stdout)
    return int(bool(failures))

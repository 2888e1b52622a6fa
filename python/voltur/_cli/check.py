"""`voltur check`: every op and its gradients on this machine's GPU, against float64."""

import sys
from collections.abc import Sequence

import jax
import numpy as np

from voltur._runtime import dispatch, terminal
from voltur._testing.comparison import Sample, shares_of_tolerance
from voltur._testing.samples import samples


def _worst(sample: Sample, name: str) -> float:
    """The largest error of any result or gradient, as a share of its tolerance."""
    result, cotangent, gradients = sample.expected()
    actual = jax.jit(sample.program(name, sample.differentiable))(sample.arrays, cotangent)
    shares = shares_of_tolerance(actual, result, gradients, sample.tolerances)
    return float(np.max(list(shares.values())))


def main(implementations: Sequence[str]) -> int:
    cases, rows = samples(), []
    for library in dispatch.prepare_each(implementations):
        device = jax.local_devices(backend=library.platform)[0]
        print(f"{library.name} on {device.device_kind}, jax {jax.__version__}")
        for label in terminal.progress(list(cases)):
            try:
                with jax.default_device(device):
                    share = _worst(cases[label], library.name)
            except RuntimeError as failure:  # Unsupported, or a launch that failed
                print(f"\n{label}: {failure}", file=sys.stderr)
                share = float("nan")
            rows.append([label, library.name, f"{share:.0%}", "ok" if share <= 1 else "FAILED"])
    print(terminal.table(["Case", "Library", "Error, of the tolerance", "Result"], rows))
    failures = sum(row[-1] != "ok" for row in rows)
    print(
        f"{failures} of {len(rows)} cases FAILED." if failures else f"All {len(rows)} cases pass."
    )
    return int(failures > 0)

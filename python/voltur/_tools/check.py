"""`voltur check`: every op on this machine's GPU, against float64."""

import functools
import sys
from collections.abc import Sequence

import jax

import voltur
from voltur import _dispatch
from voltur._tools import oracle, terminal
from voltur._tools.samples import Sample, samples


def _error(sample: Sample, name: str) -> tuple[float, bool]:
    """The largest error of any result, and whether each is within its tolerance."""
    op = functools.partial(getattr(voltur, sample.op), implementation=name, **sample.options)
    actual = jax.tree.leaves(jax.jit(op)(*sample.args))
    expected = jax.tree.leaves(getattr(oracle, sample.op)(*sample.args, **sample.options))
    errors = [oracle.relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    limits = [oracle.TOLERANCE[x.dtype.name] for x in actual]
    return max(errors), all(e <= limit for e, limit in zip(errors, limits, strict=True))


def main(implementations: Sequence[str]) -> int:
    cases, rows = samples(), []
    for library in _dispatch.prepare_each(implementations):
        device = jax.local_devices(backend=library.platform)[0]
        print(f"{library.name} on {device.device_kind}, jax {jax.__version__}")
        for label in terminal.progress(list(cases)):
            try:
                with jax.default_device(device):
                    error, passed = _error(cases[label], library.name)
            except RuntimeError as failure:  # Unsupported, or a launch that failed
                print(f"\n{label}: {failure}", file=sys.stderr)
                error, passed = float("nan"), False
            rows.append([label, library.name, f"{error:.1e}", "ok" if passed else "FAILED"])
    print(terminal.table(["Case", "Library", "Error against float64", "Result"], rows))
    failures = sum(row[-1] != "ok" for row in rows)
    print(
        f"{failures} of {len(rows)} cases FAILED." if failures else f"All {len(rows)} cases pass."
    )
    return int(failures > 0)

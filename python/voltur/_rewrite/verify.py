"""`voltur run --verify`: each replaced site both ways, on the program's own data."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from voltur._rewrite import target
from voltur._runtime import call, terminal

_Site = tuple[str, str, str, str]


class Verification:
    def __init__(self) -> None:
        self._errors: dict[_Site, tuple[int, float]] = {}  # the calls, and the worst
        self._lock = threading.Lock()

    def _record(self, site: _Site, error: Any) -> None:
        with self._lock:
            calls, worst = self._errors.get(site, (0, 0.0))
            self._errors[site] = calls + 1, max(worst, float(error))

    @call.usual_promotion()
    def compare(self, kind: str, shape: Sequence[int], ours: Any, own: Any) -> None:
        """By relative L2 distance, which is infinite if an entry is finite in only one."""
        pair = jax.lax.stop_gradient((ours, own))
        for x, y in zip(*map(jax.tree.leaves, pair), strict=True):
            site = target.source_line(), kind, "x".join(map(str, shape)), x.dtype.name
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
            finite = jnp.isfinite(y)
            amax = jnp.maximum(jnp.abs(jnp.where(finite, y, 0)).max(), 1e-30)
            distance, size = (jnp.square(jnp.where(finite, z / amax, 0)).sum() for z in (x - y, y))
            error = jnp.sqrt(distance / jnp.maximum(size, 1))
            error = jnp.where((jnp.isfinite(x) == finite).all(), error, math.inf)
            jax.debug.callback(functools.partial(self._record, site), error)

    def report(self) -> str:
        jax.effects_barrier()
        jax.block_until_ready([x for x in jax.live_arrays() if not x.is_deleted()])
        if not self._errors:
            return "No site was replaced, so there was nothing to verify."
        ranked = sorted(self._errors.items(), key=lambda item: -item[1][1])
        rows = [[*site, str(calls), f"{worst:.1e}"] for site, (calls, worst) in ranked]
        return terminal.table(["Line", "Op", "Shape", "Dtype", "Calls", "Worst error"], rows)

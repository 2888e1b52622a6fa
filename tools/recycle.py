"""Times one recycle of ColabFold's monomer model in float16, with random parameters.

usage: python -m tools.recycle RESIDUES WAY..., each a library, "Pallas" or "XLA". It needs a GPU.
"""

import contextlib
import importlib
import sys

import jax
import voltur
from voltur._bench import timing
from voltur._runtime import terminal

network = importlib.import_module("tests.clients.network")


def cost(residues: int, way: str) -> tuple[float, float]:
    """Seconds, and megabytes of temporary memory."""
    rows, extra, templates = network.DEPTHS["monomer"]
    batch = network.features("monomer", residues, 0, rows, extra, templates)
    args = jax.device_put(network.arguments("monomer", batch, rows, extra))
    jax.clear_caches()
    with contextlib.nullcontext() if way in ("Pallas", "XLA") else voltur.colabfold.install(way):
        return timing.cost(network.network("monomer", rows, extra, True, way != "XLA").apply, args)[
            :2
        ]


if __name__ == "__main__":
    costs = {way: cost(int(sys.argv[1]), way) for way in sys.argv[2:]}
    cells = [f"{1e3 * seconds:,.0f} ms, {size:,.0f} MB" for seconds, size in costs.values()]
    print(terminal.table([jax.devices()[0].device_kind, *costs], [[sys.argv[1], *cells]]))

"""The benchmark's Evoformer blocks."""

from functools import cache, partial
from typing import Any

import jax

import voltur
from voltur._tools.problem import Problem


def evoformer(residues: int, rows: int, dtype: str = "float16", gradient: bool = False) -> Problem:
    from voltur._tools.evoformer import Evoformer  # which needs AlphaFold2's code

    model = Evoformer(residues, rows)
    args = model.arguments(dtype)

    def ours(*args: Any, implementation: str) -> Any:
        with voltur.colabfold.install(implementation):
            return model.function(dtype, True, gradient)(*args)

    @cache
    def expected() -> Any:
        return jax.device_get(model.compile("float32", gradient=gradient)[0]())

    peers = {"XLA": [(model.function(dtype, False, gradient), args)]}
    if not gradient and (voltur.compute_capability() or 0) >= 80:
        peers["Pallas"] = [(model.function(dtype, True), args)]
    return Problem(ours, args, peers, 0, lambda output: model.error(output, expected()))


WORKLOADS = {
    "Evoformer block 384x512": partial(evoformer, 384, 512),
    "Evoformer block 768x512": partial(evoformer, 768, 512),
    "Evoformer block 384x512, bfloat16": partial(evoformer, 384, 512, "bfloat16"),
    "Evoformer block 300x2, gradient, bfloat16": partial(evoformer, 300, 2, "bfloat16", True),
}

"""The benchmark's whole modules and Evoformer blocks."""

from collections.abc import Callable
from functools import cache, partial

import jax

import voltur
from voltur._bench.problem import Call, Problem
from voltur._testing import oracle
from voltur._testing.draw import Draw
from voltur._testing.tape import PyTree


def module(op: str, *sizes: int) -> Problem:
    """With no mask. float64 on the CPU would take minutes, so the error is against float32."""
    sample = getattr(Draw(), op)(*sizes)
    arrays = jax.device_put(sample.arrays | {"mask": None})

    def ours(arrays: PyTree, implementation: str) -> PyTree:
        return sample.call(implementation)(arrays)

    def error(output: PyTree) -> float:
        with jax.default_matmul_precision("highest"):
            wide = ours(jax.tree.map(lambda x: x.astype("float32"), arrays), "xla")
        return oracle.relative_error(output[-9:], wide[-9:])

    peers: dict[str, list[Call]] = {"XLA": [(partial(ours, implementation="xla"), (arrays,))]}
    return Problem(ours, (arrays,), peers, 0, error)


def evoformer(residues: int, rows: int, dtype: str = "float16", gradient: bool = False) -> Problem:
    from voltur._testing.evoformer import Evoformer  # which needs AlphaFold2's code

    model = Evoformer(residues, rows)
    args = model.arguments(dtype)

    def ours(*args: PyTree, implementation: str) -> PyTree:
        with voltur.colabfold.install(implementation):
            return model.function(dtype, True, gradient)(*args)

    @cache
    def expected() -> PyTree:
        return jax.device_get(model.compile("float32", gradient=gradient)[0]())

    peers = {"XLA": [(model.function(dtype, False, gradient), args)]}
    if gradient:
        peers["XLA, no subbatches"] = [(model.function(dtype, False, True, whole=True), args)]
    elif (voltur.compute_capability() or 0) >= 80:
        peers["Pallas"] = [(model.function(dtype, True), args)]
    return Problem(ours, args, peers, 0, lambda output: model.error(output, expected()))


WORKLOADS: dict[str, Callable[..., Problem]] = {
    "transition 147456x128 to 512": partial(module, "transition", 384**2, 128, 512),
    "transition 196608x256 to 1024": partial(module, "transition", 384 * 512, 256, 1024),
    "triangle multiplication 384x128": partial(module, "triangle_multiplication", 384, 128, 128),
    **{
        f"triangle multiplication 384x{width}": partial(
            module, "triangle_multiplication", 384, width, width
        )
        for width in (256, 384, 512)
    },
    "transition 147456x384 to 1536": partial(module, "transition", 384**2, 384, 1536),
    "triangle attention 384x128": partial(module, "triangle_attention", 384, 128, 32),
    "Evoformer block 384x512": partial(evoformer, 384, 512),
    "Evoformer block 768x512": partial(evoformer, 768, 512),
    "Evoformer block 384x512, bfloat16": partial(evoformer, 384, 512, "bfloat16"),
    "Evoformer block 300x2, gradient, bfloat16": partial(evoformer, 300, 2, "bfloat16", True),
}

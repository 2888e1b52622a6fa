"""Whole programs with no call of ours, under `accelerate`."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp

import voltur
from voltur._bench.problem import LEGACY, Problem
from voltur._testing import oracle
from voltur._testing.tape import PyTree, wide
from voltur._testing.transformer import Transformer

PROGRAMS = {
    "decoder 4x2048x2048, gradient, bfloat16": Transformer(
        4, 2048, 2048, 32, 32, 5632, 2, "decoder"
    ),
    "encoder 32x197x768, float32": Transformer(32, 197, 768, 12, 12, 2048, 2, "encoder"),
    "decoding 1B on 2048 keys, bfloat16": Transformer(1, 2048, 2048, 32, 8, 8192, 16, "decoding"),
}


def _in_float32(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    def legacy(*args: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            return function(*jax.tree.map(lambda x: x.astype(jnp.float32), args))

    return legacy


def program(model: Transformer, dtype: str) -> Problem:
    args = model.arguments(dtype)

    def ours(*args: PyTree, implementation: str) -> PyTree:
        return model.program(voltur.accelerate(model.forward, implementation=implementation))(*args)

    def rewritten(*args: PyTree, implementation: str) -> PyTree:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> PyTree:
            is_causal = model.kind == "decoder"
            return voltur.dot_product_attention(
                q,
                k,
                v,
                None,
                None if is_causal else mask,
                is_causal=is_causal,
                implementation=implementation,
            )

        return model.program(partial(model.forward, attend=attend))(*args)

    def last(result: PyTree) -> PyTree:
        return wide(jax.tree.leaves(result)[-1])

    exact = _in_float32(model.program(model.forward))
    expected = cache(lambda: last(jax.jit(exact)(*args)))
    return Problem(
        ours,
        args,
        {LEGACY: [(exact, args), (_with_float32_matmuls(model), args)]},
        0,
        lambda result: oracle.relative_error(last(result), expected()),
        own_peers={"float16": (rewritten, jax.tree.map(lambda x: x.astype("float16"), args))},
    )


def _with_float32_matmuls(model: Transformer) -> Callable[..., PyTree]:
    """As XLA runs it on the old cards: all else stays in the program's dtype."""

    def legacy(*args: PyTree) -> PyTree:
        with jax.default_matmul_precision("F32_F32_F32"):
            return model.program(model.forward)(*args)

    return legacy


WORKLOADS: dict[str, Callable[..., Problem]] = {
    f"program with attention, {name}": partial(program, model, name.rpartition(" ")[2])
    for name, model in PROGRAMS.items()
}

"""Attention in the forms that frameworks pass, each beside our fastest form of the same work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import voltur
from voltur._bench.problem import Problem, error_of, normal, with_backward
from voltur._testing.tape import PyTree

attend = voltur.dot_product_attention


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, arrays: PyTree, **options: Any) -> PyTree:
    return attend(q, k, v, **arrays, **options)


def causal(
    form: str,
    dim: int,
    *,
    backward: bool = False,
    against: int | None = None,
    shape: tuple[int, int, int] = (4, 2048, 16),
) -> Problem:
    """The peer is `is_causal`, at the head dim `against` if there is one."""
    batch, length, _ = shape
    mask = jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, 1, length, length))
    arrays: dict[str, PyTree] = {
        "mask": {"mask": mask},
        "additive mask": {"bias": jnp.where(mask, 0, np.finfo("float16").min).astype("float16")},
        "8 segments": {"segment_ids": jnp.tile(jnp.arange(length) * 8 // length, (batch, 1))},
        "dropout": {"dropout_key": jax.random.key(0)},
    }.get(form, {})
    options: dict[str, Any] = {
        "is_causal": "mask" not in form,
        "logits_soft_cap": 50.0 if form == "soft cap" else None,
        "dropout_rate": 0.1 if form == "dropout" else 0.0,
    }
    args = tuple(normal(0, 3, *shape, dim, dtype="float16"))
    peer = (
        partial(attend, is_causal=True),
        tuple(normal(0, 3, *shape, against or dim, dtype="float16")),
    )

    # The first head draws the same bits for dropout on its own.
    first = np.s_[:1, :, :1]
    sample = {name: x[:1] if x.ndim else x for name, x in arrays.items()}
    q, k, v = (x[first] for x in args)
    error = error_of(
        "dot_product_attention", lambda y: y[first], backward, q, k, v, **sample | options
    )
    operations = 2 * args[0].size * length / (8 if form == "8 segments" else 1)
    ours = partial(_attend, **options)
    name = f"dim {against}" if against else "is_causal"
    problem = Problem(ours, (*args, arrays), {}, operations, error, own_peers={name: peer})
    return with_backward(problem, 3, 3.5) if backward else problem


def float32_bias(length: int) -> Problem:
    q, k, v = normal(0, 3, length, length, 4, 32, dtype="float16")
    bias = normal(1, 4, length, length, dtype="float32")
    mask = jax.random.uniform(jax.random.key(2), (length, 1, 1, length)) < 0.9
    sample = q[-2:], k[-2:], v[-2:], bias, mask[-2:]
    return Problem(
        attend,
        (q, k, v, bias, mask),
        {},
        4 * q.size * length,
        error_of("dot_product_attention", lambda y: y[-2:], False, *sample),
        own_peers={"float16": (attend, (q, k, v, bias.astype("float16"), mask))},
    )


def decoding(batch: int, dtype: str = "float16", keys: int = 4096) -> Problem:
    """The mask comes at run time, as a cache's does, and hides nothing."""
    q = normal(0, batch, 1, 32, 128, dtype=dtype)
    args: tuple[PyTree, ...] = (
        q,
        *normal(1, 2, batch, keys, 8, 128, dtype=dtype),
        None,
        jnp.ones((1, 1, 1, keys), bool),
    )
    sample = (x[-1:] for x in args[:3])
    error = error_of("dot_product_attention", lambda y: y[-1:], False, *sample)
    return Problem(attend, args, {"XLA": [(jax.nn.dot_product_attention, args)]}, 0, error)


_FORMS = [
    *(("mask", False), ("mask", True), ("additive mask", False)),
    *(("soft cap", False), ("dropout", True), ("8 segments", False)),
]
WORKLOADS: dict[str, Callable[..., Problem]] = {
    **{
        f"framework attention, dim {dim}, {form}{', f+b' * backward}": partial(
            causal, form, dim, backward=backward
        )
        for dim in (64, 128)
        for form, backward in _FORMS
    },
    **{
        f"framework attention, dim {dim}{', f+b' * backward}": partial(
            causal, "plain", dim, backward=backward, against=128
        )
        for dim, backward in ((80, False), (96, False), (256, True))
    },
    "framework attention, 384x4x384x32, float32 bias": partial(float32_bias, 384),
    **{
        f"framework attention, decoding {batch}x4096, {dtype}": partial(decoding, batch, dtype)
        for batch in (8, 1)
        for dtype in ("float16", "bfloat16")
    },
}

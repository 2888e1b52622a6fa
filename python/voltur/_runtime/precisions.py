"""Whether a caller lets float32 go to the tensor cores, which keep 11 bits of each number."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

import jax
import numpy as np
from jax.lax import DotAlgorithmPreset, Precision

P = ParamSpec("P")
Result = TypeVar("Result")

_ALGORITHMS = (
    DotAlgorithmPreset.DEFAULT,
    DotAlgorithmPreset.TF32_TF32_F32,
    DotAlgorithmPreset.BF16_BF16_F32,
)
_takes_float32 = contextvars.ContextVar("takes_float32", default=False)


def allows_tf32(precision: Any) -> bool:
    """Of a precision as JAX's primitive holds it. On an A100 these all run as TF32, or less."""
    if isinstance(precision, DotAlgorithmPreset):
        return precision in _ALGORITHMS
    return precision is None or all(p in (Precision.DEFAULT, Precision.HIGH) for p in precision)


@contextlib.contextmanager
def requested(precision: jax.lax.PrecisionLike) -> Iterator[None]:
    """An op's `precision`, for all the pieces that it runs. None changes nothing."""
    if precision is None:
        yield
        return
    x = np.ones(1, np.float32)
    (dot,) = jax.make_jaxpr(lambda x: jax.lax.dot(x, x, precision=precision))(x).eqns
    allowed = allows_tf32(dot.params["precision"])
    token = _takes_float32.set(allowed)
    try:
        with jax.default_matmul_precision("tensorfloat32" if allowed else "highest"):
            yield
    finally:
        _takes_float32.reset(token)


def from_keyword(op: Callable[P, Result]) -> Callable[P, Result]:
    """Runs an op at the precision that its keyword of that name gives."""

    @functools.wraps(op)
    def at_precision(*args: P.args, **options: P.kwargs) -> Result:
        with requested(cast(jax.lax.PrecisionLike, options.get("precision"))):
            return op(*args, **options)

    return at_precision


def takes_float32() -> bool:
    return _takes_float32.get()

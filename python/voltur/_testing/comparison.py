"""An op's results and gradients beside the oracle's."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

import voltur
from voltur._ops.alphafold import fused, modules, outer_product
from voltur._ops.matmul import dot_general
from voltur._ops.paged.cache import BYTE_DTYPES
from voltur._testing import oracle
from voltur._testing.tape import PyTree


def _quantized_matmul(
    x: jax.Array,
    packed: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array,
    bits: int,
    group_size: int | None,
    implementation: str | None = None,
) -> jax.Array:
    w = voltur.QuantizedWeights(packed, scales, zero_points, x.shape[-1], bits, group_size)
    return voltur.quantized_matmul(x, w, implementation=implementation)


def function_of(op: str) -> Callable[..., PyTree]:
    """A public op, or a piece of one. Each array is an argument of its own."""
    if op == "quantized_matmul":
        return _quantized_matmul
    for home in (voltur, voltur.mhc, fused, outer_product, modules, dot_general):
        if hasattr(home, op):
            function: Callable[..., PyTree] = getattr(home, op)
            return function
    raise LookupError(f"voltur does not export {op}")


def _is_array(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic | jax.Array)


@dataclass(frozen=True)
class Sample:
    op: str
    args: tuple[PyTree, ...]
    options: dict[str, PyTree] = field(default_factory=dict)
    forward_only: bool = False  # for a kernel that `grad` would not reach

    @property
    def _arguments(self) -> dict[str, PyTree]:
        return inspect.signature(function_of(self.op)).bind(*self.args, **self.options).arguments

    @property
    def arrays(self) -> dict[str, PyTree]:
        return {name: x for name, x in self._arguments.items() if _is_array(x)}

    @property
    def differentiable(self) -> list[str]:
        if self.forward_only or self.op in oracle.INFERENCE_OPS:
            return []
        return [name for name, x in self.arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]

    @property
    def tolerances(self) -> dict[str, float]:
        is_tf32 = self.options.get("precision") == "tensorfloat32" or "dot_general" in self.op
        return oracle.TF32_TOLERANCE if is_tf32 else oracle.TOLERANCE

    def call(self, implementation: str | None) -> Callable[[PyTree], PyTree]:
        """From `arrays` to the result."""
        op = function_of(self.op)
        return lambda arrays: op(**self._arguments | arrays, implementation=implementation)

    def program(
        self, implementation: str | None, wanted: list[str]
    ) -> Callable[[PyTree, PyTree], PyTree]:
        """From `arrays` and a cotangent to the result and the wanted gradients."""
        op = self.call(implementation)

        def run(arrays: dict[str, PyTree], cotangent: PyTree) -> PyTree:
            if not wanted:
                return op(arrays), {}
            varied = {name: arrays[name] for name in wanted}
            result, pull_back = jax.vjp(lambda varied: op(arrays | varied), varied)
            return result, pull_back(cotangent)[0]

        return run

    def expected(self, cotangent_size: float = 1) -> tuple[PyTree, PyTree, dict[str, PyTree]]:
        """The result, a cotangent in the op's dtype, and every gradient."""
        result, pull_back = oracle.vjp(self.op, *self.args, **self.options)
        rng = np.random.default_rng(1)

        def draw(y: PyTree, like: PyTree) -> PyTree:
            # Under pure noise, a gradient that is one long sum can cancel to any degree.
            y = np.where(np.isfinite(y), y, 0)
            leaning = rng.standard_normal(y.shape) + y / (np.sqrt(np.mean(y**2)) or 1)
            return (cotangent_size * leaning).astype(like.dtype)

        cotangent = jax.tree.map(draw, result, jax.eval_shape(self.call("xla"), self.arrays))
        return result, cotangent, pull_back(cotangent)


def shares_of_tolerance(
    actual: PyTree,
    result: PyTree,
    gradients: dict[str, PyTree],
    tolerances: dict[str, float] = oracle.TOLERANCE,
) -> dict[str, float]:
    """The error of each array from `Sample.program`, where 1 is the most that is allowed.

    A float32 parameter's gradient is held to the tolerance of the first result.
    """
    outputs = jax.tree.leaves(actual[0])
    # In bytes, a rare tie may round the other way.
    limit = tolerances.get(outputs[0].dtype.name, tolerances["float16"])
    tolerances = tolerances | dict.fromkeys(BYTE_DTYPES, limit)
    pairs = enumerate(zip(outputs, jax.tree.leaves(result), strict=True))
    shares = {
        f"result {i}": oracle.error(y, expected) / tolerances[y.dtype.name]
        for i, (y, expected) in pairs
    }
    for name, gradient in actual[1].items():
        allowed = oracle.GRADIENT_SLACK * max(limit, tolerances[gradient.dtype.name])
        shares[name] = oracle.error(gradient, gradients[name]) / allowed
    return shares

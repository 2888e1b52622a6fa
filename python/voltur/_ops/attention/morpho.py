"""Morpho attention."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.attention.calls import Calls
from voltur._ops.attention.dot_product import over_batch_axes
from voltur._ops.attention.op import Attention
from voltur._ops.attention.operands import Operands
from voltur._ops.common import checks, padding, scaling
from voltur._ops.common.shapes import Shapes
from voltur._ops.gemm.composite import Composite, Layers
from voltur._ops.gemm.contraction import contract
from voltur._runtime import call, dispatch, precisions
from voltur._runtime.batching import present
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted
from voltur._runtime.sharding import row_axes

WIDEST = 128


class MorphoOperands(NamedTuple):
    x: jax.Array
    w_phi: jax.Array
    w_v: jax.Array
    gates: jax.Array  # the float32 product of both


@dataclass(frozen=True)
class MorphoProjection(Composite[MorphoOperands, tuple[jax.Array, ...]]):
    """With t = tanh(x w_phi / 2), the results are gates * t, t and x w_v. Their widths are
    multiples of 8."""

    name: ClassVar[str] = "morpho_attention"

    def composed(self, layers: Layers, operands: MorphoOperands) -> tuple[jax.Array, ...]:
        x, w_phi, w_v, gates = operands
        t = jnp.tanh(layers.linear(x, w_phi, None) / 2)
        return tuple(y.astype(x.dtype) for y in (gates * t, t, layers.linear(x, w_v, None)))

    def axes(self, operands: MorphoOperands) -> OpAxes:
        table = (*row_axes(operands.x.ndim - 1), None)
        return {"x": table}, [table] * 3

    def launch(self, operands: MorphoOperands, sm: int) -> _plan.Launch:
        x, w_phi, w_v, _ = operands
        return _plan.single(sm, x.size // len(w_v), len(w_v), w_phi.shape[1] + w_v.shape[1])

    def fused(self, library: Library, operands: MorphoOperands) -> tuple[jax.Array, ...]:
        given, w_phi, w_v, gates = operands
        x, span = given.reshape(-1, len(w_v)), _plan.single_span(library.sm)
        # The values need no epilogue, so cuBLAS is faster at them, unless they must be rescaled.
        own = (w_phi, w_v) if scaling.is_needed(x.dtype, library) else (w_phi,)
        weights = jnp.concatenate([padding.pad_to_multiple(w, 1, span) for w in own], 1)
        arrays = (*scaling.in_spans(library, x, weights.reshape(len(w_v), -1, span)), gates)
        kinds = [((len(x), w.shape[1]), x.dtype) for w in (w_phi, *own)]
        query, key, value = call_handler(library, "morpho_projection", arrays, [*kinds, None][:3])
        if value is None:
            value = contract(library, "nd,dc->nc", x, w_v, x.dtype)
        return tuple(present(y).reshape(*given.shape[:-1], -1) for y in (query, key, value))


@dataclass(frozen=True)
class SelfPeakedAttention(Attention):
    """Attention in which a token may weigh little but itself, as on a wide cube.

    A score's gradient is then the small difference of cotangent . value and cotangent . output, and
    the output's rounding swamps it. A row of them should add up to zero, so their actual sum is
    that error. The queries' pass measures it, and each row is corrected by its own.
    """

    def backward(
        self,
        library: Library,
        operands: Operands,
        residuals: Residuals,
        cotangents: tuple[jax.Array, ...],
        wanted: Wanted,
    ) -> Gradients:
        calls = Calls(self, library, operands)
        query, key = checks.wide(operands.query), checks.wide(operands.key)
        queries = calls.prepare_queries(calls.converts, residuals, cotangents[0], None)
        keys = calls.prepare_keys(calls.converts)
        dq, row_sums = calls.bwd_dq(queries, keys, row_sums=True)

        # An error counts only where the token's own weight is large, so its own key carries it.
        errors, statistics = present(row_sums), present(residuals[1])
        row_max, log_sum = statistics[..., :1], jnp.log(statistics[..., 1:])
        own = self.scale * self.by_head((query * key).sum(-1, keepdims=True)) - row_max - log_sum
        dq = dq - self.in_layout(self.scale * errors * jnp.exp(jnp.minimum(own, 0))) * key

        # delta is stored over its cotangent's amax, and the shift holds that amax's logarithm.
        unfolded, shift, delta, amax = jnp.split(queries.terms, 4, -1)
        delta += errors * jnp.exp(unfolded - row_max - shift * math.log(2) - log_sum)
        queries = queries._replace(terms=jnp.concatenate([unfolded, shift, delta, amax], -1))
        return {"query": dq.astype(operands.query.dtype), **calls.bwd_dkv(queries, keys, wanted)}


@functools.partial(jax.jit, static_argnums=(4, 5))
def _reference(
    x: jax.Array, w_phi: jax.Array, w_v: jax.Array, gates: jax.Array, scale: float, causal: bool
) -> jax.Array:
    """By the definition. Its three terms nearly cancel, so they stay in float32."""
    project = functools.partial(
        jnp.einsum, "...nd,dhc->...hnc", x, preferred_element_type=gates.dtype
    )
    phi, values = jax.nn.sigmoid(project(w_phi)), project(w_v)
    with call.usual_promotion():
        gated = phi * gates[:, None]
        alone = gated.sum(-1)
        both = jnp.einsum("...ic,...jc->...ij", gated, phi, precision="highest")
        scores = scale * (2 * both - alone[..., :, None] - alone[..., None, :])
        if causal:
            scores = jnp.where(jnp.tri(x.shape[-2], dtype=bool), scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(x.dtype)
    heads = jnp.einsum(
        "...hij,...hjc->...ihc", weights, values.astype(x.dtype), preferred_element_type=gates.dtype
    )
    return heads.astype(x.dtype).reshape(x.shape)


@call.on_behalf_of("morpho_attention")
@precisions.from_keyword
def morpho_attention(
    x: ArrayLike,
    w_phi: ArrayLike,
    gate_q: ArrayLike,
    gate_k: ArrayLike,
    w_v: ArrayLike,
    num_heads: int,
    cube_m: int,
    *,
    scale: ArrayLike = 1.0,
    causal: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Attention whose scores compare points of a unit cube.

    In each head, with phi = sigmoid(x w_phi) and w = gate_q * gate_k, the score of i and j is
    scale * the sum over c of w[c] (2 phi[i, c] phi[j, c] - phi[i, c] - phi[j, c]). The result is
    the scores' softmax over j times x w_v. Heads are contiguous blocks of columns.

    Args:
        x: [..., length, dim].
        w_phi: [dim, num_heads * cube_m], in x's dtype.
        gate_q, gate_k: [num_heads, cube_m].
        w_v: [dim, dim], in x's dtype.
        num_heads: A divisor of dim.
        causal: Token i sees only the tokens up to i.
        precision: "tensorfloat32" lets float32 use the tensor cores.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
    """
    s = Shapes()
    heads, cube = checks.count("num_heads", num_heads), checks.count("cube_m", cube_m)
    s.sizes |= {"num_heads": heads, "cube_m": cube, "num_heads*cube_m": heads * cube}
    x, factor = s.first("x", x, "... length dim"), checks.factor("scale", scale)
    dim = x.shape[-1]
    if dim % heads:
        raise ValueError(f"num_heads is {heads}; expected a divisor of x's width, {dim}")
    w_phi = s.weights("w_phi", w_phi, "dim num_heads*cube_m").reshape(dim, heads, cube)
    w_v = s.weights("w_v", w_v, "dim dim").reshape(dim, heads, dim // heads)
    gates = s.wide("gate_q", gate_q, "num_heads cube_m") * s.wide(
        "gate_k", gate_k, "num_heads cube_m"
    )
    scale = factor if isinstance(factor, float) else 1.0
    if not isinstance(factor, float):
        with call.usual_promotion():
            gates = gates * factor

    def planner(sm: int) -> Sequence[_plan.Launch]:
        checks.require_tensor_dtype("x", x)
        if max(cube, dim // heads) > WIDEST:
            raise ValueError(f"the kernels take a cube and a head of values up to {WIDEST} wide")
        return _plan.Attention(1, 1, heads, heads, 1, 1, cube, dim // heads).launches(sm, False)

    name = dispatch.requested(implementation)
    if x.size == 0 or dispatch.choose("morpho_attention", name, planner) is None:
        plain: jax.Array = _reference(x, w_phi, w_v, gates, scale, bool(causal))
        return plain

    # Softmax drops what is constant in a row, which leaves scale / 2 * (w * t[i]) . t[j].
    # The queries take the scale's power of two, so that they have the size of the scores.
    power = 2.0 ** round(math.log2(abs(scale))) if scale else 1.0
    gates, scale = gates * power, scale / power
    parameters = (
        jax.lax.collapse(padding.pad_last_axis(y, _plan.stored_head_dim(y.shape[-1])), y.ndim - 2)
        for y in (w_phi, w_v, gates)
    )
    query, key, value = (
        y.reshape(*x.shape[:-1], heads, -1)
        for y in call.run(MorphoProjection(), name, MorphoOperands(x, *parameters))
    )
    reach = _plan.MAX_AXIS
    op = SelfPeakedAttention(scale / 2, "seq", 0, reach, 0 if causal else reach, statistics=False)
    output = over_batch_axes(op, name, Operands(query, key, value))[0]
    return output[..., : dim // heads].reshape(x.shape)

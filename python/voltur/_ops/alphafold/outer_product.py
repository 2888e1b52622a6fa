"""AlphaFold's outer product mean, and its pieces with the signatures of ColabFold's kernels."""

import jax
import jax.numpy as jnp

from voltur._ops.alphafold.fused import Array, fold, kept_rows
from voltur._ops.alphafold.outer_sums import OuterOperands, OuterSums
from voltur._ops.alphafold.outer_update import OuterUpdate, UpdateOperands
from voltur._ops.common import checks, padding
from voltur._ops.common.shapes import Shapes
from voltur._ops.gemm.contraction import Contraction, Factors, for_cublas
from voltur._ops.gemm.resident_a import Linear, LinearOperands
from voltur._runtime import call
from voltur._runtime.batching import Maybe, present

FEW_ROWS = 32  # up to here, the outer product mean costs less with its weights applied first
# Of the outer products that are held at once. AlphaFold2's then need no loop up to 400 residues.
OUTER_BYTES = 320 * 2**20


@call.on_behalf_of("opm_projection")
def opm_projection(
    x: Array,
    scale: Maybe,
    offset: Maybe,
    lw: Array,
    lb: Maybe,
    rw: Array,
    rb: Maybe,
    mask: Maybe,
    *,
    eps: float = 1e-5,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    s = Shapes()
    x, norm = s.normalised(x, scale, offset)
    left = fold(*norm, s.weights("lw", lw, "depth width"), s.optional("lb", lb, "width"))
    right = fold(*norm, s.weights("rw", rw, "depth width"), s.optional("rb", rb, "width"))
    w, b = (jnp.concatenate(pair, -1) for pair in zip(left, right, strict=True))
    operands = LinearOperands(x, w, b, mask=checks.row_mask("mask", mask, x.shape[:-1]))
    first, second, _ = call.run(Linear(checks.epsilon(eps), parts=2), implementation, operands)
    return present(first), present(second)


def opm_update(
    lhs: Array,
    t: Array,
    bias: Maybe,
    norm: Array,
    residual: Maybe = None,
    keep: Maybe = None,
    *,
    eps: float = 1e-3,
    implementation: str | None = None,
) -> Array:
    s = Shapes()
    lhs, t = s.first("lhs", lhs, "rows depth"), s.weights("t", t, "depth columns width")
    norm = s.fitted("norm", checks.floating("norm", norm), "rows columns")
    factors = 1 / (checks.epsilon(eps) + norm.astype(checks.widened(lhs.dtype)))
    kept = kept_rows(keep, norm.shape)
    operands = UpdateOperands(
        lhs,
        t,
        s.optional("bias", bias, "width"),
        factors if kept is None else jnp.where(kept, factors, 0),
        None if residual is None else s.weights("residual", residual, "rows columns width"),
    )
    return call.run(OuterUpdate(), implementation, operands)[0]


def reassociated(
    left: Array, right: Array, w: Array, implementation: str | None
) -> tuple[Array, Array]:
    """opm_update's first two operands, for few rows: w [C, E, F] meets the right side first."""
    (t,) = call.run(Contraction("ade", "cef", "acdf"), implementation, Factors(right, w))
    return jax.lax.collapse(left.swapaxes(0, 1), 1), jax.lax.collapse(t, 0, 2)


@call.on_behalf_of("opm_outer")
def opm_outer(left: Array, right: Array, w: Array, *, implementation: str | None = None) -> Array:
    s = Shapes()
    left, right = s.first("left", left, "rows B C"), s.weights("right", right, "rows D E")
    (rows, count, inner), (_, columns, other) = left.shape, right.shape
    s.sizes["C*E"] = inner * other
    w = s.weights("w", w, "C*E F").reshape(inner, other, s.sizes["F"])
    # The mean stays within float16 where the sum may not.
    wide, rows = checks.widened(left.dtype), max(rows, 1)
    lhs, t = reassociated(left, right, w, implementation)
    norm = jnp.full((count, columns), rows, wide)
    mean = opm_update(lhs, t, None, norm, eps=0, implementation=implementation)
    return mean.astype(wide) * rows


@call.on_behalf_of("outer_product_mean")
def outer_product_mean(
    msa: jax.Array,
    mask: jax.Array,
    *,
    scale: Maybe,
    offset: Maybe,
    lw: jax.Array,
    lb: Maybe,
    rw: jax.Array,
    rb: Maybe,
    wo: jax.Array,
    bo: Maybe,
    residual: jax.Array | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """From msa [rows, N, depth] and its mask to the update of the pairs."""
    left, right = opm_projection(
        msa, scale, offset, lw, lb, rw, rb, mask, implementation=implementation
    )
    (mask,) = for_cublas(mask.astype(jnp.float16))
    counts = jnp.einsum("ab,ad->bd", mask, mask, preferred_element_type=jnp.float32)
    if len(msa) <= FEW_ROWS:
        lhs, t = reassociated(left, right, wo, implementation)
        return opm_update(lhs, t, bo, counts, residual, implementation=implementation)

    # A power of two near the number of rows keeps the sums within float16. Each side takes half.
    share = 2.0 ** -(len(msa).bit_length() // 2)
    left, right = left * share, right.swapaxes(1, 2) * share

    def some_rows(left: jax.Array) -> jax.Array:
        return call.run(OuterSums(), implementation, OuterOperands(left, right, wo))[0]

    length = left.shape[1]
    turns = -(-length * left.shape[2] * right.size // len(right) * 2 // OUTER_BYTES)
    if turns <= 1:
        sums = some_rows(left)
    else:
        parts = padding.pad_to_multiple(left, 1, turns).reshape(len(left), turns, -1, left.shape[2])
        sums = jax.lax.map(jax.checkpoint(some_rows), parts.swapaxes(0, 1))
        sums = jax.lax.collapse(sums, 0, 2)[:length]
    # Pairs with no rows would take a cotangent past float16 back to their sums of zero.
    update = jnp.where(counts[..., None] > 0, sums, 0).astype(jnp.float32) / share**2
    if bo is not None:
        update += bo.astype(jnp.float32)[None, None]
    update = (update / (1e-3 + counts[..., None])).astype(msa.dtype)
    return update if residual is None else residual + update

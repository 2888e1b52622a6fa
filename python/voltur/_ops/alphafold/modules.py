"""Whole modules of AlphaFold's Evoformer and Pairformer."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.alphafold import fused, pipelines
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._runtime import call, dispatch, precisions
from voltur._runtime.batching import present

Maybe = ArrayLike | None


class Hiding(NamedTuple):
    """A mask that only hides pairs from the others. They get their own updates as if live."""

    mask: jax.Array


def _unwrapped(mask: Maybe | Hiding) -> tuple[Maybe, bool]:
    """The mask, and whether a masked pair gives zeros."""
    return (mask.mask, False) if isinstance(mask, Hiding) else (mask, True)


def _live(mask: Maybe, x: jax.Array) -> jax.Array | None:
    checked = checks.row_mask("mask", mask, x.shape[:-1])
    return None if checked is None else checked.astype(bool)


def _chosen(op: str, implementation: str | None, x: jax.Array) -> str | None:
    """The implementation for a module's pieces. A refusal comes once, and names the module."""

    def planner(sm: int) -> list[_plan.Launch]:
        if x.size:
            checks.require_tensor_dtype("x", x)
        return []

    name = dispatch.requested(implementation)
    return name if dispatch.choose(op, name, planner) else "xla"


def _over_planes(
    module: Callable[..., jax.Array], x: jax.Array, mask: jax.Array | None
) -> jax.Array:
    for _ in x.shape[:-3]:
        module = jax.vmap(module)
    return module(x, mask)


@precisions.from_keyword
def transition(
    x: ArrayLike,
    scale: Maybe,
    offset: Maybe,
    w1: ArrayLike,
    b1: Maybe,
    w2: ArrayLike,
    b2: Maybe,
    mask: Maybe = None,
    *,
    activation: str = "relu",
    eps: float = 1e-5,
    add_input: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """activation(layer_norm(x) w1 + b1) w2 + b2.

    Args:
        x: [..., depth].
        scale, offset: [depth], of the layer norm.
        w1, b1: [depth, hidden] in x's dtype, and [hidden]. For "swiglu", twice as many channels:
            swish of the first half multiplies the second.
        w2, b2: [hidden, width] in x's dtype, and [width].
        mask: [...]. A row whose mask is zero gives zeros.
        activation: "relu" or "swiglu".
        add_input: Add x to the result.
        precision: "tensorfloat32" lets float32 use the tensor cores.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
    """
    x = checks.with_last_axis("x", x)
    return fused.transition(
        x,
        scale,
        offset,
        w1,
        b1,
        w2,
        b2,
        _live(mask, x),
        eps=eps,
        add_input=add_input,
        gated=checks.one_of("activation", activation, ("relu", "swiglu")) == "swiglu",
        implementation=implementation,
    )


@call.on_behalf_of("triangle_multiplication")
@precisions.from_keyword
def triangle_multiplication(
    x: ArrayLike,
    mask: Maybe = None,
    *,
    direction: str = "outgoing",
    scale: Maybe = None,
    offset: Maybe = None,
    wp: ArrayLike,
    bp: Maybe = None,
    wg: ArrayLike,
    bg: Maybe = None,
    center_scale: Maybe = None,
    center_offset: Maybe = None,
    wo: ArrayLike,
    bo: Maybe = None,
    output_wg: ArrayLike,
    output_bg: Maybe = None,
    eps: float = 1e-5,
    add_input: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """AlphaFold's triangle multiplicative update.

    With y = layer_norm(x), let a and b be the halves of mask * (y wp + bp) * sigmoid(y wg + bg).
    Outgoing edges give z[i, j] = sum over k of a[i, k] b[j, k], and incoming ones the sum of
    a[k, j] b[k, i]. The result is (layer_norm(z) wo + bo) * sigmoid(y output_wg + output_bg).

    Args:
        x: [..., N, N, depth].
        mask: [..., N, N]. A pair whose mask is zero gives zeros.
        direction: "outgoing" or "incoming".
        scale, offset: [depth], of x's layer norm.
        wp, wg, bp, bg: [depth, 2 * inner] in x's dtype, and [2 * inner].
        center_scale, center_offset: [inner], of z's layer norm.
        wo, output_wg: [inner, width] and [depth, width], in x's dtype.
        bo, output_bg: [width].
        add_input: Add x to the result.
        precision: "tensorfloat32" lets float32 use the tensor cores.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
    """
    outgoing = checks.one_of("direction", direction, ("outgoing", "incoming")) == "outgoing"
    mask, zeroes = _unwrapped(mask)
    s = Shapes()
    x, norm = s.normalised(x, scale, offset, "... N N depth")
    width = "depth" if add_input else "width"
    wo = s.weights("wo", wo, f"inner {width}")
    s.sizes["2*inner"] = 2 * len(wo)
    center = (
        s.optional("center_scale", center_scale, "inner"),
        s.optional("center_offset", center_offset, "inner"),
    )
    layers = (
        fused.fold(*norm, s.weights("wp", wp, "depth 2*inner"), s.optional("bp", bp, "2*inner")),
        fused.fold(*norm, s.weights("wg", wg, "depth 2*inner"), s.optional("bg", bg, "2*inner")),
        fused.fold(*center, wo, s.optional("bo", bo, width)),
        fused.fold(
            *norm,
            s.weights("output_wg", output_wg, f"depth {width}"),
            s.optional("output_bg", output_bg, width),
        ),
    )
    implementation = _chosen("triangle_multiplication", implementation, x)
    pipeline = pipelines.TriangleMultiplication(
        outgoing, checks.epsilon(eps), bool(add_input), implementation
    )

    def module(x: jax.Array, mask: jax.Array | None) -> jax.Array:
        live = _live(mask, x) if zeroes else None
        operands = pipelines.MultiplicationOperands(x, mask, live, *layers)
        return pipelines.run("triangle_multiplication", pipeline, operands)

    return _over_planes(module, x, checks.row_mask("mask", mask, x.shape[:-1]))


@call.on_behalf_of("self_attention")
def self_attention(
    x: jax.Array,
    mask: Maybe | Hiding,
    bias: jax.Array | None,
    *,
    column: bool,
    scale: Maybe,
    offset: Maybe,
    wq: ArrayLike,
    wk: ArrayLike,
    wv: ArrayLike,
    wg: Maybe,
    bg: Maybe,
    wo: ArrayLike,
    bo: Maybe,
    wb: Maybe = None,
    transposes_bias: bool = True,
    eps: float = 1e-5,
    add_input: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """Gated attention along the rows or columns of x [X, Y, depth].

    `wb` makes the bias from x. For columns, AlphaFold2 transposes that, and AlphaFold3 does not.
    """
    s = Shapes()
    x, norm = s.normalised(x, scale, offset, "X Y depth")
    named = {"wq": wq, "wk": wk, "wv": wv} | ({} if wg is None else {"wg": wg})
    w = jnp.stack([s.weights(name, value, "depth heads dim") for name, value in named.items()], 1)
    wo = s.weights("wo", wo, "heads dim depth" if add_input else "heads dim width")
    bg = s.optional("bg", bg, "heads dim")
    if bg is not None and wg is None:
        raise ValueError("bg came without wg; expected both or only wg")
    mask, zeroes = _unwrapped(mask)
    visible = _live(mask, x)
    live = needed = visible if zeroes else None
    if wb is not None:
        wb = s.weights("wb", wb, "depth heads")
        if live is not None:  # a dead pair still biases the live pairs that share its two residues
            used = live.any(1 if column else 0)
            needed = live | (used[:, None] & used[None])
    gate_bias = None if bg is None else jnp.pad(bg.reshape(-1), (3 * bg.size, 0))
    operands = pipelines.AttentionOperands(
        *(x, needed, visible, live),
        fused.fold(*norm, jax.lax.collapse(w, 1), gate_bias),
        None if wb is None else fused.fold(*norm, wb),
        s.optional("bias", bias, "heads X X" if column else "heads Y Y"),
        wo,
        s.optional("bo", bo, "depth" if add_input else "width"),
    )
    pipeline = pipelines.SelfAttention(
        len(named),
        column,
        transposes_bias,
        zeroes,
        checks.epsilon(eps),
        bool(add_input),
        implementation,
    )
    return pipelines.run("self_attention", pipeline, operands)


@call.on_behalf_of("triangle_attention")
@precisions.from_keyword
def triangle_attention(
    x: ArrayLike,
    mask: Maybe = None,
    *,
    node: str = "starting",
    scale: Maybe = None,
    offset: Maybe = None,
    wq: ArrayLike,
    wk: ArrayLike,
    wv: ArrayLike,
    wb: ArrayLike,
    wg: Maybe = None,
    bg: Maybe = None,
    wo: ArrayLike,
    bo: Maybe = None,
    eps: float = 1e-5,
    add_input: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """AlphaFold's triangle self-attention.

    With y = layer_norm(x), around the starting node pair (i, j) attends to the pairs (i, k) with
    the bias y[j, k] wb. Each head's result is multiplied by sigmoid(y wg + bg), and all go through
    wo and bo. Around the ending node, the same happens to the transpose.

    Args:
        x: [..., N, N, depth].
        mask: [..., N, N]. A pair whose mask is zero is hidden as a key, and gives zeros.
        node: "starting" or "ending".
        scale, offset: [depth], of the layer norm.
        wq, wk, wv, wg: [depth, heads, dim], in x's dtype. Without wg there is no gate.
        wb: [depth, heads], in x's dtype.
        bg: [heads, dim].
        wo, bo: [heads, dim, width] in x's dtype, and [width].
        add_input: Add x to the result.
        precision: "tensorfloat32" lets float32 use the tensor cores.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
    """
    x = Shapes().first("x", x, "... N N depth")
    module = functools.partial(
        self_attention,
        bias=None,
        column=checks.one_of("node", node, ("starting", "ending")) == "ending",
        scale=scale,
        offset=offset,
        wq=wq,
        wk=wk,
        wv=wv,
        wb=checks.array("wb", wb),
        wg=wg,
        bg=bg,
        wo=wo,
        bo=bo,
        eps=eps,
        add_input=add_input,
        implementation=_chosen("triangle_attention", implementation, x),
    )
    return _over_planes(module, x, _live(mask, x))


@call.on_behalf_of("pair_bias")
def pair_bias(
    pair: jax.Array,
    scale: jax.Array | None,
    offset: jax.Array | None,
    wb: jax.Array,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """layer_norm(pair) wb, with the heads first."""
    return present(
        fused.ln_projection(pair, scale, offset, None, wb, implementation=implementation)[1]
    )

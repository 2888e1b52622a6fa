"""The ops of the resident-A GEMMs. Their norms have no scale or offset: see `fused.fold`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._ops.common import padding, scaling
from voltur._ops.gemm import packing
from voltur._ops.gemm.composite import Composite, Layers, finished
from voltur._ops.gemm.packing import FRAGMENT
from voltur._runtime.batching import Arrays, Maybe, present
from voltur._runtime.loader import Library
from voltur._runtime.op import OpAxes
from voltur._runtime.sharding import Axes, row_axes


def _rows(x: jax.Array) -> tuple[int, Axes]:
    """Their number and their axes."""
    return x.size // x.shape[-1], row_axes(x.ndim - 1)


def _fits(depth: int, *widths: int) -> bool:
    return depth <= _plan.MAX_WIDE_K and packing.whole_chunks(depth, *widths)


def _n_tiles(width: int, step: int = _plan.WARP_N) -> int:
    return -(-width // step)


class LinearOperands(NamedTuple):
    x: jax.Array
    w: Maybe
    b: Maybe
    side_w: Maybe = None  # a second layer, with few channels
    side_b: Maybe = None
    mask: Maybe = None
    residual: Maybe = None


@dataclass(frozen=True)
class Linear(Composite[LinearOperands, Arrays]):
    """Either layer may be absent. The results are the first layer's output, as one or two arrays,
    and the second's, channel-major."""

    name: ClassVar[str] = "linear"
    eps: float | None  # None if x is not normalised
    parts: int = 1
    # Of the first layer's output, if one of it and x is float16 and the other rescaled bfloat16.
    dtype: DTypeLike | None = None

    def _widths(self, operands: LinearOperands) -> tuple[int, int]:
        first, side = (0 if w is None else w.shape[1] for w in (operands.w, operands.side_w))
        return first // self.parts, side

    def _own_dtype(self, x: jax.Array) -> DTypeLike:
        return x.dtype if self.dtype is None else jnp.bfloat16

    def composed(self, layers: Layers, operands: LinearOperands) -> Arrays:
        x, w, b, side_w, side_b, mask, residual = operands
        rows = x.astype(self._own_dtype(x)) if self.eps is None else layers.normalise(x, self.eps)
        results: list[Maybe] = [None] * 3
        if w is not None:
            y = finished(layers.linear(rows, w, b), self.dtype or x.dtype, mask, residual)
            results[: self.parts] = jnp.split(y, self.parts, -1)
        if side_w is not None:
            results[2] = jnp.moveaxis(
                finished(layers.linear(rows, side_w, side_b), x.dtype, mask), -1, 0
            )
        return tuple(results)

    def axes(self, operands: LinearOperands) -> OpAxes:
        rows = _rows(operands.x)[1]
        table = (*rows, None)
        return {"x": table, "mask": rows, "residual": table}, [table, table, (None, *rows)]

    def launch(self, operands: LinearOperands, sm: int) -> _plan.Launch | None:
        x, (width, side) = operands.x, self._widths(operands)
        fits = _fits(x.shape[-1], width) and packing.is_small(x.shape[-1], width * self.parts)
        if not fits or side > _plan.MAX_SIDE_CHANNELS:
            return None
        n_tiles = _n_tiles(width) * self.parts + _n_tiles(side)
        return _plan.linear(sm, _rows(x)[0], x.shape[-1], n_tiles, False).launch

    def fused(self, library: Library, operands: LinearOperands) -> Arrays:
        x, w, b, side_w, side_b, mask, residual = operands
        width, side = self._widths(operands)
        layers = [
            packing.in_n_tiles(packing.layer(weights, bias), parts)
            for weights, bias, parts in ((w, b, self.parts), (side_w, side_b, 1))
            if weights is not None
        ]
        whole = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *layers)
        return packing.call_resident_a(
            *(
                library,
                "linear",
                (x, residual, mask),
                packing.packed(library, self._own_dtype(x), whole),
            ),
            widths=(width, width * (self.parts - 1), -side),
            eps=self.eps or 0,
            dtype=self.dtype,
            normalise=self.eps is not None,
            gated=False,
        )


class TriangleInputOperands(NamedTuple):
    x: jax.Array
    wp: jax.Array
    bp: jax.Array
    wg: jax.Array
    bg: jax.Array
    mask: Maybe


@dataclass(frozen=True)
class TriangleInput(Composite[TriangleInputOperands, tuple[jax.Array, jax.Array]]):
    """The results are the two halves of the normalised rows' gated projection, channel-major."""

    name: ClassVar[str] = "ln_gated_dual_proj"
    eps: float
    dtype: DTypeLike | None = None  # as Linear's

    def composed(
        self, layers: Layers, operands: TriangleInputOperands
    ) -> tuple[jax.Array, jax.Array]:
        x, wp, bp, wg, bg, mask = operands
        # One product, so that its gradient is one too.
        weights, bias = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), (wp, bp), (wg, bg))
        values, gates = jnp.split(
            layers.linear(layers.normalise(x, self.eps), weights, bias), 2, -1
        )
        y = finished(values * jax.nn.sigmoid(gates), self.dtype or x.dtype, mask)
        left, right = jnp.split(jnp.moveaxis(y, -1, 0), 2)
        return left, right

    def axes(self, operands: TriangleInputOperands) -> OpAxes:
        rows = _rows(operands.x)[1]
        return {"x": (*rows, None), "mask": rows}, [(None, *rows)] * 2

    def launch(self, operands: TriangleInputOperands, sm: int) -> _plan.Launch | None:
        x, (depth, width) = operands.x, operands.wp.shape
        n_tiles = 2 * _n_tiles(width // 2, FRAGMENT)
        if not (_fits(depth) and packing.is_small(depth, 2 * width)):
            return None
        return _plan.linear(sm, _rows(x)[0], depth, n_tiles, True).launch

    def fused(
        self, library: Library, operands: TriangleInputOperands
    ) -> tuple[jax.Array, jax.Array]:
        x, wp, bp, wg, bg, mask = operands
        values, gates = (
            packing.in_n_tiles(packing.layer(*p), 2, FRAGMENT) for p in ((wp, bp), (wg, bg))
        )
        layer = packing.packed(
            library, x.dtype, packing.in_turns(values, gates), channel_major=True
        )
        left, right, _ = packing.call_resident_a(
            *(library, "linear", (x, None, mask), layer),
            widths=(-wp.shape[1] // 2,) * 2 + (None,),
            eps=self.eps,
            dtype=self.dtype,
            normalise=True,
            gated=True,
        )
        return present(left), present(right)


class TriangleOutputOperands(NamedTuple):
    x: jax.Array
    product: jax.Array  # channel-major
    wo: jax.Array
    bo: jax.Array
    wg: jax.Array
    bg: jax.Array
    mask: Maybe  # boolean
    product_scales: Maybe = None  # float32, for each channel, where bfloat16 is rescaled


@dataclass(frozen=True)
class TriangleOutput(Composite[TriangleOutputOperands, tuple[jax.Array]]):
    name: ClassVar[str] = "trimul_epilogue_ln"
    eps: float
    add_input: bool

    def composed(self, layers: Layers, operands: TriangleOutputOperands) -> tuple[jax.Array]:
        x, product, wo, bo, wg, bg, mask, scales = operands
        rows = jnp.moveaxis(product, 0, -1)
        rows = layers.normalise(rows if scales is None else rows * scales, self.eps).astype(x.dtype)
        gates = jax.nn.sigmoid(layers.linear(layers.normalise(x, self.eps), wg, bg))
        y = layers.linear(rows, wo, bo) * gates
        return (finished(y, x.dtype, mask, x if self.add_input else None),)

    def axes(self, operands: TriangleOutputOperands) -> OpAxes:
        rows = _rows(operands.x)[1]
        return {"x": (*rows, None), "product": (None, *rows), "mask": rows}, [(*rows, None)]

    def norms(self, operands: TriangleOutputOperands) -> Sequence[tuple[int, int]]:
        return [*super().norms(operands), (len(operands.product), operands.product.dtype.itemsize)]

    def launch(self, operands: TriangleOutputOperands, sm: int) -> _plan.Launch | None:
        x, product, wo = operands.x, operands.product, operands.wo
        widths = (len(product), x.shape[-1], wo.shape[1])
        if not _fits(max(widths), *widths):
            return None
        return _plan.triangle_output(sm, _rows(x)[0], *widths).launch

    def fused(self, library: Library, operands: TriangleOutputOperands) -> tuple[jax.Array]:
        x, product, wo, bo, wg, bg, mask, scales = operands
        projection, gate = (
            packing.packed(library, x.dtype, packing.in_n_tiles(packing.layer(*pair)))
            for pair in ((wo, bo), (wg, bg))
        )
        (output,) = packing.call_resident_a(
            *(library, "triangle_output", (x, x if self.add_input else None, mask)),
            more=(*projection, *gate, product.reshape(len(product), -1), scales),
            widths=(wo.shape[1],),
            eps=self.eps,
        )
        return (present(output),)


class TransitionOperands(NamedTuple):
    x: jax.Array
    w1: jax.Array
    b1: jax.Array
    w2: jax.Array
    b2: Maybe
    mask: Maybe  # boolean


@dataclass(frozen=True)
class Transition(Composite[TransitionOperands, tuple[jax.Array]]):
    """If gated, the first half of w1's channels goes through swish and multiplies the second.
    Otherwise all go through ReLU."""

    name: ClassVar[str] = "transition"
    eps: float
    gated: bool
    add_input: bool

    def composed(self, layers: Layers, operands: TransitionOperands) -> tuple[jax.Array]:
        x, w1, b1, w2, b2, mask = operands
        hidden = layers.linear(layers.normalise(x, self.eps), w1, b1)
        if self.gated:
            gates, values = jnp.split(hidden, 2, -1)
            hidden = jax.nn.swish(gates) * values
        else:
            hidden = jax.nn.relu(hidden)
        y = layers.linear(hidden.astype(x.dtype), w2, b2)
        return (finished(y, x.dtype, mask, x if self.add_input else None),)

    def axes(self, operands: TransitionOperands) -> OpAxes:
        rows = _rows(operands.x)[1]
        return {"x": (*rows, None), "mask": rows}, [(*rows, None)]

    def _planned(self, operands: TransitionOperands, sm: int) -> _plan.ResidentA | None:
        x, widths = operands.x, (operands.x.shape[-1], operands.w2.shape[1])
        if not (
            _fits(max(widths), *widths) and packing.is_small(max(widths), operands.w1.shape[1])
        ):
            return None
        return _plan.transition(sm, _rows(x)[0], *widths, self.gated)

    def launch(self, operands: TransitionOperands, sm: int) -> _plan.Launch | None:
        plan = self._planned(operands, sm)
        return None if plan is None else plan.launch

    def fused(self, library: Library, operands: TransitionOperands) -> tuple[jax.Array]:
        x, w1, b1, w2, b2, mask = operands
        plan = self._planned(operands, library.sm)
        assert plan is not None
        turn, parts = (
            plan.n_warps * (FRAGMENT if self.gated else _plan.WARP_N),
            1 + self.gated,
        )
        weights, biases = (
            jnp.split(y, parts, -1) for y in packing.in_n_tiles(packing.layer(w1, b1), parts, turn)
        )
        first, gates = (weights[-1], biases[-1]), (weights[0], biases[0])
        w2, b2 = packing.in_n_tiles(packing.layer(padding.pad_to_multiple(w2, 0, turn), b2))
        if scaling.is_needed(x.dtype, library):  # the hidden layer must fit float16 too
            scales = scaling.scale(
                packing.bound(first) * (jnp.maximum(packing.bound(gates), 1) if self.gated else 1)
            )
            first, w2 = packing.divided(first, scales), w2 * scales[:, None]
        if self.gated:
            first = packing.in_turns(first, gates)
        (output,) = packing.call_resident_a(
            *(library, "transition", (x, x if self.add_input else None, mask)),
            more=(
                *packing.packed(library, x.dtype, first),
                *packing.packed(library, x.dtype, (w2, b2)),
            ),
            widths=(operands.w2.shape[1],),
            eps=self.eps,
            gated=self.gated,
        )
        return (present(output),)

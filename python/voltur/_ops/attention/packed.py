"""Gated attention along the rows or the columns of one packed projection."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from voltur import _plan
from voltur._ops.attention.calls import Calls
from voltur._ops.attention.op import Attention
from voltur._ops.attention.operands import Operands, Slot
from voltur._ops.common import checks
from voltur._runtime.batching import Maybe, present
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted

SLOTS = ("query", "key", "value")
GATE = len(SLOTS)


class PackedOperands(NamedTuple):
    packed: jax.Array  # [X, Y, slots, heads, dim]: query, key, value and optionally a gate
    bias: Maybe  # [heads, S, S]
    mask: Maybe  # over keys, [batch, S]
    gate_bias: Maybe  # [heads, dim]
    scale: Maybe = None  # as in Operands. It has no gradient


@dataclass(frozen=True)
class PackedAttention:
    """The results are as Attention's."""

    name: ClassVar[str] = "packed_attention"
    scale: float
    column: bool  # S is X and the batch Y; else the other way round
    trim: bool  # queries past a row's last visible key give zeros, and cost nothing
    statistics: bool = False

    @property
    def with_residuals(self) -> "PackedAttention":
        return dataclasses.replace(self, statistics=True)

    def _attention(self, column: bool) -> Attention:
        layout, reach = "columns" if column else "seq", _plan.MAX_AXIS
        return Attention(self.scale, layout, 0, reach, reach, self.statistics)

    def _unpacked(self, operands: PackedOperands, in_place: bool = True) -> Operands:
        packed, bias, mask, _, scale = operands
        in_place &= packed.shape[-1] == _plan.stored_head_dim(packed.shape[-1])
        lengths = None
        if mask is not None:
            mask = mask[:, None, None]
            if self.trim:
                ends = jnp.where(mask, jnp.arange(1, mask.shape[-1] + 1, dtype=jnp.int32), 0)
                lengths = ends.max(-1, keepdims=True, initial=0)
        query, key, value = (
            Slot(packed, i).as_array() if in_place else packed[:, :, i] for i in range(GATE)
        )
        bias = None if bias is None else bias[None]
        return Operands(query, key, value, bias, mask, lengths, lengths, scale=scale)

    def _gate(self, operands: PackedOperands) -> jax.Array:
        """Its logits."""
        packed, bias = operands.packed, operands.gate_bias
        logits = checks.wide(packed[:, :, GATE])
        return logits if bias is None else logits + checks.wide(bias)

    def _gated(self, operands: PackedOperands, output: jax.Array) -> jax.Array:
        if operands.packed.shape[2] == GATE:
            return output
        return (checks.wide(output) * jax.nn.sigmoid(self._gate(operands))).astype(output.dtype)

    def reference(self, operands: PackedOperands) -> tuple[jax.Array, ...]:
        def turn(x: jax.Array) -> jax.Array:
            return x.swapaxes(0, 1) if self.column else x

        x = self._unpacked(operands._replace(packed=turn(operands.packed)), in_place=False)
        output, *statistics = self._attention(False).reference(x)
        return (self._gated(operands, turn(output)), *statistics)

    def axes(self, operands: PackedOperands) -> OpAxes:
        plane = (None, "batch") if self.column else ("batch", None)
        results = [(*plane, "heads", None), ("batch", "heads", None, None)]
        axes = {
            "packed": (*plane, None, "heads", None),
            "bias": ("heads", None, None),
            "mask": ("batch", None),
            "gate_bias": ("heads", None),
        }
        return axes, results[: 1 + self.statistics]

    def plan(self, operands: PackedOperands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        packed = operands.packed
        if math.prod(packed.shape[1 if self.column else 2 :]) > _plan.MAX_AXIS:
            raise ValueError(f"a row of the projection has more than {_plan.MAX_AXIS} elements")
        x = dataclasses.replace(self, trim=False)._unpacked(operands)  # lengths change no launch
        return self._attention(self.column).plan(x, sm, backward)

    def forward(self, library: Library, operands: PackedOperands) -> tuple[jax.Array, ...]:
        packed, bias = operands.packed, operands.gate_bias
        calls = Calls(self._attention(self.column), library, self._unpacked(operands))
        has_gate = packed.shape[2] > GATE and (bias is None or bias.dtype == packed.dtype)
        if has_gate and isinstance(calls.given.query, Slot) and calls.takes_gate():
            gate = Slot(packed, GATE).as_array(), None if bias is None else bias[None, :, None]
            return calls.forward(gate)
        output, *statistics = calls.forward()
        return (self._gated(operands, output), *statistics)

    def backward(
        self,
        library: Library,
        operands: PackedOperands,
        residuals: Residuals,
        cotangents: tuple[jax.Array, ...],
        wanted: Wanted,
    ) -> Gradients:
        packed, gate_bias = operands.packed, operands.gate_bias
        cotangent, has_gate = cotangents[0], packed.shape[2] > GATE
        calls = Calls(self._attention(self.column), library, self._unpacked(operands))
        # The gate moves from one factor of delta to the other, so the gated output serves.
        inner = calls.gradients(
            residuals,
            self._gated(operands, cotangent),
            {*wanted, *(SLOTS if "packed" in wanted else ())},
            cotangent if has_gate else None,
        )
        gradients: dict[str, Maybe] = {}
        slots = [inner.get(name) for name in SLOTS]
        if has_gate:
            products = present(residuals[0]).astype(jnp.float32) * cotangent.astype(jnp.float32)
            gate = products * jax.nn.sigmoid(-self._gate(operands))
            slots.append(gate.astype(packed.dtype))
            if gate_bias is not None:
                gradients["gate_bias"] = gate.sum((0, 1)).astype(gate_bias.dtype)
        if "packed" in wanted:
            gradients["packed"] = jnp.stack(list(map(present, slots)), 2)
        if "bias" in wanted:
            gradients["bias"] = present(inner["bias"])[0]
        return gradients

"""Attention on operands of rank 4, and the ways in which it runs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import jax

from voltur import _plan
from voltur._ops.attention import decoding, reference, unfused
from voltur._ops.attention.calls import Calls
from voltur._ops.attention.operands import Operands, Settings
from voltur._ops.common import checks
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted
from voltur._runtime.sharding import Axes


@dataclass(frozen=True)
class Attention(Settings):
    """The results are the output and, with `statistics`, [batch, heads, queries, 2]: a query's
    weights are exp(logit - the first) / the second, which is zero if it sees nothing."""

    name: ClassVar[str] = "dot_product_attention"
    may_decode: bool = False  # the backward pass cannot use the statistics of that kernel

    @property
    def with_residuals(self) -> "Attention":
        return dataclasses.replace(self, statistics=True, may_decode=False)

    def reference(self, operands: Operands) -> tuple[jax.Array, ...]:
        return reference.attend(self, operands)[: 1 + self.statistics]

    def _is_too_wide(self, x: Operands) -> bool:
        return max(x.query.shape[-1], x.value.shape[-1]) > _plan.MAX_HEAD_DIM

    def axes(self, operands: Operands) -> OpAxes:
        table: Axes = ("batch", "heads", None, None)
        vectors = table if self.layout == "heads" else ("batch", None, "heads", None)
        axes = dict.fromkeys(Operands._fields, table) | dict.fromkeys(
            ("query", "key", "value"), vectors
        )
        return axes, [vectors, table][: 1 + self.statistics]

    def plan(self, operands: Operands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        x = operands
        checks.require_tensor_dtype("query", x.query, backward)
        checks.require_dtype("bias", x.bias, checks.KERNEL_FLOATS)
        if self._is_too_wide(x):
            return []
        longest = max(self.sizes(x.query)[1], self.sizes(x.key)[1])
        if x.query_offset is not None and longest > _plan.MAX_QUERY_OFFSET:
            raise ValueError(f"with an offset, a length is at most {_plan.MAX_QUERY_OFFSET}")
        launches = self.problem(x).launches(sm, backward)
        if backward and x.bias is not None and x.bias.shape[3] > 1:
            self.bias_gradient_splits(x, x.bias, sm)  # which refuses too many blocks
        return launches

    def forward(self, library: Library, operands: Operands) -> tuple[jax.Array, ...]:
        if self._is_too_wide(operands):
            return unfused.attend(self, library, operands)[: 1 + self.statistics]
        if self.may_decode and decoding.suits(self, operands, library.sm):
            return decoding.forward(self, library, operands)
        return Calls(self, library, operands).forward()

    def backward(
        self,
        library: Library,
        operands: Operands,
        residuals: Residuals,
        cotangents: tuple[jax.Array, ...],
        wanted: Wanted,
    ) -> Gradients:
        if self._is_too_wide(operands):
            pull_back = jax.vjp(lambda x: unfused.attend(self, library, x)[0], operands)[1]
            return cast(Gradients, pull_back(cotangents[0])[0]._asdict())
        return Calls(self, library, operands).gradients(residuals, cotangents[0], wanted)

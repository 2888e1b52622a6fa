"""Attention's operands of rank 4, and its static arguments."""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._runtime import devices
from voltur._runtime.batching import Maybe, present

# In the order of kOrders in ffi/attention_layout.h: where the batch, the heads and the rows lie.
LAYOUTS = {"seq": (0, 2, 1), "heads": (0, 1, 2), "columns": (1, 2, 0)}


@dataclass(frozen=True)
class Slot:
    """Stands for packed[:, :, index], which the handlers read in place."""

    packed: jax.Array
    index: int

    def as_array(self) -> jax.Array:
        """For `Operands`. On its way to a handler, only its shape and dtype are used."""
        return cast(jax.Array, self)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:2], *self.packed.shape[3:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DTypeLike:
        return self.packed.dtype


class Operands(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: Maybe = None  # [batch, heads, queries, keys], broadcast over any axis
    mask: Maybe = None  # likewise
    query_lengths: Maybe = None  # int32 [batch, 1, 1, 1], broadcast over the batch
    key_lengths: Maybe = None  # likewise
    sinks: Maybe = None  # [1, heads, 1, 1]
    scale: Maybe = None  # float32 [1, 1, 1, 1]: a positive factor that is known only at run time
    query_offset: Maybe = None  # like the lengths
    query_segments: Maybe = None  # int32 [batch, 1, queries, 1], broadcast over the batch
    key_segments: Maybe = None  # int32 [batch, 1, 1, keys], likewise
    # Dropout takes one of these:
    seeds: Maybe = None  # int32 [batch, heads, 1, 2], broadcast over the first two
    kept: Maybe = None  # like the mask


@dataclass(frozen=True)
class Settings:
    scale: float
    layout: str
    soft_cap: float  # zero for none
    before: int  # query i sees the keys from i - before to i + after
    after: int
    statistics: bool
    dropout_rate: float = 0.0  # the op clears weights, and leaves the others as they are

    def by_head(self, x: jax.Array) -> jax.Array:
        """As [..., heads, rows, dim]. But for columns, this is its own inverse."""
        if self.layout == "columns":
            x = x.swapaxes(0, 1)
        return x if self.layout == "heads" else x.swapaxes(-2, -3)

    def in_layout(self, x: jax.Array) -> jax.Array:
        """The inverse of `by_head`."""
        return x.transpose(2, 0, 1, 3) if self.layout == "columns" else self.by_head(x)

    def batch(self, x: jax.Array) -> int:
        return x.shape[LAYOUTS[self.layout][0]]

    def sizes(self, x: jax.Array) -> tuple[int, int, int]:
        """Heads, length and head dim."""
        _, heads, rows = LAYOUTS[self.layout]
        return x.shape[heads - 4], x.shape[rows - 4], x.shape[-1]

    def stored_bias_keys(self, x: Operands) -> int | None:
        """The bias's row length in the kernel, if it is a matrix that the aligned path may take."""
        scores = (self.sizes(x.query)[1], self.sizes(x.key)[1])
        if x.bias is None or x.bias.shape[2:] != scores or x.query.dtype == jnp.float32:
            return None
        if x.bias.dtype not in (x.query.dtype, jnp.bfloat16):
            return None
        return _plan.stored_bias_keys(scores[1], x.bias.size, x.query.size)

    def has_dense_mask(self, x: Operands) -> bool:
        """Whether the mask may differ among the queries that read one key."""
        if x.mask is None:
            return False
        return x.mask.shape[2] > 1 or x.mask.shape[1] > self.sizes(x.key)[0]

    def bias_may_mask(self, x: Operands) -> bool:
        """One that all heads share is likely to be a mask, and is cheap to read once more."""
        (heads, queries, _), keys = self.sizes(x.query), self.sizes(x.key)[1]
        # Shorter problems have too few tiles to pay for that.
        if x.bias is None or heads == 1 or queries < 32 or keys <= 128:
            return False
        return x.bias.shape[1::2] == (1, keys) and (x.mask is None or x.mask.shape[1] == 1)

    def problem(self, x: Operands) -> _plan.Attention:
        heads, queries, key_dim = self.sizes(x.query)
        key_heads, keys, value_dim = self.sizes(x.value)
        pitch = self.stored_bias_keys(x)
        return _plan.Attention(
            *(1, self.batch(x.query), heads, key_heads, queries, keys, key_dim, value_dim),
            scale=self.scale,
            needs_general_path=bool(self.soft_cap or self.dropout_rate)
            or self.has_dense_mask(x)
            or self.bias_may_mask(x)
            or x.query_offset is not None
            or x.query_segments is not None,
            has_bias=x.bias is not None,
            bias_is_aligned=pitch is not None and pitch % 8 == 0,
            bias_varies_by_batch=x.bias is not None and len(x.bias) > 1,
            is_bfloat16=x.query.dtype == jnp.bfloat16,
            is_float32=x.query.dtype == jnp.float32,
            has_mixed_bias=pitch is not None and present(x.bias).dtype != x.query.dtype,
        )

    def bias_gradient_splits(self, x: Operands, bias: jax.Array, sm: int) -> int:
        """How many partial sums of the bias's gradient fill the GPU."""
        multiprocessors = devices.multiprocessors() or _plan.multiprocessors(sm)
        by_batch, by_head, by_query = (size > 1 for size in bias.shape[:3])
        return self.problem(x).bias_gradient_splits(
            sm, multiprocessors, by_batch, by_head, by_query
        )

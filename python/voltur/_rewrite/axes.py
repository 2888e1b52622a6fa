"""Follows the axes of attention's scores through transposes and reshapes.

An axis is a tuple of letters, as in an einsum, the slowest first. One of size 1 has none.
"""

import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

Axis = tuple[int, ...]
Layout = tuple[Axis, ...]


class NoMatch(Exception):
    """The program is not provably attention."""


class Letters:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._parts: dict[int, Axis] = {}

    def new(self, size: int) -> Axis:
        if size == 1:
            return ()
        self.sizes.append(size)
        return (len(self.sizes) - 1,)

    def flat(self, axes: Iterable[Axis]) -> Axis:
        """In place of a letter that a reshape has split, this has its parts."""
        return tuple(
            part
            for axis in axes
            for letter in axis
            for part in (self.flat([self._parts[letter]]) if letter in self._parts else (letter,))
        )

    def final(self, layout: Layout) -> Layout:
        return tuple(self.flat([axis]) for axis in layout)

    def reshaped(self, layout: Layout, shape: Sequence[int]) -> Layout:
        left, result = list(self.flat(layout)), []
        for size in shape:
            axis = []
            while size > 1:
                letter = left.pop(0)
                if size % self.sizes[letter]:
                    if self.sizes[letter] % size:
                        raise NoMatch
                    self._parts[letter] = self.new(size) + self.new(self.sizes[letter] // size)
                    letter, rest = self._parts[letter]
                    left.insert(0, rest)
                axis.append(letter)
                size //= self.sizes[letter]
            result.append(tuple(axis))
        return tuple(result)


def rearranged(x: jax.Array, source: Layout, target: Layout, sizes: Sequence[int]) -> jax.Array:
    """An axis of size 1 is broadcast, and stays so unless it merges with one that is not."""
    source = tuple(axis for axis, size in zip(source, x.shape, strict=True) if size != 1)
    held = [letter for axis in source for letter in axis]
    target = tuple(axis if set(axis) & set(held) else () for axis in target)
    order = [letter for axis in target for letter in axis]
    x = x.reshape([sizes[letter] for letter in held])
    x = x.transpose([held.index(letter) for letter in order if letter in held])
    if len(order) > len(held):
        x = x.reshape([sizes[letter] if letter in held else 1 for letter in order])
        x = jnp.broadcast_to(x, [sizes[letter] for letter in order])
    return x.reshape([math.prod(sizes[letter] for letter in axis) for axis in target])

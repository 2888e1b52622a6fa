"""Runs a function of arrays on each device's shard, on any kind of mesh."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, starmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from voltur._runtime.batching import Arrays, Function, Maybe
from voltur._runtime.loader import Library

# For each axis of an array, a name if the work may be split along it. Axes of one name are split
# together, except those of size 1. A result that lacks a name is summed over that split.
#
# The first array with a name limits its split. A later one may be shorter, as keys have fewer heads
# than queries. If the devices do not divide that one, each copies the entries that it needs, and a
# result of that length is summed. So a paged op lists its pools first: they are never copied.
Axes = tuple[str | None, ...]
_Specs = tuple[PartitionSpec, ...]
# A name, and the mesh axes over which some array has it split.
Split = tuple[str | None, tuple[str, ...]]
# From the splits of each operand, and of each result as far as they are known, to all in the order
# in which they decide. Without one, earlier operands decide.
Ranking = Callable[[Sequence[Sequence[Split]]], Iterable[Split]]


def row_axes(count: int) -> Axes:
    return tuple(f"rows{axis}" for axis in range(count))


def _mesh_axes(entry: object) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else ()


def _spec(mesh: Mesh, x: jax.ShapeDtypeStruct) -> list[tuple[str, ...]]:
    """For each axis of x, the mesh axes along which its shards differ, the major one first.

    XLA may shard over a part of a mesh axis, as after a reshape into fewer heads than devices.
    JAX's own conversion to a PartitionSpec fails on that.
    """
    if mesh.empty or x.sharding is None:
        return []
    shards = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    starts = [[part.start or 0 for part in shards[device]] for device in mesh.devices.flat]
    grid = np.reshape(starts, (*mesh.devices.shape, x.ndim))
    spans = {
        name: np.ptp(grid, axis).reshape(-1, x.ndim).max(0)
        for axis, name in enumerate(mesh.axis_names)
    }
    return [
        tuple(sorted((a for a in spans if spans[a][axis]), key=lambda a: -spans[a][axis]))
        for axis in range(x.ndim)
    ]


@dataclass(frozen=True)
class _Uneven:
    """An axis that its devices do not divide. They do once each entry is repeated."""

    axis: int
    size: int
    over: tuple[str, ...]
    devices: int

    @property
    def _repeated(self) -> int:
        return math.lcm(self.size, self.devices)

    def _start(self) -> jax.Array:
        return jax.lax.axis_index(self.over) * (self._repeated // self.devices)

    def share(self, x: jax.Array) -> jax.Array:
        """This device's entries of the whole array."""
        x = jnp.repeat(x, self._repeated // self.size, self.axis)
        count = self._repeated // self.devices
        return jax.lax.dynamic_slice_in_dim(x, self._start(), count, self.axis)

    def total(self, y: jax.Array) -> jax.Array:
        """The transpose of `share`, summed over the devices."""
        before, after = y.shape[: self.axis], y.shape[self.axis + 1 :]
        zeros = jnp.zeros((*before, self._repeated, *after), y.dtype)
        y = jax.lax.dynamic_update_slice_in_dim(zeros, y, self._start(), self.axis)
        y = y.reshape(*before, self.size, -1, *after).sum(self.axis + 1)
        return jnp.asarray(jax.lax.psum(y, self.over))


class _Splitter:
    def __init__(
        self,
        function: Function,
        axes: Sequence[Axes],
        shapes: Sequence[jax.ShapeDtypeStruct],
        count: int,
        ranking: Ranking | None,
    ) -> None:
        """`axes` and `shapes` are those of the `count` operands and then of the results."""
        self._function, self._count = function, count
        self._ranking = ranking or (lambda splits: chain(*splits[:count]))
        self._axes = [
            [(name if size > 1 else None, size) for name, size in zip(names, x.shape, strict=True)]
            for names, x in zip(axes, shapes, strict=True)
        ]
        self._limits: dict[str, int] = {}
        for name, size in (axis for array in self._axes for axis in array):
            if name:
                self._limits.setdefault(name, size)

    def split(
        self, mesh: Mesh | AbstractMesh, specs: Sequence[Sequence[object]]
    ) -> tuple[Callable[..., Arrays], _Specs, _Specs]:
        """The local function, and the specs of its operands and results."""
        splits = [
            [(name, _mesh_axes(entry)) for (name, _), entry in zip(axes, spec, strict=False)]
            for axes, spec in zip(self._axes, specs, strict=False)
        ]
        chosen: dict[str | None, tuple[str, ...]] = {}
        for name, wanted in self._ranking(splits):
            over = tuple(a for a in wanted if not any(a in c for c in chosen.values()))
            if over and name and self._limits[name] % math.prod(mesh.shape[a] for a in over) == 0:
                chosen.setdefault(name, over)

        devices = {name: math.prod(mesh.shape[a] for a in over) for name, over in chosen.items()}
        uneven = [
            [
                _Uneven(axis, size, chosen[name], devices[name])
                for axis, (name, size) in enumerate(axes)
                if size % devices.get(name, 1)
            ]
            for axes in self._axes
        ]

        def operand(index: int, x: jax.Array) -> jax.Array:
            for axis in uneven[index]:
                x = axis.share(x)
            return x

        def result(index: int, y: jax.Array) -> jax.Array:
            for axis in uneven[index]:
                y = axis.total(y)
            names = dict(self._axes[index])
            lacking = tuple(a for name, over in chosen.items() if name not in names for a in over)
            return jax.lax.psum(y, lacking) if lacking else y

        def local(*arrays: jax.Array) -> Arrays:
            results = self._function(tuple(starmap(operand, enumerate(arrays))))
            return tuple(starmap(result, enumerate(results, self._count)))

        def entry_for(name: str | None, size: int) -> tuple[str, ...] | None:
            return None if size % devices.get(name, 1) else chosen.get(name)

        every = tuple(PartitionSpec(*starmap(entry_for, axes)) for axes in self._axes)
        return local, every[: self._count], every[self._count :]

    def rule(self) -> SdyShardingRule:
        """The same for Shardy, which passes shardings along axes that have a factor in common."""
        multiples, mappings = {}, []
        for index, axes in enumerate(self._axes):
            factors: list[str | CompoundFactor] = []
            for axis, (name, size) in enumerate(axes):
                if name and size < self._limits[name]:  # a factor in common would limit the split
                    factors.append(f"{name}_of_{size}")
                elif name and size > self._limits[name]:  # query heads, after a pool's key heads
                    multiples[f"{name}_multiple"] = size // self._limits[name]
                    factors.append(CompoundFactor(name, f"{name}_multiple"))
                else:
                    factors.append(name or f"own_{index}_{axis}")
            mappings.append(ArrayMapping(*factors))
        return SdyShardingRule(
            tuple(mappings[: self._count]), tuple(mappings[self._count :]), **multiples
        )

    def automatic(self, arrays: Sequence[jax.Array]) -> Arrays:
        def partition(
            mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], results: Sequence[Any] = ()
        ) -> tuple[object, ...]:
            local, *specs = self.split(mesh, [_spec(mesh, x) for x in (*operands, *results)])
            inward, outward = (tuple(NamedSharding(mesh, s) for s in each) for each in specs)
            return mesh, local, outward, inward

        # custom_partitioning refuses constants, such as an arange on jax 0.6. The jit holds them.
        call = custom_partitioning(lambda *arrays: jax.jit(self._function)(arrays))
        call.def_partition(
            partition,
            infer_sharding_from_operands=lambda mesh, operands, _: partition(mesh, operands)[2],
            decode_shardings=False,
            sharding_rule=self.rule(),
        )
        return tuple(call(*arrays))

    def explicit(
        self, mesh: AbstractMesh, arrays: Sequence[jax.Array], results: Sequence[Any]
    ) -> Arrays:
        types = *map(jax.typeof, arrays), *results
        local, inward, outward = self.split(mesh, [kind.sharding.spec for kind in types])
        arrays = [_reshard(x, NamedSharding(mesh, s)) for x, s in zip(arrays, inward, strict=True)]
        # No names stand for all the axes that an enclosing vmap has not taken.
        explicit = _of_type(mesh, AxisType.Explicit)
        whole = len(explicit) == len(mesh.axis_names)
        call = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=inward,
            out_specs=outward,
            axis_names=frozenset() if whole else explicit,
        )
        return tuple(call(*arrays))


def _of_type(mesh: AbstractMesh, kind: AxisType) -> frozenset[str]:
    return frozenset(a for a, t in zip(mesh.axis_names, mesh.axis_types, strict=False) if t == kind)


def _reshard(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    moved: jax.Array = getattr(jax.sharding, "reshard", jax.device_put)(x, sharding)
    return moved


def partitioned(
    function: Function,
    operand_axes: Sequence[Axes],
    result_axes: Sequence[Axes],
    library: Library,
    ranking: Ranking | None = None,
    result_types: Sequence[Any] = (),
) -> Function:
    """On an explicit mesh, `result_types` tell the ranking how the results are to be split."""

    def local(arrays: Arrays) -> Arrays:
        return varying_alike((*function(varying_alike(arrays)), *arrays))[: len(result_axes)]

    def call(arrays: Arrays) -> Arrays:
        operands, structure = jax.tree.flatten(arrays)
        mesh = max((jax.typeof(x).sharding.mesh for x in operands), key=lambda m: len(m.axis_names))
        manual = _of_type(mesh, AxisType.Manual)
        explicit = _of_type(mesh, AxisType.Explicit) and hasattr(jax, "shard_map")
        alone = jax.device_count("cpu" if library.host else None) == 1
        if (alone and not explicit) or (manual and len(manual) == len(mesh.axis_names)):
            return local(arrays)

        def flat(operands: Arrays) -> Arrays:
            return tuple(jax.tree.leaves(local(jax.tree.unflatten(structure, operands))))

        bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
        results = jax.eval_shape(function, bare)
        pairs = zip((*operand_axes, *result_axes), (*arrays, *results), strict=True)
        axes, shapes = zip(*((a, x) for a, x in pairs if x is not None), strict=True)
        splitter = _Splitter(flat, axes, shapes, len(operands), ranking)
        leaves = (
            splitter.explicit(mesh, operands, result_types)
            if explicit
            else splitter.automatic(operands)
        )
        return tuple(jax.tree.unflatten(jax.tree.structure(results), leaves))

    return call


def varying_axes(kind: Any) -> frozenset[str]:
    manual = getattr(kind, "manual_axis_type", None)  # which of these there is depends on the jax
    return frozenset(manual.varying if manual is not None else getattr(kind, "vma", ()))


def varying_alike(arrays: Arrays) -> Arrays:
    """Under shard_map, lets all vary over the same mesh axes, so that shared gradients add up."""
    union = frozenset().union(*(varying_axes(jax.typeof(x)) for x in jax.tree.leaves(arrays)))

    def widen(x: Any) -> Any:
        missing = tuple(sorted(union - varying_axes(jax.typeof(x))))
        if not missing:
            return x
        if hasattr(jax.lax, "pcast"):
            return jax.lax.pcast(x, missing, to="varying")
        return getattr(jax.lax, "pvary")(x, missing)  # noqa: B009

    return tuple(jax.tree.map(widen, arrays))


def sharded_as(x: Maybe, kind: Any) -> Maybe:
    """With the sharding of this type. On an explicit mesh, a sharding is part of the type."""
    if x is None or jax.typeof(x).sharding.spec == kind.sharding.spec:
        return x
    return _reshard(x, kind.sharding)

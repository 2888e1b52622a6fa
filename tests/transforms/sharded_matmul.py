"""`dot_general` on four CPU devices. test_sharding.py runs these."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sharded import PARTITIONERS, partitioned_mesh, place
from support import Kernels, normal
from voltur._ops.matmul import routes
from voltur._testing import oracle

HOST = Kernels("sm75-host")
NUMBERS = ((2,), (1,)), ((0,), (0,))
# Of [batch, rows, depth], of [batch, depth, columns], and of the result.
SPECS = {
    "batch": (P("data"), P("data"), P("data")),
    "rows and columns": (P(None, "data"), P(None, None, "model"), P(None, "data", "model")),
    "depth": (P(None, None, "model"), P(None, "model"), P()),
    "depth of one": (P(None, None, "model"), P(), P()),
    "batch and depth": (P("data", None, "model"), P("data", "model"), P("data")),
    "batch of one": (P(), P("data"), P("data")),
    "sharded weights": (P(None, "data"), P(None, "data"), P(None, "data")),
    "rows against columns": (P(None, "data"), P(None, None, "data"), P(None, "data")),
    "scattered sum": (P(None, None, "model"), P(None, "model"), P(None, "model")),
}


@pytest.fixture(params=PARTITIONERS)
def mesh(request):
    yield from partitioned_mesh(request.param, (2, 2))


@pytest.fixture
def args(rng, monkeypatch):
    monkeypatch.setattr(routes, "gains", lambda problem, sm: True)
    shapes = (2, 128, 48), (2, 48, 32), (2, 128, 32)
    return [normal(rng, *shape, dtype="float32") for shape in shapes]


def with_gradients(dot):
    def program(a, b, cotangent):
        result, pull_back = jax.vjp(dot, a, b)
        return result, *pull_back(cotangent)

    return program


def gathered(compiled):
    """How many numbers arrive by all-gather."""
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\(", compiled.as_text())
    return sum(np.prod(list(map(int, shape.split(",")))) for shape in shapes)


def assert_right(actual, a, b, cotangent):
    result, pull_back = oracle.vjp("dot_general", a, b, NUMBERS)
    for got, want in zip(actual, (result, *pull_back(cotangent).values()), strict=True):
        assert oracle.error(got, want) <= oracle.TF32_TOLERANCE["float32"]


@pytest.mark.parametrize("split", SPECS)
def test_no_all_gather_that_xla_would_not_make(mesh, args, split):
    placed, options = place(mesh, args, SPECS[split]), {"dimension_numbers": NUMBERS}
    shardings = [NamedSharding(mesh, SPECS[split][i]) for i in (2, 0, 1)]
    if AxisType.Explicit in mesh.axis_types:
        options["out_sharding"] = shardings[0]
    stock, ours = (
        jax.jit(with_gradients(functools.partial(dot, **options)), out_shardings=tuple(shardings))
        for dot in (jax.lax.dot_general, HOST.op("dot_general"))
    )
    compiled = HOST.compile(ours, *placed)
    assert_right(compiled(*placed), *args)
    assert gathered(compiled) <= gathered(stock.lower(*placed).compile())


@pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs a newer jax")
def test_shard_map(mesh, args):
    def local(a, b):
        return jax.lax.psum(HOST.op("dot_general")(a, b, NUMBERS), "model")

    specs = P(None, "data", "model"), P(None, "model"), P(None, "data")
    dot = jax.shard_map(local, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
    assert_right(HOST.jit(with_gradients(dot), *place(mesh, args, specs)), *args)


def test_vmap_over_a_sharded_axis(mesh, args):
    dot = jax.vmap(HOST.op("dot_general", dimension_numbers=(((1,), (0,)), ((), ()))))
    placed = place(mesh, args, SPECS["batch"])
    compiled = HOST.compile(with_gradients(dot), *placed)
    assert_right(compiled(*placed), *args)
    assert gathered(compiled) == 0


def test_one_device_of_several(args):
    dot = HOST.op("dot_general", dimension_numbers=NUMBERS)
    assert_right(with_gradients(dot)(*jax.device_put(args, jax.devices()[3])), *args)

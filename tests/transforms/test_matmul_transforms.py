"""`dot_general` under the transforms that the other ops lack, beside `lax.dot_general`."""

import functools

import jax
import jax.numpy as jnp
import pytest
import voltur
from jax import export
from support import Kernels, normal
from voltur._runtime import loader
from voltur._testing import oracle

NUMBERS = ((1,), (0,)), ((), ())


def loss(dot):
    return lambda a, b: jnp.square(dot(a, b)).sum()


def stacked(x):
    return jnp.stack([x, -2 * x])


def hessian_times(dot, a, b):
    return jax.jvp(jax.grad(loss(dot), (0, 1)), (a, b), (a[::-1], b[::-1]))[1]


def third_derivative(dot, a, b):
    def norm_of_gradient(function):
        return lambda a, b: jnp.square(jax.grad(function)(a, b)).sum()

    return jax.grad(norm_of_gradient(norm_of_gradient(loss(dot))), 1)(a / 8, b / 8)


def in_a_scan(dot, a, b):
    def total(b):
        return jax.lax.scan(lambda sum, a: (sum + loss(dot)(a, b), None), 0.0, stacked(a))[0]

    return jax.grad(total)(b)


TRANSFORMS = {
    "jvp": lambda dot, a, b: jax.jvp(dot, (a, b), (a[::-1], b[::-1])),
    "jacfwd": lambda dot, a, b: jax.jacfwd(lambda s: dot(a * s[0] + s[1], b))(jnp.ones(2)).T,
    "linearize": lambda dot, a, b: jax.linearize(dot, a, b)[1](a[::-1], b[::-1]),
    "transpose": lambda dot, a, b: jax.linear_transpose(lambda a: dot(a, b), a)(a[:, :24]),
    "hessian": hessian_times,
    "third derivative": third_derivative,
    "vmap of the left": lambda dot, a, b: jax.vmap(dot, (0, None))(stacked(a), b),
    "vmap of the right": lambda dot, a, b: jax.vmap(dot, (None, 2))(a, jnp.stack([b, -b], 2)),
    "vmap of grad": lambda dot, a, b: jax.vmap(jax.grad(loss(dot), 1))(stacked(a), stacked(b)),
    "grad of vmap": lambda dot, a, b: jax.grad(loss(jax.vmap(dot, (0, None))), 1)(stacked(a), b),
    "checkpoint": lambda dot, a, b: jax.grad(jax.checkpoint(loss(dot)), (0, 1))(a, b),
    "scan": in_a_scan,
}


@pytest.fixture
def args(rng):
    return normal(rng, 40, 48, dtype="float32"), normal(rng, 48, 24, dtype="float32")


def assert_tf32(actual, expected, times=1):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert oracle.error(got, want) <= times * oracle.TF32_TOLERANCE["float32"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_matmul_of_a_transform_is_ours(host, args, name):
    ours = host.op("dot_general_by_route", dimension_numbers=NUMBERS, route="streaming")
    transformed = functools.partial(TRANSFORMS[name], ours)
    assert "stablehlo.dot_general" not in jax.jit(transformed).lower(*args).as_text()
    exact = functools.partial(jax.lax.dot_general, dimension_numbers=NUMBERS, precision="highest")
    expected = jax.jit(functools.partial(TRANSFORMS[name], exact))(*args)
    assert_tf32(host.jit(transformed, *args), expected, oracle.GRADIENT_SLACK)


def test_without_jit(host, args):
    ours = host.op("dot_general_by_route", dimension_numbers=NUMBERS, route="scaled")
    result, pull_back = oracle.vjp("dot_general", *args, NUMBERS)
    assert oracle.TOLERANCE["float32"] < oracle.error(ours(*args), result) <= 1e-3
    assert_tf32(jax.grad(loss(ours))(*args), pull_back(2 * result)["lhs"])


def test_vmap_can_make_a_matmul_worth_the_kernels(host, rng):
    row, weights = normal(rng, 128, dtype="float32"), normal(rng, 128, 128, dtype="float32")
    dot = host.op("dot_general", rhs=weights, dimension_numbers=(((0,), (0,)), ((), ())))
    assert "voltur_sm" not in jax.jit(dot).lower(row).as_text()
    rows = normal(rng, 4096, 128, dtype="float32")
    assert_tf32(host.jit(jax.vmap(dot), rows), oracle.wide(rows) @ weights)


def test_strict_promotion(host, args):
    ours = host.op("dot_general_by_route", dimension_numbers=NUMBERS, route="scaled")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_tf32(host.jit(ours, *args), oracle.dot_general(*args, NUMBERS))


def test_a_gpu_process_may_compute_on_the_cpu(pretend, monkeypatch, host, rng):
    pretend(("Tesla T4", 75))
    monkeypatch.setattr(loader, "register", lambda library: None)
    args = normal(rng, 2, 1024, 1024, dtype="float32")
    dot = jax.jit(functools.partial(voltur.dot_general, dimension_numbers=NUMBERS))
    assert "voltur_sm75_matmul" in dot.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    actual = Kernels("xla").jit(dot, *args)
    assert oracle.error(actual, oracle.dot_general(*args, NUMBERS)) <= oracle.TOLERANCE["float32"]


def test_symbolic_shapes_are_xlas(host, args):
    shape = export.symbolic_shape("rows, 48")
    dot = jax.jit(host.op("dot_general", dimension_numbers=NUMBERS))
    exported = export.export(dot)(jax.ShapeDtypeStruct(shape, "float32"), args[1])
    assert_tf32(exported.call(*args), oracle.dot_general(*args, NUMBERS))

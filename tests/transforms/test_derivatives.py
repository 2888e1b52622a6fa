"""Forward mode and second derivatives of calls that name no implementation."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inputs import operands
from support import Unnamed, squares
from voltur._testing import oracle
from voltur._testing.comparison import function_of
from voltur._testing.samples import samples

OPS = ["dot_product_attention", "layer_norm"]


def scanned(f):
    return lambda x: jax.lax.scan(
        lambda y, _: (y + f(x * (1 + y / 1e4).astype(x.dtype)), None), 0.0, None, 2
    )[0]


def along(f, x):
    """As a function of two numbers."""
    return lambda s: f((x * s[0] + x[::-1] * s[1]).astype(x.dtype))


def twice(f):
    return jax.grad(lambda x: jnp.square(jax.grad(f)(x).astype("float32")).sum())


TRANSFORMS = {
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,)),
    "linearize": lambda f, x: jax.linearize(f, x)[1](x),
    "jacfwd": lambda f, x: jax.jacfwd(along(f, x))(jnp.ones(2)),
    "hessian": lambda f, x: jax.hessian(along(f, x))(jnp.ones(2)),
    "grad of grad": lambda f, x: twice(f)(x),
    "grad of jvp": lambda f, x: jax.grad(lambda x: jax.jvp(f, (x,), (x[::-1],))[1])(x),
    "jvp of jvp": lambda f, x: jax.jacfwd(jax.jacfwd(along(f, x)))(jnp.ones(2)),
    "jvp of vmap": lambda f, x: jax.jvp(jax.vmap(f), *[(jnp.stack([x, -x]),)] * 2),
    "twice through remat": lambda f, x: twice(jax.checkpoint(f))(x),
    "twice through scan": lambda f, x: twice(scanned(f))(x),
}


@pytest.fixture
def unnamed(host, monkeypatch, pretend):
    pretend(("Tesla T4", 75))
    jax.clear_caches()
    yield Unnamed(monkeypatch)
    jax.clear_caches()


def assert_alike(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert oracle.relative_error(got, want) <= 2 * oracle.GRADIENT_SLACK * 1e-3


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("op", OPS)
def test_they_warn_and_give_the_references(unnamed, rng, op, transform):
    x, *rest = operands(op, rng)

    def derivative(name):
        loss = squares(lambda x: jnp.sin(function_of(op)(x, *rest, implementation=name)))
        return jax.jit(lambda x: TRANSFORMS[transform](loss, x))(x)

    with pytest.warns(RuntimeWarning, match="only first derivatives"):
        assert_alike(derivative(None), derivative("xla"))


def test_a_gradient_does_not_warn(unnamed, rng):
    x, *rest = operands(OPS[0], rng)
    loss = squares(jax.vmap(lambda x: function_of(OPS[0])(x, *rest)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        unnamed.jit(jax.grad(jax.checkpoint(loss)), np.stack([x, x]))


EACH_OP = {x.op: x for label, x in samples().items() if ", float16" in label and x.differentiable}


@pytest.mark.filterwarnings("ignore:voltur")
@pytest.mark.parametrize("op", EACH_OP)
def test_a_hessian_vector_product_of_every_op(unnamed, op):
    sample = EACH_OP[op]
    varied = {name: sample.arrays[name] for name in sample.differentiable}

    def product(name):
        def loss(varied):
            results = jax.tree.leaves(sample.call(name)(sample.arrays | varied))
            return sum(jnp.square(y.astype("float32")).mean() for y in results) * 100

        found = jax.jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (x,))[1])(varied)
        return found[0], found[1][sample.differentiable[0]]

    assert_alike(product(None), product("xla"))

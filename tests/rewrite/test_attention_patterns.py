"""`accelerate` and `install` find attention that is written by hand, and nothing else."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
import written
from support import normal
from voltur._rewrite import matching, target
from voltur._testing import oracle
from written import ATTENTION, LOOKALIKES, mix, plain, scores, softmax


@pytest.fixture(params=["accelerate", "install"])
def rewrite(request, sm75):
    """Gives a context in which a function is rewritten."""

    @contextlib.contextmanager
    def rewritten(function):
        if request.param == "accelerate":
            yield voltur.accelerate(function, implementation=sm75.name)
        else:
            with voltur.install(sm75.name):
                yield function

    return rewritten


def operands(rng, dtype="float32"):
    shape = written.BATCH, written.LENGTH, written.HEADS, written.DIM
    return tuple(normal(rng, 3, *shape, dtype=dtype))


def with_gradients(function):
    def run(*args):
        result, pull_back = jax.vjp(function, *args)
        return result, pull_back(
            jnp.cos(jnp.arange(result.size)).reshape(result.shape).astype(result.dtype)
        )

    return run


def is_ours(function, *args):
    """Whether the kernel runs, and no softmax of XLA's is left."""
    text = jax.jit(function).lower(*args).as_text()
    return "_attention_v" in text and "stablehlo.exponential" not in text


def assert_alike(actual, expected, dtype="float32", times=oracle.GRADIENT_SLACK):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert oracle.relative_error(got, oracle.wide(want)) <= times * oracle.TF32_TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", ATTENTION, ids=lambda x: x.__name__)
def test_results_and_gradients_are_the_programs_own(rewrite, rng, form, dtype):
    args = operands(rng, dtype)
    with rewrite(form) as ours:
        assert is_ours(with_gradients(ours), *args)
        actual = jax.jit(with_gradients(ours))(*args)
    assert actual[0].dtype == jax.eval_shape(form, *args).dtype
    expected = jax.jit(with_gradients(form))(*(x.astype("float32") for x in args))
    assert_alike(actual[0], expected[0], dtype, 1)
    assert_alike(actual[1], expected[1], dtype)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left_alone(rewrite, rng, name):
    with rewrite(LOOKALIKES[name]) as ours:
        assert "_attention_v" not in jax.jit(ours).lower(*operands(rng)).as_text()


def test_rows_that_a_bias_and_a_mask_hide_between_them(rewrite, rng):
    args = operands(rng)
    with rewrite(written.two_kinds_of_mask) as ours:
        assert is_ours(ours, *args)
        actual = jax.jit(ours)(*args)
    assert oracle.error(actual, np.asarray(written.two_kinds_of_mask(*args))) < 1e-3


def test_weights_that_are_used_elsewhere(sm75, rng):
    def both(q, k, v):
        weights = softmax(scores(q, k))
        return mix(weights, v), weights.max()

    args = operands(rng)
    ours = voltur.accelerate(both, implementation=sm75.name)
    assert "_attention_v" not in jax.jit(ours).lower(*args).as_text()
    assert is_ours(voltur.accelerate(lambda *x: both(*x)[0], implementation=sm75.name), *args)
    expected = jax.jit(both)(*args)
    with voltur.install(sm75.name):
        assert_alike(jax.jit(both)(*args), expected)


def test_repeated_heads_and_broadcast_masks_are_not_copied(rewrite, rng):
    with rewrite(written.cleared_after_the_softmax) as ours:
        text = jax.jit(ours).lower(*operands(rng, "float16")).as_text()
    (call,) = (line for line in text.splitlines() if "_attention_v" in line)
    assert call.count("tensor<1x2x24x2x16xf16>") == 2  # the keys and the values
    assert "tensor<1x2x1x1x24xi32>" in call  # the mask's words


NESTS = {
    "jit": lambda f: jax.jit(lambda *x: jnp.sin(f(*x))),
    "scan": lambda f: lambda q, k, v: jax.lax.scan(lambda q, _: (f(q, k, v), None), q, None, 2)[0],
    "cond": lambda f: lambda q, k, v: jax.lax.cond(q.sum() < 1e9, f, lambda *x: x[0], q, k, v),
    "remat": jax.checkpoint,
    "vmap": lambda f: lambda *x: jax.vmap(f)(*(jnp.stack([y, -y]) for y in x)),
}


@pytest.mark.parametrize("nest", NESTS)
def test_inside_other_transforms(rewrite, rng, nest):
    args, function = operands(rng), NESTS[nest](written.float32_softmax)
    with rewrite(function) as ours:
        assert is_ours(with_gradients(ours), *args)
        actual = jax.jit(with_gradients(ours))(*args)
    assert_alike(actual, jax.jit(with_gradients(function))(*args))


@pytest.mark.parametrize("custom", [False, True])
def test_both_derivative_rules_of_jaxs_softmax(rewrite, rng, custom):
    with jax.softmax_custom_jvp(custom), rewrite(plain) as ours:
        assert is_ours(with_gradients(ours), *operands(rng))


def test_a_fault_of_ours_leaves_the_program_running(rewrite, monkeypatch, rng):
    monkeypatch.setattr(matching, "find", None)
    monkeypatch.setattr(target, "_warned", set())
    with rewrite(plain) as ours, pytest.warns(RuntimeWarning, match="program's own"):
        assert not is_ours(ours, *operands(rng))


def test_inside_a_while_loop(rewrite, rng):
    def loop(q, k, v):
        return jax.lax.while_loop(
            lambda x: x[0] < 2, lambda x: (x[0] + 1, plain(x[1], k, v)), (0, q)
        )

    args = operands(rng)
    with rewrite(loop) as ours:
        text = jax.jit(ours).lower(*args).compile().as_text()  # XLA drops a loop's dead code
        assert "_attention_v" in text
        assert "exponential(" not in text
        actual = jax.jit(ours)(*args)
    assert_alike(actual, jax.jit(loop)(*args))


@pytest.mark.filterwarnings("ignore:voltur.*only first derivatives")
def test_second_derivatives_still_work(rewrite, rng):
    def product(f):
        return jax.jit(lambda *x: jax.jvp(jax.grad(lambda *x: jnp.square(f(*x)).sum()), x, x)[1])

    args = operands(rng)
    with rewrite(plain) as ours:
        actual = product(ours)(*args)
    assert_alike(actual, product(plain)(*args))


def test_accelerate_takes_any_pytree_and_runs_eagerly(sm75, rng):
    def function(arrays, name, *, times):
        return {"name": name * times, "y": plain(*arrays), "none": None}

    args = operands(rng)
    result = voltur.accelerate(function, implementation=sm75.name)(args, "a", times=2)
    assert (result["name"], result["none"]) == ("aa", None)
    assert 1e-5 < oracle.relative_error(result["y"], np.asarray(plain(*args))) < 1e-3

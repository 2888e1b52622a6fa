"""`voltur.explain` works from shapes alone."""

import inspect

import jax
import jax.numpy as jnp
import pytest
import voltur
from voltur._bench.program_workloads import PROGRAMS
from voltur._runtime import loader
from written import plain

X = jax.ShapeDtypeStruct((1024, 1024), "float32")


@pytest.fixture(autouse=True)
def no_library(monkeypatch):
    monkeypatch.setattr(loader, "register", None)


def test_lines_shares_and_advice():
    def program(x, steps):
        x = jax.lax.scan(lambda x, _: (x @ x, None), x, None, steps)[0]
        _ = x @ x @ x  # which nothing uses
        return jnp.dot(x, x, precision="highest")

    explanation = voltur.explain(program, X, steps=3)
    assert explanation.tensor_core_share == 0.75
    first, (_, _, loop, exact, *_) = (
        inspect.getsourcelines(program)[1],
        str(explanation).splitlines(),
    )
    assert f"test_explain.py:{first + 1} " in loop
    assert "1x1024x1024x1024 | 75.0% | tensor cores" in loop
    assert f"test_explain.py:{first + 3} " in exact
    assert "more than TF32" in exact


@pytest.mark.parametrize(
    ("size", "dtype", "name", "words"),
    [
        (8, "float32", "sm75", "too small"),
        (8, "float32", "sm80", "by XLA"),
        (1024, "int32", "sm70", "it is int32"),
        (1024, "float16", "sm70", "by XLA"),
    ],
)
def test_places(size, dtype, name, words):
    x = jax.ShapeDtypeStruct((size, size), dtype)
    assert words in str(voltur.explain(jnp.matmul, x, x, implementation=name))


@pytest.mark.parametrize(
    ("transform", "times"),
    [
        (lambda f: f, 1),
        (jax.grad, 3),
        (lambda f: jax.value_and_grad(jax.checkpoint(f)), 4),
        (lambda f: lambda x: jax.vmap(f)(jnp.stack([x] * 5)), 5),
    ],
)
def test_attention_counts_with_its_transforms(transform, times):
    x = jax.ShapeDtypeStruct((2, 100, 4, 16), "bfloat16")
    text = str(voltur.explain(transform(lambda x: jnp.square(plain(x, x, x)).sum()), x))
    assert "matmul |" not in text
    assert f"100.0% of {times * 4 * x.size * 100:.3g} FLOPs" in text


@pytest.mark.parametrize("name", list(PROGRAMS)[:2])
def test_the_benchmarks_programs(name):
    model = PROGRAMS[name]
    args = jax.eval_shape(lambda: model.arguments(name.rpartition(" ")[2]))
    assert voltur.explain(model.program(model.forward), *args).tensor_core_share == 1

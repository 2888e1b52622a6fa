"""`voltur.install`: matmuls, attention by name, and the way back."""

import gc
import importlib
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from inputs import qkv
from jax import export
from jax.extend.core import Primitive
from support import normal
from voltur._rewrite import internals, target, tracing
from voltur._testing import oracle
from written import plain

X = np.random.default_rng(0).standard_normal((2, 1024, 768), "float32")


def loss(x):
    return jnp.square(x[0] @ x[1, :768]).sum()


def calls(function, *args, handler="matmul"):
    return jax.jit(function).lower(*args).as_text().count(f"_host_{handler}")


@pytest.fixture(autouse=True)
def fresh_warnings(host, monkeypatch):
    monkeypatch.setattr(target, "_warned", set())


@pytest.mark.parametrize("way", ["install", "accelerate"])
def test_the_matmuls_of_a_gradient(host, way):
    expected = jax.jit(jax.grad(loss))(X)
    with voltur.install(host.name if way == "install" else "xla"):
        ours = loss if way == "install" else voltur.accelerate(loss, implementation=host.name)
        text = jax.jit(jax.grad(ours)).lower(X).as_text()
        actual = jax.jit(jax.grad(ours))(X)
    assert not [line for line in text.splitlines() if "dot_general" in line and "xf32>, " in line]
    assert 1e-5 < oracle.relative_error(actual, np.asarray(expected)) < 1e-3
    assert calls(jax.grad(loss), X) == 0


def test_a_function_that_was_compiled_before(host):
    product = jax.jit(lambda x: x[0] @ x[1, :768])
    exact = product(X)
    with voltur.install(host.name):
        assert 1e-5 < oracle.relative_error(product(X), np.asarray(exact)) < 1e-3
    np.testing.assert_array_equal(product(X), exact)


def test_what_stays_xlas(host):
    with voltur.install(host.name):
        assert calls(jax.default_matmul_precision("highest")(loss), X) == 0
        assert calls(loss, X[:, :16, :16]) == 0
        assert "_host_matmul" not in export.export(jax.jit(loss))(X).mlir_module()
    with voltur.install("sm80-host"):
        assert calls(loss, X) == 0


def test_each_half_can_be_left_out(host, rng):
    args = qkv(rng, 2, 4, 24, 24, 16)
    for products, attention in itertools.product((False, True), repeat=2):
        with voltur.install(host.name, products=products, attention=attention):
            assert bool(calls(loss, X)) == products
            assert bool(calls(plain, *args, handler="attention")) == attention


@pytest.mark.parametrize("order", list(itertools.permutations(range(2))))
def test_nested_installs_are_undone_in_any_order(order):
    def state():
        return Primitive.bind, jax.nn.dot_product_attention, calls(loss, X), list(sys.meta_path)

    before, names = state(), ["sm70-host", "sm75-host"]
    installations = list(map(voltur.install, names))
    installations[order[0]].undo()
    assert f"voltur_{names[order[1]][:4]}" in jax.jit(loss).lower(X).as_text()
    installations[order[1]].undo()
    assert state() == before


def test_without_a_gpu_it_says_so_once_and_changes_nothing(pretend):
    pretend()
    stock = jax.nn.dot_product_attention
    with pytest.warns(RuntimeWarning, match="runs unchanged") as caught:
        installations = voltur.install(), voltur.install()
    assert len(caught) == 1
    assert jax.nn.dot_product_attention is stock
    for installation in installations:
        installation.undo()
    assert voltur.accelerate(lambda x: x)(stock) is stock


def test_an_interface_that_has_changed_gets_one_warning(host, monkeypatch, rng):
    monkeypatch.setattr(internals, "_module", lambda name: sys)
    with pytest.warns(RuntimeWarning, match="interface has changed"):
        installation = voltur.install(host.name)
    with installation:
        assert calls(loss, X) == 0
        assert calls(jax.nn.dot_product_attention, *qkv(rng), handler="attention") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "implementation": "xla"},
        {"mask": np.tri(40, k=-3, dtype=bool)},
        {"mask": np.tri(40, k=-3, dtype=bool), "bias": np.eye(40, dtype="float32")},
        {"key_value_seq_lengths": np.int32([0, 9]), "query_seq_lengths": np.int32([30, 40])},
        {"key_value_seq_lengths": np.int32([40, 9]), "local_window_size": (3, 0), "scale": 0.3},
    ],
    ids=",".join,
)
def test_jax_nn_keeps_its_results_where_a_query_sees_no_key(host, rng, options):
    args = qkv(rng, 2, 4, dtype="float32", key_heads=2)

    def attend(*args):
        return jax.nn.dot_product_attention(*args, **options)

    expected = np.asarray(attend(*args))
    with voltur.install(host.name):
        assert calls(attend, *args, handler="attention_v") == 1
        assert 1e-5 < oracle.error(attend(*args), expected) < 1e-3


@pytest.mark.filterwarnings("ignore:voltur")
def test_calls_that_we_cannot_serve_go_to_jax_nn(host, rng):
    args = qkv(rng, dtype="float32")
    with voltur.install(host.name):
        with jax.default_matmul_precision("highest"):
            assert calls(jax.nn.dot_product_attention, *args, handler="attention") == 0
        if jax.__version_info__ >= (0, 8):
            assert len(jax.nn.dot_product_attention(*args, return_residual=True)) == 2
        with pytest.raises(ValueError, match="value shape should be"):
            jax.nn.dot_product_attention(*args[:2], args[2][:, :5])


def test_a_package_that_is_imported_later(host, monkeypatch, tmp_path, rng):
    (tmp_path / "tokamax.py").write_text("def dot_product_attention(query, key, value): return 0")
    monkeypatch.syspath_prepend(tmp_path)
    with voltur.install(host.name):
        assert "tokamax" not in sys.modules
        module = __import__("tokamax")
        del sys.modules["tokamax"]
        assert calls(module.dot_product_attention, *qkv(rng), handler="attention") == 1
    assert module.dot_product_attention(*qkv(rng)) == 0


def test_haiku_draws_keys_and_makes_parameters_as_before(host, rng):
    hk = importlib.import_module("haiku")

    @hk.transform
    def model(x):
        layer = hk.MultiHeadAttention(2, 16, w_init=hk.initializers.VarianceScaling())
        return hk.dropout(hk.next_rng_key(), 0.1, layer(x, x, x, np.tri(20)[None, None]))

    def run(key, x):
        return model.apply(model.init(key, x), key, x)

    args = jax.random.key(0), normal(rng, 2, 20, 32, dtype="float32")
    expected = np.asarray(jax.jit(run)(*args))
    with voltur.install(host.name):
        assert oracle.relative_error(host.jit(run, *args), expected) < 1e-3


def test_no_tracer_is_kept(host, rng):
    def held():
        gc.collect()
        return sum(len(x.ops) for x in gc.get_objects() if type(x) is tracing._Watcher)

    args, gradient = qkv(rng, 2, 4, 24, 24, 16), jax.grad(lambda *x: plain(*x).sum())
    with voltur.install(host.name):
        before = held()
        assert calls(gradient, *args, handler="attention")
        assert held() <= before
        with jax.checking_leaks():
            assert jax.jit(gradient)(*args).shape == args[0].shape

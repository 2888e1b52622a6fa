"""The `attention_fn`s give the results of Flax's own layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur.linen
import voltur.nnx
from flax import linen, nnx
from support import normal
from voltur._testing import oracle

# The first three queries are padding, and see no key.
REAL = np.arange(40) >= 3
MASK = (np.tri(40) * REAL * REAL[:, None]).astype("float32")[None, None]


def assert_tf32(actual, expected, times=1):
    got, want = (np.concatenate([*map(np.ravel, jax.tree.leaves(x))]) for x in (actual, expected))
    assert oracle.relative_error(got, want) <= times * oracle.TF32_TOLERANCE["float32"]


def linen_layer(name, **options):
    ours = {"attention_fn": functools.partial(voltur.linen.attention_fn, implementation=name)}
    return linen.MultiHeadDotProductAttention(2, **options, **(ours if name else {}))


def nnx_layer(name, **options):
    ours = {"attention_fn": functools.partial(voltur.nnx.attention_fn, implementation=name)}
    return nnx.MultiHeadAttention(4, 64, rngs=nnx.Rngs(0), **options, **(ours if name else {}))


@pytest.fixture
def x(rng):
    return normal(rng, 2, 40, 64, dtype="float32")


@pytest.fixture(autouse=True)
def on_the_cpu(host):
    """Where Flax's float32 is exact."""


@pytest.mark.parametrize(("rate", "deterministic"), [(0.0, False), (0.3, False), (0.3, True)])
def test_linen_with_a_mask_and_dropout(host, x, rate, deterministic):
    def program(name):
        layer = linen_layer(name, dropout_rate=rate, deterministic=deterministic)

        def run(params):
            y = layer.apply(params, x, mask=MASK, rngs={"dropout": jax.random.key(1)})
            return jnp.square(y).sum(), y

        return jax.grad(run, has_aux=True)

    params = linen_layer(None).init(jax.random.key(0), x)
    actual, expected = host.jit(program(host.name), params), jax.jit(program(None))(params)
    assert_tf32(actual[1], expected[1])
    assert_tf32(actual[0], expected[0], oracle.GRADIENT_SLACK)


def test_linen_drops_each_head_on_its_own(host):
    q, v = jnp.zeros((1, 64, 2, 64)), jnp.broadcast_to(jnp.eye(64)[:, None], (1, 64, 2, 64))
    options = {"broadcast_dropout": False, "dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    kept = voltur.linen.attention_fn(q, q, v, **options, implementation=host.name)[0] != 0
    assert (kept[:, 0] == kept[:, 1]).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("wide", [False, True])
def test_linen_dtypes(host, x, wide):
    q = x.reshape(2, 40, 2, 32)
    options = {"dtype": jnp.bfloat16, "force_fp32_for_softmax": wide, "bias": x[0, :, :40]}
    ours = voltur.linen.attention_fn(q, q, q, mask=MASK, **options, implementation=host.name)
    stock = linen.dot_product_attention(q, q, q, mask=MASK, **options)
    assert ours.dtype == (jnp.float32 if wide else jnp.bfloat16) == stock.dtype
    assert oracle.error(ours, oracle.wide(stock)) < 2 * oracle.TOLERANCE["bfloat16"]


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_nnx_with_grouped_heads(host, x, rate):
    def run(name):
        layer = nnx_layer(
            name, num_kv_heads=2, dropout_rate=rate, decode=False, deterministic=False
        )
        return layer(x, mask=np.broadcast_to(REAL, (2, 1, 40, 40)), is_causal=True)

    assert_tf32(host.jit(lambda: run(host.name)), run(None))


def test_nnx_decodes(host, x):
    def run(name):
        layer = nnx_layer(name, decode=True)
        layer.init_cache((2, 300, 64))
        return [layer(x[:, i, None]) for i in range(3)]

    assert_tf32(host.jit(lambda: run(host.name)), run(None))


def test_what_the_kernels_cannot_honour(host, x):
    params = linen_layer(None).init(jax.random.key(0), x)

    def sown(name):
        return linen_layer(name).apply(params, x, sow_weights=True, mutable="intermediates")

    jax.tree.map(np.testing.assert_array_equal, sown("xla"), sown(None))
    with pytest.raises(voltur.Unsupported, match="sow"):
        sown(host.name)
    with pytest.raises(voltur.Unsupported, match="sow"):
        nnx_layer(host.name, decode=False)(x, sow_weights=True)
    with pytest.raises(voltur.Unsupported, match="float32"):
        linen_layer(host.name, precision="highest").apply(params, x)

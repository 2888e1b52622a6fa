import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from support import assert_close, normal, python
from voltur._tools import oracle


def operands(op, rng):
    if op == "dot_product_attention":
        q, k, v = normal(rng, 2, 20, 6, 16), *normal(rng, 2, 2, 24, 2, 16)
        return [q, k, v, normal(rng, 6, 20, 24), rng.random((2, 1, 1, 24)) < 0.7]
    if op == "layer_norm":
        return [normal(rng, 5, 40), *normal(rng, 2, 40, dtype="float32")]
    (wp, wg), (bp, bg) = normal(rng, 2, 16, 24, times=0.25), normal(rng, 2, 24)
    return [normal(rng, 9, 16), wp, bp, wg, bg, normal(rng, 9)]


OPS = ["dot_product_attention", "layer_norm", "gated_dual_proj"]


@pytest.mark.parametrize("op", OPS)
def test_vmap_over_any_operand_is_one_launch(kernels, rng, op):
    sets = [operands(op, rng) for _ in range(3)]
    count = len(sets[0])
    for mapped in [*([i] for i in range(count)), range(count)]:
        calls = [[each[i] if i in mapped else sets[0][i] for i in range(count)] for each in sets]
        args = [
            np.stack(xs) if i in mapped else xs[0] for i, xs in enumerate(zip(*calls, strict=True))
        ]
        function = jax.vmap(kernels.op(op), [0 if i in mapped else None for i in range(count)])
        expected = np.stack([getattr(oracle, op)(*call) for call in calls])
        assert_close(kernels.jit(function, *args, calls=1), expected)


def test_vmap_does_not_copy_a_shared_operand(kernels):
    q = jax.ShapeDtypeStruct((16, 1, 64, 2, 32), "float16")
    k = jax.ShapeDtypeStruct((1, 4096, 2, 32), "float16")
    function = jax.vmap(kernels.op("dot_product_attention"), (0, None, None))
    assert kernels.compile(function, q, k, k).memory_analysis().temp_size_in_bytes < 4096


def test_nested_and_empty_vmaps(kernels, rng):
    x, scale = normal(rng, 3, 5, 40), normal(rng, 2, 40)
    norm = kernels.op("rms_norm")
    actual = kernels.jit(jax.vmap(jax.vmap(norm, (0, None)), (None, 0)), x, scale, calls=1)
    assert_close(actual, np.stack([oracle.rms_norm(x, s) for s in scale]))
    assert jax.vmap(norm)(x[:0]).shape == (0, 5, 40)


def test_inside_and_outside_scan_cond_and_remat(kernels, rng):
    x, bias = normal(rng, 2, 40, 2, 32), normal(rng, 2, 40, 40)

    def program(x, bias, unrolled):
        def step(x):
            return x + kernels.op("dot_product_attention")(x, x, x, bias)

        if unrolled:
            return step(step(step(step(x))))

        def body(x, go):
            return jax.lax.cond(go, jax.checkpoint(step), lambda x: x, x), None

        return jax.lax.scan(body, step(x), jnp.ones(3, bool))[0]

    scanned, unrolled = (
        kernels.jit(lambda *a, u=u: program(*a, u), x, bias) for u in (False, True)
    )
    np.testing.assert_array_equal(scanned, unrolled)


@pytest.mark.parametrize("op", OPS)
def test_without_jit(kernels, rng, op):
    args = operands(op, rng)
    np.testing.assert_array_equal(kernels.op(op)(*args), kernels.run(op, *args))


def test_a_named_library_does_not_differentiate_through_xla(host, rng):
    with pytest.raises(voltur.Unsupported, match='implementation="xla"'):
        jax.grad(lambda x: host.op("layer_norm")(x).sum())(normal(rng, 8))


def test_the_reference_gives_zero_gradients_where_no_key_is_visible(rng):
    def loss(q, mask):
        return voltur.dot_product_attention(q, q, q, None, mask, implementation="xla").sum()

    gradient = jax.grad(loss)(normal(rng, 2, 8, 1, 32), np.array([True, False]).reshape(2, 1, 1, 1))
    assert np.isfinite(gradient).all()
    assert gradient[0].any()
    assert not gradient[1].any()


def test_a_second_process_runs_from_the_compilation_cache(kernels, tmp_path):
    code = f"""
import jax, numpy as np, voltur
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
x = np.arange(64, dtype="float16").reshape(2, 32)
y = jax.jit(lambda x: voltur.layer_norm(x, implementation={kernels.name!r}))(x)
print(sum(name.endswith("cache_hits") for name in events), float(y[1, 31]))
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        **({"JAX_PLATFORMS": "cpu"} if kernels.name.endswith("-host") else {}),
    }
    (misses, first), (hits, second) = (python(code, **settings).split() for _ in range(2))
    assert (int(misses), int(hits)) == (0, 1)
    assert float(first) == float(second) == pytest.approx(15.5 / np.std(np.arange(32)), rel=1e-3)

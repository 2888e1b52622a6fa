"""Attention as programs write it. Each form takes q, k and v as [batch, length, heads, dim]."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np

BATCH, LENGTH, HEADS, DIM = 2, 24, 4, 16
# The first two queries of the second row see no key.
MASK = np.tri(LENGTH, dtype=bool) & (np.arange(LENGTH) >= np.array([0, 2])[:, None, None, None])
BIAS = np.random.default_rng(0).standard_normal((HEADS, LENGTH, LENGTH), "float32")
KEY = jax.random.key(3)
softmax = jax.nn.softmax


def flax(api):
    """The other forms also run on the oldest and the newest jax, without it."""
    return importlib.import_module(f"flax.{api}")


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) * DIM**-0.5


def mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def lowest(x):
    return jnp.finfo(x.dtype).min


def plain(q, k, v):
    return mix(softmax(scores(q, k)), v)


def float32_softmax(q, k, v):
    return mix(softmax(jnp.where(MASK, scores(q, k).astype("float32") + BIAS, -1e30)), v)


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    s = q @ k.swapaxes(-1, -2) / jnp.sqrt(DIM)
    return softmax(jnp.where(~MASK, lowest(s), s)) @ v


def merged_heads(q, k, v):
    q, k, v = (x.swapaxes(1, 2).reshape(-1, LENGTH, DIM) for x in (q, k, v))
    s = (q @ k.mT).reshape(BATCH, HEADS, LENGTH, LENGTH) / 4 + BIAS.astype(q.dtype)
    return softmax(s).reshape(-1, LENGTH, LENGTH) @ v


def keys_first(q, k, v):
    s = jnp.einsum("bkhd,bqhd->kbqh", k, q) / 4
    e = jnp.exp(s - s.max(0))
    return jnp.einsum("bkhd,kbqh->hdbq", v, e / e.sum(0))


def traced_scale(q, k, v):
    return mix(softmax(scores(q, k) * jnp.cos(v[0, 0, 0, 0])), v)


def flax_linen_dropout(q, k, v):
    return flax("linen").dot_product_attention(
        q, k, v, mask=MASK * 1.0, dropout_rate=0.2, dropout_rng=KEY
    )


def flax_linen_float32_softmax(q, k, v):
    return flax("linen").dot_product_attention(
        q, k, v, BIAS.astype(q.dtype), MASK, force_fp32_for_softmax=True
    )


def flax_nnx_groups_and_dropout(q, k, v):
    options = {"dropout_rate": 0.2, "dropout_rng": KEY, "broadcast_dropout": False}
    return flax("nnx").dot_product_attention(q, k[:, :, :2], v[:, :, :2], mask=MASK, **options)


def jax_nn(q, k, v, attend=jax.nn.dot_product_attention):
    if q.dtype == "float16":  # whose algorithm the CPU lacks
        q, k, v = (x.astype("float32") for x in (q, k, v))
    return attend(q, k[:, :, :2], v[:, :, :2], BIAS, MASK, is_causal=True)


def by_head_with_dropout(q, k, v):
    """As Equinox."""

    def head(q, k, v, key):
        s = jnp.einsum("sd,Sd->sS", q / 4, k)
        weights = softmax(jnp.where(MASK[1, 0], s, lowest(s)).astype("float32")).astype(s.dtype)
        chance = jax.lax.stop_gradient(jnp.minimum(0.8, 1 + jnp.abs(v[0, 0]))).astype(s.dtype)
        kept = jax.random.bernoulli(key, 0.8, s.shape)
        return jnp.einsum("sS,Sd->sd", jnp.where(kept, weights / chance, 0), v)

    return jax.vmap(jax.vmap(head, (1, 1, 1, 0), 1), (0, 0, 0, None))(
        q, k, v, jax.random.split(KEY, HEADS)
    )


def cleared_after_the_softmax(q, k, v):
    """As Keras."""
    mask = jnp.asarray(MASK)
    k, v = (jnp.repeat(x[:, :, :2], 2, 2) for x in (k, v))
    return mix(jnp.where(mask, softmax(jnp.where(mask, scores(q, k), -3e4)), 0), v)


def capped_groups(q, k, v):
    """As Gemma 2."""
    s = jnp.einsum("btkgh,bskh->btkgs", q.reshape(BATCH, LENGTH, 2, 2, DIM) * 0.25, k[:, :, :2])
    s = jnp.tanh(s.reshape(BATCH, LENGTH, HEADS, LENGTH) / jnp.asarray(5)) * 5
    weights = softmax(jnp.where(MASK.swapaxes(1, 2), s, lowest(s)))
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(BATCH, LENGTH, 2, 2, -1), v[:, :, :2])


def one_key_head(q, k, v):
    s = jnp.einsum("btnh,bsh->btns", q, k[:, :, 0]) / 4
    return jnp.einsum(
        "btns,bsh->btnh", softmax(jnp.where(MASK.swapaxes(1, 2), s, -1e4)), v[:, :, 0]
    )


def flax_head_mask(q, k, v):
    """As Transformers' BERT."""
    bias = jax.lax.select(
        MASK[:, :, -1:], jnp.zeros((2, 1, 1, LENGTH)), jnp.full((2, 1, 1, LENGTH), -1e4)
    )
    weights = flax("linen").attention.dot_product_attention_weights(q, k, bias.astype(q.dtype))
    return mix(jnp.einsum("...hqk,h->...hqk", weights, jnp.array([1, 0, 1, 2])), v)


def flax_float32_scores(q, k, v):
    """As Transformers' Llama."""
    k, v = (jnp.repeat(x[:, :, :2], 2, 2) for x in (k, v))
    bias = jnp.where(MASK, 0, jnp.finfo("float32").min)
    weights = flax("linen").attention.dot_product_attention_weights(q, k, bias, dtype="float32")
    return mix(weights, v)


def two_kinds_of_mask(q, k, v):
    s = scores(q, k).astype("float32") + jnp.where(MASK[:, :, -1:], 0, -1e30)
    return mix(softmax(jnp.where(np.tri(LENGTH, dtype=bool), s, -1e30)), v)


def _alphafold(live, bound, q, k, v):
    """Six rows share the pair bias."""
    q, k, v = (jnp.concatenate([x, -x, x[::-1]]) for x in (q, k, v))
    s = scores(q, k) + (1e9 * (live - 1.0)).astype(q.dtype) + BIAS.astype(q.dtype)
    return mix(softmax(jnp.clip(s, -bound, bound) if bound else s), v)


_LIVE = 1.0 * (np.arange(LENGTH) < np.array([24, 20, 0, 7, 24, 1])[:, None, None, None])


def clipped(q, k, v):
    return _alphafold(_LIVE, 1e8, q, k, v)


def clipped_with_a_bias_of_the_keys(q, k, v):
    return _alphafold(_LIVE + 1e-9 * (np.arange(LENGTH) % 3), 1e8, q, k, v)


def two_biases(q, k, v):
    return _alphafold(np.maximum(_LIVE, np.arange(LENGTH) == 5), None, q, k, v)


def clipped_from_above(q, k, v):
    return mix(softmax(jnp.minimum(scores(q, k) + 1e9 * (BIAS > 2) * BIAS, 1e8)), v)


def decoding(q, k, v):
    return mix(softmax(jnp.where(MASK[:, :, 9:10], scores(q[:, :1], k), -1e4)), v)


ATTENTION = [
    *(
        plain,
        float32_softmax,
        heads_first,
        merged_heads,
        keys_first,
        traced_scale,
        flax_linen_dropout,
    ),
    *(flax_linen_float32_softmax, flax_nnx_groups_and_dropout, jax_nn, by_head_with_dropout),
    *(cleared_after_the_softmax, capped_groups, one_key_head, flax_head_mask, flax_float32_scores),
    *(clipped, clipped_with_a_bias_of_the_keys, two_biases, clipped_from_above, decoding),
]


def _summed_across(q, k, v):
    e = jnp.exp(scores(q, k))
    return mix(e / e.sum(-1)[:, :, None, :], v)


def _shifted_by_key(q, k, v):
    s = scores(q, k)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return mix(e / jnp.exp(s).sum(-1, keepdims=True), v)


LOOKALIKES = {
    "a softmax over the queries": lambda q, k, v: mix(softmax(scores(q, k), -2), v),
    "a softmax over the heads": lambda q, k, v: mix(softmax(scores(q, k), 1), v),
    "transposed weights": lambda q, k, v: mix(softmax(scores(q, k)).mT, v),
    "a sum on the wrong axis": _summed_across,
    "a sum of other terms": _shifted_by_key,
    "a small fill": lambda q, k, v: mix(softmax(jnp.where(MASK, scores(q, k), -5)), v),
    "a tight clip": lambda q, k, v: mix(softmax(jnp.clip(scores(q, k), -1, 1)), v),
    "a bias after a clip": lambda q, k, v: mix(softmax(scores(q, k).clip(-1e8) + BIAS), v),
    "clipped weights": lambda q, k, v: mix(jnp.minimum(softmax(scores(q, k)), 0.1), v),
    "a cap after the bias": lambda q, k, v: mix(softmax(jnp.tanh(scores(q, k) + BIAS)), v),
    "scores times an array": lambda q, k, v: mix(softmax(scores(q, k) * BIAS), v),
    "weights times an array": lambda q, k, v: mix(softmax(scores(q, k)) * BIAS, v),
    "a factor that a cast truncates": lambda q, k, v: mix(
        softmax(scores(q, k)) * (jnp.asarray(MASK) * 1.5).astype("int32"), v
    ),
    "weights plus a number": lambda q, k, v: mix(softmax(scores(q, k)) + 1, v),
    "weights filled with a number": lambda q, k, v: mix(
        jnp.where(MASK, softmax(scores(q, k)), 1), v
    ),
    "no gradient": lambda q, k, v: mix(softmax(jax.lax.stop_gradient(scores(q, k))), v),
    "weights in float8": lambda q, k, v: mix(softmax(scores(q, k)).astype("float8_e4m3fn"), v),
    "the highest precision": jax.default_matmul_precision("highest")(plain),
}

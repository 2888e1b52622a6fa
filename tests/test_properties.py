"""Seeded random shapes, layouts, masks and dtypes, forward and backward, against float64."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from inputs import projection, qkv
from support import normal

HALVES = ["float16", "bfloat16"]
FLOATS = [*HALVES, "float32"]


def seeded(examples):
    configure = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: configure(given(random=st.randoms(use_true_random=True))(test))


def maybe(random, make, chance=0.4):
    return make() if random.random() < chance else None


def size(random, least, most):
    """Half of them beside a multiple of a tile."""
    edge = 16 * random.randint(1, most // 16) + random.randint(-1, 1)
    return max(least, random.choice([edge, random.randint(least, most)]))


@seeded(40)
def test_attention(kernels, random):
    rng = np.random.default_rng(random.getrandbits(32))
    batch, key_heads, sharing = random.randint(1, 3), random.randint(1, 2), random.randint(1, 2)
    dim = random.choice([8, 16, 32, 64, size(random, 2, 64), size(random, 65, 256)])
    longest = random.choice([16, 150 if dim <= 64 else 50])
    heads, queries, keys = key_heads * sharing, size(random, 6, longest), size(random, 6, longest)
    layout, dtype = random.choice(["seq", "heads"]), random.choice(HALVES)
    value_dim = maybe(random, lambda: size(random, 2, max(dim, 16)), 0.25) or dim
    operands = qkv(
        rng,
        batch,
        heads,
        queries,
        keys,
        dim,
        layout,
        dtype,
        key_heads=key_heads,
        value_dim=value_dim,
    )

    def broadcast():
        return [random.choice([1, n, n]) for n in (batch, heads, queries)] + [keys]

    def lengths(most):
        return np.append(most, rng.integers(0, most + 1, batch - 1)).astype("int32")

    kernels.check_gradients(
        "dot_product_attention",
        *operands,
        maybe(
            random, lambda: normal(rng, *broadcast(), dtype=random.choice([dtype, *FLOATS])), 0.6
        ),
        maybe(random, lambda: rng.random(random.choice([broadcast(), (batch, 1, 1, keys)])) < 0.85),
        layout=layout,
        scale=maybe(random, lambda: random.uniform(-1, 1) * dim**-0.5, 0.2),
        is_causal=random.random() < 0.3,
        local_window_size=maybe(
            random, lambda: (random.randint(4, 70), random.randint(0, 70)), 0.3
        ),
        query_seq_lengths=maybe(random, lambda: lengths(queries), 0.3),
        key_value_seq_lengths=maybe(random, lambda: lengths(keys), 0.3),
        sinks=maybe(random, lambda: normal(rng, heads, dtype=random.choice(FLOATS)), 0.3),
        logits_soft_cap=maybe(random, lambda: random.uniform(1, 30), 0.2),
        return_residual=random.random() < 0.3,
    )


@seeded(15)
def test_norms(kernels, random):
    rng = np.random.default_rng(random.getrandbits(32))
    width, dtype = size(random, 4, random.choice([200, 5000])), random.choice(FLOATS)
    x = normal(rng, random.randint(1, 3), size(random, 1, 40), width, dtype=dtype, times=3)
    op, count = random.choice([("layer_norm", 2), ("rms_norm", 1)])
    parameters = [
        maybe(random, lambda: normal(rng, width, dtype=random.choice(FLOATS)), 0.7)
        for _ in range(count)
    ]
    kernels.check_gradients(op, x, *parameters, eps=random.choice([1e-6, 0.1]))


@seeded(15)
def test_gated_projection(kernels, random):
    rng = np.random.default_rng(random.getrandbits(32))
    sizes = size(random, 4, 200), size(random, 2, 200), 2 * size(random, 2, 70)
    x, wp, bp, wg, bg, mask = projection(rng, *sizes, random.choice(HALVES))
    kernels.check_gradients(
        "gated_dual_proj",
        *(x, wp, random.choice([bp, None]), wg, random.choice([bg, None])),
        random.choice([mask, mask > -1, None]),
        activation=random.choice(["sigmoid", "swish", "gelu", "relu"]),
        split=random.random() < 0.5,
        channel_major=random.random() < 0.5,
    )

"""Seeded random shapes, layouts, masks and dtypes, forward and backward, against float64.

`--stress N` runs N times as many.
"""

import dataclasses
from random import Random

import jax
import numpy as np
import pytest
from inputs import projection, qkv
from support import assert_entries_close, forward, normal
from voltur._ops.attention.dropout import Kept
from voltur._ops.paged.cache import BYTE_DTYPES
from voltur._testing import oracle
from voltur._testing.comparison import Sample, shares_of_tolerance
from voltur._testing.draw import Draw
from voltur._testing.tape import wide

HALF_DTYPES = ["float16", "bfloat16"]
FLOATS = [*HALF_DTYPES, "float32"]
seeded = pytest.mark.seeded


@pytest.fixture
def random(seed):
    return Random(seed)


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture
def draw(random, seed):
    return Draw(random.choice(HALF_DTYPES), seed)


def maybe(random, make, chance=0.4):
    return make() if random.random() < chance else None


def size(random, least, most):
    """Half of them beside a multiple of a tile."""
    edge = min(16 * random.randint(1, most // 16) + random.randint(-1, 1), most)
    return max(least, random.choice([edge, random.randint(least, most)]))


@seeded(40)
def test_attention(kernels, random, rng):
    check_attention(kernels, random, rng, HALF_DTYPES)


@seeded(10)
def test_float32_attention(kernels, random, rng):
    check_attention(kernels, random, rng, ["float32"], precision="tensorfloat32")


@seeded(36)
def test_attention_as_frameworks_call_it(kernels, random, rng):
    """With masks that have empty and full tiles, and each dim that has kernels of its own."""
    dtype = random.choice(FLOATS)
    dim = random.choice([16, 32, 48, 64, 72, 80, 96, 112, 128, 192, 256, 264])
    if "sm80" in kernels.name:  # whose unfused attention is all XLA's
        dim = min(dim, 256)
    batch, key_heads, sharing = random.randint(1, 2), random.randint(1, 2), random.randint(1, 2)
    keys = size(random, 70, 300 if dim <= 64 else 170)
    queries = random.choice([size(random, 33, 140), size(random, 33, 140), 6])
    if random.random() < 0.15:
        queries, keys = 6, 12
    heads, layout = key_heads * sharing, random.choice(["seq", "heads"])
    ahead = np.arange(keys) - np.arange(queries)[:, None]

    def mask():
        shape = random.choice([1, batch]), random.choice([1, 1, heads]), 1, 1
        band = (ahead <= rng.integers(8, keys, shape)) & (
            ahead >= -rng.integers(0, 2 * keys, shape)
        )
        return band & (rng.random(band.shape) < random.choice([1, 1, 0.999, 0.8]))

    def bias():
        own = random.choice([dtype, "float32"])
        fill = random.choice([-np.inf, -1e4, jax.numpy.finfo(own).min])
        return np.where(mask()[:, :1], 0, fill).astype(jax.numpy.dtype(own))

    def segments():
        cuts = np.sort(rng.integers(0, max(queries, keys), (batch, 2, 1)), 1)
        return tuple((np.arange(n) >= cuts).sum(1).astype("int32") for n in (queries, keys))

    def dropout():
        ready = Kept(rng.random((random.choice([1, batch]), 1, queries, keys)) < 0.8)
        key = random.choice([jax.random.key(random.randrange(99))] * 2 + [ready])
        return {"dropout_rate": 0.2, "dropout_key": key, "broadcast_dropout": random.random() < 0.3}

    hiding = maybe(random, bias, 0.3)
    # A row that only a huge finite bias hides has logits that float32 cannot tell apart.
    alone = hiding is not None and np.isfinite(hiding).all()
    kernels.check_sample(
        Sample(
            "dot_product_attention",
            qkv(rng, batch, heads, queries, keys, dim, layout, dtype, key_heads=key_heads),
            {
                "layout": layout,
                "precision": "tensorfloat32",
                "bias": maybe(
                    random, lambda: normal(rng, heads, queries, keys, dtype="float32"), 0.3
                )
                if hiding is None
                else hiding,
                "mask": None if alone else maybe(random, mask, 0.5),
                "segment_ids": None if alone else maybe(random, segments, 0.3),
                "is_causal": not alone and random.random() < 0.4,
                "query_offset": rng.integers(-20, keys, random.choice([(), batch]), "int32")
                if random.random() < 0.5
                else None,
                "sinks": maybe(random, lambda: normal(rng, heads), 0.15 * (not alone)),
                "logits_soft_cap": maybe(random, lambda: random.choice([3, 20, 500]), 0.2),
                **(maybe(random, dropout, 0.35) or {}),
            },
        )
    )


@seeded(20)
def test_decoding_on_a_dense_cache(kernels, random, rng):
    dtype, layout = random.choice(FLOATS), random.choice(["seq", "heads"])
    batch, key_heads, sharing = random.randint(1, 2), random.randint(1, 2), random.choice([1, 3, 4])
    heads, queries, keys = key_heads * sharing, random.choice([1, 1, 3, 9]), size(random, 256, 600)
    dim = random.choice([32, 64, 80, 128, 256])

    def broadcast():
        return [random.choice([1, n]) for n in (batch, heads, queries)] + [keys]

    def lengths(most):
        return rng.integers(0, most + 1, batch, "int32")

    options = {
        "bias": maybe(random, lambda: normal(rng, *broadcast(), dtype=random.choice(FLOATS))),
        "mask": maybe(random, lambda: rng.random(broadcast()) < 0.8),
        "layout": layout,
        "precision": "tensorfloat32",
        "is_causal": random.random() < 0.4,
        "query_offset": lengths(keys),
        "local_window_size": maybe(random, lambda: 150, 0.2),
        "query_seq_lengths": maybe(random, lambda: lengths(queries), 0.2),
        "key_value_seq_lengths": maybe(random, lambda: lengths(keys)),
        "sinks": maybe(random, lambda: normal(rng, heads), 0.3 * (layout == "seq")),
        "logits_soft_cap": maybe(random, lambda: 20, 0.2),
        "return_residual": random.random() < 0.4,
    }
    operands = qkv(rng, batch, heads, queries, keys, dim, layout, dtype, key_heads=key_heads)
    sample = Sample("dot_product_attention", operands, options)
    assert "paged_attention" in jax.jit(sample.call(kernels.name)).lower(sample.arrays).as_text()
    expected = oracle.dot_product_attention(*operands, **options)
    actual = forward(kernels, sample), {}
    assert max(shares_of_tolerance(actual, expected, {}, sample.tolerances).values()) <= 1


def check_attention(kernels, random, rng, dtypes, **options):
    batch, key_heads, sharing = random.randint(1, 3), random.randint(1, 2), random.randint(1, 2)
    dim = random.choice([8, 16, 32, 64, size(random, 2, 64), size(random, 65, 256)])
    longest = random.choice([16, 150 if dim <= 64 else 50])
    heads, queries, keys = key_heads * sharing, size(random, 6, longest), size(random, 6, longest)
    layout, dtype = random.choice(["seq", "heads"]), random.choice(dtypes)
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
        **options,
    )


@seeded(40)
def test_dot_general(legacy, random, rng):
    def axes(letters, least, most):
        """Up to two, whose sizes multiply to at most this."""
        if least <= 1 and random.random() < 0.15:
            return {}
        minor = random.choice([None, None, 1, 2, 3, 8])
        major = {letters[0]: max(1, size(random, least, max(most, 16)) // (minor or 1))}
        return major if minor is None else major | {letters[1]: minor}

    route = random.choice(["scaled", "shallow", "streaming", "mirrored"])
    longest = 256 if route == "shallow" else random.choice([200, 200, 1200])
    batch = {letter: random.randint(1, 3) for letter in "ab"[: random.randint(0, 2)]}
    rows, columns = axes("mn", 1, 150), axes("pq", 1, 150)
    depth = axes("kl", 8, longest)
    sizes, operands, orders = batch | rows | depth | columns, [], []
    for free in (rows, columns):
        groups = [batch, *random.sample([free, depth], 2)]
        order = [letter for group in groups for letter in group]
        orders.append(random.choice([order, random.sample(order, len(order))]))
        dtype = random.choice(["bfloat16", "float32"] + ["float16"] * (free is columns))
        operands.append(normal(rng, *map(sizes.get, orders[-1]), dtype=dtype))
    numbers = [
        [[order.index(letter) for letter in letters] for order in orders]
        for letters in (random.sample(list(group), len(group)) for group in (depth, batch))
    ]
    result = random.choice(["bfloat16", "float32"])
    if operands[0].dtype == operands[1].dtype:
        result = random.choice([None, None, result])
    options = {"route": route, "preferred_element_type": result}
    sample = Sample("dot_general_by_route", (*operands, numbers), options)
    tiny = operands[1].dtype != "float16" and random.random() < 0.5
    expected, cotangent, gradients = sample.expected(1e-12 if tiny else 1)
    program = sample.program(legacy.name, sample.differentiable)
    actual, pulled = legacy.jit(program, sample.arrays, cotangent)

    squares, pull_back = oracle.vjp("dot_general", *(wide(x) ** 2 for x in operands), numbers)
    dtypes = [x.dtype for x in (*operands, cotangent)]
    assert_entries_close(actual, expected, squares, dtypes[:2], dtypes[2])
    for side, (name, squares) in enumerate(pull_back(wide(cotangent) ** 2).items()):
        # JAX rounds a gradient to the result's dtype first.
        rounded = "bfloat16" if "bfloat16" in (dtypes[side], dtypes[2]) else dtypes[side]
        factors = dtypes[1 - side], dtypes[2]
        assert_entries_close(pulled[name], gradients[name], squares, factors, rounded)


@seeded(15)
def test_norms(kernels, random, rng):
    width, dtype = size(random, 4, random.choice([200, 5000])), random.choice(FLOATS)
    x = normal(rng, random.randint(1, 3), size(random, 1, 40), width, dtype=dtype, times=3)
    op, count = random.choice([("layer_norm", 2), ("rms_norm", 1)])
    parameters = [
        maybe(random, lambda: normal(rng, width, dtype=random.choice(FLOATS)), 0.7)
        for _ in range(count)
    ]
    kernels.check_gradients(op, x, *parameters, eps=random.choice([1e-6, 0.1]))


@seeded(15)
def test_gated_projection(kernels, random, rng):
    sizes = size(random, 4, 200), size(random, 2, 200), 2 * size(random, 2, 70)
    x, wp, bp, wg, bg, mask = projection(rng, *sizes, random.choice(HALF_DTYPES))
    kernels.check_gradients(
        "gated_dual_proj",
        *(x, wp, random.choice([bp, None]), wg, random.choice([bg, None])),
        random.choice([mask, mask > -1, None]),
        activation=random.choice(["sigmoid", "swish", "gelu", "relu"]),
        split=random.random() < 0.5,
        channel_major=random.random() < 0.5,
    )


def width(random, most):
    """Most of them are whole chunks, which the fused kernels take."""
    return random.choice([8 * random.randint(1, most // 8)] * 3 + [random.randint(8, most)])


@seeded(7)
def test_fused_layers(kernels, random, draw):
    rows, depth, other = size(random, 2, 150), width(random, 528), width(random, 144)
    chunks = 8 * random.randint(1, 32)  # at other widths, a layer without a norm is all XLA's
    samples = [
        lambda: draw.transition(rows, depth, other, random.choice(["relu", "swiglu"])),
        lambda: draw.ln_projection(rows, depth, other, random.randint(0, 18)),
        lambda: draw.output_projection(rows, chunks, 8 * random.randint(1, 32)),
        lambda: draw.ln_gated_dual_proj(rows, depth, other),
        lambda: draw.trimul_epilogue_ln(rows, depth, random.choice([other, depth])),
        lambda: draw.opm_projection(rows, depth, other),
        lambda: draw.opm_update(rows, depth, random.randint(1, 3), other),
    ]
    kernels.check_sample(random.choice(samples)())


@seeded(4)
def test_triangles(kernels, random, draw):
    sizes, options = (size(random, 6, 20), width(random, 72)), {"add_input": random.random() < 0.5}
    if random.random() < 0.5:
        node = random.choice(["starting", "ending"])
        sample = draw.triangle_attention(*sizes, width(random, 40), node=node, **options)
    else:
        way = random.choice(["outgoing", "incoming"])
        sample = draw.triangle_multiplication(*sizes, width(random, 72), direction=way, **options)
    kernels.check_sample(dataclasses.replace(sample, forward_only=random.random() < 0.5))


@seeded(2)
def test_morpho(kernels, random, draw):
    heads, cube = random.randint(1, 3), size(random, 4, 128)
    sizes = size(random, 8, 80), heads * size(random, 4, 64), heads, cube
    options = {"causal": random.random() < 0.5, "scale": random.uniform(0.5, 4) * cube**-0.5}
    kernels.check_sample(draw.morpho_attention(*sizes, **options))


@seeded(7)
def test_mhc(kernels, random, seed):
    op = random.choice(["pre", "pre", "post", "head", "pre_norm_fn", "pre_apply_mix", "expand"])
    sizes = size(random, 1, 150), random.choice([4, random.randint(2, 8)]), width(random, 400)
    kernels.check_sample(getattr(Draw(random.choice(FLOATS), seed), op)(*sizes))


def storage(random):
    return maybe(random, lambda: random.choice(BYTE_DTYPES), 0.4)


def choices(random, draw, lengths, tokens, key_heads, page_size):
    """The options that plain and latent caches share."""
    batch, block = len(lengths), random.choice([1, page_size])
    options = {
        "query_lengths": maybe(random, lambda: draw.rng.integers(1, tokens + 1, batch, "int32")),
        "tree_mask": maybe(random, lambda: draw.tree(batch, tokens), 0.3),
        "stored": storage(random),
        "page_size": page_size,
    }
    if random.random() < 0.4:
        blocks = max(lengths) // block + 1
        shape = batch, random.choice([1, tokens]), random.choice([1, key_heads])
        selected = draw.selection(*shape, random.randint(1, blocks), blocks=blocks)
        options |= {"selected": selected, "selected_size": block}
    return options


@seeded(12)
def test_paged_attention(kernels, random, draw):
    batch, key_heads, tokens = random.randint(1, 3), random.randint(1, 2), size(random, 1, 40)
    tokens, dim = random.choice([1, tokens]), 8 * random.randint(1, 32)
    heads, window = key_heads * random.randint(1, 5), maybe(random, lambda: size(random, 1, 200))
    lengths = [size(random, tokens, 400) for _ in range(batch)]
    options = choices(random, draw, lengths, tokens, key_heads, 16 * random.randint(1, 5))
    if random.random() < 0.15:
        options |= {"is_causal": False, "tree_mask": None}
    else:
        options |= {
            "window": window,
            "sink_tokens": random.randint(0, 20) if window else 0,
            "chunk_size": maybe(random, lambda: size(random, 1, 200), 0.2),
            "alibi_slopes": maybe(random, lambda: np.abs(draw.floats(heads)) / 50, 0.3),
        }
    sample = draw.paged_attention(
        *(lengths, tokens, (heads, key_heads)),
        (dim, random.choice([dim, 8 * random.randint(1, 32)])),
        sinks=maybe(random, lambda: draw.floats(heads), 0.3),
        logits_soft_cap=maybe(random, lambda: random.uniform(1, 30), 0.2),
        **options,
    )
    kernels.check_sample(sample)


@seeded(4)
def test_latent_attention(kernels, random, draw):
    tokens, dims = random.randint(1, 4), (8 * random.randint(1, 64), 8 * random.randint(1, 8))
    lengths = [size(random, tokens, 300) for _ in range(random.randint(1, 2))]
    options = choices(random, draw, lengths, tokens, 1, 16 * random.randint(1, 4))
    kernels.check_sample(
        draw.latent_attention(lengths, tokens, size(random, 1, 20), dims, **options)
    )


@seeded(6)
def test_quantized_matmul(kernels, random, draw):
    sizes = size(random, 1, 40), 8 * size(random, 1, 300), 4 * size(random, 2, 30)
    form = random.choice([4, 8]), random.choice([None, 32, 64, 128])
    kernels.check_sample(draw.quantized_matmul(*sizes, *form))


@seeded(4)
def test_append_kv(kernels, random, draw):
    batch, tokens, dim = random.randint(1, 3), size(random, 1, 40), 8 * random.randint(1, 32)
    sample = draw.append_kv(
        [size(random, tokens, 100) for _ in range(batch)],
        tokens,
        (dim, random.choice([dim, 8 * random.randint(1, 32)])),
        rotated=random.choice([0, dim, 2 * random.randint(1, dim // 2)]),
        stored=storage(random),
        interleaved=random.random() < 0.5,
        query_lengths=maybe(random, lambda: draw.rng.integers(1, tokens + 1, batch, "int32")),
    )
    kernels.check_sample(sample)

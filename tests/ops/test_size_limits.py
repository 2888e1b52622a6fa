"""The largest sizes, and the growth of temporary memory. Nothing here is allocated or run."""

import jax
import pytest
import voltur
from test_hard_cases import CALLS, ROWS, WHOLE, call, with_gradients

AXIS = 2**29 - 1
ATTENTION, PAGED = "dot_product_attention", "paged_attention"


def half(*shape):
    return jax.ShapeDtypeStruct(shape, "float16")


def stretched(sample, rows):
    return {
        name: jax.ShapeDtypeStruct([rows if n == ROWS else n for n in x.shape], x.dtype)
        for name, x in sample.arrays.items()
    }


def attention(batch=1, queries=40, keys=40, heads=1, dim=8, value_dim=8):
    shapes = [(queries, dim), (keys, dim), (keys, value_dim)]
    return [half(batch, length, heads, width) for length, width in shapes]


def paged(batch=1, heads=1, dim=8, page_size=16, pages=1, pool=2):
    indices = (jax.ShapeDtypeStruct(shape, "int32") for shape in [(batch, pages), (batch,)])
    return [half(batch, 1, heads, dim), *[half(pool, page_size, 1, dim)] * 2, *indices]


def appended(**sizes):
    query, *cache = paged(**sizes)
    return [(query, *[half(len(query), 1, 1, query.shape[-1])] * 2), *cache]


def projection(depth=8, width=8):
    return [half(2, depth), half(depth, width), None, half(depth, width), None]


def transition(depth):
    return [half(2, depth), None, None, half(depth, 8), None, half(8, 8), None]


def mixed(n=4, width=8, mixes=4):
    return [half(40, n, width), half(mixes, n * width)]


def morpho(dim=8, cube=8):
    return [half(40, dim), half(dim, cube), half(1, cube), half(1, cube), half(dim, dim), 1, cube]


def update(columns):
    return [half(2, 8), half(8, columns, 8), None, half(2, columns)]


def columns(batch):
    return [half(40, batch, 4, 1, 8), None, None]


# The op, its arguments, the size that varies, its largest value, and what the refusal says.
LIMITS = [
    (ATTENTION, attention, "batch", AXIS, "the batch size"),
    (ATTENTION, attention, "queries", AXIS, "the query length"),
    (ATTENTION, attention, "keys", AXIS, "the key length"),
    (ATTENTION, attention, "heads", 2**21 - 1, "the number of heads"),
    ("rms_norm", lambda width: [half(2, width)], "width", 16384, "the width"),
    ("gated_dual_proj", projection, "depth", AXIS, "the input width"),
    ("gated_dual_proj", projection, "width", AXIS, "the output width"),
    ("transition", transition, "depth", 16384, "the width"),
    ("opm_update", update, "columns", AXIS // 128, "the output width"),
    (PAGED, paged, "pool", AXIS, "the pool has more than"),
    ("packed_attention", columns, "batch", AXIS // 32, "a row of the projection"),
    ("morpho_attention", morpho, "dim", 128, "up to 128 wide"),
    ("morpho_attention", morpho, "cube", 128, "up to 128 wide"),
    ("expand", lambda n: [half(2, 8), n], "n", 8, "the number of streams"),
    ("pre_norm_fn", mixed, "width", 2**26 - 1, "the width"),
    ("pre_norm_fn", mixed, "mixes", 80, "the number of mixes"),
    ("sinkhorn_normalize", lambda n: [half(n, n)], "n", 8, "the number of streams"),
    ("sinkhorn_normalize", lambda repeat: [half(4, 4), repeat], "repeat", 500, "up to 500 times"),
    *(
        (op, arguments, *limit)
        for op, arguments in [(PAGED, paged), ("append_kv", appended)]
        for limit in [
            ("batch", AXIS, "the batch size"),
            ("heads", 2**21 - 1, "the number of heads"),
            ("dim", 256, "the query and key head dim"),
            ("page_size", 2**21 - 16, "the page size"),
            ("pages", AXIS // 16, "the slots in a row of the page table"),
        ]
    ),
]


@pytest.mark.parametrize(
    ("op", "arguments", "size", "most", "cause"), LIMITS, ids=[f"{x[0]}-{x[2]}" for x in LIMITS]
)
def test_the_largest_size_traces_and_the_next_is_refused(host, op, arguments, size, most, cause):
    options = {"sm_scale": 1, "column": True} if op == "packed_attention" else {}

    def trace(value):
        args = arguments(**{size: value})
        arrays = [x for x in args if not isinstance(x, int)]
        function = host.op(op, **options)
        return jax.make_jaxpr(lambda *given: function(*given, *args[len(arrays) :]))(*arrays)

    assert "voltur_sm75_host" in str(trace(most))
    with pytest.raises(voltur.Unsupported, match=cause):
        trace(most + (16 if size == "page_size" else 1))


@pytest.mark.parametrize("op", [op for op in CALLS if not op.endswith(("_norm", "_matmul"))])
def test_the_most_rows_trace_and_one_more_is_refused(host, op):
    # Pairs, two sequences, or four heads share the limit.
    most = {"triangle_attention": 23170, "triangle_multiplication": 23170}
    most |= dict.fromkeys(("opm_projection", "morpho_attention", "latent_attention"), AXIS // 2)
    most |= dict.fromkeys((PAGED, "append_kv"), AXIS // 4)
    sample, rows = call(op), most.get(op, AXIS)
    jax.eval_shape(sample.call(host.name), stretched(sample, rows))
    with pytest.raises(voltur.Unsupported, match=rf" is \d+; the kernels take 1 to {AXIS}"):
        jax.eval_shape(sample.call(host.name), stretched(sample, rows + 1))


def test_the_quantised_matmul_takes_any_number_of_rows(host):
    sample = call("quantized_matmul")
    assert len(jax.eval_shape(sample.call(host.name), stretched(sample, AXIS + 1))) == AXIS + 1


def test_a_bias_gradient_past_the_grid_is_refused_at_trace_time(host):
    def loss(bias, *operands):
        return host.op(ATTENTION)(*operands, bias).sum()

    args = half(2**22, 2**23), *attention(queries=2**22, keys=2**23)
    jax.eval_shape(loss, *args)
    with pytest.raises(voltur.Unsupported, match=f"^{ATTENTION} cannot.*thread blocks"):
        jax.eval_shape(jax.grad(loss), *args)


def test_a_layer_past_32_bit_offsets_avoids_the_fused_kernel(host):
    def program(width):
        return str(jax.make_jaxpr(host.op("output_projection"))(half(1, 8), half(8, width), None))

    assert "sm75_host_linear" in program(2**20)
    assert "sm75_host_linear" not in program(2**23)


def test_the_norms_width_does_not_limit_a_gradient_that_has_no_norm(host):
    gradient = jax.grad(lambda *args: host.op("opm_outer")(*args).sum())
    left = half(600, 4, 32)
    assert jax.eval_shape(gradient, left, left, half(1024, 8)).shape == left.shape


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_only_the_grid_limits_a_norms_rows(host, op):
    assert jax.eval_shape(host.op(op), half(2**32, 8)).shape == (2**32, 8)
    with pytest.raises(voltur.Unsupported, match="the number of thread blocks"):
        jax.eval_shape(host.op(op), half(2**31, 4096))


@pytest.mark.parametrize("op", [op for op in WHOLE if op != "morpho_attention"])
def test_memory_is_linear_in_the_rows(host, op):
    sample = call(op)

    def temporary(rows):
        arrays = stretched(sample, rows)
        args = arrays, jax.eval_shape(sample.call(host.name), arrays)
        calls = 0 if op == "quantized_matmul" else None  # so many rows go to cuBLAS
        compiled = host.compile(with_gradients(sample, host), *args, calls=calls)
        return compiled.memory_analysis().temp_size_in_bytes

    usual, tenfold = (400, 1265) if op.startswith("triangle") else (4096, 40960)
    assert temporary(tenfold) <= 11 * temporary(usual)


def test_paged_attentions_memory_does_not_follow_the_table(host):
    def temporary(pages):
        compiled = host.compile(host.op(PAGED), *paged(batch=8, heads=8, dim=128, pages=pages))
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(20480) <= temporary(2048) < 2048 * 16 * 128 * 2

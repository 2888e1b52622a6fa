"""Tests that need four CPU devices. test_sharding.py runs them."""

import contextlib
import re

import jax
import numpy as np
import pytest
import voltur
from inputs import OPS, operands, qkv
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    Kernels,
    Unnamed,
    assert_close,
    assert_gradients_close,
    normal,
    squares,
    squares_gradients,
)
from voltur._runtime import loader
from voltur._testing import oracle
from voltur._testing.comparison import Sample, shares_of_tolerance
from voltur._testing.draw import Draw

ATTENTION = "dot_product_attention"
BY_HEAD = P("data", None, "model")
# For each operand: along the batch alone, and along a second axis too.
SPECS = {
    ATTENTION: [(P("data"), BY_HEAD)] * 3 + [(P(), P("model")), (P("data"), P("data"))],
    "layer_norm": [(P("data"), P("data", "model")), (P(), P()), (P(), P())],
    "transition": [
        (P("data"), P("data", "model")),
        *[(P(), P())] * 6,
        (P("data"), P("data", "model")),
    ],
    "gated_dual_proj": [
        (P("data"), P("data")),
        *[(P(), P(None, "model")), (P(), P("model"))] * 2,
        (P("data"), P("data")),
    ],
}
modern = pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="needs a newer jax")


@contextlib.contextmanager
def make_mesh(kind, shape):
    types = (AxisType.Explicit if kind in ("explicit", "set") else AxisType.Auto,) * 2
    mesh = Mesh(np.reshape(jax.devices(), shape), ("data", "model"), axis_types=types)
    with jax.set_mesh(mesh) if kind == "set" else contextlib.nullcontext():
        yield mesh


EXPLICIT = [pytest.param(kind, marks=modern) for kind in ("explicit", "set")]


@pytest.fixture(params=["auto", *EXPLICIT])
def mesh(request):
    with make_mesh(request.param, (2, 2)) as mesh:
        yield mesh


PARTITIONERS = ["shardy", "gspmd", *EXPLICIT]


def partitioned_mesh(kind, shape):
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", kind != "gspmd")
    with make_mesh(kind, shape) as mesh:
        yield mesh
    jax.config.update("jax_use_shardy_partitioner", before)


@pytest.fixture(params=PARTITIONERS)
def line(request):
    """A mesh with all four devices on its second axis, under each partitioner."""
    yield from partitioned_mesh(request.param, (1, 4))


@pytest.fixture(params=["sm75-host", "unnamed"])
def host(request, monkeypatch):
    """Unlike conftest's, this sets no default device."""
    return Unnamed(monkeypatch) if request.param == "unnamed" else Kernels(request.param)


def place(mesh, args, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


def run_locally(host, function, *args):
    """Proves that no device fetches another's operands."""
    compiled = host.compile(function, *args)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    return compiled(*args)


def gradient(function, op, args):
    count = len(squares_gradients(op, *args))

    def pulled(*args):
        result, pull_back = jax.vjp(lambda *varied: function(*varied, *args[count:]), *args[:count])
        return pull_back(result)

    return pulled


@pytest.mark.parametrize("axes", [0, 1])
@pytest.mark.parametrize("op", OPS)
def test_sharded_jit(host, rng, mesh, op, axes):
    args = operands(op, rng, batch=4)
    placed = place(mesh, args, [pair[axes] for pair in SPECS[op]])
    result = run_locally(host, host.op(op), *placed)
    assert_close(result, getattr(oracle, op)(*args))
    assert result.addressable_shards[0].data.size == result.size // (2 << axes)
    actual = run_locally(host, gradient(host.op(op), op, args), *placed)
    assert_gradients_close(actual, squares_gradients(op, *args))


def batch_of(op):
    if op.startswith("triangle"):
        first, second = (getattr(Draw("bfloat16", seed), op)(12, 16, 8) for seed in range(2))
        args = tuple(map(np.stack, zip(first.args, second.args, strict=True)))
        return Sample(op, args, first.options)
    return getattr(Draw("bfloat16"), op)(*((20, 16, 2, 8) if "morpho" in op else (6, 4, 16)))


@pytest.mark.parametrize(
    "op", ["triangle_attention", "triangle_multiplication", "morpho_attention", "pre", "post"]
)
def test_a_sharded_batch(monkeypatch, mesh, op):
    host, sample = Unnamed(monkeypatch), batch_of(op)
    result, cotangent, gradients = sample.expected()
    specs = [
        P("data") if re.fullmatch("x|mask|residual|.*_mix", name) else P() for name in sample.arrays
    ]
    arrays = dict(zip(sample.arrays, place(mesh, sample.arrays.values(), specs), strict=True))
    program = sample.program(None, sample.differentiable)
    actual = run_locally(
        host, program, arrays, jax.device_put(cotangent, NamedSharding(mesh, P("data")))
    )
    assert all(share <= 1 for share in shares_of_tolerance(actual, result, gradients).values())


def test_a_paged_cache_sharded_by_head(host, mesh):
    draw = Draw()
    _, *pools, table, lengths = draw.append_kv([300, 9], 2).args
    args = [*(draw.normal(2, 2, heads, 32) for heads in (4, 2, 2)), *pools]

    def step(ops, q, k, v, *pools):
        return ops("paged_attention")(
            *ops("append_kv")((q, k, v), *pools, table, lengths), table, lengths
        )

    placed = place(mesh, args, [P(None, None, "model")] * 5)
    actual = run_locally(host, lambda *args: step(host.op, *args), *placed)
    assert_close(actual, step(lambda op: getattr(oracle, op), *args))


def test_sharded_query_heads_write_their_one_key_head_once(host, mesh):
    draw = Draw()
    cache = draw.cache([30, 9], 1, (32, 32), 16, None)[0]
    qkv = tuple(draw.normal(2, 2, heads, 32) for heads in (4, 1, 1))
    placed = tuple(place(mesh, qkv, [P(None, None, "model"), P(), P()]))
    assert_close(host.jit(host.op("append_kv"), placed, *cache), oracle.append_kv(qkv, *cache))


def test_a_fused_projection_leaves_the_pages_sharded(host, mesh):
    qkv, *pools, table, lengths = args = Draw().append_kv([30, 9], 2).args
    placed = place(mesh, [qkv, *pools], [P(), *[P(None, None, "model")] * 2])
    compiled = host.compile(lambda *args: host.op("append_kv")(*args, table, lengths), *placed)
    assert f"[{len(pools[0])},16,2,32]" not in compiled.as_text()  # no device holds a whole pool
    actual = compiled(*placed)
    assert_close(actual, oracle.append_kv(*args))
    assert actual[1].addressable_shards[0].data.shape[2] == 1


def test_one_key_head_gets_the_gradients_of_all_shards(host, rng, mesh):
    args = [*qkv(rng, 2, 4, key_heads=1, dtype="float16"), normal(rng, 2, 1, 1, 40)]
    placed = place(mesh, args, [BY_HEAD] + [P("data")] * 3)
    actual = run_locally(host, gradient(host.op(ATTENTION), ATTENTION, args), *placed)
    assert_gradients_close(actual, squares_gradients(ATTENTION, *args))


@pytest.mark.parametrize(("heads", "key_heads"), [(8, 2), (12, 3), (12, 6)])
def test_devices_that_do_not_divide_the_key_heads(host, rng, line, heads, key_heads):
    args = [*qkv(rng, 1, heads, 24, 24, 16, key_heads=key_heads), normal(rng, heads, 24, 24)]
    placed = place(line, args, [BY_HEAD, P(), P(), P("model")])
    result = run_locally(host, host.op(ATTENTION), *placed)
    assert_close(result, oracle.dot_product_attention(*args))
    assert result.addressable_shards[0].data.shape[2] == heads // 4
    actual = host.jit(gradient(host.op(ATTENTION), ATTENTION, args), *placed)
    assert_gradients_close(actual, squares_gradients(ATTENTION, *args))


def grouped_attention(draw):
    return Sample(ATTENTION, (draw.normal(1, 24, 8, 16), *draw.normal(2, 1, 24, 2, 16)))


PARTLY_SHARDED = {
    ATTENTION: grouped_attention,
    "paged_attention": lambda draw: draw.paged_attention(
        [40, 9], 2, (8, 2), (16, 16), stored="int8"
    ),
    "append_kv": lambda draw: draw.append_kv([40, 3], 2, rotated=16),
    "packed_attention": lambda draw: draw.packed_attention(2, 12, 8),
    "outer_product_mean": lambda draw: draw.outer_product_mean(4, 6, 16, 8),
}


@pytest.mark.parametrize("line", ["shardy", "gspmd"], indirect=True)
@pytest.mark.parametrize("op", PARTLY_SHARDED)
def test_operands_that_are_sharded_over_part_of_a_mesh_axis(monkeypatch, line, op):
    """A projection that is sharded by column gives these, once it is reshaped into heads."""
    host, sample = Unnamed(monkeypatch), PARTLY_SHARDED[op](Draw())
    result, cotangent, gradients = sample.expected()

    def program(*flat):
        pairs = zip(sample.arrays.items(), flat, strict=True)
        arrays = {name: x.reshape(given.shape) for (name, given), x in pairs}
        return sample.program(None, sample.differentiable)(arrays, cotangent)

    flat = [x.reshape(*x.shape[:-2], -1) for x in sample.arrays.values()]
    specs = [P() if x.shape[-1] % 4 else P(*[None] * (x.ndim - 1), "model") for x in flat]
    actual = host.jit(program, *place(line, flat, specs))
    assert all(share <= 1 for share in shares_of_tolerance(actual, result, gradients).values())


@pytest.mark.parametrize("fused", [False, True])
def test_a_paged_cache_with_fewer_key_heads_than_devices(host, line, fused):
    draw = Draw()
    *pools, table, lengths = draw.cache([300, 9], 2, (32, 32), 16, None)[0]
    new = tuple(draw.normal(2, 2, heads, 32) for heads in (8, 2, 2))
    placed = tuple(place(line, new, [BY_HEAD, P(), P()]))
    if fused:
        new = np.concatenate([x.reshape(2, 2, -1) for x in new], -1)
        explicit = AxisType.Explicit in line.axis_types  # where JAX refuses to split such an array
        (placed,) = place(line, [new], [P() if explicit else BY_HEAD])

    def step(ops, new, *pools):
        query, *pools = ops("append_kv")(new, *pools, table, lengths)
        return ops("paged_attention")(query, *pools, table, lengths), *pools

    actual = host.jit(lambda *args: step(host.op, *args), placed, *place(line, pools, [P()] * 2))
    assert_close(actual, step(lambda op: getattr(oracle, op), new, *pools))


def test_sharded_queries_on_pages_with_fewer_heads_than_devices(host, line):
    args = Draw().paged_attention([300, 9], 2, (8, 2), (32, 32)).args
    placed = place(line, args, [BY_HEAD, *[P()] * 4])
    compiled = host.compile(host.op("paged_attention"), *placed)
    assert f"{len(args[1])},16,1,32]" not in compiled.as_text()  # no device copies a pool's head
    assert_close(compiled(*placed), oracle.paged_attention(*args))


def test_lengths_sinks_and_the_residual_in_bfloat16(host, rng, mesh):
    args = [*qkv(rng, 4, 2, dtype="bfloat16"), np.array([40, 9, 33, 1], "int32"), normal(rng, 2)]

    def attend(op, q, k, v, lengths, sinks):
        return op(q, k, v, key_value_seq_lengths=lengths, sinks=sinks, return_residual=True)

    placed = place(mesh, args, [BY_HEAD] * 3 + [P("data"), P()])
    actual = run_locally(host, lambda *args: attend(host.op(ATTENTION), *args), *placed)
    assert_close(actual, attend(oracle.dot_product_attention, *args))


@pytest.mark.parametrize("outer", ["vmap", "axis"])
def test_a_sharded_outer_axis(host, rng, mesh, outer):
    args = [*(x.reshape(4, 2, 20, 2, 32) for x in qkv(rng, 8, 2, 20, 20)), normal(rng, 2, 20, 20)]
    attend = (
        jax.vmap(host.op(ATTENTION), (0, 0, 0, None)) if outer == "vmap" else host.op(ATTENTION)
    )
    placed = place(mesh, args, [P("data")] * 3 + [P()])
    actual = run_locally(host, gradient(attend, ATTENTION, args), *placed)
    assert_gradients_close(actual, squares_gradients(ATTENTION, *args))


@pytest.mark.parametrize(
    "spec",
    [P(None, "data"), P(None, None, ("data", "model")), P(None, None, ("model", "data"))],
)
def test_operands_that_are_split_differently(host, rng, mesh, spec):
    args = qkv(rng, 1, 4, key_heads=2)
    placed = place(mesh, args, [spec, P(None, "data"), P()])
    actual = host.jit(gradient(host.op(ATTENTION), ATTENTION, args), *placed)
    assert_gradients_close(actual, squares_gradients(ATTENTION, *args))


@pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs a newer jax")
@pytest.mark.parametrize(
    "manual", [{"data", "model"}, pytest.param({"data"}, marks=modern)], ids=len
)
@pytest.mark.parametrize("op", OPS)
def test_shard_map(host, rng, mesh, op, manual):
    args, specs = operands(op, rng, batch=4), tuple(pair[0] for pair in SPECS[op])
    mapped = jax.shard_map(
        host.op(op), mesh=mesh, in_specs=specs, out_specs=P("data"), axis_names=manual
    )
    actual = run_locally(host, gradient(mapped, op, args), *place(mesh, args, specs))
    assert_gradients_close(actual, squares_gradients(op, *args))


@pytest.mark.parametrize("op", OPS)
def test_a_mesh_of_cpus_in_a_gpu_process(pretend, monkeypatch, rng, mesh, op):
    pretend(("Tesla T4", 75))
    monkeypatch.setattr(loader, "register", lambda library: None)
    args = operands(op, rng, batch=4)
    placed = place(mesh, args, [pair[1] for pair in SPECS[op]])
    actual = run_locally(Kernels("xla"), gradient(getattr(voltur, op), op, args), *placed)
    assert_gradients_close(actual, squares_gradients(op, *args))


@pytest.mark.parametrize("op", OPS)
def test_one_device_of_several(host, rng, op):
    args = operands(op, rng)
    actual = jax.grad(squares(host.op(op)))(*jax.device_put(args, jax.devices()[3]))
    assert_gradients_close(actual, squares_gradients(op, *args)[0])


@pytest.mark.parametrize("queries", [40, 1], ids=["training", "decoding"])
def test_dropout_segments_and_offsets_are_the_same_however_they_are_split(mesh, rng, queries):
    host, args = Kernels("sm75-host"), qkv(rng, 2, 4, queries, 260, key_heads=2)
    options = {
        "segment_ids": (np.ones((2, queries), int), rng.integers(0, 2, (2, 260))),
        "query_offset": np.array([200, 70]),
        "is_causal": True,
    }
    if queries > 1:
        options |= {"dropout_rate": 0.3, "dropout_key": jax.random.key(0)}
    placed = [jax.device_put(x, NamedSharding(mesh, BY_HEAD)) for x in args]
    compiled = host.compile(host.op(ATTENTION, **options), *placed)
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*placed), oracle.dot_product_attention(*args, **options))


@pytest.mark.filterwarnings("error:voltur")
@pytest.mark.parametrize("way", ["install", "accelerate"])
@pytest.mark.parametrize("kind", ["auto", "shard_map", pytest.param("set", marks=modern)])
def test_attention_that_is_written_by_hand(rng, kind, way):
    host, args = Kernels("sm75-host"), qkv(rng, 2, 4, dim=16)

    def attend(q, k, v):
        weights = jax.nn.softmax(jax.numpy.einsum("bqhd,bkhd->bhqk", q, k) / 4)
        return jax.numpy.einsum("bhqk,bkhd->bqhd", weights, v)

    with make_mesh(kind, (2, 2)) as mesh, voltur.install(host.name if way == "install" else "xla"):
        if kind == "shard_map":
            if not hasattr(jax, "shard_map"):
                pytest.skip("needs a newer jax")
            attend = jax.shard_map(attend, mesh=mesh, in_specs=BY_HEAD, out_specs=BY_HEAD)
        if way == "accelerate":
            attend = voltur.accelerate(attend, implementation=host.name)
        placed = [jax.device_put(x, NamedSharding(mesh, BY_HEAD)) for x in args]
        compiled = host.compile(jax.grad(squares(attend), (0, 1, 2)), *placed)
        assert "all-gather" not in compiled.as_text()
        assert_gradients_close(compiled(*placed), squares_gradients(ATTENTION, *args))


def test_trees_and_selections_follow_the_sharded_heads(host, mesh):
    draw = Draw()
    options = {"tree_mask": draw.tree(2, 3), "selected": draw.selection(2, 3, 2, 4, blocks=5)}
    sample = draw.paged_attention([70, 9], 3, dims=(16, 16), window=30, **options)
    specs = dict.fromkeys(("query", "k_pages", "v_pages", "selected"), P(None, None, "model"))
    arrays = sample.arrays
    placed = place(mesh, list(arrays.values()), [specs.get(name, P()) for name in arrays])
    actual = run_locally(
        host, lambda *x: sample.call(host.name)(dict(zip(arrays, x, strict=True))), *placed
    )
    assert_close(actual, sample.expected()[0])


def test_a_latent_cache_is_whole_on_each_shard_of_the_heads(host, mesh):
    draw = Draw()
    *queries, pages, table, lengths = draw.latent_attention([40, 9], 2, 4, (16, 8)).args
    args = [*queries, draw.normal(2, 2, 16), draw.normal(2, 2, 8), pages]

    def step(ops, latent, rope, *new):
        pages = ops("append_latent")(*new, table, lengths)
        return ops("latent_attention")(latent, rope, pages, table, lengths, scale=0.2)

    placed = place(mesh, args, [P(None, None, "model")] * 2 + [P()] * 3)
    actual = run_locally(host, lambda *args: step(host.op, *args), *placed)
    assert_close(actual, step(lambda op: getattr(oracle, op), *args))
    assert actual.addressable_shards[0].data.shape[2] == 2


def test_quantised_weights_sharded_by_column(host, mesh):
    sample = Draw().quantized_matmul(4, 72, 24)
    result, cotangent, gradients = sample.expected()
    placed = place(mesh, list(sample.arrays.values()), [P("data"), *[P(None, "model")] * 3])
    arrays = dict(zip(sample.arrays, placed, strict=True))
    (cotangent,) = place(mesh, [cotangent], [P("data", "model")])
    actual = run_locally(host, sample.program(host.name, ["x"]), arrays, cotangent)
    assert all(share <= 1 for share in shares_of_tolerance(actual, result, gradients).values())

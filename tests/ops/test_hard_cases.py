"""Shapes and programs that break kernel libraries, tried on each op."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inputs import OPS
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import ROOT, Kernels, changed, python, skip_unless_memory
from voltur._testing import oracle
from voltur._testing.comparison import Sample, shares_of_tolerance
from voltur._testing.draw import Draw

STAGES = ["expand", "pre_split_mixes", "sinkhorn_normalize", "head_compute_mix", "pre_apply_mix"]
# From a Draw and a number of rows, or a length, to a call. These reach each family of kernels.
WHOLE = {
    "layer_norm": lambda d, n: Sample("layer_norm", (d.normal(n, 24), *d.norm(24))),
    "gated_dual_proj": lambda d, n: Sample(
        "gated_dual_proj", (d.normal(n, 24), *d.layer(24, 8), *d.layer(24, 8), d.mask(n))
    ),
    "transition": lambda d, n: d.transition(n, 24, 40, "swiglu"),
    "triangle_multiplication": lambda d, n: d.triangle_multiplication(n, 24, 8),
    "triangle_attention": lambda d, n: d.triangle_attention(n, 24, 8),
    "opm_update": lambda d, n: d.opm_update(n, 24, 2, 8),
    "morpho_attention": lambda d, n: d.morpho_attention(n, 16, 2, 8),
    "pre_norm_fn": lambda d, n: d.pre_norm_fn(n, 4, 72),
    "pre": lambda d, n: d.pre(n, 4, 72),
    "post": lambda d, n: d.post(n, 4, 72),
    "paged_attention": lambda d, n: d.paged_attention([300, 19], n, dims=(8, 8), sinks=d.floats(4)),
    "append_kv": lambda d, n: d.append_kv([150, 19], n, (8, 8), rotated=8),
    "latent_attention": lambda d, n: d.latent_attention([300, 19], n, 2, (16, 8)),
    "quantized_matmul": lambda d, n: d.quantized_matmul(n, 40, 12),
}
# These run some of the same kernels.
PARTS = {
    "append_latent": lambda d, n: d.append_latent([150, 19], n, (16, 8)),
    "rms_norm": lambda d, n: Sample("rms_norm", (d.normal(n, 24), d.norm(24)[0])),
    "packed_attention": lambda d, n: d.packed_attention(n, 17, 8),
    "ln_projection": lambda d, n: d.ln_projection(n, 24, 8, 4),
    "output_projection": lambda d, n: d.output_projection(n, 24, 8),
    "ln_gated_dual_proj": lambda d, n: d.ln_gated_dual_proj(n, 24, 8),
    "trimul_epilogue_ln": lambda d, n: d.trimul_epilogue_ln(n, 24, 8),
    "opm_projection": lambda d, n: d.opm_projection(n, 24, 8),
    "opm_outer": lambda d, n: Sample(
        "opm_outer", (d.normal(3, n, 8), d.normal(3, 2, 4), d.weights(32, 8))
    ),
    **{op: lambda d, n, op=op: getattr(d, op)(n, 4, 72) for op in [*STAGES, "head"]},
}
CALLS = WHOLE | PARTS
# With no backward kernel of their own, these need not be differentiated on every library.
COMPOSED = ["transition", "triangle_multiplication", "triangle_attention", "opm_update"]
ROWS = 14  # no other axis has this size, so it marks those that may be sharded or stretched


def call(op, rows=ROWS, seed=0, dtype="float16"):
    return CALLS[op](Draw(dtype, seed), rows)


def result_of(sample):
    return oracle.vjp(sample.op, *sample.args, **sample.options)[0]


def with_gradients(sample, kernels):
    return sample.program(kernels.name, sample.differentiable)


def assert_right(sample, actual, result, gradients=None):
    """`actual` holds the gradients too, if those are given."""
    y, by_name = (actual, {}) if gradients is None else actual
    if sample.op == "opm_outer":  # its float32 has the precision of its operands
        y = y.astype(sample.args[0].dtype)
    shares = shares_of_tolerance((y, by_name), result, gradients)
    assert all(share <= 1 for share in shares.values()), (sample.op, shares)


def at(tree, index):
    return jax.tree.map(lambda y: y[index], tree)


def digest(tree):
    return hashlib.sha256(b"".join(np.asarray(y).tobytes() for y in jax.tree.leaves(tree))).digest()


def varied_in_its_first_operand(op, rows, count):
    first = next(iter(call(op, rows).arrays))
    arrays = np.stack([call(op, rows, seed).arrays[first] for seed in range(count)])
    return first, arrays, [changed(call(op, rows), **{first: x}) for x in arrays]


@pytest.mark.parametrize("op", [op for op in CALLS if op not in OPS])
def test_vmap_over_each_operand_alone(host, op):
    sample, others = call(op, 5), call(op, 5, seed=1).arrays
    function = sample.call(host.name)

    def over(name, arrays):
        both = jnp.stack([arrays[name], others[name]])
        return jax.vmap(lambda x: function(arrays | {name: x}))(both)

    results = host.jit(lambda arrays: {name: over(name, arrays) for name in arrays}, sample.arrays)
    for name, actual in results.items():
        assert_right(sample, at(actual, 0), result_of(sample))
        assert_right(sample, at(actual, 1), result_of(changed(sample, **{name: others[name]})))


@pytest.mark.parametrize("op", [op for op in CALLS if op not in oracle.INFERENCE_OPS])
def test_the_reference_takes_float8(op):
    sample = call(op, dtype="float8_e4m3fn")
    actual = jax.jit(sample.call("xla"))(sample.arrays)
    for y, expected in zip(*map(jax.tree.leaves, (actual, result_of(sample))), strict=True):
        error = np.linalg.norm(np.asarray(y, np.float64) - expected)
        assert error <= jnp.finfo(jnp.float8_e4m3fn).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("op", WHOLE)
def test_scratch_memory_outside_and_inside_scan(host, op):
    first, steps, samples = varied_in_its_first_operand(op, ROWS, 4)
    results, cotangents, gradients = zip(*(sample.expected() for sample in samples), strict=True)
    program = with_gradients(samples[0], host)

    def run(captured, inputs):
        def step(_, own):
            return None, program(captured | {first: own[0]}, own[1])

        return step(None, at(inputs, 0))[1], jax.lax.scan(step, None, at(inputs, np.s_[1:]))[1]

    inputs = steps, jax.tree.map(lambda *y: np.stack(y), *cotangents)
    outside, inside = host.jit(run, samples[0].arrays, inputs)
    for i, actual in enumerate([outside, *(at(inside, step) for step in range(3))]):
        assert_right(samples[i], actual, results[i], gradients[i])


@pytest.mark.parametrize("op", WHOLE)
def test_partial_tiles_between_instances_of_nan(kernels, op):
    """XLA copies a slice to a buffer of its own, but vmap's instances do lie side by side."""
    sample = call(op, 17 if op.startswith("triangle") else 65)
    result, cotangent, gradients = sample.expected()

    def between_nans(x):
        filler = np.full_like(x, np.nan) if jnp.issubdtype(x.dtype, jnp.floating) else x
        return np.stack([filler, x, filler])

    args = jax.tree.map(between_nans, (sample.arrays, cotangent))
    program = sample.program(kernels.name, [] if op in COMPOSED else sample.differentiable)
    actual = kernels.jit(jax.vmap(program), *args)
    assert_right(sample, at(actual, 1), result, gradients)


@pytest.mark.parametrize("op", CALLS)
def test_no_rows_give_no_results_and_zero_gradients(host, op):
    sample = call(op, 0)
    kinds = jax.eval_shape(call(op).call(host.name), call(op).arrays)
    empty = jax.tree.map(lambda y: np.zeros([n * (n != ROWS) for n in y.shape], y.dtype), kinds)
    actual, gradients = jax.jit(with_gradients(sample, host))(sample.arrays, empty)
    if op == "append_kv":
        empty = (empty[0], *sample.args[1:3])
    if op == "append_latent":
        empty = sample.args[2]
    jax.tree.map(np.testing.assert_array_equal, actual, empty)
    for name, gradient in gradients.items():
        np.testing.assert_array_equal(gradient, np.zeros_like(sample.arrays[name]), strict=True)


def in_a_fresh_process(function, **settings):
    folders = [str(ROOT / "tests"), str(ROOT / "tests/ops")]
    code = f"import sys; sys.path[:0] = {folders!r}; import {__name__} as tests\n"
    cheaply = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return python(f"{code}tests.{function.__name__}()", **cheaply, **settings)


def print_cache_hits_and_bits():
    events, host, samples = [], Kernels("sm75-host"), [call(op) for op in WHOLE]
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    results = host.jit(
        lambda each: [s.call(host.name)(x) for s, x in zip(samples, each, strict=True)],
        [sample.arrays for sample in samples],
    )
    for sample, actual in zip(samples, results, strict=True):
        assert_right(sample, actual, result_of(sample))
    print(sum(name.endswith("cache_hits") for name in events), digest(results).hex())


def test_a_second_process_gets_the_same_bits_from_the_compilation_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        in_a_fresh_process(print_cache_hits_and_bits, **settings).split() for _ in range(2)
    )
    assert (first[0], second[0]) == ("0", "1")
    assert first[1] == second[1]


def check_sharded_rows():
    host, mesh = Kernels("sm75-host"), Mesh(np.array(jax.devices()), ("rows",))

    def place(x):
        spec = P(*("rows" if n == ROWS else None for n in x.shape))
        return jax.device_put(x, NamedSharding(mesh, spec))

    # sharded.py has the rest.
    ops = ["opm_update", "pre_norm_fn", "quantized_matmul", *PARTS]
    for sample in (call(op) for op in ops if op not in oracle.INFERENCE_OPS):
        result, cotangent, gradients = sample.expected()
        args = jax.tree.map(place, (sample.arrays, cotangent))
        compiled = host.compile(with_gradients(sample, host), *args)
        for collective in ("all-gather", "all-to-all", "collective-permute"):
            assert collective not in compiled.as_text(), sample.op
        assert_right(sample, compiled(*args), result, gradients)


def test_sharded_rows_are_not_gathered_and_shared_gradients_are_summed():
    in_a_fresh_process(check_sharded_rows, JAX_NUM_CPU_DEVICES="2")


@pytest.mark.parametrize("op", WHOLE)
def test_the_same_bits_on_every_run(gpu, op):
    sample = call(op, 129 if op.startswith("triangle") else 513)
    kinds = jax.eval_shape(sample.call(gpu.name), sample.arrays)
    args = sample.arrays, jax.tree.map(lambda y: Draw().normal(*y.shape).astype(y.dtype), kinds)
    compiled = gpu.compile(with_gradients(sample, gpu), *args)
    assert len({digest(compiled(*args)) for _ in range(30)}) == 1


def test_calls_from_several_threads(kernels):
    samples = [call(op, seed=seed) for op in ("triangle_attention", "pre") for seed in range(4)]
    programs = [kernels.compile(s.call(kernels.name), s.arrays) for s in samples[::4]]
    gate = threading.Barrier(len(samples))

    def work(i):
        gate.wait()
        return [jax.device_get(programs[i // 4](samples[i].arrays)) for _ in range(5)]

    with ThreadPoolExecutor(len(samples)) as pool:
        for sample, runs in zip(samples, pool.map(work, range(len(samples))), strict=True):
            assert_right(sample, runs[0], result_of(sample))
            assert len(set(map(digest, runs))) == 1


@pytest.mark.parametrize("op", WHOLE)
def test_instances_past_the_grid_limit(gpu, op):
    first, arrays, samples = varied_in_its_first_operand(op, 3, 3)
    results, cotangents, gradients = zip(*(sample.expected() for sample in samples), strict=True)
    program = samples[0].program(gpu.name, samples[0].differentiable[:1])
    turns, compared = np.arange(65537) % 3, np.array([0, 1, -2, -1])

    def some_of_many(shared, inputs):
        many = jax.vmap(lambda x, y: program(shared | {first: x}, y))(*at(inputs, turns))
        return at(many, compared)

    inputs = arrays, jax.tree.map(lambda *y: np.stack(y), *cotangents)
    actual = gpu.jit(some_of_many, samples[0].arrays, inputs)
    for i, turn in enumerate(turns[compared]):
        assert_right(samples[turn], at(actual, i), results[turn], gradients[turn])


@pytest.mark.xdist_group("large")  # a worker keeps the GPU memory that it once took
@pytest.mark.parametrize(
    ("case", "gigabytes"),
    [
        (("transition", ROWS, 128, 40), 14),
        (("ln_gated_dual_proj", ROWS, 128, 128), 18),
        (("trimul_epilogue_ln", ROWS, 128, 128), 24),
        (("opm_update", ROWS, 128, 1, 128), 18),
        (("morpho_attention", ROWS, 128, 1, 128), 30),
    ],
    ids=str,
)
def test_offsets_past_32_bits(gpu, case, gigabytes):
    skip_unless_memory(gigabytes)
    sample = getattr(Draw(), case[0])(*case[1:])
    if sample.op == "morpho_attention":  # as many short sequences
        sample = changed(sample, x=sample.args[0].swapaxes(0, 1))
    spare = (2**31 + 2**26) * ROWS // sample.args[0].size

    def last_of_many(arrays):
        many = {
            name: jnp.pad(x, [(spare * (n == ROWS), 0) for n in x.shape])
            for name, x in arrays.items()
        }
        return jax.tree.map(
            lambda y: y[tuple(np.s_[spare * (n == spare + ROWS) :] for n in y.shape)],
            sample.call(gpu.name)(many),
        )

    assert_right(sample, gpu.jit(last_of_many, sample.arrays), result_of(sample))

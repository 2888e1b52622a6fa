"""`voltur.dot_general` means what `lax.dot_general` does, and routes a matmul by its shape."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from numpy.testing import assert_array_equal
from support import normal
from voltur._ops.matmul import routes
from voltur._ops.matmul.problem import Problem
from voltur._testing import oracle
from voltur._testing.comparison import Sample

NUMBERS = ((1,), (0,)), ((), ())
Algorithm = jax.lax.DotAlgorithmPreset


def operands(rng, left="bfloat16", right=None, shape=(8192, 128, 128)):
    """Large enough to gain on either card."""
    rows, depth, columns = shape
    return normal(rng, rows, depth, dtype=left), normal(rng, depth, columns, dtype=right or left)


def shaped(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in shapes]


def program(dot_general, *args, **options):
    return jax.jit(lambda *args: dot_general(*args, NUMBERS, **options)).lower(*args).as_text()


def handlers(text):
    return set(re.findall(r"custom_call @voltur_\w+_matmul_([a-z]+)_v", text))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_matmul_that_gains_runs_on_the_kernels_in_both_passes(legacy, rng, dtype):
    sample = Sample("dot_general", (*operands(rng, dtype), NUMBERS))
    legacy.check_sample(sample, cotangent_size=1e-12)
    both = jax.jit(sample.program(legacy.name, sample.differentiable))
    pairs, weights = shaped(dtype, (147456, 128), (128, 128))
    text = both.lower({"lhs": pairs, "rhs": weights}, pairs).as_text()
    assert not re.search(r"stablehlo.dot_general.*: \(tensor<[\dx]*(bf16|f32)>", text)


@pytest.mark.parametrize("result", [None, "float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("left", "right"),
    [("bfloat16", "bfloat16"), ("float32", "float32"), ("bfloat16", "float32")],
)
def test_dtypes_are_those_of_lax(host, rng, left, right, result):
    args = operands(rng, left, right)
    stock = functools.partial(
        jax.lax.dot_general, dimension_numbers=NUMBERS, preferred_element_type=result
    )
    actual = host.run("dot_general", *args, **stock.keywords)
    assert actual.dtype == jax.eval_shape(stock, *args).dtype
    expected = oracle.dot_general(*args, NUMBERS)
    assert oracle.error(actual, expected) <= oracle.TF32_TOLERANCE[actual.dtype.name]


def test_bfloat16_into_float32_is_as_exact_as_float32(legacy, rng):
    args = operands(rng)
    actual = legacy.run("dot_general", *args, dimension_numbers=NUMBERS, preferred_element_type="f")
    assert oracle.error(actual, oracle.dot_general(*args, NUMBERS)) <= oracle.TOLERANCE["float32"]


@pytest.mark.parametrize(
    "precision", ["default", "high", "tensorfloat32", "bfloat16", Algorithm.TF32_TF32_F32], ids=str
)
def test_precisions_that_an_a100_runs_as_tf32(host, precision):
    args = shaped("float32", (8192, 128), (128, 128))
    assert handlers(program(host.op("dot_general"), *args, precision=precision))


def test_an_algorithm_of_bfloat16_rounds_its_operands(host, rng):
    args = operands(rng, "float32")
    options = {"dimension_numbers": NUMBERS, "precision": Algorithm.BF16_BF16_F32}
    actual = host.run("dot_general", *args, **options)
    expected = oracle.dot_general(*(x.astype(jnp.bfloat16) for x in args), NUMBERS)
    assert actual.dtype == "float32"
    assert oracle.error(actual, expected) <= oracle.TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        ("float32", "highest"),
        ("bfloat16", "highest"),
        ("float32", ("default", "highest")),
        ("float32", Algorithm.F32_F32_F32),
        ("float32", Algorithm.BF16_BF16_F32_X6),
        *((dtype, None) for dtype in ("float16", "float64", "int8", "int32", "complex64")),
    ],
    ids=str,
)
def test_other_matmuls_are_untouched(host, dtype, precision):
    with jax.enable_x64():
        args = shaped(dtype, (2048, 2048), (2048, 2048))
        stock = program(jax.lax.dot_general, *args, precision=precision)
        assert program(host.op("dot_general"), *args, precision=precision) == stock


def test_the_default_precision_counts(host):
    args = shaped("float32", (2048, 2048), (2048, 2048))
    with jax.default_matmul_precision("highest"):
        assert program(host.op("dot_general"), *args) == program(jax.lax.dot_general, *args)
        assert handlers(program(host.op("dot_general"), *args, precision="default"))


@pytest.mark.parametrize("name", ["xla", "sm80-host"])
def test_tensor_cores_that_take_bfloat16_need_no_kernels(name):
    args = shaped("bfloat16", (2048, 2048), (2048, 2048))
    ours = program(voltur.dot_general, *args, implementation=name)
    assert ours == program(jax.lax.dot_general, *args)


def test_a_newer_gpu_needs_no_library_and_gives_no_warning(pretend, recwarn):
    pretend(("A100", 80))
    args = shaped("bfloat16", (2048, 2048), (2048, 2048))
    assert program(voltur.dot_general, *args) == program(jax.lax.dot_general, *args)
    assert not recwarn


@pytest.mark.parametrize("shape", [(0, 64, 64), (64, 0, 64), (64, 64, 0), (8, 64, 8), (1, 1, 1)])
def test_empty_and_small_matmuls_are_xlas(host, rng, shape):
    args = operands(rng, "float32", shape=shape)
    assert not handlers(program(host.op("dot_general"), *args))
    assert_array_equal(host.op("dot_general")(*args, NUMBERS), jax.lax.dot_general(*args, NUMBERS))


def test_scalars_keep_their_weak_type(host):
    numbers = ((), ()), ((), ())
    actual, stock = (f(2.0, 3.0, numbers) for f in (host.op("dot_general"), jax.lax.dot_general))
    assert (actual, jax.typeof(actual)) == (6, jax.typeof(stock))


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ((((0,), (0,)), ((), ())), "contracting dimensions to have the same shape"),
        ((((2,), (0,)), ((), ())), "less than the number of axes"),
    ],
)
def test_lax_reports_bad_dimension_numbers(host, rng, numbers, message):
    with pytest.raises(TypeError, match=message):
        host.op("dot_general")(*operands(rng), numbers)


def test_an_unknown_implementation(rng):
    with pytest.raises(ValueError, match="implementation is 'cublas'"):
        voltur.dot_general(*operands(rng), NUMBERS, implementation="cublas")


@pytest.mark.parametrize("sm", [70, 75])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("shape", "route"),
    [
        ((4096, 4096, 4096), "scaled"),
        ((8192, 2048, 2048), "scaled"),
        ((147456, 128, 128), "shallow"),
        ((147456, 128, 512), "shallow"),
        ((8, 4096, 14336), "streaming"),
        ((14336, 4096, 8), "mirrored"),
        ((128, 147456, 128), "streaming"),
        ((64, 64, 64), None),
        ((147456, 3, 3), None),
    ],
)
def test_the_route_of_a_shape(sm, dtype, shape, route):
    problem = Problem.of(*shaped(dtype, shape[:2], shape[1:]), NUMBERS, jnp.dtype(dtype))
    assert (routes.fastest(problem, sm) if routes.gains(problem, sm) else None) == route


@pytest.mark.parametrize(
    "equation",
    ["bqhd,bkhd->bhqk", "bhqk,bkhd->bhqd", "bsd,bse->de", "cki,ckj->cij", "btd,dhe->bthe"],
)
def test_common_layouts_are_read_in_place(equation):
    args = shaped("bfloat16", *((64,) * len(term) for term in re.split(",|->", equation)[:2]))
    equations = jax.make_jaxpr(functools.partial(jnp.einsum, equation))(*args).eqns
    (dot,) = (e for e in equations if e.primitive is jax.lax.dot_general_p)
    problem = Problem.of(*(x.aval for x in dot.invars), dot.params["dimension_numbers"], "float32")
    assert (problem.left.permutation, problem.right.permutation) == (None, None)


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_flax_layers_take_it(host, rng, api):
    flax = pytest.importorskip(f"flax.{api}")
    x, options = normal(rng, 4, 1024, 128, dtype="float32"), {"dot_general": host.op("dot_general")}
    if api == "nnx":
        layer = flax.Linear(128, 128, rngs=flax.Rngs(0), **options)
        kernel = layer.kernel[...]
    else:
        dense = flax.Dense(128, **options)
        variables = dense.init(jax.random.key(0), x[0, :1])
        layer, kernel = functools.partial(dense.apply, variables), variables["params"]["kernel"]
    actual = host.jit(lambda x: layer(x), x)
    assert oracle.error(actual, oracle.wide(x) @ np.asarray(kernel)) <= oracle.TOLERANCE["float16"]

"""In the projections and matmuls, no row or column is spoilt by those it does not depend on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from inputs import projection
from support import assert_close, assert_rows_close, changed, forward, normal, sizes, times
from voltur._ops.gemm.contraction import Contraction, Factors
from voltur._runtime import call
from voltur._testing import oracle
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw

BF16 = jnp.bfloat16
wide = oracle.wide
compiled = {}


def gradients(kernels, sample, cotangent, wanted, **proof):
    """The kernels' and the oracle's, by name. Each set of shapes is compiled once."""
    key = (kernels.name, sample.op, str(jax.tree.map(jax.typeof, sample.arrays)), *wanted)
    key += tuple(x for x in sample.options.values() if isinstance(x, str))
    if key not in compiled:
        program = sample.program(kernels.name, wanted)
        compiled[key] = kernels.compile(program, sample.arrays, cotangent, **proof)
    actual = jax.tree.map(np.asarray, compiled[key](sample.arrays, cotangent)[1])
    return actual, oracle.vjp(sample.op, *sample.args, **sample.options)[1](cotangent)


def unfused(kernels):
    """Where no fused kernel has the depth, sm80 leaves a bfloat16 layer to XLA."""
    return {"calls": 0} if kernels.name.startswith("sm80") else {}


def assert_rows_and_columns_close(actual, expected, times=3):
    assert_rows_close([actual, actual.T], [expected, expected.T], times)


def contracted(kernels, op, a, b, cotangent):
    def both(a, b, cotangent):
        (y,), pull_back = jax.vjp(lambda *args: call.run(op, kernels.name, Factors(*args)), a, b)
        return y, *pull_back((cotangent,))

    return jax.tree.map(np.asarray, jax.jit(both)(a, b, cotangent))


def test_a_contraction_scales_each_row_and_column(kernels, rng):
    a, b, cotangent = normal(rng, 3, 2, 16, 16, dtype=BF16)
    rows, columns = sizes(16, 17)[:, None], sizes(16, 17)[::-1]
    a, b = times(a, rows), times(b, columns)
    y, _, _ = contracted(kernels, Contraction("cik", "ckj", "jci"), a, b, cotangent.swapaxes(0, 1))
    # Without the sizes, so that each entry counts.
    actual = times(y.transpose(1, 2, 0), 1 / rows / columns)
    assert_rows_close(actual, wide(a) @ wide(b) / rows / columns)


def test_the_scales_of_a_contraction_do_not_overflow_between_them(kernels, rng):
    a, b, cotangent = normal(rng, 3, 16, 16, dtype=BF16)
    a, b = times(a, 1e36), times(b, 1e-28)
    for first, second in [(a, b), (b, a)]:
        y, _, _ = contracted(kernels, Contraction("ik", "kj", "ij"), first, second, cotangent)
        assert_rows_close(y, wide(first) @ wide(second))


def test_a_float32_cotangent_of_float16_has_a_scale_for_each_row(kernels, rng):
    a, b = normal(rng, 2, 16, 16)
    cotangent = normal(rng, 16, 16, dtype="float32")
    cotangent[3, 5] = 1e12
    op = Contraction("ik", "kj", "ij", widens=True)
    _, da, db = contracted(kernels, op, a, b, cotangent)
    assert_rows_close(np.delete(da, 3, 0), np.delete(cotangent @ wide(b).T, 3, 0))
    assert_rows_close(np.delete(db.T, 5, 0), np.delete(cotangent.T @ wide(a), 5, 0))


def test_padding_does_not_spoil_a_contractions_gradients(kernels, rng):
    a, b, cotangent = normal(rng, 3, 16, 16, dtype=BF16)
    a[3], b[:, 5], cotangent[3], cotangent[:, 5] = 1e12, 3e38, 0, 0
    _, da, db = contracted(kernels, Contraction("ik", "kj", "ij"), a, b, cotangent)
    assert_rows_close([da, db], [wide(cotangent) @ wide(b).T, wide(a).T @ wide(cotangent)])


@pytest.mark.parametrize(("depth", "channel_major"), [(64, False), (64, True), (136, False)])
def test_each_channel_of_a_gated_projection_has_its_own_range(kernels, rng, depth, channel_major):
    x, wp, _, wg, _, _ = projection(rng, 40, depth, 138, BF16)
    args = (x, times(wp, sizes(138, 15)), None, times(wg, sizes(138, 15)[::-1]), None)
    options = {"activation": "relu", "channel_major": channel_major}
    pair = (
        kernels.run("gated_dual_proj", *args, **options),
        oracle.gated_dual_proj(*args, **options),
    )
    assert_rows_close(*(y if channel_major else y.T for y in pair))


def test_each_channel_of_an_update_has_its_own_range(kernels):
    sample = Draw("bfloat16").opm_update(20, 40, 2, 22)
    t = times(sample.arrays["t"], sizes(44, 20).reshape(2, 22))
    sample = changed(sample, t=t, bias=None, residual=None)
    assert_rows_close(forward(kernels, sample).T, sample.expected()[0].T)


@pytest.mark.parametrize("uneven", ["channels", "residues"])
def test_each_side_of_an_outer_product_has_its_own_ranges(kernels, uneven):
    sample = Draw("bfloat16").outer_product_mean(40, 7, 16, 8)
    msa, lw, wo = (sample.arrays[name] for name in ("msa", "lw", "wo"))
    if uneven == "channels":
        lw, wo = times(lw, sizes(8, 12)), times(wo, 1 / sizes(8, 12)[:, None, None])
    else:  # so small that the norm's epsilon keeps them small
        msa = times(msa, np.logspace(0, -6, 7)[:, None])
    sample = changed(sample, msa=msa, lw=lw, wo=wo, **dict.fromkeys(("offset", "lb", "rb", "bo")))
    assert_rows_close(forward(kernels, sample), sample.expected()[0], 3)


def test_a_head_of_morphos_values_does_not_spoil_another(kernels):
    sample = Draw("bfloat16").morpho_attention(16, 32, 2, 8)
    sample = changed(sample, w_v=times(sample.arrays["w_v"], np.repeat([1e12, 1], 16)))
    assert_close(forward(kernels, sample)[..., 16:], sample.expected()[0][..., 16:])


def _cotangent_rows(x, wp, bp, wg, bg, mask, cotangent):
    cotangent[:] = times(cotangent, sizes(len(x), 20)[:, None])


def _rows_that_cancel_in_size(x, wp, bp, wg, bg, mask, cotangent):
    size = sizes(len(x), 15)[:, None]
    x[:], cotangent[:], wp[:], wg[:] = (
        times(x, size),
        times(cotangent, 1 / size),
        times(wp, 1e-15),
        0,
    )


def _saturated_gates(x, wp, bp, wg, bg, mask, cotangent):
    bg[:6] = 12, -12, 40, -40, 70, -70


def _zero_weights(x, wp, bp, wg, bg, mask, cotangent):
    wg[:], x[:] = 0, times(x, 1e12)


def _an_outlier_in_x(x, wp, bp, wg, bg, mask, cotangent):
    x[-7, 3] = 1e12


def _an_outlier_in_the_cotangent(x, wp, bp, wg, bg, mask, cotangent):
    cotangent[-7, 3] = 1e12


def _padding(x, wp, bp, wg, bg, mask, cotangent):
    largest = jnp.finfo(x.dtype).max
    x[[3, -4]], x[[-5, 6]] = min(1e12, float(largest)), largest
    mask[[3, -5]], cotangent[[-4, 6]] = 0, 0


SPOILERS = [
    *(_cotangent_rows, _rows_that_cancel_in_size, _saturated_gates, _zero_weights),
    *(_an_outlier_in_x, _an_outlier_in_the_cotangent, _padding),
]


@pytest.mark.parametrize(
    ("spoil", "activation", "depth", "dtype"),
    [
        *((spoil, name, 40, "bfloat16") for name in ("sigmoid", "swish") for spoil in SPOILERS),
        *((spoil, "sigmoid", 136, "bfloat16") for spoil in (_cotangent_rows, _padding)),
        (_padding, "swish", 40, "float16"),
    ],
)
def test_gated_gradients(kernels, rng, spoil, activation, depth, dtype):
    args, cotangent = projection(rng, 200, depth, 136, dtype), normal(rng, 200, 136, dtype=dtype)
    spoil(*args, cotangent)
    sample = Sample("gated_dual_proj", tuple(args), {"activation": activation})
    actual, expected = gradients(kernels, sample, cotangent, ["x", "wp", "bp", "wg", "bg"])
    assert_rows_close(actual["x"], expected["x"], 3)
    for name in ("wp", "wg"):
        assert_rows_and_columns_close(actual[name], expected[name])
    assert_close([actual["bp"], actual["bg"]], [expected["bp"], expected["bg"]], 3)


@pytest.mark.parametrize(("depth", "width"), [(21, 13), (552, 264), (520, 1032)])
def test_a_linear_layers_gradients(kernels, rng, depth, width):
    sample = Draw("bfloat16").output_projection(70, depth, width)
    o, keep = sample.arrays["o"], sample.arrays["keep"]
    size = sizes(70, 34)[:, None] if depth > 256 else 1
    o[:], cotangent = times(o, size), times(normal(rng, 70, width, dtype=BF16), 1 / size)
    o[~keep], o[keep.argmax()], cotangent[keep.argmax()] = 3e38, 1e12, 0
    cotangent[np.abs(cotangent).max(1) < 1e-28] = 0  # below the least peak
    actual, expected = gradients(kernels, sample, cotangent, ["o", "w"], **unfused(kernels))
    assert_rows_close(actual["o"], expected["o"])
    assert_rows_and_columns_close(actual["w"], expected["w"], 1)


def test_every_term_of_a_weights_gradient_is_exact(kernels, rng):
    """Row r of x meets only column r of the cotangent, so each gradient is a single term."""
    sample = changed(Draw("bfloat16").output_projection(64, 64, 64), keep=None)
    o = times(sample.arrays["o"], sizes(64 * 64, 16).reshape(64, 64))
    cotangent = np.diag(sizes(64, 16)).astype(BF16)
    actual, expected = gradients(kernels, changed(sample, o=o), cotangent, ["w"])
    np.testing.assert_array_equal(actual["w"], expected["w"].astype(BF16))


@pytest.mark.parametrize(
    ("x_size", "cotangent_size", "columns"),
    [
        (1e3, 1, slice(8)),
        (1e-15, 1, slice(8)),
        (1, 1e3, slice(8)),
        (1, 1e-15, slice(8)),
        (1, 1e-15, slice(1)),
    ],
)
def test_a_late_row_that_the_scales_so_far_do_not_fit(
    kernels, rng, x_size, cotangent_size, columns
):
    """Only the last row has numbers in x's first column, and perhaps in the cotangent's."""
    rows = 1000 if kernels.name.endswith("-host") else 50_000
    sample = changed(Draw("bfloat16").output_projection(rows, 16, 16), keep=None)
    o, cotangent = sample.arrays["o"], normal(rng, rows, 16, dtype=BF16)
    o[:-1, 0], o[-1, 0] = 0, x_size
    if columns.stop == 1:
        cotangent[:-1, columns] = 0
    cotangent[-1, columns] = times(cotangent[-1, columns], cotangent_size)
    actual, expected = gradients(kernels, sample, cotangent, ["w"])
    assert_rows_and_columns_close(actual["w"][:, :8], expected["w"][:, :8], 1)


@pytest.mark.parametrize("depth", [64, 264, 520])
def test_each_row_of_a_linear_layer_has_its_own_range(kernels, depth):
    sample = changed(Draw("bfloat16").output_projection(20, depth, 16), b=None, residual=None)
    sample = changed(sample, o=times(sample.arrays["o"], 1e4 * sizes(20, 32)[:, None]), keep=None)
    proof = unfused(kernels) if depth > 512 else {}
    assert_rows_close(forward(kernels, sample, **proof), sample.expected()[0])


@pytest.mark.parametrize(
    ("case", "x", "mask", "mask_dtype"),
    [
        (("triangle_multiplication", 6, 16, 8), "x", "mask", "bool"),
        (("triangle_multiplication", 6, 20, 6), "x", "mask", "float32"),
        (("ln_projection", 20, 16, 8, 2), "x", "keep", "bool"),
        (("output_projection", 20, 16, 8), "o", "keep", "bool"),
        (("transition", 20, 16, 8), "x", "mask", "bool"),
        (("outer_product_mean", 5, 6, 16, 8), "msa", "mask", "bool"),
    ],
    ids=str,
)
def test_masked_rows_may_hold_anything(kernels, case, x, mask, mask_dtype):
    sample = getattr(Draw("bfloat16"), case[0])(*case[1:])
    live, padded = sample.arrays[mask], sample.arrays[x].copy()
    assert (~live).sum() >= 3
    padded[~live] = np.resize([1e30, np.inf, np.nan], (~live).sum())[:, None]
    spoilt = changed(sample, **{x: padded, mask: live.astype(mask_dtype)})
    assert_close(forward(kernels, spoilt), sample.expected()[0])


def test_large_padding_does_not_spoil_a_triangle_multiplications_gradients(kernels):
    sample = Draw("bfloat16").triangle_multiplication(6, 16, 8)
    x, live = sample.args
    x[~live] = times(x[~live], 1e12)
    kernels.check_sample(sample, ["x", "wp", "wo", "output_wg"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_relus_that_are_on_in_some_rows_and_off_in_others(kernels, dtype):
    draw = Draw(dtype)
    x, (w1, b1) = draw.normal(200, 32), draw.layer(32, 24)
    hidden = oracle.layer_norm(x, None, None) @ wide(w1) + wide(b1) / 4
    clear = np.abs(hidden).min(1) > 0.03  # of the kink, where any rounding changes a slope by 1
    assert clear.sum() > 64
    assert (np.abs((hidden[clear] > 0).mean(0) - 0.5) < 0.4).all()
    args = (x[clear], None, None, w1, times(b1, 1 / 4), *draw.layer(24, 32))
    kernels.check_sample(Sample("transition", args))


@pytest.mark.parametrize(
    ("case", "shapes", "reason"),
    [
        (("triangle_multiplication", 4, 8, 16392), {}, "16392"),
        (("triangle_multiplication", 4, 8, 8), {"x": (23171, 23171, 8)}, "number of rows"),
        (("triangle_attention", 4, 8, 8), {"x": (23171, 23171, 8)}, "number of rows"),
        (
            ("outer_product_mean", 2, 4, 8, 8),
            {"msa": (2**15, 2**14, 8), "mask": (2**15, 2**14)},
            "number of rows",
        ),
        (
            ("output_projection", 4, 264, 8),
            {"o": (2**29, 264), "residual": (2**29, 8), "keep": (2**29,)},
            "number of rows",
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_refusal_comes_at_trace_time_and_names_the_callers_op(host, case, shapes, reason):
    sample = getattr(Draw("bfloat16"), case[0])(*case[1:])
    arrays = sample.arrays | ({"mask": None} if "x" in shapes else {})
    arrays |= {name: jax.ShapeDtypeStruct(shapes[name], arrays[name].dtype) for name in shapes}
    with pytest.raises(voltur.Unsupported, match=f"^{case[0]} cannot run on sm75-host: .*{reason}"):
        jax.eval_shape(sample.call(host.name), arrays)


def test_forward_mode_names_the_callers_op(host):
    sample = Draw().triangle_multiplication(4, 8, 8)
    with pytest.raises(voltur.Unsupported, match="triangle_multiplication"):
        jax.jvp(lambda x: host.op(sample.op, **sample.options)(x), *[sample.args[:1]] * 2)

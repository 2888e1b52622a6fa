"""Bad input gets a message that names the argument, from Python and from the handlers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from voltur import _dispatch


def half(*shape):
    return np.ones(shape, "float16")


Q, W = half(2, 5, 4, 8), half(8, 6)
VALID = {
    "dot_product_attention": {"query": Q, "key": Q, "value": Q},
    "layer_norm": {"x": half(3, 8)},
    "gated_dual_proj": {"x": half(3, 8), "wp": W, "bp": None, "wg": W, "bg": None},
}
BAD = {
    "dot_product_attention": [
        ({"query": half(5, 8)}, ValueError, r"query has shape \(5, 8\)"),
        ({"query": Q.astype("int32")}, TypeError, "query has dtype int32"),
        ({"query": None}, TypeError, "query is a NoneType"),
        (
            {"key": Q.astype("float32")},
            TypeError,
            "key has dtype float32; expected query's float16",
        ),
        ({"key": half(3, 5, 4, 8)}, ValueError, r"key has shape \(3, 5, 4, 8\)"),
        ({"key": half(2, 5, 4, 16)}, ValueError, "key has shape"),
        ({"value": half(2, 6, 4, 8)}, ValueError, "value has shape"),
        ({"key": half(2, 5, 3, 8), "value": half(2, 5, 3, 8)}, ValueError, "key has 3 heads"),
        ({"bias": half(5, 4)}, ValueError, r"bias has shape \(5, 4\).*\(2, 4, 5, 5\)"),
        ({"bias": half(1, 1, 1, 1, 1)}, ValueError, "bias has shape"),
        ({"bias": np.ones(5, bool)}, TypeError, "bias has dtype bool"),
        ({"mask": half(5)}, TypeError, "mask has dtype float16; expected bool"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"layout": "bhsd"}, ValueError, "layout is 'bhsd'; expected one of 'seq', 'heads'"),
        ({"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
    ],
    "layer_norm": [
        ({"x": np.float16(1)}, ValueError, "x is a scalar"),
        ({"x": np.ones(4, "int32")}, TypeError, "x has dtype int32"),
        ({"scale": half(7)}, ValueError, r"scale has shape \(7,\); expected \(8,\)"),
        ({"offset": half(1, 8)}, ValueError, "offset has shape"),
        ({"eps": -1}, ValueError, "eps is -1"),
    ],
    "gated_dual_proj": [
        ({"wp": half(7, 6)}, ValueError, r"wp has shape \(7, 6\)"),
        ({"wg": half(8, 4)}, ValueError, r"wg has shape \(8, 4\); expected \(8, 6\)"),
        ({"wg": W.astype("float32")}, TypeError, "wg has dtype float32"),
        ({"bp": half(8)}, ValueError, "bp has shape"),
        ({"mask": half(4)}, ValueError, r"mask has shape \(4,\); expected \(3,\)"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"wp": half(8, 5), "wg": half(8, 5), "split": True}, ValueError, "even number"),
    ],
}


@pytest.mark.parametrize("implementation", ["xla", "sm75-host"])
@pytest.mark.parametrize(
    ("op", "change", "error", "message"), [(op, *c) for op in BAD for c in BAD[op]]
)
def test_python_refuses(implementation, op, change, error, message):
    with pytest.raises(error, match=message):
        getattr(voltur, op)(**{"implementation": implementation, **VALID[op], **change})


def test_a_traced_scale_is_refused():
    with pytest.raises(TypeError, match="known at trace time"):
        jax.jit(lambda scale: voltur.dot_product_attention(Q, Q, Q, scale=scale))(1.0)


ABSENT = np.zeros(0, "float32")
HEADS = half(1, 2, 5, 4, 8)
CALLS = {
    "attention": (
        [HEADS, HEADS, HEADS, half(1, 1, 4, 5, 5), np.ones((1, 2, 1, 1, 5), bool)],
        HEADS,
        {"scale": np.float32(1), "heads_first": False},
    ),
    "norm": (
        [half(1, 3, 8), *np.ones((2, 1, 8), "float32")],
        half(1, 3, 8),
        {"eps": np.float32(1), "center": True},
    ),
    "gated_dual_proj": (
        [half(1, 3, 8), half(1, 8, 8), half(1, 6), half(1, 8, 8), half(1, 6), half(1, 3)],
        half(1, 3, 6),
        {"activation": np.int32(0), "channel_major": False},
    ),
}


def damaged(x):
    yield x[0]
    yield x.astype("int8")
    for axis in range(x.ndim):
        yield np.ones((*x.shape[:axis], x.shape[axis] + 6, *x.shape[axis + 1 :]), x.dtype)


@pytest.mark.parametrize("handler", CALLS)
def test_handlers_check_again(kernels, handler):
    target = _dispatch.prepare(kernels.name).target(handler)
    operands, result, attributes = CALLS[handler]

    def call(operands, result=result):
        kind = jax.ShapeDtypeStruct(result.shape, result.dtype)
        return jax.ffi.ffi_call(target, kind)(*operands, **attributes).block_until_ready()

    assert jnp.isfinite(call(operands)).all()
    attempts = [
        ([ABSENT, *operands[1:]],),
        (operands, result[0]),
        (operands, result.astype("int8")),
    ]
    for i, operand in enumerate(operands):
        attempts += [([*operands[:i], x, *operands[i + 1 :]],) for x in damaged(operand)]
    for attempt in attempts:
        with pytest.raises((ValueError, RuntimeError), match=f"voltur {handler}: "):
            call(*attempt)

"""The oracle's gradients are the slopes of its own results."""

import jax
import numpy as np
import pytest
from inputs import operands
from voltur._testing import oracle
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw

ATTENTION = {"is_causal": True, "logits_soft_cap": 2.0, "sinks": np.linspace(-1, 1, 6)}


CASES = [
    ("dot_product_attention", ATTENTION),
    ("layer_norm", {"eps": 0.1}),
    *(("gated_dual_proj", {"activation": a}) for a in ("sigmoid", "swish", "gelu", "relu")),
]
SAMPLES = [
    *(Sample(op, tuple(operands(op, np.random.default_rng(0))), options) for op, options in CASES),
    Draw().transition(5, 8, 6, "swiglu"),
    Draw().triangle_attention(5, 8, 4, node="ending"),
    Draw().triangle_multiplication(5, 8, 4),
    Sample(
        "dot_general",
        (Draw().normal(3, 2, 4), Draw().normal(5, 4, 2), (((2,), (1,)), ((1,), (2,)))),
    ),
    Draw().pre(3, 3, 8),
    Draw().morpho_attention(5, 8, 2, 3, causal=True),
    Draw().outer_product_mean(3, 5, 8, 4),
]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.op)
def test_against_central_differences(rng, sample):
    _, cotangent, gradients = sample.expected()
    for name in sample.differentiable:
        step = 1e-6 * rng.standard_normal(gradients[name].shape)
        up, down = (
            oracle.vjp(sample.op, **sample._arguments | {name: sample.arrays[name] + change})[0]
            for change in (step, -step)
        )
        leaves = zip(*map(jax.tree.leaves, (up, down, cotangent)), strict=True)
        slope = sum(np.sum((a - b) / 2 * weight) for a, b, weight in leaves)
        assert slope == pytest.approx(np.sum(gradients[name] * step), rel=1e-6)

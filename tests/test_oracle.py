"""The oracle's gradients are the slopes of its own results."""

import numpy as np
import pytest
from inputs import operands
from voltur._tools import oracle
from voltur._tools.comparison import Sample

ATTENTION = {"is_causal": True, "logits_soft_cap": 2.0, "sinks": np.linspace(-1, 1, 6)}


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("dot_product_attention", ATTENTION),
        ("layer_norm", {"eps": 0.1}),
        *(("gated_dual_proj", {"activation": a}) for a in ("sigmoid", "swish", "gelu", "relu")),
    ],
)
def test_against_central_differences(rng, op, options):
    sample = Sample(op, tuple(operands(op, rng)), options)
    _, cotangent, gradients = sample.expected()
    for name in sample.differentiable:
        step = 1e-6 * rng.standard_normal(gradients[name].shape)
        up, down = (
            oracle.vjp(op, **options | sample.arrays | {name: sample.arrays[name] + change})[0]
            for change in (step, -step)
        )
        assert np.sum((up - down) / 2 * cotangent) == pytest.approx(
            np.sum(gradients[name] * step), rel=1e-6
        )

"""Training under `voltur.install` follows training without it."""

import esm
import jax
import numpy as np
import optax
import pytest
import voltur

STEPS, BATCH, WINDOW = 200, 32, 20
OPTIMIZER = optax.adam(1e-4)


def batches():
    """Mutants of a protein that the model has never seen, and the positions to mask."""
    rng = np.random.default_rng(0)
    parent = esm.encode(esm.UBIQUITIN[::-1])
    for _ in range(STEPS):
        mutated, masked = rng.random((2, BATCH, len(parent))) < 0.15
        yield np.where(mutated, rng.integers(4, 24, mutated.shape), parent), masked


def step(weights, state, tokens, masked):
    def loss(weights):
        half = jax.tree.map(lambda x: x.astype("bfloat16"), weights)
        logits = jax.vmap(esm.logits, (None, 0))(half, jax.numpy.where(masked, esm.MASK, tokens))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), tokens)
        return losses.mean(where=masked)

    value, gradients = jax.value_and_grad(loss)(weights)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, value


def losses(compile):
    weights = esm.weights()
    state, found = OPTIMIZER.init(weights), []
    compiled = compile(step, weights, state, *next(batches()))
    for batch in batches():
        weights, state, value = compiled(weights, state, *batch)
        found.append(value)
    return np.reshape(found, (-1, WINDOW)).mean(1), compiled.as_text()


def test_the_loss_follows_that_of_native_bfloat16(gpu):
    native, _ = losses(lambda step, *args: jax.jit(step).lower(*args).compile())
    with voltur.install(gpu.name):
        ours, text = losses(gpu.compile)
    print(f"native {native.round(4)}\n{gpu.name} {ours.round(4)}")
    assert "_attention_backward" in text
    assert ("_matmul_" in text) == (gpu.name != "sm80")
    assert native[-1] < native[0] / 2
    assert ours == pytest.approx(native, rel=0.02)

"""Trains a small Flax transformer on voltur's kernels and on XLA, and compares the loss curves.

The task is to continue a sequence of random tokens that repeats, which takes attention.
With no GPU, try `--implementation sm75-host --steps 30` after `make build`.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import voltur
from flax import linen

TOKENS, PERIOD, LENGTH, BATCH = 16, 3, 32, 8
WIDTH, HEADS, LAYERS = 64, 2, 2
TOLERANCE = 0.02  # on the loss, averaged over ten steps


class Transformer(linen.Module):
    implementation: str | None
    dtype: Any

    def attention_fn(self, query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> Any:
        return voltur.dot_product_attention(
            query, key, value, is_causal=True, implementation=self.implementation
        )

    def norm(self, x: jax.Array, name: str) -> jax.Array:
        scale = self.param(name, linen.initializers.ones, (WIDTH,))
        return voltur.rms_norm(x, scale, implementation=self.implementation)

    def swiglu(self, x: jax.Array, name: str) -> Any:
        weights = self.param(name, linen.initializers.normal(WIDTH**-0.5), (2, WIDTH, 2 * WIDTH))
        wp, wg = weights.astype(self.dtype)
        return voltur.gated_dual_proj(
            x, wp, None, wg, None, activation="swish", implementation=self.implementation
        )

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = linen.Embed(TOKENS, WIDTH, dtype=self.dtype)(tokens)
        x += linen.Embed(LENGTH, WIDTH, dtype=self.dtype)(jnp.arange(LENGTH))
        for layer in range(LAYERS):
            attention = linen.MultiHeadDotProductAttention(
                HEADS, dtype=self.dtype, attention_fn=self.attention_fn
            )
            x += attention(self.norm(x, f"attention_norm_{layer}"))
            hidden = self.swiglu(self.norm(x, f"swiglu_norm_{layer}"), f"swiglu_{layer}")
            x += linen.Dense(WIDTH, dtype=self.dtype)(hidden)
        return linen.Dense(TOKENS)(voltur.layer_norm(x, implementation=self.implementation))


def training_step(model: Transformer, optimiser: Any) -> Callable[..., Any]:
    def loss(parameters: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply(parameters, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(parameters: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(parameters, tokens)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    return jax.jit(step)


def train(implementation: str | None, dtype: str, steps: int) -> np.ndarray:
    """Gives each step's loss."""
    start = jnp.zeros((1, LENGTH), "int32")
    parameters = jax.jit(Transformer("xla", dtype).init)(jax.random.key(0), start)
    optimiser, rng, losses = optax.adam(3e-3), np.random.default_rng(0), []
    step, state = (
        training_step(Transformer(implementation, dtype), optimiser),
        optimiser.init(parameters),
    )
    for _ in range(steps):
        tokens = rng.integers(0, TOKENS, (BATCH, PERIOD))[:, np.arange(LENGTH + 1) % PERIOD]
        parameters, state, loss = step(parameters, state, tokens)
        losses.append(loss)
    return np.array(losses)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", help="by default, the GPU's own library")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16"])
    parser.add_argument(
        "--steps", type=int, default=100, choices=range(10, 1001, 10), metavar="TENS"
    )
    args = parser.parse_args(argv)
    if args.implementation is None and not voltur.available():
        parser.error("there are no kernels for this machine; run `voltur doctor`")
    ours, xla = (
        train(name, args.dtype, args.steps).reshape(-1, 10).mean(1)
        for name in (args.implementation, "xla")
    )
    print("steps  voltur     XLA")
    for index, pair in enumerate(zip(ours, xla, strict=True)):
        print(f"{10 * index + 10:5}  {pair[0]:6.3f}  {pair[1]:6.3f}")
    same = np.abs(ours - xla).max() <= TOLERANCE
    print(f"The curves {'agree' if same else 'DO NOT agree'} within {TOLERANCE}.")
    return int(not same)


if __name__ == "__main__":
    raise SystemExit(main())

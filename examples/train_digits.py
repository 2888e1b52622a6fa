"""Trains morpho attention in hyper-connections on scikit-learn's digits, on the kernels and on XLA.

The digits are those of E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
Each of an image's eight rows is a token. With no GPU, try `--implementation sm75-host --steps 60`
after `make build`.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import voltur
from flax import nnx
from sklearn.datasets import load_digits
from voltur import mhc
from voltur.nnx import HyperConnection, MorphoAttention

WIDTH, STREAMS, BATCH, TEST_IMAGES = 32, 4, 32, 360
TOLERANCE = 0.03  # on the accuracy


class Classifier(nnx.Module):
    def __init__(self, implementation: str | None) -> None:
        rngs, self.implementation = nnx.Rngs(0), implementation
        shared: Any = {"rngs": rngs, "implementation": implementation}
        self.embed = nnx.Linear(8, WIDTH, rngs=rngs)
        self.positions = nnx.Param(jax.random.normal(rngs.params(), (8, WIDTH)))
        attention = MorphoAttention(WIDTH, 2, 16, dtype=jnp.bfloat16, **shared)
        self.attention = HyperConnection(attention, WIDTH, STREAMS, **shared)
        up, down = nnx.Linear(WIDTH, 128, rngs=rngs), nnx.Linear(128, WIDTH, rngs=rngs)
        self.dense = HyperConnection(nnx.Sequential(up, nnx.gelu, down), WIDTH, STREAMS, **shared)
        self.head = nnx.Param(jnp.zeros((STREAMS, STREAMS * WIDTH)))
        self.classes = nnx.Linear(8 * WIDTH, 10, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = (self.embed(images) + self.positions[...]).astype(jnp.bfloat16)
        streams = self.dense(
            self.attention(mhc.expand(x, STREAMS, implementation=self.implementation))
        )
        x = mhc.head(
            streams, self.head[...], 1.0, jnp.zeros(STREAMS), implementation=self.implementation
        )
        return self.classes(
            voltur.rms_norm(x, implementation=self.implementation).reshape(len(x), -1)
        )


def accuracy_after_training(implementation: str | None, steps: int) -> float:
    digits, rng = load_digits(), np.random.default_rng(0)
    images, labels = (digits.images / 4 - 1).astype("float32"), digits.target
    test, train = np.split(rng.permutation(len(labels)), [TEST_IMAGES])
    graph, parameters = nnx.split(Classifier(implementation))
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def loss(parameters: Any, images: Any, labels: Any) -> jax.Array:
        logits = nnx.merge(graph, parameters)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(parameters: Any, state: Any, *batch: Any) -> tuple[Any, Any]:
        updates, state = optimiser.update(jax.grad(loss)(parameters, *batch), state)
        return optax.apply_updates(parameters, updates), state

    state = optimiser.init(parameters)
    for batch in rng.choice(train, (steps, BATCH)):
        parameters, state = step(parameters, state, images[batch], labels[batch])
    logits = jax.jit(lambda parameters: nnx.merge(graph, parameters)(images[test]))(parameters)
    return float(np.mean(logits.argmax(-1) == labels[test]))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", help="by default, the GPU's own library")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args(argv)
    if args.implementation is None and not voltur.available():
        parser.error("there are no kernels for this machine; run `voltur doctor`")
    if args.steps < 1:
        parser.error("--steps must be positive")
    ours, xla = (accuracy_after_training(name, args.steps) for name in (args.implementation, "xla"))
    print(f"Accuracy on {TEST_IMAGES} unseen digits: voltur {ours:.3f}, XLA {xla:.3f}")
    return int(ours < xla - TOLERANCE)


if __name__ == "__main__":
    raise SystemExit(main())

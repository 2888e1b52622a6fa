"""Random programs at and near the attention pattern, each against itself unrewritten.

`--stress N` runs N times as many.
"""

from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from voltur._testing import oracle


class Program:
    """Steps on scores [batch, heads, queries, keys], a softmax, and steps on the weights."""

    def __init__(self, seed):
        self.random, self.rng = Random(seed), np.random.default_rng(seed)
        choose = self.random.choice
        # Axes of one size are the easiest to confuse.
        self.shape = choose([(4, 4, 4, 4), (2, 4, 20, 20), (1, 2, 9, 37), (3, 4, 1, 24)])
        batch, heads, queries, keys = self.shape
        key_heads, dim = choose([heads, heads, 2, 1]), choose([4, 16, 20])
        shapes = [(batch, queries, heads, dim), *[(batch, keys, key_heads, dim)] * 2]
        self.args = [self.rng.standard_normal(shape, np.float32) for shape in shapes]
        self.args.append(self._some(lambda shape: self.rng.standard_normal(shape, np.float32)))
        self.order = "".join(self.random.sample("bhqk", 4)) if choose([0, 1]) else "bhqk"
        self.repeats, self.scale = choose([jnp.repeat, self._tile]), dim**-0.5
        on_scores = self._on_scores()
        self.before, self.after = self._steps(on_scores), self._steps(self._on_weights())
        additive, *by_where = (step in self.before for _, step in on_scores[7:10])
        self.hides_both_ways = additive and any(by_where)
        self.axis = self.order.index("k" if self.random.random() < 0.9 else choose("bhq"))
        self.softmax = choose([jax.nn.softmax] * 3 + [self._by_hand, self._by_logs])
        self.is_shared = self.random.random() < 0.1

    def _some(self, make):
        """An array that broadcasts along random axes."""
        return make([self.random.choice([1, size, size]) for size in self.shape])

    def _mask(self):
        return self._arranged(self._some(lambda shape: self.rng.random(shape) < 0.7))

    def _arranged(self, x):
        return x.transpose(list(map("bhqk".index, self.order)))

    def _steps(self, table):
        """Each step has its chance. They mostly keep the table's order."""
        steps = [step for chance, step in table if self.random.random() < chance]
        if self.random.random() < 0.3:
            self.random.shuffle(steps)
        return steps

    def _on_scores(self):
        choose, first, second, third = self.random.choice, self._mask(), self._mask(), self._mask()
        factor, cap = choose([0.5, 1.5, -1, 0]), choose([2, 30])
        fill, bound = choose([-1e30, -1e30, -1e9, np.finfo("float32").min, -3, 0]), choose([1e8, 2])
        return [
            (0.4, lambda s, bias: s * factor),
            (0.2, lambda s, bias: jnp.tanh(s / cap) * cap),
            (0.1, lambda s, bias: s / 1.25),
            (0.5, lambda s, bias: s + bias),
            (0.1, lambda s, bias: s - 2 * bias),
            (0.05, lambda s, bias: bias - s),
            (0.05, lambda s, bias: s * bias),
            (0.2, lambda s, bias: s + jnp.where(third, 0, -1e30)),
            (0.5, lambda s, bias: jnp.where(first, s, fill)),
            (0.2, lambda s, bias: jnp.where(~second, -1e30, s)),
            (0.1, lambda s, bias: jnp.clip(s, -bound, bound)),
            (0.05, lambda s, bias: jax.lax.stop_gradient(s)),
            (0.05, lambda s, bias: jnp.flip(s, -1)),
            (0.1, lambda s, bias: s.T.reshape(s.shape)),
        ]

    def _on_weights(self):
        first, second = self._mask(), self._mask()
        return [
            (0.2, lambda w, bias: jnp.where(first, w / 0.7, 0)),
            (0.2, lambda w, bias: w * second),
            (0.1, lambda w, bias: w * -2),
            (0.1, lambda w, bias: w * bias),
            (0.03, lambda w, bias: w + 0.1),
            (0.03, lambda w, bias: w * w),
        ]

    @staticmethod
    def _tile(x, times, axis):
        return jnp.concatenate([x] * times, axis)

    @staticmethod
    def _by_hand(s, axis):
        powers = jnp.exp(s - s.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    @staticmethod
    def _by_logs(s, axis):
        return jnp.exp(jax.nn.log_softmax(s, axis))

    def _for_each_head(self, x):
        return self.repeats(x, self.shape[1] // x.shape[2], 2)

    def _logits(self, q, k, bias):
        x = jnp.einsum(f"bqhd,bkhd->{self.order}", q * self.scale, self._for_each_head(k))
        for step in self.before:
            x = step(x, self._arranged(bias))
        return x

    def promised(self):
        """The queries that docs/programs.md covers: all but those that a bias and a `where` both
        leave with no key."""
        logits = self._logits(*self.args[:2], self.args[3])
        seen = jnp.einsum(f"{self.order}->bqh", 1.0 * (logits > -1e8)) > 0
        return (seen | (not self.hides_both_ways))[..., None]

    def __call__(self, q, k, v, bias):
        x = self.softmax(self._logits(q, k, bias), self.axis)
        for step in self.after:
            x = step(x, self._arranged(bias))
        y = jnp.einsum(f"{self.order},bkhd->bqhd", x, self._for_each_head(v))
        return y + x.max() if self.is_shared else y


def with_gradients(function, rows=True):
    def run(*args):
        y, pull_back = jax.vjp(lambda *args: jnp.where(rows, function(*args), 0), *args)
        return y, *pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

    return jax.jit(run)


@pytest.mark.seeded(60)
def test_a_rewritten_program_gives_its_own_results_and_gradients(sm75, seed):
    program = Program(seed)
    ours, rows = voltur.accelerate(program, implementation=sm75.name), program.promised()
    actual = with_gradients(ours, rows)(*program.args)
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(program, rows)(*program.args)
    if not all(np.isfinite(x).all() for x in expected):
        return  # the program itself overflows
    assert oracle.error(actual[0], oracle.wide(expected[0])) <= 2e-3
    # A gradient may cancel to nothing, as that of a bias which the keys share does.
    size = max(np.linalg.norm(x) for x in expected[1:])
    for got, want in zip(actual[1:], expected[1:], strict=True):
        assert np.linalg.norm(got - want) <= 3e-3 * max(np.linalg.norm(want), size / 4)


def test_the_programs_fall_on_both_sides_of_the_pattern(host):
    def is_rewritten(program):
        ours = voltur.accelerate(program, implementation=host.name)
        return "_attention_v" in jax.jit(ours).lower(*program.args).as_text()

    assert 8 <= sum(is_rewritten(Program(seed)) for seed in range(40)) <= 32

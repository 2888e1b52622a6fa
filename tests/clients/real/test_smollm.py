"""examples/generate.py on the real model, which it downloads."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from voltur._testing import oracle

QUESTIONS = ["What is the capital of France?", "Name a colour."]
STEPS = 7
EXAMPLE = runpy.run_path(Path(__file__).parents[3] / "examples/generate.py")
Decoder = EXAMPLE["Decoder"]


def plain_logits(decoder, tokens):
    """The same model in float32 on XLA, with no cache and nothing of voltur's."""
    weights = jax.tree.map(lambda w: w.astype("float32"), decoder.weights)
    rates = decoder.config["rope_theta"] ** -(np.arange(32) / 32)
    turns = np.exp(1j * np.outer(np.arange(len(tokens)), rates))[:, None]

    def norm(x, scale):
        return (
            x * scale / jnp.sqrt((x * x).mean(-1, keepdims=True) + decoder.config["rms_norm_eps"])
        )

    def rotate(x):
        turned = (x[..., :32] + 1j * x[..., 32:]) * turns
        return jnp.concatenate([turned.real, turned.imag], -1)

    def layer(x, w):
        q, k, v = jnp.split(
            (norm(x, w["attention_norm"]) @ w["qkv"]).reshape(len(x), -1, 64), [9, 12], 1
        )
        x += (
            jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape)
            @ w["output"]
        )
        y = norm(x, w["mlp_norm"])
        return x + (jax.nn.swish(y @ w["gate"]) * (y @ w["up"])) @ w["down"], None

    x = jax.lax.scan(layer, weights["embedding"][np.array(tokens)], weights["layers"])[0]
    return norm(x, weights["norm"]) @ weights["embedding"].T


@pytest.fixture
def handlers(monkeypatch):
    """Those that the test traces."""
    names, ffi_call = set(), jax.ffi.ffi_call

    def spy(target, *args, **options):
        names.add(target.removeprefix("voltur_sm75_host_").rpartition("_v")[0])
        return ffi_call(target, *args, **options)

    jax.clear_caches()
    monkeypatch.setattr(jax.ffi, "ffi_call", spy)
    return names


def test_speculating_gives_the_tokens_of_plain_decoding_in_fewer_steps(handlers):
    decoder, question = Decoder("int8", "fp8"), "Who is Sir Arthur Ignatius Conan Doyle?"
    plain = [int(x.argmax()) for x in decoder.logits([question], 12, "sm75-host")]
    steps = list(decoder.speculate(question, 12, "sm75-host"))
    assert handlers == {"norm", "quantized_matmul", "append_kv", "paged_attention"}
    assert np.concatenate(steps).tolist() == plain
    assert len(steps) < 10


def test_each_format_costs_little_perplexity(handlers):
    text = " ".join(EXAMPLE["topics"]["execmodel"].split())
    exact = Decoder().perplexity(text, 48, "xla")
    for formats, most in {("int8",): 1.05, ("int4",): 1.5, ("float16", "fp8"): 1.1}.items():
        assert exact / most < Decoder(*formats).perplexity(text, 48, "sm75-host") < exact * most
    assert {"quantized_matmul", "append_kv", "paged_attention"} < handlers


def test_greedy_tokens_match_plain_xla(handlers):
    decoder = Decoder()
    steps = list(decoder.logits(QUESTIONS, STEPS, "sm75-host"))
    assert handlers == {"norm", "gated_dual_proj", "append_kv", "paged_attention"}
    assert "Paris" in decoder.decode(np.stack(steps, 1)[0].argmax(-1))
    for question, ours in zip(QUESTIONS, np.stack(steps, 1), strict=True):
        tokens = decoder.encode(question) + list(ours.argmax(-1)[:-1])
        expected = plain_logits(decoder, tokens)[-STEPS:]
        print(f"Error against float32: {oracle.relative_error(ours, expected):.1e}")
        assert oracle.relative_error(ours, expected) <= 1e-2
        np.testing.assert_array_equal(ours.argmax(-1), expected.argmax(-1))

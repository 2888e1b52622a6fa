"""The trained ESM-2 with 8M parameters, which Transformers lacks for Flax, in plain JAX."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

NAME = "facebook/esm2_t6_8M_UR50D"
UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"
MASK = 32


def weights():
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    return {name: x for name, x in stored.items() if x.dtype == np.float32}


def encode(sequence):
    vocabulary = Path(hf_hub_download(NAME, "vocab.txt")).read_text().split()
    return np.array([vocabulary.index(token) for token in ("<cls>", *sequence, "<eos>")])


def logits(w, tokens):
    angles = np.tile(np.arange(len(tokens))[:, None, None] * 1e4 ** -(np.arange(8) / 8), 2)

    def dense(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        normal = jax.nn.standardize(x.astype("float32")).astype(x.dtype)
        return normal * w[f"{name}.weight"] + w[f"{name}.bias"]

    def rotated(x):
        turned = jnp.concatenate([-x[..., 8:], x[..., :8]], -1)
        return (x * np.cos(angles) + turned * np.sin(angles)).astype(x.dtype)

    embedding = w["esm.embeddings.word_embeddings.weight"]
    # A masked token is zeros, and the others are scaled as when 12% were masked.
    shown = (tokens != MASK)[:, None]
    x = embedding[tokens] * (0.88 * shown / shown.mean()).astype(embedding.dtype)
    for layer in (f"esm.encoder.layer.{i}" for i in range(6)):
        y = norm(f"{layer}.attention.LayerNorm", x)
        q, k, v = (
            dense(f"{layer}.attention.self.{n}", y).reshape(-1, 20, 16)
            for n in ("query", "key", "value")
        )
        p = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", rotated(q / 4), rotated(k)))
        x += dense(
            f"{layer}.attention.output.dense", jnp.einsum("hqk,khd->qhd", p, v).reshape(x.shape)
        )
        y = dense(f"{layer}.intermediate.dense", norm(f"{layer}.LayerNorm", x))
        x += dense(f"{layer}.output.dense", jax.nn.gelu(y, False))
    x = jax.nn.gelu(dense("lm_head.dense", norm("esm.encoder.emb_layer_norm_after", x)), False)
    return norm("lm_head.layer_norm", x) @ embedding.T + w["lm_head.bias"]

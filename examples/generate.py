"""Generates text with SmolLM2-135M-Instruct (Hugging Face, Apache 2.0) from a paged KV cache.

    pip install huggingface-hub safetensors "tokenizers>=1"
    python examples/generate.py "What is the capital of France?" "Name three colours."

With no GPU, try `--implementation sm75-host --tokens 8` after `make build`.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import voltur
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16


class Decoder:
    def __init__(self, dtype: str = "float16") -> None:
        self.config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
        stored = load_file(hf_hub_download(MODEL, "model.safetensors"))

        def layers(*names: str) -> jax.Array:
            """Each layer's matrices side by side, as [inputs, outputs]."""
            rows = (
                jnp.concatenate([stored[f"model.layers.{i}.{name}.weight"].T for name in names], -1)
                for i in range(self.config["num_hidden_layers"])
            )
            return jnp.stack(list(rows)).astype(dtype)

        self.weights = {
            "embedding": stored["model.embed_tokens.weight"].astype(dtype),
            "norm": stored["model.norm.weight"],
            "layers": {
                "attention_norm": layers("input_layernorm"),
                "qkv": layers("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                "output": layers("self_attn.o_proj"),
                "mlp_norm": layers("post_attention_layernorm"),
                **{name: layers(f"mlp.{name}_proj") for name in ("up", "gate", "down")},
            },
        }

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="pools")
    def _step(
        self,
        implementation: str | None,
        weights: Any,
        pools: Any,
        table: Any,
        tokens: Any,
        lengths: Any,
    ) -> tuple[jax.Array, Any]:
        """The next token's logits. Prompts are padded on the left, where positions are negative."""
        dim = pools[0].shape[-1]
        rates = self.config["rope_theta"] ** -(np.arange(0, dim, 2) / dim)
        angles = np.outer(np.arange(table.shape[-1] * PAGE_SIZE), rates)
        choice: Any = {"implementation": implementation}
        norm = functools.partial(voltur.rms_norm, eps=self.config["rms_norm_eps"], **choice)

        def layer(state: Any, own: Any) -> tuple[Any, None]:
            (x, *pools), (w, table) = state, own
            query, *pools = voltur.append_kv(
                *(norm(x, w["attention_norm"]) @ w["qkv"], *pools, table, lengths),
                cos=np.cos(angles),
                sin=np.sin(angles),
                **choice,
            )
            heads = voltur.paged_attention(query, *pools, table, lengths, **choice)
            x += heads.reshape(x.shape) @ w["output"]
            hidden = voltur.gated_dual_proj(
                norm(x, w["mlp_norm"]), w["up"], None, w["gate"], None, activation="swish", **choice
            )
            return (x + hidden @ w["down"], *pools), None

        start = (weights["embedding"][tokens], *pools)
        (x, *pools), _ = jax.lax.scan(layer, start, (weights["layers"], table))
        x = norm(x[:, -1], weights["norm"])
        return jnp.matmul(x, weights["embedding"].T, preferred_element_type="float32"), pools

    def encode(self, question: str) -> list[int]:
        return self.tokenizer.encode(
            f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        ).ids

    def logits(
        self, questions: list[str], count: int, implementation: str | None
    ) -> Iterator[np.ndarray]:
        """Of each greedy step, for all the questions together."""
        prompts = [self.encode(question) for question in questions]
        lengths = np.array([len(prompt) for prompt in prompts], "int32")
        tokens = np.array([[0] * (lengths.max() - len(prompt)) + prompt for prompt in prompts])
        # All the layers take their pages from one pool.
        shape = (
            self.config["num_hidden_layers"],
            len(prompts),
            -(-(lengths.max() + count) // PAGE_SIZE),
        )
        table = jnp.arange(np.prod(shape)).reshape(shape)
        dim = self.config["hidden_size"] // self.config["num_attention_heads"]
        pool = (table.size, PAGE_SIZE, self.config["num_key_value_heads"], dim)
        pools = [jnp.zeros(pool, self.weights["embedding"].dtype) for _ in range(2)]
        for step in range(count):
            logits, pools = self._step(
                implementation, self.weights, pools, table, tokens, lengths + step
            )
            yield np.asarray(logits)
            tokens = logits.argmax(-1)[:, None]

    def text(self, logits: list[np.ndarray]) -> list[str]:
        end = self.config["eos_token_id"]
        rows = [[*map(int, row), end] for row in np.stack(logits, 1).argmax(-1)]
        return [self.tokenizer.decode(row[: row.index(end)]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--implementation", help="by default, the GPU's own library")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be positive")
    decoder = Decoder()
    answers = decoder.text(list(decoder.logits(args.questions, args.tokens, args.implementation)))
    for question, answer in zip(args.questions, answers, strict=True):
        print(f"> {question}\n{answer}\n")


if __name__ == "__main__":
    main()

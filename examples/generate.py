"""Generates text with SmolLM2-135M-Instruct (Hugging Face, Apache 2.0) from a paged KV cache.

    pip install huggingface-hub safetensors "tokenizers>=1"
    python examples/generate.py "What is the capital of France?" "Name three colours."
    python examples/generate.py --weights int8 --pages fp8 --speculate "Count from 1 to 20."
    python examples/generate.py --perplexity --tokens 1024

With no GPU, try `--implementation sm75-host --tokens 8` after `make build`.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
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
WEIGHTS = {"float16": None, "int8": (8, None), "int4": (4, 32)}  # bits and group size
PAGES = {"float16": "float16", "fp8": "float8_e4m3fn"}
BRANCHES, DEPTH = 2, 3  # of a speculative tree
# Each branch is a chain below the root.
TREE = np.pad(np.kron(np.eye(BRANCHES), np.tri(DEPTH)) > 0, (1, 0))
TREE[:, 0] = True


class Decoder:
    def __init__(self, weights: str = "float16", pages: str = "float16") -> None:
        self.config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
        self.page_dtype = PAGES[pages]
        stored = load_file(hf_hub_download(MODEL, "model.safetensors"))

        def layers(*names: str) -> Any:
            """Each layer's matrices side by side, as [inputs, outputs]."""
            rows = (
                jnp.concatenate([stored[f"model.layers.{i}.{name}.weight"].T for name in names], -1)
                for i in range(self.config["num_hidden_layers"])
            )
            stack, form = jnp.stack(list(rows)).astype("float16"), WEIGHTS[weights]
            return voltur.quantize(stack, *form) if form and stack.ndim == 3 else stack

        self.weights = {
            "embedding": stored["model.embed_tokens.weight"].astype("float16"),
            "norm": stored["model.norm.weight"],
            "layers": {
                "attention_norm": layers("input_layernorm"),
                "qkv": layers("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                "output": layers("self_attn.o_proj"),
                "mlp_norm": layers("post_attention_layernorm"),
                **{name: layers(f"mlp.{name}_proj") for name in ("up", "gate", "down")},
            },
        }

    def _cache(self, batch: int, length: int) -> tuple[Any, jax.Array]:
        """Two pools, from which all the layers take their pages, and a table for each layer."""
        shape = self.config["num_hidden_layers"], batch, -(-length // PAGE_SIZE)
        table = jnp.arange(np.prod(shape)).reshape(shape)
        dim = self.config["hidden_size"] // self.config["num_attention_heads"]
        pool = (table.size, PAGE_SIZE, self.config["num_key_value_heads"], dim)
        return [jnp.zeros(pool, self.page_dtype) for _ in range(2)], table

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="pools")
    def _step(
        self,
        implementation: str | None,
        count: int,
        weights: Any,
        pools: Any,
        table: Any,
        tokens: Any,
        lengths: Any,
        tree: Any = None,
    ) -> tuple[jax.Array, Any]:
        """The logits after each of the last `count` tokens. Prompts are padded on the left."""
        cos, sin = voltur.rope_tables(
            table.shape[-1] * PAGE_SIZE, pools[0].shape[-1], self.config["rope_theta"]
        )
        positions = None if tree is None else lengths[:, None] - tree.shape[1] + tree.sum(2) - 1
        choice: Any = {"implementation": implementation}
        # FP8 reaches 448, which holds this model's keys and values as they are.
        cached = choice | ({} if self.page_dtype == "float16" else {"k_scale": 1, "v_scale": 1})
        norm = functools.partial(voltur.rms_norm, eps=self.config["rms_norm_eps"], **choice)
        is_quantised = isinstance(weights["layers"]["qkv"], voltur.QuantizedWeights)
        dot: Any = functools.partial(voltur.quantized_matmul, **choice) if is_quantised else jnp.dot

        def gated(x: jax.Array, up: Any, gate: Any) -> Any:
            if is_quantised:
                return dot(x, up) * jax.nn.swish(dot(x, gate))
            return voltur.gated_dual_proj(x, up, None, gate, None, activation="swish", **choice)

        def layer(state: Any, own: Any) -> tuple[Any, None]:
            (x, *pools), (w, table) = state, own
            qkv = dot(norm(x, w["attention_norm"]), w["qkv"])
            query, *pools = voltur.append_kv(
                qkv, *pools, table, lengths, cos=cos, sin=sin, positions=positions, **cached
            )
            heads = voltur.paged_attention(query, *pools, table, lengths, tree_mask=tree, **cached)
            x += dot(heads.reshape(x.shape), w["output"])
            x += dot(gated(norm(x, w["mlp_norm"]), w["up"], w["gate"]), w["down"])
            return (x, *pools), None

        start = (weights["embedding"][tokens], *pools)
        (x, *pools), _ = jax.lax.scan(layer, start, (weights["layers"], table))
        x = norm(x[:, -count:], weights["norm"])
        return jnp.matmul(x, weights["embedding"].T, preferred_element_type="float32"), pools

    def encode(self, question: str) -> list[int]:
        return self.tokenizer.encode(
            f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        ).ids

    def decode(self, tokens: Any) -> str:
        row = [*map(int, tokens), self.config["eos_token_id"]]
        return self.tokenizer.decode(row[: row.index(row[-1])])

    def logits(
        self, questions: list[str], count: int, implementation: str | None
    ) -> Iterator[np.ndarray]:
        """Of each greedy step, for all the questions together."""
        prompts = [self.encode(question) for question in questions]
        lengths = np.array([len(prompt) for prompt in prompts], "int32")
        tokens = np.array([[0] * (lengths.max() - len(prompt)) + prompt for prompt in prompts])
        pools, table = self._cache(len(prompts), lengths.max() + count)
        for step in range(count):
            logits, pools = self._step(
                implementation, 1, self.weights, pools, table, tokens, lengths + step
            )
            yield np.asarray(logits[:, 0])
            tokens = logits.argmax(-1)

    def speculate(
        self, question: str, count: int, implementation: str | None
    ) -> Iterator[list[int]]:
        """Greedy too, but each step checks a tree of guesses, and may give several tokens."""
        known = self.encode(question)
        pools, table = self._cache(1, len(known) + count + len(TREE))
        step = functools.partial(self._step, implementation)
        logits, pools = step(
            1, self.weights, pools, table, np.array([known]), np.array([len(known)])
        )
        new, end = [int(logits.argmax())], len(known) + count
        while True:
            yield new[: end - len(known)]
            known += new
            if len(known) >= end:
                return
            tokens, lengths = guesses(known), np.array([len(known) - 1 + len(TREE)])
            logits, pools = step(
                len(TREE), self.weights, pools, table, tokens[None], lengths, TREE[None]
            )
            chosen = np.asarray(logits[0].argmax(-1))
            paths = (np.flatnonzero(row) for row in TREE)
            path = max((p for p in paths if (tokens[p[1:]] == chosen[p[:-1]]).all()), key=len)
            pools, new = keep_path(pools, table, lengths, TREE[path[-1:]]), chosen[path].tolist()

    def perplexity(self, text: str, count: int, implementation: str | None) -> float:
        """Of the first `count` tokens, in chunks that read the earlier ones from the pages."""
        tokens = np.array(self.tokenizer.encode(text).ids[: count + 1])
        (pools, table), total = self._cache(1, len(tokens)), 0.0
        for first in range(0, len(tokens) - 1, 128):
            chunk = tokens[None, first : first + 129]
            size = chunk.shape[1] - 1
            logits, pools = self._step(
                implementation,
                size,
                self.weights,
                pools,
                table,
                chunk[:, :-1],
                np.array([first + size]),
            )
            total -= float(jax.nn.log_softmax(logits[0])[np.arange(size), chunk[0, 1:]].sum())
        return float(np.exp(total / (len(tokens) - 1)))


def guesses(known: list[int]) -> np.ndarray:
    """The tokens of TREE: the last one, and what followed it the last few times."""
    starts = [i + 1 for i, token in enumerate(known[:-1]) if token == known[-1]][::-1]
    padded = known + [0] * DEPTH
    branches = (padded[start : start + DEPTH] for start in (starts + [0] * BRANCHES)[:BRANCHES])
    return np.concatenate([known[-1:], *branches])


@functools.partial(jax.jit, donate_argnums=0)
def keep_path(pools: Any, table: jax.Array, lengths: jax.Array, accepted: jax.Array) -> Any:
    """The layers share the pools, so each counts as a sequence."""
    each = (x.repeat(len(table), 0) for x in (lengths, accepted))
    return voltur.keep_accepted(pools, table[:, 0], *each)[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate or to score")
    parser.add_argument("--weights", choices=WEIGHTS, default="float16")
    parser.add_argument("--pages", choices=PAGES, default="float16")
    parser.add_argument("--speculate", action="store_true", help="guess ahead from the text so far")
    parser.add_argument(
        "--perplexity",
        action="store_true",
        help="score each format on the Python manual's chapter on the execution model",
    )
    parser.add_argument("--implementation", help="by default, the GPU's own library")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be positive")
    if bool(args.questions) == args.perplexity:
        parser.error("give either questions or --perplexity")
    settings = args.tokens, args.implementation
    if args.perplexity:
        for weights, pages in [*((name, "float16") for name in WEIGHTS), ("float16", "fp8")]:
            score = Decoder(weights, pages).perplexity(
                " ".join(topics["execmodel"].split()), *settings
            )
            print(f"{weights} weights, {pages} pages: perplexity {score:.2f}")
        return
    decoder = Decoder(args.weights, args.pages)
    if args.speculate:
        rows = [np.concatenate([*decoder.speculate(x, *settings)]) for x in args.questions]
    else:
        rows = list(np.stack([*decoder.logits(args.questions, *settings)], 1).argmax(-1))
    for question, row in zip(args.questions, rows, strict=True):
        print(f"> {question}\n{decoder.decode(row)}\n")


if __name__ == "__main__":
    main()

"""Times AlphaFold3 with random parameters, and compares its results with float32.

usage: python -m tools.alphafold3 TOKENS LIBRARY... It needs a GPU, AlphaFold3 and Biotite.
"""

import contextlib
import functools
import importlib
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import voltur
from jax.interpreters import mlir
from voltur._bench import timing
from voltur._bench.problem import COMPILER_OPTIONS, LEGACY
from voltur._rewrite import installation, internals, matmuls
from voltur._runtime import terminal
from voltur._testing import oracle

STOCK, EXACT = "stock", "float32"
STEPS = 8  # that are timed together. The sampler shares the pairs' conditioning among four.
MSA_ROWS = 1024

af3, weights = (importlib.import_module(f"tests.clients.real.{x}") for x in ("af3", "weights"))
Workload = tuple[Callable[..., Any], tuple[Any, ...]]


def _af3(name: str) -> Any:
    return importlib.import_module(f"alphafold3.model.{name}")


@functools.cache
def features(tokens: int) -> Any:
    af3.write_dictionary()
    return af3.features(af3.query(tokens, MSA_ROWS), tokens)


def _normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _embeddings(tokens: int) -> dict[str, Any]:
    shapes = {"pair": (tokens, 128), "single": (384,), "target_feat": (447,)}
    return {name: _normal(tokens, *shape) for name, shape in shapes.items()}


def pairformer_block(config: Any, tokens: int) -> Workload:
    dtype = "bfloat16" if config.global_config.bfloat16 == "all" else "float32"

    def block(pair: Any, single: Any, mask: Any) -> Any:
        with _af3("components.utils").bfloat16_context():
            module = _af3("network.modules").PairFormerIteration(
                config.evoformer.pairformer, config.global_config, with_single=True, name="block"
            )
            return module(pair, jnp.outer(mask, mask), single, mask)

    arrays = _normal(tokens, tokens, 128), _normal(tokens, 384), np.ones(tokens)
    return block, tuple(x.astype("bfloat16").astype(dtype) for x in arrays)


def network(config: Any, tokens: int) -> Workload:
    return lambda batch: _af3("model").Model(config)(batch), (features(tokens),)


def trunk(config: Any, tokens: int) -> Workload:
    config.num_recycles, config.return_embeddings = 0, True
    whole, args = network(config, tokens)
    return lambda x: [y for name, y in whole(x).items() if name.endswith("_embeddings")], args


def diffusion(config: Any, tokens: int, is_sampler: bool = True) -> Workload:
    """STEPS steps of five samples, or else one call of the denoiser."""
    config.heads.diffusion.eval.steps = STEPS

    def run(arrays: Any, embeddings: Any, noisy: Any) -> Any:
        model, batch = _af3("model").Model(config), _af3("feat_batch").Batch.from_data_dict(arrays)
        if is_sampler:
            settings = config.heads.diffusion.eval
            return model._sample_diffusion(batch, embeddings, sample_config=settings)
        return model.diffusion_module(noisy, jnp.float32(16), batch, embeddings, True)

    return run, (features(tokens), _embeddings(tokens), 20 * _normal(tokens, 24, 3))


TIMED = {"Pairformer block": pairformer_block, "diffusion step": diffusion, "network": network}
COMPARED = {"trunk": trunk, "denoising step": functools.partial(diffusion, is_sampler=False)}


def as_on_old_cards() -> contextlib.ExitStack:
    """Every matmul in float32, off the tensor cores, and none of tokamax's kernels."""
    stock = internals.rule_of(internals.lowering(matmuls.DOT, "cuda").value, matmuls.DOT)

    def rule(context: Any, *args: Any, **params: Any) -> Any:
        exact = {"precision": (jax.lax.Precision.HIGHEST,) * 2, "preferred_element_type": None}
        if all(params[name] == exact[name] for name in exact):
            return stock(context, *args, **params)

        def wide(*operands: jax.Array) -> Any:
            y = matmuls.DOT.bind(*(x.astype("float32") for x in operands), **params | exact)
            return y.astype(context.avals_out[0].dtype)

        return mlir.lower_fun(wide, multiple_results=False)(context, *args)

    stack, tokamax = contextlib.ExitStack(), importlib.import_module("tokamax")
    gate = functools.partial(tokamax.gated_linear_unit, implementation="xla")
    stack.enter_context(mock.patch.object(tokamax, "gated_linear_unit", gate))
    stack.enter_context(
        installation.replace(internals.with_lowering(matmuls.DOT, "cuda", rule, cacheable=True))
    )
    return stack


def as_it_comes() -> Any:
    """But for tokamax's float32 gated kernel, which needs more shared memory than an H100 has."""
    tokamax = importlib.import_module("tokamax")
    theirs = tokamax.gated_linear_unit

    def gate(x: Any, *args: Any, **options: Any) -> Any:
        chosen = {"implementation": "xla"} if x.dtype == jnp.float32 else {}
        return theirs(x, *args, **options | chosen)

    return mock.patch.object(tokamax, "gated_linear_unit", gate)


def prepared(workload: Any, tokens: int, way: str) -> tuple[Any, tuple[Any, ...]]:
    """A function, and its arguments but for the parameters, of which it gives the shapes."""
    haiku = importlib.import_module("haiku")

    def transformed(way: str) -> tuple[Any, tuple[Any, ...]]:
        config = _af3("model").Model.Config()
        config.global_config.flash_attention_implementation = "triton" if way == STOCK else "xla"
        config.global_config.bfloat16 = "none" if way == EXACT else "all"
        function, args = workload(config, tokens)
        return haiku.transform(function), (jax.random.key(0), *args)

    (usual, usual_args), (own, args) = transformed(LEGACY), transformed(way)
    return own.apply, (jax.eval_shape(usual.init, *usual_args), *args)


def compiled(workload: Any, tokens: int, way: str) -> tuple[Any, tuple[Any, ...]]:
    """`way` is a library, or one of the three constants."""
    function, (shapes, *rest) = prepared(workload, tokens, way)
    parameters = jax.tree.map(
        lambda x, like: x.astype(like.dtype).astype("float32" if way == EXACT else like.dtype),
        *(weights.random_parameters(shapes), shapes),
    )
    args = jax.device_put((parameters, *rest))
    jax.clear_caches()
    peers = {STOCK: as_it_comes, LEGACY: as_on_old_cards, EXACT: as_on_old_cards}
    with peers[way]() if way in peers else voltur.alphafold3.install(way):
        # AlphaFold3's own manual turns XLA's Triton matmuls off too.
        jitted = jax.jit(function, compiler_options=COMPILER_OPTIONS[LEGACY])
        return jitted.lower(*args).compile(), args


def cost(name: str, program: Any, args: tuple[Any, ...]) -> str:
    if name == "network":  # which takes seconds
        jax.block_until_ready(program(*args))  # loads the kernels
        start = time.perf_counter()
        jax.block_until_ready(program(*args))
        seconds = time.perf_counter() - start
    else:
        seconds = timing.seconds_per_call(program, *args) / (STEPS if "step" in name else 1)
    megabytes = program.memory_analysis().temp_size_in_bytes / 1e6
    return f"{1e3 * seconds:,.2f} ms, {megabytes:,.0f} MB"


def errors(actual: Any, expected: Any) -> str:
    found = jax.tree.leaves(jax.tree.map(oracle.relative_error, actual, expected))
    return ", ".join(f"{x:.1e}" for x in found)


def main(tokens: int, libraries: list[str]) -> None:
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()  # or tokamax reads ours
    ways = [*libraries, LEGACY, STOCK]
    rows = [[x, *(cost(x, *compiled(f, tokens, way)) for way in ways)] for x, f in TIMED.items()]

    def result(workload: Any, way: str) -> Any:
        program, args = compiled(workload, tokens, way)
        return jax.device_get(program(*args))

    for name, workload in COMPARED.items():
        expected = result(workload, EXACT)
        rows.append([f"{name}'s error", *(errors(result(workload, x), expected) for x in ways)])
    print(terminal.table([f"{tokens} tokens, {jax.devices()[0].device_kind}", *ways], rows))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

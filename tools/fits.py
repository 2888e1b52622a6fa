"""Prints the longest input that fits in 16 GB, from each client's model compiled for a card.

usage: python -m tools.card_compile -m tools.fits CARD CLIENT..., with those clients installed.
"""

import contextlib
import importlib
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import voltur
from voltur._runtime import terminal

from tools.card_compile import compile_for, pretending
from tools.cards import CARDS, Card

LIMIT, STEP = 16e9, 50
Program = tuple[Callable[..., Any], tuple[Any, ...]]


def needed_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return int(arrays - memory.alias_size_in_bytes + memory.temp_size_in_bytes)


def longest(size_at: Callable[[int], int], guess: int) -> int:
    """A multiple of STEP that fits, where the line through the last two sizes says that the next
    does not. Most memory grows with the square of the length."""
    sizes, length = {0: 0}, guess
    while length not in sizes:
        sizes[length] = size_at(length)
        (before, smaller), (_, size) = list(sizes.items())[-2:]
        slope = (size - smaller) / (length**2 - before**2)
        wanted = math.sqrt(max(length**2 + (LIMIT - size) / slope, 0)) if slope > 0 else 2 * length
        too_long = [n - STEP for n, own in sizes.items() if own > LIMIT]
        fitting = max(n for n, own in sizes.items() if own <= LIMIT)
        length = max(min([int(wanted) // STEP * STEP, *too_long]), fitting)
    return length


def alphafold2(kind: str, length: int, is_ours: bool) -> Program:
    network = importlib.import_module("tests.clients.network")
    rows, extra, templates = network.DEPTHS[kind]
    key, small = jax.random.PRNGKey(0), network.features(kind, 8, 0, rows, extra, templates)
    parameters = jax.eval_shape(network.network(kind, rows, extra, False, False).init, key, small)
    model = network.network(kind, rows, extra, True, is_ours, "float16" if is_ours else "bfloat16")
    return model.apply, (parameters, key, network.features(kind, length, 0, rows, extra, templates))


def alphafold3(length: int, is_ours: bool) -> Program:
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()  # or tokamax reads ours
    tool = importlib.import_module("tools.alphafold3")
    program: Program = tool.prepared(tool.network, length, "xla")
    return program


def design(length: int, is_ours: bool) -> Program:
    """The gradient of a design step of the multimer model, with templates."""
    designer = importlib.import_module("tests.clients.real.designer")
    # In this order, because ColabDesign's multimer models share one config, and the last one wins.
    parameters = designer.parameter_shapes(True, is_short=False)
    model, inputs = designer.designer(True, True, length, is_short=False)
    key = np.zeros(2, "uint32")
    return model._model["grad_fn"], (model._params, parameters, inputs, key)


# Each with its entry, and guesses at the lengths with and without us.
CLIENTS: dict[str, tuple[Callable[[int, bool], Program], Any, tuple[int, int]]] = {
    "monomer": (partial(alphafold2, "monomer"), voltur.colabfold, (2150, 1900)),
    "multimer": (partial(alphafold2, "multimer"), voltur.colabfold, (2450, 1950)),
    "alphafold3": (alphafold3, voltur.alphafold3, (1800, 1450)),
    "design": (design, voltur.colabdesign, (750, 450)),
}


def stock(client: str) -> contextlib.AbstractContextManager[object]:
    """tokamax asks the GPU at hand for its precision, and on these cards gets float32."""
    if client != "alphafold3":
        return contextlib.nullcontext()
    stack: contextlib.ExitStack = importlib.import_module("tools.alphafold3").as_on_old_cards()
    return stack


def size_at(card: Card, client: str, is_ours: bool, length: int) -> int:
    program, entry, _ = CLIENTS[client]
    with pretending(card), entry.install() if is_ours else stock(client):
        function, args = program(length, is_ours)
        compiled = compile_for(card, function, *args)
    if is_ours and "_transition_v" not in (compiled.as_text() or ""):
        raise RuntimeError(f"{client} did not take our fused modules")
    size = needed_bytes(compiled)
    print(f"{client} at {length}, ours: {is_ours}: {size / 1e9:.1f} GB", file=sys.stderr)
    return size


if __name__ == "__main__":
    (chosen,) = (card for card in CARDS if card.name == sys.argv[1])
    rows = [
        [
            client,
            *(
                f"{longest(partial(size_at, chosen, client, is_ours), guess):,}"
                for is_ours, guess in zip((True, False), CLIENTS[client][2], strict=True)
            ),
        ]
        for client in sys.argv[2:]
    ]
    print(terminal.table([chosen.name, "With voltur", "Without"], rows))

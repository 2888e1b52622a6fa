"""Rewrites "What fits in 16 GB" in docs/clients.md, from AlphaFold2 compiled for each card.

usage: python -m tools.card_compile -m tools.fits
"""

import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import voltur
from voltur._runtime import terminal

from tools.card_compile import ROOT, compile_for
from tools.cards import CARDS, Card

PAGE = ROOT / "docs/clients.md"
LENGTHS = (1000, 2000, 2500)
LIMIT = 16e9


def needed_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return int(arrays - memory.alias_size_in_bytes + memory.temp_size_in_bytes)


def longest(lengths: Sequence[int], sizes: Sequence[int]) -> int:
    """The length that takes LIMIT, rounded down to 50. Most memory grows with its square."""
    if not sizes[0] <= LIMIT <= sizes[-1] or list(sizes) != sorted(sizes):
        raise ValueError(f"cannot interpolate to {LIMIT:.0f} bytes: {lengths} take {sizes}")
    return int(np.sqrt(np.interp(LIMIT, sizes, np.square(lengths)))) // 50 * 50


def compiled_networks(card: Card, lengths: Sequence[int]) -> Iterator[jax.stages.Compiled]:
    network, kind = importlib.import_module("tests.clients.network"), "monomer"
    rows, extra, templates = network.DEPTHS[kind]
    key, small = jax.random.PRNGKey(0), network.features(kind, 8, 0, rows, extra, templates)
    parameters = jax.eval_shape(network.network(kind, rows, extra, False, False).init, key, small)

    def apply(*args: Any) -> Any:
        with voltur.colabfold.install():  # in here, where voltur sees the card
            return network.network(kind, rows, extra, True, True).apply(*args)

    for length in lengths:
        print(f"Compiling {length} residues for a {card.name}", file=sys.stderr)
        batch = network.features(kind, length, 0, rows, extra, templates)
        yield compile_for(card, apply, parameters, key, batch)


def row(card: Card) -> list[str]:
    sizes = [needed_bytes(compiled) for compiled in compiled_networks(card, LENGTHS)]
    return [card.name, *(f"{size / 1e9:.1f} GB" for size in sizes), f"{longest(LENGTHS, sizes):,}"]


if __name__ == "__main__":
    header = ["Card", *(f"{length:,} residues" for length in LENGTHS), "Residues in 16 GB"]
    table = terminal.table(header, [row(card) for card in CARDS])
    print(table)
    PAGE.write_text(re.sub(r"(<!-- fits -->\n)(\|.*\n)*", rf"\g<1>{table}\n", PAGE.read_text()))

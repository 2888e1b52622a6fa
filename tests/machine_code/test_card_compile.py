"""Has XLA compile the ops for a V100 and a T4. Needs JAX's CUDA plugin and no GPU."""

import jax
import pytest
from apart import run_apart

from tools import card_compile, fits
from tools.cards import CARDS


@pytest.mark.parametrize("name", [card.name for card in CARDS])
def test_on_the_card(name):
    """Other tests must not see the plugin, so these take a process of their own."""
    if not card_compile.is_installed():
        pytest.skip(f"needs the CUDA plugin for jax {jax.__version__}, which `make build` installs")
    run_apart("machine_code/on_cards.py", "-k", name, **card_compile.environment())


@pytest.mark.parametrize("guess", [300, 2150, 5000])
def test_the_longest_protein_is_found_from_any_guess(guess):
    assert fits.longest(lambda n: int(2e9 + 3000 * n**2), guess) == 2150  # of 2,160

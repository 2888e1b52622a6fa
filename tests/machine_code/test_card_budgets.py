"""What the hot kernels may ask of a V100 and a T4; see docs/cards.md."""

import pytest
from test_machine_code import library

from tools import cards

T4, V100 = cards.CARDS
# These wait for DRAM, and each warp keeps a whole step's reads in flight.
FEW_WARPS = {
    ("T4", "paged decoding"): 5,
    ("V100", "paged decoding"): 5,
    ("V100", "latent decoding"): 4,
}


def launches(card, *args, **options):
    library(card.sm)
    return cards.launches(card, *args, **options)


@pytest.mark.parametrize(("card", "conflicts"), [(T4, 0.03), (V100, 0.1)], ids=["T4", "V100"])
def test_resident_warps_and_bank_conflicts(card, conflicts):
    found = launches(card, dram=False)
    assert len(found) > 35
    for launch in found:
        where = launch.call, launch.kernel.name
        assert launch.resident_warps >= FEW_WARPS.get((card.name, launch.call), 8), where
        # The others hardly use shared memory.
        assert launch.conflict_share <= conflicts or not launch.loop, where


def test_a_t4_keeps_the_pair_bias_in_l2():
    (launch,) = launches(T4, ["768 residues"])
    arrays = 768**2 * (5 * 128 + 4) * 2
    assert 0.9 * arrays < launch.dram_bytes < 1.5 * arrays
    # Every pair of scores takes a product with a key, and one with a value.
    assert launch.operations == pytest.approx(4 * 768**3 * 128, rel=0.01)

import json
from pathlib import Path

import numpy as np
import pytest
import voltur

GOLDEN = json.loads((Path(__file__).parent / "golden/rope.json").read_text())


@pytest.mark.parametrize("name", GOLDEN)
def test_the_tables_are_those_of_transformers(name):
    case = GOLDEN[name]
    tables = voltur.rope_tables(301, 32, scaling=case["scaling"])
    for table, expected in zip(tables, (case["cos"], case["sin"]), strict=True):
        assert (table.shape, table.dtype) == ((301, 16), np.float32)
        # Transformers rounds its angles to float32, so its error grows with the position.
        np.testing.assert_allclose(table[1], expected[0], rtol=1e-6, atol=2e-7)
        np.testing.assert_allclose(table[300], expected[1], rtol=0, atol=300 * 2e-7)


def test_an_older_config_names_its_type_and_its_base_apart():
    older = voltur.rope_tables(9, 32, 10000.0, {"type": "linear", "factor": 4})
    np.testing.assert_array_equal(
        older, voltur.rope_tables(9, 32, 1.0, GOLDEN["linear"]["scaling"])
    )


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((8, 7), ValueError, "dim is 7"),
        ((0, 8), ValueError, "length is 0"),
        ((8, 8, -1.0), ValueError, "expected a positive number"),
        ((8, 8, 1e4, "yarn"), TypeError, "expected a dict"),
        ((8, 8, 1e4, {"rope_type": "dynamic", "factor": 2}), ValueError, "rope_type is 'dynamic'"),
        ((8, 8, 1e4, {"rope_type": "linear"}), ValueError, "no 'factor'"),
        ((8, 8, 1e4, {"rope_type": "yarn", "factor": 2}), ValueError, "no 'original_max_position"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        voltur.rope_tables(*arguments)

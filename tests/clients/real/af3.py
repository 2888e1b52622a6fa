"""What AlphaFold3 needs to run with no download: a small chemical dictionary, and an input."""

import importlib.resources
import json
import pickle

import jax
import numpy as np

RESIDUES = "ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL UNK"


def write_dictionary():
    """Biotite's wheel holds the wwPDB's Chemical Component Dictionary."""
    folder = importlib.resources.files("alphafold3") / "constants/converters"
    if (folder / "ccd.pickle").exists():
        return
    from biotite.structure import info

    def entry(code):
        return {
            f"_{category}.{name}": column.as_array(str).tolist()
            for category in ("chem_comp", "chem_comp_atom", "chem_comp_bond")
            for name, column in info.get_from_ccd(category, code).items()
        }

    sets = dict.fromkeys(("glycans_linking", "glycans_other", "ions"), frozenset())
    (folder / "chemical_component_sets.pickle").write_bytes(pickle.dumps(sets))
    (folder / "ccd.pickle").write_bytes(pickle.dumps({x: entry(x) for x in RESIDUES.split()}))


def query(length, rows):
    """The JSON of a random protein, with an MSA of its mutants."""
    rng = np.random.default_rng(0)
    letters = rng.choice(list("ACDEFGHIKLMNPQRSTVWY"), (rows, length))
    msa = ["".join(x) for x in np.where(rng.random(letters.shape) < 0.3, letters, letters[0])]
    a3m = "".join(f">{i}\n{row}\n" for i, row in enumerate(msa))
    protein = {"id": "A", "sequence": msa[0], "unpairedMsa": a3m, "pairedMsa": "", "templates": []}
    header = {"name": "query", "dialect": "alphafold3", "version": 1, "modelSeeds": [1]}
    return json.dumps(header | {"sequences": [{"protein": protein}]})


def features(text, tokens):
    from alphafold3.common import folding_input
    from alphafold3.constants import chemical_components
    from alphafold3.data import featurisation
    from alphafold3.model.components import utils

    (batch,) = featurisation.featurise_input(
        folding_input.Input.from_json(text), chemical_components.Ccd(), buckets=[tokens]
    )
    return jax.tree.map(np.asarray, utils.remove_invalidly_typed_feats(batch))


def shorten(config):
    """To stacks of one block and two steps of diffusion, which the host builds can afford."""
    trunk, heads = config.evoformer, config.heads
    for stack in (trunk.pairformer, trunk.msa_stack, heads.confidence.pairformer):
        stack.num_layer = 1
    trunk.template.template_stack.num_layer, trunk.num_msa = 1, 40
    heads.diffusion.transformer.num_blocks = heads.diffusion.transformer.super_block_size = 1
    heads.diffusion.eval.steps = 2
    return config

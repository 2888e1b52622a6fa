"""One recycle of AlphaFold2's whole networks, with random weights and made-up features."""

import haiku as hk
import jax
import numpy as np
import voltur
from alphafold.common import residue_constants
from alphafold.model import config, modules, modules_multimer
from voltur._testing.evoformer import random_parameter

# Clustered rows, extra rows and templates, as ColabFold sets them.
DEPTHS = {"monomer": (512, 5120, 4), "multimer": (508, 2048, 4)}


def features(kind, length, padding, rows, extra, templates):
    """The last `padding` residues and rows are padding."""
    rng = np.random.default_rng(0)
    live = (np.arange(length) < length - padding).astype("float32")

    def residues(*shape):
        return rng.integers(0, 20, (*shape, length), dtype="int32")

    def mask(count):
        return np.outer(np.arange(count) < count - padding, live)

    def zeros(*shape):
        return np.zeros(shape, "float32")

    sequence = residues()
    backbone = rng.normal(0, 2, (templates, length, 1, 3)).cumsum(1)
    positions = (backbone + rng.normal(size=(templates, length, 37, 3))).astype("float32")
    atoms = zeros(templates, length, 37) + live[:, None]
    batch = {
        "aatype": sequence,
        "residue_index": np.arange(length, dtype="int32"),
        "seq_mask": live,
        "template_aatype": residues(templates),
        "template_all_atom_positions": positions,
        "prev": {
            "prev_msa_first_row": zeros(length, 256),
            "prev_pair": zeros(length, length, 128).astype("float16"),
            "prev_pos": zeros(length, 37, 3),
        },
    }
    if kind == "multimer":
        chain = (2 * np.arange(length) >= length).astype("int32")
        return batch | {
            "msa": residues(rows + extra),
            "msa_mask": mask(rows + extra),
            "deletion_matrix": zeros(rows + extra, length),
            "asym_id": chain,
            "entity_id": chain,
            "sym_id": np.zeros_like(chain),
            "template_all_atom_mask": atoms,
            "all_atom_positions": zeros(length, 37, 3),
        }
    slots = np.zeros((20, 37), "int32")
    for kind_index, letter in enumerate(residue_constants.restypes):
        names = residue_constants.restype_name_to_atom14_names[
            residue_constants.restype_1to3[letter]
        ]
        for slot, name in enumerate(filter(None, names)):
            slots[kind_index, residue_constants.atom_order[name]] = slot
    return batch | {
        "target_feat": np.eye(22, dtype="float32")[sequence + 1],
        "msa_feat": rng.random((rows, length, 49), "float32"),
        "msa_mask": mask(rows),
        "extra_msa": residues(extra),
        "extra_msa_mask": mask(extra),
        "extra_has_deletion": zeros(extra, length),
        "extra_deletion_value": zeros(extra, length),
        "template_all_atom_masks": atoms,
        "template_mask": np.ones(templates, "float32"),
        "template_pseudo_beta": positions[:, :, 3],
        "template_pseudo_beta_mask": atoms[:, :, 3],
        "atom14_atom_exists": residue_constants.restype_atom14_mask[sequence],
        "atom37_atom_exists": residue_constants.restype_atom37_mask[sequence],
        "residx_atom37_to_atom14": slots[sequence],
    }


def network(kind, rows, extra, half, kernels, dtype="float16"):
    model = config.model_config("model_1_ptm" if kind == "monomer" else "model_1_multimer_v3").model
    model.calc_extended_ptm = False  # which ColabFold adds
    model.global_config.update(voltur.colabfold.dispatch() | {"use_pallas": kernels})
    model.global_config.update({"bfloat16": half, "half_dtype": dtype})
    trunk = model.embeddings_and_evoformer
    for stack in (trunk.evoformer, trunk.template.template_pair_stack):
        stack.triangle_multiplication_incoming.fuse_projection_weights = True
        stack.triangle_multiplication_outgoing.fuse_projection_weights = True
    if kind == "multimer":
        trunk.num_msa, trunk.num_extra_msa = rows, extra
    module = modules.AlphaFold_noE if kind == "monomer" else modules_multimer.AlphaFold

    def forward(batch):
        with jax.default_matmul_precision(None if half else "highest"):
            return module(model)(jax.tree.map(lambda x: x, batch), is_training=False)

    return hk.transform(forward)


def arguments(kind, batch, rows, extra):
    key = jax.random.PRNGKey(0)
    shapes = jax.eval_shape(network(kind, rows, extra, False, False).init, key, batch)
    return jax.tree_util.tree_map_with_path(random_parameter, shapes), key, batch

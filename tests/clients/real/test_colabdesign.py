import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from designer import designer, parameter_shapes, shorten
from support import normal
from voltur._testing import oracle
from weights import random_parameters

# isort: split
import colabdesign
import haiku as hk
from colabdesign.af.alphafold.model import config, modules, utils

KEY = jax.random.PRNGKey(0)
RESIDUES = 19
LIVE = np.arange(RESIDUES) < RESIDUES - 2
MASKS = {"msa": np.outer([True, True, False], LIVE), "pair": np.outer(LIVE, LIVE)}
IS_GAMMA = "use_dgram_pred" in config.CONFIG.model.global_config
# The gamma branch may also mask pairs whose values the rest of the model reads.
HIDDEN = IS_GAMMA & (np.random.default_rng(0).random((RESIDUES, RESIDUES)) < 0.2)


def errors(actual, expected):
    return np.array(jax.tree.leaves(jax.tree.map(oracle.relative_error, actual, expected)))


def block(fused, extra, dtype):
    model = config.model_config("model_1_ptm").model
    settings, evoformer = model.global_config, model.embeddings_and_evoformer.evoformer
    evoformer.triangle_multiplication_incoming.fuse_projection_weights = fused
    evoformer.triangle_multiplication_outgoing.fuse_projection_weights = fused

    def forward(activations):
        masks = MASKS | {"pair": MASKS["pair"] & ~HIDDEN}
        inputs = jax.tree.map(lambda x: x.astype(dtype), (activations, masks))
        with utils.bfloat16_context():
            module = modules.EvoformerIteration(evoformer, settings, extra, name="block")
            results = hk.remat(lambda *inputs: module(*inputs, use_dropout=False))(*inputs)
        return {t: jnp.where(MASKS[t][..., None], y, 0).astype(float) for t, y in results.items()}

    return hk.transform(forward)


@pytest.fixture(
    scope="module", params=[(True, False), (False, True)], ids=["fused", "unfused-extra"]
)
def block_case(request):
    """A program, its arguments, its results in float32, and the errors of its own bfloat16."""
    fused, extra = request.param
    rng, widths = np.random.default_rng(0), {"msa": 64 if extra else 256, "pair": 128}
    inputs, cotangents = (
        {
            track: normal(rng, *mask.shape, widths[track], dtype="bfloat16").astype("float32")
            for track, mask in MASKS.items()
        }
        for _ in range(2)
    )
    shapes = jax.eval_shape(block(fused, extra, "float32").init, KEY, inputs)
    args = random_parameters(shapes), inputs

    def program(dtype):
        def run(parameters, inputs):
            apply = block(fused, extra, dtype).apply
            results, pull_back = jax.vjp(lambda x: apply(parameters, KEY, x), inputs)
            # Unscaled float16 would lose cotangents this small.
            return results, pull_back(jax.tree.map(lambda y: 1e-7 * y, cotangents))

        return run

    expected = jax.jit(program("float32"))(*args)
    return program, args, expected, errors(jax.jit(program("bfloat16"))(*args), expected)


def test_a_block_and_its_gradient(kernels, block_case):
    program, args, expected, theirs = block_case
    with voltur.colabdesign.install(kernels.name):
        ours = errors(kernels.jit(program("bfloat16"), *args), expected)
    print(f"msa, pair and their gradients: {ours} on the kernels, {theirs} without")
    assert (ours <= 1.1 * theirs).all()


def module_call(name, dtype):
    """One module alone, so that the kernels in its program can only be its own."""
    model = config.model_config("model_1_ptm").model
    settings, c = model.global_config, model.embeddings_and_evoformer.evoformer

    def forward(x):
        x, mask = x.astype(dtype), jnp.ones(x.shape[:2], dtype)
        calls = {
            "LayerNorm": lambda: modules.common_modules.LayerNorm([-1], True, True)(x),
            "Transition": lambda: modules.Transition(c.pair_transition, settings)(x, mask),
            "TriangleMultiplication": lambda: modules.TriangleMultiplication(
                c.triangle_multiplication_incoming, settings
            )(x, mask),
            "TriangleAttention": lambda: modules.TriangleAttention(
                c.triangle_attention_ending_node, settings
            )(x, mask),
            "MSARowAttentionWithPairBias": lambda: modules.MSARowAttentionWithPairBias(
                c.msa_row_attention_with_pair_bias, settings
            )(x, mask, pair_act=x, **{"pair_mask": mask} if IS_GAMMA else {}),
            "MSAColumnAttention": lambda: modules.MSAColumnAttention(
                c.msa_column_attention, settings
            )(x, mask),
            "OuterProductMean": lambda: modules.OuterProductMean(
                c.outer_product_mean, settings, 128
            )(x, mask),
        }
        with utils.bfloat16_context():
            return calls[name]()

    return hk.transform(forward)


@pytest.mark.parametrize(
    "name",
    [
        *("LayerNorm", "Transition", "TriangleMultiplication", "TriangleAttention"),
        *("MSARowAttentionWithPairBias", "MSAColumnAttention", "OuterProductMean"),
    ],
)
def test_each_module_is_ours_in_bfloat16_and_its_own_in_float32(host, rng, name):
    x = normal(rng, 9, 9, 128, dtype="bfloat16")
    initial = module_call(name, "bfloat16").init(KEY, x)
    args = random_parameters(initial), KEY, x

    def lowered(dtype):
        return jax.jit(module_call(name, dtype).apply).lower(*args)

    own = lowered("float32")
    with voltur.colabdesign.install(host.name):
        assert not errors(module_call(name, "bfloat16").init(KEY, x), initial).any()
        assert lowered("float32").as_text() == own.as_text()
        text = lowered("bfloat16").as_text()
        actual = host.jit(module_call(name, "bfloat16").apply, *args)
    # Its own code would reach our LayerNorm, and no other kernel.
    assert text.count("@voltur_") > text.count("_host_norm_") or name == "LayerNorm"
    assert oracle.relative_error(actual, own.compile()(*args)) < 1e-2


def design_parameters(multimer):
    parameters = random_parameters(parameter_shapes(multimer))
    for module, arrays in parameters.items():
        # Design masks the whole extra MSA, so this bias, over 1e-3, would drown the rest.
        if module.endswith("extra_msa_stack/outer_product_mean"):
            arrays["output_b"] *= 0.01
    return parameters


@pytest.mark.parametrize("multimer", [False, True])
def test_a_design_step(host, multimer):
    parameters = design_parameters(multimer)

    def step(half, run):
        model, inputs = designer(multimer, half, RESIDUES)
        (_, aux), gradient = run(model._model["grad_fn"], model._params, parameters, inputs, KEY)
        return aux["prev"]["prev_pair"], gradient["seq"]

    expected, theirs = (step(half, lambda f, *args: f(*args)) for half in (False, True))
    with voltur.colabdesign.install(host.name):
        ours = step(True, host.jit)
    ours, theirs = errors(ours, expected), errors(theirs, expected)
    print(f"pair and the sequence's gradient: {ours} on the kernels, {theirs} without")
    assert (ours <= 1.1 * theirs).all()


def write_helix(path, length):
    """Of alanines. Each atom has its radius, its angle in degrees and its height."""
    atoms = {"N": (1.6, -27, -0.9), "CA": (2.3, 0, 0), "C": (1.7, 27, 1.1)}
    atoms |= {"O": (2.0, 24, 2.3), "CB": (3.3, 18, -0.8)}
    lines = []
    for i, (name, (radius, angle, height)) in itertools.product(range(length), atoms.items()):
        turn = radius * np.exp(1j * np.radians(100 * i + angle))
        place = f"{turn.real:8.3f}{turn.imag:8.3f}{1.5 * i + height:8.3f}"
        lines.append(f"ATOM  {len(lines) + 1:5}  {name:3} ALA A{i + 1:4}    {place}  1.00  0.00\n")
    path.write_text("".join(lines))


def test_a_binder_is_designed_in_bindcrafts_four_stages(host, tmp_path, monkeypatch):
    arrays = design_parameters(multimer=True)
    (tmp_path / "params").mkdir()
    flat = {f"{module}//{name}": x for module, own in arrays.items() for name, x in own.items()}
    np.savez(tmp_path / "params/params_model_1_multimer_v3.npz", **flat)
    write_helix(tmp_path / "target.pdb", 12)
    jax.clear_caches()  # or the spy would miss the calls that earlier tests have traced
    targets, ffi_call = set(), jax.ffi.ffi_call
    monkeypatch.setattr(
        jax.ffi, "ffi_call", lambda x, *a, **k: targets.add(x) or ffi_call(x, *a, **k)
    )

    with voltur.colabdesign.install(host.name):
        model = colabdesign.mk_afdesign_model(
            "binder", data_dir=tmp_path, use_multimer=True, num_recycles=1, best_metric="loss"
        )
        shorten(model)
        model.prep_inputs(pdb_filename=f"{tmp_path}/target.pdb", chain="A", binder_len=7, rm_aa="C")
        options = {"num_models": 1, "save_best": True}
        model.design_logits(iters=2, e_soft=0.9, **options)
        model.design_soft(1, e_temp=1e-2, ramp_recycles=False, **options)
        model.design_hard(1, temp=1e-2, dropout=False, ramp_recycles=False, **options)
        model.design_pssm_semigreedy(soft_iters=0, hard_iters=1, tries=1, **options)
    assert any("_attention_backward_" in target for target in targets)
    assert np.isfinite([step["loss"] for step in model._tmp["log"]]).all()
    model.save_pdb(f"{tmp_path}/binder.pdb")
    assert (tmp_path / "binder.pdb").read_text().count(" CA ") == 12 + 7

import functools
import inspect
import os
import re
import sys
from pathlib import Path

import colabfold_kernels
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from alphafold.model import modules
from support import ROOT, assert_close, normal, python
from voltur import colabfold
from voltur._runtime import loader
from voltur._testing import oracle
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw
from voltur._testing.evoformer import Evoformer

ON = {"use_pallas": True, "kernel_backend": "cuda_legacy", "compute_capability": 75}


@pytest.mark.parametrize("extra_msa", [False, True])
def test_an_evoformer_block_runs_on_our_kernels(kernels, extra_msa):
    model = Evoformer(21, 12, extra_msa)
    expected = model.compile("float32")[0]()
    with colabfold.install(kernels.name):
        block, program = model.compile("float16", kernels=True)
    library = loader.Library(int(kernels.name[2:4]), kernels.name.endswith("-host"))
    for handler in ("attention", "linear", "transition", "triangle_output", "outer_update"):
        assert library.target(handler) in program
    assert model.error(block(), expected, "pair") < 3e-3
    assert model.error(block(), expected, "msa") < 3e-3


def test_a_bfloat16_block_converts_nothing_between_its_kernels(legacy):
    model = Evoformer(21, 12)
    expected = model.compile("float32")[0]()
    with colabfold.install(legacy.name):
        block, program = model.compile("bfloat16", kernels=True)
    assert "_attention_v" in program
    assert "prepare_keys" not in program
    stock = model.compile("bfloat16")[0]()
    for track in ("pair", "msa"):
        assert model.error(block(), expected, track) < model.error(stock, expected, track) < 2e-2


def real_calls(draw):
    """(selector, its arguments, a call at few rows, the handler) for each width in the networks."""
    for depth, heads in [(64, 4), (64, 8), (128, 4), (256, 8)]:
        yield "ln_projection", (depth, depth), draw.ln_projection(8, depth, depth, heads), "linear"
        yield "ln_projection", (depth,), draw.ln_projection(8, depth, 0, heads), "linear"
        yield "output_projection", (depth, depth), draw.output_projection(8, depth, depth), "linear"
        yield "opm_projection", (depth, 32), draw.opm_projection(8, depth, 32), "linear"
    for sizes in [(128, 512), (256, 1024), (64, 256), (64, 128)]:
        yield "transition", sizes, Sample("", draw.transition(8, *sizes).args), "transition"
    for sizes in [(128, 128), (64, 64)]:
        yield "ln_gated_dual_proj", sizes, draw.ln_gated_dual_proj(9, *sizes), "linear"
        yield "trimul_epilogue_ln", (), draw.trimul_epilogue_ln(9, *sizes), "triangle_output"
    for dim in (8, 16, 32):
        yield "packed_attention", (dim, dim), draw.packed_attention(3, 389, dim, True), "attention"
    yield "opm_update", (512, 128), draw.opm_update(9, 512, 9, 128), "outer_update"
    outer = Sample("", (*draw.normal(2, 16, 9, 32), draw.weights(1024, 128)))
    yield "opm_outer", (16, 32, 9, 128), outer, "outer_update"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_selector_falls_back_at_the_real_widths(kernels, dtype):
    for name, sizes, sample, handler in real_calls(Draw(dtype)):
        kernel = getattr(colabfold, name)(ON, jnp.dtype(dtype), *sizes, implementation=kernels.name)
        text = jax.jit(functools.partial(kernel, **sample.options)).lower(*sample.args).as_text()
        handlers = set(re.findall(r"@voltur_sm\d+_(?:host_)?(\w+)_v", text))
        # opm_outer's weights meet its right side first, in a general matmul.
        matmuls = {x for x in handlers if x.startswith("matmul_") and name == "opm_outer"}
        assert handlers - {"attention_prepare_keys"} - matmuls == {handler}, name
        assert text.count("dot_general") == (name == "opm_outer" and not matmuls), name
        assert not re.search(r"stablehlo\.(rsqrt|logistic|exponential)", text), name


def test_a_block_takes_every_selector_and_leaves_xla_only_the_long_sums(host):
    with colabfold.install(host.name):
        model = Evoformer(21, 40)
        text = jax.jit(model.function("float16", True)).lower(*model.arguments("float16")).as_text()
    assert not re.search(r"stablehlo\.(rsqrt|logistic|exponential)|_norm_v", text)
    # Two triangle products; and for the outer product mean, the rows' count and one more product
    # if few are live, or two if many are.
    products = re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\)", text)
    assert products == [("f16", "f16")] * 7


@pytest.mark.parametrize("live_rows", [16, 17])
def test_the_outer_product_mean_of_a_padded_msa(host, live_rows):
    model = Evoformer(9, 40)
    parameters, key, (activations, masks) = model.arguments("float32")
    inputs = activations, masks | {"msa": masks["msa"].at[live_rows:].set(0)}
    expected = jax.jit(model.function("float32"))(parameters, key, inputs)
    with colabfold.install(host.name):
        halves = jax.tree.map(lambda x: x.astype("float16"), inputs)
        actual = host.jit(model.function("float16", True), parameters, key, halves)
    assert model.error(actual, expected) < 3e-3


def test_a_block_has_gradients(host):
    model = Evoformer(13, 2)
    expected = model.compile("float32", gradient=True)[0]()
    with colabfold.install(host.name):
        ours = model.compile("bfloat16", kernels=True, gradient=True)[0]()
    theirs = model.compile("bfloat16", gradient=True)[0]()
    for track in ("pair", "msa"):
        assert model.error(ours, expected, track) < model.error(theirs, expected, track) < 0.1


@pytest.fixture(params=["2.3.20", "2.3.28"])
def model_path(request):
    """A PYTHONPATH for each version of alphafold-colabfold."""
    return pinned_path() if request.param == "2.3.20" else os.pathsep.join(sys.path)


def pinned_path():
    folder = Path(sys.prefix, "aside", "alphafold-2.3.20")
    if not folder.is_dir():
        pytest.skip("needs alphafold-colabfold 2.3.20, which `make build` installs")
    return os.pathsep.join([str(folder), *sys.path])


def test_the_version_that_colabfold_pins():
    code = """
from alphafold.model import modules
from voltur._cli import main as cli
assert modules.fused_ops.__name__ == "alphafold.model.fused_ops"
assert cli.main(["demo", "-i", "sm70-host", "--residues", "21", "--rows", "12"]) == 0
assert not hasattr(modules.fused_ops, "packed_attention")
"""
    assert "| sm70-host  | yes" in python(code, PYTHONPATH=pinned_path())


def test_the_manuals_program_multiplies_in_float16_on_a_t4(model_path):
    manual = (ROOT / "docs/clients.md").read_text().partition("### In your own program")[2]
    example = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    code = f"""
from voltur._runtime import devices as _devices
_devices.gpus = lambda: [_devices.Gpu("Tesla T4", 75, None)]
{example}
import haiku as hk, jax, network
model = config.model_config("model_1_ptm").model
model.global_config, model.calc_extended_ptm = settings, False
forward = hk.transform(lambda batch: modules.AlphaFold_noE(model)(batch, is_training=False))
with voltur.colabfold.install():
    batch, key = network.features("monomer", 9, 0, 4, 4, 1), jax.random.PRNGKey(0)
    print(jax.make_jaxpr(forward.init)(key, batch))
"""
    program = python(code, PYTHONPATH=model_path, VOLTUR_IMPLEMENTATION="sm75-host")
    assert "voltur_sm75_host_attention" in program
    assert set(re.findall(r":(b?f16)\[", program)) == {"f16"}


def test_the_benchmarks_block_keeps_its_dtype_on_a_t4(pretend):
    pretend(("Tesla T4", 75))
    model = Evoformer(5, 3)
    result = jax.eval_shape(model.function("bfloat16"), *model.arguments("bfloat16"))
    assert result["pair"].dtype == jnp.bfloat16


@pytest.mark.parametrize("layout", ["heads", "seq"])
@pytest.mark.parametrize("mask_batch", [1, 3])
def test_attention(host, rng, layout, mask_batch):
    q, k, v = normal(rng, 3, 3, 20, 20, 16)
    bias = normal(rng, 20, 20, 20)
    mask_bias = rng.choice(np.array([0, -999, -1001, -6e4], "float16"), (mask_batch, 1, 1, 20))
    attend = colabfold.attention(ON, jnp.float16, 16, 16, layout, implementation=host.name)
    for term in (bias, None):
        actual = host.jit(lambda *args: attend(*args, scale=0.2), q, k, v, mask_bias, term)
        visible = mask_bias >= -999
        assert_close(
            actual, oracle.dot_product_attention(q, k, v, term, visible, scale=0.2, layout=layout)
        )


@pytest.mark.parametrize(
    ("activation", "name"), [(None, "sigmoid"), (jax.nn.silu, "swish"), (jax.nn.relu, "relu")]
)
def test_gated_dual_proj(host, rng, activation, name):
    (wp, wg), (bp, bg) = normal(rng, 2, 16, 32), normal(rng, 2, 32)
    args, options = (normal(rng, 9, 16), wp, bp, wg, bg, normal(rng, 9)), {"split": True}
    project = colabfold.gated_dual_proj(ON, jnp.float16, activation, implementation=host.name)
    actual = host.jit(lambda *args: project(*args, **options), *args)
    assert_close(actual, oracle.gated_dual_proj(*args, activation=name, **options))


def test_selectors_decline_what_the_kernels_lack(pretend):
    pretend()
    host = {"implementation": "sm75-host"}
    assert colabfold.layer_norm(ON, jnp.float32, **host) is not None
    assert colabfold.attention(ON, jnp.bfloat16, 32, 32, **host) is not None
    assert colabfold.layer_norm({}, jnp.float16, **host) is None
    assert colabfold.layer_norm(ON, jnp.float16) is None  # there is no GPU
    assert colabfold.attention(ON, jnp.float32, 32, 32, **host) is None
    assert colabfold.attention(ON, jnp.float16, 512, 512, **host) is None
    assert colabfold.gated_dual_proj(ON, jnp.float16, jnp.tanh, **host) is None
    with pytest.raises(voltur.Unsupported, match="no NVIDIA GPU"):
        colabfold.layer_norm(ON, jnp.float16, implementation="sm75")


@pytest.mark.parametrize(
    ("asked", "name"), [(70, "sm70"), (75, "sm75"), (86, "sm80"), (None, "sm80")]
)
def test_the_config_may_ask_for_an_older_library(pretend, monkeypatch, asked, name):
    pretend(("NVIDIA H100", 90))
    monkeypatch.setattr(loader, "register", lambda library: None)
    norm = colabfold.layer_norm(ON | {"compute_capability": asked}, jnp.float16)
    assert f"voltur_{name}_norm" in str(jax.make_jaxpr(norm)(np.ones((2, 8), "float16")))


@pytest.mark.parametrize(
    ("capability", "backend", "dtype"),
    [(70, "cuda_legacy", "float16"), (75, "cuda_legacy", "float16"), (80, "pallas", None)],
)
def test_dispatch(pretend, capability, backend, dtype):
    pretend(("a card", capability))
    entries = colabfold.dispatch()
    assert (
        entries.pop("half_dtype", None) == colabfold.dispatch("pallas").get("half_dtype") == dtype
    )
    assert entries == ON | {"kernel_backend": backend, "compute_capability": capability}
    legacy = colabfold.dispatch("cuda_legacy")
    assert (legacy["kernel_backend"], legacy["half_dtype"]) == ("cuda_legacy", "float16")
    with pytest.raises(ValueError, match="backend is 'triton'"):
        colabfold.dispatch("triton")


def test_install_leaves_no_other_kernels_and_can_be_undone(monkeypatch):
    before = [dict(vars(module)) for module in (modules.fused_ops, colabfold_kernels)]
    selectors = {
        name
        for name, value in before[0].items()
        if inspect.isfunction(value) and not name.startswith("_")
        if list(inspect.signature(value).parameters)[:2] == ["global_config", "dtype"]
    }
    for name in colabfold._SELECTORS:
        monkeypatch.setattr(colabfold, name, lambda *args, name=name, **options: f"our {name}")
    with colabfold.install("sm75-host"):
        for name in colabfold._SELECTORS:
            select = getattr(modules.fused_ops, name)
            copy = getattr(colabfold_kernels, name, select)
            assert select(ON, jnp.float16) == copy(ON, jnp.float16) == f"our {name}"
            selectors.remove(name)
        assert len(selectors) == 10
        assert all(getattr(modules.fused_ops, name)(ON, jnp.float16) is None for name in selectors)
    assert [vars(modules.fused_ops), vars(colabfold_kernels)] == before


def test_a_card_without_a_library_keeps_colabfolds_program(pretend, monkeypatch):
    pretend(("NVIDIA L4", 89))
    monkeypatch.setattr(loader, "_candidates", lambda library: [])
    model = Evoformer(16, 24)

    def program():
        return str(jax.make_jaxpr(model.function("bfloat16", True))(*model.arguments("bfloat16")))

    own = program()
    assert "pallas_call" in own
    with colabfold.install(), pytest.warns(RuntimeWarning) as caught:
        assert program() == own
    (warning,) = caught
    assert "falls back to its own code: the sm80 library is not installed" in str(warning.message)

    with colabfold.install("xla"):
        assert "pallas_call" not in program()
    with colabfold.install("sm80"), pytest.raises(voltur.Unsupported, match="not installed"):
        program()


@pytest.mark.parametrize(("backend", "keeps"), [("gpu", True), ("cpu", False)])
def test_colabfold_keeps_its_kernels_on_another_makers_gpu(pretend, monkeypatch, backend, keeps):
    pretend()
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    arguments = colabfold.dispatch(), jnp.bfloat16, 32, 32
    own = modules.fused_ops.attention(*arguments)
    assert own is not None
    with colabfold.install():
        assert modules.fused_ops.attention(*arguments) is (own if keeps else None)


def test_install_explains_a_client_that_it_cannot_patch(monkeypatch):
    monkeypatch.delattr(modules, "fused_ops")
    with pytest.raises(voltur.Unsupported, match="no dispatch layer"):
        colabfold.install()
    monkeypatch.setitem(sys.modules, "alphafold.model.modules", None)
    with pytest.raises(ImportError, match="needs alphafold-colabfold"):
        colabfold.install()


def test_attention_with_one_query_takes_few_subbatches(model_path):
    code = """
import re, jax, network, voltur
batch, key = network.features("monomer", 96, 0, 4, 2048, 4), jax.random.PRNGKey(0)
parameters = jax.eval_shape(network.network("monomer", 4, 2048, False, False).init, key, batch)
for name in ("sm75-host", "xla"):
    with voltur.colabfold.install(name):
        apply = network.network("monomer", 4, 2048, True, True).apply
        program = str(jax.make_jaxpr(apply)(parameters, key, batch))
    print(*sorted(set(re.findall(r"length=(\\d+)", program)), key=int))
"""
    ours, theirs = (line.split() for line in python(code, PYTHONPATH=model_path).splitlines())
    assert str(96 * 96 // 128) in theirs
    assert ours[-1] == "48"  # the Evoformer's blocks
    assert str(96 // 4) not in ours

import functools
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import af3
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokamax
import voltur
from absl import flags
from support import Unnamed, assert_close, normal, python
from voltur._testing import oracle
from weights import random_parameters

af3.write_dictionary()
flags.FLAGS.mark_as_parsed()  # or tokamax would read the arguments of pytest

from alphafold3.model import model, model_config, params  # noqa: E402
from alphafold3.model.components import utils  # noqa: E402
from alphafold3.model.network import diffusion_transformer, modules  # noqa: E402

bfloat16 = functools.partial(normal, dtype="bfloat16")


def widened(*arrays):
    return [jnp.asarray(x, bool if x.dtype == bool else "float32") for x in arrays]


@pytest.mark.parametrize("head_dim", [32, 16])
def test_attention(kernels, rng, head_dim):
    live = np.arange(21) < 18
    q, k, v = bfloat16(rng, 3, 21, 21, 4, head_dim)
    args = (q, k, v, bfloat16(rng, 1, 4, 21, 21), np.outer(live, live)[:, None, None])

    def attend(q, k, v, bias, mask):
        return tokamax.dot_product_attention(q, k, v, mask=mask, bias=bias, implementation="xla")

    expected = attend(*widened(*args))
    with voltur.alphafold3.install(kernels.name):
        actual = kernels.jit(attend, *args, kernels_only=True)
    assert_close(actual[live], expected[live])
    assert not actual[~live].any()


@pytest.mark.parametrize("activation", [jax.nn.swish, jax.nn.sigmoid])
@pytest.mark.parametrize(
    ("depth", "channels"), [(128, 512), (128, 256), (64, 256), (64, 128), (384, 1536)]
)
def test_gated_linear_unit(kernels, rng, depth, channels, activation):
    args = bfloat16(rng, 5, 7, depth), bfloat16(rng, depth, 2, channels, times=depth**-0.5)

    def gate(x, weights):
        return tokamax.gated_linear_unit(x=x, weights=weights, activation=activation)

    expected = gate(*widened(*args))
    with voltur.alphafold3.install(kernels.name):
        assert_close(kernels.jit(gate, *args, kernels_only=True), expected)


def test_weights_may_be_a_pair_and_the_library_unnamed(monkeypatch, rng):
    args = bfloat16(rng, 9, 64), *bfloat16(rng, 2, 64, 128, times=0.125)

    def gate(x, *weights):
        return tokamax.gated_linear_unit(x, weights, activation=jax.nn.swish)

    expected = gate(*widened(*args))
    with voltur.alphafold3.install():
        assert_close(Unnamed(monkeypatch).jit(gate, *args), expected)


OTHER_CALLS = {
    "exact float32": lambda x, w: tokamax.dot_product_attention(
        *widened(x, x, x), precision="highest"
    ),
    "an exact gate": lambda x, w: tokamax.gated_linear_unit(
        *widened(x, w), activation=jax.nn.swish, precision="highest"
    ),
    "tanh": lambda x, w: tokamax.gated_linear_unit(x, w, activation=jnp.tanh),
    "no activation": lambda x, w: tokamax.gated_linear_unit(x, w),
}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("call", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_other_calls_go_to_tokamax_in_silence(monkeypatch, pretend, rng, call, named):
    args = bfloat16(rng, 2, 8, 4, 16), bfloat16(rng, 16, 2, 32)

    def program():
        return jax.jit(lambda *args: call(*args)).lower(*args).as_text()

    expected = program()
    pretend(("Tesla T4", 75))
    name = Unnamed(monkeypatch).name
    with voltur.alphafold3.install(name if named else None), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert program() == expected


def test_float32_attention_takes_the_tensor_cores(host, rng):
    args = normal(rng, 3, 2, 40, 4, 48, dtype="float32")
    with voltur.alphafold3.install(host.name):
        actual = host.jit(lambda *x: tokamax.dot_product_attention(*x), *args)
    assert (
        oracle.error(actual, oracle.dot_product_attention(*args))
        <= oracle.TF32_TOLERANCE["float32"]
    )


def test_install_starts_no_backend():
    """Or XLA would miss the flags that AlphaFold3 sets for the card."""
    python("""
import voltur
from jax._src import xla_bridge
voltur.alphafold3.install()
assert not xla_bridge.backends_are_initialized()
""")


LIVE = np.arange(21) < 18
# Those of alphafold3-colabfold. DeepMind's release has only its own.
MODELS = getattr(model_config, "MODELS", ["alphafold3"])
FUSED = ["alphafold3", "openbind0", "openfold3", "protenix1", "protenix2", "boltz2"]


def block(stack, name, dtype):
    settings = model_config.GlobalConfig(flash_attention_implementation="xla")
    if name != "alphafold3":
        settings.model = name
    config = modules.PairFormerIteration.Config(
        num_layer=1,
        single_attention=diffusion_transformer.SelfAttentionConfig(),
        single_transition=modules.TransitionBlock.Config(),
    )

    def forward(pair, single, msa):
        pair, single, msa, live = (jnp.asarray(x, dtype) for x in (pair, single, msa, LIVE))
        masks = {"pair": jnp.outer(live, live), "msa": jnp.outer(jnp.arange(40) < 37, live)}
        with utils.bfloat16_context():
            if stack == "pairformer":
                module = modules.PairFormerIteration(config, settings, True, name="block")
                pair, other = module(pair, masks["pair"], single, live)
            else:
                module = modules.EvoformerIteration(modules.EvoformerIteration.Config(), settings)
                results = module({"msa": msa, "pair": pair}, masks)
                pair, other = results["pair"], results["msa"][:37].swapaxes(0, 1)
        return pair[:18, :18], other[:18]

    return hk.transform(forward)


def check_block(kernels, rng, stack, name):
    """It is as near to float32 as the model's own bfloat16. Gives the names of the handlers."""
    shapes = (21, 21, 128), (21, 384), (40, 21, 64)
    draws = [(jax.random.key(0), *(bfloat16(rng, *shape) for shape in shapes)) for _ in range(4)]
    weights = random_parameters(jax.eval_shape(block(stack, name, "float32").init, *draws[0]))
    exact = jax.jit(block(stack, name, "float32").apply)
    expected = [exact(weights, *x) for x in draws]

    def errors(function):
        """The mean, because they vary by a tenth from one input to the next."""
        pairs = zip((function(weights, *x) for x in draws), expected, strict=True)
        return np.mean([list(map(oracle.relative_error, *pair)) for pair in pairs], 0)

    theirs = errors(jax.jit(block(stack, name, "bfloat16").apply))
    with voltur.alphafold3.install(kernels.name):
        program = kernels.compile(block(stack, name, "bfloat16").apply, weights, *draws[0])
    ours = errors(program)
    print(f"{name}'s {stack}: {ours} on the kernels, {theirs} without")
    assert (ours <= 1.1 * theirs).all()
    return re.findall(r'custom_call_target="voltur_\w+?_host_(\w+)_v', program.as_text())


@pytest.mark.parametrize("stack", ["pairformer", "msa"])
def test_a_block_is_fused(kernels, rng, stack):
    handlers = check_block(kernels, rng, stack, "alphafold3")
    assert handlers.count("triangle_output") == 2
    assert handlers.count("attention") == 2 + (stack == "pairformer")
    assert "transition" in handlers


@pytest.mark.parametrize("stack", ["pairformer", "msa"])
@pytest.mark.parametrize(
    "name", sorted({*FUSED[1:], "chai1", "rosettafold3", "helixfold3"} & {*MODELS})
)
def test_the_other_models_of_the_fork(host, rng, stack, name):
    handlers = check_block(host, rng, stack, name)
    assert "attention" in handlers
    assert ("triangle_output" in handlers) == (name in FUSED)


QUERY, TOKENS = af3.query(21, 40), 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a query, and a file of random parameters."""
    folder = tmp_path_factory.mktemp("fold")
    (folder / "query.json").write_text(QUERY)
    config = af3.shorten(model.Model.Config())
    config.global_config.flash_attention_implementation = "xla"
    network = hk.transform(lambda batch: model.Model(config)(batch))
    shapes = jax.eval_shape(network.init, jax.random.key(0), af3.features(QUERY, TOKENS))
    arrays = random_parameters(shapes) | {"__meta__": {"__identifier__": np.zeros(64, "uint8")}}
    records = (params.encode_record(m, n, x) for m, own in arrays.items() for n, x in own.items())
    (folder / "random.bin").write_bytes(b"".join(records))
    return folder


def fold(folder, mode, **environment):
    """Gives the pair embeddings, and the atoms' positions."""
    script = Path(os.environ["CLIENT_SOURCE"], "run_alphafold.py")
    options = [
        *("--json_path=query.json", "--model_dir=.", f"--output_dir={mode}", "--save_embeddings"),
        *("--norun_data_pipeline", "--jax_backend=cpu", f"--buckets={TOKENS}"),
        *("--num_recycles=1", "--num_diffusion_samples=2"),
    ]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("fold3.py"), mode, script, *options],
        cwd=folder,
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "voltur:" not in done.stderr
    (embeddings,) = (folder / mode).rglob("*embeddings.npz")
    (structure,) = (folder / mode).rglob("*sample-0_model.cif")
    atoms = [x.split()[10:13] for x in structure.read_text().splitlines() if x.startswith("ATOM")]
    return np.load(embeddings)["pair_embeddings"], np.array(atoms, float)


def test_the_command_goes_from_a_query_to_a_structure(folder):
    ours = fold(folder, "voltur", VOLTUR_IMPLEMENTATION="sm75-host", JAX_DUMP_IR_TO="programs")
    expected, theirs = fold(folder, "float32"), fold(folder, "stock")
    ours, theirs = (np.array([*map(oracle.relative_error, x, expected)]) for x in (ours, theirs))
    print(f"pair and positions: {ours} on the kernels, {theirs} without")
    assert (ours <= 1.5 * theirs).all()
    text = "".join(path.read_text() for path in folder.glob("programs/*.mlir"))
    for handler in ("attention", "transition", "triangle_output", "matmul_shallow"):
        assert f"@voltur_sm75_host_{handler}_v" in text

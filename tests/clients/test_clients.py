"""The adapters against stand-ins. real/ has the real clients."""

import itertools
import json
import re
import sys
from types import ModuleType, SimpleNamespace

import haiku as hk
import jax.numpy as jnp
import pytest
import voltur
from alphafold.model import modules
from support import ROOT, python
from voltur._cli import main as cli
from voltur._clients import alphafold2_layers, haiku_modules
from voltur._runtime import loader

COLABDESIGN = "colabdesign.af.alphafold.model"


@pytest.fixture
def stand_in(monkeypatch):
    def stand_in(name, **attributes):
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return stand_in


def test_importing_voltur_imports_no_client_and_starts_no_backend():
    python("""
import sys, voltur, voltur._cli.main
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
clients = {"alphafold", "alphafold3", "colabdesign", "colabfold", "haiku", "tokamax"}
assert not clients & set(sys.modules)
assert voltur.alphafold3.__all__ == voltur.colabdesign.__all__ == ["install"]
""")


@pytest.mark.parametrize(
    ("client", "module", "cure"),
    [
        ("alphafold3", "tokamax", "pip install tokamax"),
        ("colabdesign", f"{COLABDESIGN}.modules", "pip install git.*ColabDesign"),
    ],
)
def test_a_missing_client_names_the_cure(monkeypatch, client, module, cure):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"{cure}.*Then run `voltur doctor`"):
        getattr(voltur, client).install()
    with pytest.raises(ValueError, match="implementation is 'sm60'"):
        getattr(voltur, client).install("sm60")


def attention(query, key, value, bias=None, mask=None, **options):
    return "tokamax's"


@pytest.mark.parametrize("gate", [{}, {"gated_linear_unit": lambda x, gate, up: None}])
def test_an_unknown_tokamax_is_left_alone(stand_in, gate):
    tokamax = stand_in("tokamax", dot_product_attention=attention, **gate)
    with pytest.raises(voltur.Unsupported, match=r"version of tokamax.*gated_linear_unit\(x, "):
        voltur.alphafold3.install()
    assert tokamax.dot_product_attention is attention


def test_without_a_gpu_tokamax_keeps_its_calls(tokamax, pretend):
    pretend()
    with voltur.alphafold3.install():
        assert tokamax.dot_product_attention is not attention
        assert tokamax.dot_product_attention(1, 2, 3) == "tokamax's"
    assert tokamax.dot_product_attention is attention
    with voltur.alphafold3.install("sm75"), pytest.raises(voltur.Unsupported, match="no NVIDIA"):
        tokamax.dot_product_attention(1, 2, 3)


def test_an_unknown_colabdesign_is_left_alone(stand_in):
    class LayerNorm:
        def __call__(self, x): ...

    class Transition:
        def __call__(self, act, mask, is_training=True): ...

    common = stand_in(f"{COLABDESIGN}.common_modules", LayerNorm=LayerNorm)
    stand_in(f"{COLABDESIGN}.modules", Transition=Transition)
    with pytest.raises(voltur.Unsupported, match=r"Transition.__call__\(self, act, mask\)"):
        voltur.colabdesign.install()
    assert common.LayerNorm is LayerNorm


@pytest.fixture
def tokamax(stand_in):
    gate = {"gated_linear_unit": lambda x, weights, activation: None}
    return stand_in("tokamax", dot_product_attention=attention, **gate)


@pytest.fixture
def colabdesign(stand_in):
    """Its modules, as classes that have only the arguments of the real ones."""
    files = {name: stand_in(f"{COLABDESIGN}.{name}") for name in ("modules", "common_modules")}
    for (file, name), layer in alphafold2_layers.LAYERS.items():
        call = eval(f"lambda {', '.join(haiku_modules.arguments(layer))}: 'its own'")
        setattr(files[file], name, type(name, (), {"__call__": call}))
    return files["modules"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("client", ["colabfold", "alphafold3", "colabdesign"])
def test_installations_are_undone_in_any_order(tokamax, colabdesign, client, order):
    owners = (modules, modules.fused_ops, tokamax, colabdesign)

    def state():
        return [dict(vars(owner)) for owner in owners]

    before, installations, states = state(), [], {}
    for index in range(3):
        installations.append(getattr(voltur, client).install("sm75-host"))
        states[index] = state()
        assert states[index] != before
    for index in order:
        installations[index].undo()
        installations[index].undo()  # which does nothing
        del states[index]
        assert state() == (states[max(states)] if states else before)


def test_an_undone_installation_does_not_run_under_a_later_one(tokamax, colabdesign, pretend):
    pretend()  # so that any use of sm75 raises
    x = jnp.ones((1, 8), "bfloat16")
    for client, call, own in [
        (voltur.alphafold3, lambda: tokamax.dot_product_attention(x, x, x), "tokamax's"),
        (voltur.colabdesign, lambda: colabdesign.Transition()(x, x), "its own"),
    ]:
        with client.install("sm75") as first, client.install("xla"):
            first.undo()
            assert hk.transform(call).apply({}, None) == own
    own = modules.OuterProductMean
    with voltur.colabfold.install("sm75"), voltur.colabfold.install("xla"):
        assert modules.OuterProductMean.__bases__ == (own,)


@pytest.fixture
def colabfold(stand_in):
    """Records the command line that its batch command sees, and the model's layer norm then."""
    runs, warnings = [], []

    def main():
        runs.append((sys.argv, modules.fused_ops.layer_norm({"use_pallas": True}, "float16").func))

    stand_in("colabfold.batch", main=main)
    models = stand_in(
        "colabfold.alphafold.models",
        load_models_and_params=lambda use_fast_kernels: None,
        _warn_if_kernels_missing=warnings.append,
    )
    return SimpleNamespace(runs=runs, warnings=warnings, models=models)


@pytest.mark.parametrize(("implementation", "warnings"), [("sm75-host", []), ("xla", [75])])
def test_colabfold_announces_xla_only_without_our_kernels(colabfold, implementation, warnings):
    with voltur.colabfold.install(implementation):
        colabfold.models._warn_if_kernels_missing(75)
    assert colabfold.warnings == warnings


def test_clients_keep_their_own_code_on_a_card_without_a_library(
    colabfold, tokamax, colabdesign, pretend, monkeypatch
):
    pretend(("Tesla T4", 75))
    monkeypatch.setattr(loader, "_candidates", lambda library: [])
    x = jnp.ones((1, 8), "bfloat16")
    with (
        voltur.alphafold3.install(),
        pytest.warns(RuntimeWarning, match="back to tokamax: the sm75"),
    ):
        assert tokamax.dot_product_attention(x, x, x) == "tokamax's"
    with voltur.colabdesign.install(), pytest.warns(RuntimeWarning, match="back to XLA: the sm75"):
        assert hk.transform(colabdesign.Transition()).apply({}, None, x, x) == "its own"
    with voltur.colabfold.install(), pytest.warns(RuntimeWarning, match="its own code: the sm75"):
        colabfold.models._warn_if_kernels_missing(75)
    assert colabfold.warnings == [75]


@pytest.mark.parametrize(
    "arguments", [[], ["--help"], ["--version", "-i"], ["a b.fasta", "--", "--no-use-fast-kernels"]]
)
def test_colabfold_gets_every_argument_and_our_kernels(colabfold, monkeypatch, arguments):
    monkeypatch.setenv("VOLTUR_IMPLEMENTATION", "sm75-host")
    before = sys.argv, modules.fused_ops.attention
    assert cli.main(["colabfold", *arguments]) == 0
    command = ["voltur colabfold", "--use-fast-kernels", *arguments]
    assert colabfold.runs == [(command, voltur.layer_norm)]
    assert (sys.argv, modules.fused_ops.attention) == before


def test_an_unknown_or_missing_colabfold_is_not_run(colabfold, monkeypatch, capsys):
    colabfold.models.load_models_and_params = lambda use_pallas: None
    assert cli.main(["colabfold", "in", "out"]) == 1
    assert "does not know this version of colabfold" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "colabfold.batch", None)
    assert cli.main(["colabfold", "in", "out"]) == 1
    cure = re.search("`(pip install .*?)`", capsys.readouterr().err)[1]
    assert cure in (ROOT / "docs/clients.md").read_text()
    assert not colabfold.runs


SCRIPT = """
import json, os, sys, tokamax
is_ours = hasattr(tokamax.gated_linear_unit, "__wrapped__")
print(json.dumps([__name__, sys.argv[1:], os.environ["XLA_FLAGS"], is_ours]))
"""
PASS = "--xla_disable_hlo_passes=custom-kernel-fusion-rewriter"


@pytest.mark.parametrize(
    ("own", "flags"),
    [("", PASS), (PASS, PASS), ("-a --xla_disable_hlo_passes=b -c", f"-a {PASS},b -c")],
)
@pytest.mark.parametrize("path", [[], ["run_alphafold.py"]])
def test_alphafold3_gets_its_flags(tokamax, tmp_path, monkeypatch, capsys, path, own, flags):
    (tmp_path / "run_alphafold.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_FLAGS", own)
    assert cli.main(["alphafold3", *path, "--help", "a b.py"]) == 0
    arguments = ["--flash_attention_implementation=xla", "--help", "a b.py"]
    assert json.loads(capsys.readouterr().out) == ["__main__", arguments, flags, True]


def test_alphafold3_without_its_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["alphafold3", "--json_path=a.py"]) == 1
    assert "found no run_alphafold.py" in capsys.readouterr().err

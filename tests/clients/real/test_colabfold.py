import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from notebook import run_cells
from support import ROOT, python
from voltur._testing import oracle

QUERIES = {"monomer": "MKTAYIAKQRQISFVKSHF", "multimer": "MKTAYIAKQRQ:GSHMLEDP"}
MODELS = {"2.3.20": {}, "2.3.28": {"PYTHONPATH": str(Path(sys.prefix, "aside"))}}
OPTIONS = (
    *("--msa-mode", "single_sequence", "--num-models", "1", "--num-recycle", "0"),
    *("--max-msa", "4:8", "--save-pair-representations"),
)


def fold(folder, mode, results, **environment):
    command = (Path(__file__).with_name("fold.py"), mode, "query.fasta", results, "--data", ".")
    done = subprocess.run(
        [sys.executable, *command, *OPTIONS],
        cwd=folder,
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def pair(results):
    (path,) = results.glob("*pair_repr*.npy")
    return np.load(path)


@pytest.fixture(scope="module", params=QUERIES)
def folder(request, tmp_path_factory):
    """Holds a query, random parameters, and the results in float32."""
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "query.fasta").write_text(f">query\n{QUERIES[request.param]}\n")
    (folder / "params").mkdir()
    for marker in ("download_finished.txt", "download_complexes_multimer_v3_finished.txt"):
        (folder / "params" / marker).touch()
    fold(folder, "parameters", "unused")
    fold(folder, "float32", "float32")
    return folder


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("mode", ["voltur", "voltur-alone", "voltur-api"])
def test_a_fold_runs_on_our_kernels_alone(folder, tmp_path, model, mode):
    settings = {"VOLTUR_IMPLEMENTATION": "sm75-host", "JAX_DUMP_IR_TO": str(tmp_path / "programs")}
    log = fold(folder, mode, tmp_path, **settings, **MODELS[model])
    assert not re.search("falling back|falls back|ignoring", log)
    assert list(tmp_path.glob("*unrelaxed*.pdb"))

    text = "".join(path.read_text() for path in tmp_path.glob("programs/*.mlir"))
    targets = set(re.findall(r"custom_call @(\w+)", text))
    assert any(target.startswith("voltur_sm75_host_attention") for target in targets)
    for handler in ("transition", "triangle_output", "linear"):
        assert any(f"_host_{handler}_v" in target for target in targets)
    assert all(re.match("voltur_sm75_host_|lapack_|Sharding", target) for target in targets)
    error = oracle.relative_error(pair(tmp_path), pair(folder / "float32"))
    print(f"pair: {error:.1e}")
    assert error < 3e-3


def test_the_notebook_goes_from_a_sequence_to_a_picture(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VOLTUR_IMPLEMENTATION", "sm75-host")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    script, options = Path(__file__).with_name("fold.py"), " ".join(OPTIONS)
    voltur = f'shift; {sys.executable} {script} voltur "$@" --data {folder} {options}'
    settings = f"SEQUENCE = {(folder / 'query.fasta').read_text().split()[1]!r}"
    done = run_cells(tmp_path, ["fold", "picture"], {"voltur": voltur}, settings)
    assert done.returncode == 0, done.stdout + done.stderr
    (picture,) = tmp_path.glob("results/*/fold.png")
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("model", MODELS)
def test_help_is_colabfolds_and_no_backend_starts_before_its_options_are_read(model):
    code = f"""
import importlib.metadata, os
from jax._src import xla_bridge
from voltur._cli import main as cli
assert importlib.metadata.version("alphafold-colabfold") == "{model}"
try:
    cli.main(["colabfold", "--help"])
finally:
    assert "TF_FORCE_UNIFIED_MEMORY" in os.environ
    assert not xla_bridge.backends_are_initialized()
"""
    output = python(code, **MODELS[model])
    assert output.startswith("usage: voltur colabfold")
    assert "--msa-mode" in output


@pytest.mark.parametrize(
    ("own", "flags", "expected"),
    [(None, [], "1 4.0"), ("0.9", [], "1 0.9"), ("0.9", ["--disable-unified-memory"], "None None")],
)
def test_the_memory_options_are_as_the_manual_says(monkeypatch, tmp_path, own, flags, expected):
    unified, fraction = names = "TF_FORCE_UNIFIED_MEMORY", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    assert f"`{unified}=1` and `{fraction}=4.0`" in (ROOT / "docs/clients.md").read_text()
    for name in names:
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv(fraction, own)
    code = f"""
import os, sys
from colabfold import batch
from jax._src import xla_bridge
from voltur._cli import main as cli
def report(*args, **options):
    assert not xla_bridge.backends_are_initialized()
    print(*map(os.environ.get, {names}))
    sys.exit()
batch.get_queries = report
cli.main(["colabfold", "query.fasta", "{tmp_path}", *{flags}])
"""
    assert python(code).splitlines()[-1] == expected

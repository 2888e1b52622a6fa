"""The manual's pip commands, run by pip on empty wheels that depend as the real ones do."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
import venv
import zipfile

import pytest
from notebook import run_cells
from support import ROOT

OLD, NEW = "0.11.2", "0.12.1"


def wheel(folder, name, version, *requirements):
    """Also makes `folder` an index that lists the wheel."""
    stem = f"{name.replace('-', '_')}-{version}"
    extras = re.findall(r"extra == .(\w+)", " ".join(requirements))
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in extras]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    folder.mkdir(exist_ok=True)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    (folder / name).mkdir(exist_ok=True)
    with (folder / name / "index.html").open("a") as page:
        page.write(f'<a href="{path.as_uri()}">{path.name}</a>')


@pytest.fixture
def install(tmp_path):
    """Runs commands in a fresh environment, and gives the versions that it then holds."""
    index = tmp_path / "index"
    for version in (OLD, NEW):
        plugin = f"jax-cuda12-plugin=={version}; extra == 'cuda12'"
        wheel(index, "jax", version, f"jaxlib=={version}", "numpy", plugin)
        wheel(index, "jaxlib", version)
        wheel(index, "jax-cuda12-plugin", version)
    wheel(index, "colabfold", "1.6.3", "jax<0.12; extra == 'alphafold'")
    wheel(index, "numpy", "2.0")
    for version in ("9.10", "9.11"):
        wheel(index, "nvidia-cudnn-cu12", version)
    wheel(index, "voltur", "9.0")  # someone else's
    for folder in (tmp_path, tmp_path / "dist"):  # the notebook's wheels, and the README's
        wheel(folder, "voltur", "0.1.0", *importlib.metadata.requires("voltur"))
        wheel(folder, "voltur-sm70", "0.1.0")
        wheel(folder, "voltur-sm75", "0.1.0")
    venv.create(tmp_path / "env", symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python")
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": index.as_uri()}

    def install(*commands):
        for command in commands:
            arguments = shlex.split(command, comments=True)[1:]
            subprocess.run([*pip, *arguments], cwd=tmp_path, env=settings, check=True)
        site = [str(path) for path in tmp_path.glob("env/lib/*/site-packages")]
        return {found.name: found.version for found in importlib.metadata.distributions(path=site)}

    install.pip = shlex.join(["env", *(f"{k}={v}" for k, v in settings.items()), *map(str, pip)])
    return install


def first_commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return next(filter(None, (re.findall(r"^pip .*", block, re.M) for block in blocks)))


def expected(jax):
    ours = dict.fromkeys(["voltur", "voltur-sm75"], "0.1.0")
    return ours | {"numpy": "2.0"} | dict.fromkeys(["jax", "jaxlib", "jax-cuda12-plugin"], jax)


@pytest.mark.parametrize("page", ["README.md", "docs/install.md"])
def test_voltur_and_then_colabfold_leave_a_plugin_that_matches_jaxlib(install, page):
    assert install(*first_commands(page)) == expected(NEW)
    assert install(*first_commands("docs/clients.md")) == expected(OLD) | {"colabfold": "1.6.3"}


def test_the_notebook_takes_the_uploaded_wheels_and_keeps_colabs_jax(install):
    cells = json.loads((ROOT / "examples/colab_t4.ipynb").read_text())["cells"]
    commands = [line[1:] for cell in cells for line in cell["source"] if line.startswith("%pip")]
    assert install(f'pip install "jax[cuda12]=={OLD}"', *commands) == expected(OLD)


def test_one_command_gives_a_v100_its_client_plugin_and_cudnn(install):
    found = install('pip install --find-links dist "voltur[volta,colabfold]==0.1.0"')
    wanted = expected(OLD) | {"colabfold": "1.6.3", "nvidia-cudnn-cu12": "9.10"}
    wanted["voltur-sm70"] = wanted.pop("voltur-sm75")
    assert found == wanted


@pytest.mark.parametrize("has_wheels", [True, False])
def test_the_folding_notebook_installs_wheels_or_builds_one_library(install, tmp_path, has_wheels):
    install(f'pip install "jax[cuda12]=={NEW}"')
    if not has_wheels:
        next(tmp_path.glob("voltur_sm75-*.whl")).unlink()
    pip = f'echo "building [$VOLTUR_ARCHITECTURES]"; {install.pip} "$@"'
    source = f"SOURCE = '{next(tmp_path.glob('dist/voltur-*.whl'))}'"
    done = run_cells(tmp_path, ["install"], {"pip": pip, "voltur": 'echo "ran $1"'}, source)
    assert "ran doctor" in done.stdout
    assert ("building [sm75]" in done.stdout) != has_wheels
    wanted = expected(OLD) | {"colabfold": "1.6.3"}
    assert install() == {k: v for k, v in wanted.items() if has_wheels or k != "voltur-sm75"}


def test_the_folding_notebook_asks_for_wheels_or_a_source(tmp_path):
    done = run_cells(tmp_path, ["install"], {"pip": "echo ran pip"})
    assert "Upload voltur's wheels" in done.stdout + done.stderr
    assert "ran pip" not in done.stdout

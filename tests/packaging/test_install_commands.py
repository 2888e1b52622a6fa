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
from support import ROOT

OLD, NEW = "0.11.2", "0.12.1"


def wheel(folder, name, version, *requirements):
    """Also makes `folder` an index that lists the wheel."""
    stem = f"{name.replace('-', '_')}-{version}"
    extras = re.findall(r"extra == '(\w+)'", " ".join(requirements))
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
        wheel(index, "jax", version, f"jaxlib=={version}", plugin)
        wheel(index, "jaxlib", version)
        wheel(index, "jax-cuda12-plugin", version)
    wheel(index, "colabfold", "1.6.3", "jax<0.12; extra == 'alphafold'")
    wheel(index, "voltur", "9.0")  # someone else's
    for folder in (tmp_path, tmp_path / "dist"):  # the notebook's wheels, and the README's
        wheel(folder, "voltur", "0.1.0", "jax>=0.6.0", "voltur-sm75==0.1.0; extra == 'sm75'")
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

    return install


def first_commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return next(filter(None, (re.findall(r"^pip .*", block, re.M) for block in blocks)))


def expected(jax):
    ours = dict.fromkeys(["voltur", "voltur-sm75"], "0.1.0")
    return ours | dict.fromkeys(["jax", "jaxlib", "jax-cuda12-plugin"], jax)


@pytest.mark.parametrize("page", ["README.md", "docs/install.md"])
def test_voltur_and_then_colabfold_leave_a_plugin_that_matches_jaxlib(install, page):
    assert install(*first_commands(page)) == expected(NEW)
    assert install(*first_commands("docs/clients.md")) == expected(OLD) | {"colabfold": "1.6.3"}


def test_the_notebook_takes_the_uploaded_wheels_and_keeps_colabs_jax(install):
    cells = json.loads((ROOT / "examples/colab_t4.ipynb").read_text())["cells"]
    commands = [line[1:] for cell in cells for line in cell["source"] if line.startswith("%pip")]
    assert install(f'pip install "jax[cuda12]=={OLD}"', *commands) == expected(OLD)

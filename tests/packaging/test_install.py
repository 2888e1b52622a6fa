"""Installs what `make wheels` wrote, and the source, into fresh environments."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import voltur
from support import ROOT
from voltur._runtime import dispatch, loader

DIST = ROOT / "dist"
LIBRARIES = (
    "import voltur; print(*[voltur.library_path(c) for c in (70, 75, 80) if voltur.available(c)])"
)

pytestmark = pytest.mark.skipif(not DIST.is_dir(), reason="needs `make wheels`")


def run(*command, cwd, **environment):
    settings = {k: v for k, v in (os.environ | environment).items() if v is not None}
    done = subprocess.run(command, cwd=cwd, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Environment:
    def __init__(self, folder, version):
        self.folder, self.python = folder, folder / "env/bin/python"
        base = run("bash", "scripts/python.sh", version, cwd=ROOT).strip()
        run(base, "-m", "venv", "--without-pip", "env", cwd=folder)

    def pip(self, *arguments, cwd=None, **environment):
        pip = (sys.executable, "-m", "pip", "--python", self.python)
        run(*pip, *arguments, "--no-compile", cwd=cwd or self.folder, **environment)

    def run(self, *arguments, **environment):
        return run(self.python, *arguments, cwd=self.folder, JAX_PLATFORMS="cpu", **environment)

    def libraries(self):
        paths = [Path(path) for path in self.run("-c", LIBRARIES).split()]
        assert all(path.is_relative_to(self.folder) for path in paths)
        return [f"{path.parent.name}/{path.name}" for path in paths]


@pytest.fixture
def fresh(tmp_path):
    yield lambda version: Environment(tmp_path, version)
    shutil.rmtree(tmp_path)  # each is half a gigabyte


def in_wheels(*sms):
    return [f"voltur_sm{sm}/libvoltur_sm{sm}.so" for sm in sms]


@pytest.mark.parametrize("sm", [70, 75, 80])
def test_an_architectures_wheel_is_small_portable_and_holds_only_its_library(sm):
    (wheel,) = DIST.glob(f"voltur_sm{sm}-{voltur.__version__}-py3-none-manylinux*.whl")
    assert wheel.stat().st_size < 15e6
    names = zipfile.ZipFile(wheel).namelist()
    assert [n for n in names if ".dist-info/" not in n and n[-1] != "/"] == in_wheels(sm)
    report = " ".join(run("auditwheel", "show", wheel, cwd=ROOT).split())
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)', report)[1]) <= 28


def test_the_main_wheels_cover_each_python_and_hold_no_kernels():
    wheels = sorted(DIST.glob("voltur-*.whl"))
    tags = ["-".join(wheel.name.split("-")[2:4]) for wheel in wheels]
    assert tags == ["cp310-cp310", "cp311-cp311", "cp312-abi3"]
    for wheel in wheels:
        assert not [name for name in zipfile.ZipFile(wheel).namelist() if "libvoltur" in name]


def test_the_readmes_commands_and_the_extras(fresh):
    environment = fresh("3.11")
    (jax, _), (t4, v100) = re.findall(
        r"^pip (install .*?) +# V100: (.*)$", (ROOT / "README.md").read_text(), re.M
    )
    environment.pip(*shlex.split(jax.replace("[cuda12]", "")))  # CUDA's packages are gigabytes
    environment.pip(*shlex.split(t4), cwd=ROOT)
    assert environment.libraries() == in_wheels(75)
    environment.pip(*shlex.split(t4)[:-1], *shlex.split(v100), cwd=ROOT)
    assert environment.libraries() == in_wheels(70, 75)

    (library,) = environment.folder.rglob("libvoltur_sm75.so")
    library.write_bytes(library.read_bytes()[:99_999])
    assert environment.libraries() == in_wheels(70)
    cure = re.search("`pip (.*)`", dispatch.LIBRARIES["sm75"].cure)[1]
    environment.pip(*shlex.split(cure), cwd=DIST)
    assert environment.libraries() == in_wheels(70, 75)


@pytest.mark.parametrize(("version", "jax"), [("3.10", "jax==0.6.0"), ("3.14", "jax")])
def test_one_build_runs_on_the_oldest_and_the_newest_jax(fresh, version, jax):
    environment = fresh(version)
    tools = ("pytest", "pytest-xdist", "flatbuffers", "absl-py")  # the last two for jax.export
    environment.pip("install", "-f", DIST, "voltur[legacy,sm80]", jax, *tools)
    assert environment.libraries() == in_wheels(70, 75, 80)
    host = loader.find(dispatch.LIBRARIES["sm75-host"])
    (site,) = environment.folder.glob("env/lib/python*/site-packages")
    (site / "voltur_sm75_host").mkdir()
    shutil.copy(host, site / "voltur_sm75_host")

    script = environment.folder / "env/bin/voltur"
    check = environment.run(script, "check", "-i", "sm75-host", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    assert "cases pass." in check
    # Calls that name no implementation pass through every layer of the wrapper.
    run_tests = ("-m", "pytest", "-p", "no:cacheprovider", "-k")
    names = ("transforms", "matmul_transforms", "sharding", "dispatch")
    tests = [ROOT / f"tests/transforms/test_{name}.py" for name in names]
    tests.append(ROOT / "tests/packaging/test_loader.py")
    environment.run(*run_tests, "not sm70 and not sm80 and not four_devices", *tests)
    chosen = "not flax and not haiku and not bfloat16 and not lookalikes and not every_op"
    chosen += " and not nested and not stays"  # which need other host builds
    chosen += " and not random_programs"  # which are slow
    environment.run(
        *run_tests, chosen, ROOT / "tests/rewrite", ROOT / "tests/transforms/test_derivatives.py"
    )
    for name, chosen in (("sharded", "not sm75"), ("sharded_matmul", "not sm70")):
        file = ROOT / f"tests/transforms/{name}.py"
        environment.run(*run_tests, chosen, file, JAX_NUM_CPU_DEVICES="4")


def test_source_builds(fresh):
    environment = fresh("3.12")
    bare = environment.folder / "bin"  # a PATH with a C++ compiler and no nvcc
    bare.mkdir()
    for tool in ("git", "sh", "uname"):
        (bare / tool).symlink_to(shutil.which(tool))
    no_nvcc = dict.fromkeys(["CUDACXX", "CUDA_PATH", "CMAKE_CXX_COMPILER_LAUNCHER"])
    environment.pip("install", f"git+file://{ROOT}", PATH=str(bare), **no_nvcc)
    assert environment.libraries() == []
    assert "has the reference only" in environment.run("-m", "voltur", "doctor", PATH=str(bare))

    # It builds for the GPU that nvidia-smi reports.
    (bare / "nvidia-smi").write_text("#!/bin/sh\necho 7.5\n")
    (bare / "nvidia-smi").chmod(0o755)
    again = ("install", "--force-reinstall", "--no-deps")
    environment.pip(*again, ROOT, PATH=f"{bare}:{os.environ['PATH']}")
    assert environment.libraries() == ["lib/libvoltur_sm75.so"]

    (sdist,) = DIST.glob("voltur-*.tar.gz")
    environment.pip(*again, "--no-cache-dir", sdist, VOLTUR_ARCHITECTURES="none")
    assert environment.libraries() == []

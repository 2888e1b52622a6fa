"""`voltur doctor` on pretended machines: a stand-in nvidia-smi, and packages' metadata."""

import os
import subprocess
from pathlib import Path

import jax
import jaxlib
import pytest
from support import python
from voltur._cli import machine, main
from voltur._runtime import loader

V100, T4 = ("Tesla V100-SXM2-16GB", 70), ("Tesla T4", 75)
CUDA_12 = {"jax-cuda12-plugin": jaxlib.__version__}
CUDA_13 = {"jax-cuda13-plugin": jaxlib.__version__}
FROM_PIP = Path("/site-packages/nvidia/cudnn/lib/libcudnn.so.9")
OLD_CUDNN = machine.Cudnn("9.10.2", FROM_PIP)
SAME_JAX = f'pip install "jax[cuda12]=={jax.__version__}"'
FOR_VOLTA = '" "nvidia-cudnn-cu12<9.11"`'


@pytest.fixture
def doctor(pretend, monkeypatch, tmp_path, capsys):
    def doctor(
        cards,
        packages=CUDA_12,
        *,
        driver="580.65.06",
        jax_sees=True,
        cudnn=OLD_CUDNN,
        **environment,
    ):
        answers = {
            "name": [name for name, _ in cards],
            "compute_cap": [capability / 10 for _, capability in cards],
            "driver_version": [driver for _ in cards],
        }
        for field, lines in answers.items():
            (tmp_path / field).write_text("".join(f"{line}\n" for line in lines))
        smi = tmp_path / "nvidia-smi"
        smi.write_text(f'#!/bin/sh\ncat "{tmp_path}/${{1#*=}}"\n')
        smi.chmod(0o755)
        for package, version in packages.items():
            folder = tmp_path / f"{package.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"PATH": f"{tmp_path}:{os.environ['PATH']}", **environment}.items():
            monkeypatch.setenv(name, value)
        metadata = machine.importlib.metadata
        monkeypatch.setattr(
            metadata,
            "distributions",
            lambda name: metadata.Distribution.discover(name=name, path=[str(tmp_path)]),
        )
        monkeypatch.setattr(machine, "_cudnn", lambda: cudnn)
        monkeypatch.setattr(loader, "_flaw", lambda library, path: None)
        monkeypatch.setattr(loader, "_candidates", lambda library: [tmp_path / library.name])
        monkeypatch.setattr(loader, "register", lambda library: None)
        pretend(*(cards if jax_sees else ()))
        status = main.main(["doctor"])
        return status, " ".join(capsys.readouterr().out.split())

    return doctor


@pytest.mark.parametrize(("card", "name"), [(V100, "sm70"), (T4, "sm75")])
def test_a_sound_machine(doctor, card, name):
    status, output = doctor([card])
    assert status == 0
    for fact in (card[0], "Driver: 580.65.06", f"cuDNN: 9.10.2 ({FROM_PIP})", "No problems found."):
        assert fact in output
    assert f"| layer_norm | float16, bfloat16, float32 | {name} | it suits the GPU |" in output
    assert f"float32 | xla | {name}: query is" in output
    assert f"| dot_general | bfloat16, float32 | {name.replace('sm80', 'xla')} |" in output


def test_no_gpu_is_no_problem(doctor):
    status, output = doctor([], {})
    assert status == 0
    assert "| xla | JAX sees no NVIDIA GPU |" in output


@pytest.mark.parametrize(
    ("cards", "settings", "cause", "cure"),
    [
        ([V100], {"packages": CUDA_13, "jax_sees": False}, "CUDA 13 plugin cannot", FOR_VOLTA),
        (
            [V100],
            {"cudnn": machine.Cudnn("9.11.0", FROM_PIP)},
            "cuDNN 9.11.0 cannot drive a V100",
            '--no-deps "nvidia-cudnn-cu12<9.11"`',
        ),
        (
            [V100],
            {"cudnn": machine.Cudnn("9.12.0", Path("/opt/cudnn/lib64/libcudnn.so.9"))},
            "cuDNN 9.12.0 cannot drive a V100",
            f"{FOR_VOLTA}, and keep /opt/cudnn/lib64 out of LD_LIBRARY_PATH",
        ),
        ([T4], {"packages": {"jax-cuda12-plugin": "9.0"}}, "9.0, but must match", f"`{SAME_JAX}`"),
        ([], {"packages": {"jax-cuda12-plugin": "9.0"}}, "9.0, but must match", f"`{SAME_JAX}`"),
        (
            [V100],
            {"packages": {"jax-cuda12-plugin": "0.5.3"}, "jax_sees": False},
            f"0.5.3, but must match jaxlib, which is {jaxlib.__version__}",
            FOR_VOLTA,
        ),
        (
            [T4],
            {"packages": CUDA_12 | {"jax-cuda13-plugin": "9.0"}},
            "CUDA 13 plugin is version 9.0",
            "pip uninstall -y jax-cuda13-plugin",
        ),
        ([V100], {"packages": {}, "jax_sees": False}, "no CUDA plugin", FOR_VOLTA),
        ([T4], {"packages": {}, "jax_sees": False}, "no CUDA plugin", 'install "jax[cuda12]=='),
        ([T4], {"packages": CUDA_13, "driver": "550.54"}, "too old for CUDA 13", "pip uninstall"),
        ([T4], {"driver": "470.57"}, "too old for CUDA 12", "newer driver"),
        ([T4], {"jax_sees": False, "JAX_PLATFORMS": "cpu"}, "off the GPU", "unset JAX_PLATFORMS"),
        ([T4], {"jax_sees": False, "CUDA_VISIBLE_DEVICES": ""}, "hides", "unset CUDA_VISIBLE"),
        ([T4], {"jax_sees": False}, "JAX cannot start the GPU", "unset LD_LIBRARY_PATH"),
        ([("GeForce GTX 1660", 75)], {}, "has no tensor cores", "VOLTUR_IMPLEMENTATION=xla`"),
        ([("Tesla P100", 60)], {}, "is older than Volta", "VOLTUR_IMPLEMENTATION=xla`"),
        ([V100, T4], {}, "need different libraries", "grep -F 'Tesla T4'"),
        ([T4], {"VOLTUR_IMPLEMENTATION": "xla"}, "keeps the kernels off", "unset VOLTUR_IMPL"),
        (
            [T4],
            {"VOLTUR_IMPLEMENTATION": "sm80"},
            "too old for the sm80 library",
            "unset VOLTUR_IMPL",
        ),
        ([T4], {"VOLTUR_IMPLEMENTATION": "t4"}, "is 't4'; expected", "unset VOLTUR_IMPL"),
    ],
)
def test_each_trap_gets_its_cause_and_cure(doctor, cards, settings, cause, cure):
    status, output = doctor(cards, **settings)
    (problem,) = output.split("Problem: ")[1:]
    assert status == 1
    assert cause in problem
    assert cure in problem


def test_the_cure_for_a_card_without_tensor_cores_works(doctor):
    assert doctor([("GeForce GTX 1660", 75)], VOLTUR_IMPLEMENTATION="xla")[0] == 0


def test_a_suffix_does_not_make_a_plugin_another_version(doctor):
    assert doctor([T4], {"jax-cuda12-plugin": f"{jaxlib.__version__}.dev20260101"})[0] == 0


def test_condas_cudnn_is_cured_with_conda(doctor, tmp_path):
    (tmp_path / "conda-meta").mkdir()
    status, output = doctor([V100], cudnn=machine.Cudnn("9.12.0", tmp_path / "lib/libcudnn.so.9"))
    assert status == 1
    assert f'V100. Run `conda install -p {tmp_path} -c conda-forge "cudnn<9.11"`' in output


def test_the_cudnn_that_is_loaded_is_asked_for_its_version(tmp_path):
    def build(folder, number):
        path = tmp_path / folder / "libcudnn.so.9"
        path.parent.mkdir()
        command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", path]
        source = f'extern "C" unsigned long cudnnGetVersion() {{ return {number}; }}'
        subprocess.run([*command, f"-Wl,-soname,{path.name}"], input=source.encode(), check=True)
        return path

    system, pips = build("the system", 91200), build("pip", 91002)
    ask = "from voltur._cli import machine; print(*vars(machine._cudnn()).values())"
    assert python(ask, LD_LIBRARY_PATH=str(system.parent)) == f"9.12.0 {system}\n"
    as_jax_does = f"import ctypes; ctypes.CDLL('{pips}'); {ask}"
    assert python(as_jax_does, LD_LIBRARY_PATH=str(system.parent)) == f"9.10.2 {pips}\n"

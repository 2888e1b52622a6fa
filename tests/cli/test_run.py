"""`voltur run` behaves as `python` does."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import os
os.environ["JAX_DEFAULT_PRNG_IMPL"] = "rbg"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
import jax, jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
assert (jax.config.jax_default_prng_impl, jax.device_count("cpu")) == ("rbg", 2)

def loss(w, x):
    q = (x @ w).reshape(32, -1, 12, 64) / 28
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, q) / 8)
    return jnp.square(jnp.einsum("bhqk,bkhd->bqhd", weights, q)).sum()

with jax.default_device(jax.devices("cpu")[0]):
    w, x = (jax.random.normal(jax.random.key(0), s) for s in [(768, 768), (32, 32, 768)])
x = jax.device_put(x, NamedSharding(Mesh(jax.devices("cpu"), "data"), P("data")))
print(jax.jit(jax.value_and_grad(loss))(w, x)[0])
"""


def run(folder, *arguments, command=("-m", "voltur", "run", "-i", "sm75-host"), **environment):
    return subprocess.run(
        [sys.executable, *command, *arguments],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("how", [["own/script.py"], ["-m", "own.script"]], ids=["script", "module"])
def test_arguments_paths_and_exit_status(tmp_path, how):
    (tmp_path / "own").mkdir()
    (tmp_path / "sitecustomize.py").write_text("print('the site of the user')")
    (tmp_path / "own/script.py").write_text(
        "import sys; print(__name__, sys.argv, sys.path, 'jax' in sys.modules); sys.exit(3)"
    )
    arguments, path = (*how, "--verify", "--", "-m", "a b"), {"PYTHONPATH": str(tmp_path)}
    ours, theirs = run(tmp_path, *arguments, **path), run(tmp_path, *arguments, command=(), **path)
    assert (ours.returncode, ours.stderr) == (3, "")
    assert ours.stdout.splitlines()[-2:] == theirs.stdout.splitlines()


def test_a_signal(tmp_path):
    (tmp_path / "script.py").write_text("import os; os.kill(os.getpid(), 15)")
    assert run(tmp_path, "script.py").returncode == -signal.SIGTERM


def test_no_program(tmp_path):
    assert "expected a script" in run(tmp_path).stderr


def test_a_sharded_program_is_explained_and_verified(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    ours, theirs = (
        run(tmp_path, "--explain", "--verify", "train.py"),
        run(tmp_path, "train.py", command=()),
    )
    assert ours.returncode == 0, ours.stderr
    assert float(ours.stdout) == pytest.approx(float(theirs.stdout), rel=1e-3)
    assert "Warning" not in ours.stderr
    assert "100.0% of 2.72e+09 FLOPs" in ours.stderr
    assert re.search(r"train.py:12 +\| attention's gradient +\| 32x12x32x32x64x64", ours.stderr)
    for line, kind in ((10, "matmul"), (12, "attention")):
        errors = re.findall(rf"train.py:{line} +\| {kind} .* (\d\.\de-\d+) ", ours.stderr)
        assert errors, ours.stderr
        assert all(1e-5 < float(x) < 1e-3 for x in errors)


def test_a_program_that_imports_voltur_first_and_has_no_gpu(tmp_path):
    (tmp_path / "script.py").write_text(
        "import voltur, jax; x = jax.numpy.ones((8, 1, 8)); jax.nn.dot_product_attention(x, x, x)"
    )
    done = run(tmp_path, "script.py", command=("-m", "voltur", "run"), JAX_PLATFORMS="cpu")
    assert done.returncode == 0
    assert done.stderr.count("the program runs unchanged") == 1


def test_two_distributed_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    start = f"import sys; jax.distributed.initialize({address!r}, 2, int(sys.argv[1]))\n"
    program = re.sub(r".*XLA_FLAGS.*\n", "", PROGRAM).replace("assert (", start + "assert (")
    program = program.replace('jax.devices("cpu")[0]', "jax.local_devices()[0]")
    (tmp_path / "train.py").write_text(program.replace("(w, x)[0]", "(jax.device_get(w), x)[0]"))
    (tmp_path / "alone.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "voltur", "run", "-i", "sm75-host", "train.py"]
    options = {"cwd": tmp_path, "env": os.environ | {"JAX_PLATFORMS": "cpu"}, "text": True}
    processes = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, **options) for rank in "01"
    ]
    losses = [float(x.communicate(timeout=300)[0].splitlines()[-1]) for x in processes]
    exact = float(run(tmp_path, "alone.py", command=()).stdout)
    assert losses[0] == losses[1] == pytest.approx(exact, rel=1e-3)
    assert losses[0] != pytest.approx(exact, rel=1e-7)

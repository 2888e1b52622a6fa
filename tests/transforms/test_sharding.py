"""Several devices and several processes, on the CPU with a host build."""

import os
import socket
import subprocess
import sys

import pytest
from apart import run_apart
from support import ROOT


@pytest.mark.parametrize("tests", ["sharded", "sharded_matmul"])
def test_the_rules_on_four_devices(tests):
    """JAX fixes the number of CPU devices at its start, so these take a process of their own."""
    run_apart(f"transforms/{tests}.py", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")


WORKER = """
import sys
import jax, numpy as np
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from inputs import operands
from support import Kernels, assert_gradients_close, squares, squares_gradients

op, host = "dot_product_attention", Kernels("sm75-host")
args = operands(op, np.random.default_rng(0), batch=4)
mesh = Mesh(np.array(jax.devices()), ("data",))
placed = [
    jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
    for x, spec in zip(args, [P("data")] * 3 + [P(), P("data")])
]
compiled = host.compile(jax.grad(squares(host.op(op)), range(4)), *placed)
assert "all-gather" not in compiled.as_text()
for actual, expected in zip(compiled(*placed), squares_gradients(op, *args), strict=True):
    (shard,) = actual.addressable_shards
    assert_gradients_close(shard.data, expected[shard.index])
print(jax.process_count(), jax.device_count())
"""


def test_two_processes_share_a_batch():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, str(rank)],
            cwd=ROOT / "tests",
            env=settings | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for worker in workers:
            output, errors = worker.communicate(timeout=240)
            assert worker.returncode == 0, errors[-4000:]
            assert output.split()[-2:] == ["2", "2"]
    finally:
        for worker in workers:
            worker.kill()

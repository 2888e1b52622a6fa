"""Writes the handler calls that `voltur check` makes of a library, for replay.cc.

usage: record.py LIBRARY > FILE. It runs the host build, and needs no GPU.
"""

import sys

import jax
import numpy as np
from voltur._tools.samples import samples

DTYPES = ["bool", "float16", "bfloat16", "float32", "int32", "int8"]  # as Dtype in C++
ffi_call = jax.ffi.ffi_call
records = []  # callbacks come on several threads, so they do not write


def header(x):
    dtype = np.dtype(x.dtype)
    fields = (DTYPES.index(dtype.name), x.size * dtype.itemsize, x.ndim, *x.shape)
    return f" {' '.join(map(str, fields))} "


def recording_call(target, types, **aliases):
    handler = target.partition("_host_")[2].rpartition("_v")[0]
    results = f" {len(types)}{''.join(map(header, types))}\n".encode()

    def call(*operands, **numbers):
        def write(*arrays):
            settings = " ".join(f"{name} {value}" for name, value in numbers.items())
            parts = [f"{handler} {len(numbers)} {settings} {len(arrays)}".encode()]
            parts += [header(x).encode() + np.asarray(x).tobytes() for x in arrays]
            records.append(b"".join([*parts, results]))

        jax.debug.callback(write, *operands)
        return ffi_call(target, types, **aliases)(*operands, **numbers)

    return call


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.ffi.ffi_call = recording_call
    for sample in samples().values():
        program = sample.program(f"{sys.argv[1]}-host", sample.differentiable)
        jax.block_until_ready(jax.jit(program)(sample.arrays, sample.expected()[1]))
    jax.effects_barrier()
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        output.writelines(records)

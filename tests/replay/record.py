"""Writes the handler calls of a library's host build, for replay.cc and misuse.cc.

usage: record.py LIBRARY check|tiny > FILE, for the calls of `voltur check` or a few tiny ones.
"""

import dataclasses
import sys

import jax
import numpy as np
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw
from voltur._testing.samples import samples

# As Dtype in C++.
DTYPES = ["bool", "float16", "bfloat16", "float32", "int32", "int8", "uint8"]
DTYPES += ["float8_e4m3fn", "float8_e5m2"]
ffi_call = jax.ffi.ffi_call
records = []  # callbacks come on several threads, so they do not write


def header(x):
    fields = (DTYPES.index(np.dtype(x.dtype).name), x.ndim, *x.shape)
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


def tiny():
    """Between them they reach every handler, and most of its optional buffers."""
    half, brain = Draw("float16"), Draw("bfloat16")
    qkv, lengths = brain.normal(3, 2, 13, 2, 16), np.array([13, 9])
    attention = (*qkv, brain.normal(2, 13, 13), brain.mask(2, 1, 1, 13))
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    gated = (brain.normal(5, 16), *brain.layer(16, 24), *brain.layer(16, 24), brain.mask(5))
    tf32 = {"precision": "tensorfloat32"}
    general = {
        "mask": half.mask(13, 13),
        "segment_ids": np.arange(13) // 7,
        "query_offset": lengths,
        "dropout_rate": 0.5,
        "dropout_key": jax.random.key(0),
    }
    cache = (half.floats(1, 2, 1, 8), *half.floats(2, 1, 260, 1, 8), None, half.mask(2, 260))
    return [
        Sample("dot_product_attention", tuple(half.normal(3, 2, 13, 1, 8)), general),
        Sample("dot_product_attention", cache, tf32, forward_only=True),
        Sample("dot_product_attention", attention, options | {"sinks": brain.floats(2)}),
        Sample("dot_product_attention", tuple(half.normal(3, 2, 3, 2, 8))),
        Sample("dot_product_attention", tuple(half.floats(3, 1, 13, 1, 8)), tf32),
        brain.matmul("scaled", 5, 12, 9),
        brain.matmul("shallow", 5, 12, 9),
        Draw("float32").matmul("scaled", 5, 12, 9),
        Draw("float32").matmul("streaming", 5, 12, 9),
        Sample("layer_norm", (half.normal(3, 16), *half.norm(16))),
        Sample("gated_dual_proj", gated),
        half.packed_attention(3, 13, 8, column=True),
        half.ln_projection(5, 16, 24, 2),
        brain.output_projection(5, 16, 24),
        half.ln_gated_dual_proj(5, 16, 8),
        half.transition(5, 16, 24),
        brain.trimul_epilogue_ln(5, 16, 24),
        dataclasses.replace(brain.triangle_multiplication(3, 16, 8), forward_only=True),
        dataclasses.replace(brain.triangle_attention(12, 16, 8), forward_only=True),
        half.opm_update(5, 16, 2, 128),
        half.morpho_attention(5, 16, 2, 8),
        half.pre(3, 2, 8),
        half.pre(33, 2, 8),
        half.pre_norm_fn(3, 2, 8),
        half.pre_norm_fn(33, 2, 8),
        half.post(3, 2, 8),
        half.append_kv([5, 3], 2, rotated=8, stored="int8"),
        half.paged_attention([5, 3], 2, dims=(8, 8), stored="int8"),
        half.paged_attention([260], 1, heads=(2, 1), dims=(8, 8)),
        half.paged_attention([5], 2, dims=(8, 8), window=3, tree_mask=half.tree(1, 2)),
        half.paged_attention([20], 2, dims=(8, 8), selected=half.selection(1, 2, 2, 3, blocks=3)),
        half.latent_attention([5], 1, 2, (16, 8), stored="float8_e4m3fn"),
        half.append_latent([5], 2, (16, 8), positions=np.array([[4, 1]])),
        brain.quantized_matmul(3, 40, 12),
    ]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.ffi.ffi_call = recording_call
    for sample in tiny() if sys.argv[2] == "tiny" else samples().values():
        program = sample.program(f"{sys.argv[1]}-host", sample.differentiable)
        jax.block_until_ready(jax.jit(program)(sample.arrays, sample.expected()[1]))
    jax.effects_barrier()
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        output.writelines(records)

"""Estimates whole programs' times on a V100 and a T4, from what XLA compiles for those cards.

usage: python -m tools.card_compile -m tools.estimates CARD [WORD...]
The Pairformer block needs AlphaFold3.
"""

import contextlib
import importlib
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import voltur
from voltur._ops.matmul.routes import LAUNCH_SECONDS
from voltur._runtime import dispatch, terminal
from voltur._testing.transformer import Transformer

from tools import cards, fits, hlo
from tools.card_compile import compile_for, pretending
from tools.cards import Card

Program = tuple[Callable[..., Any], tuple[Any, ...]]
_DTYPES = {"pred": "bool", "f": "float", "bf": "bfloat", "s": "int", "u": "uint"}
PARTS = ("ours", "matmuls", "other")
# These launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_SLICES = {"slice", "dynamic-slice"}


def _arrays(kind: str) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(json.loads(shape), _DTYPES[family] + bits)
        for family, bits, shape in re.findall(r"\b(pred|bf|[fsu])(\d*)(\[[\d,]*\])", kind)
    ]


def _bytes(kind: str) -> int:
    return sum(x.size * x.dtype.itemsize for x in _arrays(kind))


def _fusion_bytes(body: hlo.Computation) -> int:
    """Each operand once, or what is sliced of it; and the result, or what is updated in place."""
    total = 0
    for name in (name for name, x in body.items() if x.opcode == "parameter"):
        views = {
            name,
            *(own for own, x in body.items() if x.opcode == "bitcast" and name in x.operands),
        }
        users = [x for own, x in body.items() if own not in views and views & set(x.operands)]
        if all(x.opcode in _SLICES for x in users):
            total += sum(_bytes(x.kind) for x in users)
        elif not all(x.opcode == "dynamic-update-slice" and x.operands[0] in views for x in users):
            total += _bytes(body[name].kind)
    updates = [x for x in body.values() if x.opcode == "dynamic-update-slice"]
    saved = sum(_bytes(x.kind) - _bytes(body[x.operands[1]].kind) for x in updates)
    return total + max(_bytes(list(body.values())[-1].kind) - saved, 0)


def _number(text: str) -> np.float64:
    """MLIR prints some as their bits."""
    return np.uint64(int(text, 16)).view(np.float64) if text.startswith("0x") else np.float64(text)


def _handler_call(x: hlo.Instruction, body: hlo.Computation) -> Program:
    """The same call on a host build, with ones for operands. A scale's bits are those of 1.0."""
    handler = re.sub(r"^voltur_sm\d+_|_v\d+$", "", x.target)
    config = x.attributes.partition("backend_config=")[2]
    numbers = {k: _number(v) for k, v in re.findall(r"(\w+) = (\S+) : f64", config)}

    def call(*operands: jax.Array, implementation: str) -> Any:
        target = dispatch.prepare(implementation).target(handler)
        return jax.ffi.ffi_call(target, _arrays(x.kind))(*operands, **numbers)

    one = {"int32": np.float32(1).view(np.int32) if handler.startswith("matmul") else 0}
    kinds = (_arrays(body[name].kind)[0] for name in x.operands)
    return call, tuple(np.full(y.shape, one.get(y.dtype.name, 1), y.dtype) for y in kinds)


def _matmul_seconds(card: Card, x: hlo.Instruction, body: hlo.Computation) -> float:
    left, result = _arrays(body[x.operands[0]].kind)[0], _arrays(x.kind)[0]
    (axes,) = re.findall(r'lhs_contracting_dim\w*"?[:=][\[{]([^\]}]*)', x.attributes)
    depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
    rate = card.rates.tensor_flops if left.dtype == jnp.float16 else card.rates.float32_flops
    moved = (
        sum(_bytes(body[name].kind) for name in x.operands) + result.size * result.dtype.itemsize
    )
    return float(max(2 * result.size * depth / rate, moved / card.rates.bytes))


class Estimate:
    """Microseconds by kind of kernel, the count of launches, and our kernels' tensor time."""

    def __init__(self, card: Card, compiled: jax.stages.Compiled) -> None:
        self.card, self.bodies = card, hlo.computations(compiled)
        self.metered: dict[object, list[cards.Launch]] = {}
        self.totals = self._total(list(self.bodies)[-1])

    def _total(self, name: str, only_calls: bool = False) -> Counter[str]:
        body = self.bodies[name]
        chosen = (
            x for x in body.values() if x.opcode not in _FREE and (x.target or not only_calls)
        )
        return sum((self._instruction(x, body) for x in chosen), Counter())

    def _instruction(self, x: hlo.Instruction, body: hlo.Computation) -> Counter[str]:
        if x.opcode == "while":
            (trips,) = re.findall(r'"known_trip_count":\{"n":"(\d+)"', x.attributes)
            return Counter({k: int(trips) * v for k, v in self._total(x.callee("body")).items()})
        if x.opcode == "call":
            return self._total(x.callee("to_apply"))
        if x.opcode == "conditional":
            branches = re.findall(r"%([^\s,}]+)", x.attributes.partition("metadata=")[0])
            return max(map(self._total, branches), key=lambda each: sum(each[x] for x in PARTS))
        if x.opcode == "fusion" and any(y.target for y in self.bodies[x.callee()].values()):
            return self._total(x.callee(), only_calls=True)  # which take their slices in place
        kinds, tensor = [body[name].kind for name in x.operands], 0.0
        if x.target.startswith("voltur_"):
            key = x.target, x.kind, *kinds, x.attributes.partition("backend_config=")[2]
            if key not in self.metered:
                self.metered[key] = cards.launches_of(self.card, {"": _handler_call(x, body)})
            bounds = [launch.bounds() for launch in self.metered[key]]
            part, seconds = "ours", sum(max(each.values()) for each in bounds)
            tensor = sum(each["tensor"] for each in bounds)
        elif x.target.startswith("__cublas") or x.opcode == "dot":
            part, seconds = "matmuls", _matmul_seconds(self.card, x, body)
        elif x.opcode == "fusion":
            part, seconds = "other", _fusion_bytes(self.bodies[x.callee()]) / self.card.rates.bytes
        else:
            part, seconds = "other", sum(map(_bytes, [x.kind, *kinds])) / self.card.rates.bytes
        microseconds = round(1e6 * max(seconds, LAUNCH_SECONDS))
        return Counter({part: microseconds, "tensor": round(1e6 * tensor), "launches": 1})


def evoformer(is_ours: bool) -> Program:
    """Without us it is bfloat16, as ColabFold comes."""
    model = importlib.import_module("voltur._testing.evoformer").Evoformer(384, 512)
    dtype = "float16" if is_ours else "bfloat16"
    return model.function(dtype, is_ours), model.arguments(dtype)


def pairformer(is_ours: bool) -> Program:
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()  # or tokamax reads ours
    tool = importlib.import_module("tools.alphafold3")
    program: Program = tool.prepared(tool.pairformer_block, 384, "xla")
    return program


def decoder(is_ours: bool) -> Program:
    """The forward pass, because the counts of the backward kernels follow their data."""
    model = Transformer(4, 2048, 2048, 32, 32, 5632, 1, "decoder")
    forward = partial(model.forward, attend=_causal) if is_ours else model.forward
    return forward, jax.eval_shape(lambda: model.arguments("bfloat16"))


def _causal(q: jax.Array, k: jax.Array, v: jax.Array, mask: object) -> Any:
    return voltur.dot_product_attention(q, k, v, is_causal=True)


def _with_bias(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, mask: jax.Array) -> Any:
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32") * 32**-0.5
    weights = jax.nn.softmax(jnp.where(mask, logits + bias, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def triangle_attention(length: int, dtype: str, is_ours: bool) -> Program:
    shapes = [(length, length, 4, 32)] * 3 + [(4, length, length)]
    mask = jax.ShapeDtypeStruct((length, 1, 1, length), bool)
    attend: Any = voltur.dot_product_attention if is_ours else _with_bias
    return attend, (*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), mask)


# Each with what puts it on our kernels.
PROGRAMS: dict[str, tuple[Callable[[bool], Program], Callable[[], Any]]] = {
    "Evoformer block 384x512": (evoformer, voltur.colabfold.install),
    "Pairformer block 384": (pairformer, voltur.alphafold3.install),
    "Decoder layer 4x2048x2048, bfloat16": (decoder, voltur.install),
    **{
        f"Triangle attention's core {length}, {dtype}": (
            partial(triangle_attention, length, dtype),
            contextlib.nullcontext,
        )
        for dtype in ("float16", "bfloat16")
        for length in (256, 384, 512)
    },
}


def row(card: Card, name: str, is_ours: bool) -> list[str]:
    make, install = PROGRAMS[name]
    client = "alphafold3" if make is pairformer else ""
    with pretending(card), install() if is_ours else fits.stock(client):
        function, args = make(is_ours)
        compiled = compile_for(card, function, *args)
    totals = Estimate(card, compiled).totals
    parts = [totals[part] for part in PARTS]
    times = (f"{x / 1e3:.1f}" for x in (sum(parts), *parts, totals["tensor"]))
    return [name, "voltur" if is_ours else "XLA", *times, str(totals["launches"])]


if __name__ == "__main__":
    (chosen,) = (card for card in cards.CARDS if card.name == sys.argv[1])
    names = [x for x in PROGRAMS if any(word in x for word in sys.argv[2:] or [""])]
    header = [chosen.name, "On", "Estimated ms", "Our kernels", "cuBLAS", "XLA's kernels"]
    rows = [row(chosen, x, is_ours) for x in terminal.progress(names) for is_ours in (True, False)]
    print(terminal.table([*header, "Our tensor time", "Launches"], rows))

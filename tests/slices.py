"""Programs whose ops read slices of larger buffers, and write into them.

On a GPU, XLA fuses a contiguous slice of a multiple of 256 bytes into the custom call. A handler's
operand or result may then be unaligned, a result may overlap an operand, and an aliased operand may
differ from its result. test_slices.py runs these programs, and on_cards.py reads their HLO.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import voltur
from jax import lax
from support import changed
from voltur._testing import oracle
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw

STEPS = 3  # of a loop
# Compiler options. From CUDA 12.9 on, a graph may hold a call that has a slice fused into it.
MODES = {
    "stream": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_command_buffer": ""},
    "graph": {"xla_gpu_autotune_level": 0, "xla_gpu_graph_min_graph_size": 1},
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """A buffer holds `margin` unused units, and then an array for each step."""

    unit: str  # "element", "row" or "array"
    margin: int

    def stored(self, shape):
        return {"element": (math.prod(shape),), "row": shape, "array": (1, *shape)}[self.unit]

    def pack(self, arrays, margins):
        """With two margins, the second follows the arrays."""
        parts = [x.reshape(self.stored(x.shape)) for x in arrays]
        dtype, unit = parts[0].dtype, parts[0].shape[1:]
        filler = np.nan if jnp.issubdtype(dtype, jnp.floating) else 1
        margin = np.full((self.margin, *unit), filler, dtype)
        return np.concatenate([margin, *parts, margin][: len(parts) + margins])

    def unpack(self, buffer, shape):
        """Undoes `pack` with two margins. Gives the arrays, and the margins' bytes."""
        before, arrays, after = np.split(buffer, [self.margin, len(buffer) - self.margin])
        return arrays.reshape(-1, *shape), before.tobytes() + after.tobytes()

    def read(self, buffer, step, shape):
        length = self.stored(shape)[0]
        start = self.margin + step * length
        if isinstance(start, int):
            return buffer[start : start + length].reshape(shape)
        return lax.dynamic_slice_in_dim(buffer, start, length).reshape(shape)

    def write(self, buffer, step, array):
        array = array.reshape(self.stored(array.shape))
        return lax.dynamic_update_slice_in_dim(buffer, array, self.margin + step * len(array), 0)


class Indexed(Layout):
    """As `xs[i]` and `xs.at[i].set(y)`. The latter is a scatter, which XLA treats differently."""

    def read(self, buffer, step, shape):
        return buffer[self.margin + step]

    def write(self, buffer, step, array):
        return buffer.at[self.margin + step].set(array)


class Shifted(Layout):
    """Operands lie one unit before the place of a result, so that the two overlap only in part."""

    def pack(self, arrays, margins):
        return np.roll(super().pack(arrays, margins), -1, 0)

    def read(self, buffer, step, shape):
        return Layout(self.unit, self.margin - 1).read(buffer, step, shape)


ODD, STACK, INDEXED = Layout("element", 1), Layout("array", 1), Indexed("array", 1)
WHOLE_STACK = Layout("array", 0)


@dataclasses.dataclass(frozen=True)
class Case:
    """An op, the buffers that hold its operands and results, and the steps that call it."""

    sample: Callable[[Draw], Sample]
    layout: Layout
    # "static" and "dynamic" take one step, whose index is a constant or an argument. "fori_loop"
    # and "carry" (a scan) carry the buffers, and "scan" takes them as xs and gives its ys.
    steps: str
    dtype: str = "float16"
    gradients: bool = False
    sliced: tuple[str, ...] = ()  # by default every operand. The steps share the others.
    in_place: tuple[str | None, ...] = ()  # for each result, any operand whose buffer takes it
    fused: str = "reads"  # what a handler does to a slice. XLA copies one whose offset is data.

    @property
    def _stores(self):
        """Whether the results go into buffers."""
        return bool(self.in_place) or self.steps in ("fori_loop", "carry")

    @functools.cached_property
    def _first(self):
        return self.sample(Draw(self.dtype))

    def _call(self, implementation):
        return self._first.program(implementation, self._first.differentiable * self.gradients)

    @functools.cached_property
    def _kinds(self):
        """The shapes and dtypes of one step's results and gradients."""
        arrays = self._first.arrays
        result = jax.eval_shape(self._first.call("xla"), arrays)
        wanted = self._first.differentiable * self.gradients
        return result, {name: jax.ShapeDtypeStruct(*_kind(arrays[name])) for name in wanted}

    @property
    def _destinations(self):
        """The name of the buffer for each of those."""
        names = dict(enumerate(self.in_place))
        return [names.get(i) or f"output {i}" for i in range(len(jax.tree.leaves(self._kinds)))]

    def draw(self, seed):
        """The function's argument, and each step's result and gradients in float64."""
        count = 1 if self.steps in ("static", "dynamic") else STEPS
        samples = [self.sample(Draw(self.dtype, STEPS * seed + step)) for step in range(count)]
        sliced = self.sliced or tuple(samples[0].arrays)
        shared = {name: x for name, x in samples[0].arrays.items() if name not in sliced}
        samples = [changed(sample, **shared) for sample in samples]
        results, cotangents, gradients = zip(*(s.expected() for s in samples), strict=True)
        buffers = {
            name: self.layout.pack([s.arrays[name] for s in samples], 1 + (name in self.in_place))
            for name in sliced
        }
        if self.gradients:
            buffers["cotangent"] = jax.tree.map(lambda *ys: self.layout.pack(ys, 1), *cotangents)
        if self._stores:
            for name, y in zip(self._destinations, jax.tree.leaves(self._kinds), strict=True):
                buffers.setdefault(name, self.layout.pack([np.ones(*_kind(y))] * count, 2))
        written = {name: buffers.pop(name) for name in self._destinations if self._stores}
        inputs = {"written": written, "read": buffers, "shared": shared, "step": np.int32(0)}
        return inputs, list(zip(results, gradients, strict=True))

    def function(self, implementation):
        call, layout = self._call(implementation), self.layout
        kinds = self._first.arrays | {"cotangent": self._kinds[0]}

        def apply(arrays):
            cotangent = arrays.pop("cotangent", None)
            return call(arrays, cotangent)

        def run(inputs):
            def step(index, written):
                def read(buffer, kind):
                    return layout.read(buffer, index, kind.shape)

                buffers = (inputs["read"] | written).items()
                arrays = {n: jax.tree.map(read, x, kinds[n]) for n, x in buffers if n in kinds}
                outputs = apply(inputs["shared"] | arrays)
                if not self._stores:
                    return outputs
                pairs = zip(self._destinations, jax.tree.leaves(outputs), strict=True)
                return {name: layout.write(written[name], index, y) for name, y in pairs}

            written = inputs["written"]
            match self.steps:
                case "static":
                    return step(0, written)
                case "dynamic":
                    return step(inputs["step"], written)
                case "fori_loop":
                    return lax.fori_loop(0, STEPS, step, written)
                case "carry":
                    return lax.scan(lambda w, i: (step(i, w), None), written, jnp.arange(STEPS))[0]
                case "scan":
                    return lax.map(lambda arrays: apply(inputs["shared"] | arrays), inputs["read"])

        return run

    def outputs_by_step(self, inputs, outputs):
        """From what the function gave. Asserts that it left the buffers' margins as they were."""
        if not self._stores and self.steps != "scan":
            return [outputs]
        kinds, structure = jax.tree.flatten(self._kinds)
        stacks = [] if self._stores else jax.tree.leaves(outputs)
        for name, kind in zip(self._destinations, kinds, strict=True) if self._stores else ():
            stack, margins = self.layout.unpack(outputs[name], kind.shape)
            assert margins == self.layout.unpack(inputs["written"][name], kind.shape)[1], name
            stacks.append(stack)
        return [jax.tree.unflatten(structure, leaves) for leaves in zip(*stacks, strict=True)]


def _kind(x):
    return x.shape, x.dtype


# Samples in which as many operands as can be are a multiple of 256 bytes.


def norm(draw):
    return Sample("layer_norm", (draw.normal(32, 128), *draw.norm(128)))


def narrow_norm(draw):
    return Sample("layer_norm", (draw.normal(32, 100),))


def rms_norm(draw):
    return Sample("rms_norm", (draw.normal(32, 128), draw.norm(128)[0]))


def attention(draw):
    args = (*draw.normal(3, 2, 48, 2, 32), draw.normal(2, 48, 48), draw.mask(2, 1, 48, 48))
    return Sample("dot_product_attention", args)


def attention_with_lengths(draw):
    """Lengths and sinks fill 256 bytes only with 64 sequences and 64 heads."""
    lengths = draw.rng.integers(2, 5, (2, 64), np.int32)
    options = {"query_seq_lengths": lengths[0], "key_value_seq_lengths": lengths[1]}
    args = (draw.normal(64, 4, 64, 32), *draw.normal(2, 64, 4, 1, 32))
    return Sample("dot_product_attention", args, options | {"sinks": draw.floats(64)})


def attention_to_later_keys(draw):
    """The last queries finish first, and the others read the last values last. So a kernel that
    wrote its result over the values would spoil them, even with all its blocks resident."""
    args = tuple(draw.normal(3, 1, 384, 1, 32))
    return Sample("dot_product_attention", args, {"local_window_size": (0, 384)})


def projection(draw, width=128):
    layers = (*draw.layer(width, width), *draw.layer(width, width))
    return Sample("gated_dual_proj", (draw.normal(128, width), *layers, draw.normal(128)))


def wide_projection(draw):
    """Several blocks read each row."""
    return projection(draw, 256)


def append(draw):
    return draw.append_kv([32, 4], 4, rotated=32)


def many_appends(draw):
    return draw.append_kv([16] * 64, 1, rotated=32, query_lengths=np.ones(64, np.int32))


def paged(draw):
    return draw.paged_attention([400, 19], 2)


def paged_with_options(draw):
    options = {"sinks": draw.floats(64), "alibi_slopes": abs(draw.floats(64)) / 8}
    return draw.paged_attention([9] * 64, 1, (64, 1), (32, 32), stored="int8", **options)


class Decoding(Sample):
    """`append_kv`, and `paged_attention` of its query on the pools that it gives."""

    def _step(self, append_kv, paged_attention, arrays):
        query, *pools = append_kv(**arrays)
        return paged_attention(query, *pools, arrays["page_table"], arrays["lengths"]), *pools

    def call(self, implementation):
        ops = (voltur.append_kv, voltur.paged_attention)
        ops = [functools.partial(op, implementation=implementation) for op in ops]
        return functools.partial(self._step, *ops)

    def expected(self, cotangent_size=1):
        return self._step(oracle.append_kv, oracle.paged_attention, self.arrays), None, {}


def decoding(draw):
    return Decoding("append_kv", draw.append_kv([40, 4], 4).args)


def _odd(sample, **options):
    return Case(sample, ODD, "static", **{"gradients": True} | options)


POOLS = {"sliced": ("qkv", "k_pages", "v_pages")}
POOLS_IN_PLACE = POOLS | {"in_place": (None, "k_pages", "v_pages")}
BOTH = "reads and writes"

# The cases of one program share nothing. They are compiled together to save a GPU's time.
PROGRAMS = {
    "unaligned norms": {
        "x[1:]": Case(narrow_norm, Layout("row", 1), "static"),
        "scale[3:131]": Case(norm, Layout("row", 3), "static", sliced=("scale",)),
        "layer_norm": _odd(norm),
        "rms_norm": _odd(rms_norm, dtype="bfloat16"),
    },
    "unaligned attention": {
        "float16": _odd(attention),
        "bfloat16": _odd(attention, dtype="bfloat16"),
        "lengths and sinks": _odd(attention_with_lengths),
    },
    "unaligned projections": {
        "gated_dual_proj": _odd(projection),
        "transition": _odd(lambda draw: draw.transition(256, 128, 128)),
        "morpho_attention": _odd(lambda draw: draw.morpho_attention(32, 64, 2, 32)),
    },
    "unaligned AlphaFold layers": {
        "triangle_attention": _odd(lambda draw: draw.triangle_attention(16, 128, 32)),
        "triangle_multiplication": _odd(lambda draw: draw.triangle_multiplication(16, 128, 64)),
        "outer_product_mean": _odd(lambda draw: draw.outer_product_mean(16, 16, 64, 8)),
    },
    "unaligned mHC": {
        "pre": _odd(lambda draw: draw.pre(16, 4, 64)),
        "post": _odd(lambda draw: draw.post(16, 4, 64)),
        "head": _odd(lambda draw: draw.head(16, 4, 64)),
        "sinkhorn_normalize": _odd(lambda draw: draw.sinkhorn_normalize(16, 4)),
    },
    "unaligned pages": {
        "append_kv": Case(many_appends, ODD, "static"),
        "paged_attention": Case(paged, ODD, "static"),
        "paged_attention on int8": Case(paged_with_options, ODD, "static"),
    },
    "aligned": {
        "layer_norm": Case(norm, STACK, "static"),
        "attention": Case(attention, STACK, "static"),
        "gated_dual_proj": Case(projection, STACK, "static"),
        "paged_attention": Case(paged, STACK, "static", sliced=("k_pages", "v_pages")),
    },
    "dynamic offsets": {
        "layer_norm": Case(norm, ODD, "dynamic", gradients=True, fused=""),
        "attention in place": Case(attention, STACK, "dynamic", in_place=("value",), fused=""),
    },
    "scan": {
        "layer_norm": Case(norm, WHOLE_STACK, "scan", gradients=True, fused=BOTH),
        "attention": Case(attention, WHOLE_STACK, "scan", gradients=True, fused=BOTH),
        "gated_dual_proj": Case(projection, WHOLE_STACK, "scan", fused=BOTH),
    },
    "unaligned loops": {
        "layer_norm": Case(norm, ODD, "fori_loop", gradients=True, fused=BOTH),
        "rows": Case(narrow_norm, Layout("row", 1), "fori_loop", fused=BOTH),
        "attention": Case(attention, ODD, "fori_loop", gradients=True, fused=BOTH),
        "gated_dual_proj": Case(projection, ODD, "fori_loop", fused=BOTH),
    },
    "in place": {
        f"{op}, {way}": Case(sample, layout, steps, in_place=(name,), fused=fused)
        for op, sample, name in [
            ("attention", attention_to_later_keys, "value"),
            ("gated_dual_proj", wide_projection, "x"),
        ]
        for way, layout, steps, fused in [
            (".at[i].set", INDEXED, "fori_loop", "reads"),
            ("dynamic_update_slice", STACK, "fori_loop", BOTH),
            ("unaligned", ODD, "fori_loop", BOTH),
            ("shifted", Shifted("element", 128), "static", BOTH),
        ]
    },
    "one layer's pools": {
        "append_kv": Case(append, INDEXED, "static", **POOLS),
        "decoding": Case(decoding, INDEXED, "static", **POOLS),
        "written back": Case(decoding, INDEXED, "static", **POOLS_IN_PLACE),
        "only the keys": Case(append, INDEXED, "static", sliced=("k_pages",)),
        "only the new tokens": Case(append, ODD, "static", sliced=("qkv",)),
        "swapped": Case(
            append, STACK, "static", **POOLS, in_place=(None, "v_pages", "k_pages"), fused=BOTH
        ),
    },
    "pools in a scan": {
        "append_kv": Case(append, WHOLE_STACK, "scan", **POOLS, fused=BOTH),
        "decoding": Case(decoding, WHOLE_STACK, "scan", **POOLS),
    },
    "pools as a carry": {
        "append_kv, .at[i].set": Case(append, INDEXED, "carry", **POOLS_IN_PLACE, fused=""),
        "decoding, .at[i].set": Case(decoding, INDEXED, "carry", **POOLS_IN_PLACE, fused=""),
        "append_kv, .at[i].set in fori_loop": Case(append, INDEXED, "fori_loop", **POOLS_IN_PLACE),
        "append_kv": Case(append, STACK, "fori_loop", **POOLS_IN_PLACE, fused=BOTH),
        "append_kv, unaligned": Case(append, ODD, "fori_loop", **POOLS_IN_PLACE, fused=BOTH),
        "decoding": Case(decoding, STACK, "fori_loop", **POOLS_IN_PLACE),
    },
}

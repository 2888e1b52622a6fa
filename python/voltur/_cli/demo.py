"""`voltur demo`: a transformer and a real Evoformer block, with and without our kernels."""

import functools
import sys
from collections.abc import Sequence

import jax

import voltur
from voltur._bench import timing
from voltur._runtime import dispatch, terminal
from voltur._runtime.loader import Library
from voltur._testing import oracle
from voltur._testing.tape import wide
from voltur._testing.transformer import Transformer

TOLERANCE = 3e-3
INSTALL = (
    "pip install absl-py dm-haiku dm-tree ml-collections && "
    "pip install --no-deps alphafold-colabfold==2.3.28 colabfold-kernels==0.11.1"
)


def _transformer(libraries: Sequence[Library]) -> bool:
    """Tells whether it failed."""
    host = libraries[0].host
    model = (
        Transformer(2, 128, 256, 4, 4, 256, 1, "encoder")
        if host
        else Transformer(8, 1024, 1024, 16, 16, 2816, 2, "encoder")
    )
    print(f"A float32 transformer with attention by hand, {model.batch} x {model.length} tokens")
    args = model.arguments("float32")
    with jax.default_matmul_precision("highest"):
        expected = wide(jax.jit(model.forward)(*args))
    lines, failed = [], False
    for name in ["xla", *(library.name for library in libraries)]:
        lowered = jax.jit(voltur.accelerate(model.forward, implementation=name)).lower(*args)
        run = functools.partial(lowered.compile(), *args)
        error, used = (
            oracle.relative_error(run(), expected),
            "custom_call @voltur_" in lowered.as_text(),
        )
        failed |= name != "xla" and not (used and error <= TOLERANCE)
        milliseconds = "not timed" if host else f"{1e3 * timing.seconds_per_call(run):.2f}"
        label = "as it is" if name == "xla" else f"accelerate, {name}"
        lines.append([label, "yes" if used else "no", f"{error:.1e}", milliseconds])
    print(
        terminal.table(["Program", "Our kernels", "Error against float32", "ms"], lines), end="\n\n"
    )
    return failed


def main(implementations: Sequence[str], residues: int | None, rows: int | None) -> int:
    try:
        from voltur._testing.evoformer import Evoformer
    except ImportError as cause:
        print(f"The demo needs AlphaFold2's code ({cause}). Run:\n  {INSTALL}", file=sys.stderr)
        return 1
    if not implementations and voltur.compute_capability() is None:
        print("No GPU: a small block runs on a host build, the sm75 kernels emulated on the CPU.")
        implementations = ["sm75-host"]
    libraries = dispatch.prepare_each(implementations)
    host = libraries[0].host
    if any(library.host != host for library in libraries):
        raise ValueError("host builds and GPU libraries need separate runs")
    residues, rows = residues or (37 if host else 384), rows or (20 if host else 512)
    if residues < 4 or rows < 3:
        raise ValueError("the block needs at least 4 residues and 3 rows")
    device = jax.local_devices(backend=libraries[0].platform)[0]
    with jax.default_device(device):
        failed = _transformer(libraries)
    print(
        f"AlphaFold2 Evoformer block, {residues} residues, {rows} MSA rows, on {device.device_kind}"
    )

    lines = []
    with jax.default_device(device):
        model = Evoformer(residues, rows)
        expected = model.compile("float32")[0]()
        for name in ["xla", *(library.name for library in libraries)]:
            with voltur.colabfold.install(name):
                block, program = model.compile("float16", kernels=name != "xla")
            error = model.error(block(), expected)
            used = "custom_call @voltur_" in program
            failed |= name != "xla" and not (used and error <= TOLERANCE)
            milliseconds = "not timed" if host else f"{1e3 * timing.seconds_per_call(block):.2f}"
            lines.append([name, "yes" if used else "no", f"{error:.1e}", milliseconds])
    print(terminal.table(["float16 on", "Our kernels", "Pair error against float32", "ms"], lines))
    if failed:
        print(f"FAILED: the kernels must run, with an error within {TOLERANCE}.", file=sys.stderr)
    return int(failed)

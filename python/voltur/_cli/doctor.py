"""`voltur doctor`: what is installed, what each op will run on, and how to cure what is wrong."""

import os
import platform
import sys
from collections.abc import Iterator

import jax
import numpy as np

import voltur
from voltur._cli import machine
from voltur._cli.machine import Cudnn, Machine, numbers
from voltur._ops.common import checks
from voltur._runtime import dispatch, loader, terminal
from voltur._runtime.loader import Library
from voltur._testing.comparison import Sample
from voltur._testing.samples import samples

OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
JAX = f'"jax[cuda12]=={jax.__version__}"'
# cuDNN 9.11 dropped Volta.
CUDNN_FOR_VOLTA = '"nvidia-cudnn-cu12<9.11"'
JAX_FOR_VOLTA = f"{JAX} {CUDNN_FOR_VOLTA}"
# The two cuDNN packages write the same files, so removing one breaks the other.
WITHOUT_CUDA_13 = (
    "pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt nvidia-cudnn-cu13 nvidia-cudnn-cu12"
)
UNSET = "Run `unset VOLTUR_IMPLEMENTATION`"


def _older_cudnn(cudnn: Cudnn) -> str:
    """The cure, by who installed this copy."""
    folder = cudnn.path.parent
    if folder.match("nvidia/cudnn/lib"):
        return f"Run `pip install --force-reinstall --no-deps {CUDNN_FOR_VOLTA}`"
    if (folder.parent / "conda-meta").is_dir():
        return f'Run `conda install -p {folder.parent} -c conda-forge "cudnn<9.11"`'
    return f"Run `pip install {JAX_FOR_VOLTA}`, and keep {folder} out of LD_LIBRARY_PATH"


def _jax_problems(here: Machine) -> Iterator[str]:
    has_volta = any(70 <= card.capability < 75 for card in here.cards)
    install = f"pip install {JAX_FOR_VOLTA if has_volta else JAX}"
    if (here.driver or here.cards) and not here.plugins and not here.jax_gpus:
        yield f"This JAX has no CUDA plugin, so it runs on the CPU. Run `{install}`"
        return
    # pip leaves the plugin as it is when another package makes it change jax and jaxlib.
    for cuda, version in here.plugins.items():
        if numbers(version) != numbers(here.jaxlib):
            cure = f"{WITHOUT_CUDA_13} && {install}" if cuda == 13 else install
            yield (
                f"JAX's CUDA {cuda} plugin is version {version}, but must match jaxlib, which is "
                f"{here.jaxlib}. Run `{cure}`"
            )
    if has_volta and 13 in here.plugins:
        yield f"JAX's CUDA 13 plugin cannot drive a V100. Run `{WITHOUT_CUDA_13} && {install}`"
    elif has_volta and here.cudnn and numbers(here.cudnn.version) >= (9, 11):
        yield f"cuDNN {here.cudnn.version} cannot drive a V100. {_older_cudnn(here.cudnn)}"
    elif here.plugins and here.driver:
        cuda, driver = max(here.plugins), numbers(here.driver)[0]
        cause = (
            f"Driver {here.driver} is too old for CUDA {cuda}, which needs {OLDEST_DRIVER[cuda]}"
        )
        if driver < OLDEST_DRIVER[12]:
            yield f"{cause}. Install a newer driver, or load NVIDIA's cuda-compat-12 package"
        elif driver < OLDEST_DRIVER[cuda]:
            yield f"{cause}. Run `{WITHOUT_CUDA_13} && {install}`"


def _hidden_gpu(here: Machine) -> str:
    for variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        value = os.environ.get(variable)
        if value and "cuda" not in value and "gpu" not in value:
            return f"{variable}={value} keeps JAX off the GPU. Run `unset {variable}`"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU. Run `unset CUDA_VISIBLE_DEVICES`"
    return (
        f"JAX cannot start the GPU ({here.jax_failure}). Another CUDA may be shadowing pip's: "
        "run `unset LD_LIBRARY_PATH`"
    )


def _problems(here: Machine) -> list[str]:
    problems = list(_jax_problems(here))
    if (here.driver or here.cards) and not here.jax_gpus and not problems:
        problems.append(_hidden_gpu(here))
    try:
        name = dispatch.requested(None)
    except ValueError as mistake:
        return [*problems, f"{mistake}. {UNSET}"]
    cards = here.jax_gpus or here.cards
    if name is not None and name not in dispatch.GPU_LIBRARIES:
        if any(card.has_tensor_cores for card in cards):
            problems.append(f"VOLTUR_IMPLEMENTATION={name} keeps the kernels off the GPU. {UNSET}")
    elif cards:
        cure = f". {UNSET}" if name else ""  # of a library that does not suit the GPUs
        try:
            library, cure = dispatch.check(name, gpus=cards), ""
            loader.find(library)
        except voltur.Unsupported as refusal:
            problems.append(f"{refusal}{cure}")
    return problems


def _library_state(library: Library) -> str:
    if not loader.is_installed(library):
        return "not installed"
    try:
        return str(loader.find(library))
    except voltur.Unsupported as refusal:
        return str(refusal)


def _route(sample: Sample, dtype: str) -> list[str]:
    """What runs an op on this dtype, and why. The op itself is asked, by tracing it."""
    own = np.asarray(sample.args[0]).dtype
    arrays = {name: x.astype(dtype) if x.dtype == own else x for name, x in sample.arrays.items()}
    try:
        requested = dispatch.requested(None)
        if requested == "xla":
            return ["xla", "VOLTUR_IMPLEMENTATION names it"]
        name = dispatch.prepare(requested).name
        jax.eval_shape(sample.call(name), arrays)
    except (voltur.Unsupported, ValueError) as refusal:
        cause = str(refusal).rpartition("cannot run on ")[2].partition(". ")[0].rstrip(".")
        return ["an error" if os.environ.get("VOLTUR_IMPLEMENTATION") else "xla", cause]
    return [name, "VOLTUR_IMPLEMENTATION names it" if requested else "it suits the GPU"]


def _matmul_route(anywhere: Sample) -> list[str]:
    """`anywhere` is a call that every library takes."""
    name, why = _route(anywhere, "float32")
    if name.startswith("sm80"):
        name, why = "xla", "this GPU's tensor cores take them as they are"
    return ["dot_general", "bfloat16, float32", name, why]


def _routes() -> str:
    by_op = {
        sample.op: sample
        for sample in reversed(samples().values())
        if sample.op not in ("outer_product_mean", "dot_general_by_route")
    }
    rows = [_matmul_route(by_op["layer_norm"])]
    for op, sample in sorted(by_op.items()):
        dtypes: dict[tuple[str, ...], list[str]] = {}
        for dtype in checks.KERNEL_FLOATS:
            dtypes.setdefault(tuple(_route(sample, dtype)), []).append(dtype)
        label = op if hasattr(voltur, op) else f"mhc.{op}"
        rows += [[label, ", ".join(names), *route] for route, names in dtypes.items()]
    return terminal.table(["Op", "Dtypes", "Runs on", "Why"], rows)


def main() -> int:
    here = machine.inspect()
    plugins = (f"{version} (CUDA {cuda})" for cuda, version in here.plugins.items())
    facts = {
        "voltur": f"{voltur.__version__}, on Python {platform.python_version()} ({sys.executable})",
        "GPUs": ", ".join(map(str, here.cards)) or "none",
        "JAX's GPUs": ", ".join(map(str, here.jax_gpus)) or "none",
        "Driver": here.driver or "none",
        "JAX": f"{jax.__version__}, with jaxlib {here.jaxlib}",
        "CUDA plugin": ", ".join(plugins) or "none",
        "cuDNN": f"{here.cudnn.version} ({here.cudnn.path})" if here.cudnn else "none",
        **{name: _library_state(library) for name, library in dispatch.GPU_LIBRARIES.items()},
    }
    print("\n".join(f"{label + ':':<13}{fact}" for label, fact in facts.items()))
    if not any(map(loader.is_installed, dispatch.GPU_LIBRARIES.values())):
        print(
            "\nThis install has the reference only: it has no architecture's wheel, and a build "
            "from source makes no kernels without nvcc."
        )
    print(f"\n{_routes()}\n")
    problems = _problems(here)
    print("\n".join(f"Problem: {problem}." for problem in problems) or "No problems found.")
    return int(bool(problems))

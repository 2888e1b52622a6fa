"""Which implementation runs, and why."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from voltur import _plan
from voltur._runtime import devices, loader
from voltur._runtime.errors import Unsupported
from voltur._runtime.loader import Library

LIBRARIES = {
    library.name: library
    for library in (Library(sm, host) for host in (False, True) for sm in devices.ARCHITECTURES)
}
GPU_LIBRARIES = {name: library for name, library in LIBRARIES.items() if not library.host}
IMPLEMENTATIONS = ("xla", *LIBRARIES)

# Gives the launches that a library would make, or raises Unsupported or ValueError with the reason.
Planner = Callable[[int], Sequence[_plan.Launch]]

_warned: set[str] = set()
_warned_lock = threading.Lock()


def requested(implementation: str | None) -> str | None:
    """The implementation that the caller or the environment names, if any."""
    source = "implementation"
    if implementation is None:
        source = "VOLTUR_IMPLEMENTATION"
        implementation = os.environ.get(source) or None
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"{source} is {implementation!r}; expected None or one of {', '.join(IMPLEMENTATIONS)}"
        )
    return implementation


def check(
    name: str | None, planner: Planner | None = None, gpus: Sequence[devices.Gpu] | None = None
) -> Library:
    """The named library, or else the one for the GPUs, if it can run this plan on them.

    Otherwise this raises Unsupported with the reason. The GPUs are by default those that JAX sees.
    """
    library = LIBRARIES[name] if name else None
    if library is not None and library.host:
        gpus = []
    elif gpus is None:
        gpus = devices.gpus()
    library = library or Library(devices.shared_architecture(gpus))
    if not library.host and not gpus:
        raise Unsupported(f"JAX sees no NVIDIA GPU; {library.name}-host runs on the CPU, for tests")
    for gpu in gpus:
        if gpu.capability < library.sm:
            raise Unsupported(f"{gpu} is too old for the {library.name} library")
    try:
        launches = planner(library.sm) if planner else ()
    except ValueError as refusal:
        raise Unsupported(str(refusal)) from None
    needed = max((launch.shared_bytes for launch in launches), default=0)
    limit = min((gpu.shared_bytes for gpu in gpus if gpu.shared_bytes), default=needed)
    if needed > limit:
        raise Unsupported(f"it needs {needed} bytes of shared memory and the GPU has {limit}")
    return library


def prepare(name: str | None, planner: Planner | None = None) -> Library:
    """Checks a library, and makes it ready to call."""
    library = check(name, planner)
    loader.register(library)
    return library


def prepare_each(names: Sequence[str]) -> list[Library]:
    """The named libraries, or the device's if none is named."""
    return [prepare(name) for name in names] or [prepare(None)]


def fall_back(op: str, name: str | None, reason: str, instead: str = "XLA") -> None:
    """Raises for a named implementation. Otherwise warns, once, if a GPU goes without kernels."""
    if name is not None:
        raise Unsupported(f"{op} cannot run on {name}: {reason}.")
    message = f"voltur: {op} falls back to {instead}: {reason}."
    with _warned_lock:
        is_news = message not in _warned and bool(devices.gpus())
        if is_news:
            _warned.add(message)
    if is_news:
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def decline(op: str, implementation: str | None, reason: str, instead: str = "XLA") -> None:
    """The same for a call that no library could take."""
    if (name := requested(implementation)) != "xla":
        fall_back(op, name, reason, instead)


def choose(
    op: str, name: str | None, planner: Planner | None = None, *, instead: str = "XLA"
) -> Library | None:
    """The library that runs an op, or None for what the caller runs `instead`."""
    if name == "xla":
        return None
    try:
        return prepare(name, planner)
    except Unsupported as refusal:
        reason = str(refusal)
    fall_back(op, name, reason, instead)
    return None


def _library_for(cc: int | None) -> Library:
    if cc is None:
        return check(None)
    if not isinstance(cc, int) or isinstance(cc, bool):
        raise TypeError(f"cc is {cc!r}; expected a compute capability as an int, such as 75")
    return Library(devices.architecture_for(cc))


def available(cc: int | None = None) -> bool:
    """Whether a sound library is installed for compute capability `cc`, by default this GPU's."""
    try:
        loader.find(_library_for(cc))
    except Unsupported:
        return False
    return True


def library_path(cc: int | None = None) -> Path:
    """The library for compute capability `cc`, by default this GPU's. Unsupported if none."""
    return loader.find(_library_for(cc))


def register_ffi_targets(implementation: str | None = None) -> None:
    """Registers all of a library's handlers with XLA, or raises Unsupported.

    Tracing an op does this. A program that was exported or compiled earlier is not traced, so
    call this before running it.
    """
    name = requested(implementation)
    if name != "xla":
        prepare(name)

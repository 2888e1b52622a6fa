"""What `voltur doctor` knows of a machine, from the driver, from pip and from JAX."""

import importlib.metadata
import re
import subprocess
from dataclasses import dataclass

import jax

from voltur import _devices
from voltur._devices import Gpu


@dataclass(frozen=True)
class Machine:
    driver: str | None
    cards: list[Gpu]  # as the driver sees them, whether or not JAX does
    jax_gpus: list[Gpu]
    jax_failure: str | None  # why JAX has no CUDA backend
    plugins: dict[int, str]  # the versions of JAX's CUDA plugins, by CUDA's major version
    cudnn: dict[int, str]  # likewise


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _ask_driver(field: str) -> list[str]:
    """A line per GPU, or none if there is no driver or it does not know the field."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in done.stdout.splitlines() if line.strip()]


def _versions(pattern: str) -> dict[int, str]:
    found: dict[int, str] = {}
    for cuda in (12, 13):
        for package in importlib.metadata.distributions(name=pattern.format(cuda)):
            found.setdefault(cuda, package.version)
    return found


def _jax_failure() -> str | None:
    try:
        jax.local_devices(backend="cuda")
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def inspect() -> Machine:
    cards = [
        Gpu(name, int(capability.replace(".", "")), None)
        for name, capability in zip(_ask_driver("name"), _ask_driver("compute_cap"), strict=False)
        if re.fullmatch(r"\d+\.\d", capability)
    ]
    jax_gpus = _devices.gpus()
    return Machine(
        driver=next(iter(_ask_driver("driver_version")), None),
        cards=cards or jax_gpus,
        jax_gpus=jax_gpus,
        jax_failure=None if jax_gpus else _jax_failure(),
        plugins=_versions("jax-cuda{}-plugin"),
        cudnn=_versions("nvidia-cudnn-cu{}"),
    )

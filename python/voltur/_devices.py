"""The NVIDIA GPUs that JAX sees, and which library each one takes."""

import re
from dataclasses import dataclass

import jax

from voltur._errors import Unsupported

ARCHITECTURES = (70, 75, 80)

# The TU116 and TU117 chips report capability 7.5, like a T4.
_NO_TENSOR_CORES = re.compile(r"\b(GTX ?16\d\d|MX ?[45]50|T(400|500|550|600|1000|1200|2000))\b")


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    shared_bytes: int | None

    def __str__(self) -> str:
        return f"{self.name} (capability {self.capability / 10})"

    @property
    def has_tensor_cores(self) -> bool:
        turing_without = self.capability == 75 and _NO_TENSOR_CORES.search(self.name)
        return self.capability >= ARCHITECTURES[0] and not turing_without


def gpus() -> list[Gpu]:
    """This process's NVIDIA GPUs. Starts JAX's backends."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return [
        Gpu(
            device.device_kind,
            round(10 * float(device.compute_capability)),
            getattr(device, "shared_memory_per_block_optin", None),
        )
        for device in devices
    ]


def architecture_for(capability: int) -> int:
    """The newest library that a card of this capability runs."""
    if capability < ARCHITECTURES[0]:
        raise Unsupported(
            f"capability {capability / 10} is older than Volta (7.0) and has no tensor cores"
        )
    return max(sm for sm in ARCHITECTURES if sm <= capability)


def device_architecture() -> int:
    """The library that suits all the GPUs here."""
    present = gpus()
    if not present:
        raise Unsupported("JAX sees no NVIDIA GPU")
    suited = {architecture_for(gpu.capability): gpu for gpu in present}
    if len(suited) > 1:
        raise Unsupported(
            f"the GPUs need different libraries: {' and '.join(map(str, suited.values()))}. "
            "Keep one kind with CUDA_VISIBLE_DEVICES"
        )
    for gpu in present:
        if not gpu.has_tensor_cores:
            raise Unsupported(f"{gpu} has no tensor cores, so XLA is the better choice")
    return next(iter(suited))


def compute_capability() -> int | None:
    """The lowest compute capability of this process's NVIDIA GPUs, such as 75, or None."""
    return min((gpu.capability for gpu in gpus()), default=None)


def shared_memory_limit() -> int | None:
    """The bytes of shared memory that one block may use on every GPU here, or None if unknown."""
    return min((gpu.shared_bytes for gpu in gpus() if gpu.shared_bytes), default=None)

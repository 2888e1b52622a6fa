"""RoPE's cosines and sines, with the usual ways to stretch a model's context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voltur._ops.common import checks

Rates = NDArray[np.float64]
_LENGTH = "original_max_position_embeddings"


def _setting(scaling: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = default if scaling.get(name) is None else scaling[name]
    if value is None:
        raise ValueError(f"scaling has no {name!r}")
    if (number := checks.number(name, value)) <= 0:
        raise ValueError(f"{name} is {number}; expected a positive number")
    return number


def _llama3_share(rates: Rates, scaling: Mapping[str, Any]) -> Rates:
    """Of each rate, the share that is not slowed. It rises with its turns in the first context."""
    turns = rates * _setting(scaling, _LENGTH) / (2 * math.pi)
    ends = [_setting(scaling, f"{end}_freq_factor") for end in ("low", "high")]
    return np.asarray(np.interp(turns, ends, [0, 1]))


def _yarn_share(count: int, base: float, scaling: Mapping[str, Any]) -> Rates:
    """The same, falling with the index from the pair that makes beta_fast turns."""
    turns = np.array([_setting(scaling, "beta_fast", 32), _setting(scaling, "beta_slow", 1)])
    first, last = count * np.log(_setting(scaling, _LENGTH) / (2 * math.pi * turns)) / np.log(base)
    if scaling.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = np.maximum(first, 0), np.minimum(last, 2 * count - 1)
    return np.asarray(1 - np.clip((np.arange(count) - first) / ((last - first) or 1e-3), 0, 1))


def _yarn_gain(factor: float, scaling: Mapping[str, Any]) -> float:
    weights = scaling.get("mscale"), scaling.get("mscale_all_dim")
    above, below = 1 + 0.1 * math.log(max(factor, 1)) * np.array(
        weights if all(weights) else (1, 0)
    )
    return _setting(scaling, "attention_factor", above / below)


def rope_tables(
    length: int, dim: int, base: float = 10000.0, scaling: Mapping[str, Any] | None = None
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """`cos` and `sin` for `append_kv` and `append_latent`, computed in float64.

    Args:
        length: The number of positions.
        dim: How many numbers of a head rotate.
        base: A Transformers config's `rope_theta`.
        scaling: Its `rope_scaling` or `rope_parameters`, whose `rope_type` is "default", "mrope",
            "linear", "llama3" or "yarn". A `rope_theta` there replaces `base`.

    Returns:
        Two float32 NumPy arrays [length, dim / 2].
    """
    length, dim = checks.count("length", length), checks.count("dim", dim, 2)
    if dim % 2:
        raise ValueError(f"dim is {dim}; expected an even number")
    if not isinstance(scaling, Mapping | None):
        raise TypeError(f"scaling is {scaling!r}; expected a dict, as in a Transformers config")
    scaling = scaling or {"rope_type": "default"}
    kinds = ("default", "mrope", "linear", "llama3", "yarn")
    kind = checks.one_of("rope_type", scaling.get("rope_type", scaling.get("type")), kinds)
    base = _setting(scaling, "rope_theta", base)
    rates, gain = base ** -(np.arange(0, dim, 2) / dim), 1.0
    if kind in kinds[2:]:
        factor, kept = _setting(scaling, "factor"), np.zeros_like(rates)
        if kind == "llama3":
            kept = _llama3_share(rates, scaling)
        if kind == "yarn":
            kept, gain = _yarn_share(dim // 2, base, scaling), _yarn_gain(factor, scaling)
        rates *= kept + (1 - kept) / factor
    angles = np.outer(np.arange(length), rates)
    return (gain * np.cos(angles)).astype(np.float32), (gain * np.sin(angles)).astype(np.float32)

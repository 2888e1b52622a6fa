"""What the benchmark times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Call = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass
class Problem:
    function: Callable[..., Any]  # which also takes `implementation`
    args: tuple[Any, ...]
    # Each peer's ways of doing the same work. The fastest counts.
    peers: dict[str, list[Call]]
    operations: float
    # The error of a result, on a sample that float64 on the CPU can afford.
    error: Callable[[Any], float]

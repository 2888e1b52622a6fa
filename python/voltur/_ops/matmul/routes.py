"""Which way a matmul takes, by an estimate of each way's time on the library's own card."""

import contextlib
import math
from typing import Literal, NamedTuple

from voltur import _plan
from voltur._ops.matmul.problem import Layout, Problem

# "mirrored" streams the transposed matmul, so that few columns become few rows.
Route = Literal["scaled", "shallow", "streaming", "mirrored"]


class Rates(NamedTuple):
    """What a card sustains, per second."""

    bytes: float
    tensor_flops: float
    float32_flops: float


# From published measurements; a T4's tensor rate is that at its 70 W limit. A V100's rates of
# arithmetic are those of the PCIe card's clock, and for the tensor cores 80% of that.
RATES = {70: Rates(790e9, 90e12, 14e12), 75: Rates(245e9, 24e12, 5.7e12)}

LAUNCH_SECONDS = 8e-6
# The shares of those rates that each way is taken to reach.
OUR_BANDWIDTH, XLA_BANDWIDTH = 0.8, 0.6
SHALLOW_FLOPS, STREAMING_FLOPS = 0.7, 0.5
# The share of the shorter of memory time and arithmetic time that the longer does not hide.
EXPOSED = 0.2
# An estimate must be below this share of XLA's, because both are rough.
WORTHWHILE = 0.85
# Below this, float32 units keep up with memory, and XLA can fuse the matmul with its neighbours.
LEAST_DEPTH = 16
# XLA multiplies a vector by a matrix of fewer elements in one pass, at the speed of a copy.
REDUCED_ELEMENTS = 10**7


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step


class _Estimates:
    """In seconds."""

    def __init__(self, problem: Problem, sm: int) -> None:
        self.problem, self.sm, self.rates = problem, sm, RATES[sm]
        self.batch, self.rows, self.depth, self.columns = problem.sizes
        self.entries = self.batch * self.rows * self.columns
        self.operands = problem.left, problem.right
        self.result_bytes = self.entries * problem.dtype.itemsize

    def kernel(
        self, moved: float, arithmetic: float = 0, bandwidth: float = OUR_BANDWIDTH
    ) -> float:
        parts = moved / (bandwidth * self.rates.bytes), arithmetic
        return LAUNCH_SECONDS + max(parts) + EXPOSED * min(parts)

    def scaling(self, operand: Layout) -> float:
        return self.kernel(operand.bytes + 2 * operand.size)

    def xla(self) -> float:
        """It widens bfloat16 in passes of its own."""
        given = sum(x.bytes for x in self.operands) + self.result_bytes
        moved = 4 * (sum(x.size for x in self.operands) + self.entries)
        passes = 3 * (moved - given)
        arithmetic = 2 * self.entries * self.depth / self.rates.float32_flops
        return passes / self.rates.bytes + self.kernel(moved, arithmetic, XLA_BANDWIDTH)

    def scaled(self) -> float:
        moved = 2 * sum(x.size for x in self.operands) + self.result_bytes
        # cuBLAS works in tiles too.
        tiles = self.batch * _rounded(self.rows, 64) * _rounded(self.columns, 64)
        matmul = self.kernel(moved, 2 * tiles * self.depth / self.rates.tensor_flops)
        return sum(map(self.scaling, self.operands)) + matmul + self.kernel(4 * self.entries)

    def shallow(self) -> float:
        left, right = self.operands
        blocks = self.problem.plan.shallow(self.sm).blocks
        tiles = self.batch * _rounded(self.rows, _plan.WARP_M) * _rounded(self.columns, 128)
        flops = 2 * tiles * _rounded(self.depth, _plan.BLOCK_K)
        busy = min(blocks / _plan.multiprocessors(self.sm), 1)
        arithmetic = flops / (SHALLOW_FLOPS * self.rates.tensor_flops * busy)
        moved = left.bytes + 2 * right.size + self.result_bytes
        return self.scaling(right) + self.kernel(moved, arithmetic)

    def streaming(self, mirrored: bool) -> float:
        multiprocessors = _plan.multiprocessors(self.sm)
        problem = self.problem.mirrored if mirrored else self.problem
        plan = problem.plan.streaming(self.sm, multiprocessors)
        # In a tile of 128 x 128, converting takes as long as multiplying.
        work = (plan.rows * plan.columns + 64 * (plan.rows + plan.columns)) * _plan.BLOCK_K
        step = work * multiprocessors / (STREAMING_FLOPS * self.rates.tensor_flops)
        steps = math.ceil(plan.launch.blocks / multiprocessors) * (plan.steps + 1)
        written = self.result_bytes if plan.splits == 1 else 4 * plan.splits * self.entries
        seconds = self.kernel(sum(x.bytes for x in self.operands) + written, steps * step)
        if plan.splits > 1 or (mirrored and self.columns > 1):
            seconds += self.kernel(written + self.result_bytes)
        return seconds

    def ours(self) -> dict[Route, float]:
        """Of the routes that take the problem. Raises ValueError if it is too large for any."""
        found: dict[Route, float] = {"streaming": self.streaming(False), "scaled": self.scaled()}
        if self.columns < self.rows:
            found["mirrored"] = self.streaming(True)
        with contextlib.suppress(ValueError):
            found["shallow"] = self.shallow()
        # The kernels pad the columns, which XLA may have to cut off in a pass of its own.
        is_padded = self.columns != _plan.stored_channels(self.columns)
        cut = self.kernel(2 * self.result_bytes) if is_padded else 0
        return {x: time + (0 if x == "mirrored" else cut) for x, time in found.items()}


def fastest(problem: Problem, sm: int) -> Route:
    """On the tensor cores."""
    seconds = _Estimates(problem, sm).ours()
    return min(seconds, key=seconds.__getitem__)


def gains(problem: Problem, sm: int) -> bool:
    """Whether that beats XLA's float32 matmul."""
    estimates = _Estimates(problem, sm)
    if estimates.depth < LEAST_DEPTH or estimates.entries == 0:
        return False
    is_vector = min(estimates.rows, estimates.columns) == 1
    if is_vector and max(x.size for x in estimates.operands) < REDUCED_ELEMENTS:
        return False
    # With a vector, both ways read the matrix once, so neither estimate can be far off.
    share = 1 if is_vector else WORTHWHILE
    try:
        return min(estimates.ours().values()) < share * estimates.xla()
    except ValueError:
        return False

"""What the device in hand can do at best, measured, and the timer that benchmarks share."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch

from mortice.plugin import Device, DType
from mortice.plugin.memory import torch_dtype

LARGER_THAN_CACHES = 512 * 2**20
"""Bytes that no processor's last-level cache holds much of."""


@dataclass(frozen=True)
class Limits:
    bandwidth: float
    """Bytes a second, to and from the device's memory."""
    matrix_rate: float
    """Floating-point operations a second, in a large matrix product."""

    def floor(self, moved_bytes: float, operations: float) -> float:
        """The seconds that such work takes at the very least."""
        return max(moved_bytes / self.bandwidth, operations / self.matrix_rate)

    def __str__(self) -> str:
        return f"{self.bandwidth / 1e9:,.0f} GB/s and {self.matrix_rate / 1e12:.3g} TFLOP/s"


def median_seconds(work: Callable[[], object], device: Device, repeats: int = 7) -> float:
    """The time of one call, after another that warms up. On a GPU this is the device's time."""
    work()
    if device.type == "cpu":
        marks = [time.perf_counter()]
        for _ in range(repeats):
            work()
            marks.append(time.perf_counter())
        return statistics.median(end - start for start, end in pairwise(marks))
    stream = torch.cuda.current_stream(device.index)
    events = [stream.record_event(torch.cuda.Event(enable_timing=True))]
    for _ in range(repeats):
        work()
        events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    return statistics.median(float(start.elapsed_time(end)) for start, end in pairwise(events)) / 1e3


def measure_bandwidth(device: Device) -> float:
    """The better of a read and a copy: which of them comes nearer the limit depends on the device."""
    size = min(LARGER_THAN_CACHES * (1 if device.type == "cpu" else 4), device.memory // 4)
    source = torch.rand(size // 4, device=device.torch_name)
    target = torch.empty_like(source)
    return max(
        source.nbytes / median_seconds(source.sum, device),
        2 * source.nbytes / median_seconds(lambda: target.copy_(source), device),
    )


def measure_matrix_rate(device: Device, dtype: DType) -> float:
    side = 1024 if device.type == "cpu" else 8192
    # Random operands, since a GPU multiplies zeros faster.
    a, b, product = torch.randn(3, side, side, dtype=torch_dtype(dtype), device=device.torch_name)
    return 2 * side**3 / median_seconds(lambda: torch.mm(a, b.T, out=product), device)


def measure_limits(device: Device, dtype: DType) -> Limits:
    return Limits(measure_bandwidth(device), measure_matrix_rate(device, dtype))

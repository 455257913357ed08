"""All that the suite asks of CUDA itself. The tests replace this to try the GPU cases on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

BUSY_CYCLES = 400_000_000  # about a fifth of a second


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """Record `work` in a graph, and return what replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def occupy() -> None:
    """Keep the stream busy, so that the host gets ahead of whatever it queues next."""
    torch.cuda._sleep(BUSY_CYCLES)


@contextmanager
def forbid_synchronising() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def watch_memory() -> Callable[[], int]:
    """Return what tells the most bytes that have been allocated since now."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return lambda: torch.cuda.max_memory_allocated() - before

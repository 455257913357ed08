"""CUDA graphs of the model's forward pass, for steps in which every sequence has one token."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from mortice.engine.batch import Batch


def graph_sizes(max_sequences: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 512 + 1, 32)]
    return sorted({min(size, max_sequences) for size in sizes})


class DecodeGraphs:
    def __init__(
        self, sizes: list[int], prepare: Callable[[int], Batch], forward: Callable[[Batch], Tensor]
    ) -> None:
        """`prepare` builds and plans a step of that many padding sequences."""
        self._sizes = sizes
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for size in reversed(sizes):  # the largest first, so that the others reuse its memory
                batch, graph = prepare(size), torch.cuda.CUDAGraph()
                forward(batch)  # compiles, which a capture cannot
                stream.synchronize()
                # `torch.cuda.graph` would also empty the allocator's cache for each size, which is slow.
                graph.capture_begin(pool)
                hidden = forward(batch)
                graph.capture_end()
                self._graphs[size] = graph, hidden
        torch.cuda.synchronize()

    def size_for(self, sequences: int) -> int | None:
        index = bisect_left(self._sizes, sequences)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int) -> Tensor:
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden

"""Recordings of the model's forward pass, for steps in which every sequence has one token."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from mortice.engine.batch import Batch

Forward = Callable[[Batch], Tensor]
CUDA_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 512 + 1, 32))


class Graphs(Protocol):
    def size_for(self, sequences: int, shares_prefixes: bool) -> int | None:
        """The number of sequences to pad a step to, or `None` if it has no graph."""

    def forward(self, batch: Batch) -> Tensor:
        """The hidden states of a step that has been built at such a size, and planned."""


class CudaGraphs:
    def __init__(self, max_sequences: int, prepare: Callable[[int], Batch], forward: Forward) -> None:
        """`prepare` builds and plans a step of that many padding sequences."""
        self._sizes = sorted({min(size, max_sequences) for size in CUDA_SIZES})
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for size in reversed(self._sizes):  # the largest first, so that the others reuse its memory
                batch, graph = prepare(size), torch.cuda.CUDAGraph()
                forward(batch)  # compiles, which a capture cannot
                stream.synchronize()
                # `torch.cuda.graph` would also empty the allocator's cache for each size, which is slow.
                graph.capture_begin(pool)
                hidden = forward(batch)
                graph.capture_end()
                self._graphs[size] = graph, hidden
        torch.cuda.synchronize()

    def size_for(self, sequences: int, shares_prefixes: bool) -> int | None:
        index = bisect_left(self._sizes, sequences)
        return self._sizes[index] if index < len(self._sizes) and not shares_prefixes else None

    def forward(self, batch: Batch) -> Tensor:
        graph, hidden = self._graphs[len(batch.tokens)]
        graph.replay()
        return hidden


class CpuGraphs:
    """Padding costs a CPU arithmetic and recording costs little, so each size is recorded as it comes."""

    MAX_SEQUENCES = 64
    """Beyond this, a step's Python is lost in its arithmetic."""
    MAX_GRAPHS = 256

    def __init__(self, forward: Forward) -> None:
        from mortice.plugin.simd.tape import Recorder

        self._forward, self._recorder = forward, Recorder()
        self._graphs: dict[tuple[int, ...], tuple[Tensor, Callable[[], None]]] = {}

    def size_for(self, sequences: int, shares_prefixes: bool) -> int | None:
        return sequences if sequences <= self.MAX_SEQUENCES else None

    def forward(self, batch: Batch) -> Tensor:
        if (shape := (len(batch.tokens), *batch.runs)) in self._graphs:
            self._graphs[shape][1]()
        else:
            if len(self._graphs) == self.MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[shape] = self._recorder.record(lambda: self._forward(batch))
        return self._graphs[shape][0]

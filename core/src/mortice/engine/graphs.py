"""Recordings of the model's forward pass, which a step replays with no Python between its launches."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from mortice.engine.batch import Batch
from mortice.plugin import KernelLimits

Forward = Callable[[Batch], Tensor]
Head = Callable[[Tensor], Tensor]
CUDA_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 512 + 1, 32))


class Graphs(Protocol):
    def size_for(self, sequences: int, plain: bool) -> int | None:
        """The number of sequences to pad a step to, or `None` if it has no graph.

        In a `plain` step, each has one token, and no prefix is shared.
        """

    def logits(self, batch: Batch, sequences: int) -> Tensor:
        """Of the first sequences of a step that has been built at such a size, and planned."""


class CudaGraphs:
    def __init__(
        self, max_sequences: int, prepare: Callable[[int], Batch], forward: Forward, head: Head
    ) -> None:
        """`prepare` builds and plans a step of that many padding sequences."""
        self._head = head  # outside the graphs, or each would hold its own logits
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

    def size_for(self, sequences: int, plain: bool) -> int | None:
        index = bisect_left(self._sizes, sequences)
        return self._sizes[index] if index < len(self._sizes) and plain else None

    def logits(self, batch: Batch, sequences: int) -> Tensor:
        graph, hidden = self._graphs[len(batch.tokens)]
        graph.replay()
        return self._head(hidden[:sequences])


class CpuGraphs:
    """Padding costs a CPU arithmetic, so a pass is recorded with room to spare, and run on fewer rows."""

    def __init__(self, limits: KernelLimits, forward: Forward, head: Head) -> None:
        from mortice.plugin.simd.tape import Recorder, Replay

        self._forward, self._head, self._recorder = forward, head, Recorder()
        self._tapes: dict[tuple[bool, bool], tuple[Tensor, Replay]] = {}
        # A tape tells the three apart by their sizes.
        self._sharing, self._sequences = limits.max_sequences, limits.max_sequences + 1
        self._tokens = limits.max_tokens + 2

    def size_for(self, sequences: int, plain: bool) -> int | None:
        return sequences

    def logits(self, batch: Batch, sequences: int) -> Tensor:
        if (kind := (batch.last_rows is None, not batch.sharing)) not in self._tapes:
            roomy = self._with_room(batch)
            self._tapes[kind] = self._recorder.record(lambda: self._head(self._forward(roomy)))
        (logits, replay), tokens = self._tapes[kind], batch.tokens.shape[0]
        replay({self._tokens: tokens, self._sequences: sequences, self._sharing: batch.sharing})
        return logits[:sequences]

    def _with_room(self, batch: Batch) -> Batch:
        """The same addresses."""
        tokens = self._sequences if batch.last_rows is None else self._tokens

        def longer(words: Tensor, size: int = tokens) -> Tensor:
            return words.as_strided((size,), (1,))

        return replace(
            batch,
            tokens=longer(batch.tokens),
            positions=longer(batch.positions),
            last_rows=None if batch.last_rows is None else longer(batch.last_rows, self._sequences),
            groups=[replace(group, slots=longer(group.slots)) for group in batch.groups],
            sharing=batch.sharing and self._sharing,
        )
